"""The inputs of the checks in `gpu_worker.py`, and their exact results in float64 NumPy."""

from typing import NamedTuple

import ml_dtypes  # noqa: F401  Importing it teaches NumPy the name "bfloat16".
import numpy as np

MASK_ID = -100
# With this standard deviation of the logits, some classes are far more likely than others.
LOGIT_STDDEV = 2


class Problem(NamedTuple):
    labels: np.ndarray
    parameters: dict[str, np.ndarray]
    """The arguments of `LazyLogits`, with a transposed kernel. `dtype` holds them exactly."""
    soft_cap: float | None
    dtype: str


def make_problem(
    num_tokens: int,
    hidden_size: int,
    vocab_size: int,
    dtype: str,
    masked_share: float = 0.0,
    has_bias: bool = False,
    soft_cap: float | None = None,
) -> Problem:
    rng = np.random.default_rng(0)
    labels = rng.integers(vocab_size, size=num_tokens, dtype="int32")
    labels[rng.random(num_tokens) < masked_share] = MASK_ID
    kernel_stddev = LOGIT_STDDEV / np.sqrt(hidden_size)
    parameters = {
        "hidden": rng.standard_normal((num_tokens, hidden_size)),
        "kernel": rng.standard_normal((vocab_size, hidden_size)) * kernel_stddev,
    }
    if has_bias:
        parameters["bias"] = rng.standard_normal(vocab_size)
    rounded = {name: x.astype(dtype).astype("float32") for name, x in parameters.items()}
    return Problem(labels, rounded, soft_cap, dtype)


def exact_results(problem: Problem) -> dict[str, np.ndarray]:
    """Return the summed loss, and its gradient under the name of each parameter."""
    scored = problem.labels != MASK_ID
    hidden = problem.parameters["hidden"].astype("float64")
    kernel = problem.parameters["kernel"].astype("float64")
    logits = hidden @ kernel.T + problem.parameters.get("bias", 0)
    cap_derivative = 1.0
    if problem.soft_cap is not None:
        tanh = np.tanh(logits / problem.soft_cap)
        logits = problem.soft_cap * tanh
        cap_derivative = 1 - tanh**2

    probabilities = np.exp(logits)
    probabilities /= probabilities.sum(axis=-1, keepdims=True)
    at_labels = (np.flatnonzero(scored), problem.labels[scored])
    loss = -np.log(probabilities[at_labels]).sum()

    logits_grad = probabilities * scored[:, None]
    logits_grad[at_labels] -= 1
    logits_grad *= cap_derivative
    return {
        "loss": loss,
        "hidden": logits_grad @ kernel,
        "kernel": logits_grad.T @ hidden,
        "bias": logits_grad.sum(axis=0),
    }
