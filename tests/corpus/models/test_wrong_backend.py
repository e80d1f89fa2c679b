"""A torch model that a function hides, on another backend, gets an error that names the fix."""

import numpy as np
import pytest
from support.corpora import evaluate
from support.helpers import only
from support.tiny_transformers import VOCAB_SIZE, tiny

pytestmark = [only("jax"), pytest.mark.needs("torch", "transformers")]

DOCUMENTS = [[1, 2, 3, 4]]


def converting_its_input(model):
    import torch

    return lambda ids: model(torch.tensor(np.asarray(ids))).logits.detach().numpy()


# GPT-2 fails in its own code, and Llama in torch's embedding.
@pytest.mark.parametrize("model_type", ["gpt2", "llama"])
def test_a_transformers_model_inside_a_function_is_refused_with_the_setting(model_type):
    model = tiny(model_type).eval()

    with pytest.raises(ValueError, match="KERAS_BACKEND=torch"):
        evaluate(DOCUMENTS, lambda ids: model(input_ids=ids).logits)


def test_a_function_that_converts_the_ids_to_torch_is_scored():
    model = tiny("gpt2").eval()
    model.lm_head.weight.data.zero_()

    report = evaluate(DOCUMENTS, converting_its_input(model))

    assert report.perplexity == pytest.approx(VOCAB_SIZE)


def test_another_failure_of_a_torch_model_is_not_blamed_on_the_backend():
    function = converting_its_input(tiny("gpt2").eval())

    with pytest.raises(IndexError):
        evaluate(DOCUMENTS, lambda ids: function(ids + VOCAB_SIZE))
