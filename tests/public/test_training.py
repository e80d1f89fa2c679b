"""The metrics and the loss inside Keras: `compile`, `fit`, `evaluate`, callbacks and saving."""

import math

import keras
import numpy as np
import pytest
from support import oracle
from support.helpers import (
    BACKEND,
    FLOAT32_RTOL,
    STEPS,
    array,
    assert_close,
    keras_loss,
    language_model,
    only,
    padded_text,
    trains,
)
from support.tiny_keras import frozen_optimizer

from keras_perplexity import BitsPerByte, Perplexity, TokenCrossentropy

VOCAB_SIZE = 11
PADDING_ID = 0
INPUTS, LABELS = padded_text(sequences=8, vocabulary=VOCAB_SIZE)
# The first sequence has a weight of 0.
SEQUENCE_WEIGHTS = np.linspace(0, 2, 8, dtype="float32")
BYTES_PER_TOKEN = 2

# Two losses round differently, and each step of training carries the difference forward.
FLOAT32_TRAINING_TOLERANCE = 1e-5
MIXED_TRAINING_TOLERANCE = 1e-2


def evaluate(model, labels=LABELS, **kwargs):
    """Call Keras from this file, because a test checks that a warning points here."""
    return model.evaluate(INPUTS, labels, return_dict=True, verbose=0, **kwargs)


@pytest.fixture(scope="module", params=STEPS, ids=str)
def masking_model(request):
    """A model that masks padding and never learns, compiled in each way to run a step."""
    model = language_model(mask_zero=True)
    model.compile(
        optimizer=frozen_optimizer(),
        loss=TokenCrossentropy(),
        metrics=[
            Perplexity(from_logits=True),
            BitsPerByte(token_bytes=[BYTES_PER_TOKEN] * VOCAB_SIZE, from_logits=True),
        ],
        weighted_metrics=[Perplexity(from_logits=True, name="weighted")],
        **request.param,
    )
    return model


def batch_size_for(model):
    """Leave a smaller last batch, except where that would cost a second `torch.compile`."""
    if BACKEND == "torch" and model.jit_compile:
        return 4
    return 3


def assert_logs_honour_mask_and_weights(logs, model):
    logits = array(model(INPUTS))
    token_weights = np.where(INPUTS == PADDING_ID, 0, SEQUENCE_WEIGHTS[:, None])
    weighted = oracle.perplexity(LABELS, logits, weights=token_weights)
    # A metric that is not among the `weighted_metrics` still leaves out tokens of weight 0.
    unweighted = oracle.perplexity(LABELS, logits, weights=token_weights != 0)
    bits_per_byte = math.log2(unweighted) / BYTES_PER_TOKEN

    assert logs["perplexity"] == pytest.approx(unweighted, rel=FLOAT32_RTOL)
    assert logs["weighted"] == pytest.approx(weighted, rel=FLOAT32_RTOL)
    assert logs["bits_per_byte"] == pytest.approx(bits_per_byte, rel=FLOAT32_RTOL)


def test_evaluate_honours_the_mask_and_the_weights(masking_model):
    batch_size = batch_size_for(masking_model)

    logs = evaluate(masking_model, sample_weight=SEQUENCE_WEIGHTS, batch_size=batch_size)

    assert_logs_honour_mask_and_weights(logs, masking_model)


@trains
def test_fit_honours_the_mask_and_the_weights(masking_model):
    batch_size = batch_size_for(masking_model)

    history = masking_model.fit(
        INPUTS, LABELS, sample_weight=SEQUENCE_WEIGHTS, batch_size=batch_size, verbose=0
    ).history

    first_epoch_logs = {name: values[0] for name, values in history.items()}
    assert_logs_honour_mask_and_weights(first_epoch_logs, masking_model)


@pytest.mark.keras
def test_a_standalone_call_honours_the_keras_mask():
    model = language_model(mask_zero=True, activation="softmax")
    probabilities = model(INPUTS)

    result = Perplexity()(LABELS, probabilities)

    expected = oracle.perplexity(
        LABELS, array(probabilities), weights=INPUTS != PADDING_ID, from_logits=False
    )
    assert_close(result, expected)


@trains
def test_weights_can_mark_the_padding_of_a_recurrent_model():
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.layers.Embedding(VOCAB_SIZE, 4),
            keras.layers.GRU(4, return_sequences=True),
            keras.layers.Dense(VOCAB_SIZE),
        ]
    )
    model.compile(
        optimizer=frozen_optimizer(), loss=keras_loss(), metrics=[Perplexity(from_logits=True)]
    )
    weights = np.float32(LABELS != PADDING_ID)

    history = model.fit(INPUTS, LABELS, sample_weight=weights, verbose=0).history

    logits = array(model(INPUTS))
    assert_close(history["perplexity"][0], oracle.perplexity(LABELS, logits, weights))


def train_with(loss, policy):
    """Return a model with that dtype policy after three epochs, always from the same start."""
    keras.config.set_dtype_policy(policy)
    try:
        model = language_model(mask_zero=True)
    finally:
        keras.config.set_dtype_policy("float32")
    model.compile(
        optimizer=keras.optimizers.SGD(learning_rate=0.5),
        loss=loss,
        metrics=[Perplexity(from_logits=True, mask_token_id=PADDING_ID)],
    )
    model.fit(INPUTS, LABELS, epochs=3, shuffle=False, verbose=0)
    return model


