"""Tiny Keras language models, and ways to compile and run them without changing their weights."""

import keras

from support.corpora import V
from support.helpers import array, relative_error


def sequential(*middle_layers, batch_shape=(None, None), vocab_size=V):
    """Return an embedding, the given layers and an output layer.

    This seeds the first and the last. The given layers drew their seeds when they were made.
    """
    keras.utils.set_random_seed(0)
    return keras.Sequential(
        [
            keras.Input(batch_shape=batch_shape, dtype="int32"),
            keras.layers.Embedding(vocab_size, output_dim=8),
            *middle_layers,
            keras.layers.Dense(vocab_size),
        ]
    )


def functional(transform):
    """Return a model that applies `transform` between its embedding and its output layer."""
    ids = keras.Input((None,), dtype="int32")
    embedded = keras.layers.Embedding(V, output_dim=8)(ids)
    hidden = transform(embedded)
    logits = keras.layers.Dense(V)(hidden)
    return keras.Model(ids, logits)


def frozen_optimizer():
    """Return an optimizer that moves nothing, so that `fit` sees the logits that a test saw."""
    return keras.optimizers.SGD(learning_rate=0.0)


def evaluate_logs(model, inputs, labels, **options):
    """Return the figures of `model.evaluate`, by name."""
    return model.evaluate(inputs, labels, return_dict=True, verbose=0, **options)


def fit_logs(model, inputs, labels, **options):
    """Return the figures of one epoch of `model.fit`, by name."""
    history = model.fit(inputs, labels, verbose=0, **options).history
    return {name: epochs[0] for name, epochs in history.items()}


def assert_same_updates(weights, expected_weights, *, start, tolerance):
    """Compare what training added to each weight of `start`.

    An update is small beside its weight. Comparing the weights could hide a wholly wrong one.
    """
    for weight, expected, initial in zip(weights, expected_weights, start, strict=True):
        update = array(weight) - array(initial)
        expected_update = array(expected) - array(initial)
        assert relative_error(update, expected_update) < tolerance
