"""Reads a batch as users hold it: its shapes and types, and their errors."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from keras_perplexity._backends import Array, backend
from keras_perplexity._backends.arrays import as_array, cast, clip, dtype_name, is_float, namespace
from keras_perplexity._core.sources import Scores, Source
from keras_perplexity._fused.projection import Projection
from keras_perplexity._keras import internals as _keras
from keras_perplexity.lazy_logits import LazyLogits

NOT_AN_ID = -(2**31)

# From these values on, a float cannot be told from its rounded neighbour.
_EXACT_BELOW = {"bfloat16": 2**8, "float16": 2**11, "float32": 2**24, "float64": 2**31}


class Batch(NamedTuple):
    """Arrays whose shapes fit together. Their values are not yet checked."""

    labels: Array
    source: Source
    weights: Array | None
    mask: Array | None
    token_bytes: Array | None

    def arrays(self) -> list[Array]:
        return [x for x in (self.labels, *self.source.arrays, *self[2:]) if x is not None]

    def map(self, function: Callable[[Array], Array]) -> "Batch":
        others = (None if x is None else function(x) for x in self[2:])
        source = self.source.holding(*map(function, self.source.arrays))
        return Batch(function(self.labels), source, *others)


def read_batch(
    y_true: Any, y_pred: Any, sample_weight: Any, from_logits: bool, token_bytes: Array = None
) -> Batch:
    mask = _keras.mask_of(y_pred)  # First, as any operation on `y_pred` drops it.
    if isinstance(y_pred, LazyLogits):
        source: Source = Projection.read(y_pred)
    elif isinstance(y_pred, Source):
        source = y_pred
    elif isinstance(y_pred, list | tuple) and not y_pred:  # It cannot show its other axes.
        width = 1 if token_bytes is None else len(token_bytes)
        source = Scores((np.zeros((0, width), "float32"),), mask, from_logits)
    else:
        source = Scores((read_scores(y_pred, from_logits),), mask, from_logits)
    labels = _read_labels(y_true, source)
    if token_bytes is not None and source.shape[-1] not in (None, token_bytes.shape[0]):
        raise ValueError(
            f"`token_bytes` has {token_bytes.shape[0]} entries, but `y_pred` has "
            f"{source.shape[-1]} classes. Use the model's own tokenizer, and give length 0 "
            "to classes that only pad the vocabulary."
        )
    weights = _read_weights(sample_weight, "`sample_weight`", labels)
    mask = _read_weights(source.mask, "The Keras mask of `y_pred`", labels)
    return Batch(labels, source, weights, mask, token_bytes)


def to_tensors(batch: Batch, dtype: str) -> Batch:
    """Move a batch to the device of its source, with weights of `dtype`.

    Types are narrowed first: a framework may do that silently, and a device may lack float64.
    """
    home = backend.to_tensor(batch.source.arrays[0])
    labels, weights = batch.labels, batch.weights
    return Batch(
        labels if backend.is_tensor(labels) and not is_float(labels) else to_ids(labels),
        batch.source.holding(home, *batch.source.arrays[1:]),
        None if weights is None else cast(weights, dtype),
        *batch[3:],
    ).map(lambda x: backend.to_tensor(x, home))


def read_scores(y_pred: Any, from_logits: bool, name: str = "y_pred") -> Array:
    """Return predictions as an array. Half precision is not widened, nor a view copied."""
    if from_logits and _keras.is_activated(y_pred):
        raise ValueError(
            f"Expected logits, but `{name}` is the output of a softmax or sigmoid. Remove "
            "that activation, or use `from_logits=False` where it is offered."
        )
    scores = as_array(y_pred, name)
    if isinstance(y_pred, list | tuple) and not is_float(scores):
        scores = cast(scores, "float32")
    return scores


def _read_labels(y_true: Any, source: Source) -> Array:
    """Return labels of shape `source.shape[:-1]`, in the dtype they came in."""
    labels = as_array(y_true, "y_true")
    have, full = tuple(labels.shape), source.shape
    if len(have) == len(full) > 0 and have[-1] in (1, None):
        labels = namespace(labels).squeeze(labels, -1)
    if problem := _describe_mismatch(labels, full, is_float(source)):
        raise ValueError(
            f"{problem} Received: y_true of shape {have} and dtype {dtype_name(labels)}, "
            f"y_pred of shape {full} and dtype {dtype_name(source)}."
        )
    return labels


def _describe_mismatch(labels: Array, full: tuple[Any, ...], floats: bool) -> str | None:
    have, want = tuple(labels.shape), full[:-1]
    if have == want and floats and full and full[-1] != 0 and "int" in dtype_name(labels):
        return None
    if len(have) == len(full) + 1 or (is_float(labels) and not floats):
        return "`y_true` and `y_pred` look swapped: pass the labels first."
    if not floats or not full or full[-1] == 0:
        return "`y_pred` must hold a float for each class on its last axis, not token ids."
    if have == full:
        return (
            "`y_true` must hold token ids, but has the shape of `y_pred`. If it is one-hot, "
            "pass `argmax(y_true, axis=-1)`; if not, `y_pred` lacks its vocabulary axis."
        )
    gaps = [abs(a - b) for a, b in zip(have, want, strict=False) if None not in (a, b)]
    if len(have) == len(want) and sum(gaps) == 1:
        return (
            "`y_true` and `y_pred` differ in length by one. To predict the next token, "
            "shift both: `y_true=ids[:, 1:]` and `y_pred=logits[:, :-1]`."
        )
    if len(have) != len(want) or any(gaps):
        return f"`y_true` must have one id for each row of `y_pred`: shape {want}."
    if "int" not in dtype_name(labels) and dtype_name(labels) not in _EXACT_BELOW:
        return "`y_true` must hold integers or whole floats."
    return None


def to_ids(labels: Array) -> Array:
    """Return labels as int32, with an impossible id wherever that would change one."""
    xp, dtype = namespace(labels), dtype_name(labels)
    if dtype in _EXACT_BELOW:
        wide = labels if dtype == "float64" else cast(labels, "float32")
        exact = (xp.floor(wide) == wide) & (xp.abs(wide) < _EXACT_BELOW[dtype])
        return cast(xp.where(exact, wide, float(NOT_AN_ID)), "int32")
    if dtype == "int32":
        return labels
    if dtype == "int64":
        return cast(clip(labels, NOT_AN_ID), "int32")
    ids = cast(labels, "int32")
    if dtype in ("uint32", "uint64"):
        return xp.where((cast(ids, dtype) == labels) & (ids >= 0), ids, NOT_AN_ID)
    return ids


def _read_weights(weights: Any, name: str, labels: Array) -> Array | None:
    """Return weights that broadcast against `labels`. Their first axis is the batch."""
    if weights is None:
        return None
    weights = as_array(weights, "sample_weight")
    received, want = tuple(weights.shape), tuple(labels.shape)
    if len(received) == len(want) + 1 and received[-1] in (1, None):
        weights = namespace(weights).squeeze(weights, -1)
    have = tuple(weights.shape)
    if len(have) > len(want) or any(
        a not in (1, b, None) and b is not None for a, b in zip(have, want, strict=False)
    ):
        raise ValueError(
            f"{name} must be a scalar, or one value for each sequence or each token of "
            f"labels of shape {want}. Received: shape {received}. If you shifted the "
            "labels, shift it too."
        )
    if "complex" in dtype_name(weights):
        raise ValueError(f"{name} must be real. Received: dtype {dtype_name(weights)}.")
    missing = len(want) - len(have)
    return weights[(..., *[np.newaxis] * missing)] if missing else weights
