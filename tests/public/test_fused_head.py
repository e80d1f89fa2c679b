"""`FusedHead` against the plain model, which test_training.py holds to the oracle.

Most tests build the same model twice, run it once as it is and once wrapped, and compare the logs
and the weights. The last ones cover what `FusedHead` refuses.
"""

import contextlib
import functools
from typing import Any, NamedTuple

import keras
import numpy as np
import pytest
from keras import layers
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
from keras_perplexity._kernels.routing import using


def taking_route(name):
    """Return a context in which the route `name` is taken. With None, the package chooses."""
    return using(first=name)


VOCAB_SIZE = 1100
HIDDEN_SIZE = 8
PADDING_ID = 0
MASK_ID = -100

# The two models add the same float32 terms in another order, over two steps of training.
FLOAT32_TOLERANCE = 1e-5
# The plain model rounds its logits to 16 bits, which the fused one does not.
MIXED_PRECISION_TOLERANCE = 2e-2
# `predict` is compiled and a direct call is not, so a logit near zero may round otherwise.
LOGITS_ATOL = 1e-6

needs_reversible_embedding = pytest.mark.skipif(
    not hasattr(layers, "ReversibleEmbedding"), reason="This Keras has no `ReversibleEmbedding`."
)


def token_ids_and_labels():
    token_ids, labels = padded_text(vocabulary=VOCAB_SIZE)
    # A tied head predicts its input, so these labels give it an accuracy above zero.
    labels[:, 0] = token_ids[:, 0]
    labels[0, 1] = MASK_ID
    return token_ids, labels


TOKEN_IDS, LABELS = token_ids_and_labels()
SAMPLE_WEIGHT = np.resize(np.float32([0, 0.5, 1, 1.5, 2]), LABELS.shape)


# The models that can be fused.


def token_input():
    return keras.Input((None,), dtype="int32")


def embedding(layer_class=layers.Embedding, **options):
    initializer = keras.initializers.RandomNormal(stddev=1.0, seed=1)
    return layer_class(VOCAB_SIZE, HIDDEN_SIZE, embeddings_initializer=initializer, **options)


def dense_model(**head_options):
    table = embedding(mask_zero=True)
    head = layers.Dense(
        VOCAB_SIZE, kernel_regularizer="l2", bias_initializer="random_normal", **head_options
    )
    return keras.Sequential([table, head])


def lora_model():
    model = dense_model()
    model.build((None, None))
    head = model.layers[-1]
    head.enable_lora(rank=2, b_initializer="random_normal")
    return model


def frozen_head_without_bias():
    return dense_model(trainable=False, use_bias=False)


def nested_model():
    """Its head is in an inner model, whose body behaves otherwise in training and adds a loss."""
    token_ids = token_input()
    dropout = layers.Dropout(rate=0.5, seed=0)
    normalization = layers.BatchNormalization(activity_regularizer="l2")
    inner = keras.Sequential([embedding(), dropout, normalization, layers.Dense(VOCAB_SIZE)])
    to_float32 = layers.Activation("linear", dtype="float32")
    return keras.Model(token_ids, to_float32(inner(token_ids)))


def equal_logits_model():
    head = layers.Dense(VOCAB_SIZE, kernel_initializer="zeros")
    return keras.Sequential([embedding(), head])


def reversible_model(**embedding_options):
    token_ids = token_input()
    table = embedding(layers.ReversibleEmbedding, **embedding_options)
    # The residual is small, so that each hidden state stays close to its token's embedding.
    residual = layers.Dense(HIDDEN_SIZE)(table(token_ids)) / 9
    hidden = residual + table(token_ids)
    return keras.Model(token_ids, table(hidden, reverse=True))


def untied_model_with_a_cap_in_ops():
    model = reversible_model(tie_weights=False)
    soft_cap = 0.1
    capped_logits = keras.ops.tanh(model.output / soft_cap) * soft_cap
    return keras.Model(model.input, capped_logits)


