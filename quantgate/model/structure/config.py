"""Reads config.json with transformers' own loader, and knows the keys that vLLM needs besides."""

import json
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from quantgate.checkpoint.files import CONFIG
from quantgate.core.errors import DamagedCheckpoint, QuantgateError, RunFailed, UnsupportedModel, one_line
from quantgate.core.guard import bounded

# Far beyond any real model. A size past its limit is refused before anything is built from it.
SIZE_LIMITS = {
    "num_hidden_layers": 1 << 10,
    "hidden_size": 1 << 17,
    "intermediate_size": 1 << 20,
    "vocab_size": 1 << 24,
    "num_attention_heads": 1 << 12,
    "num_key_value_heads": 1 << 12,
    "head_dim": 1 << 12,
    "max_position_embeddings": 1 << 32,
    "moe_intermediate_size": 1 << 20,
    "shared_expert_intermediate_size": 1 << 20,
    "num_experts": 1 << 11,
    "num_local_experts": 1 << 11,
    "n_routed_experts": 1 << 11,
    "num_experts_per_tok": 1 << 11,
    "num_labels": 1 << 16,
}
# Zero is how a model says that it has none of a part.
REQUIRED_SIZES = ("num_hidden_layers", "hidden_size", "vocab_size", "num_attention_heads", "num_key_value_heads")
POSITIVE_LIMITS = {"partial_rotary_factor": 1, "query_pre_attn_scalar": 1 << 20}
MAX_EXPERTS_IN_ALL = 1 << 16
TEXT_CONFIG = "text_config"
CONFIG_DTYPES = {"fp16": "float16", "bf16": "bfloat16"}
_SIGMOID_ROUTING = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
# By the `model_type` of a config or of a part of one: the values at which vLLM computes what transformers does.
_NEEDS: dict[str, Callable[[Any], dict[str, Any]]] = {
    "deepseek_v3": lambda _: _SIGMOID_ROUTING,
    "deepseek_v32": lambda _: _SIGMOID_ROUTING,
    "deepseek_v4": lambda _: {"topk_method": "noaux_tc"},
    "glm_moe_dsa": lambda _: _SIGMOID_ROUTING,
    "glm4_moe": lambda text: {
        "head_dim": getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
    },
    "minimax_m2": lambda text: {
        "rotary_dim": round(text.head_dim * text.rope_parameters.get("partial_rotary_factor", 1)),
        "scoring_func": "sigmoid",
        "use_routing_bias": True,
    },
    "qwen3_vl_moe_text": lambda _: {"norm_topk_prob": True},
    "qwen4_exp_text": lambda text: {"output_gate_type": text.output_gate_type or text.hidden_act},
    "qwen4_exp_vision": lambda _: {"deepstack_visual_indexes": []},
}


def parse_config(stored: Mapping[str, Any]) -> Any:
    """Return transformers' config object. No code from the checkpoint runs."""
    from transformers import CONFIG_MAPPING, __version__

    model_type = stored.get("model_type")
    if not isinstance(model_type, str):
        raise DamagedCheckpoint("config.json has no model_type.")
    if model_type not in CONFIG_MAPPING:
        raise UnsupportedModel(model_type, f"transformers {__version__} does not know it, and custom code is never run")
    # Imported now, so that no import counts against the limits.
    CONFIG_MAPPING[model_type]
    _check_values(stored)
    try:
        return _read(stored)
    except (DamagedCheckpoint, OSError):
        raise
    except Exception as error:  # transformers has no one error type for a config that it refuses.
        raise refusal(error, lambda: _read({"model_type": model_type})) from error


def _read(stored: Mapping[str, Any]) -> Any:
    from transformers import AutoConfig

    with tempfile.TemporaryDirectory(prefix="quantgate-") as folder, bounded("Reading config.json"):
        Path(folder, CONFIG).write_text(json.dumps(stored))
        return AutoConfig.from_pretrained(folder, trust_remote_code=False, local_files_only=True)


def refusal(error: Exception, with_defaults: Callable[[], object]) -> QuantgateError:
    """Return the error for a config that transformers refuses. It is to blame only if the type's defaults work."""
    try:
        with_defaults()
    except Exception:  # Whatever it is, it is not the config's doing.
        return RunFailed(f"transformers fails on this model type, also with its default config: {one_line(error)}")
    return DamagedCheckpoint(f"transformers refuses config.json: {one_line(error)}")


