"""Tiny seeded random checkpoints of many model types, each with its distinguishing features turned on."""

# ruff: noqa: C408

import copy
import shutil
from itertools import islice
from pathlib import Path

import tokenizers
import torch
from tokenizers import decoders, models, pre_tokenizers, trainers
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)

from quantgate.validate import probe_text

LOGIT_STD = 1.5
TINY = Path(__file__).parents[1] / "tests/fixtures/tiny"

# fmt: off
TEXT = dict(vocab_size=1024, hidden_size=128, intermediate_size=256, num_hidden_layers=2, num_attention_heads=4,
            num_key_value_heads=2, max_position_embeddings=512, bos_token_id=None, eos_token_id=2, pad_token_id=None)
SLIDING = dict(sliding_window=16, layer_types=["sliding_attention", "full_attention"])
HYBRID = dict(num_hidden_layers=3, layer_types=["linear_attention", "full_attention", "linear_attention"])
DELTA = dict(HYBRID, head_dim=32, linear_key_head_dim=32, linear_value_head_dim=32, linear_num_key_heads=2,
             linear_num_value_heads=4)
MAMBA = dict(mamba_n_heads=8, mamba_d_state=16, mamba_chunk_size=16)
MLA = dict(num_key_value_heads=4, q_lora_rank=64, kv_lora_rank=64, qk_nope_head_dim=32, qk_rope_head_dim=16,
           v_head_dim=32)
LOCAL_MOE = dict(num_local_experts=4, num_experts_per_tok=2, intermediate_size=64)
QWEN_MOE = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=64, shared_expert_intermediate_size=64)
GROUPED_MOE = dict(n_routed_experts=8, num_experts_per_tok=2, n_shared_experts=1, moe_intermediate_size=64, n_group=2,
                   topk_group=1, routed_scaling_factor=1.5)
DEEPSEEK_MOE = dict(GROUPED_MOE, num_hidden_layers=3, first_k_dense_replace=1)
TOWER = dict(hidden_size=64, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2, patch_size=4)
QWEN_TOWER = dict(depth=1, hidden_size=64, intermediate_size=64, num_heads=4, patch_size=4, out_hidden_size=128,
                  num_position_embeddings=16)
MROPE = dict(rope_type="default", rope_theta=10000.0, mrope_interleaved=True)
LLAMA4 = dict(LOCAL_MOE, num_experts_per_tok=1, num_hidden_layers=4, head_dim=32, intermediate_size_mlp=256,
              interleave_moe_layer_step=2, attention_chunk_size=16, floor_scale=16)
QWEN3_5 = dict(DELTA, rope_parameters=dict(MROPE, mrope_section=[2, 1, 1], partial_rotary_factor=0.25))

