"""The way into the kernels: turns their row sums into losses, and wires the gradient."""

import functools
from typing import NamedTuple

from keras_perplexity._backends import Array, autodiff, backend, compiler
from keras_perplexity._backends.arrays import cast, namespace, stack, to_numpy, unstack
from keras_perplexity._kernels import routes
from keras_perplexity._kernels.contract import GradientFactors, Kernel, Rows, RowSums
from keras_perplexity._kernels.routing import Route


class RowLosses(NamedTuple):
    """Each row's loss, and what its gradient needs. The arrays have the labels' shape."""

    losses: Array
    """`-log p(label)`, and 0 where the row is not scored."""
    pivot: Array
    """For logits, the kernel's shift. For probabilities, the label's own."""
    total: Array
    """As in `RowSums`."""


def cross_entropy(route: Route[Kernel], rows: Rows) -> RowLosses:
    """Run the route's kernel. The results are the kind of array that `rows.labels` is.

    As tensors, they can be differentiated with respect to `rows.scores`.
    """
    if len(rows.labels.shape) == 0:  # Kernels need an axis of tokens, so a lone token gets one.
        scores, labels, scored = (x[None] for x in (rows.scores, rows.labels, rows.scored))
        results = cross_entropy(route, Rows(scores, labels, scored, rows.from_logits, rows.dtype))
        return RowLosses(*(x[0] for x in results))
    if not backend.is_tensor(rows.labels):
        scores = to_numpy(rows.scores) if route.in_numpy else autodiff.stop_gradient(rows.scores)
        return _forward(route, rows._replace(scores=scores))

    # The frameworks' custom gradients pass plain tensors, so the records are flattened here.
    def forward(scores: Array, labels: Array, scored: Array) -> Array:
        return stack(_forward(route, Rows(scores, labels, scored, from_logits, dtype)))

    def backward(upstream: Array, y: Array, scores: Array, labels: Array, scored: Array) -> Array:
        upstream = backend.xp.where(scored, upstream, 0)
        return _backward(
            Rows(scores, labels, scored, from_logits, dtype),
            results=RowLosses(*unstack(y)),
            upstream=RowLosses(*unstack(upstream)),
        )

    from_logits = rows.from_logits
    dtype = rows.dtype
    # The framework calls `backward` later, from outside this package.
    backward_entry = functools.partial(compiler.run_entry_point, backward)
    y = autodiff.custom_gradient(forward, backward_entry, rows.scores, rows.labels, rows.scored)
    return RowLosses(*unstack(y))


def _forward(route: Route[Kernel], rows: Rows) -> RowLosses:
    xp = namespace(rows.labels)
    stacked = stack(routes.run_kernel(route, rows))
    # The sums of unscored rows mean nothing. Ones give a loss of 0, and a finite gradient.
    stacked = xp.where(rows.scored, stacked, 1)
    if not backend.is_tensor(stacked):
        stacked = cast(stacked, "float64")
    sums = RowSums(*unstack(stacked))
    if rows.from_logits:
        losses = xp.log(sums.total) + (sums.shift - sums.label_score)
        return RowLosses(losses, pivot=sums.shift, total=sums.total)
    losses = xp.log(sums.total) - xp.log(sums.label_score)
    return RowLosses(losses, pivot=sums.label_score, total=sums.total)


def _backward(rows: Rows, results: RowLosses, upstream: RowLosses) -> Array:
    """Return the gradient with respect to the scores.

    Args:
        upstream: The gradient with respect to each of `results`. Those of the pivot and the
            total are 0, except in a second derivative: the first one is computed from them.
    """
    if rows.from_logits:
        factors = _factors_for_logits(results, upstream)
    else:
        factors = _factors_for_probabilities(results, upstream)
    is_traced = not backend.is_concrete(rows.scores)
    is_differentiated = is_traced or autodiff.tracks_gradient(rows.scores)
    return routes.run_gradient(rows, factors, is_differentiated=is_differentiated)


def _factors_for_logits(results: RowLosses, upstream: RowLosses) -> GradientFactors:
    """The loss's gradient is `exp(row - shift) / total - one_hot(label)`.

    A tiny weight divided by a total of 1e26 would underflow. So the total is not divided by.
    Its logarithm joins the shift, and the scale makes up for the rounding of that addition.
    """
    xp = backend.xp
    log_total = xp.log(results.total)
    log_sum_exp = results.pivot + log_total
    rounding = xp.exp((log_sum_exp - results.pivot) - log_total)
    scale = (upstream.losses + upstream.total * results.total) * rounding
    return GradientFactors(scale, shift=log_sum_exp, label_term=-upstream.losses)


def _factors_for_probabilities(results: RowLosses, upstream: RowLosses) -> GradientFactors:
    """The loss's gradient is `1 / total - one_hot(label) / row[label]`."""
    scale = upstream.losses / results.total + upstream.total
    label_term = upstream.pivot - upstream.losses / results.pivot
    return GradientFactors(scale, shift=backend.xp.zeros_like(scale), label_term=label_term)
