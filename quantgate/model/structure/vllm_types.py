"""Reads the table of what vLLM makes of each model type, which `make vllm-table` writes from vLLM's own loader."""

import json
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

TABLE = Path(__file__).with_name("vllm_types.json")
# In the table's names, a star stands for the number of a block or of an expert.
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.|$)")


@dataclass(frozen=True, kw_only=True)
class Layer:
    """Describes the layer of vLLM's that takes one of the files' linears."""

    # The name that it is looked up by in a quantization config.
    name: str
    # What ranks divide among them: its "inputs", its "outputs", or nothing.
    split: str | None = None
    # Whether it can be quantized at all, and the values of `quant_method` under which it is not.
    packs: bool = True
    not_in: tuple[str, ...] = ()
    # Whether a config's target `Linear` takes it, which goes by the name of its class.
    is_linear: bool = True
    # Whether a target can name it. Some models build their embedding without telling it its name.
    is_named: bool = True
    # If it joins several linears: its names for them, and for this one. Experts' are those of the first.
    members: tuple[str, ...] = ()
    member: str = ""
    # Whether a block with no other member gives this one a layer of its own.
    may_be_alone: bool = False
    # What goes wrong if it is packed, by `layout_name`.
    refusals: Mapping[str, str] = field(default_factory=dict)

    def packs_in(self, method: str) -> bool:
        return self.packs and method not in self.not_in

    @property
    def is_experts(self) -> bool:
        return self.split == "experts"

    @property
    def member_names(self) -> list[str]:
        parent = f"{self.name}.0" if self.is_experts else self.name.rpartition(".")[0]
        return [f"{parent}.{member}" for member in self.members]

    @property
    def unfused_name(self) -> str:
        return self.member_names[self.members.index(self.member)] if self.member else self.name


@dataclass(frozen=True, kw_only=True)
class VllmType:
    # What config.json must name in `architectures` for all this to hold.
    architecture: str
    # Why vLLM does not load even the unquantized model.
    refusal: str | None = None
    refused_dtypes: tuple[str, ...] = ()
    # Whether it needs a vision tower's heads to divide among the ranks. Else each rank then gets the whole tower.
    splits_tower_heads: bool = False
    # What it does, in turn, to the names in a quantization config.
    renamings: tuple[Mapping[str, Any], ...] = ()
    layers: Mapping[str, Layer] = field(default_factory=dict)

    def layer_of(self, module: str) -> Layer | None:
        if not (layer := self.layers.get(module) or self.layers.get(starred(module))):
            return None
        numbers = iter(_NUMBER.findall(module))
        return replace(layer, name=re.sub(r"\*", lambda _: next(numbers), layer.name))


class Table(NamedTuple):
    version: str
    # By the `model_type` of config.json.
    types: dict[str, VllmType]


def starred(name: str) -> str:
    return _NUMBER.sub("*", name)


def read_type(entry: Mapping[str, Any]) -> VllmType:
    def tuples(fields: Mapping[str, Any]) -> dict[str, Any]:
        return {key: tuple(value) if isinstance(value, list) else value for key, value in fields.items()}

    layers = {name: Layer(**tuples(fields)) for name, fields in entry.get("layers", {}).items()}
    return replace(VllmType(**tuples(entry)), layers=layers)


@cache
def vllm_table() -> Table:
    content = json.loads(TABLE.read_bytes())
    return Table(content["vllm"], {model_type: read_type(entry) for model_type, entry in content["types"].items()})


def fused_leaf(model_type: str, module: str) -> str | None:
    """Return the last part of the name of the layer that engines join a linear into, if they do."""
    known = vllm_table().types.get(model_type)
    if layer := known and known.layer_of(module):
        return layer.name.rpartition(".")[2] if layer.member else None
    return _usual_fusions().get(module.rpartition(".")[2])


@cache
def _usual_fusions() -> dict[str, str]:
    """Most types call their linears alike, so those that the table lacks are taken to be joined as its own are."""
    layers = (item for known in vllm_table().types.values() for item in known.layers.items())
    fusions = Counter(
        (module.rpartition(".")[2], layer.name.rpartition(".")[2])
        for module, layer in layers
        if layer.member and not layer.is_experts
    )
    return dict(fusion for fusion, _ in reversed(fusions.most_common()))
