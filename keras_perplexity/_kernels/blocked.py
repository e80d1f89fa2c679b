"""The kernel as a loop over cache-sized blocks in one buffer, for NumPy and eager torch."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from keras_perplexity._arrays import to_numpy
from keras_perplexity._backends import Array
from keras_perplexity._kernels.formula import LOWEST, OVERFLOW
from keras_perplexity._kernels.threads import share

Index = tuple[Any, ...]

_BUFFER_VALUES = 2**22  # For all threads together.


def blocks(shape: tuple[int, ...], size: int) -> Iterator[Index]:
    """Yield indices of views of whole rows, each of at most `size` values or one row."""
    inner = math.prod(shape[1:])
    if len(shape) > 2 and inner > size:
        for i in range(shape[0]):
            yield from ((i, *index) for index in blocks(shape[1:], size))
    elif inner:
        step = max(1, size // inner)
        yield from ((slice(start, start + step),) for start in range(0, shape[0], step))


def _wanted_blocks(wanted: np.ndarray, width: int, size: int) -> list[Index]:
    """Cover the wanted rows: by views, or by picking them out if they are few."""
    count = int(np.count_nonzero(wanted))
    if wanted.size * width <= size:
        return [(...,)] if count else []
    if 2 * count > wanted.size:
        return list(blocks((*wanted.shape, width), size))
    positions = np.nonzero(wanted)
    return [tuple(axis[part] for axis in positions) for (part,) in blocks((count, width), size)]


@dataclasses.dataclass(frozen=True)
class Loop:
    """How one array library runs the blocks."""

    xp: Any
    exp_in_place: Callable[[Array], Array]
    block_size: int
    threaded: bool = False

    def reduce_rows(
        self,
        scores: Array,
        target: Array,
        wanted: np.ndarray,
        from_logits: bool,
        dtype: str,
        first_pass: Callable[[Array, Array, np.ndarray, bool], Array] | None = None,
    ) -> Array:
        """Run the kernel. `first_pass` is a faster way to the totals of the wanted rows."""
        xp = self.xp
        rows = xp.zeros((3, *target.shape), dtype=getattr(xp, dtype), device=target.device)
        rows[:2] = target
        shift, total = rows[1], rows[2]
        shift[shift == -math.inf] = LOWEST[dtype]  # As in `formula.one_pass`.

        def probability_sum(index: Index, block: Array, _: Array) -> None:
            total[index] = xp.where(xp.amin(block, -1) < 0, -math.inf, block.sum(-1))

        def exp_sum(index: Index, block: Array, buffer: Array) -> None:
            total[index] = self.exp(block, shift[index], buffer).sum(-1)

        def second_pass(index: Index, block: Array, buffer: Array) -> None:
            shift[index] = xp.amax(block, -1)
            exp_sum(index, block, buffer)

        if first_pass:
            total[wanted] = first_pass(scores, shift, wanted, from_logits)
        else:
            self.sweep(exp_sum if from_logits else probability_sum, scores, wanted, rows.dtype)
        if from_logits and (overflowed := total > OVERFLOW).any():
            self.sweep(second_pass, scores, to_numpy(overflowed) & wanted, rows.dtype)
        return rows

    def exp(self, block: Array, shift: Array, out: Array) -> Array:
        return self.exp_in_place(self.xp.subtract(block, shift[..., None], out=out))

    def sweep(
        self,
        visit: Callable[[Index, Array, Array], None],
        scores: Array,
        wanted: np.ndarray,
        dtype: Any,
    ) -> None:
        """Call `visit(index, block, buffer)` on blocks widened to `dtype`."""
        width = scores.shape[-1]
        capacity = min(max(self.block_size, width), wanted.size * width)

        def work(indices: Iterator[Index]) -> None:
            memory = self.xp.empty(capacity, dtype=dtype, device=scores.device)
            for index in indices:
                block = scores[index]
                buffer = memory[: math.prod(block.shape)].reshape(block.shape)
                if block.dtype != dtype:
                    buffer[...] = block
                    block = buffer
                visit(index, block, buffer)

        indices = _wanted_blocks(wanted, width, self.block_size)
        share(work, indices, _BUFFER_VALUES // max(capacity, 1) if self.threaded else 1)
