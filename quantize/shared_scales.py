"""The scales that outputs share: a block's, and NVFP4's global one.

The solver gives each output scales of its own, so that outputs stay independent. What they then share is a power of
two, which only shifts exponents. So nothing is rounded again but values that fall below the format's normal range.
"""

import torch
from torch import Tensor

from quantgate.checkpoint.scheme import NVFP4, Scheme
from quantgate.kernels.minifloats import E4M3, power_of_two_below
from quantgate.quantize.grid import SMALLEST_FP16, QuantizedWeight, slabs

# For a weight that is all zero.
MOST_GLOBAL_SCALE = 2.0**40


def share_scales(
    quantized: QuantizedWeight, scheme: Scheme, tensors: list[slice]
) -> tuple[QuantizedWeight, Tensor | None]:
    """Returns any global scale too, which is one for the whole solve. Blocks start anew in each of `tensors`."""
    if scheme.number == NVFP4:
        global_scale = power_of_two_below(E4M3.largest / quantized.scales.max()).clamp(max=MOST_GLOBAL_SCALE).reshape(1)
        # Marlin takes a smaller scale for zero.
        scales = quantized.scales.maximum(2.0**E4M3.min_exponent / global_scale)
        return _with_scales(quantized, scales, scheme), global_scale
    if scheme.block_outputs == 1:
        return quantized, None
    scales = torch.cat([_largest_in_block(quantized.scales[:, part], scheme.block_outputs) for part in tensors], dim=1)
    return _with_scales(quantized, scales.clamp(min=SMALLEST_FP16), scheme), None


def _largest_in_block(scales: Tensor, length: int) -> Tensor:
    blocks = torch.nn.functional.pad(scales, (0, -scales.shape[1] % length)).unflatten(1, (-1, length))
    return blocks.amax(2).repeat_interleave(length, 1)[:, : scales.shape[1]]


def _with_scales(quantized: QuantizedWeight, scales: Tensor, scheme: Scheme) -> QuantizedWeight:
    assert scheme.floats
    for part in slabs(quantized.codes):
        values = quantized.outputs(part).values(scheme)
        quantized.codes[:, part] = scheme.floats.encode(values.div_(scales[:, part][quantized.groups]))
    return quantized._replace(scales=scales)
