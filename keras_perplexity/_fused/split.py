"""Splits a Keras language model into its body and its output layer, or says why it cannot."""

from typing import Any, NamedTuple

import keras

from keras_perplexity._backends import Array
from keras_perplexity._backends.arrays import SIXTEEN_BIT_FLOATS
from keras_perplexity._fused import refusals
from keras_perplexity._fused.logit_factors import LogitFactors
from keras_perplexity._fused.output_layers import OutputLayer, as_output_layer, is_linear
from keras_perplexity._keras import graph


class _Tail(NamedTuple):
    """All that lies between the hidden states and one output of a model."""

    hidden: keras.KerasTensor
    logits: keras.KerasTensor
    """What the head, or the outermost model that holds it, returns."""
    head: OutputLayer
    nodes: list[graph.Node]
    """The calls from the head to the output, in order."""
    soft_cap: float | None
    """A cap that those calls apply, and not the head itself."""
    inner_models: list[keras.Model]
    """The nested models that hold the head, from the outermost in."""


class Split:
    """Shares the model's layers. It is no layer itself, so Keras neither tracks nor saves it.

    Of several outputs, the logits are the widest one that comes from an output layer.

    Attributes:
        logits_index: The place of the logits among the model's flattened outputs.
    """

    def __init__(self, model: keras.Model) -> None:
        if not graph.is_graph(model):
            raise refusals.own_call(model)
        _check_regularizer(model)
        self.logits_index, self._tail = _find_logits(model)
        self._model_outputs = list(model.outputs)
        outputs = list(model.outputs)
        del outputs[self.logits_index]
        if any(graph.depends_on(output, self._tail.logits) for output in outputs):
            raise refusals.needs_logits("another of its outputs is computed from the logits")
        outputs.insert(self.logits_index, self._tail.hidden)
        self._body = keras.Model(graph.graph_inputs(model), outputs)
        self._output_structure = keras.tree.map_structure(lambda _: 0, graph.graph_outputs(model))

    def is_of(self, model: keras.Model) -> bool:
        """Whether the model still has the graph that was split."""
        return list(map(id, model.outputs)) == list(map(id, self._model_outputs))

    @property
    def layers(self) -> list[keras.Layer]:
        """The head, the layers after it, and any inner models that hold them."""
        operations = [node.operation for node in self._tail.nodes]
        layers = [x for x in operations if isinstance(x, keras.Layer)]
        return [self._tail.head.owner, *layers, *self._tail.inner_models]

    @property
    def rounds_to_16_bits(self) -> bool:
        """Whether the head, or a layer after it, computes in 16 bits."""
        dtypes = [self._tail.head.dtype, *(layer.compute_dtype for layer in self.layers)]
        return any(dtype in SIXTEEN_BIT_FLOATS for dtype in dtypes)

    def run_body(self, inputs: Any, training: bool | None) -> list[Array]:
        """Return the model's outputs, flattened, with the hidden states in place of the logits."""
        # Like `Sequential`, this skips the check of shapes, which may be those of a first batch.
        return keras.tree.flatten(self._body.call(inputs, training=training))

    def hidden(self, inputs: Any, training: bool | None) -> Array:
        return self.run_body(inputs, training)[self.logits_index]

    def in_output_structure(self, outputs: list[Any]) -> Any:
        return keras.tree.pack_sequence_as(self._output_structure, outputs)

    def factors(self, hidden: Array) -> LogitFactors:
        """Return the factors of the logits for these hidden states."""
        tail = self._tail
        _check_head(tail.head, tail.inner_models)  # It may have been quantized since the split.
        keep_mask = tail.head.keeps_mask and tail.soft_cap is None  # A cap's operations drop it.
        return tail.head.factors(hidden, tail.soft_cap, keep_mask=keep_mask)

    def own_logits(self, rows: Array) -> Array:
        """Return the logits that the model's own layers make of `(rows, hidden_size)` states."""
        x = rows[:, None]  # Some heads need an axis of time.
        for node in self._tail.nodes:
            x = node.apply(x)
        return x[:, 0]


