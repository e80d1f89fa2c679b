"""A model that would give a wrong corpus figure is refused, with an error that names the cause."""

import itertools

import keras
import numpy as np
import pytest
from keras import layers
from support.corpora import IDS, V, causal, evaluate, lookup_model
from support.helpers import array, language_model, only, softmax
from support.tiny_keras import functional, sequential

from keras_perplexity import evaluate_corpus


@pytest.fixture(autouse=True)
def _seed_keras():
    """Give the layers of each test the same weights, whichever tests ran before it."""
    keras.utils.set_random_seed(0)


def score(model):
    """Score a document that fills a window of 16 tokens."""
    return evaluate([1, 2] * 9, model, context_length=16)


# Models that see what they are asked to predict.


def bidirectional_rnn():
    return sequential(layers.Bidirectional(layers.GRU(units=4, return_sequences=True)))


def attention_without_a_causal_mask():
    def attend(hidden):
        attention = layers.MultiHeadAttention(num_heads=1, key_dim=4)
        return attention(hidden, hidden) + hidden

    return functional(attend)


def centred_convolution():
    return sequential(layers.Conv1D(filters=8, kernel_size=3, padding="same"))


def function_that_copies_the_next_token():
    def model(ids):
        next_ids = np.roll(array(ids).astype(int), shift=-1, axis=1)
        return np.eye(V)[next_ids]

    return model


@pytest.mark.parametrize(
    "make_model",
    [
        bidirectional_rnn,
        attention_without_a_causal_mask,
        centred_convolution,
        function_that_copies_the_next_token,
    ],
)
def test_a_model_that_is_not_causal_is_refused(make_model):
    model = make_model()

    with pytest.raises(ValueError, match="not causal"):
        score(model)


# Models that answer differently each time.


def test_a_function_that_turns_dropout_on_is_refused():
    model = sequential(layers.Dropout(rate=0.1))

    with pytest.raises(ValueError, match="dropout"):
        score(lambda ids: model(ids, training=True))


@only("jax", "tensorflow")
def test_dropout_that_a_compiled_model_leaves_on_is_refused():
    class AlwaysDropout(layers.Dropout):
        def call(self, hidden):
            return super().call(hidden, training=True)

    model = sequential(AlwaysDropout(rate=0.1))
    model.jit_compile = True

    with pytest.raises(ValueError, match="dropout"):
        evaluate(IDS, model)


def test_a_stateful_rnn_is_refused():
    rnn = layers.LSTM(units=4, return_sequences=True, stateful=True)
    model = sequential(rnn, batch_shape=(1, None))

    with pytest.raises(ValueError, match="stateful"):
        score(model)


def test_a_function_that_keeps_state_between_calls_is_refused():
    call_numbers = itertools.count(start=1)

    def model(ids):
        return array(causal(ids)) * next(call_numbers)

    with pytest.raises(ValueError, match="keeps state"):
        score(model)


# Outputs that are not logits.


def test_a_softmax_layer_is_refused_where_logits_are_promised():
    model = language_model(V, activation="softmax")

    with pytest.raises(ValueError, match="softmax"):
        score(model)


def test_probabilities_of_a_tiny_vocabulary_are_refused_where_logits_are_promised():
    def model(ids):
        logits = array(causal(ids))
        return softmax(logits[..., :3])

    with pytest.raises(ValueError, match="holds probabilities"):
        score(model)


def test_a_model_with_two_outputs_is_refused():
    def model(ids):
        return [causal(ids), causal(ids)]

    with pytest.raises(ValueError, match="Pick the right part"):
        score(model)


def test_an_rnn_without_return_sequences_is_refused_with_the_cause():
    model = sequential(layers.GRU(units=4))

    with pytest.raises(ValueError, match="return_sequences=True"):
        score(model)


def test_a_model_that_returns_nan_is_refused():
    def to_nan(hidden):
        return layers.Lambda(keras.ops.copy)(hidden) * np.nan

    model = functional(to_nan)

    with pytest.raises(ValueError, match=r"Document 0: .* NaN"):
        score(model)


@only("numpy")
def test_a_later_nan_names_its_document_and_keeps_the_batches_before():
    broken_id = 39
    table = np.zeros((40, 40))
    table[broken_id] = np.nan
    # The documents differ, as equal ones would share a row.
    documents = [[1 + index % 9, 1 + index // 9, 3] for index in range(81)]
    documents[57] = [1, broken_id, 2]

    with pytest.raises(ValueError, match=r"Document 57: .* NaN") as caught:
        evaluate(documents, lookup_model(table), batch_size=8)

    # Seven batches of eight documents come before the one that holds the NaN.
    assert len(caught.value.partial_report.documents) == 56


# Models that cannot take a whole window.


def test_a_context_past_the_position_table_of_a_function_is_refused():
    position_table = np.ones((7, V))

    def model(ids):
        positions = np.arange(ids.shape[1])
        return array(causal(ids)) + position_table[positions]

    with pytest.raises(ValueError, match="lower `context_length`"):
        score(model)


def test_a_context_past_the_fixed_length_of_a_keras_model_is_refused():
    model = sequential(batch_shape=(None, 4))

    with pytest.raises(ValueError, match="input has length 4"):
        score(model)


def test_a_function_needs_a_context_length():
    with pytest.raises(ValueError, match="Pass `context_length`"):
        evaluate_corpus(causal, IDS)


@only("jax")
@pytest.mark.needs("transformers")
def test_a_transformers_model_on_another_backend_is_refused_with_the_setting():
    import transformers

    class Model:
        """Only the configuration is real, as the model itself would import torch."""

        config = transformers.GPT2Config()

        def __call__(self, ids):
            raise AssertionError("It must not be called.")

    with pytest.raises(ValueError, match="KERAS_BACKEND=torch"):
        score(Model())
