"""GPTQ (Frantar et al., 2022): round input by input, and let later inputs absorb the error."""

import torch
from torch import Tensor

from quantgate.checkpoint.packed import consecutive_groups
from quantgate.checkpoint.scheme import PER_OUTPUT, Scheme
from quantgate.kernels import ops
from quantgate.quantize.grid import Grid, Solution, in_groups, search_grid
from quantgate.quantize.hessian import Factor

PANEL = 128


def solve_gptq(weight: Tensor, factor: Factor, scheme: Scheme, static_groups: bool) -> Solution:
    """Lower |errorᵀ·root|², which is the error of the layer's output on the calibration tokens.

    Static groups are consecutive inputs, whose grids are fixed beforehand. Otherwise a group is what
    the solver rounds in a row, and its grid is chosen when the solver gets there.
    """
    inputs, length = len(weight), scheme.group_length(len(weight))
    static_groups = static_groups or scheme.group_size == PER_OUTPUT
    pivots = factor.root.diagonal()
    # feedback[k, j]: how much of input j's error is added to input k before k is rounded.
    feedback = (factor.root / pivots).T
    importance = pivots.square()[:, None]
    turn = factor.order.argsort()
    in_order = consecutive_groups(inputs, length, weight.device)

    def search(weights: Tensor, costs: Tensor) -> Grid:
        return search_grid(in_groups(weights, scheme), scheme, lambda error: error * in_groups(costs, scheme))

    grids = [search(weight, importance[turn])] if static_groups else []
    wanted = weight[factor.order]
    errors, codes = torch.zeros_like(wanted), torch.empty_like(wanted, dtype=torch.uint8)
    panel = PANEL if static_groups else length
    for start in range(0, inputs, panel):
        rows = slice(start, start + panel)
        local = feedback[rows, rows].contiguous()
        carried = ops.matmul(feedback[rows, :start], errors[:start]) if start else torch.zeros_like(wanted[rows])
        if static_groups:
            members = in_order[factor.order[rows]]
        else:
            shift = torch.linalg.solve_triangular(local, carried, upper=False)
            grids.append(search(wanted[rows] + shift, importance[rows]))
            members = in_order[:length]
        scales, zeros = (part[members, 0] for part in grids[-1])
        codes[rows], errors[rows] = _round_panel(wanted[rows], carried, local, scales, zeros, scheme.top_code)
    scales, zeros = (torch.cat(parts)[:, 0] for parts in zip(*grids, strict=True))
    return Solution(codes[turn], scales, zeros, in_order if static_groups else in_order[turn])


def _round_panel(
    wanted: Tensor, carried: Tensor, feedback: Tensor, scales: Tensor, zeros: Tensor, top_code: int
) -> tuple[Tensor, Tensor]:
    """The column loop. `carried` is the feedback from earlier panels. Returns codes and errors."""
    targets, errors = wanted + carried, torch.zeros_like(wanted)
    rows = zip(targets, errors, wanted, scales, -zeros, top_code - zeros, strict=True)
    for row, (target, error, weight, scale, lowest, highest) in enumerate(rows):
        target.addmv_(errors[:row].T, feedback[row, :row]).div_(scale).round_().clamp_(lowest, highest)
        torch.addcmul(weight, target, scale, value=-1, out=error)
    return (targets + zeros).to(torch.uint8), errors
