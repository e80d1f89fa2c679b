"""Reads a batch as users hold it, into arrays whose shapes and dtypes fit together.

This is the first step of every metric, loss and function. Values are checked later, in `tokens`.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from keras_perplexity._backends import Array, backend
from keras_perplexity._backends.arrays import as_array, cast, is_float
from keras_perplexity._core.labels import read_labels, to_ids
from keras_perplexity._core.sources import Projection, Scores, Source
from keras_perplexity._core.weights import read_weights
from keras_perplexity._fused.logit_factors import LogitFactors
from keras_perplexity._fused.operands import read_operands
from keras_perplexity._keras import internals, masks


@dataclasses.dataclass(eq=False)
class Predictions:
    """A `y_pred` that has been read. `read_batch` takes it in place of one."""

    source: Source
    mask: Array | None
    """The Keras mask."""


class Batch(NamedTuple):
    labels: Array
    source: Source
    weights: Array | None
    """`sample_weight`, with axes added so that it broadcasts against the labels."""
    mask: Array | None
    """The Keras mask, likewise."""
    token_bytes: Array | None
    """For `BitsPerByte`, the length of each token of the vocabulary."""

    def arrays(self) -> list[Array]:
        arrays = [self.labels, *self.source.arrays(), self.weights, self.mask, self.token_bytes]
        return [x for x in arrays if x is not None]

    def map(self, function: Callable[[Array], Array]) -> Batch:
        """Return the batch with `function` applied to each of its arrays."""

        def apply(x: Array | None) -> Array | None:
            return None if x is None else function(x)

        return Batch(
            function(self.labels),
            self.source.map(function),
            apply(self.weights),
            apply(self.mask),
            apply(self.token_bytes),
        )


def read_batch(
    y_true: Any, y_pred: Any, sample_weight: Any, *, from_logits: bool, token_bytes: Array = None
) -> Batch:
    if isinstance(y_pred, list | tuple) and not y_pred:
        # An empty list does not show its vocabulary axis, so it gets one that fits.
        vocab_size = 1 if token_bytes is None else len(token_bytes)
        y_pred = np.zeros((0, vocab_size), "float32")
    predictions = read_predictions(y_pred, from_logits=from_logits)
    source = predictions.source
    labels = read_labels(y_true, source)
    if token_bytes is not None and source.shape[-1] not in (None, token_bytes.shape[0]):
        raise ValueError(
            f"`token_bytes` has {token_bytes.shape[0]} entries, but `y_pred` has "
            f"{source.shape[-1]} classes. Use the model's own tokenizer, and give length 0 "
            "to classes that only pad the vocabulary."
        )
    weights = read_weights(sample_weight, "sample_weight", labels)
    mask = read_weights(predictions.mask, "y_pred._keras_mask", labels)
    return Batch(labels, source, weights, mask, token_bytes)


def read_predictions(y_pred: Any, *, from_logits: bool) -> Predictions:
    """Any operation on a tensor drops its Keras mask, so the mask is read first."""
    if isinstance(y_pred, Predictions):
        return y_pred
    if isinstance(y_pred, LogitFactors):
        return read_lazy_logits(y_pred)
    mask = masks.mask_of(y_pred)
    scores = read_scores(y_pred, "y_pred", from_logits=from_logits)
    return Predictions(Scores(scores, from_logits), mask)


def read_lazy_logits(lazy: LogitFactors, *, with_top1: bool = False) -> Predictions:
    mask = masks.mask_of(lazy.hidden)
    soft_cap = None if lazy.soft_cap is None else float(lazy.soft_cap)
    source = Projection(read_operands(lazy), soft_cap, bool(lazy.transposed), with_top1)
    return Predictions(source, mask)


def read_scores(given: Any, name: str, *, from_logits: bool) -> Array:
    """Return logits or probabilities as an array. It is neither widened nor copied."""
    if from_logits and internals.is_softmax_output(given):
        raise ValueError(
            f"Expected logits, but `{name}` is the output of a softmax or sigmoid. Remove "
            "that activation, or use `from_logits=False` where it is offered."
        )
    scores = as_array(given, name)
    if isinstance(given, list | tuple) and not is_float(scores):  # Such as `[[1, 0]]`.
        scores = cast(scores, "float32")
    return scores


def to_tensors(batch: Batch, weights_dtype: str) -> Batch:
    """Move a batch to the device of its predictions.

    Labels and weights are narrowed first. A framework may narrow 64-bit values silently, which
    could turn a wrong label into a valid one, and a device may lack float64.
    """
    labels = batch.labels
    if is_float(labels) or not backend.is_tensor(labels):
        labels = to_ids(labels)
    weights = None if batch.weights is None else cast(batch.weights, weights_dtype)
    main_array = batch.source.main_array
    main_tensor = backend.to_tensor(main_array)

    def move(x: Array) -> Array:
        return main_tensor if x is main_array else backend.to_tensor(x, like=main_tensor)

    return batch._replace(labels=labels, weights=weights).map(move)
