"""Reports: their figures, intervals, comparison, merging, files and plot."""

import json
import math
import os

import numpy as np
import pandas as pd
import pytest
from support.helpers import only

from keras_perplexity import Report, compare, evaluate_corpus
from keras_perplexity.corpus.report.statistics import t_quantile
from keras_perplexity.corpus.windows import Protocol

pytestmark = only("numpy")  # Nothing here depends on the backend.

TEXTS = ["one fish", "", "two fishes swim", "red", "blue fish, naïve fish", "x", "old fish"]


def score(texts=TEXTS, seed=0, **options):
    table = np.random.default_rng(seed).standard_normal((256, 256))
    defaults = {"context_length": 4, "tokenizer": str.encode, "bos_token_id": 0}
    model = table.__getitem__
    return evaluate_corpus(model, texts, from_logits=True, verbose=0, **defaults | options)


def constant(nats):
    """A model that gives id 1 this loss."""
    return lambda ids: np.broadcast_to([math.log1p(-math.exp(-nats)), -nats], (*ids.shape, 2))


def words(nats, text):
    options = {"tokenizer": lambda t: [1] * len(t.split()), "bos_token_id": 0, "verbose": 0}
    return evaluate_corpus(constant(nats), text, context_length=64, from_logits=True, **options)


def test_the_textbook_example():
    report = words(7.95 * math.log(2), "word " * 1000)
    assert report.nll / math.log(2) == pytest.approx(7950)
    assert (round(report.bits_per_word, 2), round(report.word_perplexity)) == (7.95, 247)


def test_perplexity_past_the_float_range():
    report = words(1000.0, "a " * 200)
    assert report.perplexity == report.word_perplexity == report.interval()[1] == math.inf
    assert report.bits_per_token == pytest.approx(1000 / math.log(2))


def test_text_figures_say_why_they_are_missing():
    with pytest.raises(ValueError, match="bos_token_id"):
        score(bos_token_id=None).bits_per_byte  # noqa: B018
    with pytest.raises(ValueError, match="need the text"):
        score([[1, 2]]).documents[0].word_perplexity  # noqa: B018


def test_an_empty_document_has_no_figure():
    empty = score().documents[1]
    assert (empty.tokens, empty.nll, math.isnan(empty.perplexity)) == (0, 0, True)


def test_table():
    report = score()
    rows = {line[:20].strip(): line[20:] for line in str(report).splitlines()}
    assert float(rows["bits per byte"]) == pytest.approx(report.bits_per_byte, rel=1e-5)
    assert rows["protocol"] == "context 4, stride 4, BOS 0 before every window"
    assert "byte" not in str(score("ab", bos_token_id=None))


def test_shards_merge_into_the_whole():
    whole = score()
    a, b, c = score(TEXTS[:2]), score(TEXTS[2:3]), score(TEXTS[3:])
    for merged in (a.merge(b, c), a.merge([b, c]), a.merge(b).merge(c)):
        assert merged.protocol == whole.protocol
        for name, values in whole.columns.items():
            np.testing.assert_allclose(merged.columns[name], values, rtol=1e-12)
        assert merged.interval() == pytest.approx(whole.interval())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stride": 2}, "stride is 4 and 2"),
        ({"repeat_bos": False}, "repeat_bos"),
        ({"texts": [[1, 2]]}, "input is text and ids"),
    ],
)
def test_merge_refuses_other_protocols(options, message):
    with pytest.raises(ValueError, match=message):
        score().merge(score(**options))


@pytest.mark.parametrize("nats", [1.0, math.inf, math.nan])
def test_save_and_load(tmp_path, nats):
    report, path = words(1.0, ["a b", "", "c"]), tmp_path / "report.json"
    report = Report(report.protocol, report.columns | {"window_nll": np.array([nats, 0.0])})
    report.save(path)
    json.loads(path.read_text(), parse_constant=pytest.fail)
    assert Report.load(path) == report != score()
    assert str(Report.load(str(path))) == str(report)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:200], "invalid JSON"),
        (lambda text: "[1]", "not a report"),
        (lambda text: text.replace('"version": 2', '"version": 3'), "version 3"),
        (lambda text: "[" * 100_000, "invalid JSON"),
        (lambda text: text.replace('"columns": {', '"columns": 1, "x": {'), "checksum"),
        (lambda text: text.replace('"stride": 4', '"stride": 3'), "checksum"),
        (lambda text: text.replace("window_nll", "window"), "checksum"),
    ],
)
def test_damaged_files(tmp_path, damage, message):
    path = tmp_path / "report.json"
    score().save(path)
    path.write_text(damage(path.read_text()))
    with pytest.raises(ValueError, match=f"report.json.*{message}"):
        Report.load(path)


