"""What a report prints and plots."""

import math

import numpy as np
import pytest
from corpus.report.small_reports import score, score_words
from support.helpers import only

from keras_perplexity import compare

pytestmark = only("numpy")  # Nothing here depends on the backend.

LABEL_WIDTH = 20
SIX_PRINTED_DIGITS = 1e-5
SHORT_LONG_AND_EMPTY = ["Hello.", "The quick brown fox jumps over the lazy dog.", ""]


def test_the_table_shows_the_figures_and_the_protocol():
    report = score()

    lines = str(report).splitlines()

    rows = {line[:LABEL_WIDTH].strip(): line[LABEL_WIDTH:] for line in lines}
    bits_per_byte = float(rows["bits per byte"])
    assert bits_per_byte == pytest.approx(report.bits_per_byte, rel=SIX_PRINTED_DIGITS)
    assert rows["protocol"] == "context 4, stride 4, BOS 0 before every window"


def test_the_table_leaves_out_figures_of_text_without_a_bos():
    report = score("ab", bos_token_id=None)

    assert "byte" not in str(report)


@pytest.fixture(scope="module", params=[1, 4, 16, 64], ids="context {}".format)
def two_reports(request):
    first = score(SHORT_LONG_AND_EMPTY, seed=0, context_length=request.param)
    second = score(SHORT_LONG_AND_EMPTY, seed=1, context_length=request.param)
    return first, second


@pytest.mark.parametrize(
    "chosen",
    [
        pytest.param([0, 1], id="two documents"),
        pytest.param([1], id="one long document"),
        pytest.param([0, 2], id="a short and an empty document"),
        pytest.param([2], id="an empty document"),
    ],
)
def test_printing_never_raises(two_reports, chosen):
    first, second = two_reports

    assert "perplexity" in str(first[chosen])
    assert "perplexity" in str(compare(first[chosen], second[chosen]))


def test_an_interval_over_several_documents_is_not_called_that_of_one_text(two_reports):
    report, _ = two_reports

    assert "this one text only" not in str(report)


def test_an_interval_over_one_document_says_so(two_reports):
    first, second = two_reports
    # A text that fits in one window has no interval at all.
    has_interval = first.protocol.context_length < len(SHORT_LONG_AND_EMPTY[1])

    printed_report = str(first[1:])
    printed_comparison = str(compare(first[1:], second[1:]))

    assert ("this one text only" in printed_report) == has_interval
    assert ("this one text only" in printed_comparison) == has_interval


@pytest.fixture
def no_display(monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "agg")


def test_the_plot_shows_each_position_and_each_scored_document(no_display):
    report = score()
    nats = report.columns["position_nll"] / report.columns["position_tokens"]
    expected_points = np.column_stack([[1, 2, 3, 4], nats / math.log(2)])

    by_position, by_document = report.plot().axes

    np.testing.assert_allclose(by_position.lines[0].get_xydata(), expected_points)
    assert sum(bar.get_height() for bar in by_document.patches) == 6


def test_the_plot_counts_the_documents_that_it_cannot_show(no_display):
    report = score_words("a", nats_per_word=math.inf)

    _, by_document = report.plot().axes

    assert "1 not finite" in by_document.get_title()


def test_the_plot_of_some_documents_has_no_panel_of_positions(no_display):
    figure = score()[2:].plot()

    assert len(figure.axes) == 1
