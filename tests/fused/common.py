"""What the tests of `LazyLogits` share: random inputs, their logits, and the choice of a route."""

import dataclasses

import numpy as np

from keras_perplexity._kernels.routing import using


def taking_route(name, mode="eager"):
    """Return a context in which the route `name` is taken, however small the input is."""
    if name == "blocks" and mode == "compile":
        # torch.compile cannot trace the blocks, so it calls them through an operator.
        name = "blocks_operator"
    return using(first=name)


@dataclasses.dataclass
class HeadInputs:
    """Labels, and the NumPy arrays from which the last layer of a model computes its logits."""

    labels: np.ndarray
    hidden: np.ndarray
    kernel: np.ndarray
    bias: np.ndarray


def head_inputs(token_shape=(3, 5), vocab_size=2100, hidden_size=6, seed=0):
    """Return random inputs."""
    rng = np.random.default_rng(seed)
    return HeadInputs(
        hidden=rng.standard_normal((*token_shape, hidden_size), dtype="float32"),
        kernel=rng.standard_normal((hidden_size, vocab_size), dtype="float32"),
        bias=rng.standard_normal((vocab_size,), dtype="float32"),
        labels=rng.integers(vocab_size, size=token_shape, dtype="int32"),
    )


def exact_logits(hidden, kernel, bias=None, soft_cap=None):
    """Build in float64 the logits that `LazyLogits` stands for, to hand them to the oracle."""
    with np.errstate(invalid="ignore"):
        logits = hidden.astype("float64") @ kernel.astype("float64")
        if bias is not None:
            logits = logits + bias.astype("float64")
    if soft_cap is not None:
        logits = soft_cap * np.tanh(logits / soft_cap)
    return logits
