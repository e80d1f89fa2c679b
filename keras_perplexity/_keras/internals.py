"""Reads state that Keras keeps but does not document. Nothing here changes Keras."""

from typing import Any, NamedTuple

import keras

from keras_perplexity._backends import Array


def is_building() -> bool:
    """Whether Keras is calling with placeholders, whose values mean nothing."""
    # A new scope notes the one that it is opened in. Keras offers no other way to ask.
    with keras.SymbolicScope() as scope:
        return scope.original_scope is not None


def is_stateless() -> bool:
    """Whether Keras collects assignments to variables, so that they may hold traced values."""
    with keras.StatelessScope(initialize_variables=False) as scope:
        return scope.original_scope is not None or keras.config.is_nnx_enabled()


def is_softmax_output(x: Any) -> bool:
    """Whether Keras has marked `x` as the output of its softmax or sigmoid."""
    return hasattr(x, "_keras_logits")


def all_layers(model: keras.Layer) -> list[keras.Layer]:
    """Return the model and its layers, to any depth."""
    return list(model._flatten_layers())


def has_compiled_metrics(model: keras.Model) -> bool:
    return model._compile_metrics is not None


class CompiledMetric(NamedTuple):
    metric: keras.metrics.Metric
    is_weighted: bool
    """Whether it was passed in `weighted_metrics=`."""


def compiled_metrics(model: keras.Model, y_true: Any, y_pred: Any) -> list[CompiledMetric]:
    """Return the metrics of a model's first output, with names such as "accuracy" resolved.

    If Keras has not built them yet, this does, as the model's first step would.
    """
    container = model._compile_metrics
    if container is None:
        return []
    if not container.built:
        container.build(y_true, y_pred)
    unweighted = _metrics_of_first_output(container._flat_metrics)
    weighted = _metrics_of_first_output(container._flat_weighted_metrics)
    return [
        *(CompiledMetric(metric, is_weighted=False) for metric in unweighted),
        *(CompiledMetric(metric, is_weighted=True) for metric in weighted),
    ]


def _metrics_of_first_output(groups: list[Any]) -> list[keras.metrics.Metric]:
    """Keras keeps a group of metrics for each output, or None for an output without any."""
    group = groups[0]
    return [] if group is None else group.metrics


class StepOutput(NamedTuple):
    """One output of a model in a step of `fit` or `evaluate`."""

    y_true: Array
    y_pred: Array
    sample_weight: Array | None


def outputs_of_step(
    model: keras.Model, y_true: Any, y_pred: Any, sample_weight: Any
) -> list[StepOutput]:
    """Pair up a step's labels, predictions and weights, as Keras does for `weighted_metrics=`."""
    flatten = model._compile_metrics._flatten_y
    labels = flatten(y_true)
    weights = flatten(sample_weight)
    if len(weights) < len(labels):  # One array of weights serves all outputs.
        weights = weights[:1] * len(labels)
    return list(map(StepOutput, labels, flatten(y_pred), weights))
