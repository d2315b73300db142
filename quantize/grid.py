"""Each group's scale and zero point, and rounding to them. Weights are [..., inputs, outputs] throughout."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from quantgate.checkpoint.packed import consecutive_groups
from quantgate.checkpoint.scheme import NVFP4, Scheme
from quantgate.kernels.minifloats import E4M3, power_of_two_below

SMALLEST_FP16 = 2.0**-24
SMALLEST_NORMAL_FP16 = 2.0**-14
LEAST_FLOAT_SCALE = 2.0**-60
# Multiples of the scale that just covers a group. Below 1 they clip its largest weights.
SCALE_FACTORS = {"full": tuple(0.76 + 0.02 * step for step in range(20)), "fast": (0.84, 0.9, 0.96, 1.02)}
# FP4's steps are finer below 4 than up to 6, so a scale half as large again is often better. These meet each of E4M3's.
FP4_FACTORS = {"full": tuple(0.8 * 2 ** (step / 12) for step in range(14)), "fast": (0.9, 1.0, 1.1, 1.5)}
# FP8 gains nothing by clipping, and only luck by another scale.
FP8_FACTORS = {"full": (1.0, 1.03, 1.06, 1.1, 1.2, 1.4), "fast": (1.0,)}
# A solver holds several copies of the weights that it works on.
SLAB_WEIGHTS = 1 << 27


class Grid(NamedTuple):
    scales: Tensor  # [..., groups, 1, outputs]
    zeros: Tensor

    def codes(self, groups: Tensor, scheme: Scheme) -> Tensor:
        if scheme.floats:
            return scheme.floats.encode(groups / self.scales)
        return (groups / self.scales).round_().add_(self.zeros).clamp_(0, scheme.top_code)

    def error(self, groups: Tensor, scheme: Scheme) -> Tensor:
        levels = (
            scheme.floats.round(groups / self.scales) if scheme.floats else self.codes(groups, scheme).sub_(self.zeros)
        )
        return levels.mul_(self.scales).sub_(groups)


def levels_of(codes: Tensor, zeros: Tensor, scheme: Scheme) -> Tensor:
    """What the scales multiply."""
    return scheme.floats.decode(codes) if scheme.floats else codes - zeros


def scale_factors(scheme: Scheme, effort: str) -> tuple[float, ...]:
    if scheme.block_outputs > 1:
        return (1.0,)
    return (SCALE_FACTORS if not scheme.floats else FP4_FACTORS if scheme.bits == 4 else FP8_FACTORS)[effort]


class QuantizedWeight(NamedTuple):
    """Of one weight, or with a first axis more of a stack of them."""

    codes: Tensor  # uint8 [inputs, outputs]
    scales: Tensor  # [groups, outputs]
    zeros: Tensor  # [groups, outputs]
    groups: Tensor  # [inputs]

    def members(self) -> list["QuantizedWeight"]:
        return list(map(QuantizedWeight, *self))

    def values(self, scheme: Scheme) -> Tensor:
        return levels_of(self.codes, self.zeros[self.groups], scheme).mul_(self.scales[self.groups])

    def outputs(self, part: slice) -> "QuantizedWeight":
        return QuantizedWeight(self.codes[:, part], self.scales[:, part], self.zeros[:, part], self.groups)


def exact_in_16_bits(scales: Tensor) -> Tensor:
    """Round up to a positive value that fp16 and bf16 both hold, so both serve the same scale.

    That is 8 significant bits, on multiples of fp16's smallest number. Rounding up clips nothing.
    """
    eight_bits = ((scales.contiguous().view(torch.int32) + 0xFFFF) & -0x10000).view(torch.float32)
    on_fp16_grid = (eight_bits / SMALLEST_FP16).ceil() * SMALLEST_FP16
    return torch.where(scales > 0, on_fp16_grid, SMALLEST_NORMAL_FP16)


def slabs(weight: Tensor) -> list[slice]:
    """Runs of outputs."""
    step = max(1, SLAB_WEIGHTS // weight.shape[-2])
    return [slice(start, start + step) for start in range(0, weight.shape[-1], step)]


def in_groups(weight: Tensor, scheme: Scheme) -> Tensor:
    """To [..., groups, group size, outputs]."""
    return weight.unflatten(-2, (-1, scheme.group_length(weight.shape[-2])))


def _float_scales(wanted: Tensor, scheme: Scheme) -> Tensor:
    """Each output's own. What outputs share is a power of two, which `shared_scales.py` then finds at no loss."""
    power = power_of_two_below(wanted.clamp(min=LEAST_FLOAT_SCALE))
    if scheme.number == NVFP4:
        return E4M3.round((wanted / power).clamp(min=1)) * power
    return 2 * power if scheme.block_outputs > 1 else exact_in_16_bits(wanted)


