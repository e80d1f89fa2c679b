"""Cuts the scored rows into blocks, wherever they lie in the batch.

Slicing an axis that is sharded over devices would gather it. So the rows are first divided into
groups (several only on JAX with several devices), and a block takes equally many rows from each.
Arrays here have the shape `(groups, rows of a group, ...)`.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import keras

from keras_perplexity._backends import Array, backend, compiler
from keras_perplexity._backends.base import Size
from keras_perplexity._fused.adapters import tile_ops
from keras_perplexity._fused.adapters.base import State
from keras_perplexity._fused.tile_sizes import TileSizes

xp = backend.xp


class Block(NamedTuple):
    """Some rows. A compiled loop fills a block up with unscored ones, which count as zeros."""

    positions: Array
    """For each group, where the block's rows lie in it."""
    scored: Array

    def read(self, x: Array) -> Array:
        """Return the block's rows of `x`, with the groups joined into one axis."""
        rows = self._zero_filler(tile_ops.take_rows(x, self.positions))
        num_rows = math.prod(self.positions.shape)
        return xp.reshape(rows, (num_rows, *_row_shape(x)))

    def add(self, x: Array, rows: Array) -> Array:
        """Add `rows` to those that `read` returns."""
        rows = xp.reshape(rows, (*self.positions.shape, *_row_shape(x)))
        return tile_ops.add_rows(x, self.positions, self._zero_filler(rows))

    def _zero_filler(self, rows: Array) -> Array:
        if not tile_ops.pads_blocks:
            return rows
        new_axes = (None,) * len(_row_shape(rows))
        return xp.where(self.scored[(..., *new_axes)], rows, 0)


def _row_shape(x: Array) -> tuple[int, ...]:
    return tuple(x.shape)[2:]


class ScoredRows:
    """Knows where each group's scored rows lie, and loops over them."""

    def __init__(self, scored: Array, sizes: TileSizes) -> None:
        flags = backend.cast(scored, "int32")
        self._sizes = sizes
        self._scored_first = xp.argsort(-flags)
        self._counts = xp.sum(flags, axis=1)
        self._max_count = xp.amax(self._counts)
        if not tile_ops.pads_blocks:
            self._max_count = int(self._max_count)  # This waits for the device, so do it once.

    def fold(self, body: Callable[[Block, State], State], state: State) -> State:
        """Run `state = body(block, state)` for only as many blocks as hold the scored rows."""

        def step(start: Size, size: int, state: State) -> State:
            return body(self._block(start, size), state)

        large = self._sizes.rows
        if not tile_ops.pads_blocks:
            return fold_ranges(self._max_count, large, step, state)

        # A compiled loop has blocks of one size. So large blocks are followed by small ones, which
        # waste fewer rows. But each block reads the whole weight, so a remainder of at least three
        # quarters of a large block is run as a large block.
        small = self._sizes.tail_rows
        max_waste = large // 4
        group_size = self._scored_first.shape[1]
        rows_done = 0
        # The loop of large blocks is not even compiled if no group can have so many rows.
        if group_size is None or group_size + max_waste >= large:
            num_large = (self._max_count + max_waste) // large
            state = tile_ops.loop(num_large, lambda i, state: step(i * large, large, state), state)
            rows_done = num_large * large
        # This is 0 or less if the large blocks have covered every row.
        num_small = (self._max_count - rows_done + small - 1) // small
        return tile_ops.loop(
            num_small, lambda i, state: step(rows_done + i * small, small, state), state
        )

    def _block(self, start: Size, size: int) -> Block:
        """Return the block of each group's scored rows number `start` to `start + size`."""
        numbers = backend.arange(size, like=self._scored_first)[None] + start
        scored = numbers < self._counts[:, None]
        positions = tile_ops.take_rows(self._scored_first, xp.where(scored, numbers, 0))
        return Block(positions, scored)


def fold_ranges(
    count: int, size: int, body: Callable[[Size, int, State], State], state: State
) -> State:
    """Run `state = body(start, size, state)` for each whole range in `count`, then for the rest."""
    num_whole, rest = divmod(count, size)
    if num_whole:
        state = tile_ops.loop(num_whole, lambda i, state: body(i * size, size, state), state)
    if rest:
        state = body(num_whole * size, rest, state)
    return state


def group_rows(x: Array, token_shape: tuple[Size, ...]) -> Array:
    """Reshape the tokens' axes of `x` to `(groups, rows of a group)`."""
    num_groups = tile_ops.num_shards(token_shape[0]) if token_shape else 1
    group_size = math.prod(token_shape) // num_groups
    return xp.reshape(x, (num_groups, group_size, *x.shape[len(token_shape) :]))


class RowPadding:
    """Spares a compilation for each size in a stream of batches.

    Where sizes may vary, it joins the tokens' axes into one, and pads that to whole blocks.
    """

    def __init__(self, scored: Array, sizes: TileSizes) -> None:
        sizes_may_vary = None in tuple(scored.shape) or backend.is_concrete(scored)
        self._applies = compiler.compiles_each_shape and sizes_may_vary
        self._token_shape = backend.shape(scored)
        self._block_rows = sizes.rows

    def pad(self, x: Array) -> Array:
        """The rows that are added hold zeros, so they are not scored."""
        if not self._applies:
            return x
        num_rows = math.prod(self._token_shape)
        row_shape = tuple(x.shape)[len(self._token_shape) :]
        rows = xp.reshape(x, (num_rows, *row_shape))
        missing_rows = -num_rows % self._block_rows
        return keras.ops.pad(rows, [(0, missing_rows), *[(0, 0) for _ in row_shape]])

    def unpad(self, x: Array | None) -> Array | None:
        if x is None or not self._applies:
            return x
        rows = x[: math.prod(self._token_shape)]
        return xp.reshape(rows, (*self._token_shape, *x.shape[1:]))
