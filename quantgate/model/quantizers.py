"""What engines quantize as they run: linears' inputs, and the KV cache. Values come back as fp32."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from quantgate.checkpoint.scheme import FP8, MXFP4, NVFP4, PER_TOKEN, Activations, minifloat_of
from quantgate.kernels.minifloats import E4M3, power_of_two_below

# Beside the numbers of activations, what a run may quantize.
KV_CACHE = "kv"
LARGEST_INT8 = 127
# vLLM's floor for a dynamic FP8 scale.
LEAST_FP8_SCALE = 1 / (448 * 512)
TINY = 1e-30


class Saturated(NamedTuple):
    """Values without any rounding: once clipped, and once also flushed to zero."""

    clipped: Tensor
    flushed: Tensor


@dataclass(frozen=True)
class Quantizer:
    activations: Activations
    # The static scale, as a factor on codes. One number, or one for each head as [heads, 1, 1].
    scale: Tensor | float = 1.0

    @property
    def largest_code(self) -> float:
        floats = minifloat_of(self.activations.number)
        return floats.largest if floats else LARGEST_INT8

    @property
    def limit(self) -> Tensor | float:
        """Under a static scale, the largest value that is not clipped."""
        return self.scale * self.largest_code * (E4M3.largest if self.activations.number == NVFP4 else 1)

    def _scales(self, x: Tensor) -> Tensor | float:
        number, group_size, static = self.activations.number, self.activations.group_size, self.activations.static
        if static and number != NVFP4:
            return self.scale
        size = x.shape[-1] if group_size == PER_TOKEN else group_size
        peaks = torch.nn.functional.pad(x.abs(), (0, -x.shape[-1] % size)).unflatten(-1, (-1, size)).amax(-1)
        if number == NVFP4:
            scales = E4M3.round(peaks / (self.largest_code * self.scale)) * self.scale
        elif number == MXFP4:
            # compressed-tensors' rule, which goes up an exponent from a mantissa of 1.75 on.
            scales = power_of_two_below(peaks * (8 / 7)) / 4
        else:
            scales = peaks / self.largest_code
        scales = scales.clamp(min=LEAST_FP8_SCALE if number == FP8 else TINY)
        return scales if group_size == PER_TOKEN else scales.repeat_interleave(size, -1)[..., : x.shape[-1]]

    def _levels(self, scaled: Tensor) -> Tensor:
        floats = minifloat_of(self.activations.number)
        return floats.round(scaled) if floats else scaled.round().clamp_(-LARGEST_INT8 - 1, LARGEST_INT8)

    def __call__(self, x: Tensor) -> Tensor:
        scales = self._scales(x := x.float())
        return self._levels(x / scales).mul_(scales)

    def saturate(self, x: Tensor) -> Saturated:
        """FP4 rounds much of any group to zero, so there only a group whose scale is lost counts as flushed."""
        clipped = x.where(x.abs() <= self.limit, x.sign() * self.limit) if self.activations.static else x
        scales = self._scales(x)
        is_lost = scales <= TINY if self.activations.number in (NVFP4, MXFP4) else self._levels(x / scales) == 0
        return Saturated(clipped, clipped * ~is_lost)


@dataclass(frozen=True)
class CacheQuantizer:
    keys: Quantizer
    values: Quantizer

    @classmethod
    def of(cls, key_scale: Tensor | float, value_scale: Tensor | float) -> "CacheQuantizer":
        return cls(*(Quantizer(Activations(FP8, static=True), scale) for scale in (key_scale, value_scale)))

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        return self.keys(keys), self.values(values)