# Running a model plain and fused.


class Outcome(NamedTuple):
    logs: dict[str, Any]
    weights: list[np.ndarray]


def build_seeded(build_model):
    keras.utils.set_random_seed(0)
    model = build_model()
    if not model.built:
        model.build((None, None))
    return model


def run_one_epoch(runner, *, train, extra_metrics, compile_options):
    """Compile `runner` with the loss and every kind of metric, run it, and return its logs."""
    perplexity = Perplexity(from_logits=True, mask_token_id=[PADDING_ID, MASK_ID])
    bits_per_byte = BitsPerByte([2] * VOCAB_SIZE, from_logits=True, mask_token_id=MASK_ID)
    runner.compile(
        optimizer=keras.optimizers.SGD(learning_rate=0.5),
        loss=TokenCrossentropy(mask_token_id=MASK_ID),
        metrics=[perplexity, *extra_metrics],
        weighted_metrics=[bits_per_byte, "accuracy"],
        **compile_options,
    )
    options = {"sample_weight": SAMPLE_WEIGHT, "batch_size": 4, "verbose": 0}
    if train:
        return runner.fit(TOKEN_IDS, LABELS, shuffle=False, **options).history
    return runner.evaluate(TOKEN_IDS, LABELS, return_dict=True, **options)


def outcome_of(model, logs):
    weights = [array(weight) for weight in model.weights]
    return Outcome(logs, weights)


def run_plain_and_fused(build_model, *, route, train=True, extra_metrics=(), **compile_options):
    """Return the outcomes of the plain and the fused model, which start from the same weights."""
    # The NumPy backend cannot train, so there the models are only evaluated.
    train = train and BACKEND != "numpy"
    run = functools.partial(run_one_epoch, train=train, extra_metrics=extra_metrics)

    # The plain model is only the reference, so Keras may choose whether to compile it.
    plain_model = build_seeded(build_model)
    plain_logs = run(plain_model, compile_options=compile_options | {"jit_compile": "auto"})

    wrapped_model = build_seeded(build_model)
    with taking_route(route):
        fused_logs = run(FusedHead(wrapped_model), compile_options=compile_options)

    return outcome_of(plain_model, plain_logs), outcome_of(wrapped_model, fused_logs)


