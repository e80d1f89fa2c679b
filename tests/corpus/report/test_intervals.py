"""Confidence intervals, and how often they cover the truth in simulations."""

import math
from typing import NamedTuple

import numpy as np
import pytest
from corpus.report.small_reports import score
from support.helpers import only

from keras_perplexity import Report, compare
from keras_perplexity.corpus.report.protocol import Protocol
from keras_perplexity.corpus.report.statistics import t_quantile

pytestmark = only("numpy")  # Nothing here depends on the backend.

TRUE_LOSS = 3
TRUE_DIFFERENCE = 0.1  # The second model is worse by this many nats per token.
WINDOW_TOKENS = 64
DRIFT_MEMORY = 50  # A shock to the loss fades over this many windows.
SIMULATIONS = 2000

# A 95% interval must cover the truth about that often. The bounds allow for chance.
MIN_COVERAGE = 0.93
MAX_COVERAGE = 0.97
# Where one document dominates, the interval errs on the wide side.
MAX_COVERAGE_IF_UNEVEN = 0.98

FOUR_TABULATED_DECIMALS = 1e-4


class Corpus(NamedTuple):
    """A kind of corpus to simulate."""

    documents: int
    median_windows: int
    length_spread: float
    """The standard deviation of the logarithm of a document's length."""
    loss_spread: float
    """The standard deviation of a document's own offset to the loss."""
    carry: float
    """How much of one window's drift carries over to the next."""


def simulate(rng, corpus):
    """Return two models' reports. Losses have an offset for each document, and they drift."""
    lengths = corpus.median_windows * rng.lognormal(0, corpus.length_spread, corpus.documents)
    window_document = np.repeat(np.arange(corpus.documents), np.ceil(lengths).astype(int))
    window_count = len(window_document)

    shocks = rng.normal(0, 0.2, window_count + DRIFT_MEMORY - 1)
    drift = np.convolve(shocks, corpus.carry ** np.arange(DRIFT_MEMORY), "valid")
    offsets = rng.normal(0, corpus.loss_spread, corpus.documents)
    first_losses = TRUE_LOSS + offsets[window_document] + drift

    noise = 0.1 * corpus.loss_spread
    second_offsets = rng.normal(0, noise, corpus.documents)
    second_drift = noise * drift[::-1]
    second_losses = first_losses + TRUE_DIFFERENCE + second_offsets[window_document] + second_drift

    protocol = Protocol(
        context_length=WINDOW_TOKENS,
        stride=WINDOW_TOKENS,
        bos_token_id=None,
        repeat_bos=False,
        vocabulary_size=100,
    )
    columns = {
        "document_ids_hash": np.arange(corpus.documents),
        "window_document": window_document,
        "window_tokens": np.full(window_count, WINDOW_TOKENS),
    }
    first = Report(protocol, columns | {"window_nll": WINDOW_TOKENS * first_losses})
    second = Report(protocol, columns | {"window_nll": WINDOW_TOKENS * second_losses})
    return first, second


CORPORA = {
    "typical": Corpus(
        documents=60, median_windows=10, length_spread=1.0, loss_spread=0.3, carry=0.5
    ),
    "many short documents": Corpus(
        documents=500, median_windows=1, length_spread=0.5, loss_spread=0.3, carry=0.0
    ),
    "few documents": Corpus(
        documents=8, median_windows=20, length_spread=0.5, loss_spread=0.3, carry=0.5
    ),
    "two long documents": Corpus(
        documents=2, median_windows=200, length_spread=0.3, loss_spread=0.0, carry=0.8
    ),
    "two uneven documents": Corpus(
        documents=2, median_windows=10, length_spread=2.0, loss_spread=0.3, carry=0.5
    ),
    "ten uneven documents": Corpus(
        documents=10, median_windows=5, length_spread=2.0, loss_spread=0.3, carry=0.5
    ),
    "one document": Corpus(
        documents=1, median_windows=400, length_spread=0.0, loss_spread=0.0, carry=0.8
    ),
}


@pytest.mark.parametrize("corpus", CORPORA.values(), ids=CORPORA)
def test_95_percent_intervals_cover_the_truth_on_correlated_data(corpus):
    rng = np.random.default_rng(0)
    # Without a spread the difference has no noise, and so there is nothing to cover.
    difference_is_noisy = corpus.loss_spread > 0
    is_uneven = corpus.length_spread > 1
    max_coverage = MAX_COVERAGE_IF_UNEVEN if is_uneven else MAX_COVERAGE

    covers_perplexity = []
    covers_difference = []
    for _ in range(SIMULATIONS):
        first, second = simulate(rng, corpus)
        low, high = first.interval()
        covers_perplexity.append(low < math.exp(TRUE_LOSS) < high)
        if difference_is_noisy:
            low, high = compare(second, first).interval()
            covers_difference.append(low < TRUE_DIFFERENCE / math.log(2) < high)

    assert MIN_COVERAGE <= np.mean(covers_perplexity) <= max_coverage
    if difference_is_noisy:
        assert MIN_COVERAGE <= np.mean(covers_difference) <= max_coverage


@pytest.mark.parametrize(
    ("level", "degrees_of_freedom", "tabulated"),
    [(0.95, 1, 12.7062), (0.99, 7, 3.4995), (0.95, 1e6, 1.96)],
)
def test_the_t_quantile_matches_printed_tables(level, degrees_of_freedom, tabulated):
    quantile = t_quantile(level, degrees_of_freedom)

    assert quantile == pytest.approx(tabulated, abs=FOUR_TABULATED_DECIMALS)


def test_the_interval_of_a_perplexity_does_not_start_below_one():
    report = score(["a", "b"])
    first_loss, second_loss = (document.nll for document in report.documents)
    standard_error = abs(first_loss - second_loss) / 2
    margin = t_quantile(0.99, 1) * standard_error
    mean_loss = (first_loss + second_loss) / 2
    assert mean_loss - margin < 0

    low, high = report.interval(0.99)

    assert low == 1
    assert high == pytest.approx(math.exp(mean_loss + margin))


def test_a_level_in_percent_is_refused():
    report = score()

    with pytest.raises(ValueError, match="level"):
        report.interval(95)


def test_one_window_has_no_interval():
    report = score("abc")

    with pytest.raises(ValueError, match="two windows"):
        report.interval()
