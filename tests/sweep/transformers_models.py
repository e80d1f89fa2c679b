"""Builds any causal model of transformers tiny, with random weights.

`transformers_configs` shrinks the configuration. This module makes a model of it.
"""

import copy
import functools

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from sweep.tiny import TinyModel, randomize
from sweep.transformers_configs import tiny_config

# A size that escapes the shrinking could allocate gigabytes. This many float32 values take 80 MB.
MAX_VALUES = 20_000_000

_NEEDS_A_TARGET_MODEL = "It drafts tokens from the hidden states and the cache of another model."
_PREDICTS_AUDIO = "It predicts several codebooks of audio at each position, not one token."
CANNOT_RUN_ALONE = {
    "gemma4_assistant": _NEEDS_A_TARGET_MODEL,
    "gemma4_unified_assistant": _NEEDS_A_TARGET_MODEL,
    "musicgen": _PREDICTS_AUDIO,
    "musicgen_melody": _PREDICTS_AUDIO,
}


def names():
    """Return the `model_type` of every model that `AutoModelForCausalLM` knows."""
    return sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def build(name, dtype="float32"):
    """Return the `TinyModel` of a `model_type`, in evaluation mode."""
    if name in CANNOT_RUN_ALONE:
        raise ValueError(CANNOT_RUN_ALONE[name])
    config = tiny_config(name)
    _require_tiny(config)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype))
    randomize(model.parameters())
    model.eval()
    return TinyModel(
        model=model,
        logits=functools.partial(_own_logits, model),
        has_encoder=model.config.is_encoder_decoder,
    )


def _require_tiny(config):
    """Count the model's values on the meta device, which allocates nothing."""
    with torch.device("meta"):
        # A model may change the configuration that it is given.
        outline = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config))
    tensors = dict(outline.named_parameters()) | dict(outline.named_buffers())
    count = sum(tensor.numel() for tensor in tensors.values())
    if count > MAX_VALUES:
        largest = max(tensors, key=lambda name: tensors[name].numel())
        shape = tuple(tensors[largest].shape)
        raise ValueError(f"It would hold {count:,} values, most in {largest} of shape {shape}.")


def _own_logits(model, ids):
    batch = torch.tensor(ids, dtype=torch.int64)[None]
    with torch.no_grad():
        output = model(batch, use_cache=False)
    return output.logits[0].double().numpy()
