"""Rounds on both sides of a weight, as YAQA does (Tseng et al., 2025): later outputs absorb the error of earlier ones.

It lowers tr(Eᵀ·A·E·B), where E is the error, A the Hessian of the inputs, and B that of the model's KL by the outputs.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from quantgate.checkpoint.numbers import TINY, Grid, QuantizedWeight, slabs
from quantgate.core.distributed import SINGLE_PROCESS, DistContext
from quantgate.quantize.gptq import GroupRounder, in_stored_order
from quantgate.quantize.grid import rounding_error
from quantgate.quantize.hessian import SHRINKAGE, HessianFactor, factorize, rows_of

# The outputs are solved in so many runs. Within one, they do not see each other.
RUNS = 16
# Each run adds a step to the wavefront, which costs the most where the groups are few.
MOST_RUNS_PER_GROUP = 4
LEAST_SHRINKAGE, DAMP = 0.1, 1e-4
# In rounding errors. Unbounded, an output that hardly matters would be rewritten to cancel the errors of others.
SHIFT_BOUND = 8.0


class OutputHessian(NamedTuple):
    """Holds the sum of g·gᵀ over some tokens, where g is the gradient at the outputs of linears that share an input."""

    matrix: Tensor
    tokens: int
    # If the outputs come in heads.
    head_size: int | None
    module: str

    @property
    def shrinkage(self) -> float:
        return LEAST_SHRINKAGE + SHRINKAGE * len(self.matrix) / self.tokens


class OutputFactor(NamedTuple):
    """Holds a factorized `OutputHessian`. Outputs past the last one fill up the last run."""

    order: Tensor  # [runs × width]
    # [runs, runs × width, width]: for each run, the columns of the upper triangular root.
    root: Tensor
    unit: Tensor

    @property
    def diagonal_blocks(self) -> Tensor:
        return self.root.unflatten(1, (len(self.root), -1)).diagonal(dim1=0, dim2=1).movedim(-1, 0)


def output_order(energy: Tensor, head_size: int | None) -> Tensor:
    """Order the outputs, the most important first. A head's go together, so each run gets a few of every head."""
    if not head_size or len(energy) % head_size:
        return energy.argsort(descending=True, stable=True)
    within = energy.view(-1, head_size).argsort(descending=True, stable=True)
    return (within + torch.arange(0, len(energy), head_size, device=energy.device)[:, None]).T.flatten()


