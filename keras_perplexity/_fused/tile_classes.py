"""Cuts the vocabulary into ranges of classes, and computes the tile of logits for each.

Slicing an axis that is sharded over devices would gather it. So the vocabulary is first divided
into shards (several only on JAX with several devices), and a tile takes the same range from each.
"""

from collections.abc import Callable
from typing import NamedTuple

from keras_perplexity._backends import Array, backend
from keras_perplexity._backends.arrays import dtype_name
from keras_perplexity._backends.base import Size
from keras_perplexity._fused.adapters import tile_ops
from keras_perplexity._fused.adapters.base import State
from keras_perplexity._fused.contract import Head, Operands
from keras_perplexity._fused.tile_rows import fold_ranges
from keras_perplexity._fused.tile_sizes import TileSizes

xp = backend.xp


class ShardedAxis(NamedTuple):
    """An axis of equal shards, from each of which the same range is read or written."""

    axis: int
    num_shards: int

    def read(self, x: Array, start: Size, size: int) -> Array:
        if self.num_shards == 1:  # XLA would copy the weight to reshape it.
            return tile_ops.read_slice(x, self.axis, start, size)
        return self._join(tile_ops.read_slice(self._split(x), self.axis + 1, start, size))

    def write(self, x: Array, start: Size, values: Array) -> Array:
        if self.num_shards == 1:
            return tile_ops.write_slice(x, self.axis, start, values)
        written = tile_ops.write_slice(self._split(x), self.axis + 1, start, self._split(values))
        return self._join(written)

    def _split(self, x: Array) -> Array:
        """Make two axes of the one: the shards, and the position within a shard."""
        shape = (*x.shape[: self.axis], self.num_shards, -1, *x.shape[self.axis + 1 :])
        return xp.reshape(x, shape)

    def _join(self, x: Array) -> Array:
        return xp.reshape(x, (*x.shape[: self.axis], -1, *x.shape[self.axis + 2 :]))


class ClassRange(NamedTuple):
    """The classes of one tile, with their part of the output layer."""

    start: Size
    """Where the range starts within each shard."""
    size: int
    weight: Array
    bias: Array | None


class Tile(NamedTuple):
    logits: Array
    cap_grad: Array | None
    """If asked for and there is a soft cap, its derivative at each logit."""


class LabelColumns(NamedTuple):
    columns: Array
    """The column of each row's label in a tile. It is in bounds even where `in_tile` is false."""
    in_tile: Array


class OutputLayer:
    """The weight and the bias, seen as a sequence of ranges of classes.

    Attributes:
        weight_axis: The axis of the weight that runs over the vocabulary.
        vector_axis: That of an array with one entry for each class, such as the bias.
        matmul_dtype: The dtype that both operands of a matmul are cast to.
    """

    def __init__(self, head: Head, sizes: TileSizes, operands: Operands) -> None:
        self._head = head
        self._operands = operands
        self._range_size = sizes.classes
        self.vocab_size = operands.weight.shape[head.vocab_axis]
        self._num_shards = tile_ops.num_shards(self.vocab_size)
        self._shard_size = self.vocab_size // self._num_shards
        self.weight_axis = ShardedAxis(head.vocab_axis, self._num_shards)
        self.vector_axis = ShardedAxis(0, self._num_shards)

        # An accelerator multiplies in the operands' own dtype, if they share one. Most CPUs
        # multiply 16-bit floats many times slower than 32-bit ones.
        self.matmul_dtype = head.dtype
        if not sizes.is_cpu and dtype_name(operands.hidden) == dtype_name(operands.weight):
            self.matmul_dtype = dtype_name(operands.weight)

        # On a CPU, a new array for each tile would often have its pages mapped anew.
        self._buffer = None
        if sizes.is_cpu and tile_ops.arrays_are_mutable:
            *_, num_rows, _ = operands.hidden.shape  # There may be an axis of one group in front.
            max_rows = min(sizes.rows, num_rows)
            buffer = tile_ops.full((max_rows * sizes.classes,), 0, like=operands.hidden)
            self._buffer = backend.cast(buffer, head.dtype)

    def fold(self, body: Callable[[ClassRange, State], State], state: State) -> State:
        """Run `state = body(classes, state)` for each range of classes."""

        def step(start: Size, size: int, state: State) -> State:
            weight = self.weight_axis.read(self._operands.weight, start, size)
            weight = backend.cast(weight, self.matmul_dtype)
            bias = None
            if self._operands.bias is not None:
                bias = self.vector_axis.read(self._operands.bias, start, size)
                bias = backend.cast(bias, self._head.dtype)
            return body(ClassRange(start, size, weight, bias), state)

        return fold_ranges(self._shard_size, self._range_size, step, state)

    def tile(self, hidden: Array, classes: ClassRange, *, with_cap_grad: bool) -> Tile:
        """Compute the logits of some rows. The caller may change them, until the next call."""
        logits = self._uncapped_logits(hidden, classes)
        soft_cap = self._head.soft_cap
        if soft_cap is None:
            return Tile(logits, cap_grad=None)
        logits /= soft_cap
        logits = tile_ops.tanh_in_place(logits)
        cap_grad = tanh_derivative(logits) if with_cap_grad else None
        logits *= soft_cap
        return Tile(logits, cap_grad)

    def _uncapped_logits(self, hidden: Array, classes: ClassRange) -> Array:
        head = self._head
        if self._buffer is None:
            logits = tile_ops.matmul(
                hidden, classes.weight, head.dtype, transpose_b=head.transposed
            )
            if classes.bias is not None:
                logits += classes.bias[None]
            return logits
        num_rows = len(hidden)
        logits = self._buffer[: num_rows * classes.size].reshape(num_rows, classes.size)
        logits[...] = 0 if classes.bias is None else classes.bias
        return tile_ops.add_matmul(
            logits, hidden, classes.weight, head.dtype, transpose_b=head.transposed
        )

    def label_columns(self, labels: Array, classes: ClassRange) -> LabelColumns:
        if self._num_shards == 1:
            return _columns_in_range(labels, classes)
        # A tile holds the range of the first shard, then that of the second, and so on.
        shard = labels // self._shard_size
        in_shard = _columns_in_range(labels % self._shard_size, classes)
        return LabelColumns(shard * classes.size + in_shard.columns, in_shard.in_tile)


def _columns_in_range(labels: Array, classes: ClassRange) -> LabelColumns:
    offsets = labels - classes.start
    columns = xp.clip(offsets, 0, classes.size - 1)
    return LabelColumns(columns, in_tile=columns == offsets)


def tanh_derivative(tanh: Array) -> Array:
    """Return `1 - tanh**2`, in steps that make only one new array where arrays can change."""
    result = tanh * tanh
    result *= -1
    result += 1
    return result
