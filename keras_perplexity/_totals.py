"""Running sums that do not drift.

A state has shape `(2, n)`: each of `n` sums is held as a leading float and the part
that it rounded off, which gives float32 about 48 bits. States start at zero and are
additive, so Keras can sum them across replicas.
"""

from keras_perplexity._arrays import dtype_name, namespace, stack
from keras_perplexity._backends import Array


def add(state: Array, values: Array) -> Array:
    """Return `state` with the vector `values` added (Knuth's two-sum)."""
    xp = namespace(state)
    high, low = state[0], state[1]
    # The state comes first: compilers would fold `(high + C) - C` for a constant count.
    rounded = high + values
    taken = rounded - high
    low = low + ((high - (rounded - taken)) + (values - taken))
    high = rounded + low
    low = low - (high - rounded)
    finite = xp.isfinite(high)
    return stack([xp.where(finite, high, rounded), xp.where(finite, low, 0)], dtype_name(state))


def read(state: Array) -> Array:
    return state[0] + state[1]
