"""The section `fused`: whole steps through `FusedHead`, against steps that build the logits.

The contestants are:

- "fused": `FusedHead`, with our loss and our metric.
- "KerasHub": the plain model, with Keras's loss and KerasHub's metric.
- "plain": the plain model, with our loss and our metric.
- "product": the output layer's matmuls alone, for scale: one in `evaluate`, and three in `fit`.
"""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import keras
import numpy as np
from backend import (
    BACKEND,
    Array,
    clear_torch_compile_cache,
    compile_function,
    default_torch_device,
    framework,
)
from contestants import METRIC_CLASSES
from memory import extra_memory
from records import WorkRow, format_shape
from timing import race, time_call, time_per_step

from keras_perplexity import FusedHead, LazyLogits, TokenCrossentropy

# The inputs have so few distinct ids that the output layer is all the work.
INPUT_VOCAB_SIZE = 256
# At GPT-2's hidden size, the matmul takes most of a step.
LARGE_HIDDEN_SIZE = 768

rng = np.random.default_rng(0)


class Case(NamedTuple):
    """A model, and the batches that one call of `evaluate` or `fit` gives it."""

    hidden_size: int
    vocab_size: int = 50_257
    batch_size: int = 8
    length: int = 256
    batch_count: int = 1
    frozen_head: bool = False
    jit_compile: bool | str = "auto"

    @property
    def tokens_per_batch(self) -> int:
        return self.batch_size * self.length


def rows() -> Iterator[WorkRow]:
    small_model = Case(hidden_size=32, batch_count=2)
    yield from measure_steps(small_model)

    large_model = Case(hidden_size=LARGE_HIDDEN_SIZE)
    yield from measure_steps(
        large_model, masked_shares=[0.0, 0.5], with_plain=False, with_product=True
    )
    yield from measure_steps(
        large_model._replace(frozen_head=True), steps=["fit"], with_plain=False
    )

    byte_vocabulary = Case(hidden_size=64, vocab_size=256, batch_count=20)
    yield from measure_steps(byte_vocabulary)

    tiny_batches = Case(hidden_size=128, vocab_size=32_000, batch_size=1, length=16, batch_count=20)
    yield from measure_steps(tiny_batches)

    odd_sizes = Case(hidden_size=200, vocab_size=30_522, batch_size=3, length=211, batch_count=2)
    yield from measure_steps(odd_sizes, masked_shares=[0.9])

    yield from measure_memory(Case(hidden_size=32, vocab_size=262_144, batch_size=4, length=1024))

    if BACKEND == "torch":
        yield from measure_steps(small_model._replace(jit_compile=True))
        yield measure_against_linear_cross_entropy(large_model)


def measure_steps(
    case: Case,
    *,
    steps: Sequence[str] = ("evaluate", "fit"),
    masked_shares: Sequence[float] = (0.0,),
    with_plain: bool = True,
    with_product: bool = False,
) -> Iterator[WorkRow]:
    """Race the contestants once for each step and each share of masked tokens.

    `with_plain` adds the contestant "plain" to every race. `with_product` adds "product" to the
    races with nothing masked, whose work is those whole matmuls.
    """
    names = ["fused", "KerasHub"]
    if with_plain:
        names.append("plain")
    models = {name: build_model(name, case) for name in names}

    for step in steps:
        for masked_share in masked_shares:
            clear_torch_compile_cache()
            timers = {}
            for name, model in models.items():
                timers[name] = step_timer(model, step, case, masked_share=masked_share)
            if with_product and masked_share == 0:
                timers["product"] = matmul_timer(case, step)
            # Each of these functions times itself, so the race has only to call it.
            times = race(timers, rounds=3, timer=operator.call)
            yield WorkRow(work=describe(step, case, masked_share=masked_share), ms=times)


def measure_memory(case: Case) -> Iterator[WorkRow]:
    """Measure `FusedHead` alone. The figure for `fit` includes the gradient of its weight."""
    model = build_model("fused", case)
    for step in ("evaluate", "fit"):
        timer = step_timer(model, step, case)
        timer()  # The first call pays for compilation.
        milliseconds = timer()
        extra_mib = extra_memory(timer)
        yield WorkRow(work=describe(step, case), ms={"fused": milliseconds}, mib=extra_mib)


