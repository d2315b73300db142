"""Configs of the model types that the table knows: transformers' defaults, at true widths but with few blocks."""

# ruff: noqa: C408

import json
import re

from transformers import CONFIG_MAPPING

from quantgate.model.structure.spec import ModelSpec
from quantgate.repair.mending import mend_config

BLOCKS = 4
COUNTS = {
    r"num_hidden_layers|n_layers?|num_layers|depth": BLOCKS,
    r"num_experts|num_local_experts|n_routed_experts|moe_num_experts": 8,
    r"num_experts_per_tok(en)?|moe_k|moe_top_?k|top_k_experts": 2,
    r"n_group|topk_group|first_k_dense_replace|num_dense_layers": 1,
    r"num_nextn_predict_layers": 0,
}
PLAIN = (
    "cohere2", "deepseek_v32", "exaone4", "gemma", "gemma2", "gemma3", "gemma3_text", "glm4", "glm4_moe", "glm_moe_dsa",
    "gpt2", "gpt_neox", "gpt_oss", "granite", "granitemoe", "idefics3", "llama", "llama4",
    "llama4_text", "minimax_m2", "ministral3", "mistral", "mistral3", "mixtral", "muse_glimmer", "olmo2", "olmoe",
    "opt", "phi", "phi3", "phimoe", "qwen2", "qwen2_5_vl", "qwen3", "qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text",
    "qwen3_5_text", "qwen3_next", "qwen3_vl", "qwen3_vl_moe", "seed_oss", "smollm3", "starcoder2",
)  # fmt: skip
SOME_DENSE = dict(mlp_only_layers=[0])
GEMMA4 = dict(layer_types=2 * ["sliding_attention", "full_attention"])
GEMMA4_SMALL = GEMMA4 | dict(num_kv_shared_layers=2, use_double_wide_mlp=True)
GEMMA4_LARGE = GEMMA4 | dict(attention_k_eq_v=True, num_global_key_value_heads=2, hidden_size_per_layer_input=0)
GEMMA4_EXPERTS = dict(enable_moe_block=True, num_experts=8, top_k_experts=2, moe_intermediate_size=1024)
TOWERS = dict(outer=dict(vision_config={}, audio_config={}))
MAMBA = dict(layer_types=2 * ["linear_attention", "full_attention"], mamba_d_state=64, mamba_chunk_size=64)
# By model type, what each of its samples changes in the text model. Together they have every linear of the type.
SAMPLES = {model_type: [{}] for model_type in PLAIN} | {
    "deepseek_v3": [{}, dict(q_lora_rank=None)],
    "deepseek_v4": [{}],
    "falcon": [
        dict(
            hidden_size=4096,
            ffn_hidden_size=16384,
            num_attention_heads=64,
            new_decoder_architecture=True,
            num_kv_heads=8,
        )
    ],
    "gemma4": [GEMMA4_LARGE | GEMMA4_EXPERTS | TOWERS, GEMMA4_SMALL | TOWERS],
    "gemma4_text": [GEMMA4_LARGE | GEMMA4_EXPERTS, GEMMA4_SMALL],
    "gemma4_unified": [GEMMA4_LARGE | TOWERS],
    "granitemoehybrid": [MAMBA | dict(mamba_n_groups=8), MAMBA],
    "kimi_k25": [dict(architectures=["KimiK25ForConditionalGeneration"], outer=dict(tie_word_embeddings=False))],
    "ministral": [dict(head_dim=128)],
    "nemotron_h": [dict(moe_latent_size=1024), {}],
    "qwen2_moe": [SOME_DENSE],
    "qwen3_moe": [SOME_DENSE],
    "qwen4_exp": [
        dict(indexer_n_heads=4, indexer_kv_heads=1, indexer_head_dim=256, indexer_budget=2048, indexer_compress_ratio=4)
    ],
    "step3p7": [dict(sliding_window=512)],
}


def _few(values):
    """Keep as many kinds of block as fit."""
    kinds = [value for at, value in enumerate(values) if value not in values[:at]]
    return (kinds + kinds[-1:] * BLOCKS)[:BLOCKS]


def _shallow(config):
    settings, depth = config.to_dict(), getattr(config, "num_hidden_layers", None)
    for key, value in list(settings.items()):
        count = next((count for pattern, count in COUNTS.items() if re.fullmatch(pattern, key)), None)
        if key in config.sub_configs and hasattr(part := getattr(config, key), "sub_configs"):
            settings[key] = _shallow(part)
        elif count is not None and type(value) is int:
            settings[key] = min(count, value)
        elif isinstance(value, list) and len(value) == depth:
            settings[key] = _few(value)
        elif key == "per_layer_config":
            del settings[key]
    return settings


def sample(model_type, changes):
    """The config as transformers saves it, with what quantgate adds for servers."""
    settings, changes = _shallow(CONFIG_MAPPING[model_type]()), dict(changes)
    for key, value in changes.pop("outer", {}).items():
        settings[key] = _shallow(CONFIG_MAPPING[model_type](**{key: value}))[key]
    settings["architectures"] = changes.pop("architectures", None)
    (settings["text_config"] if settings.get("text_config") else settings).update(changes)
    settings.pop("model_type")
    config = json.loads(CONFIG_MAPPING[model_type](**settings).to_json_string()) | {"dtype": "bfloat16"}
    return ModelSpec(mend_config(ModelSpec(config)).config)
