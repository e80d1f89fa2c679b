"""`softmax.formula` as one Triton kernel, for torch on CUDA. Each row gets one program.

It reads a row once for the loss, with a running maximum and a running sum. For the gradient it
reads the row again, and overwrites it.
"""

import torch
import triton
import triton.language as tl

from keras_perplexity._fused.contract import BlockLogits, BlockResults, Head
from keras_perplexity._kernels.contract import LOWEST

# A program reads a chunk of this many logits at a time, with one warp for every so many.
_MIN_CHUNK = 512
_MAX_CHUNK = 8192
_LOGITS_PER_WARP = 512

_LOWEST = tl.constexpr(LOWEST["float32"])  # A kernel can read a global only if it is a `constexpr`.


def softmax(head: Head, block: BlockLogits) -> BlockResults:
    products = block.products
    num_rows, vocab_size = products.shape
    losses = products.new_empty(num_rows, dtype=torch.float32)
    is_top1 = torch.empty_like(losses) if head.with_top1 else None
    chunk = min(_MAX_CHUNK, max(_MIN_CHUNK, triton.next_power_of_2(vocab_size)))
    with torch.cuda.device_of(products):
        _softmax_kernel[(num_rows,)](
            products,
            products.stride(0),
            vocab_size,
            None if block.bias is None else block.bias.contiguous(),
            block.labels,
            block.sum_weights,
            losses,
            is_top1,
            SOFT_CAP=head.soft_cap,
            CHUNK=chunk,
            num_warps=chunk // _LOGITS_PER_WARP,
        )
    products_grad = None if block.sum_weights is None else products
    return BlockResults(losses, is_top1, products_grad)


@triton.jit
def _read_logits(row_start, bias, columns, vocab_size, SOFT_CAP: tl.constexpr):
    """Return the logits at these columns in float32, and -inf beyond the vocabulary."""
    inside = columns < vocab_size
    # A load is wide only if its mask ends at a multiple of 16. A row's memory does, as
    # `new_buffer` pads it.
    in_memory = columns < (vocab_size + 15) // 16 * 16
    logits = tl.load(row_start + columns, mask=in_memory, other=0.0).to(tl.float32)
    if bias is not None:
        logits += tl.load(bias + columns, mask=inside, other=0.0)
    if SOFT_CAP is not None:
        tanh = 2 * tl.sigmoid(logits * (2 / SOFT_CAP)) - 1
        logits = SOFT_CAP * tanh
    return tl.where(inside, logits, float("-inf"))


@triton.jit
def _log1p(x):
    """The factor makes up for the rounding of `1 + x`."""
    rounded = 1 + x
    return tl.where(rounded == 1, x, tl.log(rounded) * (x / (rounded - 1)))


@triton.jit
def _softmax_kernel(
    products,
    row_stride,
    vocab_size,
    bias,
    labels,
    sum_weights,
    losses,
    is_top1,
    SOFT_CAP: tl.constexpr,
    CHUNK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    row_start = products + row * row_stride
    label = tl.load(labels + row)
    label_logit = _read_logits(row_start, bias, label, vocab_size, SOFT_CAP)

    # The shift starts at the label's logit, and ends as the row's maximum.
    shift = tl.maximum(label_logit, _LOWEST)
    other_terms = tl.zeros([CHUNK], tl.float32)
    earlier_logits = tl.full([CHUNK], float("-inf"), tl.float32)
    for start in range(0, vocab_size, CHUNK):
        columns = start + tl.arange(0, CHUNK)
        logits = _read_logits(row_start, bias, columns, vocab_size, SOFT_CAP)
        logits = tl.where(columns == label, float("-inf"), logits)
        new_shift = tl.maximum(shift, tl.max(logits))
        other_terms = other_terms * tl.exp(shift - new_shift) + tl.exp(logits - new_shift)
        shift = new_shift
        if is_top1 is not None:
            earlier_logits = tl.where(
                columns < label, tl.maximum(earlier_logits, logits), earlier_logits
            )

    others_total = tl.sum(other_terms)
    total = others_total + tl.exp(label_logit - shift)
    is_largest = label_logit == shift
    loss = tl.where(is_largest, _log1p(others_total), tl.log(total) + (shift - label_logit))
    tl.store(losses + row, loss)
    if is_top1 is not None:
        # Of equal logits, `argmax` takes the first.
        wins = is_largest & (label_logit > tl.max(earlier_logits))
        tl.store(is_top1 + row, wins.to(tl.float32))

    if sum_weights is not None:
        scale = tl.load(sum_weights + row) / total
        for start in range(0, vocab_size, CHUNK):
            columns = start + tl.arange(0, CHUNK)
            logits = _read_logits(row_start, bias, columns, vocab_size, SOFT_CAP)
            grad = scale * tl.where(columns == label, -others_total, tl.exp(logits - shift))
            if SOFT_CAP is not None:
                tanh = logits * (1 / SOFT_CAP)
                grad *= 1 - tanh * tanh
            grad = tl.where(columns < vocab_size, grad, 0.0)
            tl.store(row_start + columns, grad, mask=columns < (vocab_size + 15) // 16 * 16)
