"""A wrong `from_logits` is noticed, in both directions, and sound logits are never refused."""

from typing import NamedTuple

import keras
import numpy as np
import pytest
from support import oracle
from support.helpers import (
    array,
    assert_close,
    batch,
    compiled_modes,
    every_mode,
    only,
    run,
    softmax,
    tensor,
    trains,
    update,
)

from keras_perplexity import Perplexity, TokenCrossentropy, token_nll


class Batch(NamedTuple):
    labels: np.ndarray
    probabilities: np.ndarray
    weights: np.ndarray


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(("float32", 8), id="8 float32"),
        pytest.param(("float32", 50_257), id="50257 float32"),
        pytest.param(("bfloat16", 300), id="300 bfloat16"),
        pytest.param(("float16", 32_000), id="32000 float16"),
    ],
)
def softmax_batch(request):
    """A batch whose scored rows, of which the first is at (0, 1), hold probabilities."""
    dtype, vocab_size = request.param
    labels, logits = batch(shape=(2, 3), vocabulary=vocab_size)
    probabilities = softmax(logits).astype(dtype)
    weights = np.float32([[0, 1, 1], [1, 1, 0]])
    # The rows that are not scored look like logits, which must not hide the mistake.
    probabilities[weights == 0] = -1
    return Batch(labels=labels, probabilities=probabilities, weights=weights)


def test_logits_passed_as_probabilities_are_refused():
    labels, logits = batch()

    with pytest.raises(ValueError, match="from_logits=True"):
        Perplexity()(labels, logits)


@trains
def test_the_output_of_a_keras_softmax_passed_as_logits_is_refused():
    labels, logits = batch()
    probabilities = keras.activations.softmax(tensor(logits))

    with pytest.raises(ValueError, match="softmax"):
        Perplexity(from_logits=True)(labels, probabilities)


@pytest.mark.parametrize("scorer_class", [Perplexity, TokenCrossentropy])
@pytest.mark.parametrize("convert", [np.asarray, tensor], ids=["array", "tensor"])
def test_probabilities_passed_as_logits_are_refused(softmax_batch, scorer_class, convert):
    scorer = scorer_class(from_logits=True)
    probabilities = convert(softmax_batch.probabilities)

    with pytest.raises(ValueError, match=r"holds probabilities.*position \(0, 1\)"):
        scorer(softmax_batch.labels, probabilities, softmax_batch.weights)


@compiled_modes
def test_probabilities_passed_as_logits_make_a_compiled_loss_nan(mode, softmax_batch):
    loss = TokenCrossentropy()

    def step(labels, probabilities, weights):
        return loss(labels, probabilities, weights)

    value = run(mode, step, *softmax_batch)

    assert np.isnan(array(value))


@compiled_modes
def test_probabilities_passed_as_logits_make_a_compiled_metric_nan_and_warn(mode, softmax_batch):
    metric = Perplexity(from_logits=True)

    update(mode, metric, *softmax_batch)
    with pytest.warns(UserWarning, match="holds probabilities"):
        result = metric.result()

    assert np.isnan(array(result))


def logits_that_resemble_probabilities():
    rng = np.random.default_rng(0)
    return [
        pytest.param(np.zeros((2, 10)), id="zeros"),
        pytest.param(np.eye(10)[:2], id="one-hot"),
        pytest.param(np.full((2, 10), 0.1), id="constant that sums to 1"),
        pytest.param([[0.1, 0.2, 0.3, 0.4]], id="short row that sums to 1"),
        pytest.param(rng.random((2, 8)), id="between 0 and 1"),
        pytest.param(rng.random((1, 500)) / 250, id="long row that sums to about 1"),
    ]


@every_mode
@pytest.mark.parametrize("values", logits_that_resemble_probabilities())
def test_logits_that_resemble_probabilities_are_scored(mode, values):
    logits = np.float32(values)
    labels = np.ones(len(logits), "int32")

    def step(labels, logits):
        return token_nll(labels, logits, from_logits=True)

    losses = run(mode, step, labels, logits)

    assert_close(losses, oracle.nll(labels, logits))


@only("numpy")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_uniform_noise_is_never_taken_for_probabilities(dtype):
    rng = np.random.default_rng(0)
    for vocab_size in rng.integers(1, 14, size=2000):
        logits = rng.random((1, vocab_size)).astype(dtype)

        loss = token_nll([0], logits, from_logits=True)

        assert np.isfinite(loss)
