"""Moves AWQ's factors between a branch's tensors, so that the branch computes what it did before."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from quantgate.calibrate.statistics import InputStatistics, token_power, token_weights
from quantgate.checkpoint.scheme import Scheme
from quantgate.model.families import ProjectionGroup
from quantgate.quantize.activations import Activations
from quantgate.quantize.awq import search_factors
from quantgate.quantize.sublayers import OpenSublayer, Routing

# A linear's input, and the weight of each token.
WeightedInput = tuple[Tensor, Tensor | None]


@dataclass(frozen=True)
class AwqSmoother:
    opened: OpenSublayer
    streams: Activations
    schemes: Mapping[str, Scheme]

    def fold(self, routing: Routing | None, norm_dtype: torch.dtype) -> None:
        opened, branch = self.opened, self.opened.branch
        if quantized := tuple(name for name in branch.in_projs if f"{opened.prefix}.{name}" in self.schemes):
            factors = self._search(quantized, ((opened.read(chunk.hidden), None) for _, chunk in self.streams.chunks()))
            offset = opened.decoder.architecture.family.norm_offset
            factors = _divide_norm(opened.norm.get_parameter("weight"), offset, factors, norm_dtype)
            for reader in (opened.linears[name] for name in (*branch.in_projs, *branch.routers)):
                reader.weight = reader.dense() * factors[:, None]
        for number, unit in enumerate(branch.units):
            if f"{opened.prefix}.{unit.out_proj}" in self.schemes:
                self._fold_inner(unit, ((x, None) for x in routing.inners(number)) if routing else self._inners())

    def _inners(self) -> Iterator[WeightedInput]:
        opened = self.opened
        for _, chunk in self.streams.chunks():
            inner = opened.mix(opened.read(chunk.hidden), chunk)
            normed_next = opened.result(inner) if opened.post_norm else opened.write(chunk.hidden, inner)
            yield inner, token_weights(token_power(normed_next))

    def _search(
        self, names: tuple[str, ...], batches: Iterable[WeightedInput], layout: tuple[int, ...] = (-1, 1, 1)
    ) -> Tensor:
        """Inputs along the middle axis of `layout` get one factor."""
        module, weight, world = f"{self.opened.prefix}.{names[0]}", self.opened.joined(names), self.streams.world
        statistics, magnitude = InputStatistics(module, len(weight), weight.device), weight.new_zeros(len(weight))
        for x, weights in batches:
            statistics.add(x, token_weights=weights)
            magnitude += x.abs().sum(0) if weights is None else weights[:, 0] @ x.abs()
        self.opened.finite_peaks()
        by_channel = world.sum_(magnitude).view(layout)
        shared = by_channel.mean(1, keepdim=True).expand_as(by_channel).flatten()
        return search_factors(weight, statistics.finish(world)[0], shared, self.schemes[module], world)

    def _fold_inner(self, unit: ProjectionGroup, batches: Iterable[WeightedInput]) -> None:
        model = self.opened.decoder.architecture
        # Heads that share a KV head read the same channels of the carrier, so they share their factors.
        layout = (model.kv_heads, -1, model.head_dim) if self.opened.branch.kind == "attention" else (-1, 1, 1)
        factors = self._search((unit.out_proj,), batches, layout)
        writer, carrier = self.opened.linears[unit.out_proj], self.opened.linears[unit.smooth_layer]
        carried = factors.view(layout)[:, 0].flatten()
        writer.weight, carrier.weight = writer.dense() * factors[:, None], carrier.dense() / carried
        if carrier.bias is not None:
            carrier.bias = carrier.bias / carried


def _divide_norm(weight: Tensor, offset: float, factors: Tensor, dtype: torch.dtype) -> Tensor:
    """Divide in place, and return the factors that hold once the norm is stored in `dtype`."""
    gain = weight + offset
    stored = (gain / factors - offset).to(dtype).float()
    stored = stored.where(stored.isfinite() & (stored + offset != 0), weight)
    weight.copy_(stored)
    return (gain / (stored + offset)).where(gain != 0, factors)
