"""Builds the backbone of a KerasHub model tiny.

KerasHub has no default sizes, so each argument gets a value by its name. `EXCEPTIONS` has what
that misses, and `VARIANTS` adds encoders and options that the plain backbones leave out.
"""

import inspect

import keras_hub

# KerasHub does not export these.
from keras_hub.src.models.gemma3n.gemma3n_audio_encoder import Gemma3nAudioEncoder
from keras_hub.src.models.mobilenetv5.mobilenetv5_builder import convert_arch_def_to_stackwise
from keras_hub.src.models.qwen3_5.qwen3_5_vision_encoder import Qwen3_5VisionEncoder

from sweep.tiny import (
    EXPERTS,
    EXPERTS_PER_TOKEN,
    HEAD_SIZE,
    HEADS,
    HIDDEN_SIZE,
    INTERMEDIATE_SIZE,
    KEY_VALUE_HEADS,
    LAYERS,
    POSITIONS,
    SLIDING_WINDOW,
    VOCAB_SIZE,
    each,
)

IMAGE_SIZE = 8
PATCH_SIZE = 4
MEDIA_IDS = 4
# LongRoPE changes its frequencies past this length. One window of the sweep is exactly this
# long, so any padding would take it across.
PRETRAINING_LENGTH = 22

SIZES = {
    **each("vocabulary_size vocab_size text_vocab_size vocab_size_per_layer_input", VOCAB_SIZE),
    **each("hidden_dim hidden_size text_hidden_size filter_dim qformer_hidden_dim", HIDDEN_SIZE),
    **each("output_dim out_hidden_size vision_dim", HIDDEN_SIZE),
    **each("intermediate_dim intermediate_size moe_intermediate_dim", INTERMEDIATE_SIZE),
    **each("shared_expert_intermediate_dim shared_expert_intermediate_size", INTERMEDIATE_SIZE),
    **each("num_layers num_hidden_layers num_layers_enc num_layers_dec depth", LAYERS),
    **each("num_heads num_query_heads num_attention_heads linear_num_value_heads", HEADS),
    **each("num_key_value_heads linear_num_key_heads", KEY_VALUE_HEADS),
    **each("head_dim head_size linear_key_head_dim linear_value_head_dim", HEAD_SIZE),
    **each("hidden_size_per_layer_input laurel_rank", HEAD_SIZE),
    **each("max_sequence_length max_position_embeddings", POSITIONS),
    **each("sliding_window sliding_window_size", SLIDING_WINDOW),
    **each("top_k num_experts_per_token", EXPERTS_PER_TOKEN),
    **each("dropout attention_dropout", 0.0),
    "num_experts": EXPERTS,
    "image_size": IMAGE_SIZE,
    "patch_size": PATCH_SIZE,
    "pool_size": 2,
    "rope_theta": 10_000.0,
}

_SLIDING_THEN_FULL = ["sliding_attention", "full_attention"]
_QWEN_3_5 = {"layer_types": ["linear_attention", "full_attention"], "partial_rotary_factor": 1.0}
_T5_GEMMA = each("encoder_layer_types decoder_layer_types", _SLIDING_THEN_FULL)

EXCEPTIONS = {
    "Gemma3nBackbone": {
        "pad_token_id": 0,
        "intermediate_size": [INTERMEDIATE_SIZE] * LAYERS,
        "hidden_activation": "gelu_approximate",
        "layer_types": _SLIDING_THEN_FULL,
        "altup_num_inputs": 2,
        # The vocabulary ends with the ids of vision, and then those of audio.
        **each("vision_vocab_size audio_vocab_size", MEDIA_IDS),
        "vision_vocab_offset": VOCAB_SIZE - 2 * MEDIA_IDS,
        "audio_vocab_offset": VOCAB_SIZE - MEDIA_IDS,
        **each("image_token_id audio_token_id", VOCAB_SIZE - 1),
    },
    "Qwen3_5Backbone": _QWEN_3_5,
    "Qwen3_5MoeBackbone": _QWEN_3_5,
    "SmolLM3Backbone": {
        "attention_bias": False,
        "mlp_bias": False,
        "rope_layer_enabled_list": [True, False],
        "layer_types": ["attention"] * LAYERS,
        "layer_norm_epsilon": 1e-6,
        "partial_rotary_factor": 1.0,
    },
    "T5Gemma2Backbone": _T5_GEMMA,
    "T5GemmaBackbone": _T5_GEMMA,
}
"""For each class, the arguments that take the place of the generic ones."""


