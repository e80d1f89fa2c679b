"""The forward pass: the losses of `hidden @ weight + bias`, one tile of logits at a time.

The outer loop runs over blocks of the scored rows, and the inner one over ranges of classes. It
keeps a running maximum and a running sum of exponentials for each row: an online log-sum-exp.
"""

import math
from typing import NamedTuple

from keras_perplexity._backends import Array, backend, compiler
from keras_perplexity._fused.adapters import tile_ops
from keras_perplexity._fused.contract import Head, Operands, Targets, TileOutputs
from keras_perplexity._fused.tile_classes import ClassRange, OutputLayer, tanh_derivative
from keras_perplexity._fused.tile_rows import Block, RowPadding, ScoredRows, group_rows
from keras_perplexity._fused.tile_sizes import TileSizes, sizes_for
from keras_perplexity._kernels.contract import LOWEST

xp = backend.xp


def forward(
    head: Head, operands: Operands, targets: Targets, with_hidden_grad: bool
) -> TileOutputs:
    sizes = sizes_for(operands.hidden)
    if not with_hidden_grad:
        # TensorFlow compiles only the step for one block, so the batch needs no padding.
        return over_blocks(head, sizes, operands, targets, with_hidden_grad)
    # Outside XLA, TensorFlow would copy all of `hidden_grad` for each block. So the whole loop is
    # compiled, and the batch is padded so that this does not happen for every size.
    padding = RowPadding(targets.scored, sizes)
    operands = operands._replace(hidden=padding.pad(operands.hidden))
    targets = Targets(*map(padding.pad, targets))
    outputs = compiler.with_xla(over_blocks)(head, sizes, operands, targets, with_hidden_grad)
    return TileOutputs(*map(padding.unpad, outputs))


def over_blocks(
    head: Head, sizes: TileSizes, operands: Operands, targets: Targets, with_hidden_grad: bool
) -> TileOutputs:
    token_shape = backend.shape(targets.scored)
    labels = group_rows(targets.labels, token_shape)
    hidden = group_rows(operands.hidden, token_shape)

    def zeros(*row_shape: int) -> Array:
        return tile_ops.full((*token_shape, *row_shape), 0, like=backend.cast(labels, head.dtype))

    def add_block(block: Block, outputs: TileOutputs) -> TileOutputs:
        def add(whole: Array | None, part: Array | None) -> Array | None:
            if whole is None:
                return None
            # An output keeps its final shape between blocks, so that XLA can reuse its memory.
            added = block.add(group_rows(whole, token_shape), part)
            return xp.reshape(added, (*token_shape, *whole.shape[len(token_shape) :]))

        block_operands = operands._replace(hidden=block.read(hidden))
        block_outputs = compiler.with_xla(_over_classes)(
            head, sizes, block_operands, block.read(labels), with_hidden_grad
        )
        return TileOutputs(*map(add, outputs, block_outputs))

    outputs = TileOutputs(
        losses=zeros(),
        shift=zeros(),
        log_total=zeros(),
        is_top1=zeros() if head.with_top1 else None,
        hidden_grad=zeros(hidden.shape[-1]) if with_hidden_grad else None,
    )
    return ScoredRows(group_rows(targets.scored, token_shape), sizes).fold(add_block, outputs)


class _Running(NamedTuple):
    """What is known of each row of a block, after some of its tiles.

    The label is kept apart from the other classes. For a confident prediction, their small sum
    would otherwise be lost beside the label's term.
    """

    label_logit: Array
    others_max: Array
    others_total: Array
    """The sum of `exp(logit - others_max)` over the other classes."""
    earlier_max: Array | None
    """The largest logit of a class before the label. Of equal logits, `argmax` takes the first."""
    others_grad: Array | None
    """The gradient of `others_total` with respect to the hidden state."""


