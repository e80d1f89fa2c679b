"""What the package needs from a framework, with answers for one that has no adapter.

Such a backend (Keras's NumPy backend, for one) is eager, so all its work runs in NumPy.
"""

import contextlib
import functools
import os
import types
from collections.abc import Callable
from typing import Any, TypeAlias

import keras
import numpy as np

Array: TypeAlias = Any
"""A NumPy array or a tensor of the active backend."""
Function: TypeAlias = Callable[..., Any]

XP = (
    *("abs", "all", "amax", "any", "argmax", "argsort", "bool", "broadcast_to", "clip"),
    *("concatenate", "exp", "expm1", "floor", "isfinite", "log", "log1p", "maximum", "ones_like"),
    *("reshape", "squeeze", "stack", "sum", "tanh", "where", "zeros_like"),
)
"""All that `xp` offers. Each has its NumPy name and meaning."""

_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
_every_row = functools.lru_cache(16)(lambda shape: np.indices(shape, sparse=True))


def make_xp(module: Any, **renamed: Any) -> Any:
    return types.SimpleNamespace(**{n: renamed.get(n) or getattr(module, n) for n in XP})


class Backend:
    """Adapters override what their framework does differently."""

    name = "numpy"
    xp: Any = np
    compiles_each_shape = False

    def is_tensor(self, x: object) -> bool:
        return False

    def is_concrete(self, x: Array) -> bool:
        """Whether `x` can be read now, as opposed to being traced."""
        return True

    def is_tracer(self, x: Any) -> bool:
        """Whether `x` is one of JAX's tracers, which take no attributes and must not be kept."""
        return False

    def device(self, x: Array) -> str:
        """Where a tensor lies: "cpu", "cpus" if it may be spread over several, "cuda", ..."""
        return "cpu"

    def strides(self, x: Array) -> tuple[int, ...]:
        """A tensor's steps in memory, in values. The last is all that a dense one need give."""
        return (1,)

    def threads(self) -> int:
        """How many threads one call may keep busy."""
        return _CORES or 1

    def unwrap(self, x: Any) -> Any:
        """Turn a variable, or another special form of tensor, into a plain one."""
        return x.value if isinstance(x, keras.Variable) else x

    def to_numpy(self, x: Array) -> np.ndarray:
        """Read a tensor, without a copy where the framework allows."""
        return np.asarray(x)

    def to_tensor(self, x: Array, like: Array = None) -> Array:
        """Convert to a tensor that can be combined with `like`, in its dtype if the device can."""
        return np.asarray(x)

    def cast(self, x: Array, dtype: str) -> Array:
        return x.astype(dtype, copy=False)

    def long_sum(self, x: Array, axis: Any) -> Array:
        """A sum that stays accurate over millions of terms."""
        return self.xp.sum(x, axis=axis)

    def arange(self, count: Any, like: Array) -> Array:
        return np.arange(count, dtype="int32")

    def take(self, x: Array, indices: tuple[Array, ...]) -> Array:
        """Index the first axes, each with one array."""
        return x[indices]

    def pick(self, x: Array, columns: Array) -> Array:
        """One value from each row, which is the last axis."""
        return x[(*_every_row(columns.shape), columns)]

    def shape(self, x: Array) -> tuple[Any, ...]:
        """The shape, with a tensor for each size that is unknown at trace time."""
        return tuple(x.shape)

    def require_shape(self, x: Array, shape: tuple[Any, ...], message: str) -> Array:
        """Check at run time the sizes that were unknown at trace time."""
        return x

    def cond(self, condition: Array, then: Function, otherwise: Function) -> Any:
        """Both branches run where a choice would wait for a device, or end a traced graph."""
        return self.xp.where(condition, then(), otherwise())

    def mean_over_replicas(self, total: Array, count: Array) -> Array:
        """`total / count` over all replicas, scaled as Keras expects of a mean loss."""
        return total / self.xp.where(count == 0, self.xp.ones_like(count), count)

    # Tiles.

    def shards(self, size: Any) -> int:
        """Into how many equal parts an axis of this size may be split over devices."""
        return 1

    def full(self, shape: tuple[Any, ...], value: float, like: Array) -> Array:
        return np.full(shape, value, like.dtype)

    def matmul(self, a: Array, b: Array, transpose_a: bool, transpose_b: bool, dtype: str) -> Array:
        """The product of two matrices of one dtype, as `dtype`."""
        return self.cast((a.T if transpose_a else a) @ (b.T if transpose_b else b), dtype)

    def add_product(self, x: Array, *product: Any) -> Array:
        """`x + matmul(*product)`, in place where the framework can."""
        return x + self.matmul(*product)

    def exp_in_place(self, x: Array) -> Array:
        """The result must be used: some frameworks' tensors cannot change."""
        return self.xp.exp(x)

    def tanh_in_place(self, x: Array) -> Array:
        return self.xp.tanh(x)

    def gather(self, matrix: Array, indices: Array, axis: int) -> Array:
        """The row or column for each index, as a row."""
        return (matrix.T if axis else matrix)[indices]

    def take_rows(self, x: Array, places: Array) -> Array:
        """Index the second axis, separately for each index of the first."""
        return x[0][places[0]][None]  # Only JAX has several.

    def add_rows(self, x: Array, places: Array, rows: Array) -> Array:
        """Add to what `take_rows` reads, in place where the framework can."""
        x[0][places[0]] += rows[0]
        return x

    def put(self, x: Array, columns: Array, chosen: Array, values: Array) -> Array:
        """Set one value in each chosen row of a matrix, in place where the framework can."""
        if self.compiles_each_shape:
            there = self.arange(x.shape[1], x)[None] == self.xp.where(chosen, columns, -1)[:, None]
            return self.xp.where(there, values[:, None], x)
        x[self.arange(len(x), x), columns] = self.xp.where(chosen, values, self.pick(x, columns))
        return x

    def slice(self, x: Array, axis: int, start: Any, size: int) -> Array:
        return x[(*[slice(None)] * axis, slice(start, start + size))]

    def update(self, x: Array, axis: int, start: Any, part: Array) -> Array:
        """Overwrite a slice, in place where the framework can."""
        self.slice(x, axis, start, part.shape[axis])[...] = part
        return x

    def loop(self, count: Any, body: Function, state: Any) -> Any:
        """Fold `body(i, state)`, a number of times that may be known only at run time."""
        for i in range(count):
            state = body(i, state)
        return state

    # Gradients.

    def tracks_gradient(self, x: Array) -> bool:
        """Whether a gradient may be asked for with respect to the concrete `x`."""
        return False

    def stop_gradient(self, x: Array) -> Array:
        constant = not self.is_tensor(x) or (self.is_concrete(x) and not self.tracks_gradient(x))
        return x if constant else keras.ops.stop_gradient(x)

    def with_gradient(self, forward: Function, backward: Function, x: Array, *rest: Array) -> Array:
        """Return `y = forward(x, *rest)`, with `backward(upstream, y, x, *rest)` as its gradient.

        `backward` may itself be differentiated.
        """
        return forward(x, *rest)

    def with_gradients(
        self, forward: Function, backward: Function, fixed: tuple[Array, ...], inputs: Any
    ) -> list[Array]:
        """Return `ys = forward(ahead, *fixed, *inputs)`, of which the first has gradients.

        They are `backward(needed, upstream, ys, *fixed, *inputs)`, with a flag in `needed` for
        each input. `ahead` says whether the first input's is expected to be asked for. If so,
        `ys` ends in one more array. `backward` may overwrite that, and must manage without it.
        """
        return forward(False, *fixed, *inputs)

    def on_primal(self, visit: Function, *tensors: Array) -> None:
        """Call `visit` on what the tensors become on leaving a differentiated function."""

    # Compilers.

    def compiled(self, function: Function) -> Function:
        """`function` under XLA, if it would not be so anyway. Only tensors are traced."""
        return function

    def as_one_program(self, function: Function, static: tuple[Any, ...], *tensors: Any) -> Any:
        """Return `function(*static, *tensors)`, compiled if single steps are slow.

        It has three results, and the last is a flag that an eager caller will read.
        """
        return function(*static, *tensors)

    def register(self, kind: type, flatten: Function, unflatten: Function) -> None:
        """Let compiled functions take a class that holds tensors."""

    def outside_trace(self, function: Function) -> Function:
        """Decorate a function of constants, which a compiler must call and not translate."""
        return function

    def stored(self, x: Array) -> Array:
        """`x`, which the compiler must compute once, before it is used."""
        return x

    def run(self, function: Function, *args: Any, **kwargs: Any) -> Any:
        """Call a public function. Infinity and NaN are results here, not accidents."""
        with np.errstate(all="ignore"):
            return function(*args, **kwargs)

    # Users' models.

    def inference(self, model: object) -> contextlib.AbstractContextManager[Any]:
        """A scope in which `model` is in inference mode and no gradients are recorded."""
        return contextlib.nullcontext()

    def model_input(self, ids: np.ndarray, model: Function) -> Array:
        return self.to_tensor(ids)

    def predictor(self, function: Function, variables: list[keras.Variable]) -> Function:
        """Compile a call that reads `variables`, into a function of a state and the inputs.

        The state is a dict that starts empty for each run. The output stays on its device.
        """
        return lambda state, inputs: function(inputs)


backend = Backend()
