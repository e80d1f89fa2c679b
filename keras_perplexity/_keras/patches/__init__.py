"""All that this package changes in Keras: it wraps a few public methods.

That happens when the first of our metrics, losses or `LazyLogits` is made, and not on import. A
model that uses none of them sees no change. Each module states the problem that it solves:

    metric_weights   `Model.compute_metrics`
    running          `Model.compute_loss`
    jax_masks        `Model.stateless_call`, on JAX
    state_trees      `Model.get_state_tree` and `set_state_tree`
    rnn_masks        `Model.make_train_function` and `make_test_function`
    class_weight     `Model.fit` and `compute_loss`
    nan_loss         `Model.make_train_function`, `make_test_function` and `get_metrics_result`
    lazy_consumers   Keras's sparse cross-entropy and accuracy, once a `LazyLogits` exists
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