def _find_logits(model: keras.Model) -> tuple[int, _Tail]:
    """Return the index of the widest output that comes from an output layer, and its tail."""
    outputs = model.outputs
    if len(outputs) == 1 and _ends_in_bare_softmax(outputs[0]):
        raise refusals.final_softmax(model)
    widest_first = sorted(range(len(outputs)), key=lambda index: -_width(outputs[index]))
    errors: list[refusals.UnknownHeadError] = []
    for index in widest_first:
        if errors and _width(outputs[index]) == 1:  # This is a value head, and no vocabulary.
            break
        try:
            return index, _walk_back(outputs[index], inner_models=[])
        except refusals.UnknownHeadError as error:
            # These may be hidden states, which can be wider than a vocabulary of characters.
            errors.append(error)
    raise errors[0]


def _ends_in_bare_softmax(output: keras.KerasTensor) -> bool:
    """Whether the last step is a softmax and nothing else, so that it can be taken off."""
    operation = graph.node_of(output).operation
    is_bare = graph.computes_as(operation, "Softmax") or graph.computes_as(operation, "Activation")
    return is_bare and graph.ends_in_softmax(output)


def _width(output: keras.KerasTensor) -> int:
    return (output.shape[-1] or 0) if output.shape else 0


def _walk_back(output: keras.KerasTensor, inner_models: list[keras.Model]) -> _Tail:
    """Follow the graph back from `output`, past what `LogitFactors` can do too, to the head."""
    capped = _match_soft_cap(output)
    if capped is not None:
        tail = _walk_back(capped.logits, inner_models)
        if tail.soft_cap is not None or tail.head.soft_cap:
            raise refusals.needs_logits("it caps its logits twice")
        return tail._replace(nodes=tail.nodes + capped.nodes, soft_cap=capped.soft_cap)

    node = graph.node_of(output)
    layer = node.operation
    if _is_identity(node):
        _check_regularizer(layer)
        tail = _walk_back(node.first_input, inner_models)
        return tail._replace(nodes=[*tail.nodes, node])
    if isinstance(layer, keras.Model):
        return _walk_into(layer, node, inner_models)._replace(logits=output)

    head = as_output_layer(layer)
    if head is None or (head.is_embedding and not graph.is_reversed(node)):
        raise refusals.unknown_head(layer)
    _check_head(head, inner_models)
    return _Tail(
        hidden=node.first_input,
        logits=output,
        head=head,
        nodes=[node],
        soft_cap=None,
        inner_models=inner_models,
    )


def _walk_into(model: keras.Model, node: graph.Node, inner_models: list[keras.Model]) -> _Tail:
    """Split a nested model, and call its body where the outer graph called the whole."""
    if not graph.is_graph(model):
        raise refusals.unknown_head(model)
    if len(model.outputs) != 1:
        raise refusals.unknown_head(model)
    _check_regularizer(model)
    tail = _walk_back(model.outputs[0], [*inner_models, model])
    body = keras.Model(graph.graph_inputs(model), tail.hidden)
    return tail._replace(hidden=body(*node.args, **node.kwargs))


def _is_identity(node: graph.Node) -> bool:
    """Whether the node only names its input, or changes its dtype."""
    layer = node.operation
    is_linear_activation = type(layer) is keras.layers.Activation and is_linear(layer)
    return bool(node.args) and (is_linear_activation or type(layer) is keras.layers.Identity)


def _check_head(head: OutputLayer, inner_models: list[keras.Model]) -> None:
    _check_regularizer(head.layer)
    _check_regularizer(head.owner)
    if head.has_activation and head.owner.activation is keras.activations.softmax:
        raise refusals.softmax_activation(head, inner_models)
    if head.has_activation:
        raise refusals.needs_logits(f"`{head.layer.name}` has an activation")
    if head.owner.quantization_mode is not None:
        raise refusals.needs_logits(f"`{head.owner.name}` is quantized")
    if head.has_hooks:
        raise refusals.needs_logits(f"`{head.layer.name}` has a hook, which may change the logits")


def _check_regularizer(layer: keras.Layer) -> None:
    if layer.activity_regularizer is not None:
        raise refusals.needs_logits(f"the activity regularizer of `{layer.name}` needs the logits")


class _Capped(NamedTuple):
    logits: keras.KerasTensor
    soft_cap: float
    nodes: list[graph.Node]
    """The three calls, in order."""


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
    return _Capped(logits, abs(divisor), nodes=[quotient, tanh, product])
