"""The stateless functions: `token_nll`, `perplexity` and `distribution_perplexity`."""

import math

import numpy as np
import pytest
from support import oracle
from support.helpers import array, assert_close, batch, compiled_modes, every_mode, run, softmax

from keras_perplexity import distribution_perplexity, perplexity, token_nll

# Rounding a probability to float32 moves its logarithm by this much, however small the loss is.
LOG_PROBABILITY_ATOL = 1e-7

every_die = pytest.mark.parametrize("sides", [1, 2, 6, 1000])


@every_mode
def test_token_nll_is_zero_where_the_label_is_masked(mode):
    labels, logits = batch()
    labels[0] = -100

    def step(labels, probabilities):
        return token_nll(labels, probabilities, mask_token_id=-100)

    losses = run(mode, step, labels, softmax(logits))

    expected = oracle.nll(labels, logits, scored=labels != -100)
    assert_close(losses, expected, atol=LOG_PROBABILITY_ATOL)


@every_mode
@pytest.mark.parametrize("axis", [None, -1, 0, (0, 1)], ids=str)
def test_perplexity_averages_along_the_given_axis(mode, axis):
    labels, logits = batch()
    sequence_weights = np.float32([2, 0, 1])

    def step(labels, logits, weights):
        return perplexity(labels, logits, weights, from_logits=True, mask_token_id=3, axis=axis)

    result = run(mode, step, labels, logits, sequence_weights)

    token_weights = np.where(labels == 3, 0, sequence_weights[:, None])
    expected = oracle.perplexity(labels, logits, token_weights, axis=axis)
    assert_close(result, expected)
    # The sequence of weight 0 has no perplexity, which shows only in a result for each sequence.
    is_per_sequence = axis == -1
    assert np.isnan(expected).any() == is_per_sequence


def test_perplexity_refuses_an_axis_that_the_labels_lack():
    labels, logits = batch()

    with pytest.raises(ValueError, match="`axis` must be an integer from -2 to 1"):
        perplexity(labels, logits, from_logits=True, axis=2)


@every_die
def test_a_fair_die_given_as_probabilities_has_the_perplexity_of_its_sides(sides):
    impossible_outcome = 0
    probabilities = [1 / sides] * sides + [impossible_outcome]

    assert_close(distribution_perplexity(probabilities), sides)


@every_die
def test_a_fair_die_given_as_counts_has_the_perplexity_of_its_sides(sides):
    counts = np.full(sides, 7, "uint8")

    assert_close(distribution_perplexity(counts), sides)


@every_die
def test_a_fair_die_given_as_logits_has_the_perplexity_of_its_sides(sides):
    impossible_outcome = -math.inf
    logits = [1e4] * sides + [impossible_outcome]

    assert_close(distribution_perplexity(logits, from_logits=True), sides)


@every_mode
@pytest.mark.parametrize("from_logits", [True, False], ids=["logits", "probabilities"])
@pytest.mark.parametrize("axis", [-1, 0])
def test_distribution_perplexity_is_two_to_the_entropy(mode, from_logits, axis):
    probabilities = np.random.default_rng(0).dirichlet(np.ones(9), size=(4, 5))
    # Neither form is normalized, because the function must do that itself.
    scores = np.log(probabilities) + 3 if from_logits else 5 * probabilities
    scores = np.moveaxis(scores, source=-1, destination=axis).astype("float32")

    def step(scores):
        return distribution_perplexity(scores, from_logits=from_logits, axis=axis)

    result = run(mode, step, scores)

    entropy_in_bits = -(probabilities * np.log2(probabilities)).sum(axis=-1)
    assert_close(result, 2**entropy_in_bits)


def test_a_distribution_with_a_negative_probability_is_refused():
    with pytest.raises(ValueError, match="from_logits=True"):
        distribution_perplexity([0.5, -0.5])


@compiled_modes
def test_a_distribution_with_a_negative_probability_gives_nan_in_a_compiled_step(mode):
    distributions = np.float32([[-1, -1], [1, 1]])

    def step(distributions):
        return distribution_perplexity(distributions)

    result = run(mode, step, distributions)

    assert_close(result, [math.nan, 2])


@pytest.mark.parametrize("distribution", [[], 0.5], ids=["empty", "scalar"])
def test_a_distribution_without_outcomes_is_refused(distribution):
    with pytest.raises(ValueError, match="axis of outcomes"):
        distribution_perplexity(distribution)


def test_a_distribution_that_cannot_be_normalized_gives_nan():
    result = distribution_perplexity([[0.0, 0.0], [math.nan, 1.0]])

    assert np.isnan(array(result)).all()
