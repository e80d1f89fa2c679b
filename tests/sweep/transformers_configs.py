"""Shrinks the default configuration of a transformers model, and keeps the rest of its design.

Settings are shrunk by their names, which most models share. `EXCEPTIONS` has what that misses.
"""

import dataclasses

import transformers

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

LOW_RANK = 16
STATE_SIZE = 8
# State-space layers widen the hidden states by a factor of two.
STATE_HEAD_SIZE = 2 * HEAD_SIZE

SIZES = {
    **each("vocab_size vocab_size_per_layer_input unpadded_vocab_size", VOCAB_SIZE),
    **each("hidden_size d_model n_embd emb_dim embed_dim embedding_size", HIDDEN_SIZE),
    **each("word_embed_proj_dim input_embedding_size output_embedding_size", HIDDEN_SIZE),
    **each("lru_width attention_hidden_size embedding_dim", HIDDEN_SIZE),
    **each("hidden_size_global adapter_in_dim adapter_input_size adapter_out_dim", HIDDEN_SIZE),
    **each("ffn_dim d_ff dff n_inner d_inner dim_ff feed_forward_size", INTERMEDIATE_SIZE),
    **each("num_hidden_layers num_layers n_layer n_layers depth", LAYERS),
    **each("decoder_layers encoder_layers num_decoder_layers num_encoder_layers", LAYERS),
    **each("num_attention_heads num_heads n_head n_heads attention_heads", HEADS),
    **each("decoder_attention_heads encoder_attention_heads", HEADS),
    **each("num_decoder_attention_heads num_encoder_attention_heads", HEADS),
    **each("linear_num_key_heads linear_num_value_heads linear_num_heads index_n_heads", HEADS),
    **each("mamba_n_heads mamba_num_heads", HEADS),
    **each("num_key_value_heads kv_n_heads", KEY_VALUE_HEADS),
    **each("head_dim d_head dim_head kv_channels attention_head_size global_head_dim", HEAD_SIZE),
    **each("qk_rope_head_dim qk_nope_head_dim v_head_dim rotary_dim", HEAD_SIZE),
    **each("linear_key_head_dim linear_value_head_dim linear_head_dim", HEAD_SIZE),
    **each("kv_lora_rank q_lora_rank o_lora_rank index_head_dim", LOW_RANK),
    **each("hidden_size_per_layer_input laurel_rank", LOW_RANK),
    **each("num_experts num_local_experts n_routed_experts moe_num_experts", EXPERTS),
    **each("num_experts_per_tok num_experts_per_token moe_k moe_topk", EXPERTS_PER_TOKEN),
    **each("n_group topk_group n_groups mamba_n_groups first_k_dense_replace", 1),
    **each("state_size mamba_d_state ssm_state_size", STATE_SIZE),
    **each("chunk_size mamba_chunk_size", STATE_SIZE),
    **each("mamba_d_head mamba_head_dim", STATE_HEAD_SIZE),
    **each("max_position_embeddings n_positions max_seq_len max_target_positions", POSITIONS),
    **each("sliding_window attention_chunk_size attention_window_size", SLIDING_WINDOW),
    "num_kv_shared_layers": 0,
}

# Multi-axis rotary embeddings divide half of a head among time, height and width.
_MULTI_AXIS_ROPE = {"rope_type": "default", "rope_theta": 10_000.0, "mrope_section": [1, 1, 2]}
_MAMBA_THEN_ATTENTION = {"attn_layer_period": 2, "attn_layer_offset": 1}
_ALL_EXPERT_SETTINGS = {"n_routed_experts": EXPERTS, "num_experts_per_tok": EXPERTS_PER_TOKEN}

