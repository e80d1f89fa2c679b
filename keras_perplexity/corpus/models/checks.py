"""A few tiny calls that show whether a model is causal, and gives the same answer each time."""

from collections.abc import Callable

import numpy as np

from keras_perplexity._backends import Array, compiler
from keras_perplexity._backends.arrays import dtype_name, to_numpy
from keras_perplexity._core.errors import wrong_kind_message

ROWS, LENGTH = 4, 6


def probe_ids(length: int, vocabulary_size: int) -> np.ndarray:
    """A row, the same again, and two that differ from it from some position on."""
    first = int(vocabulary_size > 2)  # A model may take 0 for padding, and mask it.
    count, rng = min(vocabulary_size, 32) - first, np.random.default_rng(0)
    ids = np.tile(rng.permutation(max(count, length))[:length] % count, (ROWS, 1))
    for row, start in enumerate(_changes(length), 2):
        ids[row, start:] += rng.integers(1, max(count, 2), length - start)
    return (first + ids % count).astype("int32")


def _changes(length: int) -> tuple[int, int]:
    return (length + 1) // 3 or 1, max(1, length - 1)


def check(
    name: str, predict: Callable[[np.ndarray], Array], ids: np.ndarray, output: Array, logits: bool
) -> None:
    """Raise unless the model is repeatable and causal, and gives logits if it should.

    Args:
        ids: From `probe_ids`.
        output: For the first rows of `ids`: as many as the model takes at once.
    """
    rows, first = output.shape[0], _sample(output)
    parts = [
        np.resize(ids[i : i + rows], (rows, ids.shape[1])) for i in range(rows, len(ids), rows)
    ]
    outputs = np.concatenate([first, *(_sample(predict(x)) for x in parts)])[: len(ids)]
    # One row is cheaper to repeat, but it may compile, and may round otherwise alone.
    again = _sample(predict(ids[: rows if compiler.compiles_each_shape else 1]))
    if len(again) < rows and _distance(first[:1], again).max() > 2e-5:
        again = _sample(predict(ids[:rows]))
    first = first[: len(again)]
    # On a GPU, sums in another order move a 16-bit model by up to a few percent.
    if np.median(_distance(first, again).max(0)) > (0.05 if is_16_bits(output) else 0.01):
        raise ValueError(
            f"`{name}` gives different outputs for the same ids. If dropout is on, call it with "
            "`training=False` or after `model.eval()`. If it keeps state between calls, as a "
            "stateful RNN or a cache does, turn that off."
        )
    peeks = ids.shape[1] > 1 and _peeks(outputs, again, 1e-4)
    if peeks and parts:  # Dynamic quantization scales each call by its input, so try just one.
        try:
            together = _sample(predict(ids))
            peeks = _peeks(together, together, 1e-4)
        except Exception:  # The model takes no more rows.
            peeks = _peeks(outputs, again, 0.02)
    if peeks:
        raise ValueError(
            f"`{name}` is not causal: its prediction at a position changes with later tokens, "
            "so it sees what it is asked to predict. Look for a missing causal mask, a "
            "bidirectional layer or a convolution without causal padding. A masked model such as "
            "BERT has a pseudo-perplexity instead, as docs/recipes.md shows."
        )
    if logits and output.shape[-1] < 8 and _are_distributions(outputs):
        raise ValueError(wrong_kind_message(f"The output of `{name}`", from_logits=True))


def _sample(output: Array) -> np.ndarray:
    """Enough of the classes to compare two outputs by, as finite float64."""
    x, step = to_numpy(output), -(-output.shape[-1] // 2048)
    x = np.concatenate([x[..., :32], x[..., 32::step]], -1).astype("float64")
    return np.where(np.abs(x) < 1e4, x, 0)  # Classes that are ruled out would drown the rest.


def is_16_bits(output: Array) -> bool:
    """Whether the values are of a 16-bit type, or were until they were widened."""
    if dtype_name(output) in ("float16", "bfloat16"):
        return True
    return not (_sample(output).astype("float32").view("uint32") & 0x1FFF).any()


def _distance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """For each position, how far apart two samples are, relative to the spread of the first."""
    return (a - b).std(-1) / (np.sqrt(a.var(-1).mean()) + 1e-30)


def _peeks(outputs: np.ndarray, again: np.ndarray, tolerance: float) -> bool:
    """Whether the outputs for `probe_ids` differ before their ids do.

    Rounding differs by chance, as it does between the equal rows and the repeated call, and
    seldom by much. A model that looks ahead differs in both changed rows.
    """
    base = outputs[0]
    noise = max(_distance(base, outputs[1]).max(), _distance(base, again[0]).max())
    leaks = [
        _distance(base, changed)[:start].max()
        for changed, start in zip(outputs[2:], _changes(len(base)), strict=True)
    ]
    return bool(min(leaks) > max(tolerance, 4 * noise))


def _are_distributions(outputs: np.ndarray) -> bool:
    """With a few classes one row cannot tell logits from probabilities, but many rows can."""
    rows = outputs.reshape(-1, outputs.shape[-1])
    graded = ((rows > 0) & (rows < 1)).any() and np.ptp(rows, 0).any()
    return bool(graded and rows.min() >= 0 and np.allclose(rows.sum(-1), 1, atol=1e-2))
