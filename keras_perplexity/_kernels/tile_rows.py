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
    """The order that brings scored rows to the front of each group."""

    def __init__(self, scored: Array) -> None:
        self.shape, self.scored = backend.shape(scored), scored
        self.groups = backend.shards(self.shape[0]) if self.shape else 1
        self.layout = Layout(backend.device(scored).startswith("cpu"), self.groups)
        self.unknown = None in tuple(scored.shape)
        flags = self._grouped(backend.cast(scored, "int32"))
        self.order, counts = xp.argsort(-flags), xp.sum(flags, axis=1)
        self.count = size = xp.amax(counts)
        length = backend.shape(flags)[1]
        if backend.compiles_each_shape:
            # Rounding keeps the shapes few, and no loop reads the rest. But if one block were
            # the whole array, XLA would move its product out of the loop, and always compute it.
            block, small, _ = self.layout.tile
            size = -(-length // block) * block + small
        else:
            self.count = size = int(size)
        self.size, places = size, backend.arange(size, scored)
        self.used = places[None] < counts[:, None]
        self.places = xp.clip(places, 0, length - 1)[None] + xp.zeros_like(counts)[:, None]

    def _grouped(self, x: Array) -> Array:
        rest = tuple(x.shape[len(self.shape) :])
        x = xp.reshape(x, (self.groups, math.prod(self.shape) // self.groups, *rest))
        # A batch of unknown size may be empty, and nothing can be gathered from that.
        return xp.concatenate([x, backend.full((1, 1, *rest), 0, x)], 1) if self.unknown else x

    def gather(self, x: Array) -> Array:
        """Return the scored rows, then zeros: whatever the others hold must not be read."""
        rows = backend.take_rows(self._grouped(x), backend.take_rows(self.order, self.places))
        rows = _keep(self.used, rows) if backend.compiles_each_shape else rows
        return xp.reshape(rows, (self.groups * self.size, *rows.shape[2:]))

    def scatter(self, rows: Array) -> Array:
        """Undo `gather`, with zeros for the rows that are not scored."""
        shape = (*self.shape, *rows.shape[1:])
        if rows.shape[0] == 0:
            return backend.full(shape, 0, rows)
        rows = xp.reshape(rows, (self.groups, self.size, *rows.shape[1:]))
        places = xp.clip(xp.argsort(self.order), 0, self.size - 1)
        rows = backend.take_rows(rows, places[:, :-1] if self.unknown else places)
        return _keep(self.scored, xp.reshape(rows, shape))


def _keep(rows: Array, x: Array) -> Array:
    return xp.where(rows[(..., *[None] * (len(x.shape) - len(rows.shape)))], x, 0)
