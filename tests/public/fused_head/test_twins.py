"""`FusedHead` against the plain model, which test_training.py holds to the oracle.

Each test builds the same model twice, runs it once as it is and once wrapped, and compares the logs
and the weights.
"""

import contextlib
import functools
from typing import Any, NamedTuple

import keras
import numpy as np
import pytest
from keras import layers
from public.fused_head import styles
from public.fused_head.styles import (
    LABELS,
    MASK_ID,
    PADDING_ID,
    SAMPLE_WEIGHT,
    TOKEN_IDS,
    VALID_LABELS,
    VOCAB_SIZE,
)
from support.helpers import (
    BACKEND,
    EAGER_OPTIONS,
    QUICKEST_OPTIONS,
    SEVERAL_STEPS,
    STEPS,
    array,
    assert_close,
    keras_loss,
    language_model,
    only,
    trains,
)
from support.tiny_keras import assert_same_updates

from keras_perplexity import BitsPerByte, FusedHead, Perplexity, TokenCrossentropy
from keras_perplexity._kernels import routing

pytestmark = styles.ignores_dropped_masks

# The two models add the same float32 terms in another order, over two steps of training.
FLOAT32_TOLERANCE = 1e-5
# The plain model rounds its logits and gradients to 16 bits, and on a CPU the fused one does not.
MIXED_PRECISION_TOLERANCES = {"mixed_float16": 2e-3, "mixed_bfloat16": 2e-2}

BATCHES = {"batch_size": 4, "verbose": 0}


class Outcome(NamedTuple):
    logs: dict[str, Any]
    weights: list[np.ndarray]


def our_loss_and_every_metric():
    perplexity = Perplexity(from_logits=True, mask_token_id=[PADDING_ID, MASK_ID])
    bits_per_byte = BitsPerByte([2] * VOCAB_SIZE, from_logits=True, mask_token_id=MASK_ID)
    return {
        "loss": TokenCrossentropy(mask_token_id=MASK_ID),
        "metrics": [perplexity],
        "weighted_metrics": [bits_per_byte, "accuracy"],
    }


def run_one_epoch(model, compile_arguments, *, labels, train):
    model.compile(optimizer=keras.optimizers.SGD(learning_rate=0.5), **compile_arguments)
    weights_of_each_output = keras.tree.map_structure(lambda _: SAMPLE_WEIGHT, labels)
    data = {"x": TOKEN_IDS, "y": labels, "sample_weight": weights_of_each_output}
    # The NumPy backend cannot train, so there the models are only evaluated.
    if train and BACKEND != "numpy":
        logs = model.fit(**data, shuffle=False, **BATCHES).history
    else:
        logs = model.evaluate(**data, return_dict=True, **BATCHES)
    return Outcome(logs, weights=[array(weight) for weight in model.weights])


def run_twins(
    build_model,
    make_arguments=our_loss_and_every_metric,
    *,
    route="blocks",
    labels=LABELS,
    train=True,
    **step_options,
):
    """Return the outcomes of the plain and the fused model, which start from the same weights."""
    run = functools.partial(run_one_epoch, labels=labels, train=train)
    plain = run(styles.build_seeded(build_model), make_arguments() | QUICKEST_OPTIONS)
    fused_model = FusedHead(styles.build_seeded(build_model))
    # Logits this small would otherwise simply be built.
    with routing.using(first=route):
        fused = run(fused_model, make_arguments() | step_options)
    return plain, fused


def assert_same_logs(fused, plain, tolerance):
    assert fused.logs.keys() == plain.logs.keys()
    for name, value in fused.logs.items():
        assert_close(value, plain.logs[name], rtol=tolerance)


def assert_same_outcome(fused, plain):
    assert_same_logs(fused, plain, FLOAT32_TOLERANCE)
    for fused_weight, plain_weight in zip(fused.weights, plain.weights, strict=True):
        assert_close(fused_weight, plain_weight, rtol=FLOAT32_TOLERANCE, atol=FLOAT32_TOLERANCE)


@pytest.mark.parametrize("step_options", STEPS, ids=str)
def test_every_kind_of_step_matches_the_plain_model(step_options):
    route = "blocks"
    if BACKEND == "torch" and step_options["jit_compile"]:
        # torch.compile cannot trace the blocks, so it calls them through an operator.
        route = "blocks_operator"

    plain, fused = run_twins(styles.dense_model, route=route, **step_options)

    assert_same_outcome(fused, plain)


@pytest.mark.parametrize("build_model", styles.STYLES_WITH_ONE_OUTPUT)
def test_each_style_of_model_trains_like_its_plain_twin(build_model, routes):
    def make_arguments():
        return {
            "loss": keras_loss(ignore_class=MASK_ID),
            "weighted_metrics": [Perplexity(from_logits=True, mask_token_id=MASK_ID), "accuracy"],
        }

    plain, fused = run_twins(build_model, make_arguments, **SEVERAL_STEPS)

    assert_same_outcome(fused, plain)
    assert "blocks" in routes()


@styles.needs_reversible_embedding
def test_a_tied_embedding_has_the_accuracy_of_its_plain_twin():
    plain, fused = run_twins(styles.reversible_model, route=None, train=False)

    assert_same_outcome(fused, plain)
    # Two accuracies of zero would agree without showing anything.
    assert fused.logs["accuracy"] > 0


