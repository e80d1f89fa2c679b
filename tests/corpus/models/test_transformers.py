"""`evaluate_corpus` on tiny random transformers models, and with `--download` on a real one."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest
from support import oracle
from support.completions import assert_completions_match_offsets
from support.corpora import bpe, evaluate, uniform
from support.helpers import array, framework, only
from support.tiny_transformers import (
    POSITIONS,
    VOCAB_SIZE,
    assert_each_document_scores_as_if_alone,
    inside_a_function,
    random_documents,
    tiny,
)

from keras_perplexity import evaluate_corpus

pytestmark = [only("torch"), pytest.mark.needs("transformers")]
torch = framework

IDS = np.random.default_rng(0).integers(VOCAB_SIZE, size=POSITIONS + 1)

# The model and the oracle differ only in how float32 rounds.
FLOAT32_RTOL = 1e-6


def corpus_nll(model, context_length=POSITIONS, **options):
    return evaluate(IDS, model, context_length=context_length, **options).nll


def oracle_nll(model):
    """Return the total loss of `IDS`, from one direct call.

    This turns dropout off for good. Call it after `corpus_nll`, which must do that by itself.
    """
    model.eval()
    output = model(torch.tensor(IDS[None, :-1]))
    return oracle.nll(IDS[None, 1:], array(output.logits)).sum()


def soft_cap(logits, cap):
    return cap * (logits / cap).tanh()


class Adjustment(NamedTuple):
    """What a model does to its logits after its output layer."""

    setting: str
    value: float
    apply: Callable


ADJUSTMENTS = {
    "gemma2": Adjustment(
        "final_logit_softcapping", 0.3, apply=lambda logits: soft_cap(logits, cap=0.3)
    ),
    "cohere": Adjustment("logit_scale", 9.0, apply=lambda logits: 9 * logits),
    # Granite divides by its setting.
    "granite": Adjustment("logits_scaling", 0.1, apply=lambda logits: 10 * logits),
}


def tiny_with_any_adjustment(model_type):
    settings = {}
    if model_type in ADJUSTMENTS:
        adjustment = ADJUSTMENTS[model_type]
        settings[adjustment.setting] = adjustment.value
    if model_type == "gemma2":
        settings["head_dim"] = 8  # Gemma does not derive it from the hidden size.
    return tiny(model_type, **settings)


# The call.

TEXTS = ["An assignment, at once!", "A name."]


def tokenizer_with(**special_tokens):
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast(tokenizer_object=bpe(), **special_tokens)


def test_a_model_and_its_tokenizer_are_enough():
    model = tiny("gpt2")
    tokenizer = tokenizer_with(eos_token="</s>")

    report = evaluate_corpus(model, TEXTS, tokenizer=tokenizer, verbose=0)

    spelled_out = {"context_length": POSITIONS, "from_logits": True, "bos_token_id": 1}
    assert report == evaluate(TEXTS, model, tokenizer=tokenizer, **spelled_out)
    assert report.bits_per_byte > 0


def test_the_bos_of_the_model_serves_if_the_tokenizer_names_none():
    model = tiny("gpt2", bos_token_id=7)

    report = evaluate_corpus(model, TEXTS, tokenizer=tokenizer_with(), verbose=0)

    assert report.protocol.bos_token_id == 7


@pytest.mark.parametrize("options", [{"context_length": POSITIONS}, {"prompts": "Say: "}], ids=str)
def test_no_bos_is_added_unasked_with_a_context_length_or_prompts(options):
    tokenizer = tokenizer_with(eos_token="</s>")

    report = evaluate_corpus(tiny("gpt2"), TEXTS, tokenizer=tokenizer, verbose=0, **options)

    assert report.protocol.bos_token_id is None


def test_the_default_context_is_at_most_2048():
    model = tiny("llama", max_position_embeddings=131_072)

    report = evaluate_corpus(model, IDS, verbose=0)

    assert report.protocol.context_length == 2048


def test_no_call_builds_a_cache_of_keys_and_values():
    model = tiny("gpt2")
    options_of_calls = []

    def record_options(module, args, kwargs):
        options_of_calls.append(kwargs)

    model.register_forward_pre_hook(record_options, with_kwargs=True)

    corpus_nll(model)

    assert {options["use_cache"] for options in options_of_calls} == {False}


# A head that the user passes.


def as_layer(layer):
    return layer


@pytest.mark.parametrize("model_type", ADJUSTMENTS)
@pytest.mark.parametrize("wrap", [as_layer, inside_a_function])
def test_a_head_that_leaves_out_the_cap_or_the_scale_is_refused(model_type, wrap):
    model = tiny_with_any_adjustment(model_type)
    setting = ADJUSTMENTS[model_type].setting

    with pytest.raises(ValueError, match=f"leaves out the model's {setting}"):
        corpus_nll(model.base_model, head=wrap(model.lm_head))


@pytest.mark.parametrize("model_type", ADJUSTMENTS)
def test_a_head_that_caps_or_scales_as_the_model_does_gives_its_loss(model_type):
    model = tiny_with_any_adjustment(model_type)

    def head(hidden):
        return ADJUSTMENTS[model_type].apply(model.lm_head(hidden))

    nll = corpus_nll(model.base_model, head=head)

    assert nll == pytest.approx(oracle_nll(model), rel=FLOAT32_RTOL)


def test_a_head_that_leaves_out_a_scale_that_is_a_property_is_refused():
    model = tiny("minicpm3", dim_model_base=4, num_key_value_heads=2, q_lora_rank=8, kv_lora_rank=8)

    with pytest.raises(ValueError, match="leaves out the model's logits_scaling=4"):
        corpus_nll(model.base_model, head=model.lm_head)


def test_a_head_that_leaves_out_the_layers_before_the_output_layer_is_refused():
    model = tiny("roberta", is_decoder=True, max_position_embeddings=32)

    with pytest.raises(ValueError, match="leaves out the model's further steps"):
        corpus_nll(model.base_model, head=model.get_output_embeddings())


@pytest.mark.parametrize("model_type", ["gpt2", "llama"])
def test_an_output_layer_that_is_the_whole_head_gives_the_models_loss(model_type):
    model = tiny(model_type)

    nll = corpus_nll(model.base_model, head=model.lm_head)

    assert nll == pytest.approx(oracle_nll(model), rel=FLOAT32_RTOL)


def test_a_base_model_without_a_head_is_refused():
    model = tiny("gpt2")

    with pytest.raises(ValueError, match="hidden states"):
        corpus_nll(model.base_model)


def test_a_whole_model_with_a_head_is_refused():
    model = tiny("gpt2")

    with pytest.raises(ValueError, match="needs no `head`"):
        corpus_nll(model, head=lambda hidden: hidden)


# Sound models whose rounding could be taken for dropout or for looking ahead.


@pytest.mark.parametrize("batch_size", [None, 1])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_routing_of_experts_is_not_taken_for_a_fault(dtype, batch_size):
    model = tiny("mixtral").to(getattr(torch, dtype))
    documents = random_documents(POSITIONS)

    assert_each_document_scores_as_if_alone(model, documents, batch_size=batch_size)


# Models that would give a wrong figure.


def test_a_masked_language_model_is_refused():
    model = tiny("bert", auto_class="AutoModelForMaskedLM")

    with pytest.raises(ValueError, match="not causal"):
        corpus_nll(model)


def test_an_encoder_decoder_model_is_refused():
    model = tiny("t5", auto_class="AutoModelForSeq2SeqLM", d_ff=8)

    with pytest.raises(ValueError, match="encoder and a decoder"):
        corpus_nll(model)


def test_a_model_in_training_mode_inside_a_function_is_refused():
    model = tiny("gpt2")

    with pytest.raises(ValueError, match="dropout"):
        corpus_nll(lambda ids: model(ids))


# A real model and its tokenizer.

REAL_MODEL = "distilbert/distilgpt2"


@pytest.fixture(scope="module")
def real_tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(REAL_MODEL)


@pytest.mark.download
def test_completions_get_the_losses_of_lm_evaluation_harness(real_tokenizer):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(REAL_MODEL)
    prompts = [
        "Question: What is the capital of France?\nAnswer:",
        "Question: Is water wet?\nAnswer: ",
    ]
    completions = [" Paris", "yes"]
    # These figures are from version 0.4.13 of the harness, rounded to six digits.
    harness_losses = [5.86339, 5.10695]
    six_digits_rtol = 1e-5

    report = evaluate(
        completions, model, prompts=prompts, tokenizer=real_tokenizer, context_length=1024
    )

    losses = [document.nll for document in report.documents]
    assert losses == pytest.approx(harness_losses, rel=six_digits_rtol)


@pytest.mark.download
def test_each_token_of_gpt2_that_holds_part_of_a_completion_is_scored(real_tokenizer):
    model = uniform(real_tokenizer.vocab_size)

    assert_completions_match_offsets(real_tokenizer.backend_tokenizer, model, count=3000)
