"""The kernel for NumPy and eager torch: a loop over cache-sized blocks of rows.

A whole-array `exp` would write a copy of the logits to memory. Each block goes through one
reused buffer instead, which stays in the cache.
"""

import math
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from keras_perplexity._backends import Array
from keras_perplexity._backends.arrays import (
    cast,
    convert_like,
    dtype_name,
    empty,
    exp_in_place,
    has_dense_rows,
    take_along_last_axis,
    to_numpy,
)
from keras_perplexity._kernels.contract import LOWEST, OVERFLOW, GradientFactors, Rows, RowSums
from keras_perplexity._kernels.threads import run_on_threads

type Index = tuple[Any, ...]
"""Selects some rows, from the scores or from any array of the labels' shape."""

# Sizes are numbers of scores. NumPy's block fits the cache of one core. torch spreads each
# operation over the cores itself, so its one block is as large as all of NumPy's buffers.
_NUMPY_BLOCK_SIZE = 2**18
_ALL_BUFFERS_SIZE = 2**22
_GATHERED_BLOCK_SIZE = 2**21  # A block of gathered rows is a copy, so it is kept smaller.


class _Block(NamedTuple):
    rows: Index
    scores: Array
    """The selected rows, contiguous and in the dtype of the arithmetic."""
    buffer: Array
    """Scratch memory of the same shape. It may be the memory of `scores`."""


def row_sums(rows: Rows) -> RowSums:
    sums = start_sums(rows)

    def sum_probabilities(block: _Block) -> None:
        module = _array_module(block.scores)
        has_negative = module.amin(block.scores, -1) < 0
        sums.total[block.rows] = module.where(has_negative, -math.inf, block.scores.sum(-1))

    def sum_exponentials(block: _Block) -> None:
        sums.total[block.rows] = _shifted_exp(block, sums.shift).sum(-1)

    if rows.from_logits:
        _for_each_block(sum_exponentials, rows, selected=rows.scored)
        redo_overflowed_rows(rows, sums)
    else:
        _for_each_block(sum_probabilities, rows, selected=rows.scored)
    return sums


def start_sums(rows: Rows) -> RowSums:
    """Return sums that shift by the label's score, and whose totals are yet to be filled in."""
    module = _array_module(rows.scores)
    label_score = cast(take_along_last_axis(rows.scores, rows.labels), rows.dtype)
    shift = module.where(label_score == -math.inf, LOWEST[rows.dtype], label_score)
    total = module.zeros(shift.shape, dtype=shift.dtype, device=shift.device)
    return RowSums(label_score, shift, total)


def redo_overflowed_rows(rows: Rows, sums: RowSums) -> None:
    """Where a total of logits is too large, shift by the row's maximum. This changes `sums`."""
    module = _array_module(rows.scores)

    def shift_by_maximum(block: _Block) -> None:
        sums.shift[block.rows] = module.amax(block.scores, -1)
        sums.total[block.rows] = _shifted_exp(block, sums.shift).sum(-1)

    overflowed = sums.total > OVERFLOW
    if module.count_nonzero(overflowed):
        _for_each_block(shift_by_maximum, rows, selected=overflowed & rows.scored)


def gradient(rows: Rows, factors: GradientFactors, in_place: bool = False) -> Array:
    """The gradient for logits, in their own dtype."""
    module = _array_module(rows.scores)
    device = rows.scores.device
    result = rows.scores
    if not in_place:
        result = module.empty(rows.scores.shape, dtype=rows.scores.dtype, device=device)
    scale = convert_like(factors.scale, rows.scores)
    shift = convert_like(factors.shift, rows.scores)
    label_term = convert_like(factors.label_term, rows.scores)

    def write_gradient(block: _Block) -> None:
        block_grad = _shifted_exp(block, shift)
        block_grad *= scale[block.rows][..., None]
        as_matrix = block_grad.reshape(-1, block_grad.shape[-1])
        every_row = module.arange(len(as_matrix), device=device)
        labels = rows.labels[block.rows].reshape(-1)
        as_matrix[every_row, labels] += label_term[block.rows].reshape(-1)
        result[block.rows] = cast(block_grad, dtype_name(result))

    _for_each_block(write_gradient, rows, selected=rows.scored)
    unscored_positions = module.where(~rows.scored)
    result[unscored_positions] = 0
    return result


def slice_rows(shape: tuple[int, ...], block_size: int) -> Iterator[Index]:
    """Cut an array into views of whole rows, each of at most `block_size` values or of one row."""
    length, *inner_shape = shape
    inner_size = math.prod(inner_shape)
    if inner_size == 0:
        return
    if len(inner_shape) > 1 and inner_size > block_size:
        for position in range(length):
            for inner_index in slice_rows(tuple(inner_shape), block_size):
                yield (position, *inner_index)
        return
    step = max(1, block_size // inner_size)
    for start in range(0, length, step):
        yield (slice(start, start + step),)


def _plan_blocks(selected: np.ndarray, vocab_size: int, block_size: int) -> list[Index]:
    """Return blocks that cover the selected rows, and perhaps others."""
    num_selected = int(np.count_nonzero(selected))
    if num_selected == 0:
        return []
    if selected.size * vocab_size <= block_size:
        return [(...,)]
    # A view costs nothing, but holds unselected rows too. Gathering rows pays if they are few.
    if num_selected > selected.size / 2:
        return list(slice_rows((*selected.shape, vocab_size), block_size))
    coordinates = np.nonzero(selected)
    parts = slice_rows((num_selected, vocab_size), min(block_size, _GATHERED_BLOCK_SIZE))
    return [tuple(along_axis[part] for along_axis in coordinates) for part in parts]


def _for_each_block(visit: Callable[[_Block], None], rows: Rows, selected: Array) -> None:
    """Call `visit` on blocks that cover the selected rows. NumPy's run on several threads."""
    scores = rows.scores
    selected = to_numpy(selected)
    vocab_size = scores.shape[-1]
    is_numpy = isinstance(scores, np.ndarray)
    block_size = _NUMPY_BLOCK_SIZE if is_numpy else _ALL_BUFFERS_SIZE
    buffer_size = min(max(block_size, vocab_size), selected.size * vocab_size)
    # Along a strided axis NumPy adds term by term, which loses small terms after a large one.
    must_copy = dtype_name(scores) != rows.dtype or not has_dense_rows(scores)

    def visit_blocks(indices: Iterator[Index]) -> None:
        memory = empty((buffer_size,), rows.dtype, like=scores)
        for index in indices:
            block_scores = scores[index]
            buffer = memory[: math.prod(block_scores.shape)].reshape(block_scores.shape)
            if must_copy:
                buffer[...] = block_scores
                block_scores = buffer
            visit(_Block(index, block_scores, buffer))

    max_threads = _ALL_BUFFERS_SIZE // max(buffer_size, 1) if is_numpy else 1
    run_on_threads(visit_blocks, _plan_blocks(selected, vocab_size, block_size), max_threads)


def _shifted_exp(block: _Block, shift: Array) -> Array:
    """Compute `exp(scores - shift)` into the block's buffer."""
    module = _array_module(block.scores)
    shifted = module.subtract(block.scores, shift[block.rows][..., None], out=block.buffer)
    return exp_in_place(shifted)


def _array_module(x: Array) -> Any:
    """Return `numpy` or `torch` itself, as `xp` lacks `empty`, `amin` and `subtract`."""
    return np if isinstance(x, np.ndarray) else sys.modules["torch"]
