"""Lets logic be written once, for NumPy arrays and for tensors.

Per-token work is small. When its values can be read it runs in NumPy, which starts
faster than any framework and compiles nothing. In a trace it runs on tensors.
"""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import numpy as np

from keras_perplexity._backends import Array, backend
from keras_perplexity._backends.base import Backend
from keras_perplexity._backends.base import backend as for_numpy

P = ParamSpec("P")
R = TypeVar("R")


def entry_point(function: Callable[P, R]) -> Callable[P, R]:
    """Mark a function that users call with their data."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        return backend.run(function, *args, **kwargs)

    return wrapper


def as_array(x: Any, name: str) -> Array:
    """Return what the user holds as a tensor of the active backend or a NumPy array."""
    x = backend.unwrap(x)
    if backend.is_tensor(x):
        return x
    if isinstance(x, np.ma.MaskedArray) and np.ma.is_masked(x):
        raise ValueError(f"`{name}` is a masked array. Pass its mask as `sample_weight`.")
    if hasattr(x, "detach") and hasattr(x, "cpu"):  # A torch tensor under another backend.
        x = x.detach().cpu()
        x = x.float() if dtype_name(x) == "bfloat16" else x
    try:
        if isinstance(x, list | tuple) and x and backend.is_tensor(x[0]):
            return backend.xp.stack([backend.to_tensor(as_array(row, name)) for row in x])
        array = np.asarray(x)
    except Exception as error:  # Each framework has its own type for unequal shapes.
        raise ValueError(
            f"Cannot read `{name}` as an array: {error} If its sequences differ in "
            "length, pad them and mask the padding."
        ) from error
    if array.dtype.kind in "OSU":
        raise ValueError(
            f"Expected numbers in `{name}`. Received: {type(x).__name__} of {array.dtype}."
        )
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())


def is_scalar(x: Any) -> bool:
    """Whether `x` is an array or a tensor without axes."""
    return hasattr(x, "shape") and not tuple(x.shape)


def unbox(x: Any) -> Any:
    """Turn a scalar tensor, such as a line from `tf.data`, into a Python value."""
    return np.asarray(x.item() if hasattr(x, "item") else x).item() if is_scalar(x) else x


_numpy_name = functools.cache(lambda dtype: dtype.name)  # NumPy works it out each time.


def dtype_name(x: Array) -> str:
    dtype = x.dtype
    if isinstance(dtype, np.dtype):
        return _numpy_name(dtype)
    return str(getattr(dtype, "name", dtype)).removeprefix("torch.")


def is_float(x: Array) -> bool:
    return "float" in dtype_name(x)


def namespace(x: Array) -> Any:
    """The module of functions that apply to `x`."""
    return backend.xp if backend.is_tensor(x) else np


def cast(x: Array, dtype: str) -> Array:
    return backend.cast(x, dtype) if backend.is_tensor(x) else np.asarray(x, dtype)


def clip(x: Array, low: Any, high: Any = 2**31 - 1) -> Array:
    if backend.is_tensor(x):
        return backend.xp.clip(x, low, high)
    return np.minimum(np.maximum(x, low), high)  # Several times quicker than `np.clip`.


def stack(arrays: list[Array]) -> Array:
    return backend.xp.stack(arrays) if backend.is_tensor(arrays[0]) else np.array(arrays)


def take(x: Array, *indices: Array) -> Array:
    """Index the first axes, each with one array."""
    return _adapter(x).take(x, tuple(beside(i, x) for i in indices))


def pick(x: Array, columns: Array) -> Array:
    """One value from each row, which is the last axis."""
    return _adapter(x).pick(x, columns)


def _adapter(x: Array) -> Backend:
    return backend if backend.is_tensor(x) else for_numpy


def has_dense_rows(x: Array) -> bool:
    """Whether each row is one aligned piece of memory, and no axis runs backward."""
    if backend.is_tensor(x):
        return backend.strides(x)[-1] == 1
    return x.strides[-1] == x.itemsize and min(x.strides) >= 0 and x.flags.aligned


def sum_tokens(x: Array, axis: Any = None) -> Array:
    """Sum over tokens, accurately however many there are."""
    return backend.long_sum(x, axis) if backend.is_tensor(x) else np.add.reduce(x, axis, np.float64)


def to_numpy(x: Array) -> np.ndarray:
    return backend.to_numpy(x) if backend.is_tensor(x) else x


def beside(x: Array, like: Array) -> Array:
    """Return `x` in the form of `like`: a NumPy array, or a tensor on its device."""
    return backend.to_tensor(x, like) if backend.is_tensor(like) else to_numpy(x)


def readable(x: Array) -> Array:
    """Return `x` in NumPy if it can be read now."""
    return to_numpy(x) if backend.is_concrete(x) else x
