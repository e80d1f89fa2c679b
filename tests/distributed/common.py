"""A model, unevenly padded data and the single-device oracle for every kind of replica."""

import keras
import numpy as np
from support import oracle
from support.helpers import array, assert_close

from keras_perplexity import BitsPerByte, FusedHead, Perplexity, TokenCrossentropy
from keras_perplexity._kernels import routes as _routes

V, RATE = 64, 0.5
rng = np.random.default_rng(0)
X, Y = rng.integers(1, V, size=(2, 8, 6), dtype="int32")
# Two batches of four. The second half of the first has nothing to score.
Y *= np.arange(6) < np.array([6, 3, 0, 0, 1, 1, 6, 5])[:, None]
WEIGHTS = rng.uniform(0.5, 2, Y.shape).astype("float32") * (Y != 0)
TABLE = rng.standard_normal((V, V)).astype("float32")
BATCHES = [slice(0, 4), slice(4, 8)]


def build():
    """The logits are rows of a table, so the oracle can take the same steps."""
    table = keras.layers.Embedding(V, V, name="table")
    model = keras.Sequential([keras.Input((6,), dtype="int32"), table])
    table.embeddings.assign(TABLE)
    metrics = [Perplexity(True, 0), BitsPerByte([2] * V, True, 0)]
    plain = [Perplexity(True, name="unweighted")]
    optimizer = keras.optimizers.SGD(RATE)
    model.compile(optimizer, TokenCrossentropy(0), metrics=plain, weighted_metrics=metrics)
    return model, metrics[0]


def check_fused_head(*data, **options):
    """Against the plain model under the same distribution, which the oracle has vouched for."""
    results = []
    for wrap in (lambda model: model, FusedHead):
        layers = [keras.layers.Embedding(V, 4), keras.layers.Dense(V, name="head")]
        model = keras.Sequential([keras.Input((6,), dtype="int32"), *layers])
        for weight, value in zip(model.weights, [TABLE[:, :4], TABLE[:4], TABLE[4]], strict=True):
            weight.assign(value)
        model = wrap(model)
        metrics = {"metrics": [Perplexity(True)], "weighted_metrics": ["accuracy"]}
        model.compile(keras.optimizers.SGD(RATE), TokenCrossentropy(0), **metrics)
        with _routes.using("tiles"):
            logs = model.fit(*data, **options, shuffle=False, verbose=0).history
        results.append([*logs.values(), *map(array, model.weights)])
    for plain, fused in zip(*results, strict=True):
        assert_close(fused, plain, rtol=1e-5, atol=1e-6)


def expected(rate):
    """The logs and the table after both batches."""
    table, logits, losses = TABLE.astype("float64"), [], []
    for part in BATCHES:
        logits.append(table[X[part]])
        weights = WEIGHTS[part] * (Y[part] != 0) / (Y[part] != 0).sum()
        losses.append((weights * oracle.nll(Y[part], logits[-1])).sum())
        np.add.at(table, X[part], -rate * oracle.gradient(Y[part], logits[-1], weights))
    value = oracle.perplexity(Y, np.concatenate(logits), WEIGHTS * (Y != 0))
    return {
        "loss": np.mean(losses),
        "perplexity": value,
        "unweighted": oracle.perplexity(Y, np.concatenate(logits), Y != 0),
        "bits_per_byte": np.log2(value) / 2,
    }, table


def check(logs, rate=0):
    for name, value in expected(rate)[0].items():
        assert_close(logs[name], value, rtol=1e-5)


def check_evaluate_and_fit(model, *data, **options):
    if not data:
        data, options = (X, Y), {"sample_weight": WEIGHTS, "batch_size": 4}
    check(model.evaluate(*data, **options, return_dict=True, verbose=0))
    check(model.fit(*data, **options, shuffle=False, verbose=0).history, RATE)
    assert_close(array(model.weights[0]), expected(RATE)[1], atol=1e-6)
    check_fused_head(*data, **options)
