"""Makes the pass differentiable, with as few matmuls as the use of its losses allows.

A pass can give the gradients of a weighted sum of the losses, but it must be told each row's
weight. The framework reveals those only in its backward step, as `upstream`. There are two cases:

- The caller names `sum_weights` in advance. The forward step then computes all gradients, and the
  backward step only scales them. That takes three matmuls.
- The losses are used one by one. Each row's gradient of its hidden state can still be computed in
  advance, and scaled later. But the output layer's gradients need a second pass, and so four
  matmuls in all.

With a frozen output layer, both take two.
"""

import functools

from keras_perplexity._backends import Array, backend
from keras_perplexity._backends.arrays import dtype_name
from keras_perplexity._fused.adapters import block_ops
from keras_perplexity._fused.contract import (
    Head,
    HeadLosses,
    Operands,
    Pass,
    PassOutputs,
    Targets,
    Wanted,
)

xp = backend.xp

# This is loss scaling. The logits' gradient is a row's weight times a probability, which would
# underflow in float16. So the rows' weights are scaled until the largest is this. No entry of the
# gradient can exceed it, and it is near the largest float16.
_LOSS_SCALE = 2.0**14


def differentiable_losses(
    run_pass: Pass, head: Head, operands: Operands, targets: Targets
) -> HeadLosses:
    forward = functools.partial(_forward, run_pass, head)
    backward = functools.partial(_backward, run_pass, head)
    return block_ops.differentiable(forward, backward, operands, targets)


def _forward(
    run_pass: Pass, head: Head, operands: Operands, targets: Targets, tracked: Wanted
) -> PassOutputs:
    wanted = tracked
    if targets.sum_weights is None:
        wanted = tracked._replace(weight=False, bias=False)
    weights = _forward_weights(head, targets) if any(wanted) else None
    return run_pass(head, wanted, operands, targets._replace(sum_weights=weights))


def _forward_weights(head: Head, targets: Targets) -> Array:
    if targets.sum_weights is None:
        return backend.cast(targets.scored, head.dtype) * _LOSS_SCALE
    return targets.sum_weights / _largest_magnitude(targets.sum_weights) * _LOSS_SCALE


def _backward(
    run_pass: Pass,
    head: Head,
    operands: Operands,
    targets: Targets,
    early_grads: Operands,
    upstream: Array,
    needed: Wanted,
) -> Operands:
    upstream = xp.where(targets.scored, upstream, 0)
    grads = _scale(early_grads, _factor_for_early_grads(head, targets, upstream), like=operands)

    # Besides the second case above, a graph may have been traced before its gradient was asked for,
    # and on torch an earlier backward step may have used up the early gradients.
    missing = Wanted(*(is_needed and x is None for is_needed, x in zip(needed, grads, strict=True)))
    if not any(missing):
        return grads
    late_grads = _second_pass(run_pass, head, missing, operands, targets, upstream)
    return Operands(*(late if x is None else x for x, late in zip(grads, late_grads, strict=True)))


def _factor_for_early_grads(head: Head, targets: Targets, upstream: Array) -> Array:
    if targets.sum_weights is None:
        # Only the hidden states have an early gradient, so each row can have its own factor.
        return upstream[..., None] / _LOSS_SCALE
    # By the caller's promise, `upstream` is the weights times one number. Nothing checks that here.
    return _ratio(upstream, _forward_weights(head, targets))


def _second_pass(
    run_pass: Pass,
    head: Head,
    wanted: Wanted,
    operands: Operands,
    targets: Targets,
    upstream: Array,
) -> Operands:
    """Compute gradients anew, with `upstream` as the rows' weights."""
    largest = _largest_magnitude(upstream)
    weights = upstream / largest * _LOSS_SCALE
    outputs = run_pass(head, wanted, operands, targets._replace(sum_weights=weights))
    return _scale(outputs.grads, largest / _LOSS_SCALE, like=operands)


def _largest_magnitude(x: Array) -> Array:
    """Return 1 in place of 0, so that the result can be divided by."""
    largest = xp.amax(xp.abs(x))
    return xp.where(largest > 0, largest, 1)


def _ratio(multiple: Array, weights: Array) -> Array:
    """Return the number `c` for which `multiple` is `c * weights`, or 0 if both are all zeros."""
    squares = backend.accurate_sum(weights * weights, axis=None)
    products = backend.accurate_sum(multiple * weights, axis=None)
    return products / xp.where(squares == 0, 1, squares)


def _scale(grads: Operands, factor: Array, like: Operands) -> Operands:
    """Return the gradients times `factor`, each in the dtype of its operand."""

    def scale(grad: Array | None, operand: Array) -> Array | None:
        return None if grad is None else block_ops.scale(grad, factor, dtype_name(operand))

    return Operands(*map(scale, grads, like, strict=True))
