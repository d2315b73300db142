"""Packs codes into 32-bit words and back, and unpacks FP8 and FP4 weights, in Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from quantgate.kernels.minifloats import Minifloat

TILE_WORDS = 16
TILE_COLUMNS = 128
FLOAT_TILE = {"TILE_WORDS": 8, "TILE_COLUMNS": TILE_COLUMNS}


@triton.jit
def pack_kernel(
    codes: tl.tensor,
    words: tl.tensor,
    rows: int,
    columns: int,
    BITS: tl.constexpr,
    TILE_WORDS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    # At most so many codes have bits in one word.
    TOUCHING: tl.constexpr = 32 // BITS + 2 * (32 % BITS > 0)
    word = (tl.program_id(0) * TILE_WORDS + tl.arange(0, TILE_WORDS)).to(tl.int64)[:, None]
    column = (tl.program_id(1) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS))[None, :]
    first, packed = word * 32 // BITS, tl.zeros((TILE_WORDS, TILE_COLUMNS), dtype=tl.int64)
    for field in tl.static_range(TOUCHING):
        row = first + field
        code = tl.load(codes + row * columns + column, mask=(row < rows) & (column < columns), other=0)
        # Eight places further up, so that the first code may start before the word.
        packed |= code.to(tl.int64) << (row * BITS - word * 32 + 8)
    tl.store(words + word * columns + column, (packed >> 8).to(tl.int32), mask=(first < rows) & (column < columns))


@triton.jit
def unpack_kernel(
    words: tl.tensor,
    codes: tl.tensor,
    rows: int,
    columns: int,
    BITS: tl.constexpr,
    TILE_WORDS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    # At most so many codes start in one word.
    STARTING: tl.constexpr = (32 + BITS - 1) // BITS
    word = (tl.program_id(0) * TILE_WORDS + tl.arange(0, TILE_WORDS)).to(tl.int64)[:, None]
    column = (tl.program_id(1) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS))[None, :]
    at, inside = words + word * columns + column, column < columns
    packed = tl.load(at, mask=(word * 32 // BITS < rows) & inside, other=0).to(tl.uint32, bitcast=True).to(tl.int64)
    if 32 % BITS:
        packed |= tl.load(at + columns, mask=((word + 1) * 32 // BITS < rows) & inside, other=0).to(tl.int64) << 32
    for field in tl.static_range(STARTING):
        row = (word * 32 + BITS - 1) // BITS + field
        shift = row * BITS - word * 32
        code = (packed >> shift) & ((1 << BITS) - 1)
        tl.store(codes + row * columns + column, code.to(tl.uint8), mask=(row < rows) & (shift < 32) & inside)


def _launch(kernel: triton.JITFunction, source: Tensor, target: Tensor, rows: int, bits: int) -> Tensor:
    columns = source.shape[1]
    grid = (triton.cdiv(rows * bits, 32 * TILE_WORDS), triton.cdiv(columns, TILE_COLUMNS))
    with torch.cuda.device_of(source):
        kernel[grid](source.contiguous(), target, rows, columns, bits, TILE_WORDS, TILE_COLUMNS, enable_fp_fusion=True)
    return target


def pack(codes: Tensor, bits: int) -> Tensor:
    rows, columns = codes.shape
    words = codes.new_empty((triton.cdiv(rows * bits, 32), columns), dtype=torch.int32)
    return _launch(pack_kernel, codes, words, rows, bits)


def unpack(words: Tensor, bits: int, rows: int) -> Tensor:
    codes = words.new_empty((rows, words.shape[1]), dtype=torch.uint8)
    return _launch(unpack_kernel, words, codes, rows, bits)


@triton.jit
def unpack_floats_kernel(
    words: tl.tensor,
    scales: tl.tensor,
    groups: tl.tensor,
    out: tl.tensor,
    rows: int,
    columns: int,
    BITS: tl.constexpr,
    MANTISSA: tl.constexpr,
    SMALLEST: tl.constexpr,
    LARGEST: tl.constexpr,
    TILE_WORDS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    """Integer arithmetic decodes the codes, so it needs no card with FP8 instructions."""
    PER_WORD: tl.constexpr = 32 // BITS
    SIGN: tl.constexpr = 1 << (BITS - 1)
    word = (tl.program_id(0) * TILE_WORDS + tl.arange(0, TILE_WORDS)).to(tl.int64)[:, None]
    column = (tl.program_id(1) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS))[None, :]
    packed = tl.load(words + word * columns + column, mask=(word * PER_WORD < rows) & (column < columns), other=0)
    for field in tl.static_range(PER_WORD):
        row = word * PER_WORD + field
        inside = (row < rows) & (column < columns)
        code = packed >> (field * BITS)
        magnitude = code & (SIGN - 1)
        exponent = tl.maximum((magnitude >> MANTISSA) - 1, 0)
        size = ((magnitude - (exponent << MANTISSA)) << exponent).to(tl.float32) * SMALLEST
        size = tl.where(size <= LARGEST, size, float("nan"))
        group = tl.load(groups + row, mask=row < rows, other=0).to(tl.int64)
        scale = tl.load(scales + group * columns + column, mask=inside, other=0.0)
        value = tl.where((code & SIGN) == 0, size, -size) * scale
        tl.store(out + row * columns + column, value.to(out.dtype.element_ty), mask=inside)


def float_constants(floats: Minifloat) -> dict[str, float]:
    smallest = 2.0 ** (floats.min_exponent - floats.mantissa)
    return {"BITS": floats.bits, "MANTISSA": floats.mantissa, "SMALLEST": smallest, "LARGEST": floats.largest}


def unpack_floats(words: Tensor, scales: Tensor, groups: Tensor, floats: Minifloat, dtype: torch.dtype) -> Tensor:
    rows, columns = len(groups), words.shape[1]
    # The interpreter's bf16 is wrong, so there torch rounds.
    out = words.new_empty((rows, columns), dtype=torch.float32 if triton.knobs.runtime.interpret else dtype)
    grid = (triton.cdiv(len(words), FLOAT_TILE["TILE_WORDS"]), triton.cdiv(columns, TILE_COLUMNS))
    with torch.cuda.device_of(words):
        tensors = (words.contiguous(), scales.contiguous(), groups.contiguous(), out)
        unpack_floats_kernel[grid](
            *tensors, rows, columns, **float_constants(floats), **FLOAT_TILE, enable_fp_fusion=True
        )
    return out.to(dtype)
