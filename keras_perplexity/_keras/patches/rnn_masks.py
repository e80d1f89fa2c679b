"""Lets recurrent layers pass a mask on, in a model that is compiled with our loss or metrics.

Keras 3.16.0 marks `LSTM`, `GRU` and `SimpleRNN` as not supporting masks, though they do. The mask
of `Embedding(mask_zero=True)` then ends at the first of them, and the padding would be scored.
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

_DROPS_RNN_MASKS = keras.__version__ == "3.16.0"


def install() -> None:
    if not _DROPS_RNN_MASKS:
        return
    before_steps(_restore_masks)
    if backend.name == "tensorflow":
        wrap_method(keras.Model, "compute_loss", _refusing_late_layers)


def _restore_masks(model: keras.Model) -> None:
    if has_our_loss_or_metric(model):
        for layer in _layers_that_drop_masks(model):
            layer.supports_masking = True


def _layers_that_drop_masks(model: keras.Model) -> list[keras.Layer]:
    layers = internals.all_layers(model)
    return [x for x in layers if isinstance(x, keras.layers.RNN) and not x.supports_masking]


def _refusing_late_layers(method: Function) -> Function:
    """TensorFlow builds a model only in its first step, and a `build` may make recurrent layers.

    By the time that those can be found, the mask is lost.
    """

    def compute_loss(self: keras.Model, *args: Any, **kwargs: Any) -> Any:
        if has_our_loss_or_metric(self) and _lost_a_mask(self):
            _restore_masks(self)
            raise ValueError(
                "Keras 3.16.0 has dropped the mask of the padding at a recurrent layer that was "
                "made during this step. Run it again, or call the model on one batch beforehand."
            )
        return method(self, *args, **kwargs)

    return compute_loss


def _lost_a_mask(model: keras.Model) -> bool:
    makes_masks = any(getattr(x, "mask_zero", False) for x in internals.all_layers(model))
    return makes_masks and bool(_layers_that_drop_masks(model))
