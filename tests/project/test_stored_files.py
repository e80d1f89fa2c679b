"""Models, pickles and reports that released versions wrote must still open whole.

The files are in tests/fixtures. They stand for what users have stored, so never regenerate them.
"""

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

# A model's logs are float32, and each backend rounds its layers in its own way.
LOGS_RTOL = 1e-5


def test_a_model_of_0_1_keeps_its_loss_and_metrics():
    """The loss is a sum that masks id 0, and "ppl" masks ids 0 and 1. Token `i` has `i` bytes."""
    model = keras.saving.load_model(FIXTURES / "model-0.1.keras")
    ids, labels = padded_text()
    logits = array(model(ids))
    total_nll = oracle.nll(labels, logits, scored=labels != 0).sum()
    total_bits = total_nll / np.log(2)
    total_bytes = labels.sum()
    expected = {
        "loss": total_nll,
        "ppl": oracle.perplexity(labels, logits, weights=labels > 1),
        "bits_per_byte": total_bits / total_bytes,
    }

    logs = model.evaluate(ids, labels, return_dict=True, verbose=0)

    assert logs == pytest.approx(expected, rel=LOGS_RTOL)


@pytest.fixture
def report_of_format_1():
    """The report is of "one fish", "" and "naïve fish", under a uniform model of 256 bytes."""
    return Report.load(FIXTURES / "report-1.json")


def new_report_like_format_1(texts, tokenizer=str.encode):
    """Score `texts` with the model and the protocol of the stored report."""

    def uniform_model(ids):
        return np.ones((*ids.shape, 256))

    return evaluate_corpus(
        uniform_model,
        texts,
        context_length=4,
        stride=2,
        tokenizer=tokenizer,
        bos_token_id=0,
        verbose=0,
    )


def test_a_report_of_format_1_keeps_its_counts(report_of_format_1):
    assert [document.tokens for document in report_of_format_1.documents] == [8, 0, 11]
    assert report_of_format_1.words == 4
    assert report_of_format_1.characters == 18
    assert report_of_format_1.bytes == 19


def test_a_report_of_format_1_keeps_its_protocol(report_of_format_1):
    assert report_of_format_1.protocol.context_length == 4
    assert report_of_format_1.protocol.stride == 2


def test_a_report_of_format_1_keeps_its_figures(report_of_format_1):
    assert report_of_format_1.bits_per_byte == pytest.approx(8)
    assert report_of_format_1.interval() == pytest.approx((256, 256))


def test_a_report_of_format_1_compares_with_a_new_one_by_token(report_of_format_1):
    new_report = new_report_like_format_1(["one fish", "", "naïve fish"])

    comparison = compare(report_of_format_1, new_report)

    assert comparison.unit == "token"
    assert comparison.difference == pytest.approx(0)


def test_a_report_of_format_1_merges_with_a_new_one(report_of_format_1):
    new_report = new_report_like_format_1(["", "red"])

    merged = report_of_format_1.merge(new_report)

    assert merged.tokens == 22


@pytest.fixture
def report_of_format_2():
    """The report is of "fish" and "" after the prompt "one ", with kept tokens and a reference."""
    return Report.load(FIXTURES / "report-2.json")


def test_a_report_of_format_2_keeps_its_tokens(report_of_format_2):
    assert report_of_format_2.documents[0].token_ids.tolist() == list(b"fish")


def test_a_report_of_format_2_keeps_its_protocol(report_of_format_2):
    assert report_of_format_2.protocol.prompted is True
    assert report_of_format_2.protocol.full_last_window is True


def test_a_report_of_format_2_keeps_its_figures_and_its_reference(report_of_format_2):
    assert report_of_format_2.bits_per_byte == pytest.approx(8)
    assert report_of_format_2.reference.perplexity == pytest.approx(128)
    assert report_of_format_2.kl_divergence == pytest.approx(np.log(2))


def test_a_report_of_format_2_counts_as_having_lost_no_text(report_of_format_2):
    assert report_of_format_2.columns["document_lost_bytes"].tolist() == [0, 0]


def test_a_report_of_format_2_is_saved_anew_unchanged(report_of_format_2, tmp_path):
    report_of_format_2.save(tmp_path / "report.json")

    assert Report.load(tmp_path / "report.json") == report_of_format_2


@pytest.fixture
def report_of_format_3():
    """The report is of "one fish" and "RED fish", under a uniform model of 256 bytes.

    Its tokenizer has a token for each byte, and lower-cases. The protocol is that of format 1.
    """
    return Report.load(FIXTURES / "report-3.json")


def test_a_report_of_format_3_keeps_its_lost_bytes(report_of_format_3):
    assert [document.lost_bytes for document in report_of_format_3.documents] == [0, 3]
    assert report_of_format_3.perplexity == pytest.approx(256)
    assert report_of_format_3[0].bits_per_byte == pytest.approx(8)


def test_lost_text_is_remembered_in_a_merge_with_format_1(report_of_format_1, report_of_format_3):
    merged = report_of_format_1.merge(report_of_format_3)

    with pytest.raises(ValueError, match="the tokenizer lost"):
        _ = merged.bits_per_byte


