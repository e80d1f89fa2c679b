"""The integer sums of JAX's compiled code on a CPU, at the edges of their range."""

import math

import numpy as np
import pytest
from support import oracle
from support.helpers import array, assert_close, batch, framework, only, run, softmax

from keras_perplexity import token_nll
from keras_perplexity._kernels import routes as _routes

pytestmark = [only("jax"), pytest.mark.cpu]


@pytest.fixture(autouse=True)
def _at_any_size():
    with _routes.using("fixed_point"):
        yield


def losses(labels, scores, from_logits=True):
    return run("jit", lambda y, x: token_nll(y, x, from_logits), labels, scores)


@pytest.mark.parametrize("width", [1, 7, 8, 255, 2**16 - 1, 2**18, 2**21 + 5])
def test_flat_peaked_and_offset_rows(width):
    labels, noise = batch((8,), width)
    logits = np.float32([[0], [0], [0], [1], [1], [1], [1], [30]]) * noise
    logits += np.float32([[0], [0], [0], [0], [-1e4], [1e4], [0], [0]])
    # Many terms, each far below a float32's precision beside the largest.
    logits[[1, 2, 6], labels[[1, 2, 6]]] = 18, 27, 25
    result = losses(labels, logits)
    assert_close(result, oracle.nll(labels, logits), rtol=2e-7, atol=3e-7)
    assert (array(result) >= 0).all()


def test_float64_keeps_its_precision():
    labels, logits = batch((5,), 50_257)
    with framework.enable_x64():
        result = losses(labels, np.float64(logits))
    assert_close(result, oracle.nll(labels, logits), rtol=1e-14)


def test_probabilities_of_any_scale():
    labels, logits = batch((4,), 1001)
    scores = softmax(logits) * np.float32([[1e-20], [1], [1e20], [1e38]])
    scores[3, 5] = 2e38
    assert_close(losses(labels, scores, False), oracle.nll(labels, scores, False), atol=2e-5)


@pytest.mark.parametrize("column", [1, 500, 1000])
def test_values_that_no_integer_holds(column):
    scores, labels = np.ones((6, 1001), "float32"), np.zeros(6, "int32")
    scores[:, column] = [np.inf, np.nan, -np.nan, -np.inf, -1e-9, -0.0]
    nan, log = math.nan, math.log
    logits = [nan, nan, nan, log(1000), log(1000 + 1 / math.e), log(1000 + 1 / math.e)]
    assert_close(losses(labels, scores), logits)
    assert_close(losses(labels, scores, False), [math.inf, nan, nan, nan, nan, log(1000)])


@pytest.mark.parametrize("size", [1e2, 1e5, 1e9])
def test_both_passes_see_the_same_rounding_of_a_product(size):
    labels, noise = batch((16,), 1001)
    logits = np.float32(size) + noise
    result = run("jit", lambda y, x: token_nll(y, x * 1.3, True), labels, logits)
    assert_close(result, oracle.nll(labels, logits * np.float32(1.3)))
