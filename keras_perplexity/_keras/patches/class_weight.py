"""Refuses `fit(class_weight=...)` for sequences of labels, in a model that uses this package.

Keras takes labels of shape `(batch, length)` for one-hot rows. It gives each sequence the weight
of the class whose number is the position of its largest label, which means nothing. Keras's own
loss then fails on the shape of those weights, but ours takes a weight for each sequence.

A generator shows its labels only to the step, and a step that is compiled already runs no check.
So each of the two facts is noted on the model when it shows, and the error comes once both are.
"""

import inspect
from typing import Any

import keras

from keras_perplexity._backends import Function
from keras_perplexity._keras.patches.wrapping import has_our_loss_or_metric, wrap_method

# These attributes of a model note the two facts. Keras does not track what is put into `vars`.
_HAS_CLASS_WEIGHT = "_keras_perplexity_has_class_weight"
_HAS_SEQUENCES = "_keras_perplexity_has_sequences"


def install() -> None:
    wrap_method(keras.Model, "fit", _noting_class_weight)
    wrap_method(keras.Model, "train_on_batch", _noting_class_weight)
    wrap_method(keras.Model, "compute_loss", _noting_sequences)


def _noting_class_weight(method: Function) -> Function:
    signature = inspect.signature(method)

    def train(self: keras.Model, *args: Any, **kwargs: Any) -> Any:
        class_weight = signature.bind(self, *args, **kwargs).arguments.get("class_weight")
        if class_weight is None or not has_our_loss_or_metric(self):
            return method(self, *args, **kwargs)
        vars(self)[_HAS_CLASS_WEIGHT] = True
        try:
            _raise_if_both_are_noted(self)
            return method(self, *args, **kwargs)
        finally:
            del vars(self)[_HAS_CLASS_WEIGHT]

    return train


def _noting_sequences(method: Function) -> Function:
    def compute_loss(
        self: keras.Model, x: Any = None, y: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        if not hasattr(self, _HAS_SEQUENCES) and has_our_loss_or_metric(self) and _is_sequences(y):
            vars(self)[_HAS_SEQUENCES] = True
        _raise_if_both_are_noted(self)
        return method(self, x, y, *args, **kwargs)

    return compute_loss


def _is_sequences(labels: Any) -> bool:
    """Whether a sample has more than one label.

    Only the first output is looked at, as Keras itself refuses `class_weight` for several.
    """
    first_labels = next(iter(keras.tree.flatten(labels)), None)
    shape = tuple(getattr(first_labels, "shape", ()))
    return shape[1:] not in [(), (1,)]


def _raise_if_both_are_noted(model: keras.Model) -> None:
    if hasattr(model, _HAS_CLASS_WEIGHT) and hasattr(model, _HAS_SEQUENCES):
        raise ValueError(
            "Keras cannot apply `class_weight` to a sequence of labels: it takes the sequence "
            "for a one-hot row. Weigh the tokens with `sample_weight=table[labels]`, where "
            "`table` is an array of each class's weight."
        )
