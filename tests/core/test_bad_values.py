"""A bad value never gives a plausible number.

An eager call raises an error that names the cause. A compiled step cannot raise on a value, so it
gives NaN, and the metric names the cause in a warning when its result is read.
"""

from typing import NamedTuple

import numpy as np
import pytest
from support import oracle
from support.helpers import (
    array,
    assert_close,
    batch,
    compiled_modes,
    every_mode,
    grad,
    only,
    run,
    softmax,
    tensor,
    update,
)

from keras_perplexity import (
    Perplexity,
    TokenCrossentropy,
    distribution_perplexity,
    perplexity,
    token_nll,
)

VOCAB_SIZE = 11
LABELS, LOGITS = batch(vocabulary=VOCAB_SIZE)
PROBABILITIES = softmax(LOGITS)
WEIGHTS = np.ones(LABELS.shape, "float32")
# These rows do not sum to 1, so they are sound both as logits and as probabilities.
UNNORMALIZED = 2 * PROBABILITIES

BAD_POSITION = (1, 2)
BAD_VOCABULARY_ENTRY = 7


def labels_with(value, dtype="int64"):
    labels = LABELS.astype(dtype)
    labels[BAD_POSITION] = value
    return labels


def weights_with(value):
    weights = WEIGHTS.copy()
    weights[BAD_POSITION] = value
    return weights


def scores_with(value, scores):
    scores = scores.copy()
    scores[*BAD_POSITION, BAD_VOCABULARY_ENTRY] = value
    return scores


class BadBatch(NamedTuple):
    """The words that must name the cause, and the arrays, which are sound unless given."""

    cause: str
    labels: np.ndarray = LABELS
    probabilities: np.ndarray = PROBABILITIES
    weights: np.ndarray = WEIGHTS


BAD_BATCHES = {
    "negative label": BadBatch("y_true", labels=labels_with(-100)),
    "label past the end": BadBatch("y_true", labels=labels_with(VOCAB_SIZE)),
    "fractional label": BadBatch("y_true", labels=labels_with(2.5, dtype="float32")),
    "NaN label": BadBatch("y_true", labels=labels_with(np.nan, dtype="float32")),
    "negative weight": BadBatch("sample_weight", weights=weights_with(-1)),
    "NaN weight": BadBatch("sample_weight", weights=weights_with(np.nan)),
    "infinite weight": BadBatch("sample_weight", weights=weights_with(np.inf)),
    "negative probability": BadBatch(
        "from_logits=True", probabilities=scores_with(-1e-9, PROBABILITIES)
    ),
}
every_bad_batch = pytest.mark.parametrize("bad", BAD_BATCHES.values(), ids=BAD_BATCHES.keys())


@every_bad_batch
@pytest.mark.parametrize("convert", [np.asarray, tensor], ids=["arrays", "tensors"])
def test_a_bad_value_raises_and_the_state_is_kept(bad, convert):
    metric = Perplexity()
    before = array(metric(LABELS, PROBABILITIES))

    with pytest.raises(ValueError, match=rf"{bad.cause}.*at position \(1, 2\)"):
        metric.update_state(convert(bad.labels), convert(bad.probabilities), convert(bad.weights))

    assert array(metric.result()) == before


@compiled_modes
@every_bad_batch
def test_a_bad_value_in_a_compiled_step_gives_nan_until_the_metric_is_reset(mode, bad):
    metric = Perplexity()

    update(mode, metric, bad.labels, bad.probabilities, bad.weights)
    metric.update_state(LABELS, PROBABILITIES)
    with pytest.warns(UserWarning, match=bad.cause):
        before_reset = metric.result()
    metric.reset_state()
    after_reset = metric(LABELS, PROBABILITIES)

    assert np.isnan(array(before_reset))
    assert_close(after_reset, oracle.perplexity(LABELS, LOGITS))


def test_the_warning_about_nan_points_at_the_callers_line():
    metric = Perplexity()
    # The state also counts the faults of compiled steps, so a state of ones records some.
    (state,) = metric.variables
    state.assign(np.ones(state.shape))

    with pytest.warns(UserWarning, match="NaN until") as caught:
        metric(LABELS, PROBABILITIES)

    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize(
    ("label", "dtype"),
    [
        pytest.param(2**32 + 3, "int64", id="int64 that would wrap to 3"),
        pytest.param(2**32 - 100, "uint32", id="uint32 that would wrap to the mask id"),
        pytest.param(2**64 - 100, "uint64", id="uint64 that would wrap to the mask id"),
        pytest.param(3 + 1e-9, "float64", id="float64 that would round to 3"),
    ],
)
def test_a_wide_label_is_not_narrowed_into_a_valid_one(label, dtype):
    metric = Perplexity(mask_token_id=-100)
    labels = labels_with(label, dtype=dtype)

    with pytest.raises(ValueError, match="y_true"):
        metric(labels, tensor(PROBABILITIES))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_label_that_16_bits_hold_exactly_is_scored(dtype):
    labels = tensor(np.array([255], dtype))
    uniform_logits = np.zeros((1, 4000), "float32")

    result = Perplexity(from_logits=True)(labels, uniform_logits)

    assert_close(result, 4000)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_label_that_16_bits_have_rounded_is_refused(dtype):
    labels = tensor(np.array([3001], dtype))
    uniform_logits = np.zeros((1, 4000), "float32")

    with pytest.raises(ValueError, match="too large to be exact"):
        Perplexity(from_logits=True)(labels, uniform_logits)


@every_mode
@pytest.mark.parametrize("from_logits", [True, False], ids=["logits", "probabilities"])
def test_a_diverged_model_gives_nan_without_an_error_or_a_warning(mode, from_logits):
    scores = scores_with(np.nan, UNNORMALIZED)
    metric = Perplexity(from_logits=from_logits)

    update(mode, metric, LABELS, scores)

    assert np.isnan(array(metric.result()))


def test_weights_whose_sum_overflows_give_nan():
    labels = [0] * 4
    probabilities = [[0.9, 0.1]] * 4

    result = Perplexity()(labels, probabilities, sample_weight=1e38)

    assert np.isnan(array(result))


every_loss_per_token = pytest.mark.parametrize(
    "loss_per_token",
    [token_nll, TokenCrossentropy(reduction=None)],
    ids=["token_nll", "TokenCrossentropy"],
)


@every_loss_per_token
def test_a_loss_per_token_raises_on_a_bad_label(loss_per_token):
    labels = labels_with(VOCAB_SIZE)

    with pytest.raises(ValueError, match="Received: 11 at position"):
        run("eager", loss_per_token, labels, UNNORMALIZED)


@compiled_modes
@every_loss_per_token
def test_a_compiled_loss_per_token_is_nan_only_at_the_bad_label(mode, loss_per_token):
    def step(labels, scores):
        return loss_per_token(labels, scores)

    losses = run(mode, step, labels_with(VOCAB_SIZE), UNNORMALIZED)

    nan_positions = np.argwhere(np.isnan(array(losses)))
    assert nan_positions.tolist() == [list(BAD_POSITION)]


@only("jax")
def test_an_eager_gradient_names_logits_that_were_given_as_probabilities():
    labels, logits = batch()

    with pytest.raises(ValueError, match=r"from_logits=True`. Received: a row from -"):
        grad(lambda scores: perplexity(labels, scores))(tensor(logits))


@only("jax")
def test_an_eager_gradient_names_a_negative_value_in_a_distribution():
    with pytest.raises(ValueError, match=r"negative value.*Received: -1"):
        grad(distribution_perplexity)(tensor(np.float32([-1, 2])))
