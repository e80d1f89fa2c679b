"""What every kernel takes and returns.

A row is one token's scores over the vocabulary. For logits, its loss is

    log(sum(exp(row - shift))) + shift - row[label]

for any shift. Most kernels shift by the label's own logit, which saves a pass for the row's
maximum. Only if the sum then passes `OVERFLOW` is the row read again, shifted by its maximum.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from keras_perplexity._backends import Array

OVERFLOW = 1e26
"""A total past this (a loss of 60) is redone, long before a float32 sum would overflow."""

LOWEST = {name: float(np.finfo(name).min) for name in ("float32", "float64")}
"""The shift in place of a label's logit of -inf. Then the total overflows and the row is redone,
where `-inf - -inf` would give NaN."""


class Rows(NamedTuple):
    """The input of a kernel, which gets its three arrays as NumPy arrays or else all as tensors.

    Until `routes.run_kernel` converts them, they may be mixed.
    """

    scores: Array
    """Logits or probabilities, of shape `(..., vocab_size)`, in any float dtype."""
    labels: Array
    """Valid int32 ids, of shape `(...)`."""
    scored: Array
    """Booleans of shape `(...)`. A kernel may skip other rows, and their results mean nothing."""
    from_logits: bool
    dtype: str
    """The dtype of the arithmetic and of the results: "float32" or "float64"."""


class RowSums(NamedTuple):
    """The result of a kernel. Each array has the shape of the labels."""

    label_score: Array
    """The label's own logit or probability."""
    shift: Array
    """For logits, what was subtracted before `exp`. For probabilities it means nothing."""
    total: Array
    """For logits, `sum(exp(row - shift))`. For probabilities, `sum(row)`, or -inf if the row
    holds a negative value."""


class GradientFactors(NamedTuple):
    """The numbers for each row from which its gradient follows:

    logits          scale * exp(row - shift) + label_term * one_hot(label)
    probabilities   scale                    + label_term * one_hot(label)
    """

    scale: Array
    shift: Array
    label_term: Array


type Kernel = Callable[[Rows], RowSums]
type GradientKernel = Callable[..., Array]
"""It takes `Rows` and `GradientFactors`. The fast ones also take `in_place`, and then write the
result over the scores, which must be contiguous."""
