"""Installs as a user would: outside the checkout, with one backend alone."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from support.helpers import BACKEND, ROOT, trains

PRESENT = (
    "import importlib.util as u;"
    "print(*[name for name in ('jax', 'tensorflow', 'torch') if u.find_spec(name)])"
)


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory() as name:  # Too large to keep, as `tmp_path` would.
        yield Path(name)


@pytest.mark.install
@trains
def test_quickstart_from_the_wheel_and_from_git(folder):
    def call(*command, cwd=folder):
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    source = folder / "source"
    ignore = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist")
    shutil.copytree(ROOT, source, ignore=ignore)
    git = "git", "-c", "user.name=test", "-c", "user.email=test@example.com"
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Test"]):
        call(*git, *command, cwd=source)
    call(sys.executable, "-m", "build", "--wheel", "--outdir", folder, source)
    (wheel,) = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = {Path(name).name: name for name in archive.namelist()}
        assert {"py.typed", "LICENSE", "triton.py"} <= set(names)
        assert b"License-Expression: Apache-2.0" in archive.read(names["METADATA"])

    venv.create(folder / "env")
    python = folder / "env" / ("Scripts" if os.name == "nt" else "bin") / Path(sys.executable).name
    pip = sys.executable, "-m", "pip", "--python", python
    # The build of torch that is already here, rather than gigabytes of another.
    pin = [f"torch=={metadata.version('torch').split('+')[0]}"] if BACKEND == "torch" else []
    # Installing from git does not depend on the backend, so the quickest one stands for all.
    for origin in [wheel.as_uri(), f"git+{source.as_uri()}"][: 2 if BACKEND == "jax" else 1]:
        call(*pip, "install", "--no-compile", f"keras-perplexity[{BACKEND}] @ {origin}", *pin)
        assert call(python, "-c", PRESENT).split() == [BACKEND]
        output = call(python, source / "examples" / "quickstart.py")
        before, after = map(float, re.search(r"fell from (\S+) to (\S+)", output).groups())
        epochs = [float(x) for x in re.findall(r"perplexity: (\S+)", output)]
        assert before > epochs[0] > epochs[-1]
        assert after < 10
        call(*pip, "uninstall", "--yes", "keras-perplexity")
