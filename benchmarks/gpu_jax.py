"""The JAX side of `gpu_worker.py`: our results, the contestants, and their memory."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gpu_problem import MASK_ID, Problem
from jax import Array

from keras_perplexity import LazyLogits, TokenCrossentropy

type Loss = Callable[[Array, Array, Array], Array]
"""It takes the fields of `Arguments`, and returns the mean loss."""


class Arguments(NamedTuple):
    hidden: Array
    weight: Array
    labels: Array


def device_name() -> str:
    return jax.devices()[0].device_kind


def our_results(problem: Problem) -> dict[str, np.ndarray]:
    def loss_of(parameters: dict[str, Array]) -> Array:
        logits = LazyLogits(**parameters, soft_cap=problem.soft_cap, transposed=True)
        return TokenCrossentropy(mask_token_id=MASK_ID, reduction="sum")(problem.labels, logits)

    parameters = {name: jnp.asarray(x, problem.dtype) for name, x in problem.parameters.items()}
    # By default, JAX rounds the float32 operands of a matmul to 10 bits on a GPU.
    precision = "highest" if problem.dtype == "float32" else None
    with jax.default_matmul_precision(precision):
        loss, gradients = jax.jit(jax.value_and_grad(loss_of))(parameters)
    results = {"loss": loss} | gradients
    return {name: np.asarray(x).astype("float64") for name, x in results.items()}


def random_arguments(
    num_tokens: int, hidden_size: int, vocab_size: int, masked_share: float
) -> Arguments:
    hidden_key, weight_key, label_key, mask_key = jax.random.split(jax.random.key(0), 4)
    hidden = jax.random.normal(hidden_key, (num_tokens, hidden_size), "bfloat16")
    weight = jax.random.normal(weight_key, (vocab_size, hidden_size), "bfloat16")
    labels = jax.random.randint(label_key, (num_tokens,), 0, vocab_size)
    is_masked = jax.random.uniform(mask_key, (num_tokens,)) < masked_share
    return Arguments(hidden, weight / hidden_size**0.5, jnp.where(is_masked, MASK_ID, labels))


def contestants(arguments: Arguments, *, with_gradients: bool) -> dict[str, functools.partial[Any]]:
    """Each step is a compiled program that returns the loss, and then any gradients."""
    losses: dict[str, Loss] = {"ours": ours}
    if importlib.util.find_spec("optax"):
        losses["optax"] = optax_loss

    def compile_step(loss: Loss) -> functools.partial[Any]:
        def loss_alone(*arguments: Array) -> tuple[Array]:
            return (loss(*arguments),)

        step = jax.value_and_grad(loss, argnums=(0, 1)) if with_gradients else loss_alone
        program = jax.jit(step).lower(*arguments).compile()
        return functools.partial(program, *arguments)

    return {name: compile_step(loss) for name, loss in losses.items()}


def ours(hidden: Array, weight: Array, labels: Array) -> Array:
    loss = TokenCrossentropy(mask_token_id=MASK_ID)
    logits = LazyLogits(hidden, weight, transposed=True)
    return loss(labels, logits)


def optax_loss(hidden: Array, weight: Array, labels: Array) -> Array:
    import optax

    scored = labels != MASK_ID
    logits = (hidden @ weight.T).astype("float32")
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.where(scored, labels, 0))
    return jnp.mean(losses, where=scored)


def peak_bytes(step: functools.partial[Any]) -> int:
    program = step.func
    memory = program.memory_analysis()
    return memory.temp_size_in_bytes + memory.output_size_in_bytes
