"""The kernel for JAX's compiled code on a CPU: a row's maximum, then its sum in integers.

On a CPU, XLA stores all the terms of a float sum before it adds them. It stores the operand of a
loop or a condition too, so either would copy the logits after a bias. But it fuses a reduction of
several integer arrays with all that comes before, stores nothing, and uses vector instructions.
So the maximum and the sum are both written as such a reduction.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from keras_perplexity._backends import Array, backend
from keras_perplexity._kernels import formula
from keras_perplexity._kernels.contract import Rows, RowSums

_NUM_SLICES = 8  # From 16 on, XLA stores what it slices.
_SUM_BITS = 30  # An int32 sum of up to this many bits cannot overflow.


def row_sums(rows: Rows) -> RowSums:
    """All arrays here keep a last axis of size 1, until the end."""
    label_score = backend.take_along_last_axis(rows.scores, rows.labels).astype(rows.dtype)
    label_score = label_score[..., None]
    scores = rows.scores.astype(rows.dtype)
    vocab_size = scores.shape[-1]
    maximum = _maximum(scores)

    # An integer sum needs terms of a known size. Those of logits are at most 1.
    unit = 1
    max_term = 1
    if not rows.from_logits:
        # Probabilities are divided by the largest. XLA multiplies by the reciprocal, which is 0
        # for the very largest floats. So the divisor is at most `1 / tiny`, a quarter of the
        # largest float, and a term is at most 4.
        tiny = jnp.finfo(scores.dtype).tiny
        unit = jnp.clip(maximum, tiny, 1 / tiny)
        max_term = 4

    # If the scores are a product, XLA would fuse that with the subtraction of the maximum, and
    # round it otherwise than it did for the maximum. These selections change no value, but they
    # keep the two operations apart.
    scores = jnp.where(scores > maximum, maximum, scores)
    label_score = jnp.where(label_score > maximum, maximum, label_score)

    def terms(start: int, end: int) -> Array:
        return formula.terms(scores[..., start:end], maximum, from_logits=rows.from_logits)

    # Splitting a term into digits is costly, so a few slices of the row are first added as floats.
    slice_size = vocab_size // _NUM_SLICES
    folded = terms(0, slice_size)
    for index in range(1, _NUM_SLICES):
        folded = folded + terms(index * slice_size, (index + 1) * slice_size)
    leftover = terms(_NUM_SLICES * slice_size, vocab_size)

    total = _fixed_point_sum(folded / unit, max_total=max_term * vocab_size) * unit
    total = total + leftover.sum(-1, keepdims=True)
    return RowSums(label_score[..., 0], shift=maximum[..., 0], total=total[..., 0])


def _maximum(x: Array) -> Array:
    """Read as integers, positive floats keep their order, and negative ones reverse it."""
    bits = _to_bits(x)
    limits = jnp.iinfo(bits.dtype)
    highest, lowest = _reduce_together(
        _Reduction(bits, lax.max, initial=limits.min),
        _Reduction(bits, lax.min, initial=limits.max),
    )
    has_positive = highest >= 0
    return lax.bitcast_convert_type(jnp.where(has_positive, highest, lowest), x.dtype)


def _fixed_point_sum(terms: Array, max_total: int) -> Array:
    """Add up the last axis, as precisely as a float holds the number 1.

    Each term is written as a few integer digits after the point, in a base so small that the sum
    of a digit over all terms fits an int32.
    """
    bits_per_digit = _SUM_BITS - max_total.bit_length()
    base = 2.0**bits_per_digit
    precision_bits = jnp.finfo(terms.dtype).nmant + 1
    # Each term loses what its digits leave out, so many terms need more bits.
    bits_needed = precision_bits + terms.shape[-1].bit_length()

    digits = []
    remainder = terms
    for _ in range(0, bits_needed, bits_per_digit):
        digit = jnp.floor(remainder * base)
        remainder = remainder * base - digit
        digits.append(_Reduction(digit.astype("int32"), lax.add, initial=0))
    # Digits cannot hold an infinity or a NaN. Joined by `or`, their bits remain one of the two.
    not_finite = _to_bits(jnp.where(jnp.isfinite(terms), 0, terms))
    not_finite_bits, *digit_sums = _reduce_together(
        _Reduction(not_finite, lax.bitwise_or, initial=0), *digits
    )

    total: Array = 0
    for digit_sum in reversed(digit_sums):
        total = (total + digit_sum.astype(terms.dtype)) / base
    return total + lax.bitcast_convert_type(not_finite_bits, terms.dtype)


class _Reduction(NamedTuple):
    array: Array
    combine: Callable[[Array, Array], Array]
    initial: int


def _reduce_together(*reductions: _Reduction) -> list[Array]:
    """Reduce the last axis of several arrays to size 1, in one operation of XLA's."""

    def combine_all(lefts: tuple[Array, ...], rights: tuple[Array, ...]) -> tuple[Array, ...]:
        triples = zip(reductions, lefts, rights, strict=True)
        return tuple(reduction.combine(left, right) for reduction, left, right in triples)

    arrays = tuple(reduction.array for reduction in reductions)
    initials = tuple(reduction.array.dtype.type(reduction.initial) for reduction in reductions)
    last_axis = arrays[0].ndim - 1
    results = lax.reduce(arrays, initials, combine_all, [last_axis])
    return [result[..., None] for result in results]


def _to_bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}")
