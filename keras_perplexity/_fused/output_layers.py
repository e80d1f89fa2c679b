"""The Keras layers that are a plain matmul, and how to read their weights without calling them."""

import re
from collections.abc import Callable
from typing import NamedTuple

import keras

from keras_perplexity._backends import Array, backend
from keras_perplexity._fused.logit_factors import LogitFactors
from keras_perplexity._keras import graph, masks

SUPPORTED = (
    "a `Dense`, also in `TimeDistributed`, an `EinsumDense` that is a plain matmul, or a reversed "
    "`ReversibleEmbedding`"
)

_EINSUM = re.compile(
    r"(?P<tokens>(\.\.\.)?\w*)(?P<hidden>\w),(?P<weight>\w\w)->(?P=tokens)(?P<vocab>\w)"
)


class OutputLayer(NamedTuple):
    layer: keras.Layer
    """The layer that the model calls."""
    owner: keras.Layer
    """The layer that holds the weights. It is the same, except inside `TimeDistributed`."""
    transposed: bool

    @property
    def is_embedding(self) -> bool:
        return isinstance(self.owner, keras.layers.Embedding)

    @property
    def dtype(self) -> str:
        # `TimeDistributed` runs the `call` of its layer in its own dtype.
        return getattr(self.layer, "reverse_dtype", None) or self.layer.compute_dtype

    @property
    def soft_cap(self) -> float | None:
        return getattr(self.owner, "logit_soft_cap", None)

    @property
    def has_activation(self) -> bool:
        return not self.is_embedding and not is_linear(self.owner)

    @property
    def has_hooks(self) -> bool:
        return graph.has_call_hooks(self.layer) or graph.has_call_hooks(self.owner)

    @property
    def keeps_mask(self) -> bool:
        """Whether its output has the Keras mask of its input."""
        return self.layer.supports_masking and not self.is_embedding

    def factors(self, hidden: Array, soft_cap: float | None, *, keep_mask: bool) -> LogitFactors:
        """Return what the layer would multiply, in the dtype in which it would."""
        mask = masks.mask_of(hidden) if keep_mask else None
        # The product with 1 is a new tensor, so it has no mask but the one attached below.
        unmasked_hidden = hidden * 1
        read_in_layers_dtype = _reader(self.dtype)
        arrays = read_in_layers_dtype(unmasked_hidden, read_variables=self._variables)
        hidden = arrays["hidden"] if mask is None else masks.attach_mask(arrays["hidden"], mask)
        soft_cap = soft_cap or self.soft_cap
        return LogitFactors(hidden, arrays["weight"], arrays.get("bias"), soft_cap, self.transposed)

    def _variables(self) -> dict[str, Array]:
        owner = self.owner
        if self.is_embedding:
            return {"weight": owner.embeddings if owner.tie_weights else owner.reverse_embeddings}
        if owner.bias is None:
            return {"weight": owner.kernel}
        return {"weight": owner.kernel, "bias": owner.bias}


def as_output_layer(layer: object) -> OutputLayer | None:
    """Return None unless the layer is of a supported kind. It may still have an activation."""
    if not isinstance(layer, keras.Layer):
        return None
    if graph.computes_as(layer, "Dense"):
        return OutputLayer(layer, owner=layer, transposed=False)
    if graph.computes_as(layer, "TimeDistributed") and graph.computes_as(layer.layer, "Dense"):
        return OutputLayer(layer, owner=layer.layer, transposed=False)
    if graph.computes_as(layer, "ReversibleEmbedding"):
        return OutputLayer(layer, owner=layer, transposed=layer.tie_weights)
    if graph.computes_as(layer, "EinsumDense"):
        return _as_matmul(layer)
    return None


def _as_matmul(layer: keras.layers.EinsumDense) -> OutputLayer | None:
    """Match an equation such as "abc,cd->abd", with any bias along the last axis only."""
    axes = _EINSUM.fullmatch(layer.equation.replace(" ", ""))
    if axes is None:
        return None
    letters = axes["tokens"].strip(".") + axes["hidden"] + axes["vocab"]
    are_distinct = len(set(letters)) == len(letters)
    is_matmul = set(axes["weight"]) == {axes["hidden"], axes["vocab"]}
    if not are_distinct or not is_matmul or layer.bias_axes not in (None, axes["vocab"]):
        return None
    return OutputLayer(layer, owner=layer, transposed=axes["weight"].startswith(axes["vocab"]))


def is_linear(layer: keras.Layer) -> bool:
    return layer.activation in (None, keras.activations.linear)


def factors_of_given_layer(
    layer: keras.Layer, hidden: Array, soft_cap: float | None
) -> LogitFactors:
    """Serve `LazyLogits(hidden, layer)`. The layer is never called, so it is built here."""
    output_layer = as_output_layer(layer)
    if output_layer is None:
        raise ValueError(
            f"A layer as `kernel` must be {SUPPORTED}. Received: {type(layer).__name__}. For an "
            "`Embedding`, pass `layer.embeddings` and `transposed=True`."
        )
    owner = output_layer.owner
    has_regularizer = owner.activity_regularizer or layer.activity_regularizer
    is_capped_twice = soft_cap and output_layer.soft_cap
    does_more = output_layer.has_activation or output_layer.has_hooks or has_regularizer
    if does_more or owner.quantization_mode or is_capped_twice:
        raise ValueError(
            f"`{layer.name}` is no plain matmul, as it has an activation, an activity regularizer, "
            "a hook, quantized weights or a second soft cap. Remove that, or call the layer."
        )
    if not layer.built:
        layer.build(tuple(hidden.shape))
    return output_layer.factors(hidden, soft_cap, keep_mask=True)


class _ReadOperands(keras.layers.Layer):
    """Reads an output layer's variables as that layer itself would.

    Under mixed precision, Keras casts a variable to the dtype of the layer that is being called.
    So the variables are read inside a layer that has the output layer's dtype.
    """

    def __init__(self, dtype: str) -> None:
        super().__init__(name="head_weights", dtype=dtype)
        self.built = True
        self.supports_masking = True

    def call(
        self, hidden: Array, read_variables: Callable[[], dict[str, Array]]
    ) -> dict[str, Array]:
        arrays = {"hidden": hidden, **read_variables()}
        values = {name: backend.read_variable(x) for name, x in arrays.items()}
        return {name: keras.ops.cast(x, self.compute_dtype) for name, x in values.items()}


# They hold no state, so one for each dtype serves all models.
_readers: dict[str, _ReadOperands] = {}


def _reader(dtype: str) -> _ReadOperands:
    if dtype not in _readers:
        _readers[dtype] = _ReadOperands(dtype)
    return _readers[dtype]
