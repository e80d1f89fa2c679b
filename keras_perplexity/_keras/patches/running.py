"""Notes which model's step is running, as Keras does not tell its losses and metrics.

A loss that computes from `LazyLogits` asks that model what its metrics will need of the same pass.
"""

import threading
from typing import Any, NamedTuple

import keras

from keras_perplexity._backends import Function
from keras_perplexity._keras.patches.wrapping import wrap_method


class MetricsCall(NamedTuple):
    """The arguments of a call of `Model.compute_metrics`."""

    model: keras.Model
    y_true: Any
    y_pred: Any
    sample_weight: Any


class DerivedWeights(NamedTuple):
    is_nonzero: Any
    sample_weight: Any


class _Running(threading.local):
    """MirroredStrategy runs a thread for each replica, so each thread has a step of its own."""

    loss_model: keras.Model | None = None
    """The model whose `compute_loss` is running."""
    metrics_call: MetricsCall | None = None
    derived_weights: DerivedWeights | None = None
    """The weights that `metric_weights` last made for a metric, and those they were made of."""


now = _Running()


def install() -> None:
    wrap_method(keras.Model, "compute_loss", _noting_the_model)


def _noting_the_model(method: Function) -> Function:
    def compute_loss(self: keras.Model, *args: Any, **kwargs: Any) -> Any:
        outer_model = now.loss_model
        now.loss_model = self
        try:
            return method(self, *args, **kwargs)
        finally:
            now.loss_model = outer_model

    return compute_loss


def original_weights(sample_weight: Any) -> Any:
    """If `metric_weights` made this mask of nonzero weights, return those weights instead."""
    derived = now.derived_weights
    if derived is not None and sample_weight is derived.is_nonzero:
        return derived.sample_weight
    return sample_weight
