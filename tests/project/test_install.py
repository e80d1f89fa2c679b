"""The package must install and run as it would for a user: outside the checkout, with one backend.

Building and installing are slow, so all tests here share one wheel and one environment.
"""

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
from support.helpers import BACKEND, ROOT, only

pytestmark = [pytest.mark.install, only("jax", "tensorflow", "torch")]  # Each has an extra.

UV = [sys.executable, "-m", "uv"]

PRINT_INSTALLED_BACKENDS = """
import importlib.util

for name in ("jax", "tensorflow", "torch"):
    if importlib.util.find_spec(name):
        print(name)
"""
# The quickstart's model starts near 256, the perplexity of a guess among all bytes.
MAX_TRAINED_PERPLEXITY = 10


def call(*command, cwd):
    """Run a command that cannot import from the checkout, and return what it printed."""
    environment = dict(os.environ)
    environment.pop("PYTHONPATH", None)
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def folder():
    """A scratch folder. pytest would keep its own, and an environment is too large for that."""
    with tempfile.TemporaryDirectory() as name:
        yield Path(name)


@pytest.fixture(scope="module")
def repository(folder):
    """A copy of the working tree, committed to a new git repository."""
    source = folder / "source"
    ignore = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist")
    shutil.copytree(ROOT, source, ignore=ignore)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    call(*git, "init", cwd=source)
    call(*git, "add", ".", cwd=source)
    call(*git, "commit", "--no-gpg-sign", "-m", "Test", cwd=source)
    return source


@pytest.fixture(scope="module")
def wheel(folder, repository):
    call(*UV, "build", "--wheel", "--out-dir", folder, repository, cwd=folder)
    (path,) = folder.glob("*.whl")
    return path


@pytest.fixture(scope="module")
def user_python(folder, wheel):
    """The interpreter of a new environment, which has the wheel with the active backend's extra."""
    environment = folder / "env"
    venv.create(environment)
    scripts = "Scripts" if os.name == "nt" else "bin"
    python = environment / scripts / Path(sys.executable).name

    requirements = [f"keras-perplexity[{BACKEND}] @ {wheel.as_uri()}"]
    if BACKEND == "torch":
        # Ask for the release of torch that is already here, rather than gigabytes of another.
        release, _, _ = metadata.version("torch").partition("+")
        requirements.append(f"torch=={release}")
    call(*UV, "pip", "install", "--python", python, *requirements, cwd=folder)
    return python


@pytest.mark.parametrize(
    "file_name",
    [
        pytest.param("py.typed", id="the marker for type checkers"),
        pytest.param("LICENSE", id="the license"),
        pytest.param("triton.py", id="a module of a private subpackage"),
    ],
)
def test_the_wheel_contains(file_name, wheel):
    with zipfile.ZipFile(wheel) as archive:
        file_names = {Path(path).name for path in archive.namelist()}

    assert file_name in file_names


def test_the_wheel_declares_its_license(wheel):
    with zipfile.ZipFile(wheel) as archive:
        (metadata_path,) = [path for path in archive.namelist() if Path(path).name == "METADATA"]
        wheel_metadata = archive.read(metadata_path)

    assert b"License-Expression: Apache-2.0" in wheel_metadata


def test_an_extra_installs_its_own_backend_and_no_other(user_python, folder):
    output = call(user_python, "-c", PRINT_INSTALLED_BACKENDS, cwd=folder)

    assert output.split() == [BACKEND]


@only("jax")  # This does not depend on the backend.
def test_pip_installs_the_same_files_from_git(wheel, repository, tmp_path):
    pip_install = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile"]

    call(*pip_install, "--target", tmp_path, f"git+{repository.as_uri()}", cwd=tmp_path)

    installed = {path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*")}
    with zipfile.ZipFile(wheel) as archive:
        assert set(archive.namelist()) <= installed


@only("jax", "torch")  # TensorFlow is Keras's default, and needs no setting.
def test_without_keras_backend_the_import_says_what_to_set(user_python, folder):
    # This leaves out `KERAS_BACKEND`, and keeps Keras from reading the user's own `keras.json`.
    environment = {"KERAS_HOME": str(folder)}

    done = subprocess.run(
        [user_python, "-c", "import keras_perplexity"],
        cwd=folder,
        env=environment,
        capture_output=True,
        text=True,
    )

    assert f"set KERAS_BACKEND={BACKEND}" in done.stderr.splitlines()[-1]


def test_the_quickstart_lowers_the_perplexity(user_python, folder, repository):
    output = call(user_python, repository / "examples" / "quickstart.py", cwd=folder)

    summary = re.search(r"fell from (?P<before>\S+) to (?P<after>\S+)", output)
    by_epoch = [float(figure) for figure in re.findall(r"perplexity: (\S+)", output)]
    assert float(summary["before"]) > by_epoch[0] > by_epoch[-1]
    assert float(summary["after"]) < MAX_TRAINED_PERPLEXITY