def test_a_miniature_gpt_with_an_output_that_has_no_loss_trains_like_its_plain_twin(routes):
    def make_arguments():
        perplexity = Perplexity(from_logits=True)
        return {"loss": [keras_loss(), None], "metrics": [[perplexity], []]}

    plain, fused = run_twins(styles.miniature_gpt, make_arguments, labels=VALID_LABELS)

    assert_same_outcome(fused, plain)
    assert "logits_perplexity" in fused.logs
    assert "blocks" in routes()


@pytest.mark.keras
def test_a_further_output_may_come_first_be_wider_and_have_a_loss_of_its_own(routes):
    def build_model():
        token_ids = styles.token_input()
        hidden = styles.embedding()(token_ids)
        features = layers.ReLU(name="features")(layers.Dense(VOCAB_SIZE + 1)(hidden))
        logits = layers.Dense(VOCAB_SIZE, name="logits")(hidden)
        return keras.Model(token_ids, {"features": features, "logits": logits})

    def make_arguments():
        return {"loss": {"features": "mse", "logits": keras_loss()}}

    labels = {"features": np.ones((*LABELS.shape, 1)), "logits": VALID_LABELS}
    plain, fused = run_twins(build_model, make_arguments, labels=labels)

    assert_same_outcome(fused, plain)
    assert "blocks" in routes()


@pytest.mark.parametrize("reduction", ["sum", "mean_with_sample_weight", None])
def test_each_reduction_of_the_keras_loss_gives_what_it_gives_the_plain_model(reduction):
    def make_arguments():
        return {"loss": keras_loss(ignore_class=MASK_ID, reduction=reduction)}

    # Keras cannot train on a loss that is not reduced.
    train = reduction is not None
    plain, fused = run_twins(styles.sequential_with_input, make_arguments, train=train)

    assert_same_outcome(fused, plain)


@pytest.mark.parametrize("route", ["blocks", "built_logits"])
def test_unweighted_accuracy_takes_the_first_of_equal_logits(route):
    def build_model():
        head = layers.Dense(VOCAB_SIZE, kernel_initializer="zeros")
        return keras.Sequential([styles.embedding(), head])

    def make_arguments():
        return {"loss": TokenCrossentropy(mask_token_id=MASK_ID), "metrics": ["accuracy"]}

    plain, fused = run_twins(build_model, make_arguments, route=route, train=False)

    assert_same_outcome(fused, plain)
    share_of_first_token = (LABELS == 0).mean()
    assert fused.logs["accuracy"] == pytest.approx(share_of_first_token)


# Mixed precision.


@contextlib.contextmanager
def global_dtype_policy(policy):
    keras.config.set_dtype_policy(policy)
    try:
        yield
    finally:
        keras.config.set_dtype_policy("float32")


@trains
@pytest.mark.parametrize(
    ("policy", "build_model"),
    [("mixed_float16", styles.einsum_model), ("mixed_bfloat16", styles.time_distributed_model)],
)
def test_mixed_precision_matches_the_plain_model(policy, build_model):
    with global_dtype_policy(policy):
        untrained = styles.build_seeded(build_model)
        plain, fused = run_twins(build_model)

    tolerance = MIXED_PRECISION_TOLERANCES[policy]
    assert_same_logs(fused, plain, tolerance)
    assert_same_updates(fused.weights, plain.weights, start=untrained.weights, tolerance=tolerance)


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


@trains
@pytest.mark.parametrize("auto_scale_loss", [True, False])
def test_a_compile_from_the_model_scales_the_loss_as_it_does_there(auto_scale_loss):
    with global_dtype_policy("mixed_float16"):
        model = language_model()
    model.compile("sgd", keras_loss(), auto_scale_loss=auto_scale_loss, **EAGER_OPTIONS)
    fused = FusedHead(model)

    fused.test_on_batch(np.array([[1]]), np.array([[2]]))

    assert fused.optimizer is model.optimizer


# Eager steps, which torch takes by default.


@pytest.fixture(scope="module")
def evaluated_once():
    """A fused model past its first evaluation, in which Keras makes extra calls to build it."""
    fused = FusedHead(styles.dense_model())
    fused.compile(
        loss=TokenCrossentropy(mask_token_id=MASK_ID),
        metrics=[Perplexity(from_logits=True, mask_token_id=MASK_ID), "accuracy"],
    )
    with routing.using(first="blocks"):
        fused.evaluate(TOKEN_IDS, LABELS, verbose=0)
    return fused


@only("torch")
def test_one_pass_serves_the_loss_and_all_metrics(evaluated_once, routes):
    with routing.using(first="blocks"):
        evaluated_once.evaluate(TOKEN_IDS, LABELS, verbose=0)

    assert routes() == ["blocks"]


@only("torch")
def test_a_label_outside_the_vocabulary_is_refused(evaluated_once):
    labels = np.full_like(LABELS, VOCAB_SIZE)

    with pytest.raises(ValueError, match=f"Received: {VOCAB_SIZE} at position"):
        evaluated_once.evaluate(TOKEN_IDS, labels, verbose=0)