def factorize_outputs(hessian: OutputHessian, groups: int) -> OutputFactor:
    """Factorize for a weight whose inputs are in so many groups."""
    matrix, outputs = hessian.matrix, len(hessian.matrix)
    width = -(-outputs // min(RUNS, MOST_RUNS_PER_GROUP * groups))
    spare = -outputs % width
    filling = torch.arange(outputs, outputs + spare, device=matrix.device)
    order = torch.cat([output_order(matrix.diagonal(), hessian.head_size), filling])
    factor = factorize(
        pad(matrix, (0, spare, 0, spare))[None], DAMP, order[None], [hessian.shrinkage], [hessian.module]
    )
    return OutputFactor(order, factor.root[0].unflatten(1, (-1, width)).transpose(0, 1), factor.unit[0, 0])


def remaining_importance(hessian: OutputHessian, groups: int) -> Tensor:
    """Return what each output's error still costs, once later runs have absorbed what they can."""
    factor = factorize_outputs(hessian, groups)
    in_order = factor.diagonal_blocks.square().sum(2).flatten() * factor.unit / (1 + hessian.shrinkage)
    return in_order[factor.order.argsort()[: len(hessian.matrix)]]


def solve_two_sided(
    weight: Tensor, factor: HessianFactor, hessian: OutputHessian, round_group: GroupRounder, world: DistContext
) -> QuantizedWeight:
    """Round a batch of weights, whose members share `hessian`. Ranks share the outputs of each run.

    A group of a run waits only for that run's earlier groups, and for that group of earlier runs. So each step rounds
    one group of every run, each a group behind the run before. That takes groups + runs - 1 steps, not their product.
    """
    scheme, (members, inputs, outputs) = round_group.scheme, weight.shape
    length, groups = scheme.group_length(inputs), scheme.group_count(inputs)
    by_output = factorize_outputs(hessian, groups)
    runs, _, width = by_output.root.shape
    world = world if width >= world.size**2 else SINGLE_PROCESS
    share = world.share(width)
    # From here on the last run comes first, so that the runs and the groups of a step both ascend.
    order = by_output.order.view(runs, width).flip(0)
    across = torch.linalg.solve_triangular(by_output.diagonal_blocks, by_output.root, upper=True, left=False)
    across = across[..., share].unflatten(1, (runs, width)).flip(0, 1).flatten(1, 2)
    del by_output
    rounding = torch.cat([rounding_error(weight[..., part], scheme) for part in slabs(weight)], dim=2).square()
    bounds = SHIFT_BOUND * ((rounding + rounding.mean(2, keepdim=True)) / groups).sqrt()
    bounds = pad(bounds, (0, order.numel() - outputs))[..., order[:, share]].transpose(1, 2)
    # These are all [members, groups, length or 1, runs, outputs of a run].
    ordered = pad(rows_of(weight, factor.order), (0, order.numel() - outputs))[..., order[:, share]]
    ordered = ordered.unflatten(1, (groups, length))
    codes, errors = torch.empty_like(ordered, dtype=torch.uint8), ordered.new_zeros(*ordered.shape[:4], width)
    scales, zeros = (torch.empty_like(ordered[:, :, :1]) for _ in Grid._fields)
    # The errors against the weights as earlier runs have moved them, by run. They are zero until they are solved.
    own_errors = ordered.new_zeros(members, runs, inputs, ordered.shape[4])
    pivots = factor.root.diagonal(dim1=1, dim2=2)
    for step in range(groups + runs - 1):
        now = slice(max(0, step - runs + 1), min(groups, step + 1))
        busy = slice(now.start + runs - 1 - step, now.stop + runs - 1 - step)
        rows, by_group = slice(now.start * length, now.stop * length), (-1, length)
        feedback = (factor.root[:, : rows.stop, rows] / pivots[:, None, rows]).mT.unflatten(1, by_group)
        local = feedback[..., rows].unflatten(3, by_group).diagonal(dim1=1, dim2=3).movedim(-1, 1).contiguous()
        shift = torch.einsum("mrko,row->mrkw", errors[:, now].flatten(3), across[busy])
        shift *= (bounds[:, busy] / shift.norm(dim=2, keepdim=True).clamp(min=TINY)).clamp(max=1)
        moved = _front(ordered, now, busy) + shift
        carried = feedback @ own_errors[:, busy, : rows.stop]
        wanted = moved + torch.linalg.solve_triangular(local, carried, upper=False)
        rounded, grid = round_group(wanted.flatten(0, 1), local.flatten(0, 1), pivots[:, rows].square().view(by_group))
        values = (scheme.numbers.levels(rounded, grid.zeros) * grid.scales).view_as(moved)
        for whole, part in zip((codes, scales, zeros), (rounded, *grid), strict=True):
            _front(whole, now, busy).copy_(part.unflatten(0, (members, -1)))
        _front(own_errors.unflatten(2, by_group).movedim(1, 3), now, busy).copy_(moved - values)
        _front(errors, now, busy).copy_(world.join_columns(_front(ordered, now, busy) - values, width))
    del ordered, errors, own_errors
    turn = order.flatten().argsort()[:outputs]
    codes, scales, zeros = (
        world.join_columns(part, width).flatten(1, 2).flatten(2)[..., turn] for part in (codes, scales, zeros)
    )
    return in_stored_order(codes, Grid(scales, zeros), factor.order, scheme)


def _front(cells: Tensor, groups: slice, runs: slice) -> Tensor:
    """Return a view of the cells that one step rounds, as [members, runs, length, outputs]."""
    return cells[:, groups, :, runs].diagonal(dim1=1, dim2=3).movedim(-1, 1)
