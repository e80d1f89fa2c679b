"""`compare`: the paired difference between two reports on the same documents."""

import dataclasses

import numpy as np

from keras_perplexity.corpus.report import statistics
from keras_perplexity.corpus.report.clusters import Clusters, cluster, has_several_documents
from keras_perplexity.corpus.report.columns import has_text, sum_by_document, window_count
from keras_perplexity.corpus.report.figures import NATS_PER_BIT, describe_lost_text, exp
from keras_perplexity.corpus.report.printing import ONE_TEXT_ONLY
from keras_perplexity.corpus.report.report import Report


@dataclasses.dataclass(frozen=True, eq=False)
class Comparison:
    """The difference between two models on the same documents.

    Attributes:
        difference: Bits per `unit` of the first, minus those of the second. It is
            negative if the first is better.
        unit: `"token"`, or `"byte"` if the tokenizers differ.
    """

    # Stored pickles name these fields, the private ones too.
    difference: float
    unit: str
    _bits: np.ndarray
    """For each cluster, the first model's bits minus the second's."""
    _sizes: np.ndarray
    """Each cluster's size, in `unit`."""
    _levels: tuple[float, float] | None = None
    """Each model's bits per unit, and no confidence level. Pickles of 0.2.0 lack them."""
    _one_text: bool = False
    """Whether the clusters are runs of a single document."""

    def interval(self, level: float = 0.95) -> tuple[float, float]:
        """A confidence interval for `difference`, clustered as in `Report.interval`."""
        clusters = Clusters(totals=self._bits, sizes=self._sizes)
        margin = statistics.margin(clusters, level)
        return self.difference - margin, self.difference + margin

    def __repr__(self) -> str:
        lines = self._perplexity_lines() + self._difference_lines()
        return "\n".join(lines)

    def _perplexity_lines(self) -> list[str]:
        if self._levels is None:
            return []
        first_bits, second_bits = self._levels
        first = exp(first_bits * NATS_PER_BIT)
        second = exp(second_bits * NATS_PER_BIT)
        ratio = exp(self.difference * NATS_PER_BIT)
        return [f"perplexity per {self.unit}: {first:.6g} and {second:.6g}, ratio {ratio:.6g}"]

    def _difference_lines(self) -> list[str]:
        difference = f"first minus second: {self.difference:+.4g} bits per {self.unit}"
        try:
            low, high = self.interval()
        except ValueError:
            return [difference, "One window is too little for an interval."]

        interval = f"95% interval {low:+.4g} to {high:+.4g}"
        if self._one_text:
            interval += ONE_TEXT_ONLY
        lines = [f"{difference} ({interval})"]
        # An interval of NaN passes none of these tests, and so gets no verdict.
        if high < 0:
            lines.append("The interval excludes zero: the first is better.")
        elif low > 0:
            lines.append("The interval excludes zero: the second is better.")
        elif low <= 0:
            lines.append("The interval includes zero: neither is shown to be better.")
        return lines


def compare(a: Report, b: Report) -> Comparison:
    """Return `a` minus `b` in bits per token, or per byte if their tokenizers differ.

    Pairing cancels what makes a passage hard for both models, so the interval is far
    narrower than the two reports' own. The documents must be the same, in any order.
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
