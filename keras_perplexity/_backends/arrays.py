"""Functions that take a NumPy array or a tensor alike, so that logic is written once.

The work for each token is small. An eager call on a CPU that needs no gradient does it in NumPy,
which starts faster than any framework and compiles nothing. Other calls run it on tensors.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from keras_perplexity._backends import Array, autodiff, backend, compiler
from keras_perplexity._backends.base import Backend
from keras_perplexity._backends.base import backend as numpy_backend

SIXTEEN_BIT_FLOATS = ("bfloat16", "float16")
INT32_MAX = 2**31 - 1


def entry_point[**Parameters, Result](
    function: Callable[Parameters, Result],
) -> Callable[Parameters, Result]:
    """Mark a function that users call with their data. See `Compiler.run_entry_point`."""

    @functools.wraps(function)
    def wrapper(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        return compiler.run_entry_point(function, *args, **kwargs)

    return wrapper


def as_array(x: Any, name: str) -> Array:
    """Return what the user holds as a tensor of the active backend or as a NumPy array.

    Args:
        name: What to call `x` in an error.
    """
    x = backend.unwrap(x)
    if backend.is_tensor(x):
        return x
    if isinstance(x, np.ma.MaskedArray) and np.ma.is_masked(x):
        raise ValueError(f"`{name}` is a masked array. Pass its mask as `sample_weight`.")
    is_foreign_torch_tensor = hasattr(x, "detach") and hasattr(x, "cpu")
    if is_foreign_torch_tensor:
        x = x.detach().cpu()
        if dtype_name(x) == "bfloat16":
            x = x.float()
    try:
        if isinstance(x, list | tuple) and x and backend.is_tensor(x[0]):
            rows = [backend.to_tensor(as_array(row, name)) for row in x]
            return backend.xp.stack(rows)
        array = np.asarray(x)
    except Exception as error:  # Each framework raises its own type for unequal shapes.
        raise ValueError(
            f"Cannot read `{name}` as an array: {error} If its sequences differ in "
            "length, pad them and mask the padding."
        ) from error
    if holds_text_or_objects(array.dtype):
        raise ValueError(
            f"Expected numbers in `{name}`. Received: {type(x).__name__} of {array.dtype}."
        )
    if not array.dtype.isnative:  # Its bytes are in the other order, as some files store them.
        array = array.astype(array.dtype.newbyteorder())
    return array


def holds_text_or_objects(dtype: np.dtype) -> bool:
    """NumPy's kinds are "O" for objects, "S" for bytes and "U" for strings."""
    return dtype.kind in "OSU"


def is_scalar(x: Any) -> bool:
    """Whether `x` is an array or a tensor without axes."""
    return hasattr(x, "shape") and tuple(x.shape) == ()


def unbox(x: Any) -> Any:
    """Turn a scalar tensor, such as a line from `tf.data`, into a Python value."""
    if not is_scalar(x):
        return x
    if hasattr(x, "item"):  # NumPy cannot read a torch tensor on a GPU.
        x = x.item()
    return np.asarray(x).item()


@functools.cache
def _numpy_dtype_name(dtype: np.dtype) -> str:
    """NumPy works the name out anew each time, which would show in a small update."""
    return dtype.name


def dtype_name(x: Array) -> str:
    """Return the name of an array's dtype, such as "float32", for any framework."""
    dtype = x.dtype
    if isinstance(dtype, np.dtype):
        return _numpy_dtype_name(dtype)
    return str(getattr(dtype, "name", dtype)).removeprefix("torch.")


def is_float(x: Array) -> bool:
    return "float" in dtype_name(x)


def is_integer(x: Array) -> bool:
    return "int" in dtype_name(x)


def namespace(x: Array) -> Any:
    """Return the functions that apply to `x`: `numpy`, or `backend.xp` for a tensor."""
    return backend.xp if backend.is_tensor(x) else np


def cast(x: Array, dtype: str) -> Array:
    if backend.is_tensor(x):
        return backend.cast(x, dtype)
    return np.asarray(x, dtype)


def clip(x: Array, low: Any, high: Any) -> Array:
    if backend.is_tensor(x):
        return backend.xp.clip(x, low, high)
    return np.minimum(np.maximum(x, low), high)  # This is several times quicker than `np.clip`.


def exp_in_place(x: Array) -> Array:
    """Return `exp(x)`, in the memory of `x` if that can change."""
    if backend.is_tensor(x):
        return backend.exp_in_place(x)
    return np.exp(x, out=x)


def empty(shape: tuple[int, ...], dtype: str, like: Array) -> Array:
    """Return scratch memory like that of a NumPy array or a torch tensor."""
    if not backend.is_tensor(like):
        return np.empty(shape, dtype)
    if like.is_cpu:
        # NumPy asks the system for huge pages, which are far quicker to map than torch's.
        return convert_like(np.empty(shape, dtype), like)
    return cast(like.new_empty(0), dtype).new_empty(shape)


def stack(arrays: Sequence[Array]) -> Array:
    """Stack arrays of one shape and kind on a new first axis."""
    if backend.is_tensor(arrays[0]):
        return backend.xp.stack(list(arrays))
    return np.array(arrays)


def unstack(x: Array) -> list[Array]:
    """Undo `stack`. A traced TensorFlow tensor cannot simply be iterated over."""
    return [x[index] for index in range(x.shape[0])]


def take(x: Array, *indices: Array) -> Array:
    """Index the first axes of `x`, each with one array."""
    converted = tuple(convert_like(index, x) for index in indices)
    return _adapter_for(x).take(x, converted)


def take_along_last_axis(x: Array, indices: Array) -> Array:
    """Take one value from each row of `x`. `indices` has the shape `x.shape[:-1]`."""
    return _adapter_for(x).take_along_last_axis(x, indices)


def _adapter_for(x: Array) -> Backend:
    return backend if backend.is_tensor(x) else numpy_backend


def has_dense_rows(x: Array) -> bool:
    """Whether each row is one aligned piece of memory, and no axis runs backward."""
    if backend.is_tensor(x):
        return backend.has_dense_rows(x)
    return x.strides[-1] == x.itemsize and min(x.strides) >= 0 and x.flags.aligned


def accurate_sum(x: Array, axis: Any = None) -> Array:
    """Return a sum that stays accurate however many tokens there are. NumPy's is a float64."""
    if backend.is_tensor(x):
        return backend.accurate_sum(x, axis)
    return np.add.reduce(x, axis, np.float64)


def to_numpy(x: Array) -> np.ndarray:
    return backend.to_numpy(x) if backend.is_tensor(x) else x


def read_values(x: Array) -> np.ndarray:
    """As `to_numpy`, but also under an eager `jax.grad`, where `x` is a tracer that has values."""
    return to_numpy(autodiff.stop_gradient(x))


def to_numpy_if_concrete(x: Array) -> Array:
    """Return `x` as a NumPy array if its values can be read now, and otherwise as it is."""
    return to_numpy(x) if backend.is_concrete(x) else x


def convert_like(x: Array, like: Array) -> Array:
    """Return `x` as the kind of array that `like` is: a NumPy array, or a tensor on its device."""
    if backend.is_tensor(like):
        return backend.to_tensor(x, like)
    return to_numpy(x)
