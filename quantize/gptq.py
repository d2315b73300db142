"""GPTQ (Frantar et al., 2022): round input by input, and let later inputs absorb the error."""

from collections.abc import Sequence

import torch
from torch import Tensor

from quantgate.checkpoint.packed import consecutive_groups
from quantgate.checkpoint.scheme import Scheme
from quantgate.core.transfers import upload
from quantgate.kernels import ops
from quantgate.quantize.grid import Grid, Solution, candidate_grids, levels_of, search_grid
from quantgate.quantize.hessian import Factor

# In a longer group the luck of single roundings averages out, so trying each scale gains too little.
LONGEST_TRIED_GROUP = 128


def solving_order(energy: Tensor, scheme: Scheme) -> Tensor:
    """The busiest inputs first. Unless the scheme may shuffle them, groups move only as wholes."""
    if scheme.act_order:
        return energy.argsort(descending=True, stable=True)
    length = scheme.group_length(len(energy))
    by_group = energy.view(-1, length)
    groups = by_group.amax(1).argsort(descending=True, stable=True)
    return (groups[:, None] * length + by_group[groups].argsort(dim=1, descending=True, stable=True)).flatten()


def solve_gptq(
    weight: Tensor, factor: Factor, scheme: Scheme, signed: bool, scale_factors: Sequence[float]
) -> Solution:
    """Lower |errorᵀ·root|², which is the error of the layer's output on the calibration tokens.

    A group is a run of inputs in the factor's order. Its grid is chosen when the solver gets there.
    """
    inputs, length = len(weight), scheme.group_length(len(weight))
    pivots, factors = factor.root.diagonal(), upload(torch.tensor(scale_factors), weight.device)
    errors, codes, grids = weight[factor.order], torch.empty_like(weight, dtype=torch.uint8), []
    for start in range(0, inputs, length):
        rows = slice(start, start + length)
        # feedback[k, j]: how much of input j's error is added to the group's input k before k is rounded.
        feedback = (factor.root[: rows.stop, rows] / pivots[rows]).T
        local, wanted = feedback[:, rows].contiguous(), errors[rows]
        if start:
            carried = ops.matmul(feedback[:, :start], errors[:start])
            wanted = wanted + torch.linalg.solve_triangular(local, carried, upper=False)
        codes[rows], grid = _solve_group(wanted, local, pivots[rows, None].square(), scheme, signed, factors)
        errors[rows] -= levels_of(codes[rows], grid.zeros, scheme) * grid.scales
        grids.append(grid)
    scales, zeros = (torch.cat(parts) for parts in zip(*grids, strict=True))
    turn, in_order = factor.order.argsort(), consecutive_groups(inputs, length, weight.device)
    if scheme.act_order:
        return Solution(codes[turn], scales, zeros, in_order[turn])
    return Solution(codes[turn], scales[turn[::length] // length], zeros[turn[::length] // length], in_order)


def _solve_group(
    wanted: Tensor, feedback: Tensor, importance: Tensor, scheme: Scheme, signed: bool, factors: Tensor
) -> tuple[Tensor, Grid]:
    """Round the group on every candidate grid, and keep for each output the one that came out best."""
    if len(wanted) <= LONGEST_TRIED_GROUP:
        grids = candidate_grids(wanted, scheme, signed, factors)
    else:
        found = search_grid(wanted[None], scheme, lambda error: error * importance, signed)
        grids = Grid(found.scales[0], found.zeros[0])
    codes, costs = _round_on_each(wanted, feedback, importance, grids, scheme)
    best = costs.argmin(0, keepdim=True)
    return codes.gather(1, best.expand(len(codes), 1, -1))[:, 0], Grid(*(part.gather(0, best) for part in grids))


def _round_on_each(
    wanted: Tensor, feedback: Tensor, importance: Tensor, grids: Grid, scheme: Scheme
) -> tuple[Tensor, Tensor]:
    """Codes [inputs, candidates, outputs], and the error that each candidate leaves in each output."""
    scales, zeros = (part.flatten() for part in grids)
    # Counted in steps of each candidate's scale, from its code 0.
    errors = torch.addcdiv(grids.zeros, wanted[:, None], grids.scales).flatten(1).contiguous()
    codes, costs = torch.empty_like(errors, dtype=torch.uint8), torch.zeros_like(zeros)
    for start in range(0, len(wanted), ops.PANEL):
        rows = slice(start, start + ops.PANEL)
        targets = errors[rows] + ops.matmul(feedback[rows, :start], errors[:start]) if start else errors[rows].clone()
        codes[rows], cost = ops.round_panel(
            targets, errors[rows], feedback[rows, rows], importance[rows, 0], scheme.top_code, scheme.floats
        )
        costs += cost
    return codes.view(-1, *grids.scales.shape), (costs * scales.square()).view_as(grids.scales)
