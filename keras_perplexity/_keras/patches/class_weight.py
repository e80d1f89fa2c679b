"""Refuses `fit(class_weight=...)` for sequences of labels, in a model that uses this package.

Keras takes labels of shape `(batch, length)` for one-hot rows. It gives each sequence the weight
of the class whose number is the position of its largest label, which means nothing. Keras's own
loss then fails on the shape of those weights, but ours takes a weight for each sequence.
"""

import inspect
from typing import Any

import keras

from keras_perplexity._backends import Function
from keras_perplexity._keras.patches.wrapping import has_our_loss_or_metric, wrap_method

# A data set may not show its labels' shape before the first step. So during such a `fit` the model
# has this attribute, and the step checks.
_MARK = "_fits_with_class_weight"


def install() -> None:
    wrap_method(keras.Model, "fit", _marking_the_model)
    wrap_method(keras.Model, "train_on_batch", _marking_the_model)
    wrap_method(keras.Model, "compute_loss", _refusing_sequences)


def _marking_the_model(method: Function) -> Function:
    signature = inspect.signature(method)

    def train(self: keras.Model, *args: Any, **kwargs: Any) -> Any:
        class_weight = signature.bind(self, *args, **kwargs).arguments.get("class_weight")
        if class_weight is None or not has_our_loss_or_metric(self):
            return method(self, *args, **kwargs)
        if method.__name__ == "fit":
            self.train_function = None  # A step that is compiled already would not check.
        vars(self)[_MARK] = True
        try:
            return method(self, *args, **kwargs)
        finally:
            del vars(self)[_MARK]

    return train


def _refusing_sequences(method: Function) -> Function:
    def compute_loss(
        self: keras.Model, x: Any = None, y: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        if _MARK in vars(self) and any(map(_holds_sequences, keras.tree.flatten(y))):
            raise ValueError(
                "Keras cannot apply `class_weight` to a sequence of labels: it takes the sequence "
                "for a one-hot row. Weigh the tokens with `sample_weight=table[labels]`, where "
                "`table` is an array of each class's weight."
            )
        return method(self, x, y, *args, **kwargs)

    return compute_loss


def _holds_sequences(labels: Any) -> bool:
    """Keras is right for one label in each sample, with or without a last axis of 1."""
    return tuple(labels.shape)[1:] not in [(), (1,)]
