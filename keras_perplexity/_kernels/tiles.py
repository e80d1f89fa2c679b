"""Losses of `hidden @ kernel + bias`, a tile at a time, so that the logits never exist.

Scored rows are moved to the front, and a loop runs over only as many blocks as hold them.
For each tile of classes, it updates each row's running maximum and total.

The gradient of a row's hidden state is its weight times a vector that the same pass can add
up, so a frozen head costs two products. The kernel's gradient needs each row's total first,
and so a second pass with two more.

Slicing an axis that is spread over devices would gather it. So rows are cut into as many
groups, and classes into as many shards, as there may be devices, and a tile takes the same
range from each.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from keras_perplexity._arrays import dtype_name
from keras_perplexity._backends import Array, backend
from keras_perplexity._kernels.formula import LOWEST
from keras_perplexity._kernels.tile_rows import Layout, Rows, take

xp = backend.xp


class Head(NamedTuple):
    """The constants of a projection."""

    soft_cap: float | None
    transposed: bool
    dtype: str
    """That of all arithmetic but the products."""


def losses(
    head: Head,
    top: bool,
    slopes: bool,
    labels: Array,
    scored: Array,
    hidden: Array,
    *weights: Array,
) -> list[Array]:
    """Return, for each row, its loss, shift and the logarithm of its total.

    With `top`, also 1 where the label is the first largest logit. With `slopes`, last, the
    gradient of each loss with respect to its row. All are 0 where nothing is scored.
    """
    rows = Rows(scored)
    arguments = rows.count, rows.places, rows.gather(labels), rows.grouped(hidden), *weights
    results = backend.compiled(_forward)(head, rows.layout, top, slopes, *arguments)
    return [rows.scatter(x) for x in results]


def weight_gradients(
    head: Head, labels: Array, scored: Array, factors: Array, hidden: Array, *weights: Array
) -> list[Array]:
    """Return the gradients of the kernel and any bias.

    The last axis of `factors` holds each row's upstream gradient, shift and log of the total.
    """
    rows = Rows(scored)
    labels, factors = rows.gather(labels), rows.gather(factors)
    arguments = rows.count, rows.places, labels, factors, rows.grouped(hidden), *weights
    return backend.compiled(_backward)(head, rows.layout, *arguments)


class _Axis(NamedTuple):
    """An axis of `parts` equal parts, from each of which the same range is read or written."""

    number: int
    parts: int

    def read(self, x: Array, start: Any, size: int) -> Array:
        if self.parts == 1:  # XLA would copy the kernel to reshape it.
            return backend.slice(x, self.number, start, size)
        return self._join(backend.slice(self._part(x), self.number + 1, start, size))

    def write(self, x: Array, start: Any, values: Array) -> Array:
        if self.parts == 1:
            return backend.update(x, self.number, start, values)
        return self._join(backend.update(self._part(x), self.number + 1, start, self._part(values)))

    def _part(self, x: Array) -> Array:
        return xp.reshape(x, (*x.shape[: self.number], self.parts, -1, *x.shape[self.number + 1 :]))

    def _join(self, x: Array) -> Array:
        return xp.reshape(x, (*x.shape[: self.number], -1, *x.shape[self.number + 2 :]))


class _Tiles:
    """Cuts the weights into tiles of classes, and the rows into blocks."""

    def __init__(
        self, head: Head, layout: Layout, count: Any, places: Array, hidden: Array, weights: Any
    ) -> None:
        self.head, self.count, self.weights, self.tile = head, count, weights, layout.tile
        self._places, self._hidden = places, hidden
        self.vocabulary = weights[0].shape[0 if head.transposed else 1]
        shards = backend.shards(self.vocabulary)
        self.per_shard = self.vocabulary // shards
        self.rows, self.classes = _Axis(0, layout.groups), _Axis(0, shards)
        self.axes = [_Axis(0 if head.transposed else 1, shards), self.classes][: len(weights)]
        # Most CPUs multiply 16-bit floats many times slower than 32-bit ones.
        names = {dtype_name(hidden), dtype_name(weights[0])}
        self.operands = head.dtype if layout.on_cpu or len(names) > 1 else names.pop()

    def over_classes(self, body: Callable[..., Any], state: Any) -> Any:
        """Fold `body(start, size, weights, state)` over the tiles."""

        def step(start: Any, size: int, state: Any) -> Any:
            pairs = zip(self.axes, self.weights, strict=True)
            kernel, *bias = (axis.read(x, start, size) for axis, x in pairs)
            bias = [backend.cast(x, self.head.dtype) for x in bias]
            return body(start, size, (backend.cast(kernel, self.operands), *bias), state)

        return _fold(self.per_shard, self.tile[2], None, step, state)

    def over_rows(self, body: Callable[..., Any], state: Any) -> Any:
        """Fold `body(start, size, state)` over the blocks that hold scored rows."""
        small = self.tile[1] if backend.compiles_each_shape else None
        return _fold(self.count, self.tile[0], small, body, state)

    def block(self, start: Any, size: int) -> Array:
        """Hidden states are gathered anew for each tile, as a copy would grow with the batch."""
        return backend.cast(
            take(self._hidden, self.rows.read(self._places, start, size)), self.operands
        )

    def logits(self, hidden: Array, weights: Any, slope: bool) -> tuple[Array, Array | None]:
        """Return a tile, and the derivative of its cap if there is one and `slope` is asked for."""
        kernel, *bias = weights
        tile = backend.matmul(hidden, kernel, False, self.head.transposed, self.head.dtype)
        if bias:
            tile += bias[0][None]
        if (cap := self.head.soft_cap) is None:
            return tile, None
        tile /= cap
        tile = backend.tanh_in_place(tile)
        derivative = _slope(tile) if slope else None
        tile *= cap
        return tile, derivative

    def columns(self, labels: Array, start: Any, size: int) -> tuple[Array, Array]:
        """Where each label is in a tile, and whether it is there at all."""
        place = labels % self.per_shard - start
        column = labels // self.per_shard * size + xp.clip(place, 0, size - 1)
        return column, (place >= 0) & (place < size)


def _forward(
    head: Head,
    layout: Layout,
    top: bool,
    slopes: bool,
    count: Any,
    places: Array,
    labels: Array,
    hidden: Array,
    *weights: Array,
) -> list[Array]:
    """The label's own term is kept apart: `1 - p` would cancel for a confident prediction."""
    tiles, lowest = _Tiles(head, layout, count, places, hidden, weights), LOWEST[head.dtype]
    classes = backend.arange(tiles.vocabulary, labels)

    def of_tile(first: Any, width: int, weights: tuple[Array, ...], state: Any) -> Any:
        def of_block(start: Any, size: int, state: dict[str, Array]) -> dict[str, Array]:
            old = {name: tiles.rows.read(x, start, size) for name, x in state.items()}
            ids = tiles.rows.read(labels, start, size)
            tile, slope = tiles.logits(tiles.block(start, size), weights, slopes)
            column, inside = tiles.columns(ids, first, width)
            value = backend.pick(tile, column)
            tile = backend.put(tile, column, xp.where(inside, -math.inf, value))
            new = {"target": xp.where(inside, value, old["target"])}
            new["shift"] = xp.maximum(old["shift"], xp.amax(tile, axis=-1))
            if top:  # Of equal logits, `argmax` takes the first.
                earlier = tiles.classes.read(classes, first, width)[None] < ids[:, None]
                largest = xp.amax(xp.where(earlier, tile, -math.inf), axis=-1)
                new["earlier"] = xp.maximum(old["earlier"], largest)
            tile -= new["shift"][:, None]
            tile, decay = backend.exp_in_place(tile), xp.exp(old["shift"] - new["shift"])
            new["others"] = decay * old["others"] + xp.sum(tile, axis=-1)
            if slopes:
                if slope is not None:
                    tile *= slope
                tile = backend.cast(tile, tiles.operands)
                part = backend.matmul(tile, weights[0], False, not head.transposed, head.dtype)
                part += decay[:, None] * old["slopes"]
                new["slopes"] = part
            return {name: tiles.rows.write(x, start, new[name]) for name, x in state.items()}

        return tiles.over_rows(of_block, state)

    shape, like = backend.shape(labels), backend.cast(labels, head.dtype)
    starts = {"target": 0, "shift": lowest, "others": 0} | ({"earlier": -math.inf} if top else {})
    state = {name: backend.full(shape, value, like) for name, value in starts.items()}
    if slopes:
        state["slopes"] = backend.full((*shape, hidden.shape[-1]), 0, like)
    state = tiles.over_classes(of_tile, state)

    target = state["target"]
    shift = xp.maximum(state["shift"], target)
    decay = xp.exp(state["shift"] - shift)
    others = decay * state["others"]
    total = others + xp.exp(target - shift)
    results = [xp.log(total) + (shift - target), shift, xp.log(total)]
    if top:
        is_top = (target >= state["shift"]) & (target > state["earlier"])
        results.append(backend.cast(is_top, head.dtype))
    if slopes:
        own = backend.cast(backend.gather(weights[0], labels, tiles.axes[0].number), head.dtype)
        own *= (others / total * (_slope(target / head.soft_cap) if head.soft_cap else 1))[:, None]
        state["slopes"] *= (decay / total)[:, None]
        state["slopes"] -= own
        results.append(state["slopes"])
    return results


