"""Stateless functions, for a figure without a metric's state.

They score tokens the way the metrics do, and can be traced and differentiated.
"""

import math
from collections.abc import Sequence
from typing import Any

from keras_perplexity._backends import Array, backend
from keras_perplexity._backends.arrays import (
    accurate_sum,
    cast,
    dtype_name,
    entry_point,
    namespace,
    read_values,
)
from keras_perplexity._core import arguments, shared_pass
from keras_perplexity._core.arguments import MaskTokenId
from keras_perplexity._core.errors import wrong_kind_message
from keras_perplexity._core.inputs import read_batch, read_scores
from keras_perplexity._core.tokens import Options, WeightedLosses, losses_and_weights, score_batch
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

    Returns:
        A tensor of the labels' shape, in float32 unless `y_pred` is float64.

    Raises:
        ValueError: For a wrong shape or type, and in an eager call for a wrong value at a scored
            position. A compiled call gives NaN there.

    >>> nll = token_nll([0, -100], [[0.5, 0.5], [0.9, 0.1]], mask_token_id=-100)
    >>> [round(float(x), 4) for x in nll]
    [0.6931, 0.0]
    """
    tokens = _score(
        y_true, y_pred, sample_weight=None, from_logits=from_logits, mask_token_id=mask_token_id
    )
    return _to_result(tokens.losses, like=y_pred)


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

    Args:
        y_true: Token ids of any shape, such as `(batch, length)`.
        y_pred: Probabilities, logits or `LazyLogits`, of that shape plus a vocabulary axis.
        sample_weight: A scalar, or a weight for each sequence or each token.
        from_logits: Whether `y_pred` holds logits.
        mask_token_id: A label, or several, to leave out.
        axis: The labels' axes to average over. `None` gives one value, and `-1` one for each
            sequence.

    Returns:
        A tensor with the labels' other axes, in float32 unless `y_pred` is float64.

    Raises:
        ValueError: For a wrong shape or type, and in an eager call for a wrong value at a scored
            position. A compiled call then gives NaN.

    >>> values = perplexity([[0], [1]], [[[0.5, 0.5]], [[0.75, 0.25]]], axis=-1)
    >>> [round(float(x), 4) for x in values]
    [2.0, 4.0]
    """
    losses, weights = _score(y_true, y_pred, sample_weight, from_logits, mask_token_id)
    if axis is not None:
        axes = axis if isinstance(axis, Sequence) else [axis]
        axis = tuple(_read_axis(each, rank=len(losses.shape)) for each in axes)
    xp = namespace(losses)
    nats = accurate_sum(weights * losses, axis)
    total_weight = accurate_sum(weights, axis)
    has_mean = (total_weight > 0) & (total_weight < math.inf)
    mean_loss = xp.where(has_mean, nats / total_weight, math.nan)
    return _to_result(xp.exp(mean_loss), like=y_pred)


@entry_point
def distribution_perplexity(p: Any, from_logits: bool = False, axis: int = -1) -> Array:
    """Return `2 ** H(p)` along `axis`: the number of equally likely outcomes `p` is worth.

    `H(p) = -sum(p * log2(p))`, with `0 log 0 = 0`.

    Args:
        p: Probabilities or counts, which are divided by their sum; or logits.
        from_logits: Whether `p` holds logits.
        axis: The axis of outcomes.

    Returns:
        A tensor with the other axes of `p`, in float32 unless `p` is float64.

    Raises:
        ValueError: If `p` has no such axis, and in an eager call for a negative probability.

    >>> round(float(distribution_perplexity([1 / 6] * 6)), 4)
    6.0
    """
    scores = read_scores(p, "p", from_logits=from_logits)
    rank = len(scores.shape)
    if rank > 0:
        axis = _read_axis(axis, rank)
    if rank == 0 or scores.shape[axis] == 0:
        raise ValueError(f"`p` needs an axis of outcomes. Received: shape {tuple(scores.shape)}.")
    xp = namespace(scores)
    scores = cast(scores, _result_dtype(scores) if backend.is_tensor(scores) else "float64")

    # A mass is a probability divided by the largest one, so that no sum can overflow.
    if from_logits:
        log_masses = scores - xp.amax(scores, axis=axis, keepdims=True)
        masses = xp.exp(log_masses)
    else:
        scores = _refuse_negative(scores)
        masses = scores / xp.amax(scores, axis=axis, keepdims=True)
        log_masses = xp.log(xp.where(masses == 0, 1, masses))  # The 1 keeps the gradient finite.
    total_mass = accurate_sum(masses, axis)
    weighted_logs = masses * xp.where(masses == 0, 0, log_masses)
    mean_log_mass = accurate_sum(weighted_logs, axis) / total_mass
    return _to_result(total_mass * xp.exp(-mean_log_mass), like=p)


def _score(
    y_true: Any, y_pred: Any, sample_weight: Any, from_logits: bool, mask_token_id: MaskTokenId
) -> WeightedLosses:
    masked_ids = arguments.as_id_tuple(arguments.read_mask_token_id(mask_token_id))
    options = Options(masked_ids, differentiable=True)
    y_pred = shared_pass.losses_if_lazy(y_true, y_pred, sample_weight, options)
    batch = read_batch(y_true, y_pred, sample_weight, from_logits=bool(from_logits))
    return score_batch(batch, options, losses_and_weights)


def _read_axis(axis: Any, rank: int) -> int:
    return arguments.integer(axis, "axis", low=-rank, high=rank - 1)


def _refuse_negative(probabilities: Array) -> Array:
    """Raise for a negative probability. Nothing can raise in a trace, so there it becomes NaN."""
    xp = namespace(probabilities)
    is_negative = probabilities < 0
    any_negative = xp.any(is_negative)
    if backend.is_concrete(any_negative) and any_negative:
        message = wrong_kind_message("`p`", from_logits=False)
        raise ValueError(f"{message} Received: {read_values(probabilities).min()}.")
    return xp.where(is_negative, math.nan, probabilities)


def _result_dtype(given: Any) -> str:
    is_float64 = hasattr(given, "dtype") and dtype_name(given) == "float64"
    return "float64" if is_float64 else "float32"


def _to_result(value: Array, like: Any) -> Array:
    """Return a tensor on the device of the user's predictions, in float64 only if those are."""
    if isinstance(like, LazyLogits):
        like = like.hidden
    return backend.to_tensor(cast(value, _result_dtype(like)), like)
