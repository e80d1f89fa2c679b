"""Notices probabilities that were given as logits, from two rows of a batch."""

import math
from typing import Any

import numpy as np

from keras_perplexity._backends import Array, backend
from keras_perplexity._backends.arrays import beside, cast, dtype_name, namespace, take, to_numpy

_EPSILON = {"bfloat16": 2**-7, "float16": 2**-10}
_FEW = 8


def are_probabilities(logits: Array, scored: Array) -> Array:
    """Whether the first and the last scored row are distributions, and so not logits.

    With few classes, or only zeros and one other value (one-hot), they could well be both.
    Nearly all logits give themselves away in their first few values, which saves reading on.
    """
    *shape, width = backend.shape(logits)
    if 0 in tuple(logits.shape) or (logits.shape[-1] or _FEW) < _FEW:
        return False
    # What a softmax may be off by: the rounding of its type, and that of a long float32 sum.
    tolerance = _EPSILON.get(dtype_name(logits), 0) + 1e-6 * math.sqrt(logits.shape[-1] or 2**16)
    xp = namespace(scored)

    def sums(rows: Array) -> Array:
        return xp.sum(xp.where(rows < 0, math.inf, rows), axis=-1)

    def read(ends: Array) -> Array:
        return cast(beside(take(logits, *_unravel(ends, shape)), scored), "float32")

    def check(rows: Array) -> Array:
        graded = xp.any((rows > 0) & (rows < xp.amax(rows, axis=-1, keepdims=True)))
        return graded & xp.all(xp.abs(sums(rows) - 1) <= tolerance)

    if xp is np:
        first = int(scored.argmax())
        start = to_numpy(logits[(*_unravel(first, shape), slice(_FEW))]).tolist()
        if min(start) < 0 or sum(start) > 1.1:
            return False
        return check(read(np.array([first, scored.size - 1 - scored.ravel()[::-1].argmax()])))
    flat, count = xp.reshape(scored, (-1,)), math.prod(shape)
    places = backend.arange(count, scored)
    # Unscored rows give 0 either way. A batch without tokens, of unknown size, has no ends.
    first = count - 1 - xp.amax(xp.where(flat, count - 1 - places, 0))
    ends = xp.stack([first, xp.amax(xp.where(flat, places, 0))])[:count]
    rows = read(ends)  # Not in the branch: XLA stores what that is given, logits too.
    possible = (width >= _FEW) & xp.all(sums(rows[:, :_FEW]) <= 1.1)
    return backend.cond(possible, lambda: check(rows), lambda: possible)


def _unravel(place: Any, shape: list[Any]) -> list[Any]:
    return [place // math.prod(shape[i + 1 :]) % n for i, n in enumerate(shape)]
