"""Undocumented behaviour of Keras that the package reads, or that its FAQ describes.

The package changes none of it. These tests notice when a release of Keras does.
"""

import keras
import numpy as np
import pytest
from support import oracle
from support.helpers import array, assert_close, language_model, padded_text, tensor, trains
from support.tiny_keras import fit_logs, frozen_optimizer

from keras_perplexity import Perplexity
from keras_perplexity._keras.internals import is_building, is_stateless
from keras_perplexity._keras.masks import attach_mask, mask_of

pytestmark = pytest.mark.keras

VOCAB_SIZE = 11
INPUTS, LABELS = padded_text(vocabulary=VOCAB_SIZE)


# Scopes.


def test_no_scope_is_seen_in_a_plain_call():
    assert is_building() is False
    assert is_stateless() is False


def test_the_symbolic_and_the_stateless_scope_are_seen():
    with keras.SymbolicScope(), keras.StatelessScope():
        assert is_building() is True
        assert is_stateless() is True


# Masks.


def test_a_new_tensor_has_no_mask():
    values = tensor(np.float32(LABELS))

    assert mask_of(values) is None


def test_a_mask_that_was_attached_is_read_back():
    values = tensor(np.float32(LABELS))
    mask = LABELS != 0

    masked_values = attach_mask(values, tensor(mask))

    np.testing.assert_array_equal(array(mask_of(masked_values)), mask)


# Two faults of Keras's own, for which there are patches. When one is mended, remove its patch.


@trains
@pytest.mark.filterwarnings("ignore:Layer .* does not support masking")
@pytest.mark.parametrize("layer_name", ["LSTM", "GRU", "SimpleRNN"])
def test_recurrent_layers_drop_the_mask_only_in_keras_3_16_0(layer_name):
    embedding = keras.layers.Embedding(VOCAB_SIZE, output_dim=4, mask_zero=True)
    layer_class = getattr(keras.layers, layer_name)
    recurrent_layer = layer_class(units=VOCAB_SIZE, return_sequences=True)
    logits = recurrent_layer(embedding(INPUTS))
    is_scored = INPUTS != 0
    if keras.__version__.split(".")[:3] == ["3", "16", "0"]:
        is_scored = np.ones_like(is_scored)

    perplexity = Perplexity(from_logits=True)(LABELS, logits)

    assert_close(perplexity, oracle.perplexity(LABELS, array(logits), weights=is_scored))


@trains
def test_class_weight_gives_each_sequence_the_weight_of_where_its_largest_label_stands():
    seen_weights = []

    class NotingWeights(keras.losses.Loss):
        def __call__(self, y_true, y_pred, sample_weight=None):
            seen_weights.append(sample_weight)
            return keras.ops.mean(y_pred)

    model = language_model()
    model.compile(frozen_optimizer(), NotingWeights(), run_eagerly=True)
    class_weights = np.arange(1.0, VOCAB_SIZE + 1)

    fit_logs(model, INPUTS, LABELS, class_weight=dict(enumerate(class_weights)), shuffle=False)

    # Keras takes each sequence of labels for a one-hot vector, whose class is its argmax.
    supposed_classes = LABELS.argmax(axis=-1)
    assert_close(seen_weights[-1], class_weights[supposed_classes])
