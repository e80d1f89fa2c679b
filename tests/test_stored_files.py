"""Files that released versions wrote must open whole. Never regenerate the fixtures."""

import pickle

import keras
import numpy as np
import oracle
import pytest
from helpers import ROOT, array, padded_text

from keras_perplexity import Report, compare, evaluate_corpus

pytestmark = pytest.mark.keras
FIXTURES = ROOT / "tests" / "fixtures"


def test_model_of_version_0_1():
    model = keras.saving.load_model(FIXTURES / "model-0.1.keras")
    x, y = padded_text()
    logs, logits = model.evaluate(x, y, return_dict=True, verbose=0), array(model(x))
    losses = oracle.nll(y, logits, scored=y != 0)
    assert logs == pytest.approx(
        {
            "loss": losses.sum(),
            "ppl": oracle.perplexity(y, logits, y > 1),
            "bits_per_byte": losses.sum() / np.log(2) / y.sum(),
        },
        rel=1e-5,
    )


def test_pickles_of_version_0_2():
    stored = pickle.loads((FIXTURES / "objects-0.2.pickle").read_bytes())
    assert float(stored["perplexity"].result()) == pytest.approx(4)
    assert float(stored["perplexity"]([0, 1], [[1, 3], [3, 1]])) == pytest.approx(4)
    assert float(stored["bits_per_byte"].result()) == pytest.approx(0.5)
    assert (stored["loss"].mask_token_id, stored["loss"].reduction) == (0, "sum")
    assert stored["report"] == Report.load(FIXTURES / "report-1.json")
    assert stored["report"].documents[0].perplexity == pytest.approx(256)
    assert "bits per token" in str(stored["comparison"])


def test_report_of_format_1():
    """Of "one fish", "" and "naïve fish", under a uniform model of 256 bytes."""
    report = Report.load(FIXTURES / "report-1.json")
    assert [document.tokens for document in report.documents] == [8, 0, 11]
    assert (report.words, report.characters, report.bytes) == (4, 18, 19)
    assert (report.protocol.context_length, report.protocol.stride) == (4, 2)
    assert (report.bits_per_byte, *report.interval()) == pytest.approx((8, 256, 256))


def test_report_of_format_1_still_pairs_with_a_new_one():
    old = Report.load(FIXTURES / "report-1.json")
    options = {"context_length": 4, "stride": 2, "tokenizer": str.encode, "bos_token_id": 0}
    texts = ["one fish", "", "naïve fish"]
    new = evaluate_corpus(lambda x: np.ones((*x.shape, 256)), texts, verbose=0, **options)
    assert (compare(old, new).unit, compare(old, new).difference) == ("token", pytest.approx(0))
    more = evaluate_corpus(lambda x: np.ones((*x.shape, 256)), ["", "red"], verbose=0, **options)
    assert old.merge(more).tokens == 22


def test_report_of_format_2():
    """Of "fish" and "" after the prompt "one ", with kept tokens and a reference."""
    report = Report.load(FIXTURES / "report-2.json")
    assert report.documents[0].token_ids.tolist() == list(b"fish")
    assert (report.protocol.prompted, report.protocol.full_last_window) == (True, True)
    figures = report.bits_per_byte, report.reference.perplexity, report.kl_divergence
    assert figures == pytest.approx((8, 128, np.log(2)))
