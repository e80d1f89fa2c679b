"""Each library's way to add a batch and read the perplexity."""

import math
from collections.abc import Callable
from typing import NamedTuple

import keras
import keras_hub
from measure import BACKEND, ON_GPU, framework

import keras_perplexity
from keras_perplexity._kernels import routes as _routes

METRICS = {"ours": keras_perplexity.Perplexity, "KerasHub": keras_hub.metrics.Perplexity}
MASKED = 0


class Contestant(NamedTuple):
    update: Callable  # (labels, scores) -> something to wait for
    perplexity: Callable  # what `update` returned -> the figure


def compile_function(function):
    if BACKEND == "torch":
        return framework.compile(function, dynamic=False)
    if BACKEND == "tensorflow":
        return framework.function(function, jit_compile=True)
    jitted = framework.jit(function)

    def call(*args):
        return jitted(*args)

    call.program = jitted.lower
    return call


def eager_metric(metric):
    def update(labels, scores):
        metric.update_state(labels, scores)
        return [variable.value for variable in metric.variables]

    return Contestant(update, lambda _: metric.result())


def compiled_metric(metric):
    if BACKEND != "jax":
        step = compile_function(lambda labels, scores: metric.update_state(labels, scores))
        return Contestant(step, lambda _: metric.result())
    step, state = compile_function(metric.stateless_update_state), metric.stateless_reset_state()

    def update(labels, scores):
        return step(state, labels, scores)

    update.program = lambda *args: step.program(state, *args)
    return Contestant(update, metric.stateless_result)


def without_numba(contestant):
    """Make `contestant` run as on an install without the `fast` extra."""

    def update(*args):
        with _routes.using(without="numba"):
            return contestant.update(*args)

    return contestant._replace(update=update)


def mean_loss(function):
    return Contestant(function, lambda mean: math.exp(float(mean)))


def masked_mean(losses, labels, masked):
    losses = keras.ops.cast(losses, "float32")
    if not masked:
        return keras.ops.mean(losses)
    kept = keras.ops.cast(labels != MASKED, "float32")
    return keras.ops.sum(losses * kept) / keras.ops.sum(kept)


def native_peers(masked):
    """The backend's own tools. They all take logits."""
    if BACKEND == "jax":
        import optax

        loss = optax.softmax_cross_entropy_with_integer_labels
        function = compile_function(lambda y, x: masked_mean(loss(x, y), y, masked))
        return {"optax compiled": mean_loss(function)}
    if BACKEND == "tensorflow":
        loss = framework.nn.sparse_softmax_cross_entropy_with_logits
        return {"tf.nn": mean_loss(lambda y, x: masked_mean(loss(y, x), y, masked))}

    import torcheval.metrics
    import torchmetrics.text

    def cross_entropy(y, x):
        ignored = MASKED if masked else -100
        return framework.nn.functional.cross_entropy(
            x.flatten(0, -2), y.flatten(), ignore_index=ignored
        )

    def stateful(kind):
        metric = kind(ignore_index=MASKED if masked else None).to(keras.ops.zeros(()).device)
        return Contestant(lambda y, x: metric.update(x, y), lambda _: metric.compute())

    return {
        "torchmetrics": stateful(torchmetrics.text.Perplexity),
        "torcheval": stateful(torcheval.metrics.Perplexity),
        "cross_entropy": mean_loss(cross_entropy),
        "cross_entropy compiled": mean_loss(compile_function(cross_entropy)),
    }


def lineup(from_logits, masked=False):
    if BACKEND == "torch":
        framework.compiler.reset()
    contestants = {}
    options = {"from_logits": from_logits, "mask_token_id": MASKED if masked else None}
    for name, kind in METRICS.items():
        contestants[name] = eager_metric(kind(**options))
        contestants[f"{name} compiled"] = compiled_metric(kind(**options))
    if not ON_GPU:
        ours = METRICS["ours"]
        contestants["ours, no Numba"] = without_numba(eager_metric(ours(**options)))
        if BACKEND == "torch":  # XLA's code is the same with and without Numba.
            contestants["ours compiled, no Numba"] = without_numba(compiled_metric(ours(**options)))
    return contestants | (native_peers(masked) if from_logits else {})


def one_read():
    """Candidates for the fastest reduction that looks at every value."""
    reductions = {"max": keras.ops.max, "sum": keras.ops.sum}
    if BACKEND == "torch":
        return {"sum": lambda _, x: x.sum(), "max": lambda _, x: x.amax()}
    return {name: compile_function(lambda _, x, f=f: f(x)) for name, f in reductions.items()}
