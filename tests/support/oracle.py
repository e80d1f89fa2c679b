"""The definitions that the tests compare the package with.

They are written in float64 NumPy, and share no code with the package. `scores` are logits or
probabilities, with the vocabulary on the last axis.
"""

import numpy as np


def log_probabilities(scores, from_logits=True):
    """The log-probability of each entry of the vocabulary."""
    scores = np.asarray(scores).astype("float64")
    # Tests pass NaN, infinities and zeros on purpose, which would make NumPy warn.
    with np.errstate(all="ignore"):
        if not from_logits:
            probabilities = scores / scores.sum(axis=-1, keepdims=True)
            return np.log(probabilities)
        shifted = scores - scores.max(axis=-1, keepdims=True)
        log_sum_exp = np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
        return shifted - log_sum_exp


def nll(labels, scores, from_logits=True, scored=True):
    """Each label's negative log-likelihood in nats, and 0 where `scored` is false."""
    scored = np.broadcast_to(scored, np.shape(labels))
    # A label that is not scored may lie outside the vocabulary, so 0 is looked up in its place.
    ids = np.where(scored, labels, 0).astype("int64")
    log_probs = log_probabilities(scores, from_logits=from_logits)
    label_log_probs = np.take_along_axis(log_probs, ids[..., None], axis=-1).squeeze(axis=-1)
    return np.where(scored, -label_log_probs, 0.0)


def perplexity(labels, scores, weights=1.0, from_logits=True, axis=None):
    """The exponential of the weighted mean loss along `axis`, and NaN if nothing is scored."""
    weights = np.broadcast_to(weights, np.shape(labels)).astype("float64")
    losses = nll(labels, scores, from_logits=from_logits, scored=weights != 0)
    with np.errstate(all="ignore"):
        total_loss = (weights * losses).sum(axis=axis)
        total_weight = weights.sum(axis=axis)
        return np.exp(total_loss / total_weight)


def gradient(labels, logits, weights):
    """The gradient of the weighted sum of losses with respect to the logits."""
    row_weights = np.broadcast_to(weights, np.shape(labels))[..., None]
    vocab_size = np.shape(logits)[-1]
    is_label = np.arange(vocab_size) == np.asarray(labels)[..., None]
    one_hot = is_label.astype("float64")
    probabilities = np.exp(log_probabilities(logits))
    weighted_gradient = row_weights * (probabilities - one_hot)
    # A row of weight 0 has no gradient, even if its logits are NaN.
    return np.where(row_weights != 0, weighted_gradient, 0.0)
