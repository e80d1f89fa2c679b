"""Reads `y_true`: checks its shape against the predictions, and turns it into int32 ids."""

from typing import Any

from keras_perplexity._backends import Array
from keras_perplexity._backends.arrays import (
    INT32_MAX,
    as_array,
    cast,
    clip,
    dtype_name,
    is_float,
    is_integer,
    namespace,
)
from keras_perplexity._core.sources import Source

NOT_AN_ID = -(2**31)

# From these values on, a float cannot be told from its rounded neighbour, or fits no int32.
_EXACT_BELOW = {"bfloat16": 2**8, "float16": 2**11, "float32": 2**24, "float64": 2**31}


def read_labels(y_true: Any, source: Source) -> Array:
    """Return labels of the shape `source.shape[:-1]`, in the dtype that they came in."""
    given = as_array(y_true, "y_true")
    labels = given
    rank = len(given.shape)
    scores_shape = source.shape
    has_trailing_axis = rank == len(scores_shape) and rank > 0 and given.shape[-1] in (1, None)
    if has_trailing_axis:
        labels = namespace(given).squeeze(given, -1)
    problem = _describe_mismatch(labels, scores_shape, source.dtype)
    if problem is not None:
        raise ValueError(
            f"{problem} Received: y_true of shape {tuple(given.shape)} and dtype "
            f"{dtype_name(given)}, y_pred of shape {scores_shape} and dtype {source.dtype}."
        )
    return labels


def _describe_mismatch(
    labels: Array, scores_shape: tuple[int | None, ...], scores_dtype: str
) -> str | None:
    """Name the likeliest mistake, if the labels do not fit the predictions."""
    labels_shape = tuple(labels.shape)
    token_shape = scores_shape[:-1]
    scores_are_floats = "float" in scores_dtype
    has_classes = len(scores_shape) > 0 and scores_shape[-1] != 0
    if labels_shape == token_shape and scores_are_floats and has_classes and is_integer(labels):
        return None  # The usual case skips the questions below.

    if len(labels_shape) == len(scores_shape) + 1 or (is_float(labels) and not scores_are_floats):
        return "`y_true` and `y_pred` look swapped: pass the labels first."
    if not scores_are_floats or not has_classes:
        return "`y_pred` must hold a float for each class on its last axis, not token ids."
    if labels_shape == scores_shape:
        return (
            "`y_true` must hold token ids, but has the shape of `y_pred`. If it is one-hot, "
            "pass `argmax(y_true, axis=-1)`; if not, `y_pred` lacks its vocabulary axis."
        )
    ranks_match = len(labels_shape) == len(token_shape)
    difference = _total_difference(labels_shape, token_shape)
    if ranks_match and difference == 1:
        return (
            "`y_true` and `y_pred` differ in length by one. To predict the next token, "
            "shift both: `y_true=ids[:, 1:]` and `y_pred=logits[:, :-1]`."
        )
    if not ranks_match or difference > 0:
        return f"`y_true` must have one id for each row of `y_pred`: shape {token_shape}."
    if not is_integer(labels) and dtype_name(labels) not in _EXACT_BELOW:
        return "`y_true` must hold integers or whole floats."
    return None


def _total_difference(first: tuple[int | None, ...], second: tuple[int | None, ...]) -> int:
    """Add up by how much two shapes differ on each axis whose size both know."""
    pairs = zip(first, second, strict=False)
    return sum(abs(a - b) for a, b in pairs if a is not None and b is not None)


def to_ids(labels: Array) -> Array:
    """Return labels as int32. One that this would change becomes an id outside any vocabulary."""
    xp = namespace(labels)
    dtype = dtype_name(labels)
    if dtype == "int32":
        return labels
    if dtype == "int64":
        return cast(clip(labels, NOT_AN_ID, INT32_MAX), "int32")
    if dtype in _EXACT_BELOW:
        widened = labels if dtype == "float64" else cast(labels, "float32")
        is_exact = (xp.floor(widened) == widened) & (xp.abs(widened) < _EXACT_BELOW[dtype])
        return cast(xp.where(is_exact, widened, float(NOT_AN_ID)), "int32")
    ids = cast(labels, "int32")
    if dtype in ("uint32", "uint64"):
        is_exact = (cast(ids, dtype) == labels) & (ids >= 0)
        return xp.where(is_exact, ids, NOT_AN_ID)
    return ids
