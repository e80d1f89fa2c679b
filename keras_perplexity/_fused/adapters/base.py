"""The pass's primitives, as NumPy runs them. Each adapter overrides what its framework changes."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from keras_perplexity._backends import Array, backend
from keras_perplexity._backends.base import Size
from keras_perplexity._fused.contract import (
    NONE_WANTED,
    HeadLosses,
    Operands,
    PassOutputs,
    Targets,
    Wanted,
)


class Forward(Protocol):
    def __call__(self, operands: Operands, targets: Targets, tracked: Wanted) -> PassOutputs:
        """Return the losses, and early gradients for some of the operands that are tracked."""


class Backward(Protocol):
    def __call__(
        self,
        operands: Operands,
        targets: Targets,
        early_grads: Operands,
        upstream: Array,
        needed: Wanted,
    ) -> Operands:
        """Return at least the needed gradients.

        `early_grads` are those of `Forward`. Any of them may be None, and they may be overwritten.
        """


class BlockOps:
    """A method that writes does so in place where it can. Its result must be used all the same.

    Attributes:
        is_compiled: Whether XLA compiles the pass. If not, it runs operation by operation, on
            arrays that can change.
    """

    is_compiled = False

    # Matmuls.

    def has_16_bit_matmul(self, x: Array, dtype: str) -> bool:
        """Whether the device of `x` has a fast matmul from this 16-bit dtype to float32.

        Most CPUs multiply 16-bit floats many times slower than 32-bit ones.
        """
        return not backend.is_on_cpu(x)

    def autocast_dtype(self, x: Array) -> str | None:
        """Return the dtype to which the framework would now cast `x` for a matmul, if any."""
        return None

    def matmul(
        self, a: Array, b: Array, dtype: str, transpose_a: bool = False, transpose_b: bool = False
    ) -> Array:
        """Multiply two matrices of one dtype. The result is rounded only once, to `dtype`."""
        a = a.T if transpose_a else a
        b = b.T if transpose_b else b
        return backend.cast(a @ b, dtype)

    def add_matmul(self, total: Array, a: Array, b: Array) -> Array:
        """Add `a.T @ b` to `total`."""
        total += self.matmul(a, b, total.dtype, transpose_a=True)
        return total

    def new_buffer(self, num_rows: int, num_columns: int, like: Array) -> Array | None:
        """Return contiguous memory of at least this shape, or None if XLA manages the memory."""
        return np.empty((num_rows, num_columns), like.dtype)

    def matmul_into(self, buffer: Array | None, a: Array, b: Array, transpose_b: bool) -> Array:
        """Return the product in the operands' dtype, in the buffer's first rows and columns."""
        return np.matmul(a, b.T if transpose_b else b, out=buffer[: len(a)])  # type: ignore[index]

    # Other operations.

    def zeros(self, shape: tuple[Size, ...], dtype: str, like: Array) -> Array:
        """Return zeros on the device of `like`."""
        return np.zeros(shape, dtype)

    def contiguous(self, x: Array) -> Array:
        """Return `x` in one piece of memory, so that it can be reshaped without a copy."""
        return np.ascontiguousarray(x) if isinstance(x, np.ndarray) else x

    def scale(self, x: Array, factor: Array, dtype: str) -> Array:
        """Return `x * factor` as `dtype`."""
        return backend.cast(x * factor, dtype)

    def take_rows(self, x: Array, positions: Array) -> Array:
        return x[positions]

    def add_rows(self, x: Array, positions: Array, rows: Array) -> Array:
        """Add `rows` to what `take_rows` reads."""
        np.add.at(x, positions, rows)
        return x

    # For compiled passes only.

    def loop[State](self, count: Size, body: Callable[[Size, State], State], state: State) -> State:
        """Run `state = body(index, state)` for each index below `count`."""
        raise NotImplementedError

    def optimization_barrier(self, x: Array) -> Array:
        """Return `x`, and keep XLA from merging the operations before it with those after."""
        raise NotImplementedError

    def read_slice(self, x: Array, axis: int, start: Size, size: int) -> Array:
        raise NotImplementedError

    def write_slice(self, x: Array, axis: int, start: Size, values: Array) -> Array:
        raise NotImplementedError

    # Gradients.

    def differentiable(
        self, forward: Forward, backward: Backward, operands: Operands, targets: Targets
    ) -> HeadLosses:
        """Run `forward`, and have `backward` give the first derivatives of its losses."""
        outputs = forward(operands, targets, tracked=NONE_WANTED)
        return HeadLosses(outputs.losses, outputs.is_top1)


block_ops = BlockOps()
