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
from support.helpers import BACKEND, array, framework, only, trains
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
    routes_from_hidden_states = {"blocks", "built_logits"}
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


# The model's own figure, whatever its layers do.


def test_a_model_that_ends_in_a_matmul_with_an_array_runs_whole():
    vocab_size = 600
    ids = keras.Input((None,), dtype="int32")
    table = layers.Embedding(vocab_size, output_dim=8)
    logits = keras.ops.matmul(table(ids), keras.ops.transpose(table.embeddings))
    model = keras.Model(ids, logits)

    report = evaluate(IDS, model, context_length=8)

    assert report.nll == pytest.approx(oracle_nll(model, IDS))


def large_logits(dtype, finish):
    """Return a model that is worth splitting, and whose logits 16 bits round visibly."""
    vocab_size = 600
    keras.utils.set_random_seed(0)
    ids = keras.Input((None,), dtype="int32")
    large = keras.initializers.RandomNormal(stddev=30.0)
    hidden = layers.Embedding(vocab_size, 8, embeddings_initializer=large, dtype=dtype)(ids)
    model = keras.Model(ids, finish(layers.Dense(vocab_size, dtype=dtype)(hidden)))
    model.jit_compile = False  # XLA may skip a rounding, which the direct call would not.
    return model


@pytest.mark.parametrize(
    ("dtype", "finish"),
    [
        pytest.param("mixed_bfloat16", layers.Identity(dtype="float32"), id="widened"),
        pytest.param("bfloat16", lambda x: keras.ops.tanh(x / 8.0) * 8.0, id="capped"),
        pytest.param("float32", layers.Identity(dtype="bfloat16"), id="narrowed"),
    ],
)
@trains
def test_a_split_model_keeps_its_rounding_to_16_bits(dtype, finish):
    model = large_logits(dtype, finish)

    report = evaluate(IDS, model, context_length=len(IDS) - 1)

    assert report.nll == pytest.approx(oracle_nll(model, IDS))


@only("torch")
def test_what_a_torch_hook_does_to_the_logits_is_kept():
    model = sequential(vocab_size=600)
    model.layers[-1].register_forward_hook(lambda module, args, output: output * 50)

    report = evaluate(IDS, model, context_length=8)

    assert report.nll == pytest.approx(oracle_nll(model, IDS))


class OwnPositions(layers.Layer):
    """A table of positions, of which the package knows nothing."""

    def __init__(self, positions):
        super().__init__()
        self.table = self.add_weight(shape=(positions, 8), initializer="random_normal")

    def call(self, hidden):
        positions = keras.ops.arange(keras.ops.shape(hidden)[1])
        if BACKEND == "tensorflow":  # Keras's `take` would wrap the index round by itself.
            return hidden + framework.gather(self.table, positions)
        return hidden + keras.ops.take(self.table, positions, axis=0)


def model_with_own_positions(positions):
    model = sequential(OwnPositions(positions))
    model.jit_compile = BACKEND != "torch"
    return model


def in_own_xla_function(model):
    return framework.function(lambda ids: model(ids), jit_compile=True)


@trains
@pytest.mark.cpu
@pytest.mark.parametrize(
    "wrap",
    [
        pytest.param(lambda model: model, id="directly"),
        pytest.param(in_own_xla_function, marks=only("tensorflow")),
    ],
)
def test_a_window_past_a_models_own_positions_is_refused(wrap):
    model = wrap(model_with_own_positions(16))

    with pytest.raises(ValueError, match="positions"):
        evaluate(np.arange(33) % V, model, context_length=32)


@trains
@pytest.mark.cpu
def test_padding_past_a_models_own_positions_does_no_harm():
    model = model_with_own_positions(17)
    ids = np.arange(18) % V

    report = evaluate(ids, model, context_length=32)

    assert report.nll == pytest.approx(oracle_nll(model, ids))


class ScaleByLength(layers.Layer):
    def call(self, hidden):
        return hidden * keras.ops.cast(keras.ops.shape(hidden)[1], "float32")

    def compute_output_shape(self, input_shape):
        return input_shape


@pytest.mark.parametrize("passed", ["directly", "inside a function"])
def test_a_model_that_looks_at_its_length_is_not_padded(passed):
    model = sequential(ScaleByLength())
    documents = [np.arange(length) % V for length in (10, 12, 4)]

    given = model if passed == "directly" else lambda ids: model(ids)
    report = evaluate(documents, given, context_length=16)

    expected = [oracle_nll(model, ids) for ids in documents]
    assert [document.nll for document in report.documents] == pytest.approx(expected)


class FixedPositions(layers.Layer):
    """Adds a whole table of positions, so it takes only inputs of that length."""

    def build(self, input_shape):
        self.table = self.add_weight(shape=input_shape[1:], initializer="random_normal")

    def call(self, hidden):
        return hidden + self.table


def test_a_sequential_model_with_a_float_input_keeps_its_fixed_length():
    length = len(IDS) - 1
    model = keras.Sequential(
        [keras.Input((length,)), layers.Embedding(V, 8), FixedPositions(), layers.Dense(V)]
    )

    report = evaluate(IDS, model, context_length=length)

    assert report.nll == pytest.approx(oracle_nll(model, IDS))
