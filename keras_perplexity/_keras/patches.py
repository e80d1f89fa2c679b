"""All that this package changes in Keras: it wraps a few public methods of `keras.Model`.

That happens when the first of our metrics is made, and not on import. Each method still returns
what it did, and other metrics see no change.

    compute_metrics   Under `metrics=`, Keras passes no `sample_weight`, so padding that is marked
                      by weights would be scored. The wrapper notes the weights for our metrics.
    stateless_call    In a JAX training step, Keras loses the output's mask before the metrics
                      run. The wrapper keeps it for our metrics.
    get_state_tree,   These need a distinct path for each variable, which several of our metrics
    set_state_tree    in one model may lack. The wrapper numbers the paths.
"""

import collections
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras

from keras_perplexity._backends import Array, Function, backend, compiler
from keras_perplexity._keras import internals, masks


class StepAwareMetric(keras.metrics.Metric):
    """A metric to minimize, which learns what Keras withholds from `compile(metrics=...)`."""

    _direction = "down"  # Callbacks read this in `mode="auto"`.

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        _patch_model_class()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        # A user's subclass may slice all its arguments before it calls ours. So each subclass's
        # `update_state` is wrapped, and the outermost call gets the weights.
        super().__init_subclass__(**kwargs)
        if "update_state" in vars(cls):
            cls.update_state = _masking_zero_weights(vars(cls)["update_state"])


@functools.cache
def _patch_model_class() -> None:
    """The cache makes this run only once."""
    _wrap_method("compute_metrics", _noting_the_step)
    _wrap_method("get_state_tree", _with_distinct_paths)
    _wrap_method("set_state_tree", _with_distinct_paths)
    if backend.name == "jax":
        _wrap_method("stateless_call", _keeping_masks)


def _wrap_method(name: str, wrap: Callable[[Function], Function]) -> None:
    method = getattr(keras.Model, name)
    wrapper = functools.wraps(method)(wrap(method))
    setattr(keras.Model, name, wrapper)


# Weights under `metrics=`.


class _Step(NamedTuple):
    """The arguments of a call of `Model.compute_metrics`."""

    model: keras.Model
    y_true: Any
    y_pred: Any
    sample_weight: Any


class _Running(threading.local):
    """MirroredStrategy runs a thread for each replica, so each thread has a step of its own."""

    weighted_step: _Step | None = None


_running = _Running()


def _noting_the_step(method: Function) -> Function:
    def compute_metrics(
        self: keras.Model, x: Any, y: Any, y_pred: Any, sample_weight: Any = None
    ) -> Any:
        outer_step = _running.weighted_step
        if sample_weight is not None and internals.has_compiled_metrics(self):
            _running.weighted_step = _Step(self, y, y_pred, sample_weight)
        else:
            _running.weighted_step = None
        try:
            return method(self, x, y, y_pred, sample_weight)
        finally:
            _running.weighted_step = outer_step

    return compute_metrics


def _masking_zero_weights(update_state: Function) -> Function:
    """Where Keras passes no weights, pass 0 for the step's zero weights and 1 for the others."""

    @functools.wraps(update_state)
    def wrapper(self: StepAwareMetric, *args: Any, **kwargs: Any) -> Any:
        step = _running.weighted_step
        # Keras passes `y_true` and `y_pred` by position. A third argument would be the weights.
        lacks_weights = len(args) == 2 and kwargs.get("sample_weight") is None
        if step is not None and lacks_weights:
            y_true, y_pred = args
            weights = compiler.run_entry_point(_weights_of_output, step, y_true, y_pred)
            if weights is not None:
                kwargs["sample_weight"] = keras.ops.not_equal(weights, 0)
        return update_state(self, *args, **kwargs)

    return wrapper


def _weights_of_output(step: _Step, y_true: Any, y_pred: Any) -> Array | None:
    """Find the output of the step that a metric was called for, and return its weights."""
    outputs = internals.outputs_of_step(step.model, step.y_true, step.y_pred, step.sample_weight)
    same_predictions = [output for output in outputs if output.y_pred is y_pred]
    same_labels = [output for output in outputs if output.y_true is y_true]
    same_both = [output for output in same_predictions if output.y_true is y_true]
    candidates = same_both or same_predictions or same_labels
    if not candidates:
        return None
    weights = candidates[0].sample_weight
    if any(output.sample_weight is not weights for output in candidates):
        raise ValueError(
            "Cannot tell which `sample_weight` belongs to this metric, as several outputs "
            "share its labels and predictions. Pass it in `weighted_metrics=`."
        )
    return weights


# Masks in a JAX training step.


def _keeping_masks(method: Function) -> Function:
    def stateless_call(*args: Any, **kwargs: Any) -> Any:
        results = method(*args, **kwargs)
        outputs, *_ = results
        for output in keras.tree.flatten(outputs):
            masks.carry_mask_out_of_grad(output, masks.attach_private_mask)
        return results

    return stateless_call


# State trees.


def _with_distinct_paths(method: Function) -> Function:
    """Metrics of one name may serve several outputs, or be both weighted and not."""

    def with_state_tree(self: keras.Model, *args: Any, **kwargs: Any) -> Any:
        times_seen: collections.Counter[str] = collections.Counter()
        for variable in _variables_of_our_metrics(self):
            # An earlier call may have numbered the path, so take what comes before the name.
            scope, _, _ = variable.path.rpartition(variable.name)
            path = scope + variable.name
            number = times_seen[path]
            variable._path = f"{path}_{number}" if number else path
            times_seen[path] += 1
        return method(self, *args, **kwargs)

    return with_state_tree


def _variables_of_our_metrics(model: keras.Model) -> Iterator[keras.Variable]:
    for entry in model.metrics:
        # One entry is a container of all the metrics that `compile` was given.
        for metric in getattr(entry, "metrics", [entry]):
            if isinstance(metric, StepAwareMetric):
                yield from metric.variables
