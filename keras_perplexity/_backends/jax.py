"""The JAX adapter."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import keras
from jax.sharding import NamedSharding, PartitionSpec

from keras_perplexity._backends.base import Array, Backend, Function, make_xp


@functools.lru_cache(maxsize=32)
def _jit(function: Function, static: tuple[Any, ...], home: Any, mesh: Any, _: Any) -> Function:
    """A function for each set of shapes, so that dropping it frees the compiled program."""
    function = functools.partial(function, *static)
    if mesh is not None:  # With explicit axes, each gather would have to state its sharding.
        whole, axes = NamedSharding(mesh, PartitionSpec()), mesh.explicit_axes
        function = jax.sharding.auto_axes(function, axes=axes, out_sharding=whole)
    return jax.jit(function, out_shardings=(None, None, home))


_copy = jax.jit(lambda x: x)


class JaxBackend(Backend):
    name = "jax"
    xp = make_xp(jnp)
    compiles_each_shape = True
    cond = staticmethod(jax.lax.cond)

    def is_tensor(self, x: object) -> bool:
        return isinstance(x, jax.Array)

    def is_concrete(self, x: Array) -> bool:
        if self.is_tracer(x):
            return False
        return not self.is_tensor(x) or x.is_fully_addressable or x.is_fully_replicated

    def is_tracer(self, x: Any) -> bool:
        return isinstance(x, jax.core.Tracer)

    def device(self, x: Array) -> str:
        first, *others = jax.devices() if self.is_tracer(x) else x.devices()
        return "cpus" if first.platform == "cpu" and others else first.platform

    def to_tensor(self, x: Array, like: Array = None) -> Array:
        if self.is_tensor(x):
            return x
        # For states and results a compiled copy is quicker, and their shapes are few.
        return _copy(x) if x.size <= 10 and x.ndim <= 2 else jax.device_put(x)

    def arange(self, count: Any, like: Array) -> Array:
        return jnp.arange(count, dtype="int32")

    def take(self, x: Array, indices: tuple[Array, ...]) -> Array:
        # On a CPU, XLA stores computed bfloat16 values whole before it gathers rows of them.
        widen = x.dtype == "bfloat16" and self.is_tracer(x) and self.device(x) == "cpu"
        return (x.astype("float32") if widen else x)[indices].astype(x.dtype)

    def pick(self, x: Array, columns: Array) -> Array:
        return jnp.take_along_axis(x, columns[..., None], -1, mode="promise_in_bounds")[..., 0]

    def shards(self, size: Any) -> int:
        return math.gcd(size, jax.device_count())

    def full(self, shape: tuple[Any, ...], value: float, like: Array) -> Array:
        return jax.lax.full_like(like, value, shape=shape)

    def matmul(self, a: Array, b: Array, transpose_a: bool, transpose_b: bool, dtype: str) -> Array:
        axes: Any = ([0 if transpose_a else 1], [1 if transpose_b else 0]), ([], [])
        return jax.lax.dot_general(a, b, axes, preferred_element_type=dtype)

    def gather(self, matrix: Array, indices: Array, axis: int) -> Array:
        # To gather whole columns, XLA would first transpose the matrix.
        return matrix[jnp.arange(len(matrix))[None], indices[:, None]] if axis else matrix[indices]

    def take_rows(self, x: Array, places: Array) -> Array:
        return jax.vmap(lambda rows, i: rows[i])(x, places)

    def add_rows(self, x: Array, places: Array, rows: Array) -> Array:
        return jax.vmap(lambda x, i, rows: x.at[i].add(rows))(x, places, rows)

    def slice(self, x: Array, axis: int, start: Any, size: int) -> Array:
        return jax.lax.dynamic_slice_in_dim(x, start, size, axis)

    def update(self, x: Array, axis: int, start: Any, part: Array) -> Array:
        return jax.lax.dynamic_update_slice_in_dim(x, part, start, axis)

    def loop(self, count: Any, body: Function, state: Any) -> Any:
        return jax.lax.fori_loop(0, count, body, state)

    def with_gradient(self, forward: Function, backward: Function, x: Array, *rest: Array) -> Array:
        function = jax.custom_jvp(lambda *args: forward(*args))

        @function.defjvp
        def _(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
            y = function(*primals)
            transposed = jax.linear_transpose(lambda upstream: backward(upstream, y, *primals), y)
            return y, transposed(tangents[0].astype(y.dtype))[0]

        return function(x, *rest)

    def with_gradients(
        self, forward: Function, backward: Function, fixed: tuple[Array, ...], inputs: Any
    ) -> list[Array]:
        function = jax.custom_vjp(lambda fixed, inputs: forward(False, *fixed, *inputs))

        def keep(fixed: Any, inputs: Any) -> Any:
            ys = forward(True, *fixed, *inputs)
            return ys[:-1], (ys, fixed, inputs)

        def gradients(kept: Any, upstream: list[Array]) -> Any:
            ys, fixed, inputs = kept  # XLA drops the gradients that nothing uses.
            return None, tuple(backward((True,) * len(inputs), upstream[0], ys, *fixed, *inputs))

        function.defvjp(keep, gradients)
        return function(fixed, inputs)

    def on_primal(self, visit: Function, *tensors: Array) -> None:
        function = jax.custom_jvp(lambda *tensors: tensors[0])

        @function.defjvp
        def _(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
            visit(*primals)
            return primals[0], tangents[0]

        function(*tensors)

    def as_one_program(self, function: Function, static: tuple[Any, ...], *tensors: Any) -> Any:
        leaves, home = jax.tree.leaves(tensors), None
        if not any(map(self.is_tracer, leaves)):
            device, *others = set().union(*(x.devices() for x in leaves))
            if device.platform == "gpu" and not others:  # Saves a slow transfer of the flag.
                home = jax.sharding.SingleDeviceSharding(device, memory_kind="pinned_host")
        meshes = (jax.typeof(x).sharding.mesh for x in leaves)
        mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
        return _jit(function, static, home, mesh, tuple(x.shape for x in leaves))(*tensors)

    def register(self, kind: type, flatten: Function, unflatten: Function) -> None:
        jax.tree_util.register_pytree_node(kind, flatten, unflatten)

    def predictor(self, function: Function, variables: list[keras.Variable]) -> Function:
        @jax.jit
        def compiled(values: list[Array], inputs: Any) -> Any:
            with keras.StatelessScope(list(zip(variables, values, strict=True))) as scope:
                before = [scope.get_current_value(variable) for variable in variables]
                output = function(inputs)
            after = map(scope.get_current_value, variables)
            return output, {i: x for i, x in enumerate(after) if x is not before[i]}

        def call(state: dict[int, Array], inputs: Any) -> Any:
            # Seeds move on as in an eager call, or dropout that is left on would not show.
            output, changed = compiled(
                [state.get(i, v.value) for i, v in enumerate(variables)], inputs
            )
            state.update(changed)
            return output

        return call


backend = JaxBackend()
