"""The kernel on PyTorch: Triton on CUDA, Numba on a CPU, and otherwise a loop over blocks."""

import importlib
import importlib.util
import math
import warnings
from typing import Any

import numpy as np
import torch

from keras_perplexity._arrays import to_numpy
from keras_perplexity._backends import Array, backend
from keras_perplexity._kernels import formula, portable
from keras_perplexity._kernels.blocked import Index, Loop

# Scaling and `exp2` together take half the time of torch's `exp` on a CPU.
_LOOP = Loop(torch, lambda x: x.mul_(1 / math.log(2)).exp2_(), block_size=2**21)
_use_triton = importlib.util.find_spec("triton") is not None


def reduce_rows(
    scores: Array, labels: Array, wanted: Array, from_logits: bool, dtype: str
) -> Array:
    if isinstance(labels, np.ndarray):
        if scores.numel() < 2**15:  # NumPy's calls cost less.
            return portable.reduce_rows(to_numpy(scores), labels, wanted, from_logits, dtype)
        return _eager(scores.detach(), labels, wanted, from_logits, dtype)
    if backend.tracks_gradient(scores):
        return _Differentiable.apply(scores, labels, wanted, from_logits, dtype)
    return _forward(scores, labels, wanted, from_logits, dtype)


def _forward(scores: Array, labels: Array, wanted: Array, from_logits: bool, dtype: str) -> Array:
    if backend.is_concrete(scores):
        return _eager(scores, labels, wanted, from_logits, dtype)
    # The compiler fuses the formula with the model's last step, and a loss with a metric.
    # Its code is half as fast as Numba's `exp`. In 16 bits it is half as fast as any eager
    # kernel, but for a plain sum on a GPU.
    for_numba = from_logits and scores.is_cpu and portable.suits_numba(scores, dtype)
    if for_numba or (scores.element_size() < 4 and (from_logits or scores.is_cpu)):
        return _operator(scores, labels, wanted, from_logits, dtype)
    scores = backend.cast(scores, dtype)
    return formula.two_passes(scores, _target(scores, labels), from_logits, _sum)


def _sum(terms: Array) -> Array:
    if terms.is_cpu:  # The compiler's float32 sum would drop small terms after a large one.
        return terms.sum(-1, dtype=torch.float64).to(terms.dtype)
    return terms.sum(-1, keepdim=True)[..., 0]  # The form it turns into a single pass.


def _eager(scores: Array, labels: Array, wanted: Array, from_logits: bool, dtype: str) -> Array:
    if scores.is_cpu and portable.uses_numba(scores, dtype):
        arrays = to_numpy(scores), to_numpy(labels), to_numpy(wanted)
        return torch.from_numpy(portable.reduce_rows(*arrays, from_logits, dtype))
    rows = _try_triton("reduce_rows", scores, labels, wanted, from_logits, dtype)
    if rows is not None:
        return rows
    target = _target(scores, backend.to_tensor(labels, scores))
    return _LOOP.reduce_rows(scores, target, to_numpy(wanted), from_logits, dtype)


def _target(scores: Array, labels: Array) -> Array:
    return scores.gather(-1, labels[..., None].long())[..., 0]


def _try_triton(name: str, scores: Array, labels: Array, wanted: Array, *args: Any) -> Array:
    """Run a function of the Triton module, or return None if Triton cannot serve."""
    global _use_triton
    if not (_use_triton and scores.is_cuda and scores.numel()):
        return None
    labels, wanted = (backend.to_tensor(x, scores).contiguous() for x in (labels, wanted))
    try:
        function = getattr(importlib.import_module(f"{__package__}.triton"), name)
        with torch.cuda.device(scores.device):
            return function(scores, labels, wanted, *args)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # No C compiler, an old GPU, a broken install, and so on.
        _use_triton = False
        warnings.warn(f"Triton failed, so a slower path is used: {error!r}", stacklevel=1)
        return None


# Without the tag, the compiler gives each call a copy of logits that it has computed.
@torch.library.custom_op(
    "keras_perplexity::reduce_rows", mutates_args=(), tags=[torch.Tag.flexible_layout]
)
def _operator(
    scores: torch.Tensor, labels: torch.Tensor, wanted: torch.Tensor, from_logits: bool, dtype: str
) -> torch.Tensor:
    """The eager kernel, as one step of a compiled graph."""
    return backend.run(_eager, scores, labels, wanted, from_logits, dtype)


@_operator.register_fake
def _(scores: Array, labels: Array, wanted: Array, from_logits: bool, dtype: str) -> Array:
    return scores.new_empty((3, *labels.shape), dtype=getattr(torch, dtype))


@torch.library.custom_op("keras_perplexity::stored", mutates_args=())
def _stored(x: torch.Tensor) -> torch.Tensor:
    """A copy that the compiler cannot see through.

    Left to itself it writes the steps for each row into the expression for each logit,
    finds that too long to fuse, and stores the gradient twice.
    """
    return x.clone()


_stored.register_fake(lambda x: torch.empty_like(x))


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, scores: Array, labels: Array, wanted: Array, from_logits: bool, dtype: str
    ) -> Array:
        rows = _forward(scores, labels, wanted, from_logits, dtype)
        ctx.save_for_backward(scores, labels, wanted, rows[1].clone())
        ctx.from_logits = from_logits
        return rows

    @staticmethod
    def backward(ctx: Any, upstream: Array) -> tuple[Array, ...]:
        scores, labels, wanted, shift = ctx.saved_tensors
        # Gradients are enabled here if the caller will differentiate again.
        if ctx.from_logits and backend.is_concrete(scores) and not torch.is_grad_enabled():
            result = _try_triton("gradient", scores, labels, wanted, shift, upstream)
            if result is None:
                result = _gradient_in_blocks(scores, labels, wanted, shift, upstream)
        else:
            if scores.is_cpu and torch.compiler.is_compiling():
                upstream = _stored(upstream)
            is_label = torch.arange(scores.shape[-1], device=scores.device) == labels[..., None]
            result = formula.gradient(scores, is_label, wanted, shift, upstream, ctx.from_logits)
        return result.to(scores.dtype), None, None, None, None


def _gradient_in_blocks(
    scores: Array, labels: Array, wanted: Array, shift: Array, upstream: Array
) -> Array:
    result, columns = scores.new_empty(scores.shape), labels[..., None].long()
    of_target, _, of_total = upstream[..., None]

    def visit(index: Index, block: Array, buffer: Array) -> None:
        part = _LOOP.exp(block, shift[index], buffer).mul_(of_total[index])
        result[index] = part.scatter_add_(-1, columns[index], of_target[index]).to(result.dtype)

    _LOOP.sweep(visit, scores, to_numpy(wanted), shift.dtype)
    result[(~wanted).nonzero(as_tuple=True)] = 0
    return result
