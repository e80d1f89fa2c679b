"""The adapters for JAX. `base.py` says what each method is for."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from keras_perplexity._backends.base import (
    Array,
    Autodiff,
    Backend,
    Compiler,
    Flagged,
    Function,
    Size,
    make_xp,
)

# A compiled copy is quicker than `device_put`, but compiles for each shape. So it serves only
# arrays as small as a metric's state or result, which have few shapes.
_compiled_copy = jax.jit(lambda x: x)
_MAX_SIZE_TO_COPY = 10  # A state has a high and a low part for each of five sums.
_MAX_RANK_TO_COPY = 2


class JaxBackend(Backend):
    name = "jax"
    xp = make_xp(jnp)

    def is_tensor(self, x: object) -> bool:
        # The second test is slow, and a small update asks this of many NumPy arrays.
        return type(x) is not np.ndarray and isinstance(x, jax.Array)

    def is_concrete(self, x: Array) -> bool:
        if self.is_tracer(x):
            return False
        if not self.is_tensor(x):
            return True
        # An array with shards on other hosts cannot be read here.
        return x.is_fully_addressable or x.is_fully_replicated

    def is_tracer(self, x: object) -> bool:
        return isinstance(x, jax.core.Tracer)

    def device_type(self, x: Array) -> str:
        # A tracer has no devices yet, and may end up on any of them.
        devices = jax.devices() if self.is_tracer(x) else list(x.devices())
        platform = self._platform_of_mesh(x) or devices[0].platform
        if platform == "cpu" and len(devices) > 1:
            return "multi_cpu"
        return platform

    def _platform_of_mesh(self, x: Array) -> str | None:
        """A tracer's mesh may know its platform, as when compiling for another machine."""
        if not self.is_tracer(x):
            return None
        device = jax.typeof(x).sharding.mesh.abstract_device
        return None if device is None else device.platform

    def to_tensor(self, x: Array, like: Array = None) -> Array:
        if self.is_tensor(x):
            return x
        if x.size <= _MAX_SIZE_TO_COPY and x.ndim <= _MAX_RANK_TO_COPY:
            return _compiled_copy(x)
        return jax.device_put(x)

    def arange(self, count: Size, like: Array) -> Array:
        return jnp.arange(count, dtype="int32")

    def take(self, x: Array, indices: tuple[Array, ...]) -> Array:
        # On a CPU, XLA stores computed bfloat16 values whole before it gathers from them. It
        # does not do that for float32.
        if x.dtype == "bfloat16" and self.is_tracer(x) and self.device_type(x) == "cpu":
            return x.astype("float32")[indices].astype(x.dtype)
        return x[indices]

    def take_along_last_axis(self, x: Array, indices: Array) -> Array:
        taken = jnp.take_along_axis(x, indices[..., None], axis=-1, mode="promise_in_bounds")
        return taken[..., 0]

    def cond(self, condition: Array, if_true: Function, if_false: Function) -> Array:
        return jax.lax.cond(condition, if_true, if_false)


class JaxAutodiff(Autodiff):
    def stop_gradient(self, x: Array) -> Array:
        if backend.is_tracer(x):
            return jax.lax.stop_gradient(x)
        return x

    def custom_gradient(
        self, forward: Function, backward: Function, x: Array, *constants: Array
    ) -> Array:
        # A `custom_vjp` would rule out forward mode, and so `jax.hessian`. `backward` is linear
        # in `upstream`, so its transpose is the rule for forward mode.
        @jax.custom_jvp
        def function(*primals: Array) -> Array:
            return forward(*primals)

        @function.defjvp
        def _(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
            y = function(*primals)
            push_forward = jax.linear_transpose(lambda upstream: backward(upstream, y, *primals), y)
            x_tangent, *_ = tangents
            (y_tangent,) = push_forward(x_tangent.astype(y.dtype))
            return y, y_tangent

        return function(x, *constants)

    def visit_primals(self, visit: Function, *tensors: Array) -> None:
        # JAX shows primal values only to a differentiation rule. So the tensors pass through a
        # function that has one, and whose result is not used.
        @jax.custom_jvp
        def first(*tensors: Array) -> Array:
            return tensors[0]

        @first.defjvp
        def _(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
            visit(*primals)
            return primals[0], tangents[0]

        first(*tensors)


class JaxCompiler(Compiler):
    compiles_each_shape = True

    def run_as_one_program(
        self, function: Callable[..., Flagged], static: tuple[Any, ...], *tensors: Any
    ) -> Flagged:
        leaves = jax.tree.leaves(tensors)
        shapes = tuple(x.shape for x in leaves)
        program = _jit(function, static, _flag_sharding(leaves), _explicit_mesh(leaves), shapes)
        return program(*tensors)

    def register_dataclass(
        self, kind: type, array_fields: Sequence[str], static_fields: Sequence[str]
    ) -> None:
        jax.tree_util.register_dataclass(kind, array_fields, static_fields)


def _flag_sharding(tensors: list[Array]) -> Sharding | None:
    """Reading a flag from a GPU is slow, so a program on one GPU writes it to the host's memory."""
    if any(map(backend.is_tracer, tensors)):
        return None
    device, *other_devices = set().union(*(x.devices() for x in tensors))
    if device.platform != "gpu" or other_devices:
        return None
    if hasattr(jax.sharding, "make_single_device_sharding"):  # Newer releases deprecate the class.
        return jax.sharding.make_single_device_sharding(device, memory_kind="pinned_host")
    return jax.sharding.SingleDeviceSharding(device, memory_kind="pinned_host")


def _explicit_mesh(tensors: list[Array]) -> jax.sharding.AbstractMesh | None:
    """Return the mesh of these tensors, if it has explicit axes."""
    for x in tensors:
        mesh = jax.typeof(x).sharding.mesh
        if mesh.explicit_axes:
            return mesh
    return None


@functools.lru_cache(maxsize=32)
def _jit(
    function: Callable[..., Flagged],
    static: tuple[Any, ...],
    flag_sharding: Sharding | None,
    explicit_mesh: jax.sharding.AbstractMesh | None,
    shapes: tuple[tuple[int, ...], ...],
) -> Callable[..., Flagged]:
    """Return `function` under `jax.jit`.

    A jitted function keeps a program for every shape that it has met. `shapes` is only part of
    the cache's key: each entry then holds one program, which is freed when the entry is dropped.
    """
    function = functools.partial(function, *static)
    if explicit_mesh is not None:
        # With explicit axes, each gather would have to state the sharding of its result.
        replicated = NamedSharding(explicit_mesh, PartitionSpec())
        function = jax.sharding.auto_axes(
            function, axes=explicit_mesh.explicit_axes, out_sharding=replicated
        )
    return jax.jit(function, out_shardings=Flagged(value=None, flag=flag_sharding))


backend = JaxBackend()
autodiff = JaxAutodiff()
compiler = JaxCompiler()
