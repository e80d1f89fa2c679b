"""Checks of the arguments that configure a metric, a loss or an evaluation."""

import contextlib
import numbers
import warnings
from collections.abc import Iterable
from typing import Any, TypeAlias

import keras
import numpy as np

from keras_perplexity._backends.arrays import as_array, dtype_name, is_scalar, to_numpy, unbox
from keras_perplexity._core.errors import warn

MaskTokenId: TypeAlias = int | Iterable[int] | None


def integer(value: Any, name: str, low: int, high: int | None = None) -> int:
    """Return `value` as an int, or raise unless it is an integer from `low` to `high`."""
    number = unbox(value)
    if (
        not isinstance(number, numbers.Integral)
        or isinstance(number, bool)
        or number < low
        or (high is not None and int(number) > high)
    ):
        bounds = f"of at least {low}" if high is None else f"from {low} to {high}"
        raise ValueError(f"`{name}` must be an integer {bounds}. Received: {name}={value!r}")
    return int(number)


def token_ids(mask_token_id: Any) -> int | tuple[int, ...] | None:
    """Return `mask_token_id` as None, a Python int or a tuple of them."""
    if mask_token_id is None:
        return None
    limit = 2**31 - 2
    several = isinstance(mask_token_id, Iterable) and not isinstance(mask_token_id, str)
    if is_scalar(mask_token_id) or not several:
        return integer(mask_token_id, "mask_token_id", -limit, limit)
    return tuple(integer(i, "mask_token_id", -limit, limit) for i in mask_token_id)


def byte_lengths(token_bytes: Any) -> np.ndarray:
    """Return a private int32 copy of `token_bytes`."""
    table = to_numpy(as_array(token_bytes, "token_bytes"))
    if table.ndim != 1 or not table.any() or ((table < 0) | (table % 1 != 0)).any():
        raise ValueError(
            "`token_bytes` must list each token's length in bytes: whole numbers, none "
            f"negative and not all 0. Received: token_bytes={table}"
        )
    return table.astype("int32")


def precision(dtype: Any) -> str:
    """Return the dtype of arithmetic and state for a requested dtype or policy."""
    requested = keras.dtype_policies.get(dtype or keras.config.floatx()).compute_dtype
    if not keras.backend.is_float_dtype(requested):
        raise ValueError(f"`dtype` must be a floating point type. Received: dtype={dtype}")
    if requested != "float64":
        return "float32"
    # JAX narrows the type with a warning of its own, and Apple's MPS raises.
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(TypeError):
        if dtype_name(keras.ops.zeros((), "float64")) == "float64":
            return "float64"
    warn(
        '`dtype="float64"` is not available on this backend or device, so float32 is used. '
        'On JAX, first call `jax.config.update("jax_enable_x64", True)`.'
    )
    return "float32"
