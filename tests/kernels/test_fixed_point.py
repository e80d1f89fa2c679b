"""The fixed-point kernel, at the edges of the range that its integers can hold.

JAX's compiled code takes this kernel on a CPU. It finds each row's maximum in one pass, and
adds the row's terms as integers in a second.
"""

import enum
import math

import numpy as np
import pytest
from support import oracle
from support.helpers import array, assert_close, batch, framework, only, run, softmax

from keras_perplexity import token_nll
from keras_perplexity._kernels.routing import using

pytestmark = [only("jax"), pytest.mark.cpu]

# Integer sums lose no term, so only a few float32 roundings remain at any vocabulary size.
FEW_ROUNDINGS_RTOL = 2e-7
FEW_ROUNDINGS_ATOL = 3e-7
# A float64 result may be off by some tens of float64 roundings.
FLOAT64_RTOL = 1e-14
# The logarithms of probabilities near 1e38 are near 87, where float32 values are 8e-6 apart.
LARGE_LOGARITHM_ATOL = 2e-5


@pytest.fixture(autouse=True)
def fixed_point_at_any_size():
    with using(first="fixed_point"):
        yield


def compiled_losses(labels, scores, *, from_logits):
    def losses(labels, scores):
        return token_nll(labels, scores, from_logits=from_logits)

    return run("jit", losses, labels, scores)


class Row(enum.IntEnum):
    """The place of each kind of row in a batch of logits."""

    FLAT = 0
    FLAT_WITH_PEAK = 1
    FLAT_WITH_HIGHER_PEAK = 2
    RANDOM = 3
    FAR_BELOW_ZERO = 4
    FAR_ABOVE_ZERO = 5
    RANDOM_WITH_PEAK = 6
    WIDELY_SPREAD = 7


@pytest.mark.parametrize("vocab_size", [1, 7, 8, 255, 2**16 - 1, 2**18, 2**21 + 5])
def test_flat_peaked_and_offset_rows_are_accurate_and_never_negative(vocab_size):
    labels, logits = batch(shape=(len(Row),), vocabulary=vocab_size)
    logits[[Row.FLAT, Row.FLAT_WITH_PEAK, Row.FLAT_WITH_HIGHER_PEAK]] = 0
    logits[Row.FAR_BELOW_ZERO] -= 1e4
    logits[Row.FAR_ABOVE_ZERO] += 1e4
    logits[Row.WIDELY_SPREAD] *= 30
    # Beside a peak at the label, each other term is far below float32's precision.
    peaks = {Row.FLAT_WITH_PEAK: 18, Row.FLAT_WITH_HIGHER_PEAK: 27, Row.RANDOM_WITH_PEAK: 25}
    for row, peak in peaks.items():
        logits[row, labels[row]] = peak

    losses = compiled_losses(labels, logits, from_logits=True)

    expected = oracle.nll(labels, logits)
    assert_close(losses, expected, rtol=FEW_ROUNDINGS_RTOL, atol=FEW_ROUNDINGS_ATOL)
    assert (array(losses) >= 0).all()


def test_float64_keeps_its_precision():
    labels, logits = batch(shape=(5,), vocabulary=50_257)

    with framework.enable_x64():
        losses = compiled_losses(labels, logits.astype("float64"), from_logits=True)

    assert_close(losses, oracle.nll(labels, logits), rtol=FLOAT64_RTOL)


def test_probabilities_may_have_any_scale():
    labels, logits = batch(shape=(4,), vocabulary=1001)
    row_scales = np.float32([1e-20, 1, 1e20, 1e38])
    probabilities = softmax(logits) * row_scales[:, None]
    # XLA rounds the reciprocal of so large a value to zero.
    probabilities[3, 5] = 2e38

    losses = compiled_losses(labels, probabilities, from_logits=False)

    expected = oracle.nll(labels, probabilities, from_logits=False)
    assert_close(losses, expected, atol=LARGE_LOGARITHM_ATOL)


def rows_of_ones_with(special_values, column):
    """Return a row of 1001 ones for each special value, which replaces the one in `column`."""
    scores = np.ones((len(special_values), 1001), "float32")
    scores[:, column] = special_values
    return scores


# The kernel cuts a row into equal slices, and adds the columns that are left over apart.
in_each_part_of_a_row = pytest.mark.parametrize(
    "column",
    [
        pytest.param(1, id="first slice"),
        pytest.param(500, id="middle slice"),
        pytest.param(1000, id="left over"),
    ],
)


@in_each_part_of_a_row
def test_logits_that_no_integer_holds_keep_their_meaning(column):
    loss_beside_a_zero = math.log(1000 + 1 / math.e)
    logit_and_loss = [
        (math.inf, math.nan),
        (math.nan, math.nan),
        (-math.nan, math.nan),
        (-math.inf, math.log(1000)),
        (-1e-9, loss_beside_a_zero),
        (-0.0, loss_beside_a_zero),
    ]
    special_values, expected = zip(*logit_and_loss, strict=True)
    logits = rows_of_ones_with(special_values, column)
    labels = np.zeros(len(logits), "int32")

    losses = compiled_losses(labels, logits, from_logits=True)

    assert_close(losses, expected)


@in_each_part_of_a_row
def test_probabilities_that_no_integer_holds_keep_their_meaning(column):
    probability_and_loss = [
        (math.inf, math.inf),
        (math.nan, math.nan),
        (-math.nan, math.nan),
        (-math.inf, math.nan),
        (-1e-9, math.nan),
        (-0.0, math.log(1000)),
    ]
    special_values, expected = zip(*probability_and_loss, strict=True)
    probabilities = rows_of_ones_with(special_values, column)
    labels = np.zeros(len(probabilities), "int32")

    losses = compiled_losses(labels, probabilities, from_logits=False)

    assert_close(losses, expected)


@pytest.mark.parametrize("offset", [1e2, 1e5, 1e9])
def test_both_passes_see_the_same_rounding_of_scaled_logits(offset):
    """XLA can fuse a multiplication into one pass, and round it otherwise than in the other."""
    labels, noise = batch(shape=(16,), vocabulary=1001)
    logits = np.float32(offset) + noise
    scale = 1.3

    def losses_of_scaled(labels, logits):
        return token_nll(labels, logits * scale, from_logits=True)

    losses = run("jit", losses_of_scaled, labels, logits)

    assert_close(losses, oracle.nll(labels, logits * np.float32(scale)))
