"""The stateless functions."""

import math

import numpy as np
import pytest
from support import oracle
from support.helpers import array, assert_close, batch, compiled_modes, every_mode, run, softmax

from keras_perplexity import distribution_perplexity, perplexity, token_nll


@every_mode
def test_token_nll_is_zero_where_masked(mode):
    labels, logits = batch()
    labels[0] = -100
    result = run(mode, lambda y, p: token_nll(y, p, mask_token_id=-100), labels, softmax(logits))
    assert_close(result, oracle.nll(labels, logits, scored=labels >= 0), atol=1e-7)


@every_mode
@pytest.mark.parametrize("axis", [None, -1, 0, (0, 1)])
def test_perplexity_along_an_axis(mode, axis):
    labels, logits = batch()
    weights = np.float32([2, 0, 1])
    result = run(mode, lambda y, x, w: perplexity(y, x, w, True, 3, axis), labels, logits, weights)
    expected = oracle.perplexity(labels, logits, weights[:, None] * (labels != 3), axis=axis)
    assert np.isnan(expected).any() == (axis == -1)
    assert_close(result, expected)


def test_bad_axis():
    with pytest.raises(ValueError, match="`axis` must be an integer from -2 to 1"):
        perplexity(*batch(), from_logits=True, axis=2)


@pytest.mark.parametrize("sides", [1, 2, 6, 1000])
def test_a_fair_die(sides):
    assert_close(distribution_perplexity([1 / sides] * sides + [0]), sides)
    assert_close(distribution_perplexity(np.full(sides, 7, "uint8")), sides)
    assert_close(distribution_perplexity([1e4] * sides + [-math.inf], from_logits=True), sides)


@every_mode
@pytest.mark.parametrize("from_logits", [True, False])
@pytest.mark.parametrize("axis", [-1, 0])
def test_distribution_perplexity(mode, from_logits, axis):
    p = np.random.default_rng(0).dirichlet(np.ones(9), size=(4, 5))
    expected = 2 ** -(p * np.log2(p)).sum(-1)
    given = np.moveaxis(np.log(p) + 3 if from_logits else 5 * p, -1, axis).astype("float32")
    result = run(mode, lambda x: distribution_perplexity(x, from_logits, axis), given)
    assert_close(result, expected)


def test_what_is_not_a_distribution():
    with pytest.raises(ValueError, match="from_logits=True"):
        distribution_perplexity([0.5, -0.5])
    for empty in ([], 0.5):
        with pytest.raises(ValueError, match="axis of outcomes"):
            distribution_perplexity(empty)
    assert np.isnan(array(distribution_perplexity([[0.0, 0.0], [math.nan, 1.0]]))).all()


@compiled_modes
def test_a_negative_probability_in_a_trace_gives_nan(mode):
    result = run(mode, lambda p: distribution_perplexity(p), np.float32([[-1, -1], [1, 1]]))
    assert_close(result, [math.nan, 2])
