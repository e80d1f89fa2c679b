"""The loss of `LazyLogits` and its gradients in float64, for the tests to compare with."""

from typing import Any, NamedTuple

import numpy as np
from fused.common import exact_logits
from support import oracle


class Outputs(NamedTuple):
    loss: Any
    # The gradients have the names of the parameters. The NumPy backend computes none.
    gradients: dict[str, Any] | None


def exact_outputs(parameters, labels, token_weights, *, soft_cap=None, transposed=False):
    """Return the weighted sum of the losses and its gradients, by the chain rule in float64."""
    scored = token_weights != 0
    hidden = np.where(scored[..., None], parameters["hidden"].astype("float64"), 0)
    kernel = parameters["kernel"].astype("float64")
    if transposed:
        kernel = kernel.T
    logits = exact_logits(hidden, kernel, parameters.get("bias"), soft_cap)
    losses = oracle.nll(labels, logits, scored=scored)

    logits_grad = oracle.gradient(labels, logits, token_weights)
    if soft_cap is not None:
        logits_grad *= 1 - (logits / soft_cap) ** 2
    hidden_rows = hidden.reshape(labels.size, -1)
    logits_grad_rows = logits_grad.reshape(labels.size, -1)
    kernel_grad = hidden_rows.T @ logits_grad_rows
    if transposed:
        kernel_grad = kernel_grad.T

    gradients = {"hidden": logits_grad @ kernel.T, "kernel": kernel_grad}
    if "bias" in parameters:
        gradients["bias"] = logits_grad_rows.sum(axis=0)
    return Outputs(loss=(token_weights * losses).sum(), gradients=gradients)
