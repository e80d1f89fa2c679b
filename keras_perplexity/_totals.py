"""Running sums that do not drift.

A state has shape `(2, n)`: each of `n` sums is held as a leading float and the part
that it rounded off, which gives float32 about 48 bits. States start at zero and are
additive, so Keras can sum them across replicas.
"""

from keras_perplexity._arrays import namespace
from keras_perplexity._backends import Array


def add(state: Array, values: Array) -> Array:
    """Return `state` with the vector `values` added (Knuth's two-sum)."""
    xp = namespace(state)
    high, low = state[0], state[1]
    # The state comes first: compilers would fold `(high + C) - C` for a constant count.
    rounded = high + values
    taken = rounded - high
    low = low + ((high - (rounded - taken)) + (values - taken))
    low = xp.where(xp.isfinite(rounded), low, 0)
    high = rounded + low
    return xp.stack([high, xp.where(xp.isfinite(high), low - (high - rounded), 0)])


def read(state: Array) -> Array:
    return state[0] + state[1]
