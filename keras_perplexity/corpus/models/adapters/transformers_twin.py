"""Finds out what a transformers language model does after its base model, given only the base.

A user who passes the base and a `head` does not pass the whole model. So its class is asked: a twin
is built without weights, gets the user's base, and is run as `transformers_split` runs a model.
"""

import copy
from typing import Any

import torch

from keras_perplexity.corpus.models.adapters import transformers_split
from keras_perplexity.corpus.models.adapters.base import SplitFailedError


def does_more_than_a_matmul(base_model: Any, ids: torch.Tensor, options: dict[str, Any]) -> bool:
    """Return False also if transformers has no causal language model for this base."""
    twin = _twin_around(base_model)
    layer = None if twin is None else twin.get_output_embeddings()
    if twin is None or not isinstance(layer, torch.nn.Linear):
        return False
    hidden = base_model(ids, **options).last_hidden_state
    try:
        recording = transformers_split.record(layer, lambda: twin(ids, **options))
    except SplitFailedError, RuntimeError:  # It changes the logits, or has further weights.
        return True
    changes_hidden_states = recording.hidden.is_meta or not torch.equal(recording.hidden, hidden)
    changes_logits = not all(step.changes_nothing for step in recording.recipe.steps)
    return changes_hidden_states or changes_logits


def _twin_around(base_model: Any) -> Any:
    from transformers import AutoModelForCausalLM

    try:
        with torch.device("meta"):
            config = copy.deepcopy(base_model.config)
            twin = AutoModelForCausalLM.from_config(config, trust_remote_code=False).eval()
    except Exception:
        return None
    if twin.base_model is twin or type(twin.base_model) is not type(base_model):
        return None
    setattr(twin, twin.base_model_prefix, base_model)
    return twin
