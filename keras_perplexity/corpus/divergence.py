"""How far one model's predictions are from another's, row by row."""

import math
from collections.abc import Iterator

import numpy as np

from keras_perplexity._backends import Array, backend
from keras_perplexity._backends.arrays import beside, cast, clip, namespace, to_numpy
from keras_perplexity._kernels import blocks, threads


def compare_rows(model: Array, reference: Array, from_logits: bool) -> np.ndarray:
    """Return each row's `KL(reference || model)`, stacked on whether their top classes agree."""
    if backend.is_tensor(model) and backend.device(model) != "cpu":
        results = _compare(model, beside(reference, model), from_logits)
        return np.array([to_numpy(x) for x in results], "float64")
    model, reference, result = to_numpy(model), to_numpy(reference), np.zeros((2, len(model)))

    def work(parts: Iterator[blocks.Index]) -> None:
        for part in parts:
            result[:, part[0]] = _compare(model[part], reference[part], from_logits)

    threads.share(work, list(blocks.cut(model.shape, 2**17)))
    return result


def _compare(model: Array, reference: Array, from_logits: bool) -> tuple[Array, Array]:
    """In `sum(p * log(p / q))`, terms of both signs cancel, and leave rounding of 1e-6 or more.

    As both distributions sum to 1, adding `q - p` to each term changes nothing. With
    `d = log(q / p)`, a term is then `p * (exp(d) - 1 - d)`: never negative, and of second
    order in any error of `d`.
    """
    xp = namespace(model)
    (q, log_q), (p, log_p) = (_distribution(x, from_logits) for x in (model, reference))
    gap = xp.where(log_p == -math.inf, 0, log_q - log_p)
    near = clip(gap, -math.inf, 1.0)
    terms = xp.where(
        (gap > 1) | (p == 0), q - p - p * clip(gap, 0.0, 1e30), p * (xp.expm1(near) - near)
    )
    return xp.sum(terms, axis=-1), xp.argmax(model, -1) == xp.argmax(reference, -1)


def _distribution(scores: Array, from_logits: bool) -> tuple[Array, Array]:
    xp, scores = namespace(scores), cast(scores, "float32")
    logs = scores - xp.amax(scores, axis=-1, keepdims=True) if from_logits else xp.log(scores)
    masses = xp.exp(logs) if from_logits else scores
    total = xp.sum(masses, axis=-1, keepdims=True)
    return masses / total, logs - xp.log(total)
