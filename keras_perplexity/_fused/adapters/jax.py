"""The tiles' primitives on JAX. `base.py` says what each method is for."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from keras_perplexity._backends import Array
from keras_perplexity._backends.base import Size
from keras_perplexity._fused.adapters.base import Backward, Forward, State, TileOps
from keras_perplexity._fused.contract import NeededGrads, Operands, Targets, TileOutputs


class _Residuals(NamedTuple):
    """What the forward pass keeps for the backward one."""

    operands: Operands
    targets: Targets
    outputs: TileOutputs


class JaxTileOps(TileOps):
    arrays_are_mutable = False
    pads_blocks = True

    def num_shards(self, size: Size) -> int:
        return math.gcd(size, jax.device_count())

    def full(self, shape: tuple[Size, ...], value: float, like: Array) -> Array:
        return jax.lax.full_like(like, value, shape=shape)

    def matmul(
        self, a: Array, b: Array, dtype: str, transpose_a: bool = False, transpose_b: bool = False
    ) -> Array:
        a_axis = 0 if transpose_a else 1
        b_axis = 1 if transpose_b else 0
        contracted_axes = ((a_axis,), (b_axis,))
        batch_axes = ((), ())
        axes = (contracted_axes, batch_axes)
        return jax.lax.dot_general(a, b, axes, preferred_element_type=dtype)

    def gather(self, matrix: Array, indices: Array, axis: int) -> Array:
        if axis == 0:
            return matrix[indices]
        # To gather whole columns, XLA would first transpose the matrix. So this gathers values.
        every_row = jnp.arange(len(matrix))
        return matrix[every_row[None], indices[:, None]]

    def take_rows(self, x: Array, positions: Array) -> Array:
        return jax.vmap(lambda group, indices: group[indices])(x, positions)

    def add_rows(self, x: Array, positions: Array, rows: Array) -> Array:
        def add_in_group(group: Array, indices: Array, values: Array) -> Array:
            return group.at[indices].add(values)

        return jax.vmap(add_in_group)(x, positions, rows)

    def read_slice(self, x: Array, axis: int, start: Size, size: int) -> Array:
        return jax.lax.dynamic_slice_in_dim(x, start, size, axis)

    def write_slice(self, x: Array, axis: int, start: Size, values: Array) -> Array:
        return jax.lax.dynamic_update_slice_in_dim(x, values, start, axis)

    def loop(self, count: Size, body: Callable[[Size, State], State], state: State) -> State:
        return jax.lax.fori_loop(0, count, body, state)

    def differentiable(
        self, forward: Forward, backward: Backward, operands: Operands, targets: Targets
    ) -> TileOutputs:
        @jax.custom_vjp
        def function(operands: Operands, targets: Targets) -> TileOutputs:
            return forward(operands, targets, with_hidden_grad=False)

        def forward_rule(operands: Operands, targets: Targets) -> tuple[TileOutputs, _Residuals]:
            outputs = forward(operands, targets, with_hidden_grad=True)
            return outputs._replace(hidden_grad=None), _Residuals(operands, targets, outputs)

        def backward_rule(kept: _Residuals, upstream: TileOutputs) -> tuple[Operands, None]:
            # XLA drops the gradients that nothing uses.
            needed = NeededGrads(hidden=True, weight_or_bias=True)
            grads = backward(kept.operands, kept.targets, kept.outputs, upstream.losses, needed)
            return grads, None  # The targets have no gradient.

        function.defvjp(forward_rule, backward_rule)
        return function(operands, targets)


tile_ops = JaxTileOps()
