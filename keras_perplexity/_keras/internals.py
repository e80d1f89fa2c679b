"""Every reliance on behaviour that Keras does not document.

tests/test_keras.py notices when a release of Keras changes one.
"""

import collections
import functools
import threading
import weakref
from typing import Any

import keras
import numpy as np

from keras_perplexity._backends import Array, backend
from keras_perplexity._backends.base import Function


def is_building() -> bool:
    """Whether Keras is calling with placeholders, whose values mean nothing."""
    with keras.SymbolicScope() as scope:
        return scope.original_scope is not None


def is_stateless() -> bool:
    """Whether Keras collects assignments to variables, so that they may hold traced values."""
    with keras.StatelessScope(initialize_variables=False) as scope:
        return scope.original_scope is not None or keras.config.is_nnx_enabled()


def is_activated(x: Any) -> bool:
    """Whether Keras has marked `x` as the output of its softmax or sigmoid."""
    return hasattr(x, "_keras_logits")


# Masks. Keras has neither a getter nor a setter, but uses an attribute where it can, and
# layers receive and attach them everywhere.


class _ReadMask(keras.layers.Layer):
    def call(self, x: Array, mask: Array = None) -> Array:
        self.mask = mask
        return x


class _AttachMask(keras.layers.Layer):
    def call(self, inputs: tuple[Array, Array]) -> Array:
        return inputs[0]

    def compute_mask(self, inputs: tuple[Array, Array], previous_mask: Any) -> Array:
        return inputs[1]


_kept_masks: dict[int, Array] = {}


def mask_of(x: Any) -> Array | None:
    """The mask that Keras's layers attached to `x`, if any."""
    mask = getattr(x, "_keras_mask", None)
    if _takes_no_attributes(x):
        reader = _ReadMask(name="read_mask", autocast=False)
        reader.supports_masking = True
        reader(x)
        mask = reader.mask
    return _kept_masks.get(id(x)) if mask is None and backend.name == "jax" else mask


def attach_mask(x: Array, mask: Array) -> Array:
    if _takes_no_attributes(x):
        return _AttachMask(name="attach_mask", autocast=False)((x, mask))
    x._keras_mask = mask
    return x


def _takes_no_attributes(x: Any) -> bool:
    return backend.is_tracer(x) or (backend.name == "numpy" and isinstance(x, np.ndarray))


def _keep_mask(x: Array, mask: Array) -> None:
    """Attach a mask that only this package sees."""
    _kept_masks[id(x)] = mask
    weakref.finalize(x, _kept_masks.pop, id(x), None)


def carry_mask(x: Any, attach: Function = attach_mask) -> None:
    """Keep the mask of `x` for the metrics.

    In JAX training a loss gets the tracer of `jax.grad`, which has the mask, and metrics get
    its primal value, which has none.
    """
    if backend.is_tracer(x) and (mask := mask_of(x)) is not None:
        backend.on_primal(attach, x, mask)


# What Keras withholds from metrics.


class _Step(threading.local):  # MirroredStrategy runs a thread for each replica.
    arguments: tuple[Any, ...] | None = None


_step = _Step()


class Metric(keras.metrics.Metric):
    """A metric to minimize, which learns what Keras withholds from `compile(metrics=...)`."""

    _direction = "down"  # Read by callbacks in `mode="auto"`.

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        _wrap_model_methods()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        # The outermost call must get the weights, as a subclass may slice all its arguments.
        super().__init_subclass__(**kwargs)
        if "update_state" in vars(cls):
            cls.update_state = _given_zero_weights(vars(cls)["update_state"])


def _given_zero_weights(update_state: Function) -> Function:
    @functools.wraps(update_state)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if _step.arguments and len(args) == 3 and kwargs.get("sample_weight") is None:
            weights = backend.run(_weights_of_output, args[1], args[2], *_step.arguments)
            if weights is not None:
                kwargs["sample_weight"] = keras.ops.not_equal(weights, 0)
        return update_state(*args, **kwargs)

    return wrapper