def test_a_report_of_format_1_compares_with_a_new_one_by_byte(report_of_format_1):
    def two_tokens_for_each_byte(text):
        return np.repeat(list(text.encode()), 2)

    texts = ["one fish", "", "naïve fish"]
    new_report = new_report_like_format_1(texts, tokenizer=two_tokens_for_each_byte)

    comparison = compare(new_report, report_of_format_1)

    assert comparison.unit == "byte"
    assert comparison.difference == pytest.approx(8)


@pytest.fixture
def pickles_of_0_2():
    return pickle.loads((FIXTURES / "objects-0.2.pickle").read_bytes())


def test_pickled_metrics_of_0_2_keep_their_totals(pickles_of_0_2):
    assert float(pickles_of_0_2["perplexity"].result()) == pytest.approx(4)
    assert float(pickles_of_0_2["bits_per_byte"].result()) == pytest.approx(0.5)


def test_a_pickled_metric_of_0_2_takes_another_batch(pickles_of_0_2):
    """Each new label has a probability of a quarter, so the perplexity stays at 4."""
    metric = pickles_of_0_2["perplexity"]

    result = metric(y_true=[0, 1], y_pred=[[1, 3], [3, 1]])

    assert float(result) == pytest.approx(4)


def test_a_pickled_loss_of_0_2_keeps_its_configuration(pickles_of_0_2):
    assert pickles_of_0_2["loss"].mask_token_id == 0
    assert pickles_of_0_2["loss"].reduction == "sum"


def test_a_pickled_report_of_0_2_equals_its_json_file(pickles_of_0_2, report_of_format_1):
    report = pickles_of_0_2["report"]
    assert report == report_of_format_1
    assert report.documents[0].perplexity == pytest.approx(256)


def test_a_pickled_report_of_0_2_merges_with_a_new_one(pickles_of_0_2):
    merged = pickles_of_0_2["report"].merge(new_report_like_format_1(["red"]))

    assert merged.bits_per_byte == pytest.approx(8)
    assert merged.columns["document_lost_bytes"].tolist() == [0, 0, 0, 0]


def test_a_pickled_comparison_of_0_2_still_prints(pickles_of_0_2):
    assert "bits per token" in str(pickles_of_0_2["comparison"])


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


def test_a_pickled_document_of_0_3_keeps_its_bits_per_byte(pickles_of_0_3):
    assert pickles_of_0_3["document"].bits_per_byte == pytest.approx(8)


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
    loss = pickles_of_0_3["loss"]

    value = loss(y_true=[1], y_pred=pickles_of_0_3["lazy_logits"])

    assert float(value) == pytest.approx(np.log(3))


# The stored `FusedHead`s were trained on these ids for three steps, and then gave these logs.
STORED_STEPS = 3
STORED_VOCAB_SIZE = 9
STORED_HIDDEN_SIZE = 4
STORED_IDS = np.arange(28).reshape(4, 7) % STORED_VOCAB_SIZE
STORED_LOGS = {
    "functional": {"loss": 1.6099844, "perplexity": 5.0027332},
    "sequential": {"loss": 1.6416361, "perplexity": 5.1636105},
}


def assert_is_the_stored_fused_head(fused, kind):
    inputs = STORED_IDS[:, :-1]
    labels = STORED_IDS[:, 1:]
    logs = fused.evaluate(inputs, labels, return_dict=True, verbose=0)
    assert logs == pytest.approx(STORED_LOGS[kind], rel=LOGS_RTOL)
    assert int(fused.optimizer.iterations) == STORED_STEPS


def new_fused_head(kind):
    """Return a `FusedHead` like the stored one, but untrained."""
    ids = keras.Input((None,), dtype="int32")
    embedding = keras.layers.Embedding(STORED_VOCAB_SIZE, STORED_HIDDEN_SIZE)
    head = keras.layers.Dense(STORED_VOCAB_SIZE)
    if kind == "sequential":
        model = keras.Sequential([ids, embedding, head])
    else:
        model = keras.Model(ids, head(embedding(ids)))
    fused = FusedHead(model)
    perplexity = Perplexity(from_logits=True, mask_token_id=0)
    fused.compile("adam", TokenCrossentropy(mask_token_id=0), metrics=[perplexity])
    fused.optimizer.build(fused.trainable_variables)
    return fused


@pytest.mark.parametrize("kind", STORED_LOGS)
def test_a_fused_head_that_0_3_saved_opens_with_its_optimizer_and_saves_anew(kind, tmp_path):
    fused = keras.saving.load_model(FIXTURES / f"fused-head-{kind}-0.3.keras")
    fused.save(tmp_path / "anew.keras")

    assert_is_the_stored_fused_head(keras.saving.load_model(tmp_path / "anew.keras"), kind)


@pytest.mark.parametrize("kind", STORED_LOGS)
@pytest.mark.parametrize("suffix", ["weights.h5", "keras"])
def test_weights_of_a_fused_head_that_0_3_saved_load_with_the_optimizer(kind, suffix):
    fused = new_fused_head(kind)

    fused.load_weights(FIXTURES / f"fused-head-{kind}-0.3.{suffix}")

    assert_is_the_stored_fused_head(fused, kind)
