"""Lets a graph that torch compiles call the pass, as one opaque step.

The number of scored rows is known only at run time, so the compiler cannot trace the loop. An
operator takes and returns only plain values, so the records are flattened here, in the order of
their fields. It cannot return None either, so an empty tensor stands for an array that was not
asked for.
"""

from typing import Any

import torch
from torch import Tensor

from keras_perplexity._fused import block_pass
from keras_perplexity._fused.contract import Head, Operands, Pass, PassOutputs, Targets, Wanted


def run_pass(head: Head, wanted: Wanted, operands: Operands, targets: Targets) -> PassOutputs:
    losses, is_top1, *grads = _operator(*operands, *targets, list(wanted), *head)
    wanted_grads = [
        grad if is_wanted else None for grad, is_wanted in zip(grads, wanted, strict=True)
    ]
    return PassOutputs(losses, is_top1 if head.with_top1 else None, Operands(*wanted_grads))


def _call_with_records(
    function: Pass,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    scored: Tensor,
    sum_weights: Tensor | None,
    wanted: list[bool],
    *head_fields: Any,
) -> list[Tensor]:
    operands = Operands(hidden, weight, bias)
    targets = Targets(labels, scored, sum_weights)
    outputs = function(Head(*head_fields), Wanted(*wanted), operands, targets)
    arrays = [outputs.losses, outputs.is_top1, *outputs.grads]
    return [hidden.new_empty(0) if x is None else x for x in arrays]


# The pass waits for the device to count the scored rows. The tag keeps it out of CUDA graphs.
_operator = torch.library.custom_op(
    "keras_perplexity::block_pass",
    lambda *arguments: _call_with_records(block_pass.run_pass, *arguments),
    mutates_args=(),
    tags=[torch.Tag.cudagraph_unsafe],
    schema=(
        "(Tensor hidden, Tensor weight, Tensor? bias,"
        " Tensor labels, Tensor scored, Tensor? sum_weights, bool[] wanted,"
        " float? soft_cap, bool transposed, str dtype, str matmul_dtype, bool on_cpu,"
        " bool with_top1) -> Tensor[]"
    ),
)
_operator.register_fake(lambda *arguments: _call_with_records(block_pass.zero_outputs, *arguments))
