"""Lays out a packed weight as the GEMM kernels want it, whatever order its file had."""

from typing import NamedTuple

import torch
from torch import Tensor

from quantgate.kernels import reference
from quantgate.kernels.reference import RUN

# Those that can be packed, and those that no code straddles two words in, which the products need.
CODE_WIDTHS, FIELD_WIDTHS = (2, 3, 4, 5, 6, 7, 8), (2, 4, 8)
# Of a block of words in tile order.
BLOCK_OUTPUTS, BLOCK_INPUTS = 16, 64


class Variant(NamedTuple):
    """Holds what sets a packed weight apart for Triton, which compiles the product anew for each variant."""

    bits: int
    group: int
    scale_dtype: torch.dtype
    symmetric: bool

    def __str__(self) -> str:
        zeros = "no zero points" if self.symmetric else "zero points"
        return f"{self.bits} bits, groups of {self.group}, {self.scale_dtype} scales, {zeros}"


class Operand(NamedTuple):
    """Holds a packed weight, ready for products.

    `weight[k, n] = (code[k, n] - zeros[k // group, n]) * scales[k // group, n]`. K and `group` are whole runs.
    """

    words: Tensor  # int32 [K * bits / 32, N], or from `ops.tile` [N / 16, K / 64, a block's words]
    scales: Tensor  # float [G, N]
    zeros: Tensor | None  # uint8 [G, N], or None where each is the middle code.
    # The input that each row is for, or None if they are in order. A row of padding names one past the last.
    order: Tensor | None
    bits: int
    group: int
    inputs: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.inputs, self.scales.shape[1]

    @property
    def variant(self) -> Variant:
        return Variant(self.bits, self.group, self.scales.dtype, self.zeros is None)

    @property
    def is_tiled(self) -> bool:
        return self.words.ndim == 3

    @property
    def nbytes(self) -> int:
        return sum(field.nbytes for field in self if isinstance(field, Tensor))


def field_width(bits: int) -> int:
    return min(width for width in FIELD_WIDTHS if width >= bits)


def check_words(words: Tensor, bits: int, rows: int, widths: tuple[int, ...] = FIELD_WIDTHS) -> None:
    if bits not in widths or words.dtype != torch.int32 or words.shape[0] != -(-rows * bits // 32):
        raise ValueError(f"{words.dtype} {tuple(words.shape)} does not hold {rows} rows of {bits}-bit codes")


def prepare(words: Tensor, scales: Tensor, zeros: Tensor, groups: Tensor, bits: int) -> Operand:
    """Do once, on loading, what would otherwise be a gather in the inner loop. `groups` has each input's group."""
    check_words(words, bits, len(groups))
    if scales.shape != zeros.shape or scales.shape[1] != words.shape[1]:
        raise ValueError("the scales and zeros do not belong to these words")
    inputs, sizes = len(groups), groups.bincount(minlength=len(scales))
    group, order = -(-int(sizes.max()) // RUN) * RUN, None
    position = torch.arange(inputs, device=words.device)
    if inputs % RUN or not torch.equal(groups.long(), position // group):
        by_group, members = groups.long().sort(stable=True)
        rows = by_group * group + position - (sizes.cumsum(0) - sizes)[by_group]
        order = position.new_full((len(scales) * group,), inputs).index_copy_(0, rows, members)
        # Padding gets its zero point as its code, so that its weight is zero.
        codes = zeros.repeat_interleave(group, 0).index_copy_(0, rows, reference.unpack(words, bits, inputs)[members])
        words = reference.pack(codes, bits)
    own_zeros = None if (zeros == 1 << (bits - 1)).all() else zeros.contiguous()
    return Operand(words.contiguous(), scales.contiguous(), own_zeros, order, bits, group, inputs)
