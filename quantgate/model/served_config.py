"""Keys of config.json that vLLM reads, and that transformers neither needs nor writes."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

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
