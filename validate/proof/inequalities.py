"""Gives bounds that hold for every vector x of length at most 1.

Matrices are [inputs, outputs]. docs/internals/proof.md has the argument.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from quantgate.core.device import upload

# Of the power iterations that guess an eigenvalue, and the ratio of two. No bound is wrong for a bad guess.
GUESS_STEPS, BALANCE_STEPS = 48, 6
FIRST_MARGIN = 0.02
# Where to split an output's weights between the two terms of `GatedSum`, in units of their root mean square.
SPLITS = (0.5, 1, 1.5, 2, 3, 4)
# So many outputs get a second bound that is made for them, if the highest is so many times the median.
HOT_OUTPUTS, HOT_RATIO = 16, 1.5
VALUES_AT_ONCE = 1 << 24
TINY = 1e-30


def _slab_width(matrix: Tensor) -> int:
    return max(1, VALUES_AT_ONCE // len(matrix))


def _guess_eigenvalue(multiply: Callable[[Tensor], Tensor], like: Tensor, steps: int) -> Tensor:
    start = torch.randn(len(like), generator=torch.Generator().manual_seed(0), dtype=like.dtype)
    vector = upload(start, like.device)
    for _ in range(steps):
        vector = multiply(vector / vector.norm().clamp(min=TINY))
    return vector.norm().clamp(min=TINY)


def squared_norm(matrix: Tensor, scales: Tensor) -> float:
    """Bound the squared length of `x @ matrix * scales`, which is the largest eigenvalue of a Gram matrix."""
    if len(matrix) > matrix.shape[1]:
        gram = (wide := matrix.double() * scales).T @ wide
    else:
        gram, width = matrix.new_zeros(len(matrix), len(matrix), dtype=torch.float64), _slab_width(matrix)
        for slab, some in zip(matrix.split(width, dim=1), scales.split(width), strict=True):
            gram.addmm_(wide := slab.double().mul_(some), wide.T)
    guess, margin = float(_guess_eigenvalue(gram.mv, gram, GUESS_STEPS)), FIRST_MARGIN
    diagonal = gram.neg_().diagonal().clone()
    # The guess lies below the eigenvalue. A number lies above it just if this difference has a Cholesky factor.
    while (bound := guess * (1 + margin)) < torch.inf:
        gram.diagonal().copy_(diagonal + bound)
        if not torch.linalg.cholesky_ex(gram).info:
            return bound
        margin *= 1.5
    return torch.inf


def products(gate: Tensor, up: Tensor) -> Tensor:
    """Return, for each output i, the most that |x·gate_i| × |x·up_i| can be."""
    return (gate.norm(dim=0) * up.norm(dim=0) + torch.linalg.vecdot(gate, up, dim=0).abs()) / 2


class GatedSum:
    """Bounds sums over i of a weight times (|x·gate_i| + a_i) × (|x·up_i| + b_i).

    `both` has gate and up side by side, and `offsets` has a and b as its rows, which must be positive. Each channel is
    taken in units of its own size, so nothing changes when a factor moves from up to the weights that read it.
    """

    def __init__(self, both: Tensor, offsets: Tensor) -> None:
        self._both, lengths = both, both.norm(dim=0).view(2, -1)
        self._units = lengths + offsets
        self._sizes, self._offsets = self._units.prod(0), offsets / self._units
        self._peaks = products(*both.chunk(2, dim=1)) / self._sizes
        self._cross_peaks = (self._offsets.flip(0) * lengths / self._units).sum(0)

    def bound(self, down: Tensor) -> Tensor:
        """Return a bound for each output j, whose weights are the |down_ij|."""
        bounds = self._bound(down, down.norm(dim=1) * self._sizes)
        highest, hot = bounds.topk(min(HOT_OUTPUTS, len(bounds)))
        # Trained models have a few outputs whose weights are unlike all the others'.
        if highest[0] > HOT_RATIO * bounds.median():
            weights = down[:, hot].abs() * self._sizes[:, None]
            emphasis = (weights * (highest / weights.norm(dim=0).clamp(min=TINY))).amax(1)
            bounds[hot] = highest.minimum(self._bound(down[:, hot], emphasis))
        return bounds

    def _bound(self, down: Tensor, emphasis: Tensor) -> Tensor:
        """Any `emphasis` on the channels gives a bound, which is tight for weights that are in proportion to it."""
        emphasis = (emphasis / emphasis.max().clamp(min=TINY)).clamp(min=1e-12)
        scales = emphasis.sqrt() / self._units
        gate, up = map(_guess_norm, self._both.chunk(2, dim=1), scales)
        balance = torch.stack([up / gate, gate / up]).clamp(1e-6, 1e6)[:, None]
        squares = squared_norm(self._both, (scales * balance.sqrt()).flatten())
        spread = (self._offsets.square() * balance).sum(0) * emphasis
        peaks, bounds = self._peaks * emphasis, []
        for slab in down.split(_slab_width(down), dim=1):
            ratios = slab.abs().mul_((self._sizes / emphasis)[:, None])
            best = (peaks @ ratios).minimum(ratios.amax(0) * (squares / 2))
            unit = ratios.norm(dim=0) / len(ratios) ** 0.5
            for split in SPLITS:
                best = best.minimum(split * unit * (squares / 2) + peaks @ (ratios - split * unit).clamp_(min=0))
            # An offset times the other linear's output, and the two offsets times each other.
            cross = ((self._cross_peaks * emphasis) @ ratios).minimum((spread @ ratios.square() * squares).sqrt())
            bounds.append(best + cross + (self._offsets.prod(0) * emphasis) @ ratios)
        return torch.cat(bounds)


def _guess_norm(matrix: Tensor, scales: Tensor) -> Tensor:
    return _guess_eigenvalue(lambda x: matrix @ (x @ matrix * scales * scales), matrix, BALANCE_STEPS).sqrt()


def summed_heads(values: Tensor, output: Tensor, heads: int) -> Tensor:
    """Bound, for each output j, the sum over heads h of |x_h · values_h · output_hj|."""
    values, output = values.T.unflatten(0, (heads, -1)), output.unflatten(0, (heads, -1))
    step, total = max(1, VALUES_AT_ONCE // output[0].numel()), output.new_zeros(output.shape[2])
    for some_values, some_output in zip(values.split(step), output.split(step), strict=True):
        v, o = some_values.double(), some_output.double()
        total += torch.linalg.vecdot(v @ v.mT @ o, o, dim=1).clamp(min=0).sqrt().sum(0).float()
    return total
