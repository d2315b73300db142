"""The few tensors that vLLM reads under another name, or in another form, than transformers saves them in."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from quantgate.checkpoint.tensors import Header
from quantgate.model.architecture import Architecture

# By `model_type`, patterns and their replacements. The new names are the publishers', which transformers reads too.
RESPELLINGS = {
    "gemma3": {r"^vision_tower\.(?!vision_model\.)": "vision_tower.vision_model."},
    "kimi_k25": {
        r"^language_model\.model\.blocks\.": "language_model.model.layers.",
        r"^model\.(?=mm_projector)": "",
        r"^vision_tower\.encoder\.(?=patch_embed)": "vision_tower.",
    },
    "deepseek_v4": {r"^(model\.)?hc_head\.hc_": "hc_head_", r"\.attn\.norm\.": ".attn.kv_norm."},
}
# vLLM reads gpt-oss's packed experts only under its own names, and with the rows of gate and up in turn.
JOINS_EXPERTS = ("gpt_oss",)
_JOINED_ENDS = "weight_packed|weight_scale|bias"
_APART = re.compile(rf"(.*\.experts\.\d+\.)(gate|up|down)_proj\.({_JOINED_ENDS})")
_JOINED = re.compile(rf"(.*\.experts\.\d+\.)(w13|w2)_({_JOINED_ENDS})")


def as_served(architecture: Architecture, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return tensors as the files are to hold them. An expert's must come together."""
    served, swapped = {}, _swapped_stacks(architecture)
    for name, tensor in tensors.items():
        if apart := _joinable(architecture, name, tensors):
            expert, projection, end = apart.groups()
            if projection == "down":
                served[f"{expert}w2_{end}"] = tensor
            elif projection == "gate":
                served[f"{expert}w13_{end}"] = torch.stack([tensor, tensors[f"{expert}up_proj.{end}"]], 1).flatten(0, 1)
        else:
            served[respelled(architecture, name)] = tensor.mT if swapped.get(name) == tensor.shape else tensor
    return served


def unserved(architecture: Architecture, headers: Mapping[str, Header]) -> Iterator[str]:
    """Yield the names of the stored tensors that `as_served` would have changed."""
    swapped = _swapped_stacks(architecture)
    for name, header in headers.items():
        is_apart = _joinable(architecture, header.key, headers)
        if is_apart or respelled(architecture, header.key) != header.key or swapped.get(name) == header.shape:
            yield name


def parted_experts(architecture: Architecture, headers: Mapping[str, Header]) -> dict[str, Header]:
    """Return headers that view joined experts as the linears that transformers has."""
    parted = dict(headers)
    for name, header in headers.items() if architecture.config.model_type in JOINS_EXPERTS else ():
        if not (joined := _JOINED.fullmatch(name)) or not header.shape or header.shape[0] % 2:
            continue
        expert, projections, end = joined.groups()
        views = {f"{expert}down_proj.{end}": header}
        if projections == "w13":
            shape = (header.shape[0] // 2, *header.shape[1:])
            views = {
                f"{expert}{projection}.{end}": replace(header, shape=shape, every_other_row=first)
                for first, projection in enumerate(("gate_proj", "up_proj"))
            }
        if headers.keys().isdisjoint(views):
            del parted[name]
            parted.update(views)
    return parted


def respelled(architecture: Architecture, name: str) -> str:
    for pattern, replacement in RESPELLINGS.get(architecture.config.model_type, {}).items():
        name = re.sub(pattern, replacement, name)
    return name


def _joinable(architecture: Architecture, name: str, names: Mapping[str, object]) -> re.Match[str] | None:
    """Only symmetric integers in compressed-tensors have names there."""
    apart = _APART.fullmatch(name) if architecture.config.model_type in JOINS_EXPERTS else None
    down = apart and f"{apart[1]}down_proj."
    return apart if f"{down}weight_shape" in names and f"{down}weight_zero_point" not in names else None


def _swapped_stacks(architecture: Architecture) -> dict[str, tuple[int, ...]]:
    """Return transformers' shapes of the stacks that it reads either way round, and vLLM only the other way."""
    places = (
        (prefix, layout.linears[name].stacked)
        for prefix, layout in architecture.blocks()
        for experts in layout.experts
        for name in experts.linears[0]
        if experts.may_be_swapped
    )
    # In a square one, nothing would tell which way it is stored.
    return {f"{prefix}.{at.weight}": at.stored_shape for prefix, at in places if at and at.shape[1] != at.shape[2]}
