"""The value of `Perplexity`. Every row of the table in docs/keras-hub.md is here or in
test_bad_input.py, test_state.py and test_training.py."""

import math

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
    only,
    python,
    softmax,
    tensor,
    update,
)

from keras_perplexity import Perplexity


def test_documented_example_in_its_four_forms():
    np.random.seed(42)
    target = np.random.randint(10, size=[2, 5])
    logits = np.random.uniform(size=(2, 5, 10))
    results = [
        update("eager", Perplexity(), target, logits).result(),
        Perplexity()(target, logits, sample_weight=(target != 0).astype("float32")),
        Perplexity()(target, logits),
        Perplexity(mask_token_id=0)(target, logits),
    ]
    for result in results:
        assert keras.ops.is_tensor(result)
        assert_close(result, 14.352535, rtol=1e-6)


@every_mode
@pytest.mark.parametrize("seed", range(4))
def test_random_batches_match_the_oracle(mode, seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(1, 6, size=seed))
    labels, logits = batch(shape, vocabulary=rng.integers(2, 300), seed=seed)
    weights = (rng.random(shape) * (rng.random(shape) > 0.3 * bool(seed))).astype("float32")
    scores = logits if seed % 2 else 3 * softmax(logits)
    metric = update(mode, Perplexity(seed % 2, mask_token_id=1), labels, scores, weights)
    assert_close(metric.result(), oracle.perplexity(labels, logits, weights * (labels != 1)))


@every_mode
def test_probabilities_are_not_clipped(mode):
    for p, expected in [(1e-10, 1e10), (1e-12, 1e12), (0.0, math.inf)]:
        metric = update(mode, Perplexity(), [0], np.float32([[p, 1.0]]))
        assert_close(metric.result(), expected, rtol=1e-5)
    assert_close(metric([1], [[0.5, 0.5]]), math.inf)


@every_mode
@pytest.mark.parametrize("offset", [-1e6, -100, 1e6])
def test_logits_may_share_an_offset(mode, offset):
    labels, logits = batch()
    logits += np.float32(offset)
    metric = update(mode, Perplexity(True), labels, logits)
    assert_close(metric.result(), oracle.perplexity(labels, logits))


@every_mode
def test_minus_infinity_on_other_classes(mode):
    labels, logits = batch()
    logits[np.arange(11) % 2 != labels[..., None] % 2] = -np.inf
    metric = update(mode, Perplexity(True), labels, logits)
    assert_close(metric.result(), oracle.perplexity(labels, logits))


@every_mode
@pytest.mark.parametrize("from_logits", [True, False])
def test_nothing_at_weight_zero_has_an_effect(mode, from_logits):
    labels, logits = batch((2, 6))
    weights = np.float32([[1, 2, 0, 0, 0, 0], [3, 1, 1, 1, np.nan, -1]])
    labels[0, 2:], labels[1, 3:] = [-7, 11, 2**30, 0], [-100, 99, -100]
    expected = oracle.perplexity(labels, logits, [[1, 2, 0, 0, 0, 0], [3, 1, 1, 0, 0, 0]])
    scores = logits if from_logits else softmax(logits)
    scores[0, 2:, 0], scores[1, 3:] = [np.nan, np.inf, -np.inf, -1], np.nan
    metric = update(mode, Perplexity(from_logits, [-100, 99]), labels, scores, weights)
    assert_close(metric.result(), expected)


@every_mode
@pytest.mark.parametrize("shape", [(), (4,), (4, 1), (1, 4), (4, 4), (4, 4, 1)])
def test_weight_shapes_when_batch_equals_length(mode, shape):
    labels, logits = batch((4, 4))
    weights = np.random.default_rng(0).uniform(0.1, 3, shape).astype("float32")
    full = weights.reshape((*shape, 1, 1)[:2])
    metric = update(mode, Perplexity(True), labels, logits, weights)
    assert_close(metric.result(), oracle.perplexity(labels, logits, full))


@pytest.mark.parametrize("weights", [2, True, [1, 1, 1], np.ones((3, 5), "bool"), np.uint8(7)])
def test_uniform_weights_change_nothing(weights):
    labels, logits = batch()
    assert_close(Perplexity(True)(labels, logits, weights), oracle.perplexity(labels, logits))


@pytest.mark.parametrize("ids", [np.int64(3), [3], (3, -1), {3}, np.array([3]), range(3, 4)])
def test_forms_of_mask_token_id(ids):
    labels, logits = batch()
    expected = oracle.perplexity(labels, logits, labels != 3)
    assert_close(Perplexity(True, ids)(labels, logits), expected)


@every_mode
@pytest.mark.parametrize("dtype", ["int8", "uint8", "uint16", "uint32", "uint64", "float32"])
def test_label_dtypes(mode, dtype):
    labels, logits = batch(vocabulary=300)
    labels %= 128 if dtype == "int8" else 256
    labels[0, 0] = 100 if dtype == "int8" else 156  # 156 is -100 in eight bits.
    metric = Perplexity(True, mask_token_id=[-100, 356])
    update(mode, metric, labels.astype(dtype)[..., None], logits)
    assert_close(metric.result(), oracle.perplexity(labels, logits))


