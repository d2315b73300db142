"""Solves one batch of weights. A linear's outputs do not depend on each other, so ranks share them."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from quantgate.calibrate.statistics import InputStatistics
from quantgate.checkpoint.numbers import QuantizedWeight, slabs
from quantgate.checkpoint.scheme import Scheme
from quantgate.core.distributed import DistContext
from quantgate.quantize.awq import clip_and_round
from quantgate.quantize.gptq import solve_gptq, solving_order
from quantgate.quantize.grid import round_to_nearest, rounding_error
from quantgate.quantize.hessian import factorize, products, refit
from quantgate.quantize.settings import QuantizeSettings

# In rounding errors. Unbounded, a quiet module would be rewritten to cancel the errors of loud ones.
REFIT_BOUND = 3.0
# Times inputs per token, which is how much of the Hessian is chance.
SHRINKAGE = 2.5


class SolveResult(NamedTuple):
    # The weights that were rounded, what became of them, and the damping that each took.
    weight: Tensor
    quantized: QuantizedWeight
    damps: list[float]


def solve(
    weight: Tensor, statistics: InputStatistics | None, scheme: Scheme, settings: QuantizeSettings, world: DistContext
) -> SolveResult:
    """Round a batch of weights. This overwrites `weight`, and uses up `statistics`."""
    outputs, damps = weight.shape[2], [settings.damp] * len(weight)
    # With more ranks than outputs to share, each solves them all.
    share = world.share(outputs) if outputs >= world.size**2 else slice(0, outputs)
    local = weight[..., share]
    if statistics and settings.method != "rtn":
        turns = list(_calibrated(local, share, statistics, scheme, settings, world))
    else:
        turns = [(round_to_nearest(local[..., part], scheme, settings.signed_scales), None) for part in slabs(local)]
    batch, damps = [quantized for quantized, _ in turns], turns[0][1] or damps
    fields = [local, *(torch.cat(parts, dim=2) for parts in list(zip(*batch, strict=True))[:3])]
    if outputs >= world.size**2:
        fields = [world.join_columns(field, outputs) for field in fields]
    return SolveResult(fields[0], QuantizedWeight(fields[1], fields[2], fields[3], batch[0].groups), damps)


def _calibrated(
    weight: Tensor,
    share: slice,
    statistics: InputStatistics,
    scheme: Scheme,
    settings: QuantizeSettings,
    world: DistContext,
) -> Iterator[tuple[QuantizedWeight, list[float] | None]]:
    """Yield each slab's rounded weights, with the dampings if there was a factorization."""
    hessian, cross = statistics.finish(world)
    signed, by_awq, factors = (
        settings.signed_scales,
        settings.method == "awq",
        scheme.numbers.scale_factors(settings.effort),
    )
    if by_awq and cross is None:
        yield from (
            (clip_and_round(weight[..., part], hessian, scheme, signed, factors), None) for part in slabs(weight)
        )
        return
    if cross is not None and statistics.target == "inputs":
        cross = products(cross, weight)
    elif cross is not None:
        # Less what the weights already deliver.
        cross = cross[..., share].sub_(products(hessian, weight))
    members, inputs, _ = weight.shape
    order = torch.arange(inputs, device=weight.device).expand(members, -1)
    if settings.desc_act:
        order = solving_order(hessian.diagonal(dim1=1, dim2=2), scheme)
    shrinkages = [SHRINKAGE * inputs / tokens for tokens in statistics.tokens]
    factor = factorize(hessian, settings.damp, order, shrinkages, statistics.modules)
    if not by_awq:
        hessian = hessian.new_empty(0)
    for part in slabs(weight):
        slab = weight[..., part]
        if cross is not None:
            slab.copy_(refit(slab, factor, cross[..., part], REFIT_BOUND * rounding_error(slab, scheme)))
        if by_awq:
            yield clip_and_round(slab, hessian, scheme, signed, factors), factor.damps
        else:
            yield solve_gptq(slab, factor, scheme, signed, factors), factor.damps
