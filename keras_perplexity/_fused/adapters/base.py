"""The tiles' primitives, as NumPy runs them. Each adapter overrides what its framework changes."""

from collections.abc import Callable
from typing import Protocol, TypeVar

import numpy as np

from keras_perplexity._backends import Array, backend
from keras_perplexity._backends.base import Size
from keras_perplexity._fused.contract import NeededGrads, Operands, Targets, TileOutputs

State = TypeVar("State")


class Forward(Protocol):
    def __call__(self, operands: Operands, targets: Targets, with_hidden_grad: bool) -> TileOutputs:
        """Return the losses."""


class Backward(Protocol):
    def __call__(
        self,
        operands: Operands,
        targets: Targets,
        outputs: TileOutputs,
        upstream: Array,
        needed: NeededGrads,
    ) -> Operands:
        """Return the gradients, with None for those that are not needed.

        It may overwrite `outputs.hidden_grad`, and must manage if that is None.
        """


class TileOps:
    """A method that writes does so in place where it can. Its result must be used all the same.

    Attributes:
        arrays_are_mutable: Whether arrays can change, so that one buffer can serve all tiles.
        pads_blocks: Whether loops are compiled. Their blocks then have fixed sizes, and are
            filled up with unscored rows.
    """

    arrays_are_mutable = True
    pads_blocks = False

    def num_shards(self, size: Size) -> int:
        """Into how many equal parts an axis of this size may be split over devices."""
        return 1

    def full(self, shape: tuple[Size, ...], value: float, like: Array) -> Array:
        """Return an array of the dtype and on the device of `like`."""
        return np.full(shape, value, like.dtype)

    def matmul(
        self, a: Array, b: Array, dtype: str, transpose_a: bool = False, transpose_b: bool = False
    ) -> Array:
        """Multiply two matrices of one dtype, and return the product as `dtype`."""
        a = a.T if transpose_a else a
        b = b.T if transpose_b else b
        return backend.cast(a @ b, dtype)

    def add_matmul(
        self,
        total: Array,
        a: Array,
        b: Array,
        dtype: str,
        transpose_a: bool = False,
        transpose_b: bool = False,
    ) -> Array:
        """Add a `matmul` to `total`, whose dtype is `dtype`."""
        total += self.matmul(a, b, dtype, transpose_a, transpose_b)
        return total

    def tanh_in_place(self, x: Array) -> Array:
        if self.arrays_are_mutable:
            return backend.xp.tanh(x, out=x)
        return backend.xp.tanh(x)

    def gather(self, matrix: Array, indices: Array, axis: int) -> Array:
        """Return the matrix's row (axis 0) or column (axis 1) for each index, as a row."""
        if axis == 1:
            matrix = matrix.T
        return matrix[indices]

    def take_rows(self, x: Array, positions: Array) -> Array:
        """Return `x[group, positions[group]]` for each group. Only JAX has more than one."""
        return x[:, positions[0]]

    def add_rows(self, x: Array, positions: Array, rows: Array) -> Array:
        """Add `rows` to what `take_rows` reads."""
        x[0][positions[0]] += rows[0]
        return x

    def set_columns(self, matrix: Array, columns: Array, chosen: Array, values: Array) -> Array:
        """Set `matrix[row, columns[row]] = values[row]` for each chosen row."""
        xp = backend.xp
        num_rows, num_columns = matrix.shape
        if self.arrays_are_mutable:
            old_values = backend.take_along_last_axis(matrix, columns)
            every_row = backend.arange(num_rows, like=matrix)
            matrix[every_row, columns] = xp.where(chosen, values, old_values)
            return matrix
        every_column = backend.arange(num_columns, like=matrix)
        chosen_columns = xp.where(chosen, columns, -1)
        return xp.where(every_column[None] == chosen_columns[:, None], values[:, None], matrix)

    def read_slice(self, x: Array, axis: int, start: Size, size: int) -> Array:
        earlier_axes = (slice(None),) * axis
        return x[(*earlier_axes, slice(start, start + size))]

    def write_slice(self, x: Array, axis: int, start: Size, values: Array) -> Array:
        view = self.read_slice(x, axis, start, values.shape[axis])
        view[...] = values
        return x

    def loop(self, count: Size, body: Callable[[Size, State], State], state: State) -> State:
        """Run `state = body(index, state)` for each index below `count`."""
        for index in range(count):
            state = body(index, state)
        return state

    def differentiable(
        self, forward: Forward, backward: Backward, operands: Operands, targets: Targets
    ) -> TileOutputs:
        """Run `forward`, and have `backward` give the gradients of its losses, once.

        `forward` is asked for `hidden_grad` where that is expected to be needed.
        """
        return forward(operands, targets, with_hidden_grad=False)


tile_ops = TileOps()
