"""Draws a report, for `Report.plot`. Only this module needs matplotlib."""

import math
from typing import Any

import numpy as np

from keras_perplexity.corpus.report.columns import Columns, sum_by_document
from keras_perplexity.corpus.report.figures import NATS_PER_BIT

try:
    from matplotlib import pyplot, ticker
except ImportError as error:
    raise ImportError("`Report.plot` needs matplotlib: `pip install matplotlib`.") from error

_PANEL_WIDTH_INCHES = 5
_PANEL_HEIGHT_INCHES = 3.8
_MAX_POSITION_GROUPS = 40
_MIN_BINS = 5
_MAX_BINS = 50
# Values that differ only by rounding span too small a range for NumPy to cut into bins.
_HISTOGRAM_DECIMALS = 6


def draw(columns: Columns) -> Any:
    """Return a figure of the loss by position, if that is known, and by document."""
    has_positions = "position_nll" in columns
    panel_count = 2 if has_positions else 1
    size = (_PANEL_WIDTH_INCHES * panel_count, _PANEL_HEIGHT_INCHES)
    figure = pyplot.figure(figsize=size, layout="constrained")
    (panels,) = figure.subplots(nrows=1, ncols=panel_count, squeeze=False)
    first_panel = panels[0]
    last_panel = panels[-1]

    document_nll = sum_by_document(columns, "nll")
    document_tokens = sum_by_document(columns, "tokens")
    if has_positions:
        _draw_positions(first_panel, columns["position_nll"], columns["position_tokens"])
    _draw_documents(last_panel, document_nll, document_tokens)

    corpus_bits = math.nan
    if document_tokens.any():
        corpus_bits = document_nll.sum() / document_tokens.sum() / NATS_PER_BIT
    if math.isfinite(corpus_bits):
        label = f"corpus: {corpus_bits:.3f}"
        style = {"color": "0.3", "linestyle": "--", "linewidth": 1, "label": label}
        if has_positions:
            first_panel.axhline(corpus_bits, **style)
        last_panel.axvline(corpus_bits, **style)
        first_panel.legend(frameon=False)

    for panel in panels:
        panel.spines[["top", "right"]].set_visible(False)
    return figure


def _draw_positions(panel: Any, nll: np.ndarray, tokens: np.ndarray) -> None:
    """Draw bits per token against the length of the context."""
    position_count = len(nll)
    context_lengths = np.arange(1, position_count + 1)

    # Single positions are noisy, so neighbours are pooled. The groups grow, because the loss
    # changes ever more slowly.
    edges = np.geomspace(1, position_count + 1, _MAX_POSITION_GROUPS, endpoint=False)
    group_starts = np.unique(edges.astype(int)) - 1
    group_nll = np.add.reduceat(nll, group_starts)
    group_tokens = np.add.reduceat(tokens, group_starts)
    group_context = np.add.reduceat(tokens * context_lengths, group_starts)

    is_scored = group_tokens > 0
    mean_context = group_context[is_scored] / group_tokens[is_scored]
    bits_per_token = group_nll[is_scored] / group_tokens[is_scored] / NATS_PER_BIT

    panel.plot(mean_context, bits_per_token, marker=".")
    panel.set_xscale("log", base=2)
    panel.xaxis.set_major_formatter("{x:g}")
    panel.set(
        title="Loss by position in the window", xlabel="Tokens of context", ylabel="Bits per token"
    )


def _draw_documents(panel: Any, nll: np.ndarray, tokens: np.ndarray) -> None:
    """Draw a histogram of the documents' bits per token."""
    is_scored = tokens > 0
    bits_per_token = nll[is_scored] / tokens[is_scored] / NATS_PER_BIT
    finite = bits_per_token[np.isfinite(bits_per_token)]

    title = "Spread over documents"
    left_out = len(bits_per_token) - len(finite)
    if left_out:
        title += f" ({left_out} not finite)"

    bins = min(_MAX_BINS, _MIN_BINS + math.isqrt(len(finite)))
    panel.hist(finite.round(_HISTOGRAM_DECIMALS), bins=bins, edgecolor="white")
    panel.yaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    panel.set(title=title, xlabel="Bits per token", ylabel="Documents")
