"""`evaluate_corpus` on tiny random transformers models, and with `--download` on a real one."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest
from support import oracle
from support.completions import assert_completions_match_offsets
from support.corpora import evaluate, uniform
from support.helpers import array, framework, only

pytestmark = only("torch")
torch = framework

VOCAB_SIZE = 600  # A model with a much smaller vocabulary would not be worth splitting.
POSITIONS = 16
IDS = np.random.default_rng(0).integers(VOCAB_SIZE, size=POSITIONS + 1)

# The model and the oracle differ only in how float32 rounds.
FLOAT32_RTOL = 1e-6
# In 8 or 16 bits, or with routing to experts, the logits depend on what else is in the batch.
LOW_PRECISION_RTOL = 1e-2


def tiny(model_type, auto_class="AutoModelForCausalLM", **settings):
    """Return a seeded model of one layer. As any new model, it is in training mode."""
    import transformers

    defaults = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "intermediate_size": 16,
        "max_position_embeddings": POSITIONS,
        "bos_token_id": 0,
        "eos_token_id": 0,
        "pad_token_id": 0,
    }
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **(defaults | settings))
    return getattr(transformers, auto_class).from_config(config)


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


# Splitting a model at its output layer.

each_splittable_model = pytest.mark.parametrize("model_type", ["gpt2", "phi", *ADJUSTMENTS])


@each_splittable_model
def test_a_model_is_split_unasked(model_type, routes):
    model = tiny_with_any_adjustment(model_type)

    nll = corpus_nll(model)

    assert nll == pytest.approx(oracle_nll(model), rel=FLOAT32_RTOL)
    assert "built_logits" in routes()


@each_splittable_model
def test_no_call_builds_a_cache_of_keys_and_values(model_type):
    model = tiny_with_any_adjustment(model_type)
    options_of_calls = []

    def record_options(module, args, kwargs):
        options_of_calls.append(kwargs)

    model.register_forward_pre_hook(record_options, with_kwargs=True)

    corpus_nll(model)

    # Three calls check and split the model, and one scores the only window.
    assert options_of_calls == [{"use_cache": False}] * 4


def test_a_model_that_changes_its_logits_without_saying_so_runs_whole(routes):
    def cap_in_place(module, args, output):
        # These logits are so small that the cap changes next to nothing, so it is hard to see.
        output.logits.copy_(soft_cap(output.logits, cap=30))

    model = tiny("llama")
    model.register_forward_hook(cap_in_place)

    with torch.no_grad():
        nll = corpus_nll(model)
        expected_nll = oracle_nll(model)

    assert nll == pytest.approx(expected_nll, rel=FLOAT32_RTOL)
    assert "built_logits" not in routes()


# A head that the user passes.


def as_layer(layer):
    return layer


def inside_a_function(layer):
    return lambda hidden: layer(hidden)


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


def test_a_base_model_without_a_head_is_refused():
    model = tiny("gpt2")

    with pytest.raises(ValueError, match="hidden states"):
        corpus_nll(model.base_model)


def test_a_whole_model_with_a_head_is_refused():
    model = tiny("gpt2")

    with pytest.raises(ValueError, match="needs no `head`"):
        corpus_nll(model, head=lambda hidden: hidden)


# Sound models whose rounding could be taken for dropout or for looking ahead.


def dynamically_quantized():
    model = tiny("llama", initializer_range=0.3)
    return torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear})


def mixture_of_experts():
    return tiny("mixtral", initializer_range=0.3)


def mixture_of_experts_in_bfloat16():
    return tiny("mixtral").bfloat16()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:torch.quantize_per")
@pytest.mark.parametrize("batch_size", [None, 1])
@pytest.mark.parametrize(
    "make_model", [dynamically_quantized, mixture_of_experts, mixture_of_experts_in_bfloat16]
)
def test_rounding_is_not_taken_for_a_fault(make_model, batch_size):
    model = make_model()

    nll = corpus_nll(model, batch_size=batch_size)

    assert nll == pytest.approx(oracle_nll(model), rel=LOW_PRECISION_RTOL)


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


# The number of positions.

DYNAMIC_ROPE = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        pytest.param("gpt2", {}, id="learned positions"),
        pytest.param("llama", {"rope_parameters": DYNAMIC_ROPE}, id="dynamic RoPE"),
    ],
)
def test_a_window_past_the_positions_of_a_model_is_refused(model_type, settings):
    model = tiny(model_type, max_position_embeddings=8, **settings)

    with pytest.raises(ValueError, match="only 8 positions"):
        corpus_nll(model)


def test_a_window_past_the_positions_of_a_model_inside_a_function_is_refused():
    model = tiny("gpt2", max_position_embeddings=8).eval()

    with pytest.raises(ValueError, match="lower `context_length`"):
        corpus_nll(lambda ids: model(ids))


def test_a_long_context_is_accepted_while_no_document_needs_it():
    model = tiny("gpt2")

    nll = corpus_nll(model, context_length=4096)

    assert nll == pytest.approx(oracle_nll(model), rel=FLOAT32_RTOL)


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
