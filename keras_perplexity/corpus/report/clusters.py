"""Divides a corpus into nearly independent parts, from which `statistics` makes an interval.

Nearby tokens are hard or easy together, so they are not independent samples. The clusters are
the documents if there are several. A single document is cut into runs of consecutive windows.
"""

import math
from typing import NamedTuple

import numpy as np

from keras_perplexity.corpus.report.columns import Columns, sum_by_document

# More runs would narrow the interval, but short ones are not independent.
_MIN_RUNS = 4
_MAX_RUNS = 20


class Clusters(NamedTuple):
    """Two arrays with an entry for each cluster. The figure is `sum(totals) / sum(sizes)`."""

    totals: np.ndarray
    sizes: np.ndarray


def has_several_documents(document_sizes: np.ndarray) -> bool:
    """Whether there are documents to cluster by. Empty ones do not count."""
    return bool(np.count_nonzero(document_sizes) > 1)


def cluster(
    columns: Columns, quantity: str, document_sizes: np.ndarray, *, cut_like: Columns
) -> Clusters:
    """Add up a quantity over each cluster of a report.

    Args:
        columns: Those of the report.
        quantity: What to add up, such as `"nll"`.
        document_sizes: Each document's size in the unit of the figure, tokens or bytes.
        cut_like: The columns of a report on the same documents. Runs end where its windows do,
            so that two reports can be cut at the same places.
    """
    nothing_is_scored = not columns["window_tokens"].any()
    if has_several_documents(document_sizes) or nothing_is_scored:
        return Clusters(totals=sum_by_document(columns, quantity), sizes=document_sizes)

    run_ends = _choose_run_ends(_window_ends(cut_like, document_sizes))
    # A run may end inside one of this report's windows, whose sum is then split in proportion.
    window_edges = np.append(0, _window_ends(columns, document_sizes))
    total_at_window_edges = _running_total(columns[f"window_{quantity}"])
    total_at_run_ends = np.interp(run_ends, window_edges, total_at_window_edges)
    # An infinite loss gives NaN here, and so an interval of NaN.
    with np.errstate(invalid="ignore"):
        totals = np.diff(total_at_run_ends, prepend=0)
    return Clusters(totals=totals, sizes=np.diff(run_ends, prepend=0))


def _window_ends(columns: Columns, document_sizes: np.ndarray) -> np.ndarray:
    """Return where each window ends in the corpus, if a document's tokens share its size evenly."""
    window_ends_in_tokens = np.cumsum(columns["window_tokens"])
    document_edges_in_tokens = _running_total(sum_by_document(columns, "tokens"))
    document_edges = _running_total(document_sizes)
    return np.interp(window_ends_in_tokens, document_edges_in_tokens, document_edges)


def _choose_run_ends(window_ends: np.ndarray) -> np.ndarray:
    """Choose the window ends that cut a corpus into runs of about equal size."""
    window_count = len(window_ends)
    corpus_end = window_ends[-1]
    # Both the number of runs and their length grow with the text: 400 windows give 10 runs of 40.
    # Length is favoured, as short runs are not independent.
    run_count = math.isqrt(window_count) // 2
    run_count = min(_MAX_RUNS, max(_MIN_RUNS, run_count))

    even_cuts = corpus_end * np.arange(1, run_count) / run_count
    windows_at_cuts = np.searchsorted(window_ends, even_cuts)
    # A cut after the last window would divide nothing, so it moves to before that window.
    second_last_window = max(0, window_count - 2)
    windows_at_cuts = np.minimum(windows_at_cuts, second_last_window)
    return np.unique([*window_ends[windows_at_cuts], corpus_end])


def _running_total(values: np.ndarray) -> np.ndarray:
    """Return the cumulative sum, with a 0 in front."""
    return np.append(0, np.cumsum(values))
