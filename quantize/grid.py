"""Searches each group's scale and zero point, and rounds to them. Weights are [..., inputs, outputs] throughout."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from quantgate.checkpoint.numbers import Grid, QuantizedWeight, extent
from quantgate.checkpoint.packed import consecutive_groups
from quantgate.checkpoint.scheme import Scheme


def in_groups(weight: Tensor, scheme: Scheme) -> Tensor:
    """Reshape a weight to [..., groups, group size, outputs]."""
    return weight.unflatten(-2, (-1, scheme.group_length(weight.shape[-2])))


def covering_grid(groups: Tensor, scheme: Scheme, signed: bool = False) -> Grid:
    return scheme.numbers.fit(*extent(groups), 1.0, signed)


def candidate_grids(group: Tensor, scheme: Scheme, signed: bool, factors: Tensor) -> Grid:
    """Return a grid at each factor, as [..., factors, outputs], for one group of [..., group size, outputs]."""
    return scheme.numbers.fit(*extent(group), factors[:, None], signed)


def rounding_error(weight: Tensor, scheme: Scheme) -> Tensor:
    """Return the norm of the error that plain rounding leaves in each output's weights."""
    groups = in_groups(weight, scheme)
    return scheme.numbers.error(groups, covering_grid(groups, scheme)).flatten(-3, -2).norm(dim=-2, keepdim=True)


def search_grid(
    groups: Tensor, scheme: Scheme, weigh: Callable[[Tensor], Tensor], signed: bool, factors: Sequence[float]
) -> Grid:
    """Return, for each group and output, the grid whose rounding error `e` has the least `e · weigh(e)`."""
    low, high = extent(groups)
    best, least = scheme.numbers.fit(low, high, 1.0, signed), torch.full_like(low, torch.inf)
    for factor in factors:
        grid = scheme.numbers.fit(low, high, factor, signed)
        error = scheme.numbers.error(groups, grid)
        cost = weigh(error).mul_(error).sum(-2, keepdim=True)
        better = cost < least
        best = Grid(grid.scales.where(better, best.scales), grid.zeros.where(better, best.zeros))
        least = cost.where(better, least)
    return best


def round_to_grid(weight: Tensor, grid: Grid, scheme: Scheme) -> QuantizedWeight:
    codes = scheme.numbers.round(in_groups(weight, scheme), grid).flatten(-3, -2).to(torch.uint8)
    groups = consecutive_groups(weight.shape[-2], scheme.group_length(weight.shape[-2]), weight.device)
    return QuantizedWeight(codes, grid.scales[..., 0, :], grid.zeros[..., 0, :], groups.expand(weight.shape[:-1]))


def round_to_nearest(weight: Tensor, scheme: Scheme, signed: bool = False) -> QuantizedWeight:
    return round_to_grid(weight, covering_grid(in_groups(weight, scheme), scheme, signed), scheme)
