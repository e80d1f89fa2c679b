"""Choosing some documents of a report."""

import numpy as np
import pandas as pd
import pytest
from corpus.report.small_reports import FLOAT64_ROUNDING, TEXTS, score
from support.helpers import only

pytestmark = only("numpy")  # Nothing here depends on the backend.


@pytest.mark.parametrize(
    "indices",
    [
        pytest.param(slice(1, 5), id="slice"),
        pytest.param(slice(None, None, -2), id="backward slice"),
        pytest.param([4, 0], id="positions"),
        pytest.param(-1, id="one position"),
        pytest.param(np.arange(len(TEXTS)) % 2 == 0, id="boolean mask"),
        pytest.param(pd.Series([2, 3]), id="pandas series"),
    ],
)
def test_chosen_documents_give_the_report_of_scoring_them_alone(indices):
    chosen_texts = np.atleast_1d(np.array(TEXTS)[indices])
    alone = score(chosen_texts, keep_tokens=True)

    chosen = score(keep_tokens=True)[indices]

    assert chosen.columns.keys() == {name for name in alone.columns if "position" not in name}
    for name, values in chosen.columns.items():
        np.testing.assert_allclose(values, alone.columns[name], rtol=FLOAT64_ROUNDING)
    assert chosen.interval() == pytest.approx(alone.interval())


@pytest.mark.parametrize(
    "indices",
    [
        pytest.param([], id="no positions"),
        pytest.param([1, 1], id="a position twice"),
        pytest.param(np.zeros(len(TEXTS), "bool"), id="a mask of none"),
    ],
)
def test_choosing_no_document_or_one_twice_is_refused(indices):
    report = score()

    with pytest.raises(ValueError, match="at least one document, and none of them twice"):
        report[indices]


def test_a_mask_of_the_wrong_length_is_refused():
    report = score()

    with pytest.raises(IndexError):
        report[[True, False]]
