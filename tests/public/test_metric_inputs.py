"""`Perplexity` gives the same figure whatever container and dtype hold its input."""

import math

import keras
import numpy as np
import pytest
from support import oracle
from support.helpers import assert_close, batch, every_mode, framework, only, tensor, update

from keras_perplexity import Perplexity

# A float32 sum over thousands of logits rounds more often than one over the usual eleven.
LARGE_VOCABULARY_RTOL = 4e-6
# One step in float32 would cause an error a million times as large as this.
FLOAT64_RTOL = 1e-13


def as_list_of_tensors(values):
    return [tensor(row) for row in values]


def with_negative_strides(values):
    reversed_copy = values[::-1].copy()
    return reversed_copy[::-1]


def as_read_only(values):
    return np.broadcast_to(values, values.shape)


def as_big_endian(values):
    return values.astype(values.dtype.newbyteorder(">"))


def as_variable(values):
    return keras.Variable(tensor(values), dtype=values.dtype.name, trainable=False)


@pytest.mark.parametrize(
    "convert",
    [
        pytest.param(np.ndarray.tolist, id="list"),
        pytest.param(list, id="list of arrays"),
        pytest.param(as_list_of_tensors, id="list of tensors"),
        pytest.param(np.asfortranarray, id="Fortran order"),
        pytest.param(with_negative_strides, id="negative strides"),
        pytest.param(as_read_only, id="read-only"),
        pytest.param(as_big_endian, id="big-endian"),
        pytest.param(as_variable, id="variable"),
    ],
)
@pytest.mark.parametrize(
    "converted_names",
    [["y_true"], ["y_pred"], ["sample_weight"], ["y_true", "y_pred", "sample_weight"]],
    ids=" and ".join,
)
def test_the_container_of_an_argument_does_not_matter(convert, converted_names):
    labels, logits = batch()
    weights = np.float32(labels % 3)
    arrays = {"y_true": labels.astype("int32"), "y_pred": logits, "sample_weight": weights}
    arguments = {}
    for name, values in arrays.items():
        if name in converted_names:
            arguments[name] = convert(values)
        else:
            arguments[name] = tensor(values)

    result = Perplexity(from_logits=True)(**arguments)

    assert_close(result, oracle.perplexity(labels, logits, weights))


@only("jax", "tensorflow")
@pytest.mark.needs("torch")
def test_torch_tensors_are_read_under_another_backend():
    import torch

    labels, logits = batch()
    torch_logits = torch.tensor(logits, requires_grad=True).bfloat16()

    result = Perplexity(from_logits=True)(torch.tensor(labels), torch_logits)

    rounded_logits = torch_logits.detach().float().numpy()
    assert_close(result, oracle.perplexity(labels, rounded_logits))


def test_lists_of_whole_numbers_are_predictions_too():
    result = Perplexity()([0, 1], [[1, 1], [3, 1]])

    # The labels have the probabilities 1/2 and 1/4.
    assert_close(result, math.sqrt(2 * 4))


@every_mode
@pytest.mark.parametrize(
    ("dtype", "label_limit", "wrapped_mask_id"),
    [
        ("int8", 128, 100),
        ("uint8", 256, 156),
        ("uint16", 256, 156),
        ("uint32", 256, 156),
        ("uint64", 256, 156),
        ("float32", 256, 156),
    ],
)
def test_the_dtype_of_the_labels_does_not_matter(mode, dtype, label_limit, wrapped_mask_id):
    labels, logits = batch(vocabulary=300)
    labels %= label_limit
    # Cast to eight bits, the mask ids would wrap to 156 and 100. Those labels must be scored.
    metric = Perplexity(from_logits=True, mask_token_id=[-100, 356])
    labels[0, 0] = wrapped_mask_id
    labels_with_trailing_axis = labels.astype(dtype)[..., None]

    update(mode, metric, labels_with_trailing_axis, logits)

    assert_close(metric.result(), oracle.perplexity(labels, logits))


@every_mode
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_logits_of_any_float_dtype_give_an_accurate_float32_result(mode, dtype):
    labels, logits = batch(vocabulary=4000)
    logits = logits.astype(dtype)
    metric = Perplexity(from_logits=True)

    update(mode, metric, labels, logits)
    result = metric.result()

    assert keras.backend.standardize_dtype(result.dtype) == "float32"
    assert_close(result, oracle.perplexity(labels, logits), rtol=LARGE_VOCABULARY_RTOL)


def test_float64_logits_are_not_narrowed():
    # In float32, these two logits would be equal.
    logits = np.array([[1e12, 1e12 + 1]], "float64")

    result = Perplexity(from_logits=True)([0], logits)

    assert_close(result, 1 + math.e)


@every_mode
@pytest.mark.parametrize("dtype", ["bfloat16", "mixed_float16"])
def test_a_16_bit_metric_dtype_rounds_neither_the_labels_nor_the_state(mode, dtype):
    label = 3001  # No 16-bit float holds this number.
    logits = np.zeros((1, 4000), "float32")
    logits[0, label] = 20
    metric = Perplexity(from_logits=True, dtype=dtype)

    update(mode, metric, [label], logits)

    (state,) = metric.variables
    assert_close(metric.result(), oracle.perplexity([label], logits))
    assert state.dtype == "float32"


@only("tensorflow", "torch", "numpy")
@every_mode
def test_a_float64_metric_computes_in_float64(mode):
    labels, logits = batch()
    metric = Perplexity(from_logits=True, dtype="float64")

    update(mode, metric, labels, logits)

    assert_close(metric.result(), oracle.perplexity(labels, logits), rtol=FLOAT64_RTOL)


@only("jax")
@every_mode
def test_a_float64_metric_computes_in_float64_on_jax_with_x64(mode):
    labels, logits = batch()

    with framework.enable_x64():
        metric = Perplexity(from_logits=True, dtype="float64")
        update(mode, metric, labels, logits)
        result = metric.result()

    assert_close(result, oracle.perplexity(labels, logits), rtol=FLOAT64_RTOL)


@only("jax")
def test_a_float64_metric_warns_and_still_works_on_jax_without_x64():
    labels, logits = batch()

    with pytest.warns(UserWarning, match="jax_enable_x64"):
        metric = Perplexity(from_logits=True, dtype="float64")
    result = metric(labels, logits)

    assert_close(result, oracle.perplexity(labels, logits))
