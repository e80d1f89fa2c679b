"""Set up `.venv` and run every test on every backend. Needs only Python 3.11 or later.

Arguments go to pytest: `python tests/run.py -k loss`.
"""

import concurrent.futures
import os
import pathlib
import re
import subprocess
import sys
import venv

ROOT = pathlib.Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts" if os.name == "nt" else "bin") / "python"
# Packages that are put in front of the environment's own, for some runs.
OLDEST = "keras==3.12.0"
HUB = "keras==3.15.1 keras-hub==0.32.0"  # KerasHub does not import on Keras 3.16.
BACKENDS = ["torch", "tensorflow", "jax"]
NO_TEST_MATCHED = 5


def set_up():
    if not (VENV / "pyvenv.cfg").exists():
        venv.create(VENV, with_pip=True)
    install = [PYTHON, "-m", "pip", "install", "--quiet"]
    subprocess.run([*install, "pip>=25.1"], check=True)
    subprocess.run([*install, "--group", "test", "--editable", "."], check=True, cwd=ROOT)
    for packages in (OLDEST, HUB):
        if not (VENV / packages).exists():
            target = "--no-deps", "--target", VENV / packages
            subprocess.run([*install, *target, *packages.split()], check=True)


def run(job):
    """Return whether the tests passed, and pytest's last line."""
    title, backend, marks, path = job
    done = subprocess.run(
        [PYTHON, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", marks, *sys.argv[1:]],
        env={**os.environ, "KERAS_BACKEND": backend, "PYTHONPATH": str(path)},
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    passed = done.returncode == 0 or (done.returncode == NO_TEST_MATCHED and len(sys.argv) > 1)
    summary = done.stdout.strip().rpartition("\n")[2]
    print(f"{backend}, {title}: {summary if passed else done.stdout}", flush=True)
    return passed, summary


def main():
    set_up()
    jobs = [("all tests", backend, "not install", "") for backend in BACKENDS]
    jobs += [("real installs", backend, "install", "") for backend in BACKENDS]
    jobs += [("KerasHub", backend, "hub", VENV / HUB) for backend in BACKENDS]
    jobs += [(OLDEST, backend, "keras", VENV / OLDEST) for backend in BACKENDS]
    jobs += [("core tests", "numpy", "not example and not install", "")]
    with concurrent.futures.ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as pool:
        passed, summaries = zip(*pool.map(run, jobs), strict=True)
    counts = [
        sum(map(int, re.findall(rf"(\d+) {word}", " ".join(summaries))))
        for word in ("passed", "failed")
    ]
    print(f"{counts[0]} passed, {max(counts[1], passed.count(False))} failed")
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
