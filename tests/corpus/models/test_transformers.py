"""Tiny random transformers models, and with `--download` the figures of real ones."""

import numpy as np
import pytest
from support import oracle
from support.corpora import evaluate
from support.helpers import array, framework, only

pytestmark = only("torch")
torch = framework
IDS = np.random.default_rng(0).integers(600, size=17)


def tiny(kind, task="AutoModelForCausalLM", **options):
    import transformers

    sizes = {"vocab_size": 600, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"num_key_value_heads": 1, "intermediate_size": 16, "max_position_embeddings": 16}
    tokens = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], 0)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **sizes | tokens | options)
    return getattr(transformers, task).from_config(config)


def score(model, **options):
    return evaluate(IDS, model, **{"context_length": 16} | options).nll


def exact(model):
    return oracle.nll(IDS[None, 1:], array(model.eval()(torch.tensor(IDS[None, :-1])).logits)).sum()


ALTERED = {
    "gemma2": {"final_logit_softcapping": 0.3, "head_dim": 8},
    "cohere": {"logit_scale": 9.0},
    "granite": {"logits_scaling": 0.1},
}


@pytest.mark.parametrize("kind", ["gpt2", "phi", *ALTERED])
def test_a_model_is_split_unasked_and_builds_no_cache(kind, routes):
    model, calls = tiny(kind, **ALTERED.get(kind, {})), []
    model.register_forward_pre_hook(lambda _, __, kwargs: calls.append(kwargs), with_kwargs=True)
    assert score(model) == pytest.approx(exact(model), rel=1e-6)
    assert calls[:-1] == [{"use_cache": False}] * 4
    assert "built_logits" in routes()


def test_a_model_that_does_more_after_its_head_runs_whole(routes):
    """At the size of these logits the cap changes next to nothing."""
    model = tiny("llama")
    model.register_forward_hook(
        lambda _, __, out: out.logits.copy_(30 * (out.logits / 30).tanh()) is None or None
    )
    with torch.no_grad():
        assert score(model) == pytest.approx(exact(model), rel=1e-6)
    assert "built_logits" not in routes()


@pytest.mark.parametrize("kind", ALTERED)
def test_a_head_must_cap_and_scale_as_the_model_does(kind):
    model = tiny(kind, **ALTERED[kind])
    for head in (model.lm_head, lambda rows: model.lm_head(rows)):
        with pytest.raises(ValueError, match=f"leaves out the model's {next(iter(ALTERED[kind]))}"):
            score(model.base_model, head=head)
    finish = {"gemma2": lambda x: 0.3 * (x / 0.3).tanh(), "cohere": lambda x: 9 * x}.get(
        kind, lambda x: 10 * x
    )
    whole = score(model.base_model, head=lambda rows: finish(model.lm_head(rows)))
    assert whole == pytest.approx(exact(model), rel=1e-6)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:torch.quantize_per")
@pytest.mark.parametrize("batch_size", [None, 1])
def test_rounding_is_not_taken_for_a_fault(batch_size):
    llama = tiny("llama", initializer_range=0.3)
    quantized = torch.ao.quantization.quantize_dynamic(llama, {torch.nn.Linear})
    experts = tiny("mixtral", initializer_range=0.3)
    for model in (quantized, experts, tiny("mixtral").bfloat16()):
        assert score(model, batch_size=batch_size) == pytest.approx(exact(model), rel=1e-2)


DYNAMIC = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (lambda: tiny("bert", "AutoModelForMaskedLM"), {}, "not causal"),
        (lambda: tiny("t5", "AutoModelForSeq2SeqLM", d_ff=8), {}, "encoder and a decoder"),
        (lambda: tiny("gpt2").base_model, {}, "hidden states"),
        (lambda: tiny("gpt2"), {"head": lambda x: x}, "needs no `head`"),
        (lambda: lambda ids, model=tiny("gpt2"): model(ids), {}, "dropout"),
        (lambda: tiny("gpt2", max_position_embeddings=8), {}, "only 8 positions"),
        (lambda: tiny("llama", max_position_embeddings=8, **DYNAMIC), {}, "only 8 positions"),
        (
            lambda: lambda x, m=tiny("gpt2", max_position_embeddings=8).eval(): m(x),
            {},
            "lower `context_length`",
        ),
    ],
)
def test_models_that_are_refused(build, options, message):
    with pytest.raises(ValueError, match=message):
        score(build(), **options)


def test_a_long_context_is_fine_while_no_document_needs_it():
    model = tiny("gpt2")
    assert score(model, context_length=4096) == pytest.approx(exact(model), rel=1e-6)


@pytest.mark.download
def test_the_figures_of_lm_evaluation_harness():
    """From its version 0.4.13."""
    from corpus.text.test_tokenizers import assert_completions_match_offsets
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    prompts = [
        "Question: What is the capital of France?\nAnswer:",
        "Question: Is water wet?\nAnswer: ",
    ]
    report = evaluate(
        [" Paris", "yes"], model, prompts=prompts, tokenizer=tokenizer, context_length=1024
    )
    assert [d.nll for d in report.documents] == pytest.approx([5.86339, 5.10695], rel=1e-5)
    zeros = np.zeros(50_257, "float32")
    uniform = lambda ids: np.broadcast_to(zeros, (*ids.shape, 50_257))  # noqa: E731
    assert_completions_match_offsets(tokenizer.backend_tokenizer, uniform, 3000)
