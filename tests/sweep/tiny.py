"""What the tiny models of both libraries share: their sizes, their weights and their record."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

# The package runs the output layer on its own only for more than 512 classes.
VOCAB_SIZE = 640
HIDDEN_SIZE = 32
INTERMEDIATE_SIZE = 48
HEADS = 4
KEY_VALUE_HEADS = 2
HEAD_SIZE = HIDDEN_SIZE // HEADS
LAYERS = 2
EXPERTS = 4
EXPERTS_PER_TOKEN = 2
POSITIONS = 128
# This is shorter than most windows of the sweep, so that a sliding window hides some tokens.
SLIDING_WINDOW = 8

# Biases and the scales of normalizations move by about this much from their initial values.
VECTOR_DEVIATION = 0.1


class TinyModel(NamedTuple):
    """A model with random weights, and what the sweep must know to judge it."""

    model: Any
    """What a user would pass to `evaluate_corpus`."""
    logits: Callable
    """From the ids of one window to the model's own logits, as `(length, vocabulary)` NumPy."""
    has_encoder: bool = False
    """Whether the model needs a source sequence for an encoder."""


def each(names, value):
    """Give the same value to each of these names, which are separated by spaces."""
    return dict.fromkeys(names.split(), value)


def randomize(weights):
    """Overwrite these torch tensors with seeded values under which context matters.

    A new model predicts almost uniformly and attends almost evenly, so a wrong position or mask
    would hardly show. Each matrix therefore gets the deviation that keeps activations near 1.
    """
    generator = torch.Generator().manual_seed(0)
    for weight in weights:
        if not weight.is_floating_point():
            continue
        noise = torch.randn(weight.shape, generator=generator)
        is_matrix = weight.squeeze().ndim > 1
        if is_matrix:
            weight.data.copy_(noise / math.sqrt(HIDDEN_SIZE))
        else:
            weight.data.add_(noise * VECTOR_DEVIATION)
