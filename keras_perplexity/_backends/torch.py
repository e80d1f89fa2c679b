"""The PyTorch adapter."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import torch

from keras_perplexity._backends.base import Array, Backend, Function, make_xp


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: Function, backward: Function, *tensors: Array) -> Array:
        y = forward(*tensors)
        ctx.save_for_backward(y, *tensors)
        ctx.gradient = backward
        return y

    @staticmethod
    def backward(ctx: Any, upstream: Array) -> tuple[Array, ...]:
        y, x, *rest = ctx.saved_tensors
        return None, None, ctx.gradient(upstream, y, x, *rest).to(x.dtype), *[None] * len(rest)


class _WithGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: Function, backward: Function, count: int, *args: Array) -> Any:
        ys = forward(*args)
        ctx.save_for_backward(*ys, *args)
        ctx.gradients, ctx.results, ctx.inputs, ctx.spent = backward, len(ys), count, False
        ctx.mark_non_differentiable(*ys[1:])
        ctx.set_materialize_grads(False)
        return tuple(ys)

    @staticmethod
    def backward(ctx: Any, upstream: Array, *_: Array) -> tuple[Array, ...]:
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            raise NotImplementedError("`LazyLogits` has no second derivatives.")
        saved, needed = ctx.saved_tensors, ctx.needs_input_grad
        ys, args = list(saved[: ctx.results]), saved[ctx.results :]
        if needed[-ctx.inputs]:  # The last result is then there to be overwritten.
            last = ys.pop()
            if torch.compiler.is_compiling():
                ys.append(last.clone())
            elif not ctx.spent:
                ys.append(last.data)  # Through `data`, a retained graph does not mind the change.
                ctx.spent = True
        gradients = ctx.gradients(needed[-ctx.inputs :], upstream, ys, *args)
        return *[None] * (len(needed) - ctx.inputs), *gradients


@torch.library.custom_op("keras_perplexity::stored", mutates_args=())
def _stored(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


_stored.register_fake(lambda x: torch.empty_like(x))


class TorchBackend(Backend):
    name = "torch"
    xp = make_xp(torch)

    def is_tensor(self, x: object) -> bool:
        return isinstance(x, torch.Tensor)

    def is_concrete(self, x: Array) -> bool:
        if torch.compiler.is_compiling():
            return False
        if not self.is_tensor(x):
            return True
        return not (x.is_meta or (x.is_cuda and torch.cuda.is_current_stream_capturing()))

    def device(self, x: Array) -> str:
        return "cpu" if x.is_cpu else x.device.type

    def strides(self, x: Array) -> tuple[int, ...]:
        return x.stride()

    def threads(self) -> int:
        return torch.get_num_threads()

    def unwrap(self, x: Any) -> Any:
        x = super().unwrap(x)
        if torch.compiler.is_compiling() and not self.is_tensor(x):
            return torch.as_tensor(x)
        return x.full_tensor() if hasattr(type(x), "full_tensor") else x  # A DTensor.

    def to_numpy(self, x: Array) -> np.ndarray:
        if x.dtype == torch.bfloat16:
            return x.detach().view(torch.int16).numpy(force=True).view("bfloat16")
        return x.numpy(force=True)

    def to_tensor(self, x: Array, like: Array = None) -> Array:
        if not self.is_tensor(x):
            if torch.compiler.is_compiling():
                x = torch.as_tensor(x)
            elif x.dtype == "bfloat16":
                x = _from_numpy(x.view("int16")).view(torch.bfloat16)
            else:
                x = _from_numpy(x)
            like = like if self.is_tensor(like) else keras.ops.convert_to_tensor(_NOTHING)
        if not self.is_tensor(like):
            return x
        return (x.float() if like.is_mps and x.dtype == torch.float64 else x).to(like.device)

    def cast(self, x: Array, dtype: str) -> Array:
        return x.to(getattr(torch, dtype))

    def arange(self, count: Any, like: Array) -> Array:
        return torch.arange(count, device=like.device)

    def pick(self, x: Array, columns: Array) -> Array:
        return x.gather(-1, columns[..., None].long())[..., 0]

    def full(self, shape: tuple[Any, ...], value: float, like: Array) -> Array:
        return like.new_full(shape, value)

    def exp_in_place(self, x: Array) -> Array:
        return x.mul_(1 / math.log(2)).exp2_()  # On a CPU, half the time of `exp`.

    def tanh_in_place(self, x: Array) -> Array:
        return x.tanh_()

    def take_rows(self, x: Array, places: Array) -> Array:
        return x.index_select(1, places[0])

    def matmul(self, a: Array, b: Array, transpose_a: bool, transpose_b: bool, dtype: str) -> Array:
        # Autocast would round the forward pass, and not the tiles that the backward one redoes.
        with (
            contextlib.nullcontext() if a.is_meta else torch.autocast(a.device.type, enabled=False)
        ):
            return super().matmul(a, b, transpose_a, transpose_b, dtype)

    def add_product(self, x: Array, *product: Any) -> Array:
        a, b, transpose_a, transpose_b, _ = product
        if a.dtype != x.dtype:
            return x.add_(self.matmul(*product))
        return torch.addmm(x, a.T if transpose_a else a, b.T if transpose_b else b, out=x)

    def mean_over_replicas(self, total: Array, count: Array) -> Array:
        # A collective is safe only when the user has declared that all ranks run in step.
        distribution = keras.distribution.distribution()
        if (
            isinstance(distribution, keras.distribution.DataParallel)
            and torch.distributed.is_initialized()
            and not total.is_meta
        ):
            sums = torch.stack([total, count]).detach()
            torch.distributed.all_reduce(sums)
            # Ranks' gradients are averaged, so this rank's counts once for each rank.
            ranks = torch.distributed.get_world_size()
            local = torch.where(total.isfinite(), total - total.detach(), 0)
            total, count = sums[0] + ranks * local, sums[1]
        return super().mean_over_replicas(total, count)

    def tracks_gradient(self, x: Array) -> bool:
        return self.is_tensor(x) and x.requires_grad and torch.is_grad_enabled()

    def with_gradient(self, forward: Function, backward: Function, x: Array, *rest: Array) -> Array:
        if self.tracks_gradient(x):
            return _WithGradient.apply(forward, backward, x, *rest)
        return forward(x, *rest)

    def with_gradients(
        self, forward: Function, backward: Function, fixed: tuple[Array, ...], inputs: Any
    ) -> list[Array]:
        forward = functools.partial(forward, self.tracks_gradient(inputs[0]))
        if not any(map(self.tracks_gradient, inputs)):
            return forward(*fixed, *inputs)
        return _WithGradients.apply(forward, backward, len(inputs), *fixed, *inputs)

    def outside_trace(self, function: Function) -> Function:
        return torch.compiler.assume_constant_result(function)

    def stored(self, x: Array) -> Array:
        return _stored(x) if x.is_cpu and torch.compiler.is_compiling() else x

    def run(self, function: Function, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        return super().run(function, *args, **kwargs)

    @contextlib.contextmanager
    def inference(self, model: object) -> Iterator[None]:
        modules = model.modules() if isinstance(model, torch.nn.Module) else ()
        training = [module for module in modules if module.training]
        try:
            for module in training:
                module.training = False
            with torch.no_grad():
                yield
        finally:
            for module in training:
                module.training = True

    def model_input(self, ids: np.ndarray, model: Function) -> Array:
        is_module = isinstance(model, torch.nn.Module) and not isinstance(model, keras.Layer)
        weight = next(model.parameters(), None) if is_module else None  # type: ignore[attr-defined]
        return self.to_tensor(ids.astype("int64"), like=weight)


_NOTHING = torch.empty(0, device="cpu")  # Keras moves it to its own device, and so shows that.


def _from_numpy(x: np.ndarray) -> torch.Tensor:
    shareable = isinstance(x, np.ndarray) and x.flags.carray
    return torch.from_numpy(x if shareable else np.array(x, order="C"))


backend = TorchBackend()
