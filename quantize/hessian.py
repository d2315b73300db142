"""Factorizes the Hessian once, with damping, for both the refit and GPTQ's column loop.

Solvers work on batches of weights, [members, inputs, ...], so that many small experts take the launches of one.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from quantgate.core.device import upload
from quantgate.core.errors import RunFailed
from quantgate.kernels import ops

# In a stack's Hessians and weights. It does not follow the free memory, so that a resumed run gives the same bytes.
BATCH_VALUES = {"cpu": 1 << 22, "cuda": 1 << 28}
MAX_DAMP = 10.0
SMALLEST_RETRY_DAMP = 1e-3
# A pivot this small beside the mean diagonal is rounding noise in fp32.
SMALLEST_PIVOT = 1e-6
# A full step fits the calibration text too closely.
REFIT_STEP = 0.9
# Times inputs per token, which is how much of the Hessian is chance.
SHRINKAGE = 2.5
MOVED_AT_ONCE = 1 << 24


def solve_batch_size(inputs: int, outputs: int, device: torch.device) -> int:
    return max(1, BATCH_VALUES[device.type] // (inputs * (inputs + outputs)))


def products(left: Tensor, right: Tensor) -> Tensor:
    """Multiply member by member, in fp32. A lone member takes the library that this CPU multiplies by fastest."""
    return ops.matmul(left[0], right[0])[None] if len(left) == 1 else left @ right


def rows_of(stack: Tensor, rows: Tensor) -> Tensor:
    """Return each member's own `rows`, which are [members, count]."""
    return stack[torch.arange(len(stack), device=stack.device)[:, None], rows]


class HessianFactor(NamedTuple):
    """For each member of a batch, `root @ root.T` is the damped Hessian with its inputs in `order`, over `unit`."""

    root: Tensor  # Upper triangular.
    order: Tensor
    unit: Tensor  # [members, 1, 1]
    damps: list[float]


def factorize(
    hessian: Tensor, damp: float, order: Tensor, shrinkages: list[float], modules: Sequence[str]
) -> HessianFactor:
    """Add `damp` times the mean diagonal, and more to a member for as long as its factorization fails.

    A shrinkage enlarges each input's own entry, so that chance correlations between inputs count less.
    """
    unit = hessian.diagonal(dim1=1, dim2=2).double().mean(1).float()[:, None, None]
    unit, damps = unit.where(unit > 0, 1.0), [damp] * len(hessian)
    # The Cholesky factor of the reversed matrix, reversed, is the inverse of GPTQ's factor of H⁻¹.
    backwards = order.flip(1)
    while max(damps) <= MAX_DAMP:
        # Symmetric, so its transpose is the same matrix in the order that LAPACK can overwrite.
        lower = _reordered(hessian, backwards).div_(unit).mT
        shrinkage, added = upload(torch.tensor([shrinkages, damps], dtype=torch.float32), hessian.device)[..., None]
        pivots = lower.diagonal(dim1=1, dim2=2).mul_(1 + shrinkage).add_(added)
        _, failures = torch.linalg.cholesky_ex(lower, out=(lower, order.new_empty(len(order), dtype=torch.int32)))
        succeeded = ((failures == 0) & (pivots.square().amin(1) > SMALLEST_PIVOT)).tolist()
        if all(succeeded):
            _reverse_(lower.mT.view(len(lower), -1))
            return HessianFactor(lower, order, unit, damps)
        del lower, pivots
        damps = [old if ok else max(10 * old, SMALLEST_RETRY_DAMP) for old, ok in zip(damps, succeeded, strict=True)]
    module = modules[damps.index(max(damps))]
    raise RunFailed(f"{module}: its Hessian cannot be factorized, even with a damping of {MAX_DAMP}.")


def _reordered(matrices: Tensor, order: Tensor) -> Tensor:
    """Permute both axes in steps. Indexed on both at once, CUDA would take four times the matrix's memory."""
    result, step = matrices.new_empty(matrices.shape), max(1, MOVED_AT_ONCE // order.numel())
    for rows, part in zip(order.split(step, 1), result.split(step, 1), strict=True):
        torch.gather(rows_of(matrices, rows), 2, order[:, None].expand_as(part), out=part)
    return result


def _reverse_(values: Tensor) -> None:
    """Reverse each row in place."""
    length, step = values.shape[1], max(1, MOVED_AT_ONCE // len(values))
    for start in range(0, length // 2, step):
        stop = min(start + step, length // 2)
        front, back = values[:, start:stop], values[:, length - stop : length - start]
        held = front.flip(1)
        front.copy_(back.flip(1))
        back.copy_(held)


def refit(weight: Tensor, factor: HessianFactor, cross: Tensor, bound: Tensor) -> Tensor:
    """Move toward the least-squares weights that make up for the error of all that ran before.

    `cross` is Xᵀ·(the source model's output − X·weight), where X is the quantized model's input.
    No output's weights move further than its `bound`.
    """
    half = torch.linalg.solve_triangular(factor.root, rows_of(cross, factor.order).div_(factor.unit), upper=True)
    step = torch.linalg.solve_triangular(factor.root.mT, half, upper=False)
    step *= (bound / step.norm(dim=1, keepdim=True).clamp(min=1e-30)).clamp(max=REFIT_STEP)
    return rows_of(step, factor.order.argsort()).add_(weight)
