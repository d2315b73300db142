"""Quantizes linears' inputs and the KV cache as engines do when they run, with the scales in the checkpoint."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from quantgate.checkpoint.numbers import TINY
from quantgate.checkpoint.packed import LEAST_FP8_SCALE
from quantgate.checkpoint.scheme import FP8, MXFP4, MXFP8, NVFP4, PER_TOKEN, ActivationScheme, minifloat_of
from quantgate.core.device import upload
from quantgate.kernels.minifloats import E4M3, power_of_two_below
from quantgate.kernels.reference import without_gradient
from quantgate.model.storage.stored import StoredModel
from quantgate.model.structure.sharding import Rank, head_ranges

# Beside the numbers of activations, what a run may quantize. The second is what vLLM does to W4AFP8's weights.
KV_CACHE, FP8_PRODUCTS = "kv", "fp8 products"
LARGEST_INT8 = 127


class Saturated(NamedTuple):
    """Holds values without any rounding: once clipped, and once also flushed to zero."""

    clipped: Tensor
    flushed: Tensor


@dataclass(frozen=True)
class Quantizer:
    activations: ActivationScheme
    # The static scale, as a factor on codes. One number, or one for each head as [heads, 1, 1].
    scale: Tensor | float = 1.0

    @property
    def largest_code(self) -> float:
        floats = minifloat_of(self.activations.number)
        return floats.largest if floats else LARGEST_INT8

    @property
    def limit(self) -> Tensor | float:
        """Return the largest value that a static scale does not clip."""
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
        elif number == MXFP8:
            # vLLM's rule: the least power of two that clips nothing.
            scales = (peaks / self.largest_code).log2().ceil().exp2()
        else:
            scales = peaks / self.largest_code
        scales = scales.clamp(min=LEAST_FP8_SCALE if number == FP8 else TINY)
        return scales if group_size == PER_TOKEN else scales.repeat_interleave(size, -1)[..., : x.shape[-1]]

    def _levels(self, scaled: Tensor) -> Tensor:
        floats = minifloat_of(self.activations.number)
        return floats.round(scaled) if floats else scaled.round().clamp_(-LARGEST_INT8 - 1, LARGEST_INT8)

    def _rounded(self, x: Tensor) -> Tensor:
        scales = self._scales(x)
        return self._levels(x / scales).mul_(scales)

    def __call__(self, x: Tensor) -> Tensor:
        return without_gradient("Rounding activations", self._rounded, x.float())

    def saturate(self, x: Tensor) -> Saturated:
        """Clip and flush without rounding.

        FP4 rounds much to zero, so there only a group that loses its scale is flushed.
        """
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
        return cls(*(Quantizer(ActivationScheme(FP8, static=True), scale) for scale in (key_scale, value_scale)))

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        return self.keys(keys), self.values(values)


def _global_scale(model: StoredModel, module: str) -> float | None:
    """Return NVFP4's global scale, as the number that divides the groups' scales."""
    names = model.codec.names(model.schemes[module]) if module in model.schemes else None
    if not (names and names.global_scale):
        return None
    stored = model.tensors.load(f"{model.locations[module].module}.{names.global_scale}").float().item()
    return stored if names.globals_divide else 1 / stored


def fused_global_scales(model: StoredModel) -> Iterator[dict[str, float]]:
    """Yield, for each set of NVFP4 linears that engines fuse, the global scale of each member."""
    for members in dict.fromkeys(map(tuple, model.spec.fused_with.values())):
        if scales := {member: scale for member in members if (scale := _global_scale(model, member))}:
            yield scales


def input_scale_name(model: StoredModel, module: str) -> str | None:
    suffix = model.codec.names(model.schemes[module]).input_scale if module in model.schemes else None
    return suffix and f"{model.locations[module].module}.{suffix}"


def input_quantizer(model: StoredModel, module: str) -> Quantizer | None:
    """Return what quantizes a linear's inputs, if anything does. Fused linears all get the largest of their scales."""
    scheme = model.schemes.get(module)
    if not (scheme and scheme.activations):
        return None
    if not scheme.has_input_scale:
        return Quantizer(scheme.activations)
    names = (input_scale_name(model, member) for member in model.spec.fused_with.get(module, [module]))
    stored = max(model.tensors.load(name).float().item() for name in names if name)
    return Quantizer(scheme.activations, 1 / stored if model.codec.names(scheme).globals_divide else stored)


def cache_scale_names(model: StoredModel, attention: str) -> tuple[str, str]:
    return f"{attention}.{model.codec.cache_names.keys}", f"{attention}.{model.codec.cache_names.values}"


def cache_quantizer(model: StoredModel, attention: str, device: torch.device, rank: Rank) -> CacheQuantizer:
    def scale(name: str) -> Tensor | float:
        stored = model.tensors.load(name).float() if name in model.tensors else torch.ones(())
        if stored.numel() == 1:
            return stored.item()
        heads = model.spec.attentions[attention]
        held = head_ranges(heads.query, heads.kv, rank)[1]
        return upload(stored[held.start : held.stop], device)

    return CacheQuantizer.of(*map(scale, cache_scale_names(model, attention)))


def static_scale_names(model: StoredModel) -> Iterator[str]:
    """Yield the names of all static scales that are stored."""
    yield from dict.fromkeys(filter(None, (input_scale_name(model, module) for module in model.schemes)))
    for attention in model.spec.attentions if model.kv_cache else ():
        yield from (name for name in cache_scale_names(model, attention) if name in model.tensors)
