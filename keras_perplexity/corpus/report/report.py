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
    """The figures of a corpus and of each of its documents.

    `evaluate_corpus` and `Report.load` make reports. Printing one shows its main figures. Each is
    also a property, such as `perplexity` or `bits_per_byte`.

    Attributes:
        nll: The total loss (negative log-likelihood) of the scored tokens, in nats.
        tokens: The number of scored tokens.
        words, characters, bytes: The size of the text, or None if it was given as ids.
        lost_bytes: How many of the bytes the tokenizer is known to have lost.
        complete: Whether first tokens were scored too, which takes a BOS or a prompt.
        protocol: The settings that the figures depend on, such as `context_length` and `stride`.
        columns: The arrays of sums from which all figures come. docs/formats.md describes them.

    Example:
        This model guesses evenly among the 256 bytes.

        >>> import numpy as np
        >>> uniform = lambda ids: np.ones((*ids.shape, 256))
        >>> options = dict(context_length=8, tokenizer=str.encode, bos_token_id=0, verbose=0)
        >>> report = evaluate_corpus(uniform, ["one fish", "two fish"], **options)
        >>> report.tokens, report.words, round(report.perplexity, 2)
        (16, 4, 256.0)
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
        """A tuple with the figures of each document, in the order given.

        Each has `perplexity`, `bits_per_byte`, `nll`, `tokens` and so on, as the report does. With
        `keep_tokens=True` it also has `token_ids` and `token_nll`. For a table, pass the tuple to
        `pandas.DataFrame`.

        Example:
            With `report` from the example of `Report`:

            >>> [round(document.perplexity, 2) for document in report.documents]
            [256.0, 256.0]
        """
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
    def reference(self) -> Report:
        """The reference model's own `Report`, on the same documents.

        Raises:
            ValueError: If `evaluate_corpus` was given no `reference`.

        Example:
            With `uniform` and `options` from the example of `Report`:

            >>> report = evaluate_corpus(uniform, ["one fish"], reference=uniform, **options)
            >>> round(report.reference.perplexity, 2)
            256.0
        """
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
        """How far the model's predictions are from the reference's, in nats per token.

        It is the mean of `sum(p * log(p / q))` over the scored positions, for the reference's
        distribution `p` and the model's `q`. It is 0 if the two predict the same.

        Raises:
            ValueError: If `evaluate_corpus` was given no `reference`.

        Example:
            With `uniform` and `options` from the example of `Report`:

            >>> report = evaluate_corpus(uniform, ["one fish"], reference=uniform, **options)
            >>> round(report.kl_divergence, 6)
            0.0
        """
        self._require_reference()
        return self._mean_per_token("divergence")

    @property
    def top_token_agreement(self) -> float:
        """The share of scored positions, from 0 to 1, where both models rank the same token first.

        Raises:
            ValueError: If `evaluate_corpus` was given no `reference`.

        Example:
            With `uniform` and `options` from the example of `Report`:

            >>> report = evaluate_corpus(uniform, ["one fish"], reference=uniform, **options)
            >>> report.top_token_agreement
            1.0
        """
        self._require_reference()
        return self._mean_per_token("agreements")

    def interval(self, level: float = 0.95, of: str = "perplexity") -> tuple[float, float]:
        """Return a confidence interval, which says how much a figure depends on the documents.

        Nearby tokens are hard or easy together, so whole documents are the independent samples. A
        single document is cut into runs of windows, and its interval speaks of that text only.

        Args:
            level: The confidence level, between 0 and 1.
            of: The figure: `"perplexity"`, `"kl_divergence"` or `"top_token_agreement"`.

        Returns:
            The low and the high end. Both are NaN if a loss is not finite.

        Raises:
            ValueError: If `level` or `of` is not valid, if fewer than two windows were scored, or
                if the figure needs a `reference` and there was none.

        Example:
            With `report` from the example of `Report`:

            >>> low, high = report.interval(0.99)
            >>> round(low), round(high)  # This model finds all documents equally hard.
            (256, 256)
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

    def __getitem__(self, indices: Any) -> Report:
        """Return the report of some of the documents, without running the model again.

        Args:
            indices: A position, a list of positions, a slice or a boolean mask.

        Returns:
            A `Report` of those documents, in that order. Unless it has all the windows, its plot
            lacks the loss by position.

        Raises:
            IndexError: If a position is out of range, or a mask has the wrong length.
            ValueError: If no document is chosen, or one is chosen twice.

        Example:
            With `report` from the example of `Report`:

            >>> report[1:].tokens, report[[True, False]].tokens
            (8, 8)
        """
        return Report(self.protocol, selection.select(self.columns, indices))

    __iter__ = None  # Python would otherwise iterate through `__getitem__`.

    def merge(self, *others: Report | Iterable[Report]) -> Report:
        """Join the reports of one model on several parts of a corpus.

        Args:
            *others: Reports, or lists of reports.

        Returns:
            A new `Report`, of this one's documents followed by those of `others`.

        Raises:
            ValueError: If an argument is no report, if the reports were made with different
                settings, or if all the documents of one are among those of the others.

        Example:
            With the variables from the example of `Report`:

            >>> rest = evaluate_corpus(uniform, ["red fish"], **options)
            >>> len(report.merge(rest).documents)
            3
        """
        shards = []
        for report in _flatten([self, *others]):
            if not isinstance(report, Report):
                raise ValueError(f"Only reports can be merged. Received: {report!r}")
            shards.append(Contents(report.protocol, report.columns))
        merged = merging.merge(shards)
        return Report(merged.protocol, merged.columns)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report to a JSON file, which `Report.load` of this or a later release reads.

        Args:
            path: The file to write. Any file that is there is replaced.

        Raises:
            OSError: If the file cannot be written. An earlier file then stays as it was.

        Example:
            With `report` from the example of `Report`:

            >>> report.save("report.json")
        """
        storage.save(path, Contents(self.protocol, self.columns))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Report:
        """Read a report that `save` wrote, in this release or an earlier one.

        Args:
            path: The file to read.

        Returns:
            A `Report` that equals the saved one.

        Raises:
            OSError: If the file cannot be read.
            ValueError: If it is no report, is damaged, or has the format of a later release.

        Example:
            With `report` from the example of `Report`:

            >>> report.save("report.json")
            >>> Report.load("report.json") == report
            True
        """
        stored = storage.load(path)
        return cls(stored.protocol, stored.columns)

    def plot(self) -> Any:
        """Draw the loss by position in the window, and a histogram of the documents' losses.

        Returns:
            A matplotlib `Figure`. For a selection, `report[indices]`, it has only the histogram.

        Raises:
            ImportError: If matplotlib is not installed.

        Example:
            With `report` from the example of `Report`:

            >>> figure = report.plot()
            >>> figure.savefig("report.png")
        """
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
