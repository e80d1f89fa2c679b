"""The figures of a report and of its documents."""

import math

import numpy as np
import pandas as pd
import pytest
from corpus.report.small_reports import TEXTS, score, score_words
from support.helpers import only

pytestmark = only("numpy")  # Nothing here depends on the backend.


def test_the_textbook_example_of_7_95_bits_per_word_has_perplexity_247():
    report = score_words("word " * 1000, nats_per_word=7.95 * math.log(2))

    assert report.nll / math.log(2) == pytest.approx(7950)
    assert round(report.bits_per_word, 2) == 7.95
    assert round(report.word_perplexity) == 247


def test_a_perplexity_past_the_float_range_is_infinite_but_its_bits_are_not():
    report = score_words("a " * 200, nats_per_word=1000.0)

    _, high = report.interval()
    assert report.perplexity == math.inf
    assert report.word_perplexity == math.inf
    assert high == math.inf
    assert report.bits_per_token == pytest.approx(1000 / math.log(2))


def test_figures_of_text_need_a_bos():
    report = score(bos_token_id=None)

    with pytest.raises(ValueError, match="bos_token_id"):
        _ = report.bits_per_byte


def test_figures_of_text_need_text_and_not_ids():
    document = score([[1, 2]]).documents[0]

    with pytest.raises(ValueError, match="need the text"):
        _ = document.word_perplexity


def test_an_empty_document_has_no_perplexity():
    empty = score().documents[TEXTS.index("")]

    assert empty.tokens == 0
    assert empty.nll == 0
    assert math.isnan(empty.perplexity)


def test_documents_make_a_data_frame_with_their_perplexity():
    table = pd.DataFrame(score().documents)

    not_empty = table.loc[[0, 2]]
    np.testing.assert_allclose(not_empty.perplexity, np.exp(not_empty.nll / not_empty.tokens))