def measure_against_linear_cross_entropy(case: Case) -> WorkRow:
    """Race `LazyLogits` against torch's own chunked loss, with gradients and without a model."""
    torch = framework
    device = default_torch_device()

    def random_matrix(row_count: int) -> Array:
        matrix = torch.randn(row_count, case.hidden_size, device=device)
        return matrix.mul_(0.1).requires_grad_()

    hidden = random_matrix(case.tokens_per_batch)
    weight = random_matrix(case.vocab_size)
    labels = torch.randint(case.vocab_size, (case.tokens_per_batch,), device=device)
    our_loss = TokenCrossentropy()
    options = torch.nn.LinearCrossEntropyOptions()

    def our_gradients() -> tuple[Array, ...]:
        loss = our_loss(labels, LazyLogits(hidden, weight, transposed=True))
        return torch.autograd.grad(loss, (hidden, weight))

    def torch_gradients() -> tuple[Array, ...]:
        loss = torch.nn.functional.linear_cross_entropy(hidden, weight, labels, options=options)
        return torch.autograd.grad(loss, (hidden, weight))

    times = race({"fused": our_gradients, "linear_cross_entropy": torch_gradients}, rounds=1)
    sizes = format_shape([case.tokens_per_batch, case.hidden_size, case.vocab_size])
    return WorkRow(work=f"loss and gradients, {sizes}", ms=times)


def build_model(contestant: str, case: Case) -> keras.Model:
    model = keras.Sequential(
        [
            keras.Input((case.length,), dtype="int32"),
            keras.layers.Embedding(INPUT_VOCAB_SIZE, case.hidden_size),
            keras.layers.Dense(case.vocab_size, trainable=not case.frozen_head),
        ]
    )
    if contestant == "fused":
        model = FusedHead(model)

    if contestant == "KerasHub":
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        metric = METRIC_CLASSES["KerasHub"](from_logits=True)
    else:
        loss = TokenCrossentropy()
        metric = METRIC_CLASSES["ours"](from_logits=True)
    model.compile(
        optimizer="sgd", loss=loss, weighted_metrics=[metric], jit_compile=case.jit_compile
    )
    return model


def step_timer(
    model: keras.Model, step: str, case: Case, *, masked_share: float = 0.0
) -> Callable[[], float]:
    """Return a function that runs `evaluate` or `fit`, and gives the milliseconds of a step."""
    data_shape = (case.batch_count * case.batch_size, case.length)
    ids = rng.integers(INPUT_VOCAB_SIZE, size=data_shape, dtype="int32")
    labels = rng.integers(case.vocab_size, size=data_shape, dtype="int32")
    is_scored = rng.random(data_shape) >= masked_share
    weights = is_scored.astype("float32")
    method = getattr(model, step)
    return functools.partial(
        time_per_step, method, ids, labels, sample_weight=weights, batch_size=case.batch_size
    )


def matmul_timer(case: Case, step: str) -> Callable[[], float]:
    """Return a function that gives the milliseconds of the output layer's matmuls in a step."""

    def three_matmuls(hidden: Array, weight: Array) -> tuple[Array, Array]:
        logits = hidden @ weight
        return logits @ keras.ops.transpose(weight), keras.ops.transpose(hidden) @ logits

    matmuls = three_matmuls if step == "fit" else keras.ops.matmul
    if BACKEND == "jax":
        matmuls = compile_function(matmuls)
    elif BACKEND == "tensorflow":
        matmuls = framework.function(matmuls)  # A graph transposes without a copy.
    hidden = keras.random.normal((case.tokens_per_batch, case.hidden_size))
    weight = keras.random.normal((case.hidden_size, case.vocab_size))
    return functools.partial(time_call, matmuls, hidden, weight)


def describe(step: str, case: Case, *, masked_share: float = 0.0) -> str:
    """Name a row's work, as in "fit, 8x256x768x50257, 50% masked"."""
    sizes = format_shape([case.batch_size, case.length, case.hidden_size, case.vocab_size])
    parts = [step, sizes]
    if masked_share > 0:
        parts.append(f"{masked_share:.0%} masked")
    if case.frozen_head:
        parts.append("frozen")
    if case.jit_compile is True:
        parts.append("jit_compile")
    return ", ".join(parts)
