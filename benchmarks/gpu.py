"""Check `LazyLogits` on a GPU against float64, and time it beside the peers that are installed.

    python benchmarks/gpu.py

It runs torch and then JAX, each if it is installed and sees a GPU. It exits with an
error if a check fails. The peers are compiled `cross_entropy`, Liger, Cut Cross-Entropy and optax.
"""

import argparse
import importlib.util
import subprocess
import sys

from processes import BENCHMARKS, environment_for

BACKENDS = ["torch", "jax"]
NO_GPU = 3  # This is the exit code of a worker whose framework sees no GPU.


def run_backend(backend: str) -> int:
    """Run the checks and races in a fresh process, and return its exit code."""
    command = [sys.executable, BENCHMARKS / "gpu_worker.py"]
    process = subprocess.run(command, env=environment_for(backend))
    return process.returncode


def main() -> None:
    installed = [name for name in BACKENDS if importlib.util.find_spec(name)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=installed)
    backends = parser.parse_args().backends

    exit_codes = {backend: run_backend(backend) for backend in backends}
    if all(code == NO_GPU for code in exit_codes.values()):
        sys.exit("Install torch or JAX, with support for your GPU.")
    failed = [backend for backend, code in exit_codes.items() if code not in (0, NO_GPU)]
    if failed:
        sys.exit(f"Failed on {' and '.join(failed)}.")


if __name__ == "__main__":
    main()
