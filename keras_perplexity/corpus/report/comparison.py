"""`compare`: the paired difference between two reports."""

import dataclasses
import math

import numpy as np

from keras_perplexity.corpus.report import statistics
from keras_perplexity.corpus.report.figures import exp
from keras_perplexity.corpus.report.report import ONE_TEXT, Report, clusters, has_several


@dataclasses.dataclass(frozen=True, eq=False)
class Comparison:
    """The difference between two models on the same documents.

    Attributes:
        difference: Bits per `unit` of the first, minus those of the second. It is
            negative if the first is better.
        unit: `"token"`, or `"byte"` if the tokenizers differ.
    """

    difference: float
    unit: str
    _bits: np.ndarray
    _sizes: np.ndarray
    _levels: tuple[float, float] | None = None
    """Each model's bits per unit. Pickles of 0.2.0 lack them."""
    _one_text: bool = False

    def interval(self, level: float = 0.95) -> tuple[float, float]:
        """A confidence interval for `difference`, clustered as in `Report.interval`."""
        margin = statistics.margin(self._bits, self._sizes, level)
        return self.difference - margin, self.difference + margin

    def __repr__(self) -> str:
        lines = [f"first minus second: {self.difference:+.4g} bits per {self.unit}"]
        if self._levels is not None:
            first, second, ratio = (exp(x * math.log(2)) for x in (*self._levels, self.difference))
            lines.insert(
                0, f"perplexity per {self.unit}: {first:.6g} and {second:.6g}, ratio {ratio:.6g}"
            )
        try:
            low, high = self.interval()
        except ValueError:
            return "\n".join([*lines, "One window is too little for an interval."])
        lines[-1] += f" (95% interval {low:+.4g} to {high:+.4g}{ONE_TEXT * self._one_text})"
        if low > 0 or high < 0:
            lines.append(
                f"The interval excludes zero: the {'first' if high < 0 else 'second'} is better."
            )
        elif low <= 0:
            lines.append("The interval includes zero: neither is shown to be better.")
        return "\n".join(lines)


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
    if np.array_equal(a.columns["document_ids_hash"], b.columns["document_ids_hash"]):
        unit, sizes = "token", a._per_document("tokens")
        levels = a.bits_per_token, b.bits_per_token
    else:
        unit, sizes = "byte", a.columns["document_bytes"]
        levels = a.bits_per_byte, b.bits_per_byte
    one_text = not has_several(sizes)
    guide = min(a, b, key=lambda report: len(report.columns["window_nll"]))
    (first, sizes), (second, _) = clusters(a, guide, sizes), clusters(b, guide, sizes)
    with np.errstate(invalid="ignore"):
        bits = (first - second) / math.log(2)
    return Comparison(levels[0] - levels[1], unit, bits, sizes, levels, one_text)


def _in_order_of(a: Report, b: Report) -> Report:
    """Return `b` with its documents in the order of `a`, or raise if they differ."""
    both_text = a.bytes is not None and b.bytes is not None
    key = "document_text_hash" if both_text else "document_ids_hash"
    ours, theirs = a.columns[key], b.columns[key]
    if not np.array_equal(np.sort(ours), np.sort(theirs)):
        missing = np.flatnonzero(~np.isin(ours, theirs))
        raise ValueError(
            f"The reports are of different documents: {len(ours)} and {len(theirs)} of them"
            + (
                f", and document {missing[0]} of the first is not in the second."
                if missing.size
                else "."
            )
            + ("" if both_text else " To compare across tokenizers, evaluate both from text.")
        )
    order = np.empty(len(ours), "int64")  # In `b`, of each document of `a`.
    order[np.argsort(ours, kind="stable")] = np.argsort(theirs, kind="stable")
    return b[order]
