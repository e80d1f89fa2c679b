"""What the package needs from a framework. Each adapter overrides what its framework changes.

The methods here also serve a backend that has no adapter, such as Keras's NumPy backend. That
backend has no tensors and no compiler, so all its work runs in NumPy.
"""

import functools
import os
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

type Array = Any
"""A NumPy array or a tensor of the active backend."""

type Size = Any
"""An int, or a scalar tensor where a size is known only at run time."""

type Function = Callable[..., Any]

XP_NAMES = (
    *("abs", "all", "amax", "any", "argmax", "argsort", "bool", "broadcast_to", "clip"),
    *("concatenate", "exp", "expm1", "floor", "isfinite", "log", "log1p", "maximum", "ones_like"),
    *("reshape", "squeeze", "stack", "sum", "tanh", "where", "zeros_like"),
)
"""All that `Backend.xp` offers. Each has its NumPy name and meaning."""


def make_xp(framework: types.ModuleType, **renamed: Function) -> types.SimpleNamespace:
    """Collect `XP_NAMES` from a framework. `renamed` gives those that it names otherwise."""
    members = {name: renamed.get(name) or getattr(framework, name) for name in XP_NAMES}
    return types.SimpleNamespace(**members)


class Backend:
    """Array primitives.

    Attributes:
        name: The framework's name, as Keras spells it.
        xp: NumPy-like functions of this framework's tensors. The name is the array API's.
    """

    name = "numpy"
    xp: Any = np

    def is_tensor(self, x: object) -> bool:
        """Whether `x` is a tensor of this framework. A NumPy array is none."""
        return False

    def is_concrete(self, x: Array) -> bool:
        """Whether the values of `x` can be read now. Not so in a trace, or on another host."""
        return True

    def is_tracer(self, x: object) -> bool:
        """Whether `x` is one of JAX's tracers, which take no attributes and must not be kept."""
        return False

    def device_type(self, x: Array) -> str:
        """Where a tensor lies: "cpu", "cuda", "gpu" and so on.

        A tensor that may be sharded over several CPU devices gives "multi_cpu".
        """
        return "cpu"

    def is_on_cpu(self, x: Array) -> bool:
        return self.device_type(x) in ("cpu", "multi_cpu")

    def has_dense_rows(self, x: Array) -> bool:
        """Whether a tensor's last axis is contiguous in memory."""
        return True

    def num_threads(self) -> int:
        """How many threads one call may keep busy."""
        return _NUM_CORES

    def unwrap(self, x: Any) -> Any:
        """Turn a variable, or another special form of tensor, into a plain tensor."""
        if isinstance(x, keras.Variable):
            return x.value
        return x

    def gather_parameter(self, x: Any) -> Any:
        """Return a whole weight, where `x` is sharded over ranks that may each have other data."""
        return x

    def read_variable(self, x: Any) -> Any:
        """Return the value that a variable has now. On torch, that still changes with it.

        Anything but a variable is returned as it is.
        """
        return x.value if isinstance(x, keras.Variable) else x

    def to_numpy(self, x: Array) -> np.ndarray:
        """Read a tensor, without a copy where the framework allows."""
        return np.asarray(x)

    def to_tensor(self, x: Array, like: Array = None) -> Array:
        """Convert `x` to a tensor, which keeps its dtype if the device has that.

        On torch it goes to the device of `like`. The other frameworks place it themselves.
        """
        return np.asarray(x)

    def cast(self, x: Array, dtype: str) -> Array:
        return x.astype(dtype, copy=False)

    def exp_in_place(self, x: Array) -> Array:
        """Return `exp(x)`, in the memory of `x` if the framework's tensors can change."""
        return self.xp.exp(x)

    def accurate_sum(self, x: Array, axis: Sequence[int] | int | None) -> Array:
        """Return a sum that stays accurate over millions of terms."""
        return self.xp.sum(x, axis=axis)

    def arange(self, count: Size, like: Array) -> Array:
        """Return the integers below `count`, on the device of `like`."""
        return np.arange(count, dtype="int32")

    def take(self, x: Array, indices: tuple[Array, ...]) -> Array:
        """Index the first axes of `x`, each with one array."""
        return x[indices]

    def take_along_last_axis(self, x: Array, indices: Array) -> Array:
        """Take one value from each row of `x`. `indices` has the shape `x.shape[:-1]`."""
        return x[(*_row_indices(indices.shape), indices)]

    def shape(self, x: Array) -> tuple[Size, ...]:
        """Return the shape, with a tensor for each size that is unknown at trace time."""
        return tuple(x.shape)

    def require_shape(self, x: Array, shape: tuple[Size, ...], message: str) -> Array:
        """Return `x`, after checking at run time the sizes that were unknown at trace time."""
        return x

    def cond(self, condition: Array, if_true: Function, if_false: Function) -> Array:
        """Return the result of one of two functions, as a scalar tensor decides.

        Here both run, because choosing would wait for the device or break torch's graph.
        """
        return self.xp.where(condition, if_true(), if_false())

    def mean_over_replicas(self, total: Array, count: Array) -> Array:
        """Return `total / count` over all replicas, scaled as Keras expects of a mean loss.

        If nothing was counted, the result is 0.
        """
        divisor = self.xp.where(count == 0, self.xp.ones_like(count), count)
        return total / divisor


