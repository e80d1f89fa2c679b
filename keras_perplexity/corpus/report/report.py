"""`Report`: what `evaluate_corpus` returns."""

import contextlib
import dataclasses
import functools
import math
import os
from collections.abc import Iterable
from typing import Any

import numpy as np

from keras_perplexity.corpus.report import statistics, storage
from keras_perplexity.corpus.report.figures import DocumentFigures, Figures, exp
from keras_perplexity.corpus.windows import Protocol

_TEXT_SIZES = ("document_words", "document_characters", "document_bytes")
_BETWEEN_MODELS = ("window_divergence", "window_agreements")
_FIGURES = {"perplexity": "nll", "kl_divergence": "divergence", "top_token_agreement": "agreements"}
ONE_TEXT = ", for this one text only"


class Report(Figures):
    """The figures of a corpus (see `Figures`), and of each of its documents.

    Attributes:
        protocol: The window settings and vocabulary size that produced it.
        columns: The underlying arrays, named `document_*`, `window_*`, `position_*` and
            `token_*`. They are the saved format, described in docs/corpus.md.
    """

    def __init__(self, protocol: Protocol, columns: storage.Columns) -> None:
        words, characters, size = (
            int(columns[name].sum()) if name in columns else None for name in _TEXT_SIZES
        )
        nll, tokens = float(columns["window_nll"].sum()), int(columns["window_tokens"].sum())
        complete = protocol.bos_token_id is not None or protocol.prompted
        super().__init__(nll, tokens, words, characters, size, complete)
        self.protocol, self.columns = protocol, columns

    @functools.cached_property
    def documents(self) -> tuple[DocumentFigures, ...]:
        """The figures of each document, in the order given."""
        nll, tokens = self._per_document("nll").tolist(), self._per_document("tokens").tolist()
        sizes = [
            self.columns[name].tolist() if name in self.columns else [None] * len(nll)
            for name in _TEXT_SIZES
        ]
        kept = [
            np.split(self.columns[name].copy(), np.cumsum(tokens[:-1], dtype="int64"))
            for name in ("token_id", "token_nll")
            if name in self.columns
        ]
        return tuple(map(DocumentFigures, nll, tokens, *sizes, [self.complete] * len(nll), *kept))

    @property
    def reference(self) -> "Report":
        """The report of the reference model, on the same documents."""
        self._need_reference()
        columns = {k: v for k, v in self.columns.items() if k not in _BETWEEN_MODELS}
        for name in [name for name in columns if "reference" in name]:
            columns[name.replace("reference_", "")] = columns.pop(name)
        return Report(self.protocol, columns)

    @property
    def kl_divergence(self) -> float:
        """`sum(p * log(p / q))` in nats per token, for the reference's `p` and the model's `q`."""
        self._need_reference()
        return self._mean("divergence")

    @property
    def top_token_agreement(self) -> float:
        """The share of positions at which both models put the same token first."""
        self._need_reference()
        return self._mean("agreements")

    def interval(self, level: float = 0.95, of: str = "perplexity") -> tuple[float, float]:
        """A confidence interval that allows for correlated tokens.

        It treats documents as independent. For a single document it treats runs of windows
        so, and speaks of that text only.

        Args:
            of: `"perplexity"`, `"kl_divergence"` or `"top_token_agreement"`.
        """
        if of not in _FIGURES:
            raise ValueError(f"`of` must be one of {list(_FIGURES)}. Received: of={of!r}")
        if of != "perplexity":
            self._need_reference()
        name, sizes = _FIGURES[of], self._per_document("tokens")
        margin = statistics.margin(*clusters(self, self, sizes, name), level)
        low, high = self._mean(name) - margin, self._mean(name) + margin
        if of == "perplexity":
            return exp(low), exp(high)
        return max(low, 0.0), min(high, 1.0) if of == "top_token_agreement" else high

    def __getitem__(self, indices: Any) -> "Report":
        """Return the report of some documents: a slice, positions or a boolean mask."""
        count = len(self.columns["document_ids_hash"])
        given = indices if isinstance(indices, slice) else np.atleast_1d(np.asarray(indices))
        empty = not isinstance(given, slice) and not given.size
        chosen = np.arange(count)[slice(0) if empty else given]
        if chosen.ndim != 1 or not chosen.size or len(np.unique(chosen)) < len(chosen):
            raise ValueError("Choose at least one document, and none of them twice.")
        place = np.full(count, -1)
        place[chosen] = np.arange(len(chosen))

        def rows(owners: np.ndarray) -> np.ndarray:
            order = np.argsort(owners, kind="stable")
            return order[owners[order] >= 0]

        owners = place[self.columns["window_document"]]
        taken: dict[str, Any] = {"document": chosen, "window": rows(owners)}
        if "token_id" in self.columns:
            taken["token"] = rows(np.repeat(owners, self.columns["window_tokens"]))
        if len(taken["window"]) == len(owners):  # Sums by position cannot be taken apart.
            taken["position"] = slice(None)
        columns = self.columns | {"window_document": owners}
        kinds = {name: name.partition("_")[0] for name in columns}
        return Report(
            self.protocol, {k: v[taken[kinds[k]]] for k, v in columns.items() if kinds[k] in taken}
        )

    __iter__ = None  # Python would otherwise iterate through `__getitem__`.

    def merge(self, *others: "Report | Iterable[Report]") -> "Report":
        """Return the report of this one's documents followed by those of `others`."""
        reports = [r for x in (self, *others) for r in (x if isinstance(x, Iterable) else [x])]
        for report in reports:
            if not isinstance(report, Report):
                raise ValueError(f"Only reports can be merged. Received: {report!r}")
            ours, theirs = reports[0]._settings(), report._settings()
            if gaps := [f"{k} is {v} and {theirs[k]}" for k, v in ours.items() if v != theirs[k]]:
                raise ValueError(f"Cannot merge reports whose protocols differ: {', '.join(gaps)}.")
        _refuse_repeats(reports)
        counts = [len(report.columns["document_ids_hash"]) for report in reports]
        columns = {}
        for name in [n for n in reports[0].columns if all(n in r.columns for r in reports)]:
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
        from keras_perplexity.corpus.report.plot import draw

        nll, tokens = self._per_document("nll"), self._per_document("tokens")
        columns = self.columns
        return draw(columns.get("position_nll"), columns.get("position_tokens"), nll, tokens)

    def _mean(self, name: str) -> float:
        return (
            float(self.columns[f"window_{name}"].sum()) / self.tokens if self.tokens else math.nan
        )

    def _need_reference(self) -> None:
        if "window_divergence" not in self.columns:
            raise ValueError("This needs a second model: pass `evaluate_corpus` a `reference`.")

    def _per_document(self, name: str) -> np.ndarray:
        values, count = self.columns[f"window_{name}"], len(self.columns["document_ids_hash"])
        return np.bincount(self.columns["window_document"], values, count).astype(values.dtype)

    def _settings(self) -> dict[str, Any]:
        return dataclasses.asdict(self.protocol) | {
            "input": "ids" if self.bytes is None else "text",
            "keep_tokens": "token_id" in self.columns,
            "reference": "window_divergence" in self.columns,
        }

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Report)
            and self._settings() == other._settings()
            and self.columns.keys() == other.columns.keys()
            and all(np.array_equal(v, other.columns[k], True) for k, v in self.columns.items())
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        Report.__init__(self, state["protocol"], state["columns"])  # The rest is derived.

    def __repr__(self) -> str:
        rows = {"perplexity": f"{self.perplexity:.6g}"}
        scope = "" if has_several(self._per_document("tokens")) else ONE_TEXT
        with contextlib.suppress(ValueError):  # One window has no interval.
            rows["95% interval"] = "{:.6g} to {:.6g}".format(*self.interval()) + scope
        if "window_divergence" in self.columns:
            rows["reference"] = f"perplexity {self.reference.perplexity:.6g}"
            rows["KL divergence"] = f"{self.kl_divergence:.4g} nats per token"
            with contextlib.suppress(ValueError):
                bounds = self.interval(of="kl_divergence")
                rows["KL divergence"] += " (95% interval {:.4g} to {:.4g})".format(*bounds)
            rows["same top token"] = f"{self.top_token_agreement:.2%}"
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
        if self.protocol.bos_token_id is not None:
            where = "every window" if self.protocol.repeat_bos else "each document"
            rows["protocol"] += f"BOS {self.protocol.bos_token_id} before {where}"
        else:
            rows["protocol"] += "no BOS"
        rows["protocol"] += ", full last window" * self.protocol.full_last_window
        rows["protocol"] += ", after prompts" * self.protocol.prompted
        return "\n".join(f"{name:<20}{value}" for name, value in rows.items())


