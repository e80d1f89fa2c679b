"""From a batch to a loss and a weight for each token. Every public figure starts here."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from keras_perplexity import _faults, _inputs, _kernels
from keras_perplexity._arrays import (
    beside,
    cast,
    clip,
    dtype_name,
    namespace,
    stack,
    take,
    to_numpy,
)
from keras_perplexity._backends import Array, backend
from keras_perplexity._inputs import Batch


class Options(NamedTuple):
    from_logits: bool
    mask_token_id: int | tuple[int, ...] | None = None
    dtype: str = "float32"
    """The least precision."""
    differentiable: bool = False


class Tokens(NamedTuple):
    """Arrays in the labels' shape; all NumPy arrays or all tensors."""

    losses: Array
    """Nats. 0 where the weight is 0, and NaN at a wrong value in a trace."""
    weights: Array
    """The product of the sample weights and all masks."""
    unmasked: Array
    """True where no mask applies, whatever the sample weight."""
    sizes: Array | None
    """Each token's entry in `token_bytes`, if that was given."""
    wrong: Array
    """Where each of `_faults.CAUSES` applies, stacked on a first axis."""


Summary = Callable[..., Any]


def losses_and_weights(tokens: Tokens) -> tuple[Array, Array]:
    return tokens.losses, tokens.weights


def summarize(summary: Summary, options: Options, batch: Batch, *extra: Array) -> Any:
    """Check a batch's values, score it and return `summary(tokens, *extra)`.

    `summary` must be a module-level function, as it may be compiled with the scoring.
    """
    given = [x for x in batch if x is not None]
    if not options.differentiable:
        batch = Batch(*(None if x is None else backend.stop_gradient(x) for x in batch))
    if (
        all(map(backend.is_concrete, given))
        and backend.prefers_numpy(batch.scores)
        and not (options.differentiable and any(map(backend.tracks_gradient, given)))
    ):
        tokens = _score(options, batch._replace(labels=to_numpy(batch.labels)))
        if tokens.wrong.any():
            _faults.refuse(tokens.wrong, batch)
        return summary(tokens, *extra)

    tensors = _inputs.to_tensors(batch)
    result, wrong, any_wrong = backend.fused(_on_tensors, (summary, options), tensors, *extra)
    if backend.is_concrete(any_wrong) and to_numpy(any_wrong):
        _faults.refuse(wrong, batch)
    return result


def _on_tensors(
    summary: Summary, options: Options, batch: Batch, *extra: Array
) -> tuple[Any, Array, Array]:
    tokens = _score(options, batch)
    return summary(tokens, *extra), tokens.wrong, backend.xp.any(tokens.wrong)


def _score(options: Options, batch: Batch) -> Tokens:
    """Work in the kind of array that the labels are. Masks select and never multiply."""
    scores, ids = batch.scores, _inputs.to_ids(batch.labels)
    xp = namespace(ids)
    if xp is not np:
        ids = _inputs.match_at_run_time(ids, scores)
    shape = backend.shape(ids)
    dtype = "float64" if dtype_name(scores) == "float64" else options.dtype
    classes = clip(ids, 0, backend.shape(scores)[-1] - 1)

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
    scored, weights = unmasked, None
    if batch.weights is not None:
        weights = cast(cast(beside(batch.weights, ids), options.dtype), dtype)
        weights = xp.where(unmasked, xp.broadcast_to(weights, shape), 0)
        scored = weights != 0

    # On a GPU, whatever comes after this call is queued while the kernel runs.
    losses, negative = _kernels.row_losses(scores, classes, scored, options.from_logits, dtype)
    bad_label = scored & (classes != ids)
    if weights is None:
        weights, bad_weight = cast(scored, dtype), xp.zeros_like(scored)
    else:
        bad_weight = ~((weights >= 0) & (weights < math.inf))
    if not backend.is_concrete(losses):  # Nothing can raise in a trace.
        losses = xp.where(bad_label | bad_weight, math.nan, losses)
        weights = xp.where(bad_weight, 1, weights)
    return Tokens(losses, weights, unmasked, sizes, stack([bad_label, bad_weight, negative]))
