"""Stateless functions. They can be traced and differentiated."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_perplexity._backends import Array, backend
from keras_perplexity._backends.arrays import (
    cast,
    dtype_name,
    entry_point,
    namespace,
    sum_tokens,
    to_numpy,
)
from keras_perplexity._core import arguments as _arguments
from keras_perplexity._core import errors as _faults
from keras_perplexity._core import inputs as _inputs
from keras_perplexity._core import tokens as _tokens
from keras_perplexity._core.arguments import MaskTokenId
from keras_perplexity.lazy_logits import LazyLogits


@entry_point
def token_nll(
    y_true: Any, y_pred: Any, from_logits: bool = False, mask_token_id: MaskTokenId = None
) -> Array:
    """Return `-log p(label)` in nats for each token, and 0 where it is masked.

    Args:
        y_true: Token ids of any shape, which is the shape of the result.
        y_pred: Probabilities, logits or `LazyLogits`, of that shape plus a vocabulary axis.
        from_logits: Whether `y_pred` holds logits.
        mask_token_id: A label, or several, to leave out.

    >>> nll = token_nll([0, -100], [[0.5, 0.5], [0.9, 0.1]], mask_token_id=-100)
    >>> [round(float(x), 4) for x in nll]
    [0.6931, 0.0]
    """
    losses, _ = _score(y_true, y_pred, None, from_logits, mask_token_id)
    return _result(losses, y_pred)


@entry_point
def perplexity(
    y_true: Any,
    y_pred: Any,
    sample_weight: Any = None,
    from_logits: bool = False,
    mask_token_id: MaskTokenId = None,
    axis: int | Sequence[int] | None = None,
) -> Array:
    """Return `exp(sum(w * nll) / sum(w))` over `axis`, and NaN where nothing is scored.

    `axis` counts the labels' axes: `None` gives one value and `-1` one for each sequence.
    The other arguments are those of `Perplexity` and its `update_state`.

    >>> values = perplexity([[0], [1]], [[[0.5, 0.5]], [[0.75, 0.25]]], axis=-1)
    >>> [round(float(x), 4) for x in values]
    [2.0, 4.0]
    """
    losses, weights = _score(y_true, y_pred, sample_weight, from_logits, mask_token_id)
    xp, rank = namespace(losses), len(losses.shape)
    if axis is not None:
        axes = axis if isinstance(axis, Sequence) else [axis]
        axis = tuple(_arguments.integer(a, "axis", -rank, rank - 1) for a in axes)
    nats, weight = sum_tokens(weights * losses, axis), sum_tokens(weights, axis)
    mean = xp.where((weight > 0) & (weight < math.inf), nats / weight, math.nan)
    return _result(xp.exp(mean), y_pred)


@entry_point
def distribution_perplexity(p: Any, from_logits: bool = False, axis: int = -1) -> Array:
    """Return `2 ** H(p)` along `axis`: the number of equally likely outcomes `p` is worth.

    `H(p) = -sum(p * log2(p))`, with `0 log 0 = 0`.

    Args:
        p: Probabilities or counts, which are divided by their sum; or logits.
        from_logits: Whether `p` holds logits.
        axis: The axis of outcomes.

    >>> round(float(distribution_perplexity([1 / 6] * 6)), 4)
    6.0
    """
    x = _inputs.read_scores(p, from_logits, "p")
    rank = len(x.shape)
    if rank == 0 or x.shape[_arguments.integer(axis, "axis", -rank, rank - 1)] == 0:
        raise ValueError(f"`p` needs an axis of outcomes. Received: shape {tuple(x.shape)}.")
    xp = namespace(x)
    x = cast(x, "float64" if xp is np else _result_dtype(x))
    if from_logits:
        logs = x - xp.amax(x, axis=axis, keepdims=True)
        x = xp.exp(logs)
    else:
        negative = xp.any(x < 0)
        if backend.is_concrete(negative) and negative:
            raise ValueError(
                f"{_faults.NEGATIVE_PROBABILITY.format('`p`')} Received: {to_numpy(x).min()}."
            )
        x = xp.where(x < 0, math.nan, x)
        x = x / xp.amax(x, axis=axis, keepdims=True)
        logs = xp.log(xp.where(x == 0, 1, x))
    mass = sum_tokens(x, axis)
    mean_log = sum_tokens(x * xp.where(x == 0, 0, logs), axis) / mass
    return _result(mass * xp.exp(-mean_log), p)


def _score(
    y_true: Any, y_pred: Any, sample_weight: Any, from_logits: bool, mask_token_id: MaskTokenId
) -> tuple[Array, Array]:
    ids = _arguments.token_ids(mask_token_id)
    options = _tokens.Options(ids, differentiable=True)
    batch = _inputs.read_batch(y_true, y_pred, sample_weight, bool(from_logits))
    return _tokens.summarize(_tokens.losses_and_weights, options, batch)


def _result_dtype(given: Any) -> str:
    return "float64" if hasattr(given, "dtype") and dtype_name(given) == "float64" else "float32"


def _result(value: Array, given: Any) -> Array:
    given = given.hidden if isinstance(given, LazyLogits) else given
    return backend.to_tensor(cast(value, _result_dtype(given)), like=given)
