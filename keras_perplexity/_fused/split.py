"""Splits a Keras language model into its body and its output layer, or says why it cannot."""

from typing import Any

import keras

from keras_perplexity._backends import Array
from keras_perplexity._keras import internals as _keras
from keras_perplexity.lazy_logits import LazyLogits


class CannotSplitError(ValueError):
    """Its message gives the reason and the way round."""


def refusal(kind: type, reason: str, way_round: str) -> CannotSplitError:
    return CannotSplitError(f"Cannot split {kind.__name__} exactly: {reason}. {way_round}")


_BY_HAND = (
    "Build a functional model that ends in a `Dense` or a reversed `ReversibleEmbedding`, or "
    "pass `LazyLogits` to the loss and the metrics yourself."
)
_PLAIN = "Use the model itself, with `TokenCrossentropy`."


class _InDtype(keras.layers.Layer):
    """Calls a function under a dtype of its own. Keras casts variables to the innermost."""

    def __init__(self, dtype: str) -> None:
        super().__init__(name="head_weights", dtype=dtype)
        self.built = True

    def call(self, hidden: Array, read: Any) -> list[Array]:
        return [keras.ops.cast(x, self.compute_dtype) for x in (hidden, *read())]


class Split:
    """Shares the model's layers. It is no layer itself, so Keras neither tracks nor saves it.

    Attributes:
        body: A model from the same inputs to the hidden states.
        head: The output layer.
    """

    def __init__(self, model: keras.Model) -> None:
        self._kind, self._keeps_mask = type(model), True
        self._soft_cap: float | None = None
        self.body = self._cut(model)
        self._is_dense = isinstance(self.head, keras.layers.Dense)
        self._keeps_mask &= self._is_dense
        dtype = getattr(self.head, "reverse_dtype", None) or self.head.compute_dtype
        self._cast = _InDtype(dtype)
        self._cast.supports_masking = True

    @property
    def vocabulary_size(self) -> int:
        return self.head.units if self._is_dense else self.head.input_dim

    def hidden(self, inputs: Any, training: bool | None) -> Array:
        # Like `Sequential`, this skips the check of shapes, which may be those of a first batch.
        return self.body.call(inputs, training=training)

    def logits(self, hidden: Array) -> LazyLogits:
        self._check_head()  # The model may have been quantized since.
        head, mask = self.head, _keras.mask_of(hidden) if self._keeps_mask else None
        tied = not self._is_dense and head.tie_weights

        def read() -> list[Array]:
            if self._is_dense:
                return [head.kernel, head.bias] if head.use_bias else [head.kernel]
            return [head.embeddings if tied else head.reverse_embeddings]

        # The product with 1 is a new tensor, so it has no mask but the one attached here.
        hidden, kernel, *bias = self._cast(hidden * 1, read=read)
        hidden = hidden if mask is None else _keras.attach_mask(hidden, mask)
        cap = self._soft_cap or getattr(head, "logit_soft_cap", None)
        return LazyLogits(hidden, kernel, bias[0] if bias else None, cap, tied)

    def _cut(self, model: keras.Model) -> keras.Model:
        """Walk back from the output, and return the model that ends before the head."""
        if not _keras.is_graph(model):
            raise refusal(self._kind, f"`{model.name}` has its own `call`", _BY_HAND)
        if len(model.outputs) != 1:
            raise refusal(self._kind, "it has several outputs", _BY_HAND)
        self._check_regularizer(model)
        output = self._before_soft_cap(self._before_identities(model.outputs[0]))
        last, args, kwargs = _keras.origin(output)
        if isinstance(last, keras.Model):
            return keras.Model(_keras.graph_inputs(model), self._cut(last)(*args, **kwargs))
        reverse = kwargs.get("reverse", args[1:] == (True,))
        name = getattr(type(last).call, "__qualname__", "")
        if name != "Dense.call" and not (name == "ReversibleEmbedding.call" and reverse):
            reason = f"it ends in `{last.name}`, of class {type(last).__name__}"
            raise refusal(self._kind, reason, _BY_HAND)
        self.head = last
        self._check_head()
        return keras.Model(_keras.graph_inputs(model), args[0] if args else kwargs["inputs"])

    def _before_identities(self, output: Any) -> Any:
        """Skip layers that only name the output or change its dtype."""
        last, args, _ = _keras.origin(output)
        linear = type(last) is keras.layers.Activation and _is_linear(last)
        if not (args and (linear or type(last) is keras.layers.Identity)):
            return output
        self._check_regularizer(last)
        return self._before_identities(args[0])

    def _before_soft_cap(self, output: Any) -> Any:
        """Skip `tanh(x / cap) * cap`."""
        x, constants = output, []
        for names in (["Multiply"], ["Tanh"], ["Divide", "TrueDivide"]):
            last, args, _ = _keras.origin(x)
            tensors = [a for a in args if isinstance(a, keras.KerasTensor)]
            if (
                isinstance(last, keras.Layer)
                or type(last).__name__ not in names
                or len(tensors) != 1
            ):
                return output
            x = tensors[0]
            constants += [a for a in args if isinstance(a, int | float)]
        if self._soft_cap or args[0] is not x or len(constants) != 2 or len(set(constants)) != 1:
            return output
        self._soft_cap, self._keeps_mask = abs(constants[0]), False
        return x

    def _check_head(self) -> None:
        head = self.head
        self._check_regularizer(head)
        if isinstance(head, keras.layers.Dense) and not _is_linear(head):
            reason = f"`{head.name}` has an activation"
            raise refusal(self._kind, reason, "Remove it, so that it gives logits.")
        if head.quantization_mode is not None:
            reason = f"`{head.name}` is quantized"
            raise refusal(self._kind, reason, f"Leave that layer in floats. Or: {_PLAIN}")
        if self._soft_cap and getattr(head, "logit_soft_cap", None):
            raise refusal(self._kind, "it caps its logits twice", _PLAIN)

    def _check_regularizer(self, layer: keras.Layer) -> None:
        if layer.activity_regularizer is not None:
            reason = f"the activity regularizer of `{layer.name}` needs the logits"
            raise refusal(self._kind, reason, _PLAIN)


def _is_linear(layer: Any) -> bool:
    return layer.activation in (None, keras.activations.linear)
