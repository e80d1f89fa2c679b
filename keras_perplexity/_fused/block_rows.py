"""Cuts the scored rows into blocks, wherever they lie in the batch."""

import math
from collections.abc import Callable
from typing import NamedTuple

from keras_perplexity._backends import Array, backend
from keras_perplexity._backends.base import Size
from keras_perplexity._fused.adapters import block_ops

xp = backend.xp

_TAIL_BLOCKS_PER_BLOCK = 4


class Block(NamedTuple):
    """Some rows. If the scored ones do not fill it, the others count as zeros.

    Its methods take arrays that have the tokens' axes in front.
    """

    positions: Array
    """Where each row lies among the flattened tokens."""
    scored: Array
    token_shape: tuple[Size, ...]

    def read(self, x: Array) -> Array:
        """Return the block's rows of `x`."""
        return self._zero_filler(block_ops.take_rows(self._flatten(x), self.positions))

    def add(self, x: Array, rows: Array) -> Array:
        """Add `rows` to those that `read` returns."""
        added = block_ops.add_rows(self._flatten(x), self.positions, self._zero_filler(rows))
        # Restore the shape for each block. If that were done once at the end, XLA would copy `x`.
        return xp.reshape(added, (*self.token_shape, *rows.shape[1:]))

    def _flatten(self, x: Array) -> Array:
        row_shape = tuple(x.shape)[len(self.token_shape) :]
        return xp.reshape(x, (math.prod(self.token_shape), *row_shape))

    def _zero_filler(self, rows: Array) -> Array:
        is_matrix = len(rows.shape) == 2
        return xp.where(self.scored[:, None] if is_matrix else self.scored, rows, 0)


class ScoredRows:
    """Knows where the scored rows lie, and loops over them.

    Attributes:
        max_count: Their number if that can be read now, and else the number of all rows. It is
            None if that too is unknown at trace time.
    """

    def __init__(self, scored: Array) -> None:
        self._token_shape = backend.shape(scored)
        flags = xp.reshape(backend.cast(scored, "int32"), (-1,))
        self._scored_first = xp.argsort(-flags)
        self._count = xp.sum(flags)
        self.max_count = flags.shape[0]
        if backend.is_concrete(self._count):
            self.max_count = int(self._count)  # This waits for the device.

    def fold[State](
        self, block_size: int, body: Callable[[Block, State], State], state: State
    ) -> State:
        """Run `state = body(block, state)` for blocks that hold all the scored rows."""

        def step(start: Size, size: int, state: State) -> State:
            return body(self._block(start, size), state)

        if block_ops.is_compiled:
            return self._fold_in_compiled_loops(block_size, step, state)
        for start in range(0, self.max_count, block_size):
            state = step(start, min(block_size, self.max_count - start), state)
        return state

    def _fold_in_compiled_loops[State](
        self, block_size: int, step: Callable[[Size, int, State], State], state: State
    ) -> State:
        """A compiled loop reads its count at run time, but has blocks of one size.

        So whole blocks are followed by small tail blocks, which waste fewer rows. With blocks of
        1,024 and tails of 256, a remainder of up to 768 rows runs as tails. A larger one would fill
        four tails, and runs faster as one whole block.
        """
        tail_size = math.ceil(block_size / _TAIL_BLOCKS_PER_BLOCK)

        def whole_block(index: Size, state: State) -> State:
            return step(index * block_size, block_size, state)

        max_filler = tail_size - 1
        num_whole = (self._count + max_filler) // block_size
        state = block_ops.loop(num_whole, whole_block, state)
        tail_start = num_whole * block_size

        def tail_block(index: Size, state: State) -> State:
            return step(tail_start + index * tail_size, tail_size, state)

        # This is 0 or less if the whole blocks have covered every row.
        num_tails = (self._count - tail_start + max_filler) // tail_size
        return block_ops.loop(num_tails, tail_block, state)

    def _block(self, start: Size, size: int) -> Block:
        """Return the block of the scored rows number `start` to `start + size`."""
        numbers = backend.arange(size, like=self._scored_first) + start
        scored = numbers < self._count
        positions = block_ops.take_rows(self._scored_first, xp.where(scored, numbers, 0))
        return Block(positions, scored, self._token_shape)
