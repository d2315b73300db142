"""Implements GPTQ (Frantar et al., 2022), which rounds input by input and lets later inputs absorb the error."""

from collections.abc import Sequence

import torch
from torch import Tensor

from quantgate.checkpoint.numbers import Grid, QuantizedWeight
from quantgate.checkpoint.packed import consecutive_groups
from quantgate.checkpoint.scheme import Scheme
from quantgate.core.device import upload
from quantgate.kernels import ops
from quantgate.quantize.grid import candidate_grids, search_grid
from quantgate.quantize.hessian import HessianFactor, products, rows_of

# In a longer group the luck of single roundings averages out, so trying each scale gains too little.
LONGEST_TRIED_GROUP = 128


def solving_order(energy: Tensor, scheme: Scheme) -> Tensor:
    """Order the inputs, the busiest first. Unless the scheme may shuffle them, groups move only as wholes."""
    if scheme.act_order:
        return energy.argsort(descending=True, stable=True)
    length = scheme.group_length(energy.shape[1])
    by_group = energy.unflatten(1, (-1, length))
    groups = by_group.amax(2).argsort(descending=True, stable=True)
    return (groups[..., None] * length + rows_of(by_group, groups).argsort(descending=True, stable=True)).flatten(1)


class GroupRounder:
    """Chooses a group's grid and rounds to it, input by input. `scale_factors` has the scales to try."""

    def __init__(self, scheme: Scheme, signed: bool, scale_factors: Sequence[float], device: torch.device) -> None:
        self.scheme, self._signed, self._scale_factors = scheme, signed, scale_factors
        self._factors = upload(torch.tensor(scale_factors), device)

    def __call__(self, wanted: Tensor, feedback: Tensor, importance: Tensor) -> tuple[Tensor, Grid]:
        """Round on every candidate grid, and keep for each output the one that came out best."""
        if wanted.shape[1] <= LONGEST_TRIED_GROUP:
            grids = candidate_grids(wanted, self.scheme, self._signed, self._factors)
        else:
            grids = search_grid(wanted, self.scheme, importance[..., None].mul, self._signed, self._scale_factors)
        codes, costs = _round_on_each(wanted, feedback, importance, grids, self.scheme)
        best = costs.argmin(1, keepdim=True)
        kept = codes.gather(2, best[:, None].expand(-1, codes.shape[1], 1, -1))[:, :, 0]
        return kept, Grid(*(part.gather(1, best) for part in grids))


def solve_gptq(weight: Tensor, factor: HessianFactor, round_group: GroupRounder) -> QuantizedWeight:
    """Lower |errorᵀ·root|², which is the error of the layer's output on the calibration tokens.

    A group is a run of inputs in the factor's order. Its grid is chosen when the solver gets there.
    """
    scheme, inputs, pivots = round_group.scheme, weight.shape[1], factor.root.diagonal(dim1=1, dim2=2)
    errors, codes, grids = rows_of(weight, factor.order), torch.empty_like(weight, dtype=torch.uint8), []
    for start in range(0, inputs, length := scheme.group_length(inputs)):
        rows = slice(start, start + length)
        # feedback[:, k, j]: how much of input j's error is added to the group's input k before k is rounded.
        feedback = (factor.root[:, : rows.stop, rows] / pivots[:, None, rows]).mT
        local, wanted = feedback[..., rows].contiguous(), errors[:, rows]
        if start:
            carried = products(feedback[..., :start], errors[:, :start])
            wanted = wanted + torch.linalg.solve_triangular(local, carried, upper=False)
        codes[:, rows], grid = round_group(wanted, local, pivots[:, rows].square())
        errors[:, rows] -= scheme.numbers.levels(codes[:, rows], grid.zeros) * grid.scales
        grids.append(grid)
    scales, zeros = (torch.cat(parts, dim=1) for parts in zip(*grids, strict=True))
    return in_stored_order(codes, Grid(scales, zeros), factor.order, scheme)


def in_stored_order(codes: Tensor, grid: Grid, order: Tensor, scheme: Scheme) -> QuantizedWeight:
    """Put the inputs back, which were solved in `order`."""
    inputs, length = order.shape[1], scheme.group_length(order.shape[1])
    turn, in_order = order.argsort(), consecutive_groups(inputs, length, order.device)
    if scheme.act_order:
        return QuantizedWeight(rows_of(codes, turn), *grid, in_order[turn])
    scales, zeros = (rows_of(part, turn[:, ::length] // length) for part in grid)
    return QuantizedWeight(rows_of(codes, turn), scales, zeros, in_order.expand_as(turn))


def _round_on_each(
    wanted: Tensor, feedback: Tensor, importance: Tensor, grids: Grid, scheme: Scheme
) -> tuple[Tensor, Tensor]:
    """Return codes [members, inputs, candidates, outputs], and the error that each candidate leaves in each output."""
    scales = grids.scales.flatten(1)
    # Counted in steps of each candidate's scale, from its code 0.
    errors = torch.addcdiv(grids.zeros[:, None], wanted[:, :, None], grids.scales[:, None]).flatten(2).contiguous()
    codes, costs = torch.empty_like(errors, dtype=torch.uint8), torch.zeros_like(scales)
    for start in range(0, wanted.shape[1], ops.PANEL):
        rows = slice(start, start + ops.PANEL)
        # Only a stack with several panels is copied.
        panel = errors[:, rows].contiguous()
        targets = panel + products(feedback[:, rows, :start], errors[:, :start]) if start else panel.clone()
        codes[:, rows], cost = ops.round_panel(
            targets, panel, feedback[:, rows, rows], importance[:, rows], scheme.top_code, scheme.floats
        )
        errors[:, rows] = panel
        costs += cost
    return codes.unflatten(2, grids.scales.shape[1:]), (costs * scales.square()).view_as(grids.scales)