def stated_dtype(stored: Mapping[str, Any]) -> str | None:
    """Return the dtype that engines pick by default."""
    parts = (stored, stored.get(TEXT_CONFIG) or {})
    return next(filter(None, (part.get(key) for part in parts for key in ("dtype", "torch_dtype"))), None)


def with_text_settings(stored: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy in which the text model has `changes`, whether or not a wrapper holds it."""
    if changes and isinstance(stored.get(TEXT_CONFIG), dict):
        return {**stored, TEXT_CONFIG: {**stored[TEXT_CONFIG], **changes}}
    return {**stored, **changes}


def with_text_config(stored: Mapping[str, Any]) -> Mapping[str, Any]:
    """Nest the text model's keys, if a wrapper's config has them at its top, where transformers ignores them."""
    text = (config := parse_config(stored)).get_text_config(decoder=True)
    is_ignored = any(getattr(text, key, stored[key]) != stored[key] for key in stored.keys() & SIZE_LIMITS.keys())
    if TEXT_CONFIG in stored or TEXT_CONFIG not in config.sub_configs or not is_ignored:
        return stored
    own = ("model_type", "architectures", "auto_map", "quantization_config", *config.sub_configs)
    return {**stored, TEXT_CONFIG: {key: value for key, value in stored.items() if key not in own}}


def _check_counts(text: Mapping[str, Any]) -> None:
    def count(*keys: str) -> int:
        return next((text[key] for key in keys if type(text.get(key)) is int), 0)

    heads, kv_heads, chosen = count("num_attention_heads"), count("num_key_value_heads"), count("num_experts_per_tok")
    experts = count("num_experts", "num_local_experts", "n_routed_experts")
    if kv_heads and heads % kv_heads:
        raise DamagedCheckpoint(f"config.json: {heads} heads cannot share {kv_heads} KV heads.")
    if experts * count("num_hidden_layers") > MAX_EXPERTS_IN_ALL:
        raise DamagedCheckpoint(f"config.json: there are more than {MAX_EXPERTS_IN_ALL:,} experts in all.")
    if 1 < experts < chosen:
        raise DamagedCheckpoint(f"config.json: a token cannot choose {chosen} of {experts} experts.")


def _check_values(stored: Mapping[str, Any]) -> None:
    """Refuse values that transformers lets through, and then fails on or takes all memory for."""

    def refuse(key: str, value: Any, wanted: str) -> DamagedCheckpoint:
        return DamagedCheckpoint(f"config.json: {key:.60} is {value!r:.40}, not {wanted}.")

    if "configuration_files" in stored:
        raise DamagedCheckpoint("config.json: configuration_files makes transformers read another config in its place.")
    for key in ("dtype", "torch_dtype"):
        if not isinstance(stored.get(key), str | None):
            raise refuse(key, stored[key], "the name of a dtype")
    _check_counts(stored[TEXT_CONFIG] if isinstance(stored.get(TEXT_CONFIG), dict) else stored)
    entries = list(stored.items())
    while entries:
        key, value = entries.pop()
        if isinstance(value, dict):
            entries += value.items()
        elif not isinstance(value, int | float):
            continue
        elif key in SIZE_LIMITS:
            least = int(key in REQUIRED_SIZES)
            if not least <= value <= SIZE_LIMITS[key]:
                raise refuse(key, value, f"a number from {least} to {SIZE_LIMITS[key]:,}")
        elif not (0 < value <= POSITIVE_LIMITS[key] if key in POSITIVE_LIMITS else value == value):
            raise refuse(key, value, "a number that a model can have")


class Need(NamedTuple):
    # The key of config.json that holds it, such as `text_config`, or nothing.
    part: str
    key: str
    wanted: Any
    stated: Any

    @property
    def dotted(self) -> str:
        return f"{self.part}.{self.key}".lstrip(".")


def vllm_needs(config: Any) -> Iterator[Need]:
    """Yield them all for one of transformers' configs, whether it meets them or not."""
    for name, part in {"": config, **{name: getattr(config, name) for name in config.sub_configs}}.items():
        if needs := _NEEDS.get(getattr(part, "model_type", "")):
            yield from (Need(name, key, wanted, getattr(part, key, None)) for key, wanted in needs(part).items())
