"""A model's shape, from its config alone."""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from typing import Any

import torch
from torch import nn

from quantgate.errors import BadInput, DamagedCheckpoint
from quantgate.model import attention
from quantgate.model.families import FAMILIES, Branch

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
}


@dataclass(frozen=True)
class LinearShape:
    name: str  # Within its block.
    branch: Branch
    inputs: int
    outputs: int

    @property
    def is_writer(self) -> bool:
        return self.name == self.branch.writer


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
        self._modeling = import_module(f"transformers.models.{model_type}.modeling_{model_type}")
        for key, limit in SIZE_LIMITS.items():
            if (size := config.get(key)) is not None and not (type(size) is int and 0 < size <= limit):
                raise DamagedCheckpoint(f"config.json: {key} is {size!r:.40}, not a number from 1 to {limit:,}.")
        settings = {key: deepcopy(value) for key, value in config.items() if key != "quantization_config"}
        try:
            self.config = self._class("Config").from_dict(settings)
            self.config._attn_implementation = attention.register()
            self._template = self.empty_block(0)
            self.rotary = self._class("RotaryEmbedding")(self.config)
        except Exception as error:  # transformers has no one error type for a config that it refuses.
            reason = " ".join(str(error).split())[:300]
            raise DamagedCheckpoint(f"transformers refuses config.json: {reason}") from error
        self.depth: int = self.config.num_hidden_layers
        self.width: int = self.config.hidden_size
        self.heads: int = self.config.num_attention_heads
        self.kv_heads: int = self.config.num_key_value_heads
        self.head_dim: int = getattr(self.config, "head_dim", None) or self.width // self.heads
        self.vocabulary: int = self.config.vocab_size
        self.context: int = self.config.max_position_embeddings
        if self.heads % self.kv_heads:
            raise DamagedCheckpoint(f"config.json: {self.heads} heads cannot share {self.kv_heads} KV heads.")

    def _class(self, role: str) -> Any:
        return getattr(self._modeling, self.family.class_prefix + role)

    @property
    def stored_dtype(self) -> str | None:
        """The dtype that engines pick by default."""
        return self.stored_config.get("dtype") or self.stored_config.get("torch_dtype")

    def config_naming(self, dtypes: list[str]) -> dict[str, Any]:
        """The stored config, with its dtype changed to one of `dtypes` if it is not among them."""
        names = sorted(CONFIG_DTYPES[dtype] for dtype in dtypes)
        # Older readers know only the second key.
        change = {} if self.stored_dtype in names else {"dtype": names[0], "torch_dtype": names[0]}
        return {**self.stored_config, **change}

    def empty_block(self, index: int) -> nn.Module:
        with torch.device("meta"):
            return self._class("DecoderLayer")(self.config, index).eval()

    def empty_final_norm(self) -> nn.Module:
        with torch.device("meta"):
            return self._class("RMSNorm")(self.width, eps=self.config.rms_norm_eps)

    def block_name(self, index: int) -> str:
        return f"{self.family.blocks}.{index}"

    @cached_property
    def block_linears(self) -> list[LinearShape]:
        """In the order in which they run."""
        shapes = {name: tensor.shape for name, tensor in self._template.state_dict().items()}
        return [
            LinearShape(name, branch, shapes[f"{name}.weight"][1], shapes[f"{name}.weight"][0])
            for branch in self.family.branches
            for name in branch.linears
        ]

    @property
    def widest_input(self) -> int:
        return max(linear.inputs for linear in self.block_linears)

    @property
    def weight_count(self) -> int:
        """In the linears of all blocks."""
        return self.depth * sum(linear.inputs * linear.outputs for linear in self.block_linears)

    def linears(self) -> Iterator[tuple[str, LinearShape]]:
        for index in range(self.depth):
            for linear in self.block_linears:
                yield f"{self.block_name(index)}.{linear.name}", linear

    def block_tensors(self, index: int) -> dict[str, tuple[int, ...]]:
        """Names and shapes, as an unquantized model stores them."""
        state = self._template.state_dict()
        return {f"{self.block_name(index)}.{name}": tuple(tensor.shape) for name, tensor in state.items()}

    def outer_tensors(self) -> dict[str, tuple[int, ...]]:
        return {
            f"{self.family.embedding}.weight": (self.vocabulary, self.width),
            f"{self.family.final_norm}.weight": (self.width,),
            f"{self.family.head}.weight": (self.vocabulary, self.width),
        }
