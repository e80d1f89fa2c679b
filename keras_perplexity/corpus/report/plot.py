"""Draws a report. Only this module needs matplotlib."""

import math
from typing import Any

import numpy as np

try:
    from matplotlib import pyplot, ticker
except ImportError as error:
    raise ImportError("`Report.plot` needs matplotlib: `pip install matplotlib`.") from error


def draw(position_nll: Any, position_tokens: Any, nll: np.ndarray, tokens: np.ndarray) -> Any:
    """Plot the sums for each position in the window, if there are any, and for each document."""
    count = 1 if position_nll is None else 2
    figure = pyplot.figure(figsize=(5 * count, 3.8), layout="constrained")
    panels = figure.subplots(1, count, squeeze=False)[0]
    right = panels[-1]
    mean = nll.sum() / tokens.sum() / math.log(2) if tokens.any() else math.nan
    guide = {"color": "0.3", "linestyle": "--", "linewidth": 1, "label": f"corpus: {mean:.3f}"}
    if position_nll is not None:
        _by_position(panels[0], position_nll, position_tokens)

    bits = nll[tokens > 0] / tokens[tokens > 0] / math.log(2)
    finite = bits[np.isfinite(bits)]
    right.hist(finite.round(6), bins=min(50, 5 + math.isqrt(len(finite))), edgecolor="white")
    right.yaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    hidden = f" ({len(bits) - len(finite)} not finite)" if len(finite) < len(bits) else ""
    right.set(title=f"Spread over documents{hidden}", xlabel="Bits per token", ylabel="Documents")

    if math.isfinite(mean):
        for axes in panels[:-1]:
            axes.axhline(mean, **guide)
        right.axvline(mean, **guide)
        panels[0].legend(frameon=False)
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def _by_position(axes: Any, nll: np.ndarray, tokens: np.ndarray) -> None:
    # Pool neighbouring positions in groups that grow, as the loss changes ever more slowly.
    starts = np.unique(np.geomspace(1, len(nll) + 1, 40, endpoint=False).astype(int)) - 1
    sums = np.add.reduceat([nll, tokens * np.arange(1, len(nll) + 1), tokens], starts, axis=1)
    nats, moments, counts = sums[:, sums[2] > 0]
    axes.plot(moments / counts, nats / counts / math.log(2), marker=".")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set(title="Loss by position in the window", xlabel="Tokens of context")
    axes.set(ylabel="Bits per token")
