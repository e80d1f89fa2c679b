"""The value of `TokenCrossentropy`, its options and its subclasses.

Its gradients are in test_loss_gradients.py.
"""

import keras
import numpy as np
import pytest
from support import oracle
from support.helpers import (
    array,
    assert_close,
    batch,
    every_mode,
    gradient,
    language_model,
    only,
    padded_text,
    run,
    tensor,
    trains,
)

from keras_perplexity import TokenCrossentropy
from keras_perplexity._keras.masks import attach_mask

MASK_ID = -100
REDUCTIONS = ["sum_over_batch_size", "mean", "mean_with_sample_weight", "sum", "none", None]

# Keras's loss is computed in float32 too, so a loss near 0 differs by the rounding of both.
KERAS_LOSS_ATOL = 1e-6
# The gradient subtracts 1 from a float32 probability, which magnifies its rounding error.
GRADIENT_RTOL = 1e-5


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("mask_token_id", [None, 3], ids=["no mask id", "mask id"])
@pytest.mark.parametrize("mask_zero", [False, True], ids=["no Keras mask", "Keras mask"])
@pytest.mark.parametrize("weighted", [False, True], ids=["unweighted", "weighted"])
def test_the_value_is_that_of_the_keras_loss(reduction, mask_token_id, mask_zero, weighted):
    inputs, labels = padded_text()
    logits = language_model(mask_zero=mask_zero)(inputs)
    weights = None
    if weighted:
        weights = np.float32(labels % 4) / 2
    loss = TokenCrossentropy(mask_token_id=mask_token_id, reduction=reduction)
    keras_loss = keras.losses.SparseCategoricalCrossentropy(
        from_logits=True, ignore_class=mask_token_id, reduction=reduction
    )

    value = loss(labels, logits, weights)

    expected = array(keras_loss(labels, logits, weights))
    assert_close(value, expected, atol=KERAS_LOSS_ATOL)


def test_mean_with_sample_weight_counts_a_sequences_weight_for_each_token():
    labels, logits = batch()
    sequence_weights = np.float32([[1], [2], [5]])
    loss = TokenCrossentropy(reduction="mean_with_sample_weight")

    value = loss(labels, logits, sequence_weights)

    assert_close(value, np.log(oracle.perplexity(labels, logits, sequence_weights)))


@every_mode
@pytest.mark.parametrize("reduction", ["mean", "mean_with_sample_weight"])
def test_a_batch_of_only_padding_has_a_loss_of_zero(mode, reduction):
    _, logits = batch(shape=(3, 5))
    padding = np.zeros((3, 5), "int32")
    loss = TokenCrossentropy(mask_token_id=0, reduction=reduction)

    def step(labels, logits):
        return loss(labels, logits)

    value = run(mode, step, padding, logits)

    assert array(value) == 0


def test_call_gives_each_tokens_loss():
    labels, logits = batch()

    losses = TokenCrossentropy().call(labels, logits)

    assert_close(losses, oracle.nll(labels, logits))


def test_from_logits_may_be_stated_as_true():
    labels, logits = batch()

    value = TokenCrossentropy(from_logits=True)(labels, logits)

    assert_close(value, oracle.nll(labels, logits).mean())


def test_from_logits_false_is_refused():
    with pytest.raises(ValueError, match="only logits"):
        TokenCrossentropy(from_logits=False)


@pytest.mark.keras
def test_serialization_keeps_the_options_and_the_value():
    labels, logits = batch()
    loss = TokenCrossentropy(
        mask_token_id=[0, MASK_ID], reduction="sum", name="mine", dtype="bfloat16"
    )

    restored = keras.losses.deserialize(keras.losses.serialize(loss))

    assert restored.mask_token_id == (0, MASK_ID)
    assert restored.reduction == "sum"
    assert restored.name == "mine"
    expected = oracle.nll(labels, logits, scored=labels != 0).sum()
    assert_close(restored(labels, logits), expected)


