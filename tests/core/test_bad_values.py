"""Bad input never gives a plausible number."""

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
    framework,
    only,
    run,
    softmax,
    tensor,
    trains,
    update,
)

from keras_perplexity import Perplexity, TokenCrossentropy, token_nll

LABELS, LOGITS = batch()
P = softmax(LOGITS)
ONES = np.ones(LABELS.shape, "float32")


def changed(x, value, dtype=None):
    x = x.astype(dtype or x.dtype)
    x[(1, 2, 7)[: x.ndim]] = value
    return x


SHAPES = {
    "one-hot": (np.eye(11)[LABELS], P),
    "swapped": (P, LABELS),
    r"shift both": (LABELS[:, 1:], P),
    "one id for each row": (LABELS.T, P),
    r"one id for each row.*\(3, 5\)": (LABELS.ravel(), P),
    "not token ids": (LABELS, LABELS),
    "lacks its vocabulary axis": (LABELS, ONES),
    "integers or whole floats": (LABELS > 3, P),
    r"sample_weight.*\(5,\)": (LABELS, P, ONES[0]),
    r"sample_weight.*\(3, 4\)": (LABELS, P, ONES[:, 1:]),
    r"sample_weight.*\(3, 5, 11\)": (LABELS, P, P),
    "masked array": (np.ma.masked_less(LABELS, 3), P),
    "pad them": ([[1, 2], [3]], P),
    "Expected numbers in `y_true`": ([["a"] * 5] * 3, P),
    "Expected numbers in `y_pred`": (LABELS, {"logits": P}),
}


@pytest.mark.parametrize("message", SHAPES)
def test_wrong_shapes_and_types_raise(message):
    with pytest.raises(ValueError, match=message):
        Perplexity().update_state(*SHAPES[message])


@compiled_modes
@pytest.mark.parametrize("labels", [LABELS[:, 1:], LABELS.T, LABELS[:1], LABELS[:, :1]])
def test_wrong_shapes_raise_in_a_compiled_step(mode, labels):
    with pytest.raises(Exception, match="y_true"):
        update(mode, Perplexity(), labels, P)


VALUES = {
    "negative label": ("y_true", changed(LABELS, -100), P, ONES),
    "label past the end": ("y_true", changed(LABELS, 11), P, ONES),
    "fractional label": ("y_true", changed(LABELS, 2.5, "float32"), P, ONES),
    "NaN label": ("y_true", changed(LABELS, np.nan, "float32"), P, ONES),
    "negative weight": ("sample_weight", LABELS, P, changed(ONES, -1)),
    "NaN weight": ("sample_weight", LABELS, P, changed(ONES, np.nan)),
    "infinite weight": ("sample_weight", LABELS, P, changed(ONES, np.inf)),
    "negative probability": ("from_logits=True", LABELS, changed(P, -1e-9), ONES),
}


@pytest.mark.parametrize("case", VALUES)
@pytest.mark.parametrize("form", [np.asarray, tensor])
def test_wrong_values_raise_and_keep_the_state(case, form):
    cause, *arrays = VALUES[case]
    metric = Perplexity()
    before = array(metric(LABELS, P))
    with pytest.raises(ValueError, match=rf"{cause}.*at position \(1, 2\)"):
        metric.update_state(*map(form, arrays))
    assert array(metric.result()) == before


@compiled_modes
@pytest.mark.parametrize("case", VALUES)
def test_wrong_values_in_a_compiled_step_give_nan_until_reset(mode, case):
    cause, *arrays = VALUES[case]
    metric = update(mode, Perplexity(), *arrays)
    metric.update_state(LABELS, P)
    with pytest.warns(UserWarning, match=cause):
        assert np.isnan(array(metric.result()))
    metric.reset_state()
    assert_close(metric(LABELS, P), oracle.perplexity(LABELS, LOGITS))


@pytest.mark.parametrize(
    ("value", "dtype"),
    [(2**32 + 3, "int64"), (2**32 - 100, "uint32"), (2**64 - 100, "uint64"), (3 + 1e-9, "float64")],
)
def test_wide_labels_do_not_wrap_or_round(value, dtype):
    with pytest.raises(ValueError, match="y_true"):
        Perplexity(mask_token_id=-100)(changed(LABELS, value, dtype), tensor(P))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_labels_that_their_dtype_has_rounded_are_refused(dtype):
    logits = np.zeros((1, 4000), "float32")
    assert_close(Perplexity(True)(tensor(np.array([255], dtype)), logits), 4000)
    with pytest.raises(ValueError, match="too large to be exact"):
        Perplexity(True)(tensor(np.array([3001], dtype)), logits)


def test_logits_as_probabilities_are_refused():
    with pytest.raises(ValueError, match="from_logits=True"):
        Perplexity()(LABELS, LOGITS)


