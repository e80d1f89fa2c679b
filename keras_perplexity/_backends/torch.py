"""The adapters for PyTorch. `base.py` says what each method is for."""

import math
from typing import Any

import keras
import numpy as np
import torch

from keras_perplexity._backends.base import (
    Array,
    Autodiff,
    Backend,
    Compiler,
    Function,
    Size,
    make_xp,
)

# Keras has no getter for its device. It moves this tensor there, which shows where that is.
_EMPTY_TENSOR = torch.empty(0, device="cpu")


class TorchBackend(Backend):
    name = "torch"
    xp = make_xp(torch)

    def is_tensor(self, x: object) -> bool:
        # The second test is slow, and a small update asks this of many NumPy arrays.
        return type(x) is not np.ndarray and isinstance(x, torch.Tensor)

    def is_concrete(self, x: Array) -> bool:
        if torch.compiler.is_compiling():
            return False
        if not self.is_tensor(x):
            return True
        is_in_cuda_graph = x.is_cuda and torch.cuda.is_current_stream_capturing()
        return not (x.is_meta or is_in_cuda_graph)

    def device_type(self, x: Array) -> str:
        if x.is_cpu:  # This is quicker to ask than `x.device`.
            return "cpu"
        return x.device.type

    def has_dense_rows(self, x: Array) -> bool:
        return x.stride(-1) == 1

    def num_threads(self) -> int:
        return torch.get_num_threads()

    def unwrap(self, x: Any) -> Any:
        if type(x) is torch.Tensor:  # The usual case skips the slower questions below.
            return x
        x = super().unwrap(x)
        if torch.compiler.is_compiling() and not self.is_tensor(x):
            return torch.as_tensor(x)
        return x.full_tensor() if _is_dtensor(x) else x

    def gather_parameter(self, x: Any) -> Any:
        x = self.read_variable(x)
        if not _is_dtensor(x):
            return x
        # Under FSDP, the ranks' gradients differ and must be averaged. Under tensor parallelism
        # they are equal, so their average is right too.
        average = torch.distributed.tensor.Partial("avg")
        return x.full_tensor(grad_placements=[average] * x.device_mesh.ndim)

    def to_numpy(self, x: Array) -> np.ndarray:
        if x.dtype == torch.bfloat16:  # torch cannot hand this dtype to NumPy, but its bits.
            bits = x.detach().view(torch.int16).numpy(force=True)
            return bits.view("bfloat16")
        return x.numpy(force=True)

    def to_tensor(self, x: Array, like: Array = None) -> Array:
        if not self.is_tensor(like):
            if self.is_tensor(x):
                return x
            like = keras.ops.convert_to_tensor(_EMPTY_TENSOR)
        if not self.is_tensor(x):
            x = _from_numpy(x)
        if like.is_mps and x.dtype == torch.float64:  # Apple's GPUs have no float64.
            x = x.float()
        return x.to(like.device)

    def cast(self, x: Array, dtype: str) -> Array:
        return x.to(getattr(torch, dtype))

    def exp_in_place(self, x: Array) -> Array:
        # On a CPU, `exp2` takes half the time of `exp`.
        return x.mul_(1 / math.log(2)).exp2_()

    def arange(self, count: Size, like: Array) -> Array:
        return torch.arange(count, device=like.device)

    def take_along_last_axis(self, x: Array, indices: Array) -> Array:
        taken = x.gather(-1, indices[..., None].long())
        return taken[..., 0]

    def mean_over_replicas(self, total: Array, count: Array) -> Array:
        if total.is_meta or not _ranks_run_in_step():
            return super().mean_over_replicas(total, count)
        sums = torch.stack([total, count]).detach()
        torch.distributed.all_reduce(sums)
        global_total, global_count = sums
        # The collective carries no gradient, so a term of value 0 brings back this rank's. The
        # ranks' gradients are later averaged, so it counts once for each rank.
        local_term = torch.where(total.isfinite(), total - total.detach(), 0)
        global_total = global_total + torch.distributed.get_world_size() * local_term
        return super().mean_over_replicas(global_total, global_count)