# A wrapper's image tokens keep their default ids, outside the vocabulary, so that no text contains one.
CURRENT_TYPES = {
    "qwen3_5": dict(text_config=QWEN3_5, vision_config=QWEN_TOWER),
    "qwen3_5_moe": dict(text_config=QWEN3_5 | QWEN_MOE, vision_config=QWEN_TOWER),
    "gemma4": dict(
        text_config=dict(
            num_hidden_layers=4, layer_types=2 * SLIDING["layer_types"], sliding_window=16, head_dim=32, pad_token_id=0,
            global_head_dim=64, attention_k_eq_v=True, num_global_key_value_heads=1, num_kv_shared_layers=2,
            use_double_wide_mlp=True, vocab_size_per_layer_input=1024, hidden_size_per_layer_input=64,
            enable_moe_block=True, num_experts=4, top_k_experts=2, moe_intermediate_size=64,
            final_logit_softcapping=30.0),
        vision_config=dict(TOWER, num_key_value_heads=2, head_dim=32, position_embedding_size=16)),
    "gemma3": dict(text_config=dict(SLIDING, head_dim=32, query_pre_attn_scalar=32),
                   vision_config=dict(TOWER, image_size=16, vision_use_head=False), mm_tokens_per_image=4),
    "mistral3": dict(text_config=dict(model_type="mistral", head_dim=32, sliding_window=None),
                     vision_config=dict(TOWER, model_type="pixtral", image_size=16), image_token_index=1024,
                     tie_word_embeddings=False),
    "qwen3_vl": dict(text_config=dict(head_dim=32, rope_parameters=dict(MROPE, mrope_section=[6, 5, 5])),
                     vision_config=dict(QWEN_TOWER, deepstack_visual_indexes=[0])),
    "qwen3_vl_moe": dict(
        text_config=dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=192, head_dim=32,
                         rope_parameters=dict(MROPE, mrope_section=[6, 5, 5])),
        vision_config=dict(QWEN_TOWER, deepstack_visual_indexes=[0])),
    "nemotron_h": dict(GROUPED_MOE, num_hidden_layers=4, hybrid_override_pattern="ME*-", head_dim=32, mamba_num_heads=8,
                       mamba_head_dim=32, ssm_state_size=16, n_groups=2, chunk_size=16, moe_latent_size=64,
                       moe_shared_expert_intermediate_size=128),
    "glm_moe_dsa": dict(DEEPSEEK_MOE | MLA, index_topk=32, index_head_dim=32, index_n_heads=32,
                        indexer_types=["full", "shared", "full"]),
    "deepseek_v3": DEEPSEEK_MOE | MLA,
    "deepseek_v32": dict(DEEPSEEK_MOE | MLA, index_topk=32, index_head_dim=32, index_n_heads=32),
    "glm4_moe": dict(DEEPSEEK_MOE, head_dim=32, use_qk_norm=True, attention_bias=True),
    "qwen3_next": DELTA | QWEN_MOE,
    "minimax_m2": dict(LOCAL_MOE, head_dim=32, rotary_dim=32, scoring_func="sigmoid", use_routing_bias=True),
    "gpt_oss": dict(LOCAL_MOE | SLIDING, head_dim=32, rope_parameters=dict(
        rope_type="yarn", rope_theta=150000.0, factor=4.0, original_max_position_embeddings=128, truncate=False,
        beta_fast=32.0, beta_slow=1.0)),
    "llama4_text": LLAMA4,
    "llama4": dict(text_config=LLAMA4, vision_config=dict(
        TOWER, intermediate_size=256, image_size=16, vision_output_dim=64, projector_input_dim=64,
        projector_output_dim=64)),
    "granitemoehybrid": dict(HYBRID | MAMBA | LOCAL_MOE, shared_intermediate_size=128, embedding_multiplier=1.5,
                             residual_multiplier=0.7, attention_multiplier=0.125, logits_scaling=1.25),
}
# fmt: on
# For each type: a linear that the gate can split, in a part that sets the type apart.
PLANTED = {
    "qwen3_5": "layers.2.linear_attn.out_proj",
    "qwen3_5_moe": "layers.1.mlp.shared_expert.down_proj",
    "gemma4": "layers.3.self_attn.o_proj",
    "gemma3": "layers.1.mlp.down_proj",
    "mistral3": "layers.1.self_attn.o_proj",
    "qwen3_vl": "layers.0.mlp.down_proj",
    "nemotron_h": "layers.0.mixer.out_proj",
    "glm_moe_dsa": "layers.1.self_attn.o_proj",
    "deepseek_v3": "layers.2.mlp.shared_experts.down_proj",
    "glm4_moe": "layers.1.mlp.experts.3.down_proj",
    "qwen3_next": "layers.0.linear_attn.out_proj",
    "minimax_m2": "layers.1.block_sparse_moe.experts.1.w2",
    "gpt_oss": "layers.0.mlp.experts.2.down_proj",
    "llama4_text": "layers.1.feed_forward.experts.2.down_proj",
    "deepseek_v32": "layers.0.self_attn.o_proj",
    "qwen3_vl_moe": "layers.1.self_attn.o_proj",
    "llama4": "layers.1.feed_forward.shared_expert.down_proj",
    "granitemoehybrid": "layers.2.mamba.out_proj",
}
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message['role'] }}\n{{ message['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
ESSAY = (
    "Warm air rises, and it carries water from the sea. High up it cools, so the water gathers into drops. "
    "When they grow heavy, they fall. Mountains lift the wind, and the far side stays dry. Deserts lie where "
    "air sinks, which keeps clouds from forming. Cold currents do much the same along some coasts, while "
    "forests return moisture to the sky every afternoon."
)
RARE_WORDS = "zygote quixotic jukebox fjord waltz nymph sphinx vortex glyph kumquat "
_EXPERTS = {"num_experts_per_tok": 2, "intermediate_size": 128}
_QWEN_EXPERTS = _EXPERTS | {"num_experts": 4, "moe_intermediate_size": 64}
_GEMMA = {"head_dim": 32, "sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
_GRANITE = {"embedding_multiplier": 6.0, "residual_multiplier": 0.3, "logits_scaling": 2.0, "attention_multiplier": 0.1}
# What sets each family apart, turned on.
FAMILY_SIZES = {
    "llama": {},
    "mistral": {"sliding_window": 20},
    "ministral": _GEMMA,
    "ministral3": {"head_dim": 32},
    "mixtral": _EXPERTS | {"num_local_experts": 4},
    "qwen2": {},
    "qwen2_moe": _QWEN_EXPERTS | {"shared_expert_intermediate_size": 128, "mlp_only_layers": [0]},
    "qwen3": {"head_dim": 64},
    "qwen3_moe": _QWEN_EXPERTS | {"norm_topk_prob": True},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 3.0, "tie_word_embeddings": True},
    "gemma3_text": _GEMMA | {"query_pre_attn_scalar": 32, "tie_word_embeddings": True},
    "phi3": {"pad_token_id": None, "partial_rotary_factor": 0.75},
    "granite": _GRANITE,
    "granitemoe": _GRANITE | _EXPERTS | {"num_local_experts": 4},
}
TYPES = (*FAMILY_SIZES, *CURRENT_TYPES)


def auto_class(config):
    is_wrapper = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return AutoModelForImageTextToText if is_wrapper else AutoModelForCausalLM


@torch.no_grad()
def randomize(model):
    """Give every sublayer an output near the embedding's size, and no tensor a value that hides its absence."""
    for path, module in model.named_modules():
        for name, tensor in module.state_dict().items():
            if "." in name or tensor.ndim == 0 or not tensor.is_floating_point():
                continue
            if isinstance(module, torch.nn.Embedding):
                tensor.normal_(std=1 / float(getattr(module, "embed_scale", 1)))
            elif name in ("A_log", "dt_bias"):
                # Slow decay, so that the recurrent state matters.
                tensor.normal_(mean=-1.5, std=0.5)
            elif tensor.ndim == 1 or "bias" in name:
                tensor.add_(0.1 * torch.randn_like(tensor))
            elif path.endswith("experts"):
                # Routed experts are quieter, because bf16 sends a few tokens to other experts than fp32 does.
                tensor.normal_(std=0.06)
            else:
                tensor.normal_(std=tensor[0].numel() ** -0.5)
    if model.config.model_type == "gemma4":
        # It leaves attention's scaling to the query norm, and normalizes the experts' output.
        for layer in model.get_decoder().layers:
            layer.self_attn.q_norm.weight.mul_(layer.self_attn.head_dim**-0.5)
            layer.post_feedforward_layernorm_2.weight.mul_(0.3)


@torch.no_grad()
def _set_logit_spread(model):
    # The final norm sets the logits' spread. Its random signs keep a tied head from repeating the input token.
    decoder = model.model if model.get_decoder() is model else model.get_decoder()
    decoder = getattr(decoder, "model", decoder)
    norm = next(child for child in decoder.children() if "Norm" in type(child).__name__)
    head = model.get_output_embeddings().weight
    centred_on_zero = float(norm.weight.mean() < 0.5)
    gain = LOGIT_STD / head.norm(dim=1).mean()
    norm.weight.copy_(gain * torch.randn_like(norm.weight).sign() - centred_on_zero)


def save(model, folder):
    """In bf16, with the tiny model's tokenizer."""
    model.to(torch.bfloat16).save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copyfile(TINY / name, folder / name)
    return folder


def save_current_type(folder, model_type, **changes):
    """The same checkpoint at every call. `changes` are to the text model's config."""
    settings = copy.deepcopy(CURRENT_TYPES[model_type])
    if "text_config" in settings:
        settings["text_config"] = TEXT | settings["text_config"] | changes
    else:
        settings = TEXT | settings | changes
    config = AutoConfig.for_model(model_type, **settings)
    torch.manual_seed(0)
    model = auto_class(config).from_config(config, dtype=torch.float32)
    randomize(model)
    _set_logit_spread(model)
    return save(model, folder)


def make_tokenizer():
    core = tokenizers.Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    specials = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=1024, special_tokens=specials, initial_alphabet=alphabet, show_progress=False
    )
    texts = [probe_text.PROSE, probe_text.CLOSING_PROSE, probe_text.FACT_STATEMENT * 3, ESSAY, RARE_WORDS * 2]
    core.train_from_iterator([*texts, *islice(probe_text.log_days(), 10)], trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|im_end|>", pad_token="<|im_end|>", chat_template=CHAT_TEMPLATE
    )


def make_model(model_type="llama", **sizes):
    torch.manual_seed(0)
    config = {
        "vocab_size": 1024,
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 2304,
        "rms_norm_eps": 1e-5,
        "bos_token_id": None,
        "eos_token_id": 2,
        "tie_word_embeddings": False,
    }
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **(config | sizes)))


def save_random_model(folder, model_type="llama", dtype=torch.bfloat16, **sizes):
    model = make_model(model_type, **sizes).requires_grad_(False)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.normal_(std=0.2)
        elif "norm" in name:
            parameter.normal_(1, 0.3).abs_().add_(-0.9 if "gemma" in model_type else 0.1)
        else:
            parameter.normal_(std=0.06)
    model.to(dtype).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def save_type(folder, model_type):
    """Save a model of any of `TYPES`. Its context keeps the gate's answers short."""
    if model_type in FAMILY_SIZES:
        return save_random_model(folder, model_type, **FAMILY_SIZES[model_type], max_position_embeddings=64)
    return save_current_type(folder, model_type, max_position_embeddings=24)
