"""From a batch to a loss and a weight for each token. Every public figure starts here."""

import math
from typing import Any, NamedTuple

import numpy as np

from keras_perplexity import _faults, _inputs, _kernels
from keras_perplexity._arrays import beside, cast, dtype_name, namespace, to_numpy
from keras_perplexity._backends import Array, backend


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
    faults: list[Array]
    """A scalar flag for each of `_faults.CAUSES`."""


def score(
    y_true: Any,
    y_pred: Any,
    sample_weight: Any = None,
    *,
    from_logits: bool,
    mask_token_id: int | tuple[int, ...] | None = None,
    dtype: str = "float32",
    token_bytes: Array | None = None,
    differentiable: bool = False,
) -> Tokens:
    """Check a batch and score its tokens, in at least the precision `dtype`."""
    mask = backend.keras_mask(y_pred)  # First, as any operation on `y_pred` drops it.
    scores = _inputs.read_scores(y_pred, from_logits)
    labels = _inputs.read_labels(y_true, scores)
    weights = sample_weight
    if weights is not None:
        weights = _inputs.read_weights(weights, "sample_weight", labels, dtype)
    if mask is not None:
        mask = _inputs.read_weights(mask, "the Keras mask of y_pred", labels, "bool")
    if not differentiable:
        scores = backend.stop_gradient(scores)
        weights = None if weights is None else backend.stop_gradient(weights)

    given = [x for x in (scores, labels, weights, mask) if x is not None]
    if all(backend.is_concrete(x) for x in given) and not (
        differentiable and any(backend.tracks_gradient(x) for x in given)
    ):
        labels = to_numpy(labels)
        ids = _inputs.to_ids(labels)
    else:
        scores = backend.to_tensor(scores)
        ids = _inputs.match_at_run_time(beside(_inputs.to_ids(labels), scores), scores)
    xp, shape = namespace(ids), backend.shape(ids)
    dtype = "float64" if dtype_name(scores) == "float64" else dtype

    valid = (ids >= 0) & (ids < backend.shape(scores)[-1])
    classes = xp.where(valid, ids, 0)
    unmasked = xp.ones_like(valid) if mask is None else xp.broadcast_to(beside(mask, ids), shape)
    for i in (mask_token_id,) if isinstance(mask_token_id, int) else mask_token_id or ():
        unmasked = unmasked & (ids != i)
    sizes = None
    if token_bytes is not None:
        _inputs.check_vocabulary(token_bytes, scores)
        sizes = xp.take(beside(token_bytes, ids), cast(classes, backend.index_dtype))
        sizes = xp.where(valid, sizes, 1)
        unmasked = unmasked & (sizes > 0)

    # Masks select rather than multiply, so that NaN under a mask has no effect.
    if weights is None:
        weights = cast(unmasked, dtype)
    else:
        weights = xp.where(unmasked, xp.broadcast_to(cast(beside(weights, ids), dtype), shape), 0)
    scored = weights != 0
    bad_label = scored & ~valid
    bad_weight = (weights < 0) | ~xp.isfinite(weights)

    losses, negative = _kernels.row_losses(scores, classes, scored, from_logits, dtype)
    faults = _faults.check((bad_label, bad_weight, negative), (labels, weights, scores))
    if xp is not np:  # In NumPy a wrong value has raised by now.
        losses = xp.where(bad_label | bad_weight, math.nan, losses)
        weights = xp.where(bad_weight, 1, weights)
    return Tokens(losses, weights, unmasked, sizes, faults)
