"""Cuts documents into windows, and groups windows into batches. Pure NumPy."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

BATCH_TOKENS = 2048

# A window waits for others of its length while at most this many batches are read. An
# interrupted run can report only the documents before the first window that still waits.
_PATIENCE = 8


@dataclasses.dataclass(frozen=True)
class Protocol:
    """The choices that a figure depends on, besides the model and the documents."""

    context_length: int
    stride: int
    bos_token_id: int | None
    repeat_bos: bool
    vocabulary_size: int
    full_last_window: bool = False
    prompted: bool = False


class Window(NamedTuple):
    document: int
    number: int
    """Its place among the document's windows."""
    ids: np.ndarray
    """The inputs are `ids[:-1]`, and the targets `ids[1:]`."""
    scored: np.ndarray
    """Which targets it scores."""


class WindowBatch(NamedTuple):
    """Arrays of shape `(rows, length)`, padded on the right and with rows of padding."""

    windows: list[Window]
    inputs: np.ndarray
    targets: np.ndarray
    real: np.ndarray
    scored: np.ndarray


def cut(document: int, ids: np.ndarray, scored: np.ndarray, protocol: Protocol) -> list[Window]:
    """Return windows that score each `scored` id but the first exactly once. None is idle."""
    context, windows, done = protocol.context_length, list[Window](), 1
    last = max(0, len(ids) - 1 - context)
    for start in range(0, last + protocol.stride, protocol.stride):
        start = min(start, last) if protocol.full_last_window else start
        end = start + context + 1
        targets = scored[start + 1 : end].copy()
        targets[: done - start - 1], done = False, end
        if np.count_nonzero(targets):
            part = ids[start:end]
            if protocol.repeat_bos and start:
                part = np.concatenate([ids[:1], part[1:]])
            windows.append(Window(document, len(windows), part, targets))
    return windows


def round_up(length: int, coarse: bool) -> int:
    """Round to one of few sizes: one for each doubling if `coarse`, and otherwise four."""
    power = 1 << (length - 1).bit_length()
    step = max(16, power) if coarse else max(2, power // 8)
    return -(-length // step) * step


def batches(
    windows: Iterable[Window], size: int | None, shortest: int, longest: int, coarse: bool
) -> Iterator[WindowBatch]:
    """Group windows of like length, into batches of few shapes if `coarse`."""
    waiting: dict[int, tuple[float, list[Window]]] = {}  # By length, the oldest first.
    clock = 0.0  # In batches read.

    def rows(length: int) -> int:
        return size or max(1, BATCH_TOKENS // length)

    def rest() -> Iterator[WindowBatch]:
        return (_pad(group, len(group), length) for length, (_, group) in waiting.items())

    try:
        for window in windows:
            length = max(shortest, min(longest, round_up(len(window.scored), coarse)))
            group = waiting.setdefault(length, (clock, []))[1]
            group.append(window)
            clock += 1 / rows(length)
            if len(group) >= rows(length):
                yield _pad(waiting.pop(length)[1], len(group), length)
            while waiting and clock - waiting[length := next(iter(waiting))][0] > _PATIENCE:
                group, full = waiting.pop(length)[1], rows(length)
                fits = [n for n in (full // 4, full // 2, full) if n >= len(group)]
                yield _pad(group, fits[0] if coarse else len(group), length)
    except Exception:  # A document cannot be read. Those before it still count.
        yield from rest()
        raise
    yield from rest()


def _pad(group: list[Window], rows: int, length: int) -> WindowBatch:
    ids = np.zeros((rows, length + 1), "int32")
    real, scored = np.zeros((2, rows, length), "bool")
    for row, window in enumerate(group):
        count = len(window.scored)
        ids[row, : count + 1], scored[row, :count] = window.ids, window.scored
        real[row, :count] = True
    real[len(group) :, 0] = True  # Some models give NaN or raise for a row that is all masked.
    return WindowBatch(group, ids[:, :-1] * real, ids[:, 1:], real, scored)
