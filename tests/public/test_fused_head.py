"""`FusedHead` against the plain model, which test_training.py holds to the oracle."""

import keras
import numpy as np
import pytest
from support.helpers import (
    BACKEND,
    SEVERAL_STEPS,
    STEPS,
    array,
    assert_close,
    language_model,
    only,
    padded_text,
    trains,
)

from keras_perplexity import BitsPerByte, FusedHead, Perplexity, TokenCrossentropy
from keras_perplexity._kernels import routes as _routes

V = 1100
X, Y = padded_text(vocabulary=V)
Y[:, 0], Y[0, 1] = X[:, 0], -100  # A tied head predicts its input, so some labels are on top.
WEIGHTS = np.float32(np.arange(48).reshape(8, 6) % 5) / 2
layers = keras.layers
has_reversible = pytest.mark.skipif(not hasattr(layers, "ReversibleEmbedding"), reason="old Keras")


def embedding(kind=layers.Embedding, **options):
    start = keras.initializers.RandomNormal(stddev=1.0, seed=1)
    return kind(V, 8, embeddings_initializer=start, **options)


def dense(**options):
    options |= {"kernel_regularizer": "l2", "bias_initializer": "random_normal"}
    return keras.Sequential([embedding(mask_zero=True), layers.Dense(V, **options)])


def with_lora():
    model = dense()
    model.build((None, None))
    model.layers[-1].enable_lora(2, b_initializer="random_normal")
    return model


def reversible(finish=lambda x: x, **options):
    ids, table = (
        keras.Input((None,), dtype="int32"),
        embedding(layers.ReversibleEmbedding, **options),
    )
    return keras.Model(
        ids, finish(table(layers.Dense(8)(table(ids)) / 9 + table(ids), reverse=True))
    )


def nested():
    """Its body behaves otherwise in training, and adds a loss."""
    ids = keras.Input((None,), dtype="int32")
    body = [layers.Dropout(0.5, seed=0), layers.BatchNormalization(activity_regularizer="l2")]
    inner = keras.Sequential([embedding(), *body, layers.Dense(V)])
    return keras.Model(ids, layers.Activation("linear", dtype="float32")(inner(ids)))


def ties():
    return keras.Sequential([embedding(), layers.Dense(V, kernel_initializer="zeros")])


def run(build, wrap, fit=BACKEND != "numpy", **options):
    keras.utils.set_random_seed(0)
    model = build()
    model.built or model.build((None, None))
    runner = wrap(model)
    runner.compile(
        keras.optimizers.SGD(0.5),
        TokenCrossentropy(-100),
        metrics=[Perplexity(True, [0, -100]), *options.pop("metrics", [])],
        weighted_metrics=[BitsPerByte([2] * V, True, -100), "accuracy"],
        **options,
    )
    data = {"x": X, "y": Y, "sample_weight": WEIGHTS, "batch_size": 4, "verbose": 0}
    if fit:
        logs = runner.fit(**data, shuffle=False).history
    else:
        logs = runner.evaluate(**data, return_dict=True)
    return logs, [array(weight) for weight in model.weights]


def assert_equal_to_plain(build, route="tiles", tolerance=1e-5, **options):
    plain = run(build, lambda model: model, **options | {"jit_compile": "auto"})
    with _routes.using(route):
        fused = run(build, FusedHead, **options)
    assert fused[0].keys() == plain[0].keys()
    for name, value in fused[0].items():
        assert_close(value, plain[0][name], rtol=tolerance)
    for ours, theirs in zip(fused[1], plain[1], strict=True):
        assert_close(ours, theirs, rtol=tolerance, atol=tolerance)
    return fused[0]


@pytest.mark.parametrize("options", STEPS, ids=str)
def test_every_kind_of_step(options):
    operator = BACKEND == "torch" and options["jit_compile"]
    assert_equal_to_plain(dense, "tiles_operator" if operator else "tiles", **options)


@pytest.mark.parametrize(
    "build",
    [
        with_lora,
        pytest.param(nested, marks=pytest.mark.keras),
        lambda: dense(trainable=False, use_bias=False),
    ],
)
def test_other_heads(build):
    assert_equal_to_plain(build, None, **SEVERAL_STEPS)


@pytest.mark.parametrize("route", ["tiles", "built_logits"])
def test_accuracy_without_weights_and_with_ties(route):
    logs = assert_equal_to_plain(ties, route, fit=False, metrics=["accuracy"])
    assert logs["accuracy"] == pytest.approx((Y == 0).mean())


