"""The kernel and its gradient in Triton: a program for each row.

Scores may have any strides. All else is contiguous. Only scored rows are read.
"""

import torch
import triton
import triton.language as tl

from keras_perplexity._kernels import formula

_OVERFLOW = tl.constexpr(formula.OVERFLOW)
_EXP_SUM, _PROBABILITY_SUM, _MAXIMUM = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


def row_sums(
    scores: torch.Tensor, labels: torch.Tensor, scored: torch.Tensor, from_logits: bool, dtype: str
) -> torch.Tensor:
    rows = scores.new_empty((3, *labels.shape), dtype=getattr(torch, dtype))
    _launch(_reduce_kernel, scores, labels, scored.contiguous(), rows, from_logits)
    return rows


def gradient(
    scores: torch.Tensor, labels: torch.Tensor, scored: torch.Tensor, factors: tuple, _: bool
) -> torch.Tensor:
    """For logits."""
    result, stacked = scores.new_empty(scores.shape), torch.stack(factors)
    _launch(_gradient_kernel, scores, labels, scored.contiguous(), stacked[1], stacked, result)
    return result


def _launch(
    kernel: triton.JITFunction, scores: torch.Tensor, labels: torch.Tensor, *args: object
) -> None:
    labels = labels.contiguous()
    *shape, width = scores.shape
    *strides, step = scores.stride()
    block = min(4096, max(32, 1 << (width - 1).bit_length()))
    # Triton compiles anew when an integer is 1 or a multiple of 16, which a stream of lengths
    # would meet in every combination. A size `n` is passed as `2 * n + 3`, which is neither.
    layout = tuple(2 * n + 3 for n in reversed(shape)), tuple(reversed(strides))
    with torch.cuda.device_of(scores):
        kernel[(labels.numel(),)](
            scores, labels, *layout, width, step, *args, block, num_warps=max(1, block // 512)
        )


@triton.jit
def _row_offset(row, sizes, strides):
    offset = row * 0
    for axis in tl.static_range(len(sizes)):
        size = (sizes[axis] - 3) // 2
        offset += (row % size) * strides[axis]
        row //= size
    return offset


@triton.jit
def _fold(so_far, x, shift, WHAT: tl.constexpr):
    x = x.to(so_far.dtype)
    if WHAT == _EXP_SUM:
        return so_far + tl.exp(x - shift)
    elif WHAT == _PROBABILITY_SUM:
        return so_far + tl.where(x < 0, float("-inf"), x)
    else:
        return tl.maximum(so_far, x)


@triton.jit
def _sweep(scores, offset, width, step, shift, WHAT: tl.constexpr, BLOCK: tl.constexpr):
    """Reduce one row. Its aligned middle is read apart from its ends, in wide loads."""
    padding: tl.constexpr = 0.0 if WHAT == _PROBABILITY_SUM else float("-inf")
    start: tl.constexpr = float("-inf") if WHAT == _MAXIMUM else 0.0
    head = tl.minimum((16 - offset % 16) % 16, width) * (step == 1)
    length = (width - head) // 16 * 16
    first = offset + head
    if step == 1:
        first = (offset + 15) // 16 * 16
    middle = tl.full([BLOCK], start, shift.dtype)
    for begin in range(0, length, BLOCK):
        columns = begin + tl.arange(0, BLOCK)
        x = tl.load(scores + first + columns.to(tl.int64) * step, columns < length, padding)
        middle = _fold(middle, x, shift, WHAT)
    lane = tl.arange(0, 32)
    columns = tl.where(lane < head, lane, lane + length)
    x = tl.load(scores + offset + columns * step, columns < width, padding)
    ends = _fold(tl.full([32], start, shift.dtype), x, shift, WHAT)
    if WHAT == _MAXIMUM:
        return tl.maximum(tl.max(middle), tl.max(ends))
    else:
        return tl.sum(middle) + tl.sum(ends)


@triton.jit
def _reduce_kernel(
    scores,
    labels,
    sizes,
    strides,
    width,
    step,
    scored,
    rows,
    LOGITS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row, count = tl.program_id(0).to(tl.int64), tl.num_programs(0).to(tl.int64)
    label = tl.load(labels + row).to(tl.int64)
    if tl.load(scored + row):
        offset = _row_offset(row, sizes, strides)
        target = tl.load(scores + offset + label * step).to(rows.dtype.element_ty)
        shift = target
        if LOGITS:
            total = _sweep(scores, offset, width, step, shift, _EXP_SUM, BLOCK)
            if (total > _OVERFLOW) | (target == float("-inf")):
                shift = _sweep(scores, offset, width, step, shift, _MAXIMUM, BLOCK)
                total = _sweep(scores, offset, width, step, shift, _EXP_SUM, BLOCK)
        else:
            total = _sweep(scores, offset, width, step, shift, _PROBABILITY_SUM, BLOCK)
        tl.store(rows + row, target)
        tl.store(rows + count + row, shift)
        tl.store(rows + 2 * count + row, total)


@triton.jit
def _gradient_kernel(
    scores,
    labels,
    sizes,
    strides,
    width,
    step,
    scored,
    shifts,
    upstream,
    result,
    BLOCK: tl.constexpr,
):
    row, count = tl.program_id(0).to(tl.int64), tl.num_programs(0).to(tl.int64)
    label, is_scored, shift = tl.load(labels + row), tl.load(scored + row), tl.load(shifts + row)
    of_target, of_total = tl.load(upstream + row), tl.load(upstream + 2 * count + row)
    offset = _row_offset(row, sizes, strides)
    for begin in range(0, width, BLOCK):
        columns = begin + tl.arange(0, BLOCK)
        inside = columns < width
        value = tl.zeros([BLOCK], shift.dtype)
        if is_scored:
            x = tl.load(scores + offset + columns.to(tl.int64) * step, inside, 0.0)
            value = of_total * tl.exp(x.to(shift.dtype) - shift)
            value += tl.where(columns == label, of_target, 0.0)
        tl.store(result + row * width + columns, value, inside)
