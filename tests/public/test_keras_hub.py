"""`Perplexity` and `FusedHead` on a tiny KerasHub model, whose padding has the weight 0."""

import pickle
from typing import Any, NamedTuple

import keras
import numpy as np
import pytest
from support import oracle, tiny_keras_hub
from support.helpers import EAGER_OPTIONS, array, assert_close, keras_loss
from support.tiny_keras import evaluate_logs
from support.tiny_keras_hub import IGNORE_DROPPED_MASKS, TEXTS

from keras_perplexity import FusedHead, Perplexity, TokenCrossentropy
from keras_perplexity._kernels import routing

pytestmark = [
    pytest.mark.hub,
    pytest.mark.needs("grain"),  # KerasHub batches text with it.
    pytest.mark.filterwarnings(IGNORE_DROPPED_MASKS),
]

# The twins add the same float32 terms in another order, over two steps of training.
TWIN_TOLERANCE = 1e-5
PROMPT = "A name"
# Keras warns when it loads a KerasHub model, as that has its own `compile` and a new optimizer.
loads_a_task = pytest.mark.filterwarnings("ignore:.*(of model loading|Skipping variable loading)")


class Batch(NamedTuple):
    """What a KerasHub preprocessor returns."""

    inputs: dict
    labels: Any
    weights: Any


def oracle_perplexity(model):
    batch = Batch(*model.preprocessor(TEXTS))
    logits = array(model(batch.inputs))
    return oracle.perplexity(array(batch.labels), logits, array(batch.weights))


def test_the_metric_does_not_score_padding():
    model = tiny_keras_hub.gpt2()
    model.compile(metrics=[Perplexity(from_logits=True)])

    logs = model.evaluate(TEXTS, return_dict=True, verbose=0)

    assert_close(logs["perplexity"], oracle_perplexity(model))


# Input.


@pytest.fixture(scope="module")
def untrained():
    fused = FusedHead(tiny_keras_hub.gpt2())
    fused.compile("adam", TokenCrossentropy(), metrics=[Perplexity(from_logits=True)])
    return fused


def grain_dataset(texts):
    import grain

    return grain.MapDataset.source(texts).batch(len(texts))


def grain_iterable(texts):
    return grain_dataset(texts).to_iter_dataset()


def pandas_series(texts):
    return pytest.importorskip("pandas").Series(texts)


def tf_tensor(texts):
    return pytest.importorskip("tensorflow").constant(texts)


def array_of_objects(texts):
    return np.array(texts, dtype=object)


# Keras warns at the end of a data set that does not say how long it is.
@pytest.mark.filterwarnings("ignore:Your input ran out of data")
@pytest.mark.parametrize(
    "hold",
    [list, np.array, array_of_objects, pandas_series, tf_tensor, grain_dataset, grain_iterable],
)
def test_a_fused_head_takes_text_in_each_form_and_does_not_score_padding(untrained, hold):
    logs = untrained.evaluate(hold(TEXTS), return_dict=True, verbose=0)

    assert_close(logs["perplexity"], oracle_perplexity(untrained.model))


def test_a_fused_head_takes_a_tf_dataset_of_text():
    tf = pytest.importorskip("tensorflow")
    model = tiny_keras_hub.gpt2()
    batch = keras.tree.map_structure(keras.ops.convert_to_numpy, model.preprocessor(TEXTS))
    expected = oracle_perplexity(model)
    # Inside `tf.data`, the real preprocessor would need tensorflow-text.
    model.preprocess_samples = lambda texts: batch
    fused = FusedHead(model)
    fused.compile(metrics=[Perplexity(from_logits=True)], **EAGER_OPTIONS)

    logs = fused.evaluate(tf.data.Dataset.from_tensors(TEXTS), return_dict=True, verbose=0)

    assert_close(logs["perplexity"], expected)


def test_a_fused_head_takes_ids_though_the_model_has_a_preprocessor(untrained):
    batch = Batch(*untrained.preprocessor(TEXTS))

    logs = evaluate_logs(untrained, batch.inputs, batch.labels, sample_weight=batch.weights)

    assert_close(logs["perplexity"], oracle_perplexity(untrained.model))


def test_a_fused_head_tests_and_predicts_one_batch_of_text(untrained):
    untrained.reset_metrics()
    logs = untrained.test_on_batch(TEXTS, return_dict=True)
    logits = untrained.predict_on_batch(TEXTS)

    batch = Batch(*untrained.preprocessor(TEXTS))
    predicted = oracle.perplexity(array(batch.labels), logits, array(batch.weights))
    assert_close(logs["perplexity"], predicted)


