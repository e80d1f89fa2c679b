"""Lets a loss and the metrics after it share one pass over a `LazyLogits`.

The loss computes each token's loss and leaves it on the `LazyLogits`. A metric that wants no other
tokens takes it from there. That saves a matmul, and on torch it is the only way to be right: the
optimizer overwrites the kernel between the loss and the metrics. In a step of `fit` or `evaluate`,
the loss also computes the tokens that only the model's metrics want.
"""

import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

from keras_perplexity._backends import Array, autodiff, backend, compiler
from keras_perplexity._backends.arrays import INT32_MAX, cast, namespace, to_numpy
from keras_perplexity._backends.base import Flagged
from keras_perplexity._core.inputs import (
    Batch,
    Predictions,
    read_batch,
    read_lazy_logits,
    to_tensors,
)
from keras_perplexity._core.needs import (
    Needs,
    has_metric_of_logits,
    needs_of_options,
    with_needs_of_metrics,
)
from keras_perplexity._core.sources import Losses, Plan, Projection
from keras_perplexity._core.tokens import Options, make_plan, select
from keras_perplexity._fused import overwriting
from keras_perplexity._fused.contract import HeadLosses, Targets
from keras_perplexity._fused.logit_factors import LogitFactors
from keras_perplexity._keras import masks
from keras_perplexity._keras.patches import running

_NOT_NEEDED = -1


class Request(NamedTuple):
    """What a loss or a metric wants of a `LazyLogits`, with its arguments as they were given."""

    y_true: Any
    sample_weight: Any
    needs: Needs


class _Pass(NamedTuple):
    request: Request
    ids: Array
    """The label of each row that was computed, and `_NOT_NEEDED` for the others."""
    results: HeadLosses


def losses_if_lazy(y_true: Any, y_pred: Any, sample_weight: Any, options: Options) -> Any:
    """Return what to pass `read_batch` as `y_pred`. For a `LazyLogits`, that is its losses."""
    if not isinstance(y_pred, LogitFactors):
        return y_pred
    request = Request(y_true, sample_weight, needs_of_options(options))
    if options.differentiable:
        losses = _losses_with_gradient(y_pred, request, options)
    else:
        losses = results_for_metric(y_pred, request).losses
    vocab_size = y_pred.shape[-1] or INT32_MAX  # It may be unknown at trace time.
    return Predictions(Losses(losses, vocab_size), masks.mask_of(y_pred.hidden))


def results_for_metric(lazy: LogitFactors, request: Request) -> HeadLosses:
    """Return the results of the loss's pass if they serve, or else those of a new one.

    Raises:
        ValueError: If a new one is needed, and the weights have been overwritten.
    """
    last_pass = lazy.last_pass or _passes_of_primals.get(_identity(lazy))
    if last_pass is not None:
        if _serves(last_pass, lazy, request):
            return last_pass.results
        overwriting.require_unchanged(lazy)
    return _compute(lazy, request, loss_options=None).results


def _losses_with_gradient(lazy: LogitFactors, request: Request, options: Options) -> Array:
    is_used_again = lazy.last_pass is not None and backend.is_concrete(lazy.hidden)
    if is_used_again and overwriting.has_changed(lazy):
        # The optimizer has stepped. The figure can still be logged, but not trained on.
        return _refusing_gradient(results_for_metric(lazy, request).losses, lazy)

    model = running.now.loss_model
    if model is not None:
        needs = with_needs_of_metrics(request.needs, model, lazy, request.sample_weight)
        request = request._replace(needs=needs)
        if has_metric_of_logits(model):
            overwriting.copy_weights(lazy)
    new_pass = _compute(lazy, request, loss_options=options)
    _keep(lazy, new_pass)
    return new_pass.results.losses


def _refusing_gradient(losses: Array, lazy: LogitFactors) -> Array:
    """Return the losses in a form whose backward pass raises.

    If they had no gradient at all, a sum with other losses would silently train on those alone.
    """

    def refuse(*_: Array) -> Array:
        raise overwriting.changed_weights_error()

    def copy_losses(_: Array) -> Array:
        """Make a new tensor, so that the one in `lazy.last_pass` gets no gradient."""
        return losses + 0

    # Pretend that the losses depend on a trained array. That puts `refuse` into the backward pass.
    for x in (lazy.hidden, lazy.kernel, lazy.bias):
        if autodiff.tracks_gradient(x):
            return autodiff.custom_gradient(copy_losses, refuse, x)
    return losses


# Computing a pass.


def _compute(lazy: LogitFactors, request: Request, loss_options: Options | None) -> _Pass:
    """Wrong labels and weights raise nothing here. The loss or the metric reports them later.

    Args:
        loss_options: Those of the loss that will be differentiated, if there is one.
    """
    batch = to_tensors(_read(lazy, request), request.needs.min_dtype)
    if loss_options is None:
        batch = batch.map(autodiff.stop_gradient)
    traced = not all(map(backend.is_concrete, batch.arrays()))
    plan = make_plan(batch.source, Options(min_dtype=request.needs.min_dtype), traced=traced)
    static = (request.needs, loss_options, plan)
    ids, results = compiler.run_as_one_program(_compute_on_tensors, static, batch).value
    losses, is_top1 = overwriting.checked(lazy, results.losses, results.is_top1)
    return _Pass(request, ids, HeadLosses(losses, is_top1))


