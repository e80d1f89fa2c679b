"""`Report`: what `evaluate_corpus` returns.

The class derives figures from its `columns`. It hands selecting, merging, printing, saving and
plotting to the modules beside it.
"""

import functools
import math
import os
from collections.abc import Iterable
from typing import Any

import numpy as np

from keras_perplexity.corpus.report import merging, printing, selection, statistics, storage
from keras_perplexity.corpus.report.clusters import cluster
from keras_perplexity.corpus.report.columns import (
    Columns,
    Contents,
    document_count,
    has_reference,
    sum_by_document,
    upgraded,
)
from keras_perplexity.corpus.report.figures import DocumentFigures, Figures, exp
from keras_perplexity.corpus.report.protocol import Protocol

# Each figure that has an interval comes from the mean per token of one quantity.
_QUANTITY_OF_FIGURE = {
    "perplexity": "nll",
    "kl_divergence": "divergence",
    "top_token_agreement": "agreements",
}


class Report(Figures):
    """The figures of a corpus (see `Figures`), and of each of its documents.

    Attributes:
        protocol: The window settings and vocabulary size that produced it.
        columns: The underlying arrays, named `document_*`, `window_*`, `position_*` and
            `token_*`. They are the saved format, described in docs/corpus.md.
    """

    def __init__(self, protocol: Protocol, columns: Columns) -> None:
        columns = upgraded(columns)
        super().__init__(
            nll=float(columns["window_nll"].sum()),
            tokens=int(columns["window_tokens"].sum()),
            words=_text_size(columns, "document_words"),
            characters=_text_size(columns, "document_characters"),
            bytes=_text_size(columns, "document_bytes"),
            complete=protocol.bos_token_id is not None or protocol.prompted,
            lost_bytes=_text_size(columns, "document_lost_bytes") or 0,
        )
        self.protocol = protocol
        self.columns = columns

    @functools.cached_property
    def documents(self) -> tuple[DocumentFigures, ...]:
        """The figures of each document, in the order given."""
        nll = sum_by_document(self.columns, "nll").tolist()
        tokens = sum_by_document(self.columns, "tokens").tolist()
        words = _text_size_by_document(self.columns, "document_words")
        characters = _text_size_by_document(self.columns, "document_characters")
        byte_counts = _text_size_by_document(self.columns, "document_bytes")
        lost_bytes = _text_size_by_document(self.columns, "document_lost_bytes")
        token_ids = _kept_tokens_by_document(self.columns, "token_id")
        token_nll = _kept_tokens_by_document(self.columns, "token_nll")
        return tuple(
            DocumentFigures(
                nll=nll[index],
                tokens=tokens[index],
                words=words[index],
                characters=characters[index],
                bytes=byte_counts[index],
                complete=self.complete,
                lost_bytes=lost_bytes[index] or 0,
                token_ids=token_ids[index],
                token_nll=token_nll[index],
            )
            for index in range(document_count(self.columns))
        )

    @property
    def reference(self) -> "Report":
        """The report of the reference model, on the same documents."""
        self._require_reference()
        columns = dict(self.columns)
        del columns["window_divergence"]
        del columns["window_agreements"]
        # The reference's losses take the place of the model's.
        for name in self.columns:
            if "reference_" in name:
                columns[name.replace("reference_", "")] = columns.pop(name)
        return Report(self.protocol, columns)

    @property
    def kl_divergence(self) -> float:
        """`sum(p * log(p / q))` in nats per token, for the reference's `p` and the model's `q`."""
        self._require_reference()
        return self._mean_per_token("divergence")

    @property
    def top_token_agreement(self) -> float:
        """The share of positions at which both models put the same token first."""
        self._require_reference()
        return self._mean_per_token("agreements")

    def interval(self, level: float = 0.95, of: str = "perplexity") -> tuple[float, float]:
        """A confidence interval that allows for correlated tokens.

        It treats documents as independent. For a single document it treats runs of windows
        so, and speaks of that text only.

        Args:
            level: The confidence level, between 0 and 1.
            of: `"perplexity"`, `"kl_divergence"` or `"top_token_agreement"`.
        """
        if of not in _QUANTITY_OF_FIGURE:
            raise ValueError(
                f"`of` must be one of {list(_QUANTITY_OF_FIGURE)}. Received: of={of!r}"
            )
        if of != "perplexity":
            self._require_reference()

        quantity = _QUANTITY_OF_FIGURE[of]
        document_sizes = sum_by_document(self.columns, "tokens")
        clusters = cluster(self.columns, quantity, document_sizes, cut_like=self.columns)
        margin = statistics.margin(clusters, level)
        mean = self._mean_per_token(quantity)
        low = mean - margin
        high = mean + margin

        if of == "perplexity":
            # No loss is negative, so no perplexity lies below 1.
            return exp(max(low, 0.0)), exp(high)
        if of == "kl_divergence":
            return max(low, 0.0), high
        return max(low, 0.0), min(high, 1.0)

    def __getitem__(self, indices: Any) -> "Report":
        """Return the report of some documents: a slice, positions or a boolean mask."""
        return Report(self.protocol, selection.select(self.columns, indices))

    __iter__ = None  # Python would otherwise iterate through `__getitem__`.

    def merge(self, *others: "Report | Iterable[Report]") -> "Report":
        """Return the report of this one's documents followed by those of `others`."""
        shards = []
        for report in _flatten([self, *others]):
            if not isinstance(report, Report):
                raise ValueError(f"Only reports can be merged. Received: {report!r}")
            shards.append(Contents(report.protocol, report.columns))
        merged = merging.merge(shards)
        return Report(merged.protocol, merged.columns)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report as versioned JSON."""
        storage.save(path, Contents(self.protocol, self.columns))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Report":
        """Read a report that `save` wrote."""
        stored = storage.load(path)
        return cls(stored.protocol, stored.columns)

    def plot(self) -> Any:
        """Return a matplotlib figure of loss by position and its spread over documents."""
        # Import only now, because matplotlib is optional.
        from keras_perplexity.corpus.report.plot import draw

        return draw(self.columns)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Report):
            return False
        if self.protocol != other.protocol or self.columns.keys() != other.columns.keys():
            return False
        return all(
            np.array_equal(values, other.columns[name], equal_nan=True)
            for name, values in self.columns.items()
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        # The rest is derived anew, as a pickle of an older release holds it in an older form.
        Report.__init__(self, state["protocol"], state["columns"])

    def __repr__(self) -> str:
        return printing.format_report(self)

    def _mean_per_token(self, quantity: str) -> float:
        if self.tokens == 0:
            return math.nan
        total = float(self.columns[f"window_{quantity}"].sum())
        return total / self.tokens

    def _require_reference(self) -> None:
        if not has_reference(self.columns):
            raise ValueError("This needs a second model: pass `evaluate_corpus` a `reference`.")


def _text_size(columns: Columns, name: str) -> int | None:
    """Return the corpus's words, characters or bytes, or None if it was given as ids."""
    if name not in columns:
        return None
    return int(columns[name].sum())


def _text_size_by_document(columns: Columns, name: str) -> list[int] | list[None]:
    """Return each document's words, characters or bytes, or None for each that was ids."""
    if name not in columns:
        return [None] * document_count(columns)
    return columns[name].tolist()


def _kept_tokens_by_document(columns: Columns, name: str) -> list[np.ndarray] | list[None]:
    """Return each document's part of a token column, or None for each if no tokens were kept."""
    if name not in columns:
        return [None] * document_count(columns)
    document_ends = np.cumsum(sum_by_document(columns, "tokens"))
    # A copy would double the memory. The parts are read-only views, so the report cannot change.
    values = columns[name].view()
    values.flags.writeable = False
    return np.split(values, document_ends[:-1])


def _flatten(arguments: list[Any]) -> list[Any]:
    """Replace each argument that is an iterable by its items."""
    items: list[Any] = []
    for argument in arguments:
        if isinstance(argument, Iterable) and not isinstance(argument, str | bytes):
            items.extend(argument)
        else:
            items.append(argument)
    return items
