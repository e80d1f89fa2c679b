"""The kernel in Numba, for a CPU: it reads, widens, exponentiates and sums at the speed of memory.

Numba has no vector `exp` and no 16-bit floats, so both are spelled out in operations that it can
turn into vector instructions. The rare rows that overflow are redone by `blocks`.
"""

import functools
import math
from collections.abc import Callable, Iterator

import numba
import numpy as np

from keras_perplexity._backends.arrays import dtype_name
from keras_perplexity._kernels import blocks
from keras_perplexity._kernels.contract import Rows, RowSums
from keras_perplexity._kernels.threads import run_on_threads

if numba.config.DISABLE_JIT:
    raise ImportError("Numba's compiler is disabled.")

_TASK_SIZE = 2**20  # A thread takes this many scores at a time.
_CHUNK_SIZE = 2048  # This many terms are added in float32, before they join a float64 total.


def row_sums(rows: Rows) -> RowSums:
    sums = blocks.start_sums(rows)
    sums.total[rows.scored] = totals(
        rows.scores, sums.shift, rows.scored, from_logits=rows.from_logits
    )
    if rows.from_logits:
        blocks.redo_overflowed_rows(rows, sums)
    return sums


def totals(
    scores: np.ndarray, shift: np.ndarray, scored: np.ndarray, *, from_logits: bool
) -> np.ndarray:
    """Return the totals of the scored rows, as a flat array. No other row is read."""
    # Numba compiles anew for each rank and layout. So the kernel gets the flat memory that the
    # scores span, as unsigned integers, and the offset at which each scored row starts.
    vocab_size = scores.shape[-1]
    strides = np.array(scores.strides) // scores.itemsize
    last_offset = strides @ (np.array(scores.shape) - 1)
    bits = scores.view(f"u{scores.itemsize}")
    memory = np.lib.stride_tricks.as_strided(
        bits, shape=(last_offset + 1,), strides=(scores.itemsize,), writeable=False
    )
    row_starts = strides[:-1] @ np.nonzero(scored)
    shifts = shift[scored]
    result = np.empty_like(shifts)
    kernel = _compile_kernel(dtype_name(scores), from_logits)

    def sum_rows(tasks: Iterator[blocks.Index]) -> None:
        for task in tasks:
            kernel(memory, row_starts[task], vocab_size, shifts[task], result[task])

    tasks = blocks.slice_rows((len(row_starts), vocab_size), _TASK_SIZE)
    run_on_threads(sum_rows, list(tasks))
    return result


@functools.cache
def _compile_kernel(dtype: str, from_logits: bool) -> Callable[..., None]:
    to_float32 = _TO_FLOAT32[dtype]
    term = _shifted_exp if from_logits else _probability

    # "reassoc" lets the compiler reorder this sum, which it needs for vector instructions. The
    # helpers depend on their order of operations, so they are compiled without it.
    @numba.njit(nogil=True, fastmath={"contract", "reassoc"}, no_cfunc_wrapper=True)
    def kernel(
        memory: np.ndarray,
        row_starts: np.ndarray,
        vocab_size: int,
        shifts: np.ndarray,
        totals: np.ndarray,
    ) -> None:
        for row in range(len(row_starts)):
            shift = shifts[row]
            row_end = row_starts[row] + vocab_size
            total = 0.0
            for chunk_start in range(row_starts[row], row_end, _CHUNK_SIZE):
                chunk_end = min(chunk_start + _CHUNK_SIZE, row_end)
                chunk_total = np.float32(0)
                # A signed index would be checked for counting from the end, which is slow.
                for offset in range(np.uint64(chunk_start), np.uint64(chunk_end)):
                    chunk_total += term(to_float32(memory[offset]), shift)
                total += float(chunk_total)
            totals[row] = total

    return kernel


_helper = numba.njit(fastmath={"contract"}, no_cpython_wrapper=True, no_cfunc_wrapper=True)

_FLOAT32_MANTISSA_BITS = 23
_FLOAT32_EXPONENT_BIAS = 127

# The terms.

_LOG_2 = np.float32(math.log(2))
_LOG2_E = np.float32(1 / math.log(2))
_EXP_LIMIT = np.float32(88)  # The `exp` of more than this does not fit a float32.
_EXP_LIMIT_BITS = _EXP_LIMIT.view(np.int32)

