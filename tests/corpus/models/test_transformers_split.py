"""A transformers model is stopped before its output layer only if that gives its own logits."""

import math

import pytest
from support.checks import CHECK_LENGTH
from support.corpora import evaluate
from support.helpers import framework, only
from support.tiny_transformers import (
    POSITIONS,
    assert_each_document_scores_as_if_alone,
    directly,
    inside_a_function,
    random_documents,
    tiny,
)

pytestmark = [only("torch"), pytest.mark.needs("transformers")]
torch = framework

DOCUMENTS = random_documents(POSITIONS)


def record_built_lengths(model):
    """Return a list, to which the output layer adds each length for which it builds logits."""
    lengths = []

    def record(module, args, output):
        if type(output) is torch.Tensor:
            lengths.append(output.shape[1])

    model.get_output_embeddings().register_forward_hook(record)
    return lengths


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        pytest.param("gpt2", {}, id="tied"),
        pytest.param("phi", {}, id="with a bias"),
        pytest.param("gemma2", {"final_logit_softcapping": 0.3, "head_dim": 8}, id="capped"),
        pytest.param("cohere", {"logit_scale": 9.0}, id="multiplied"),
        pytest.param("granite", {"logits_scaling": 1.015}, id="divided by nearly 1"),
    ],
)
def test_a_split_model_gives_its_own_losses_with_its_own_rounding(model_type, settings, dtype):
    model = tiny(model_type, **settings).to(getattr(torch, dtype))
    built_lengths = record_built_lengths(model)

    evaluate(DOCUMENTS, model, context_length=POSITIONS)

    assert max(built_lengths) <= CHECK_LENGTH
    assert_each_document_scores_as_if_alone(model, DOCUMENTS)


def test_a_plain_float32_head_builds_no_logits_of_its_own(routes):
    evaluate(DOCUMENTS, tiny("gpt2"), context_length=POSITIONS)

    routes_from_hidden_states = {"blocks", "built_logits"}
    assert routes_from_hidden_states & set(routes())


def test_a_model_under_autocast_keeps_its_rounding():
    with torch.autocast("cpu", dtype=torch.bfloat16):
        assert_each_document_scores_as_if_alone(tiny("gpt2"), DOCUMENTS)


def add_a_little(logits):
    logits[..., ::2] += 0.01


def rule_out_two_classes(logits):
    logits[..., :2] = -math.inf


def cap_at_a_level_that_hardly_shows(logits):
    logits.copy_(30 * (logits / 30).tanh())


def scale_in_place(logits):
    logits *= 1.001


def scale_only_long_inputs(logits):
    if logits.shape[1] > CHECK_LENGTH:
        logits *= 1.5


def change_only_late_positions(logits):
    logits[:, CHECK_LENGTH:, ::2] += 1


def look_at_the_values_first(logits):
    try:
        is_large = bool(logits.max() > 1)
    except Exception:
        is_large = False
    if is_large:
        logits *= 0.5


@pytest.mark.parametrize("place", ["output layer", "model"])
@pytest.mark.parametrize(
    "change",
    [
        add_a_little,
        rule_out_two_classes,
        cap_at_a_level_that_hardly_shows,
        scale_in_place,
        scale_only_long_inputs,
        change_only_late_positions,
        look_at_the_values_first,
    ],
)
def test_what_a_hook_does_to_the_logits_is_kept(change, place):
    model = tiny("llama")
    if place == "model":
        model.register_forward_hook(lambda module, args, output: change(output.logits))
    else:
        model.lm_head.register_forward_hook(lambda module, args, output: change(output))

    assert_each_document_scores_as_if_alone(model, DOCUMENTS)


def test_what_a_subclass_adds_to_the_logits_is_kept():
    base = tiny("llama")

    class WithPrior(type(base)):
        def forward(self, *args, **kwargs):
            output = super().forward(*args, **kwargs)
            output.logits = output.logits + torch.linspace(0, 0.01, self.config.vocab_size)
            return output

    assert_each_document_scores_as_if_alone(WithPrior(base.config), DOCUMENTS)


def test_the_output_layer_is_left_as_it_was():
    model = tiny("gpt2")

    evaluate(DOCUMENTS, model, context_length=POSITIONS)

    assert "forward" not in vars(model.lm_head)


@pytest.mark.needs("accelerate")
@pytest.mark.parametrize("wrap", [directly, inside_a_function])
def test_a_model_that_accelerate_has_offloaded_gives_its_own_losses(wrap, tmp_path):
    import accelerate

    model = accelerate.disk_offload(tiny("llama"), tmp_path, execution_device="cpu")

    assert_each_document_scores_as_if_alone(model, DOCUMENTS, wrap)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_reference_makes_no_copy_of_an_output_layer(dtype):
    from torch.utils._python_dispatch import TorchDispatchMode

    # No other tensor has as many values as the output layer, as the number of classes is prime.
    model = tiny("llama", vocab_size=601).to(getattr(torch, dtype))
    weight = model.lm_head.weight
    copies = []

    class RecordCopies(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            is_like_weight = torch.is_tensor(result) and result.numel() == weight.numel()
            if is_like_weight and not result.is_meta and result.data_ptr() != weight.data_ptr():
                copies.append(function)
            return result

    with RecordCopies():
        report = evaluate(random_documents(9), model, reference=model, context_length=9)

    assert copies == []
    assert report.kl_divergence == 0
