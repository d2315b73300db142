"""Chooses the Triton GEMM's tile by the number of rows, and launches it."""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from quantgate.kernels import reference, triton_gemm, triton_tiles
from quantgate.kernels.layout import BLOCK_INPUTS, BLOCK_OUTPUTS, Operand

MAX_PARTS = 16
ADDING_TILE = 512
TILING_BLOCKS = 8
DEQUANTIZE_TILE = {"TILE_N": 64, "TILE_K": 128}
OPTIONS = {"enable_fp_fusion": True}
# An older ptxas reuses the registers that a pipelined wgmma is still reading (triton-lang/triton#9433).
PTXAS_WITH_SAFE_WGMMA = (13, 3)


class Tile(NamedTuple):
    max_rows: int
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int
    # K is split until there are this many programs, so that a narrow layer still fills the GPU.
    programs: int

    @property
    def sizes(self) -> dict[str, int]:
        return {"TILE_M": self.rows, "TILE_N": self.outputs, "TILE_K": self.inputs}

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages}

    def span(self, inputs: int, outputs: int, parts: int | None = None) -> int:
        """Return the inputs of one part. By default that follows from the weight's shape alone, whatever the GPU."""
        parts = parts or max(1, min(self.programs // triton.cdiv(outputs, self.outputs), MAX_PARTS))
        return triton.cdiv(inputs, parts * self.inputs) * self.inputs


# These fit every target. With more rows than the last takes, the weight is unpacked once for a dense product.
TILES = (
    Tile(16, 16, 128, 128, 4, 4, 528),
    Tile(64, 64, 128, 64, 4, 3, 264),
    Tile(1024, 128, 128, 64, 8, 3, 0),
)
# By major compute capability, for weights that are unpacked in 16 bits. These tensor cores read activations from
# shared memory, which leaves registers for larger tiles.
OWN_TILES = dict.fromkeys((9, 10), (TILES[0], Tile(64, 64, 128, 128, 4, 3, 264), Tile(1024, 128, 256, 128, 8, 3, 0)))


@cache
def tiles_for(major: int | None, in_16_bits: bool) -> tuple[Tile, ...]:
    """Return the tiles for an NVIDIA card of this major compute capability, or with None for any other device."""
    tiles = OWN_TILES[major] if in_16_bits and major in OWN_TILES else TILES
    if major == 9 and ptxas_version(90) < PTXAS_WITH_SAFE_WGMMA:
        # With one stage, a turn's inputs wait in registers. The tallest tile would spill them, so it takes fewer.
        *short, tall = (tile._replace(stages=1) for tile in tiles)
        return (*short, tall._replace(inputs=TILES[-1].inputs))
    return tiles


def ptxas_version(arch: int) -> tuple[int, ...]:
    """Return the version of the assembler that Triton runs for this target, which the environment can replace."""
    from triton.backends.nvidia.compiler import get_ptxas

    return tuple(map(int, get_ptxas(arch).version.split(".")))


def tile_words(operand: Operand) -> Tensor:
    words, outputs = operand.words.contiguous(), operand.shape[1]
    inputs = len(words) * 32 // operand.bits
    blocks = triton.cdiv(outputs, BLOCK_OUTPUTS), triton.cdiv(inputs, BLOCK_INPUTS)
    tiled = words.new_empty((*blocks, BLOCK_OUTPUTS * BLOCK_INPUTS * operand.bits // 32))
    with torch.cuda.device_of(words):
        launch = triton_tiles.tile_kernel[triton.cdiv(blocks[0], TILING_BLOCKS), blocks[1]]
        launch(words, tiled, outputs, inputs, BITS=operand.bits, BLOCKS=TILING_BLOCKS, **OPTIONS)
    return tiled


def unpacks_in_16_bits(dtype: torch.dtype, bits: int) -> bool:
    """Say whether codes are unpacked in 16 bits. That needs an NVIDIA card, and bf16 is too short for 8-bit codes."""
    return dtype == torch.float16 or (dtype == torch.bfloat16 and bits < 8)


def dequant_matmul(x: Tensor, operand: Operand, parts: int | None = None) -> Tensor:
    """Multiply `x`, which is in the order of the operand's rows. `parts` overrides how often K is split."""
    dtype, interpreted = x.dtype, triton.knobs.runtime.interpret
    # The interpreter computes garbage in bf16 without an error, so there bf16 values travel as fp32.
    if bf16_in_fp32 := dtype == torch.bfloat16 and interpreted:
        x = x.float()
    if interpreted:
        operand = operand._replace(scales=operand.scales.to(dtype).to(x.dtype))
    words = operand.words if operand.is_tiled else tile_words(operand)
    weight = tuple(None if field is None else field.contiguous() for field in (words, operand.scales, operand.zeros))
    shared = {"N": operand.shape[1], "K": x.shape[1], "GROUP": operand.group, "BITS": operand.bits}
    has_ptx = not interpreted and torch.version.hip is None
    shared |= {"PTX": has_ptx and unpacks_in_16_bits(dtype, operand.bits), "BF16_IN_FP32": bf16_in_fp32, **OPTIONS}
    tiles = tiles_for(torch.cuda.get_device_capability(x.device)[0] if has_ptx else None, shared["PTX"])
    tile = next((tile for tile in tiles if len(x) <= tile.max_rows), None)
    with torch.cuda.device_of(x):
        # Tensor cores do not multiply fp32, and no engine serves 2 bits on them.
        if tile is None or dtype == torch.float32 or operand.bits == 2:
            return reference.matmul(x, _dequantize(weight, x, shared).T).to(dtype)
        return _fused(x.contiguous(), weight, tile, tile.span(shared["K"], shared["N"], parts), shared).to(dtype)


def _fused(x: Tensor, weight: tuple[Tensor | None, ...], tile: Tile, span: int, shared: dict[str, Any]) -> Tensor:
    (rows, inputs), outputs = x.shape, shared["N"]
    count, out = triton.cdiv(inputs, span), x.new_empty((rows, outputs))
    parts = out if count == 1 else x.new_empty((count, rows, outputs), dtype=torch.float32)
    launch = triton_gemm.gemm_kernel[triton.cdiv(rows, tile.rows) * triton.cdiv(outputs, tile.outputs), count]
    launch(x, *weight, parts, rows, span=span, **shared, **tile.sizes, **tile.options)
    if count > 1:
        adding = triton_gemm.add_parts_kernel[(triton.cdiv(out.numel(), ADDING_TILE),)]
        adding(parts, out, out.numel(), count, MOST=MAX_PARTS, TILE=ADDING_TILE, **OPTIONS)
    return out


def _dequantize(weight: tuple[Tensor | None, ...], x: Tensor, shared: dict[str, Any]) -> Tensor:
    inputs, outputs = shared["K"], shared["N"]
    dense = x.new_empty((outputs, inputs))
    grid = (triton.cdiv(outputs, DEQUANTIZE_TILE["TILE_N"]), triton.cdiv(inputs, DEQUANTIZE_TILE["TILE_K"]))
    triton_gemm.dequantize_kernel[grid](*weight, dense, **shared, **DEQUANTIZE_TILE)
    return dense
