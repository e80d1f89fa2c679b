"""Imports Keras before any other module does, to say what to do if its backend is missing.

Keras takes TensorFlow unless it is told otherwise. Someone who has only torch or JAX would get an
error about a framework that they never asked for.
"""

import importlib.util

_FRAMEWORKS = ("torch", "jax", "tensorflow")  # The first that is installed is the one suggested.


def _advice(missing: str) -> str:
    installed = [name for name in _FRAMEWORKS if name != missing and importlib.util.find_spec(name)]
    if not installed:
        return "Install `jax`, `tensorflow` or `torch`, and name it in the variable KERAS_BACKEND."
    name = installed[0]
    return (
        f"To use {name}, set KERAS_BACKEND={name} in the environment, or run "
        f'`os.environ["KERAS_BACKEND"] = "{name}"` before you import `keras` or this package.'
    )


try:
    import keras  # noqa: F401
except ModuleNotFoundError as error:
    missing, _, _ = (error.name or "").partition(".")
    if missing not in _FRAMEWORKS:
        raise
    problem = f"The backend that Keras is set to needs {missing}, which is not installed."
    raise ModuleNotFoundError(f"{problem} {_advice(missing)}", name=missing) from None