@has_reversible
@pytest.mark.parametrize(
    ("options", "route"),
    [
        ({"logit_soft_cap": 20.0}, "tiles"),
        ({"tie_weights": False, "finish": lambda x: keras.ops.tanh(x / 0.1) * 0.1}, None),
    ],
)
def test_reversible_embeddings(options, route):
    logs = assert_equal_to_plain(lambda: reversible(**options), route)
    assert route is None or np.max(logs["accuracy"]) > 0


@trains
@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision(policy):
    keras.config.set_dtype_policy(policy)
    try:
        assert_equal_to_plain(lambda: language_model(V), tolerance=2e-2)
        fused = FusedHead(language_model())
    finally:
        keras.config.set_dtype_policy("float32")
    fused.compile("sgd", TokenCrossentropy())
    scaled = isinstance(fused.optimizer, keras.optimizers.LossScaleOptimizer)
    assert scaled == (policy == "mixed_float16")


@trains
@pytest.mark.keras
def test_callbacks_saving_and_predictions(tmp_path):
    fused, path = FusedHead(dense()), tmp_path / "fused.keras"
    fused.compile("adam", TokenCrossentropy(-100), metrics=[Perplexity(True, -100)])
    save = keras.callbacks.ModelCheckpoint(path, "val_perplexity", save_best_only=True)
    logs = fused.fit(X, Y, epochs=2, validation_data=(X, Y), callbacks=[save], verbose=0).history
    loaded = keras.saving.load_model(path)
    assert_close(loaded.evaluate(X, Y, verbose=0)[1], logs["val_perplexity"][-1])
    assert int(loaded.optimizer.iterations) == 2
    assert_close(loaded.predict(X, verbose=0), array(fused.model(X)), atol=1e-6)


@only("torch")
def test_one_pass_serves_the_loss_and_all_metrics(routes):
    fused = FusedHead(dense())
    fused.compile(loss=TokenCrossentropy(-100), metrics=[Perplexity(True, -100), "accuracy"])
    with _routes.using("tiles"):
        fused.evaluate(X, Y, verbose=0)
        before = len(routes())
        fused.evaluate(X, Y, verbose=0)
        assert routes()[before:] == ["tiles"]
    with pytest.raises(ValueError, match=f"Received: {V} at position"):
        fused.evaluate(X, 0 * Y + V, verbose=0)


class OwnCall(keras.Model):
    def call(self, x):
        return x


class OwnLoss(keras.Sequential):
    def compute_loss(self, *args, **kwargs):
        return 2 * super().compute_loss(*args, **kwargs)


class OwnDense(layers.Dense):
    def call(self, x):
        return 2 * super().call(x)


def ending(finish):
    base = language_model()
    return keras.Model(base.input, finish(base.output))


def quantized():
    model = language_model()
    model.layers[-1].quantize("int8")
    return model


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: language_model(activation="softmax"), "has an activation"),
        (lambda: ending(lambda x: x / 2), "ends in"),
        (lambda: ending(lambda x: keras.ops.tanh(x / 2) * 3), "ends in"),
        (lambda: ending(OwnDense(3)), "of class OwnDense"),
        (lambda: ending(lambda x: [x, x * 2]), "several outputs"),
        (lambda: dense(activity_regularizer="l2"), "activity regularizer"),
        (quantized, "is quantized"),
        (OwnCall, "its own `call`"),
        (OwnLoss, "its own `compute_loss`"),
    ],
)
@pytest.mark.keras
def test_models_that_are_refused(build, reason):
    with pytest.raises(ValueError, match=f"Cannot split .*{reason}"):
        FusedHead(build())


@pytest.mark.parametrize(
    "options",
    [
        {"loss": "sparse_categorical_crossentropy"},
        {"loss": type("Own", (TokenCrossentropy,), {"call": lambda *_: 0})()},
        {"weighted_metrics": [keras.metrics.SparseTopKCategoricalAccuracy()]},
    ],
)
def test_what_needs_logits_is_refused_at_compile(options):
    with pytest.raises(ValueError, match="never builds the logits"):
        FusedHead(language_model()).compile(**options)


@pytest.mark.parametrize("text", [["one fish"], np.array(["one fish"]), {"text": ("a", "b")}])
def test_text_is_refused_with_the_way_to_preprocess_it(text):
    with pytest.raises(ValueError, match=r"lm\.preprocessor\(texts\)"):
        FusedHead(language_model()).evaluate(text)
