"""Builds any `CausalLM` of KerasHub tiny, with random weights and without a preprocessor.

A name is that of a class. A suffix, as in "Gemma3CausalLM+vision", names a variant that takes
other inputs or treats positions in another way. `keras_hub_backbones` has the sizes.
"""

import contextlib
import functools
import inspect

import keras
import keras_hub
import numpy as np
import torch

from sweep.keras_hub_backbones import VARIANTS, tiny_backbone
from sweep.tiny import TinyModel, randomize

SILENT_FRAMES = 16

_NEEDS_AN_IMAGE = "Each of its predictions depends on an image, which a corpus does not have."
CANNOT_RUN_ALONE = {
    "Gemma4AssistantCausalLM": "It drafts tokens from the states and the cache of another model.",
    "PARSeqCausalLM": _NEEDS_AN_IMAGE,
    "PaliGemmaCausalLM": _NEEDS_AN_IMAGE,
}


def names():
    """Return the name of each `CausalLM` that has a backbone, and of each variant."""
    found = list(VARIANTS)
    for name, value in vars(keras_hub.models).items():
        is_causal_lm = inspect.isclass(value) and issubclass(value, keras_hub.models.CausalLM)
        # Some classes are exported under a second name too.
        if is_causal_lm and value.backbone_cls is not None and name == value.__name__:
            found.append(name)
    return sorted(found)


def build(name, dtype="float32"):
    """Return the `TinyModel` of one of `names()`."""
    if name in CANNOT_RUN_ALONE:
        raise ValueError(CANNOT_RUN_ALONE[name])
    class_name, _, _ = name.partition("+")
    model_class = getattr(keras_hub.models, class_name)
    keras.utils.set_random_seed(0)
    with _default_dtype(dtype):
        backbone = tiny_backbone(name, model_class.backbone_cls)
        model = model_class(backbone=backbone, preprocessor=None)
    randomize(weight.value for weight in model.trainable_weights)
    return TinyModel(
        model=model,
        logits=functools.partial(_own_logits, model),
        has_encoder=isinstance(model, keras_hub.models.Seq2SeqLM),
    )


@contextlib.contextmanager
def _default_dtype(dtype):
    """Give every new layer this dtype, as not every backbone passes its own on to its layers."""
    previous = keras.config.dtype_policy()
    keras.config.set_dtype_policy(dtype)
    try:
        yield
    finally:
        keras.config.set_dtype_policy(previous)


def _own_logits(model, ids):
    batch = np.asarray(ids)[None]
    inputs = {}
    for name, spec in model.input.items():
        value = _text_only_input(name, spec, batch, model.backbone)
        inputs[name] = keras.ops.convert_to_tensor(value, dtype=spec.dtype)
    with torch.no_grad():
        logits = model(inputs, training=False)
    return logits[0].double().numpy()


def _text_only_input(name, spec, batch, backbone):
    """Return the value that an input has for one window of text, with no image and no audio."""
    if name == "token_ids":
        return batch
    if name == "padding_mask":
        return np.ones_like(batch)
    if name == "position_ids":
        return np.arange(batch.size)[None]
    if name in ("vision_mask", "audio_mask"):
        return np.zeros_like(batch)
    if name == "pixel_values" and isinstance(backbone, keras_hub.models.Gemma4Backbone):
        values_per_patch = 3 * backbone.vision_encoder.patch_size**2
        return np.zeros((1, 0, 1, values_per_patch))
    # Gemma 3n fails on zero clips of audio. It gets a silent one, to which no token refers.
    if name == "input_features":
        return np.zeros((1, 1, SILENT_FRAMES, spec.shape[-1]))
    if name == "input_features_mask":
        return np.zeros((1, 1, SILENT_FRAMES))
    # The other inputs list images, clips of audio or their places along the second axis.
    item_shape = [size or 1 for size in spec.shape[2:]]
    return np.zeros((1, 0, *item_shape))
