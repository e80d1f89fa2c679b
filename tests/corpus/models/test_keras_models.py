"""How `evaluate_corpus` feeds a Keras model, splits it at its head, and reuses its compilation."""

import gc
import weakref
from typing import NamedTuple

import keras
import numpy as np
import pytest
from keras import layers
from support import oracle
from support.corpora import IDS, V, evaluate
from support.helpers import BACKEND, array, only, trains
from support.tiny_keras import sequential

from keras_perplexity import FusedHead


def oracle_nll(model, ids):
    """Return the total loss of a document, from one direct call of the model."""
    batch = np.array([ids])
    logits = array(model(batch[:, :-1]))
    return oracle.nll(batch[:, 1:], logits).sum()


def causal_convolution(batch_shape):
    """Return a model that has the same weights, whatever its input shape."""
    keras.utils.set_random_seed(0)
    convolution = layers.Conv1D(filters=8, kernel_size=2, padding="causal")
    return sequential(convolution, batch_shape=batch_shape)


@pytest.mark.keras
@pytest.mark.parametrize(
    "batch_shape",
    [
        pytest.param((None, 5), id="fixed length"),
        pytest.param((1, None), id="fixed batch size"),
        pytest.param((3, 5), id="both fixed"),
    ],
)
def test_a_fixed_input_shape_does_not_change_the_loss(batch_shape):
    documents = [IDS, IDS[:3], IDS[::-1]]
    fixed_model = causal_convolution(batch_shape)
    free_model = causal_convolution(batch_shape=(None, None))

    fixed_report = evaluate(documents, fixed_model)
    free_report = evaluate(documents, free_model)

    assert fixed_report.nll == pytest.approx(free_report.nll)


def test_a_sequential_model_is_not_held_to_the_shape_of_the_batch_that_built_it():
    model = keras.Sequential([layers.Embedding(V, output_dim=8), layers.Dense(V)])
    model(np.ones((2, 3), "int32"))
    expected_nll = oracle_nll(model, IDS)

    report = evaluate(IDS, model, context_length=8)

    assert report.nll == pytest.approx(expected_nll)


@pytest.mark.keras
def test_a_model_with_a_large_vocabulary_is_split_unasked(routes):
    vocab_size = 2100
    model = sequential(vocab_size=vocab_size)
    ids = np.arange(0, vocab_size, 9)
    expected_nll = oracle_nll(model, ids)

    report = evaluate(ids, FusedHead(model), context_length=64)

    assert report.nll == pytest.approx(expected_nll)
    routes_from_hidden_states = {"tiles", "built_logits"}
    assert routes_from_hidden_states & set(routes())


# One model that is evaluated again and again, as a training callback would do.


class CountingScale(layers.Layer):
    """Scales its input, and counts its calls. In a compiled model, only tracing calls it."""

    # The count is kept on the class, because a change to the layer would cause a new trace.
    calls = 0
    scale = 1.0

    def call(self, hidden):
        CountingScale.calls += 1
        return hidden * self.scale


class Evaluation(NamedTuple):
    nll: float
    expected_nll: float
    layer_calls: int


class History(NamedTuple):
    first: Evaluation
    after_new_weights: Evaluation
    after_new_setting: Evaluation
    model_reference: weakref.ref


def evaluate_and_count_calls(model):
    expected_nll = oracle_nll(model, IDS)
    calls_before = CountingScale.calls
    report = evaluate(IDS, model)
    layer_calls = CountingScale.calls - calls_before
    return Evaluation(nll=report.nll, expected_nll=expected_nll, layer_calls=layer_calls)


@pytest.fixture(scope="module")
def history():
    """Evaluate one model three times, change it in between, and then let go of it."""
    layer = CountingScale()
    model = sequential(layer)
    model.jit_compile = BACKEND != "torch"
    first = evaluate_and_count_calls(model)

    embeddings = model.weights[0]
    embeddings.assign(embeddings * 30)
    after_new_weights = evaluate_and_count_calls(model)

    layer.scale = 3.0
    after_new_setting = evaluate_and_count_calls(model)

    return History(
        first=first,
        after_new_weights=after_new_weights,
        after_new_setting=after_new_setting,
        model_reference=weakref.ref(model),
    )


@trains
@pytest.mark.parametrize("stage", ["first", "after_new_weights", "after_new_setting"])
def test_each_evaluation_scores_the_model_as_it_is_then(history, stage):
    evaluation = getattr(history, stage)

    assert evaluation.nll == pytest.approx(evaluation.expected_nll)


@only("jax", "tensorflow")
def test_new_weights_do_not_compile_the_model_again(history):
    assert history.after_new_weights.layer_calls == 0


@trains
def test_a_new_setting_of_a_layer_compiles_the_model_again(history):
    assert history.after_new_setting.layer_calls > 0


@trains
def test_the_compiled_calls_do_not_keep_the_model_alive(history):
    gc.collect()

    assert history.model_reference() is None
