"""A model's shape, from its config alone."""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from quantgate.core.errors import BadInput, DamagedCheckpoint
from quantgate.core.guard import bounded
from quantgate.model import attention
from quantgate.model.families import FAMILIES, ProjectionGroup, Sublayer

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
CONFIG_DTYPES = {"fp16": "float16", "bf16": "bfloat16"}
# Far beyond any real model. A size past its limit is refused before anything is built from it.
SIZE_LIMITS = {
    "num_hidden_layers": 1 << 10,
    "hidden_size": 1 << 20,
    "intermediate_size": 1 << 22,
    "vocab_size": 1 << 24,
    "num_attention_heads": 1 << 12,
    "num_key_value_heads": 1 << 12,
    "head_dim": 1 << 12,
    "max_position_embeddings": 1 << 32,
    "moe_intermediate_size": 1 << 22,
    "shared_expert_intermediate_size": 1 << 22,
    "num_experts": 1 << 10,
    "num_local_experts": 1 << 10,
    "num_experts_per_tok": 1 << 10,
}
POSITIVE_LIMITS = {"partial_rotary_factor": 1, "query_pre_attn_scalar": 1 << 20}
MAX_EXPERTS_IN_ALL = 1 << 16


@dataclass(frozen=True)
class LinearShape:
    name: str  # Within its block.
    branch: Sublayer
    unit: ProjectionGroup
    inputs: int
    outputs: int
    has_bias: bool

    @property
    def is_writer(self) -> bool:
        return self.name == self.unit.out_proj

    @property
    def is_fused(self) -> bool:
        """Whether engines make it a part of its unit's `fused` module."""
        return not self.is_writer or self.unit.expert is not None


def _check_values(config: Mapping[str, Any]) -> None:
    """What transformers lets through, and then fails on or takes all memory for."""

    def refuse(key: str, value: Any, wanted: str) -> DamagedCheckpoint:
        return DamagedCheckpoint(f"config.json: {key:.60} is {value!r:.40}, not {wanted}.")

    for key, limit in SIZE_LIMITS.items():
        if (size := config.get(key)) is not None and not (type(size) is int and 0 < size <= limit):
            raise refuse(key, size, f"a number from 1 to {limit:,}")
    for key in ("dtype", "torch_dtype"):
        if not isinstance(config.get(key), str | None):
            raise refuse(key, config[key], "the name of a dtype")
    entries = [entry for entry in config.items() if entry[0] != "quantization_config"]
    while entries:
        key, value = entries.pop()
        entries += value.items() if isinstance(value, dict) else ()
        if isinstance(value, int | float) and not (
            0 < value <= POSITIVE_LIMITS[key] if key in POSITIVE_LIMITS else value == value
        ):
            raise refuse(key, value, "a number that a model can have")


