"""Groups windows of similar length into padded batches, which the `scorer` runs.

Padding wastes work, but a backend that compiles pays for every new shape. So lengths are
rounded up to one of a few, and each window waits in a bucket for others of its rounded length.
Windows of a bucket that have equal inputs, and differ only in their last target, share a row.
"""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from keras_perplexity.corpus import prefixes
from keras_perplexity.corpus.models.feeder import Rows
from keras_perplexity.corpus.windows import Window

# Unless the user gives a batch size, a batch has as many rows as hold this many tokens.
BATCH_TOKENS = 2048
# A shared prefix costs a row only its cached keys and values, so such a batch may hold more.
_BATCH_TOKENS_WITH_PREFIXES = 4 * BATCH_TOKENS

# An interrupted run can report only the documents before the first window that still waits.
# So a window waits only while this many batches' worth of windows are read.
_MAX_WAIT_IN_BATCHES = 8

_SIZES_PER_DOUBLING = 4
_MIN_STEP_FOR_FEW_SHAPES = 16  # Rounded sizes are multiples of this.


class WindowBatch(NamedTuple):
    """Windows as arrays of one length, padded on the right and perhaps with further rows."""

    windows: list[Window]
    rows: Rows
    """What the model is fed."""
    row_of_window: np.ndarray
    targets: np.ndarray
    """A row for each window, and then one for each row of padding."""
    scored: np.ndarray
    """True at the targets that count."""

    @property
    def targets_match_output(self) -> bool:
        """Whether the model's output has exactly one position for each target."""
        return self.rows.shared_length == 0 and len(self.targets) == len(self.rows.ids)


class BatchShapes(NamedTuple):
    """Which shapes the batches may have."""

    batch_size: int | None
    """The most rows, or None for as many as hold `BATCH_TOKENS`."""
    min_length: int
    max_length: int
    max_padded_length: int
    """No window is padded beyond this length."""
    few_shapes: bool
    """Whether to accept more padding for fewer shapes, as the backend compiles each."""
    shares_prefixes: bool


class _Key(NamedTuple):
    """What the windows of a bucket have in common."""

    padded_length: int
    shared_length: int


@dataclasses.dataclass
class _Bucket:
    """Windows that wait to fill a batch."""

    key: _Key
    capacity: int
    """The most rows."""
    opened_at: float
    """How many batches' worth of windows had been read before its first."""
    windows: list[Window] = dataclasses.field(default_factory=list)
    row_of_window: list[int] = dataclasses.field(default_factory=list)
    row_of_inputs: dict[bytes, int] = dataclasses.field(default_factory=dict)

    def can_take(self, window: Window) -> bool:
        return self.num_rows < self.capacity or window.inputs.tobytes() in self.row_of_inputs

    def add(self, window: Window) -> None:
        row = self.row_of_inputs.setdefault(window.inputs.tobytes(), self.num_rows)
        self.windows.append(window)
        self.row_of_window.append(row)

    def has_room_for(self, group: prefixes.Group) -> bool:
        """A group that shares a prefix is not cut in two, as its prefix would then run twice."""
        return not group.shared_length or self.num_rows + len(group.windows) <= self.capacity

    @property
    def num_rows(self) -> int:
        return len(self.row_of_inputs)