def _refuse_repeats(reports: list[Report]) -> None:
    """Shards may share documents, but one that adds none would only narrow the interval."""
    shards = [
        set(r.columns["document_ids_hash"][r._per_document("tokens") > 0].tolist()) for r in reports
    ]
    seen: set[int] = set()
    for index, shard in enumerate(shards):
        if shard and (shard <= seen or any(other and other <= shard for other in shards[:index])):
            raise ValueError(
                f"Report {index} repeats a shard that is there already: all the documents of one "
                "are among the others. Merge each shard once. For two models, use `compare`."
            )
        seen |= shard


def has_several(sizes: np.ndarray) -> bool:
    """Whether there are documents to cluster by."""
    return bool(np.count_nonzero(sizes) > 1)


def clusters(
    report: Report, guide: Report, sizes: np.ndarray, name: str = "nll"
) -> tuple[np.ndarray, np.ndarray]:
    """Return the sum of `name` and the size of each nearly independent part of `report`.

    Args:
        guide: A report on the same documents, at whose windows' ends runs are cut.
        sizes: Each document's size, in the unit of the figure.
    """
    if has_several(sizes) or not report.tokens:
        return report._per_document(name), sizes
    ends = statistics.run_ends(_window_ends(guide, sizes))
    running = np.append(0, np.cumsum(report.columns[f"window_{name}"]))
    nll = np.interp(ends, np.append(0, _window_ends(report, sizes)), running)
    with np.errstate(invalid="ignore"):
        return np.diff(nll, prepend=0), np.diff(ends, prepend=0)


def _window_ends(report: Report, sizes: np.ndarray) -> np.ndarray:
    """Where each window ends in the corpus, if a document's tokens share its size evenly."""
    tokens = np.append(0, np.cumsum(report._per_document("tokens")))
    return np.interp(
        np.cumsum(report.columns["window_tokens"]), tokens, np.append(0, sizes.cumsum())
    )
