"""Triton dequant-GEMM kernels. Each sums in fp32, in a fixed order, with no atomics. `gemm.py` launches them."""

import triton
import triton.language as tl

from quantgate.kernels import reference

RUN = tl.constexpr(reference.RUN)


@triton.jit
def round_to(values: tl.tensor, dtype: tl.constexpr, BF16_IN_FP32: tl.constexpr) -> tl.tensor:
    if BF16_IN_FP32:
        # To the nearest bf16 value, ties to even, with integer arithmetic alone.
        raw = values.to(tl.int32, bitcast=True)
        values = ((raw + 0x7FFF + ((raw >> 16) & 1)) & -0x10000).to(tl.float32, bitcast=True)
    return values.to(dtype)


@triton.jit
def by_word(values: tl.tensor, WORDS: tl.constexpr) -> tl.tensor:
    """[runs, 1, columns] to [runs * WORDS, columns]."""
    RUNS: tl.constexpr = values.shape[0]
    COLUMNS: tl.constexpr = values.shape[2]
    return values.broadcast_to(RUNS, WORDS, COLUMNS).reshape(RUNS * WORDS, COLUMNS)


@triton.jit
def load_words(
    words: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    start: tl.tensor,
    n: tl.tensor,
    K: tl.constexpr,
    N: tl.constexpr,
    GROUP: tl.constexpr,
    dtype: tl.constexpr,
    BITS: tl.constexpr,
    TILE_K: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The words of TILE_K inputs from `start`, each with its scale and offset. Past K, scales are zero."""
    PER_WORD: tl.constexpr = 32 // BITS
    row = start // PER_WORD + tl.arange(0, TILE_K // PER_WORD)[:, None]
    packed = tl.load(words + row.to(tl.int64) * N + n, mask=(row < K // PER_WORD) & (n < N), other=0)
    SHARING: tl.constexpr = TILE_K if GROUP % TILE_K == 0 else RUN
    k = start + tl.arange(0, TILE_K // SHARING)[:, None, None] * SHARING
    at, inside = (k // GROUP).to(tl.int64) * N + n, (k < K) & (n < N)
    scale = tl.load(scales + at, mask=inside, other=0.0).to(tl.float32).to(dtype).to(tl.float32)
    if zeros is None:
        offset = scale * -(3 << (BITS - 1))
    else:
        offset = scale * -(tl.load(zeros + at, mask=inside, other=0).to(tl.float32) + (1 << BITS))
    return packed, by_word(scale, SHARING // PER_WORD), by_word(offset, SHARING // PER_WORD)


@triton.jit
def field_weights(
    packed: tl.tensor, scale: tl.tensor, offset: tl.tensor, FIELD: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    """One field of each word, as fp32 weights. With 16-bit scales they are exact.

    A code at the top of the mantissa of 2**BITS reads as 2**BITS + code, which saves a conversion.
    """
    MOVE: tl.constexpr = 23 - BITS - FIELD * BITS
    moved = packed << MOVE if MOVE >= 0 else packed >> -MOVE
    biased = (moved & (((1 << BITS) - 1) << (23 - BITS))) | ((127 + BITS) << 23)
    return biased.to(tl.float32, bitcast=True) * scale + offset


@triton.jit
def joined_fields(
    packed: tl.tensor,
    scale: tl.tensor,
    offset: tl.tensor,
    FIRST: tl.constexpr,
    STEP: tl.constexpr,
    BITS: tl.constexpr,
) -> tl.tensor:
    """The fields FIRST, FIRST + STEP and so on, along new last axes of 2. Flattened, they are in order."""
    if STEP == 32 // BITS:
        weights = field_weights(packed, scale, offset, FIRST, BITS)
    else:
        even = joined_fields(packed, scale, offset, FIRST, 2 * STEP, BITS)
        weights = tl.join(even, joined_fields(packed, scale, offset, FIRST + STEP, 2 * STEP, BITS))
    return weights


@triton.jit
def gemv_kernel(
    x: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    out: tl.tensor,
    M: int,
    N: tl.constexpr,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    BITS: tl.constexpr,
    BF16_IN_FP32: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
) -> None:
    """One row, without tensor cores. Part p sums the inputs from p * SPAN into `out[p]`."""
    PER_WORD: tl.constexpr = 32 // BITS
    dtype: tl.constexpr = x.dtype.element_ty
    n, part = tl.program_id(0) * TILE_N + tl.arange(0, TILE_N), tl.program_id(1)
    total = tl.zeros((TILE_K // PER_WORD, TILE_N), dtype=tl.float32)
    for step in range(0, SPAN, TILE_K):
        start = part * SPAN + step
        packed, scale, offset = load_words(words, scales, zeros, start, n, K, N, GROUP, dtype, BITS, TILE_K)
        k = start + tl.arange(0, TILE_K // PER_WORD)[:, None] * PER_WORD
        for field in tl.static_range(PER_WORD):
            weights = round_to(field_weights(packed, scale, offset, field, BITS), dtype, BF16_IN_FP32)
            total += tl.load(x + k + field, mask=k < K, other=0.0).to(tl.float32) * weights.to(tl.float32)
    tl.store(out + part.to(tl.int64) * N + n, tl.sum(total, 0).to(out.dtype.element_ty), mask=n < N)


@triton.jit
def gemm_kernel(
    x: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    out: tl.tensor,
    M: int,
    N: tl.constexpr,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    BITS: tl.constexpr,
    BF16_IN_FP32: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
) -> None:
    """As `gemv_kernel`, on tensor cores. It computes the transpose: weights then fill their wide side."""
    dtype: tl.constexpr = x.dtype.element_ty
    tiles_m = tl.cdiv(M, TILE_M)
    # Neighbouring programs read the same weights, which the cache then holds.
    m = ((tl.program_id(0) % tiles_m) * TILE_M + tl.arange(0, TILE_M)).to(tl.int64)[None, :]
    n, part = (tl.program_id(0) // tiles_m) * TILE_N + tl.arange(0, TILE_N), tl.program_id(1)
    total = tl.zeros((TILE_N, TILE_M), dtype=tl.float32)
    for step in range(0, SPAN, TILE_K):
        start = part * SPAN + step
        packed, scale, offset = load_words(words, scales, zeros, start, n, K, N, GROUP, dtype, BITS, TILE_K)
        # Rounding comes last: Triton 3.9 crashes for sm_100 on a dot whose operand is a reshape.
        weights = joined_fields(packed.T, scale.T, offset.T, 0, 1, BITS).reshape(TILE_N, TILE_K)
        weights = round_to(weights, dtype, BF16_IN_FP32)
        k = start + tl.arange(0, TILE_K)[:, None]
        inputs = tl.load(x + m * K + k, mask=(m < M) & (k < K), other=0.0)
        total = tl.dot(weights, inputs, total, input_precision="ieee")
    at = (part * M + m) * N + n[:, None]
    tl.store(out + at, total.to(out.dtype.element_ty), mask=(m < M) & (n[:, None] < N))


@triton.jit
def add_parts_kernel(parts: tl.tensor, out: tl.tensor, size: int, PARTS: tl.constexpr, TILE: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    total, pointers = tl.zeros((TILE,), dtype=tl.float32), parts + at
    for _ in range(PARTS):
        total += tl.load(pointers, mask=at < size, other=0.0)
        pointers += size
    tl.store(out + at, total.to(out.dtype.element_ty), mask=at < size)


@triton.jit
def dequantize_kernel(
    words: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    out: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    BITS: tl.constexpr,
    BF16_IN_FP32: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
) -> None:
    PER_WORD: tl.constexpr = 32 // BITS
    dtype: tl.constexpr = out.dtype.element_ty
    n, start = tl.program_id(0) * TILE_N + tl.arange(0, TILE_N), tl.program_id(1) * TILE_K
    packed, scale, offset = load_words(words, scales, zeros, start, n, K, N, GROUP, dtype, BITS, TILE_K)
    k = start + tl.arange(0, TILE_K // PER_WORD)[:, None] * PER_WORD
    for field in tl.static_range(PER_WORD):
        weights = round_to(field_weights(packed, scale, offset, field, BITS), dtype, BF16_IN_FP32)
        tl.store(out + (k + field).to(tl.int64) * N + n[None, :], weights, mask=(k < K) & (n[None, :] < N))
