"""In decoding on a GPU, launches cost more than arithmetic. So q, k and v take one product, and gate and up another."""

from collections.abc import Iterable
from functools import partial
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from quantgate.kernels import ops
from quantgate.kernels.layout import BLOCK_OUTPUTS, Operand
from quantgate.model.block import Block
from quantgate.model.linear import Linear


class FusedProduct:
    """The first linear to get an input multiplies for all, and the others take their parts."""

    def __init__(self, operand: Operand, widths: list[int]) -> None:
        self._operand, self._widths = operand, widths
        self._input: Tensor | None = None
        self._parts: dict[int, Tensor] = {}

    def part(self, number: int, x: Tensor) -> Tensor:
        if x is not self._input or number not in self._parts:
            product = ops.dequant_matmul(x.reshape(-1, x.shape[-1]), self._operand)
            self._parts = dict(enumerate(product.split(self._widths, dim=1)))
        part = self._parts.pop(number)
        self._input = x if self._parts else None
        # Models take views of a linear's output that need it so.
        return part.contiguous()


def fuse_linears(block: Block) -> None:
    """Those that read the same input, and whose words are in tile order and of one kind."""
    alike: dict[tuple[object, ...], list[tuple[Linear, Operand]]] = {}
    for name, linear in block.linears.items():
        operand, is_plain = linear.matrix, linear.part is None and linear.quantize is None
        if is_plain and isinstance(operand, Operand) and _can_join(operand):
            alike.setdefault((block.layout.linears[name].group, operand.variant), []).append((linear, operand))
    while alike:
        if len(members := alike.popitem()[1]) > 1:
            _fuse(*zip(*members, strict=True))


def _can_join(operand: Operand) -> bool:
    return operand.is_tiled and operand.order is None and operand.shape[1] % BLOCK_OUTPUTS == 0


def _fuse(linears: Iterable[Linear], operands: tuple[Operand, ...]) -> None:
    """Each linear is left with a view of the joined weight, so no memory is added."""
    zeros = [operand.zeros for operand in operands if operand.zeros is not None]
    joined = operands[0]._replace(
        words=torch.cat([operand.words for operand in operands]),
        scales=torch.cat([operand.scales for operand in operands], dim=1),
        zeros=torch.cat(zeros, dim=1) if zeros else None,
    )
    product = FusedProduct(joined, widths := [operand.shape[1] for operand in operands])
    for number, (linear, (start, stop)) in enumerate(zip(linears, pairwise([0, *accumulate(widths)]), strict=True)):
        linear.fused = partial(product.part, number)
        linear.matrix = joined._replace(
            words=joined.words[start // BLOCK_OUTPUTS : stop // BLOCK_OUTPUTS],
            scales=joined.scales[:, start:stop],
            zeros=None if joined.zeros is None else joined.zeros[:, start:stop],
        )
