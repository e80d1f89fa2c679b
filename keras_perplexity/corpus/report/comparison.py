"""`compare`: the paired difference between two reports on the same documents."""

import dataclasses

import numpy as np

from keras_perplexity.corpus.report import statistics
from keras_perplexity.corpus.report.clusters import Clusters, cluster, has_several_documents
from keras_perplexity.corpus.report.columns import has_text, sum_by_document, window_count
from keras_perplexity.corpus.report.figures import NATS_PER_BIT, describe_lost_text, exp
from keras_perplexity.corpus.report.printing import ONE_TEXT_ONLY, format_table
from keras_perplexity.corpus.report.report import Report


@dataclasses.dataclass(frozen=True, eq=False)
class Comparison:
    """The difference between two models on the same documents, as `compare` returns it.

    Printing it shows each model's figure, then the difference, its interval and the verdict.

    Attributes:
        difference: Bits per `unit` of the first model, minus those of the second. It is
            negative if the first is better.
        unit: `"token"`, or `"byte"` if the two reports have different tokens.

    Example:
        One model guesses among 128 bytes, and the other among 256.

        >>> import numpy as np
        >>> texts = ["one fish", "two fish"]
        >>> options = dict(context_length=8, tokenizer=str.encode, bos_token_id=0, verbose=0)
        >>> first = evaluate_corpus(lambda ids: np.ones((*ids.shape, 128)), texts, **options)
        >>> second = evaluate_corpus(lambda ids: np.ones((*ids.shape, 256)), texts, **options)
        >>> comparison = compare(first, second)
        >>> round(comparison.difference, 3), comparison.unit
        (-1.0, 'token')
    """

    # Stored pickles name these fields, the private ones too.
    difference: float
    unit: str
    _bits: np.ndarray
    """For each cluster, the first model's bits minus the second's."""
    _sizes: np.ndarray
    """Each cluster's size, in `unit`."""
    _levels: tuple[float, float] | None = None
    """The bits per unit of the first model and of the second. Pickles of 0.2.0 lack them."""
    _one_text: bool = False
    """Whether the clusters are runs of a single document."""

    def interval(self, level: float = 0.95) -> tuple[float, float]:
        """Return a confidence interval for `difference`.

        If it excludes zero, the difference is more than the luck of which documents were chosen.
        As in `Report.interval`, the interval of a single document speaks of that text only.

        Args:
            level: The confidence level, between 0 and 1.

        Returns:
            The low and the high end, in bits per `unit`. Both are NaN if a loss is not finite.

        Raises:
            ValueError: If `level` is out of range, or fewer than two windows were scored.

        Example:
            With `comparison` from the example of `Comparison`:

            >>> low, high = comparison.interval(0.99)
            >>> high < 0  # The first model is better.
            True
        """
        clusters = Clusters(totals=self._bits, sizes=self._sizes)
        margin = statistics.margin(clusters, level)
        return self.difference - margin, self.difference + margin

    def __repr__(self) -> str:
        rows = self._model_rows()
        rows["difference"] = self._describe_difference()
        rows |= self._verdict_rows()
        return format_table(rows)

    def _model_rows(self) -> dict[str, str]:
        """Give each model's figure with the name and the digits that its own report prints."""
        if self._levels is None:
            return {}
        rows = {}
        for label, bits in zip(("first", "second"), self._levels, strict=True):
            if self.unit == "token":
                rows[label] = f"perplexity {exp(bits * NATS_PER_BIT):.6g}"
            else:
                rows[label] = f"{bits:.6g} bits per byte"
        return rows

    def _describe_difference(self) -> str:
        description = f"{self.difference:+.4g} bits per {self.unit}, first minus second"
        if self.unit == "token":
            ratio = exp(self.difference * NATS_PER_BIT)
            description += f" (perplexity ratio {ratio:.6g})"
        return description

    def _verdict_rows(self) -> dict[str, str]:
        try:
            low, high = self.interval()
        except ValueError:
            return {"verdict": "none, as one window is too little for an interval"}

        interval = f"{low:+.4g} to {high:+.4g}"
        if self._one_text:
            interval += ONE_TEXT_ONLY
        if high < 0:
            verdict = "the first is better (the interval excludes zero)"
        elif low > 0:
            verdict = "the second is better (the interval excludes zero)"
        elif low <= 0 <= high:
            verdict = "neither is shown to be better (the interval includes zero)"
        else:
            verdict = "none, as a loss is not finite"
        return {"95% interval": interval, "verdict": verdict}


