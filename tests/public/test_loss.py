"""`TokenCrossentropy`: values against Keras's loss, gradients against float64."""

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
    language_model,
    only,
    padded_text,
    run,
    softmax,
    tensor,
    trains,
)

from keras_perplexity import TokenCrossentropy, token_nll

REDUCTIONS = ["sum_over_batch_size", "mean", "mean_with_sample_weight", "sum", "none", None]


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("ignored", [None, 3])
@pytest.mark.parametrize("mask_zero", [False, True])
@pytest.mark.parametrize("weighted", [False, True])
def test_value_is_that_of_keras(reduction, ignored, mask_zero, weighted):
    x, y = padded_text()
    logits = language_model(mask_zero=mask_zero)(x)
    weights = np.float32(y % 4) / 2 if weighted else None
    theirs = keras.losses.SparseCategoricalCrossentropy(True, ignored, reduction)
    ours = TokenCrossentropy(ignored, reduction)
    assert_close(ours(y, logits, weights), array(theirs(y, logits, weights)), atol=1e-6)


def test_mean_with_sample_weight_counts_a_sequences_weight_for_each_token():
    labels, logits = batch()
    weights = np.float32([[1], [2], [5]])
    loss = TokenCrossentropy(reduction="mean_with_sample_weight")(labels, logits, weights)
    assert_close(loss, np.log(oracle.perplexity(labels, logits, weights)))


@trains
@every_mode
@pytest.mark.parametrize(
    ("dtype", "shape", "rtol"),
    [
        ("float32", (3, 5, 11), 1e-5),
        ("float16", (3, 5, 11), 1e-3),
        ("bfloat16", (3, 17, 50_257), 4e-3),
    ],
)
def test_gradient_and_exact_zeros_under_masks(mode, dtype, shape, rtol):
    labels, logits = batch(shape[:-1], shape[-1])
    weights = np.random.default_rng(0).uniform(0.5, 2, labels.shape).astype("float32")
    labels[0, :3], weights[1, :2], labels[1, 0] = -100, 0, 10**6
    logits[0, 0], logits[0, 1, 0], logits[0, 2], logits[1, 1] = np.nan, np.inf, -np.inf, np.nan
    logits[2, 0, labels[2, 0] - 1] = -np.inf
    logits = logits.astype(dtype)
    loss = TokenCrossentropy(-100)
    result = gradient(mode, lambda x, y, w: loss(y, x, w), logits, labels, weights)
    assert keras.backend.standardize_dtype(result.dtype) == dtype
    effective = weights * (labels != -100) / (labels != -100).sum()
    assert_close(result, oracle.gradient(labels, logits, effective), rtol, atol=6e-8)
    assert (array(result)[effective == 0] == 0).all()


@trains
@every_mode
@pytest.mark.parametrize("own", [-59, -80, -1e9, -np.inf])
def test_gradient_of_a_hopeless_token_of_tiny_weight(mode, own):
    logits = np.float32([[own, 0, 0.5], [1, 2, 3]])
    loss = TokenCrossentropy(reduction="sum")
    result = gradient(mode, lambda x, y: 1e-25 * loss(y, x), logits, [0, 1])
    assert_close(result, oracle.gradient([0, 1], logits, 1e-25), rtol=1e-5, atol=1e-33)


@trains
def test_gradient_of_logits_with_a_large_offset():
    labels, logits = batch()
    logits += np.float32(1e6)
    result = gradient("eager", lambda x: TokenCrossentropy(reduction="sum")(labels, x), logits)
    assert_close(result, oracle.gradient(labels, logits, 1), rtol=1e-5)


@trains
@every_mode
def test_gradient_of_probabilities(mode):
    labels, logits = batch()
    p = 2 * softmax(logits)
    total = framework.sum if BACKEND == "torch" else keras.ops.sum
    result = gradient(mode, lambda p, y: total(token_nll(y, p)), p, labels)
    assert_close(result, 0.5 - np.eye(11)[labels] / p, rtol=1e-5, atol=1e-6)


@trains
def test_second_derivatives():
    labels, logits = batch()
    direction = batch(seed=1)[1]
    first = grad(lambda x: TokenCrossentropy(reduction="sum")(labels, x))
    second = grad(lambda x: keras.ops.sum(first(x) * tensor(direction)))(tensor(logits))
    p = softmax(logits.astype("float64"))
    assert_close(second, p * (direction - (p * direction).sum(-1, keepdims=True)), atol=1e-6)


@trains
def test_gradient_reaches_the_weights():
    labels, logits = batch()
    loss = TokenCrossentropy(reduction="sum")
    result = grad(lambda w: loss(labels, logits, w))(tensor(np.ones((3, 5), "float32")))
    assert_close(result, oracle.nll(labels, logits))


@every_mode
@pytest.mark.parametrize("reduction", ["mean", "mean_with_sample_weight"])
def test_nothing_scored_gives_zero(mode, reduction):
    loss = TokenCrossentropy(0, reduction)
    assert array(run(mode, lambda y, x: loss(y, x), np.zeros((3, 5), "int32"), batch()[1])) == 0


def test_call_gives_each_tokens_loss():
    assert_close(TokenCrossentropy().call(*batch()), oracle.nll(*batch()))


class Squared(TokenCrossentropy):
    def call(self, y_true, y_pred):
        return keras.ops.square(super().call(y_true, y_pred))


class Shifted(TokenCrossentropy):
    def call(self, y_true, y_pred):
        return super().call(y_true[:, 1:], y_pred[:, :-1])


@every_mode
def test_a_subclass_overrides_call(mode):
    labels, logits = batch()
    labels[0, 2:], weights = -100, np.float32([2, 0.5, 1])
    losses = oracle.nll(labels, logits, scored=labels >= 0)
    loss, count = Squared(-100), (labels >= 0).sum()
    value = run(mode, lambda *args: loss(*args), labels, logits, weights)
    assert_close(value, (weights[:, None] * losses**2).sum() / count)
    if BACKEND != "numpy":
        result = gradient(mode, lambda x, y: loss(y, x), logits, labels)
        assert_close(result, oracle.gradient(labels, logits, 2 * losses / count), rtol=1e-5)


def test_a_subclass_may_change_the_shape():
    labels, logits = batch()
    labels[0, 2:] = -100
    expected = oracle.perplexity(labels[:, 1:], logits[:, :-1], labels[:, 1:] >= 0)
    assert_close(Shifted(-100)(labels, logits), np.log(expected))


def test_from_logits_may_be_stated():
    assert_close(TokenCrossentropy(from_logits=True)(*batch()), oracle.nll(*batch()).mean())
    with pytest.raises(ValueError, match="only logits"):
        TokenCrossentropy(from_logits=False)


@only("jax")
def test_gradient_without_rank_promotion():
    labels, logits = batch()
    with framework.numpy_rank_promotion("raise"):
        result = grad(lambda x: TokenCrossentropy(reduction="sum")(labels, x))(tensor(logits))
    assert_close(result, oracle.gradient(labels, logits, 1), rtol=1e-5)


@pytest.mark.keras
def test_config_round_trip():
    loss = TokenCrossentropy([0, -100], "sum", name="mine", dtype="bfloat16")
    twin = keras.losses.deserialize(keras.losses.serialize(loss))
    assert (twin.mask_token_id, twin.reduction, twin.name) == ((0, -100), "sum", "mine")
    labels, logits = batch()
    assert_close(twin(labels, logits), oracle.nll(labels, logits, scored=labels != 0).sum())
