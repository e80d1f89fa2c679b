"""Groups windows of similar length into padded batches, which the `scorer` runs.

Padding wastes work, but a backend that compiles pays for every new shape. So lengths are
rounded up to one of a few, and each window waits in a bucket for others of its rounded length.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from keras_perplexity.corpus.windows import BATCH_TOKENS, Window

# An interrupted run can report only the documents before the first window that still waits.
# So a window waits only while this many batches' worth of windows are read.
_MAX_WAIT_IN_BATCHES = 8

# Rounded sizes are multiples of these.
_MIN_STEP = 2
_MIN_STEP_FOR_FEW_SHAPES = 16


class WindowBatch(NamedTuple):
    """Windows as arrays of shape `(rows, length)`, padded on the right and with further rows."""

    windows: list[Window]
    """The window in each row, up to the rows of padding."""
    inputs: np.ndarray
    targets: np.ndarray
    padding_mask: np.ndarray
    """True at the inputs that the model is to attend to."""
    scored: np.ndarray
    """True at the targets that count."""


class BatchShapes(NamedTuple):
    """Which shapes the batches may have."""

    batch_size: int | None
    """The most rows, or None for as many as hold `BATCH_TOKENS`."""
    min_length: int
    max_length: int
    few_shapes: bool
    """Whether to accept more padding for fewer shapes, as the backend compiles each."""


class _Bucket(NamedTuple):
    """Windows of one padded length that wait to fill a batch."""

    length: int
    capacity: int
    opened_at: float
    """How many batches' worth of windows had been read before its first."""
    windows: list[Window]


def round_up(size: int, *, few_shapes: bool) -> int:
    """Round up to one of four sizes for each doubling, or to just one if `few_shapes`."""
    next_power_of_two = 1 << (size - 1).bit_length()
    if few_shapes:
        step = max(_MIN_STEP_FOR_FEW_SHAPES, next_power_of_two)
    else:
        # A doubling spans half of that power, so this gives four sizes: 40, 48, 56 and 64.
        step = max(_MIN_STEP, next_power_of_two // 8)
    steps = (size + step - 1) // step
    return steps * step


def batches(windows: Iterable[Window], shapes: BatchShapes) -> Iterator[WindowBatch]:
    """Yield each window in exactly one batch, though not in the order given."""
    buckets: dict[int, _Bucket] = {}  # The keys are lengths, and the oldest bucket comes first.
    batches_read = 0.0
    try:
        for window in windows:
            length = _padded_length(window, shapes)
            if length not in buckets:
                capacity = shapes.batch_size or max(1, BATCH_TOKENS // length)
                buckets[length] = _Bucket(length, capacity, opened_at=batches_read, windows=[])
            bucket = buckets[length]
            bucket.windows.append(window)
            batches_read += 1 / bucket.capacity

            if len(bucket.windows) == bucket.capacity:
                del buckets[length]
                yield _pad(bucket, rows=bucket.capacity)

            while buckets:
                oldest = next(iter(buckets.values()))
                if batches_read - oldest.opened_at <= _MAX_WAIT_IN_BATCHES:
                    break
                del buckets[oldest.length]
                yield _pad(oldest, rows=_rows_when_overdue(oldest, shapes))
    except Exception:
        # A document cannot be read. Those before it are still scored, for the partial report.
        yield from _last_batches(buckets.values())
        raise
    yield from _last_batches(buckets.values())


def _padded_length(window: Window, shapes: BatchShapes) -> int:
    rounded = round_up(window.length, few_shapes=shapes.few_shapes)
    return max(shapes.min_length, min(shapes.max_length, rounded))


def _rows_when_overdue(bucket: _Bucket, shapes: BatchShapes) -> int:
    """Return the rows of the batch for a bucket that has waited too long to fill."""
    count = len(bucket.windows)
    if not shapes.few_shapes:
        return count
    # Each number of rows costs a compilation, so there are only three.
    allowed_rows = [bucket.capacity // 4, bucket.capacity // 2, bucket.capacity]
    return min(rows for rows in allowed_rows if rows >= count)


def _last_batches(buckets: Iterable[_Bucket]) -> Iterator[WindowBatch]:
    for bucket in buckets:
        yield _pad(bucket, rows=len(bucket.windows))


def _pad(bucket: _Bucket, rows: int) -> WindowBatch:
    ids = np.zeros((rows, bucket.length + 1), "int32")
    padding_mask = np.zeros((rows, bucket.length), "bool")
    scored = np.zeros((rows, bucket.length), "bool")
    for row, window in enumerate(bucket.windows):
        ids[row, : window.length + 1] = window.ids
        padding_mask[row, : window.length] = True
        scored[row, : window.length] = window.scored

    # Some models give NaN or raise for a row that is all masked, so rows of padding keep a token.
    padding_mask[len(bucket.windows) :, 0] = True
    # The last id of a short window is only a target. Among the inputs, padding takes its place.
    inputs = np.where(padding_mask, ids[:, :-1], 0)
    targets = ids[:, 1:]
    return WindowBatch(bucket.windows, inputs, targets, padding_mask, scored)
