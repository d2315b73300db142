"""Where the files keep each linear: alone, joined with the other in_projs of its unit, or in a stack of experts."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from quantgate.checkpoint.formats import CODECS
from quantgate.checkpoint.packed import PackedWeight
from quantgate.checkpoint.scheme import Scheme
from quantgate.model.architecture import Architecture, LinearShape


class Place(NamedTuple):
    module: str
    # Of the stored weight: [outputs, inputs], after the number of experts if it is a stack.
    shape: tuple[int, ...]
    outputs: slice
    expert: tuple[int, ...] = ()

    @property
    def part(self) -> tuple[int | slice, ...]:
        """Of the linear's part, in an unquantized weight."""
        return (*self.expert, self.outputs)


def place_of(architecture: Architecture, name: str, linear: LinearShape, quantized: bool) -> Place:
    family, unit, prefix = architecture.family, linear.unit, name.removesuffix(linear.name)
    module, expert, stack = name, [], []
    if family.experts and family.experts.stacks and unit.expert is not None and not quantized:
        module = f"{prefix}{family.experts.prefix}.{family.experts.stacks[linear.is_writer]}"
        expert, stack = [unit.expert], [architecture.expert_count]
    elif family.stores_fused and not linear.is_writer:
        module = prefix + unit.fused
    sizes, turn = [linear.outputs], 0
    if module != name and not linear.is_writer:
        sizes, turn = architecture.reader_widths(unit), unit.in_projs.index(linear.name)
    start = sum(sizes[:turn])
    return Place(module, (*stack, sum(sizes), linear.inputs), slice(start, start + linear.outputs), tuple(expert))


def stored_tensors(
    architecture: Architecture,
    index: int,
    weights: Mapping[str, Tensor | PackedWeight],
    schemes: Mapping[str, Scheme],
    dtype: torch.dtype,
) -> dict[str, Tensor]:
    """The tensors that hold a block's linears, given by their names in the block as [inputs, outputs]."""
    members: dict[str, list[tuple[Place, Scheme | None, Tensor | PackedWeight]]] = {}
    for linear in architecture.block_linears(index):
        name = f"{architecture.block_name(index)}.{linear.name}"
        place = place_of(architecture, name, linear, name in schemes)
        members.setdefault(place.module, []).append((place, schemes.get(name), weights[linear.name]))
    tensors: dict[str, Tensor] = {}
    for module, own in members.items():
        place, scheme, _ = own[0]
        if scheme:
            joined = PackedWeight.side_by_side([part for *_, part in own if isinstance(part, PackedWeight)])
            encoded = CODECS[scheme.format].encode(joined, scheme, dtype)
        else:
            parts = [part.T.to(dtype) for *_, part in own if isinstance(part, Tensor)]
            encoded = {"weight": torch.cat(parts).view(place.shape)}
        tensors |= {f"{module}.{suffix}": tensor for suffix, tensor in encoded.items()}
    return tensors
