"""A few tiny calls that show whether a model can give a right figure.

It must give the same answer each time, and must not look ahead. The calls also show whether a
row's output depends on the other rows of its batch, which is no fault but rules batching out.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from keras_perplexity._backends import Array, backend
from keras_perplexity._core.errors import wrong_kind_message
from keras_perplexity._core.probabilities import MIN_CLASSES_TO_TELL
from keras_perplexity.corpus.models.distances import (
    ACCELERATOR_ROUNDING,
    FLOAT32_ROUNDING,
    SIXTEEN_BIT_ROUNDING,
    distances,
    is_16_bits,
    sample,
)

PROBE_ROWS = 4
PROBE_LENGTH = 6

_MAX_PROBE_ID = 32  # Higher ids are more likely to be special to a model.
# A difference counts as looking ahead only if it is this many times that between equal rows.
_MIN_LEAK_OVER_NOISE = 4
# Dynamic quantization scales each call by its input, which moves outputs by up to this much.
_QUANTIZATION_NOISE = 0.02
_DISTRIBUTION_SUM_ATOL = 1e-2  # This allows for a softmax in 16 bits.

Predict = Callable[[np.ndarray], Array]


class Probe(NamedTuple):
    """Rows of ids, of one length. The changed ones equal `base` up to some position."""

    base: np.ndarray
    changed_early: np.ndarray
    changed_late: np.ndarray
    unrelated: np.ndarray

    def causality_batch(self) -> np.ndarray:
        """The base comes twice, to show how far equal rows differ by rounding."""
        return np.stack([self.base, self.base, self.changed_early, self.changed_late])


def make_probe(length: int, vocab_size: int) -> Probe:
    first_id = 1 if vocab_size > 2 else 0  # A model may take 0 for padding, and mask it.
    num_ids = min(vocab_size, _MAX_PROBE_ID) - first_id
    rng = np.random.default_rng(0)
    offsets = rng.permutation(max(num_ids, length))[:length]

    def to_ids(offsets: np.ndarray) -> np.ndarray:
        return (first_id + offsets % num_ids).astype("int32")

    def changed_from(start: int) -> np.ndarray:
        changed = offsets.copy()
        changed[start:] += rng.integers(1, max(num_ids, 2), size=length - start)
        return to_ids(changed)

    # An early change shows a model that looks far ahead. The late one has more positions before it.
    a_third_in = max(1, round(length / 3))
    last = max(1, length - 1)
    return Probe(
        base=to_ids(offsets),
        changed_early=changed_from(a_third_in),
        changed_late=changed_from(last),
        unrelated=changed_from(0),
    )


class Findings(NamedTuple):
    vocab_size: int
    is_16_bits: bool
    is_on_cpu: bool
    depends_on_batch: bool
    """Whether a row's output changes with what else is in the call, padding included."""


def check_model(
    name: str, predict: Predict, probe: Probe, *, rows: int, from_logits: bool
) -> Findings:
    """Raise unless the model is repeatable and causal, and gives logits if it should.

    Args:
        rows: How many rows each call has, up to `PROBE_ROWS`.
    """

    def run(ids: np.ndarray) -> Array:
        """Fill the call up with repeats, so that all calls have one shape."""
        return predict(np.resize(ids, (rows, ids.shape[1])))

    ids = probe.causality_batch()
    first_output = run(ids[:rows])
    later_outputs = [run(ids[start : start + rows]) for start in range(rows, PROBE_ROWS, rows)]
    outputs = np.concatenate([sample(x) for x in (first_output, *later_outputs)])[:PROBE_ROWS]
    base_output = outputs[0]
    in_16_bits = is_16_bits(first_output)

    # A row that keeps its output among other rows proves the model repeatable too.
    depends_on_batch = not _keeps_output_among_others(run, probe, base_output, rows=rows)
    noise = _noise(outputs)
    if depends_on_batch:
        repeated = sample(run(ids[:rows]))
        _refuse_random(name, outputs[:rows], repeated, in_16_bits=in_16_bits)
        noise = max(noise, distances(base_output, repeated[0]).max())

    if _looks_ahead(probe, outputs, max(FLOAT32_ROUNDING, _MIN_LEAK_OVER_NOISE * noise)):
        if rows == PROBE_ROWS or _looks_ahead_within_a_call(predict, probe, outputs):
            raise ValueError(
                f"`{name}` is not causal: its prediction at a position changes with later tokens, "
                "so it sees what it is asked to predict. Look for a missing causal mask, a "
                "bidirectional layer or a convolution without causal padding. A masked model such "
                "as BERT has a pseudo-perplexity instead, as docs/recipes.md shows."
            )
        depends_on_batch = True

    vocab_size = int(first_output.shape[-1])
    if from_logits and vocab_size < MIN_CLASSES_TO_TELL and _are_distributions(outputs):
        raise ValueError(wrong_kind_message(f"The output of `{name}`", from_logits=True))
    is_on_cpu = not backend.is_tensor(first_output) or "cpu" in backend.device_type(first_output)
    return Findings(vocab_size, in_16_bits, is_on_cpu, depends_on_batch)


