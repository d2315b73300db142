"""Defines the 8-bit and 4-bit float formats. From its highest bit, a code has the sign, exponent and mantissa."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

FP32_MANTISSA, FP32_BIAS, FP32_EXPONENT_MASK = 23, 127, 0x7F800000


def power_of_two_below(sizes: Tensor) -> Tensor:
    """Return, for each fp32 value, the largest power of two that is at most its magnitude."""
    return (sizes.view(torch.int32) & FP32_EXPONENT_MASK).view(torch.float32)


class Minifloat(NamedTuple):
    bits: int
    mantissa: int
    # Of the smallest normal number.
    min_exponent: int
    largest: float

    def spacing(self, values: Tensor) -> Tensor:
        """Return the distance between the format's numbers around each of the fp32 `values`."""
        return power_of_two_below(values).clamp_(min=2.0**self.min_exponent).mul_(2.0**-self.mantissa)

    def _shifted(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return each magnitude plus a number whose last bit is worth one spacing, so that the sum rounds it."""
        sizes = values.abs().clamp_(max=self.largest)
        shift = self.spacing(sizes).mul_(2.0**FP32_MANTISSA)
        return sizes.add_(shift), shift

    def round(self, values: Tensor) -> Tensor:
        """Round to the nearest number, with ties to even. Large values saturate, and a NaN stays one."""
        total, shift = self._shifted(values)
        return total.sub_(shift).copysign_(values)

    def encode(self, values: Tensor) -> Tensor:
        """Return the uint8 codes of `round(values)`."""
        total, shift = (part.view(torch.int32) for part in self._shifted(values))
        exponents = (shift >> FP32_MANTISSA) - (FP32_BIAS + FP32_MANTISSA + self.min_exponent - self.mantissa)
        return ((exponents << self.mantissa) + total - shift + (values < 0) * (1 << (self.bits - 1))).to(torch.uint8)

    def decode(self, codes: Tensor) -> Tensor:
        return _values(self, codes.device).index_select(0, codes.flatten().int()).view(codes.shape)


E4M3 = Minifloat(bits=8, mantissa=3, min_exponent=-6, largest=448.0)
E2M1 = Minifloat(bits=4, mantissa=1, min_exponent=0, largest=6.0)


@cache
def _values(floats: Minifloat, device: torch.device) -> Tensor:
    codes = torch.arange(1 << (floats.bits - 1), device=device)
    exponents = (codes >> floats.mantissa).sub_(1).clamp_(min=0)
    sizes = ((codes - (exponents << floats.mantissa)) << exponents) * 2.0 ** (floats.min_exponent - floats.mantissa)
    sizes = sizes.where(sizes <= floats.largest, torch.nan)
    return torch.cat([sizes, -sizes])
