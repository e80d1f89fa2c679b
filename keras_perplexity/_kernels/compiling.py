"""Decides which eager calls are worth an XLA compilation."""

import math
from collections.abc import Hashable

from keras_perplexity._backends import Array

_MAX_CPU_SHAPES, _MAX_ACCELERATOR_SHAPES = 4, 32
_MIN_CPU_VALUES = 2**26  # Below this NumPy is nearly as fast.
_compiled: set[Hashable] = set()


def worth_compiling(scores: Array, on_cpu: bool) -> bool:
    """Whether `scores` is large and has one of the first few shapes seen.

    XLA compiles for each shape and keeps the result, so a stream of batches whose lengths
    all differ must not compile without end.
    """
    shape = tuple(scores.shape)
    if on_cpu and math.prod(shape) < _MIN_CPU_VALUES:
        return False
    if len(_compiled) < (_MAX_CPU_SHAPES if on_cpu else _MAX_ACCELERATOR_SHAPES):
        _compiled.add(shape)
    return shape in _compiled
