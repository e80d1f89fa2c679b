"""Lets a loss and the metrics after it share one pass over a `LazyLogits`.

The loss computes each token's loss and leaves it on the `LazyLogits`. A metric that wants no other
tokens takes it from there. That saves a matmul, and on torch it is the only way to be right: the
optimizer overwrites the kernel between the loss and the metrics. In a step of `fit` or `evaluate`,
the loss also computes the tokens that only the model's metrics want.
"""

import weakref
from typing import Any, NamedTuple

from keras_perplexity._backends import Array, autodiff, backend
from keras_perplexity._backends.arrays import cast, namespace, to_numpy
from keras_perplexity._core.inputs import (
    Batch,
    Predictions,
    read_batch,
    read_lazy_logits,
    to_tensors,
)
from keras_perplexity._core.labels import to_ids
from keras_perplexity._core.needs import Needs, needs_of_options, with_needs_of_metrics
from keras_perplexity._core.sources import Losses
from keras_perplexity._core.tokens import Options, Tokens, score_batch
from keras_perplexity._fused.contract import HeadLosses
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
        if not _can_be_kept(y_pred, y_true):
            return y_pred
        results = _compute_and_keep(y_pred, request)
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


def compute(lazy: LogitFactors, request: Request, *, differentiable: bool) -> _Pass:
    """Wrong labels and weights raise nothing here. The loss or the metric reports them later."""
    batch = _read(lazy, request)
    ids = _needed_ids(batch, request.needs)
    options = Options((_NOT_NEEDED,), request.needs.min_dtype, differentiable)
    needed_rows = Batch(ids, batch.source, weights=None, mask=None, token_bytes=None)
    return _Pass(request, ids, score_batch(needed_rows, options, _losses_and_top1))


def _losses_and_top1(tokens: Tokens) -> HeadLosses:
    return HeadLosses(tokens.losses, tokens.is_top1)


def _is_past_training(lazy: LogitFactors) -> bool:
    """Whether the optimizer has stepped. A gradient can then no longer be had."""
    if not lazy.has_changed():
        return False
    if autodiff.tracks_gradient(lazy.kernel) or autodiff.tracks_gradient(lazy.hidden):
        raise changed_weights_error()
    return True


def _can_be_kept(lazy: LogitFactors, y_true: Any) -> bool:
    """A traced value must not outlive its trace, but in the user's code the `LazyLogits` might.

    In a Keras step it does not, and torch's compiler hands such values out as real ones.
    """
    if running.now.loss_model is not None or backend.name == "torch":
        return True
    arrays = (lazy.hidden, lazy.kernel, lazy.bias, y_true)
    return all(map(backend.is_concrete, arrays))


def _compute_and_keep(lazy: LogitFactors, request: Request) -> HeadLosses:
    model = running.now.loss_model
    if model is not None:
        request = request._replace(needs=with_needs_of_metrics(request.needs, model))
    new_pass = compute(lazy, request, differentiable=True)
    losses, is_top1 = new_pass.results
    if backend.is_tracer(losses) and model is None:  # The weights were traced, if nothing else.
        return new_pass.results
    lazy.last_pass = new_pass._replace(results=HeadLosses(autodiff.stop_gradient(losses), is_top1))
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
        wanted_ids = _needed_ids(_read(lazy, request), wanted)
        if backend.is_concrete(wanted_ids):
            wanted_ids = to_numpy(wanted_ids)
            return bool(((wanted_ids == _NOT_NEEDED) | (wanted_ids == last_pass.ids)).all())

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
    sample_weight = request.sample_weight if request.needs.skips_zero_weights else None
    return read_batch(request.y_true, predictions, sample_weight, from_logits=True)


def _needed_ids(batch: Batch, needs: Needs) -> Array:
    """Return the labels, with `_NOT_NEEDED` in place of each that is masked or is no valid id."""
    given = [x for x in (batch.labels, batch.weights, batch.mask) if x is not None]
    if all(map(backend.is_concrete, given)):
        labels, *masks_and_weights = map(to_numpy, given)
    else:
        tensors = to_tensors(batch, needs.min_dtype)
        labels = tensors.labels
        masks_and_weights = [x for x in (tensors.weights, tensors.mask) if x is not None]
    ids = to_ids(labels)
    is_needed = (ids >= 0) & (ids < batch.source.shape[-1])
    for masked_id in needs.masked_ids:
        is_needed = is_needed & (ids != masked_id)
    for values in masks_and_weights:
        is_needed = is_needed & (cast(values, needs.min_dtype) != 0)
    return namespace(ids).where(is_needed, ids, _NOT_NEEDED)
