"""Whole steps through `FusedHead`, against Keras's loss with KerasHub's metric."""

import functools
import operator

import keras
import numpy as np
from contestants import METRICS, compile_function
from measure import BACKEND, extra_memory, framework, once, per_step, race

from keras_perplexity import FusedHead, LazyLogits, TokenCrossentropy

rng = np.random.default_rng(0)


def build(kind, width, classes, length, frozen=False, jit_compile="auto"):
    """The inputs have only 256 ids, so that the output layer is all the work."""
    layers = [keras.layers.Embedding(256, width), keras.layers.Dense(classes, trainable=not frozen)]
    model = keras.Sequential([keras.Input((length,), dtype="int32"), *layers])
    model = FusedHead(model) if kind == "fused" else model
    theirs = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    loss, metric = (theirs, kind) if kind == "KerasHub" else (TokenCrossentropy(), "ours")
    model.compile("sgd", loss, weighted_metrics=[METRICS[metric](True)], jit_compile=jit_compile)
    return model


def step(model, method, classes, shape, masked=0.0, batches=1):
    size, length = shape
    x, y = (rng.integers(n, size=(batches * size, length), dtype="int32") for n in (256, classes))
    weights = np.float32(rng.random(x.shape) >= masked)
    return lambda: per_step(getattr(model, method), x, y, sample_weight=weights, batch_size=size)


def steps(methods, width, classes=50_257, shape=(8, 256), masks=(0.0,), batches=1, **options):
    kinds = ["fused", "KerasHub", *["plain"] * (width < 768)]
    models = {kind: build(kind, width, classes, shape[1], **options) for kind in kinds}
    for method in methods:
        for masked in masks:
            if BACKEND == "torch":
                framework.compiler.reset()
            calls = {k: step(m, method, classes, shape, masked, batches) for k, m in models.items()}
            if (method, width, masked) == ("evaluate", 768, 0):
                sizes = (shape[0] * shape[1], width), (width, classes)
                product = keras.ops.matmul
                product = compile_function(product) if BACKEND == "jax" else product
                calls["product"] = functools.partial(
                    once, product, *map(keras.random.normal, sizes)
                )
            notes = [f"{masked:.0%} masked"] * bool(masked) + list(options)
            work = ", ".join([method, "x".join(map(str, (*shape, width, classes))), *notes])
            yield {"work": work, "ms": race(calls, rounds=3, timer=operator.call)}


def memory():
    """The kernel's gradient, 32 MiB, is part of the figure for `fit`."""
    model = build("fused", 32, 262_144, 1024)
    for method in ("evaluate", "fit"):
        call = step(model, method, 262_144, (4, 1024))
        call()
        work = f"{method}, 4x1024x32x262144"
        yield {"work": work, "ms": {"fused": call()}, "mib": extra_memory(call)}


def against_linear_cross_entropy():
    torch, loss = framework, TokenCrossentropy()
    device = keras.ops.zeros(()).device
    hidden, kernel = (torch.randn(n, 768, device=device).mul_(0.1) for n in (2048, 50_257))
    leaves = hidden.requires_grad_(), kernel.requires_grad_()
    labels = torch.randint(50_257, (2048,), device=device)
    options = torch.nn.LinearCrossEntropyOptions()
    losses = {
        "fused": lambda: loss(labels, LazyLogits(*leaves, transposed=True)),
        "linear_cross_entropy": lambda: torch.nn.functional.linear_cross_entropy(
            *leaves, labels, options=options
        ),
    }
    calls = {name: lambda f=f: torch.autograd.grad(f(), leaves) for name, f in losses.items()}
    return {"work": "loss and gradients, 2048x768x50257", "ms": race(calls, rounds=1)}


def rows():
    both = "evaluate", "fit"
    yield from steps(both, 32, batches=2)
    yield from steps(both, 768, masks=(0.0, 0.5))
    yield from steps(["fit"], 768, frozen=True)
    yield from steps(both, 64, classes=256, batches=20)
    yield from steps(both, 128, classes=32_000, shape=(1, 16), batches=20)
    yield from steps(both, 200, classes=30_522, shape=(3, 211), masks=(0.9,), batches=2)
    yield from memory()
    if BACKEND == "torch":
        yield from steps(both, 32, batches=2, jit_compile=True)
        yield against_linear_cross_entropy()
