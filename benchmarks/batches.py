"""Makes random batches whose perplexity is known, for the sections that time a metric."""

import math
from typing import NamedTuple

import keras
import numpy as np
from backend import Array, ids_to_device, wait_for

MASK_TOKEN_ID = 0
# A masked batch leaves out this share of its labels, as masked language modelling does.
MASKED_SHARE = 0.85
# The rows of scores repeat after this many, which keeps the float64 oracle quick.
DISTINCT_ROWS = 64
LOGIT_STDDEV = 3

rng = np.random.default_rng(0)


class Shape(NamedTuple):
    """The shape of a batch's scores."""

    batch_size: int
    length: int
    vocab_size: int


class Batch(NamedTuple):
    labels: np.ndarray
    scores: Array  # These are logits or probabilities.
    exact_perplexity: float

    def arguments(self) -> tuple[Array, Array]:
        """Return the labels and the scores for one update. Each call makes a new label tensor."""
        return ids_to_device(self.labels), self.scores


def name_of_scores(*, from_logits: bool) -> str:
    return "logits" if from_logits else "probabilities"


def make_batch(
    shape: Shape, *, dtype: str = "float32", from_logits: bool = True, masked: bool = False
) -> Batch:
    """Draw labels and scores, and compute their perplexity in float64 NumPy."""
    labels_shape = (shape.batch_size, shape.length)
    token_count = math.prod(labels_shape)
    row_count = min(token_count, DISTINCT_ROWS)

    rows = LOGIT_STDDEV * rng.standard_normal((row_count, shape.vocab_size), dtype="float32")
    if not from_logits:
        rows = np.exp(rows) / np.exp(rows).sum(axis=-1, keepdims=True)
    rows = rows.astype(dtype)
    row_of_token = np.arange(token_count) % row_count

    labels = rng.integers(MASK_TOKEN_ID + 1, shape.vocab_size, size=token_count)
    if masked:
        labels[rng.random(token_count) < MASKED_SHARE] = MASK_TOKEN_ID

    mass = rows.astype("float64")
    if from_logits:
        mass = np.exp(mass)
    total_mass = mass.sum(axis=-1)[row_of_token]
    label_mass = mass[row_of_token, labels]
    losses = np.log(total_mass / label_mass)
    mean_loss = losses[labels != MASK_TOKEN_ID].mean()

    device_rows = keras.ops.convert_to_tensor(rows, dtype=dtype)
    flat_scores = keras.ops.take(device_rows, ids_to_device(row_of_token), axis=0)
    scores = keras.ops.reshape(flat_scores, tuple(shape))
    return Batch(
        labels=labels.reshape(labels_shape),
        scores=wait_for(scores),
        exact_perplexity=np.exp(mean_loss),
    )
