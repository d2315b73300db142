"""Each group's scale and zero point, and rounding to them. Weights are [inputs, outputs] throughout."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from quantgate.checkpoint.packed import consecutive_groups
from quantgate.checkpoint.scheme import Scheme

SMALLEST_FP16 = 2.0**-24
SMALLEST_NORMAL_FP16 = 2.0**-14
# Multiples of the scale that just covers a group. Below 1 they clip its largest weights.
SCALE_FACTORS = {"full": tuple(0.76 + 0.02 * step for step in range(20)), "fast": (0.84, 0.9, 0.96, 1.02)}
# A solver holds several copies of the weights that it works on.
SLAB_WEIGHTS = 1 << 27


class Grid(NamedTuple):
    scales: Tensor  # [groups, 1, outputs]
    zeros: Tensor

    def codes(self, groups: Tensor, scheme: Scheme) -> Tensor:
        return (groups / self.scales).round_().add_(self.zeros).clamp_(0, scheme.top_code)

    def error(self, groups: Tensor, scheme: Scheme) -> Tensor:
        return self.codes(groups, scheme).sub_(self.zeros).mul_(self.scales).sub_(groups)


class Solution(NamedTuple):
    codes: Tensor  # uint8 [inputs, outputs]
    scales: Tensor  # [groups, outputs]
    zeros: Tensor  # [groups, outputs]
    groups: Tensor  # [inputs]

    def values(self) -> Tensor:
        return (self.codes - self.zeros[self.groups]).mul_(self.scales[self.groups])

    def outputs(self, part: slice) -> "Solution":
        return Solution(self.codes[:, part], self.scales[:, part], self.zeros[:, part], self.groups)


def exact_in_16_bits(scales: Tensor) -> Tensor:
    """Round up to a positive value that fp16 and bf16 both hold, so both serve the same scale.

    That is 8 significant bits, on multiples of fp16's smallest number. Rounding up clips nothing.
    """
    eight_bits = ((scales.contiguous().view(torch.int32) + 0xFFFF) & -0x10000).view(torch.float32)
    on_fp16_grid = (eight_bits / SMALLEST_FP16).ceil() * SMALLEST_FP16
    return torch.where(scales > 0, on_fp16_grid, SMALLEST_NORMAL_FP16)


def slabs(weight: Tensor) -> list[slice]:
    """Runs of outputs."""
    step = max(1, SLAB_WEIGHTS // len(weight))
    return [slice(start, start + step) for start in range(0, weight.shape[1], step)]


def in_groups(weight: Tensor, scheme: Scheme) -> Tensor:
    """[inputs, ...] to [groups, group size, ...]."""
    return weight.unflatten(0, (-1, scheme.group_length(len(weight))))


def _grid(low: Tensor, high: Tensor, scheme: Scheme, factor: Tensor | float, signed: bool) -> Grid:
    if not scheme.sym:
        scales = exact_in_16_bits((high - low) * (factor / scheme.top_code))
        zeros = (scheme.top_code - (high + low) / scales) / 2
        return Grid(scales, zeros.round().clamp(0, scheme.top_code))
    scales = exact_in_16_bits(torch.maximum(-low, high) * (2 * factor / scheme.top_code))
    # Codes reach one step further below the zero point than above it. A negative scale turns that round.
    return Grid(scales.where(-low >= high, -scales) if signed else scales, torch.full_like(scales, scheme.middle_code))


def _extent(groups: Tensor) -> tuple[Tensor, Tensor]:
    return groups.amin(1, keepdim=True).clamp(max=0), groups.amax(1, keepdim=True).clamp(min=0)


def covering_grid(groups: Tensor, scheme: Scheme, signed: bool = False) -> Grid:
    return _grid(*_extent(groups), scheme, 1.0, signed)


def candidate_grids(group: Tensor, scheme: Scheme, signed: bool, factors: Tensor) -> Grid:
    """For one group, [group size, outputs], the grids at each factor, as [factors, outputs]."""
    low, high = _extent(group[None])
    return _grid(low[0], high[0], scheme, factors[:, None], signed)


def rounding_error(weight: Tensor, scheme: Scheme) -> Tensor:
    """The norm of the error that plain rounding leaves in each output's weights."""
    groups = in_groups(weight, scheme)
    return covering_grid(groups, scheme).error(groups, scheme).flatten(0, 1).norm(dim=0)


def search_grid(groups: Tensor, scheme: Scheme, weigh: Callable[[Tensor], Tensor], signed: bool) -> Grid:
    """For each group and output, the grid whose rounding error `e` has the least `e · weigh(e)`."""
    low, high = _extent(groups)
    best, least = _grid(low, high, scheme, 1.0, signed), torch.full_like(low, torch.inf)
    for factor in SCALE_FACTORS["full"]:
        grid = _grid(low, high, scheme, factor, signed)
        error = grid.error(groups, scheme)
        cost = weigh(error).mul_(error).sum(1, keepdim=True)
        better = cost < least
        best = Grid(grid.scales.where(better, best.scales), grid.zeros.where(better, best.zeros))
        least = cost.where(better, least)
    return best


def round_to_grid(weight: Tensor, grid: Grid, scheme: Scheme) -> Solution:
    codes = grid.codes(in_groups(weight, scheme), scheme).flatten(0, 1).to(torch.uint8)
    groups = consecutive_groups(len(weight), scheme.group_length(len(weight)), weight.device)
    return Solution(codes, grid.scales[:, 0], grid.zeros[:, 0], groups)


def round_to_nearest(weight: Tensor, scheme: Scheme, signed: bool = False) -> Solution:
    return round_to_grid(weight, covering_grid(in_groups(weight, scheme), scheme, signed), scheme)
