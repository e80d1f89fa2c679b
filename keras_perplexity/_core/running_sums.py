"""Running sums that do not drift, for a metric's state.

A float32 sum stops growing once it is 2**24 times its terms, and not every backend has float64.
So each sum is held as two floats: a high part, and a low part with what the high one rounded
off. That gives about 48 bits. A state of `n` sums has the shape `(2, n)`. It starts at zero and is
additive, so Keras can sum it across replicas.
"""

import math

import numpy as np

from keras_perplexity._backends import Array, backend
from keras_perplexity._backends.arrays import (
    cast,
    convert_like,
    dtype_name,
    namespace,
    stack,
    to_numpy_if_concrete,
    unstack,
)


def state_shape(num_sums: int) -> tuple[int, int]:
    return (2, num_sums)


def add(state: Array, values: Array) -> Array:
    """Return `state` with a vector of one value for each sum added."""
    if backend.is_tensor(values):
        state = convert_like(state, values)
    else:
        state = to_numpy_if_concrete(state)
        if not backend.is_tensor(state) and state.dtype == np.float32:
            return _add_in_float64(state, values)
    return _two_sum(state, convert_like(cast(values, dtype_name(state)), state))


def merge(state: Array, other_state: Array) -> Array:
    """Return the sum of two states."""
    high, low = unstack(other_state)
    return add(add(state, high), low)


def read(state: Array) -> Array:
    """Return the vector of sums."""
    high, low = unstack(state)
    return high + low


def _add_in_float64(state: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Add in float64, then split the sum into a high and a low float32.

    This takes far fewer operations than `_two_sum`, which shows in a small update.
    """
    exact = np.add.reduce(state, axis=0, dtype=np.float64) + values
    high = exact.astype(np.float32)
    low = np.where(high < math.inf, exact - high, 0)
    return np.array([high, low], np.float32)


def _two_sum(state: Array, values: Array) -> Array:
    """Add with Knuth's two-sum, which recovers the rounding error of an addition exactly."""
    xp = namespace(state)
    high, low = unstack(state)
    # The mirrored form, with `rounded - values`, would not do. A count of tokens may be a
    # constant, and compilers simplify `(high + constant) - constant` to `high`.
    rounded = high + values
    added = rounded - high
    rounding_error = (high - (rounded - added)) + (values - added)
    # Beside an infinite sum the error is NaN, which must not turn that sum into NaN.
    low = xp.where(rounded < math.inf, low + rounding_error, 0)

    # Move into the high part whatever of the low part has grown large enough for it.
    high = rounded + low
    low = xp.where(high < math.inf, low - (high - rounded), 0)
    return stack([high, low])