@trains
@pytest.mark.parametrize(
    ("policy", "tolerance"),
    [
        pytest.param("float32", FLOAT32_TRAINING_TOLERANCE, id="float32"),
        pytest.param("mixed_bfloat16", MIXED_TRAINING_TOLERANCE, id="mixed_bfloat16"),
        pytest.param("mixed_float16", MIXED_TRAINING_TOLERANCE, id="mixed_float16"),
    ],
)
def test_training_takes_the_same_steps_as_with_the_keras_loss(policy, tolerance):
    reference = train_with(keras_loss(), policy)

    model = train_with(TokenCrossentropy(), policy)

    for weight, reference_weight in zip(model.weights, reference.weights, strict=True):
        assert_close(weight, array(reference_weight), atol=tolerance)
    for name, reference_values in reference.history.history.items():
        assert model.history.history[name] == pytest.approx(reference_values, rel=tolerance)


@pytest.mark.keras
def test_each_output_of_a_model_has_its_own_metric():
    base = language_model()
    output_b = keras.layers.Dense(VOCAB_SIZE, name="b")(base.output)
    output_a = keras.layers.Identity(name="a")(base.output)
    model = keras.Model(base.input, [output_a, output_b])
    metric_a = Perplexity(from_logits=True)
    metric_b = Perplexity(from_logits=True, mask_token_id=PADDING_ID)
    model.compile(loss=[TokenCrossentropy(), TokenCrossentropy()], metrics=[[metric_a], [metric_b]])

    logs = evaluate(model, labels=[LABELS, LABELS])

    logits_a, logits_b = model(INPUTS)
    expected_a = oracle.perplexity(LABELS, array(logits_a))
    expected_b = oracle.perplexity(LABELS, array(logits_b), weights=LABELS != PADDING_ID)
    assert logs["a_perplexity"] == pytest.approx(expected_a, rel=FLOAT32_RTOL)
    assert logs["b_perplexity"] == pytest.approx(expected_b, rel=FLOAT32_RTOL)


@trains
@pytest.mark.keras
def test_callbacks_know_that_a_lower_perplexity_is_better(tmp_path):
    model = language_model()
    model.compile(
        optimizer=keras.optimizers.SGD(learning_rate=0.3),
        loss=TokenCrossentropy(),
        metrics=[Perplexity(from_logits=True)],
    )
    monitor = "val_perplexity"
    callbacks = [
        keras.callbacks.EarlyStopping(monitor=monitor),
        keras.callbacks.ModelCheckpoint(tmp_path / "m.keras", monitor=monitor, save_best_only=True),
        keras.callbacks.ReduceLROnPlateau(monitor=monitor, patience=0),
    ]

    history = model.fit(
        INPUTS, LABELS, epochs=3, validation_data=(INPUTS, LABELS), callbacks=callbacks, verbose=0
    ).history

    first, second, third = history[monitor]
    assert first > second > third
    for callback in callbacks:
        assert callback.best == third


@pytest.mark.keras
def test_a_saved_model_gives_the_same_figures_when_loaded(tmp_path):
    model = language_model()
    model.compile(
        loss=TokenCrossentropy(mask_token_id=np.int64(PADDING_ID)),
        metrics=[
            Perplexity(from_logits=True, mask_token_id=[0, 1]),
            BitsPerByte(token_bytes=np.arange(VOCAB_SIZE), from_logits=True),
        ],
    )
    logs = evaluate(model)
    # Keras warns when it loads an optimizer that was saved before it was built.
    model.optimizer.build(model.trainable_weights)
    path = tmp_path / "model.keras"

    model.save(path)
    loaded = keras.saving.load_model(path)

    assert evaluate(loaded) == logs


@trains
@pytest.mark.filterwarnings("ignore:__array__ implementation")  # Keras causes this on torch.
def test_a_diverged_model_reports_nan_and_keeps_training():
    model = language_model()
    output_layer = model.layers[-1]
    output_layer.bias.assign(np.full(VOCAB_SIZE, np.nan))
    model.compile(optimizer="sgd", loss=TokenCrossentropy(), metrics=[Perplexity(from_logits=True)])

    with pytest.warns(UserWarning, match="The loss is NaN. Either the model has diverged"):
        history = model.fit(INPUTS, LABELS, epochs=2, verbose=0).history

    assert_close(history["perplexity"], [math.nan, math.nan])


@only("jax", "tensorflow")
def test_evaluate_names_the_cause_of_nan():
    model = language_model()
    model.compile(loss=keras_loss(), metrics=[Perplexity(from_logits=False)])
    cause = "from_logits=True"

    with pytest.warns(UserWarning, match=cause) as caught:
        logs = evaluate(model)

    assert math.isnan(logs["perplexity"])
    # `pytest.warns` records every warning, even those that the project's filters ignore. JAX 0.12
    # gives one of its own about int64 in `evaluate`, so ours are picked out by their message.
    our_warnings = [warning for warning in caught if cause in str(warning.message)]
    assert {warning.filename for warning in our_warnings} == {__file__}


@only("jax")
def test_a_softmax_model_scored_as_logits_gives_nan_and_a_warning_on_jax():
    model = language_model(activation="softmax")
    model.compile(loss=keras_loss(), metrics=[Perplexity(from_logits=True)])

    with pytest.warns(UserWarning, match="holds probabilities"):
        logs = evaluate(model)

    assert math.isnan(logs["perplexity"])
