"""Confidence intervals for a ratio of sums, when nearby tokens are correlated."""

import math
import numbers

import numpy as np


def _effective_count(sizes: np.ndarray) -> float:
    """How many equal parts these unequal ones are worth."""
    shares = sizes / sizes.sum()
    return float(1 / (shares**2).sum())


def run_ends(window_ends: np.ndarray) -> np.ndarray:
    """Choose the window ends that cut a corpus into runs of about equal size."""
    # More runs would narrow the interval, but short ones are not independent.
    runs = min(20, max(4, math.isqrt(len(window_ends)) // 2))
    marks = window_ends[-1] * np.arange(1, runs) / runs
    before_last = np.minimum(np.searchsorted(window_ends, marks), max(0, len(window_ends) - 2))
    return np.unique([*window_ends[before_last], window_ends[-1]])


def margin(values: np.ndarray, sizes: np.ndarray, level: float) -> float:
    """Half the width of the interval for `sum(values) / sum(sizes)`, over independent clusters.

    The variance is the jackknife's, leaving out one cluster at a time.
    """
    if not isinstance(level, numbers.Real) or not 0 < level < 1:
        raise ValueError(f"`level` must lie between 0 and 1. Received: level={level!r}")
    count = np.count_nonzero(sizes)
    if count < 2:
        raise ValueError("An interval needs at least two windows, but there are fewer.")
    if not np.isfinite(values).all():
        return math.nan
    whole = sizes.sum()
    shifts = (values - sizes * (values.sum() / whole)) / (whole - sizes)
    variance = (count - 1) / count * (shifts**2).sum()
    return t_quantile(level, max(1, _effective_count(sizes) - 1)) * math.sqrt(variance)


def t_quantile(level: float, freedom: float) -> float:
    """The `t` for which Student's distribution has mass `level` between `-t` and `t`."""
    # With t = sqrt(freedom) * tan(angle), the density is cos(angle) ** (freedom - 1).
    angles = np.linspace(0, min(math.pi / 2, 12 / math.sqrt(freedom)), 2**14)
    density = np.cos((angles[1:] + angles[:-1]) / 2) ** (freedom - 1)
    mass = np.append(0, np.cumsum(density))
    return math.sqrt(freedom) * math.tan(np.interp(level * mass[-1], mass, angles))
