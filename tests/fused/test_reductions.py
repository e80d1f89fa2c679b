"""Each loss and Keras's accuracy give for `LazyLogits` what they give for the logits.

A loss that sums tells the pass its weights in advance. Were those wrong, so would the gradient be.
"""

import keras
import numpy as np
import pytest
from fused.common import head_inputs, taking_route
from support.helpers import BACKEND, array, assert_close, gradient, keras_loss, tensor

from keras_perplexity import LazyLogits, TokenCrossentropy
from keras_perplexity._keras.masks import attach_mask

IGNORED_ID = 2
# The two token axes are equal, so that a weight for each sequence also fits each position.
INPUTS = head_inputs(token_shape=(4, 4), vocab_size=7)
LABELS = INPUTS.labels
LABELS[0, :2] = IGNORED_ID
KERAS_MASK = np.arange(4) < np.array([[4], [1], [3], [2]])
TOKEN_WEIGHTS = np.resize(np.float32([0.5, 0, 1, 3, 2]), LABELS.shape)

REDUCTIONS = ["sum_over_batch_size", "mean_with_sample_weight", "sum", None]
WEIGHTS = {
    "none": None,
    "scalar": np.float32(2),
    "one axis": TOKEN_WEIGHTS[0],
    "column": TOKEN_WEIGHTS[:, :1],
    "tokens": TOKEN_WEIGHTS,
    "trailing axis": TOKEN_WEIGHTS[..., None],
}
every_shape_of_weights = pytest.mark.parametrize("weights", WEIGHTS.values(), ids=WEIGHTS.keys())

TOLERANCE = 1e-5


def lazy_logits(kernel, mask=KERAS_MASK):
    hidden = tensor(INPUTS.hidden)
    return LazyLogits(hidden if mask is None else attach_mask(hidden, tensor(mask)), kernel)


def plain_logits(kernel, mask=KERAS_MASK):
    logits = keras.ops.matmul(tensor(INPUTS.hidden), kernel)
    return logits if mask is None else attach_mask(logits, tensor(mask))


def assert_same_loss_and_gradient(loss, weights, mask=KERAS_MASK):
    def loss_of(make_logits, kernel):
        return loss(tensor(LABELS), make_logits(kernel, mask), weights)

    def kernel_gradient(make_logits):
        # The square gives each unreduced loss another share in the gradient.
        return gradient(
            "eager", lambda kernel: keras.ops.sum(loss_of(make_logits, kernel) ** 2), INPUTS.kernel
        )

    kernel = tensor(INPUTS.kernel)
    with taking_route("blocks"):
        expected = array(loss_of(plain_logits, kernel))
        assert_close(loss_of(lazy_logits, kernel), expected, rtol=TOLERANCE)
        if BACKEND != "numpy":
            expected = array(kernel_gradient(plain_logits))
            atol = TOLERANCE * np.abs(expected).max()
            assert_close(kernel_gradient(lazy_logits), expected, atol=atol)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("weights", [None, TOKEN_WEIGHTS], ids=["unweighted", "weighted"])
def test_the_keras_loss_with_each_reduction(reduction, weights):
    assert_same_loss_and_gradient(keras_loss(ignore_class=IGNORED_ID, reduction=reduction), weights)


@every_shape_of_weights
def test_the_keras_loss_without_masks_with_each_shape_of_weights(weights):
    loss = keras_loss(reduction="mean_with_sample_weight")

    assert_same_loss_and_gradient(loss, weights, mask=None)


def test_the_keras_loss_with_negative_weights():
    assert_same_loss_and_gradient(keras_loss(), TOKEN_WEIGHTS - 1)


@pytest.mark.skipif(
    "label_smoothing" not in keras_loss().get_config(), reason="This Keras has no such smoothing."
)
def test_the_keras_loss_with_label_smoothing():
    assert_same_loss_and_gradient(keras_loss(label_smoothing=0.3), TOKEN_WEIGHTS)


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_our_loss_with_each_reduction(reduction):
    assert_same_loss_and_gradient(TokenCrossentropy(IGNORED_ID, reduction), TOKEN_WEIGHTS)


def test_our_loss_with_a_weight_for_each_sequence():
    assert_same_loss_and_gradient(TokenCrossentropy(IGNORED_ID), WEIGHTS["one axis"])


def test_a_subclass_of_our_loss_that_changes_each_tokens_loss():
    class SquaredCrossentropy(TokenCrossentropy):
        def call(self, y_true, y_pred):
            return super().call(y_true, y_pred) ** 2

    assert_same_loss_and_gradient(SquaredCrossentropy(IGNORED_ID), TOKEN_WEIGHTS)


@pytest.mark.parametrize(
    ("weights", "mask"),
    [
        *(pytest.param(weights, None, id=name) for name, weights in WEIGHTS.items()),
        pytest.param(None, KERAS_MASK, id="masked"),
        pytest.param(TOKEN_WEIGHTS, KERAS_MASK, id="masked and weighted"),
    ],
)
def test_the_keras_accuracy(weights, mask):
    kernel = tensor(INPUTS.kernel)
    labels = array(plain_logits(kernel)).argmax(axis=-1)
    labels[1:, ::2] = LABELS[1:, ::2]
    labels[0, 0] = -100

    def accuracy_of(make_logits):
        metric = keras.metrics.SparseCategoricalAccuracy()
        return metric(tensor(labels), make_logits(kernel, mask), weights)

    assert_close(accuracy_of(lazy_logits), array(accuracy_of(plain_logits)))
