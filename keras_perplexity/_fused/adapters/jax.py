"""The pass's primitives on JAX. `base.py` says what each method is for."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from keras_perplexity._backends import Array
from keras_perplexity._backends.base import Size
from keras_perplexity._fused.adapters.base import Backward, BlockOps, Forward
from keras_perplexity._fused.contract import NONE_WANTED, HeadLosses, Operands, Targets, Wanted


class JaxBlockOps(BlockOps):
    is_compiled = True

    def matmul(
        self, a: Array, b: Array, dtype: str, transpose_a: bool = False, transpose_b: bool = False
    ) -> Array:
        a_axis = 0 if transpose_a else 1
        b_axis = 1 if transpose_b else 0
        contracted_axes = ((a_axis,), (b_axis,))
        batch_axes = ((), ())
        axes = (contracted_axes, batch_axes)
        return jax.lax.dot_general(a, b, axes, preferred_element_type=dtype)

    def new_buffer(self, num_rows: int, num_columns: int, like: Array) -> None:
        return None

    def matmul_into(self, buffer: None, a: Array, b: Array, transpose_b: bool) -> Array:
        return self.matmul(a, b, a.dtype, transpose_b=transpose_b)

    def zeros(self, shape: tuple[Size, ...], dtype: str, like: Array) -> Array:
        return jax.lax.full_like(like, 0, dtype=dtype, shape=shape)

    def add_rows(self, x: Array, positions: Array, rows: Array) -> Array:
        return x.at[positions].add(rows)

    def loop[State](self, count: Size, body: Callable[[Size, State], State], state: State) -> State:
        # Where XLA can see that a loop runs once, it inlines the body, and then copies the state.
        return jax.lax.fori_loop(0, self.optimization_barrier(count), body, state)

    def optimization_barrier(self, x: Array) -> Array:
        return jax.lax.optimization_barrier(x)

    def read_slice(self, x: Array, axis: int, start: Size, size: int) -> Array:
        return jax.lax.dynamic_slice_in_dim(x, start, size, axis)

    def write_slice(self, x: Array, axis: int, start: Size, values: Array) -> Array:
        return jax.lax.dynamic_update_slice_in_dim(x, values, start, axis)

    def differentiable(
        self, forward: Forward, backward: Backward, operands: Operands, targets: Targets
    ) -> HeadLosses:
        @jax.custom_vjp
        def function(operands: Operands, targets: Targets) -> HeadLosses:
            outputs = forward(operands, targets, tracked=NONE_WANTED)
            return HeadLosses(outputs.losses, outputs.is_top1)

        def forward_rule(marked_operands: Operands, marked_targets: Targets) -> tuple[Any, Any]:
            # JAX marks each array as `perturbed` if its gradient is being taken.
            tracked = Wanted(*(x is not None and x.perturbed for x in marked_operands))
            operands, targets = jax.tree.map(lambda x: x.value, (marked_operands, marked_targets))
            outputs = forward(operands, targets, tracked)
            # JAX passes only trees of arrays on to the backward rule, and `tracked` is no array.
            # A `Partial` is such a tree, and can hold a function with constants bound to it.
            backward_of_tracked = functools.partial(backward, needed=tracked)
            pending_backward = jax.tree_util.Partial(
                backward_of_tracked, operands, targets, outputs.grads
            )
            return HeadLosses(outputs.losses, outputs.is_top1), pending_backward

        def backward_rule(
            pending_backward: Any, upstream: HeadLosses
        ) -> tuple[Operands | None, None]:
            if isinstance(upstream.losses, jax.custom_derivatives.SymbolicZero):
                return None, None
            return pending_backward(upstream.losses), None  # The targets have no gradient.

        function.defvjp(forward_rule, backward_rule, symbolic_zeros=True)
        return function(*_varying_alike((operands, targets)))


def _varying_alike(arrays: Any) -> Any:
    """In `jax.shard_map`, mark each array as varying over all the axes that any of them does.

    A gradient must vary as its operand does. For a replicated weight, JAX then adds the sum over
    the devices.
    """
    all_axes = frozenset().union(*map(_varying_axes, jax.tree.leaves(arrays)))

    def mark(x: Array) -> Array:
        missing_axes = tuple(sorted(all_axes - _varying_axes(x)))
        return jax.lax.pcast(x, missing_axes, to="varying") if missing_axes else x

    return jax.tree.map(mark, arrays)


def _varying_axes(x: Array) -> frozenset[str]:
    return jax.typeof(x).manual_axis_type.varying


block_ops = JaxBlockOps()
