"""Adds up the figures of a run into the columns of a report.

Batches bring windows out of order. So a scored window waits until all earlier ones are scored too,
and is then entered into the columns. A document counts as done once all its windows are entered,
and so are those of the other documents in its item: the packed row or batch that it came in. Also
after an interruption, the ledger can report the documents that are done.
"""

import array
import dataclasses
from typing import NamedTuple

import numpy as np

from keras_perplexity.corpus.batching import WindowBatch
from keras_perplexity.corpus.report.columns import Columns, dtype_of
from keras_perplexity.corpus.report.protocol import Protocol
from keras_perplexity.corpus.report.report import Report
from keras_perplexity.corpus.scorer import BatchFigures
from keras_perplexity.corpus.text.corpora import MID_ITEM
from keras_perplexity.corpus.windows import Window

# Every quantity is summed for each window. Only these are also summed for each position.
_SUMMED_BY_POSITION = ("tokens", "nll", "reference_nll")

_PositionSums = dict[str, np.ndarray]
"""For each quantity, its sum at each position, up to the length of the longest window so far."""


class _ScoredWindow(NamedTuple):
    """What is left of a window once it is scored."""

    batch_sums: dict[str, list[float]]
    """For each `window_*` column, the sum over each row of the window's batch."""
    row: int
    kept_tokens: Columns | None


@dataclasses.dataclass(slots=True)
class _OpenDocument:
    """A document whose windows, or those of an earlier one, are still to be scored."""

    facts: dict[str, int]
    window_count: int
    items_done: int
    """How many of the user's items are done when this document is, or `MID_ITEM`."""
    waiting_windows: dict[int, _ScoredWindow]
    """Those that are scored but not yet entered. The keys are the windows' numbers."""
    position_sums: _PositionSums
    windows_entered: int = 0


class _Checkpoint(NamedTuple):
    """How much of the ledger belongs to documents that are done.

    Ctrl-C can strike while a document is half entered. A checkpoint is never changed, but
    replaced in one step, and a report reads no further than it says.
    """

    documents: int
    items: int
    column_lengths: dict[str, int]
    position_sums: _PositionSums


# The type codes of the `array` module.
_INT32 = "i"
_INT64 = "q"
_FLOAT64 = "d"


class _GrowingColumns(dict[str, array.array]):
    """Columns that start empty when first used, and take at most 8 bytes for each value."""

    def __missing__(self, name: str) -> array.array:
        if name == "token_id":
            type_code = _INT32  # Ids fit in 32 bits. Only the report widens them.
        elif name.startswith("window_") or dtype_of(name) == "float64":
            type_code = _FLOAT64  # The sums of windows are floats even where they count.
        else:
            type_code = _INT64
        self[name] = array.array(type_code)
        return self[name]


