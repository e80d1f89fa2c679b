"""What the package changes in Keras, and that everything else stays as it was.

Keras gives no `sample_weight` to the metrics in `compile(metrics=...)`, and on JAX it drops the
mask during `fit`. The package wraps a few methods of `keras.Model`, so that its own metrics
still leave padding out. These tests notice when a release of Keras breaks a wrapper.
"""

from typing import NamedTuple

import keras
import numpy as np
import pytest
from support import oracle
from support.helpers import (
    BACKEND,
    EAGER_OPTIONS,
    SEVERAL_STEPS,
    STEPS,
    array,
    assert_close,
    keras_loss,
    language_model,
    only,
    padded_text,
    python,
    trains,
)
from support.tiny_keras import evaluate_logs, fit_logs, frozen_optimizer

from keras_perplexity import BitsPerByte, Perplexity, TokenCrossentropy

pytestmark = pytest.mark.keras

VOCAB_SIZE = 11
INPUTS, LABELS = padded_text(vocabulary=VOCAB_SIZE)
# Padding has the weight 0. The other weights vary, which shows a metric that applies them.
WEIGHTS = np.where(LABELS != 0, LABELS % 3 + 0.5, 0).astype("float32")


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(evaluate_logs, id="evaluate"),
        pytest.param(fit_logs, id="fit", marks=trains),
    ],
)
def run_for_logs(request):
    """Run a test once with `evaluate` and once with `fit`."""
    return request.param


def compile_model(model, metrics, **options):
    """Compile with Keras's own loss, so that only the metrics come from this package."""
    loss = keras_loss()
    model.compile(frozen_optimizer(), loss, metrics=metrics, **options)


@only("numpy")
def test_importing_the_package_changes_nothing_in_keras():
    script = """
import keras
attributes_before = dict(vars(keras.Model))

import keras_perplexity

print(attributes_before == dict(vars(keras.Model)))
"""

    assert python("-c", script).strip() == "True"


# Positions of weight 0. The tests of training cover the other ways to compile a step.


class WeightedRun(NamedTuple):
    logits: np.ndarray
    logs: dict
    perplexity_after_the_step: np.ndarray


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(EAGER_OPTIONS, id="eager"),
        pytest.param(SEVERAL_STEPS, id="several steps"),
    ],
)
def weighted_run(request, run_for_logs):
    """Run a model with weights, and then call a new metric of ours without any."""
    step_options = request.param
    model = language_model()
    compile_model(model, [Perplexity(from_logits=True), "accuracy"], **step_options)
    logits = array(model(INPUTS))
    logs = run_for_logs(model, INPUTS, LABELS, sample_weight=WEIGHTS, batch_size=4)
    later_result = Perplexity(from_logits=True)(LABELS, model(INPUTS))
    return WeightedRun(logits=logits, logs=logs, perplexity_after_the_step=array(later_result))


def test_our_metric_leaves_out_positions_of_weight_zero(weighted_run):
    expected = oracle.perplexity(LABELS, weighted_run.logits, weights=WEIGHTS != 0)

    assert_close(weighted_run.logs["perplexity"], expected)


def test_a_metric_of_keras_still_scores_positions_of_weight_zero(weighted_run):
    is_correct = weighted_run.logits.argmax(axis=-1) == LABELS

    assert_close(weighted_run.logs["accuracy"], is_correct.mean())


def test_the_weights_of_a_step_do_not_reach_a_later_call(weighted_run):
    expected = oracle.perplexity(LABELS, weighted_run.logits)

    assert_close(weighted_run.perplexity_after_the_step, expected)


def test_a_subclass_that_shifts_its_arguments_gets_the_weights(run_for_logs):
    class ShiftedPerplexity(Perplexity):
        def update_state(self, y_true, y_pred, sample_weight=None):
            super().update_state(y_true[:, 1:], y_pred[:, :-1], sample_weight[:, 1:])

    model = language_model()
    compile_model(model, [ShiftedPerplexity(from_logits=True)])
    logits = array(model(INPUTS))
    expected = oracle.perplexity(LABELS[:, 1:], logits[:, :-1], weights=WEIGHTS[:, 1:] != 0)

    logs = run_for_logs(model, INPUTS, LABELS, sample_weight=WEIGHTS)

    assert_close(logs["perplexity"], expected)


def test_a_model_that_withholds_the_weights_scores_weight_zero():
    """The changelog gives this override to users who want every position scored."""

    class UnweightedModel(keras.Model):
        def compute_metrics(self, x, y, y_pred, sample_weight=None):
            return super().compute_metrics(x, y, y_pred)

    base = language_model()
    model = UnweightedModel(base.input, base.output)
    compile_model(model, [Perplexity(from_logits=True)])

    logs = evaluate_logs(model, INPUTS, LABELS, sample_weight=WEIGHTS)

    assert_close(logs["perplexity"], oracle.perplexity(LABELS, array(model(INPUTS))))


# Models with several outputs.

# Keras sorts the keys of a dictionary, so these are out of order on purpose.
OUTPUT_NAMES = ["z", "a"]
WEIGHTS_BY_OUTPUT = {"z": WEIGHTS, "a": np.float32(LABELS % 2)}
LABELS_BY_OUTPUT = dict.fromkeys(OUTPUT_NAMES, LABELS)


def as_dict(values_by_output):
    return dict(values_by_output)


def as_list(values_by_output):
    return list(values_by_output.values())


