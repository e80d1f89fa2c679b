"""Measures how far apart two outputs of a model are, to tell rounding from a real difference."""

import math

import numpy as np

from keras_perplexity._backends import Array
from keras_perplexity._backends.arrays import SIXTEEN_BIT_FLOATS, dtype_name, to_numpy

# How far rounding moves an output when the same sums are taken in another order, relative to the
# spread of the output. On an accelerator, float32 matmuls may round their operands to 10 bits.
FLOAT32_ROUNDING = 1e-4
ACCELERATOR_ROUNDING = 0.01
SIXTEEN_BIT_ROUNDING = 0.05

# A sample holds the first classes, which the probe's own ids are among, and others evenly spaced.
_LEADING_CLASSES = 32
_SPACED_CLASSES = 2048
# Models rule a class out with a logit beyond this, which would drown the others.
_RULED_OUT = 1e4
# Widening a 16-bit float leaves at least these low bits of a float32 at zero.
_LOW_13_BITS = 0x1FFF


def sample(output: Array) -> np.ndarray:
    """Return enough of the last axis to compare two outputs by, as finite float64."""
    values = to_numpy(output)
    step = math.ceil(values.shape[-1] / _SPACED_CLASSES)
    leading = values[..., :_LEADING_CLASSES]
    spaced = values[..., _LEADING_CLASSES::step]
    values = np.concatenate([leading, spaced], axis=-1).astype("float64")
    return np.where(np.abs(values) < _RULED_OUT, values, 0)


def distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """For each position, how far apart two samples are, relative to the spread of the first.

    A shift of all logits changes no probability, so it does not count.
    """
    spread = np.sqrt(first.var(axis=-1).mean())
    return (first - second).std(axis=-1) / (spread + np.finfo("float32").tiny)


def is_16_bits(output: Array) -> bool:
    """Whether the values are of a 16-bit dtype, or were until they were widened."""
    if dtype_name(output) in SIXTEEN_BIT_FLOATS:
        return True
    bits = sample(output).astype("float32").view("uint32")
    return not (bits & _LOW_13_BITS).any()
