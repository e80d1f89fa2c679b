"""Notices probabilities that were given as logits.

They would give a plausible but wrong perplexity. Reading every row to find out would double the
cost of an update, so only the first and the last scored row are looked at.
"""

import math

import numpy as np

from keras_perplexity._backends import Array, backend
from keras_perplexity._backends.arrays import (
    cast,
    convert_like,
    dtype_name,
    namespace,
    take,
    to_numpy,
)
from keras_perplexity._backends.base import Size

MIN_CLASSES_TO_TELL = 8
"""With fewer classes, a row of logits could well be a distribution by chance."""

# Nearly all logits give themselves away in their first few values, which are negative or sum to
# clearly more than 1. That saves reading on.
_PREFIX_SIZE = MIN_CLASSES_TO_TELL
_MAX_PREFIX_SUM = 1.1

# A softmax's sum misses 1 by the rounding of its dtype, and by that of a long float32 sum.
_DTYPE_ROUNDING = {"bfloat16": 2**-7, "float16": 2**-10}
_ROUNDING_PER_ROOT_OF_VOCAB_SIZE = 1e-6
_TYPICAL_VOCAB_SIZE = 2**16  # This stands in for a size that is unknown at trace time.


def are_probabilities(logits: Array, scored: Array) -> Array:
    """Whether the first and the last scored row are distributions, and so not logits."""
    vocab_size = logits.shape[-1]
    if 0 in tuple(logits.shape) or (vocab_size is not None and vocab_size < MIN_CLASSES_TO_TELL):
        return False
    if len(scored.shape) == 0:  # A single token's row gets an axis to be picked from.
        return are_probabilities(logits[None], scored[None])
    if backend.is_tensor(scored):
        return _check_on_tensors(logits, scored)
    return _check_in_numpy(logits, scored)


def _check_in_numpy(logits: Array, scored: np.ndarray) -> bool:
    first = scored.argmax()
    first_row = logits[np.unravel_index(first, scored.shape)]
    prefix = to_numpy(first_row[:_PREFIX_SIZE]).tolist()
    if min(prefix) < 0 or sum(prefix) > _MAX_PREFIX_SUM:
        return False
    last = scored.size - 1 - scored.ravel()[::-1].argmax()
    rows = _read_rows(logits, np.array([first, last]))
    return _are_distributions(rows, _tolerance(logits))


def _check_on_tensors(logits: Array, scored: Array) -> Array:
    xp = backend.xp
    *token_shape, vocab_size = backend.shape(logits)
    num_tokens = math.prod(token_shape)
    is_scored = xp.reshape(scored, (-1,))
    from_start = backend.arange(num_tokens, like=scored)
    from_end = num_tokens - 1 - from_start
    first_from_end = xp.amax(xp.where(is_scored, from_end, 0))
    first = num_tokens - 1 - first_from_end
    last = xp.amax(xp.where(is_scored, from_start, 0))
    # A batch of unknown size may turn out to be empty. The slice then leaves no row to read.
    positions = xp.stack([first, last])[:num_tokens]
    # XLA stores whatever a branch is given, so the rows are read before it.
    rows = _read_rows(logits, positions)
    prefixes_fit = xp.all(_sum_unless_negative(rows[:, :_PREFIX_SIZE]) <= _MAX_PREFIX_SUM)
    is_possible = (vocab_size >= MIN_CLASSES_TO_TELL) & prefixes_fit
    return backend.cond(
        is_possible,
        if_true=lambda: _are_distributions(rows, _tolerance(logits)),
        if_false=lambda: is_possible,  # This is False, as a tensor.
    )


def _read_rows(logits: Array, positions: Array) -> Array:
    """Return the rows at these flat positions, in float32, as the kind of array that they are."""
    token_shape = backend.shape(logits)[:-1]
    rows = take(logits, *_unravel(positions, token_shape))
    return cast(convert_like(rows, positions), "float32")


def _are_distributions(rows: Array, tolerance: float) -> Array:
    """Rows of only zeros and one other value, such as one-hot ones, could be logits too."""
    xp = namespace(rows)
    largest = xp.amax(rows, axis=-1, keepdims=True)
    has_value_between = xp.any((rows > 0) & (rows < largest))
    sums_to_one = xp.all(xp.abs(_sum_unless_negative(rows) - 1) <= tolerance)
    return has_value_between & sums_to_one


def _sum_unless_negative(rows: Array) -> Array:
    """Return each row's sum, or infinity if it holds a negative value."""
    xp = namespace(rows)
    return xp.sum(xp.where(rows < 0, math.inf, rows), axis=-1)


def _tolerance(logits: Array) -> float:
    vocab_size = logits.shape[-1] or _TYPICAL_VOCAB_SIZE
    sum_rounding = _ROUNDING_PER_ROOT_OF_VOCAB_SIZE * math.sqrt(vocab_size)
    return _DTYPE_ROUNDING.get(dtype_name(logits), 0) + sum_rounding


def _unravel(flat_position: Array, shape: tuple[Size, ...]) -> list[Array]:
    """As `np.unravel_index`, for tensors too."""
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return [flat_position // stride % size for stride, size in zip(strides, shape, strict=True)]
