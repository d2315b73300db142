"""Compares a checkpoint's config with its source's, as transformers reads them. Only a harmless change passes."""

import math
from collections.abc import Iterator
from functools import reduce
from typing import Any

from quantgate.checkpoint.files import without_private_keys
from quantgate.model.storage.stored import StoredModel
from quantgate.model.structure.config import TEXT_CONFIG, vllm_needs
from quantgate.model.structure.rescaling import epsilon_of, keeps_epsilon
from quantgate.model.structure.spec import ModelSpec
from quantgate.report.schema import Finding

CHANGED = "source"
# These bear only on training, on what a forward returns, on other keys that are compared, or name a tool. Each is
# spelled out, since keys that look like them, such as output_multiplier and token_dropout, change the model.
HARMLESS_KEYS = (
    "dropout", "dropout_p", "dropout_rate", "attention_dropout", "activation_dropout", "hidden_dropout", "mlp_dropout",
    "residual_dropout", "resid_dropout", "embed_dropout", "embedding_dropout", "classifier_dropout", "layerdrop",
    "projection_dropout", "projector_dropout", "hidden_dropout_prob", "attention_probs_dropout_prob", "attn_pdrop",
    "embd_pdrop", "emb_pdrop", "resid_pdrop", "summary_first_dropout", "encoder_layerdrop", "decoder_layerdrop",
    "initializer_range", "initializer_factor", "init_std", "init_device", "router_aux_loss_coef", "aux_loss_coef",
    "aux_loss_alpha", "router_z_loss_coef", "z_loss_coefficient", "moe_loss_weight", "mtp_loss_scaling_factor",
    "input_jitter_noise", "moe_jitter_eps", "pretraining_tp", "gradient_checkpointing", "output_attentions",
    "output_hidden_states", "output_router_logits", "output_past", "return_dict", "id2label", "label2id",
    "chunk_size_feed_forward", "num_logits_to_keep", "pad_token_id", "bos_token_id", "sep_token_id", "unk_token_id",
    "decoder_start_token_id", "max_window_layers", "use_sliding_window", "_sliding_window_pattern", "torchscript",
    "use_bfloat16", "tf_legacy_loss", "pruned_heads", "finetuning_task", "task_specific_params", "prefix",
    "tokenizer_class", "tie_encoder_decoder", "cache_implementation", "transformers.js_config", "is_llama_config",
    "max_sequence_length", "name_or_path", "_attn_implementation_autoset", "_flash_attn_2_enabled", "_commit_hash",
    "_num_labels", "unsloth_fixed", "problem_type",
)  # fmt: skip
# Older transformers wrote these into every config. They count only for a type whose config class has them.
LEFTOVER_KEYS = ("is_decoder", "add_cross_attention", "cross_attention_hidden_size")
# The types that add router_jitter_noise only in training. Phi-MoE also chooses its experts by it.
JITTER_IN_TRAINING = ("mixtral", "minimax", "minimax_m2", "llama4", "llama4_text")
# These say how it was saved, or are judged through the tensors, the stop tokens and the loaders.
JUDGED_ELSEWHERE = (
    "transformers_version", "dtype", "torch_dtype", "_name_or_path", "_from_model_config", "use_cache",
    "tie_word_embeddings", "eos_token_id", "architectures", "quantization_config", "auto_map", "transformers_weights",
)  # fmt: skip
# A repair changes these. For a type with an entry, the weights show whether that is all that happened.
REPAIRED_KEYS = (
    "rms_norm_eps", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim",
    "moe_intermediate_size", "shared_expert_intermediate_size",
)  # fmt: skip
# What holds where these keys are absent, though config classes do not fill it in.
UNSTATED_DEFAULTS = {"is_causal": True, "partial_rotary_factor": 1.0, "rope_interleaved": False}
ROPE_DEFAULTS = {"partial_rotary_factor": 1.0, "beta_fast": 32, "beta_slow": 1, "truncate": True}


