"""Defines the numbers that codes stand for, whichever container holds them.

Weights are [..., inputs, outputs] throughout.

The solver gives each output scales of its own, so that outputs stay independent. Where a format makes outputs share a
scale, that is a power of two, which only shifts exponents. So nothing is rounded again but values that fall below the
format's normal range.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from quantgate.checkpoint.packed import PackedWeight
from quantgate.checkpoint.scheme import FP8, INT, MXFP4, MXFP8, NVFP4, PER_TENSOR, Scheme
from quantgate.kernels.minifloats import E2M1, E4M3, power_of_two_below

SMALLEST_FP16 = 2.0**-24
SMALLEST_NORMAL_FP16 = 2.0**-14
LEAST_FLOAT_SCALE = 2.0**-60
# Multiples of the scale that just covers a group. Below 1 they clip its largest weights.
SCALE_FACTORS, FAST_SCALE_FACTORS = tuple(0.76 + 0.02 * step for step in range(20)), (0.84, 0.9, 0.96, 1.02)
# By bits, how many times as far the factors reach down from the largest. With fewer bits, more clipping pays.
FACTOR_SPREADS = {2: 1.8, 3: 1.35, 5: 0.75, 6: 0.6, 7: 0.5}
# FP4's steps are finer below 4 than up to 6, so a scale half as large again is often better. These meet each of E4M3's.
FP4_FACTORS, FAST_FP4_FACTORS = tuple(0.8 * 2 ** (step / 12) for step in range(14)), (0.9, 1.0, 1.1, 1.5)
# FP8 gains nothing by clipping, and only luck by another scale.
FP8_FACTORS = (1.0, 1.03, 1.06, 1.1, 1.2, 1.4)
# A solver holds several copies of the weights that it works on.
SLAB_WEIGHTS = 1 << 27
# NVFP4's global scale, for a weight that is all zero.
MOST_GLOBAL_SCALE = 2.0**40
TINY = 1e-30


class Grid(NamedTuple):
    """Holds each group's scale and zero point, as [..., groups, 1, outputs]."""

    scales: Tensor
    zeros: Tensor


class QuantizedWeight(NamedTuple):
    """Holds a weight that is rounded but not yet packed. With a first axis more, it is a batch of them."""

    codes: Tensor  # uint8 [inputs, outputs]
    scales: Tensor  # [groups, outputs]
    zeros: Tensor  # [groups, outputs]
    groups: Tensor  # [inputs]
    # NVFP4's. The scales above are already divided by it.
    global_scale: Tensor | None = None

    @classmethod
    def side_by_side(cls, parts: list["QuantizedWeight"]) -> "QuantizedWeight":
        """Join the outputs of weights whose inputs are grouped alike."""
        fields = zip(*((part.codes, part.scales, part.zeros) for part in parts), strict=True)
        codes, scales, zeros = (torch.cat(field, dim=-1) for field in fields)
        return parts[0]._replace(codes=codes, scales=scales, zeros=zeros)

    def members(self) -> list["QuantizedWeight"]:
        return list(map(QuantizedWeight, self.codes, self.scales, self.zeros, self.groups))

    def outputs(self, part: slice) -> "QuantizedWeight":
        return self._replace(codes=self.codes[:, part], scales=self.scales[:, part], zeros=self.zeros[:, part])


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


@dataclass(frozen=True)
class NumberFormat(ABC):
    """Says how one scheme's weights are scaled, rounded and packed. `Scheme.numbers` gives it."""

    scheme: Scheme

    @abstractmethod
    def scale_factors(self, effort: str) -> tuple[float, ...]:
        """Return the multiples of the scale that just covers a group which are worth trying."""

    @abstractmethod
    def fit(self, low: Tensor, high: Tensor, factor: Tensor | float, signed: bool) -> Grid:
        """Return the grid that reaches `factor` times from each group's least weight to its greatest."""

    @abstractmethod
    def round(self, groups: Tensor, grid: Grid) -> Tensor:
        """Return the code that is nearest to each weight."""

    @abstractmethod
    def levels(self, codes: Tensor, zeros: Tensor) -> Tensor:
        """Return what the scales multiply."""

    @abstractmethod
    def error(self, groups: Tensor, grid: Grid) -> Tensor:
        """Return what rounding adds to each weight."""

    @abstractmethod
    def expected_steps(self, groups: Tensor) -> Tensor:
        """Return the distance between neighbouring values around each weight, from which its error is expected."""

    def share_scales(self, weight: QuantizedWeight, tensors: list[slice]) -> QuantizedWeight:
        """Make outputs share scales where the format says so. `tensors` has the outputs that are stored together."""
        return weight

    def values(self, weight: QuantizedWeight) -> Tensor:
        return self.levels(weight.codes, weight.zeros[weight.groups]).mul_(weight.scales[weight.groups])

    def pack(self, weight: QuantizedWeight) -> PackedWeight:
        codes, scales, zeros, groups, global_scale = weight
        scales = scales if global_scale is None else scales * global_scale
        packed = PackedWeight.from_codes(codes, scales, zeros, groups, self.scheme.bits)
        return replace(packed, floats=self.scheme.floats, global_scale=global_scale)


