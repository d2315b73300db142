"""Defines the one in-memory form of a quantized weight, whichever format it comes from or goes to."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from quantgate.kernels import layout, ops, reference
from quantgate.kernels.layout import field_width
from quantgate.kernels.minifloats import E4M3, Minifloat

# vLLM's floor for a dynamic FP8 scale.
LEAST_FP8_SCALE = 1 / (448 * 512)


def consecutive_groups(inputs: int, length: int, device: torch.device) -> Tensor:
    return torch.arange(inputs, dtype=torch.int32, device=device) // length


@dataclass(frozen=True, eq=False)
class PackedWeight:
    """Holds `weight[k, n] = (code[k, n] - zeros[groups[k], n]) * scales[groups[k], n]`, for K inputs, N outputs.

    With `floats`, a code stands for that format's number, and the zero points are 0.
    """

    words: Tensor  # int32 [ceil(K * bits / 32), N]
    scales: Tensor  # float [G, N]
    zeros: Tensor  # uint8 [G, N]
    groups: Tensor  # int32 [K]
    bits: int  # Of a field in a word. 3-bit codes sit in 4-bit fields.
    floats: Minifloat | None = None
    # NVFP4's, which divides all scales.
    global_scale: Tensor | None = None  # fp32 [1]
    # Whether it is served beside FP8 activations, although its codes are integers.
    products_in_fp8: bool = False

    @classmethod
    def from_codes(cls, codes: Tensor, scales: Tensor, zeros: Tensor, groups: Tensor, bits: int) -> "PackedWeight":
        width = field_width(bits)
        return cls(ops.pack(codes, width), scales, zeros.to(torch.uint8), groups.to(torch.int32), width)

    @classmethod
    def side_by_side(cls, parts: list["PackedWeight"]) -> "PackedWeight":
        """Join the outputs of weights whose inputs are grouped alike, and that share any global scale."""
        if len(parts) == 1:
            return parts[0]
        fields = zip(*((part.words, part.scales, part.zeros) for part in parts), strict=True)
        words, scales, zeros = (torch.cat(field, dim=1) for field in fields)
        return replace(parts[0], words=words, scales=scales, zeros=zeros)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.groups), self.words.shape[1]

    @property
    def device(self) -> torch.device:
        return self.words.device

    @property
    def nbytes(self) -> int:
        return sum(field.nbytes for field in vars(self).values() if isinstance(field, Tensor))

    def full_scales(self) -> Tensor:
        """Return the scales in fp32, with any global scale applied."""
        return self.scales.float() if self.global_scale is None else self.scales.float() / self.global_scale

    def operand(self) -> layout.Operand:
        """Prepare integer codes for products.

        In activation order that makes a sorted copy, so keep only one of the two.
        """
        return layout.prepare(self.words, self.scales, self.zeros, self.groups, self.bits)

    def codes(self) -> Tensor:
        return ops.unpack(self.words, self.bits, len(self.groups))

    def stream(self, bits: int) -> Tensor:
        """Return the words as files hold them, with codes of `bits` and no room between."""
        return self.words if bits == self.bits else ops.pack(self.codes(), bits)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        if self.floats:
            return ops.unpack_floats(self.words, self.full_scales(), self.groups, self.floats, dtype)
        if self.products_in_fp8:
            return self._in_fp8().to(dtype)
        return reference.dequantize(self.words, self.scales, self.zeros, self.groups, self.bits, dtype)

    def _in_fp8(self) -> Tensor:
        """vLLM rounds the groups' scales to FP8, under one for each output. Its kernel rounds code × scale too."""
        scales, reach = self.scales.float(), 1 << (self.bits - 1)
        by_output = (scales.abs().amax(0) / E4M3.largest).clamp(min=LEAST_FP8_SCALE)
        narrow = E4M3.round(E4M3.round(scales / by_output) / reach)
        products = reference.dequantize(self.words, narrow, self.zeros, self.groups, self.bits, torch.float32)
        return E4M3.round(products).mul_(by_output * reach)

    def outputs(self, part: slice | Tensor) -> "PackedWeight":
        return replace(
            self,
            words=self.words[:, part].contiguous(),
            scales=self.scales[:, part].contiguous(),
            zeros=self.zeros[:, part].contiguous(),
        )

    def inputs(self, part: slice) -> "PackedWeight":
        """Keep some inputs and the groups they use. The cut may fall inside a word or a group."""
        used, groups = self.groups[part].unique(return_inverse=True)
        start, stop, _ = part.indices(len(self.groups))
        first, spare = divmod(start, 32 // self.bits)
        words = self.words[first : -(-stop * self.bits // 32)]
        if spare or stop * self.bits % 32:
            words = ops.pack(ops.unpack(words, self.bits, spare + stop - start)[spare:], self.bits)
        return replace(self, words=words.clone(), scales=self.scales[used], zeros=self.zeros[used], groups=groups.int())
