"""Lets recurrent layers pass a mask on, in a model that is compiled with our loss or metrics.

Keras 3.16.0 marks its recurrent layers, `Bidirectional` and `TimeDistributed` as not supporting
masks, though they do. The mask of `Embedding(mask_zero=True)` then ends at the first of them, and
the padding would be scored. The mark is put back as other releases of Keras have it.
"""

from typing import Any

import keras

from keras_perplexity._backends import Function, backend
from keras_perplexity._keras import internals
from keras_perplexity._keras.patches.wrapping import (
    before_steps,
    has_our_loss_or_metric,
    wrap_method,
)

_IS_AFFECTED_KERAS = keras.__version__ == "3.16.0"
_AFFECTED_LAYERS = (keras.layers.RNN, keras.layers.Bidirectional, keras.layers.TimeDistributed)


def install() -> None:
    if not _IS_AFFECTED_KERAS:
        return
    before_steps(_restore_masks, kinds=("train", "test", "predict"))
    if backend.name == "tensorflow":
        wrap_method(keras.Model, "__call__", _repeating_after_late_layers)


def _restore_masks(model: keras.Model) -> None:
    for layer in _layers_to_restore(model):
        layer.supports_masking = True


def _layers_to_restore(model: keras.Model) -> list[keras.Layer]:
    if not has_our_loss_or_metric(model):
        return []
    layers = internals.all_layers(model)
    return [x for x in layers if isinstance(x, _AFFECTED_LAYERS) and not x.supports_masking]


def _repeating_after_late_layers(method: Function) -> Function:
    """TensorFlow builds a model only in its first step, and a `build` may make recurrent layers.

    By the time that those can be found, the mask is lost. So that one call is made again.
    """

    def call(self: keras.Model, *args: Any, **kwargs: Any) -> Any:
        outputs = method(self, *args, **kwargs)
        if not _layers_to_restore(self):
            return outputs
        _restore_masks(self)
        return method(self, *args, **kwargs)

    return call
