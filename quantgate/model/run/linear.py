"""Multiplies by dense or packed weights, and rounds where serving engines round."""

from collections.abc import Callable
from contextlib import suppress
from copy import copy
from functools import cache
from typing import Any, cast

import torch
from torch import Tensor, nn

from quantgate.checkpoint.packed import PackedWeight
from quantgate.kernels import ops
from quantgate.kernels.layout import Operand

# Up to this many rows, linears that are fused share one product.
FUSED_ROWS = 64


class _FrozenProduct(torch.autograd.Function):
    """Passes a gradient to the rows alone, by the same quick product that the forward pass takes."""

    @staticmethod
    def forward(context: Any, rows: Tensor, matrix: Tensor, matmul: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        context.matrix, context.matmul = matrix, matmul
        return matmul(rows, matrix)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return context.matmul(gradients[0], context.matrix.T), None, None


class Linear(nn.Module):
    """Multiplies by `matrix`, which is [inputs, outputs]. With `part`, it reads only those inputs."""

    def __init__(
        self, matrix: Tensor | Operand | PackedWeight, bias: Tensor | None, dtype: torch.dtype, tf32: bool = False
    ) -> None:
        super().__init__()
        self.matrix, self.bias, self.dtype = matrix, bias, dtype
        self.part: slice | None = None
        # Set where an engine quantizes the inputs. It then multiplies the codes, and rounds no weight to `dtype`.
        self.quantize: Callable[[Tensor], Tensor] | None = None
        # Gives this linear's part of a product that it shares with others.
        self.fused: Callable[[Tensor], Tensor] | None = None
        self._matmul = ops.matmul_tf32 if tf32 else ops.matmul

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        rows = rows if self.part is None else rows[:, self.part].contiguous()
        if self.quantize:
            product = self.multiply(self.quantize(rows)).to(x.dtype)
        else:
            product = self.fused(x) if self.fused and len(rows) <= FUSED_ROWS else self.multiply(rows)
        return (product if self.bias is None else product + self.bias).reshape(*x.shape[:-1], product.shape[1])

    def multiply(self, rows: Tensor) -> Tensor:
        matrix = self.matrix
        if isinstance(matrix, Operand):
            return ops.dequant_matmul(rows, matrix)
        matrix = matrix if isinstance(matrix, Tensor) else matrix.dequantize(rows.dtype)
        if rows.requires_grad and not (matrix.requires_grad or matrix.is_mkldnn):
            return _FrozenProduct.apply(rows, matrix, self._matmul)
        return self._matmul(rows, matrix)

    @property
    def weight(self) -> Tensor:
        """Return an empty tensor. Some models read its dtype or device; one that reads values fails the self-check."""
        device = self.matrix.device if isinstance(self.matrix, Tensor) else self.matrix.words.device
        return torch.empty(0, dtype=self.dtype, device=device)

    @property
    def nbytes(self) -> int:
        return self.matrix.nbytes + (0 if self.bias is None else self.bias.nbytes)

    def dense(self) -> Tensor:
        """Return the matrix of a linear that is not packed."""
        assert isinstance(self.matrix, Tensor)
        return self.matrix


class Joined(nn.Module):
    """Runs several linears in the place of one whose outputs lie side by side."""

    def __init__(self, members: list[Linear]) -> None:
        super().__init__()
        self.members = members

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([member(x) for member in self.members], dim=-1)


def is_conv1d(module: nn.Module) -> bool:
    """Say whether this is GPT-2's linear, which stores its weight as [inputs, outputs]."""
    return type(module).__name__ == "Conv1D"


def linear_size(module: nn.Module) -> tuple[int, int] | None:
    """Return the inputs and outputs of a module that is a plain linear, whatever its class."""
    if not (is_conv1d(module) or (isinstance(module, nn.Linear) and _computes_a_linear(cast(Any, type(module))))):
        return None
    rows, columns = module.get_parameter("weight").shape
    return (rows, columns) if is_conv1d(module) else (columns, rows)


@cache
def _computes_a_linear(kind: type[nn.Linear]) -> bool:
    """Some subclasses only spell the product differently. Others are routers, or work in groups."""
    x, weight, bias = torch.arange(3.0)[None], torch.arange(6.0).view(2, 3), torch.ones(2)
    probe = copy(nn.Linear(3, 2, device="meta"))
    vars(probe)["_parameters"] = {"weight": weight, "bias": bias}
    with suppress(Exception):  # A subclass that needs more than a weight and a bias fails in its own way.
        return torch.equal(kind.forward(probe, x), x @ weight.T + bias)
    return False