def compare(a: Report, b: Report) -> Comparison:
    """Say which of two models predicts the same documents better, and by how much.

    Reports with the same tokens are compared in bits per token, and others in bits per byte. Each
    document is paired with itself. That cancels what makes a passage hard for both models, so the
    interval is far narrower than those of the two reports.

    Args:
        a: The first model's report, from `evaluate_corpus`.
        b: The second model's report on the same documents, in any order.

    Returns:
        A `Comparison` of `a` minus `b`, so a negative difference means that `a` is better.

    Raises:
        ValueError: If an argument is no report, the documents differ, or only one report scored
            each document's first token. Reports of different tokens are also refused if they have
            no bits per byte, or if only one of them counts a special token's name as text.

    Example:
        One model guesses among 128 bytes, and the other among 256.

        >>> import numpy as np
        >>> texts = ["one fish", "two fish"]
        >>> options = dict(context_length=8, tokenizer=str.encode, bos_token_id=0, verbose=0)
        >>> first = evaluate_corpus(lambda ids: np.ones((*ids.shape, 128)), texts, **options)
        >>> second = evaluate_corpus(lambda ids: np.ones((*ids.shape, 256)), texts, **options)
        >>> print(compare(first, second))
        first               perplexity 128
        second              perplexity 256
        difference          -1 bits per token, first minus second (perplexity ratio 0.5)
        95% interval        -1 to -1
        verdict             the first is better (the interval excludes zero)
    """
    if not isinstance(a, Report) or not isinstance(b, Report):
        raise ValueError(f"Expected two reports. Received: {type(a)} and {type(b)}.")
    b = _in_order_of(a, b)
    if a.complete != b.complete:
        raise ValueError(
            "Only one of the reports scored each document's first token. Pass `bos_token_id` "
            "for both or for neither."
        )

    same_tokens = np.array_equal(a.columns["document_ids_hash"], b.columns["document_ids_hash"])
    if same_tokens:
        unit = "token"
        document_sizes = sum_by_document(a.columns, "tokens")
        a_bits_per_unit = a.bits_per_token
        b_bits_per_unit = b.bits_per_token
    else:
        _check_same_bytes(a, b)
        unit = "byte"
        document_sizes = a.columns["document_bytes"]
        a_bits_per_unit = a.bits_per_byte
        b_bits_per_unit = b.bits_per_byte

    differences = _bit_differences(a, b, document_sizes)
    return Comparison(
        difference=a_bits_per_unit - b_bits_per_unit,
        unit=unit,
        _bits=differences.totals,
        _sizes=differences.sizes,
        _levels=(a_bits_per_unit, b_bits_per_unit),
        _one_text=not has_several_documents(document_sizes),
    )


def _check_same_bytes(a: Report, b: Report) -> None:
    """Figures per byte compare only if both models had to predict the same bytes."""
    for name, report in (("first", a), ("second", b)):
        loss = describe_lost_text(report)
        if loss is not None:
            raise ValueError(
                "Reports of different tokens are compared per byte, but in the "
                f"{name} {loss}. Its model did not have to predict those bytes, so it would look "
                "better than it is."
            )
    a_bytes = a.columns["document_bytes"]
    b_bytes = b.columns["document_bytes"]
    differing = np.flatnonzero(a_bytes != b_bytes)
    if differing.size:
        index = differing[0]
        raise ValueError(
            f"Reports of different tokens are compared per byte, but document {index} has "
            f"{a_bytes[index]} bytes in the first and {b_bytes[index]} in the second. It spells a "
            "special token, such as `<|endoftext|>`, that only one of them counts as text. Take "
            "those out of the text, and evaluate again."
        )


def _bit_differences(a: Report, b: Report, document_sizes: np.ndarray) -> Clusters:
    """Cut both reports into the same clusters, and return the bits of `a` minus those of `b`."""
    # A cut inside a window is only an estimate, and the estimate is best in short windows.
    # So the cuts follow the report whose windows are fewer and longer.
    coarser = min(a.columns, b.columns, key=window_count)
    a_clusters = cluster(a.columns, "nll", document_sizes, cut_like=coarser)
    b_clusters = cluster(b.columns, "nll", document_sizes, cut_like=coarser)
    # Two infinite losses give NaN here, and so an interval of NaN.
    with np.errstate(invalid="ignore"):
        bits = (a_clusters.totals - b_clusters.totals) / NATS_PER_BIT
    return Clusters(totals=bits, sizes=a_clusters.sizes)


def _in_order_of(a: Report, b: Report) -> Report:
    """Return `b` with its documents in the order of `a`, or raise if they differ."""
    both_have_text = has_text(a.columns) and has_text(b.columns)
    hash_column = "document_text_hash" if both_have_text else "document_ids_hash"
    a_hashes = a.columns[hash_column]
    b_hashes = b.columns[hash_column]

    a_order = np.argsort(a_hashes, kind="stable")
    b_order = np.argsort(b_hashes, kind="stable")
    if not np.array_equal(a_hashes[a_order], b_hashes[b_order]):
        message = _describe_different_documents(a_hashes, b_hashes)
        if not both_have_text:
            message += " To compare across tokenizers, evaluate both from text."
        raise ValueError(message)

    # The k-th smallest hash is that of document `a_order[k]` in `a`, and `b_order[k]` in `b`.
    index_in_b = np.empty(len(a_hashes), "int64")
    index_in_b[a_order] = b_order
    return b[index_in_b]


def _describe_different_documents(a_hashes: np.ndarray, b_hashes: np.ndarray) -> str:
    counts = f"The reports are of different documents: {len(a_hashes)} and {len(b_hashes)} of them"
    only_in_a = np.flatnonzero(~np.isin(a_hashes, b_hashes))
    if only_in_a.size == 0:
        return f"{counts}."
    return f"{counts}, and document {only_in_a[0]} of the first is not in the second."
