"""The documents of the sweep, and the loss that each of their tokens should get.

The expected losses come from the model's own logits for each window, fed alone and unpadded. The
windows are cut here, so that nothing is shared with the package.
"""

from typing import NamedTuple

import numpy as np
from support import oracle

from sweep.tiny import VOCAB_SIZE

# Models keep the lowest and the highest ids for padding, images and other special tokens.
FIRST_ID = 4
END_ID = VOCAB_SIZE - 8

DOCUMENT_LENGTHS = [7, 23, 38, 60]
DOCUMENT_CONTEXT_LENGTH = 24
PROMPT_LENGTHS = [38, 41]
COMPLETION_LENGTHS = [1, 3, 5, 8]
PROMPTED_CONTEXT_LENGTH = 64


class Corpus(NamedTuple):
    """Documents of ids, with the other arguments of `evaluate_corpus` that belong to them."""

    documents: list
    context_length: int
    prompts: list | None = None
    batch_size: int | None = None


def random_ids(rng, length):
    """Return the ids of ordinary tokens, as a list."""
    return rng.integers(FIRST_ID, END_ID, size=length).tolist()


def plain_corpus():
    """Return documents of unequal lengths, of which two need several windows."""
    rng = np.random.default_rng(0)
    documents = [random_ids(rng, length) for length in DOCUMENT_LENGTHS]
    return Corpus(documents=documents, context_length=DOCUMENT_CONTEXT_LENGTH)


def unbatched_corpus():
    """Return a document of two full windows, which are fed one at a time and need no padding."""
    rng = np.random.default_rng(3)
    document = random_ids(rng, 2 * DOCUMENT_CONTEXT_LENGTH + 1)
    return Corpus(documents=[document], context_length=DOCUMENT_CONTEXT_LENGTH, batch_size=1)


def prompted_corpus():
    """Return two questions with four answers each. Each pair fits into one window."""
    rng = np.random.default_rng(1)
    prompts = []
    completions = []
    for prompt_length in PROMPT_LENGTHS:
        prompt = random_ids(rng, prompt_length)
        for completion_length in COMPLETION_LENGTHS:
            prompts.append(prompt)
            completions.append(random_ids(rng, completion_length))
    return Corpus(documents=completions, context_length=PROMPTED_CONTEXT_LENGTH, prompts=prompts)


def expected_losses(tiny, corpus):
    """Return, for each document, the float64 losses of its scored tokens."""
    expected = []
    for index, document in enumerate(corpus.documents):
        if corpus.prompts is None:
            losses = _losses(tiny, document, corpus.context_length)
        else:
            ids = corpus.prompts[index] + document
            losses_with_prompt = _losses(tiny, ids, corpus.context_length)
            losses = losses_with_prompt[-len(document) :]
        expected.append(losses)
    return expected


def _losses(tiny, ids, context_length):
    """Return the loss of each id but the first, in windows that do not overlap."""
    window_losses = []
    for start in range(0, len(ids) - 1, context_length):
        window = ids[start : start + context_length + 1]
        inputs = window[:-1]
        targets = window[1:]
        window_losses.append(oracle.nll(targets, tiny.logits(inputs)))
    losses = np.concatenate(window_losses)
    if not np.isfinite(losses).all():
        raise ValueError("The model's own losses are not finite.")
    return losses
