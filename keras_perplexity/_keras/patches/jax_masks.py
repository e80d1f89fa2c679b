"""Keeps the mask of a model's output for our metrics, which Keras loses in a JAX training step."""

from typing import Any

import keras

from keras_perplexity._backends import Function, backend
from keras_perplexity._keras import masks
from keras_perplexity._keras.patches.wrapping import wrap_method


def install() -> None:
    if backend.name == "jax":
        wrap_method(keras.Model, "stateless_call", _keeping_masks)


def _keeping_masks(method: Function) -> Function:
    def stateless_call(*args: Any, **kwargs: Any) -> Any:
        results = method(*args, **kwargs)
        outputs, *_ = results
        for output in keras.tree.flatten(outputs):
            masked_tensor = getattr(output, "hidden", output)  # It may be a `LazyLogits`.
            masks.carry_mask_out_of_grad(masked_tensor, masks.attach_private_mask)
        return results

    return stateless_call
