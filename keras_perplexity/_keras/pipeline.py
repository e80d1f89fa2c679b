"""Tells raw input, which a KerasHub task has to preprocess, from batches that are ready."""

import sys
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_perplexity._backends.arrays import holds_text_or_objects


def skips_preprocessing(model: keras.Model, x: Any, keywords: dict[str, Any]) -> bool:
    """Whether `model` is a KerasHub task, and the input of its `fit` or the like holds no text."""
    if not hasattr(model, "preprocess_samples"):
        return False
    # With this keyword, `fit` evaluates the validation data that it has prepared already.
    return keywords.get("_use_cached_eval_dataset", False) or not _holds_text(x)


def _holds_text(x: Any) -> bool:
    return any(_is_text(leaf) for leaf in keras.tree.flatten(_sample_of(x)))


def _sample_of(x: Any) -> Any:
    """Return a batch of a data set, or a description of one. Any other input stays as it is."""
    if hasattr(x, "element_spec"):  # It is a `tf.data.Dataset`.
        return x.element_spec
    grain = sys.modules.get("grain")
    if grain is not None and isinstance(x, grain.MapDataset):
        return x[0]
    if grain is not None and isinstance(x, grain.IterDataset):
        return next(iter(x), None)  # Each `iter` starts anew, so no batch is lost.
    return x


def _is_text(x: Any) -> bool:
    if isinstance(x, str | bytes):
        return True
    if isinstance(x, Sequence):  # Such as a column of a Hugging Face data set.
        return len(x) > 0 and _is_text(x[0])
    dtype = getattr(x, "dtype", None)
    if isinstance(dtype, np.dtype):
        return holds_text_or_objects(dtype)
    return getattr(dtype, "name", "") in ("str", "string")  # These are pandas's and TensorFlow's.
