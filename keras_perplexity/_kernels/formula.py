"""The kernel as expressions over whole tensors, for compilers to fuse."""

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

RowFunction = Callable[[Array, Array], Array]
"""Reduces a float block of rows, given a shift for each."""

Sweep = Callable[[RowFunction, Array, Array, str], Array]
"""Applies a `RowFunction` to all rows of scores, widened to a dtype."""


def at_once(function: RowFunction, scores: Array, shift: Array, dtype: str) -> Array:
    return function(backend.cast(scores, dtype), shift)


def _sum(terms: Array) -> Array:
    return xp.sum(terms, axis=-1)


def _row_total(from_logits: bool, add: Callable[[Array], Array]) -> RowFunction:
    if from_logits:
        return lambda rows, shift: add(xp.exp(rows - shift[..., None]))
    return lambda rows, _: add(xp.where(rows < 0, -math.inf, rows))


def _maximum(rows: Array, _: Array) -> Array:
    return xp.amax(rows, axis=-1)


def first_pass(
    scores: Array,
    target: Array,
    from_logits: bool,
    dtype: str,
    sweep: Sweep = at_once,
    add: Callable[[Array], Array] = _sum,
) -> Array:
    """Reduce with the target as the shift. Totals may overflow."""
    target = backend.cast(target, dtype)
    # A target of -inf must overflow, not give the NaN of `-inf - -inf`.
    shift = xp.where(target < LOWEST[dtype], LOWEST[dtype], target)
    total = sweep(_row_total(from_logits, add), scores, shift, dtype)
    return xp.stack([target, shift, total])


def both_passes(
    scores: Array,
    target: Array,
    wanted: Array,
    from_logits: bool,
    dtype: str,
    cond: Callable[..., Any],
    sweep: Sweep,
    add: Callable[[Array], Array] = _sum,
) -> Array:
    """Reduce, and only if a wanted row overflows, again with the maximum as the shift."""
    rows = first_pass(scores, target, from_logits, dtype, sweep, add)
    if not from_logits:
        return rows

    def second_pass() -> Array:
        shift = sweep(_maximum, scores, rows[1], dtype)
        return xp.stack([rows[0], shift, sweep(_row_total(True, add), scores, shift, dtype)])

    return cond(xp.any(wanted & (rows[2] > OVERFLOW)), second_pass, lambda: rows)


def gradient(
    scores: Array, is_label: Array, wanted: Array, shift: Array, upstream: Array, from_logits: bool
) -> Array:
    """The gradient of the scores from `upstream`, that of the rows, and in its dtype.

    The shift is a constant, so this expression can itself be differentiated.
    """
    wanted = wanted[..., None]
    result = upstream[2][..., None]
    if from_logits:
        shifted = backend.cast(scores, dtype_name(shift)) - shift[..., None]
        result = result * xp.exp(xp.where(wanted, shifted, -math.inf))
    return result + xp.where(is_label, upstream[0][..., None], 0)
