"""Lets Keras's own sparse cross-entropy and accuracy take `LazyLogits` without building them.

For any other `y_pred`, both do exactly what they did.
"""

from typing import Any

import keras

from keras_perplexity._backends import Function
from keras_perplexity._keras import internals
from keras_perplexity._keras.patches.wrapping import wrap_method


def install(lazy_class: type, compute_loss: Function, accuracy_inputs: Function) -> None:
    """The two functions come from the layers above, which compute with `LazyLogits`.

    Args:
        compute_loss: Stands in for the loss's `__call__`.
        accuracy_inputs: Returns labels and scores that have the same accuracy, from the arguments
            of `update_state`.
    """

    def wrap_loss(method: Function) -> Function:
        def call(self: keras.Loss, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
            if isinstance(y_pred, lazy_class) and internals.sparse_loss_settings(self) is not None:
                return compute_loss(self, y_true, y_pred, sample_weight)
            return method(self, y_true, y_pred, sample_weight)

        return call

    def wrap_metric(method: Function) -> Function:
        def update_state(
            self: keras.Metric, y_true: Any, y_pred: Any, sample_weight: Any = None
        ) -> Any:
            if isinstance(y_pred, lazy_class) and internals.is_sparse_accuracy(self):
                y_true, y_pred = accuracy_inputs(y_true, y_pred, sample_weight)
            return method(self, y_true, y_pred, sample_weight)

        return update_state

    wrap_method(keras.losses.SparseCategoricalCrossentropy, "__call__", wrap_loss)
    # The accuracy's class, and the wrapper that Keras puts around its function, inherit this.
    wrap_method(keras.metrics.MeanMetricWrapper, "update_state", wrap_metric)
