"""The way into the kernels: turns their row sums into losses, and wires the gradient."""

import functools
from typing import NamedTuple

import numpy as np

from keras_perplexity._backends import Array, autodiff, backend, compiler
from keras_perplexity._backends.arrays import cast, namespace, stack, unstack
from keras_perplexity._kernels import routes
from keras_perplexity._kernels.contract import GradientFactors, Kernel, Rows, RowSums
from keras_perplexity._kernels.routing import Route


class RowLosses(NamedTuple):
    """Each row's loss, and what its gradient needs. The arrays have the labels' shape."""

    losses: Array
    """`-log p(label)`, and 0 where the row is not scored."""
    pivot: Array
    """For logits, the kernel's shift. For probabilities, the label's probability."""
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
        return _forward(route, rows)
    return _differentiable_losses(route, rows)


def _differentiable_losses(route: Route[Kernel], rows: Rows) -> RowLosses:
    """The frameworks' custom gradients pass plain tensors, so the records are flattened here."""
    from_logits = rows.from_logits
    dtype = rows.dtype

    def forward(scores: Array, labels: Array, scored: Array) -> Array:
        return stack(_forward(route, Rows(scores, labels, scored, from_logits, dtype)))

    def backward(
        upstream: Array, stacked_results: Array, scores: Array, labels: Array, scored: Array
    ) -> Array:
        upstream = backend.xp.where(scored, upstream, 0)
        return _backward(
            Rows(scores, labels, scored, from_logits, dtype),
            results=RowLosses(*unstack(stacked_results)),
            upstream=RowLosses(*unstack(upstream)),
        )

    # The framework calls `backward` later, from outside this package.
    backward_entry = functools.partial(compiler.run_entry_point, backward)
    stacked_results = autodiff.custom_gradient(
        forward, backward_entry, rows.scores, rows.labels, rows.scored
    )
    return RowLosses(*unstack(stacked_results))


def _forward(route: Route[Kernel], rows: Rows) -> RowLosses:
    xp = namespace(rows.labels)
    stacked = stack(routes.run_kernel(route, rows))
    # The sums of unscored rows mean nothing. Ones give a loss of 0, and a finite gradient.
    stacked = xp.where(rows.scored, stacked, 1)
    if xp is np:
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
        upstream: The gradient with respect to each of `results`. This function reads the
            pivot and the total, so those have a gradient in a second derivative, and else none.
    """
    if rows.from_logits:
        factors = _factors_for_logits(results, upstream)
    else:
        factors = _factors_for_probabilities(results, upstream)
    is_traced = not backend.is_concrete(rows.scores)
    may_need_second_derivative = is_traced or autodiff.tracks_gradient(rows.scores)
    return routes.run_gradient(rows, factors, differentiable=may_need_second_derivative)


def factors_of_weighted_sum(results: RowLosses, weights: Array) -> GradientFactors:
    """Return the factors for the gradient of `sum(weights * losses)` with respect to logits."""
    return _factors_for_logits(results, upstream=RowLosses(losses=weights, pivot=0, total=0))


def _factors_for_logits(results: RowLosses, upstream: RowLosses) -> GradientFactors:
    """The loss's gradient is `exp(row - shift) / total - one_hot(label)`.

    A tiny weight divided by a total of 1e26 would underflow. So the total is not divided by.
    Its logarithm joins the shift, and the scale makes up for the rounding of that addition.
    """
    xp = backend.xp
    log_total = xp.log(results.total)
    log_sum_exp = results.pivot + log_total
    # This would be 1 in exact arithmetic.
    correction = xp.exp((log_sum_exp - results.pivot) - log_total)
    scale = (upstream.losses + upstream.total * results.total) * correction
    return GradientFactors(scale, shift=log_sum_exp, label_term=-upstream.losses)


def _factors_for_probabilities(results: RowLosses, upstream: RowLosses) -> GradientFactors:
    """The loss's gradient is `1 / total - one_hot(label) / row[label]`."""
    scale = upstream.losses / results.total + upstream.total
    label_term = upstream.pivot - upstream.losses / results.pivot
    return GradientFactors(scale, shift=backend.xp.zeros_like(scale), label_term=label_term)
