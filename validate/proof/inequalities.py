"""Gives bounds that hold for every vector x of length at most 1.

Matrices are [inputs, outputs]. docs/internals/proof.md has the argument.
"""

import torch
from torch import Tensor

# The bound on an eigenvalue is too high by at most the matrix's size to the power 2 ** -(SQUARINGS + 1).
SQUARINGS = 5
# Where to split a row's weights between the two terms of `weighted_products`, in units of their root mean square.
SPLITS = (0.5, 1, 1.5, 2, 3, 4)
VALUES_AT_ONCE = 1 << 24
TINY = 1e-30


def _slabs(matrix: Tensor) -> tuple[Tensor, ...]:
    return matrix.split(max(1, VALUES_AT_ONCE // len(matrix)), dim=1)


def spectral_norm(matrix: Tensor) -> Tensor:
    """Bound the largest singular value from above. A power iteration's estimate would lie below it."""
    matrix = matrix if len(matrix) <= matrix.shape[1] else matrix.T
    power = matrix.new_zeros(len(matrix), len(matrix), dtype=torch.float64)
    for slab in _slabs(matrix):
        power.addmm_(wide := slab.double(), wide.T)
    bound = power.new_ones(())
    for step in range(SQUARINGS + 1):
        size = power.norm().clamp(min=TINY)
        bound = bound * size ** (0.5 ** (step + 1))
        if step < SQUARINGS:
            power = power.div_(size) @ power
    return bound.float()


def products(gate: Tensor, up: Tensor) -> Tensor:
    """Return, for each output i, the most that |x·gate_i| × |x·up_i| can be."""
    return (gate.norm(dim=0) * up.norm(dim=0) + torch.linalg.vecdot(gate, up, dim=0).abs()) / 2


def weighted_products(gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    """Bound, for each output j, the sum over i of |down_ij| × |x·gate_i| × |x·up_i|.

    It does not change when a factor moves from a channel of `up` to the row of `down` that reads it.
    """
    lengths = [matrix.norm(dim=0).clamp(min=TINY) for matrix in (gate, up)]
    sizes = (lengths[0] * lengths[1]).clamp(min=TINY)
    peaks = products(gate, up) / sizes
    typical = (down.norm(dim=1) * sizes / down.shape[1] ** 0.5).clamp(min=TINY)
    shared = spectral_norm(gate * (typical.sqrt() / lengths[0])) * spectral_norm(up * (typical.sqrt() / lengths[1]))
    bounds = []
    for slab in _slabs(down):
        ratios = slab.abs().mul_((sizes / typical)[:, None])
        best, unit = (peaks * typical) @ ratios, ratios.norm(dim=0) / len(ratios) ** 0.5
        for split in SPLITS:
            best = best.minimum(split * unit * shared + (peaks * typical) @ (ratios - split * unit).clamp_(min=0))
        bounds.append(best)
    return torch.cat(bounds)


def summed_heads(values: Tensor, output: Tensor, heads: int) -> Tensor:
    """Bound, for each output j, the sum over heads h of |x_h · values_h · output_hj|."""
    values, output = values.T.unflatten(0, (heads, -1)), output.unflatten(0, (heads, -1))
    step, total = max(1, VALUES_AT_ONCE // output[0].numel()), output.new_zeros(output.shape[2])
    for some_values, some_output in zip(values.split(step), output.split(step), strict=True):
        v, o = some_values.double(), some_output.double()
        total += torch.linalg.vecdot(v @ v.mT @ o, o, dim=1).clamp(min=0).sqrt().sum(0).float()
    return total
