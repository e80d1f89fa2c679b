"""Where Keras would give a plausible wrong number through us, we give the right one or raise."""

import math

import keras
import numpy as np
import pytest
from keras import layers
from support import oracle
from support.helpers import (
    array,
    assert_close,
    keras_loss,
    language_model,
    only,
    padded_text,
    trains,
)
from support.tiny_keras import evaluate_logs, fit_logs, frozen_optimizer

from keras_perplexity import FusedHead, Perplexity, TokenCrossentropy

pytestmark = pytest.mark.keras

VOCAB_SIZE = 11
INPUTS, LABELS = padded_text(vocabulary=VOCAB_SIZE)


# Recurrent layers, which drop the mask in Keras 3.16.0.

# Keras gives this warning while the model is built, which is before it is compiled with ours.
ignore_mask_warning = pytest.mark.filterwarnings("ignore:Layer .* does not support masking")


def embedding():
    return layers.Embedding(VOCAB_SIZE, output_dim=4, mask_zero=True)


def recurrent(layer_class=layers.SimpleRNN):
    return layer_class(units=4, return_sequences=True)


def around(*middle_layers):
    return keras.Sequential([embedding(), *middle_layers, layers.Dense(VOCAB_SIZE)])


def lstm_and_gru():
    return around(recurrent(layers.LSTM), recurrent(layers.GRU))


def bidirectional_and_time_distributed():
    return around(layers.Bidirectional(recurrent()), layers.TimeDistributed(layers.Dense(4)))


def nested():
    ids = keras.Input((None,), dtype="int32")
    hidden = keras.Sequential([recurrent()])(embedding()(ids))
    return keras.Model(ids, layers.Dense(VOCAB_SIZE)(hidden))


def fused():
    return FusedHead(around(recurrent()))


class MakesLayersInBuild(keras.Model):
    def build(self, input_shape):
        self.embedding = embedding()
        self.recurrent = recurrent()
        self.head = layers.Dense(VOCAB_SIZE)

    def call(self, ids):
        return self.head(self.recurrent(self.embedding(ids)))


@trains
@ignore_mask_warning
@pytest.mark.filterwarnings("ignore:`build\\(\\)` was called")
@pytest.mark.parametrize(
    "build_model",
    [lstm_and_gru, bidirectional_and_time_distributed, nested, fused, MakesLayersInBuild],
)
def test_padding_is_not_scored_behind_recurrent_layers(build_model):
    model = build_model()
    model.compile(frozen_optimizer(), TokenCrossentropy(), metrics=[Perplexity(from_logits=True)])

    logs = fit_logs(model, INPUTS, LABELS)

    expected = oracle.perplexity(LABELS, array(model(INPUTS)), weights=INPUTS != 0)
    assert_close(logs["perplexity"], expected)
    assert_close(logs["loss"], math.log(expected))


@trains
@ignore_mask_warning
def test_our_metric_alone_restores_the_mask_in_evaluate():
    model = around(recurrent())
    model.compile(loss=keras_loss(), metrics=[Perplexity(from_logits=True)])

    logs = evaluate_logs(model, INPUTS, LABELS)

    expected = oracle.perplexity(LABELS, array(model(INPUTS)), weights=INPUTS != 0)
    assert_close(logs["perplexity"], expected)


@trains
@ignore_mask_warning
def test_a_model_without_our_loss_or_metrics_keeps_the_masks_that_keras_gives_it():
    Perplexity()  # This patches Keras.
    model = around(recurrent())
    model.compile(loss=keras_loss())

    logs = evaluate_logs(model, INPUTS, LABELS)

    is_scored = True if keras.__version__ == "3.16.0" else INPUTS != 0
    expected = oracle.perplexity(LABELS, array(model(INPUTS)), weights=is_scored)
    assert_close(logs["loss"], math.log(expected))


# `class_weight`, which Keras applies to sequences as if they were one-hot rows.

CLASS_WEIGHT = {label: label + 1.0 for label in range(VOCAB_SIZE)}
WAY_ROUND = r"sample_weight=table\[labels\]"


def compiled_language_model():
    model = language_model()
    model.compile(frozen_optimizer(), TokenCrossentropy())
    return model


@trains
def test_class_weight_is_refused_for_sequences_and_the_model_trains_on():
    model = compiled_language_model()

    with pytest.raises(ValueError, match=WAY_ROUND):
        model.fit(INPUTS, LABELS, class_weight=CLASS_WEIGHT, verbose=0)

    loss = fit_logs(model, INPUTS, LABELS)["loss"]
    assert_close(loss, oracle.nll(LABELS, array(model(INPUTS))).mean())


@trains
def test_class_weight_is_refused_by_a_step_that_is_compiled_already():
    model = compiled_language_model()
    model.train_on_batch(INPUTS, LABELS, sample_weight=np.ones(len(INPUTS), "float32"))

    with pytest.raises(ValueError, match=WAY_ROUND):
        model.train_on_batch(INPUTS, LABELS, class_weight=CLASS_WEIGHT)


@trains
def test_class_weight_applies_to_one_label_in_each_sample():
    inputs = INPUTS[:, 0]
    labels = LABELS[:, 0]
    model = keras.Sequential([layers.Embedding(VOCAB_SIZE, 4), layers.Dense(VOCAB_SIZE)])
    model.compile(frozen_optimizer(), TokenCrossentropy())

    logs = fit_logs(model, inputs, labels, class_weight=CLASS_WEIGHT)

    weighted_losses = (labels + 1) * oracle.nll(labels, array(model(inputs)))
    assert_close(logs["loss"], weighted_losses.mean())


# A softmax before our loss.


def test_a_softmax_that_the_graph_shows_is_refused():
    model = language_model(activation="softmax")
    model.compile(loss=TokenCrossentropy(), metrics=[Perplexity()])

    with pytest.raises(ValueError, match=r"output .* of a softmax"):
        evaluate_logs(model, INPUTS, LABELS)


class HidesItsSoftmax(keras.Model):
    def __init__(self):
        super().__init__()
        self.model = language_model()

    def call(self, ids):
        return keras.ops.softmax(self.model(ids))


@only("jax")
@pytest.mark.parametrize("run_for_logs", [fit_logs, evaluate_logs])
def test_a_softmax_in_a_compiled_step_is_named_as_a_cause_of_nan(run_for_logs):
    model = HidesItsSoftmax()
    model.compile(frozen_optimizer(), TokenCrossentropy(), metrics=[Perplexity()])

    with pytest.warns(UserWarning, match="The loss is NaN.*softmax"):
        logs = run_for_logs(model, INPUTS, LABELS)

    assert math.isnan(logs["loss"])
