"""Lists what tracing cannot tell about a model type. A type with no entry here is still quantized and gated.

An entry also vouches for the form of the blocks: each RMS norm's output is read by linears alone, the outputs of
`v_proj` reach `o_proj` linearly, and so do those of a dense `up_proj` beside a gate. Earlier tokens reach a later one
only in ways that the proof has rules for. Names are the last parts of transformers' module paths.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

QKV, GATE_UP = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")
# Split by their outputs under tensor parallelism: by query heads, by KV heads, or evenly.
BY_QUERY_HEADS, BY_KV_HEADS, BY_CHANNELS = (
    ("q_proj", "q_b_proj"),
    ("k_proj", "v_proj", "kv_b_proj"),
    GATE_UP,
)


@dataclass(frozen=True, kw_only=True)
class Family:
    # Whether the rules for SGLang have been read against its code for the type.
    in_sglang: bool = True
    # Small linears that stay in 16 bits, besides routers.
    dense: tuple[str, ...] = ()
    # Linears that write to the residual stream, but that engines do not split.
    replicated: tuple[str, ...] = ()
    # Whether a rank can run some of the heads alone. It cannot where a norm or another tensor spans them all.
    splits_heads: bool = True
    # The linear that takes the experts' result from a narrower space to the residual stream, if a block has it.
    experts_exit: str | None = None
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
    epsilon_key: str = "rms_norm_eps"
    # Norms that share its epsilon, with the linears that feed them; and those whose input cannot be rescaled.
    fed_norms: Mapping[str, tuple[str, ...]] = field(default_factory=lambda: {"q_norm": ("q_proj", "k_proj")})
    rigid_norms: tuple[str, ...] = ()
    # To pad: the config's key for the inner width, by the module that holds the linears.
    width_keys: Mapping[str, str] = field(
        default_factory=lambda: {"mlp": "intermediate_size", "experts": "intermediate_size"}
    )
    # Heads can be padded only if engines take head_dim from the config, not from the hidden size.
    engines_read_head_dim: bool = False
    # Whether SGLang reads quantized experts one by one, though transformers saves them stacked.
    sglang_finds_unstacked_experts: bool = False


_LLAMA = Family(engines_read_head_dim=True)
_MOE_WIDTHS = {"mlp": "intermediate_size", "experts": "moe_intermediate_size"}
_QWEN_MOE = Family(width_keys=_MOE_WIDTHS | {"shared_expert": "shared_expert_intermediate_size"})
_DEEPSEEK = Family(
    in_sglang=False,
    width_keys=_MOE_WIDTHS | {"shared_experts": "moe_intermediate_size"},
)
_DELTA_NET = replace(
    _QWEN_MOE, in_sglang=False, dense=("in_proj_a", "in_proj_b", "in_proj_ba"), rigid_norms=("norm", "q_norm")
)
_GEMMA = Family(
    post_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
    engines_read_head_dim=True,
)

# By the `model_type` of the text model.
FAMILIES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "ministral": replace(_LLAMA, in_sglang=False),
    "ministral3": replace(_LLAMA, in_sglang=False),
    "mixtral": Family(),
    "qwen2": Family(),
    "qwen2_moe": _QWEN_MOE,
    "qwen3": _LLAMA,
    "qwen3_moe": replace(_QWEN_MOE, engines_read_head_dim=True),
    "qwen3_vl_text": replace(_LLAMA, in_sglang=False),
    "qwen3_vl_moe_text": replace(_QWEN_MOE, in_sglang=False),
    "qwen3_next": _DELTA_NET,
    "qwen3_5_text": _DELTA_NET,
    "qwen3_5_moe_text": _DELTA_NET,
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA,
    "gemma4_text": Family(
        in_sglang=False,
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
    ),
    "phi3": Family(parts={"qkv_proj": QKV, "gate_up_proj": GATE_UP}),
    "granite": Family(),
    "granitemoe": Family(sglang_finds_unstacked_experts=True),
    "granitemoehybrid": Family(
        in_sglang=False,
        parts={"input_linear": GATE_UP},
        inner_folds={"v_proj": "o_proj", "up_proj": "output_linear"},
        rigid_norms=("norm",),
        width_keys={},
    ),
    "glm4_moe": _DEEPSEEK,
    "deepseek_v3": _DEEPSEEK,
    "deepseek_v32": _DEEPSEEK,
    "glm_moe_dsa": _DEEPSEEK,
    "gpt_oss": Family(in_sglang=False, splits_heads=False),
    "llama4_text": Family(in_sglang=False, fed_norms={"qk_norm": ("q_proj", "k_proj")}, width_keys={}),
    "minimax_m2": Family(in_sglang=False, splits_heads=False),
    "nemotron_h": Family(
        in_sglang=False,
        experts_exit="fc2_latent_proj",
        epsilon_key="layer_norm_epsilon",
        rigid_norms=("norm",),
        width_keys={},
    ),
}
_QWEN_VISION = r"visual\.(merger|deepstack_merger_list\.\d+)\.linear_fc2\."
# By the `model_type` of a wrapper, what matches the tensors that write an image or a sound into the residual stream.
PROJECTORS = {
    "qwen3_vl": _QWEN_VISION,
    "qwen3_vl_moe": _QWEN_VISION,
    "qwen3_5": _QWEN_VISION,
    "qwen3_5_moe": _QWEN_VISION,
    "gemma3": r"multi_modal_projector\.mm_input_projection_weight",
    "gemma4": r"embed_(vision|audio)\.embedding_projection\.",
    "llama4": r"multi_modal_projector\.linear_1\.",
    "mistral3": r"multi_modal_projector\.linear_2\.",
}