def test_compare_per_token_in_any_order():
    a, b = score(), score(seed=1, stride=2)
    result = compare(a, score(TEXTS[::-1], seed=1, stride=2))
    assert result.unit == "token"
    assert result.difference == pytest.approx(a.bits_per_token - b.bits_per_token)
    assert result.interval() == pytest.approx(compare(a, b).interval())
    assert compare(a, a).interval() == (0, 0)
    assert "bits per token (95% interval" in str(result)
    assert (
        f"{a.perplexity:.6g} and {b.perplexity:.6g}, ratio {a.perplexity / b.perplexity:.6g}"
        in str(result)
    )
    assert "includes zero" in str(compare(a, a))
    texts = ["a b", "c", "d e f"]
    assert "excludes zero: the second is better" in str(compare(words(2, texts), words(1, texts)))


@pytest.mark.parametrize("texts", [TEXTS, " ".join(TEXTS)])
def test_compare_per_byte_across_tokenizers(texts):
    a, b = score(texts), score(texts, tokenizer=lambda text: text.encode()[::2])
    result = compare(a, b)
    assert result.unit == "byte"
    assert result.difference == pytest.approx(a.bits_per_byte - b.bits_per_byte)
    assert result.interval()[0] < result.difference < result.interval()[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"texts": TEXTS[:-1]}, "different documents.*document 6"),
        ({"texts": [*TEXTS[:-1], "new fish"]}, "different documents"),
        ({"texts": [[1, 2]] * 7}, "evaluate both from text"),
        ({"bos_token_id": None}, "first token"),
    ],
)
def test_compare_refuses(options, message):
    with pytest.raises(ValueError, match=message):
        compare(score(), score(**options))


def simulate(rng, windows, between, carry, noise=0.0):
    """Mean loss 3, with an offset for each document and a drift from window to window."""
    document = np.repeat(np.arange(len(windows)), windows)
    shocks = rng.normal(0, 0.2, len(document) + 49)
    drift = np.convolve(shocks, carry ** np.arange(50), "valid")
    losses = 3 + rng.normal(0, between, len(windows))[document] + drift
    columns = {
        "document_ids_hash": np.arange(len(windows)),
        "window_document": document,
        "window_tokens": np.full(len(document), 64),
    }
    protocol = Protocol(64, 64, None, False, 100)
    other = losses + 0.1 + rng.normal(0, noise, len(windows))[document] + noise * drift[::-1]
    return [Report(protocol, columns | {"window_nll": 64 * x}) for x in (losses, other)]


@pytest.mark.parametrize(
    ("documents", "windows", "spread", "between", "carry"),
    [
        (60, 10, 1.0, 0.3, 0.5),
        (500, 1, 0.5, 0.3, 0.0),
        (8, 20, 0.5, 0.3, 0.5),
        (2, 200, 0.3, 0.0, 0.8),
        (2, 10, 2.0, 0.3, 0.5),
        (10, 5, 2.0, 0.3, 0.5),
        (1, 400, 0.0, 0.0, 0.8),
    ],
)
def test_coverage_on_correlated_data(documents, windows, spread, between, carry):
    rng, single, paired = np.random.default_rng(0), [], []
    for _ in range(2000):
        sizes = np.ceil(windows * rng.lognormal(0, spread, documents)).astype(int)
        a, b = simulate(rng, sizes, between, carry, noise=0.1 * between or 0.0)
        low, high = a.interval()
        single.append(low < math.exp(3) < high)
        if between:
            low, high = compare(b, a).interval()
            paired.append(low < 0.1 / math.log(2) < high)
    most = 0.98 if spread > 1 else 0.97  # Where one document dominates, it errs on the wide side.
    assert 0.93 <= np.mean(single) <= most
    assert not paired or 0.93 <= np.mean(paired) <= most


