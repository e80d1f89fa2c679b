"""The pass: the losses of `hidden @ weight + bias` and their gradients, one block at a time.

For each block of scored rows, one matmul gives the logits. The softmax step turns them into the
losses, and into their own gradient. While that is at hand, a second matmul gives the gradient of
the hidden states, and a third adds to that of the weight. So no logit is computed twice.
"""

import math

from keras_perplexity._backends import Array, backend
from keras_perplexity._fused import softmax_formula, softmax_kernels
from keras_perplexity._fused.adapters import block_ops
from keras_perplexity._fused.block_rows import Block, ScoredRows
from keras_perplexity._fused.block_sizes import rows_per_block
from keras_perplexity._fused.contract import (
    WHOLE_VOCABULARY,
    Head,
    Operands,
    PassOutputs,
    SoftmaxInputs,
    Targets,
    VocabShard,
    Wanted,
)

xp = backend.xp


def run_pass(
    head: Head,
    wanted: Wanted,
    operands: Operands,
    targets: Targets,
    shard: VocabShard = WHOLE_VOCABULARY,
) -> PassOutputs:
    """`targets.sum_weights` must be given if any gradient is wanted."""
    # A slice such as `hidden[:, :-1]` would otherwise be copied for each block, to flatten it.
    operands = operands._replace(hidden=block_ops.contiguous(operands.hidden))
    weight = backend.cast(operands.weight, head.matmul_dtype)
    bias = None if operands.bias is None else backend.cast(operands.bias, head.dtype)
    scored_rows = ScoredRows(targets.scored)
    block_size = rows_per_block(head, operands, num_rows=scored_rows.max_count)
    buffer = block_ops.new_buffer(block_size, weight.shape[head.vocab_axis], like=weight)

    def add_block(block: Block, outputs: PassOutputs) -> PassOutputs:
        hidden = backend.cast(block.read(operands.hidden), head.matmul_dtype)
        products = block_ops.matmul_into(buffer, hidden, weight, transpose_b=head.transposed)
        sum_weights = block.read(targets.sum_weights) if any(wanted) else None
        inputs = SoftmaxInputs(products, bias, block.read(targets.labels), sum_weights, shard)
        if block_ops.is_compiled:
            results = softmax_formula.softmax(head, inputs)
        else:
            results = softmax_kernels.softmax(head, inputs, buffer)

        losses = block.add(outputs.losses, results.losses)
        is_top1 = block.add(outputs.is_top1, results.is_top1) if head.with_top1 else None
        grads = _add_grads(head, outputs.grads, block, hidden, weight, results.products_grad)
        return PassOutputs(losses, is_top1, grads)

    return scored_rows.fold(block_size, add_block, zero_outputs(head, wanted, operands, targets))


def zero_outputs(head: Head, wanted: Wanted, operands: Operands, targets: Targets) -> PassOutputs:
    """Return what a pass gives if no row is scored."""

    def zeros_like(x: Array, is_wanted: bool) -> Array | None:
        if not is_wanted:
            return None
        return block_ops.zeros(backend.shape(x), head.dtype, like=operands.hidden)

    return PassOutputs(
        losses=zeros_like(targets.labels, is_wanted=True),
        is_top1=zeros_like(targets.labels, is_wanted=head.with_top1),
        grads=Operands(*map(zeros_like, operands, wanted, strict=True)),
    )


def _add_grads(
    head: Head, grads: Operands, block: Block, hidden: Array, weight: Array, products_grad: Array
) -> Operands:
    """Add one block's part to each of `grads` that is not None."""
    if grads.hidden is not None:
        rows = block_ops.matmul(products_grad, weight, head.dtype, transpose_b=not head.transposed)
        grads = grads._replace(hidden=block.add(grads.hidden, rows))
    if grads.weight is not None:
        grads = grads._replace(weight=_add_weight_grad(head, grads.weight, hidden, products_grad))
    if grads.bias is not None:
        # This is the sum over the rows. On a CPU, XLA is ten times faster at it as a matmul.
        ones = xp.ones_like(hidden[:, :1])
        column_sums = block_ops.matmul(ones, products_grad, head.dtype, transpose_a=True)
        grads = grads._replace(bias=grads.bias + column_sums[0])
    return grads


def _add_weight_grad(head: Head, total: Array, hidden: Array, products_grad: Array) -> Array:
    num_rows, hidden_size = hidden.shape
    is_xla_on_cpu = block_ops.is_compiled and head.on_cpu
    if is_xla_on_cpu and hidden_size > num_rows:
        return _add_weight_grad_in_parts(head, total, hidden, products_grad)
    return _add_outer_products(head, total, hidden, products_grad)


def _add_outer_products(head: Head, total: Array, hidden: Array, products_grad: Array) -> Array:
    if head.transposed:
        return block_ops.add_matmul(total, products_grad, hidden)
    return block_ops.add_matmul(total, hidden, products_grad)


def _add_weight_grad_in_parts(
    head: Head, total: Array, hidden: Array, products_grad: Array
) -> Array:
    """On a CPU, XLA stores a product before it adds it, which would take a whole weight's memory.

    So the hidden units are taken a few at a time, and no product is larger than the block's logits.
    """
    num_rows, hidden_size = hidden.shape
    hidden_axis = 1 - head.vocab_axis
    num_parts = math.ceil(hidden_size / num_rows)
    part_size = math.ceil(hidden_size / num_parts)

    def add_part(index: Array, total: Array) -> Array:
        # All parts must have one size, so the last one starts early, and overlaps the one before.
        num_units_done = index * part_size
        start = xp.clip(num_units_done, 0, hidden_size - part_size)
        units = block_ops.read_slice(hidden, axis=1, start=start, size=part_size)

        # Zero the units of the overlap, so that they are not added twice.
        unit_numbers = start + backend.arange(part_size, like=hidden)
        is_done = unit_numbers < num_units_done
        units = xp.where(is_done[None], 0, units)

        part = block_ops.read_slice(total, hidden_axis, start, part_size)
        part = _add_outer_products(head, part, units, products_grad)
        return block_ops.write_slice(total, hidden_axis, start, part)

    return block_ops.loop(num_parts, add_part, total)
