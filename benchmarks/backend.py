"""The active backend and its device, and the few operations that differ between backends.

A process can have only one backend, which `KERAS_BACKEND` picks. No other framework is imported.
"""

import importlib
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

type Array = Any
"""A tensor of the active backend."""

BACKEND = keras.backend.backend()
framework = importlib.import_module(BACKEND)

if BACKEND == "torch":
    ON_GPU = framework.cuda.is_available()
elif BACKEND == "jax":
    ON_GPU = framework.default_backend() == "gpu"
else:
    ON_GPU = bool(framework.config.list_logical_devices("GPU"))


def default_torch_device() -> Any:
    """Return the torch device on which Keras puts its tensors."""
    return keras.ops.zeros(()).device


def clear_torch_compile_cache() -> None:
    """Forget earlier cases, as torch stops compiling a function that has too many versions."""
    if BACKEND == "torch":
        framework.compiler.reset()


def wait_for(result: Any) -> Any:
    """Block until the device has computed `result`, and return it."""
    if BACKEND == "jax":
        framework.block_until_ready(result)
    elif ON_GPU and BACKEND == "torch":
        framework.cuda.synchronize()
    elif ON_GPU:
        framework.test.experimental.sync_devices()
    return result


def to_device(values: np.ndarray) -> Array:
    """Return a NumPy array as a tensor on the default device."""
    if BACKEND == "jax":
        return framework.device_put(values)
    return keras.ops.convert_to_tensor(values)


def ids_to_device(ids: np.ndarray) -> Array:
    """Return ids as a tensor of the integer type that is usual on the backend."""
    if BACKEND == "torch":
        return keras.ops.convert_to_tensor(ids, dtype="int64")
    return to_device(ids.astype("int32"))


def compile_function(function: Callable[..., Any]) -> Any:
    """Compile `function` for fixed shapes, with torch's Inductor or with XLA."""
    if BACKEND == "torch":
        return framework.compile(function, dynamic=False)
    if BACKEND == "tensorflow":
        return framework.function(function, jit_compile=True)
    return framework.jit(function)
