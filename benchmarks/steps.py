"""The section `steps`: whole steps of `evaluate` and `fit`, for a model that builds its logits.

The model is only an embedding and a dense layer, so the loss and the metric are much of the work.
"""

from collections.abc import Callable, Iterator

import keras
import numpy as np
from backend import BACKEND, ON_GPU, Array, clear_torch_compile_cache
from contestants import METRIC_CLASSES
from records import StepRow
from timing import race, time_per_step

from keras_perplexity import TokenCrossentropy

VOCAB_SIZE = 50_257
HIDDEN_SIZE = 32
BATCH_SIZE = 8
LENGTH = 1024 if ON_GPU else 256
BATCH_COUNT = 20 if ON_GPU else 4

# These two show what our metric adds to Keras's loss. They race only in `evaluate`.
KERAS_LOSS_ALONE = "Keras's loss"
KERAS_LOSS_WITH_OUR_METRIC = "Keras's loss, our metric"


def rows() -> Iterator[StepRow]:
    rng = np.random.default_rng(0)
    data_shape = (BATCH_COUNT * BATCH_SIZE, LENGTH)
    ids = rng.integers(VOCAB_SIZE, size=data_shape, dtype="int32")
    labels = rng.integers(VOCAB_SIZE, size=data_shape, dtype="int32")

    yield from measure_steps(ids, labels, jit_compile=True, bias=True)
    if BACKEND == "jax":
        # JAX always compiles. There a bias changes how XLA fuses Keras's loss, so both are shown.
        yield from measure_steps(ids, labels, jit_compile=True, bias=False)
    else:
        yield from measure_steps(ids, labels, jit_compile=False, bias=True)


def measure_steps(
    ids: np.ndarray, labels: np.ndarray, *, jit_compile: bool, bias: bool
) -> Iterator[StepRow]:
    models = build_models(jit_compile=jit_compile, bias=bias)

    def time_method(method: Callable[..., object]) -> float:
        return time_per_step(method, ids, labels, batch_size=BATCH_SIZE)

    for step in ("evaluate", "fit"):
        clear_torch_compile_cache()
        methods = {name: getattr(model, step) for name, model in models.items()}
        if step == "fit":
            del methods[KERAS_LOSS_ALONE]
            del methods[KERAS_LOSS_WITH_OUR_METRIC]
        times = race(methods, rounds=4, timer=time_method)
        yield StepRow(step=step, jit_compile=jit_compile, bias=bias, ms=times)


def build_models(*, jit_compile: bool, bias: bool) -> dict[str, keras.Model]:
    """Return the same network with each pair of a loss and a metric, by name."""

    def build(loss: Callable[[Array, Array], Array], *, metric: str | None) -> keras.Model:
        model = keras.Sequential(
            [
                keras.Input((LENGTH,), dtype="int32"),
                keras.layers.Embedding(VOCAB_SIZE, HIDDEN_SIZE),
                keras.layers.Dense(VOCAB_SIZE, use_bias=bias),
            ]
        )
        metrics = None
        if metric is not None:
            metrics = [METRIC_CLASSES[metric](from_logits=True)]
        model.compile(optimizer="sgd", loss=loss, metrics=metrics, jit_compile=jit_compile)
        return model

    keras_loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    models = {
        "ours": build(TokenCrossentropy(), metric="ours"),
        "KerasHub": build(keras_loss, metric="KerasHub"),
        KERAS_LOSS_ALONE: build(keras_loss, metric=None),
        KERAS_LOSS_WITH_OUR_METRIC: build(keras_loss, metric="ours"),
    }
    # XLA would simplify the single read away, so this bound is measured only on torch.
    if BACKEND == "torch" and jit_compile:
        models["one read"] = build(one_read_loss, metric=None)
    return models


def one_read_loss(labels: Array, logits: Array) -> Array:
    """Read each logit once, and do nothing else. No real loss could be faster."""
    return keras.ops.sum(logits, axis=-1) / VOCAB_SIZE
