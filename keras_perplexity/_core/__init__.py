"""From a batch, as users hold it, to a loss and a weight for each token.

inputs          reads a batch, and checks its shapes and dtypes (with `labels` and `weights`)
sources         the kinds of prediction, each of which can give a loss for each token
tokens          masks and weights the batch, asks the source for its losses, checks the values
shared_pass     lets a loss and its metrics share one pass over a `LazyLogits` (with `needs`)
keras_consumers Keras's own sparse cross-entropy and accuracy, from a `LazyLogits`
probabilities   notices probabilities that were given as logits
errors          the wrong values that a batch can hold
running_sums    the sums in a metric's state
arguments       checks the arguments that configure a metric or a loss
"""
