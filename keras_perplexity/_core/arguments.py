"""Checks the arguments that configure a metric, a loss or an evaluation."""

import numbers
import warnings
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np

from keras_perplexity._backends.arrays import (
    INT32_MAX,
    as_array,
    dtype_name,
    is_scalar,
    to_numpy,
    unbox,
)
from keras_perplexity._backends.warnings import warn

type MaskTokenId = int | Iterable[int] | None

# `labels.to_ids` turns a label that fits no int32 into the largest or the smallest one. Those two
# cannot be masked, so that such a label is still reported.
_MAX_MASK_ID = INT32_MAX - 1


def integer(value: Any, name: str, low: int, high: int | None = None) -> int:
    """Return `value` as an int, or raise unless it is an integer from `low` to `high`."""
    unboxed = unbox(value)
    if isinstance(unboxed, numbers.Integral) and not isinstance(unboxed, bool):
        number = int(unboxed)
        if number >= low and (high is None or number <= high):
            return number
    bounds = f"of at least {low}" if high is None else f"from {low} to {high}"
    raise ValueError(f"`{name}` must be an integer {bounds}. Received: {name}={value!r}")


def read_mask_token_id(given: Any) -> int | tuple[int, ...] | None:
    """Return `mask_token_id` as None, a Python int or a tuple of them."""

    def read_id(value: Any) -> int:
        return integer(value, "mask_token_id", low=-_MAX_MASK_ID, high=_MAX_MASK_ID)

    if given is None:
        return None
    if isinstance(given, Iterable) and not isinstance(given, str) and not is_scalar(given):
        return tuple(map(read_id, given))
    return read_id(given)


def as_id_tuple(mask_token_id: int | Iterable[int] | None) -> tuple[int, ...]:
    """Return the ids of a `mask_token_id` that has been checked."""
    if mask_token_id is None:
        return ()
    if isinstance(mask_token_id, int):
        return (mask_token_id,)
    return tuple(mask_token_id)


def read_token_bytes(given: Any) -> np.ndarray:
    """Return a private int32 copy of `token_bytes`."""
    table = to_numpy(as_array(given, "token_bytes"))
    is_length = (table >= 0) & (table <= float(INT32_MAX)) & (table % 1 == 0)
    if table.ndim != 1 or not table.any() or not is_length.all():
        raise ValueError(
            "`token_bytes` must list each token's length in bytes: whole numbers, none "
            f"negative and not all 0. Received: token_bytes={table}"
        )
    return table.astype("int32")


def compute_dtype(dtype: Any) -> str:
    """Return the dtype of arithmetic and state for a requested dtype or policy."""
    requested = keras.dtype_policies.get(dtype or keras.config.floatx()).compute_dtype
    if not keras.backend.is_float_dtype(requested):
        raise ValueError(f"`dtype` must be a floating point type. Received: dtype={dtype}")
    if requested != "float64":
        return "float32"
    if _has_float64():
        return "float64"
    warn(
        '`dtype="float64"` is not available on this backend or device, so float32 is used. '
        'On JAX, first call `jax.config.update("jax_enable_x64", True)`.'
    )
    return "float32"


def _has_float64() -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):  # JAX warns, and gives a float32.
            return dtype_name(keras.ops.zeros((), "float64")) == "float64"
    except TypeError:  # Apple's MPS raises.
        return False
