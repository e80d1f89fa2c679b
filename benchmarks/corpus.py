"""Measurements of `evaluate_corpus`."""

import functools
import math
from pydoc_data.topics import topics

import keras
import numpy as np
from measure import BACKEND, extra_memory, framework, once

import keras_perplexity

evaluate = functools.partial(keras_perplexity.evaluate_corpus, from_logits=True, verbose=0)
rng = np.random.default_rng(0)


def measured(work, function):
    function()
    return {"work": work, "ms": {"ours": once(function)}, "mib": extra_memory(function)}


def scaling():
    """A model that costs almost nothing, so that the bookkeeping shows."""
    model = keras.Sequential([keras.Input((None,), dtype="int32"), keras.layers.Embedding(64, 64)])

    def run(count, shortest, longest):
        documents = (rng.integers(64, size=rng.integers(shortest, longest)) for _ in range(count))
        evaluate(model, documents, context_length=1024)

    for count in (10, 100):
        work = f"{count // 10} million tokens, documents of 100,000"
        yield measured(work, functools.partial(run, count, 100_000, 100_001))
    for count in (10_000, 100_000):
        yield measured(
            f"{count:,} documents of 2 to 60 tokens", functools.partial(run, count, 2, 61)
        )


def large_vocabulary():
    body, head = keras.layers.Embedding(262_144, 64), keras.layers.Dense(262_144)
    ids = rng.integers(262_144, size=8193)
    work = "`head`, 8,192 positions of 262,144 classes"
    yield measured(work, lambda: evaluate(body, ids, head=head, context_length=8192).nll)


def against_loops():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch, name = framework, "distilbert/distilgpt2"
    device = keras.ops.zeros(()).device
    model = AutoModelForCausalLM.from_pretrained(name).to(device)
    text = "\n".join(topics[topic] for topic in sorted(topics))
    ids = torch.tensor(AutoTokenizer.from_pretrained(name)(text, verbose=False)["input_ids"][:8192])

    @torch.no_grad()
    def loop(windows):
        """transformers' own loss, one window at a time, as in its guide to perplexity."""
        nats = tokens = 0
        for window, context in windows:
            labels = window.to(device, copy=True)[None]
            labels[:, :context] = -100
            count = len(window) - context
            nats += count * float(model(window.to(device)[None], labels=labels).loss)
            tokens += count
        return math.exp(nats / tokens)

    sliding = [(ids[i : i + 1024], 512 if i else 1) for i in range(0, len(ids) - 512, 512)]
    cases = {"8,192 tokens, stride 512": (ids, sliding)}
    for longest in (59, 29):
        short = ids.tensor_split(np.cumsum(rng.integers(4, longest + 1, size=200)).tolist())[:-1]
        cases[f"200 documents of 4 to {longest} tokens"] = short, [(d, 1) for d in short]
    for work, (documents, windows) in cases.items():
        # The loop feeds 1,024 tokens and predicts from 1,023, so this scores the same.
        ours = functools.partial(evaluate, documents=documents, context_length=1023, stride=512)
        functions = {
            "ours": lambda ours=ours: ours(model).perplexity,
            "loop": functools.partial(loop, windows),
        }
        figures = [function() for function in functions.values()]
        # torch's float32 cross-entropy drops small terms: by 2e-5 of a perplexity with AVX2.
        assert max(figures) / min(figures) < 1 + 1e-4, figures
        yield {"work": f"distilgpt2, {work}", "ms": {n: once(f) for n, f in functions.items()}}


def rows():
    yield from scaling()
    yield from large_vocabulary()
    if BACKEND == "torch":
        yield from against_loops()
