"""The tiles' primitives on PyTorch. `base.py` says what each method is for."""

from typing import Any

import torch

from keras_perplexity._backends import Array, autodiff
from keras_perplexity._backends.base import Size
from keras_perplexity._fused.adapters.base import Backward, Forward, TileOps
from keras_perplexity._fused.contract import NeededGrads, Operands, Targets, TileOutputs


class TorchTileOps(TileOps):
    def full(self, shape: tuple[Size, ...], value: float, like: Array) -> Array:
        return like.new_full(shape, value)

    def matmul(
        self, a: Array, b: Array, dtype: str, transpose_a: bool = False, transpose_b: bool = False
    ) -> Array:
        if a.is_meta:  # Autocast does not know this device.
            return super().matmul(a, b, dtype, transpose_a, transpose_b)
        # Autocast would round the forward pass, but not the tiles that the backward pass redoes.
        with torch.autocast(a.device.type, enabled=False):
            return super().matmul(a, b, dtype, transpose_a, transpose_b)

    def add_matmul(
        self,
        total: Array,
        a: Array,
        b: Array,
        dtype: str,
        transpose_a: bool = False,
        transpose_b: bool = False,
    ) -> Array:
        if a.dtype != total.dtype:
            return total.add_(self.matmul(a, b, dtype, transpose_a, transpose_b))
        a = a.T if transpose_a else a
        b = b.T if transpose_b else b
        return torch.addmm(total, a, b, out=total)

    def take_rows(self, x: Array, positions: Array) -> Array:
        return x.index_select(1, positions[0])

    def differentiable(
        self, forward: Forward, backward: Backward, operands: Operands, targets: Targets
    ) -> TileOutputs:
        if not any(map(autodiff.tracks_gradient, operands)):
            return forward(operands, targets, with_hidden_grad=False)
        with_hidden_grad = autodiff.tracks_gradient(operands.hidden)
        return TileOutputs(*_Tiles.apply(*operands, *targets, forward, backward, with_hidden_grad))


class _Tiles(torch.autograd.Function):
    """Autograd follows only tensors that are arguments, so the records are flattened here."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Array,
        weight: Array,
        bias: Array | None,
        labels: Array,
        scored: Array,
        forward: Forward,
        backward: Backward,
        with_hidden_grad: bool,
    ) -> tuple[Array | None, ...]:
        outputs = forward(Operands(hidden, weight, bias), Targets(labels, scored), with_hidden_grad)
        ctx.save_for_backward(hidden, weight, bias, labels, scored, *outputs)
        ctx.compute_gradients = backward
        ctx.hidden_grad_is_spent = False
        by_products = outputs._replace(losses=None)
        ctx.mark_non_differentiable(*[x for x in by_products if x is not None])
        # Otherwise autograd would allocate a gradient of zeros for `hidden_grad`, which is large.
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, upstream: Array, *_: None) -> tuple[Array | None, ...]:
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            raise NotImplementedError("`LazyLogits` has no second derivatives.")
        hidden, weight, bias, labels, scored, *saved_outputs = ctx.saved_tensors
        outputs = TileOutputs(*saved_outputs)
        outputs = outputs._replace(hidden_grad=_writable_hidden_grad(ctx, outputs.hidden_grad))
        needs_hidden, needs_weight, needs_bias, *other_flags = ctx.needs_input_grad
        needed = NeededGrads(hidden=needs_hidden, weight_or_bias=needs_weight or needs_bias)
        grads = ctx.compute_gradients(
            Operands(hidden, weight, bias), Targets(labels, scored), outputs, upstream, needed
        )
        no_grads = [None for _ in other_flags]  # Those of the targets, the passes and the flag.
        return *grads, *no_grads


def _writable_hidden_grad(ctx: Any, hidden_grad: Array | None) -> Array | None:
    """The backward pass scales this array in place, so it can serve only one call."""
    if hidden_grad is None:
        return None
    if torch.compiler.is_compiling():
        return hidden_grad.clone()
    if ctx.hidden_grad_is_spent:  # The graph was retained, and this is a later call.
        return None
    ctx.hidden_grad_is_spent = True
    # Changing a saved tensor makes a later `backward` raise. `data` shares its memory, but is not
    # subject to that check.
    return hidden_grad.data


tile_ops = TorchTileOps()
