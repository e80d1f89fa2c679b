"""With `reference=`, a report also says how far the model's predictions are from another's."""

from typing import Any, NamedTuple

import numpy as np
import pytest
from support import oracle
from support.corpora import IDS, TOKENIZER_VOCAB_SIZE, bigram, evaluate, lookup_model
from support.helpers import array, assert_close, language_model, softmax

# The divergence is a float32 sum over the whole vocabulary.
DIVERGENCE_RTOL = 1e-5
# Between models that nearly agree, the terms of that sum cancel, and fewer digits are left.
SMALL_DIVERGENCE_RTOL = 2e-3

GPT2_VOCAB_SIZE = 50_257


class Divergence(NamedTuple):
    kl_divergence: float
    top_token_agreement: float


def oracle_divergence(ids, model, reference):
    """Return the means over the positions of a document, for two models that give logits."""
    inputs = ids[None, :-1]
    model_log_probs = oracle.log_probabilities(array(model(inputs)))
    reference_log_probs = oracle.log_probabilities(array(reference(inputs)))

    # A token that the reference rules out adds nothing, though its term comes out as NaN.
    with np.errstate(invalid="ignore"):
        terms = np.exp(reference_log_probs) * (reference_log_probs - model_log_probs)
    terms = np.where(reference_log_probs == -np.inf, 0, terms)

    agrees = reference_log_probs.argmax(axis=-1) == model_log_probs.argmax(axis=-1)
    return Divergence(kl_divergence=terms.sum(axis=-1).mean(), top_token_agreement=agrees.mean())


class Noise(NamedTuple):
    stddev: float
    divergence_rtol: float


NOISES = {
    "tiny noise": Noise(stddev=3e-4, divergence_rtol=SMALL_DIVERGENCE_RTOL),
    "small noise": Noise(stddev=4e-3, divergence_rtol=SMALL_DIVERGENCE_RTOL),
    "large noise": Noise(stddev=1, divergence_rtol=DIVERGENCE_RTOL),
    "only noise": Noise(stddev=200, divergence_rtol=DIVERGENCE_RTOL),
}


class NoisyRun(NamedTuple):
    noise: Noise
    documents: list
    reference: Any
    report: Any
    expected: Divergence


@pytest.fixture(scope="module", params=NOISES)
def run(request):
    """Evaluate a model whose logits are those of its reference plus noise."""
    noise = NOISES[request.param]
    rng = np.random.default_rng(0)
    distinct_ids = 32
    shape = (distinct_ids, GPT2_VOCAB_SIZE)

    # As in real models, the logits lie far from zero, and one token is ruled out.
    reference_logits = 3 * rng.standard_normal(shape, dtype="float32") - 100
    reference_logits[:, 40] = -np.inf
    changes = np.float32(noise.stddev) * rng.standard_normal(shape, dtype="float32")
    reference = lookup_model(reference_logits)
    model = lookup_model(reference_logits + changes)

    # The documents share one token, so together they score each position of `ids` once.
    ids = rng.integers(distinct_ids, size=41)
    documents = [ids[:21], ids[20:]]

    return NoisyRun(
        noise=noise,
        documents=documents,
        reference=reference,
        report=evaluate(documents, model, reference=reference, context_length=8),
        expected=oracle_divergence(ids, model, reference),
    )


def test_the_kl_divergence_matches_the_oracle(run):
    rtol = run.noise.divergence_rtol

    assert_close(run.report.kl_divergence, run.expected.kl_divergence, rtol=rtol)


def test_the_top_token_agreement_matches_the_oracle(run):
    assert run.report.top_token_agreement == pytest.approx(run.expected.top_token_agreement)


def test_the_interval_of_the_divergence_holds_it_and_is_not_negative(run):
    low, high = run.report.interval(of="kl_divergence")

    assert 0 <= low < run.report.kl_divergence < high


def test_the_reference_gets_the_report_that_it_would_get_alone(run):
    alone = evaluate(run.documents, run.reference, context_length=8)

    assert run.report.reference.columns.keys() == alone.columns.keys()
    assert run.report.reference.nll == pytest.approx(alone.nll)


def test_the_printed_report_shows_the_divergence(run):
    assert "KL divergence" in str(run.report)


# Other kinds of model.

SPREAD_IDS = np.arange(0, TOKENIZER_VOCAB_SIZE, 7)


def as_unnormalized_probabilities(model):
    return lambda ids: 2 * softmax(model(ids))


def test_probabilities_give_the_divergence_of_their_logits():
    model = bigram(seed=0)
    reference = bigram(seed=1)
    expected = oracle_divergence(SPREAD_IDS, model, reference)

    report = evaluate(
        SPREAD_IDS,
        as_unnormalized_probabilities(model),
        reference=as_unnormalized_probabilities(reference),
        from_logits=False,
    )

    assert_close(report.kl_divergence, expected.kl_divergence, rtol=DIVERGENCE_RTOL)


def test_the_reference_may_be_a_keras_model_that_is_split_at_its_head():
    model = bigram()
    reference = language_model(TOKENIZER_VOCAB_SIZE)

    report = evaluate(SPREAD_IDS, model, reference=reference, context_length=128)

    expected = oracle_divergence(SPREAD_IDS, model, reference)
    assert_close(report.kl_divergence, expected.kl_divergence, rtol=DIVERGENCE_RTOL)


def test_a_reference_with_another_vocabulary_size_is_refused():
    with pytest.raises(ValueError, match="one vocabulary"):
        evaluate(IDS, reference=bigram())


def test_a_report_without_a_reference_has_no_divergence():
    report = evaluate(IDS)

    with pytest.raises(ValueError, match="`reference`"):
        _ = report.kl_divergence