def _compute_on_tensors(
    needs: Needs, loss_options: Options | None, plan: Plan, batch: Batch
) -> Flagged:
    assert isinstance(batch.source, Projection)
    xp = backend.xp
    ids = _needed_ids(batch, needs)
    is_needed = ids != _NOT_NEEDED
    sum_weights = None
    if loss_options is not None and loss_options.is_summed:
        of_loss = select(loss_options, plan.dtype, batch)
        weights = of_loss.scored if of_loss.weights is None else of_loss.weights
        sum_weights = autodiff.stop_gradient(xp.where(is_needed, cast(weights, plan.dtype), 0))
    targets = Targets(xp.where(is_needed, ids, 0), is_needed, sum_weights)
    return Flagged(value=(ids, batch.source.head_losses(plan, targets)), flag=None)


def _read(lazy: LogitFactors, request: Request) -> Batch:
    predictions = read_lazy_logits(lazy, with_top1=request.needs.top1)
    return read_batch(request.y_true, predictions, request.sample_weight, from_logits=True)


def _needed_ids(batch: Batch, needs: Needs) -> Array:
    """Return the labels, with `_NOT_NEEDED` for each that is masked or outside the vocabulary."""
    if not needs.skips_zero_weights:
        batch = batch._replace(weights=None)
    selection = select(Options(needs.masked_ids, needs.min_dtype), needs.min_dtype, batch)
    is_needed = selection.scored & (selection.ids == selection.valid_ids)
    return namespace(is_needed).where(is_needed, selection.ids, _NOT_NEEDED)


# Keeping a pass.

# In a JAX training step, the metrics get a copy of the `LazyLogits` that holds the primal values.
# It finds the pass here, by its `_identity`.
_passes_of_primals: dict[Hashable, _Pass] = {}


def _identity(lazy: LogitFactors) -> Hashable:
    """Two heads may share their hidden states, so every field counts."""
    return id(lazy.hidden), id(lazy.kernel), id(lazy.bias), lazy.soft_cap, lazy.transposed


def _keep(lazy: LogitFactors, new_pass: _Pass) -> None:
    losses, is_top1 = new_pass.results
    is_in_step = running.now.loss_model is not None
    # A traced value must not outlive its trace, as it would on a `LazyLogits` that the user keeps.
    is_safe_to_keep = (
        backend.is_concrete(losses)
        or is_in_step  # The step's `LazyLogits` ends with the step.
        or backend.name == "torch"  # Its compiler hands traced values out as real ones.
    )
    if is_safe_to_keep:
        results = HeadLosses(autodiff.stop_gradient(losses), is_top1)
        lazy.last_pass = new_pass._replace(results=results)
    if is_in_step and backend.is_tracer(losses):
        _keep_for_primals(lazy, new_pass)


def _keep_for_primals(lazy: LogitFactors, new_pass: _Pass) -> None:
    def keep(primal_lazy: LogitFactors, primal_results: HeadLosses) -> None:
        key = _identity(primal_lazy)
        _passes_of_primals[key] = new_pass._replace(results=primal_results)
        weakref.finalize(primal_lazy.hidden, _passes_of_primals.pop, key, None)

    autodiff.visit_primals(keep, lazy, new_pass.results)


def _serves(last_pass: _Pass, lazy: LogitFactors, request: Request) -> bool:
    """Whether the pass has computed each row that the request needs, for the same label."""
    had = last_pass.request.needs
    wanted = request.needs
    lacks_top1 = wanted.top1 and not had.top1
    lacks_precision = wanted.min_dtype == "float64" and had.min_dtype != "float64"
    if lacks_top1 or lacks_precision:
        return False
    if backend.is_concrete(last_pass.ids) and backend.is_concrete(lazy.hidden):
        batch = _read(lazy, request)
        if all(map(backend.is_concrete, batch.arrays())):
            return _has_these_ids(last_pass, batch, wanted)
    return _had_these_arguments(last_pass.request, request)


def _has_these_ids(last_pass: _Pass, batch: Batch, needs: Needs) -> bool:
    wanted_ids = _needed_ids(batch._replace(labels=to_numpy(batch.labels)), needs)
    is_served = (wanted_ids == _NOT_NEEDED) | (wanted_ids == to_numpy(last_pass.ids))
    return bool(is_served.all())


def _had_these_arguments(earlier: Request, request: Request) -> bool:
    """In a trace no values can be compared, so the arguments must be the very same objects."""
    skipped_only_masked_ids = all(i in request.needs.masked_ids for i in earlier.needs.masked_ids)
    if request.y_true is not earlier.y_true or not skipped_only_masked_ids:
        return False
    skipped_zero_weights = earlier.needs.skips_zero_weights and earlier.sample_weight is not None
    if not skipped_zero_weights:
        return True
    weights = running.original_weights(request.sample_weight)
    return request.needs.skips_zero_weights and weights is earlier.sample_weight
