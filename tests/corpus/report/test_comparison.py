"""Comparing the reports of two models."""

import re

import pytest
from corpus.report.small_reports import TEXTS, score, score_words
from support.helpers import only

from keras_perplexity import Comparison, compare

pytestmark = only("numpy")  # Nothing here depends on the backend.


def test_reports_of_the_same_tokens_are_compared_per_token_in_any_order():
    first = score()
    second = score(seed=1, stride=2)
    second_reversed = score(TEXTS[::-1], seed=1, stride=2)

    result = compare(first, second_reversed)

    assert result.unit == "token"
    assert result.difference == pytest.approx(first.bits_per_token - second.bits_per_token)
    assert result.interval() == pytest.approx(compare(first, second).interval())


def printed_rows(printable):
    """Return the value of each line by its label. Two spaces or more separate them."""
    return dict(re.split(r"  +", line) for line in str(printable).splitlines())


def test_a_comparison_prints_each_perplexity_as_its_report_does_then_difference_and_verdict():
    first = score()
    second = score(TEXTS[::-1], seed=1, stride=2)
    difference = first.bits_per_token - second.bits_per_token
    ratio = first.perplexity / second.perplexity

    rows = printed_rows(compare(first, second))

    assert list(rows) == ["first", "second", "difference", "95% interval", "verdict"]
    assert rows["first"] == f"perplexity {printed_rows(first)['perplexity']}"
    assert rows["second"] == f"perplexity {printed_rows(second)['perplexity']}"
    assert rows["difference"].startswith(f"{difference:+.4g} bits per token")
    assert f"ratio {ratio:.6g}" in rows["difference"]


def test_across_tokenizers_a_comparison_prints_bits_per_byte_as_each_report_does():
    first = score()
    second = score(tokenizer=lambda text: text.encode()[::2])

    result = compare(first, second)

    rows = printed_rows(result)
    assert rows["first"] == f"{printed_rows(first)['bits per byte']} bits per byte"
    assert rows["second"] == f"{printed_rows(second)['bits per byte']} bits per byte"
    assert rows["difference"].startswith(f"{result.difference:+.4g} bits per byte")
    assert "perplexity" not in str(result)


def test_a_comparison_is_of_the_exported_class():
    assert isinstance(compare(score(), score(seed=1)), Comparison)


def test_a_report_does_not_differ_from_itself():
    report = score()

    result = compare(report, report)

    assert result.interval() == (0, 0)
    assert "includes zero" in str(result)


def test_a_comparison_names_the_better_model():
    texts = ["a b", "c", "d e f"]
    worse = score_words(texts, nats_per_word=2)
    better = score_words(texts, nats_per_word=1)

    assert "the second is better (the interval excludes zero)" in str(compare(worse, better))
    assert "the first is better (the interval excludes zero)" in str(compare(better, worse))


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
