"""Reads and attaches Keras masks, such as the one that `Embedding(mask_zero=True)` makes.

Keras has neither a getter nor a setter for them. It stores a mask as the attribute
`_keras_mask` where a tensor takes attributes, and in a private table where it does not. Layers
receive and attach masks in both cases, so two tiny layers reach that table.
"""

import weakref
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_perplexity._backends import Array, autodiff, backend


class _ReadMask(keras.layers.Layer):
    def __init__(self) -> None:
        super().__init__(name="read_mask", autocast=False)
        self.supports_masking = True

    def call(self, x: Array, mask: Array = None) -> Array:
        self.mask = mask
        return x


class _AttachMask(keras.layers.Layer):
    def __init__(self) -> None:
        super().__init__(name="attach_mask", autocast=False)

    def call(self, inputs: tuple[Array, Array]) -> Array:
        x, _ = inputs
        return x

    def compute_mask(self, inputs: tuple[Array, Array], previous_mask: Any) -> Array:
        _, mask = inputs
        return mask


# The masks of `attach_private_mask`, by the `id` of their tensors.
_private_masks: dict[int, Array] = {}


def mask_of(x: Any) -> Array | None:
    """Return the mask that is attached to `x`, if any."""
    if _takes_attributes(x):
        mask = getattr(x, "_keras_mask", None)
    else:
        reader = _ReadMask()
        reader(x)
        mask = reader.mask
    if mask is None and backend.name == "jax":
        return _private_masks.get(id(x))
    return mask


def attach_mask(x: Array, mask: Array) -> Array:
    """Return `x` with a mask that Keras sees too."""
    if not _takes_attributes(x):
        return _AttachMask()((x, mask))
    x._keras_mask = mask
    return x


def attach_private_mask(x: Array, mask: Array) -> None:
    """Attach a mask that only `mask_of` sees, so that Keras's own metrics do not change."""
    _private_masks[id(x)] = mask
    weakref.finalize(x, _private_masks.pop, id(x), None)


def carry_mask_out_of_grad(x: Any, attach: Callable[[Array, Array], Any]) -> None:
    """Keep the mask of `x` for the metrics of a JAX training step.

    There the loss gets a tracer of `jax.grad`, which has the mask. The metrics get that tracer's
    primal value, which has none until `attach` gives it one.
    """
    if not backend.is_tracer(x):
        return
    mask = mask_of(x)
    if mask is not None:
        autodiff.visit_primals(attach, x, mask)


def _takes_attributes(x: Any) -> bool:
    is_numpy_tensor = backend.name == "numpy" and isinstance(x, np.ndarray)
    return not (backend.is_tracer(x) or is_numpy_tensor)
