"""Eager kernels as opaque steps of a graph that torch compiles."""

from typing import Any

import torch

from keras_perplexity._backends import Array, backend
from keras_perplexity._fused import tiles
from keras_perplexity._fused.tiles import Head
from keras_perplexity._kernels import routes as _routes


# Without the tag, the compiler gives each call a copy of logits that it has computed.
@torch.library.custom_op(
    "keras_perplexity::row_sums", mutates_args=(), tags=[torch.Tag.flexible_layout]
)
def row_sums(
    scores: torch.Tensor, labels: torch.Tensor, scored: torch.Tensor, from_logits: bool, dtype: str
) -> torch.Tensor:
    """The layout is known only now, so this goes back to the table, as an eager call."""
    route = _routes.choose(_routes.facts_of(scores, from_logits, dtype, traced=False))
    return backend.run(_routes.row_sums, route, scores, labels, scored, from_logits, dtype)


@row_sums.register_fake
def _(scores: Array, labels: Array, scored: Array, from_logits: bool, dtype: str) -> Array:
    return scores.new_empty((3, *labels.shape), dtype=getattr(torch, dtype))


def losses(head: Head, top: bool, slopes: bool, *tensors: Array) -> list[Array]:
    return _losses(*head, top, slopes, list(tensors))


def weight_gradients(head: Head, *tensors: Array) -> list[Array]:
    return _weight_gradients(*head, list(tensors))


# The number of scored rows is known only at run time, so the tiles cannot be traced either.
@torch.library.custom_op("keras_perplexity::tile_losses", mutates_args=())
def _losses(
    cap: float | None, transposed: bool, dtype: str, top: bool, slopes: bool, x: list[torch.Tensor]
) -> list[torch.Tensor]:
    return [y.contiguous() for y in tiles.losses(Head(cap, transposed, dtype), top, slopes, *x)]


@_losses.register_fake
def _(cap: Any, transposed: bool, dtype: str, top: bool, slopes: bool, x: Any) -> list[Array]:
    shapes = [x[0].shape] * (3 + top) + [x[2].shape] * slopes
    return [x[2].new_empty(shape, dtype=getattr(torch, dtype)) for shape in shapes]


@torch.library.custom_op("keras_perplexity::tile_gradients", mutates_args=())
def _weight_gradients(
    cap: float | None, transposed: bool, dtype: str, x: list[torch.Tensor]
) -> list[torch.Tensor]:
    return [y.contiguous() for y in tiles.weight_gradients(Head(cap, transposed, dtype), *x)]


_weight_gradients.register_fake(lambda *args: [x.new_empty(x.shape) for x in args[-1][4:]])