def _over_classes(
    head: Head, sizes: TileSizes, operands: Operands, labels: Array, with_hidden_grad: bool
) -> TileOutputs:
    """Return the outputs for one block of rows."""
    layer = OutputLayer(head, sizes, operands)
    hidden = backend.cast(operands.hidden, layer.matmul_dtype)
    class_ids = backend.arange(layer.vocab_size, like=labels)

    def full(shape: tuple[int, ...], value: float) -> Array:
        return tile_ops.full(shape, value, like=backend.cast(labels, head.dtype))

    minus_infinity = full(labels.shape, -math.inf)

    def add_tile(classes: ClassRange, running: _Running) -> _Running:
        logits, cap_grad = layer.tile(hidden, classes, with_cap_grad=with_hidden_grad)
        columns, in_tile = layer.label_columns(labels, classes)
        at_label = backend.take_along_last_axis(logits, columns)
        label_logit = xp.where(in_tile, at_label, running.label_logit)
        logits = tile_ops.set_columns(logits, columns, in_tile, minus_infinity)

        earlier_max = None
        if head.with_top1:
            tile_class_ids = layer.vector_axis.read(class_ids, classes.start, classes.size)
            is_earlier = tile_class_ids[None] < labels[:, None]
            tile_earlier_max = xp.amax(xp.where(is_earlier, logits, -math.inf), axis=-1)
            earlier_max = xp.maximum(running.earlier_max, tile_earlier_max)

        # When the maximum rises, the sums so far shrink by `decay`.
        others_max = xp.maximum(running.others_max, xp.amax(logits, axis=-1))
        decay = xp.exp(running.others_max - others_max)
        logits -= others_max[:, None]
        terms = backend.exp_in_place(logits)
        others_total = decay * running.others_total + xp.sum(terms, axis=-1)

        others_grad = running.others_grad
        if others_grad is not None:
            if cap_grad is not None:
                terms *= cap_grad
            terms = backend.cast(terms, layer.matmul_dtype)
            others_grad *= decay[:, None]
            others_grad = tile_ops.add_matmul(
                others_grad, terms, classes.weight, head.dtype, transpose_b=not head.transposed
            )
        return _Running(label_logit, others_max, others_total, earlier_max, others_grad)

    running = _Running(
        label_logit=full(labels.shape, 0),
        others_max=full(labels.shape, LOWEST[head.dtype]),
        others_total=full(labels.shape, 0),
        earlier_max=minus_infinity if head.with_top1 else None,
        others_grad=full(hidden.shape, 0) if with_hidden_grad else None,
    )
    return _join_label(head, operands.weight, labels, layer.fold(add_tile, running))


def _join_label(head: Head, weight: Array, labels: Array, running: _Running) -> TileOutputs:
    """Add the label's term to those of the other classes."""
    label_logit = running.label_logit
    shift = xp.maximum(running.others_max, label_logit)
    decay = xp.exp(running.others_max - shift)
    others_total = decay * running.others_total
    # This is `log(others_total + exp(label_logit - shift))`, but a loss near 0 keeps its digits.
    log_total = xp.log1p(others_total + xp.expm1(label_logit - shift))
    losses = log_total + (shift - label_logit)

    is_top1 = None
    if running.earlier_max is not None:
        wins = (label_logit >= running.others_max) & (label_logit > running.earlier_max)
        is_top1 = backend.cast(wins, head.dtype)

    # With `p[c]` the probability of class `c` and `w[c]` its vector in the weight, the gradient is
    # `sum(p[c] * w[c] for c != label) - (1 - p[label]) * w[label]`, where `1 - p[label]` is
    # `others_total / total`.
    hidden_grad = running.others_grad
    if hidden_grad is not None:
        total = others_total + xp.exp(label_logit - shift)
        label_scale = others_total / total
        if head.soft_cap is not None:
            label_scale = label_scale * tanh_derivative(label_logit / head.soft_cap)
        label_part = backend.cast(tile_ops.gather(weight, labels, head.vocab_axis), head.dtype)
        label_part *= label_scale[:, None]
        hidden_grad *= (decay / total)[:, None]
        hidden_grad -= label_part
    return TileOutputs(losses, shift, log_total, is_top1, hidden_grad)
