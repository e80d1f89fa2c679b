"""Losses against the oracle, on inputs large or extreme enough to reach every path of a kernel.

These tests name no kernel: the package chooses one, as it does for a user. What the compilers
make of the kernels is tested in test_compiled_programs.py.
"""

import math
from typing import NamedTuple

import numpy as np
import pytest
from support import oracle
from support.helpers import (
    BACKEND,
    COMPILED,
    array,
    assert_close,
    batch,
    every_mode,
    framework,
    only,
    run,
    softmax,
    tensor,
)

from keras_perplexity import token_nll

with_and_without_numba = pytest.mark.usefixtures("both_installs")
score_dtypes = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])

MASK_ID = -1

# A confident prediction has a loss near zero, of which a float32 total keeps few digits. Its
# error is therefore bounded in absolute terms, by the roundings of the sum that gives the total.
MANY_BLOCKS_ATOL = 5e-6
INDUCTOR_SUM_ATOL = 2e-6
STRIDED_SUM_ATOL = 1e-6

MODES_AND_INDUCTOR = ["eager", *COMPILED]
if BACKEND == "torch":
    MODES_AND_INDUCTOR.append("inductor")


def losses_of_logits(labels, logits):
    return token_nll(labels, logits, from_logits=True)


def batch_of_many_blocks():
    """Return labels and logits whose predictions go from unsure to sure along each sequence."""
    labels, logits = batch(shape=(3, 37), vocabulary=50_257)
    label_logits = np.linspace(0, 30, num=37)
    np.put_along_axis(logits, labels[..., None], label_logits[:, None], axis=-1)
    return labels, logits


def masked_losses(mode, labels, scores, *, from_logits):
    def losses(labels, scores):
        return token_nll(labels, scores, from_logits=from_logits, mask_token_id=MASK_ID)

    return run(mode, losses, labels, scores)


@with_and_without_numba
@every_mode
@score_dtypes
def test_many_blocks_of_logits_match_the_oracle(mode, dtype):
    labels, logits = batch_of_many_blocks()
    logits = logits.astype(dtype)

    losses = masked_losses(mode, labels, logits, from_logits=True)

    assert_close(losses, oracle.nll(labels, logits), atol=MANY_BLOCKS_ATOL)


@with_and_without_numba
@every_mode
@score_dtypes
def test_many_blocks_of_probabilities_match_the_oracle(mode, dtype):
    labels, logits = batch_of_many_blocks()
    probabilities = softmax(logits).astype(dtype)

    losses = masked_losses(mode, labels, probabilities, from_logits=False)

    expected = oracle.nll(labels, probabilities, from_logits=False)
    assert_close(losses, expected, atol=MANY_BLOCKS_ATOL)


@with_and_without_numba
@every_mode
@score_dtypes
def test_rows_that_overflow_among_many_blocks_match_the_oracle(mode, dtype):
    labels, logits = batch_of_many_blocks()
    # Most kernels shift a row by its label's logit, which here lies far below the maximum.
    logits[2, 36, labels[2, 36]] = -300
    logits[0, 1, 7] = 70
    logits = logits.astype(dtype)

    losses = masked_losses(mode, labels, logits, from_logits=True)

    assert_close(losses, oracle.nll(labels, logits), atol=MANY_BLOCKS_ATOL)


@with_and_without_numba
@every_mode
@score_dtypes
def test_a_few_scored_rows_among_masked_rows_of_nan_match_the_oracle(mode, dtype):
    labels, logits = batch_of_many_blocks()
    scored = labels % 7 == 0
    labels[~scored] = MASK_ID
    logits[~scored] = np.nan
    logits = logits.astype(dtype)

    losses = masked_losses(mode, labels, logits, from_logits=True)

    assert_close(losses, oracle.nll(labels, logits, scored=scored), atol=MANY_BLOCKS_ATOL)


class ExtremeRow(NamedTuple):
    """The start of a row of logits, whose label is the first token, and the loss of that row."""

    logits: list[float]
    loss: float