@trains
def test_a_softmax_output_as_logits_is_refused():
    with pytest.raises(ValueError, match="softmax"):
        Perplexity(True)(LABELS, keras.activations.softmax(tensor(LOGITS)))


@every_mode
@pytest.mark.parametrize(
    ("dtype", "width"),
    [("float32", 8), ("float32", 50_257), ("bfloat16", 300), ("float16", 32_000)],
)
def test_probabilities_as_logits_are_refused(mode, dtype, width):
    labels, logits = batch((2, 3), width)
    p, weights = softmax(logits).astype(dtype), np.float32([[0, 1, 1], [1, 1, 0]])
    p[weights == 0] = -1  # Only scored rows tell.
    loss = TokenCrossentropy()
    if mode == "eager":
        for function in (Perplexity(True), loss):
            for scores in (p, tensor(p)):
                with pytest.raises(ValueError, match=r"holds probabilities.*position \(0, 1\)"):
                    function(labels, scores, weights)
        return
    assert np.isnan(array(run(mode, lambda *args: loss(*args), labels, p, weights)))
    with pytest.warns(UserWarning, match="holds probabilities"):
        assert np.isnan(array(update(mode, Perplexity(True), labels, p, weights).result()))


@every_mode
def test_logits_that_look_like_probabilities_are_not_refused(mode):
    rng = np.random.default_rng(0)
    cases = [np.zeros((2, 10)), np.eye(10)[:2], np.full((2, 10), 0.1), [[0.1, 0.2, 0.3, 0.4]]]
    for logits in map(np.float32, [*cases, rng.random((2, 8)), rng.random((1, 500)) / 250]):
        labels = np.ones(len(logits), "int32")
        losses = run(mode, lambda y, x: token_nll(y, x, True), labels, logits)
        assert_close(losses, oracle.nll(labels, logits))


@only("numpy")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_uniform_noise_is_never_taken_for_probabilities(dtype):
    rng = np.random.default_rng(0)
    for width in rng.integers(1, 14, size=2000):
        assert np.isfinite(token_nll([0], rng.random((1, width)).astype(dtype), True))


def test_warnings_point_at_the_callers_line():
    metric = Perplexity()
    metric.variables[0].assign(np.ones((2, 5)))
    with pytest.warns(UserWarning, match="NaN until") as caught:
        metric(LABELS, P)
    assert [warning.filename for warning in caught] == [__file__]


@every_mode
@pytest.mark.parametrize("from_logits", [True, False])
def test_a_diverged_model_gives_nan_quietly(mode, from_logits):
    metric = update(mode, Perplexity(from_logits), LABELS, changed(2 * P, np.nan))
    assert np.isnan(array(metric.result()))


def test_weights_whose_sum_overflows_give_nan():
    assert np.isnan(array(Perplexity()([0] * 4, [[0.9, 0.1]] * 4, 1e38)))


@every_mode
@pytest.mark.parametrize("function", [token_nll, TokenCrossentropy(reduction=None)])
def test_the_loss_and_the_functions_share_the_rules(mode, function):
    arrays = changed(LABELS, 11), 2 * P
    if mode == "eager":
        with pytest.raises(ValueError, match="Received: 11 at position"):
            run(mode, function, *arrays)
    else:
        losses = array(run(mode, lambda y, p: function(y, p), *arrays))
        assert np.argwhere(np.isnan(losses)).tolist() == [[1, 2]]


@pytest.mark.parametrize("ids", [1.5, "0", True, [0, None], 2**40, [[1]]])
def test_bad_mask_token_id(ids):
    with pytest.raises(ValueError, match="mask_token_id"):
        Perplexity(mask_token_id=ids)


def test_bad_dtype():
    with pytest.raises(ValueError, match="floating point"):
        Perplexity(dtype="int32")


@only("tensorflow")
def test_ragged_tensors_are_not_padded_silently():
    with pytest.raises(ValueError, match="RaggedTensor"):
        Perplexity()(framework.ragged.constant([[1, 2], [3]]), P[:2, :2])


@only("tensorflow")
@pytest.mark.parametrize("labels", [LABELS.T, LABELS[:1]])
def test_unknown_sizes_are_checked_under_xla(labels):
    specs = [framework.TensorSpec([None] * 2, "int64"), framework.TensorSpec([None] * 3)]
    step = framework.function(Perplexity(), input_signature=specs, jit_compile=True)
    with pytest.raises(framework.errors.InvalidArgumentError):
        step(labels, P)


@only("jax")
def test_a_stateful_update_under_jit_is_refused():
    metric = Perplexity()
    before = array(metric(LABELS, P))
    with pytest.raises(ValueError, match="stateless_update_state"):
        framework.jit(metric.update_state)(LABELS, P)
    assert array(metric.result()) == before
