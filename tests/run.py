"""Set up `.venv` and run every test on every backend. Needs only Python 3.14.

Arguments go to pytest: `python tests/run.py -k loss`. To choose tests by `-m`, call pytest itself.

Keras fixes its backend when it is imported, so the work is split into jobs, each a pytest process
of its own. The last line of the output adds them up: "N passed, N failed, N skipped".
"""

import concurrent.futures
import dataclasses
import os
import pathlib
import re
import subprocess
import sys
import venv

ROOT = pathlib.Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
SCRIPTS_FOLDER = "Scripts" if os.name == "nt" else "bin"
PYTHON = VENV / SCRIPTS_FOLDER / "python"

# KerasHub does not import on Keras 3.16, so it comes with the oldest Keras that we support. Both
# are installed in a folder of their own, which a job puts first on its path.
KERAS_HUB_REQUIREMENTS = ["keras==3.15.1", "keras-hub==0.32.0"]
KERAS_HUB_FOLDER = VENV / "keras-hub"

# Unless the user says otherwise, uv trusts the system's certificates and waits for a slow index.
UV_DEFAULTS = {"UV_SYSTEM_CERTS": "1", "UV_HTTP_TIMEOUT": "180"}
ENVIRONMENT = UV_DEFAULTS | dict(os.environ)
# uv installs no bytecode. Python must save it, or each process would compile its backend anew.
ENVIRONMENT.pop("PYTHONDONTWRITEBYTECODE", None)

BACKENDS = ["tensorflow", "jax", "torch"]  # The slowest comes first.
MAX_PARALLEL_JOBS = 4
PYTEST_ARGUMENTS = sys.argv[1:]

# These are two of pytest's exit codes.
NO_TEST_FAILED = 0
NO_TEST_MATCHED = 5


@dataclasses.dataclass(frozen=True)
class Job:
    """One pytest process."""

    title: str
    backend: str
    marks: str
    with_keras_hub: bool = False
    optimizes: bool = True
    """Whether XLA optimizes its machine code, as it does for users. Tests of arithmetic need that,
    because it can change the rounding. It takes up a third of a test's time on JAX."""


@dataclasses.dataclass(frozen=True)
class Outcome:
    """Whether a job succeeded, and its counts of tests."""

    succeeded: bool
    passed: int
    failed: int
    skipped: int


def install(*arguments):
    command = [PYTHON, "-m", "uv", "pip", "install", "--quiet", "--python", PYTHON, *arguments]
    subprocess.run(command, check=True, cwd=ROOT, env=ENVIRONMENT)


def set_up_environment():
    if not (VENV / "pyvenv.cfg").exists():
        venv.create(VENV, with_pip=True)
    # pip fetches only uv, which unpacks the backends once and links them into each environment.
    subprocess.run([PYTHON, "-m", "pip", "install", "--quiet", "uv"], check=True)
    install("--group", "test", "--editable", ".")
    install("--no-deps", "--target", KERAS_HUB_FOLDER, *KERAS_HUB_REQUIREMENTS)


def list_jobs():
    """List the jobs, with the longest first, so that no long one is left to run alone at the end.

    Tests marked `hub` are left to the jobs that have KerasHub. Elsewhere they would be counted as
    skipped, although they do run.
    """
    main_tests = "not install and not hub"
    jobs = []
    for backend in BACKENDS:
        marks = f"{main_tests} and not wiring"
        jobs.append(Job("arithmetic and arguments", backend, marks=marks))
    for backend in BACKENDS:
        marks = f"{main_tests} and wiring"
        jobs.append(Job("wiring", backend, marks=marks, optimizes=False))
    for backend in BACKENDS:
        job = Job(
            "KerasHub, oldest Keras",
            backend,
            marks="hub or keras",
            with_keras_hub=True,
            optimizes=False,
        )
        jobs.append(job)
    jobs.append(Job("all but the examples", "numpy", marks=f"{main_tests} and not example"))
    for backend in BACKENDS:
        jobs.append(Job("real installs", backend, marks="install"))
    return jobs


def environment_of(job):
    environment = ENVIRONMENT | {"KERAS_BACKEND": job.backend}
    environment["PYTHONPATH"] = str(KERAS_HUB_FOLDER) if job.with_keras_hub else ""
    # By default torch's idle threads spin, which would take the cores from the other jobs.
    environment["OMP_WAIT_POLICY"] = "PASSIVE"
    if not job.optimizes:
        other_flags = environment.get("XLA_FLAGS", "")
        environment["XLA_FLAGS"] = f"{other_flags} --xla_backend_optimization_level=0"
    return environment


def run_pytest(job):
    command = [PYTHON, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", job.marks]
    return subprocess.run(
        [*command, *PYTEST_ARGUMENTS],
        env=environment_of(job),
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def count(word, summary):
    """Read one count from a summary such as "12 passed, 3 skipped in 4.5s"."""
    match = re.search(rf"(\d+) {word}", summary)
    if match is None:
        return 0
    return int(match.group(1))


def run_job(job):
    """Run a job and print how it went."""
    process = run_pytest(job)
    output = process.stdout.strip()
    lines = output.split("\n")
    summary = lines[-1]
    passed = count("passed", summary)

    if PYTEST_ARGUMENTS:
        # An argument such as `-k` may well leave a job with nothing to run.
        succeeded = process.returncode in (NO_TEST_FAILED, NO_TEST_MATCHED)
    else:
        # A job that skips all its tests has a broken environment.
        succeeded = process.returncode == NO_TEST_FAILED and passed > 0

    if succeeded:
        skip_reasons = [line for line in lines if line.startswith("SKIPPED")]
        report = "\n  ".join([summary, *skip_reasons])
    else:
        report = output
    print(f"{job.backend}, {job.title}: {report}", flush=True)

    failed = count("failed", summary) + count("error", summary)
    if not succeeded:
        # A job that crashes prints no counts, but must show in the total.
        failed = max(failed, 1)
    return Outcome(
        succeeded=succeeded, passed=passed, failed=failed, skipped=count("skipped", summary)
    )


def main():
    if any(argument.startswith("-m") for argument in PYTEST_ARGUMENTS):
        sys.exit("Each job has its own `-m`. Use `-k`, or call pytest itself.")
    set_up_environment()

    workers = min(MAX_PARALLEL_JOBS, os.cpu_count() or 1)
    with concurrent.futures.ThreadPoolExecutor(workers) as pool:
        outcomes = list(pool.map(run_job, list_jobs()))

    passed = sum(outcome.passed for outcome in outcomes)
    failed = sum(outcome.failed for outcome in outcomes)
    skipped = sum(outcome.skipped for outcome in outcomes)
    print(f"{passed} passed, {failed} failed, {skipped} skipped")
    if passed == 0 or not all(outcome.succeeded for outcome in outcomes):
        sys.exit(1)


if __name__ == "__main__":
    main()
