"""Splits a Keras language model into its body and its output layer, or says why it cannot."""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras

from keras_perplexity._backends import Array
from keras_perplexity._backends.arrays import SIXTEEN_BIT_FLOATS
from keras_perplexity._fused.contract import Operands
from keras_perplexity._keras import graph, masks
from keras_perplexity.lazy_logits import LazyLogits


class CannotSplitError(ValueError):
    """Its message gives the reason and the way round."""


def refusal(model_class: type, reason: str, way_round: str) -> CannotSplitError:
    return CannotSplitError(f"Cannot split {model_class.__name__} exactly: {reason}. {way_round}")


_USE_LAZY_LOGITS = (
    "Build a functional model that ends in a `Dense` or a reversed `ReversibleEmbedding`, or "
    "pass `LazyLogits` to the loss and the metrics yourself."
)
_USE_PLAIN_MODEL = "Use the model itself, with `TokenCrossentropy`."


class _ReadOperands(keras.layers.Layer):
    """Reads the head's variables as the head itself would.

    Under mixed precision, Keras casts a variable to the dtype of the layer that is being called.
    So the variables are read inside a layer that has the head's dtype.
    """

    def __init__(self, dtype: str) -> None:
        super().__init__(name="head_weights", dtype=dtype)
        self.built = True
        self.supports_masking = True

    def call(
        self, hidden: Array, read_variables: Callable[[], dict[str, Array]]
    ) -> dict[str, Array]:
        arrays = {"hidden": hidden, **read_variables()}
        return {name: keras.ops.cast(x, self.compute_dtype) for name, x in arrays.items()}


