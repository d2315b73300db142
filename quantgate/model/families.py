"""The model families, as data. Nothing else in quantgate knows a module's name."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal


@dataclass(frozen=True, kw_only=True, eq=False)
class ProjectionGroup:
    """The linears of an attention, an MLP or one expert.

    The `in_projs` share an input, and the `writer` maps the inner activation back to the stream. Each output channel
    of `carrier` reaches the writer linearly, so a factor can move between them. Serving engines join the in_projs
    into one module, which they call `fused`.
    """

    in_projs: tuple[str, ...]
    fused: str
    smooth_layer: str
    out_proj: str
    # The config's key for the inner width. Attention's follows from the heads.
    width_key: str | None = None
    # Its number, if a router chooses its tokens.
    expert: int | None = None

    @property
    def linears(self) -> tuple[str, ...]:
        return (*self.in_projs, self.out_proj)

    @property
    def name(self) -> str:
        return self.out_proj.rpartition(".")[0]


def gated_unit(
    prefix: str, width_key: str, names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
) -> ProjectionGroup:
    gate, up, down = (f"{prefix}.{name}" for name in names)
    return ProjectionGroup(
        in_projs=(gate, up), fused=f"{prefix}.gate_up_proj", smooth_layer=up, out_proj=down, width_key=width_key
    )


@dataclass(frozen=True, kw_only=True, eq=False)
class Sublayer:
    """One of a block's updates to the residual stream: `hidden + post_norm(mixer(norm(hidden)))`."""

    kind: Literal["attention", "mlp"]
    norm: str
    # As transformers' block calls it. All other names are those in the files.
    mixer: str
    units: tuple[ProjectionGroup, ...]
    post_norm: str | None = None
    # Of queries and of keys.
    head_norms: tuple[str, ...] = ()
    # Only in a mixture of experts: its router, then the gate of any shared expert. They stay unquantized.
    routers: tuple[str, ...] = ()

    @property
    def norms(self) -> tuple[str, ...]:
        return (self.norm, *self.head_norms, *filter(None, [self.post_norm]))

    @property
    def in_projs(self) -> tuple[str, ...]:
        return tuple(name for unit in self.units for name in unit.in_projs)

    @property
    def output(self) -> str:
        """The module that the mixer's result, and the residual sum after it, go by."""
        return self.routers[0].partition(".")[0] if self.routers else self.units[0].out_proj


ATTENTION = Sublayer(
    kind="attention",
    norm="input_layernorm",
    mixer="self_attn",
    units=(
        ProjectionGroup(
            in_projs=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
            fused="self_attn.qkv_proj",
            smooth_layer="self_attn.v_proj",
            out_proj="self_attn.o_proj",
        ),
    ),
)
MLP = Sublayer(
    kind="mlp", norm="post_attention_layernorm", mixer="mlp", units=(gated_unit("mlp", "intermediate_size"),)
)
HEAD_NORMS = ("self_attn.q_norm", "self_attn.k_norm")


@dataclass(frozen=True, kw_only=True)
class Experts:
    """What takes the place of the MLP in a sparse block."""

    prefix: str = "mlp"
    router: str = "gate"
    names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    count_key: str = "num_local_experts"
    width_key: str = "intermediate_size"
    has_shared: bool = False
    # The two tensors that hold all experts' in_projs and writers while they are unquantized, if they are stacked.
    stacks: tuple[str, str] | None = None

    def branch(self, dense: Sublayer, count: int) -> Sublayer:
        experts, routers = f"{self.prefix}.experts", [f"{self.prefix}.{self.router}"]
        units = [
            replace(gated_unit(f"{experts}.{number}", self.width_key, self.names), fused=experts, expert=number)
            for number in range(count)
        ]
        if self.has_shared:
            units.append(gated_unit(f"{self.prefix}.shared_expert", "shared_expert_intermediate_size"))
            routers.append(f"{self.prefix}.shared_expert_gate")
        return replace(dense, units=tuple(units), routers=tuple(routers))


@dataclass(frozen=True, kw_only=True)
class Family:
    # transformers calls the family's classes `<prefix>DecoderLayer`, `<prefix>RMSNorm` and so on.
    class_prefix: str
    attention: Sublayer = ATTENTION
    mlp: Sublayer = MLP
    experts: Experts | None = None
    embedding: str = "model.embed_tokens"
    blocks: str = "model.layers"
    final_norm: str = "model.norm"
    head: str = "lm_head"
    # Whether the files hold each unit's in_projs as one linear, under the `fused` name.
    stores_fused: bool = False
    # A norm multiplies by this plus its stored weight.
    norm_offset: float = 0
    # From the config: the factors on the embedding, on each branch's result and on the logits, and the logits' cap.
    embedding_factor: Callable[[Any], float] = lambda config: 1
    branch_factor: Callable[[Any], float] = lambda config: 1
    logit_divisor: Callable[[Any], float] = lambda config: 1
    logit_cap: Callable[[Any], float | None] = lambda config: None
    # Heads can be padded only if engines take head_dim from the config, not from the width.
    engines_read_head_dim: bool = False
    # vLLM refuses the family in these, quantized or not.
    refused_dtypes: tuple[str, ...] = ()


_GEMMA = Family(
    class_prefix="Gemma2",
    attention=replace(ATTENTION, post_norm="post_attention_layernorm"),
    mlp=replace(MLP, norm="pre_feedforward_layernorm", post_norm="post_feedforward_layernorm"),
    norm_offset=1,
    embedding_factor=lambda config: config.hidden_size**0.5,
    logit_cap=lambda config: config.final_logit_softcapping,
    engines_read_head_dim=True,
    refused_dtypes=("fp16",),
)
_GRANITE = Family(
    class_prefix="Granite",
    embedding_factor=lambda config: config.embedding_multiplier,
    branch_factor=lambda config: config.residual_multiplier,
    logit_divisor=lambda config: config.logits_scaling,
)
_QWEN3 = Family(class_prefix="Qwen3", attention=replace(ATTENTION, head_norms=HEAD_NORMS), engines_read_head_dim=True)
_QWEN_EXPERTS = Experts(count_key="num_experts", width_key="moe_intermediate_size")

# By the `model_type` of config.json.
FAMILIES = {
    "llama": Family(class_prefix="Llama", engines_read_head_dim=True),
    "mistral": Family(class_prefix="Mistral", engines_read_head_dim=True),
    "mixtral": Family(class_prefix="Mixtral", experts=Experts(prefix="block_sparse_moe", names=("w1", "w3", "w2"))),
    "qwen2": Family(class_prefix="Qwen2"),
    "qwen2_moe": Family(class_prefix="Qwen2Moe", experts=replace(_QWEN_EXPERTS, has_shared=True)),
    "qwen3": _QWEN3,
    "qwen3_moe": replace(_QWEN3, class_prefix="Qwen3Moe", experts=_QWEN_EXPERTS),
    "gemma2": _GEMMA,
    "gemma3_text": replace(_GEMMA, class_prefix="Gemma3", attention=replace(_GEMMA.attention, head_norms=HEAD_NORMS)),
    "phi3": Family(class_prefix="Phi3", stores_fused=True),
    "granite": _GRANITE,
    "granitemoe": replace(
        _GRANITE,
        class_prefix="GraniteMoe",
        mlp=replace(MLP, mixer="block_sparse_moe"),
        experts=Experts(prefix="block_sparse_moe", router="router.layer", stacks=("input_linear", "output_linear")),
    ),
}
