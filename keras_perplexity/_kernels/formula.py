"""Kernels as expressions over tensors, for a compiler to fuse."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from keras_perplexity._backends import Array, backend
from keras_perplexity._backends.arrays import dtype_name

xp = backend.xp

OVERFLOW = 1e26
"""A total past this (a loss of 60) is redone, long before a float32 sum would overflow."""

LOWEST = {name: float(np.finfo(name).min) for name in ("float32", "float64")}


def one_pass(scores: Array, labels: Array, scored: Array, from_logits: bool, dtype: str) -> Array:
    """For XLA."""
    target = backend.cast(backend.pick(scores, labels), dtype)
    return shift_by_target(lambda: backend.cast(scores, dtype), target, scored, from_logits)


def shift_by_target(
    read: Callable[[], Array], target: Array, scored: Array, from_logits: bool
) -> Array:
    """Shift by the target, and start again with the maximum if a scored row overflows.

    Scores that two branches share would be stored, widened. So each calls `read` for itself.
    """

    def reduce(shift: Array) -> Array:
        total = xp.sum(terms(read(), shift[..., None], from_logits), axis=-1)
        return xp.stack([target, shift, total])

    # A target of -inf must overflow, not give the NaN of `-inf - -inf`.
    lowest = LOWEST[dtype_name(target)]
    sums = reduce(xp.where(target < lowest, lowest, target))
    if not from_logits:
        return sums
    overflowed = xp.any(scored & (sums[2] > OVERFLOW))
    return backend.cond(overflowed, lambda: reduce(xp.amax(read(), axis=-1)), lambda: sums)


def two_passes(scores: Array, labels: Array, scored: Array, from_logits: bool, dtype: str) -> Array:
    """Shift by the maximum. For torch's compiler, which on a GPU turns this into one pass."""
    scores = backend.cast(scores, dtype)
    target = backend.pick(scores, labels)
    shift = scores.amax(-1, keepdim=True) if from_logits else target[..., None]
    addends = terms(scores, shift, from_logits)
    if scores.is_cpu:  # There its float32 sum would drop small terms after a large one.
        addends = backend.cast(addends, "float64")
    total = backend.cast(addends.sum(-1, keepdim=True), dtype)
    return xp.stack([target, shift[..., 0], total[..., 0]])


def terms(scores: Array, shift: Array, from_logits: bool) -> Array:
    """What a row's total adds up."""
    return xp.exp(scores - shift) if from_logits else xp.where(scores < 0, -math.inf, scores)


def gradient(scores: Array, labels: Array, scored: Array, factors: Any, from_logits: bool) -> Array:
    """The only gradient that can itself be differentiated. It has the dtype of `factors`."""
    # torch's compiler would write the steps for each row into the expression for each logit,
    # find that too long to fuse, and store the gradient twice.
    of_label, shift, result = (backend.stored(x)[..., None] for x in factors)
    if from_logits:
        shifted = backend.cast(scores, dtype_name(shift)) - shift
        result = result * xp.exp(xp.where(scored[..., None], shifted, -math.inf))
    classes = backend.arange(backend.shape(scores)[-1], scores)[(None,) * len(labels.shape)]
    return result + xp.where(classes == labels[..., None], of_label, 0)