def _is_dtensor(x: Any) -> bool:
    """This spares the import of `torch.distributed.tensor`, which is slow."""
    return hasattr(type(x), "full_tensor")


def _from_numpy(x: np.ndarray) -> torch.Tensor:
    """Convert to a tensor that shares the array's memory, where torch allows that."""
    if torch.compiler.is_compiling():
        return torch.as_tensor(x)
    if x.dtype == "bfloat16":
        return _from_numpy(x.view("int16")).view(torch.bfloat16)
    can_share = isinstance(x, np.ndarray) and x.flags.carray
    if not can_share:
        x = np.array(x, order="C")
    return torch.from_numpy(x)


def _ranks_run_in_step() -> bool:
    """A collective hangs unless every rank calls it, which only `DataParallel` promises."""
    distribution = keras.distribution.distribution()
    is_data_parallel = isinstance(distribution, keras.distribution.DataParallel)
    return is_data_parallel and torch.distributed.is_initialized()


class _CustomGradient(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Array, forward: Function, backward: Function, *constants: Array
    ) -> Array:
        y = forward(x, *constants)
        ctx.save_for_backward(y, x, *constants)
        ctx.compute_gradient = backward
        return y

    @staticmethod
    def backward(ctx: Any, upstream: Array) -> tuple[Array | None, ...]:
        y, x, *constants = ctx.saved_tensors
        x_grad = ctx.compute_gradient(upstream, y, x, *constants)
        # torch wants a result for each argument of `forward`: the two functions and the constants.
        return x_grad.to(x.dtype), None, None, *[None for _ in constants]


_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class TorchAutodiff(Autodiff):
    def tracks_gradient(self, x: Array) -> bool:
        return backend.is_tensor(x) and x.requires_grad and torch.is_grad_enabled()

    def stop_gradient(self, x: Array) -> Array:
        if self.tracks_gradient(x):
            return x.detach()
        return x

    def count_writes(self, x: Any) -> int | None:
        if torch.compiler.is_compiling() or not backend.is_tensor(x) or x.is_inference():
            return None
        return x._version

    def checksum(self, x: Any) -> Array | None:
        if not backend.is_tensor(x) or x.is_meta or not x.is_floating_point():
            return None
        values = x.detach().to_local() if _is_dtensor(x) else x.detach()
        # A sum of integers wraps around, and is exact in any order. A wider one would copy `x`.
        bits = values.view(_INTEGER_OF_SIZE[values.element_size()])
        if bits.ndim < 2:  # A bias is small, and one sum would tell little of it.
            return bits.clone()
        return bits.sum(-1, dtype=bits.dtype)

    def copy_if_trained(self, x: Any) -> Any:
        return x.clone() if self.tracks_gradient(x) else x

    def custom_gradient(
        self, forward: Function, backward: Function, x: Array, *constants: Array
    ) -> Array:
        if self.tracks_gradient(x):
            return _CustomGradient.apply(x, forward, backward, *constants)
        return forward(x, *constants)


# The compiler cannot look into a custom operator, so it has to store the operator's input.
@torch.library.custom_op("keras_perplexity::materialize", mutates_args=())
def _materialize(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


_materialize.register_fake(lambda x: torch.empty_like(x))


class TorchCompiler(Compiler):
    def call_while_tracing(self, function: Function) -> Function:
        return torch.compiler.assume_constant_result(function)

    def materialize(self, x: Array) -> Array:
        if x.is_cpu and torch.compiler.is_compiling():
            return _materialize(x)
        return x

    def run_entry_point(self, function: Function, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # The compiler cannot trace `np.errstate`.
            return function(*args, **kwargs)
        return super().run_entry_point(function, *args, **kwargs)


backend = TorchBackend()
autodiff = TorchAutodiff()
compiler = TorchCompiler()
