"""The pass's primitives on PyTorch. `base.py` says what each method is for."""

import math
from typing import Any

import torch

from keras_perplexity._backends import Array, autodiff, backend
from keras_perplexity._backends.arrays import dtype_name, empty
from keras_perplexity._backends.base import Size
from keras_perplexity._fused.adapters.base import Backward, BlockOps, Forward
from keras_perplexity._fused.contract import NO_GRADS, HeadLosses, Operands, Targets, Wanted

# A GPU's fast matmuls and wide loads need each row to start at a multiple of this.
_ROW_ALIGNMENT = 64
_FIRST_CUDA_WITH_BFLOAT16 = (8, 0)  # This is the compute capability of Ampere.


class TorchBlockOps(BlockOps):
    def has_16_bit_matmul(self, x: Array, dtype: str) -> bool:
        if x.is_cuda and dtype == "bfloat16":
            return torch.cuda.get_device_capability(x.device) >= _FIRST_CUDA_WITH_BFLOAT16
        # Only these devices take `out_dtype`.
        return backend.device_type(x) in ("cuda", "xpu", "meta")

    def autocast_dtype(self, x: Array) -> str | None:
        if x.is_meta or not torch.is_autocast_enabled(x.device.type):
            return None
        return str(torch.get_autocast_dtype(x.device.type)).removeprefix("torch.")

    def matmul(
        self, a: Array, b: Array, dtype: str, transpose_a: bool = False, transpose_b: bool = False
    ) -> Array:
        a = a.T if transpose_a else a
        b = b.T if transpose_b else b
        options = _out_dtype_kwargs(a, getattr(torch, dtype))
        if a.is_meta:  # Autocast does not know this device.
            return torch.mm(a, b, **options)
        with torch.autocast(a.device.type, enabled=False):  # The dtypes have been chosen.
            return torch.mm(a, b, **options)

    def add_matmul(self, total: Array, a: Array, b: Array) -> Array:
        return torch.addmm(total, a.T, b, out=total, **_out_dtype_kwargs(a, total.dtype))

    def new_buffer(self, num_rows: int, num_columns: int, like: Array) -> Array:
        row_stride = math.ceil(num_columns / _ROW_ALIGNMENT) * _ROW_ALIGNMENT
        return empty((num_rows, row_stride), dtype_name(like), like)

    def matmul_into(self, buffer: Array, a: Array, b: Array, transpose_b: bool) -> Array:
        b = b.T if transpose_b else b
        return torch.mm(a, b, out=buffer[: a.shape[0], : b.shape[1]])

    def zeros(self, shape: tuple[Size, ...], dtype: str, like: Array) -> Array:
        return like.new_zeros(shape, dtype=getattr(torch, dtype))

    def contiguous(self, x: Array) -> Array:
        return x.contiguous()

    def scale(self, x: Array, factor: Array, dtype: str) -> Array:
        """The weight's gradient is large, so this makes no array but the result."""
        if torch.compiler.is_compiling():
            return super().scale(x, factor, dtype)
        result_dtype = getattr(torch, dtype)
        result = x if x.dtype == result_dtype else torch.empty_like(x, dtype=result_dtype)
        return torch.mul(x, factor, out=result)

    def take_rows(self, x: Array, positions: Array) -> Array:
        return x.index_select(0, positions)

    def add_rows(self, x: Array, positions: Array, rows: Array) -> Array:
        return x.index_add_(0, positions, rows)

    def differentiable(
        self, forward: Forward, backward: Backward, operands: Operands, targets: Targets
    ) -> HeadLosses:
        tracked = Wanted(*map(autodiff.tracks_gradient, operands))
        if not any(tracked):
            return super().differentiable(forward, backward, operands, targets)
        return HeadLosses(*_Pass.apply(*operands, *targets, forward, backward, tracked))


def _out_dtype_kwargs(operand: Array, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """A CPU refuses `out_dtype`, even where it changes nothing."""
    return {} if operand.dtype == dtype else {"out_dtype": dtype}


class _Pass(torch.autograd.Function):
    """Autograd follows only tensors that are arguments, so the records are flattened here."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Array,
        weight: Array,
        bias: Array | None,
        labels: Array,
        scored: Array,
        sum_weights: Array | None,
        forward: Forward,
        backward: Backward,
        tracked: Wanted,
    ) -> tuple[Array, Array | None]:
        operands = Operands(hidden, weight, bias)
        targets = Targets(labels, scored, sum_weights)
        outputs = forward(operands, targets, tracked)
        ctx.save_for_backward(*operands, *targets)
        ctx.compute_gradients = backward
        ctx.tracked = tracked
        ctx.early_grads = outputs.grads
        if outputs.is_top1 is not None:
            ctx.mark_non_differentiable(outputs.is_top1)
        return outputs.losses, outputs.is_top1

    @staticmethod
    def backward(ctx: Any, upstream: Array, _: Array | None) -> tuple[Array | None, ...]:
        early_grads = ctx.early_grads
        if not torch.compiler.is_compiling():
            if torch.is_grad_enabled():
                raise NotImplementedError("`LazyLogits` has no second derivatives.")
            ctx.early_grads = NO_GRADS  # They are scaled in place, so they serve only one call.
        hidden, weight, bias, *targets = ctx.saved_tensors
        operands = Operands(hidden, weight, bias)
        grads = ctx.compute_gradients(
            operands, Targets(*targets), early_grads, upstream, ctx.tracked
        )
        # torch wants a result for each other argument too: the targets, and the last three.
        return *grads, *[None for _ in targets], None, None, None


block_ops = TorchBlockOps()
