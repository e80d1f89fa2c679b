"""Each window gets the output that a transformers model gives it alone and unpadded."""

import pytest
from support.corpora import evaluate
from support.helpers import framework, only
from support.tiny_transformers import (
    POSITIONS,
    assert_each_document_scores_as_if_alone,
    directly,
    inside_a_function,
    random_documents,
    record_inputs,
    tiny,
)

pytestmark = [only("torch"), pytest.mark.needs("transformers")]
torch = framework

however_it_is_passed = pytest.mark.parametrize("wrap", [directly, inside_a_function])


def test_a_plain_model_gets_windows_of_like_length_in_one_padded_batch():
    model = tiny("llama")
    shapes = record_inputs(model)

    assert_each_document_scores_as_if_alone(model, random_documents(15, 16, 15))

    assert (3, 16) in shapes


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:torch.quantize_per")
@pytest.mark.filterwarnings("ignore:.*quantized tensor creation")
@however_it_is_passed
@pytest.mark.parametrize("batch_size", [None, 1, 2])
@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_a_model_that_scales_by_its_whole_batch(model_type, batch_size, wrap):
    """Of GPT-2, only the output layer is quantized."""
    model = torch.ao.quantization.quantize_dynamic(tiny(model_type), {torch.nn.Linear})
    documents = random_documents(15, 16, 15, 3, 3)

    assert_each_document_scores_as_if_alone(model, documents, wrap, batch_size=batch_size)


# Unchecked, a window of 17 would be padded to 20, and one of 33 to 40.
THRESHOLD = 18
AROUND_THE_THRESHOLD = random_documents(40, 17, 33, THRESHOLD, 19, 35, 9, 40, THRESHOLD)


@however_it_is_passed
def test_longrope_switches_by_the_windows_own_length(wrap):
    frequencies = 4
    rope = {
        "rope_type": "longrope",
        "rope_theta": 1e4,
        "short_factor": [1.0] * frequencies,
        "long_factor": [4.0] * frequencies,
        "original_max_position_embeddings": THRESHOLD,
    }
    model = tiny(
        "phi3",
        max_position_embeddings=64,
        original_max_position_embeddings=THRESHOLD,
        rope_parameters=rope,
    )

    assert_each_document_scores_as_if_alone(model, AROUND_THE_THRESHOLD, wrap)


@however_it_is_passed
def test_dynamic_ntk_scales_by_the_windows_own_length_past_its_positions(wrap):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    model = tiny("llama", max_position_embeddings=THRESHOLD, rope_parameters=rope)

    assert_each_document_scores_as_if_alone(model, AROUND_THE_THRESHOLD, wrap)


def test_dynamic_ntk_is_noticed_though_the_first_document_starts_with_equal_tokens():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    model = tiny("llama", max_position_embeddings=THRESHOLD, rope_parameters=rope)
    documents = random_documents(100, 60, 30)
    documents[0][:10] = 7

    assert_each_document_scores_as_if_alone(model, documents, inside_a_function)


@however_it_is_passed
def test_a_16_bit_model_on_a_cpu_keeps_the_rounding_of_each_window_alone(wrap):
    model = tiny("gpt2", max_position_embeddings=64).bfloat16()

    assert_each_document_scores_as_if_alone(model, random_documents(33, 37, 50), wrap)


def test_a_length_that_matters_without_being_declared_is_noticed():
    model = tiny("llama", max_position_embeddings=64)

    def scale_long_inputs(module, args, output):
        return output * 2 if output.shape[1] > THRESHOLD else output

    model.get_input_embeddings().register_forward_hook(scale_long_inputs)

    assert_each_document_scores_as_if_alone(model, AROUND_THE_THRESHOLD)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        pytest.param("falcon", {"alibi": True}, id="ALiBi"),
        pytest.param("rwkv", {"num_hidden_layers": 2}, id="RWKV"),
    ],
)
def test_a_model_without_an_embedding_of_positions_goes_past_its_declared_ones(
    model_type, settings
):
    model = tiny(model_type, **settings)

    assert_each_document_scores_as_if_alone(model, random_documents(2 * POSITIONS + 1))


def roberta_of_17_positions():
    """Its first two positions are reserved, as its padding id is 1."""
    return tiny("roberta", is_decoder=True, max_position_embeddings=19, pad_token_id=1)


@however_it_is_passed
def test_roberta_is_not_padded_past_its_positions(wrap):
    model = roberta_of_17_positions()

    assert_each_document_scores_as_if_alone(model, random_documents(17), wrap, context_length=32)


def test_a_window_past_the_positions_of_roberta_is_refused():
    with pytest.raises(ValueError, match="only 17 positions"):
        evaluate(random_documents(18), roberta_of_17_positions(), context_length=32)


@pytest.mark.parametrize("model_type", ["gpt2", "llama"])
def test_a_window_past_the_positions_of_a_model_is_refused(model_type):
    with pytest.raises(ValueError, match=f"only {POSITIONS} positions"):
        evaluate(random_documents(POSITIONS + 1), tiny(model_type), context_length=32)


def test_a_window_past_the_positions_of_a_model_inside_a_function_is_refused():
    model = inside_a_function(tiny("gpt2").eval())

    with pytest.raises(ValueError, match="lower `context_length`"):
        evaluate(random_documents(POSITIONS + 1), model, context_length=32)


def test_a_long_context_is_accepted_while_no_document_needs_it():
    documents = random_documents(POSITIONS)

    assert_each_document_scores_as_if_alone(tiny("gpt2"), documents, context_length=4096)


# PEFT.

VIRTUAL_TOKENS = 3


def with_peft(method):
    import peft

    settings = {"num_virtual_tokens": VIRTUAL_TOKENS}
    if method == "LoraConfig":
        settings = {"init_lora_weights": False}
    config = getattr(peft, method)(task_type="CAUSAL_LM", **settings)
    return peft.get_peft_model(tiny("llama"), config)


@pytest.mark.needs("peft")
@pytest.mark.parametrize("method", ["LoraConfig", "PromptTuningConfig", "PrefixTuningConfig"])
def test_a_peft_model_gives_its_own_losses(method):
    assert_each_document_scores_as_if_alone(with_peft(method), random_documents(11, 12))


@pytest.mark.needs("peft")
def test_virtual_tokens_take_up_positions():
    with pytest.raises(ValueError, match=f"only {POSITIONS - VIRTUAL_TOKENS} positions"):
        evaluate(random_documents(POSITIONS), with_peft("PromptTuningConfig"), context_length=32)


@pytest.mark.needs("peft")
def test_prompt_tuning_inside_a_function_is_refused_with_the_cause():
    model = inside_a_function(with_peft("PromptTuningConfig").eval())

    with pytest.raises(ValueError, match=r"virtual tokens.*logits\[:, 3:\]"):
        evaluate(random_documents(9), model)
