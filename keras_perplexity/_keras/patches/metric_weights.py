"""Gives our metrics the weights that Keras withholds from `compile(metrics=...)`.

Keras passes `sample_weight` only to `weighted_metrics=`. Padding that is marked by weights, as in
KerasHub's models, would therefore be scored. Other metrics still get no weights.
"""

import functools
from typing import Any

import keras

from keras_perplexity._backends import Array, Function, compiler
from keras_perplexity._keras import internals
from keras_perplexity._keras.patches.running import DerivedWeights, MetricsCall, now
from keras_perplexity._keras.patches.wrapping import wrap_method


def install() -> None:
    wrap_method(keras.Model, "compute_metrics", _noting_the_call)


def _noting_the_call(method: Function) -> Function:
    def compute_metrics(
        self: keras.Model, x: Any, y: Any, y_pred: Any, sample_weight: Any = None
    ) -> Any:
        outer_call = now.metrics_call
        now.metrics_call = MetricsCall(self, y, y_pred, sample_weight)
        try:
            return method(self, x, y, y_pred, sample_weight)
        finally:
            now.metrics_call = outer_call
            now.derived_weights = None

    return compute_metrics


def masking_zero_weights(update_state: Function) -> Function:
    """Where Keras passes no weights, pass 0 for the step's zero weights and 1 for the others."""

    @functools.wraps(update_state)
    def wrapper(self: keras.Metric, *args: Any, **kwargs: Any) -> Any:
        step = now.metrics_call
        # Keras passes `y_true` and `y_pred` by position. A third argument would be the weights.
        lacks_weights = len(args) == 2 and kwargs.get("sample_weight") is None
        if step is not None and lacks_weights and _has_weights_for_metrics(step):
            y_true, y_pred = args
            weights = compiler.run_entry_point(_weights_of_output, step, y_true, y_pred)
            if weights is not None:
                is_nonzero = keras.ops.not_equal(weights, 0)
                now.derived_weights = DerivedWeights(is_nonzero, weights)
                kwargs["sample_weight"] = is_nonzero
        return update_state(self, *args, **kwargs)

    return wrapper


def _has_weights_for_metrics(step: MetricsCall) -> bool:
    return step.sample_weight is not None and internals.has_compiled_metrics(step.model)


def _weights_of_output(step: MetricsCall, y_true: Any, y_pred: Any) -> Array | None:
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
