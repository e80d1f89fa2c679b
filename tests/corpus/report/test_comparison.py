"""Comparing the reports of two models."""

import pytest
from corpus.report.small_reports import TEXTS, score, score_words
from support.helpers import only

from keras_perplexity import compare

pytestmark = only("numpy")  # Nothing here depends on the backend.


def test_reports_of_the_same_tokens_are_compared_per_token_in_any_order():
    first = score()
    second = score(seed=1, stride=2)
    second_reversed = score(TEXTS[::-1], seed=1, stride=2)

    result = compare(first, second_reversed)

    assert result.unit == "token"
    assert result.difference == pytest.approx(first.bits_per_token - second.bits_per_token)
    assert result.interval() == pytest.approx(compare(first, second).interval())


def test_a_comparison_prints_its_interval_both_perplexities_and_their_ratio():
    first = score()
    second = score(TEXTS[::-1], seed=1, stride=2)
    ratio = first.perplexity / second.perplexity

    printed = str(compare(first, second))

    assert "bits per token (95% interval" in printed
    assert f"{first.perplexity:.6g} and {second.perplexity:.6g}, ratio {ratio:.6g}" in printed


def test_a_report_does_not_differ_from_itself():
    report = score()

    result = compare(report, report)

    assert result.interval() == (0, 0)
    assert "includes zero" in str(result)


def test_a_comparison_names_the_better_model():
    texts = ["a b", "c", "d e f"]
    worse = score_words(texts, nats_per_word=2)
    better = score_words(texts, nats_per_word=1)

    assert "excludes zero: the second is better" in str(compare(worse, better))
    assert "excludes zero: the first is better" in str(compare(better, worse))


@pytest.mark.parametrize("texts", [TEXTS, " ".join(TEXTS)], ids=["documents", "one text"])
def test_reports_of_different_tokenizers_are_compared_per_byte(texts):
    def every_second_byte(text):
        return text.encode()[::2]

    first = score(texts)
    second = score(texts, tokenizer=every_second_byte)

    result = compare(first, second)

    low, high = result.interval()
    assert result.unit == "byte"
    assert result.difference == pytest.approx(first.bits_per_byte - second.bits_per_byte)
    assert low < result.difference < high


@pytest.mark.parametrize(
    ("options", "message"),
    [
        pytest.param({"texts": TEXTS[:-1]}, "different documents.*document 6", id="one missing"),
        pytest.param({"texts": [*TEXTS[:-1], "new fish"]}, "different documents", id="one changed"),
        pytest.param({"texts": [[1, 2]] * 7}, "evaluate both from text", id="other ids"),
        pytest.param({"bos_token_id": None}, "first token", id="no BOS"),
    ],
)
def test_reports_that_scored_different_things_are_not_compared(options, message):
    first = score()
    second = score(**options)

    with pytest.raises(ValueError, match=message):
        compare(first, second)