class Integers(NumberFormat):
    def scale_factors(self, effort: str) -> tuple[float, ...]:
        factors, top = FAST_SCALE_FACTORS if effort == "fast" else SCALE_FACTORS, SCALE_FACTORS[-1]
        spread = FACTOR_SPREADS.get(self.scheme.bits)
        return tuple(top - spread * (top - factor) for factor in factors) if spread else factors

    def fit(self, low: Tensor, high: Tensor, factor: Tensor | float, signed: bool) -> Grid:
        scheme, top_code = self.scheme, self.scheme.top_code
        if not scheme.sym:
            scales = exact_in_16_bits((high - low) * (factor / top_code))
            return Grid(scales, ((top_code - (high + low) / scales) / 2).round().clamp(0, top_code))
        scales = exact_in_16_bits(torch.maximum(-low, high) * (2 * factor / top_code))
        # Codes reach one step further below the zero point than above it. A negative scale turns that round.
        turned = scales.where(-low >= high, -scales) if signed and not scheme.activations else scales
        return Grid(turned, torch.full_like(scales, scheme.middle_code))

    def round(self, groups: Tensor, grid: Grid) -> Tensor:
        return (groups / grid.scales).round_().add_(grid.zeros).clamp_(0, self.scheme.top_code)

    def levels(self, codes: Tensor, zeros: Tensor) -> Tensor:
        return codes - zeros

    def error(self, groups: Tensor, grid: Grid) -> Tensor:
        return self.round(groups, grid).sub_(grid.zeros).mul_(grid.scales).sub_(groups)

    def expected_steps(self, groups: Tensor) -> Tensor:
        if self.scheme.block_outputs == PER_TENSOR:
            groups = groups.abs().amax().expand_as(groups)
        low, high = extent(groups)
        span = 2 * torch.maximum(-low, high) if self.scheme.sym else high - low
        return (span / self.scheme.top_code).expand_as(groups)


class Floats(NumberFormat):
    """Describes FP8, with a scale for each output or block of outputs. It is also the base of the FP4 formats."""

    floats = E4M3
    # How much larger the scale is on average than the one that would just do.
    slack = 1.0

    def scale_factors(self, effort: str) -> tuple[float, ...]:
        return (1.0,) if self.scheme.block_outputs > 1 or effort == "fast" else FP8_FACTORS

    def fit(self, low: Tensor, high: Tensor, factor: Tensor | float, signed: bool) -> Grid:
        wanted = torch.maximum(-low, high) * (factor / self.floats.largest)
        scales = self._storable(wanted, power_of_two_below(wanted.clamp(min=LEAST_FLOAT_SCALE)))
        return Grid(scales, torch.zeros_like(scales))

    def _storable(self, wanted: Tensor, power_below: Tensor) -> Tensor:
        return 2 * power_below if self.scheme.block_outputs > 1 else exact_in_16_bits(wanted)

    def round(self, groups: Tensor, grid: Grid) -> Tensor:
        return self.floats.encode(groups / grid.scales)

    def levels(self, codes: Tensor, zeros: Tensor) -> Tensor:
        return self.floats.decode(codes)

    def error(self, groups: Tensor, grid: Grid) -> Tensor:
        return self.floats.round(groups / grid.scales).mul_(grid.scales).sub_(groups)

    def expected_steps(self, groups: Tensor) -> Tensor:
        scales = groups.abs().amax(-2, keepdim=True).clamp(min=TINY) * (self.slack / self.floats.largest)
        return self.floats.spacing(groups / scales) * scales

    def share_scales(self, weight: QuantizedWeight, tensors: list[slice]) -> QuantizedWeight:
        if (length := self.scheme.block_outputs) == 1:
            return weight

        def largest_in_block(scales: Tensor) -> Tensor:
            blocks = torch.nn.functional.pad(scales, (0, -scales.shape[1] % length)).unflatten(1, (-1, length))
            return blocks.amax(2).repeat_interleave(length, 1)[:, : scales.shape[1]]

        scales = torch.cat([largest_in_block(weight.scales[:, part]) for part in tensors], dim=1)
        return self._with_scales(weight, scales.clamp(min=SMALLEST_FP16))

    def _with_scales(self, weight: QuantizedWeight, scales: Tensor) -> QuantizedWeight:
        for part in slabs(weight.codes):
            values = self.values(weight.outputs(part))
            weight.codes[:, part] = self.floats.encode(values.div_(scales[:, part][weight.groups]))
        return weight._replace(scales=scales)


class Nvfp4(Floats):
    """Describes FP4 whose groups have E4M3 scales, under one global scale for all linears that are solved together."""

    floats = E2M1

    def scale_factors(self, effort: str) -> tuple[float, ...]:
        return FAST_FP4_FACTORS if effort == "fast" else FP4_FACTORS

    def _storable(self, wanted: Tensor, power_below: Tensor) -> Tensor:
        return E4M3.round((wanted / power_below).clamp(min=1)) * power_below

    def share_scales(self, weight: QuantizedWeight, tensors: list[slice]) -> QuantizedWeight:
        global_scale = power_of_two_below(E4M3.largest / weight.scales.max()).clamp(max=MOST_GLOBAL_SCALE).reshape(1)
        # Marlin takes a smaller scale for zero.
        scales = weight.scales.maximum(2.0**E4M3.min_exponent / global_scale)
        return self._with_scales(weight, scales)._replace(global_scale=global_scale)


class Mxfp4(Floats):
    """Describes FP4 whose scales are powers of two. quantgate reads it, and does not write it."""

    floats, slack = E2M1, 1.5


class Mxfp8(Floats):
    """Describes FP8 whose scales are powers of two. quantgate reads it, and does not write it."""

    slack = 1.5


NUMBER_FORMATS: dict[str, Callable[[Scheme], NumberFormat]] = {
    INT: Integers,
    FP8: Floats,
    NVFP4: Nvfp4,
    MXFP4: Mxfp4,
    MXFP8: Mxfp8,
}


def extent(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Return each group's least and greatest weight, with zero always between them."""
    return groups.amin(-2, keepdim=True).clamp(max=0), groups.amax(-2, keepdim=True).clamp(min=0)
