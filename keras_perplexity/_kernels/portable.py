"""The kernel for arrays on the host: in NumPy, with the first pass in Numba if that is there."""

import functools
import importlib
import importlib.util
import math
import warnings
from typing import Any

import numpy as np

from keras_perplexity._arrays import to_numpy
from keras_perplexity._backends import Array
from keras_perplexity._kernels.blocked import Loop

_LOOP = Loop(np, lambda x: np.exp(x, out=x), block_size=2**18, threaded=True)

# NumPy takes a millisecond for this many values. Numba first takes half a second to compile.
_MIN_NUMBA_VALUES = 2**21
_has_numba = importlib.util.find_spec("numba") is not None


def reduce_rows(
    scores: np.ndarray, labels: np.ndarray, wanted: np.ndarray, from_logits: bool, dtype: str
) -> np.ndarray:
    target = scores[(*np.indices(labels.shape, sparse=True), labels)]
    first_pass = _numba().totals if uses_numba(scores, dtype) else None
    return _LOOP.reduce_rows(scores, target, wanted, from_logits, dtype, first_pass)


def suits_numba(scores: Array, dtype: str) -> bool:
    """Whether Numba may serve, by what is known in a trace."""
    return _has_numba and dtype == "float32" and math.prod(scores.shape) >= _MIN_NUMBA_VALUES


def uses_numba(scores: Array, dtype: str) -> bool:
    """Whether Numba serves these scores in the host's memory. No framework is faster then."""
    return suits_numba(scores, dtype) and bool(_numba()) and _numba().can_read(to_numpy(scores))


@functools.cache
def _numba() -> Any:
    try:
        return importlib.import_module(f"{__package__}.numba")
    except ImportError as error:  # It refuses a NumPy that is newer than itself.
        warnings.warn(f"Numba failed, so a slower path is used: {error!r}", stacklevel=1)
        return None