def test_t_quantile_against_tables():
    for level, freedom, value in [(0.95, 1, 12.7062), (0.99, 7, 3.4995), (0.95, 1e6, 1.96)]:
        assert t_quantile(level, freedom) == pytest.approx(value, abs=1e-4)


def test_interval_refuses():
    with pytest.raises(ValueError, match="level"):
        score().interval(95)
    with pytest.raises(ValueError, match="two windows"):
        score("abc").interval()


def test_plot_shows_each_position_and_document(monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "agg")
    report = score()
    by_position, spread = report.plot().axes
    sums = report.columns["position_nll"] / report.columns["position_tokens"] / math.log(2)
    np.testing.assert_allclose(by_position.lines[0].get_xydata(), np.c_[1:5, sums])
    assert sum(bar.get_height() for bar in spread.patches) == 6
    assert "1 not finite" in words(math.inf, "a").plot().axes[1].get_title()
    assert len(report[2:].plot().axes) == 1


@pytest.mark.parametrize("context", [1, 4, 16, 64])
def test_printing_never_raises(context):
    texts = ["Hello.", "The quick brown fox jumps over the lazy dog.", ""]
    a, b = (score(texts, seed, context_length=context) for seed in (0, 1))
    for part in ([0, 1], [1], [0, 2], [2]):
        assert "perplexity" in str(a[part])
        assert "perplexity" in str(compare(a[part], b[part]))
    assert "this one text only" not in str(a)
    assert ("this one text only" in str(a[1:])) == (context < 64)
    assert ("this one text only" in str(compare(a[1:], b[1:]))) == (context < 64)


@pytest.mark.parametrize(
    "indices", [np.s_[1:5], np.s_[::-2], [4, 0], -1, np.arange(7) % 2 == 0, pd.Series([2, 3])]
)
def test_some_documents_are_a_report(indices):
    part = score(keep_tokens=True)[indices]
    alone = score(np.atleast_1d(np.array(TEXTS)[indices]), keep_tokens=True)
    assert part.columns.keys() == {name for name in alone.columns if "position" not in name}
    for name, values in part.columns.items():
        np.testing.assert_allclose(values, alone.columns[name], rtol=1e-12)
    assert part.interval() == pytest.approx(alone.interval())


def test_choosing_documents_refuses():
    for indices in ([], [1, 1], np.zeros(7, "bool")):
        with pytest.raises(ValueError, match="at least one document, and none of them twice"):
            score()[indices]
    with pytest.raises(IndexError):
        score()[[True, False]]


def test_documents_make_a_table():
    report = score()
    table = pd.DataFrame(report.documents)
    np.testing.assert_allclose(table.perplexity[[0, 2]], np.exp(table.nll / table.tokens)[[0, 2]])


def test_a_shard_is_merged_only_once():
    a, b = score(TEXTS[:3]), score(["", TEXTS[0], "new"])
    assert len(a.merge(b).documents) == 6
    for repeated in (lambda: a.merge(a), lambda: a.merge(b).merge(a), lambda: a[:1].merge(a)):
        with pytest.raises(ValueError, match="there already"):
            repeated()


def test_kept_tokens_survive_merging_and_saving(tmp_path):
    shards = [score(texts, keep_tokens=True) for texts in (TEXTS[:2], TEXTS[2:])]
    Report.merge(*shards).save(tmp_path / "report.json")
    for document, text in zip(Report.load(tmp_path / "report.json").documents, TEXTS, strict=True):
        assert document.token_ids.tolist() == list(text.encode())
        assert document.token_nll.sum() == pytest.approx(document.nll)
    with pytest.raises(ValueError, match="keep_tokens is True and False"):
        shards[0].merge(score(TEXTS[2:]))


def test_a_report_that_javascript_has_rewritten(tmp_path):
    report, path = score(context_length=64), tmp_path / "report.json"
    report.save(path)
    assert ", 0.0" in path.read_text()
    whole = json.loads(
        path.read_text(), parse_float=lambda x: int(float(x)) if x.endswith(".0") else float(x)
    )
    path.write_text(json.dumps(whole, indent=2, sort_keys=True))
    assert Report.load(path) == report


def test_a_failed_save_leaves_the_earlier_report(tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError("No space left on device")

    score().save(tmp_path / "report.json")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        score(seed=1).save(tmp_path / "report.json")
    assert [Report.load(path) for path in tmp_path.iterdir()] == [score()]
