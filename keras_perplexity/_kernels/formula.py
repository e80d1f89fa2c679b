"""The kernel as expressions over tensors, for compilers to fuse."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from keras_perplexity._arrays import dtype_name
from keras_perplexity._backends import Array, backend

xp = backend.xp

OVERFLOW = 1e26
"""A total past this (a loss of 60) is redone. Gradients divide by it, and must not vanish."""

LOWEST = {name: float(np.finfo(name).min) for name in ("float32", "float64")}

Sum = Callable[[Array], Array]


def _sum(terms: Array) -> Array:
    return xp.sum(terms, axis=-1)


def two_passes(scores: Array, target: Array, from_logits: bool, add: Sum = _sum) -> Array:
    """Reduce with the maximum as the shift, which never overflows."""
    shift = xp.amax(scores, axis=-1, keepdims=True) if from_logits else target[..., None]
    return _reduce(scores, target, shift, from_logits, add)


def one_pass(
    read: Callable[[], Array],
    target: Array,
    wanted: Array,
    from_logits: bool,
    cond: Callable[..., Any],
) -> Array:
    """Reduce with the target as the shift, and start again if a wanted row overflows.

    `read` returns the scores in the target's dtype. Each branch calls it for itself, so
    that the compiler can fuse the read into the sum instead of storing a copy.
    """
    # A target of -inf must overflow, not give the NaN of `-inf - -inf`.
    lowest = LOWEST[dtype_name(target)]
    shift = xp.where(target < lowest, lowest, target)[..., None]
    rows = _reduce(read(), target, shift, from_logits, _sum)
    if not from_logits:
        return rows
    overflowed = xp.any(wanted & (rows[2] > OVERFLOW))
    return cond(overflowed, lambda: two_passes(read(), target, True), lambda: rows)


def _reduce(scores: Array, target: Array, shift: Array, from_logits: bool, add: Sum) -> Array:
    return xp.stack([target, shift[..., 0], add(terms(scores, shift, from_logits))])


def terms(scores: Array, shift: Array, from_logits: bool) -> Array:
    """What a row's total adds up."""
    return xp.exp(scores - shift) if from_logits else xp.where(scores < 0, -math.inf, scores)


def gradient(
    scores: Array, is_label: Array, wanted: Array, shift: Array, upstream: Array, from_logits: bool
) -> Array:
    """The gradient of the scores from `upstream`, that of the rows, and in its dtype.

    The shift is a constant, so this expression can itself be differentiated.
    """
    result = upstream[2][..., None]
    if from_logits:
        shifted = backend.cast(scores, dtype_name(shift)) - shift[..., None]
        result = result * xp.exp(xp.where(wanted[..., None], shifted, -math.inf))
    return result + xp.where(is_label, upstream[0][..., None], 0)
