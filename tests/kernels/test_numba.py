"""The Numba kernel's own arithmetic and addressing, and what happens when Numba fails.

Numba has no vector `exp` and no 16-bit floats, so the kernel spells out both. It works on NumPy
arrays whatever the backend, so the tests that call it directly run on the NumPy backend alone.
"""

import numpy as np
import pytest
from support import oracle
from support.helpers import assert_close, batch, only, python

from keras_perplexity import token_nll
from keras_perplexity._kernels import numba as numba_kernel
from keras_perplexity._kernels.routing import using


def row_totals(scores, *, from_logits, scored=True):
    """Call the kernel with no shift, to get `sum(exp(row))` or `sum(row)` of each scored row."""
    token_shape = scores.shape[:-1]
    shift = np.zeros(token_shape, "float32")
    scored = np.broadcast_to(scored, token_shape)
    return numba_kernel.totals(scores, shift, scored, from_logits=from_logits)


def break_the_kernel_for_real_batches(patch):
    """Make the kernel raise, except on the single value with which the package checks Numba."""
    working_totals = numba_kernel.totals

    def failing_totals(scores, *arguments, **options):
        if scores.size != 1:
            raise ZeroDivisionError("This call fails on purpose.")
        return working_totals(scores, *arguments, **options)

    patch.setattr(numba_kernel, "totals", failing_totals)


@pytest.fixture
def numba_at_any_size():
    with using(first="numba"):
        yield


# The polynomial for `exp` has an error of its own. Reducing its argument adds an error that
# grows with the argument.
EXP_RTOL_AT_ZERO = 2.5e-7
EXP_RTOL_PER_UNIT = 8e-8

# Numba compiles a loop twice: with vector instructions, and without for what is left over.
in_scalar_and_vector_code = pytest.mark.parametrize(
    "vocab_size", [pytest.param(1, id="scalar code"), pytest.param(128, id="vector code")]
)


@only("numpy")
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@in_scalar_and_vector_code
def test_every_16_bit_value_is_widened_exactly(dtype, vocab_size):
    every_value = np.arange(2**16, dtype="uint16").view(dtype)
    probabilities = np.zeros((len(every_value), vocab_size), dtype)
    probabilities[:, 0] = every_value
    with np.errstate(invalid="ignore"):
        widened = every_value.astype("float32")
        # A total of -inf is how the kernel reports a negative probability.
        expected = np.where(widened < 0, -np.inf, widened)

    totals = row_totals(probabilities, from_logits=False)

    np.testing.assert_array_equal(totals, expected)


def kernel_exp(exponents, vocab_size):
    """Return the kernel's `exp` of each exponent, as the total of a row with no other term."""
    logits = np.full((len(exponents), vocab_size), -np.inf, "float32")
    logits[:, 0] = exponents
    return row_totals(logits, from_logits=True)


@only("numpy")
@in_scalar_and_vector_code
def test_exp_is_accurate_over_its_whole_range(vocab_size):
    exponents = np.linspace(-87, 87, num=100_001).astype("float32")
    exact_exponents = exponents.astype("float64")

    results = kernel_exp(exponents, vocab_size)

    relative_errors = abs(results / np.exp(exact_exponents) - 1)
    allowed_errors = EXP_RTOL_AT_ZERO + EXP_RTOL_PER_UNIT * abs(exact_exponents)
    assert (relative_errors < allowed_errors).all()


@only("numpy")
@in_scalar_and_vector_code
def test_exp_of_zero_is_exactly_one(vocab_size):
    results = kernel_exp([0], vocab_size)

    np.testing.assert_array_equal(results, [1])


@only("numpy")
@in_scalar_and_vector_code
def test_exp_is_exactly_zero_below_its_range(vocab_size):
    results = kernel_exp([-89, -3e38, -np.inf], vocab_size)

    np.testing.assert_array_equal(results, [0, 0, 0])


@only("numpy")
@in_scalar_and_vector_code
def test_exp_saturates_above_its_range(vocab_size):
    results = kernel_exp([89, 3e38, np.inf], vocab_size)

    assert_close(results, [np.exp(88.0)] * 3)


