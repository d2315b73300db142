"""The engines' kernels that round a whole sum of input × code to fp16, and only then apply the output's one scale.

With groups, they scale each weight first and sum in fp32. Nothing here runs them: this follows their sources.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import NamedTuple

from torch import Tensor

from quantgate.checkpoint.packed import PackedWeight
from quantgate.checkpoint.scheme import FP8, PER_CHANNEL, Scheme
from quantgate.engines.modes import WITHOUT_FP8
from quantgate.engines.shard import shards_of
from quantgate.kernels import ops
from quantgate.model.layout import Site
from quantgate.model.skeleton import leaf_of
from quantgate.model.stored import StoredModel
from quantgate.validate.settings import GateSettings

NVIDIA = ("sm75", "sm80", "sm86", "sm89", "sm90", "sm100", "sm120")
# Machete takes a rank's share only in whole tiles of so many inputs and outputs.
MACHETE_TILE = (64, 128)


def _unscaled_codes(weight: PackedWeight) -> Tensor:
    if weight.floats:
        return weight.floats.decode(weight.codes()).float()
    return weight.codes().float() - weight.zeros.float()[weight.groups]


def largest_sums(x: Tensor, weight: PackedWeight) -> Tensor:
    """Return the largest sum that each row of `x` leads to."""
    return ops.matmul(x, _unscaled_codes(weight)).abs().amax(-1)


def sum_bounds(magnitudes: Tensor, weight: PackedWeight) -> Tensor:
    """From the most that each input can be, return for each the most that a sum which it enters can be."""
    return (magnitudes @ _unscaled_codes(weight).abs_()).max().expand(len(magnitudes))


class Serving(NamedTuple):
    engine: str
    card: str
    # Whether validate.hardware names the card, and whether the linear has Machete's shapes at every TP.
    is_named: bool
    fits_machete: bool


@dataclass(frozen=True, kw_only=True)
class Kernel:
    name: str
    # The weights that it sums so. Then whether an engine would really give it those.
    suits: Callable[[Scheme], bool]
    takes: Callable[[Scheme, Serving], bool]

    def site(self, module: str) -> Site:
        return Site(module, f"{self.name} sum (emulated)")


def _marlin_takes(scheme: Scheme, on: Serving) -> bool:
    lacking = {"vllm": "sm90", "sglang": "sm75"}
    return on.engine in lacking and on.card in NVIDIA and on.card != lacking[on.engine]


def _humming_takes(scheme: Scheme, on: Serving) -> bool:
    """It gets what Machete refuses on an H100, what Marlin refuses elsewhere, and FP8 where that runs weight-only."""
    if on.engine != "vllm" or on.card not in NVIDIA:
        return False
    if scheme.number == FP8:
        # Most FP8 models would overflow there, which no card has confirmed. So `any` only warns of it.
        return on.is_named and (on.card in WITHOUT_FP8 or not scheme.activations)
    if on.card == "sm90":
        return scheme.bits not in (4, 8) or not on.fits_machete
    return scheme.bits != 4 and not (scheme.bits == 8 and scheme.sym)


KERNELS = (
    Kernel(name="Marlin", suits=lambda scheme: scheme.in_words and scheme.bits == 4, takes=_marlin_takes),
    Kernel(name="Humming", suits=lambda scheme: scheme.in_words or scheme.number == FP8, takes=_humming_takes),
)


def suited_kernels(scheme: Scheme | None) -> list[Kernel]:
    has_one_scale_each = scheme and scheme.group_size == PER_CHANNEL and scheme.block_outputs == 1
    return [kernel for kernel in KERNELS if scheme and has_one_scale_each and kernel.suits(scheme)]


class KernelChoice:
    """Tells which of the kernels may serve a linear, on the engines and hardware of the settings."""

    def __init__(self, model: StoredModel, settings: GateSettings) -> None:
        self._model, self._settings = model, settings

    def reached(self, module: str) -> Kernel | None:
        scheme, settings = self._model.schemes.get(module), self._settings
        for kernel, engine, card in product(suited_kernels(scheme), settings.engines, settings.cards):
            on = Serving(engine, card, card == settings.hardware, leaf_of(module) not in self._unfit_for_machete)
            if scheme and kernel.takes(scheme, on):
                return kernel
        return None

    @cached_property
    def _unfit_for_machete(self) -> set[str]:
        model, (inputs, outputs) = self._model, MACHETE_TILE
        shards = (own for tp in self._settings.tp for own in shards_of(model.architecture, model.schemes, "vllm", tp))
        return {shard.leaf for shard in shards if shard.inputs % inputs or shard.fused_outputs % outputs}
