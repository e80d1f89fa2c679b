"""Moves the scored rows to the front for `tiles`, and its results back."""

import math
from typing import NamedTuple

from keras_perplexity._backends import Array, backend

xp = backend.xp

# Rows in a block, rows in the blocks of the remainder, and classes in a tile. A CPU's tile
# stays in its cache. An accelerator's must be large enough to hide the cost of a launch.
_CPU_TILE = 1024, 128, 512 if backend.compiles_each_shape else 1024
_ACCELERATOR_TILE = 2048, 256, 4096


class Layout(NamedTuple):
    on_cpu: bool
    groups: int

    @property
    def tile(self) -> tuple[int, int, int]:
        return _CPU_TILE if self.on_cpu else _ACCELERATOR_TILE


class Rows:
    """The order that brings scored rows to the front of each group.

    Attributes:
        count: The most scored rows in a group.
        places: For each group in turn, where its scored rows are, and then -1.
    """

    def __init__(self, scored: Array) -> None:
        self._shape, self._scored = backend.shape(scored), scored
        self._groups = backend.shards(self._shape[0]) if self._shape else 1
        self.layout = Layout(backend.device(scored).startswith("cpu"), self._groups)
        self._length = math.prod(self._shape) // self._groups
        # No loop reads past the scored rows. But if one block were all there is, XLA would move
        # its product out of the loop, and always compute it.
        block, small, _ = self.layout.tile
        self._size = (abs(self._length - 1) // block + 1) * block + small
        # Where TensorFlow would compile for each size of a stream, the rows are padded too.
        varies = None in tuple(scored.shape) or backend.is_concrete(scored)
        self._padded = backend.compiles_each_shape and varies
        flags = self.grouped(backend.cast(scored, "int32"))
        self._order, counts = xp.argsort(-flags), xp.sum(flags, axis=1)
        self.count = xp.amax(counts)
        if not backend.compiles_each_shape:
            self.count = self._size = int(self.count)
        ranks = backend.arange(self._size, scored)[None] + xp.zeros_like(counts)[:, None]
        places = backend.take_rows(self._order, xp.where(ranks < self._length, ranks, 0))
        self.places = xp.reshape(xp.where(ranks < counts[:, None], places, -1), (-1,))

    def grouped(self, x: Array) -> Array:
        """Join the axes of tokens into (groups, rows of a group)."""
        rest = tuple(x.shape[len(self._shape) :])
        x = xp.reshape(x, (self._groups, self._length, *rest))
        if not self._padded:
            return x
        return xp.concatenate([x, backend.full((1, self._size - self._length, *rest), 0, x)], 1)

    def gather(self, x: Array) -> Array:
        return take(self.grouped(x), self.places)

    def scatter(self, rows: Array) -> Array:
        """Undo `gather`, with zeros for the rows that are not scored."""
        shape = (*self._shape, *rows.shape[1:])
        if rows.shape[0] == 0:
            return backend.full(shape, 0, rows)
        rows = xp.reshape(rows, (self._groups, self._size, *rows.shape[1:]))
        ranks = xp.clip(xp.argsort(self._order)[:, : self._length], 0, self._size - 1)
        return _keep(self._scored, xp.reshape(backend.take_rows(rows, ranks), shape))


def take(grouped: Array, places: Array) -> Array:
    """Return rows, and zeros for a place of -1: whatever unscored rows hold must not be read."""
    shape = grouped.shape[0], backend.shape(places)[0] // grouped.shape[0]
    rows = backend.take_rows(grouped, xp.reshape(xp.where(places < 0, 0, places), shape))
    rows = xp.reshape(rows, (backend.shape(places)[0], *grouped.shape[2:]))
    return _keep(places >= 0, rows) if backend.compiles_each_shape else rows


def _keep(rows: Array, x: Array) -> Array:
    return xp.where(rows[(..., *[None] * (len(x.shape) - len(rows.shape)))], x, 0)
