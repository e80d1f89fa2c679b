"""Lets a loss and the metrics after it share one pass over a `LazyLogits`.

The loss computes each token's loss and leaves it on the `LazyLogits`. A metric that wants no other
tokens takes it from there. That saves a matmul, and on torch it is the only way to be right: the
optimizer overwrites the kernel between the loss and the metrics. In a step of `fit` or `evaluate`,
the loss also computes the tokens that only the model's metrics want.
"""

import weakref
from typing import Any, NamedTuple

from keras_perplexity._backends import Array, autodiff, backend, compiler
from keras_perplexity._backends.arrays import cast, namespace, to_numpy
from keras_perplexity._backends.base import Flagged
from keras_perplexity._core.inputs import (
    Batch,
    Predictions,
    read_batch,
    read_lazy_logits,
    to_tensors,
)
from keras_perplexity._core.needs import Needs, needs_of_options, with_needs_of_metrics
from keras_perplexity._core.sources import Losses, Plan, Projection
from keras_perplexity._core.tokens import Options, Selection, make_plan, select
from keras_perplexity._fused.contract import HeadLosses, Targets
from keras_perplexity._fused.logit_factors import LogitFactors, changed_weights_error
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
    """They have no gradient."""


def resolve(y_true: Any, y_pred: Any, sample_weight: Any, options: Options) -> Any:
    """Return what to pass `read_batch` as `y_pred`: for a `LazyLogits`, its losses if shared."""
    if not isinstance(y_pred, LogitFactors):
        return y_pred
    request = Request(y_true, sample_weight, needs_of_options(options))
    if options.differentiable and not _is_past_training(y_pred):
        results = _compute_and_keep(y_pred, request, options)
    else:
        kept = kept_results(y_pred, request)
        if kept is None:
            return y_pred
        results = kept
    losses = Losses(results.losses, vocab_size=y_pred.shape[-1] or 0)
    return Predictions(losses, masks.mask_of(y_pred.hidden))


def kept_results(lazy: LogitFactors, request: Request) -> HeadLosses | None:
    """Return the results of the last pass if they serve the request, or else None.

    Raises:
        ValueError: If they do not, and the logits can no longer be computed.
    """
    last_pass = lazy.last_pass or _passes_out_of_grad.get(id(lazy.hidden))
    if last_pass is not None and _serves(last_pass, lazy, request):
        return last_pass.results
    if lazy.has_changed():
        raise changed_weights_error()
    return None


def compute(lazy: LogitFactors, request: Request, loss_options: Options | None = None) -> _Pass:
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
    return _Pass(request, ids, results)


def _compute_on_tensors(
    needs: Needs, loss_options: Options | None, plan: Plan, batch: Batch
) -> Flagged:
    assert isinstance(batch.source, Projection)
    needed = _select_needed(batch, needs)
    sum_weights = None
    if loss_options is not None and loss_options.is_summed:
        of_loss = select(loss_options, plan.dtype, batch)
        sum_weights = of_loss.scored if of_loss.weights is None else of_loss.weights
        sum_weights = autodiff.stop_gradient(cast(sum_weights, plan.dtype))
    results = batch.source.head_losses(plan, Targets(needed.valid_ids, needed.scored, sum_weights))
    return Flagged(value=(_ids_of(needed), results), flag=None)


def _is_past_training(lazy: LogitFactors) -> bool:
    """Whether the optimizer has stepped. A gradient can then no longer be had."""
    if not lazy.has_changed():
        return False
    if autodiff.tracks_gradient(lazy.kernel) or autodiff.tracks_gradient(lazy.hidden):
        raise changed_weights_error()
    return True


def _can_be_kept(losses: Array) -> bool:
    """A traced value must not outlive its trace, but in the user's code the `LazyLogits` might.

    In a Keras step it does not, and torch's compiler hands such values out as real ones.
    """
    is_in_step = running.now.loss_model is not None
    return is_in_step or backend.name == "torch" or backend.is_concrete(losses)


def _compute_and_keep(lazy: LogitFactors, request: Request, options: Options) -> HeadLosses:
    model = running.now.loss_model
    if model is not None:
        request = request._replace(needs=with_needs_of_metrics(request.needs, model))
    new_pass = compute(lazy, request, loss_options=options)
    losses, is_top1 = new_pass.results
    if _can_be_kept(losses):
        lazy.last_pass = new_pass._replace(
            results=HeadLosses(autodiff.stop_gradient(losses), is_top1)
        )
        if backend.is_tracer(losses):
            _carry_out_of_grad(lazy, new_pass)
    return new_pass.results


# In a JAX training step, the metrics get a copy of the `LazyLogits` that holds the primal values.
# It finds the pass here, by the `id` of its hidden states.
_passes_out_of_grad: dict[int, _Pass] = {}


def _carry_out_of_grad(lazy: LogitFactors, new_pass: _Pass) -> None:
    def keep(hidden: Array, losses: Array, is_top1: Array | None) -> None:
        _passes_out_of_grad[id(hidden)] = new_pass._replace(results=HeadLosses(losses, is_top1))
        weakref.finalize(hidden, _passes_out_of_grad.pop, id(hidden), None)

    autodiff.visit_primals(keep, lazy.hidden, *new_pass.results)


def _serves(last_pass: _Pass, lazy: LogitFactors, request: Request) -> bool:
    """Whether the pass has computed each row that the request needs, for the same label."""
    had = last_pass.request.needs
    wanted = request.needs
    joined = had.joined_with(wanted)
    if joined.top1 != had.top1 or joined.min_dtype != had.min_dtype:
        return False
    if backend.is_concrete(last_pass.ids) and backend.is_concrete(lazy.hidden):
        batch = _read(lazy, request)
        if all(map(backend.is_concrete, batch.arrays())):
            in_numpy = batch._replace(labels=to_numpy(batch.labels))
            wanted_ids = _ids_of(_select_needed(in_numpy, wanted))
            is_served = (wanted_ids == _NOT_NEEDED) | (wanted_ids == to_numpy(last_pass.ids))
            return bool(is_served.all())

    # In a trace no values can be compared, so the arguments must be the very same objects.
    skipped_weights = last_pass.request.sample_weight if had.skips_zero_weights else None
    has_same_weights = running.original_weights(request.sample_weight) is skipped_weights
    return (
        request.y_true is last_pass.request.y_true
        and joined.masked_ids == had.masked_ids
        and (skipped_weights is None or (has_same_weights and wanted.skips_zero_weights))
    )


def _read(lazy: LogitFactors, request: Request) -> Batch:
    predictions = read_lazy_logits(lazy, with_top1=request.needs.top1)
    return read_batch(request.y_true, predictions, request.sample_weight, from_logits=True)


def _select_needed(batch: Batch, needs: Needs) -> Selection:
    if not needs.skips_zero_weights:
        batch = batch._replace(weights=None)
    return select(Options(needs.masked_ids, needs.min_dtype), needs.min_dtype, batch)


def _ids_of(needed: Selection) -> Array:
    """Return the labels, with `_NOT_NEEDED` in place of each that is not scored."""
    return namespace(needed.scored).where(needed.scored, needed.valid_ids, _NOT_NEEDED)
