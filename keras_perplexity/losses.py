"""A Keras loss on the same kernel as the metrics."""

from typing import Any

import keras

from keras_perplexity import _arguments, _tokens
from keras_perplexity._arguments import MaskTokenId
from keras_perplexity._arrays import cast, dtype_name, entry_point, total
from keras_perplexity._backends import Array, backend
from keras_perplexity._inputs import read_batch


def _each(tokens: _tokens.Tokens) -> list[Array]:
    return [tokens.weights * tokens.losses]


def _sums(tokens: _tokens.Tokens) -> list[Array]:
    unmasked = cast(tokens.unmasked, dtype_name(tokens.weights))
    return [total(x) for x in (tokens.weights * tokens.losses, unmasked, tokens.weights)]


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
    ) -> None:
        self._precision = _arguments.precision(dtype)
        super().__init__(name=name, reduction=reduction, dtype=dtype)
        self.mask_token_id = _arguments.token_ids(mask_token_id)

    # The inherited method would cast the logits, and the labels too, to the loss's dtype.
    @entry_point
    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Array:
        backend.carry_mask(y_pred)
        if self.reduction in (None, "none"):
            return self._run(_each, y_true, y_pred, sample_weight)[0]
        loss, count, weight = self._run(_sums, y_true, y_pred, sample_weight)
        if self.reduction == "sum":
            return loss
        by_weight = self.reduction == "mean_with_sample_weight"
        return backend.mean_over_replicas(loss, weight if by_weight else count)

    @entry_point
    def call(self, y_true: Any, y_pred: Any) -> Array:
        """Return each token's loss, unweighted."""
        return self._run(_each, y_true, y_pred, None)[0]

    def _run(self, summary: _tokens.Summary, y_true: Any, y_pred: Any, weights: Any) -> list[Array]:
        options = _tokens.Options(True, self.mask_token_id, self._precision, differentiable=True)
        results = _tokens.summarize(summary, options, read_batch(y_true, y_pred, weights, True))
        return [backend.to_tensor(cast(x, self._precision), like=y_pred) for x in results]

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "dtype": self.dtype, "mask_token_id": self.mask_token_id}
