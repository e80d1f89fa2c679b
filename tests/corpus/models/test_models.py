"""Models that would give a wrong corpus figure are refused, and sound ones are not."""

import gc
import weakref

import keras
import numpy as np
import pytest
from support import oracle
from support.corpora import IDS, V, bigram, causal, evaluate
from support.helpers import BACKEND, array, assert_close, language_model, only, softmax, trains

from keras_perplexity import FusedHead

layers = keras.layers


def sequential(*middle, shape=None, vocabulary=V):
    keras.utils.set_random_seed(0)
    start = [keras.Input(batch_shape=shape or (None, None), dtype="int32")]
    return keras.Sequential(
        [*start, layers.Embedding(vocabulary, 8), *middle, layers.Dense(vocabulary)]
    )


def through(layer):
    ids = keras.Input((None,), dtype="int32")
    return keras.Model(ids, layers.Dense(V)(layer(layers.Embedding(V, 8)(ids))))


def with_memory():
    seen = []
    return lambda ids: seen.append(1) or array(causal(ids)) * len(seen)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (
            lambda: sequential(layers.Bidirectional(layers.GRU(4, return_sequences=True))),
            "not causal",
        ),
        (lambda: through(lambda x: layers.MultiHeadAttention(1, 4)(x, x) + x), "not causal"),
        (lambda: sequential(layers.Conv1D(8, 3, padding="same")), "not causal"),
        (lambda: lambda ids: np.eye(V)[np.roll(array(ids).astype(int), -1, 1)], "not causal"),
        (
            lambda: through(lambda x: layers.Lambda(keras.ops.copy)(x) * np.nan),
            "Document 0: .* NaN",
        ),
        (lambda: lambda ids, m=sequential(layers.Dropout(0.1)): m(ids, training=True), "dropout"),
        (
            lambda: sequential(
                layers.LSTM(4, return_sequences=True, stateful=True), shape=(1, None)
            ),
            "stateful",
        ),
        (with_memory, "keeps state"),
        (lambda: language_model(V, activation="softmax"), "softmax"),
        (lambda: lambda ids: softmax(array(causal(ids))[..., :3]), "holds probabilities"),
        (lambda: lambda ids: [causal(ids), causal(ids)], "Pick the right part"),
        (
            lambda: lambda ids: array(causal(ids)) + np.ones((7, V))[np.arange(ids.shape[1])],
            "lower `context_length`",
        ),
        (lambda: sequential(shape=(None, 4)), "input has length 4"),
    ],
)
def test_models_that_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        evaluate([1, 2] * 9, build(), context_length=16)


@only("jax", "tensorflow")
def test_dropout_that_a_compiled_model_leaves_on():
    class Careless(layers.Dropout):
        def call(self, x):
            return super().call(x, training=True)

    model = sequential(Careless(0.1))
    model.jit_compile = True
    with pytest.raises(ValueError, match="dropout"):
        evaluate(IDS, model)


@only("numpy")
def test_nan_says_where_and_keeps_the_documents_before():
    table = np.zeros((40, 40))
    table[39] = np.nan
    documents = [[1, 39, 2] if i == 57 else [1, 2, 3] for i in range(81)]
    with pytest.raises(ValueError, match=r"Document 57: .* NaN") as caught:
        evaluate(documents, table.__getitem__, batch_size=8)
    assert len(caught.value.partial_report.documents) == 56


@pytest.mark.keras
@pytest.mark.parametrize("shape", [(None, 5), (3, 5), (1, None)])
def test_a_fixed_length_or_batch_size(shape):
    documents = [IDS, IDS[:3], IDS[::-1]]
    fixed, free = (
        sequential(layers.Conv1D(8, 2, padding="causal"), shape=s) for s in (shape, None)
    )
    assert evaluate(documents, fixed).nll == pytest.approx(evaluate(documents, free).nll)


