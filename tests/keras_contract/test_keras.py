"""What Keras withholds from metrics, and each undocumented behaviour that `_keras.py` uses."""

import keras
import numpy as np
import pytest
from support import oracle
from support.helpers import (
    BACKEND,
    SEVERAL_STEPS,
    STEPS,
    array,
    assert_close,
    language_model,
    padded_text,
    python,
    tensor,
    trains,
)

from keras_perplexity import BitsPerByte, Perplexity, TokenCrossentropy
from keras_perplexity._keras import internals as _keras

pytestmark = pytest.mark.keras
X, Y = padded_text()
WEIGHTS = np.float32(Y % 3 + 0.5) * (Y != 0)
VERSION = tuple(map(int, keras.__version__.split(".")[:3]))


def compile_model(model, metrics, **options):
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(0.0), loss, metrics=metrics, **options)


def evaluate_and_fit(model, *data, **options):
    yield model.evaluate(*data, return_dict=True, verbose=0, **options)
    if BACKEND != "numpy":
        history = model.fit(*data, verbose=0, **options).history
        yield {name: values[0] for name, values in history.items()}


@pytest.mark.parametrize("options", [STEPS[0], SEVERAL_STEPS], ids=str)
def test_weight_zero_is_never_scored(options):
    """test_training.py has the compiled steps."""
    model = language_model()
    compile_model(model, [Perplexity(True), "accuracy"], **options)
    logits = array(model(X))
    for logs in evaluate_and_fit(model, X, Y, sample_weight=WEIGHTS, batch_size=4):
        assert_close(logs["perplexity"], oracle.perplexity(Y, logits, WEIGHTS != 0))
        assert_close(logs["accuracy"], (logits.argmax(-1) == Y).mean())
    assert_close(Perplexity(True)(Y, model(X)), oracle.perplexity(Y, logits))


@pytest.mark.parametrize("form", ["list", "dict", "shared"])
def test_each_output_has_its_own_weights(form):
    base = language_model()
    outputs = {name: keras.layers.Dense(11, name=name)(base.output) for name in "za"}
    weights = {"z": WEIGHTS, "a": np.float32(Y % 2)}
    if form == "shared":
        weights = dict.fromkeys("za", np.float32(Y[:, :1] % 2))
    pack = dict if form == "dict" else lambda x: list(x.values())
    model = keras.Model(base.input, pack(outputs))
    metrics = {name: [Perplexity(True)] for name in "za"}
    model.compile(loss=pack(dict.fromkeys("za", TokenCrossentropy())), metrics=pack(metrics))
    given = weights["a"][:, 0] if form == "shared" else pack(weights)
    logs = next(evaluate_and_fit(model, X, pack({"z": Y, "a": Y}), sample_weight=given))
    for name, output in outputs.items():
        logits = array(keras.Model(base.input, output)(X))
        assert_close(logs[f"{name}_perplexity"], oracle.perplexity(Y, logits, weights[name] != 0))


def test_a_subclass_that_shifts_its_arguments_gets_the_weights():
    class Shifted(Perplexity):
        def update_state(self, y_true, y_pred, sample_weight=None):
            super().update_state(y_true[:, 1:], y_pred[:, :-1], sample_weight[:, 1:])

    model = language_model()
    compile_model(model, [Shifted(True)])
    expected = oracle.perplexity(Y[:, 1:], array(model(X))[:, :-1], WEIGHTS[:, 1:] != 0)
    for logs in evaluate_and_fit(model, X, Y, sample_weight=WEIGHTS):
        assert_close(logs["perplexity"], expected)


def test_the_changelogs_way_to_score_weight_zero():
    class Everything(keras.Model):
        def compute_metrics(self, x, y, y_pred, sample_weight=None):
            return super().compute_metrics(x, y, y_pred)

    base = language_model()
    model = Everything(base.input, base.output)
    compile_model(model, [Perplexity(True)])
    logs = next(evaluate_and_fit(model, X, Y, sample_weight=WEIGHTS))
    assert_close(logs["perplexity"], oracle.perplexity(Y, array(model(X))))


@trains
@pytest.mark.parametrize("options", STEPS[:2] if BACKEND == "jax" else [{}], ids=str)
def test_the_mask_reaches_our_metric_in_fit_and_keras_own_is_unchanged(options):
    model = language_model(mask_zero=True)
    theirs = keras.metrics.SparseCategoricalCrossentropy("theirs", from_logits=True)
    compile_model(model, [Perplexity(True), theirs], **options)
    logits = array(model(X))
    logs = model.fit(X, Y, verbose=0).history
    assert_close(logs["perplexity"][0], oracle.perplexity(Y, logits, X != 0))
    seen = 1 if BACKEND == "jax" else X != 0  # There Keras drops the mask.
    assert_close(logs["theirs"][0], np.log(oracle.perplexity(Y, logits, seen)))


@pytest.mark.only("numpy")
def test_importing_changes_nothing_in_keras():
    script = (
        "import keras; before = dict(vars(keras.Model)); import keras_perplexity as kp;"
        "kp.TokenCrossentropy(); print(before == dict(vars(keras.Model)))"
    )
    assert python("-c", script).strip() == "True"


def test_state_tree_with_several_metrics():
    def build():
        model = language_model()
        metrics = [Perplexity(True), BitsPerByte([2] * 11, True)]
        compile_model(model, metrics, weighted_metrics=[Perplexity(True)])
        return model

    model, twin = build(), build()
    logs = next(evaluate_and_fit(model, X, Y, sample_weight=WEIGHTS))
    next(evaluate_and_fit(twin, X[:1], Y[:1]))
    assert model.get_state_tree()["metrics_variables"].keys() >= {"perplexity", "bits_per_byte"}
    twin.set_state_tree({"metrics_variables": model.get_state_tree()["metrics_variables"]})
    assert {k: float(v) for k, v in twin.get_metrics_result().items()} == pytest.approx(logs)


def test_scopes_and_marks():
    assert (_keras.is_building(), _keras.is_stateless()) == (False, False)
    with keras.SymbolicScope(), keras.StatelessScope():
        assert (_keras.is_building(), _keras.is_stateless()) == (True, True)
    x, mask = tensor(WEIGHTS), tensor(Y != 0)
    assert _keras.mask_of(x) is None
    assert (array(_keras.mask_of(_keras.attach_mask(x, mask))) == (Y != 0)).all()


# Two faults of Keras's own, which no metric can see. When one is mended, change the FAQ.


@trains
@pytest.mark.filterwarnings("ignore:Layer .* does not support masking")
@pytest.mark.parametrize("kind", ["LSTM", "GRU", "SimpleRNN"])
def test_recurrent_layers_drop_the_mask_in_keras_3_16_0(kind):
    embedded = keras.layers.Embedding(11, 4, mask_zero=True)(X)
    hidden = getattr(keras.layers, kind)(11, return_sequences=True)(embedded)
    scored = 1 if VERSION == (3, 16, 0) else X != 0
    assert_close(Perplexity(True)(Y, hidden), oracle.perplexity(Y, array(hidden), scored))


@trains
def test_class_weight_gives_each_sequence_the_weight_of_where_its_largest_label_stands():
    model, table = language_model(), np.arange(1.0, 12)
    optimizer = keras.optimizers.SGD(0.0)
    model.compile(optimizer, TokenCrossentropy(), weighted_metrics=[Perplexity(True)])
    logs = model.fit(X, Y, class_weight=dict(enumerate(table)), verbose=0).history
    weights = table[Y.argmax(-1)][:, None]
    assert_close(logs["perplexity"][0], oracle.perplexity(Y, array(model(X)), weights))