class Ledger:
    """Keeps a few numbers for each document, window and position, and for each token if asked.

    Attributes:
        documents_read, windows_read: How many have been opened, whether scored or not.
    """

    def __init__(self, protocol: Protocol, *, keep_tokens: bool) -> None:
        self._protocol = protocol
        self._keep_tokens = keep_tokens
        self._open_documents: dict[int, _OpenDocument] = {}
        self._columns = _GrowingColumns()
        self._position_sums: _PositionSums = {}
        self._documents_entered = 0
        self._done = _Checkpoint(documents=0, items=0, column_lengths={}, position_sums={})
        self.documents_read = 0
        self.windows_read = 0

    @property
    def documents_done(self) -> int:
        return self._done.documents

    @property
    def items_done(self) -> int:
        """How many items of the user's container those documents came in."""
        return self._done.items

    def open_document(self, facts: dict[str, int], window_count: int, items_done: int) -> None:
        """Expect the next document.

        Args:
            facts: These become its row of the `document_*` columns.
            items_done: Where a run can be resumed after it. See `corpora.Row`.
        """
        document = _OpenDocument(
            facts, window_count, items_done, waiting_windows={}, position_sums={}
        )
        self._open_documents[self.documents_read] = document
        self.documents_read += 1
        self.windows_read += window_count

    def add(self, batch: WindowBatch, figures: BatchFigures) -> None:
        """Credit each window of a batch to its document."""
        batch_sums = {}
        summed_by_position = {}
        for quantity, values in figures.by_quantity().items():
            batch_sums[f"window_{quantity}"] = values.sum(axis=1).tolist()
            if quantity in _SUMMED_BY_POSITION:
                summed_by_position[quantity] = values

        for row, window in enumerate(batch.windows):
            document = self._open_documents[window.document]
            kept_tokens = None
            if self._keep_tokens:
                kept_tokens = _token_columns(window, figures, row)
            document.waiting_windows[window.number] = _ScoredWindow(batch_sums, row, kept_tokens)
            for quantity, values in summed_by_position.items():
                _add_by_position(document.position_sums, quantity, values[row, : window.length])
        self.close_finished_documents()

    def close_finished_documents(self) -> None:
        """Enter the open documents in order, up to the first window that is not yet scored."""
        finished = self._take_finished_documents()
        # A checkpoint copies the sums by position, so only the last possible one is made.
        last_to_end_an_item = None
        for document in finished:
            if document.items_done != MID_ITEM:
                last_to_end_an_item = document

        for document in finished:
            self._enter_windows(document)
            self._enter_document(document)
            if document is last_to_end_an_item:
                self._done = self._checkpoint(document.items_done)

        # A long document is entered as it goes, since a waiting window takes far more memory.
        unfinished = self._open_documents.get(self._documents_entered)
        if unfinished is not None:
            self._enter_windows(unfinished)

    def report(self) -> Report | None:
        """Return the report of the documents that are done, or None if they have no window.

        This ends the run. The report shares the columns' memory, which then cannot grow.
        """
        done = self._done
        if "window_document" not in done.column_lengths:
            return None

        columns = {}
        for name, length in done.column_lengths.items():
            values = np.asarray(self._columns[name])[:length]
            columns[name] = values.astype(dtype_of(name), copy=False)
        for quantity, reached in done.position_sums.items():
            unreached = self._protocol.context_length - len(reached)
            sums = np.pad(reached, (0, unreached))
            columns[f"position_{quantity}"] = sums.astype(dtype_of(quantity))
        return Report(self._protocol, columns)

    def _take_finished_documents(self) -> list[_OpenDocument]:
        """Remove and return the open documents before the first that still lacks a window."""
        finished = []
        index = self._documents_entered
        while index in self._open_documents:
            document = self._open_documents[index]
            windows_scored = document.windows_entered + len(document.waiting_windows)
            if windows_scored < document.window_count:
                break
            finished.append(self._open_documents.pop(index))
            index += 1
        return finished

    def _enter_windows(self, document: _OpenDocument) -> None:
        """Append the rows of the next document's windows and kept tokens, as far as they go."""
        while document.windows_entered in document.waiting_windows:
            window = document.waiting_windows.pop(document.windows_entered)
            self._columns["window_document"].append(self._documents_entered)
            for name, row_sums in window.batch_sums.items():
                self._columns[name].append(row_sums[window.row])
            if window.kept_tokens is not None:
                for name, values in window.kept_tokens.items():
                    column = self._columns[name]
                    column.frombytes(values.astype(column.typecode, copy=False).tobytes())
            document.windows_entered += 1

    def _enter_document(self, document: _OpenDocument) -> None:
        """Append the row of the next document, whose windows are all entered."""
        for fact, value in document.facts.items():
            self._columns[f"document_{fact}"].append(value)
        for quantity, sums in document.position_sums.items():
            _add_by_position(self._position_sums, quantity, sums)
        self._documents_entered += 1

    def _checkpoint(self, items_done: int) -> _Checkpoint:
        return _Checkpoint(
            documents=self._documents_entered,
            items=items_done,
            column_lengths={name: len(column) for name, column in self._columns.items()},
            position_sums={name: sums.copy() for name, sums in self._position_sums.items()},
        )


def _token_columns(window: Window, figures: BatchFigures, row: int) -> Columns:
    """Return the id and the losses of each token that the window in `row` scores."""
    targets = window.ids[1:]
    columns = {"token_id": targets[window.scored]}
    columns["token_nll"] = figures.nll[row, : window.length][window.scored]
    if figures.reference_nll is not None:
        columns["token_reference_nll"] = figures.reference_nll[row, : window.length][window.scored]
    return columns


def _add_by_position(sums: _PositionSums, quantity: str, values: np.ndarray) -> None:
    """Add `values` to the sums of a quantity, in place. Either may reach further than the other."""
    total = sums.get(quantity)
    if total is None:
        sums[quantity] = values.copy()
    elif len(total) >= len(values):
        reached = total[: len(values)]
        reached += values
    else:
        longer = values.copy()
        longer[: len(total)] += total
        sums[quantity] = longer
