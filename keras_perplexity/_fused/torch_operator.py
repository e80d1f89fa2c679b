"""Lets a graph that torch compiles call the passes over tiles, each as one opaque step.

The number of scored rows is known only at run time, so the compiler cannot trace their loops. An
operator takes and returns only plain values, so the records are flattened here, in the order of
their fields. It cannot return None either, so an empty tensor stands for an array that was not
asked for.
"""

import torch
from torch import Tensor

from keras_perplexity._backends import Array
from keras_perplexity._fused import tile_backward, tile_forward
from keras_perplexity._fused.contract import (
    Head,
    Operands,
    RowFactors,
    Targets,
    TileOutputs,
    WeightGrads,
)


def forward(
    head: Head, operands: Operands, targets: Targets, with_hidden_grad: bool
) -> TileOutputs:
    outputs = TileOutputs(*_forward(*operands, *targets, *head, with_hidden_grad))
    if not head.with_top1:
        outputs = outputs._replace(is_top1=None)
    if not with_hidden_grad:
        outputs = outputs._replace(hidden_grad=None)
    return outputs


def backward(head: Head, operands: Operands, targets: Targets, factors: RowFactors) -> WeightGrads:
    grads = WeightGrads(*_backward(*operands, *targets, *head, list(factors)))
    if operands.bias is None:
        grads = grads._replace(bias=None)
    return grads


@torch.library.custom_op("keras_perplexity::tile_forward", mutates_args=())
def _forward(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    scored: Tensor,
    soft_cap: float | None,
    transposed: bool,
    dtype: str,
    with_top1: bool,
    with_hidden_grad: bool,
) -> list[Tensor]:
    head = Head(soft_cap, transposed, dtype, with_top1)
    operands = Operands(hidden, weight, bias)
    outputs = tile_forward.forward(head, operands, Targets(labels, scored), with_hidden_grad)
    return _flatten(outputs, like=hidden)


@_forward.register_fake
def _(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    scored: Tensor,
    soft_cap: float | None,
    transposed: bool,
    dtype: str,
    with_top1: bool,
    with_hidden_grad: bool,
) -> list[Tensor]:
    def shaped_like(x: Tensor) -> Tensor:
        return hidden.new_empty(x.shape, dtype=getattr(torch, dtype))

    outputs = TileOutputs(
        losses=shaped_like(labels),
        shift=shaped_like(labels),
        log_total=shaped_like(labels),
        is_top1=shaped_like(labels) if with_top1 else None,
        hidden_grad=shaped_like(hidden) if with_hidden_grad else None,
    )
    return _flatten(outputs, like=hidden)


@torch.library.custom_op("keras_perplexity::tile_backward", mutates_args=())
def _backward(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    scored: Tensor,
    soft_cap: float | None,
    transposed: bool,
    dtype: str,
    with_top1: bool,
    factors: list[Tensor],
) -> list[Tensor]:
    head = Head(soft_cap, transposed, dtype, with_top1)
    operands = Operands(hidden, weight, bias)
    grads = tile_backward.backward(head, operands, Targets(labels, scored), RowFactors(*factors))
    return _flatten(grads, like=hidden)


@_backward.register_fake
def _(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, *other_arguments: object
) -> list[Tensor]:
    bias_grad = None if bias is None else bias.new_empty(bias.shape)
    return _flatten(WeightGrads(weight.new_empty(weight.shape), bias_grad), like=hidden)


def _flatten(record: tuple[Array | None, ...], like: Tensor) -> list[Tensor]:
    """The compiler expects the contiguous layout that the fake results have."""
    return [like.new_empty(0) if x is None else x.contiguous() for x in record]
