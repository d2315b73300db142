"""Sorts a folder's tensors into the text model's, under one spelling, and those that pass through untouched."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from quantgate.checkpoint.formats import CACHE_SUFFIXES, PACKED_SUFFIXES
from quantgate.checkpoint.tensors import TensorFiles
from quantgate.model.architecture import Architecture
from quantgate.model.served_tensors import parted_experts
from quantgate.model.skeleton import is_within, join, leaf_of, parent_of, stored_tensors_of

MTP, UNUSED = "the MTP layers", "tensors that transformers skips"


class Untouched(NamedTuple):
    # The tower's path, `MTP` or `UNUSED`.
    part: str
    # What transformers would call the tensor.
    path: str


class Inventory:
    """Making one renames the text model's tensors in `tensors`, where the files have an older or newer spelling."""

    def __init__(self, architecture: Architecture, tensors: TensorFiles) -> None:
        self._architecture = architecture
        self.untouched: dict[str, Untouched] = {}
        tensors.headers = parted_experts(architecture, tensors.headers)
        names, known = architecture.names, _known_tensors(architecture)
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
        model = self._architecture
        for module in (module for module in model.untouched_modules() if is_within(path, module)):
            return module if module in model.skeleton.towers else MTP
        if re.search(r"(^|\.)mtp[._]", name):
            return MTP
        return UNUSED if model.names.is_ignored(name) else None

    @property
    def parts(self) -> list[str]:
        return list(dict.fromkeys(tensor.part for tensor in self.untouched.values()))

    def _tower_modules(self) -> Iterator[tuple[str, nn.Module]]:
        skeleton = self._architecture.skeleton
        for tower in skeleton.towers:
            yield from skeleton.model.get_submodule(tower).named_modules(prefix=tower)

    def missing_tower_modules(self) -> Iterator[str]:
        """Only their presence is checked."""
        model, present = self._architecture, {parent_of(tensor.path) for tensor in self.untouched.values()}
        for path, module in self._tower_modules():
            stored = [join(path, name) for name in stored_tensors_of(module)]
            is_made_up = any(model.names.converter_of(name) or model.names.saved(name) in model.ties for name in stored)
            if stored and path not in present and not is_made_up:
                yield model.names.saved_module(path)

    def tower_linears(self) -> dict[str, bool]:
        """By name, whether each is packed."""
        packed = {
            parent_of(tensor.path) for tensor in self.untouched.values() if leaf_of(tensor.path) in PACKED_SUFFIXES
        }
        saved = self._architecture.names.saved_module
        return {saved(path): path in packed for path, module in self._tower_modules() if isinstance(module, nn.Linear)}


def _known_tensors(architecture: Architecture) -> set[str]:
    """The text model's unquantized tensors, with experts both stacked and apart."""
    known = set(architecture.held_tensors())
    known.update(
        name for _, place in architecture.outer_linears.values() for name in (place.weight, place.bias) if name
    )
    for prefix, layout in architecture.blocks():
        places = (place for linear in layout.linears.values() for place in (linear.place, linear.stacked) if place)
        known.update(f"{prefix}.{name}" for place in places for name in (place.weight, place.bias) if name)
    return known