# Settings.


def test_a_fused_head_trains_with_the_compile_that_the_model_came_with():
    model = tiny_keras_hub.gpt2()
    loss_before = model.evaluate(TEXTS, return_dict=True, verbose=0)["loss"]

    history = FusedHead(model).fit(TEXTS, shuffle=False, verbose=0).history

    assert history.keys() == {"loss", "sparse_categorical_accuracy"}
    assert_close(history["loss"], loss_before)
    assert int(model.optimizer.iterations) == 1


def test_the_preprocessor_and_the_sampler_are_set_on_the_model():
    model = tiny_keras_hub.gpt2()
    fused = FusedHead(model)
    sampler = type(model.sampler)(k=2)

    fused.preprocessor = None
    fused.sampler = sampler

    assert model.preprocessor is None
    assert model.sampler is sampler


# The same script, with and without a `FusedHead`.


class Tuned(NamedTuple):
    lm: keras.Model
    history: dict
    checkpoint: Any
    generated_in_callback: list[str]


def with_lora(lm):
    keras.utils.set_random_seed(1)  # LoRA's first factor is random.
    lm.backbone.enable_lora(2)
    return lm


def fine_tune(lm, folder):
    with_lora(lm).compile(
        keras.optimizers.SGD(0.5),
        keras_loss(),
        weighted_metrics=[Perplexity(from_logits=True), "accuracy"],
        sampler="greedy",
    )
    checkpoint = folder / "last.weights.h5"
    generated = []

    def generate(epoch, logs):
        generated.append(lm.generate(PROMPT))

    callbacks = [
        keras.callbacks.ModelCheckpoint(checkpoint, save_weights_only=True),
        keras.callbacks.LambdaCallback(on_epoch_end=generate),
    ]
    fit = lm.fit(
        TEXTS,
        validation_data=(TEXTS[:1],),
        epochs=2,
        shuffle=False,
        callbacks=callbacks,
        verbose=0,
    )
    return Tuned(lm, fit.history, checkpoint, generated)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return fine_tune(tiny_keras_hub.gpt2(), tmp_path_factory.mktemp("plain"))


@pytest.fixture(scope="module")
def fused(tmp_path_factory):
    # Logits this small would otherwise simply be built.
    with routing.using(first="blocks"):
        return fine_tune(FusedHead(tiny_keras_hub.gpt2()), tmp_path_factory.mktemp("fused"))


def test_fine_tuning_on_text_gives_the_logs_and_weights_of_the_plain_model(fused, plain):
    assert fused.history.keys() == plain.history.keys()
    for name, values in fused.history.items():
        assert_close(values, plain.history[name], rtol=TWIN_TOLERANCE)
    for weight, expected in zip(fused.lm.weights, plain.lm.weights, strict=True):
        assert_close(weight, array(expected), atol=TWIN_TOLERANCE)
    assert fused.history["loss"][1] < fused.history["loss"][0]


def test_a_fused_head_generates_what_the_plain_model_does_during_and_after_training(fused, plain):
    assert fused.generated_in_callback == plain.generated_in_callback
    assert fused.lm.generate(PROMPT) == plain.lm.generate(PROMPT)


def assert_has_the_last_perplexity(model, tuned):
    assert_close(oracle_perplexity(model), oracle_perplexity(tuned.lm), rtol=TWIN_TOLERANCE)


@loads_a_task
def test_the_plain_model_and_a_fused_head_load_each_others_checkpoints(fused, plain):
    new_plain = tiny_keras_hub.gpt2()
    new_fused = with_lora(FusedHead(tiny_keras_hub.gpt2()))

    new_plain.load_weights(fused.checkpoint)
    new_fused.load_weights(plain.checkpoint)

    assert_has_the_last_perplexity(new_plain, fused)
    assert_has_the_last_perplexity(new_fused, plain)


def test_a_fused_head_saves_the_model_as_a_preset(fused, tmp_path):
    import keras_hub

    fused.lm.save_to_preset(str(tmp_path))

    assert_has_the_last_perplexity(keras_hub.models.CausalLM.from_preset(str(tmp_path)), fused)


@loads_a_task
def test_a_saved_or_pickled_fused_head_keeps_its_optimizer_and_its_preprocessor(fused, tmp_path):
    fused.lm.save(tmp_path / "fused.keras")

    loaded = keras.saving.load_model(tmp_path / "fused.keras")
    unpickled = pickle.loads(pickle.dumps(fused.lm))

    for opened in (loaded, unpickled):
        assert int(opened.optimizer.iterations) == 2
        assert_has_the_last_perplexity(opened, fused)
