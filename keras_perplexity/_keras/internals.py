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


def compile_arguments(model: keras.Model) -> dict[str, Any] | None:
    """Return the keyword arguments that would compile a model as it is now, if it is compiled."""
    if not getattr(model, "compiled", False):
        return None
    # Under `mixed_float16`, the optimizer has been wrapped to scale the loss.
    return {**model._compile_config.config, "optimizer": model.optimizer}


class CompiledWith(NamedTuple):
    """What a model's `compile` was given, in flat lists. Some entries may be names or functions."""

    losses: list[Any]
    metrics: list[Any]
    weighted_metrics: list[Any]

    @property
    def everything(self) -> list[Any]:
        return self.losses + self.metrics + self.weighted_metrics


def compiled_with(model: keras.Model) -> CompiledWith:
    return listed_in(compile_arguments(model) or {})


def listed_in(arguments: dict[str, Any]) -> CompiledWith:
    """Return the losses and metrics among the keyword arguments of a `compile`."""
    return CompiledWith(
        losses=_listed(arguments.get("loss")),
        metrics=_listed(arguments.get("metrics")),
        weighted_metrics=_listed(arguments.get("weighted_metrics")),
    )


def _listed(nest: Any) -> list[Any]:
    return [x for x in keras.tree.flatten(nest) if x is not None]


class SparseLossSettings(NamedTuple):
    from_logits: bool
    ignore_class: int | None


def sparse_loss_settings(loss: Any) -> SparseLossSettings | None:
    """Return the settings of Keras's plain sparse cross-entropy, if this loss object is that.

    Keras wraps the function, or its name, in an object that has the same `call` as the class.
    """
    if getattr(loss, "fn", None) is not keras.losses.sparse_categorical_crossentropy:
        return None
    if type(loss).call is not keras.losses.SparseCategoricalCrossentropy.call:
        return None
    settings = loss._fn_kwargs
    if settings.get("axis", -1) != -1 or settings.get("label_smoothing"):
        return None
    return SparseLossSettings(settings.get("from_logits", False), settings.get("ignore_class"))


_ACCURACY_NAMES = ("acc", "accuracy", "sparse_categorical_accuracy", "SparseCategoricalAccuracy")


def is_sparse_accuracy(metric: Any) -> bool:
    """Whether this is Keras's sparse categorical accuracy, as a name, a function or an object."""
    if isinstance(metric, str):
        return metric in _ACCURACY_NAMES
    function = getattr(metric, "_fn", metric)
    return function is keras.metrics.sparse_categorical_accuracy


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
    outputs = zip(labels, flatten(y_pred), weights, strict=False)
    return [StepOutput(*output) for output in outputs]
