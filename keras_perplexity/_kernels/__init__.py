"""Rows of scores and valid labels become a loss for each row.

This is the only expensive step, so only it has a version for each backend. Every version
is a function `reduce_rows(scores, labels, wanted, from_logits, dtype)` that leaves its
inputs unchanged and returns three stacked arrays in the labels' shape:

    target   the label's own score
    shift    for logits, what was subtracted before `exp`
    total    for logits, `sum(exp(row - shift))`;
             for probabilities, `sum(row)`, or -inf if the row holds a negative value

Most versions shift by the target, which needs no pass for the maximum. Only if a total then
passes `formula.OVERFLOW` is the row read again, with its maximum as the shift. Rows that are
not `wanted` may be skipped, and their results mean nothing. With labels in NumPy the result
may be either kind of array; with labels in a tensor it is a differentiable tensor.
"""

import importlib

import numpy as np

from keras_perplexity._arrays import beside, cast, namespace
from keras_perplexity._backends import NAME, Array, backend
from keras_perplexity._kernels import portable

_tuned = importlib.import_module(f"{__name__}.{NAME}")


def row_losses(
    scores: Array, labels: Array, wanted: Array, from_logits: bool, dtype: str
) -> tuple[Array, Array]:
    """Return each row's loss (0 if not wanted), and whether it has a negative probability."""
    if not tuple(labels.shape):
        losses, negative = row_losses(scores[None], labels[None], wanted[None], from_logits, dtype)
        return losses[0], negative[0]
    kernel = _tuned if backend.is_tensor(scores) else portable
    rows = beside(kernel.reduce_rows(scores, labels, wanted, from_logits, dtype), labels)
    xp = namespace(rows)
    rows = xp.where(wanted, rows, 1)
    if xp is np:
        rows = cast(rows, "float64")
    target, shift, total = rows[0], rows[1], rows[2]
    losses = xp.log(total) + (shift - target if from_logits else -xp.log(target))
    return losses, total < 0
