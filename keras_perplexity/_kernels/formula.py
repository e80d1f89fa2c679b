"""Kernels written as plain expressions over tensors, for a compiler to fuse."""

import math
from collections.abc import Callable

from keras_perplexity._backends import Array, backend, compiler
from keras_perplexity._backends.arrays import dtype_name, stack, unstack
from keras_perplexity._kernels.contract import LOWEST, OVERFLOW, GradientFactors, Rows, RowSums

xp = backend.xp


def one_pass(rows: Rows) -> RowSums:
    """The kernel for XLA, which makes one reduction of it."""

    def read_scores() -> Array:
        return backend.cast(rows.scores, rows.dtype)

    label_score = backend.take_along_last_axis(rows.scores, rows.labels)
    label_score = backend.cast(label_score, rows.dtype)
    stacked = shift_by_label(read_scores, label_score, rows.scored, from_logits=rows.from_logits)
    return RowSums(*unstack(stacked))


def shift_by_label(
    read_scores: Callable[[], Array], label_score: Array, scored: Array, *, from_logits: bool
) -> Array:
    """Shift by the label's score, and start again with the maximum if a scored row overflows.

    The result is a stacked `RowSums`, as a branch returns one array.

    XLA stores a tensor that two branches share, which here would be the scores in float32. So
    each branch calls `read_scores` for itself.
    """

    def sums_with(shift: Array) -> Array:
        row_terms = terms(read_scores(), shift[..., None], from_logits=from_logits)
        return stack(RowSums(label_score, shift, total=xp.sum(row_terms, axis=-1)))

    lowest = LOWEST[dtype_name(label_score)]
    first_pass = sums_with(xp.where(label_score < lowest, lowest, label_score))
    if not from_logits:
        return first_pass
    # If the second branch did any work, XLA would drop the condition and always run both passes.
    # TensorFlow would move the stacking into that branch, unless the condition reads its result.
    totals = RowSums(*unstack(first_pass)).total
    any_overflowed = xp.any(scored & (totals > OVERFLOW))
    return backend.cond(
        any_overflowed,
        if_true=lambda: sums_with(xp.amax(read_scores(), axis=-1)),
        if_false=lambda: first_pass,
    )


def two_passes(rows: Rows) -> RowSums:
    """The kernel for torch's compiler. It shifts by the maximum, in one pass on a GPU."""
    scores = backend.cast(rows.scores, rows.dtype)
    label_score = backend.take_along_last_axis(scores, rows.labels)
    shift = scores.amax(-1, keepdim=True) if rows.from_logits else label_score[..., None]
    row_terms = terms(scores, shift, from_logits=rows.from_logits)
    if scores.is_cpu:  # There a float32 sum would drop small terms after a large one.
        row_terms = backend.cast(row_terms, "float64")
    total = backend.cast(row_terms.sum(-1, keepdim=True), rows.dtype)
    return RowSums(label_score, shift[..., 0], total[..., 0])


def terms(scores: Array, shift: Array, *, from_logits: bool) -> Array:
    """Return what `RowSums.total` adds up."""
    if from_logits:
        return xp.exp(scores - shift)
    return xp.where(scores < 0, -math.inf, scores)


def gradient(rows: Rows, factors: GradientFactors) -> Array:
    """The only gradient that serves probabilities, or can itself be differentiated."""
    # torch's compiler would inline the steps for each row into the expression for each logit.
    # It would then find that too long to fuse, and store the gradient twice.
    scale = compiler.materialize(factors.scale)[..., None]
    shift = compiler.materialize(factors.shift)[..., None]
    label_term = compiler.materialize(factors.label_term)[..., None]

    result = scale
    if rows.from_logits:
        shifted = backend.cast(rows.scores, rows.dtype) - shift
        shifted = xp.where(rows.scored[..., None], shifted, -math.inf)
        result = scale * xp.exp(shifted)
    vocab_size = backend.shape(rows.scores)[-1]
    classes = backend.arange(vocab_size, like=rows.scores)
    # JAX can be set to refuse broadcasts between ranks, so the tokens' axes are added here.
    new_axes = (None,) * len(rows.labels.shape)
    is_label = classes[new_axes] == rows.labels[..., None]
    return result + xp.where(is_label, label_term, 0)
