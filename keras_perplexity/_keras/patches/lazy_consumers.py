"""Lets Keras's own losses, metrics and `predict` take `LazyLogits`.

The sparse cross-entropy and the sparse accuracy get their figures without logits. The others get
built logits. With any other `y_pred`, all do exactly what they did.
"""

from typing import Any

import keras

from keras_perplexity._backends import Function
from keras_perplexity._keras import internals
from keras_perplexity._keras.patches.wrapping import wrap_method


def install(lazy_class: Any, sparse_crossentropy: Function, accuracy_inputs: Function) -> None:
    """The arguments come from the layers above, which compute with `LazyLogits`.

    Args:
        sparse_crossentropy: Stands in for that loss's `__call__`.
        accuracy_inputs: Takes the arguments of `update_state`, and returns others that have the
            same accuracy and need no logits.
    """

    def built(x: Any) -> Any:
        return x.build() if isinstance(x, lazy_class) else x

    def wrap_loss(method: Function) -> Function:
        def call(self: keras.Loss, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
            if isinstance(y_pred, lazy_class) and internals.sparse_loss_settings(self) is not None:
                return sparse_crossentropy(self, y_true, y_pred, sample_weight)
            return method(self, y_true, built(y_pred), sample_weight)

        return call

    def wrap_metric(method: Function) -> Function:
        def update_state(
            self: keras.Metric, y_true: Any, y_pred: Any, sample_weight: Any = None
        ) -> Any:
            if isinstance(y_pred, lazy_class) and internals.is_sparse_accuracy(self):
                y_true, y_pred, sample_weight = accuracy_inputs(y_true, y_pred, sample_weight)
            return method(self, y_true, built(y_pred), sample_weight)

        return update_state

    def wrap_predict_step(method: Function) -> Function:
        def predict_step(*args: Any, **kwargs: Any) -> Any:
            outputs = method(*args, **kwargs)
            if not any(isinstance(x, lazy_class) for x in keras.tree.flatten(outputs)):
                return outputs
            return keras.tree.map_structure(built, outputs)

        return predict_step

    wrap_method(keras.losses.Loss, "__call__", wrap_loss)
    # The accuracy's class, and the wrapper that Keras puts around any function, inherit this.
    wrap_method(keras.metrics.MeanMetricWrapper, "update_state", wrap_metric)
    wrap_method(keras.Model, "predict_step", wrap_predict_step)
