"""Runs a batch so that each window gets the output that it would get alone and unpadded.

Padding on the right cannot change what a causal model predicts, unless the model looks at the
length of its input, as LongRoPE and dynamic NTK scaling do. A shared prompt's cache cannot either,
unless the model handles its cache otherwise than a whole row. The adapters rule out the cases that
a model declares. For the others, the first batch of each greater length is compared with a call
that takes no such shortcut. If they differ, the windows are run one by one.
"""

import logging
import math
from typing import NamedTuple

import numpy as np

from keras_perplexity._backends import Array
from keras_perplexity._backends.arrays import convert_like, to_numpy
from keras_perplexity.corpus.models.adapters.base import Call, ModelAdapter
from keras_perplexity.corpus.models.distances import distances, sample

_logger = logging.getLogger("keras_perplexity.corpus")

# The comparison of two starts takes a median, so most of their positions must differ.
_MIN_DISTINCT_IDS = 5

# Confirming the cache costs a whole window, so it is done again only for this much more length.
_CACHE_RECHECK_FACTOR = 1.25


class Rows(NamedTuple):
    """The input of a batch. Both arrays have the shape `(rows, length)`."""

    ids: np.ndarray
    padding_mask: np.ndarray
    """True at the ids that are no padding."""
    shared_length: int
    """How many first positions need no output, and are equal in several rows."""


