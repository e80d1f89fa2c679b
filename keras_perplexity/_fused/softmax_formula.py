"""The softmax step on JAX and TensorFlow, as plain expressions that XLA fuses.

It turns a block's logits into its losses, and into their gradient. Unlike the metric's kernels, it
can work on one device's part of the vocabulary, and it computes each exponential only once.
"""

from typing import NamedTuple

from keras_perplexity._backends import Array, backend
from keras_perplexity._backends.arrays import INT32_MAX
from keras_perplexity._fused.adapters import block_ops
from keras_perplexity._fused.contract import Head, SoftmaxInputs, SoftmaxResults, VocabShard

xp = backend.xp


def softmax(head: Head, block: SoftmaxInputs) -> SoftmaxResults:
    if head.soft_cap is not None:
        block = _with_cap_applied(head, block, head.soft_cap)
    shard = block.shard
    label = _find_label(block)
    logits = _add_bias(head, block.products, block.bias)

    max_in_shard = xp.amax(logits, axis=-1)
    shift = shard.max_over_shards(max_in_shard)
    terms = xp.exp(logits - shift[:, None])
    total = shard.sum_over_shards(xp.sum(terms, axis=-1))
    losses = xp.log(total) + (shift - _label_logit(head, block, label))

    is_top1 = None
    if head.with_top1:
        top_classes = _top_classes(logits, shard, has_top=max_in_shard == shift)
        is_top1 = backend.cast(top_classes == block.labels, head.dtype)
    if block.sum_weights is None:
        return SoftmaxResults(losses, is_top1, products_grad=None)

    # A row's gradient is its weight times `softmax(logits) - one_hot(label)`.
    every_column = backend.arange(logits.shape[-1], like=logits)
    is_label = every_column[None] == label.offsets[:, None]
    grad = terms * (block.sum_weights / total)[:, None]
    grad = xp.where(is_label, grad - block.sum_weights[:, None], grad)
    if head.soft_cap is not None:
        tanh = logits / head.soft_cap
        grad = grad * (1 - tanh * tanh)
    return SoftmaxResults(losses, is_top1, backend.cast(grad, head.matmul_dtype))


class _Label(NamedTuple):
    offsets: Array
    """How far each row's label lies from the shard's first class."""
    columns: Array
    """The same, clipped to the shard. The two differ where another shard holds the label."""


def _find_label(block: SoftmaxInputs) -> _Label:
    shard_size = block.products.shape[-1]
    offsets = block.labels - block.shard.first_class(shard_size)
    return _Label(offsets, columns=xp.clip(offsets, 0, shard_size - 1))


def _label_logit(head: Head, block: SoftmaxInputs, label: _Label) -> Array:
    """Start from the products, because XLA would store a copy of the logits to read from them."""
    product = backend.take_along_last_axis(block.products, label.columns)
    bias = None if block.bias is None else backend.take(block.bias, (label.columns,))
    logit = _add_bias(head, product, bias)
    is_in_shard = label.columns == label.offsets
    return block.shard.sum_over_shards(xp.where(is_in_shard, logit, 0))


def _add_bias(head: Head, products: Array, bias: Array | None) -> Array:
    products = backend.cast(products, head.dtype)
    if bias is None:
        return products
    return products + xp.broadcast_to(bias, products.shape)


def _with_cap_applied(head: Head, block: SoftmaxInputs, soft_cap: float) -> SoftmaxInputs:
    """Put the finished logits in place of the products, in their dtype and so in their memory.

    XLA would not compute a `tanh` twice. Left to itself, it would store a further array in float32.
    """
    uncapped = _add_bias(head, block.products, block.bias)
    logits = backend.cast(soft_cap * xp.tanh(uncapped / soft_cap), head.matmul_dtype)
    return block._replace(products=block_ops.optimization_barrier(logits), bias=None)


def _top_classes(logits: Array, shard: VocabShard, has_top: Array) -> Array:
    """Return the `argmax` of each row over all shards, which is the first of equal logits.

    Args:
        has_top: For each row, whether this shard holds its largest logit.
    """
    columns = backend.cast(xp.argmax(logits, -1), "int32")
    classes = xp.where(has_top, columns + shard.first_class(logits.shape[-1]), INT32_MAX)
    return -shard.max_over_shards(-classes)  # This is the minimum.
