"""Moves AWQ's factors between a branch's tensors, so that the branch computes what it did before."""

from collections.abc import Mapping

import torch
from torch import Tensor

from quantgate.calibrate.statistics import InputStatistics, token_power, token_weights
from quantgate.checkpoint.scheme import Scheme
from quantgate.model.architecture import Architecture
from quantgate.quantize.awq import search_factors
from quantgate.quantize.streams import OpenBranch, Stream


def fold_awq_factors(
    opened: OpenBranch,
    streams: list[Stream],
    architecture: Architecture,
    schemes: Mapping[str, Scheme],
    norm_dtype: torch.dtype,
) -> None:
    branch = opened.branch
    outer = InputStatistics(f"{opened.prefix}.{branch.readers[0]}", architecture.width, opened.device)
    inner = InputStatistics(f"{opened.prefix}.{branch.writer}", opened.writer.weight.shape[0], opened.device)
    # The sums of each input's |x|.
    outer_magnitude, inner_magnitude = (torch.zeros(own.inputs, device=opened.device) for own in (outer, inner))
    for stream in streams:
        normed = opened.read(stream.chunk.hidden)
        mixed = opened.mix(normed, stream.chunk)
        weights = token_weights(token_power(opened.write(stream.chunk.hidden, mixed)[0]))
        outer.add(normed)
        inner.add(mixed, token_weights=weights)
        outer_magnitude += normed.abs().sum(0)
        inner_magnitude += weights[:, 0] @ mixed.abs()

    if scheme := schemes.get(outer.module):
        readers = [opened.linears[name] for name in branch.readers]
        joined = torch.cat([reader.dense() for reader in readers], dim=1)
        factors = search_factors(joined, outer.hessian(), outer_magnitude, scheme)
        factors = _divide_norm(opened.norm.get_parameter("weight"), factors, norm_dtype)
        for reader in readers:
            reader.weight = reader.dense() * factors[:, None]
    if scheme := schemes.get(inner.module):
        _fold_inner(opened, inner.hessian(), inner_magnitude, architecture, scheme)


def _fold_inner(
    opened: OpenBranch, hessian: Tensor, magnitude: Tensor, architecture: Architecture, scheme: Scheme
) -> None:
    branch = opened.branch
    # Heads that share a KV head read the same channels of the carrier, so they share their factors.
    heads = (architecture.kv_heads, -1, architecture.head_dim)
    layout = heads if branch.kind == "attention" else (-1, 1, 1)
    by_channel = magnitude.view(layout)
    shared = by_channel.mean(1, keepdim=True).expand_as(by_channel).flatten()
    factors = search_factors(opened.writer.dense(), hessian, shared, scheme)
    opened.writer.weight = opened.writer.dense() * factors[:, None]
    carrier, carried = opened.linears[branch.carrier], factors.view(layout)[:, 0].flatten()
    carrier.weight = carrier.dense() / carried
    if carrier.bias is not None:
        carrier.bias = carrier.bias / carried


def _divide_norm(weight: Tensor, factors: Tensor, dtype: torch.dtype) -> Tensor:
    """Divide in place, and return the factors that hold once the norm is stored in `dtype`."""
    stored = (weight / factors).to(dtype).float()
    stored = stored.where(stored.isfinite() & (stored != 0), weight)
    effective = (weight / stored).where(weight != 0, factors)
    weight.copy_(stored)
    return effective
