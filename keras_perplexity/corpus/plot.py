"""Draws a report. Only this module needs matplotlib."""

import math
from typing import Any

import numpy as np

try:
    from matplotlib import pyplot, ticker
except ImportError as error:
    raise ImportError("`Report.plot` needs matplotlib: `pip install matplotlib`.") from error


def draw(
    position_nll: np.ndarray, position_tokens: np.ndarray, nll: np.ndarray, tokens: np.ndarray
) -> Any:
    """Plot the sums for each position in the window, and for each document."""
    figure, (left, right) = pyplot.subplots(1, 2, figsize=(10, 3.8), layout="constrained")
    mean = nll.sum() / tokens.sum() / math.log(2)
    guide = {"color": "0.3", "linestyle": "--", "linewidth": 1, "label": f"corpus: {mean:.3f}"}

    # Pool neighbouring positions in groups that grow, as the loss changes ever more slowly.
    starts = np.unique(np.geomspace(1, len(position_nll) + 1, 40, endpoint=False).astype(int)) - 1
    moments = position_tokens * np.arange(1, len(position_nll) + 1)
    sums = np.add.reduceat([position_nll, moments, position_tokens], starts, axis=1)
    nats, moments, counts = sums[:, sums[2] > 0]
    left.plot(moments / counts, nats / counts / math.log(2), marker=".")
    left.set_xscale("log", base=2)
    left.xaxis.set_major_formatter("{x:g}")
    left.set(title="Loss by position in the window", xlabel="Tokens of context")
    left.set(ylabel="Bits per token")

    bits = nll[tokens > 0] / tokens[tokens > 0] / math.log(2)
    finite = bits[np.isfinite(bits)]
    right.hist(finite.round(6), bins=min(50, 5 + math.isqrt(len(finite))), edgecolor="white")
    right.yaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    hidden = f" ({len(bits) - len(finite)} not finite)" if len(finite) < len(bits) else ""
    right.set(title=f"Spread over documents{hidden}", xlabel="Bits per token", ylabel="Documents")

    if math.isfinite(mean):
        left.axhline(mean, **guide)
        right.axvline(mean, **guide)
        left.legend(frameon=False)
    for axes in (left, right):
        axes.spines[["top", "right"]].set_visible(False)
    return figure
