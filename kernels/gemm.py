"""Chooses a Triton GEMM by the number of rows, and launches it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from quantgate.kernels import reference, triton_gemm
from quantgate.kernels.layout import Operand

# Each part of a split sum is a whole number of these, so that every tile divides it.
SPAN_UNIT = 128
MAX_PARTS = 32
ADDING_TILE = 512
DEQUANTIZE_TILE = {"TILE_N": 512, "TILE_K": 32}
OPTIONS = {"enable_fp_fusion": True}


class Tile(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int

    @property
    def sizes(self) -> dict[str, int]:
        return {"TILE_M": self.rows, "TILE_N": self.outputs, "TILE_K": self.inputs}

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages}


@dataclass(frozen=True, eq=False)
class KernelVariant:
    name: str
    max_rows: int
    kernel: Any
    # K is split until outputs × parts reaches this, so that a narrow layer still fills the GPU.
    breadth: int
    tiles: tuple[Tile, ...]

    def span(self, inputs: int, outputs: int) -> int:
        """The inputs of one part. It follows from the shape alone, so tuning cannot change the parts."""
        parts = max(1, min(self.breadth // outputs, MAX_PARTS))
        return triton.cdiv(inputs, parts * SPAN_UNIT) * SPAN_UNIT


# With more rows than the last takes, the weight is unpacked once for a dense product.
PATHS = (
    KernelVariant("GEMV", 1, triton_gemm.gemv_kernel, 1 << 18, (Tile(1, 256, 32, 2, 1), Tile(1, 512, 32, 4, 1))),
    KernelVariant("split-K", 16, triton_gemm.gemm_kernel, 1 << 16, (Tile(16, 128, 64, 4, 3), Tile(16, 64, 128, 4, 3))),
    KernelVariant("wide split-K", 64, triton_gemm.gemm_kernel, 1 << 15, (Tile(64, 128, 64, 8, 3),)),
    KernelVariant("tiled", 256, triton_gemm.gemm_kernel, 0, (Tile(64, 128, 64, 8, 3), Tile(128, 128, 64, 8, 3))),
)


@cache
def _tuned(path: KernelVariant, device: torch.device) -> Any:
    """Times the path's tiles on first meeting a shape, and keeps the winner in Triton's cache on disk."""
    configs = [triton.Config(tile.sizes, **tile.options) for tile in path.tiles]
    return triton.autotune(configs, key=["N", "K", "GROUP", "BITS"], cache_results=True)(path.kernel)


def dequant_matmul(x: Tensor, operand: Operand, tile: Tile | None = None) -> Tensor:
    """`x` is in the order of the operand's rows. A `tile` of the path that it takes overrides the tuning."""
    dtype, interpreted = x.dtype, triton.knobs.runtime.interpret
    # The interpreter computes garbage in bf16 without an error, so there bf16 values travel as fp32.
    if bf16_in_fp32 := dtype == torch.bfloat16 and interpreted:
        x = x.float()
    if interpreted:
        operand = operand._replace(scales=operand.scales.to(dtype).to(x.dtype))
    path = next((path for path in PATHS if len(x) <= path.max_rows), None)
    shared = {"N": operand.words.shape[1], "K": x.shape[1], "GROUP": operand.group, "BITS": operand.bits}
    shared |= {"BF16_IN_FP32": bf16_in_fp32, **OPTIONS}
    with torch.cuda.device_of(x):
        # Tensor cores do not multiply fp32, and no engine serves 2 bits on them.
        if path is None or dtype == torch.float32 or operand.bits == 2:
            return reference.matmul(x, _dequantize(operand, x.dtype, shared)).to(dtype)
        return _fused(x.contiguous(), operand, path, tile or (path.tiles[0] if interpreted else None), shared).to(dtype)


def _fused(x: Tensor, operand: Operand, path: KernelVariant, tile: Tile | None, shared: dict[str, Any]) -> Tensor:
    (rows, inputs), outputs = x.shape, operand.words.shape[1]
    span = path.span(inputs, outputs)
    count, out = triton.cdiv(inputs, span), x.new_empty((rows, outputs))
    parts = out if count == 1 else x.new_empty((count, rows, outputs), dtype=torch.float32)

    def grid(sizes: Mapping[str, int]) -> tuple[int, int]:
        return triton.cdiv(rows, sizes["TILE_M"]) * triton.cdiv(outputs, sizes["TILE_N"]), count

    kernel, chosen = (path.kernel, tile.sizes | tile.options) if tile else (_tuned(path, x.device), {})
    kernel[grid](x, operand.words, operand.scales, operand.zeros, parts, rows, SPAN=span, **shared, **chosen)
    if count > 1:
        adding = triton_gemm.add_parts_kernel[(triton.cdiv(out.numel(), ADDING_TILE),)]
        adding(parts, out, out.numel(), PARTS=count, TILE=ADDING_TILE, **OPTIONS)
    return out


def _dequantize(operand: Operand, dtype: torch.dtype, shared: dict[str, Any]) -> Tensor:
    inputs, outputs = shared["K"], shared["N"]
    weight = operand.words.new_empty((inputs, outputs), dtype=dtype)
    grid = (triton.cdiv(outputs, DEQUANTIZE_TILE["TILE_N"]), triton.cdiv(inputs, DEQUANTIZE_TILE["TILE_K"]))
    triton_gemm.dequantize_kernel[grid](
        operand.words, operand.scales, operand.zeros, weight, **shared, **DEQUANTIZE_TILE
    )
    return weight
