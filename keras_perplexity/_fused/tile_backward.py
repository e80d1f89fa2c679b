"""The backward pass: the gradients of the output layer's weight and bias.

It computes each tile of logits again and turns it into the tile's gradient. Classes are the outer
loop here, so that each range of the weight's gradient is rounded and written once.
"""

from keras_perplexity._backends import Array, backend, compiler
from keras_perplexity._backends.arrays import dtype_name
from keras_perplexity._fused.adapters import tile_ops
from keras_perplexity._fused.contract import Head, Operands, RowFactors, Targets, WeightGrads
from keras_perplexity._fused.tile_classes import ClassRange, OutputLayer
from keras_perplexity._fused.tile_rows import Block, RowPadding, ScoredRows, group_rows
from keras_perplexity._fused.tile_sizes import TileSizes, sizes_for

xp = backend.xp


def backward(head: Head, operands: Operands, targets: Targets, factors: RowFactors) -> WeightGrads:
    sizes = sizes_for(operands.hidden)
    padding = RowPadding(targets.scored, sizes)
    operands = operands._replace(hidden=padding.pad(operands.hidden))
    targets = Targets(*map(padding.pad, targets))
    # Each tile gathers its rows' factors, which takes one operation if they are one array.
    stacked_factors = padding.pad(xp.stack(list(factors), -1))
    return compiler.with_xla(_over_classes)(head, sizes, operands, targets, stacked_factors)


def _over_classes(
    head: Head, sizes: TileSizes, operands: Operands, targets: Targets, stacked_factors: Array
) -> WeightGrads:
    token_shape = backend.shape(targets.scored)
    labels = group_rows(targets.labels, token_shape)
    hidden = group_rows(operands.hidden, token_shape)
    stacked_factors = group_rows(stacked_factors, token_shape)
    scored_rows = ScoredRows(group_rows(targets.scored, token_shape), sizes)
    layer = OutputLayer(head, sizes, operands._replace(hidden=hidden))

    def zeros_like(x: Array | None) -> Array | None:
        return None if x is None else tile_ops.full(x.shape, 0, like=stacked_factors)

    def write_range(classes: ClassRange, grads: WeightGrads) -> WeightGrads:
        def add_block(block: Block, sums: WeightGrads) -> WeightGrads:
            block_hidden = backend.cast(block.read(hidden), layer.matmul_dtype)
            factors = _unstack_factors(block.read(stacked_factors))
            logits_grad = _logits_grad(layer, classes, block_hidden, block.read(labels), factors)
            return _add_tile(head, sums, block_hidden, logits_grad)

        no_sums = WeightGrads(zeros_like(classes.weight), zeros_like(classes.bias))
        sums = scored_rows.fold(add_block, no_sums)
        weight_sum = backend.cast(sums.weight, dtype_name(grads.weight))
        weight_grad = layer.weight_axis.write(grads.weight, classes.start, weight_sum)
        if grads.bias is None:
            return WeightGrads(weight_grad, bias=None)
        bias_sum = backend.cast(sums.bias, dtype_name(grads.bias))
        return WeightGrads(
            weight_grad, layer.vector_axis.write(grads.bias, classes.start, bias_sum)
        )

    bias_grad = None if operands.bias is None else xp.zeros_like(operands.bias)
    return layer.fold(write_range, WeightGrads(xp.zeros_like(operands.weight), bias_grad))


def _unstack_factors(stacked: Array) -> RowFactors:
    return RowFactors(*(stacked[:, index] for index in range(len(RowFactors._fields))))


def _logits_grad(
    layer: OutputLayer, classes: ClassRange, hidden: Array, labels: Array, factors: RowFactors
) -> Array:
    """Return a tile of `upstream * (softmax(logits) - one_hot(label)) * cap_grad`."""
    logits, cap_grad = layer.tile(hidden, classes, with_cap_grad=True)
    # Subtract in two steps, as `shift + log_total` would round the latter away if `shift` is large.
    logits -= factors.shift[:, None]
    logits -= factors.log_total[:, None]
    probabilities = backend.exp_in_place(logits)
    columns, in_tile = layer.label_columns(labels, classes)
    grad = tile_ops.set_columns(probabilities, columns, in_tile, factors.label_grad)
    upstream = factors.upstream[:, None]
    if tile_ops.pads_blocks:  # A filler row has no shift, so its `exp` may have overflowed.
        grad = xp.where(upstream == 0, 0, grad)
    grad *= upstream
    if cap_grad is not None:
        grad *= cap_grad
    return grad


def _add_tile(head: Head, sums: WeightGrads, hidden: Array, logits_grad: Array) -> WeightGrads:
    operand = backend.cast(logits_grad, dtype_name(hidden))
    if head.transposed:
        weight_sum = tile_ops.add_matmul(sums.weight, operand, hidden, head.dtype, transpose_a=True)
    else:
        weight_sum = tile_ops.add_matmul(sums.weight, hidden, operand, head.dtype, transpose_a=True)
    if sums.bias is None:
        return WeightGrads(weight_sum, bias=None)
    return WeightGrads(weight_sum, sums.bias + xp.sum(logits_grad, axis=0))
