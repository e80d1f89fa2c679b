"""Warnings that point at the user's own line, and not into a framework."""

import inspect
import types
import warnings

_LIBRARIES = ("keras_perplexity", "keras", "keras_hub", "jax", "flax", "tensorflow", "torch")


def warn(message: str) -> None:
    """Warn at the user's line, however deep in this package or in Keras the call is."""
    frame = inspect.currentframe()
    stacklevel = 1
    while frame is not None and _package_of(frame) in _LIBRARIES:
        frame = frame.f_back
        stacklevel += 1
    warnings.warn(message, stacklevel=stacklevel)


def _package_of(frame: types.FrameType) -> str:
    module_name = frame.f_globals.get("__name__", "")
    package, _, _ = module_name.partition(".")
    return package