class SquaredLoss(TokenCrossentropy):
    """A user's subclass that changes each token's loss."""

    def call(self, y_true, y_pred):
        return keras.ops.square(super().call(y_true, y_pred))


class ShiftedLoss(TokenCrossentropy):
    """A user's subclass that returns fewer losses than there are labels."""

    def call(self, y_true, y_pred):
        return super().call(y_true[:, 1:], y_pred[:, :-1])


def partly_masked_batch():
    labels, logits = batch()
    labels[0, 2:] = MASK_ID
    return labels, logits


@every_mode
def test_the_losses_of_a_subclass_are_masked_weighted_and_averaged(mode):
    labels, logits = partly_masked_batch()
    sequence_weights = np.float32([2, 0.5, 1])
    loss = SquaredLoss(mask_token_id=MASK_ID)

    def step(labels, logits, weights):
        return loss(labels, logits, weights)

    value = run(mode, step, labels, logits, sequence_weights)

    scored = labels != MASK_ID
    squared_losses = oracle.nll(labels, logits, scored=scored) ** 2
    total = (sequence_weights[:, None] * squared_losses).sum()
    assert_close(value, total / np.count_nonzero(scored))


@trains
@every_mode
def test_the_gradient_passes_through_the_call_of_a_subclass(mode):
    labels, logits = partly_masked_batch()
    loss = SquaredLoss(mask_token_id=MASK_ID)

    def objective(logits, labels):
        return loss(labels, logits)

    logits_grad = gradient(mode, objective, logits, labels)

    # By the chain rule, squaring multiplies each token's gradient by twice its loss.
    scored = labels != MASK_ID
    losses = oracle.nll(labels, logits, scored=scored)
    token_weights = 2 * losses / np.count_nonzero(scored)
    assert_close(logits_grad, oracle.gradient(labels, logits, token_weights), rtol=GRADIENT_RTOL)


def test_a_subclass_may_change_the_shape_of_the_losses():
    labels, logits = partly_masked_batch()

    value = ShiftedLoss(mask_token_id=MASK_ID)(labels, logits)

    next_labels = labels[:, 1:]
    expected = oracle.perplexity(next_labels, logits[:, :-1], weights=next_labels != MASK_ID)
    assert_close(value, np.log(expected))


def test_a_subclass_does_not_get_a_wide_label_narrowed_into_a_valid_one():
    labels, logits = batch()
    labels[0, 0] = 2**32 + 1

    with pytest.raises(ValueError, match="not a whole number from 0"):
        SquaredLoss()(labels, logits)


@trains
def test_the_call_of_a_subclass_sees_the_mask_of_16_bit_logits():
    ids = np.array([[1, 2, 0]])
    labels_with_masked_padding = np.array([[3, 4, -100]])
    logits = keras.layers.Embedding(3, 11, mask_zero=True, dtype="bfloat16")(ids)

    result = SquaredLoss(reduction="sum")(labels_with_masked_padding, logits)

    losses = oracle.nll(labels_with_masked_padding, array(logits), scored=ids != 0)
    assert_close(result, (losses**2).sum())


@only("jax")
@pytest.mark.needs("torch")
def test_a_torch_gradient_is_not_lost_silently_on_another_backend():
    import torch

    logits = torch.zeros(1, 2, requires_grad=True)

    with pytest.raises(ValueError, match="KERAS_BACKEND=torch"):
        TokenCrossentropy()([0], logits)
    assert_close(TokenCrossentropy()([0], logits.detach()), np.log(2))


def test_a_mask_that_a_subclass_attaches_to_its_losses_applies():
    class FirstTokensOnly(TokenCrossentropy):
        def call(self, y_true, y_pred):
            losses = super().call(y_true, y_pred) * 1
            return attach_mask(losses, tensor(is_first))

    labels, logits = batch()
    is_first = np.broadcast_to(np.arange(labels.shape[1]) == 0, labels.shape).copy()

    loss = FirstTokensOnly()(labels, logits)

    assert_close(loss, oracle.nll(labels, logits)[is_first].mean())
