"""The work of `gpu.py` for one backend: first the checks, then the races."""

import importlib
import sys
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from backend import BACKEND, ON_GPU, framework
from gpu import NO_GPU
from gpu_problem import Problem, exact_results, make_problem
from timing import race

# This is `gpu_torch` or `gpu_jax`. Both have the same functions.
on_backend = importlib.import_module(f"gpu_{BACKEND}")

MIB = 2**20

# The error is the norm of the difference, over that of the exact result. A 16-bit matmul rounds the
# logits, as a model's own output layer does.
MAX_ERROR = {"float32": 2e-5, "float16": 1e-3, "bfloat16": 8e-3}

# The checks have several blocks of rows, and a vocabulary of an odd size.
CHECK_SIZES = {"num_tokens": 6000, "hidden_size": 128, "vocab_size": 10_007}


class Race(NamedTuple):
    title: str
    num_tokens: int
    hidden_size: int
    vocab_size: int
    masked_share: float = 0.0


RACES = [
    Race("Gemma 2 2B", num_tokens=8192, hidden_size=2304, vocab_size=256_000),
    Race("Llama 3 8B", num_tokens=16_384, hidden_size=4096, vocab_size=128_256, masked_share=0.5),
    Race("GPT-2", num_tokens=8192, hidden_size=768, vocab_size=50_257),
]


def check(title: str, problem: Problem) -> bool:
    exact = exact_results(problem)
    errors = {}
    for name, result in on_backend.our_results(problem).items():
        errors[name] = np.linalg.norm(result - exact[name]) / np.linalg.norm(exact[name])
    passed = all(error < MAX_ERROR[problem.dtype] for error in errors.values())
    listed = ", ".join(f"{name} {error:.0e}" for name, error in errors.items())
    print(f"{'ok' if passed else 'FAILED'}  {problem.dtype}, {title}: {listed}", flush=True)
    return passed


def run_checks() -> bool:
    print("\nRelative errors against float64")
    outcomes = []
    for dtype in MAX_ERROR:
        plain = make_problem(**CHECK_SIZES, dtype=dtype)
        outcomes.append(check("plain", plain))
        awkward = make_problem(
            **CHECK_SIZES, dtype=dtype, masked_share=0.2, has_bias=True, soft_cap=5.0
        )
        outcomes.append(check("with masks, a bias and a soft cap", awkward))
    return all(outcomes)


def can_run(name: str, step: Callable[[], object]) -> bool:
    """A peer may run out of memory, or not work with this release of its framework."""
    try:
        step()
    except Exception as error:
        if name.startswith("ours"):
            raise
        print(f"  {name} failed: {type(error).__name__}")
        return False
    return True


def run_race(case: Race) -> None:
    print(
        f"\n{case.title}: {case.num_tokens} tokens, {case.masked_share:.0%} masked, hidden size "
        f"{case.hidden_size}, {case.vocab_size} classes, bfloat16"
    )
    arguments = on_backend.random_arguments(
        case.num_tokens, case.hidden_size, case.vocab_size, case.masked_share
    )
    for with_gradients in (False, True):
        steps = on_backend.contestants(arguments, with_gradients=with_gradients)
        steps = {name: step for name, step in steps.items() if can_run(name, step)}
        times = race(steps, repeats=5)
        print("  With both gradients" if with_gradients else "  The loss alone")
        for name, step in steps.items():
            mib = on_backend.peak_bytes(step) / MIB
            loss, *_ = step()
            figures = f"{times[name]:7.1f} ms {mib:7.0f} MiB   loss {float(loss):.4f}"
            print(f"    {name:24} {figures}", flush=True)


def main() -> None:
    if not ON_GPU:
        print(f"{BACKEND} sees no GPU.")
        sys.exit(NO_GPU)
    print(f"\n=== {BACKEND} {framework.__version__} on {on_backend.device_name()} ===")
    if not run_checks():
        sys.exit(1)
    print("\nMemory is the peak beyond the inputs, and includes the gradients that are returned.")
    for case in RACES:
        run_race(case)


if __name__ == "__main__":
    main()