def assert_same_outcome(fused, plain, tolerance=FLOAT32_TOLERANCE):
    assert fused.logs.keys() == plain.logs.keys()
    for name, value in fused.logs.items():
        assert_close(value, plain.logs[name], rtol=tolerance)
    for fused_weight, plain_weight in zip(fused.weights, plain.weights, strict=True):
        assert_close(fused_weight, plain_weight, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("step_options", STEPS, ids=str)
def test_every_kind_of_step_matches_the_plain_model(step_options):
    route = "blocks"
    if BACKEND == "torch" and step_options["jit_compile"]:
        # torch.compile cannot trace the tiles, so it calls them through an operator.
        route = "blocks_operator"

    plain, fused = run_plain_and_fused(dense_model, route=route, **step_options)

    assert_same_outcome(fused, plain)


@pytest.mark.parametrize(
    "build_model",
    [lora_model, pytest.param(nested_model, marks=pytest.mark.keras), frozen_head_without_bias],
)
def test_other_dense_heads_match_the_plain_model(build_model):
    plain, fused = run_plain_and_fused(build_model, route=None, **SEVERAL_STEPS)

    assert_same_outcome(fused, plain)


@pytest.mark.parametrize("route", ["blocks", "built_logits"])
def test_unweighted_accuracy_takes_the_first_of_equal_logits(route):
    plain, fused = run_plain_and_fused(
        equal_logits_model, route=route, train=False, extra_metrics=["accuracy"]
    )

    assert_same_outcome(fused, plain)
    share_of_first_token = (LABELS == 0).mean()
    assert fused.logs["accuracy"] == pytest.approx(share_of_first_token)


@needs_reversible_embedding
def test_a_tied_embedding_with_a_soft_cap_matches_the_plain_model():
    build_model = functools.partial(reversible_model, logit_soft_cap=20.0)

    plain, fused = run_plain_and_fused(build_model, route="blocks")

    assert_same_outcome(fused, plain)
    # Two accuracies of zero would agree without showing anything.
    assert np.max(fused.logs["accuracy"]) > 0


@needs_reversible_embedding
def test_an_untied_embedding_with_a_soft_cap_in_ops_matches_the_plain_model():
    plain, fused = run_plain_and_fused(untied_model_with_a_cap_in_ops, route=None)

    assert_same_outcome(fused, plain)


# Mixed precision.


@contextlib.contextmanager
def global_dtype_policy(policy):
    keras.config.set_dtype_policy(policy)
    try:
        yield
    finally:
        keras.config.set_dtype_policy("float32")


@trains
@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_matches_the_plain_model(policy):
    build_model = functools.partial(language_model, vocabulary=VOCAB_SIZE)

    with global_dtype_policy(policy):
        plain, fused = run_plain_and_fused(build_model, route="blocks")

    assert_same_outcome(fused, plain, tolerance=MIXED_PRECISION_TOLERANCE)


@trains
@pytest.mark.parametrize(
    ("policy", "needs_loss_scaling"), [("mixed_float16", True), ("mixed_bfloat16", False)]
)
def test_the_loss_is_scaled_only_for_a_float16_model(policy, needs_loss_scaling):
    with global_dtype_policy(policy):
        fused = FusedHead(language_model())

    fused.compile(optimizer="sgd", loss=TokenCrossentropy())

    scales_the_loss = isinstance(fused.optimizer, keras.optimizers.LossScaleOptimizer)
    assert scales_the_loss == needs_loss_scaling


# Callbacks and saving.


class Checkpoint(NamedTuple):
    trained: FusedHead
    history: dict[str, list[float]]
    loaded: FusedHead


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Train for two epochs of one step, while a callback saves the best model, and load that."""
    path = tmp_path_factory.mktemp("checkpoint") / "fused.keras"
    save_best = keras.callbacks.ModelCheckpoint(path, monitor="val_perplexity", save_best_only=True)
    fused = FusedHead(dense_model())
    fused.compile(
        optimizer="adam",
        loss=TokenCrossentropy(mask_token_id=MASK_ID),
        metrics=[Perplexity(from_logits=True, mask_token_id=MASK_ID)],
    )
    fit = fused.fit(
        TOKEN_IDS,
        LABELS,
        epochs=2,
        validation_data=(TOKEN_IDS, LABELS),
        callbacks=[save_best],
        verbose=0,
    )
    return Checkpoint(trained=fused, history=fit.history, loaded=keras.saving.load_model(path))


@trains
@pytest.mark.keras
def test_a_loaded_checkpoint_has_the_perplexity_that_it_was_saved_with(checkpoint):
    _loss, perplexity = checkpoint.loaded.evaluate(TOKEN_IDS, LABELS, verbose=0)

    assert_close(perplexity, checkpoint.history["val_perplexity"][-1])


@trains
@pytest.mark.keras
def test_a_loaded_checkpoint_keeps_the_optimizers_step_count(checkpoint):
    assert int(checkpoint.loaded.optimizer.iterations) == 2


@trains
@pytest.mark.keras
def test_a_loaded_checkpoint_predicts_the_logits_of_the_plain_model(checkpoint):
    predictions = checkpoint.loaded.predict(TOKEN_IDS, verbose=0)

    plain_logits = checkpoint.trained.model(TOKEN_IDS)
    assert_close(predictions, array(plain_logits), atol=LOGITS_ATOL)


# Eager steps, which torch takes by default.


@pytest.fixture(scope="module")
def evaluated_once():
    """A fused model past its first evaluation, in which Keras makes extra calls to build it."""
    fused = FusedHead(dense_model())
    fused.compile(
        loss=TokenCrossentropy(mask_token_id=MASK_ID),
        metrics=[Perplexity(from_logits=True, mask_token_id=MASK_ID), "accuracy"],
    )
    with taking_route("blocks"):
        fused.evaluate(TOKEN_IDS, LABELS, verbose=0)
    return fused


@only("torch")
def test_one_pass_serves_the_loss_and_all_metrics(evaluated_once, routes):
    with taking_route("blocks"):
        evaluated_once.evaluate(TOKEN_IDS, LABELS, verbose=0)

    assert routes() == ["blocks"]


@only("torch")
def test_a_label_outside_the_vocabulary_is_refused(evaluated_once):
    labels = np.full_like(LABELS, VOCAB_SIZE)

    with pytest.raises(ValueError, match=f"Received: {VOCAB_SIZE} at position"):
        evaluated_once.evaluate(TOKEN_IDS, labels, verbose=0)


# The models, losses, metrics and inputs that are refused.


class OwnCall(keras.Model):
    def call(self, inputs):
        return inputs


class OwnComputeLoss(keras.Sequential):
    def compute_loss(self, *args, **kwargs):
        return 2 * super().compute_loss(*args, **kwargs)


class OwnDense(layers.Dense):
    def call(self, inputs):
        return 2 * super().call(inputs)


class OwnCrossentropy(TokenCrossentropy):
    def call(self, y_true, y_pred):
        return 0


def softmax_head():
    return language_model(activation="softmax")


def scaled_logits():
    model = language_model()
    return keras.Model(model.input, model.output / 2)


def tanh_that_is_no_soft_cap():
    """A soft cap would divide and multiply by the same number."""
    model = language_model()
    return keras.Model(model.input, keras.ops.tanh(model.output / 2) * 3)


def subclassed_head():
    model = language_model()
    return keras.Model(model.input, OwnDense(units=3)(model.output))


def two_outputs():
    model = language_model()
    return keras.Model(model.input, [model.output, model.output * 2])


def regularized_logits():
    return dense_model(activity_regularizer="l2")


def quantized_head():
    model = language_model()
    head = model.layers[-1]
    head.quantize("int8")
    return model


@pytest.mark.keras
@pytest.mark.parametrize(
    ("build_model", "reason"),
    [
        (softmax_head, "has an activation"),
        (scaled_logits, "ends in"),
        (tanh_that_is_no_soft_cap, "ends in"),
        (subclassed_head, "of class OwnDense"),
        (two_outputs, "several outputs"),
        (regularized_logits, "activity regularizer"),
        (quantized_head, "is quantized"),
        (OwnCall, "its own `call`"),
        (OwnComputeLoss, "its own `compute_loss`"),
    ],
)
def test_a_model_that_cannot_be_split_is_refused_with_the_reason(build_model, reason):
    model = build_model()

    with pytest.raises(ValueError, match=f"Cannot split .*{reason}"):
        FusedHead(model)


@pytest.mark.parametrize(
    "compile_options",
    [
        pytest.param({"loss": "sparse_categorical_crossentropy"}, id="a loss of Keras"),
        pytest.param({"loss": OwnCrossentropy()}, id="a loss with its own call"),
        pytest.param(
            {"weighted_metrics": [keras.metrics.SparseTopKCategoricalAccuracy()]},
            id="top-k accuracy",
        ),
    ],
)
def test_what_needs_logits_is_refused_at_compile(compile_options):
    fused = FusedHead(language_model())

    with pytest.raises(ValueError, match="never builds the logits"):
        fused.compile(**compile_options)


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(["one fish"], id="list"),
        pytest.param(np.array(["one fish"]), id="NumPy array"),
        pytest.param({"text": ("a", "b")}, id="dictionary"),
    ],
)
def test_text_is_refused_with_the_way_to_preprocess_it(text):
    fused = FusedHead(language_model())

    with pytest.raises(ValueError, match=r"lm\.preprocessor\(texts\)"):
        fused.evaluate(text)
