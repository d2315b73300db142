"""Triton dequant-GEMM: a tiled product that sums in fp32, in a fixed order, and rounds once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE_K = 32
TILE_N = 64


@triton.jit
def round_to_bf16(values: tl.tensor) -> tl.tensor:
    """Round fp32 to the nearest bf16 value, ties to even, with integer arithmetic alone."""
    raw = values.to(tl.int32, bitcast=True)
    return ((raw + 0x7FFF + ((raw >> 16) & 1)) & -0x10000).to(tl.float32, bitcast=True)


@triton.jit
def dequant_matmul_kernel(
    x: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    groups: tl.tensor,
    out: tl.tensor,
    M: int,
    N: int,
    K: tl.constexpr,
    BITS: tl.constexpr,
    TILE_IN_ONE_GROUP: tl.constexpr,
    BF16_IN_FP32: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
) -> None:
    PER_WORD: tl.constexpr = 32 // BITS
    m = (tl.program_id(0) * TILE_M + tl.arange(0, TILE_M)).to(tl.int64)[:, None]
    n = (tl.program_id(1) * TILE_N + tl.arange(0, TILE_N))[None, :]
    total = tl.zeros((TILE_M, TILE_N), dtype=tl.float32)
    for start in range(0, K, TILE_K):
        k = start + tl.arange(0, TILE_K)
        inputs = tl.load(x + m * K + k[None, :], mask=(m < M) & (k[None, :] < K), other=0.0)
        inside = (k[:, None] < K) & (n < N)
        packed = tl.load(words + (k // PER_WORD).to(tl.int64)[:, None] * N + n, mask=inside, other=0)
        codes = (packed >> ((k % PER_WORD) * BITS)[:, None]) & ((1 << BITS) - 1)
        if TILE_IN_ONE_GROUP:
            offsets, present = tl.load(groups + start).to(tl.int64) * N + n, n < N
        else:
            offsets, present = tl.load(groups + k, mask=k < K, other=0).to(tl.int64)[:, None] * N + n, inside
        scale = tl.load(scales + offsets, mask=present, other=0.0).to(tl.float32)
        zero = tl.load(zeros + offsets, mask=present, other=0).to(tl.int32)
        # The padding must be zero, not (0 - zero) * scale, which may round to infinity.
        weights = tl.where(inside, (codes - zero).to(tl.float32) * scale, 0.0)
        if BF16_IN_FP32:
            weights = round_to_bf16(weights)
        total = tl.dot(inputs, weights.to(inputs.dtype), total, input_precision="ieee")
    tl.store(out + m * N + n, total.to(out.dtype.element_ty), mask=(m < M) & (n < N))


def dequant_matmul(
    x: Tensor, words: Tensor, scales: Tensor, zeros: Tensor, groups: Tensor, bits: int, run_length: int
) -> Tensor:
    # The interpreter computes garbage in bf16 without an error, so there bf16 values travel as fp32.
    bf16_in_fp32 = x.dtype == torch.bfloat16 and triton.knobs.runtime.interpret
    carrier = torch.float32 if bf16_in_fp32 else x.dtype
    (rows, depth), columns = x.shape, words.shape[1]
    out = x.new_empty((rows, columns), dtype=carrier)
    tile_m = 16 if rows <= 16 else 64
    with torch.cuda.device_of(x):
        dequant_matmul_kernel[triton.cdiv(rows, tile_m), triton.cdiv(columns, TILE_N)](
            x.to(carrier).contiguous(),
            words.contiguous(),
            scales.to(x.dtype).to(carrier).contiguous(),
            zeros.contiguous(),
            groups.contiguous(),
            out,
            rows,
            columns,
            K=depth,
            BITS=bits,
            TILE_IN_ONE_GROUP=run_length % TILE_K == 0 or run_length >= depth,
            BF16_IN_FP32=bf16_in_fp32,
            TILE_M=tile_m,
            TILE_N=TILE_N,
            TILE_K=TILE_K,
        )
    return out.to(x.dtype)
