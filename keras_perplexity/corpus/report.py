"""`Report`: what `evaluate_corpus` returns."""

import dataclasses
import functools
import os
from collections.abc import Iterable
from typing import Any

import numpy as np

from keras_perplexity.corpus import statistics, storage
from keras_perplexity.corpus.figures import Figures, exp
from keras_perplexity.corpus.windows import Protocol

_TEXT_SIZES = ("document_words", "document_characters", "document_bytes")


class Report(Figures):
    """The figures of a corpus (see `Figures`), and of each of its documents.

    Attributes:
        protocol: The window settings and vocabulary size that produced it.
        columns: The underlying arrays, named `document_*`, `window_*` and `position_*`.
            They are the saved format, described in docs/corpus.md.
    """

    def __init__(self, protocol: Protocol, columns: storage.Columns) -> None:
        words, characters, size = (
            int(columns[name].sum()) if name in columns else None for name in _TEXT_SIZES
        )
        nll, tokens = float(columns["window_nll"].sum()), int(columns["window_tokens"].sum())
        super().__init__(nll, tokens, words, characters, size, protocol.bos_token_id is not None)
        self.protocol, self.columns = protocol, columns

    @functools.cached_property
    def documents(self) -> tuple[Figures, ...]:
        """The figures of each document, in the order given."""
        nll, tokens = self._per_document("nll").tolist(), self._per_document("tokens").tolist()
        sizes = [
            self.columns[name].tolist() if name in self.columns else [None] * len(nll)
            for name in _TEXT_SIZES
        ]
        return tuple(map(Figures, nll, tokens, *sizes, [self.complete] * len(nll)))

    def interval(self, level: float = 0.95) -> tuple[float, float]:
        """A confidence interval for `perplexity` that allows for correlated tokens.

        It treats documents as independent, or runs of windows if documents are few.
        """
        margin = statistics.margin(*clusters(self, self, self._per_document("tokens")), level)
        return exp(self.nll / self.tokens - margin), exp(self.nll / self.tokens + margin)

    def merge(self, *others: "Report | Iterable[Report]") -> "Report":
        """Return the report of this one's documents followed by those of `others`."""
        reports = [r for x in (self, *others) for r in (x if isinstance(x, Iterable) else [x])]
        for report in reports:
            if not isinstance(report, Report):
                raise ValueError(f"Only reports can be merged. Received: {report!r}")
            ours, theirs = reports[0]._settings(), report._settings()
            if gaps := [f"{k} is {v} and {theirs[k]}" for k, v in ours.items() if v != theirs[k]]:
                raise ValueError(f"Cannot merge reports whose protocols differ: {', '.join(gaps)}.")
        counts = [len(report.columns["document_ids_hash"]) for report in reports]
        columns = {}
        for name in reports[0].columns:
            parts = [report.columns[name] for report in reports]
            if name == "window_document":
                parts = list(map(np.add, parts, np.cumsum([0, *counts[:-1]])))
            columns[name] = np.sum(parts, 0) if "position" in name else np.concatenate(parts)
        return Report(reports[0].protocol, columns)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report as versioned JSON."""
        storage.save(path, self.protocol, self.columns)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Report":
        """Read a report that `save` wrote."""
        return cls(*storage.load(path))

    def plot(self) -> Any:
        """Return a matplotlib figure of loss by position and its spread over documents."""
        from keras_perplexity.corpus.plot import draw

        nll, tokens = self._per_document("nll"), self._per_document("tokens")
        return draw(self.columns["position_nll"], self.columns["position_tokens"], nll, tokens)

    def _per_document(self, name: str) -> np.ndarray:
        values, count = self.columns[f"window_{name}"], len(self.columns["document_ids_hash"])
        return np.bincount(self.columns["window_document"], values, count).astype(values.dtype)

    def _settings(self) -> dict[str, Any]:
        return dataclasses.asdict(self.protocol) | {
            "input": "ids" if self.bytes is None else "text"
        }

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Report)
            and self._settings() == other._settings()
            and all(np.array_equal(v, other.columns[k], True) for k, v in self.columns.items())
        )

    def __repr__(self) -> str:
        rows = {"perplexity": f"{self.perplexity:.6g}"}
        if len(self.columns["window_nll"]) > 1:
            rows["95% interval"] = "{:.6g} to {:.6g}".format(*self.interval())
        names = ["bits_per_token"]
        if self.complete and self.bytes is not None:
            names += ["word_perplexity", "bits_per_word", "bits_per_character", "bits_per_byte"]
        rows |= {name.replace("_", " "): f"{getattr(self, name):.6g}" for name in names}
        rows["total nats"] = f"{self.nll:,.2f}"
        rows["scored tokens"] = f"{self.tokens:,}"
        rows["documents"] = f"{len(self.columns['document_ids_hash']):,}"
        rows["protocol"] = (
            f"context {self.protocol.context_length}, stride {self.protocol.stride}, "
        )
        if self.complete:
            where = "every window" if self.protocol.repeat_bos else "each document"
            rows["protocol"] += f"BOS {self.protocol.bos_token_id} before {where}"
        else:
            rows["protocol"] += "no BOS"
        return "\n".join(f"{name:<20}{value}" for name, value in rows.items())


def clusters(report: Report, guide: Report, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the nats and the size of each nearly independent part of `report`.

    Args:
        guide: A report on the same documents, at whose windows' ends runs are cut.
        sizes: Each document's size, in the unit of the figure.
    """
    if statistics.enough_documents(sizes):
        return report._per_document("nll"), sizes
    ends = statistics.run_ends(_window_ends(guide, sizes))
    running = np.append(0, np.cumsum(report.columns["window_nll"]))
    nll = np.interp(ends, np.append(0, _window_ends(report, sizes)), running)
    with np.errstate(invalid="ignore"):
        return np.diff(nll, prepend=0), np.diff(ends, prepend=0)


def _window_ends(report: Report, sizes: np.ndarray) -> np.ndarray:
    """Where each window ends in the corpus, if a document's tokens share its size evenly."""
    tokens = np.append(0, np.cumsum(report._per_document("tokens")))
    return np.interp(
        np.cumsum(report.columns["window_tokens"]), tokens, np.append(0, sizes.cumsum())
    )
