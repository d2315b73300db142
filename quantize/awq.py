"""AWQ (Lin et al., 2023): enlarge the weights of busy inputs before rounding, then clip.

Output errors come from the Hessian, which gives what running the calibration tokens again would.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from quantgate.checkpoint.scheme import Scheme
from quantgate.core.distributed import SINGLE_PROCESS, DistContext
from quantgate.kernels import ops
from quantgate.quantize.grid import QuantizedWeight, covering_grid, in_groups, round_to_grid, search_grid, slabs

EXPONENTS = tuple(step / 20 for step in range(20))
# The quietest inputs keep a factor of 1 and the others get more, so folding makes no activation
# larger and costs no fp16 headroom. The upper bound keeps small activations clear of subnormals.
QUIET_SHARE = 0.02
MAX_FACTOR = 64.0


def search_factors(
    weight: Tensor, hessian: Tensor, magnitude: Tensor, scheme: Scheme, world: DistContext = SINGLE_PROCESS
) -> Tensor:
    """The power of the inputs' magnitudes by which to multiply the weight's rows before rounding."""
    quiet = magnitude.where(magnitude > 0, magnitude.max()).quantile(QUIET_SHARE).clamp(min=1e-30)
    relative = (magnitude / quiet).clamp(min=1)

    def factors(exponent: float) -> Tensor:
        return (relative**exponent).clamp(max=MAX_FACTOR)

    def output_error(slab: Tensor, exponent: float) -> Tensor:
        rows = factors(exponent)[:, None]
        groups = in_groups(slab * rows, scheme)
        error = covering_grid(groups, scheme).error(groups, scheme).flatten(0, 1) / rows
        return (ops.matmul(hessian, error) * error).sum().double()

    share = weight[:, world.share(weight.shape[1])]
    errors = weight.new_zeros(len(EXPONENTS), dtype=torch.float64)
    for part in slabs(share):
        errors += torch.stack([output_error(share[:, part], exponent) for exponent in EXPONENTS])
    return factors(EXPONENTS[int(world.sum_(errors).argmin())])


def clip_and_round(
    weight: Tensor, hessian: Tensor, scheme: Scheme, signed: bool, factors: Sequence[float]
) -> QuantizedWeight:
    """Choose each group's range for the least error in that group's share of the output."""
    by_group = (-1, scheme.group_length(weight.shape[-2]))
    blocks = hessian.unflatten(-1, by_group).unflatten(-3, by_group).diagonal(dim1=-4, dim2=-2).movedim(-1, -3)
    blocks = blocks.contiguous()
    grid = search_grid(in_groups(weight, scheme), scheme, lambda error: blocks @ error, signed, factors)
    return round_to_grid(weight, grid, scheme)
