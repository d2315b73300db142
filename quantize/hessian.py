"""One damped factorization of the Hessian, which serves both the refit and GPTQ's column loop."""

from typing import NamedTuple

import torch
from torch import Tensor

from quantgate.core.errors import RunFailed

MAX_DAMP = 10.0
SMALLEST_RETRY_DAMP = 1e-3
# A pivot this small beside the mean diagonal is rounding noise in fp32.
SMALLEST_PIVOT = 1e-6
# A full step fits the calibration text too closely.
REFIT_STEP = 0.9
MOVED_AT_ONCE = 1 << 24


class Factor(NamedTuple):
    """`root @ root.T` is the damped Hessian with its inputs in `order`, over `unit`."""

    root: Tensor  # Upper triangular.
    order: Tensor
    unit: float
    damp: float


def factorize(hessian: Tensor, damp: float, order: Tensor, shrinkage: float = 0) -> Factor:
    """Add `damp` times the mean diagonal, and more for as long as the factorization fails.

    `shrinkage` enlarges each input's own entry, so that chance correlations between inputs count less.
    """
    unit = float(hessian.diagonal().double().mean()) or 1.0
    # The Cholesky factor of the reversed matrix, reversed, is the inverse of GPTQ's factor of H⁻¹.
    backwards = order.flip(0)
    while damp <= MAX_DAMP:
        # Symmetric, so its transpose is the same matrix in the order that LAPACK can overwrite.
        lower = _reordered(hessian, backwards).div_(unit).T
        lower.diagonal().mul_(1 + shrinkage).add_(damp)
        _, failed = torch.linalg.cholesky_ex(lower, out=(lower, order.new_empty((), dtype=torch.int32)))
        if not failed and lower.diagonal().square().min() > SMALLEST_PIVOT:
            _reverse_(lower.T.view(-1))
            return Factor(lower, order, unit, damp)
        del lower
        damp = max(10 * damp, SMALLEST_RETRY_DAMP)
    raise RunFailed(f"its Hessian cannot be factorized, even with a damping of {MAX_DAMP}")


def _reordered(matrix: Tensor, order: Tensor) -> Tensor:
    """Indexed on both axes at once, CUDA would spell out both indices, in four times the matrix's memory."""
    result, step = matrix.new_empty(matrix.shape), max(1, MOVED_AT_ONCE // len(order))
    for rows, part in zip(order.split(step), result.split(step), strict=True):
        torch.gather(matrix[rows], 1, order.expand_as(part), out=part)
    return result


def _reverse_(values: Tensor) -> None:
    half = len(values) // 2
    for start in range(0, half, MOVED_AT_ONCE):
        stop = min(start + MOVED_AT_ONCE, half)
        front, back = values[start:stop], values[len(values) - stop : len(values) - start]
        held = front.flip(0)
        front.copy_(back.flip(0))
        back.copy_(held)


def refit(weight: Tensor, factor: Factor, cross: Tensor, reach: Tensor) -> Tensor:
    """Move toward the least-squares weights that make up for the error of all that ran before.

    `cross` is Xᵀ·(the source model's output − X·weight), where X is the quantized model's input.
    No output's weights move further than its `reach`.
    """
    half = torch.linalg.solve_triangular(factor.root, cross[factor.order] / factor.unit, upper=True)
    step = torch.linalg.solve_triangular(factor.root.T, half, upper=False)
    return weight.index_add(0, factor.order, step * (reach / step.norm(dim=0).clamp(min=1e-30)).clamp(max=REFIT_STEP))
