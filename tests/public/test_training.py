"""`compile`, `fit`, `evaluate`, callbacks and saved models."""

import math

import keras
import numpy as np
import pytest
from support import oracle
from support.helpers import (
    BACKEND,
    STEPS,
    array,
    assert_close,
    language_model,
    only,
    padded_text,
    trains,
)

from keras_perplexity import BitsPerByte, Perplexity, TokenCrossentropy

X, Y = padded_text()


def keras_loss():
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def evaluate(model, *data, **kwargs):
    return model.evaluate(*data, return_dict=True, verbose=0, **kwargs)


@pytest.mark.parametrize("options", STEPS, ids=str)
def test_masks_and_weights_in_evaluate_and_fit(options):
    model = language_model(mask_zero=True)
    model.compile(
        keras.optimizers.SGD(0.0),
        TokenCrossentropy(),
        metrics=[Perplexity(True), BitsPerByte([2] * 11, True)],
        weighted_metrics=[Perplexity(True, name="weighted")],
        **options,
    )
    weights, logits = np.linspace(0, 2, 8, dtype="float32"), array(model(X))
    plain = oracle.perplexity(Y, logits, (X != 0) & (weights[:, None] != 0))
    weighted = oracle.perplexity(Y, logits, (X != 0) * weights[:, None])
    size = 4 if BACKEND == "torch" and options["jit_compile"] else 3
    runs = [evaluate(model, X, Y, sample_weight=weights, batch_size=size)]
    if BACKEND != "numpy":
        history = model.fit(X, Y, sample_weight=weights, batch_size=size, verbose=0).history
        runs.append({name: values[0] for name, values in history.items()})
    for logs in runs:
        assert logs["perplexity"] == pytest.approx(plain, rel=2e-6)
        assert logs["weighted"] == pytest.approx(weighted, rel=2e-6)
        assert logs["bits_per_byte"] == pytest.approx(math.log2(plain) / 2, rel=2e-6)


@pytest.mark.keras
def test_keras_mask_in_a_standalone_call():
    p = language_model(mask_zero=True, activation="softmax")(X)
    assert_close(Perplexity()(Y, p), oracle.perplexity(Y, array(p), X != 0, from_logits=False))


@trains
@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16", "mixed_float16"])
def test_training_follows_keras_own_loss(policy):
    keras.config.set_dtype_policy(policy)
    try:
        models = [language_model(mask_zero=True) for _ in range(2)]
    finally:
        keras.config.set_dtype_policy("float32")
    for model, loss in zip(models, [keras_loss(), TokenCrossentropy()], strict=True):
        model.compile(keras.optimizers.SGD(0.5), loss, metrics=[Perplexity(True, 0)])
        model.fit(X, Y, epochs=3, shuffle=False, verbose=0)
    tolerance = 1e-5 if policy == "float32" else 1e-2
    for theirs, ours in zip(models[0].weights, models[1].weights, strict=True):
        assert_close(ours, array(theirs), atol=tolerance)
    for name, values in models[0].history.history.items():
        assert models[1].history.history[name] == pytest.approx(values, rel=tolerance)


@pytest.mark.keras
def test_several_outputs():
    base = language_model()
    other = keras.layers.Dense(11, name="b")(base.output)
    model = keras.Model(base.input, [keras.layers.Identity(name="a")(base.output), other])
    model.compile(
        loss=[TokenCrossentropy(), TokenCrossentropy()],
        metrics=[[Perplexity(True)], [Perplexity(True, 0)]],
    )
    logs, (a, b) = evaluate(model, X, [Y, Y]), map(array, model(X))
    assert logs["a_perplexity"] == pytest.approx(oracle.perplexity(Y, a), rel=2e-6)
    assert logs["b_perplexity"] == pytest.approx(oracle.perplexity(Y, b, Y != 0), rel=2e-6)


@trains
@pytest.mark.keras
def test_callbacks_minimize_in_auto_mode(tmp_path):
    model = language_model()
    model.compile(keras.optimizers.SGD(0.3), TokenCrossentropy(), metrics=[Perplexity(True)])
    stop = keras.callbacks.EarlyStopping("val_perplexity")
    save = keras.callbacks.ModelCheckpoint(tmp_path / "m.keras", "val_perplexity", 0, True)
    slow = keras.callbacks.ReduceLROnPlateau("val_perplexity", patience=0)
    logs = model.fit(
        X, Y, epochs=3, validation_data=(X, Y), callbacks=[stop, save, slow], verbose=0
    )
    values = logs.history["val_perplexity"]
    assert values[0] > values[1] > values[2] == stop.best == save.best == slow.best


@pytest.mark.keras
def test_save_and_load(tmp_path):
    model = language_model()
    metrics = [Perplexity(True, [0, 1]), BitsPerByte(np.arange(11), True)]
    model.compile(loss=TokenCrossentropy(np.int64(0)), metrics=metrics)
    before = evaluate(model, X, Y)
    model.optimizer.build(model.trainable_weights)
    model.save(tmp_path / "model.keras")
    assert evaluate(keras.saving.load_model(tmp_path / "model.keras"), X, Y) == before


@trains
def test_a_diverged_model_keeps_training():
    model = language_model()
    model.weights[-1].assign(np.full(11, np.nan))
    model.compile("sgd", TokenCrossentropy(), metrics=[Perplexity(True)])
    assert (
        np.isnan(model.fit(X, Y, epochs=2, verbose=0).history["perplexity"]).tolist() == [True] * 2
    )


@only("jax", "tensorflow")
@pytest.mark.filterwarnings("ignore:__array__ implementation")  # From within Keras 3.12.
def test_evaluate_names_the_cause_of_nan():
    model = language_model()
    model.compile(loss=keras_loss(), metrics=[Perplexity()])
    with pytest.warns(UserWarning, match="from_logits=True") as caught:
        assert math.isnan(evaluate(model, X, Y)["perplexity"])
    assert {w.filename for w in caught if w.category is UserWarning} == {__file__}


@only("jax")
@pytest.mark.filterwarnings("ignore:__array__ implementation")
def test_a_softmax_model_is_refused_on_jax():
    model = language_model(activation="softmax")
    model.compile(loss=TokenCrossentropy(), metrics=[Perplexity(True)])
    with pytest.warns(UserWarning, match="holds probabilities"):
        assert np.isnan(list(evaluate(model, X, Y).values())).all()


@trains
def test_a_recurrent_model_with_padding_marked_by_weights():
    keras.utils.set_random_seed(0)
    layers = keras.layers
    model = keras.Sequential([layers.Embedding(11, 4), layers.GRU(4, return_sequences=True)])
    model.add(layers.Dense(11))
    model.compile(keras.optimizers.SGD(0.0), keras_loss(), metrics=[Perplexity(True)])
    logs = model.fit(X, Y, sample_weight=np.float32(Y != 0), verbose=0).history
    assert_close(logs["perplexity"][0], oracle.perplexity(Y, array(model(X)), Y != 0))
