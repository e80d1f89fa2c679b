"""Cuts documents into windows, and groups windows into batches. Pure NumPy."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

BATCH_TOKENS = 2048


@dataclasses.dataclass(frozen=True)
class Protocol:
    """The choices that a figure depends on, besides the model and the documents."""

    context_length: int
    stride: int
    bos_token_id: int | None
    repeat_bos: bool
    vocabulary_size: int


class Window(NamedTuple):
    number: int
    """Its place among all windows of the corpus."""
    ids: np.ndarray
    """The inputs are `ids[:-1]`, and the targets `ids[1:]`."""
    skipped: int
    """How many targets an earlier window has scored."""


class Batch(NamedTuple):
    """Arrays of shape `(windows, length)`, padded on the right."""

    numbers: list[int]
    inputs: np.ndarray
    targets: np.ndarray
    real: np.ndarray
    scored: np.ndarray


def starts(length: int, protocol: Protocol) -> range:
    """Where the windows begin in a sequence of `length` ids, any BOS included."""
    if length < 2:
        return range(0)
    beyond_first = max(0, length - 1 - protocol.context_length)
    return range(0, beyond_first + protocol.stride, protocol.stride)


def cut(sequence: np.ndarray, protocol: Protocol, first_number: int) -> Iterator[Window]:
    """Yield windows that score each id but the first exactly once."""
    for number, start in enumerate(starts(len(sequence), protocol), first_number):
        ids = sequence[start : start + protocol.context_length + 1].copy()
        if protocol.repeat_bos:
            ids[0] = protocol.bos_token_id
        yield Window(number, ids, protocol.context_length - protocol.stride if start else 0)


def round_up(length: int, coarse: bool) -> int:
    """Round to one of few sizes: one for each doubling if `coarse`, and otherwise four."""
    power = 1 << (length - 1).bit_length()
    step = max(16, power) if coarse else max(2, power // 8)
    return -(-length // step) * step


def batches(
    windows: Iterable[Window], size: int | None, shortest: int, longest: int, coarse: bool
) -> Iterator[Batch]:
    """Group windows of like length. Each padded length gives at most two shapes."""
    waiting = collections.defaultdict(list)
    for window in windows:
        length = max(shortest, min(longest, round_up(len(window.ids) - 1, coarse)))
        waiting[length].append(window)
        if len(waiting[length]) >= (size or BATCH_TOKENS // length):
            yield _pad(waiting.pop(length), length)
    for length, group in waiting.items():
        yield _pad(group, length)


def _pad(group: list[Window], length: int) -> Batch:
    ids = np.zeros((len(group), length + 1), "int32")
    for row, window in zip(ids, group, strict=True):
        row[: len(window.ids)] = window.ids
    positions = np.arange(length)
    real = positions < np.array([[len(window.ids) - 1] for window in group])
    scored = real & (positions >= np.array([[window.skipped] for window in group]))
    return Batch([window.number for window in group], ids[:, :-1] * real, ids[:, 1:], real, scored)