def test_a_sequential_model_that_its_first_batch_built():
    model = keras.Sequential([layers.Embedding(V, 8), layers.Dense(V)])
    model(np.ones((2, 3), "int32"))
    expected = oracle.nll([IDS[1:]], array(model(np.array([IDS[:-1]])))).sum()
    assert evaluate(IDS, model, context_length=8).nll == pytest.approx(expected)


@pytest.mark.keras
def test_a_keras_model_is_split_unasked(routes):
    model, ids = sequential(vocabulary=2100), np.arange(0, 2100, 9)
    expected = oracle.nll(ids[None, 1:], array(model(ids[None, :-1]))).sum()
    assert evaluate(ids, FusedHead(model), context_length=64).nll == pytest.approx(expected)
    assert {"tiles", "built_logits"} & set(routes())


@trains
def test_a_model_is_compiled_once_and_its_changes_still_count():
    class Scaled(layers.Layer):
        calls, scale = 0, 1.0

        def call(self, x):
            Scaled.calls += 1
            return x * self.scale

    layer = Scaled()
    model = sequential(layer)
    model.jit_compile = BACKEND != "torch"

    def check():
        expected = oracle.nll([IDS[1:]], array(model(np.array([IDS[:-1]])))).sum()
        before = Scaled.calls
        assert evaluate(IDS, model).nll == pytest.approx(expected)
        return Scaled.calls - before

    check()
    model.weights[0].assign(model.weights[0] * 30)
    assert check() == 0 or BACKEND == "torch"
    layer.scale = 3.0
    assert check() > 0
    alive = weakref.ref(model)
    model = None
    gc.collect()
    assert alive() is None


def divergence_oracle(ids, model, reference, from_logits=True):
    q, p = (
        oracle.log_probabilities(array(f(ids[None, :-1])), from_logits) for f in (model, reference)
    )
    with np.errstate(invalid="ignore"):
        divergence = np.where(p == -np.inf, 0, np.exp(p) * (p - q)).sum(-1).mean()
    return divergence, (p.argmax(-1) == q.argmax(-1)).mean()


@pytest.mark.parametrize("size", [3e-4, 4e-3, 1, 200])
def test_divergence_from_a_reference(size, tmp_path):
    rng = np.random.default_rng(0)
    table = 3 * rng.standard_normal((32, 50_257), "float32") - 100
    table[:, 40] = -np.inf
    changed = table + np.float32(size) * rng.standard_normal(table.shape, "float32")
    model, reference = (lambda x, t=t: t[array(x).astype(int)] for t in (changed, table))
    ids = rng.integers(32, size=41)
    report = evaluate([ids[:21], ids[20:]], model, reference=reference, context_length=8)
    divergence, agreement = divergence_oracle(ids, model, reference)
    assert_close(report.kl_divergence, divergence, rtol=2e-3 if size < 1 else 1e-5)
    assert report.top_token_agreement == pytest.approx(agreement)
    low, high = report.interval(of="kl_divergence")
    assert 0 <= low < report.kl_divergence < high
    alone = evaluate([ids[:21], ids[20:]], reference, context_length=8)
    assert report.reference.columns.keys() == alone.columns.keys()
    assert report.reference.nll == pytest.approx(alone.nll)
    assert "KL divergence" in str(report)


def test_divergence_of_probabilities_and_of_split_models():
    ids, models = np.arange(0, 600, 7), [bigram(seed=seed) for seed in (0, 1)]
    model, reference = (lambda x, f=f: 2 * softmax(f(x)) for f in models)
    report = evaluate(ids, model, reference=reference, from_logits=False)
    assert_close(report.kl_divergence, divergence_oracle(ids, *models)[0], rtol=1e-5)
    split = language_model(600)
    report = evaluate(ids, models[0], reference=split, context_length=128)
    assert_close(report.kl_divergence, divergence_oracle(ids, models[0], split)[0], rtol=1e-5)
    with pytest.raises(ValueError, match="one vocabulary"):
        evaluate(IDS, reference=models[0])
    with pytest.raises(ValueError, match="`reference`"):
        evaluate(IDS).kl_divergence  # noqa: B018
