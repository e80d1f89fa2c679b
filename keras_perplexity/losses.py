"""`TokenCrossentropy`: a Keras loss that gets each token's loss the way the metrics do."""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras

from keras_perplexity._backends import Array, backend
from keras_perplexity._backends.arrays import (
    INT32_MAX,
    accurate_sum,
    as_array,
    cast,
    dtype_name,
    entry_point,
    is_integer,
)
from keras_perplexity._core import arguments, shared_pass
from keras_perplexity._core.arguments import MaskTokenId
from keras_perplexity._core.inputs import Batch, Predictions, read_batch, read_predictions
from keras_perplexity._core.keras_consumers import KerasReduction
from keras_perplexity._core.labels import to_ids
from keras_perplexity._core.sources import Losses, Scores
from keras_perplexity._core.tokens import Options, Tokens, score_batch
from keras_perplexity._fused.logit_factors import LogitFactors
from keras_perplexity._keras import masks
from keras_perplexity._keras.bases import StepAwareLoss


class _Unreduced(NamedTuple):
    weighted_losses: Array
    unmasked: Array


def _keep_each_token(tokens: Tokens) -> _Unreduced:
    return _Unreduced(tokens.weights * tokens.losses, tokens.unmasked)


class _Sums(NamedTuple):
    weighted_loss: Array
    num_unmasked: Array
    weight: Array


def _sum_over_tokens(tokens: Tokens) -> _Sums:
    return _Sums(
        weighted_loss=accurate_sum(tokens.weights * tokens.losses),
        num_unmasked=accurate_sum(cast(tokens.unmasked, dtype_name(tokens.weights))),
        weight=accurate_sum(tokens.weights),
    )


