"""From a batch to a loss and a weight for each token. Every metric, loss and function comes here.

There are three steps: select the tokens to score, ask the source for their losses, and check the
values. They are written once, and the labels set the mode. With NumPy labels, every array for the
tokens is NumPy's and has no gradient, and only the predictions may stay a tensor. With labels that
are a tensor, all are.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from keras_perplexity._backends import Array, autodiff, backend, compiler
from keras_perplexity._backends.arrays import (
    cast,
    clip,
    convert_like,
    namespace,
    read_values,
    take,
    to_numpy,
)
from keras_perplexity._backends.base import Flagged
from keras_perplexity._core.errors import BadValueError, Faults, fault_messages
from keras_perplexity._core.inputs import Batch, to_tensors
from keras_perplexity._core.labels import to_ids
from keras_perplexity._core.sources import Plan, Source, SourceLosses
from keras_perplexity._keras import internals


class Options(NamedTuple):
    masked_ids: tuple[int, ...] = ()
    """The labels of `mask_token_id`."""
    min_dtype: str = "float32"
    """The dtype of the arithmetic, unless the predictions are float64."""
    differentiable: bool = False
    is_summed: bool = False
    """Whether the losses are used only in one sum, with the tokens' weights. `LazyLogits` can then
    compute its gradients along with them."""


class Tokens(NamedTuple):
    """The scored batch. Its arrays have the labels' shape, and are all NumPy's or all tensors."""

    losses: Array
    """In nats. 0 where the weight is 0, and in a trace NaN at a wrong value."""
    weights: Array
    """The product of the sample weights and all masks."""
    unmasked: Array
    """True where no mask applies, whatever the sample weight."""
    num_bytes: Array | None
    """Each label's entry in `token_bytes`, if that was given."""
    faults: Faults[Array]
    """Where each kind of wrong value stands."""
    is_faulty: Array
    """Where any of them does."""


class WeightedLosses(NamedTuple):
    losses: Array
    weights: Array


def losses_and_weights(tokens: Tokens) -> WeightedLosses:
    """The summary for those who want each token's own figures."""
    return WeightedLosses(tokens.losses, tokens.weights)


def score_batch[Summary](
    batch: Batch, options: Options, summarize: Callable[..., Summary], *extra: Array
) -> Summary:
    """Score a batch, and return `summarize(tokens, *extra)`.

    The caller's last step is passed in, so that a backend can compile it with the rest as one
    program. It is part of that program's key, so it must be a module-level function.

    Args:
        extra: Arrays that are passed on to `summarize`, such as a metric's state.

    Raises:
        BadValueError: For a wrong value at a scored position, unless the call is traced.
    """
    arrays = batch.arrays()
    traced = not all(map(backend.is_concrete, arrays))
    needs_gradient = options.differentiable and any(map(autodiff.tracks_gradient, arrays))
    must_use_tensors = traced or needs_gradient or batch.source.needs_tensors
    if must_use_tensors:
        # The plan depends on the device and the dtype that the predictions have as tensors.
        tensors = to_tensors(batch, options.min_dtype)
        plan = make_plan(tensors.source, options, traced=traced)
    else:
        plan = make_plan(batch.source, options, traced=False)
        if plan.tokens_in_numpy:
            return summarize(_score_in_numpy(options, plan, batch), *extra)
        tensors = to_tensors(batch, options.min_dtype)

    if not options.differentiable:
        tensors = tensors.map(autodiff.stop_gradient)
    static = (summarize, options, plan)
    result = compiler.run_as_one_program(_score_on_tensors, static, tensors, *extra)
    summary, faults = result.value
    any_fault = result.flag
    if backend.is_concrete(any_fault) and to_numpy(any_fault):
        _raise_unless_building(faults, batch)
    return summary


def make_plan(source: Source, options: Options, *, traced: bool) -> Plan:
    dtype = "float64" if source.dtype == "float64" else options.min_dtype
    return source.plan(dtype, traced=traced)


def _score_in_numpy(options: Options, plan: Plan, batch: Batch) -> Tokens:
    tokens = _score(options, plan, batch._replace(labels=to_numpy(batch.labels)))
    if np.count_nonzero(tokens.is_faulty):
        _raise_unless_building(tokens.faults, batch)
    return tokens


def _score_on_tensors[Summary](
    summarize: Callable[..., Summary], options: Options, plan: Plan, batch: Batch, *extra: Array
) -> Flagged:
    tokens = _score(options, plan, batch)
    summary = summarize(tokens, *extra)
    return Flagged(value=(summary, tokens.faults), flag=backend.xp.any(tokens.is_faulty))


