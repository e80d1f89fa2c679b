"""`Perplexity` and `FusedHead` on a tiny KerasHub model, whose padding has the weight 0."""

from typing import Any, NamedTuple

import keras
import pytest
from support import oracle, tiny_keras_hub
from support.helpers import array, assert_close
from support.tiny_keras import evaluate_logs, fit_logs
from support.tiny_keras_hub import IGNORE_DROPPED_MASKS, TEXTS

from keras_perplexity import FusedHead, Perplexity, TokenCrossentropy
from keras_perplexity._kernels import routing

pytestmark = [pytest.mark.hub, pytest.mark.filterwarnings(IGNORE_DROPPED_MASKS)]


class Batch(NamedTuple):
    """What a KerasHub preprocessor returns."""

    inputs: dict
    labels: Any
    weights: Any


class Run(NamedTuple):
    """A model after one call of `evaluate` or `fit`."""

    model: keras.Model
    batch: Batch
    logged_perplexity: float
    perplexity_before: float
    """The oracle's figure for the weights that the model had when the call began."""


def oracle_perplexity(model, batch):
    logits = array(model(batch.inputs))
    return oracle.perplexity(array(batch.labels), logits, array(batch.weights))


@pytest.fixture(scope="module")
def evaluated():
    """Evaluate GPT-2 on padded texts."""
    model = tiny_keras_hub.gpt2()
    batch = Batch(*model.preprocessor(TEXTS))
    perplexity_before = oracle_perplexity(model, batch)
    model.compile(metrics=[Perplexity(from_logits=True)])
    # KerasHub would need tensorflow-text to run the preprocessor within `evaluate`.
    model.preprocessor = None

    logs = evaluate_logs(model, batch.inputs, batch.labels, sample_weight=batch.weights)

    return Run(
        model=model,
        batch=batch,
        logged_perplexity=logs["perplexity"],
        perplexity_before=perplexity_before,
    )


@pytest.fixture(scope="module")
def trained(evaluated):
    """Train the same GPT-2 for one step, through a `FusedHead`."""
    batch = evaluated.batch
    fused = FusedHead(evaluated.model)
    fused.compile("adam", TokenCrossentropy(), metrics=[Perplexity(from_logits=True)])

    # A batch this small would not be cut into tiles by itself.
    with routing.using(first="blocks"):
        logs = fit_logs(fused, batch.inputs, batch.labels, sample_weight=batch.weights)

    return Run(
        model=fused,
        batch=batch,
        logged_perplexity=logs["perplexity"],
        perplexity_before=evaluated.perplexity_before,
    )


def test_the_metric_does_not_score_padding(evaluated):
    assert_close(evaluated.logged_perplexity, evaluated.perplexity_before)


def test_a_fused_head_does_not_score_padding(trained):
    assert_close(trained.logged_perplexity, trained.perplexity_before)


def test_a_fused_head_trains_the_model_inside_it(evaluated, trained):
    perplexity_after = oracle_perplexity(evaluated.model, trained.batch)

    assert perplexity_after < trained.perplexity_before


# Keras warns about the optimizer of the inner model, which was compiled but never used.
@pytest.mark.filterwarnings("ignore:.*(of model loading|Skipping variable loading)")
def test_a_saved_fused_head_keeps_its_optimizer_and_its_weights(evaluated, trained, tmp_path):
    path = tmp_path / "fused.keras"
    inputs = trained.batch.inputs

    trained.model.save(path)
    loaded = keras.saving.load_model(path)

    assert int(loaded.optimizer.iterations) == 1
    assert_close(loaded.model(inputs), array(evaluated.model(inputs)))
