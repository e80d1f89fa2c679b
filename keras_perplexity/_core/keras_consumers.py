"""Keras's own sparse cross-entropy and accuracy, computed from a `LazyLogits`.

`_keras/patches/lazy_consumers.py` sends them here. Only each token's loss, and whether its label
wins, are ours. Keras's own code weights and reduces them, so the figures are Keras's.
"""

import math
from typing import Any, NamedTuple

import keras

from keras_perplexity._backends import Array, backend
from keras_perplexity._backends.arrays import cast, dtype_name, entry_point
from keras_perplexity._core import shared_pass
from keras_perplexity._core.inputs import read_batch
from keras_perplexity._core.needs import needs_of_accuracy, token_weights_or_none
from keras_perplexity._core.tokens import Options, Tokens, score_batch
from keras_perplexity._fused.logit_factors import LogitFactors
from keras_perplexity._keras import internals, masks


class KerasReduction(keras.losses.Loss):
    """Applies Keras's own weighting and reduction to losses that are given as `y_pred`."""

    def call(self, y_true: Any, y_pred: Any) -> Array:
        return y_pred

    def reduce(self, losses: Array, sample_weight: Any) -> Array:
        return self(y_true=losses, y_pred=losses, sample_weight=sample_weight)


class _TokenLosses(NamedTuple):
    losses: Array
    unmasked: Array


def _losses_and_mask(tokens: Tokens) -> _TokenLosses:
    return _TokenLosses(tokens.losses, tokens.unmasked)


@entry_point
def sparse_crossentropy(
    loss: keras.Loss, y_true: Any, lazy: LogitFactors, sample_weight: Any
) -> Array:
    settings = internals.sparse_loss_settings(loss)
    assert settings is not None
    if not settings.from_logits:
        raise ValueError(
            "`LazyLogits` are logits, but the loss takes probabilities. Pass it `from_logits=True`."
        )
    # The mask is kept privately, because Keras's own loss would not hand it to Keras's metrics.
    masks.carry_mask_out_of_grad(lazy.hidden, masks.attach_private_mask)
    masked_ids = () if settings.ignore_class is None else (int(settings.ignore_class),)
    min_dtype = "float64" if loss.dtype == "float64" else "float32"
    token_weights = token_weights_or_none(sample_weight, lazy)
    # The gradient is known in advance only if Keras will sum with these very weights. It rounds
    # them to the loss's dtype.
    has_other_weights = sample_weight is not None and token_weights is None
    sums_with_our_weights = not has_other_weights and loss.dtype == min_dtype
    is_summed = sums_with_our_weights and loss.reduction not in (None, "none")
    options = Options(masked_ids, min_dtype, differentiable=True, is_summed=is_summed)

    predictions = shared_pass.losses_if_lazy(y_true, lazy, token_weights, options)
    nonzero_mask = None if token_weights is None else keras.ops.not_equal(token_weights, 0)
    batch = read_batch(y_true, predictions, nonzero_mask, from_logits=True)
    each = score_batch(batch, options, _losses_and_mask)

    like = batch.source.main_array
    losses = backend.to_tensor(cast(each.losses, min_dtype), like)
    if masked_ids or batch.mask is not None:
        losses = masks.attach_mask(losses, backend.to_tensor(each.unmasked, like))
    return KerasReduction(loss.name, loss.reduction, loss.dtype).reduce(losses, sample_weight)


class AccuracyInputs(NamedTuple):
    y_true: Array
    y_pred: Array
    sample_weight: Array


@entry_point
def accuracy_inputs(y_true: Any, lazy: LogitFactors, sample_weight: Any) -> AccuracyInputs:
    """Return 0 as every label, scores of two classes, and the sample weights.

    Class 0 wins where the true label has the largest logit, so the accuracy is the same.
    """
    token_weights = token_weights_or_none(sample_weight, lazy)
    needs = needs_of_accuracy(is_weighted=token_weights is not None)
    request = shared_pass.Request(y_true, token_weights, needs)
    results = shared_pass.results_for_metric(lazy, request)
    is_top1 = backend.to_tensor(results.is_top1)
    scores = keras.ops.stack([is_top1, 1 - is_top1], axis=-1)
    mask = masks.mask_of(lazy.hidden)
    if mask is not None:
        scores = masks.attach_mask(scores, mask)
    labels = keras.ops.zeros_like(is_top1)
    return AccuracyInputs(labels, scores, _weights_or_nan(is_top1, sample_weight))


def _weights_or_nan(is_top1: Array, sample_weight: Any) -> Array:
    """Return the sample weights, which are all NaN if `is_top1` holds a NaN.

    That marks an overwritten kernel, and must make the accuracy NaN. The scores cannot carry it
    there, because Keras takes their `argmax`.
    """
    if sample_weight is None:
        sample_weight = keras.ops.ones_like(is_top1)
    weights = keras.ops.convert_to_tensor(sample_weight, dtype=dtype_name(is_top1))
    has_nan = keras.ops.any(keras.ops.isnan(is_top1))
    return keras.ops.where(has_nan, math.nan, weights)
