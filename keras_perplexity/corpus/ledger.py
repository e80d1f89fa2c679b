"""Adds up the figures of a run. At any moment it can report the documents that are whole."""

import array
import collections
from typing import Any

import numpy as np

from keras_perplexity.corpus.report import storage
from keras_perplexity.corpus.report.report import Report
from keras_perplexity.corpus.windows import Protocol, Window, WindowBatch


class _Open:
    """A document whose windows, or those of an earlier one, are still to be scored."""

    def __init__(self, facts: dict[str, int], windows: int) -> None:
        self.facts, self.missing = facts, windows
        self.sums: list[Any] = [None] * windows
        self.tokens: list[Any] = [None] * windows
        self.positions: Any = None


class Ledger:
    """A few numbers for each document, window and position, and for each token if asked."""

    def __init__(self, protocol: Protocol, names: list[str], keep_tokens: bool) -> None:
        self._protocol, self._names, self._keep_tokens = protocol, names, keep_tokens
        self._losses = {name: i for i, name in enumerate(names) if name.endswith("nll")}
        self._open: collections.OrderedDict[int, _Open] = collections.OrderedDict()
        self._columns: dict[str, array.array] = {}
        self._sums = array.array("d")  # Of all names, for each window.
        # Replaced in one step, so that it is consistent wherever Ctrl-C strikes.
        self._whole: tuple[int, dict[str, int], np.ndarray] = 0, {}, np.zeros((len(names), 0))
        self.documents_read = self.windows_read = 0

    @property
    def documents_done(self) -> int:
        return self._whole[0]

    def open(self, facts: dict[str, int], windows: list[Window]) -> None:
        self._open[self.documents_read] = _Open(facts, len(windows))
        self.documents_read += 1
        self.windows_read += len(windows)

    def add(self, batch: WindowBatch, figures: np.ndarray) -> None:
        for row, (window, sums) in enumerate(
            zip(batch.windows, figures.sum(2).T.tolist(), strict=False)
        ):
            document, values = self._open[window.document], figures[:, row, : len(window.scored)]
            document.sums[window.number] = sums
            document.positions = _add(document.positions, values)
            document.missing -= 1
            if self._keep_tokens:
                document.tokens[window.number] = (
                    window.ids[1:][window.scored],
                    values[:, window.scored],
                )
        self.close()

    def close(self) -> None:
        """Enter the documents that are whole, in order."""
        count, _, positions = self._whole
        positions = positions.copy()
        while self._open and not self._open[count].missing:
            document = self._open.pop(count)
            for name, value in document.facts.items():
                self._column(f"document_{name}").append(value)
            for sums, tokens in zip(document.sums, document.tokens, strict=True):
                self._column("window_document").append(count)
                self._sums.extend(sums)
                if self._keep_tokens:
                    self._column("token_id").extend(tokens[0].tolist())
                    for name, row in self._losses.items():
                        self._column(f"token_{name}").extend(tokens[1][row].tolist())
            if document.sums:
                positions = _add(positions, document.positions)
            count += 1
        self._whole = count, {name: len(x) for name, x in self._columns.items()}, positions

    def report(self) -> Report | None:
        """Of the whole documents, or None if they have nothing scored."""
        _, lengths, positions = self._whole
        if not (windows := lengths.get("window_document")):
            return None
        columns = {name: np.array(self._columns[name])[:length] for name, length in lengths.items()}
        sums = np.array(self._sums)[: windows * len(self._names)].reshape(windows, -1).T
        positions = np.pad(
            positions, [(0, 0), (0, self._protocol.context_length - positions.shape[1])]
        )
        for name, of_windows, of_positions in zip(self._names, sums, positions, strict=True):
            columns[f"window_{name}"] = of_windows.astype(storage.dtype(name))
            if name == "tokens" or name in self._losses:
                columns[f"position_{name}"] = of_positions.astype(storage.dtype(name))
        return Report(self._protocol, columns)

    def _column(self, name: str) -> array.array:
        if name not in self._columns:
            self._columns[name] = array.array("d" if storage.dtype(name) == "float64" else "q")
        return self._columns[name]


def _add(total: np.ndarray | None, part: np.ndarray) -> np.ndarray:
    """Add sums by position, of which either may have more."""
    if total is None or total.shape[1] < part.shape[1]:
        return part.copy() if total is None else _add(part.copy(), total)
    total[:, : part.shape[1]] += part
    return total
