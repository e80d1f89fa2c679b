"""Merging the reports of shards."""

import numpy as np
import pytest
from corpus.report.small_reports import FLOAT64_ROUNDING, TEXTS, score
from support.helpers import only

pytestmark = only("numpy")  # Nothing here depends on the backend.


@pytest.mark.parametrize(
    "merge",
    [
        pytest.param(lambda a, b, c: a.merge(b, c), id="as arguments"),
        pytest.param(lambda a, b, c: a.merge([b, c]), id="as a list"),
        pytest.param(lambda a, b, c: a.merge(b).merge(c), id="one by one"),
    ],
)
def test_shards_merge_into_the_whole(merge):
    whole = score()
    shards = [score(TEXTS[:2]), score(TEXTS[2:3]), score(TEXTS[3:])]

    merged = merge(*shards)

    assert merged.protocol == whole.protocol
    for name, values in whole.columns.items():
        np.testing.assert_allclose(merged.columns[name], values, rtol=FLOAT64_ROUNDING)
    assert merged.interval() == pytest.approx(whole.interval())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        pytest.param({"stride": 2}, "stride is 4 and 2", id="stride"),
        pytest.param({"repeat_bos": False}, "repeat_bos", id="repeat_bos"),
        pytest.param({"texts": [[1, 2]]}, "input is text and ids", id="ids"),
    ],
)
def test_a_shard_of_another_protocol_is_refused(options, message):
    report = score()
    other = score(**options)

    with pytest.raises(ValueError, match=message):
        report.merge(other)


def test_a_shard_without_kept_tokens_cannot_join_one_with_them():
    with_tokens = score(TEXTS[:2], keep_tokens=True)
    without_tokens = score(TEXTS[2:])

    with pytest.raises(ValueError, match="keep_tokens is True and False"):
        with_tokens.merge(without_tokens)


@pytest.fixture(scope="module")
def overlapping_shards():
    return score(TEXTS[:3]), score(["", TEXTS[0], "new"])


def test_shards_may_share_some_documents(overlapping_shards):
    first, second = overlapping_shards

    merged = first.merge(second)

    assert len(merged.documents) == 6


@pytest.mark.parametrize(
    "merge",
    [
        pytest.param(lambda a, b: a.merge(a), id="with itself"),
        pytest.param(lambda a, b: a.merge(b).merge(a), id="again after another"),
        pytest.param(lambda a, b: a[:1].merge(a), id="after a part of itself"),
    ],
)
def test_a_shard_is_merged_only_once(overlapping_shards, merge):
    with pytest.raises(ValueError, match="there already"):
        merge(*overlapping_shards)
