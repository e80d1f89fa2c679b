"""Tiny random transformers models, and the losses that they give each window alone."""

import numpy as np

from support import oracle
from support.corpora import evaluate
from support.helpers import array, framework

VOCAB_SIZE = 600  # A model with a much smaller vocabulary would not be worth splitting.
POSITIONS = 16

# The package and the oracle differ only in how float32 rounds. A loss is about 7 nats.
FLOAT32_ATOL = 5e-5


def tiny(model_type, auto_class="AutoModelForCausalLM", **settings):
    """Return a seeded model of one layer. As any new model, it is in training mode.

    Its weights are large enough for attention and positions to matter.
    """
    import torch
    import transformers

    defaults = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "intermediate_size": 16,
        "max_position_embeddings": POSITIONS,
        "initializer_range": 0.3,
        "bos_token_id": 0,
        "eos_token_id": 0,
        "pad_token_id": 0,
    }
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **(defaults | settings))
    return getattr(transformers, auto_class).from_config(config)


def random_documents(*num_inputs):
    """Return a document for each number. It has one id more, as the last is only a target."""
    rng = np.random.default_rng(0)
    return [rng.integers(2, VOCAB_SIZE, size=length + 1) for length in num_inputs]


def losses_alone(model, ids):
    """Return the loss of each id but the first, from a call on just this document."""
    with framework.no_grad():
        # Dynamic NTK scaling remembers its longest input until it gets a short one.
        model(framework.tensor(ids[None, :1]))
        logits = model(framework.tensor(ids[None, :-1])).logits
    num_targets = len(ids) - 1
    return oracle.nll(ids[1:], array(logits[0, -num_targets:]))


def directly(model):
    return model


def inside_a_function(model):
    return lambda ids: model(ids)


def assert_each_document_scores_as_if_alone(model, documents, wrap=directly, **options):
    """Each document must fit one window."""
    model.eval()
    longest = max(len(ids) for ids in documents) - 1
    options.setdefault("context_length", longest)

    report = evaluate(documents, wrap(model), keep_tokens=True, **options)

    for ids, document in zip(documents, report.documents, strict=True):
        np.testing.assert_allclose(document.token_nll, losses_alone(model, ids), atol=FLOAT32_ATOL)


def record_inputs(model):
    """Return a list, to which each later call of the model adds the shape of its ids."""
    shapes = []

    def record(module, args):
        shapes.append(tuple(args[0].shape))

    model.get_input_embeddings().register_forward_pre_hook(record)
    return shapes
