"""Reads `sample_weight` or a Keras mask, and checks its shape against the labels."""

from typing import Any

from keras_perplexity._backends import Array
from keras_perplexity._backends.arrays import as_array, dtype_name, namespace


def read_weights(given: Any, name: str, labels: Array) -> Array | None:
    """Return weights that broadcast against `labels`. Their first axis is the batch.

    Args:
        name: What to call the weights in an error.
    """
    if given is None:
        return None
    weights = as_array(given, name)
    given_shape = tuple(weights.shape)
    labels_shape = tuple(labels.shape)
    has_trailing_axis = len(given_shape) == len(labels_shape) + 1 and given_shape[-1] in (1, None)
    if has_trailing_axis:
        weights = namespace(weights).squeeze(weights, -1)
    if not _fits_leading_axes(tuple(weights.shape), labels_shape):
        raise ValueError(
            f"`{name}` must be a scalar, or one value for each sequence or each token of "
            f"labels of shape {labels_shape}. Received: shape {given_shape}. If you shifted the "
            "labels, shift it too."
        )
    if "complex" in dtype_name(weights):
        raise ValueError(f"`{name}` must be real. Received: dtype {dtype_name(weights)}.")
    new_axes = (None,) * (len(labels_shape) - len(weights.shape))
    if new_axes:
        weights = weights[(..., *new_axes)]
    return weights


def _fits_leading_axes(
    weights_shape: tuple[int | None, ...], labels_shape: tuple[int | None, ...]
) -> bool:
    """A size that is unknown at trace time, None, is taken to fit."""
    if len(weights_shape) > len(labels_shape):
        return False
    pairs = zip(weights_shape, labels_shape, strict=False)
    return all(needed is None or size in (1, needed, None) for size, needed in pairs)
