"""Files that released versions wrote must open whole. Never regenerate the fixtures."""

import pickle

import keras
import numpy as np
import pytest
from support import oracle
from support.helpers import ROOT, array, padded_text

from keras_perplexity import (
    FusedHead,
    Perplexity,
    Report,
    TokenCrossentropy,
    compare,
    evaluate_corpus,
)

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


@pytest.fixture
def pickles_of_0_3():
    """The reports are of "one fish", "" and "two fish, red", under uniform models.

    The model spreads its probability over 256 bytes, and the reference over 128.
    """
    return pickle.loads((FIXTURES / "objects-0.3.pickle").read_bytes())


def test_a_pickled_report_of_0_3_keeps_its_figures_and_tokens(pickles_of_0_3):
    report = pickles_of_0_3["report"]
    assert report.perplexity == pytest.approx(256)
    assert report.reference.perplexity == pytest.approx(128)
    assert report.documents[0].token_ids.tolist() == list(b"one fish")
    assert pickles_of_0_3["document"] == report.documents[2]


def test_a_pickled_comparison_of_0_3_keeps_its_verdict(pickles_of_0_3):
    comparison = pickles_of_0_3["comparison"]
    assert comparison.difference == pytest.approx(1)
    assert comparison.interval() == pytest.approx((1, 1))
    assert "the second is better" in str(comparison)


def test_pickled_metrics_of_0_3_keep_their_totals(pickles_of_0_3):
    assert float(pickles_of_0_3["perplexity"].result()) == pytest.approx(4)
    assert pickles_of_0_3["perplexity"].mask_token_id == (-100, -1)
    assert float(pickles_of_0_3["bits_per_byte"].result()) == pytest.approx(0.5)


def test_a_pickled_loss_and_lazy_logits_of_0_3_still_compute(pickles_of_0_3):
    """The three logits are equal."""
    loss = pickles_of_0_3["loss"]([1], pickles_of_0_3["lazy_logits"])
    assert float(loss) == pytest.approx(np.log(3))


# The stored `FusedHead`s were trained on these ids for three steps, and then gave these logs.
STORED_IDS = np.arange(28).reshape(4, 7) % 9
STORED_LOGS = {
    "functional": {"loss": 1.6099844, "perplexity": 5.0027332},
    "sequential": {"loss": 1.6416361, "perplexity": 5.1636105},
}


def assert_is_the_stored_fused_head(fused, kind):
    logs = fused.evaluate(STORED_IDS[:, :-1], STORED_IDS[:, 1:], return_dict=True, verbose=0)
    assert logs == pytest.approx(STORED_LOGS[kind], rel=1e-5)
    assert int(fused.optimizer.iterations) == 3


@pytest.mark.skipif(keras.__version__ == "3.12.0", reason="Keras 3.16 wrote the layers' configs")
def test_a_fused_head_that_0_3_saved_opens_with_its_optimizer():
    fused = keras.saving.load_model(FIXTURES / "fused-head-functional-0.3.keras")
    assert_is_the_stored_fused_head(fused, "functional")


def test_weights_of_a_fused_head_that_0_3_saved_load_with_the_optimizer():
    ids = keras.Input((None,), dtype="int32")
    hidden = keras.layers.Embedding(9, 4)(ids)
    fused = FusedHead(keras.Model(ids, keras.layers.Dense(9)(hidden)))
    perplexity = Perplexity(from_logits=True, mask_token_id=0)
    fused.compile("adam", TokenCrossentropy(mask_token_id=0), metrics=[perplexity])
    fused.optimizer.build(fused.trainable_variables)
    fused.load_weights(FIXTURES / "fused-head-functional-0.3.weights.h5")
    assert_is_the_stored_fused_head(fused, "functional")