FORMS = {
    "list": lambda x: x.tolist(),
    "list of arrays": list,
    "list of tensors": lambda x: [tensor(row) for row in x],
    "fortran": np.asfortranarray,
    "negative strides": lambda x: x[::-1].copy()[::-1],
    "read-only": lambda x: np.broadcast_to(x, x.shape),
    "big-endian": lambda x: x.astype(x.dtype.newbyteorder(">")),
    "variable": lambda x: keras.Variable(tensor(x), dtype=x.dtype.name, trainable=False),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("which", [(0,), (1,), (2,), (0, 1, 2)])
def test_containers(form, which):
    labels, logits = batch()
    given = labels.astype("int32"), logits, np.float32(labels % 3)
    held = [FORMS[form](x) if i in which else tensor(x) for i, x in enumerate(given)]
    assert_close(Perplexity(True)(*held), oracle.perplexity(*given))


@only("jax", "tensorflow")
def test_torch_tensors_under_another_backend():
    import torch

    labels, logits = batch()
    held = torch.tensor(logits, requires_grad=True).bfloat16()
    expected = oracle.perplexity(labels, held.detach().float().numpy())
    assert_close(Perplexity(True)(torch.tensor(labels), held), expected)


def test_lists_of_whole_numbers_are_predictions_too():
    assert_close(Perplexity()([0, 1], [[1, 1], [3, 1]]), math.sqrt(8))


@every_mode
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_prediction_dtypes(mode, dtype):
    labels, logits = batch(vocabulary=4000)
    logits = logits.astype(dtype)
    result = update(mode, Perplexity(True), labels, logits).result()
    assert keras.backend.standardize_dtype(result.dtype) == "float32"
    assert_close(result, oracle.perplexity(labels, logits), rtol=4e-6)


def test_float64_predictions_are_not_narrowed():
    assert_close(Perplexity(True)([0], np.array([[1e12, 1e12 + 1]])), 1 + math.e)


@every_mode
@pytest.mark.parametrize("dtype", ["bfloat16", "mixed_float16"])
def test_a_narrow_metric_dtype_rounds_nothing(mode, dtype):
    logits = np.zeros((1, 4000), "float32")
    logits[0, 3001] = 20
    metric = update(mode, Perplexity(True, dtype=dtype), [3001], logits)
    assert_close(metric.result(), oracle.perplexity([3001], logits))
    assert metric.variables[0].dtype == "float32"


@every_mode
@only("tensorflow", "torch", "numpy")
def test_float64_is_honoured(mode):
    labels, logits = batch()
    metric = update(mode, Perplexity(True, dtype="float64"), labels, logits)
    assert_close(metric.result(), oracle.perplexity(labels, logits), rtol=1e-13)


@only("jax")
def test_float64_on_jax():
    labels, logits = batch()
    expected = oracle.perplexity(labels, logits)
    with pytest.warns(UserWarning, match="jax_enable_x64"):
        metric = Perplexity(True, dtype="float64")
    assert_close(metric(labels, logits), expected)
    with framework.enable_x64():
        for mode in ("eager", "jit"):
            metric = update(mode, Perplexity(True, dtype="float64"), labels, logits)
            assert_close(metric.result(), expected, rtol=1e-13)


@every_mode
@pytest.mark.parametrize("shape", [(0, 5), (3, 0)])
def test_empty_batches(mode, shape):
    metric = update(mode, Perplexity(True), *batch(shape))
    assert array(metric.result()) == 0
    assert_close(metric(*batch()), oracle.perplexity(*batch()))


def test_nothing_scored_gives_zero():
    assert array(Perplexity().result()) == array(Perplexity()([], [])) == 0
    assert array(Perplexity(True)(*batch(), sample_weight=0)) == 0


@only("torch")
@pytest.mark.parametrize("vocabulary", [11, 5000, 200_000])  # One for each eager route.
def test_no_graph_is_kept(vocabulary):
    labels, logits = batch(vocabulary=vocabulary)
    logits, weights = tensor(logits).requires_grad_(), tensor(np.ones(3)).requires_grad_()
    metric = Perplexity(True)
    result = metric(labels, logits * 2, weights)
    assert not result.requires_grad
    assert metric.variables[0].value.grad_fn is None


@only("jax", "tensorflow", "torch")
def test_no_other_framework_is_imported():
    script = (
        "import sys, keras; before = set(sys.modules); import keras_perplexity as kp;"
        "kp.Perplexity()([0], keras.ops.ones((1, 2)));"
        "print(sorted((set(sys.modules) - before) & {'jax', 'tensorflow', 'torch', 'matplotlib'}))"
    )
    assert python("-c", script, KERAS_BACKEND=BACKEND).strip() == "[]"
