"""Solves one batch of weights. Ranks share a linear's outputs."""

from typing import NamedTuple

import torch
from torch import Tensor

from quantgate.calibrate.statistics import InputStatistics
from quantgate.checkpoint.numbers import QuantizedWeight, slabs
from quantgate.checkpoint.scheme import Scheme
from quantgate.core.distributed import SINGLE_PROCESS, DistContext
from quantgate.quantize.awq import clip_and_round
from quantgate.quantize.gptq import GroupRounder, solve_gptq, solving_order
from quantgate.quantize.grid import round_to_nearest, rounding_error
from quantgate.quantize.hessian import SHRINKAGE, HessianFactor, factorize, products, refit
from quantgate.quantize.settings import QuantizeSettings
from quantgate.quantize.two_sided import OutputHessian, solve_two_sided

# In rounding errors. Unbounded, a quiet module would be rewritten to cancel the errors of loud ones.
REFIT_BOUND = 3.0


class SolveResult(NamedTuple):
    # The weights that were rounded, what became of them, and the damping that each took.
    weight: Tensor
    quantized: QuantizedWeight
    damps: list[float]


def solve(
    weight: Tensor,
    statistics: InputStatistics | None,
    scheme: Scheme,
    settings: QuantizeSettings,
    world: DistContext,
    output_hessian: OutputHessian | None = None,
) -> SolveResult:
    """Round a batch of weights. This overwrites `weight`, and uses up `statistics`."""
    outputs, signed = weight.shape[2], bool(settings.signed_scales)
    # With more ranks than outputs to share, each solves them all.
    sharing = world if outputs >= world.size**2 else SINGLE_PROCESS
    local, damps = weight[..., (share := sharing.share(outputs))], [settings.damp] * len(weight)
    if not statistics or settings.method == "rtn":
        parts = [round_to_nearest(local[..., part], scheme, signed) for part in slabs(local)]
    elif settings.method == "awq":
        hessian, factor = _refit_(local, share, statistics, scheme, settings, world)
        factors, damps = scheme.numbers.scale_factors(settings.effort), factor.damps if factor else damps
        parts = [clip_and_round(local[..., part], hessian, scheme, signed, factors) for part in slabs(local)]
    else:
        factor = _refit_(local, share, statistics, scheme, settings, world)[1]
        assert factor
        round_group = GroupRounder(scheme, signed, scheme.numbers.scale_factors(settings.effort), weight.device)
        if output_hessian:
            weight = sharing.join_columns(local, outputs)
            return SolveResult(
                weight, solve_two_sided(weight, factor, output_hessian, round_group, world), factor.damps
            )
        parts, damps = [solve_gptq(local[..., part], factor, round_group) for part in slabs(local)], factor.damps
    own = QuantizedWeight.side_by_side(parts)
    weight, codes, scales, zeros = (
        sharing.join_columns(field, outputs) for field in (local, own.codes, own.scales, own.zeros)
    )
    return SolveResult(weight, QuantizedWeight(codes, scales, zeros, own.groups), damps)


def _refit_(
    weight: Tensor,
    share: slice,
    statistics: InputStatistics,
    scheme: Scheme,
    settings: QuantizeSettings,
    world: DistContext,
) -> tuple[Tensor, HessianFactor | None]:
    """Move a rank's `share` of the outputs toward any target. Return the Hessian, and its factor if one is needed."""
    hessian, cross = statistics.finish(world)
    if cross is None:
        return hessian, factorize_inputs(hessian, statistics, scheme, settings) if settings.method == "gptq" else None
    # What the source's outputs have beyond those that the weights already deliver.
    cross = (
        products(cross, weight) if statistics.target == "inputs" else cross[..., share].sub_(products(hessian, weight))
    )
    factor = factorize_inputs(hessian, statistics, scheme, settings)
    if settings.method == "gptq":
        hessian = hessian.new_empty(0)
    for part in slabs(weight):
        slab = weight[..., part]
        slab.copy_(refit(slab, factor, cross[..., part], REFIT_BOUND * rounding_error(slab, scheme)))
    return hessian, factor


def factorize_inputs(
    hessian: Tensor, statistics: InputStatistics, scheme: Scheme, settings: QuantizeSettings
) -> HessianFactor:
    members, inputs, _ = hessian.shape
    order = torch.arange(inputs, device=hessian.device).expand(members, -1)
    if settings.desc_act:
        order = solving_order(hessian.diagonal(dim1=1, dim2=2), scheme)
    shrinkages = [SHRINKAGE * inputs / max(1, tokens) for tokens in statistics.tokens]
    return factorize(hessian, settings.damp, order, shrinkages, statistics.modules)
