"""A loop over cache-sized blocks in one reused buffer, for NumPy and eager torch."""

import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from keras_perplexity._backends import Array, backend
from keras_perplexity._backends.arrays import (
    beside,
    cast,
    dtype_name,
    has_dense_rows,
    pick,
    to_numpy,
)
from keras_perplexity._kernels.formula import LOWEST, OVERFLOW
from keras_perplexity._kernels.threads import share

Index = tuple[Any, ...]

# NumPy's block fits one core's cache. torch spreads each operation over the cores itself.
_NUMPY_BLOCK, _BUFFER_VALUES = 2**18, 2**22  # The latter for all threads together.


def row_sums(
    scores: Array,
    labels: Array,
    scored: Array,
    from_logits: bool,
    dtype: str,
    first_pass: Callable[[Array, Array, np.ndarray, bool], Array] | None = None,
) -> Array:
    """The kernel. `first_pass` is a faster way to the totals of the scored rows."""
    library, scored = _library(scores), to_numpy(scored)
    sums = library.zeros((3, *labels.shape), dtype=getattr(library, dtype), device=scores.device)
    sums[:2] = pick(scores, labels)
    shift, total = sums[1], sums[2]
    shift[shift == -math.inf] = LOWEST[dtype]  # As in `formula.shift_by_target`.

    def probability_sum(index: Index, block: Array, _: Array) -> None:
        total[index] = library.where(library.amin(block, -1) < 0, -math.inf, block.sum(-1))

    def exp_sum(index: Index, block: Array, buffer: Array) -> None:
        total[index] = _exp(block, shift[index], buffer).sum(-1)

    def second_pass(index: Index, block: Array, buffer: Array) -> None:
        shift[index] = library.amax(block, -1)
        exp_sum(index, block, buffer)

    if first_pass:
        total[scored] = first_pass(scores, shift, scored, from_logits)
    else:
        _sweep(exp_sum if from_logits else probability_sum, scores, scored, dtype)
    if from_logits and library.count_nonzero(overflowed := total > OVERFLOW):
        _sweep(second_pass, scores, to_numpy(overflowed) & scored, dtype)
    return sums


def gradient(scores: Array, labels: Array, scored: Array, factors: Any, _: bool) -> Array:
    """For logits."""
    library, device = _library(scores), scores.device
    result = library.empty(scores.shape, dtype=scores.dtype, device=device)
    of_label, shift, of_term = (beside(x, scores) for x in factors)

    def visit(index: Index, block: Array, buffer: Array) -> None:
        part = _exp(block, shift[index], buffer)
        part *= of_term[index][..., None]
        rows = part.reshape(-1, part.shape[-1])
        places = library.arange(len(rows), device=device), labels[index].reshape(-1)
        rows[places] += of_label[index].reshape(-1)
        result[index] = cast(part, dtype_name(result))

    _sweep(visit, scores, to_numpy(scored), dtype_name(shift))
    result[library.where(~scored)] = 0
    return result


def cut(shape: tuple[int, ...], size: int) -> Iterator[Index]:
    """Yield indices of views of whole rows, each of at most `size` values or one row."""
    inner = math.prod(shape[1:])
    if len(shape) > 2 and inner > size:
        for i in range(shape[0]):
            yield from ((i, *index) for index in cut(shape[1:], size))
    elif inner:
        step = max(1, size // inner)
        yield from ((slice(start, start + step),) for start in range(0, shape[0], step))


def _cover(scored: np.ndarray, width: int, size: int) -> list[Index]:
    """Cover the scored rows: by views, or by picking them out if they are few."""
    count = int(np.count_nonzero(scored))
    if scored.size * width <= size:
        return [(...,)] if count else []
    if 2 * count > scored.size:
        return list(cut((*scored.shape, width), size))
    positions, size = np.nonzero(scored), min(size, 2**21)  # Each block is then a copy.
    return [tuple(axis[part] for axis in positions) for (part,) in cut((count, width), size)]


def _sweep(visit: Callable[..., None], scores: Array, scored: np.ndarray, dtype: str) -> None:
    """Call `visit(index, block, buffer)` on blocks of `dtype` whose rows are dense."""
    library, width = _library(scores), scores.shape[-1]
    size = _NUMPY_BLOCK if library is np else _BUFFER_VALUES
    capacity = min(max(size, width), scored.size * width)
    # Along a strided axis NumPy adds term by term, which loses small terms after a large one.
    must_copy = dtype_name(scores) != dtype or not has_dense_rows(scores)

    def work(indices: Iterator[Index]) -> None:
        if str(scores.device) == "cpu":  # NumPy asks for huge pages, which are far fewer to map.
            memory = beside(np.empty(capacity, dtype), scores)
        else:
            memory = scores.new_empty(capacity, dtype=getattr(library, dtype))
        for index in indices:
            block = scores[index]
            buffer = memory[: math.prod(block.shape)].reshape(block.shape)
            if must_copy:
                buffer[...] = block
            visit(index, buffer if must_copy else block, buffer)

    threads = _BUFFER_VALUES // max(capacity, 1) if library is np else 1
    share(work, _cover(scored, width, size), threads)


def _exp(block: Array, shift: Array, out: Array) -> Array:
    shifted = _library(block).subtract(block, shift[..., None], out=out)
    return (
        np.exp(shifted, out=out) if isinstance(out, np.ndarray) else backend.exp_in_place(shifted)
    )


def _library(x: Array) -> Any:
    return np if isinstance(x, np.ndarray) else sys.modules["torch"]
