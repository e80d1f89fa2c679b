"""The bottom layer: what differs between TensorFlow, JAX and PyTorch.

The rest of the package is written once, against three adapters of the active backend:

    backend    array primitives
    autodiff   gradient wiring
    compiler   tracing and compilation

`base.py` documents each method. No other module asks Keras which backend is active.
"""

import importlib
import types

import keras

from keras_perplexity._backends.base import Array, Autodiff, Backend, Compiler, Function


def import_adapters(package: str) -> types.ModuleType:
    """Import the module of `package` that is named after the active backend, or else `base`.

    The other frameworks may not be installed, so their modules are never imported.
    """
    name = keras.backend.backend()
    if name not in ("jax", "tensorflow", "torch"):
        name = "base"
    return importlib.import_module(f"{package}.{name}")


_adapters = import_adapters(__name__)
backend: Backend = _adapters.backend
autodiff: Autodiff = _adapters.autodiff
compiler: Compiler = _adapters.compiler

__all__ = ["Array", "Function", "autodiff", "backend", "compiler", "import_adapters"]
