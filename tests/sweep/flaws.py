"""Shows, without the package, whether a model has no perplexity and so ought to be refused."""

import numpy as np
from support import oracle

from sweep.corpora import DOCUMENT_CONTEXT_LENGTH, random_ids

# Other tokens can regroup the rows that an expert multiplies, which moves a float32
# log-probability by about 1e-6 nats. A change of more than this is no rounding.
LARGEST_ROUNDING = 1e-4
# The window's tokens are replaced from each of these positions on.
CHANGE_POSITIONS = [2, 9, 17, DOCUMENT_CONTEXT_LENGTH - 1]


def find_flaw(tiny):
    """Return why this float32 model ought to be refused, or None if it is sound."""
    if tiny.has_encoder:
        return "it has an encoder"

    rng = np.random.default_rng(2)
    ids = random_ids(rng, DOCUMENT_CONTEXT_LENGTH)
    first = _log_probabilities(tiny, ids)
    again = _log_probabilities(tiny, ids)
    change = _largest_change(first, again)
    if change > LARGEST_ROUNDING:
        return f"it is not repeatable: a second call differs by {change:.2g} nats"

    for position in CHANGE_POSITIONS:
        changed_ids = ids[:position] + random_ids(rng, len(ids) - position)
        changed = _log_probabilities(tiny, changed_ids)
        change = _largest_change(first[:position], changed[:position])
        if change > LARGEST_ROUNDING:
            return f"it is not causal: ids from {position} on move earlier ones {change:.2g} nats"
    return None


def _log_probabilities(tiny, ids):
    return oracle.log_probabilities(tiny.logits(ids))


def _largest_change(before, after):
    # A class that the model rules out is -inf in both, and their difference would be NaN.
    differs = before != after
    return np.abs(before[differs] - after[differs]).max(initial=0.0)