class Feeder:
    """Remembers up to which length each shortcut has proved to change nothing."""

    def __init__(
        self, adapter: ModelAdapter, call: Call, probe_ids: np.ndarray, rounding: float
    ) -> None:
        """
        Args:
            call: Returns an array of the shape `(rows, length, ...)`.
            probe_ids: A few short rows, on which the model is known to run.
            rounding: How far apart rounding alone can move two outputs.
        """
        self._adapter = adapter
        self._call = call
        self._probe_ids = probe_ids
        self._rounding = rounding
        _, self._probe_length = probe_ids.shape

        # Up to this length, a row's output has proved not to depend on the length of the input.
        self._independent_up_to: float = self._probe_length
        # From this length on, it is known to depend on it.
        self._dependent_from: float = math.inf
        if adapter.fixed_length is not None:  # Every call has that one length.
            self._independent_up_to = math.inf
        if adapter.max_padded_length is not None:
            self._dependent_from = adapter.max_padded_length + 1
        self._longest_since_reset = 0

        self._cache_works = adapter.run_after_prefix is not None
        self._cache_confirmed_up_to = 0

    def run(self, rows: Rows) -> Array:
        """Return the output for the positions from `rows.shared_length` on."""
        output = self._with_cache(rows) if rows.shared_length else self._in_one_call(rows)
        if output is None:
            return self._one_by_one(rows)
        return output

    def _in_one_call(self, rows: Rows) -> Array | None:
        """Return None if the padding would change the output, or make the model fail."""
        _, length = rows.ids.shape
        is_padded = not rows.padding_mask.all()
        # An input as short as the probe has no shorter one to be compared with.
        is_too_short = length <= self._probe_length and self._adapter.fixed_length is None
        if is_padded and (is_too_short or length >= self._dependent_from):
            return None
        try:
            output = self._call_afresh(rows.ids, rows.padding_mask)
        except _TooLongError:
            if not is_padded:
                raise
            self._dependent_from = length
            return None

        if self._independent_up_to < length < self._dependent_from:
            if self._starts_as_a_short_input(rows, output):
                self._independent_up_to = length
            else:
                self._dependent_from = length
                return None if is_padded else output
        return output

    def _starts_as_a_short_input(self, rows: Rows, output: Array) -> bool:
        """Whether the first row's first positions get the same output when they are fed alone."""
        start = np.s_[0, : self._probe_length]
        if len(set(rows.ids[start][rows.padding_mask[start]])) < _MIN_DISTINCT_IDS:
            # Positions make no difference among equal tokens, so the probe's take their place.
            rows = Rows(rows.ids.copy(), rows.padding_mask.copy(), shared_length=0)
            rows.ids[start] = self._probe_ids[0]
            rows.padding_mask[start] = True
            output = self._call(rows.ids, rows.padding_mask)
        # This call has the probe's shape, which the model is known to take.
        ids = np.resize(rows.ids[start], self._probe_ids.shape)
        padding_mask = np.resize(rows.padding_mask[start], self._probe_ids.shape)
        short_output = self._call(ids, padding_mask)
        self._longest_since_reset = 0  # Any short call resets dynamic NTK scaling.
        is_real = rows.padding_mask[start]
        return self._agree(sample(short_output[0])[is_real], sample(output[start])[is_real])

    def _with_cache(self, rows: Rows) -> Array | None:
        """Return None if running the shared positions apart would change the output."""
        if not self._cache_works:
            return None
        assert self._adapter.run_after_prefix is not None
        _, length = rows.ids.shape
        self._reset_if_needed(rows.shared_length)
        try:
            output = self._adapter.run_after_prefix(self._call, rows.ids, rows.shared_length)
        except Exception:  # If the cache is not the cause, the error comes again without it.
            _logger.debug("Prompts are not shared, as the model's cache fails.", exc_info=True)
            self._cache_works = False
            return None

        # What a model does with its cache can change with the length, as a sliding window does.
        if length > _CACHE_RECHECK_FACTOR * self._cache_confirmed_up_to:
            longest_row = int(rows.padding_mask.sum(axis=1).argmax())
            alone = self._alone(rows, longest_row)
            if not self._agree(sample(alone), sample(output[longest_row, : len(alone)])):
                self._cache_works = False
                return None
            self._cache_confirmed_up_to = length
        return output

    def _one_by_one(self, rows: Rows) -> Array:
        num_rows, length = rows.ids.shape
        outputs = []
        for row in range(num_rows):
            alone = self._alone(rows, row)
            # The last position is repeated in place of padding, whose output nobody reads.
            positions = np.minimum(np.arange(length - rows.shared_length), len(alone) - 1)
            outputs.append(to_numpy(alone)[positions])
        return convert_like(np.stack(outputs), like=alone)

    def _alone(self, rows: Rows, row: int) -> Array:
        """Feed one row without its padding, and return its output from the shared length on."""
        ids = rows.ids[row][rows.padding_mask[row]][None]
        output = self._call_afresh(ids, np.ones(ids.shape, "bool"))
        return output[0, rows.shared_length :]

    def _agree(self, first: np.ndarray, second: np.ndarray) -> bool:
        """Rounding can make a router pick other experts at a few positions, hence the median."""
        if first.shape != second.shape:
            return False
        return bool(np.median(distances(first, second)) <= self._rounding)

    def _call_afresh(self, ids: np.ndarray, padding_mask: np.ndarray) -> Array:
        _, length = ids.shape
        self._reset_if_needed(length)
        if length > self._independent_up_to:
            self._longest_since_reset = length
        try:
            return self._call(ids, padding_mask)
        except Exception as error:
            if not self._fails_on_length(length, error):
                raise
            raise _TooLongError(
                f"`{self._adapter.name}` runs on {self._probe_length} tokens, but not on {length}. "
                f"If that is past its positions, lower `context_length`. It raised: {error!r}"
            ) from error

    def _reset_if_needed(self, length: int) -> None:
        """Dynamic NTK scaling keeps the frequencies of a long input until it gets a short one."""
        if length < self._longest_since_reset:
            self._call(self._probe_ids, np.ones(self._probe_ids.shape, "bool"))
            self._longest_since_reset = 0

    def _fails_on_length(self, length: int, error: Exception) -> bool:
        """Whether the model fails on any input of this length, but not on a short one."""
        is_out_of_memory = "memory" in repr(error).lower()  # Each framework has its own class.
        if length <= self._probe_length or is_out_of_memory:
            return False
        return self._runs_on(self._probe_length) and not self._runs_on(length)

    def _runs_on(self, length: int) -> bool:
        ids = np.resize(self._probe_ids, (1, length))
        try:
            self._call(ids, np.ones(ids.shape, "bool"))
        except Exception:
            return False
        return True


class _TooLongError(ValueError):
    """The model fails on inputs of some length."""
