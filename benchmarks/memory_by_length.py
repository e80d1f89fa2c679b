"""Measure the peak memory of `fit` against the sequence length, with `FusedHead` and without.

    KERAS_BACKEND=jax python benchmarks/memory_by_length.py memory.svg

It draws the README's chart. Each point is a process of its own, on a CPU under Linux, and the
largest needs about 17 GiB.
"""

import concurrent.futures
import multiprocessing
import os
import sys

import keras
import numpy as np
from chart import OUR_COLOR
from matplotlib.figure import Figure
from memory import peak_resident_memory

from keras_perplexity import FusedHead

VOCAB_SIZE = 128_256
HIDDEN_SIZE = 256
BATCH_SIZE = 4
LENGTHS = [128, 256, 512, 1024, 1536, 2048]
MIB_PER_GIB = 1024
PLAIN_COLOR = "#6e7781"


def peak_gib(length: int, fused: bool) -> float:
    model = keras.Sequential(
        [
            keras.Input((length,), dtype="int32"),
            keras.layers.Embedding(VOCAB_SIZE, HIDDEN_SIZE),
            keras.layers.Dense(VOCAB_SIZE),
        ]
    )
    if fused:
        model = FusedHead(model)
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    ids = np.random.default_rng(0).integers(VOCAB_SIZE, size=(BATCH_SIZE, length + 1))
    model.fit(ids[:, :-1], ids[:, 1:], batch_size=BATCH_SIZE, verbose=0)
    return peak_resident_memory() / MIB_PER_GIB


def peak_gib_in_new_process(length: int, *, fused: bool) -> float:
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(max_workers=1, mp_context=context) as pool:
        return pool.submit(peak_gib, length, fused).result()


def main() -> None:
    _, chart_path = sys.argv
    # The processes inherit this, and so see no GPU.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    figure = Figure(figsize=(6, 3), layout="constrained")
    axes = figure.subplots()
    for fused in (False, True):
        name = "FusedHead(model)" if fused else "model"
        color = OUR_COLOR if fused else PLAIN_COLOR
        peaks = [peak_gib_in_new_process(length, fused=fused) for length in LENGTHS]
        print(name, {length: round(gib, 1) for length, gib in zip(LENGTHS, peaks, strict=True)})
        axes.plot(LENGTHS, peaks, marker="o", color=color, label=name)

    axes.set_xlabel(f"Sequence length, in batches of {BATCH_SIZE} with {VOCAB_SIZE:,} classes")
    axes.set_ylabel("Peak memory of fit, GiB")
    axes.set_ylim(bottom=0)
    axes.legend(frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(chart_path)


if __name__ == "__main__":
    main()
