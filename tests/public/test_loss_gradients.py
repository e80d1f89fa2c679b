"""The gradients of `TokenCrossentropy` and `token_nll`, against their formulas in float64."""

import keras
import numpy as np
import pytest
from support import oracle
from support.helpers import (
    BACKEND,
    array,
    assert_close,
    batch,
    every_mode,
    framework,
    grad,
    gradient,
    only,
    softmax,
    tensor,
    trains,
)

from keras_perplexity import TokenCrossentropy, token_nll

pytestmark = trains

MASK_ID = -100

# The gradient subtracts 1 from a float32 probability, which magnifies its rounding error.
GRADIENT_RTOL = 1e-5
# A gradient has the dtype of its logits, so it is rounded to 11 bits or to 8 bits.
FLOAT16_RTOL = 1e-3
BFLOAT16_RTOL = 4e-3
# This is the smallest positive float16. Smaller entries of a gradient underflow.
UNDERFLOW_ATOL = 6e-8
# Where terms of about 1 nearly cancel, their float32 rounding errors remain.
CANCELLATION_ATOL = 1e-6


def summed_loss_of(labels):
    """Return the sum of the tokens' losses as a function of the logits alone."""

    def summed_loss(logits):
        return TokenCrossentropy(reduction="sum")(labels, logits)

    return summed_loss


@every_mode
@pytest.mark.parametrize(
    ("dtype", "shape", "vocab_size", "rtol"),
    [
        pytest.param("float32", (3, 5), 11, GRADIENT_RTOL, id="float32"),
        pytest.param("float16", (3, 5), 11, FLOAT16_RTOL, id="float16"),
        pytest.param("bfloat16", (3, 17), 50_257, BFLOAT16_RTOL, id="large bfloat16"),
    ],
)
def test_the_gradient_is_right_where_scored_and_exactly_zero_elsewhere(
    mode, dtype, shape, vocab_size, rtol
):
    labels, logits = batch(shape, vocabulary=vocab_size)
    weights = np.random.default_rng(0).uniform(0.5, 2, shape).astype("float32")
    # The first sequence has masked labels, whose logits are not finite.
    labels[0, :3] = MASK_ID
    logits[0, 0] = np.nan
    logits[0, 1, 0] = np.inf
    logits[0, 2] = -np.inf
    # The second has weights of 0, which hide a bad label and NaN logits.
    weights[1, :2] = 0
    labels[1, 0] = 10**6
    logits[1, 1] = np.nan
    # The third has a scored row that rules out a token other than its label.
    other_token = labels[2, 0] - 1
    logits[2, 0, other_token] = -np.inf
    logits = logits.astype(dtype)
    loss = TokenCrossentropy(mask_token_id=MASK_ID)

    def objective(logits, labels, weights):
        return loss(labels, logits, weights)

    logits_grad = gradient(mode, objective, logits, labels, weights)

    is_unmasked = labels != MASK_ID
    token_weights = np.where(is_unmasked, weights, 0) / is_unmasked.sum()
    expected = oracle.gradient(labels, logits, token_weights)
    assert keras.backend.standardize_dtype(logits_grad.dtype) == dtype
    assert_close(logits_grad, expected, rtol=rtol, atol=UNDERFLOW_ATOL)
    unscored_rows = array(logits_grad)[token_weights == 0]
    assert (unscored_rows == 0).all()


@every_mode
@pytest.mark.parametrize("label_logit", [-59, -80, -1e9, -np.inf])
def test_a_very_unlikely_label_of_tiny_weight_has_the_right_gradient(mode, label_logit):
    tiny_weight = 1e-25
    # An entry that is 1e-8 of the weight is below the precision of float32.
    negligible = 1e-33
    labels = [0, 1]
    logits = np.float32([[label_logit, 0, 0.5], [1, 2, 3]])
    loss = TokenCrossentropy(reduction="sum")

    def objective(logits, labels):
        return tiny_weight * loss(labels, logits)

    logits_grad = gradient(mode, objective, logits, labels)

    expected = oracle.gradient(labels, logits, weights=tiny_weight)
    assert_close(logits_grad, expected, rtol=GRADIENT_RTOL, atol=negligible)


def test_a_large_offset_of_the_logits_does_not_spoil_the_gradient():
    labels, logits = batch()
    logits += np.float32(1e6)

    logits_grad = gradient("eager", summed_loss_of(labels), logits)

    assert_close(logits_grad, oracle.gradient(labels, logits, weights=1), rtol=GRADIENT_RTOL)


@every_mode
def test_the_gradient_for_probabilities_includes_their_normalization(mode):
    labels, logits = batch(vocabulary=11)
    row_sum = 2
    probabilities = row_sum * softmax(logits)

    def objective(probabilities, labels):
        losses = token_nll(labels, probabilities)
        if BACKEND == "torch":
            # PyTorch's own sum keeps `torch.compile` out of Keras's code.
            return framework.sum(losses)
        return keras.ops.sum(losses)

    probabilities_grad = gradient(mode, objective, probabilities, labels)

    # A token's loss is log(row_sum) - log(probabilities[label]).
    one_hot = np.eye(11)[labels]
    expected = 1 / row_sum - one_hot / probabilities
    assert_close(probabilities_grad, expected, rtol=GRADIENT_RTOL, atol=CANCELLATION_ATOL)


def test_the_second_derivative_is_that_of_log_sum_exp():
    labels, logits = batch()
    _, direction = batch(seed=1)
    first_derivative = grad(summed_loss_of(labels))

    def directional_derivative(logits):
        return keras.ops.sum(first_derivative(logits) * tensor(direction))

    hessian_times_direction = grad(directional_derivative)(tensor(logits))

    probabilities = softmax(logits.astype("float64"))
    mean_direction = (probabilities * direction).sum(axis=-1, keepdims=True)
    expected = probabilities * (direction - mean_direction)
    assert_close(hessian_times_direction, expected, atol=CANCELLATION_ATOL)


def test_the_gradient_for_a_weight_is_its_tokens_loss():
    labels, logits = batch()
    weights = tensor(np.ones(labels.shape, "float32"))
    loss = TokenCrossentropy(reduction="sum")

    def objective(weights):
        return loss(labels, logits, weights)

    weights_grad = grad(objective)(weights)

    assert_close(weights_grad, oracle.nll(labels, logits))


@only("jax")
def test_the_gradient_needs_no_implicit_rank_promotion():
    labels, logits = batch()

    with framework.numpy_rank_promotion("raise"):
        logits_grad = gradient("eager", summed_loss_of(labels), logits)

    assert_close(logits_grad, oracle.gradient(labels, logits, weights=1), rtol=GRADIENT_RTOL)
