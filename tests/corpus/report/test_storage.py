"""Saving and loading reports."""

import json
import math
import os

import numpy as np
import pytest
from corpus.report.small_reports import TEXTS, score, score_words
from support.helpers import only

from keras_perplexity import Report

pytestmark = only("numpy")  # Nothing here depends on the backend.


@pytest.fixture
def path(tmp_path):
    return tmp_path / "report.json"


@pytest.mark.parametrize("nats", [1.0, math.inf, math.nan])
def test_a_report_is_saved_as_strict_json_and_loads_unchanged(path, nats):
    finite = score_words(["a b", "", "c"], nats_per_word=1.0)
    report = Report(finite.protocol, finite.columns | {"window_nll": np.array([nats, 0.0])})

    report.save(path)

    # Python calls `parse_constant` for NaN and Infinity, which are not JSON.
    json.loads(path.read_text(), parse_constant=pytest.fail)
    assert Report.load(path) == report
    assert str(Report.load(str(path))) == str(report)
    assert report != score()


def test_kept_tokens_survive_merging_and_saving(path):
    shards = [score(TEXTS[:2], keep_tokens=True), score(TEXTS[2:], keep_tokens=True)]

    Report.merge(*shards).save(path)

    for document, text in zip(Report.load(path).documents, TEXTS, strict=True):
        assert document.token_ids.tolist() == list(text.encode())
        assert document.token_nll.sum() == pytest.approx(document.nll)


def replacing(old, new):
    return lambda text: text.replace(old, new)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        pytest.param(lambda text: text[:200], "invalid JSON", id="cut short"),
        pytest.param(lambda text: "[1]", "not a report", id="other JSON"),
        pytest.param(lambda text: "[" * 100_000, "invalid JSON", id="nested too deeply"),
        pytest.param(replacing('"version": 3', '"version": 4'), "version 4", id="later version"),
        pytest.param(
            replacing('"columns": {', '"columns": 1, "x": {'), "checksum", id="other structure"
        ),
        pytest.param(replacing('"stride": 4', '"stride": 3'), "checksum", id="changed value"),
        pytest.param(replacing("window_nll", "window"), "checksum", id="renamed column"),
    ],
)
def test_a_damaged_file_is_refused_by_name(path, damage, message):
    score().save(path)
    path.write_text(damage(path.read_text()))

    with pytest.raises(ValueError, match=f"report.json.*{message}"):
        Report.load(path)


def test_a_report_that_javascript_has_rewritten_still_loads(path):
    def drop_point_zero(number):
        if number.endswith(".0"):
            return int(float(number))
        return float(number)

    report = score(context_length=64)
    report.save(path)
    assert ", 0.0" in path.read_text()

    rewritten = json.loads(path.read_text(), parse_float=drop_point_zero)
    path.write_text(json.dumps(rewritten, indent=2, sort_keys=True))

    assert Report.load(path) == report


def test_a_failed_save_leaves_the_earlier_report_and_no_draft(path, monkeypatch):
    def full_disk(_):
        raise OSError("No space left on device")

    earlier = score()
    earlier.save(path)
    monkeypatch.setattr(os, "fsync", full_disk)

    with pytest.raises(OSError, match="No space"):
        score(seed=1).save(path)

    assert list(path.parent.iterdir()) == [path]
    assert Report.load(path) == earlier