@pytest.mark.usefixtures("numba_at_any_size")
@pytest.mark.parametrize(
    "nan_bits",
    [
        pytest.param(0x7FC00000, id="positive"),
        pytest.param(0xFFC00000, id="negative"),
        pytest.param(0x7F800001, id="signalling"),
        pytest.param(0xFFFFFFFF, id="all bits set"),
    ],
)
def test_any_nan_gives_a_loss_of_nan_in_its_own_row(nan_bits):
    logits = np.zeros((2, 128), "float32")
    logits.view("uint32")[0, 5] = nan_bits

    losses = token_nll([0, 0], logits, from_logits=True)

    assert_close(losses, [np.nan, np.log(128)])


def random_view_of_whole_rows(logits, rng):
    """Slice, permute and broadcast the token axes. Each row stays contiguous in memory."""
    token_rank = logits.ndim - 1
    token_slices = []
    for _ in range(token_rank):
        start = rng.integers(2)
        step = rng.integers(1, 3)
        token_slices.append(slice(start, None, step))
    sliced = logits[*token_slices, 1:-1]
    permuted = sliced.transpose(*rng.permutation(token_rank), -1)
    repeats = rng.integers(1, 3)
    return np.broadcast_to(permuted, (repeats, *permuted.shape))


@only("numpy")
@pytest.mark.parametrize("seed", range(30))
def test_the_scored_rows_are_found_in_any_view_of_whole_rows(seed):
    rng = np.random.default_rng(seed)
    token_rank = rng.integers(1, 4)
    token_shape = rng.integers(2, 6, size=token_rank)
    vocab_size = rng.integers(3, 5000)
    _, logits = batch(shape=token_shape, vocabulary=vocab_size, seed=seed)
    view = random_view_of_whole_rows(logits, rng)
    draws = rng.random(view.shape[:-1])
    scored_share = rng.random()
    scored = draws < scored_share

    totals = row_totals(view, from_logits=True, scored=scored)

    totals_of_all_rows = np.exp(view.astype("float64")).sum(axis=-1)
    assert_close(totals, totals_of_all_rows[scored])


def reversed_sequences(logits):
    return logits[::-1]


def reversed_vocabulary(logits):
    return logits[..., ::-1]


def unaligned(logits):
    memory = b"\0" + logits.tobytes()
    values = np.frombuffer(memory, logits.dtype, offset=1)
    return values.reshape(logits.shape)


@pytest.mark.parametrize(
    "convert", [reversed_sequences, reversed_vocabulary, np.asfortranarray, np.float64, unaligned]
)
def test_other_layouts_are_left_to_numpy(convert, routes):
    labels, logits = batch(shape=(6, 7), vocabulary=50_257)
    logits = convert(logits)
    expected = oracle.nll(labels, logits)

    losses = token_nll(labels, logits, from_logits=True)

    assert_close(losses, expected)
    assert routes() == ["numpy_blocks"]


SCORE_TWICE_WITH_A_BROKEN_NUMBA = """
import sys
import warnings

import numpy as np

from keras_perplexity import Perplexity

# The package has seen that Numba is installed. From here on, importing it fails.
sys.modules["numba"] = None

labels = [0] * 64
logits = np.zeros((64, 50_000), "float32")
with warnings.catch_warnings(record=True, action="always") as caught:
    for _ in range(2):
        result = Perplexity(from_logits=True)(labels, logits)
        print("perplexity:", round(float(result)))

for warning in caught:
    names_slower_path = "slower path" in str(warning.message)
    print(f"warning from {warning.filename}, names the slower path: {names_slower_path}")
"""


@only("numpy")
def test_a_numba_that_does_not_import_warns_once_at_the_callers_line():
    output = python("-c", SCORE_TWICE_WITH_A_BROKEN_NUMBA)

    assert output.splitlines() == [
        "perplexity: 50000",
        "perplexity: 50000",
        "warning from <string>, names the slower path: True",
    ]


@only("numpy")
def test_one_failed_call_does_not_turn_numba_off(monkeypatch, routes):
    labels, logits = batch(shape=(6, 7), vocabulary=50_257)
    with monkeypatch.context() as patch:
        break_the_kernel_for_real_batches(patch)
        with pytest.raises(ZeroDivisionError):
            token_nll(labels, logits, from_logits=True)

    losses = token_nll(labels, logits, from_logits=True)

    assert_close(losses, oracle.nll(labels, logits))
    assert routes() == ["numba", "numba"]
