"""Reads the graph of a functional or sequential model: what made each tensor, and from what.

Keras exports neither its functional model's class nor those of its operations, so they are
recognized by name.
"""

from typing import Any, NamedTuple

import keras


class Node(NamedTuple):
    """One call in a model's graph."""

    operation: Any
    """A layer, or an operation from `keras.ops`."""
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def first_input(self) -> keras.KerasTensor:
        return self.args[0] if self.args else self.kwargs["inputs"]

    def apply(self, x: Any) -> Any:
        """Make this call again, with `x` in place of its one symbolic tensor."""

        def substitute(argument: Any) -> Any:
            return x if isinstance(argument, keras.KerasTensor) else argument

        args = [substitute(argument) for argument in self.args]
        kwargs = {name: substitute(argument) for name, argument in self.kwargs.items()}
        return self.operation(*args, **kwargs)


def node_of(tensor: keras.KerasTensor) -> Node:
    """Return the call that made a symbolic tensor."""
    history = tensor._keras_history
    arguments = history.operation._inbound_nodes[history.node_index].arguments
    return Node(history.operation, tuple(arguments.args), arguments.kwargs)


def depends_on(tensor: keras.KerasTensor, source: keras.KerasTensor) -> bool:
    """Whether `tensor` is `source`, or is computed from it."""
    pending = [tensor]
    seen_ids = set()
    while pending:
        current = pending.pop()
        if current is source:
            return True
        if id(current) not in seen_ids:
            seen_ids.add(id(current))
            node = node_of(current)
            arguments = keras.tree.flatten([node.args, node.kwargs])
            pending += [x for x in arguments if isinstance(x, keras.KerasTensor)]
    return False


def is_graph(model: keras.Model) -> bool:
    """Whether all that the model does is in its graph of layers."""
    if isinstance(model, keras.Sequential):
        return _call_name(model) == "Sequential.call" and _functional(model) is not None
    return _call_name(model) == "Functional.call"


def is_being_loaded(model: keras.Model) -> bool:
    """Whether this is a `Sequential` that has an `Input`, and is still not built.

    Keras 3.16 builds a loaded model only after the `from_config` of whatever holds it.
    """
    if not isinstance(model, keras.Sequential) or model.built or not model.layers:
        return False
    return isinstance(model._layers[0], keras.layers.InputLayer)


def graph_inputs(model: keras.Model) -> Any:
    """Return the symbolic inputs of a model, in their structure, or None if it has none."""
    return getattr(_functional(model), "input", None)


def graph_outputs(model: keras.Model) -> Any:
    """Return the symbolic outputs of a model that is a graph, in their structure."""
    return _functional(model).output  # type: ignore[union-attr]


def part_for_output(given: Any, model: keras.Model, index: int) -> Any:
    """Return what a `loss` or `metrics` argument of `compile` holds for `model.outputs[index]`."""
    num_outputs = len(model.outputs)
    if num_outputs == 1:
        return given
    if isinstance(given, dict):
        # A key is that of the output in a dictionary of outputs, or else the name of its layer.
        path, _ = keras.tree.flatten_with_path(graph_outputs(model))[index]
        return given.get(path[0], given.get(model.output_names[index]))
    if isinstance(given, list | tuple) and len(given) == num_outputs:
        return given[index]
    return given


def computes_as(layer: Any, class_name: str) -> bool:
    """Whether the layer is of Keras's class of this name, or of a subclass with the same `call`."""
    # A user's own class may have the same name.
    package, _, _ = getattr(type(layer).call, "__module__", "").partition(".")
    return package in ("keras", "keras_hub") and _call_name(layer) == f"{class_name}.call"


def is_reversed(node: Node) -> bool:
    """Whether the node passes `reverse=True`, as the second argument or by name."""
    named_args = dict(zip(["inputs", "reverse"], node.args, strict=False))
    return bool((named_args | node.kwargs).get("reverse"))


def ends_in_softmax(tensor: keras.KerasTensor) -> bool:
    """Whether the graph shows that the last step before this tensor is a softmax."""
    node = node_of(tensor)
    operation = node.operation
    if isinstance(operation, keras.Model):
        is_plain = is_graph(operation) and len(operation.outputs) == 1
        return is_plain and ends_in_softmax(operation.outputs[0])
    if computes_as(operation, "TimeDistributed"):
        operation = operation.layer
    ends_in_activation = any(
        computes_as(operation, name) for name in ("Dense", "EinsumDense", "Activation")
    )
    if ends_in_activation:
        return operation.activation is keras.activations.softmax
    return computes_as(operation, "Softmax")  # The layer and the operation have this name.


def has_call_hooks(layer: keras.Layer) -> bool:
    """Whether calling the layer may do more than the `call` of its class, which the graph shows."""
    has_own_call = "call" in vars(layer)
    has_torch_hooks = getattr(layer, "_forward_hooks", None) or getattr(
        layer, "_forward_pre_hooks", None
    )
    return has_own_call or bool(has_torch_hooks)


def is_multiply(node: Node) -> bool:
    return _operation_name(node) == "Multiply"


def is_divide(node: Node) -> bool:
    return _operation_name(node) in ("Divide", "TrueDivide")


def is_tanh(node: Node) -> bool:
    return _operation_name(node) == "Tanh"


def _operation_name(node: Node) -> str | None:
    """Return the class name of an operation from `keras.ops`. A layer has none."""
    if isinstance(node.operation, keras.Layer):
        return None
    return type(node.operation).__name__


def _call_name(operation: Any) -> str:
    """Return the qualified name of the `call` method, which says which class defines it."""
    return getattr(type(operation).call, "__qualname__", "")


def _functional(model: keras.Model) -> keras.Model | None:
    """A built `Sequential` holds its graph in a functional model."""
    if isinstance(model, keras.Sequential):
        return getattr(model, "_functional", None)
    return model