EXTREME_ROWS = [
    ExtremeRow(logits=[0, 59, 0], loss=59),
    ExtremeRow(logits=[0, 87, 0], loss=87),
    ExtremeRow(logits=[-1e4, 1e4, 0], loss=2e4),
    ExtremeRow(logits=[-1e30, 1e30, 0], loss=2e30),
    ExtremeRow(logits=[3e38, 3e38, -3e38], loss=math.log(2)),
    ExtremeRow(logits=[0, -math.inf, -math.inf], loss=0),
    ExtremeRow(logits=[-math.inf, 0, 1], loss=math.inf),
    ExtremeRow(logits=[-math.inf, -math.inf, -math.inf], loss=math.nan),
    ExtremeRow(logits=[0, math.inf, 0], loss=math.nan),
    ExtremeRow(logits=[math.inf, 0, 0], loss=math.nan),
    ExtremeRow(logits=[0, math.nan, 200], loss=math.nan),
]


@with_and_without_numba
@pytest.mark.parametrize("mode", MODES_AND_INDUCTOR)
def test_extreme_rows_have_the_loss_of_the_definition(mode):
    # Tokens of probability zero make the rows long enough for the kernels of large inputs.
    logits = np.full((len(EXTREME_ROWS), 50_003), -math.inf, "float32")
    logits[:, :3] = [row.logits for row in EXTREME_ROWS]
    labels = np.zeros(len(EXTREME_ROWS), "int32")

    losses = run(mode, losses_of_logits, labels, logits)

    assert_close(losses, [row.loss for row in EXTREME_ROWS])


@with_and_without_numba
@pytest.mark.parametrize(
    "convert", [pytest.param(np.array, id="NumPy array"), pytest.param(tensor, id="tensor")]
)
@pytest.mark.parametrize(
    "view",
    [
        pytest.param(np.s_[:, :-1], id="without the last position"),
        pytest.param(np.s_[::2, 1:, ::3], id="with steps"),
        pytest.param(np.s_[:, :, :-5], id="without the end of the vocabulary"),
    ],
)
def test_strided_views_are_read_and_left_unchanged(convert, view):
    _, logits = batch(shape=(4, 30), vocabulary=40_000)
    labels, _ = batch(shape=logits[view].shape[:-1], vocabulary=100)
    expected = oracle.nll(labels, logits[view])
    users_logits = convert(logits)

    losses = token_nll(labels, users_logits[view], from_logits=True)

    assert_close(losses, expected)
    assert (array(users_logits) == logits).all()


@pytest.mark.parametrize(
    "scored_count", [pytest.param(3, id="few rows scored"), pytest.param(30, id="all rows scored")]
)
def test_small_probabilities_count_when_the_vocabulary_is_first_in_memory(scored_count):
    """Along a strided axis NumPy adds term by term, which loses small terms after a large one."""
    vocabulary_first = np.full((50_257, 30), 4e-8, "float32")
    vocabulary_first[0] = 0.998
    probabilities = vocabulary_first.T
    scored = np.arange(30) < scored_count
    labels = np.where(scored, 0, MASK_ID)
    expected = oracle.nll(labels, probabilities, from_logits=False, scored=scored)

    losses = token_nll(labels, probabilities, mask_token_id=MASK_ID)

    assert_close(losses, expected, atol=STRIDED_SUM_ATOL)


@with_and_without_numba
def test_a_row_may_be_longer_than_a_block():
    labels, logits = batch(shape=(1,), vocabulary=2**22 + 1)

    losses = token_nll(labels, tensor(logits), from_logits=True)

    assert_close(losses, oracle.nll(labels, logits))


@only("jax")
def test_losses_can_be_computed_inside_shard_map():
    labels, logits = batch(shape=(8, 16), vocabulary=8192)
    mesh = framework.sharding.Mesh(framework.devices()[:1], ["rows"])
    by_rows = framework.sharding.PartitionSpec("rows")
    sharded = framework.shard_map(losses_of_logits, mesh=mesh, in_specs=by_rows, out_specs=by_rows)

    losses = run("jit", sharded, labels, logits)

    assert_close(losses, oracle.nll(labels, logits))


@only("torch")
@with_and_without_numba
def test_inductor_is_accurate_on_long_rows():
    labels, logits = batch(shape=(8,), vocabulary=131_072)
    label_logits = [-200, 0, 10, 14, 16, 18, 20, 24]
    logits[np.arange(8), labels] = label_logits

    losses = run("inductor", losses_of_logits, labels, logits)

    assert_close(losses, oracle.nll(labels, logits), atol=INDUCTOR_SUM_ATOL)
