"""Each library's way to add a batch and read the perplexity, behind one interface.

The tables tell contestants apart by name. Ours start with "ours", and the name of every compiled
one contains "compiled". A contestant of another library is called a peer.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import keras_hub
from backend import (
    BACKEND,
    ON_GPU,
    Array,
    clear_torch_compile_cache,
    compile_function,
    default_torch_device,
    framework,
)
from batches import MASK_TOKEN_ID

import keras_perplexity
from keras_perplexity._kernels import routing

METRIC_CLASSES = {"ours": keras_perplexity.Perplexity, "KerasHub": keras_hub.metrics.Perplexity}
TORCH_DEFAULT_IGNORE_INDEX = -100


class Contestant(NamedTuple):
    """One way to compute a perplexity.

    Attributes:
        update: Takes labels and scores, and returns something that the clock can wait for.
        perplexity: Takes what `update` returned, and returns the figure.
        lower: Takes labels and scores, and returns JAX's lowered program, if there is one.
    """

    update: Callable[[Array, Array], Any]
    perplexity: Callable[[Any], Array]
    lower: Callable[[Array, Array], Any] | None = None


def lineup(*, from_logits: bool, masked: bool) -> dict[str, Contestant]:
    """Return every contestant that can take such a batch on this backend, by name."""
    clear_torch_compile_cache()
    mask_token_id = MASK_TOKEN_ID if masked else None

    def new_metric(library: str) -> keras.Metric:
        return METRIC_CLASSES[library](from_logits=from_logits, mask_token_id=mask_token_id)

    contestants = {}
    for library in METRIC_CLASSES:
        contestants[library] = eager_metric(new_metric(library))
        contestants[f"{library} compiled"] = compiled_metric(new_metric(library))

    if not ON_GPU:
        eager = eager_metric(new_metric("ours"))
        contestants["ours, no Numba"] = without_numba(eager)
        # JAX and TensorFlow compile with XLA, whose code is the same with and without Numba.
        if BACKEND == "torch":
            compiled = compiled_metric(new_metric("ours"))
            contestants["ours compiled, no Numba"] = without_numba(compiled)

    if from_logits:
        contestants.update(native_peers(masked=masked))
    return contestants


def eager_metric(metric: keras.Metric) -> Contestant:
    def update(labels: Array, scores: Array) -> list[Array]:
        metric.update_state(labels, scores)
        return [variable.value for variable in metric.variables]

    return Contestant(update=update, perplexity=lambda _: metric.result())


def compiled_metric(metric: keras.Metric) -> Contestant:
    if BACKEND == "jax":
        return jitted_metric(metric)

    def update(labels: Array, scores: Array) -> Any:
        return metric.update_state(labels, scores)

    return Contestant(update=compile_function(update), perplexity=lambda _: metric.result())


def jitted_metric(metric: keras.Metric) -> Contestant:
    """A function under `jax.jit` cannot assign to variables, so pass the state in and out."""
    step = compile_function(metric.stateless_update_state)
    empty_state = metric.stateless_reset_state()

    def update(labels: Array, scores: Array) -> list[Array]:
        return step(empty_state, labels, scores)

    def lower(labels: Array, scores: Array) -> Any:
        return step.lower(empty_state, labels, scores)

    return Contestant(update=update, perplexity=metric.stateless_result, lower=lower)


def without_numba(contestant: Contestant) -> Contestant:
    """Make `contestant` run as on an install without the `fast` extra."""

    def update(labels: Array, scores: Array) -> Any:
        with routing.using(without="numba"):
            return contestant.update(labels, scores)

    return Contestant(update=update, perplexity=contestant.perplexity)


def native_peers(*, masked: bool) -> dict[str, Contestant]:
    """Return the tools of the backend's own ecosystem. They all take logits."""
    if BACKEND == "jax":
        return jax_peers(masked=masked)
    if BACKEND == "tensorflow":
        return tensorflow_peers(masked=masked)
    return torch_peers(masked=masked)


def jax_peers(*, masked: bool) -> dict[str, Contestant]:
    import optax

    def mean_loss(labels: Array, logits: Array) -> Array:
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return mean_of_scored(losses, labels, masked=masked)

    jitted = compile_function(mean_loss)
    contestant = Contestant(update=jitted, perplexity=perplexity_of_loss, lower=jitted.lower)
    return {"optax compiled": contestant}


def tensorflow_peers(*, masked: bool) -> dict[str, Contestant]:
    cross_entropy = framework.nn.sparse_softmax_cross_entropy_with_logits

    def mean_loss(labels: Array, logits: Array) -> Array:
        losses = cross_entropy(labels, logits)
        return mean_of_scored(losses, labels, masked=masked)

    return {"tf.nn": Contestant(update=mean_loss, perplexity=perplexity_of_loss)}


def torch_peers(*, masked: bool) -> dict[str, Contestant]:
    import torchmetrics.text

    def mean_loss(labels: Array, logits: Array) -> Array:
        ignore_index = MASK_TOKEN_ID if masked else TORCH_DEFAULT_IGNORE_INDEX
        rows = logits.flatten(end_dim=-2)
        return framework.nn.functional.cross_entropy(
            rows, labels.flatten(), ignore_index=ignore_index
        )

    metric = torchmetrics.text.Perplexity(ignore_index=MASK_TOKEN_ID if masked else None)
    metric = metric.to(default_torch_device())

    def update_metric(labels: Array, logits: Array) -> Any:
        return metric.update(logits, labels)

    return {
        "torchmetrics": Contestant(update=update_metric, perplexity=lambda _: metric.compute()),
        "cross_entropy": Contestant(update=mean_loss, perplexity=perplexity_of_loss),
        "cross_entropy compiled": Contestant(
            update=compile_function(mean_loss), perplexity=perplexity_of_loss
        ),
    }


def mean_of_scored(losses: Array, labels: Array, *, masked: bool) -> Array:
    """Average the tokens' losses in float32, leaving out those whose label is masked."""
    losses = keras.ops.cast(losses, "float32")
    if not masked:
        return keras.ops.mean(losses)
    weights = keras.ops.cast(labels != MASK_TOKEN_ID, "float32")
    return keras.ops.sum(losses * weights) / keras.ops.sum(weights)


def perplexity_of_loss(mean_loss: Array) -> float:
    return math.exp(float(mean_loss))


def single_reads() -> dict[str, Callable[[Array, Array], Array]]:
    """Return reductions that read each score once. No update can beat the faster of them.

    They take the same arguments as an update, so that they can join the same race.
    """
    if BACKEND == "torch":
        return {
            "sum": lambda labels, scores: scores.sum(),
            "max": lambda labels, scores: scores.amax(),
        }
    return {
        "max": compile_function(lambda labels, scores: keras.ops.max(scores)),
        "sum": compile_function(lambda labels, scores: keras.ops.sum(scores)),
    }
