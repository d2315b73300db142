"""Translates between the tensors in a folder, however they are spelled, and those of transformers' text model."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from quantgate.checkpoint.formats import CACHE_SUFFIXES, PACKED_SUFFIXES
from quantgate.checkpoint.tensors import Header, TensorFiles
from quantgate.model.structure.skeleton import is_within, join, leaf_of, parent_of, stored_tensors_of
from quantgate.model.structure.spec import ModelSpec

MTP, UNUSED = "the MTP layers", "tensors that transformers skips"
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


class Untouched(NamedTuple):
    # The tower's path, `MTP` or `UNUSED`.
    part: str
    # What transformers would call the tensor.
    path: str


class Inventory:
    """Tells the text model's tensors from the others, and gives the former one spelling in `tensors`."""

    def __init__(self, spec: ModelSpec, tensors: TensorFiles) -> None:
        self._spec = spec
        self.untouched: dict[str, Untouched] = {}
        tensors.headers = parted_experts(spec, tensors.headers)
        names, known = spec.names, _known_tensors(spec)
        for name in list(tensors.headers):
            # A packed module's tensors are named as its weight would be, and an attention's as its output's.
            is_packed = leaf_of(name) in (*PACKED_SUFFIXES, *CACHE_SUFFIXES) and name not in known
            is_attentions = leaf_of(name) in CACHE_SUFFIXES and not parent_of(name).endswith("_proj")
            ending = ".o_proj.weight" if is_attentions else ".weight"
            weight = parent_of(name) + ending if is_packed else name
            if weight in known:
                continue
            path = names.loaded(weight)
            if (saved := names.saved(path)) in known:
                respelled = f"{saved.removesuffix(ending)}.{leaf_of(name)}" if is_packed else saved
                if respelled not in tensors:
                    tensors.rename(name, respelled)
            elif part := self._part(name, path):
                self.untouched[name] = Untouched(
                    part, f"{path.removesuffix(ending)}.{leaf_of(name)}" if is_packed else path
                )

    def _part(self, name: str, path: str) -> str | None:
        model = self._spec
        for module in (module for module in model.untouched_modules() if is_within(path, module)):
            return module if module in model.skeleton.towers else MTP
        if re.search(r"(^|\.)mtp[._]", name):
            return MTP
        return UNUSED if model.names.is_ignored(name) else None

    @property
    def parts(self) -> list[str]:
        return list(dict.fromkeys(tensor.part for tensor in self.untouched.values()))

    def _tower_modules(self) -> Iterator[tuple[str, nn.Module]]:
        skeleton = self._spec.skeleton
        for tower in skeleton.towers:
            yield from skeleton.model.get_submodule(tower).named_modules(prefix=tower)

    def missing_tower_modules(self) -> Iterator[str]:
        """Yield the modules of towers that have no tensor in the files."""
        model, present = self._spec, {parent_of(tensor.path) for tensor in self.untouched.values()}
        for path, module in self._tower_modules():
            stored = [join(path, name) for name in stored_tensors_of(module)]
            is_made_up = any(model.names.converter_of(name) or model.names.saved(name) in model.ties for name in stored)
            if stored and path not in present and not is_made_up:
                yield model.names.saved_module(path)

    def tower_linears(self) -> dict[str, bool]:
        """Return the towers' linears by name, each with whether it is packed."""
        packed = {
            parent_of(tensor.path) for tensor in self.untouched.values() if leaf_of(tensor.path) in PACKED_SUFFIXES
        }
        saved = self._spec.names.saved_module
        return {saved(path): path in packed for path, module in self._tower_modules() if isinstance(module, nn.Linear)}


def _known_tensors(spec: ModelSpec) -> set[str]:
    """Return the text model's unquantized tensors, with experts both stacked and apart."""
    known = set(spec.held_tensors())
    known.update(
        name for _, location in spec.outer_linears.values() for name in (location.weight, location.bias) if name
    )
    for prefix, layout in spec.blocks():
        locations = (
            location for linear in layout.linears.values() for location in (linear.location, linear.stacked) if location
        )
        known.update(f"{prefix}.{name}" for location in locations for name in (location.weight, location.bias) if name)
    return known


def as_served(spec: ModelSpec, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return tensors as the files are to hold them. An expert's must come together."""
    served, swapped = {}, _swapped_stacks(spec)
    for name, tensor in tensors.items():
        if apart := _joinable(spec, name, tensors):
            expert, projection, end = apart.groups()
            if projection == "down":
                served[f"{expert}w2_{end}"] = tensor
            elif projection == "gate":
                served[f"{expert}w13_{end}"] = torch.stack([tensor, tensors[f"{expert}up_proj.{end}"]], 1).flatten(0, 1)
        else:
            served[respelled(spec, name)] = tensor.mT if swapped.get(name) == tensor.shape else tensor
    return served


def unserved(spec: ModelSpec, headers: Mapping[str, Header]) -> Iterator[str]:
    """Yield the names of the stored tensors that `as_served` would have changed."""
    swapped = _swapped_stacks(spec)
    for name, header in headers.items():
        is_apart = _joinable(spec, header.key, headers)
        if is_apart or respelled(spec, header.key) != header.key or swapped.get(name) == header.shape:
            yield name


def parted_experts(spec: ModelSpec, headers: Mapping[str, Header]) -> dict[str, Header]:
    """Return headers that view joined experts as the linears that transformers has."""
    parted = dict(headers)
    for name, header in headers.items() if spec.config.model_type in JOINS_EXPERTS else ():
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


def respelled(spec: ModelSpec, name: str) -> str:
    for pattern, replacement in RESPELLINGS.get(spec.config.model_type, {}).items():
        name = re.sub(pattern, replacement, name)
    return name


def _joinable(spec: ModelSpec, name: str, names: Mapping[str, object]) -> re.Match[str] | None:
    """Match an expert's tensor that vLLM reads joined.

    Only symmetric integers in compressed-tensors have such names.
    """
    apart = _APART.fullmatch(name) if spec.config.model_type in JOINS_EXPERTS else None
    down = apart and f"{apart[1]}down_proj."
    return apart if f"{down}weight_shape" in names and f"{down}weight_zero_point" not in names else None


def _swapped_stacks(spec: ModelSpec) -> dict[str, tuple[int, ...]]:
    """Return transformers' shapes of the stacks that it reads either way round, and vLLM only the other way."""
    locations = (
        (prefix, layout.linears[name].stacked)
        for prefix, layout in spec.blocks()
        for experts in layout.experts
        for name in experts.linears[0]
        if experts.may_be_swapped
    )
    # In a square one, nothing would tell which way it is stored.
    return {f"{prefix}.{at.weight}": at.stored_shape for prefix, at in locations if at and at.shape[1] != at.shape[2]}
