"""Joins the forward and the backward pass over tiles into one differentiable function.

The forward pass takes one matmul for the logits, and one for the gradient of each row's loss with
respect to its hidden state, which later only needs scaling. So a frozen head costs two matmuls. The
weight's gradient needs each row's log-sum-exp first. So if the head is trained, a backward pass
takes one matmul to compute the logits again, and one for that gradient.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

from keras_perplexity._backends import Array, backend
from keras_perplexity._backends.arrays import cast, dtype_name
from keras_perplexity._fused.adapters import tile_ops
from keras_perplexity._fused.contract import (
    Head,
    HeadLosses,
    NeededGrads,
    Operands,
    RowFactors,
    Targets,
    TileOutputs,
    WeightGrads,
)

xp = backend.xp


class Passes(NamedTuple):
    """`tile_forward.forward` and `tile_backward.backward`, or torch's operators for them."""

    forward: Callable[..., TileOutputs]
    backward: Callable[[Head, Operands, Targets, RowFactors], WeightGrads]


def differentiable_losses(
    passes: Passes, head: Head, operands: Operands, targets: Targets
) -> HeadLosses:
    forward = functools.partial(passes.forward, head)
    backward = functools.partial(_gradients, passes, head)
    outputs = tile_ops.differentiable(forward, backward, operands, targets)
    return HeadLosses(outputs.losses, outputs.is_top1)


def _gradients(
    passes: Passes,
    head: Head,
    operands: Operands,
    targets: Targets,
    outputs: TileOutputs,
    upstream: Array,
    needed: NeededGrads,
) -> Operands:
    upstream = xp.where(targets.scored, upstream, 0)
    grads = Operands(hidden=None, weight=None, bias=None)
    if needed.hidden:
        # The forward pass may not have been asked for it. Or, on a retained torch graph, an
        # earlier backward pass has overwritten it.
        if outputs.hidden_grad is None:
            outputs = passes.forward(head, operands, targets, with_hidden_grad=True)
        hidden_grad = outputs.hidden_grad
        hidden_grad *= upstream[..., None]  # Where this is in place, it saves a large array.
        grads = grads._replace(hidden=cast(hidden_grad, dtype_name(operands.hidden)))
    if needed.weight_or_bias:
        # `p(label) - 1` would lose its digits for a confident prediction, which this does not.
        label_grad = xp.expm1(-outputs.losses)
        factors = RowFactors(upstream, label_grad, outputs.shift, outputs.log_total)
        weight_grads = passes.backward(head, operands, targets, factors)
        grads = grads._replace(weight=weight_grads.weight, bias=weight_grads.bias)
    return grads
