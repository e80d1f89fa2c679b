"""Selects the tests that apply. A backend that cannot be imported fails the run."""

import importlib.util
import os
import shutil

import pytest

os.environ.setdefault("KERAS_BACKEND", "jax")
HAS_GPU = bool(shutil.which("nvidia-smi"))
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(params=["numba", "no numba"])
def both_installs(request):
    """Run a test as with the `fast` extra, whatever the size of its input, and as without."""
    from keras_perplexity._kernels import routes as _routes

    with _routes.using(**{"first" if request.param == "numba" else "without": "numba"}):
        yield


@pytest.fixture
def routes(caplog):
    """A function that lists the routes taken so far, as the FAQ tells users to find them."""
    caplog.set_level("DEBUG", "keras_perplexity")
    return lambda: [r.args[0] for r in caplog.records if r.name == "keras_perplexity"]


def pytest_addoption(parser):
    parser.addoption("--download", action="store_true", help="also run what downloads models")


def pytest_collection_modifyitems(config, items):
    backend = os.environ["KERAS_BACKEND"]

    def applies(item):
        if item.get_closest_marker("cpu" if HAS_GPU else "gpu"):
            return False
        if item.get_closest_marker("download") and not config.option.download:
            return False
        if item.get_closest_marker("hub") and not importlib.util.find_spec("keras_hub"):
            return False
        if item.get_closest_marker("skip"):  # No parameters on this backend.
            return False
        return all(backend in mark.args for mark in item.iter_markers("only"))

    config.hook.pytest_deselected(items=[item for item in items if not applies(item)])
    items[:] = filter(applies, items)
