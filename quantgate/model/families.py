"""What tracing cannot tell about a model type. A type with no entry here is still quantized and gated.

An entry also vouches for the form of the blocks: each RMS norm's output is read by linears alone, and the outputs of
`v_proj` and `up_proj` reach `o_proj` and `down_proj` linearly. Names are the last parts of transformers' module paths.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

# The modules that serving engines join, whatever the model.
FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
}
# Split by their outputs under tensor parallelism: by query heads, by KV heads, or evenly.
BY_QUERY_HEADS, BY_KV_HEADS, BY_CHANNELS = (
    ("q_proj", "q_b_proj"),
    ("k_proj", "v_proj", "kv_b_proj"),
    FUSED["gate_up_proj"],
)


@dataclass(frozen=True, kw_only=True)
class Family:
    # Those that we have rules for, besides transformers.
    engines: tuple[str, ...] = ("vllm", "sglang")
    # vLLM refuses the type in these, quantized or not.
    refused_dtypes: tuple[str, ...] = ()
    # Keys of config.json, with their values, that vLLM needs and transformers ignores.
    vllm_needs: Mapping[str, str] = field(default_factory=dict)
    # Small linears that stay in 16 bits, besides routers.
    dense: tuple[str, ...] = ()
    # Linears that write to the residual stream, but that engines do not split.
    replicated: tuple[str, ...] = ()
    # Linears that the files hold joined, with the names of their parts.
    parts: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # A factor can move from the outputs of each of these linears to the inputs of its sibling.
    inner_folds: Mapping[str, str] = field(
        default_factory=lambda: {"v_proj": "o_proj", "kv_b_proj": "o_proj", "up_proj": "down_proj"}
    )
    # Whether queries and keys can trade a factor. They cannot where other blocks read the keys.
    trades_scores: bool = True
    # To rescale the residual stream: the norms that write to it, and the linears that read it without a norm.
    post_norms: tuple[str, ...] = ()
    stream_readers: tuple[str, ...] = ()
    # Norms that share its epsilon, with the linears that feed them; and those whose input cannot be rescaled.
    fed_norms: Mapping[str, tuple[str, ...]] = field(default_factory=lambda: {"q_norm": ("q_proj", "k_proj")})
    rigid_norms: tuple[str, ...] = ()
    # To pad: the config's key for the inner width, by the module that holds the linears.
    width_keys: Mapping[str, str] = field(
        default_factory=lambda: {"mlp": "intermediate_size", "experts": "intermediate_size"}
    )
    # Heads can be padded only if engines take head_dim from the config, not from the hidden size.
    engines_read_head_dim: bool = False
    # Whether servers read quantized experts one by one, though transformers saves them stacked.
    engines_find_unstacked_experts: bool = False
    # For the proof: from the config, the most that a token's routing weights add up to. The default is a softmax's.
    routing_total: Callable[[Any], float] | None = lambda config: 1.0


@dataclass(frozen=True)
class Wrapper:
    # Matches the tensors that write an image or a sound into the residual stream.
    projectors: str
    refused_dtypes: tuple[str, ...] = ()


_VLLM = ("vllm",)
_LLAMA = Family(engines_read_head_dim=True)
_MOE_WIDTHS = {"mlp": "intermediate_size", "experts": "moe_intermediate_size"}
_QWEN_MOE = Family(width_keys=_MOE_WIDTHS | {"shared_expert": "shared_expert_intermediate_size"})
_DEEPSEEK = Family(
    engines=_VLLM,
    width_keys=_MOE_WIDTHS | {"shared_experts": "moe_intermediate_size"},
    routing_total=lambda config: (
        abs(config.routed_scaling_factor) * (1 if config.norm_topk_prob else config.num_experts_per_tok)
    ),
)
_DELTA_NET = replace(
    _QWEN_MOE, engines=_VLLM, dense=("in_proj_a", "in_proj_b", "in_proj_ba"), rigid_norms=("norm", "q_norm")
)
_GEMMA = Family(
    post_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
    engines_read_head_dim=True,
    refused_dtypes=("fp16",),
)

# By the `model_type` of the text model.
FAMILIES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "ministral": replace(_LLAMA, engines=_VLLM),
    "ministral3": replace(_LLAMA, engines=_VLLM),
    "mixtral": Family(),
    "qwen2": Family(),
    "qwen2_moe": _QWEN_MOE,
    "qwen3": _LLAMA,
    "qwen3_moe": replace(_QWEN_MOE, engines_read_head_dim=True),
    "qwen3_vl_text": replace(_LLAMA, engines=_VLLM),
    "qwen3_next": _DELTA_NET,
    "qwen3_5_text": _DELTA_NET,
    "qwen3_5_moe_text": _DELTA_NET,
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA,
    "gemma4_text": Family(
        engines=_VLLM,
        dense=("per_layer_input_gate", "per_layer_projection"),
        replicated=("per_layer_projection",),
        inner_folds={"up_proj": "down_proj"},
        trades_scores=False,
        post_norms=(
            *_GEMMA.post_norms,
            "post_feedforward_layernorm_1",
            "post_feedforward_layernorm_2",
            "post_per_layer_input_norm",
        ),
        stream_readers=("per_layer_input_gate",),
        fed_norms={"q_norm": ("q_proj", "k_proj", "v_proj")},
        width_keys=_MOE_WIDTHS,
        routing_total=None,
    ),
    "phi3": Family(parts={name: FUSED[name] for name in ("qkv_proj", "gate_up_proj")}),
    "granite": Family(),
    "granitemoe": Family(engines_find_unstacked_experts=True),
    "granitemoehybrid": Family(
        engines=_VLLM,
        parts={"input_linear": FUSED["gate_up_proj"]},
        inner_folds={"v_proj": "o_proj", "up_proj": "output_linear"},
        rigid_norms=("norm",),
        width_keys={},
        engines_find_unstacked_experts=True,
    ),
    "glm4_moe": _DEEPSEEK,
    "deepseek_v3": replace(_DEEPSEEK, vllm_needs={"topk_method": "noaux_tc", "scoring_func": "sigmoid"}),
}
_QWEN_VISION = Wrapper(r"visual\.(merger|deepstack_merger_list\.\d+)\.linear_fc2\.")
# By the `model_type` of config.json. vLLM serves each with its text model under `language_model`.
WRAPPERS = {
    "qwen3_vl": _QWEN_VISION,
    "qwen3_5": _QWEN_VISION,
    "qwen3_5_moe": _QWEN_VISION,
    "gemma3": Wrapper(r"multi_modal_projector\.mm_input_projection_weight", refused_dtypes=("fp16",)),
    "gemma4": Wrapper(r"embed_(vision|audio)\.embedding_projection\."),
    "mistral3": Wrapper(r"multi_modal_projector\.linear_2\."),
}
