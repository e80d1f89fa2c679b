"""Losses of `hidden @ kernel + bias`, a tile at a time, so that the logits never exist.

A loop runs over blocks of the scored rows. For each tile of classes, it updates each row's
running maximum and total.

The gradient of a row's hidden state is its weight times a vector, its slope, that the same
pass can add up. So a frozen head costs two products. The kernel's gradient needs each row's
total first, and so a second pass with two more.

Slicing an axis that is spread over devices would gather it. So rows are cut into as many
groups, and classes into as many shards, as there may be devices, and a tile takes the same
range from each.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from keras_perplexity._backends import Array, backend
from keras_perplexity._backends.arrays import dtype_name
from keras_perplexity._fused.tile_rows import Block, Rows, fold, grouped, padded, unpadded
from keras_perplexity._kernels.formula import LOWEST

xp = backend.xp


class _Sizes(NamedTuple):
    rows: int
    few_rows: int  # In the blocks that a compiled loop ends with.
    classes: int
    narrow: bool  # Whether products take 16-bit operands as they are.


# A CPU's tile stays in its cache, and most multiply 16-bit floats many times slower than 32-bit
# ones. XLA's products are slower on rows whose length is a power of two. An accelerator's tile
# must be large enough to hide the cost of a launch.
_CPU = _Sizes(1024, 128, 960 if backend.compiles_each_shape else 2048, narrow=False)
_ACCELERATOR = _Sizes(2048, 256, 4096, narrow=True)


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
    sizes, arrays = _sizes(hidden), (scored, labels, hidden)
    if not slopes:  # TensorFlow then compiles only a block's step, which serves any batch as it is.
        return _forward(head, sizes, top, slopes, *arrays, *weights)
    # Outside XLA, it would copy all the slopes for each block.
    program = backend.compiled(_forward)
    results = program(head, sizes, top, slopes, *padded(sizes.rows, *arrays), *weights)
    return [unpadded(x, scored) for x in results]


def weight_gradients(
    head: Head, labels: Array, scored: Array, factors: Array, hidden: Array, *weights: Array
) -> list[Array]:
    """Return the gradients of the kernel and any bias.

    The last axis of `factors` holds each row's upstream gradient, the label's `p - 1`, the shift
    and the logarithm of the total.
    """
    sizes = _sizes(hidden)
    arrays = padded(sizes.rows, scored, labels, factors, hidden)
    return backend.compiled(_backward)(head, sizes, *arrays, *weights)


def _sizes(like: Array) -> _Sizes:
    return _CPU if backend.device(like).startswith("cpu") else _ACCELERATOR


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
    """Cuts the weights into tiles of classes."""

    def __init__(self, head: Head, sizes: _Sizes, hidden: Array, weights: Any) -> None:
        self.head, self.weights, self.size = head, weights, sizes.classes
        self.vocabulary = weights[0].shape[0 if head.transposed else 1]
        shards = backend.shards(self.vocabulary)
        self.per_shard, self.classes = self.vocabulary // shards, _Axis(0, shards)
        self.axes = [_Axis(0 if head.transposed else 1, shards), self.classes][: len(weights)]
        names = {dtype_name(hidden), dtype_name(weights[0])}
        self.operands = names.pop() if sizes.narrow and len(names) == 1 else head.dtype
        # On a CPU, a new array for each tile would often have its pages mapped anew.
        self._memory = None
        if not (backend.compiles_each_shape or sizes.narrow):
            values = min(sizes.rows, hidden.shape[-2]) * sizes.classes
            self._memory = backend.cast(backend.full((values,), 0, hidden), head.dtype)

    def fold(self, body: Callable[..., Any], state: Any) -> Any:
        """Fold `body(start, size, weights, state)` over the tiles."""

        def step(start: Any, size: int, state: Any) -> Any:
            pairs = zip(self.axes, self.weights, strict=True)
            kernel, *bias = (axis.read(x, start, size) for axis, x in pairs)
            bias = [backend.cast(x, self.head.dtype) for x in bias]
            return body(start, size, (backend.cast(kernel, self.operands), *bias), state)

        return fold(self.per_shard, self.size, step, state)

    def logits(self, hidden: Array, weights: Any, slope: bool) -> tuple[Array, Array | None]:
        """Return a tile, and the derivative of its cap if there is one and `slope` is asked for."""
        kernel, *bias = weights
        product = hidden, kernel, False, self.head.transposed, self.head.dtype
        if self._memory is None:
            tile = backend.matmul(*product)
            if bias:
                tile += bias[0][None]
        else:
            shape = len(hidden), kernel.shape[self.axes[0].number]
            tile = self._memory[: shape[0] * shape[1]].reshape(shape)
            tile[...] = bias[0] if bias else 0
            tile = backend.add_product(tile, *product)
        if (cap := self.head.soft_cap) is None:
            return tile, None
        tile /= cap
        tile = backend.tanh_in_place(tile)
        derivative = _slope(tile) if slope else None
        tile *= cap
        return tile, derivative

    def columns(self, labels: Array, start: Any, size: int) -> tuple[Array, Array]:
        """Where each label is in a tile, and whether it is there at all."""
        sharded = self.classes.parts > 1
        place = (labels % self.per_shard if sharded else labels) - start
        column = xp.clip(place, 0, size - 1)
        return labels // self.per_shard * size + column if sharded else column, column == place


def _forward(head: Head, sizes: _Sizes, top: bool, slopes: bool, *arrays: Array) -> list[Array]:
    shape, weights = backend.shape(arrays[0]), arrays[3:]
    scored, labels, hidden = grouped(shape, *arrays[:3])
    axes = [()] * (3 + top) + [(hidden.shape[-1],)] * slopes

    def visit(block: Block, results: list[Array]) -> list[Array]:
        arguments = block.read(labels), block.read(hidden), *weights
        parts = backend.compiled(_forward_block)(head, sizes, top, slopes, *arguments)
        # Results keep their final shape throughout, so that XLA can go on in their memory.
        pairs = zip(grouped(shape, *results), parts, axes, strict=True)
        return [xp.reshape(block.add(x, part), (*shape, *rest)) for x, part, rest in pairs]

    results = [backend.full((*shape, *rest), 0, backend.cast(labels, head.dtype)) for rest in axes]
    return Rows(scored).fold(sizes.rows, sizes.few_rows, visit, results)


def _forward_block(
    head: Head, sizes: _Sizes, top: bool, slopes: bool, labels: Array, rows: Array, *weights: Array
) -> list[Array]:
    """The label's own term is kept apart: `1 - p` would cancel for a confident prediction."""
    tiles = _Tiles(head, sizes, rows, weights)
    classes, rows = backend.arange(tiles.vocabulary, labels), backend.cast(rows, tiles.operands)

    def visit(first: Any, width: int, weights: Any, old: dict[str, Array]) -> dict[str, Array]:
        tile, slope = tiles.logits(rows, weights, slopes)
        column, inside = tiles.columns(labels, first, width)
        new = {"target": xp.where(inside, backend.pick(tile, column), old["target"])}
        tile = backend.put(tile, column, inside, never)
        new["shift"] = xp.maximum(old["shift"], xp.amax(tile, axis=-1))
        if top:  # Of equal logits, `argmax` takes the first.
            earlier = tiles.classes.read(classes, first, width)[None] < labels[:, None]
            largest = xp.amax(xp.where(earlier, tile, -math.inf), axis=-1)
            new["earlier"] = xp.maximum(old["earlier"], largest)
        tile -= new["shift"][:, None]
        tile, decay = backend.exp_in_place(tile), xp.exp(old["shift"] - new["shift"])
        new["others"] = decay * old["others"] + xp.sum(tile, axis=-1)
        if slopes:
            if slope is not None:
                tile *= slope
            tile = backend.cast(tile, tiles.operands)
            old["slopes"] *= decay[:, None]
            product = tile, weights[0], False, not head.transposed, head.dtype
            new["slopes"] = backend.add_product(old["slopes"], *product)
        return new

    like = backend.cast(labels, head.dtype)
    starts = {"target": 0, "shift": LOWEST[head.dtype], "others": 0}
    starts |= {"earlier": -math.inf} if top else {}
    state = {name: backend.full(labels.shape, value, like) for name, value in starts.items()}
    if slopes:
        state["slopes"] = backend.full(rows.shape, 0, like)
    never = backend.full(labels.shape, -math.inf, like)
    state = tiles.fold(visit, state)

    target = state["target"]
    shift = xp.maximum(state["shift"], target)
    decay = xp.exp(state["shift"] - shift)
    others = decay * state["others"]
    log_total = xp.log1p(others + xp.expm1(target - shift))
    results = [log_total + (shift - target), shift, log_total]
    if top:
        is_top = (target >= state["shift"]) & (target > state["earlier"])
        results.append(backend.cast(is_top, head.dtype))
    if slopes:
        total = others + xp.exp(target - shift)
        own = backend.cast(backend.gather(weights[0], labels, tiles.axes[0].number), head.dtype)
        own *= (others / total * (_slope(target / head.soft_cap) if head.soft_cap else 1))[:, None]
        state["slopes"] *= (decay / total)[:, None]
        state["slopes"] -= own
        results.append(state["slopes"])
    return results