def _grid(low: Tensor, high: Tensor, scheme: Scheme, factor: Tensor | float, signed: bool) -> Grid:
    if scheme.floats:
        scales = _float_scales(torch.maximum(-low, high) * (factor / scheme.floats.largest), scheme)
        return Grid(scales, torch.zeros_like(scales))
    if not scheme.sym:
        scales = exact_in_16_bits((high - low) * (factor / scheme.top_code))
        zeros = (scheme.top_code - (high + low) / scales) / 2
        return Grid(scales, zeros.round().clamp(0, scheme.top_code))
    scales = exact_in_16_bits(torch.maximum(-low, high) * (2 * factor / scheme.top_code))
    # Codes reach one step further below the zero point than above it. A negative scale turns that round.
    return Grid(
        scales.where(-low >= high, -scales) if signed and scheme.is_packed_int else scales,
        torch.full_like(scales, scheme.middle_code),
    )


def _extent(groups: Tensor) -> tuple[Tensor, Tensor]:
    return groups.amin(-2, keepdim=True).clamp(max=0), groups.amax(-2, keepdim=True).clamp(min=0)


def covering_grid(groups: Tensor, scheme: Scheme, signed: bool = False) -> Grid:
    return _grid(*_extent(groups), scheme, 1.0, signed)


def candidate_grids(group: Tensor, scheme: Scheme, signed: bool, factors: Tensor) -> Grid:
    """For one group, [..., group size, outputs], the grids at each factor, as [..., factors, outputs]."""
    return _grid(*_extent(group), scheme, factors[:, None], signed)


def rounding_error(weight: Tensor, scheme: Scheme) -> Tensor:
    """The norm of the error that plain rounding leaves in each output's weights."""
    groups = in_groups(weight, scheme)
    return covering_grid(groups, scheme).error(groups, scheme).flatten(-3, -2).norm(dim=-2, keepdim=True)


def search_grid(
    groups: Tensor, scheme: Scheme, weigh: Callable[[Tensor], Tensor], signed: bool, factors: Sequence[float]
) -> Grid:
    """For each group and output, the grid whose rounding error `e` has the least `e · weigh(e)`."""
    low, high = _extent(groups)
    best, least = _grid(low, high, scheme, 1.0, signed), torch.full_like(low, torch.inf)
    for factor in factors:
        grid = _grid(low, high, scheme, factor, signed)
        error = grid.error(groups, scheme)
        cost = weigh(error).mul_(error).sum(-2, keepdim=True)
        better = cost < least
        best = Grid(grid.scales.where(better, best.scales), grid.zeros.where(better, best.zeros))
        least = cost.where(better, least)
    return best


def round_to_grid(weight: Tensor, grid: Grid, scheme: Scheme) -> QuantizedWeight:
    codes = grid.codes(in_groups(weight, scheme), scheme).flatten(-3, -2).to(torch.uint8)
    groups = consecutive_groups(weight.shape[-2], scheme.group_length(weight.shape[-2]), weight.device)
    return QuantizedWeight(codes, grid.scales[..., 0, :], grid.zeros[..., 0, :], groups.expand(weight.shape[:-1]))


def round_to_nearest(weight: Tensor, scheme: Scheme, signed: bool = False) -> QuantizedWeight:
    return round_to_grid(weight, covering_grid(in_groups(weight, scheme), scheme, signed), scheme)
