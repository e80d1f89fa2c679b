"""What the package needs from a framework, with answers for one that has no adapter.

Such a backend (Keras's NumPy backend, for one) is eager, so all its work runs in NumPy.
"""

import contextlib
import os
from collections.abc import Callable
from typing import Any, TypeAlias

import keras
import numpy as np

Array: TypeAlias = Any
"""A NumPy array or a tensor of the active backend."""

_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


class _MaskProbe(keras.layers.Layer):
    """Keras has no getter for masks, but hands a layer the mask of its input."""

    def call(self, x: Array, mask: Array = None) -> Array:
        self.mask = mask
        return x


def probe_mask(x: Array) -> Array | None:
    """Read the Keras mask of an array that takes no attributes."""
    probe = _MaskProbe(name="mask_probe", autocast=False)
    probe.supports_masking = True
    probe(x)
    return probe.mask


class Backend:
    """Adapters override what their framework does differently."""

    xp: Any = np
    """Functions on this backend's tensors, under NumPy's names."""

    compiles_each_shape = False

    sum_dtype: str | None = None
    """The dtype for long sums, if the framework's float32 sums lose accuracy."""

    def is_tensor(self, x: object) -> bool:
        return False

    def is_concrete(self, x: Array) -> bool:
        """Whether `x` can be read now, as opposed to being traced."""
        return True

    def prefers_numpy(self, scores: Array) -> bool:
        """Whether the per-token work for these scores is quicker on the host."""
        return True

    def threads(self) -> int:
        """How many threads one call may keep busy."""
        return _CORES or 1

    def fused(self, function: Callable[..., Any], static: tuple[Any, ...], *tensors: Any) -> Any:
        """Return `function(*static, *tensors)`, as one program if single steps are slow.

        It has three results, and the last is a flag that an eager caller will read.
        """
        return function(*static, *tensors)

    def tracks_gradient(self, x: Array) -> bool:
        """Whether a gradient may be asked for with respect to the concrete `x`."""
        return False

    def stop_gradient(self, x: Array) -> Array:
        return x

    def unwrap(self, x: Any) -> Any:
        """Turn a variable, or another special form of tensor, into a plain one."""
        return x.value if isinstance(x, keras.Variable) else x

    def to_numpy(self, x: Array) -> np.ndarray:
        """Read a tensor, without a copy where the framework allows."""
        return np.asarray(x)

    def to_tensor(self, x: Array, like: Array = None) -> Array:
        """Convert, keeping the dtype, to a tensor that can be combined with `like`."""
        return np.asarray(x)

    def cast(self, x: Array, dtype: str) -> Array:
        return x.astype(dtype)

    def take(self, x: Array, indices: Array) -> Array:
        return x[indices]

    def shape(self, x: Array) -> tuple[Any, ...]:
        """The shape, with a tensor for each size that is unknown at trace time."""
        return tuple(x.shape)

    def require_shape(self, x: Array, shape: tuple[Any, ...], message: str) -> Array:
        """Check at run time the sizes that were unknown at trace time."""
        return x

    def keras_mask(self, x: Array) -> Array | None:
        """The mask that Keras's layers attached to `x`, if any."""
        if not isinstance(x, np.ndarray):
            return getattr(x, "_keras_mask", None)
        return probe_mask(x) if self.xp is np else None

    def carry_mask(self, x: Array) -> None:
        """Keep the Keras mask of `x` for the metrics that will see `x` after a loss."""

    def check_assignable(self, old: Array, new: Array) -> None:
        """Raise if storing `new` in a variable that holds `old` would destroy it."""

    def mean_over_replicas(self, total: Array, count: Array) -> Array:
        """`total / count` over all replicas, scaled as Keras expects of a mean loss."""
        return total / self.xp.where(count == 0, self.xp.ones_like(count), count)

    def inference(self, model: object) -> contextlib.AbstractContextManager[Any]:
        """A scope in which `model` is in inference mode and no gradients are recorded."""
        return contextlib.nullcontext()

    def model_input(self, ids: np.ndarray, model: Callable[..., Any]) -> Array:
        return self.to_tensor(ids)

    def predictor(self, model: keras.Model, eager: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Compile `eager`, the model's inference call. The output stays on its device."""
        return eager

    def run(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call a public function. Infinity and NaN are results here, not accidents."""
        with np.errstate(all="ignore"):
            return function(*args, **kwargs)


backend = Backend()