class Autodiff:
    """Gradient wiring."""

    def tracks_gradient(self, x: Array) -> bool:
        """Whether a gradient may later be asked for with respect to the concrete `x`."""
        return False

    def stop_gradient(self, x: Array) -> Array:
        """Return `x` as a constant. An array that has no gradient anyway is not copied."""
        return x

    def custom_gradient(
        self, forward: Function, backward: Function, x: Array, *constants: Array
    ) -> Array:
        """Return `y = forward(x, *constants)`, with a gradient of our own for `x`.

        That gradient is `backward(upstream, y, x, *constants)`, where `upstream` is the gradient
        with respect to `y`. `backward` may itself be differentiated.
        """
        return forward(x, *constants)

    def count_writes(self, x: Any) -> int | None:
        """Return how often `x` has been changed in place, if the framework counts that."""
        return None

    def checksum(self, x: Any) -> Array | None:
        """Return a small tensor that changes with `x`, if `x` is one that can be overwritten."""
        return None

    def copy_if_trained(self, x: Any) -> Any:
        """Return `x`, or a copy with its gradient if an optimizer may be about to overwrite it."""
        return x

    def visit_primals(self, visit: Function, *tensors: Array) -> None:
        """Call `visit` on the values that these tracers become when they leave `jax.grad`.

        An argument may also be a record of tracers.
        """


class Flagged(NamedTuple):
    """A result, and a scalar flag that an eager caller reads at once."""

    value: Any
    flag: Array


class Compiler:
    """Tracing and compilation.

    Attributes:
        compiles_each_shape: Whether each new shape costs a compilation, so that it pays to pad
            input to a few shapes.
    """

    compiles_each_shape = False

    def with_xla(self, function: Function) -> Function:
        """Have XLA compile `function` on TensorFlow. Only its tensor arguments are traced."""
        return function

    def run_as_one_program(
        self, function: Callable[..., Flagged], static: tuple[Any, ...], *tensors: Any
    ) -> Flagged:
        """Return `function(*static, *tensors)`, compiled if single operations are slow.

        `static` must be hashable. `tensors` may be records of tensors.
        """
        return function(*static, *tensors)

    def register_dataclass(
        self, kind: type, array_fields: Sequence[str], static_fields: Sequence[str]
    ) -> None:
        """Let compiled functions take and return a dataclass that holds tensors."""

    def call_while_tracing(self, function: Function) -> Function:
        """Decorate a function of constants, which a compiler must call and not translate."""
        return function

    def materialize(self, x: Array) -> Array:
        """Return `x`, and make the compiler store it instead of inlining it into its users."""
        return x

    def run_entry_point(self, function: Function, *args: Any, **kwargs: Any) -> Any:
        """Call one of the package's functions from outside code, be that eager or traced.

        Infinity and NaN are valid results in this package, so NumPy must not warn of them.
        """
        with np.errstate(all="ignore"):
            return function(*args, **kwargs)


def _count_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


_NUM_CORES = _count_cores()


@functools.lru_cache(maxsize=16)
def _row_indices(shape: tuple[int, ...]) -> tuple[np.ndarray, ...]:
    """Return an index for each axis. Together they broadcast to every position of `shape`."""
    return np.indices(shape, sparse=True)


backend = Backend()
autodiff = Autodiff()
compiler = Compiler()