@keras.saving.register_keras_serializable(package="keras_perplexity")
class TokenCrossentropy(StepAwareLoss):
    """Sparse cross-entropy of logits, in one pass and without a float32 copy.

    It stands in for `SparseCategoricalCrossentropy(from_logits=True, ignore_class=...)`,
    under the input rules of `Perplexity`. A position of weight 0 gets a gradient of
    exactly 0, whatever it holds.

    Args:
        mask_token_id: A label, or several, to leave out. It may be outside the vocabulary.
        reduction: `"sum_over_batch_size"` or `"mean"` divides the weighted sum by the
            number of unmasked tokens, and `"mean_with_sample_weight"` by their weight.
            `"sum"` does not divide. `None` or `"none"` gives each token's weighted loss.
        name: The loss's name.
        dtype: `"float64"` for 64-bit arithmetic. Any other float gives float32.
        from_logits: Must be true.

    Calling it with `(y_true, y_pred, sample_weight=None)` gives the loss in nats, as a tensor.
    `y_pred` holds logits or is a `LazyLogits`.

    Raises:
        ValueError: For a wrong argument. A call raises it for a wrong shape or type, and an eager
            one for a wrong value at a scored position. A compiled call then gives NaN.

    >>> loss = TokenCrossentropy(mask_token_id=-100)
    >>> round(float(loss([[0, -100]], [[[0.0, 0.0], [9.0, 1.0]]])), 4)
    0.6931
    """

    def __init__(
        self,
        mask_token_id: MaskTokenId = None,
        reduction: str | None = "sum_over_batch_size",
        name: str = "token_crossentropy",
        dtype: Any = None,
        from_logits: bool = True,
    ) -> None:
        if not from_logits:
            raise ValueError(
                "`TokenCrossentropy` takes only logits, as a softmax output underflows and "
                "loses its gradient. Remove the softmax. Received: from_logits=False"
            )
        self._sums_dtype = arguments.compute_dtype(dtype)
        super().__init__(name=name, reduction=reduction, dtype=dtype)
        self.mask_token_id = arguments.read_mask_token_id(mask_token_id)

    # The inherited method would cast the logits, and the labels too, to the loss's dtype.
    @entry_point
    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Array:
        _refuse_to_cut_a_gradient(y_pred)
        # In a JAX training step, this keeps the mask for the metrics that run after the loss.
        masked_tensor = y_pred.hidden if isinstance(y_pred, LogitFactors) else y_pred
        masks.carry_mask_out_of_grad(masked_tensor, masks.attach_mask)
        if type(self).call is not TokenCrossentropy.call:
            return self._reduce_overridden_call(y_true, y_pred, sample_weight)
        options = self._options()._replace(is_summed=self.reduction not in (None, "none"))
        y_pred = shared_pass.losses_if_lazy(y_true, y_pred, sample_weight, options)
        return self._reduce(read_batch(y_true, y_pred, sample_weight, from_logits=True))

    @entry_point
    def call(self, y_true: Any, y_pred: Any) -> Array:
        """Return each token's loss, unweighted. A subclass may override this."""
        y_pred = shared_pass.losses_if_lazy(
            y_true, y_pred, sample_weight=None, options=self._options()
        )
        batch = read_batch(y_true, y_pred, sample_weight=None, from_logits=True)
        each = self._score(batch, _keep_each_token)
        return masks.attach_mask(each.weighted_losses, cast(each.unmasked, "bool"))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "dtype": self.dtype, "mask_token_id": self.mask_token_id}

    def _reduce(self, batch: Batch) -> Array:
        if self.reduction in (None, "none"):
            return self._score(batch, _keep_each_token).weighted_losses
        sums = self._score(batch, _sum_over_tokens)
        if self.reduction == "sum":
            return sums.weighted_loss
        if self.reduction == "mean_with_sample_weight":
            return backend.mean_over_replicas(sums.weighted_loss, sums.weight)
        return backend.mean_over_replicas(sums.weighted_loss, sums.num_unmasked)

    def _reduce_overridden_call(self, y_true: Any, y_pred: Any, sample_weight: Any) -> Array:
        """Weight and reduce what a subclass's `call` returns. It gets tensors or a `LazyLogits`."""
        labels = as_array(y_true, "y_true")
        if not backend.is_tensor(labels) and is_integer(labels):
            labels = to_ids(labels)  # JAX would silently narrow a wrong label into a valid one.
        labels = backend.to_tensor(labels)
        predictions = read_predictions(y_pred, from_logits=True)
        source = predictions.source
        if isinstance(source, Scores):
            y_pred = cast(backend.to_tensor(source.scores), self._sums_dtype)
            if predictions.mask is not None:  # The cast may have dropped it.
                y_pred = masks.attach_mask(y_pred, predictions.mask)
        losses = self.call(labels, y_pred)

        if not _is_one_for_each_token(losses, labels, num_token_axes=len(source.shape) - 1):
            # These losses are not one for each token, so no token mask applies to them.
            reduction = KerasReduction(self.name, self.reduction, self._sums_dtype)
            return reduction.reduce(losses, sample_weight)
        vocab_size = source.shape[-1] or INT32_MAX  # It may be unknown at trace time.
        # As in Keras, a mask that `call` has attached to its result applies too.
        mask = _intersect_masks(predictions.mask, masks.mask_of(losses))
        computed = Predictions(Losses(losses, vocab_size), mask)
        return self._reduce(read_batch(labels, computed, sample_weight, from_logits=True))

    def _score[Summary: (_Unreduced, _Sums)](
        self, batch: Batch, summarize: Callable[[Tokens], Summary]
    ) -> Summary:
        """Return the summary as tensors of the loss's dtype, on the device of the predictions."""
        summary = score_batch(batch, self._options(), summarize)
        like = batch.source.main_array
        tensors = [backend.to_tensor(cast(x, self._sums_dtype), like) for x in summary]
        return type(summary)(*tensors)

    def _options(self) -> Options:
        masked_ids = arguments.as_id_tuple(self.mask_token_id)
        return Options(masked_ids, self._sums_dtype, differentiable=True)


def _is_one_for_each_token(losses: Array, labels: Array, num_token_axes: int) -> bool:
    losses_shape = tuple(losses.shape)
    matches_labels = tuple(labels.shape) in (losses_shape, (*losses_shape, 1))
    return len(losses_shape) == num_token_axes and matches_labels


def _intersect_masks(first: Array | None, second: Array | None) -> Array | None:
    """Keep a token only if both masks do. None keeps every token."""
    if first is None:
        return second
    if second is None:
        return first
    return keras.ops.logical_and(first, second)


def _refuse_to_cut_a_gradient(y_pred: Any) -> None:
    """On another backend, a torch tensor is read as a constant, and so could not be trained."""
    if backend.name == "torch":
        return
    arrays = [y_pred]
    if isinstance(y_pred, LogitFactors):
        arrays = [y_pred.hidden, y_pred.kernel, y_pred.bias]
    if any(getattr(x, "requires_grad", False) for x in arrays):
        raise ValueError(
            f"`y_pred` holds a torch tensor that needs a gradient, but Keras runs on "
            f"{backend.name}, where that would be lost. Set KERAS_BACKEND=torch before you import "
            "Keras. For the loss's value alone, pass `tensor.detach()`."
        )
