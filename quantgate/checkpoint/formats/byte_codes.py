"""The tensors of FP8, FP4 and W8A8 modules. Every format lays them out alike, under names of its own."""

from collections.abc import Mapping

import torch
from torch import Tensor

from quantgate.checkpoint.formats.codec import FLOATS, Codec, TensorSpec
from quantgate.checkpoint.packed import PackedWeight, consecutive_groups
from quantgate.checkpoint.scheme import FP8, INT, MXFP4, NVFP4, PER_TENSOR, Scheme
from quantgate.checkpoint.tensors import DTYPES

CODE_DTYPES = {INT: "I8", FP8: "F8_E4M3", NVFP4: "U8", MXFP4: "U8"}
SCALE_DTYPES = {INT: FLOATS, FP8: (*FLOATS, "F8_E8M0"), NVFP4: ("F8_E4M3",), MXFP4: ("U8",)}
SCALAR = TensorSpec((1,), other_shape=(), is_fp32_scale=True)


def power_of_two_scales(exponents: Tensor) -> Tensor:
    """From E8M0 bytes."""
    return exponents.view(torch.float8_e8m0fnu).to(torch.bfloat16)


class ByteCodec(Codec):
    """Codes are [outputs, inputs], with two FP4 codes in a byte and the first in its lowest bits."""

    def specs(self, scheme: Scheme, inputs: int, outputs: int) -> dict[str, TensorSpec]:
        names, rows = self.names(scheme), -(-outputs // scheme.block_length(outputs))
        shape = self.scale_shape(scheme, rows, scheme.group_count(inputs))
        scales = TensorSpec(shape, SCALE_DTYPES[scheme.number], is_fp32_scale=True)
        return {
            names.codes: TensorSpec((outputs, -(-inputs * scheme.bits // 8)), (CODE_DTYPES[scheme.number],)),
            names.scales: SCALAR if scheme.block_outputs == PER_TENSOR else scales,
            **dict.fromkeys(filter(None, (names.global_scale, names.input_scale)), SCALAR),
        }

    def encode(self, weight: PackedWeight, scheme: Scheme, dtype: torch.dtype) -> dict[str, Tensor]:
        names, (inputs, outputs) = self.names(scheme), weight.shape
        codes = weight.words.T.contiguous().view(torch.uint8)[:, : -(-inputs * scheme.bits // 8)] ^ scheme.middle_code
        scales = weight.scales.T[:: scheme.block_length(outputs)]
        tensors = {
            names.codes: codes.view(DTYPES[CODE_DTYPES[scheme.number]]),
            names.scales: scales.to(torch.float8_e4m3fn if scheme.number == NVFP4 else dtype),
        }
        if names.global_scale and weight.global_scale is not None:
            tensors[names.global_scale] = weight.global_scale.clone()
        return tensors

    def decode(self, tensors: Mapping[str, Tensor], scheme: Scheme, inputs: int, outputs: int) -> PackedWeight:
        names = self.names(scheme)
        codes, scales = tensors[names.codes].view(torch.uint8) ^ scheme.middle_code, tensors[names.scales]
        words = torch.nn.functional.pad(codes, (0, -codes.shape[1] % 4)).view(torch.int32).T.contiguous()
        if scales.itemsize == 1:
            scales = scales.to(torch.bfloat16) if scheme.number == NVFP4 else power_of_two_scales(scales)
        by_block = scales.reshape(-1, scheme.group_count(inputs))
        scales = by_block.repeat_interleave(scheme.block_length(outputs), 0)[:outputs].T.contiguous()
        global_scale = tensors[names.global_scale].float().reshape(1) if names.global_scale else None
        return PackedWeight(
            words,
            scales,
            torch.full_like(scales, scheme.middle_code, dtype=torch.uint8),
            consecutive_groups(inputs, scheme.group_length(inputs), words.device),
            scheme.bits,
            scheme.floats,
            global_scale if global_scale is None or names.globals_divide else 1 / global_scale,
        )