def _weights_of_output(y_true: Any, y_pred: Any, model: keras.Model, *step: Any) -> Array | None:
    """The weights that `weighted_metrics=` gets for this output of the running step."""
    labels, outputs, weights = (model._compile_metrics._flatten_y(x) for x in step)
    if len(weights) < len(labels):
        weights = weights[:1] * len(labels)
    matches = [2 * (x is y_pred) + (y is y_true) for y, x in zip(labels, outputs, strict=False)]
    found = [w for w, match in zip(weights, matches, strict=False) if match == max(1, *matches)]
    if any(w is not found[0] for w in found):
        raise ValueError(
            "Cannot tell which `sample_weight` belongs to this metric, as several outputs "
            "share its labels and predictions. Pass it in `weighted_metrics=`."
        )
    return found[0] if found else None


@functools.cache
def _wrap_model_methods() -> None:
    """Wrap public methods of `keras.Model`, once. Each still returns what it did."""
    wrappers = {"compute_metrics": _noting_weights}
    wrappers |= dict.fromkeys(["get_state_tree", "set_state_tree"], _with_distinct_paths)
    if backend.name == "jax":
        wrappers["stateless_call"] = _keeping_masks
    for name, wrap in wrappers.items():
        method = getattr(keras.Model, name)
        setattr(keras.Model, name, functools.wraps(method)(wrap(method)))


def _noting_weights(method: Function) -> Function:
    def compute_metrics(self: Any, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        outer = _step.arguments
        weighted = sample_weight is not None and self._compile_metrics is not None
        _step.arguments = (self, y, y_pred, sample_weight) if weighted else None
        try:
            return method(self, x, y, y_pred, sample_weight)
        finally:
            _step.arguments = outer

    return compute_metrics


def _keeping_masks(method: Function) -> Function:
    def stateless_call(*args: Any, **kwargs: Any) -> Any:
        results = method(*args, **kwargs)
        for output in keras.tree.flatten(results[0]):
            carry_mask(output, _keep_mask)
        return results

    return stateless_call


def _with_distinct_paths(method: Function) -> Function:
    """A state tree needs distinct paths, yet one name may serve each output, weighted or not."""

    def with_state_tree(self: Any, *args: Any, **kwargs: Any) -> Any:
        seen: collections.Counter[str] = collections.Counter()
        for metric in (m for top in self.metrics for m in getattr(top, "metrics", [top])):
            for variable in metric.variables if isinstance(metric, Metric) else ():
                path = variable.path.rpartition(variable.name)[0] + variable.name
                variable._path = f"{path}_{seen[path]}" if seen[path] else path
                seen[path] += 1
        return method(self, *args, **kwargs)

    return with_state_tree


def compiled_metrics(model: keras.Model, y: Any, y_pred: Any) -> list[tuple[Any, bool]]:
    """Each metric that `compile` was given, as an object, and whether it is weighted."""
    compiled = model._compile_metrics
    if compiled is None:
        return []
    if not compiled.built:
        compiled.build(y, y_pred)
    groups = [(compiled._flat_metrics[0], False), (compiled._flat_weighted_metrics[0], True)]
    return [(metric, weighted) for group, weighted in groups if group for metric in group.metrics]


# The graph of a functional model.


def _functional(model: keras.Model) -> Any:
    return getattr(model, "_functional", None) if isinstance(model, keras.Sequential) else model


def is_graph(model: keras.Model) -> bool:
    """Whether all that the model does is in its graph of layers."""
    calls = (type(x).call.__qualname__ for x in (model, _functional(model)) if x is not None)
    return _functional(model) is not None and set(calls) <= {"Sequential.call", "Functional.call"}


def graph_inputs(model: Any) -> Any:
    """The symbolic inputs of a model, in their structure, or None if it has none."""
    return getattr(_functional(model), "input", None)


def all_layers(model: keras.Layer) -> list[keras.Layer]:
    """The model and its layers, to any depth."""
    return list(model._flatten_layers())


def origin(tensor: keras.KerasTensor) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """The operation that made a symbolic tensor, and its arguments."""
    operation, index, _ = tensor._keras_history
    arguments = operation._inbound_nodes[index].arguments
    return operation, tuple(arguments.args), arguments.kwargs
