"""The PyTorch adapter."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import torch

from keras_perplexity._backends.portable import Array, Backend


class TorchBackend(Backend):
    xp = torch

    def is_tensor(self, x: object) -> bool:
        return isinstance(x, torch.Tensor)

    def is_concrete(self, x: Array) -> bool:
        if torch.compiler.is_compiling():
            return False
        if not self.is_tensor(x):
            return True
        return not (x.is_meta or (x.is_cuda and torch.cuda.is_current_stream_capturing()))

    def prefers_numpy(self, scores: Array) -> bool:
        if not self.is_tensor(scores) or scores.is_cpu:
            return True
        # A few small transfers cost less than fifty launches, unless the kernel hides those.
        return scores.numel() <= min(2**25, 2**14 * scores.shape[-1])

    def threads(self) -> int:
        return torch.get_num_threads()

    def tracks_gradient(self, x: Array) -> bool:
        return self.is_tensor(x) and x.requires_grad and torch.is_grad_enabled()

    def stop_gradient(self, x: Array) -> Array:
        return x.detach() if self.is_tensor(x) and x.requires_grad else x

    def unwrap(self, x: Any) -> Any:
        x = super().unwrap(x)
        if torch.compiler.is_compiling():
            return x if self.is_tensor(x) else torch.as_tensor(x)
        return x.full_tensor() if hasattr(x, "full_tensor") else x  # A DTensor.

    def to_numpy(self, x: Array) -> np.ndarray:
        if x.dtype == torch.bfloat16:
            return x.detach().view(torch.int16).numpy(force=True).view("bfloat16")
        return x.numpy(force=True)

    def to_tensor(self, x: Array, like: Array = None) -> Array:
        if not self.is_tensor(x):
            if not self.is_tensor(like):
                return keras.ops.convert_to_tensor(x, x.dtype.name)
            x = torch.as_tensor(x) if torch.compiler.is_compiling() else _from_numpy(x)
        return x.to(like.device) if self.is_tensor(like) else x

    def cast(self, x: Array, dtype: str) -> Array:
        return x.to(getattr(torch, dtype))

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

    def model_input(self, ids: np.ndarray, model: Callable[..., Any]) -> Array:
        is_module = isinstance(model, torch.nn.Module) and not isinstance(model, keras.Layer)
        weight = next(model.parameters(), None) if is_module else None  # type: ignore[attr-defined]
        return self.to_tensor(ids.astype("int64"), like=weight)

    def run(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        return super().run(function, *args, **kwargs)


def _from_numpy(x: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(x if x.flags.carray else np.array(x, order="C"))


backend = TorchBackend()
