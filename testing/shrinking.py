"""Builds a tiny random model of any type from its default config, with transformers alone."""

import re
from contextlib import suppress

import torch
from transformers import CONFIG_MAPPING, AutoConfig

from testing.tiny_types import auto_class, randomize

LAYERS, MOST_PARAMETERS, CONTEXT = 4, 40_000_000, 96
# The first pattern that matches a key gives its value, if it has a number by default.
SIZES = {
    r".*vocab_size.*": 1024,
    r"(num_hidden_layers|n_layers?|num_layers|(de|en)coder_layers|num_decoder_layers|depth)": LAYERS,
    r"(hidden_size|n_embd|n_embed|d_model|emb_dim|embedding_size|word_embed_proj_dim|embed_dim|out_hidden_size)": 128,
    r"(lru_width|attention_hidden_size|embedding_dim|input_embedding_size|output_embedding_size|output_dim)": 128,
    r"(num_attention_heads|n_heads?|num_heads|(de|en)coder_attention_heads|swa_num_attention_heads)": 4,
    r"(.*num_.*key_value_heads|num_kv_heads|linear_num_key_heads)": 2,
    r"(linear_num_value_heads|linear_num_heads)": 4,
    # With few, scores tie at zero, and which keys win the tie differs between chunks.
    r"index_n_heads": 32,
    r"(mamba_n_heads|mamba_num_heads|n_mamba_heads)": 8,
    r"(qk_rope_head_dim|rotary_dim)": 16,
    r"(.*head_dim|mamba_d_head|kv_channels|dim_head|d_head|hidden_size_per_layer_input)": 32,
    r"(.*moe_intermediate_size|expert_ffn_hidden_size|moe_latent_size)": 64,
    r"(.*intermediate_size.*|.*ffn_dim|n_inner|d_inner|dff|.*ffn_hidden_size|dim_ff|mamba_d_ssm)": 256,
    r"(num_experts|num_local_experts|n_routed_experts|moe_num_experts)": 4,
    r"(num_experts_per_tok(en)?|moe_k|moe_topk|top_k_experts|top_k)": 2,
    r"(n_group|topk_group|n_groups|mamba_n_groups|num_expert_group|first_k_dense_replace|num_dense_layers)": 1,
    r".*_lora_rank": 64,
    r"(state_size|ssm_state_size|mamba_d_state|.*chunk_size|sliding_window|.*window_size|index_topk)": 16,
    r"(max_position_embeddings|n_positions|max_seq_len|max_target_positions|context_length)": CONTEXT,
    r"(num_kv_shared_layers|num_nextn_predict_layers|zero_expert_num)": 0,
}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
EXPERTS = {"num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "moe_intermediate_size": 64, "n_shared_experts": 1}
# What many types need besides, tried in turn.
VARIANTS = (
    {},
    {"num_key_value_heads": 4},
    {"head_dim": 32, "num_key_value_heads": 2},
    {"num_key_value_heads": 4, "head_dim": 16, "qk_head_dim": 48},
    {"num_heads": 8},
    EXPERTS | {"num_experts": 4, "num_local_experts": 4, "n_routed_experts": 4, "head_dim": 32},
)
# And what one needs.
PARTICULARS = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": EXPERTS | {"num_key_value_heads": 4},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "xmod": {"default_language": "en_XX"},
}


def _varied(values):
    """A few layers' entries, with as many kinds among them as fit."""
    kinds = [value for at, value in enumerate(values) if value not in values[:at]]
    return (kinds * LAYERS)[:LAYERS]


def _shrunk(config, keeps_lists):
    settings, layers = config.to_dict(), getattr(config, "num_hidden_layers", None)
    for key, value in list(settings.items()):
        size = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, key)), None)
        if key in config.sub_configs and hasattr(part := getattr(config, key), "sub_configs"):
            settings[key] = _shrunk(part, keeps_lists)
        elif size is not None and type(value) is int and value:
            settings[key] = min(size, value) if size <= 2 else size
        elif key in TOKENS and value is not None:
            settings[key] = TOKENS[key]
        elif isinstance(value, list) and len(value) == layers and keeps_lists:
            settings[key] = _varied(value)
        elif (isinstance(value, list) and len(value) == layers) or key == "per_layer_config":
            del settings[key]
    if "mrope_section" in (rope := settings.get("rope_parameters") or {}):
        pairs = int(16 * rope.get("partial_rotary_factor", 1))
        rope["mrope_section"] = [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]
    decoder = {"is_decoder": True, "is_encoder_decoder": False}
    return settings | {key: value for key, value in decoder.items() if key in settings}


def tiny_model(model_type):
    """None if no try gives a model that runs in plain transformers."""
    for variant in VARIANTS:
        for keeps_lists in (True, False):
            with suppress(Exception):
                settings = _shrunk(CONFIG_MAPPING[model_type](), keeps_lists)
                text = settings["text_config"] if isinstance(settings.get("text_config"), dict) else settings
                text |= variant | PARTICULARS.get(model_type, {})
                config = AutoConfig.for_model(**settings | {"model_type": model_type})
                with torch.device("meta"):
                    if auto_class(config).from_config(config).num_parameters() > MOST_PARAMETERS:
                        continue
                torch.manual_seed(0)
                model = auto_class(config).from_config(config, dtype=torch.float32).eval().requires_grad_(False)
                randomize(model)
                if model(input_ids=torch.arange(3, 43)[None]).logits.isfinite().all():
                    return model
    return None