def _rope(parameters: dict[str, Any]) -> dict[str, Any]:
    """`type` is the old name of `rope_type`, which transformers fills in from it."""
    stated = {key: value for key, value in parameters.items() if value != ROPE_DEFAULTS.get(key) and key != "type"}
    return {key: _rope(value) if isinstance(value, dict) else value for key, value in stated.items()}


def _is_implied(config: Any, key: str, value: Any) -> bool:
    if hasattr(type(config), key):
        return False
    if key == "head_dim":
        return value == config.hidden_size / config.num_attention_heads
    if key == "layer_types":
        return not getattr(config, "sliding_window", None) and value == ["full_attention"] * config.num_hidden_layers
    return value == UNSTATED_DEFAULTS.get(key)


def _settings(config: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in without_private_keys(config.to_dict()).items():
        if key in config.sub_configs and hasattr(part := getattr(config, key), "sub_configs"):
            yield from _settings(part, f"{prefix}{key}.")
        elif key not in JUDGED_ELSEWHERE and not _is_implied(config, key, value):
            yield prefix + key, _rope(value) if key == "rope_parameters" and isinstance(value, dict) else value


def same_structure(model: StoredModel, source: StoredModel) -> bool:
    """Say whether the tensors can be compared, padding apart."""

    def structure(spec: ModelSpec) -> list[Any]:
        linears = [(name, linear.location.bias) for name, linear in spec.linears()]
        head_sizes = [heads.size for heads in spec.attentions.values()]
        held = {name: tensor.shape for name, tensor in spec.held_tensors().items()}
        return [spec.config.model_type, linears, head_sizes, held, spec.outer_linears]

    return structure(model.spec) == structure(source.spec)


def _is_harmless(config: Any, key: str, found: Any, wanted: Any) -> bool:
    *parents, leaf = key.split(".") if key.partition(".")[0] in config.sub_configs else [key]
    owner = reduce(lambda part, name: getattr(part, name, None), parents, config)
    if leaf == "router_jitter_noise":
        return config.model_type in JITTER_IN_TRAINING
    # Tools stamp their version on what they save.
    is_stamp = leaf.endswith("_version") and isinstance(found or wanted, str)
    return leaf in HARMLESS_KEYS or ((leaf in LEFTOVER_KEYS or is_stamp) and not hasattr(type(owner), leaf))


def compare_config(config: Any, source_config: Any, may_be_repaired: bool) -> Iterator[Finding]:
    # transformers computes as if these had their values. That vLLM lacks them is for its rules to say.
    ours, theirs = (
        {need.dotted: need.wanted for need in vllm_needs(side)} | dict(_settings(side))
        for side in (config, source_config)
    )
    for key in sorted(ours.keys() | theirs.keys()):
        is_repaired = may_be_repaired and key.removeprefix(f"{TEXT_CONFIG}.") in REPAIRED_KEYS
        if (found := ours.get(key)) != (wanted := theirs.get(key)) and not is_repaired:
            yield Finding(
                check=CHANGED,
                severity="warn" if _is_harmless(config, key, found, wanted) else "reject",
                message=f"config.json: {key:.80} is {found!r:.99}, but {wanted!r:.99} in the source.",
                advice=f"Restore {key:.80} from the source model's config.json.",
            )


def compare_epsilon(model: StoredModel, source: StoredModel, residual_factor: float) -> Iterator[Finding]:
    """A rescaled residual stream needs the norms' epsilon rescaled by the square, if all norms can follow."""
    if not model.spec.family:
        return
    (key, found), (_, wanted) = (epsilon_of(side.spec) for side in (model, source))
    wanted *= 1 if keeps_epsilon(model.spec) else residual_factor**2
    if not math.isclose(found, wanted, rel_tol=0.05):
        message = f"config.json: {key} is {found:g}, where the source model implies {wanted:.3g}."
        yield Finding(check=CHANGED, message=message, advice=f"Restore {key}.")
