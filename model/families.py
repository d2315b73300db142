"""The model families, as data. Nothing else in quantgate knows a module's name."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Branch:
    """One of a block's updates to the residual stream: `hidden + mixer(norm(hidden))`.

    The mixer's `readers` share its input. Its `writer` maps the inner activation back to the stream.
    Each output channel of `carrier` reaches the writer linearly, so a factor can move between them.
    Serving engines join the readers into one linear, which they call `fused`.
    """

    kind: Literal["attention", "mlp"]
    norm: str
    mixer: str
    readers: tuple[str, ...]
    fused: str
    carrier: str
    writer: str

    @property
    def linears(self) -> tuple[str, ...]:
        return (*self.readers, self.writer)


ATTENTION = Branch(
    kind="attention",
    norm="input_layernorm",
    mixer="self_attn",
    readers=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    fused="self_attn.qkv_proj",
    carrier="self_attn.v_proj",
    writer="self_attn.o_proj",
)
GATED_MLP = Branch(
    kind="mlp",
    norm="post_attention_layernorm",
    mixer="mlp",
    readers=("mlp.gate_proj", "mlp.up_proj"),
    fused="mlp.gate_up_proj",
    carrier="mlp.up_proj",
    writer="mlp.down_proj",
)


@dataclass(frozen=True, kw_only=True)
class Family:
    # transformers calls the family's classes `<prefix>Config`, `<prefix>DecoderLayer` and so on.
    class_prefix: str
    branches: tuple[Branch, ...] = (ATTENTION, GATED_MLP)
    embedding: str = "model.embed_tokens"
    blocks: str = "model.layers"
    final_norm: str = "model.norm"
    head: str = "lm_head"
    # Heads can be padded only if engines take head_dim from the config, not from the width.
    engines_read_head_dim: bool = True


# By the `model_type` of config.json.
FAMILIES = {"llama": Family(class_prefix="Llama"), "qwen2": Family(class_prefix="Qwen2", engines_read_head_dim=False)}
