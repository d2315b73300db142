"""Solvers work on stacks, [members, inputs, ...], so that many small experts take the launches of one."""

import torch
from torch import Tensor

from quantgate.kernels import ops

# In a stack's Hessians and weights. It does not follow the free memory, so that a resumed run gives the same bytes.
BATCH_VALUES = {"cpu": 1 << 22, "cuda": 1 << 28}


def solve_batch_size(inputs: int, outputs: int, device: torch.device) -> int:
    return max(1, BATCH_VALUES[device.type] // (inputs * (inputs + outputs)))


def products(left: Tensor, right: Tensor) -> Tensor:
    """Member by member, in fp32. A lone one takes the library that this CPU multiplies by fastest."""
    return ops.matmul(left[0], right[0])[None] if len(left) == 1 else left @ right


def rows_of(stack: Tensor, rows: Tensor) -> Tensor:
    """Each member's own `rows`, which are [members, count]."""
    return stack[torch.arange(len(stack), device=stack.device)[:, None], rows]