def _backward(head: Head, sizes: _Sizes, *arrays: Array) -> list[Array]:
    """Classes are the outer loop here, so that each tile's gradient is rounded and written once."""
    scored, labels, factors, hidden = grouped(backend.shape(arrays[0]), *arrays[:4])
    rows, tiles = Rows(scored), _Tiles(head, sizes, hidden, arrays[4:])

    def of_tile(first: Any, width: int, weights: tuple[Array, ...], results: Any) -> Any:
        def of_block(block: Block, sums: list[Array]) -> list[Array]:
            ids, factor, states = map(block.read, (labels, factors, hidden))
            states = backend.cast(states, tiles.operands)
            tile, slope = tiles.logits(states, weights, True)
            tile -= factor[:, 2:3]
            tile -= factor[:, 3:]
            tile = backend.exp_in_place(tile)
            tile = backend.put(tile, *tiles.columns(ids, first, width), factor[:, 1])
            if backend.compiles_each_shape:  # Rows that fill a block may have overflowed.
                tile = xp.where(factor[:, :1] == 0, 0, tile)
            tile *= factor[:, :1]
            if slope is not None:
                tile *= slope
            narrow = backend.cast(tile, tiles.operands)
            left, right = (narrow, states) if head.transposed else (states, narrow)
            of_kernel = backend.add_product(sums[0], left, right, True, False, head.dtype)
            return [of_kernel, *(total + xp.sum(tile, axis=0) for total in sums[1:])]

        sums = [backend.full(x.shape, 0, factors) for x in weights]
        sums = rows.fold(sizes.rows, sizes.few_rows, of_block, sums)
        return [
            axis.write(x, first, backend.cast(total, dtype_name(x)))
            for x, axis, total in zip(results, tiles.axes, sums, strict=True)
        ]

    return tiles.fold(of_tile, [xp.zeros_like(x) for x in tiles.weights])


def _slope(tanh: Array) -> Array:
    result = tanh * tanh
    result *= -1  # In place where the framework can.
    result += 1
    return result