def _noise(outputs: np.ndarray) -> float:
    """Return how far apart the outputs for the two equal rows of the causality batch are."""
    base, base_again, _, _ = outputs
    return distances(base, base_again).max()


def _keeps_output_among_others(
    run: Predict, probe: Probe, base_output: np.ndarray, *, rows: int
) -> bool:
    """Whether two rows each give the same output beside each other as they do apart.

    Dynamic quantization scales by the extremes of the whole call. One of the rows may hold those,
    and be unaffected, but not both.
    """
    together = sample(run(np.stack([probe.base, probe.unrelated])))
    if distances(base_output, together[0]).max() > FLOAT32_ROUNDING:
        return False
    if rows == 1:
        return True
    # `run` repeats this row, so it also stands second, as it does in `together`.
    apart = sample(run(probe.unrelated[None]))
    return bool(distances(apart[1], together[1]).max() <= FLOAT32_ROUNDING)


def _refuse_random(name: str, first: np.ndarray, repeated: np.ndarray, *, in_16_bits: bool) -> None:
    """A GPU may add in another order in each call, and a router may then pick other experts.

    That moves a few positions far, so the median over the positions decides.
    """
    rounding = SIXTEEN_BIT_ROUNDING if in_16_bits else ACCELERATOR_ROUNDING
    by_position = distances(first, repeated).max(axis=0)
    if np.median(by_position) > rounding:
        raise ValueError(
            f"`{name}` gives different outputs for the same ids. If dropout is on, call it with "
            "`training=False` or after `model.eval()`. If it keeps state between calls, as a "
            "stateful RNN or a cache does, turn that off."
        )


def _looks_ahead(probe: Probe, outputs: np.ndarray, tolerance: float) -> bool:
    """Whether the outputs for the causality batch differ before their ids do.

    Rounding differs by chance, and seldom by much. A model that looks ahead differs in both
    changed rows, or in one by more than any rounding.
    """
    if len(probe.base) == 1:
        return False
    base_output, _, early_output, late_output = outputs

    def leak(changed_ids: np.ndarray, changed_output: np.ndarray) -> float:
        is_before_change = np.cumsum(changed_ids != probe.base) == 0
        return distances(base_output, changed_output)[is_before_change].max()

    early_leak = leak(probe.changed_early, early_output)
    late_leak = leak(probe.changed_late, late_output)
    is_gross = max(early_leak, late_leak) > max(tolerance, SIXTEEN_BIT_ROUNDING)
    return bool(is_gross or min(early_leak, late_leak) > tolerance)


def _looks_ahead_within_a_call(predict: Predict, probe: Probe, separate: np.ndarray) -> bool:
    """Under dynamic quantization, separate calls differ everywhere. The rows of one call do not."""
    try:
        outputs = sample(predict(probe.causality_batch()))
    except Exception:  # The model takes no more rows.
        return _looks_ahead(probe, separate, _QUANTIZATION_NOISE)
    tolerance = max(FLOAT32_ROUNDING, _MIN_LEAK_OVER_NOISE * _noise(outputs))
    return _looks_ahead(probe, outputs, tolerance)


def _are_distributions(outputs: np.ndarray) -> bool:
    """With a few classes, one row cannot tell logits from probabilities, but many rows can."""
    rows = outputs.reshape(-1, outputs.shape[-1])
    has_fractions = ((rows > 0) & (rows < 1)).any()
    rows_vary = np.ptp(rows, axis=0).any()
    sum_to_one = np.allclose(rows.sum(axis=-1), 1, atol=_DISTRIBUTION_SUM_ATOL)
    return bool(has_fractions and rows_vary and rows.min() >= 0 and sum_to_one)
