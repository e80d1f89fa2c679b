"""A Keras loss on the same kernel as the metrics."""

from typing import Any

import keras

from keras_perplexity._backends import Array, backend
from keras_perplexity._backends.arrays import as_array, cast, dtype_name, entry_point, sum_tokens
from keras_perplexity._core import arguments as _arguments
from keras_perplexity._core import tokens as _tokens
from keras_perplexity._core.arguments import MaskTokenId
from keras_perplexity._core.inputs import Batch, read_batch, read_scores
from keras_perplexity._core.sources import Losses
from keras_perplexity._fused.projection import Projection
from keras_perplexity._keras import internals as _keras
from keras_perplexity.lazy_logits import LazyLogits

Shape = tuple[int | None, ...]


def _each(tokens: _tokens.Tokens) -> list[Array]:
    return [tokens.weights * tokens.losses, tokens.unmasked]


def _sums(tokens: _tokens.Tokens) -> list[Array]:
    unmasked = cast(tokens.unmasked, dtype_name(tokens.weights))
    return [sum_tokens(x) for x in (tokens.weights * tokens.losses, unmasked, tokens.weights)]


def _one_for_each_token(losses: Shape, labels: Shape, predictions: Shape) -> bool:
    return len(losses) == len(predictions) - 1 and labels in (losses, (*losses, 1))


class _Reduce(keras.losses.Loss):
    """Keras's own weighting and reduction, of losses that are given as `y_pred`."""

    def call(self, y_true: Any, y_pred: Any) -> Array:
        return y_pred


@keras.saving.register_keras_serializable(package="keras_perplexity")
class TokenCrossentropy(keras.losses.Loss):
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
        self._precision = _arguments.precision(dtype)
        super().__init__(name=name, reduction=reduction, dtype=dtype)
        self.mask_token_id = _arguments.token_ids(mask_token_id)

    # The inherited method would cast the logits, and the labels too, to the loss's dtype.
    @entry_point
    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Array:
        _keras.carry_mask(y_pred.hidden if isinstance(y_pred, LazyLogits) else y_pred)
        if type(self).call is TokenCrossentropy.call:
            batch = read_batch(y_true, y_pred, sample_weight, True)
        else:
            y_true = backend.to_tensor(as_array(y_true, "y_true"))
            if isinstance(y_pred, LazyLogits):
                given = Projection.read(y_pred)
                mask, shape = given.mask, given.shape
            else:
                mask = _keras.mask_of(y_pred)
                y_pred = cast(backend.to_tensor(read_scores(y_pred, True)), self._precision)
                shape = tuple(y_pred.shape)
            losses = self.call(y_true, y_pred)
            if not _one_for_each_token(tuple(losses.shape), tuple(y_true.shape), shape):
                reduce = _Reduce(self.name, self.reduction, self._precision)
                return reduce(losses, losses, sample_weight)
            source = Losses((losses,), mask, shape[-1] or 2**31 - 1)
            batch = read_batch(y_true, source, sample_weight, True)
        if self.reduction in (None, "none"):
            return self._run(_each, batch)[0]
        loss, count, weight = self._run(_sums, batch)
        if self.reduction == "sum":
            return loss
        by_weight = self.reduction == "mean_with_sample_weight"
        return backend.mean_over_replicas(loss, weight if by_weight else count)

    @entry_point
    def call(self, y_true: Any, y_pred: Any) -> Array:
        """Return each token's loss, unweighted. A subclass may override this."""
        losses, unmasked = self._run(_each, read_batch(y_true, y_pred, None, True))
        return _keras.attach_mask(losses, cast(unmasked, "bool"))

    def _run(self, summary: _tokens.Summary, batch: Batch) -> list[Array]:
        options = _tokens.Options(self.mask_token_id, self._precision, differentiable=True)
        results, like = _tokens.summarize(summary, options, batch), batch.source.arrays[0]
        return [backend.to_tensor(cast(x, self._precision), like) for x in results]

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "dtype": self.dtype, "mask_token_id": self.mask_token_id}
