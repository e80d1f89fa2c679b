"""The kernel in NumPy: for arrays on the host, and any backend without a tuned path."""

import os

import numpy as np

from keras_perplexity._kernels.blocked import Loop

_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
_LOOP = Loop(np, lambda x: np.exp(x, out=x), block_size=2**18, threads=_CORES or 1)


def reduce_rows(
    scores: np.ndarray, labels: np.ndarray, wanted: np.ndarray, from_logits: bool, dtype: str
) -> np.ndarray:
    target = scores[(*np.indices(labels.shape, sparse=True), labels)]
    return _LOOP.reduce_rows(scores, target, wanted, from_logits, dtype)