class Split:
    """Shares the model's layers. It is no layer itself, so Keras neither tracks nor saves it.

    Attributes:
        body: A model from the same inputs to the hidden states.
        head: The output layer.
        layers: The head, the layers after it, and any inner models that hold them.
    """

    def __init__(self, model: keras.Model) -> None:
        self._model_class = type(model)
        self._outer_soft_cap: float | None = None
        self.head: keras.Layer
        self.layers: list[keras.Layer] = []
        self._tail: list[graph.Node] = []  # The calls from the model's output back to the head.
        self.body = self._cut(model)
        self._is_dense = isinstance(self.head, keras.layers.Dense)
        dtype = getattr(self.head, "reverse_dtype", None) or self.head.compute_dtype
        self._reader = _ReadOperands(dtype)

    @property
    def vocabulary_size(self) -> int:
        return self.head.units if self._is_dense else self.head.input_dim

    @property
    def rounds_to_16_bits(self) -> bool:
        """Whether the head, or a layer after it, computes in 16 bits."""
        dtypes = [self._reader.compute_dtype, *(layer.compute_dtype for layer in self.layers)]
        return any(dtype in SIXTEEN_BIT_FLOATS for dtype in dtypes)

    def own_logits(self, hidden: Array) -> Array:
        """Return the logits that the model's own layers make of these hidden states."""
        x = hidden
        for node in reversed(self._tail):
            x = node.apply(x)
        return x

    def hidden(self, inputs: Any, training: bool | None) -> Array:
        # Like `Sequential`, this skips the check of shapes, which may be those of a first batch.
        return self.body.call(inputs, training=training)

    def logits(self, hidden: Array) -> LazyLogits:
        self._check_head()  # The model may have been quantized since it was split.
        # The model's own output has a mask only if a `Dense` is the very last step.
        keeps_mask = self._is_dense and self._outer_soft_cap is None
        mask = masks.mask_of(hidden) if keeps_mask else None
        # The product with 1 is a new tensor, so it has no mask but the one attached here.
        operands = self._read_operands(hidden * 1)
        hidden = operands.hidden if mask is None else masks.attach_mask(operands.hidden, mask)
        soft_cap = self._outer_soft_cap or getattr(self.head, "logit_soft_cap", None)
        is_tied = not self._is_dense and self.head.tie_weights
        return LazyLogits(hidden, operands.weight, operands.bias, soft_cap, transposed=is_tied)

    def _read_operands(self, hidden: Array) -> Operands:
        head = self.head

        def read_variables() -> dict[str, Array]:
            if not self._is_dense:
                return {"weight": head.embeddings if head.tie_weights else head.reverse_embeddings}
            if not head.use_bias:
                return {"weight": head.kernel}
            return {"weight": head.kernel, "bias": head.bias}

        arrays = self._reader(hidden, read_variables=read_variables)
        return Operands(arrays["hidden"], arrays["weight"], arrays.get("bias"))

    def _cut(self, model: keras.Model) -> keras.Model:
        """Walk back from the output, note the head and any cap, and return what comes before."""
        if not graph.is_graph(model):
            raise self._refusal(f"`{model.name}` has its own `call`", _USE_LAZY_LOGITS)
        if len(model.outputs) != 1:
            raise self._refusal("it has several outputs", _USE_LAZY_LOGITS)
        self._check_regularizer(model)
        output = self._skip_identities(model.outputs[0])
        capped = _match_soft_cap(output)
        if capped is not None and self._outer_soft_cap is None:
            self._outer_soft_cap = capped.soft_cap
            self._tail += capped.nodes
            output = self._skip_identities(capped.logits)

        node = graph.node_of(output)
        last = node.operation
        self.layers.append(last)
        if isinstance(last, keras.Model):
            hidden = self._cut(last)(*node.args, **node.kwargs)
        elif graph.is_dense(node) or graph.is_reversed_embedding(node):
            self.head = last
            self._tail.append(node)
            self._check_head()
            hidden = node.first_input
        else:
            reason = f"it ends in `{last.name}`, of class {type(last).__name__}"
            raise self._refusal(reason, _USE_LAZY_LOGITS)
        return keras.Model(graph.graph_inputs(model), hidden)

    def _skip_identities(self, output: keras.KerasTensor) -> keras.KerasTensor:
        """Skip layers that only name the output or change its dtype."""
        node = graph.node_of(output)
        layer = node.operation
        is_linear_activation = type(layer) is keras.layers.Activation and _is_linear(layer)
        if not node.args or not (is_linear_activation or type(layer) is keras.layers.Identity):
            return output
        self._check_regularizer(layer)
        self._tail.append(node)
        self.layers.append(layer)
        return self._skip_identities(node.first_input)

    def _check_head(self) -> None:
        head = self.head
        self._check_regularizer(head)
        if isinstance(head, keras.layers.Dense) and not _is_linear(head):
            way_round = "Remove it, so that it gives logits."
            raise self._refusal(f"`{head.name}` has an activation", way_round)
        if head.quantization_mode is not None:
            way_round = f"Leave that layer in floats. Or: {_USE_PLAIN_MODEL}"
            raise self._refusal(f"`{head.name}` is quantized", way_round)
        if self._outer_soft_cap and getattr(head, "logit_soft_cap", None):
            raise self._refusal("it caps its logits twice", _USE_PLAIN_MODEL)

    def _check_regularizer(self, layer: keras.Layer) -> None:
        if layer.activity_regularizer is not None:
            reason = f"the activity regularizer of `{layer.name}` needs the logits"
            raise self._refusal(reason, _USE_PLAIN_MODEL)

    def _refusal(self, reason: str, way_round: str) -> CannotSplitError:
        return refusal(self._model_class, reason, way_round)


def _is_linear(layer: keras.Layer) -> bool:
    return layer.activation in (None, keras.activations.linear)


class _Capped(NamedTuple):
    logits: keras.KerasTensor
    soft_cap: float
    nodes: list[graph.Node]
    """The three calls, from the last to the first."""


def _match_soft_cap(output: keras.KerasTensor) -> _Capped | None:
    """Match `tanh(logits / soft_cap) * soft_cap`, with the product in either order."""
    product = graph.node_of(output)
    if not graph.is_multiply(product):
        return None
    tensors = [x for x in product.args if isinstance(x, keras.KerasTensor)]
    factors = [x for x in product.args if isinstance(x, int | float)]
    if len(tensors) != 1 or len(factors) != 1:
        return None
    tanh = graph.node_of(tensors[0])
    if not graph.is_tanh(tanh) or not tanh.args:
        return None
    quotient = graph.node_of(tanh.first_input)
    if not graph.is_divide(quotient) or len(quotient.args) != 2:
        return None
    logits, divisor = quotient.args
    if not isinstance(divisor, int | float) or divisor != factors[0]:
        return None
    return _Capped(logits, abs(divisor), nodes=[product, tanh, quotient])
