"""Cuts the scored rows into blocks for `tiles`, wherever they lie in the batch.

Arrays are `(groups, rows of a group, ...)`. A block takes equally many rows from each group.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import keras

from keras_perplexity._backends import Array, backend

xp = backend.xp


class Block(NamedTuple):
    """Some rows. A compiled loop fills it up with unscored ones, which read and add as zeros."""

    places: Array
    scored: Array

    def read(self, x: Array) -> Array:
        rows = self._keep(backend.take_rows(x, self.places))
        return xp.reshape(rows, (math.prod(self.places.shape), *x.shape[2:]))

    def add(self, x: Array, rows: Array) -> Array:
        rows = xp.reshape(rows, (*self.places.shape, *x.shape[2:]))
        return backend.add_rows(x, self.places, self._keep(rows))

    def _keep(self, rows: Array) -> Array:
        if not backend.compiles_each_shape:
            return rows
        return xp.where(self.scored[(..., *[None] * (len(rows.shape) - 2))], rows, 0)


class Rows:
    """For each group, the places of its rows with the scored ones first, and how many those are."""

    def __init__(self, scored: Array) -> None:
        flags = backend.cast(scored, "int32")
        self.order, self.counts = xp.argsort(-flags), xp.sum(flags, axis=1)
        most = xp.amax(self.counts)  # Read here, once: reading it waits for a device.
        self.most = most if backend.compiles_each_shape else int(most)

    def fold(self, large: int, small: int, body: Callable[[Block, Any], Any], state: Any) -> Any:
        """Fold `body(block, state)` over only as many blocks as hold the scored rows."""

        def step(start: Any, size: int, state: Any) -> Any:
            ranks = backend.arange(size, self.order)[None] + start
            scored = ranks < self.counts[:, None]
            places = backend.take_rows(self.order, xp.where(scored, ranks, 0))
            return body(Block(places, scored), state)

        count, length = self.most, self.order.shape[1]
        if not backend.compiles_each_shape:
            return fold(count, large, step, state)
        # Sizes are fixed. Each small block reads the kernel again, so many become one large one.
        spare, done = large // 4, 0
        if length is None or length + spare >= large:
            blocks = (count + spare) // large
            state = backend.loop(blocks, lambda i, state: step(i * large, large, state), state)
            done = blocks * large
        blocks = (count - done + small - 1) // small
        return backend.loop(blocks, lambda i, state: step(done + i * small, small, state), state)


def fold(count: int, size: int, body: Callable[[Any, int, Any], Any], state: Any) -> Any:
    """Fold `body(start, size, state)` over ranges of `size`, and one for the rest."""
    whole, rest = divmod(count, size)
    if whole:
        state = backend.loop(whole, lambda i, state: body(i * size, size, state), state)
    return body(whole * size, rest, state) if rest else state


def grouped(tokens: tuple[Any, ...], *arrays: Array) -> list[Array]:
    """Join the axes of `tokens` into as many groups as there may be devices."""
    groups = backend.shards(tokens[0]) if tokens else 1
    shape = groups, math.prod(tokens) // groups
    return [xp.reshape(x, (*shape, *x.shape[len(tokens) :])) for x in arrays]


def padded(multiple: int, scored: Array, *others: Array) -> list[Array]:
    """Where TensorFlow would compile for each size of a stream, join the rows and add some."""
    if not _varies(scored):
        return [scored, *others]
    count, rank = math.prod(backend.shape(scored)), len(scored.shape)
    arrays = [xp.reshape(x, (count, *x.shape[rank:])) for x in (scored, *others)]
    return [keras.ops.pad(x, [(0, -count % multiple), (0, 0)][: len(x.shape)]) for x in arrays]


def unpadded(x: Array, scored: Array) -> Array:
    shape = backend.shape(scored)
    return xp.reshape(x[: math.prod(shape)], (*shape, *x.shape[1:])) if _varies(scored) else x


def _varies(x: Array) -> bool:
    return backend.compiles_each_shape and (None in tuple(x.shape) or backend.is_concrete(x))
