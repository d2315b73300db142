"""Moves AWQ's factors between a branch's tensors, so that the branch computes what it did before."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from quantgate.calibrate.statistics import InputStatistics, token_power, token_weights
from quantgate.checkpoint.scheme import Scheme
from quantgate.model.families import Unit
from quantgate.quantize.awq import search_factors
from quantgate.quantize.branches import OpenBranch, Routing
from quantgate.quantize.streams import Streams

# A linear's input, and the weight of each token.
Batch = tuple[Tensor, Tensor | None]


@dataclass(frozen=True)
class Folder:
    opened: OpenBranch
    streams: Streams
    schemes: Mapping[str, Scheme]

    def fold(self, routing: Routing | None, norm_dtype: torch.dtype) -> None:
        opened, branch = self.opened, self.opened.branch
        if quantized := tuple(name for name in branch.readers if f"{opened.prefix}.{name}" in self.schemes):
            factors = self._search(quantized, ((opened.read(chunk.hidden), None) for _, chunk in self.streams.chunks()))
            offset = opened.decoder.architecture.family.norm_offset
            factors = _divide_norm(opened.norm.get_parameter("weight"), offset, factors, norm_dtype)
            for reader in (opened.linears[name] for name in (*branch.readers, *branch.routers)):
                reader.weight = reader.dense() * factors[:, None]
        for number, unit in enumerate(branch.units):
            if f"{opened.prefix}.{unit.writer}" in self.schemes:
                self._fold_inner(unit, ((x, None) for x in routing.inners(number)) if routing else self._inners())

    def _inners(self) -> Iterator[Batch]:
        opened = self.opened
        for _, chunk in self.streams.chunks():
            inner = opened.mix(opened.read(chunk.hidden), chunk)
            normed_next = opened.result(inner) if opened.post_norm else opened.write(chunk.hidden, inner)
            yield inner, token_weights(token_power(normed_next))

    def _search(self, names: tuple[str, ...], batches: Iterable[Batch], layout: tuple[int, ...] = (-1, 1, 1)) -> Tensor:
        """Inputs along the middle axis of `layout` get one factor."""
        module, weight, team = f"{self.opened.prefix}.{names[0]}", self.opened.joined(names), self.streams.team
        statistics, magnitude = InputStatistics(module, len(weight), weight.device), weight.new_zeros(len(weight))
        for x, weights in batches:
            statistics.add(x, token_weights=weights)
            magnitude += x.abs().sum(0) if weights is None else weights[:, 0] @ x.abs()
        self.opened.finite_peaks()
        by_channel = team.sum_(magnitude).view(layout)
        shared = by_channel.mean(1, keepdim=True).expand_as(by_channel).flatten()
        return search_factors(weight, statistics.finish(team)[0], shared, self.schemes[module], team)

    def _fold_inner(self, unit: Unit, batches: Iterable[Batch]) -> None:
        model = self.opened.decoder.architecture
        # Heads that share a KV head read the same channels of the carrier, so they share their factors.
        layout = (model.kv_heads, -1, model.head_dim) if self.opened.branch.kind == "attention" else (-1, 1, 1)
        factors = self._search((unit.writer,), batches, layout)
        writer, carrier = self.opened.linears[unit.writer], self.opened.linears[unit.carrier]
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
