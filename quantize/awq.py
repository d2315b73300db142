"""Implements the clipping of AWQ (Lin et al., 2023). Its folds are in `smoothing.py`."""

from collections.abc import Sequence

from torch import Tensor

from quantgate.checkpoint.numbers import QuantizedWeight
from quantgate.checkpoint.scheme import Scheme
from quantgate.quantize.grid import in_groups, round_to_grid, search_grid


def clip_and_round(
    weight: Tensor, hessian: Tensor, scheme: Scheme, signed: bool, factors: Sequence[float]
) -> QuantizedWeight:
    """Choose each group's range for the least error in that group's share of the output."""
    by_group = (-1, scheme.group_length(weight.shape[-2]))
    blocks = hessian.unflatten(-1, by_group).unflatten(-3, by_group).diagonal(dim1=-4, dim2=-2).movedim(-1, -3)
    blocks = blocks.contiguous()
    grid = search_grid(in_groups(weight, scheme), scheme, lambda error: blocks @ error, signed, factors)
    return round_to_grid(weight, grid, scheme)