EXCEPTIONS = {
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": VOCAB_SIZE},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _MULTI_AXIS_ROPE}},
    "dbrx": {"attn_config": {"kv_n_heads": KEY_VALUE_HEADS, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": _ALL_EXPERT_SETTINGS,
    "dots1": {**_ALL_EXPERT_SETTINGS, "n_shared_experts": 1},
    "dots3_note_text": {
        **each("num_key_value_heads swa_num_attention_heads swa_num_key_value_heads", HEADS),
        **each("swa_qk_nope_head_dim swa_qk_rope_head_dim swa_v_head_dim", HEAD_SIZE),
        **each("swa_q_lora_rank swa_kv_lora_rank", LOW_RANK),
        **each("head_dim swa_head_dim", 2 * HEAD_SIZE),
    },
    "falcon_h1": {"mamba_d_ssm": HEADS * STATE_HEAD_SIZE},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": SLIDING_WINDOW},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "hunyuan_v1_dense": {"head_dim": HEAD_SIZE},
    "hunyuan_v1_moe": {"head_dim": HEAD_SIZE},
    "jamba": _MAMBA_THEN_ATTENTION,
    # Its keys and values are quantized in groups of 16.
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mamba2": {"head_dim": STATE_HEAD_SIZE},
    "ministral": {"head_dim": HEAD_SIZE},
    "nemotron": {"num_key_value_heads": KEY_VALUE_HEADS},
    "nemotron_h": {"layers_block_type": ["mamba", "attention", "moe", "mlp"]},
    "qwen4_exp_text": {
        "indexer_n_heads": HEADS,
        "indexer_kv_heads": 1,
        "indexer_head_dim": HEAD_SIZE,
        "indexer_budget": POSITIONS,
        "indexer_compress_ratio": 4,
    },
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {
        "attn_layers": ["local", "lsh"],
        "axial_pos_shape": [8, POSITIONS // 8],
        "axial_pos_embds_dim": [HIDDEN_SIZE // 2, HIDDEN_SIZE // 2],
    },
    "roc_bert": each("shape_embed_dim pronunciation_embed_dim shape_vocab_size", HIDDEN_SIZE),
    "xlm": {"causal": True},
    "xmod": {"default_language": "en_XX"},
    # Its attention layers share their weights, so there must be two of them.
    "zamba": {
        "layers_block_type": ["hybrid", "hybrid"],
        "attention_hidden_size": 2 * HIDDEN_SIZE,
    },
    "zaya": {"num_experts_per_tok": 1},
}
"""For each `model_type`, the settings that take the place of the generic ones."""


def tiny_config(name):
    """Return the tiny configuration of a `model_type`."""
    config_class = transformers.CONFIG_MAPPING[name]
    settings = _tiny_settings(config_class())
    return config_class(**settings)


def _tiny_settings(default):
    """Return the arguments that make a tiny twin of this configuration."""
    # Some configurations refuse to give a setting that varies by layer as an attribute.
    values = vars(default)
    settings = {}
    for field in dataclasses.fields(default):
        # A setting may be stored under another name than that of its argument.
        stored_name = default.attribute_map.get(field.name, field.name)
        value = values.get(stored_name)
        tiny_value = _shrink(field.name, value, default)
        if tiny_value is not None:
            settings[field.name] = tiny_value
    return settings | EXCEPTIONS.get(default.model_type, {})


def _shrink(name, value, config):
    """Return the tiny value of a setting, or None to leave it to the configuration."""
    if isinstance(value, transformers.PreTrainedConfig):
        return type(value)(**_tiny_settings(value))
    if name == "is_decoder":
        # BERT and its kin are causal only when they are told so.
        return True
    if isinstance(value, list | tuple):
        return _shrink_list(name, value, config)
    if not isinstance(value, int):
        return None
    if name.endswith(("token_id", "token_index")) and value >= VOCAB_SIZE:
        return VOCAB_SIZE - 1
    if "intermediate_size" in name or name.endswith(("_ffn_dim", "ffn_hidden_size")):
        return INTERMEDIATE_SIZE
    if name == "num_key_value_heads" and value == vars(config).get("num_attention_heads"):
        # Some models cannot share keys and values between heads.
        return HEADS
    return SIZES.get(name)


def _shrink_list(name, values, config):
    """Shorten a list with an entry for each layer, and keep unlike kinds of layer in it."""
    if name.endswith("token_id"):
        return [min(token_id, VOCAB_SIZE - 1) for token_id in values]
    if len(values) != getattr(config, "num_hidden_layers", None):
        return None
    kinds = []
    for value in values:
        if value not in kinds:
            kinds.append(value)
    shortened = (kinds * LAYERS)[:LAYERS]
    return [_shrink(name, value, config) or value for value in shortened]
