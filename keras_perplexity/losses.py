"""A Keras loss on the same kernel as the metrics."""

from typing import Any

import keras

from keras_perplexity import _arguments, _tokens
from keras_perplexity._arguments import MaskTokenId
from keras_perplexity._arrays import cast, dtype_name, entry_point, total
from keras_perplexity._backends import Array, backend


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
        tokens = self._score(y_true, y_pred, sample_weight)
        loss = tokens.weights * tokens.losses
        if self.reduction not in (None, "none"):
            loss = total(loss)
        if self.reduction not in (None, "none", "sum"):
            by_weight = self.reduction == "mean_with_sample_weight"
            count = total(cast(tokens.weights if by_weight else tokens.unmasked, dtype_name(loss)))
            loss = backend.mean_over_replicas(*self._tensors(loss, count))
        return self._tensors(loss)[0]

    @entry_point
    def call(self, y_true: Any, y_pred: Any) -> Array:
        """Return each token's loss, unweighted."""
        return self._tensors(self._score(y_true, y_pred, None).losses)[0]

    def _score(self, y_true: Any, y_pred: Any, sample_weight: Any) -> _tokens.Tokens:
        return _tokens.score(
            y_true,
            y_pred,
            sample_weight,
            from_logits=True,
            mask_token_id=self.mask_token_id,
            dtype=self._precision,
            differentiable=True,
        )

    def _tensors(self, *arrays: Array) -> list[Array]:
        return [backend.to_tensor(cast(x, self._precision)) for x in arrays]

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "dtype": self.dtype, "mask_token_id": self.mask_token_id}