def tiny_backbone(name, backbone_class):
    """Return the backbone for the model or variant of this name."""
    options = {}
    if name in VARIANTS:
        options = VARIANTS[name]()
    if backbone_class is keras_hub.models.BLIP2Backbone:
        options = _blip_2_parts(name)
    return _tiny(backbone_class, **options)


def _tiny(layer_class, **options):
    """Build a backbone or an encoder with the tiny value of each argument that has one."""
    arguments = {}
    for name in inspect.signature(layer_class.__init__).parameters:
        size_name = name.removeprefix("encoder_").removeprefix("decoder_")
        if size_name in SIZES:
            arguments[name] = SIZES[size_name]
    arguments |= EXCEPTIONS.get(layer_class.__name__, {})
    arguments |= options
    return layer_class(**arguments)


def _blip_2_parts(name):
    """Return BLIP-2 without vision, because with it each prediction depends on an image."""
    language_class = keras_hub.models.BLIP2CustomOPT
    if name == "BLIP2Seq2SeqLM":
        language_class = keras_hub.models.BLIP2FlanT5
    language_model = _tiny(language_class, num_query_tokens=0)
    return {"vision_encoder": None, "qformer": None, "language_model": language_model}


def _gemma_3_vision():
    return {"vision_encoder": _tiny(keras_hub.models.Gemma3VisionEncoder)}


def _gemma_3n_vision():
    stack = convert_arch_def_to_stackwise([["er_r1_k3_s1_e1_c16"]])
    encoder = keras_hub.models.MobileNetV5Backbone(
        **stack, num_features=4, image_shape=(32, 32, 3), use_msfa=False
    )
    return {"vision_encoder_config": encoder.get_config(), "vision_hidden_size": 16}


def _gemma_3n_audio():
    encoder = Gemma3nAudioEncoder(
        hidden_size=HIDDEN_SIZE,
        input_feat_size=HIDDEN_SIZE,
        sscp_conv_channel_size=[4, 4],
        sscp_conv_kernel_size=[(3, 3), (3, 3)],
        sscp_conv_stride_size=[(2, 2), (2, 2)],
        sscp_conv_group_norm_eps=1e-5,
        num_hidden_layers=1,
        rms_norm_eps=1e-6,
        gradient_clipping=1.0,
        residual_weight=0.5,
        num_attention_heads=1,
        attention_chunk_size=4,
        num_attention_context_right=0,
        num_attention_context_left=4,
        attention_logit_cap=50.0,
        conv_kernel_size=3,
        reduction_factor=1,
    )
    return {"audio_encoder_config": encoder.get_config(), "audio_hidden_size": HIDDEN_SIZE}


def _gemma_3n_soft_cap():
    return {"final_logit_soft_cap": 30.0}


def _gemma_4_vision():
    return {"vision_encoder": _tiny(keras_hub.models.Gemma4VisionEncoder)}


def _gemma_4_audio():
    encoder = _tiny(keras_hub.models.Gemma4AudioEncoder, output_proj_dims=HIDDEN_SIZE)
    return {"audio_encoder": encoder, "num_audio_tokens_per_clip": 4}


def _qwen_3_5_vision():
    encoder = _tiny(Qwen3_5VisionEncoder, num_position_embeddings=16)
    return {"vision_encoder": encoder, "mrope_section": [2, 1, 1]}


def _phi_3_long_rope():
    frequencies = HEAD_SIZE // 2
    return {
        "pretraining_sequence_length": PRETRAINING_LENGTH,
        "rope_scaling_type": "su",
        "rope_scaling_short_factor": [1.0] * frequencies,
        "rope_scaling_long_factor": [4.0] * frequencies,
    }


VARIANTS = {
    "Gemma3CausalLM+vision": _gemma_3_vision,
    "Gemma3nCausalLM+audio": _gemma_3n_audio,
    "Gemma3nCausalLM+softcap": _gemma_3n_soft_cap,
    "Gemma3nCausalLM+vision": _gemma_3n_vision,
    "Gemma4CausalLM+audio": _gemma_4_audio,
    "Gemma4CausalLM+vision": _gemma_4_vision,
    "Phi3CausalLM+longrope": _phi_3_long_rope,
    "Qwen3_5CausalLM+vision": _qwen_3_5_vision,
    "Qwen3_5MoeCausalLM+vision": _qwen_3_5_vision,
}
"""For each variant, a function that returns the backbone's further arguments."""
