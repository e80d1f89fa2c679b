"""The value of `Perplexity`, with masks, weights and extreme scores.

Each row of the table in docs/keras-hub.md has a test in this folder or in tests/core.
"""

import math

import keras
import numpy as np
import pytest
from support import oracle
from support.helpers import array, assert_close, batch, every_mode, only, softmax, tensor, update

from keras_perplexity import Perplexity

DOCUMENTED_PERPLEXITY = 14.352535
# The documented figure is itself a float32 result, printed to eight digits.
DOCUMENTED_RTOL = 1e-6
# A float32 loss above 16 is rounded by up to 1e-6, which `exp` turns into a relative error.
LARGE_LOSS_RTOL = 1e-5
# The metric normalizes each row of probabilities, so a row need not add up to 1.
UNNORMALIZED_ROW_SUM = 3


def update_then_read(labels, scores):
    metric = update("eager", Perplexity(), labels, scores)
    return metric.result()


def call_directly(labels, scores):
    return Perplexity()(labels, scores)


def call_with_padding_weights(labels, scores):
    weights = (labels != 0).astype("float32")
    return Perplexity()(labels, scores, sample_weight=weights)


def call_with_mask_token_id(labels, scores):
    return Perplexity(mask_token_id=0)(labels, scores)


@pytest.mark.parametrize(
    "perplexity_of",
    [update_then_read, call_directly, call_with_padding_weights, call_with_mask_token_id],
)
def test_the_documented_example_gives_its_figure(perplexity_of):
    rng = np.random.RandomState(42)
    # None of these labels is 0, so leaving out padding does not change the figure.
    labels = rng.randint(10, size=(2, 5))
    scores = rng.uniform(size=(2, 5, 10))

    result = perplexity_of(labels, scores)

    assert keras.ops.is_tensor(result)
    assert_close(result, DOCUMENTED_PERPLEXITY, rtol=DOCUMENTED_RTOL)


@every_mode
@pytest.mark.parametrize(
    ("rank", "from_logits", "share_of_zero_weights"),
    [
        pytest.param(0, False, 0.0, id="one token, probabilities"),
        pytest.param(1, True, 0.3, id="rank 1, logits"),
        pytest.param(2, False, 0.3, id="rank 2, probabilities"),
        pytest.param(3, True, 0.3, id="rank 3, logits"),
    ],
)
def test_a_random_batch_matches_the_oracle(mode, rank, from_logits, share_of_zero_weights):
    rng = np.random.default_rng(seed=rank)
    shape = tuple(rng.integers(1, 6, size=rank))
    labels, logits = batch(shape, vocabulary=rng.integers(2, 300), seed=rank)
    weights = rng.random(shape).astype("float32")
    weights[rng.random(shape) <= share_of_zero_weights] = 0
    scores = logits if from_logits else UNNORMALIZED_ROW_SUM * softmax(logits)
    masked_label = 1
    metric = Perplexity(from_logits=from_logits, mask_token_id=masked_label)

    update(mode, metric, labels, scores, weights)

    # A masked label is not scored, whatever its weight.
    unmasked_weights = np.where(labels == masked_label, 0, weights)
    assert_close(metric.result(), oracle.perplexity(labels, logits, unmasked_weights))


@every_mode
@pytest.mark.parametrize(("probability", "expected"), [(1e-10, 1e10), (1e-12, 1e12)], ids=str)
def test_a_tiny_probability_is_not_clipped(mode, probability, expected):
    metric = Perplexity()

    update(mode, metric, [0], np.float32([[probability, 1.0]]))

    assert_close(metric.result(), expected, rtol=LARGE_LOSS_RTOL)


@every_mode
def test_a_probability_of_zero_gives_infinity_from_then_on(mode):
    metric = Perplexity()

    update(mode, metric, [0], np.float32([[0.0, 1.0]]))
    first_result = metric.result()
    later_result = metric([1], [[0.5, 0.5]])

    assert_close(first_result, math.inf)
    assert_close(later_result, math.inf)


@every_mode
@pytest.mark.parametrize("offset", [-1e6, -100, 1e6])
def test_logits_may_share_a_large_offset(mode, offset):
    labels, logits = batch()
    logits += np.float32(offset)
    metric = Perplexity(from_logits=True)

    update(mode, metric, labels, logits)

    assert_close(metric.result(), oracle.perplexity(labels, logits))


@every_mode
def test_tokens_other_than_the_label_may_have_a_logit_of_minus_infinity(mode):
    labels, logits = batch(vocabulary=11)
    token_parity = np.arange(11) % 2
    label_parity = labels[..., None] % 2
    logits[token_parity != label_parity] = -np.inf
    metric = Perplexity(from_logits=True)

    update(mode, metric, labels, logits)

    assert_close(metric.result(), oracle.perplexity(labels, logits))


