"""All that this package changes in Keras: it wraps a few public methods.

That happens when the first metric, loss, `FusedHead` or `LazyLogits` is made, and not on import.
A model that uses none of them sees no change. Each module states the problem that it solves:

    metric_weights   gives our metrics the weights of 0 that mark padding
    running          tells our loss which model's metrics will follow it
    jax_masks        keeps the mask for our metrics in a JAX training step
    rnn_masks        lets recurrent layers pass a mask on, in Keras 3.16.0
    class_weight     refuses `class_weight` for sequences
    nan_loss         names the cause of a NaN from our loss
    state_trees      gives our metrics' variables distinct paths
    lazy_consumers   lets Keras's losses, metrics and `predict` take a `LazyLogits`, once one exists

Keras asks whether a model overrides `compile` or `train_step`, so those must never be wrapped.
"""

import functools

from keras_perplexity._keras.patches import (
    class_weight,
    jax_masks,
    metric_weights,
    nan_loss,
    rnn_masks,
    running,
    state_trees,
)


@functools.cache
def patch_keras() -> None:
    """The cache makes this run only once."""
    metric_weights.install()
    running.install()
    jax_masks.install()
    state_trees.install()
    rnn_masks.install()
    class_weight.install()
    nan_loss.install()
