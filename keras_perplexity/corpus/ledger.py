"""Adds up the figures of a run into the columns of a report.

Batches bring windows out of order. So a document stays open until its windows, and those of all
earlier documents, are scored. It is then entered into the columns, and counts as done. At any
moment, also after an interruption, the ledger can report the documents that are done.
"""

import array
import collections
import dataclasses
from typing import NamedTuple

import numpy as np

from keras_perplexity.corpus.batching import WindowBatch
from keras_perplexity.corpus.report.columns import Columns, dtype_of
from keras_perplexity.corpus.report.protocol import Protocol
from keras_perplexity.corpus.report.report import Report
from keras_perplexity.corpus.scorer import BatchFigures
from keras_perplexity.corpus.windows import Window

# Every quantity is summed for each window. Only these are also summed for each position.
_SUMMED_BY_POSITION = ("tokens", "nll", "reference_nll")

_PositionSums = dict[str, np.ndarray]
"""For each quantity, its sum at each position, up to the length of the longest window so far."""


class _ScoredWindow(NamedTuple):
    """What is left of a window once it is scored."""

    batch_sums: dict[str, list[float]]
    """For each quantity, its sum over each row of the window's batch."""
    row: int
    kept_tokens: Columns | None


@dataclasses.dataclass(slots=True)
class _OpenDocument:
    """A document whose windows, or those of an earlier one, are still to be scored."""

    facts: dict[str, int]
    window_count: int
    scored_windows: dict[int, _ScoredWindow]
    """The keys are the windows' numbers."""
    position_sums: _PositionSums


class _Checkpoint(NamedTuple):
    """How much of the ledger belongs to documents that are done.

    Ctrl-C can strike while a document is half entered. A checkpoint is never changed, but
    replaced in one step, and a report reads no further than it says.
    """

    documents: int
    windows: int
    column_lengths: dict[str, int]
    position_sums: _PositionSums


class _GrowingColumns(dict[str, array.array]):
    """Columns that start empty when first used, and take only 8 bytes for each value."""

    def __missing__(self, name: str) -> array.array:
        type_code = "d" if dtype_of(name) == "float64" else "q"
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
        self._window_sums: dict[str, array.array] = collections.defaultdict(
            lambda: array.array("d")
        )
        self._done = _Checkpoint(documents=0, windows=0, column_lengths={}, position_sums={})
        self.documents_read = 0
        self.windows_read = 0

    @property
    def documents_done(self) -> int:
        return self._done.documents

    def open_document(self, facts: dict[str, int], window_count: int) -> None:
        """Expect the next document. Its `facts` become its row of the `document_*` columns."""
        document = _OpenDocument(facts, window_count, scored_windows={}, position_sums={})
        self._open_documents[self.documents_read] = document
        self.documents_read += 1
        self.windows_read += window_count

    def add(self, batch: WindowBatch, figures: BatchFigures) -> None:
        """Credit each window of a batch to its document."""
        batch_sums = {}
        summed_by_position = {}
        for quantity, values in figures.by_quantity().items():
            batch_sums[quantity] = values.sum(axis=1).tolist()
            if quantity in _SUMMED_BY_POSITION:
                summed_by_position[quantity] = values

        for row, window in enumerate(batch.windows):
            document = self._open_documents[window.document]
            kept_tokens = None
            if self._keep_tokens:
                kept_tokens = _token_columns(window, figures, row)
            document.scored_windows[window.number] = _ScoredWindow(batch_sums, row, kept_tokens)
            for quantity, values in summed_by_position.items():
                _add_by_position(document.position_sums, quantity, values[row, : window.length])
        self.close_finished_documents()

    def close_finished_documents(self) -> None:
        """Enter the open documents in order, up to the first that still lacks a window."""
        index = self._done.documents
        windows = self._done.windows
        position_sums = {name: sums.copy() for name, sums in self._done.position_sums.items()}

        while index in self._open_documents:
            document = self._open_documents[index]
            if len(document.scored_windows) < document.window_count:
                break
            del self._open_documents[index]
            self._enter(index, document)
            for quantity, sums in document.position_sums.items():
                _add_by_position(position_sums, quantity, sums)
            windows += document.window_count
            index += 1

        self._done = _Checkpoint(
            documents=index,
            windows=windows,
            column_lengths={name: len(column) for name, column in self._columns.items()},
            position_sums=position_sums,
        )

    def report(self) -> Report | None:
        """Return the report of the documents that are done, or None if they have no window."""
        done = self._done
        if done.windows == 0:
            return None

        columns = {}
        for name, length in done.column_lengths.items():
            columns[name] = np.array(self._columns[name])[:length]
        for quantity, sums in self._window_sums.items():
            dtype = dtype_of(quantity)
            columns[f"window_{quantity}"] = np.array(sums)[: done.windows].astype(dtype)
            if quantity in done.position_sums:
                reached = done.position_sums[quantity]
                unreached = self._protocol.context_length - len(reached)
                columns[f"position_{quantity}"] = np.pad(reached, (0, unreached)).astype(dtype)
        return Report(self._protocol, columns)

    def _enter(self, index: int, document: _OpenDocument) -> None:
        """Append the rows of a document, of its windows and of any kept tokens."""
        for fact, value in document.facts.items():
            self._columns[f"document_{fact}"].append(value)
        for number in range(document.window_count):
            window = document.scored_windows[number]
            self._columns["window_document"].append(index)
            for quantity, row_sums in window.batch_sums.items():
                self._window_sums[quantity].append(row_sums[window.row])
            if window.kept_tokens is not None:
                for name, values in window.kept_tokens.items():
                    self._columns[name].extend(values.tolist())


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
