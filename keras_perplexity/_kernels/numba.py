"""The first pass in Numba, for a CPU: read, widen, `exp` and sum, at the speed of memory.

Numba has no vector `exp` and no 16-bit floats, so both are spelled out in operations
that it can turn into vector instructions.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numba
import numpy as np

from keras_perplexity._backends.arrays import dtype_name
from keras_perplexity._kernels import blocks
from keras_perplexity._kernels.threads import share

if numba.config.DISABLE_JIT:
    raise ImportError("Its compiler is disabled.")

_RUN = 2048  # Values added in float32, before they join a float64 total.
_TASK = 2**20  # Values that a thread takes at a time.

# `exp(f)` for `|f| <= log(2) / 2` is `1 + f * (C1 + f * (C2 + ...))`, to a relative 1e-7 (minimax).
_C1, _C2, _C3, _C4, _C5 = map(
    np.float32, (0.99999974, 0.49999149, 0.16667636, 0.04189793, 0.00829031)
)
# Adding this rounds a float32 to a whole `n`, and leaves the exponent of `2**n` in its low bits.
_ROUNDER = np.float32(1.5 * 2**23 + 127)
_LOG2_E, _LOG_2, _LIMIT = map(np.float32, (1 / math.log(2), math.log(2), 88))
_LIMIT_BITS = _LIMIT.view(np.int32)

_helper = numba.njit(fastmath={"contract"}, no_cpython_wrapper=True, no_cfunc_wrapper=True)


@_helper
def _exp(x: Any, shift: Any) -> Any:
    """`exp(x - shift)`, but at most `exp(88)`. NaN gives NaN or that, and so a second pass."""
    x = x - shift
    x = -_LIMIT if x < -_LIMIT else x
    # A second comparison of floats would turn both into slow blends. Bits compare as well.
    x = np.int32(min(np.float32(x).view(np.int32), _LIMIT_BITS)).view(np.float32)
    rounded = x * _LOG2_E + _ROUNDER
    f = x - (rounded - _ROUNDER) * _LOG_2
    whole = np.uint32(np.float32(rounded).view(np.uint32) << 23).view(np.float32)
    return whole * (np.float32(1) + f * (_C1 + f * (_C2 + f * (_C3 + f * (_C4 + f * _C5)))))


@_helper
def _probability(x: Any, shift: Any) -> Any:
    return np.float32(-np.inf) if x < 0 else x


@_helper
def _float32(bits: Any) -> Any:
    return np.uint32(bits).view(np.float32)


@_helper
def _bfloat16(bits: Any) -> Any:
    return np.uint32(bits << 16).view(np.float32)


@_helper
def _float16(bits: Any) -> Any:
    size = np.int32(bits & 0x7FFF)
    wide = np.uint32((size << 13) + ((127 - 15) << 23))
    subnormal = np.float32(np.float32(size) * np.float32(2**-24)).view(np.uint32)
    wide = subnormal if size < 0x400 else wide
    wide = np.uint32(wide | 0x7F800000) if size >= 0x7C00 else wide  # Infinity and NaN.
    return np.uint32(wide | (bits & 0x8000) << 16).view(np.float32)


_WIDEN = {"float32": _float32, "bfloat16": _bfloat16, "float16": _float16}


@functools.cache
def _kernel(dtype: str, from_logits: bool) -> Callable[..., None]:
    widen, term = _WIDEN[dtype], _exp if from_logits else _probability

    # Only the sums may be reordered. The helpers keep their own, exact rules.
    @numba.njit(nogil=True, fastmath={"contract", "reassoc"}, no_cfunc_wrapper=True)
    def kernel(memory: Any, starts: Any, width: int, shifts: Any, totals: Any) -> None:
        for row in range(len(starts)):
            shift, end, total = shifts[row], starts[row] + width, 0.0
            for start in range(starts[row], end, _RUN):
                run = np.float32(0)
                # An unsigned index needs no check for counting from the end.
                for i in range(np.uint64(start), np.uint64(min(start + _RUN, end))):
                    run += term(widen(memory[i]), shift)
                total += float(run)
            totals[row] = total

    return kernel


def row_sums(scores: Any, labels: Any, scored: Any, from_logits: bool, dtype: str) -> np.ndarray:
    return blocks.row_sums(scores, labels, scored, from_logits, dtype, first_pass=totals)


def totals(
    scores: np.ndarray, shift: np.ndarray, scored: np.ndarray, from_logits: bool
) -> np.ndarray:
    """Return the totals of the scored rows. No other row is read."""
    width, steps = scores.shape[-1], np.array(scores.strides) // scores.itemsize
    span = steps @ (np.array(scores.shape) - 1) + 1
    memory = np.lib.stride_tricks.as_strided(
        scores.view(f"u{scores.itemsize}"), (span,), (scores.itemsize,), writeable=False
    )
    starts, shifts = steps[:-1] @ np.nonzero(scored), shift[scored]
    result, kernel = np.empty_like(shifts), _kernel(dtype_name(scores), from_logits)

    def work(parts: Iterator[blocks.Index]) -> None:
        for part in parts:
            kernel(memory, starts[part], width, shifts[part], result[part])

    share(work, list(blocks.cut((len(starts), width), _TASK)))
    return result
