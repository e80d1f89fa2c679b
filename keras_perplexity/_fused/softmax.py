"""The step between the matmuls: from a block's logits to its losses, and to their gradient.

The label's term is kept out of the sum of exponentials. For a confident prediction, the small sum
of the other classes would otherwise be lost beside it, and with it the loss and the gradient.
"""

from collections.abc import Callable
from typing import NamedTuple

from keras_perplexity._backends import Array, backend
from keras_perplexity._backends.arrays import INT32_MAX
from keras_perplexity._fused.adapters import block_ops
from keras_perplexity._fused.contract import BlockLogits, BlockResults, Head, VocabShard
from keras_perplexity._kernels import routing
from keras_perplexity._kernels.routing import Facts, Route

xp = backend.xp

type Softmax = Callable[[Head, BlockLogits], BlockResults]

# These are numbers of logits. A CPU's slice stays in its cache, and an accelerator's is large
# enough to hide the launch of each operation.
_CPU_SLICE_SIZE = 2**21
_ACCELERATOR_SLICE_SIZE = 2**26


def run(head: Head, block: BlockLogits) -> BlockResults:
    facts = routing.facts_of(
        block.products, from_logits=True, compute_dtype=head.dtype, traced=block_ops.compiles_loops
    )
    route = routing.first_fit(ROUTES, facts)
    try:
        return route.function(head, block)
    except Exception as error:
        first_row = _slice_rows(block, slice(0, 1))
        if not routing.gives_up(route, error, retry=lambda: route.function(head, first_row)):
            raise
        return run(head, block)


def formula(head: Head, block: BlockLogits) -> BlockResults:
    """XLA fuses these operations. Where arrays can change, they overwrite the products."""
    shard = block.shard
    label = _find_label(block)
    label_logit = _label_logit(head, block, label)
    logits = _add_bias_and_cap(head, block.products, block.bias)

    local_max = xp.amax(logits, axis=-1)
    shift = shard.max_over_shards(local_max)
    is_top1 = None
    if head.with_top1:
        top_classes = _top_classes(logits, shard, has_top=local_max == shift)
        is_top1 = backend.cast(top_classes == block.labels, head.dtype)
    cap_grad = None
    if head.soft_cap is not None and block.sum_weights is not None:
        cap_grad = _cap_derivative(logits, head.soft_cap)

    logits -= shift[:, None]
    terms = backend.exp_in_place(logits)
    terms = block_ops.set_columns(terms, label.columns, label.in_shard, xp.zeros_like(shift))
    others_total = shard.sum_over_shards(xp.sum(terms, axis=-1))
    # This is `log(others_total + exp(label_logit - shift))`, but a loss near 0 keeps its digits.
    log_total = xp.log1p(others_total + xp.expm1(label_logit - shift))
    losses = log_total + (shift - label_logit)
    if block.sum_weights is None:
        return BlockResults(losses, is_top1, products_grad=None)

    # A class's gradient is its probability. The label's is that minus 1, which is the others'
    # probability with a minus sign.
    scale = block.sum_weights / (others_total + xp.exp(label_logit - shift))
    terms *= scale[:, None]
    grad = block_ops.set_columns(terms, label.columns, label.in_shard, -scale * others_total)
    if cap_grad is not None:
        grad *= cap_grad
    return BlockResults(losses, is_top1, backend.cast(grad, head.matmul_dtype))


class _Label(NamedTuple):
    columns: Array
    """The column of each row's label. It is in bounds even where `in_shard` is false."""
    in_shard: Array


def _find_label(block: BlockLogits) -> _Label:
    shard_size = block.products.shape[-1]
    offsets = block.labels - block.shard.first_class(shard_size)
    columns = xp.clip(offsets, 0, shard_size - 1)
    return _Label(columns, in_shard=columns == offsets)


def _label_logit(head: Head, block: BlockLogits, label: _Label) -> Array:
    """This reads the products, because XLA would store the logits to read from those."""
    product = backend.take_along_last_axis(block.products, label.columns)
    bias = None if block.bias is None else block_ops.take_rows(block.bias, label.columns)
    logit = _add_bias_and_cap(head, product, bias)
    return block.shard.sum_over_shards(xp.where(label.in_shard, logit, 0))


def _add_bias_and_cap(head: Head, products: Array, bias: Array | None) -> Array:
    logits = backend.cast(products, head.dtype)
    if bias is not None:
        logits += xp.broadcast_to(bias, logits.shape)
    if head.soft_cap is not None:
        logits /= head.soft_cap
        logits = block_ops.tanh_in_place(logits)
        logits *= head.soft_cap
    return logits


def _cap_derivative(logits: Array, soft_cap: float) -> Array:
    """Return `1 - (logits / soft_cap)**2`, in steps that make only one new array."""
    result = logits * logits
    result *= -1 / soft_cap**2
    result += 1
    return result


def _top_classes(logits: Array, shard: VocabShard, has_top: Array) -> Array:
    """Return the `argmax` of each row over all shards, which is the first of equal logits."""
    columns = backend.cast(xp.argmax(logits, -1), "int32")
    classes = xp.where(has_top, columns + shard.first_class(logits.shape[-1]), INT32_MAX)
    return -shard.max_over_shards(-classes)  # This is the minimum.


def _formula_in_slices(head: Head, block: BlockLogits) -> BlockResults:
    """NumPy and torch run each operation by itself, so they get a few rows at a time."""
    num_rows, vocab_size = block.products.shape
    slice_size = _CPU_SLICE_SIZE if head.on_cpu else _ACCELERATOR_SLICE_SIZE
    rows_per_slice = max(1, slice_size // vocab_size)
    has_grad = block.sum_weights is not None

    losses = []
    is_top1 = []
    for start in range(0, num_rows, rows_per_slice):
        part = _slice_rows(block, slice(start, start + rows_per_slice))
        results = formula(head, part)
        losses.append(results.losses)
        is_top1.append(results.is_top1)
        if has_grad and results.products_grad is not part.products:  # A cast has made a copy.
            part.products[...] = results.products_grad
    return BlockResults(
        losses=xp.concatenate(losses),
        is_top1=xp.concatenate(is_top1) if head.with_top1 else None,
        products_grad=block.products if has_grad else None,
    )


def _slice_rows(block: BlockLogits, rows: slice) -> BlockLogits:
    return block._replace(
        products=block.products[rows],
        labels=block.labels[rows],
        sum_weights=None if block.sum_weights is None else block.sum_weights[rows],
    )


def _triton(head: Head, block: BlockLogits) -> BlockResults:
    from keras_perplexity._fused import triton  # It is optional, and slow to import.

    return triton.softmax(head, block)


def _triton_can_run(facts: Facts) -> bool:
    return (
        facts.framework == "torch" and facts.device == "cuda" and facts.compute_dtype == "float32"
    )


def _is_eager(facts: Facts) -> bool:
    return not facts.traced


ROUTES: list[Route[Softmax]] = [
    Route("triton", _triton, can_run=_triton_can_run, library="triton"),
    Route("slices", _formula_in_slices, can_run=_is_eager, in_numpy=True),
    Route("formula", formula),
]