class Selection(NamedTuple):
    """Which tokens are scored. The arrays are like those of `Tokens`."""

    ids: Array
    """The labels, as int32."""
    valid_ids: Array
    """The same, clipped to the vocabulary so that a kernel can index with them."""
    unmasked: Array
    scored: Array
    """Unmasked, and not of weight 0."""
    weights: Array | None
    num_bytes: Array | None


def _score(options: Options, plan: Plan, batch: Batch) -> Tokens:
    """Work in the kind of array that the labels are."""
    selection = select(options, plan.dtype, batch)
    # The checks come after the kernel, so that on a GPU they are queued while it runs.
    source_losses = batch.source.token_losses(plan, selection.valid_ids, selection.scored)
    return _check_values(selection, source_losses, plan.dtype)


def select(options: Options, dtype: str, batch: Batch) -> Selection:
    """Masks are applied with `where`, never as factors: a masked position may hold NaN."""
    *token_shape, vocab_size = batch.source.runtime_shape
    ids = to_ids(batch.labels)
    xp = namespace(ids)
    if backend.is_tensor(ids):
        message = "`y_true` must have one id for each row of `y_pred`."
        ids = backend.require_shape(ids, tuple(token_shape), message)
    shape = backend.shape(ids)
    valid_ids = clip(ids, 0, vocab_size - 1)

    if batch.mask is None:
        unmasked = xp.ones_like(ids, dtype=xp.bool)
    else:
        keras_mask = cast(convert_like(batch.mask, ids), "bool")
        unmasked = xp.broadcast_to(keras_mask, shape)
    for masked_id in options.masked_ids:
        unmasked = unmasked & (ids != masked_id)

    num_bytes = None
    if batch.token_bytes is not None:
        num_bytes = take(convert_like(batch.token_bytes, ids), valid_ids)
        # A token without bytes is masked. A bad label is not, so that it is reported.
        unmasked = unmasked & ((num_bytes > 0) | (valid_ids != ids))

    scored = unmasked
    weights = None
    if batch.weights is not None:
        # Round first, as `to_tensors` does, so that a weight that underflows to 0 is unscored
        # in NumPy and on tensors alike.
        weights = cast(convert_like(batch.weights, ids), options.min_dtype)
        weights = xp.broadcast_to(cast(weights, dtype), shape)
        weights = xp.where(unmasked, weights, 0)
        scored = weights != 0
    return Selection(ids, valid_ids, unmasked, scored, weights, num_bytes)


def _check_values(selection: Selection, source_losses: SourceLosses, dtype: str) -> Tokens:
    xp = namespace(selection.ids)
    bad_label = selection.scored & (selection.valid_ids != selection.ids)
    is_faulty = bad_label | source_losses.wrong_kind
    weights = selection.weights
    if weights is None:
        weights = cast(selection.scored, dtype)
        bad_weight = selection.scored & False  # This is quicker than `zeros_like`.
    else:
        bad_weight = ~((weights >= 0) & (weights < math.inf))  # NaN fails both comparisons.
        is_faulty = is_faulty | bad_weight

    losses = source_losses.losses
    if not backend.is_concrete(losses):
        # Nothing can raise in a trace, so a wrong value makes the figure NaN.
        losses = xp.where(is_faulty, math.nan, losses)
        # The NaN loss carries the fault, so the total weight must stay positive and finite.
        weights = xp.where(bad_weight, 1, weights)
    return Tokens(
        losses=losses,
        weights=weights,
        unmasked=selection.unmasked,
        num_bytes=selection.num_bytes,
        faults=Faults(bad_label, bad_weight, source_losses.wrong_kind),
        is_faulty=is_faulty,
    )


def _raise_unless_building(faults: Faults[Array], batch: Batch) -> None:
    """Raise for the first wrong value. Keras builds with placeholders, which may hold any."""
    if internals.is_building():
        return
    messages = fault_messages(from_logits=batch.source.from_logits)
    bad_label, bad_weight, wrong_kind = (np.asarray(to_numpy(flags)) for flags in faults)
    if bad_label.any():
        message = messages.bad_label
        position = _first_position(bad_label)
        received = str(read_values(batch.labels)[position])
    elif bad_weight.any():
        message = messages.bad_weight
        position = _first_position(bad_weight)
        received = str(np.broadcast_to(read_values(batch.weights), bad_weight.shape)[position])
    else:
        message = messages.wrong_kind
        position = _first_position(wrong_kind)
        row = read_values(batch.source.main_array[position])
        received = f"a row from {row.min()!s} to {row.max()!s}"
    raise BadValueError(
        f"{message} Received: {received} at position {position}, with `y_pred` of shape "
        f"{batch.source.shape}.",
        position,
    )


def _first_position(flags: np.ndarray) -> tuple[int, ...]:
    return tuple(np.argwhere(flags)[0].tolist())
