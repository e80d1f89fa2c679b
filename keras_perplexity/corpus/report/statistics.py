"""Confidence intervals for a ratio of sums, over the independent parts that `clusters` finds."""

import math
import numbers

import numpy as np

from keras_perplexity.corpus.report.clusters import Clusters

# Student's density is integrated on a grid of this many points.
_GRID_POINTS = 2**14
# With many degrees of freedom the density is a narrow bell. The grid stops this many standard
# deviations out, where no mass is left, so that its points are spent on the bell.
_GRID_STANDARD_DEVIATIONS = 12


def margin(clusters: Clusters, level: float) -> float:
    """Return half the width of the interval for `sum(totals) / sum(sizes)`.

    The variance is the jackknife's, which leaves out one cluster at a time.
    """
    if not isinstance(level, numbers.Real) or not 0 < level < 1:
        raise ValueError(f"`level` must lie between 0 and 1. Received: level={level!r}")
    count = np.count_nonzero(clusters.sizes)
    if count < 2:
        raise ValueError("An interval needs at least two windows, but there are fewer.")
    if not np.isfinite(clusters.totals).all():
        return math.nan

    corpus_size = clusters.sizes.sum()
    ratio = clusters.totals.sum() / corpus_size
    residuals = clusters.totals - clusters.sizes * ratio
    # This is how far the ratio moves when each cluster is left out.
    shifts = residuals / (corpus_size - clusters.sizes)
    variance = (count - 1) / count * (shifts**2).sum()

    degrees_of_freedom = max(1, _effective_count(clusters.sizes) - 1)
    return t_quantile(level, degrees_of_freedom) * math.sqrt(variance)


def t_quantile(level: float, degrees_of_freedom: float) -> float:
    """Return the `t` for which Student's distribution has mass `level` between `-t` and `t`.

    NumPy has no such function, and the tails are too long to integrate over `t`. With
    `t = sqrt(degrees_of_freedom) * tan(angle)` the range is finite, and the density is
    proportional to `cos(angle) ** (degrees_of_freedom - 1)`.
    """
    scale = math.sqrt(degrees_of_freedom)
    last_angle = min(math.pi / 2, _GRID_STANDARD_DEVIATIONS / scale)
    angles = np.linspace(0, last_angle, _GRID_POINTS)
    midpoints = (angles[1:] + angles[:-1]) / 2
    density = np.cos(midpoints) ** (degrees_of_freedom - 1)
    cumulative_mass = np.append(0, np.cumsum(density))
    total_mass = cumulative_mass[-1]
    angle = np.interp(level * total_mass, cumulative_mass, angles)
    return scale * math.tan(angle)


def _effective_count(sizes: np.ndarray) -> float:
    """Return how many clusters of equal size these unequal ones are worth."""
    shares = sizes / sizes.sum()
    return float(1 / (shares**2).sum())
