"""Decides which tests run here, and holds the fixtures that several folders share.

One run tests one backend, the one that `KERAS_BACKEND` names. If that backend cannot be imported,
the run fails. A test that does not run meets one of two fates:

- It is deselected if it belongs to another backend, because that backend's run covers it.
- It is skipped, with the reason, if this machine lacks something that it needs.
"""

import importlib.util
import os
import pathlib
import shutil

import pytest

# Keras and Triton read these variables when they are first imported.
BACKEND = os.environ.setdefault("KERAS_BACKEND", "jax")
HAS_GPU = shutil.which("nvidia-smi") is not None
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"

# pytest gives a test without parameters a `skip` mark whose reason starts with these words.
EMPTY_PARAMETER_SET = "got empty parameter set"

TESTS = pathlib.Path(__file__).parent
# These test how the package works with Keras, models and data, rather than its arithmetic. They
# get the mark `wiring`.
WIRING_PATHS = [
    TESTS / "corpus",
    TESTS / "distributed",
    TESTS / "keras_contract",
    TESTS / "project",
    TESTS / "public" / "fused_head",
    TESTS / "public" / "test_lazy_models.py",
    TESTS / "public" / "test_training.py",
]


def pytest_addoption(parser):
    parser.addoption("--download", action="store_true", help="also run what downloads models")


def pytest_configure(config):
    # List the reason for each skip in the summary, as `-rs` does.
    config.option.reportchars += "s"


def pytest_itemcollected(item):
    if any(item.path.is_relative_to(path) for path in WIRING_PATHS):
        item.add_marker(pytest.mark.wiring)


def pytest_collection_modifyitems(config, items):
    selected = []
    deselected = []
    for item in items:
        if is_marked_for_other_backends(item) or has_no_parameters_on_this_backend(item):
            deselected.append(item)
        else:
            selected.append(item)
    config.hook.pytest_deselected(items=deselected)
    items[:] = selected

    for item in selected:
        reason = reason_to_skip(item)
        if reason is not None:
            item.add_marker(pytest.mark.skip(reason=reason))


def is_marked_for_other_backends(item):
    """Say whether an `only` mark leaves out the active backend."""
    for mark in item.iter_markers("only"):
        backends = mark.args
        if BACKEND not in backends:
            return True
    return False


def has_no_parameters_on_this_backend(item):
    """Say whether a list of parameters is empty, as that of the compiled modes is on NumPy."""
    for mark in item.iter_markers("skip"):
        if mark.kwargs.get("reason", "").startswith(EMPTY_PARAMETER_SET):
            return True
    return False


def reason_to_skip(item):
    """Say what the test needs and does not have here, or return None if it can run."""
    if item.get_closest_marker("gpu") and not HAS_GPU:
        return "needs a GPU"
    if item.get_closest_marker("cpu") and HAS_GPU:
        return "needs a machine without a GPU"
    if item.get_closest_marker("download") and not item.config.getoption("download"):
        return "downloads a model, so it needs --download"
    for module in needed_modules(item):
        if importlib.util.find_spec(module) is None:
            return f"needs {module}, which is not installed"
    return None


def needed_modules(item):
    modules = []
    if item.get_closest_marker("hub"):
        modules.append("keras_hub")
    for mark in item.iter_markers("needs"):
        modules.extend(mark.args)
    return modules


@pytest.fixture(params=[pytest.param("numba", marks=pytest.mark.needs("numba")), "no numba"])
def both_installs(request):
    """Run a test twice: with Numba's kernel, however small the input, and as if without Numba."""
    # Import late, because Keras must not be imported before `KERAS_BACKEND` is set.
    from keras_perplexity._kernels import routing

    if request.param == "numba":
        context = routing.using(first="numba")
    else:
        context = routing.using(without="numba")
    with context:
        yield


@pytest.fixture
def routes(caplog):
    """A function that lists the routes taken so far, as the FAQ tells users to find them."""
    caplog.set_level("DEBUG", logger="keras_perplexity")

    def routes_taken():
        names = []
        for record in caplog.records:
            if record.name == "keras_perplexity":
                route_name = record.args[0]
                names.append(route_name)
        return names

    return routes_taken
