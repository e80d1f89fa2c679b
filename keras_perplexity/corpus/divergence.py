"""How far a model's predictions are from a reference model's, row by row.

The `scorer` calls this for each block of positions when `evaluate_corpus` has a `reference`.
Throughout, `p` is the reference's probability and `q` the model's.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from keras_perplexity._backends import Array, backend
from keras_perplexity._backends.arrays import cast, clip, convert_like, namespace, to_numpy
from keras_perplexity._kernels import blocks, threads

# On a CPU the rows are compared in chunks of this many values, so that temporaries stay in cache.
_CHUNK_VALUES = 2**17
# Up to this `log(q / p)` a term is computed with `expm1`. Past it nothing cancels, and `expm1`
# could overflow.
_MAX_SMALL_LOG_RATIO = 1.0
# This stands in for an infinite `log(q / p)`, so that its product with `p = 0` is 0 and not NaN.
_HUGE_LOG_RATIO = 1e30


class RowComparison(NamedTuple):
    """Two arrays with an entry for each row."""

    divergence: Array
    """`KL(reference || model)`, in nats."""
    same_top_token: Array
    """True where both put the same token first."""


class _Distribution(NamedTuple):
    probabilities: Array
    log_probabilities: Array


def compare_rows(model: Array, reference: Array, *, from_logits: bool) -> RowComparison:
    """Compare two sets of predictions of shape `(rows, vocabulary)`. The result is in NumPy."""
    on_accelerator = backend.is_tensor(model) and backend.device_type(model) != "cpu"
    if not on_accelerator:
        return _compare_in_chunks(to_numpy(model), to_numpy(reference), from_logits=from_logits)
    compared = _compare(model, convert_like(reference, model), from_logits=from_logits)
    return RowComparison(to_numpy(compared.divergence), to_numpy(compared.same_top_token))


def _compare_in_chunks(
    model: np.ndarray, reference: np.ndarray, *, from_logits: bool
) -> RowComparison:
    divergence = np.zeros(len(model))
    same_top_token = np.zeros(len(model), "bool")

    def compare_chunk(rows: slice) -> None:
        compared = _compare(model[rows], reference[rows], from_logits=from_logits)
        divergence[rows] = compared.divergence
        same_top_token[rows] = compared.same_top_token

    _for_each_chunk(compare_chunk, model.shape)
    return RowComparison(divergence, same_top_token)


def _for_each_chunk(function: Callable[[slice], None], shape: tuple[int, ...]) -> None:
    """Call `function` on each chunk of a matrix's rows, on the threads of `_kernels`."""

    def work(chunks: Iterator[blocks.Index]) -> None:
        for chunk in chunks:
            (rows,) = chunk  # The index of a matrix's chunk is one slice of rows.
            function(rows)

    threads.run_on_threads(work, list(blocks.slice_rows(shape, _CHUNK_VALUES)))


def _compare(model: Array, reference: Array, *, from_logits: bool) -> RowComparison:
    xp = namespace(model)
    terms = _divergence_terms(
        model=_normalize(model, from_logits=from_logits),
        reference=_normalize(reference, from_logits=from_logits),
    )
    same_top_token = xp.argmax(model, -1) == xp.argmax(reference, -1)
    return RowComparison(divergence=xp.sum(terms, axis=-1), same_top_token=same_top_token)


def _divergence_terms(model: _Distribution, reference: _Distribution) -> Array:
    """Return a term for each token of the vocabulary. Their sum is the divergence.

    In `sum(p * log(p / q))`, terms of both signs cancel, and leave rounding of 1e-6 or more.
    As both distributions sum to 1, adding `q - p` to each term changes nothing. With
    `d = log(q / p)`, a term is then `p * (exp(d) - 1 - d)`: never negative, and of second
    order in any error of `d`.
    """
    p = reference.probabilities
    q = model.probabilities
    xp = namespace(p)

    log_ratio = model.log_probabilities - reference.log_probabilities
    # Where the reference rules a token out, that difference is infinite or NaN. The term is `q`.
    log_ratio = xp.where(reference.log_probabilities == -math.inf, 0, log_ratio)

    small_log_ratio = clip(log_ratio, -math.inf, _MAX_SMALL_LOG_RATIO)
    terms_if_small = p * (xp.expm1(small_log_ratio) - small_log_ratio)

    # This is the same term, with `p * exp(d)` written as `q`.
    large_log_ratio = clip(log_ratio, 0.0, _HUGE_LOG_RATIO)
    terms_if_large = q - p - p * large_log_ratio

    is_large = (log_ratio > _MAX_SMALL_LOG_RATIO) | (p == 0)
    return xp.where(is_large, terms_if_large, terms_if_small)


def _normalize(predictions: Array, *, from_logits: bool) -> _Distribution:
    """Turn logits, or probabilities that may not sum to 1, into a distribution in float32."""
    xp = namespace(predictions)
    predictions = cast(predictions, "float32")
    if from_logits:
        log_masses = predictions - xp.amax(predictions, axis=-1, keepdims=True)
        masses = xp.exp(log_masses)
    else:
        log_masses = xp.log(predictions)
        masses = predictions
    total = xp.sum(masses, axis=-1, keepdims=True)
    return _Distribution(probabilities=masses / total, log_probabilities=log_masses - xp.log(total))
