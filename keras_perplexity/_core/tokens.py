"""From a batch to a loss and a weight for each token: select, compute, finish."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from keras_perplexity._backends import Array, backend
from keras_perplexity._backends.arrays import (
    beside,
    cast,
    clip,
    dtype_name,
    namespace,
    stack,
    take,
    to_numpy,
)
from keras_perplexity._core import errors as _faults
from keras_perplexity._core import inputs as _inputs
from keras_perplexity._core.inputs import Batch
from keras_perplexity._core.sources import Computed
from keras_perplexity._keras import internals as _keras


class Options(NamedTuple):
    mask_token_id: int | tuple[int, ...] | None = None
    dtype: str = "float32"
    """The least precision."""
    differentiable: bool = False


class Selection(NamedTuple):
    """What is scored. Arrays in the labels' shape; all NumPy arrays or all tensors."""

    ids: Array
    """The labels, as int32."""
    classes: Array
    """The same, clipped to the vocabulary."""
    unmasked: Array
    scored: Array
    """Unmasked, and not of weight 0."""
    weights: Array | None
    sizes: Array | None


class Tokens(NamedTuple):
    """The result. Arrays as in `Selection`."""

    losses: Array
    """Nats. 0 where the weight is 0, and NaN at a wrong value in a trace."""
    weights: Array
    """The product of the sample weights and all masks."""
    unmasked: Array
    """True where no mask applies, whatever the sample weight."""
    sizes: Array | None
    """Each token's entry in `token_bytes`, if that was given."""
    wrong: Array
    """Where each of `_faults.causes` applies, stacked on a first axis."""
    top: Array | None


Summary = Callable[..., Any]


def losses_and_weights(tokens: Tokens) -> tuple[Array, Array]:
    return tokens.losses, tokens.weights


def summarize(summary: Summary, options: Options, batch: Batch, *extra: Array) -> Any:
    """Check a batch's values, score it and return `summary(tokens, *extra)`.

    `summary` must be a module-level function, as it may be compiled with the scoring.
    """
    arrays = batch.arrays()
    traced = not all(map(backend.is_concrete, arrays))
    tracked = options.differentiable and any(map(backend.tracks_gradient, arrays))
    needs_tensors = traced or tracked or not batch.source.in_numpy
    moved = _inputs.to_tensors(batch, options.dtype) if needs_tensors else batch
    dtype = "float64" if dtype_name(moved.source) == "float64" else options.dtype
    route, on_host = moved.source.plan(dtype, traced)
    if on_host and not needs_tensors:
        tokens = _score(options, route, dtype, batch._replace(labels=to_numpy(batch.labels)))
        if np.count_nonzero(tokens.wrong):
            _refuse(tokens.wrong, batch)
        return summary(tokens, *extra)

    tensors = moved if needs_tensors else _inputs.to_tensors(batch, options.dtype)
    if not options.differentiable:
        tensors = tensors.map(backend.stop_gradient)
    static = summary, options, route, dtype
    result, wrong, any_wrong = backend.as_one_program(_on_tensors, static, tensors, *extra)
    if backend.is_concrete(any_wrong) and to_numpy(any_wrong):
        _refuse(wrong, batch)
    return result


def _on_tensors(
    summary: Summary, options: Options, route: Any, dtype: str, batch: Batch, *extra: Array
) -> tuple[Any, Array, Array]:
    tokens = _score(options, route, dtype, batch)
    return summary(tokens, *extra), tokens.wrong, backend.xp.any(tokens.wrong)


def _score(options: Options, route: Any, dtype: str, batch: Batch) -> Tokens:
    selection = _select(options, dtype, batch)
    # On a GPU, whatever comes after this call is queued while the kernel runs.
    computed = batch.source.losses(route, selection.classes, selection.scored, dtype)
    return _finish(selection, dtype, computed)


def _select(options: Options, dtype: str, batch: Batch) -> Selection:
    """Work in the kind of array that the labels are. Masks select and never multiply."""
    ids, full_shape = _inputs.to_ids(batch.labels), batch.source.sizes(backend.shape)
    xp = namespace(ids)
    if xp is not np:
        message = "`y_true` must have one id for each row of `y_pred`."
        ids = backend.require_shape(ids, full_shape[:-1], message)
    shape, classes = backend.shape(ids), clip(ids, 0, full_shape[-1] - 1)

    if batch.mask is None:
        unmasked = xp.ones_like(ids, dtype=xp.bool)
    else:
        unmasked = xp.broadcast_to(cast(beside(batch.mask, ids), "bool"), shape)
    masked = options.mask_token_id
    for i in (masked,) if isinstance(masked, int) else masked or ():
        unmasked = unmasked & (ids != i)
    sizes = None
    if batch.token_bytes is not None:
        sizes = take(beside(batch.token_bytes, ids), classes)
        unmasked = unmasked & ((sizes > 0) | (classes != ids))
    if batch.weights is None:
        return Selection(ids, classes, unmasked, unmasked, None, sizes)
    weights = cast(cast(beside(batch.weights, ids), options.dtype), dtype)
    weights = xp.where(unmasked, xp.broadcast_to(weights, shape), 0)
    return Selection(ids, classes, unmasked, weights != 0, weights, sizes)


def _finish(selection: Selection, dtype: str, computed: Computed) -> Tokens:
    losses, wrong_kind, top = computed
    ids, classes, unmasked, scored, weights, sizes = selection
    xp = namespace(ids)
    bad_label = scored & (classes != ids)
    if weights is None:
        weights, bad_weight = cast(scored, dtype), scored & False
    else:
        bad_weight = ~((weights >= 0) & (weights < math.inf))
    if not backend.is_concrete(losses):  # Nothing can raise in a trace.
        losses = xp.where(bad_label | bad_weight | wrong_kind, math.nan, losses)
        weights = xp.where(bad_weight, 1, weights)
    wrong = stack([bad_label, bad_weight, wrong_kind])
    return Tokens(losses, weights, unmasked, sizes, wrong, top)


def _refuse(wrong: Array, batch: Batch) -> None:
    """Raise for the first wrong value."""
    if _keras.is_building():
        return
    row, *place = np.argwhere(to_numpy(wrong))[0].tolist()
    position = tuple(place)
    argument, cause = list(_faults.causes(batch.source.from_logits).items())[row]
    if argument == "y_pred":
        scores = take(batch.source.arrays[0][None], *map(np.array, (0, *position)))
        value = f"a row from {to_numpy(scores).min()!s} to {to_numpy(scores).max()!s}"
    else:
        values = to_numpy(batch.labels if argument == "y_true" else batch.weights)
        value = str(np.broadcast_to(values, tuple(wrong.shape[1:]))[position])
    raise _faults.BadValueError(
        f"{cause} Received: {value} at position {position}, with `y_pred` of shape "
        f"{batch.source.shape}.",
        position,
    )
