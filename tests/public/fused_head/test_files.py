"""Saving and loading a `FusedHead`. test_stored_files.py has the files of earlier versions."""

import pickle
from typing import NamedTuple

import keras
import numpy as np
import pytest
from public.fused_head import styles
from public.fused_head.styles import TOKEN_IDS, VALID_LABELS
from support.helpers import EAGER_OPTIONS, array, assert_close, keras_loss, trains
from support.tiny_keras import evaluate_logs

from keras_perplexity import FusedHead, Perplexity

pytestmark = [pytest.mark.keras, styles.ignores_dropped_masks]

# A file holds LoRA's product merged into the kernel, which rounds once more.
LOGITS_ATOL = 1e-6


def sequential_of_one_model():
    """Its weights file looks like one that 0.3.0 wrote for a `FusedHead`."""
    return keras.Sequential([styles.sequential_with_input()])


every_style = pytest.mark.parametrize(
    "build_model", [*styles.STYLES_WITH_ONE_OUTPUT, styles.miniature_gpt, sequential_of_one_model]
)


def with_other_weights(model):
    if not model.built:
        model.build((None, None))
    model.set_weights([weight + 0.5 for weight in model.get_weights()])
    return model


def logits_of(model):
    return array(keras.tree.flatten(model(TOKEN_IDS))[0])


def assert_same_logits(model, expected_model):
    assert_close(logits_of(model), logits_of(expected_model), atol=LOGITS_ATOL)


def assert_same_values(variables, expected_variables):
    for variable, expected in zip(variables, expected_variables, strict=True):
        np.testing.assert_array_equal(array(variable), array(expected))


@every_style
def test_a_saved_or_pickled_fused_head_opens_whole(build_model, tmp_path):
    fused = FusedHead(build_model())

    fused.save(tmp_path / "fused.keras")
    loaded = keras.saving.load_model(tmp_path / "fused.keras")
    unpickled = pickle.loads(pickle.dumps(fused))

    for opened in (loaded, unpickled):
        assert type(opened) is FusedHead
        assert opened.layers == opened.model.layers
        assert_same_logits(opened, fused)


@every_style
@pytest.mark.parametrize("name", ["file.weights.h5", "file.keras"])
def test_the_model_and_its_fused_head_load_each_others_weights(build_model, name, tmp_path):
    path = tmp_path / name
    save = "save" if path.suffix == ".keras" else "save_weights"
    fused = FusedHead(build_model())
    plain = with_other_weights(build_model())

    getattr(fused, save)(path)
    plain.load_weights(path)
    assert_same_logits(plain, fused)

    getattr(with_other_weights(plain), save)(path)
    fused.load_weights(path)
    assert_same_logits(fused, plain)


def test_sharded_weights_are_the_models_too(tmp_path):
    path = tmp_path / "sharded.weights.json"
    saved = FusedHead(styles.sequential_with_input())
    plain = with_other_weights(styles.sequential_with_input())
    fused = FusedHead(with_other_weights(styles.sequential_with_input()))
    room_for_one_matrix_in_gb = 40_000 / 2**30

    saved.save_weights(path, max_shard_size=room_for_one_matrix_in_gb)
    plain.load_weights(path)
    fused.load_weights(path)

    assert_same_logits(plain, saved)
    assert_same_logits(fused, saved)


def test_the_config_keeps_the_name_and_a_given_dtype():
    fused = FusedHead(styles.dense_model(), name="lm", dtype="mixed_float16")

    rebuilt = FusedHead.from_config(fused.get_config())

    assert rebuilt.name == "lm"
    assert rebuilt.dtype_policy.name == "mixed_float16"


# Training with callbacks.

EPOCHS = 2
# No training label has this id, so each epoch is worse on it, and the first is the best.
VALIDATION_LABELS = np.full_like(VALID_LABELS, np.setdiff1d(range(99), VALID_LABELS)[0])


def compiled(model, **options):
    metrics = [Perplexity(from_logits=True)]
    model.compile(keras.optimizers.Adam(0.1), keras_loss(), metrics=metrics, **options)
    model.optimizer.build(model.trainable_variables)
    return model


class Training(NamedTuple):
    fused: FusedHead
    best_perplexity: float
    folder: object


@pytest.fixture(scope="module", params=["its own compile", "the model's compile"])
def training(request, tmp_path_factory):
    """Train with checkpoints of both kinds, until early stopping restores the first epoch."""
    folder = tmp_path_factory.mktemp("checkpoints")
    if request.param == "its own compile":
        fused = compiled(FusedHead(styles.sequential_with_input()))
    else:
        fused = FusedHead(compiled(styles.sequential_with_input()))
    best = {"monitor": "val_perplexity", "save_best_only": True}
    callbacks = [
        keras.callbacks.ModelCheckpoint(folder / "best.keras", **best),
        keras.callbacks.ModelCheckpoint(folder / "best.weights.h5", save_weights_only=True, **best),
        keras.callbacks.ModelCheckpoint(folder / "last.weights.h5", save_weights_only=True),
        keras.callbacks.EarlyStopping("val_perplexity", restore_best_weights=True),
    ]
    history = fused.fit(
        TOKEN_IDS,
        VALID_LABELS,
        epochs=EPOCHS + 1,
        validation_data=(TOKEN_IDS, VALIDATION_LABELS),
        callbacks=callbacks,
        verbose=0,
    ).history
    assert len(history["loss"]) == EPOCHS
    return Training(fused, best_perplexity=history["val_perplexity"][0], folder=folder)


@trains
def test_early_stopping_restores_the_weights_of_the_best_checkpoint(training):
    plain = styles.sequential_with_input()

    plain.load_weights(training.folder / "best.weights.h5")

    assert_same_values(training.fused.model.weights, plain.weights)


@trains
def test_a_whole_checkpoint_goes_on_with_its_metrics_and_its_optimizer(training):
    loaded = keras.saving.load_model(training.folder / "best.keras")

    logs = evaluate_logs(loaded, TOKEN_IDS, VALIDATION_LABELS)

    assert_close(logs["perplexity"], training.best_perplexity)
    assert int(loaded.optimizer.iterations) == 1


@trains
@pytest.mark.parametrize("wrap", [FusedHead, lambda model: model], ids=["fused", "plain"])
def test_a_weights_checkpoint_holds_the_state_of_the_optimizer(training, wrap):
    model = compiled(wrap(styles.sequential_with_input()), **EAGER_OPTIONS)

    model.load_weights(training.folder / "last.weights.h5")

    assert int(model.optimizer.iterations) == EPOCHS
    assert_same_values(model.optimizer.variables, training.fused.optimizer.variables)


def test_saving_weights_leaves_the_model_its_own_optimizer(tmp_path):
    model = compiled(styles.sequential_with_input())
    models_own = model.optimizer

    compiled(FusedHead(model)).save_weights(tmp_path / "file.weights.h5")

    assert model.optimizer is models_own