def _backward(
    head: Head,
    layout: Layout,
    count: Any,
    places: Array,
    labels: Array,
    factors: Array,
    hidden: Array,
    *weights: Array,
) -> list[Array]:
    tiles = _Tiles(head, layout, count, places, hidden, weights)

    def of_tile(first: Any, width: int, weights: tuple[Array, ...], results: Any) -> Any:
        def of_block(start: Any, size: int, sums: list[Array]) -> list[Array]:
            ids, factor = (tiles.rows.read(x, start, size) for x in (labels, factors))
            block = tiles.block(start, size)
            tile, slope = tiles.logits(block, weights, True)
            tile -= factor[:, 1:2]
            tile -= factor[:, 2:]
            tile = backend.exp_in_place(tile)
            column, inside = tiles.columns(ids, first, width)
            value = backend.pick(tile, column)
            tile = backend.put(tile, column, xp.where(inside, value - 1, value))
            if backend.compiles_each_shape:  # Rows that fill a block may have overflowed.
                tile = xp.where(factor[:, :1] == 0, 0, tile)
            tile *= factor[:, :1]
            if slope is not None:
                tile *= slope
            narrow = backend.cast(tile, tiles.operands)
            left, right = (narrow, block) if head.transposed else (block, narrow)
            parts = [backend.matmul(left, right, True, False, head.dtype)]
            parts += [xp.sum(tile, axis=0) for _ in weights[1:]]
            return [_add(part, total) for part, total in zip(parts, sums, strict=True)]

        sums = tiles.over_rows(of_block, [backend.full(x.shape, 0, factors) for x in weights])
        return [
            axis.write(x, first, backend.cast(total, dtype_name(x)))
            for x, axis, total in zip(results, tiles.axes, sums, strict=True)
        ]

    return tiles.over_classes(of_tile, [xp.zeros_like(x) for x in weights])


def _fold(count: Any, size: int, small: int | None, body: Callable[..., Any], state: Any) -> Any:
    """Cover `count` by blocks of `size`, and the rest by blocks of `small`, or else by one."""

    def step(offset: Any, size: int, i: Any, state: Any) -> Any:
        return body(offset + i * size, size, state)

    whole, rest = count // size, count % size
    if not isinstance(whole, int) or whole:
        state = backend.loop(whole, functools.partial(step, 0, size), state)
    if small:
        return backend.loop(-(-rest // small), functools.partial(step, whole * size, small), state)
    return body(whole * size, rest, state) if rest else state


def _slope(tanh: Array) -> Array:
    result = tanh * tanh
    result *= -1
    return _add(result, 1)


def _add(x: Array, y: Array) -> Array:
    x += y  # In place where the framework can.
    return x
