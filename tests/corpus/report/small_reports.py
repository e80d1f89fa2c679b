"""Small reports that the tests of this folder share."""

import math

import numpy as np

from keras_perplexity import evaluate_corpus

TEXTS = ["one fish", "", "two fishes swim", "red", "blue fish, naïve fish", "x", "old fish"]

# Sums of the same float64 values, added in another order, differ by no more than this.
FLOAT64_ROUNDING = 1e-12


def score(texts=TEXTS, seed=0, **options):
    """Return the report of a random bigram model over bytes."""
    logits_after = np.random.default_rng(seed).standard_normal((256, 256))

    def model(ids):
        return logits_after[ids]

    defaults = {"context_length": 4, "tokenizer": str.encode, "bos_token_id": 0}
    return evaluate_corpus(model, texts, from_logits=True, verbose=0, **defaults | options)


def score_words(texts, nats_per_word):
    """Return the report of a model for which each word is one token, with the same loss."""
    word_id = 1
    logits = [math.log1p(-math.exp(-nats_per_word)), -nats_per_word]

    def model(ids):
        return np.broadcast_to(logits, (*ids.shape, 2))

    def tokenizer(text):
        return [word_id] * len(text.split())

    return evaluate_corpus(
        model,
        texts,
        context_length=64,
        from_logits=True,
        tokenizer=tokenizer,
        bos_token_id=0,
        verbose=0,
    )
