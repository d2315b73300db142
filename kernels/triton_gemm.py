"""Multiplies by packed weights in Triton, with fp32 sums in a fixed order. `gemm.py` launches these kernels."""

import triton
import triton.language as tl

from quantgate.kernels.triton_tiles import by_output, load_tile


@triton.jit(do_not_specialize=["M"])
def gemm_kernel(
    x: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    out: tl.tensor,
    M: int,
    N: int,
    K: int,
    span: int,
    GROUP: tl.constexpr,
    BITS: tl.constexpr,
    PTX: tl.constexpr,
    BF16_IN_FP32: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
) -> None:
    """Part p sums the inputs from p * span into `out[p]`.

    It computes the transpose, since tensor cores take only their first operand from registers.
    """
    dtype: tl.constexpr = x.dtype.element_ty
    tiles_m = tl.cdiv(M, TILE_M)
    # Neighbouring programs read the same weights, which the cache then holds.
    m = (tl.program_id(0) % tiles_m) * TILE_M + tl.arange(0, TILE_M)[None, :]
    first, part = (tl.program_id(0) // tiles_m) * TILE_N, tl.program_id(1)
    rows, total = x + tl.minimum(m, M - 1).to(tl.int64) * K, tl.zeros((TILE_N, TILE_M), dtype=tl.float32)
    for step in range(tl.cdiv(tl.minimum(span, K - part * span), TILE_K)):
        start = part * span + step * TILE_K
        weights = load_tile(
            words, scales, zeros, first, start, N, K, dtype, GROUP, BITS, PTX, BF16_IN_FP32, TILE_N, TILE_K
        )
        k = start + tl.arange(0, TILE_K)[:, None]
        # A mask on many rows costs instructions. On few, it spares the cache.
        inputs = tl.load(rows + k, mask=k < K if TILE_M > 16 else (m < M) & (k < K), other=0.0)
        total = tl.dot(weights, inputs, total, input_precision="ieee")
    n = first + tl.arange(0, TILE_N)[:, None]
    at = (part * M + m).to(tl.int64) * N + n
    tl.store(out + at, by_output(total.to(out.dtype.element_ty)), mask=(m < M) & (n < N))


@triton.jit(do_not_specialize=["count"])
def add_parts_kernel(
    parts: tl.tensor, out: tl.tensor, size: int, count: int, MOST: tl.constexpr, TILE: tl.constexpr
) -> None:
    at = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    total, pointers = tl.zeros((TILE,), dtype=tl.float32), parts + at
    # Unrolled, so that all loads are under way at once.
    for part in tl.static_range(MOST):
        total += tl.load(pointers, mask=at < size * (part < count), other=0.0)
        pointers += size
    tl.store(out + at, total.to(out.dtype.element_ty), mask=at < size)


@triton.jit
def dequantize_kernel(
    words: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    out: tl.tensor,
    N: int,
    K: int,
    GROUP: tl.constexpr,
    BITS: tl.constexpr,
    PTX: tl.constexpr,
    BF16_IN_FP32: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
) -> None:
    """Write the dense weight into `out`, which is [N, K]."""
    dtype: tl.constexpr = out.dtype.element_ty
    first, start = tl.program_id(0) * TILE_N, tl.program_id(1) * TILE_K
    weights = load_tile(words, scales, zeros, first, start, N, K, dtype, GROUP, BITS, PTX, BF16_IN_FP32, TILE_N, TILE_K)
    n, k = first + tl.arange(0, TILE_N)[:, None], start + tl.arange(0, TILE_K)[None, :]
    tl.store(out + n.to(tl.int64) * K + k, by_output(weights), mask=(n < N) & (k < K))