# Adding this to a float32 rounds it to a whole number `n`, as the sum has no bits for a fraction.
# The sum's low bits then hold `n` plus the bias, which is the exponent field of `2**n`.
_ROUNDER = np.float32(1.5 * 2**_FLOAT32_MANTISSA_BITS + _FLOAT32_EXPONENT_BIAS)

# A minimax polynomial for `exp(r)` with `|r| <= log(2) / 2`, right to a relative 1e-7.
_C1 = np.float32(0.99999974)
_C2 = np.float32(0.49999149)
_C3 = np.float32(0.16667636)
_C4 = np.float32(0.04189793)
_C5 = np.float32(0.00829031)


@_helper
def _shifted_exp(logit: np.float32, shift: np.float32) -> np.float32:
    """Return `exp(logit - shift)`, but at most `exp(88)`.

    A NaN gives NaN or that limit. The limit counts as an overflow, whose second pass finds the NaN.
    """
    x = logit - shift
    x = -_EXP_LIMIT if x < -_EXP_LIMIT else x
    # A second comparison of floats would make the compiler turn both into slow blends. Positive
    # floats have the order of their bits, so the upper limit is applied to those.
    bits = min(np.float32(x).view(np.int32), _EXP_LIMIT_BITS)
    x = np.int32(bits).view(np.float32)

    # With `x = n * log(2) + r` for a whole `n`, `exp(x)` is `2**n * exp(r)`.
    n_plus_rounder = x * _LOG2_E + _ROUNDER
    r = x - (n_plus_rounder - _ROUNDER) * _LOG_2
    exponent_bits = np.float32(n_plus_rounder).view(np.uint32) << _FLOAT32_MANTISSA_BITS
    two_to_the_n = np.uint32(exponent_bits).view(np.float32)
    exp_r = np.float32(1) + r * (_C1 + r * (_C2 + r * (_C3 + r * (_C4 + r * _C5))))
    return two_to_the_n * exp_r


@_helper
def _probability(probability: np.float32, shift: np.float32) -> np.float32:
    return np.float32(-np.inf) if probability < 0 else probability


# From the bits of each dtype to a float32.

_FLOAT16_SIGN = 0x8000
_FLOAT16_MAGNITUDE = 0x7FFF
_FLOAT16_SMALLEST_NORMAL = 0x0400
_FLOAT16_INFINITY = 0x7C00
_FLOAT16_SUBNORMAL_STEP = np.float32(2**-24)
_FLOAT32_INFINITY = 0x7F800000
# A float16 has 10 bits of mantissa, and an exponent bias of 15.
_MANTISSA_SHIFT = _FLOAT32_MANTISSA_BITS - 10
_EXPONENT_OFFSET = (_FLOAT32_EXPONENT_BIAS - 15) << _FLOAT32_MANTISSA_BITS


@_helper
def _from_float32(bits: np.uint32) -> np.float32:
    return np.uint32(bits).view(np.float32)


@_helper
def _from_bfloat16(bits: np.uint16) -> np.float32:
    """A bfloat16 is the upper half of a float32."""
    return np.uint32(bits << 16).view(np.float32)


@_helper
def _from_float16(bits: np.uint16) -> np.float32:
    """Every case is computed and one is selected, as a branch would prevent vector instructions."""
    magnitude = np.int32(bits & _FLOAT16_MAGNITUDE)
    normal = np.uint32((magnitude << _MANTISSA_SHIFT) + _EXPONENT_OFFSET)
    subnormal = np.float32(np.float32(magnitude) * _FLOAT16_SUBNORMAL_STEP).view(np.uint32)
    finite = subnormal if magnitude < _FLOAT16_SMALLEST_NORMAL else normal
    infinite_or_nan = np.uint32(finite | _FLOAT32_INFINITY)
    unsigned = infinite_or_nan if magnitude >= _FLOAT16_INFINITY else finite
    sign = (bits & _FLOAT16_SIGN) << 16
    return np.uint32(unsigned | sign).view(np.float32)


_TO_FLOAT32 = {"float32": _from_float32, "bfloat16": _from_bfloat16, "float16": _from_float16}
