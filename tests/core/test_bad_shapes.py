"""Input of the wrong shape or type raises an error, in eager calls and in compiled steps alike."""

from typing import Any, NamedTuple

import numpy as np
import pytest
from support.helpers import array, batch, compiled_modes, framework, only, softmax, update

from keras_perplexity import Perplexity

LABELS, LOGITS = batch(shape=(3, 5), vocabulary=11)
PROBABILITIES = softmax(LOGITS)
WEIGHTS = np.ones(LABELS.shape, "float32")


class BadCall(NamedTuple):
    """A pattern that the error must match, and the arguments, which are sound unless given."""

    message: str
    y_true: Any = LABELS
    y_pred: Any = PROBABILITIES
    sample_weight: Any = None


BAD_CALLS = {
    "one-hot labels": BadCall("one-hot", y_true=np.eye(11)[LABELS]),
    "swapped arguments": BadCall("swapped", y_true=PROBABILITIES, y_pred=LABELS),
    "only the labels shifted": BadCall("shift both", y_true=LABELS[:, 1:]),
    "transposed labels": BadCall("one id for each row", y_true=LABELS.T),
    "flattened labels": BadCall(r"one id for each row.*\(3, 5\)", y_true=LABELS.ravel()),
    "token ids as predictions": BadCall("not token ids", y_pred=LABELS),
    "no vocabulary axis": BadCall("lacks its vocabulary axis", y_pred=WEIGHTS),
    "boolean labels": BadCall("integers or whole floats", y_true=LABELS > 3),
    "a weight per position": BadCall(r"sample_weight.*\(5,\)", sample_weight=WEIGHTS[0]),
    "too few weights": BadCall(r"sample_weight.*\(3, 4\)", sample_weight=WEIGHTS[:, 1:]),
    "a weight per score": BadCall(r"sample_weight.*\(3, 5, 11\)", sample_weight=PROBABILITIES),
    "masked array": BadCall("masked array", y_true=np.ma.masked_less(LABELS, 3)),
    "ragged lists": BadCall("pad them", y_true=[[1, 2], [3]]),
    "strings as labels": BadCall("Expected numbers in `y_true`", y_true=[["a"] * 5] * 3),
    "dict of predictions": BadCall(
        "Expected numbers in `y_pred`", y_pred={"logits": PROBABILITIES}
    ),
}


@pytest.mark.parametrize("call", BAD_CALLS.values(), ids=BAD_CALLS.keys())
def test_a_wrong_shape_or_type_raises_an_error_that_names_it(call):
    metric = Perplexity()

    with pytest.raises(ValueError, match=call.message):
        metric.update_state(call.y_true, call.y_pred, sample_weight=call.sample_weight)


@compiled_modes
@pytest.mark.parametrize(
    "labels",
    [
        pytest.param(LABELS[:, 1:], id="shifted"),
        pytest.param(LABELS.T, id="transposed"),
        pytest.param(LABELS[:1], id="one sequence"),
        pytest.param(LABELS[:, :1], id="one position"),
    ],
)
def test_labels_of_the_wrong_shape_raise_in_a_compiled_step(mode, labels):
    # Each compiler wraps the error in a class of its own.
    with pytest.raises(Exception, match="y_true"):
        update(mode, Perplexity(), labels, PROBABILITIES)


@only("tensorflow")
@pytest.mark.parametrize(
    "labels", [pytest.param(LABELS.T, id="transposed"), pytest.param(LABELS[:1], id="one sequence")]
)
def test_unknown_sizes_are_checked_under_xla(labels):
    labels_spec = framework.TensorSpec([None, None], "int64")
    probabilities_spec = framework.TensorSpec([None, None, None], "float32")
    step = framework.function(
        Perplexity(), input_signature=[labels_spec, probabilities_spec], jit_compile=True
    )

    with pytest.raises(framework.errors.InvalidArgumentError):
        step(labels, PROBABILITIES)


@only("tensorflow")
def test_a_ragged_tensor_is_not_padded_silently():
    labels = framework.ragged.constant([[1, 2], [3]])

    with pytest.raises(ValueError, match="RaggedTensor"):
        Perplexity()(labels, PROBABILITIES[:2, :2])


@only("jax")
def test_tracers_in_a_stateful_update_are_refused_and_the_state_is_kept():
    metric = Perplexity()
    before = array(metric(LABELS, PROBABILITIES))
    step = framework.jit(metric.update_state)

    with pytest.raises(ValueError, match="stateless_update_state"):
        step(LABELS, PROBABILITIES)

    assert array(metric.result()) == before
