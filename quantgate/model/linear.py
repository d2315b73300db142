"""Linear layers on dense or packed weights, rounding where serving engines round."""

import torch
from torch import Tensor, nn

from quantgate.core.collectives import AllGather
from quantgate.kernels import ops
from quantgate.kernels.layout import Operand


class Linear(nn.Module):
    """`weight` is [inputs, outputs], the transpose of what torch's own layer holds."""

    def __init__(self, weight: Tensor | Operand, bias: Tensor | None, tf32: bool = False) -> None:
        super().__init__()
        self.weight = weight
        self.bias = bias
        self._matmul = ops.matmul_tf32 if tf32 else ops.matmul

    def forward(self, x: Tensor) -> Tensor:
        rows, weight = x.reshape(-1, x.shape[-1]), self.weight
        product = ops.dequant_matmul(rows, weight) if isinstance(weight, Operand) else self._matmul(rows, weight)
        return (product if self.bias is None else product + self.bias).reshape(*x.shape[:-1], -1)

    @property
    def nbytes(self) -> int:
        return self.weight.nbytes + (0 if self.bias is None else self.bias.nbytes)

    def dense(self) -> Tensor:
        """The weight of a linear that is not packed."""
        assert isinstance(self.weight, Tensor)
        return self.weight


class Joined(nn.Module):
    """Several linears in the place of one whose outputs lie side by side."""

    def __init__(self, members: list[Linear]) -> None:
        super().__init__()
        self.members = members

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([member(x) for member in self.members], dim=-1)


class SummedOverRanks(nn.Module):
    """A writer under tensor parallelism. Each rank's partial sum is rounded before they are added."""

    def __init__(self, partial: nn.Module, all_gather: AllGather) -> None:
        super().__init__()
        self.partial, self._all_gather = partial, all_gather

    def forward(self, x: Tensor) -> Tensor:
        # An all-reduce in the order of the ranks. A library's own fixes no order.
        return torch.stack(self._all_gather(self.partial(x))).sum(0, dtype=torch.float32).to(x.dtype)