class Architecture:
    def __init__(self, config: Mapping[str, Any]) -> None:
        self.stored_config = config
        model_type = config.get("model_type")
        if not isinstance(model_type, str):
            raise DamagedCheckpoint("config.json has no model_type.")
        if model_type not in FAMILIES:
            raise BadInput(
                f"The model family {model_type!r:.60} is not supported. Supported: {', '.join(FAMILIES)}. "
                "docs/families.md says how to add one."
            )
        self.family = FAMILIES[model_type]
        from transformers import CONFIG_MAPPING

        config_class = CONFIG_MAPPING[model_type]
        self._modeling = import_module(config_class.__module__.replace("configuration_", "modeling_"))
        _check_values(config)
        settings = {key: deepcopy(value) for key, value in config.items() if key != "quantization_config"}
        try:
            with bounded("Reading config.json"):
                self.config = config_class.from_dict(settings)
            self.config._attn_implementation = attention.register()
            self._tensor_names = set(self.empty_block(0).state_dict())
            self._rotary = self._class("RotaryEmbedding")(self.config)
        except DamagedCheckpoint:
            raise
        except Exception as error:  # transformers has no one error type for a config that it refuses.
            reason = " ".join(str(error).split())[:300]
            raise DamagedCheckpoint(f"transformers refuses config.json: {reason}") from error
        self.num_layers: int = self.config.num_hidden_layers
        self.hidden_size: int = self.config.hidden_size
        self.heads: int = self.config.num_attention_heads
        self.kv_heads: int = self.config.num_key_value_heads
        self.head_dim: int = getattr(self.config, "head_dim", None) or self.hidden_size // self.heads
        self.vocabulary: int = self.config.vocab_size
        self.context: int = self.config.max_position_embeddings
        if self.heads % self.kv_heads:
            raise DamagedCheckpoint(f"config.json: {self.heads} heads cannot share {self.kv_heads} KV heads.")
        if getattr(self.config, "use_bidirectional_attention", False):
            raise BadInput("The model's attention is bidirectional. Only models that write text are supported.")
        experts = self.family.experts
        self.expert_count: int = getattr(self.config, experts.count_key) if experts else 0
        if self.expert_count * self.num_layers > MAX_EXPERTS_IN_ALL:
            raise DamagedCheckpoint(f"config.json: there are more than {MAX_EXPERTS_IN_ALL:,} experts in all.")
        if experts and not 0 < (chosen := self.config.num_experts_per_tok) <= self.expert_count:
            raise DamagedCheckpoint(f"config.json: a token cannot choose {chosen} of {self.expert_count} experts.")

    def _class(self, role: str) -> Any:
        return getattr(self._modeling, self.family.class_prefix + role)

    @property
    def stored_dtype(self) -> str | None:
        """The dtype that engines pick by default."""
        return self.stored_config.get("dtype") or self.stored_config.get("torch_dtype")

    def config_naming(self, dtypes: list[str]) -> dict[str, Any]:
        """The stored config, with its dtype changed to one of `dtypes` if it is not among them."""
        names = sorted(CONFIG_DTYPES[dtype] for dtype in dtypes)
        # Older in_projs know only the second key.
        change = {} if self.stored_dtype in names else {"dtype": names[0], "torch_dtype": names[0]}
        return {**self.stored_config, **change}

    def empty_block(self, index: int) -> nn.Module:
        with torch.device("meta"):
            return self._class("DecoderLayer")(self.config, index).eval()

    def empty_final_norm(self) -> nn.Module:
        with torch.device("meta"):
            return self._class("RMSNorm")(self.hidden_size, eps=self.config.rms_norm_eps)

    def block_name(self, index: int) -> str:
        return f"{self.family.blocks}.{index}"

    def rotation_kind(self, index: int) -> str | None:
        """Names the block's RoPE, where blocks differ in it."""
        return self.config.layer_types[index] if hasattr(self._rotary, "layer_types") else None

    def rotation(self, positions: Tensor, kind: str | None, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        # LongRoPE picks its frequencies by the batch's last position. vLLM picks them once, by the context.
        reaching = torch.cat([positions, positions.new_tensor([self.context - 1])])[None]
        cos, sin = self._rotary(reaching.new_empty(0, dtype=dtype), reaching, *filter(None, [kind]))
        return cos[:, :-1], sin[:, :-1]

    @cached_property
    def _layouts(self) -> list[tuple[Sublayer, ...]]:
        family = self.family
        dense = (family.attention, family.mlp)
        if not family.experts:
            return [dense] * self.num_layers
        sparse = (family.attention, family.experts.branch(family.mlp, self.expert_count))
        mixers = (self.empty_block(index).get_submodule(family.mlp.mixer) for index in range(self.num_layers))
        return [sparse if hasattr(mixer, "experts") else dense for mixer in mixers]

    def branches(self, index: int) -> tuple[Sublayer, ...]:
        return self._layouts[index]

    def inner_width(self, unit: ProjectionGroup) -> int:
        return getattr(self.config, unit.width_key) if unit.width_key else self.heads * self.head_dim

    def reader_widths(self, unit: ProjectionGroup) -> list[int]:
        shared = self.inner_width(unit) if unit.width_key else self.kv_heads * self.head_dim
        return [self.inner_width(unit), *[shared] * (len(unit.in_projs) - 1)]

    def _unit_linears(self, branch: Sublayer, unit: ProjectionGroup) -> Iterator[LinearShape]:
        sizes = [
            *((self.hidden_size, outputs) for outputs in self.reader_widths(unit)),
            (self.inner_width(unit), self.hidden_size),
        ]
        for name, (inputs, outputs) in zip(unit.linears, sizes, strict=True):
            yield LinearShape(name, branch, unit, inputs, outputs, f"{name}.bias" in self._tensor_names)

    @cached_property
    def _linears(self) -> dict[Sublayer, list[LinearShape]]:
        return {
            branch: [linear for unit in branch.units for linear in self._unit_linears(branch, unit)]
            for branch in dict.fromkeys(branch for layout in self._layouts for branch in layout)
        }

    def block_linears(self, index: int) -> list[LinearShape]:
        """In the order in which they run."""
        return [linear for branch in self.branches(index) for linear in self._linears[branch]]

    @property
    def distinct_linears(self) -> list[LinearShape]:
        """Those of each kind of block, once."""
        return [linear for linears in self._linears.values() for linear in linears]

    @property
    def widest_input(self) -> int:
        return max(linear.inputs for linear in self.distinct_linears)

    @property
    def sparsity(self) -> float:
        """The tokens that pass a block for each that reaches a given expert."""
        return self.expert_count / self.config.num_experts_per_tok if self.expert_count else 1

    @cached_property
    def weight_count(self) -> int:
        """In the linears of all blocks."""
        return sum(linear.inputs * linear.outputs for _, linear in self.linears())

    def linears(self) -> Iterator[tuple[str, LinearShape]]:
        for index in range(self.num_layers):
            for linear in self.block_linears(index):
                yield f"{self.block_name(index)}.{linear.name}", linear

    def all_branches(self) -> Iterator[tuple[str, Sublayer]]:
        """Each with the name of its block."""
        return ((self.block_name(index), branch) for index in range(self.num_layers) for branch in self.branches(index))

    def routers(self) -> list[str]:
        return [f"{prefix}.{name}" for prefix, branch in self.all_branches() for name in branch.routers]

    def small_tensors(self) -> dict[str, tuple[int, ...]]:
        """The names and shapes of the blocks' norms, routers and biases, which are never quantized."""
        shapes: dict[str, tuple[int, ...]] = {}
        for prefix, branch in self.all_branches():
            for name in branch.norms:
                shapes[f"{prefix}.{name}.weight"] = (self.head_dim if name in branch.head_norms else self.hidden_size,)
            for name, outputs in zip(branch.routers, (self.expert_count, 1), strict=False):
                shapes[f"{prefix}.{name}.weight"] = (outputs, self.hidden_size)
        return shapes | {f"{name}.bias": (linear.outputs,) for name, linear in self.linears() if linear.has_bias}

    def outer_tensors(self) -> dict[str, tuple[int, ...]]:
        return {
            f"{self.family.embedding}.weight": (self.vocabulary, self.hidden_size),
            f"{self.family.final_norm}.weight": (self.hidden_size,),
            f"{self.family.head}.weight": (self.vocabulary, self.hidden_size),
        }
