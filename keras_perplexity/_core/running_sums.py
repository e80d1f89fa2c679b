"""Running sums that do not drift.

A state has shape `(2, n)`: each of `n` sums is held as a leading float and the part
that it rounded off, which gives float32 about 48 bits. States start at zero and are
additive, so Keras can sum them across replicas.
"""

import math

import numpy as np

from keras_perplexity._backends import Array, backend
from keras_perplexity._backends.arrays import beside, cast, dtype_name, namespace, readable, stack


def add(state: Array, values: Array) -> Array:
    """Return `state` with the vector `values` added (Knuth's two-sum)."""
    if not backend.is_tensor(values):
        state = readable(state)
        if not backend.is_tensor(state) and state.dtype == np.float32:  # float64 has the bits.
            exact = np.add.reduce(state, 0, np.float64) + values
            high = exact.astype(np.float32)
            return np.array([high, np.where(high < math.inf, exact - high, 0)], np.float32)
    like = values if backend.is_tensor(values) else state
    state, values = beside(state, like), beside(cast(values, dtype_name(state)), like)
    xp = namespace(state)
    high, low = state[0], state[1]
    # The state comes first: compilers would fold `(high + C) - C` for a constant count.
    rounded = high + values
    taken = rounded - high
    low = low + ((high - (rounded - taken)) + (values - taken))
    low = xp.where(rounded < math.inf, low, 0)
    high = rounded + low
    return stack([high, xp.where(high < math.inf, low - (high - rounded), 0)])


def read(state: Array) -> Array:
    return state[0] + state[1]
