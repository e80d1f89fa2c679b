"""The measurements for one backend. `run.py` calls this, and it prints a JSON row for each."""

import json
import math
import sys

import contestants
import corpus
import fused
import keras
import numpy as np
from contestants import MASKED, METRICS
from measure import BACKEND, ON_GPU, extra_memory, framework, once, per_step, race, resident, wait

import keras_perplexity

rng = np.random.default_rng(0)
put = framework.device_put if BACKEND == "jax" else keras.ops.convert_to_tensor


def tensor(labels):
    if BACKEND == "torch":
        return keras.ops.convert_to_tensor(labels, "int64")
    return put(labels.astype("int32"))


def make_batch(shape, dtype="float32", from_logits=True, masked=False):
    """Labels, scores and the float64 perplexity. The rows repeat, to keep the oracle quick."""
    *tokens, width = shape
    count = math.prod(tokens)
    rows = 3 * rng.standard_normal((min(count, 64), width), dtype="float32")
    if not from_logits:
        rows = np.exp(rows) / np.exp(rows).sum(-1, keepdims=True)
    rows = rows.astype(dtype)
    which, labels = np.arange(count) % len(rows), rng.integers(1, width, size=count)
    if masked:
        labels[rng.random(count) < 0.85] = MASKED
    mass = np.exp(rows.astype("float64")) if from_logits else rows.astype("float64")
    losses = np.log(mass.sum(-1)[which] / mass[which, labels])[labels != MASKED]
    scores = keras.ops.take(keras.ops.convert_to_tensor(rows, dtype), tensor(which), axis=0)
    return labels.reshape(tokens), wait(keras.ops.reshape(scores, shape)), np.exp(losses.mean())


def time_update(shape, dtype, from_logits, masked=False, repeats=1):
    labels, scores, exact = make_batch(shape, dtype, from_logits, masked)
    lineup = contestants.lineup(from_logits, masked)
    errors = {
        name: abs(float(c.perplexity(c.update(tensor(labels), scores))) / exact - 1)
        for name, c in lineup.items()
    }
    functions, reads = {name: c.update for name, c in lineup.items()}, contestants.one_read()
    times = race(functions | reads, lambda: (tensor(labels), scores), 3, repeats)
    return {
        "shape": shape,
        "input": f"{dtype} {'logits' if from_logits else 'probabilities'}",
        "masked": masked,
        "read": min(times.pop(name) for name in reads),
        "ms": times,
        "mib": {name: extra_memory(f, tensor(labels), scores) for name, f in functions.items()},
        "error": errors,
    }


def update():
    repeats = 5 if ON_GPU else 1
    for width, dtype, from_logits in [
        (32_000, "float32", True),
        (50_257, "float32", True),
        (50_257, "float32", False),
        (128_256, "bfloat16", True),
        (262_144, "float32", True),
    ]:
        length = 1024 if ON_GPU else 2**22 * 3 // width
        yield time_update((8, length, width), dtype, from_logits, repeats=repeats)
    yield time_update((3, 211, 99_991), "float16", True, repeats=repeats)
    yield time_update((1, 1, 4_000_037), "float32", True, repeats=5)
    yield time_update((8, 1024 if ON_GPU else 384, 30_522), "float32", True, True, repeats)


def small():
    for shape in ((2, 5, 10), (32, 256, 256)):
        for from_logits in (True, False):
            labels, scores, _ = make_batch(shape, from_logits=from_logits)
            functions = {
                name: contestants.eager_metric(kind(from_logits)).update
                for name, kind in METRICS.items()
            }
            times = race(functions, lambda y=labels, x=scores: (tensor(y), x), repeats=30)
            yield {
                "shape": shape,
                "input": "logits" if from_logits else "probabilities",
                "ms": times,
            }


def steps():
    width, batches = 50_257, 20 if ON_GPU else 4
    size, length = (8, 1024) if ON_GPU else (8, 256)
    x, y = rng.integers(width, size=(2, batches * size, length), dtype="int32")

    def model(loss, metric, jit_compile, bias):
        layers = [keras.layers.Embedding(width, 32), keras.layers.Dense(width, use_bias=bias)]
        network = keras.Sequential([keras.Input((length,), dtype="int32"), *layers])
        metrics = [METRICS[metric](from_logits=True)] if metric else None
        network.compile("sgd", loss, metrics=metrics, jit_compile=jit_compile)
        return network

    theirs = keras.losses.SparseCategoricalCrossentropy(from_logits=True)

    def one_read(labels, logits):
        return keras.ops.sum(logits, -1) / width

    # JAX always compiles. There a bias changes how XLA fuses Keras's loss, so both are shown.
    for jit_compile, bias in [(True, True), (True, False) if BACKEND == "jax" else (False, True)]:
        models = {
            "ours": model(keras_perplexity.TokenCrossentropy(), "ours", jit_compile, bias),
            "KerasHub": model(theirs, "KerasHub", jit_compile, bias),
            "Keras's loss": model(theirs, None, jit_compile, bias),
            "Keras's loss, our metric": model(theirs, "ours", jit_compile, bias),
        }
        if BACKEND == "torch" and jit_compile:  # No loss could do better. XLA would simplify it.
            models["one read"] = model(one_read, None, jit_compile, bias)
        for method in ("evaluate", "fit"):
            if BACKEND == "torch":
                framework.compiler.reset()
            names = [name for name in models if method == "evaluate" or "Keras's" not in name]
            calls = {name: getattr(models[name], method) for name in names}
            times = race(calls, rounds=4, timer=lambda f: per_step(f, x, y, batch_size=size))
            yield {"step": method, "jit_compile": jit_compile, "bias": bias, "ms": times}


def stream():
    """Must run first in its process, so that the first call pays for every compilation."""
    labels, scores, _ = make_batch((8, 256, 50_257))
    ours = contestants.eager_metric(METRICS["ours"](True))
    yield {
        "work": "first call, 8x256x50257",
        "ms": {"ours": once(ours.update, tensor(labels), scores)},
    }
    for size, width, lengths in [(4, 1000, range(20, 50)), (8, 50_257, range(170, 190))]:
        row = {"work": f"{len(lengths)} lengths from {size}x{lengths[0]}x{width}", "ms": {}}
        logits = rng.standard_normal((size, lengths[-1], width), dtype="float32")
        for name, kind in METRICS.items():
            metric, times, memory = contestants.eager_metric(kind(True)), [], []
            for length in lengths:
                scores = wait(put(logits[:, :length].copy()))
                times.append(once(metric.update, tensor(labels[:size, :length] % width), scores))
                del scores
                memory.append(resident() if sys.platform == "linux" else math.nan)
            row["ms"][name] = sum(times)
            row.setdefault("growth", {})[name] = memory[-1] - memory[len(memory) // 2]
        yield row


if __name__ == "__main__":
    section = sys.argv[1]
    for result in {**globals(), "corpus": corpus.rows, "fused": fused.rows}[section]():
        print(
            json.dumps({"section": section, "backend": BACKEND, "gpu": ON_GPU, **result}),
            flush=True,
        )
