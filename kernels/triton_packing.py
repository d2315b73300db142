"""Triton kernels that pack codes into 32-bit words and back."""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE_WORDS = 16
TILE_COLUMNS = 128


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
    PER_WORD: tl.constexpr = 32 // BITS
    word = (tl.program_id(0) * TILE_WORDS + tl.arange(0, TILE_WORDS)).to(tl.int64)[:, None]
    column = (tl.program_id(1) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS))[None, :]
    packed = tl.zeros((TILE_WORDS, TILE_COLUMNS), dtype=tl.int32)
    for field in tl.static_range(PER_WORD):
        row = word * PER_WORD + field
        code = tl.load(codes + row * columns + column, mask=(row < rows) & (column < columns), other=0)
        packed |= code.to(tl.int32) << (field * BITS)
    tl.store(words + word * columns + column, packed, mask=(word * PER_WORD < rows) & (column < columns))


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
    PER_WORD: tl.constexpr = 32 // BITS
    word = (tl.program_id(0) * TILE_WORDS + tl.arange(0, TILE_WORDS)).to(tl.int64)[:, None]
    column = (tl.program_id(1) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS))[None, :]
    packed = tl.load(words + word * columns + column, mask=(word * PER_WORD < rows) & (column < columns), other=0)
    for field in tl.static_range(PER_WORD):
        row = word * PER_WORD + field
        code = (packed >> (field * BITS)) & ((1 << BITS) - 1)
        tl.store(codes + row * columns + column, code.to(tl.uint8), mask=(row < rows) & (column < columns))


def _launch(kernel: triton.JITFunction, source: Tensor, target: Tensor, rows: int, bits: int) -> Tensor:
    columns = source.shape[1]
    grid = (triton.cdiv(rows, TILE_WORDS * (32 // bits)), triton.cdiv(columns, TILE_COLUMNS))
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
