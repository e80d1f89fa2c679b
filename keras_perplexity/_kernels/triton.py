"""The kernel and its gradient in Triton, for eager torch on CUDA. Each row gets one program.

The scores may have any strides, and all other tensors are contiguous. Only scored rows are read.
"""

import torch
import triton
import triton.language as tl

from keras_perplexity._backends.arrays import unstack
from keras_perplexity._kernels.contract import OVERFLOW, GradientFactors, Rows, RowSums

# A program reads a block of this many scores at a time, with one warp for every so many.
_MIN_BLOCK = 32
_MAX_BLOCK = 4096
_SCORES_PER_WARP = 512

# A Triton kernel can read a global only if it is a `constexpr`.
_OVERFLOW = tl.constexpr(OVERFLOW)
_ALIGNMENT = tl.constexpr(16)  # Loads are wide from an offset that is a multiple of this.

# The ways in which `_reduce_row` can reduce.
_EXP_SUM = tl.constexpr(0)
_PROBABILITY_SUM = tl.constexpr(1)
_MAXIMUM = tl.constexpr(2)


def row_sums(rows: Rows) -> RowSums:
    stacked_shape = (len(RowSums._fields), *rows.labels.shape)
    stacked = rows.scores.new_empty(stacked_shape, dtype=getattr(torch, rows.dtype))
    sums = RowSums(*unstack(stacked))
    _launch(_row_sums_kernel, rows, sums.label_score, sums.shift, sums.total, rows.from_logits)
    return sums


def gradient(rows: Rows, factors: GradientFactors, in_place: bool = False) -> torch.Tensor:
    """The gradient for logits, in their own dtype."""
    result = rows.scores if in_place else rows.scores.new_empty(rows.scores.shape)
    scales = factors.scale.contiguous()
    shifts = factors.shift.contiguous()
    label_terms = factors.label_term.contiguous()
    _launch(_gradient_kernel, rows, scales, shifts, label_terms, result)
    return result


