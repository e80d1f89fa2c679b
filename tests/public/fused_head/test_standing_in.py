"""What a `FusedHead` takes from the model that it wraps. test_keras_hub.py has KerasHub's part."""

import keras
import numpy as np
import pytest
from keras import layers
from public.fused_head import styles
from public.fused_head.styles import TOKEN_IDS, VALID_LABELS, VOCAB_SIZE
from support import oracle
from support.helpers import EAGER_OPTIONS, array, assert_close, keras_loss, only, trains
from support.tiny_keras import evaluate_logs

from keras_perplexity import FusedHead, Perplexity

pytestmark = pytest.mark.keras

# Several float32 layers lie between the weights and a figure.
MODEL_RTOL = 1e-5
# Compiled and eager code may round a logit near zero differently.
LOGITS_ATOL = 1e-6


@pytest.fixture
def model():
    return styles.build_seeded(styles.sequential_with_input)


def compile_with(model, metric_name):
    perplexity = Perplexity(from_logits=True, name=metric_name)
    model.compile("adam", keras_loss(), metrics=[perplexity], **EAGER_OPTIONS)


def logs_of(model):
    return evaluate_logs(model, TOKEN_IDS, VALID_LABELS)


def test_without_a_compile_of_its_own_it_uses_the_models_latest(model):
    compile_with(model, "first")
    fused = FusedHead(model)
    first_logs = logs_of(fused)

    compile_with(model, "second")

    expected = oracle.perplexity(VALID_LABELS, array(model(TOKEN_IDS)))
    assert_close(first_logs["first"], expected, rtol=MODEL_RTOL)
    assert logs_of(fused).keys() == {"loss", "second"}


@trains
def test_with_the_models_compile_it_steps_the_models_optimizer(model):
    compile_with(model, "perplexity")

    FusedHead(model).train_on_batch(TOKEN_IDS, VALID_LABELS)

    assert int(model.optimizer.iterations) == 1


def test_its_own_compile_and_the_models_stay_apart(model):
    fused = FusedHead(model)

    compile_with(fused, "of_fused")
    compile_with(model, "of_model")

    assert logs_of(fused).keys() == {"loss", "of_fused"}
    assert logs_of(model).keys() == {"loss", "of_model"}


def test_without_any_compile_keras_asks_for_one(model):
    with pytest.raises(ValueError, match=r"must call `compile\(\)`"):
        FusedHead(model).test_on_batch(TOKEN_IDS, VALID_LABELS)


def test_it_has_the_layers_and_shapes_of_the_model(model):
    fused = FusedHead(model)

    assert fused.layers == model.layers
    assert fused.get_layer(index=-1) is model.layers[-1]
    assert fused.output_shape == (None, styles.LENGTH, VOCAB_SIZE)
    assert fused.compute_output_shape((2, styles.LENGTH)) == (2, styles.LENGTH, VOCAB_SIZE)


def test_it_follows_a_sequential_that_gains_a_layer(model):
    fused = FusedHead(model)
    compile_with(fused, "perplexity")

    fused.add(layers.Dense(VOCAB_SIZE, kernel_initializer="random_normal"))

    expected = oracle.perplexity(VALID_LABELS, array(model(TOKEN_IDS)))
    assert_close(logs_of(fused)["perplexity"], expected, rtol=MODEL_RTOL)


def test_it_prints_the_summary_of_the_model(model, capsys):
    model.summary()
    expected = capsys.readouterr().out

    FusedHead(model).summary()

    assert capsys.readouterr().out == expected


def test_an_attribute_that_neither_has_is_an_attribute_error(model):
    with pytest.raises(AttributeError, match="no attribute 'generate'"):
        _ = FusedHead(model).generate


def test_it_predicts_every_output_of_the_model():
    model = styles.miniature_gpt()

    logits, hidden = FusedHead(model).predict(TOKEN_IDS, verbose=0)

    expected_logits, expected_hidden = model(TOKEN_IDS)
    assert_close(logits, array(expected_logits), atol=LOGITS_ATOL)
    assert_close(hidden, array(expected_hidden), atol=LOGITS_ATOL)


class NextTokenModel(keras.Model):
    """Its `evaluate` makes the labels itself, and its `compile` has a loss of its own."""

    def compile(self, greeting="", **options):
        super().compile(loss=keras_loss(), **options)
        self.greeting = greeting

    def evaluate(self, x, **options):
        return super().evaluate(x[:, :-1], x[:, 1:], **options)


def test_it_runs_the_compile_and_the_evaluate_of_the_models_class():
    plain = styles.einsum_model()
    model = NextTokenModel(plain.input, plain.output)
    fused = FusedHead(model)

    fused.compile(greeting="hello", **EAGER_OPTIONS)
    loss = fused.evaluate(TOKEN_IDS, verbose=0)

    expected = oracle.perplexity(TOKEN_IDS[:, 1:], array(model(TOKEN_IDS[:, :-1])))
    assert_close(loss, np.log(expected), rtol=MODEL_RTOL)
    assert model.greeting == "hello"
    assert not model.compiled


@only("tensorflow")  # Only there can a model's graph hold strings.
def test_it_takes_text_if_the_model_begins_with_text_vectorization():
    import tensorflow as tf

    vectorize = layers.TextVectorization(vocabulary=["one", "fish"], output_sequence_length=2)
    text = keras.Input((), dtype="string")
    model = keras.Model(text, layers.Dense(VOCAB_SIZE)(styles.embedding()(vectorize(text))))
    texts = tf.constant(["one fish", "fish"])
    labels = np.array([[3, 0], [0, 0]])
    fused = FusedHead(model)
    fused.compile(loss=keras_loss())

    loss = fused.evaluate(texts, labels, verbose=0)

    assert_close(loss, np.log(oracle.perplexity(labels, array(model(texts)))), rtol=MODEL_RTOL)


@only("tensorflow", "jax")  # torch needs another package to write a SavedModel.
def test_it_exports_the_model_before_any_call(model, tmp_path):
    import tensorflow as tf

    FusedHead(model).export(tmp_path / "exported", verbose=False)

    exported = tf.saved_model.load(tmp_path / "exported")
    served = exported.serve(TOKEN_IDS.astype("int32"))
    assert_close(served, array(model(TOKEN_IDS)), atol=LOGITS_ATOL)
