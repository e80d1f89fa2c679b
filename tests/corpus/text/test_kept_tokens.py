"""Keeping each token's id and loss takes little more memory than those two numbers."""

import tracemalloc

import numpy as np
import pytest
from support.corpora import IDS, V, bigram, evaluate
from support.helpers import only

pytestmark = only("numpy")

MAX_BYTES_PER_TOKEN = 24
TOKEN_COUNT = 100_000
TOKENS = np.random.default_rng(0).integers(V, size=TOKEN_COUNT)


def peak_bytes(documents, *, keep_tokens):
    """Return the peak memory of a run, and of taking its report apart into documents."""
    tracemalloc.start()
    try:
        report = evaluate(documents, bigram(V), context_length=128, keep_tokens=keep_tokens)
        assert report.documents
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    return peak


@pytest.mark.parametrize("document_count", [1, 1000], ids=["one long", "many short"])
def test_a_kept_token_costs_at_most_24_bytes_at_the_peak(document_count):
    documents = np.split(TOKENS, document_count)
    evaluate(documents[:30], bigram(V), context_length=128)  # A first run imports and compiles.

    without_tokens = peak_bytes(documents, keep_tokens=False)
    with_tokens = peak_bytes(documents, keep_tokens=True)

    assert with_tokens - without_tokens <= MAX_BYTES_PER_TOKEN * TOKEN_COUNT


def test_kept_tokens_have_the_dtypes_of_a_loaded_report():
    document = evaluate(IDS, keep_tokens=True).documents[0]

    assert document.token_ids.dtype == "int64"
    assert document.token_nll.dtype == "float64"


def test_the_kept_tokens_of_a_document_cannot_change_the_report():
    document = evaluate(IDS, keep_tokens=True).documents[0]

    with pytest.raises(ValueError, match="read-only"):
        document.token_nll[0] = 0