def round_up(size: int, *, few_shapes: bool) -> int:
    """Round up to one of four sizes for each doubling, or to just one if `few_shapes`."""
    next_power_of_two = 1 << (size - 1).bit_length()
    if few_shapes:
        step = max(_MIN_STEP_FOR_FEW_SHAPES, next_power_of_two)
    else:
        # A doubling spans half of that power. Above 32, this gives 40, 48, 56 and 64.
        step = max(1, next_power_of_two // (2 * _SIZES_PER_DOUBLING))
    steps = (size + step - 1) // step
    return steps * step


def batches(windows: Iterable[Window], shapes: BatchShapes) -> Iterator[WindowBatch]:
    """Yield each window in exactly one batch, though not in the order given."""
    if shapes.shares_prefixes:
        groups = prefixes.groups_by_prefix(windows, max_length=shapes.max_padded_length)
    else:
        groups = prefixes.groups_of_one(windows)
    buckets = _Buckets(shapes)
    try:
        for group in groups:
            yield from buckets.add(group)
    except Exception:
        # A document cannot be read. Those before it are still scored, for the partial report.
        yield from buckets.empty_all()
        raise
    yield from buckets.empty_all()


class _Buckets:
    def __init__(self, shapes: BatchShapes) -> None:
        self._shapes = shapes
        self._waiting: dict[_Key, _Bucket] = {}  # The oldest bucket comes first.
        self._batches_read = 0.0

    def add(self, group: prefixes.Group) -> Iterator[WindowBatch]:
        """Add the group's windows, and yield the batches that are full or have waited too long."""
        key = self._key_for(group)
        bucket = self._waiting.get(key)
        if bucket is not None and not bucket.has_room_for(group):
            yield self._empty(bucket)
            bucket = None
        for window in group.windows:
            if bucket is not None and not bucket.can_take(window):
                yield self._empty(bucket)
                bucket = None
            if bucket is None:
                bucket = _Bucket(key, self._capacity(key), opened_at=self._batches_read)
                self._waiting[key] = bucket
            bucket.add(window)
            self._batches_read += 1 / bucket.capacity
        assert bucket is not None
        group_was_cut = len(bucket.windows) < len(group.windows)
        if group_was_cut:
            # The model keeps only its last prefix, so the rest of the group must follow at once.
            yield self._empty(bucket)

        while self._waiting:
            oldest = next(iter(self._waiting.values()))
            if self._batches_read - oldest.opened_at <= _MAX_WAIT_IN_BATCHES:
                break
            yield self._empty(oldest, num_rows=self._rows_when_overdue(oldest))

    def empty_all(self) -> Iterator[WindowBatch]:
        for bucket in list(self._waiting.values()):
            yield self._empty(bucket)

    def _empty(self, bucket: _Bucket, num_rows: int | None = None) -> WindowBatch:
        del self._waiting[bucket.key]
        return _pad(bucket, num_rows or bucket.num_rows)

    def _key_for(self, group: prefixes.Group) -> _Key:
        shapes = self._shapes
        shared_length = group.shared_length
        length = max([window.length for window in group.windows])
        # A row that runs alone gains nothing from padding, unless that saves a compilation.
        padding_helps = shapes.few_shapes or shapes.batch_size != 1
        if padding_helps and length <= shapes.max_padded_length:
            # Only what follows a shared prefix is rounded. Groups rarely have prefixes of equal
            # length, so it is rounded coarsely, which lets more of them share a bucket.
            few_shapes = shapes.few_shapes or shared_length > 0
            rounded = shared_length + round_up(length - shared_length, few_shapes=few_shapes)
            length = min(rounded, shapes.max_padded_length, shapes.max_length)
        return _Key(max(length, shapes.min_length), shared_length)

    def _capacity(self, key: _Key) -> int:
        if self._shapes.batch_size is not None:
            return self._shapes.batch_size
        rows = BATCH_TOKENS // (key.padded_length - key.shared_length)
        if key.shared_length:
            rows = min(rows, _BATCH_TOKENS_WITH_PREFIXES // key.padded_length)
        return max(1, rows)

    def _rows_when_overdue(self, bucket: _Bucket) -> int:
        if not self._shapes.few_shapes:
            return bucket.num_rows
        # Each number of rows costs a compilation, so there are only three.
        allowed_rows = [bucket.capacity // 4, bucket.capacity // 2, bucket.capacity]
        return min(rows for rows in allowed_rows if rows >= bucket.num_rows)


def _pad(bucket: _Bucket, num_rows: int) -> WindowBatch:
    length = bucket.key.padded_length
    if bucket.key.shared_length:  # Only torch shares prefixes, and there any length is as good.
        length = max(window.length for window in bucket.windows)
    num_padding_rows = num_rows - bucket.num_rows
    inputs = np.zeros((num_rows, length), "int32")
    padding_mask = np.zeros((num_rows, length), "bool")
    targets = np.zeros((len(bucket.windows) + num_padding_rows, length), "int32")
    scored = np.zeros(targets.shape, "bool")
    for index, (window, row) in enumerate(zip(bucket.windows, bucket.row_of_window, strict=True)):
        inputs[row, : window.length] = window.inputs
        padding_mask[row, : window.length] = True
        targets[index, : window.length] = window.targets
        scored[index, : window.length] = window.scored

    # Some models give NaN or raise for a row that is all masked, so rows of padding keep a token.
    padding_mask[bucket.num_rows :, 0] = True
    rows = Rows(inputs, padding_mask, bucket.key.shared_length)
    return WindowBatch(bucket.windows, rows, np.array(bucket.row_of_window), targets, scored)
