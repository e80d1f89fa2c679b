"""The definitions, in float64 NumPy, sharing nothing with the package."""

import numpy as np


def log_probabilities(scores, from_logits=True):
    x = np.asarray(scores).astype("float64")
    with np.errstate(all="ignore"):
        if not from_logits:
            return np.log(x / x.sum(-1, keepdims=True))
        x = x - x.max(-1, keepdims=True)
        return x - np.log(np.exp(x).sum(-1, keepdims=True))


def nll(labels, scores, from_logits=True, scored=True):
    scored = np.broadcast_to(scored, np.shape(labels))
    ids = np.where(scored, labels, 0).astype("int64")
    picked = np.take_along_axis(log_probabilities(scores, from_logits), ids[..., None], -1)
    return np.where(scored, -picked[..., 0], 0.0)


def perplexity(labels, scores, weights=1.0, from_logits=True, axis=None):
    weights = np.broadcast_to(weights, np.shape(labels)).astype("float64")
    losses = nll(labels, scores, from_logits, weights != 0)
    with np.errstate(all="ignore"):
        return np.exp((weights * losses).sum(axis) / weights.sum(axis))


def gradient(labels, logits, weights):
    """The gradient of the weighted sum of losses with respect to the logits."""
    weights = np.broadcast_to(weights, np.shape(labels))[..., None]
    one_hot = np.arange(np.shape(logits)[-1]) == np.asarray(labels)[..., None]
    return np.where(weights != 0, weights * (np.exp(log_probabilities(logits)) - one_hot), 0.0)