def model_with_two_outputs(pack):
    """Return a compiled model, whose outputs have the structure that `pack` gives them."""
    base = language_model()
    outputs = {}
    losses = {}
    metrics = {}
    for name in OUTPUT_NAMES:
        outputs[name] = keras.layers.Dense(VOCAB_SIZE, name=name)(base.output)
        losses[name] = TokenCrossentropy()
        metrics[name] = [Perplexity(from_logits=True)]
    model = keras.Model(base.input, pack(outputs))
    model.compile(loss=pack(losses), metrics=pack(metrics))
    return model


def oracle_perplexity_of_output(model, name, is_scored):
    one_output = keras.Model(model.input, model.get_layer(name).output)
    return oracle.perplexity(LABELS, array(one_output(INPUTS)), weights=is_scored)


@pytest.mark.parametrize("pack", [as_list, as_dict])
def test_each_output_gets_its_own_weights(pack):
    model = model_with_two_outputs(pack)

    logs = evaluate_logs(
        model, INPUTS, pack(LABELS_BY_OUTPUT), sample_weight=pack(WEIGHTS_BY_OUTPUT)
    )

    for name, weights in WEIGHTS_BY_OUTPUT.items():
        expected = oracle_perplexity_of_output(model, name, is_scored=weights != 0)
        assert_close(logs[f"{name}_perplexity"], expected)


def test_one_weight_for_each_sequence_serves_every_output():
    model = model_with_two_outputs(as_list)
    sequence_weights = np.float32(LABELS[:, 0] % 2)
    is_scored = sequence_weights[:, None] != 0

    logs = evaluate_logs(model, INPUTS, as_list(LABELS_BY_OUTPUT), sample_weight=sequence_weights)

    for name in OUTPUT_NAMES:
        expected = oracle_perplexity_of_output(model, name, is_scored)
        assert_close(logs[f"{name}_perplexity"], expected)


# Masks. Only JAX needs a wrapper for them, so there both an eager and a compiled step are tried.

MASKED_STEPS = STEPS if BACKEND == "jax" else [{}]


class MaskedFit(NamedTuple):
    logits: np.ndarray
    logs: dict


@pytest.fixture(scope="module", params=MASKED_STEPS, ids=str)
def masked_fit(request):
    """Fit a model that masks id 0, with our metric beside one of Keras's."""
    step_options = request.param
    model = language_model(mask_zero=True)
    keras_metric = keras.metrics.SparseCategoricalCrossentropy(
        name="crossentropy", from_logits=True
    )
    compile_model(model, [Perplexity(from_logits=True), keras_metric], **step_options)
    logits = array(model(INPUTS))
    return MaskedFit(logits=logits, logs=fit_logs(model, INPUTS, LABELS))


@trains
def test_the_mask_reaches_our_metric_in_fit(masked_fit):
    expected = oracle.perplexity(LABELS, masked_fit.logits, weights=INPUTS != 0)

    assert_close(masked_fit.logs["perplexity"], expected)


@trains
def test_a_metric_of_keras_sees_only_the_mask_that_keras_gives_it(masked_fit):
    is_scored = INPUTS != 0
    if BACKEND == "jax":
        is_scored = np.ones_like(is_scored)  # On JAX, Keras drops the mask.
    expected = np.log(oracle.perplexity(LABELS, masked_fit.logits, weights=is_scored))

    assert_close(masked_fit.logs["crossentropy"], expected)


# State trees, which need a distinct path for each variable.


def model_with_two_metrics_of_one_name():
    model = language_model()
    bits_per_byte = BitsPerByte(token_bytes=[2] * VOCAB_SIZE, from_logits=True)
    compile_model(
        model,
        metrics=[Perplexity(from_logits=True), bits_per_byte],
        weighted_metrics=[Perplexity(from_logits=True)],
    )
    return model


class EvaluatedState(NamedTuple):
    logs: dict
    first_read: dict
    second_read: dict


@pytest.fixture(scope="module")
def evaluated_state():
    """Evaluate a model, and read the state tree of its metrics twice."""
    model = model_with_two_metrics_of_one_name()
    logs = evaluate_logs(model, INPUTS, LABELS, sample_weight=WEIGHTS)
    first_read = model.get_state_tree()["metrics_variables"]
    second_read = model.get_state_tree()["metrics_variables"]
    return EvaluatedState(logs=logs, first_read=first_read, second_read=second_read)


def test_a_state_tree_lists_our_metrics_by_name(evaluated_state):
    assert evaluated_state.first_read.keys() >= {"perplexity", "bits_per_byte"}


def test_a_second_read_of_a_state_tree_gives_the_same_paths_and_values(evaluated_state):
    """The first read gives the variables their paths, and the second must not move them."""
    first_tree = keras.tree.map_structure(array, evaluated_state.first_read)
    second_tree = keras.tree.map_structure(array, evaluated_state.second_read)

    np.testing.assert_equal(second_tree, first_tree)


def test_a_state_tree_carries_every_metric_to_another_model(evaluated_state):
    twin = model_with_two_metrics_of_one_name()
    evaluate_logs(twin, INPUTS[:1], LABELS[:1])  # This builds the metrics of the twin.

    twin.set_state_tree({"metrics_variables": evaluated_state.second_read})

    twin_logs = {name: float(value) for name, value in twin.get_metrics_result().items()}
    assert twin_logs == pytest.approx(evaluated_state.logs)