def _launch(kernel: triton.JITFunction, rows: Rows, *own_arguments: object) -> None:
    """Start a program for each row, with the arguments that both kernels share."""
    *token_shape, vocab_size = rows.scores.shape
    *token_strides, class_stride = rows.scores.stride()
    block = min(_MAX_BLOCK, max(_MIN_BLOCK, triton.next_power_of_2(vocab_size)))
    # Triton compiles anew when an integer is 1 or a multiple of 16, which a stream of lengths
    # would meet in every combination. So a size `n` is passed as `2 * n + 3`, which is neither.
    encoded_sizes = tuple(2 * size + 3 for size in reversed(token_shape))
    grid = (rows.labels.numel(),)
    with torch.cuda.device_of(rows.scores):
        kernel[grid](
            rows.scores,
            rows.labels.contiguous(),
            rows.scored.contiguous(),
            encoded_sizes,
            tuple(reversed(token_strides)),
            vocab_size,
            class_stride,
            *own_arguments,
            BLOCK=block,
            num_warps=max(1, block // _SCORES_PER_WARP),
        )


@triton.jit
def _row_offset(row, encoded_sizes, strides):
    """Return where a row starts in the scores. Sizes and strides list the innermost axis first."""
    offset = row * 0  # This is a zero of the row's dtype, int64.
    for axis in tl.static_range(len(encoded_sizes)):
        size = (encoded_sizes[axis] - 3) // 2
        offset += (row % size) * strides[axis]
        row //= size
    return offset


@triton.jit
def _accumulate(partial, x, shift, REDUCTION: tl.constexpr):
    x = x.to(partial.dtype)
    if REDUCTION == _EXP_SUM:
        return partial + tl.exp(x - shift)
    elif REDUCTION == _PROBABILITY_SUM:
        return partial + tl.where(x < 0, float("-inf"), x)
    else:
        return tl.maximum(partial, x)


@triton.jit
def _reduce_row(
    scores, offset, vocab_size, stride, shift, REDUCTION: tl.constexpr, BLOCK: tl.constexpr
):
    """Reduce one row. Its aligned middle is read apart from its two ends, in wide loads."""
    padding: tl.constexpr = 0.0 if REDUCTION == _PROBABILITY_SUM else float("-inf")
    initial: tl.constexpr = float("-inf") if REDUCTION == _MAXIMUM else 0.0

    # A strided row has no wide loads, so its middle starts at once.
    to_alignment = (_ALIGNMENT - offset % _ALIGNMENT) % _ALIGNMENT
    head_size = tl.where(stride == 1, tl.minimum(to_alignment, vocab_size), 0)
    middle_size = (vocab_size - head_size) // _ALIGNMENT * _ALIGNMENT
    middle_offset = offset + head_size
    if stride == 1:
        # This is the same offset, in a form that lets the compiler see that it is aligned.
        middle_offset = (offset + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT

    middle = tl.full([BLOCK], initial, shift.dtype)
    for start in range(0, middle_size, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        addresses = scores + middle_offset + columns.to(tl.int64) * stride
        x = tl.load(addresses, mask=columns < middle_size, other=padding)
        middle = _accumulate(middle, x, shift, REDUCTION)

    # Each end is shorter than the alignment, so one small load reads both.
    lanes = tl.arange(0, 2 * _ALIGNMENT)
    columns = tl.where(lanes < head_size, lanes, lanes + middle_size)
    x = tl.load(scores + offset + columns * stride, mask=columns < vocab_size, other=padding)
    ends = _accumulate(tl.full([2 * _ALIGNMENT], initial, shift.dtype), x, shift, REDUCTION)

    if REDUCTION == _MAXIMUM:
        return tl.maximum(tl.max(middle), tl.max(ends))
    else:
        return tl.sum(middle) + tl.sum(ends)


# Triton would compile anew whenever the alignment of these small arrays changes.
@triton.jit(do_not_specialize_on_alignment=["label_scores", "shifts", "totals"])
def _row_sums_kernel(
    scores,
    labels,
    scored,
    encoded_sizes,
    strides,
    vocab_size,
    stride,
    label_scores,
    shifts,
    totals,
    FROM_LOGITS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    label = tl.load(labels + row).to(tl.int64)
    if tl.load(scored + row):
        offset = _row_offset(row, encoded_sizes, strides)
        label_score = tl.load(scores + offset + label * stride).to(totals.dtype.element_ty)
        shift = label_score
        if FROM_LOGITS:
            total = _reduce_row(scores, offset, vocab_size, stride, shift, _EXP_SUM, BLOCK)
            if (total > _OVERFLOW) | (label_score == float("-inf")):
                shift = _reduce_row(scores, offset, vocab_size, stride, shift, _MAXIMUM, BLOCK)
                total = _reduce_row(scores, offset, vocab_size, stride, shift, _EXP_SUM, BLOCK)
        else:
            total = _reduce_row(scores, offset, vocab_size, stride, shift, _PROBABILITY_SUM, BLOCK)
        tl.store(label_scores + row, label_score)
        tl.store(shifts + row, shift)
        tl.store(totals + row, total)


@triton.jit(do_not_specialize_on_alignment=["scales", "shifts", "label_terms"])
def _gradient_kernel(
    scores,
    labels,
    scored,
    encoded_sizes,
    strides,
    vocab_size,
    stride,
    scales,
    shifts,
    label_terms,
    result,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    label = tl.load(labels + row)
    is_scored = tl.load(scored + row)
    scale = tl.load(scales + row)
    shift = tl.load(shifts + row)
    label_term = tl.load(label_terms + row)
    offset = _row_offset(row, encoded_sizes, strides)
    for start in range(0, vocab_size, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        inside = columns < vocab_size
        block_grad = tl.zeros([BLOCK], shift.dtype)
        if is_scored:
            x = tl.load(scores + offset + columns.to(tl.int64) * stride, mask=inside, other=0.0)
            block_grad = scale * tl.exp(x.to(shift.dtype) - shift)
            block_grad += tl.where(columns == label, label_term, 0.0)
        tl.store(result + row * vocab_size + columns, block_grad, mask=inside)