@every_mode
@pytest.mark.parametrize("from_logits", [True, False], ids=["logits", "probabilities"])
def test_a_weight_of_zero_hides_bad_labels_and_bad_scores(mode, from_logits):
    labels, logits = batch(shape=(6,), vocabulary=11)
    weights = np.float32([1, 2, 0, 0, 0, 0])
    expected = oracle.perplexity(labels, logits, weights)
    scores = logits if from_logits else softmax(logits)
    has_weight_zero = weights == 0
    labels[has_weight_zero] = [-7, 11, 2**30, 0]
    scores[has_weight_zero, 0] = [np.nan, np.inf, -np.inf, -1]
    metric = Perplexity(from_logits=from_logits)

    update(mode, metric, labels, scores, weights)

    assert_close(metric.result(), expected)


@every_mode
@pytest.mark.parametrize("from_logits", [True, False], ids=["logits", "probabilities"])
def test_a_masked_label_hides_bad_weights_and_bad_scores(mode, from_logits):
    labels, logits = batch(shape=(6,), vocabulary=11)
    weights = np.float32([3, 1, 1, 0, 0, 0])
    expected = oracle.perplexity(labels, logits, weights)
    scores = logits if from_logits else softmax(logits)
    masked_positions = slice(3, None)
    labels[masked_positions] = [-100, 99, -100]
    weights[masked_positions] = [1, np.nan, -1]
    scores[masked_positions] = np.nan
    metric = Perplexity(from_logits=from_logits, mask_token_id=[-100, 99])

    update(mode, metric, labels, scores, weights)

    assert_close(metric.result(), expected)


@every_mode
@pytest.mark.parametrize(
    ("given_shape", "meant_shape"),
    [
        pytest.param((), (1, 1), id="scalar"),
        pytest.param((4,), (4, 1), id="vector, per sequence"),
        pytest.param((4, 1), (4, 1), id="column, per sequence"),
        pytest.param((1, 4), (1, 4), id="row, per position"),
        pytest.param((4, 4), (4, 4), id="per token"),
        pytest.param((4, 4, 1), (4, 4), id="per token, with a trailing axis"),
    ],
)
def test_weights_apply_to_the_right_axis_when_batch_size_equals_length(
    mode, given_shape, meant_shape
):
    labels, logits = batch(shape=(4, 4))
    weights = np.random.default_rng(0).uniform(0.1, 3, given_shape).astype("float32")
    metric = Perplexity(from_logits=True)

    update(mode, metric, labels, logits, weights)

    assert_close(metric.result(), oracle.perplexity(labels, logits, weights.reshape(meant_shape)))


@pytest.mark.parametrize(
    "weights",
    [
        pytest.param(2, id="int"),
        pytest.param(True, id="bool"),
        pytest.param([1, 1, 1], id="list"),
        pytest.param(np.ones((3, 5), "bool"), id="boolean array"),
        pytest.param(np.uint8(7), id="NumPy scalar"),
    ],
)
def test_uniform_weights_change_nothing(weights):
    labels, logits = batch()

    result = Perplexity(from_logits=True)(labels, logits, sample_weight=weights)

    assert_close(result, oracle.perplexity(labels, logits))


@pytest.mark.parametrize(
    "mask_token_id",
    [
        pytest.param(np.int64(3), id="NumPy scalar"),
        pytest.param([3], id="list"),
        pytest.param((3, -1), id="tuple"),
        pytest.param({3}, id="set"),
        pytest.param(np.array([3]), id="array"),
        pytest.param(range(3, 4), id="range"),
    ],
)
def test_a_masked_label_is_not_scored(mask_token_id):
    labels, logits = batch()

    result = Perplexity(from_logits=True, mask_token_id=mask_token_id)(labels, logits)

    assert_close(result, oracle.perplexity(labels, logits, weights=labels != 3))


@every_mode
@pytest.mark.parametrize("shape", [(0, 5), (3, 0)], ids=["no sequences", "no positions"])
def test_an_empty_batch_adds_nothing(mode, shape):
    empty_labels, empty_logits = batch(shape)
    labels, logits = batch()
    metric = Perplexity(from_logits=True)

    update(mode, metric, empty_labels, empty_logits)
    after_empty_batch = metric.result()
    after_next_batch = metric(labels, logits)

    assert array(after_empty_batch) == 0
    assert_close(after_next_batch, oracle.perplexity(labels, logits))


def test_a_new_metric_gives_zero():
    assert array(Perplexity().result()) == 0


def test_empty_lists_give_zero():
    result = Perplexity()([], [])

    assert array(result) == 0


def test_a_batch_of_weight_zero_gives_zero():
    labels, logits = batch()

    result = Perplexity(from_logits=True)(labels, logits, sample_weight=0)

    assert array(result) == 0


@only("torch")
@pytest.mark.parametrize("vocab_size", [11, 5000, 200_000])  # Each takes another eager route.
def test_the_metric_keeps_no_autograd_graph(vocab_size):
    labels, logit_values = batch(vocabulary=vocab_size)
    parameters = tensor(logit_values).requires_grad_()
    logits = parameters * 2
    weights = tensor(np.ones(3)).requires_grad_()
    metric = Perplexity(from_logits=True)

    result = metric(labels, logits, weights)

    (state,) = metric.variables
    assert not result.requires_grad
    assert state.value.grad_fn is None
