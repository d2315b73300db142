"""Stores packed weights in tile order, and unpacks a tile.

A block is 16 outputs by 64 inputs, with its words in the order in which a warp feeds NVIDIA's tensor cores:
[8 pairs of outputs, 4 lanes, a lane's words, the pair's 2 outputs]. Lane t has the inputs 8j + 2t and 8j + 2t + 1,
for j from 0 to 7. Even inputs fill the low halves of its words and odd ones the high halves, so one mask gives a pair.
"""

import triton
import triton.language as tl

from quantgate.kernels import layout, reference

RUN = tl.constexpr(reference.RUN)
BLOCK_N, BLOCK_K = tl.constexpr(layout.BLOCK_OUTPUTS), tl.constexpr(layout.BLOCK_INPUTS)


@triton.jit
def tile_kernel(words: tl.tensor, tiled: tl.tensor, N: int, K: int, BITS: tl.constexpr, BLOCKS: tl.constexpr) -> None:
    """A program fills BLOCKS blocks of the same inputs."""
    PER_WORD: tl.constexpr = 32 // BITS
    WORDS: tl.constexpr = BLOCK_N * BLOCK_K // PER_WORD
    block, at = tl.program_id(0) * BLOCKS + tl.arange(0, BLOCKS)[:, None], tl.arange(0, WORDS)[None, :]
    n = block * BLOCK_N + at // (4 * BITS) * 2 + at % 2
    first = tl.program_id(1) * BLOCK_K + at % BITS // 2 * (4 * PER_WORD) + at // BITS % 4 * 2
    packed = tl.zeros((BLOCKS, WORDS), dtype=tl.int32)
    for pair in tl.static_range(PER_WORD // 2):
        k = first + 8 * pair
        word = tl.load(words + (k // PER_WORD).to(tl.int64) * N + n, mask=(k < K) & (n < N), other=0)
        for odd in tl.static_range(2):
            packed |= ((word >> ((k + odd) % PER_WORD * BITS)) & ((1 << BITS) - 1)) << (16 * odd + pair * BITS)
    start = (block.to(tl.int64) * tl.num_programs(1) + tl.program_id(1)) * WORDS
    tl.store(tiled + start + at, packed, mask=block * BLOCK_N < N)


@triton.jit
def round_to(values: tl.tensor, dtype: tl.constexpr, BF16_IN_FP32: tl.constexpr) -> tl.tensor:
    if BF16_IN_FP32:
        # To the nearest bf16 value, ties to even, with integer arithmetic alone.
        raw = values.to(tl.int32, bitcast=True)
        values = ((raw + 0x7FFF + ((raw >> 16) & 1)) & -0x10000).to(tl.float32, bitcast=True)
    return values.to(dtype)


@triton.constexpr_function
def pair_ptx(is_bf16: bool, mask: int, bias: int) -> str:
    """Return PTX that masks two codes into the mantissas of `bias`, adds $4, which is exact, and multiplies by $3."""
    # Before sm_90, bf16 has only the fused multiply-add. Its constants are 1 and -0.
    arithmetic = (
        "mov.b32 c, 0x3f803f80; fma.rn.bf16x2 w, w, c, z; mov.b32 c, 0x80008000; fma.rn.bf16x2 w, w, s, c;"
        if is_bf16
        else "add.rn.f16x2 w, w, z; mul.rn.f16x2 w, w, s;"
    )
    return (
        f"{{ .reg .b32 w, s, z, c; lop3.b32 w, $2, {mask * 0x10001}, {bias * 0x10001}, 0xea; "
        f"mov.b32 s, {{$3, $3}}; mov.b32 z, {{$4, $4}}; {arithmetic} mov.b32 {{$0, $1}}, w; }}"
    )


@triton.jit
def pair_in_16_bits(
    packed: tl.tensor, scale: tl.tensor, zero: tl.tensor, PAIR: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    """Unpack two codes, in three instructions and at most a shift. They must fit in the mantissa of the scales."""
    dtype: tl.constexpr = scale.dtype
    MANTISSA: tl.constexpr = dtype.fp_mantissa_width
    # fp16 has room for a whole byte, so its fields need no shift within one.
    PLACE: tl.constexpr = PAIR * BITS % 8 if MANTISSA >= 8 else 0
    EXPONENT: tl.constexpr = MANTISSA - PLACE
    BIAS: tl.constexpr = (dtype.exponent_bias + EXPONENT) << MANTISSA
    if zero is None:
        # Triton unpacks in the tensor cores' layout only if all that it starts from are loads and constants.
        offset = tl.full(packed.shape, -((1 << EXPONENT) + (1 << (BITS - 1))), dtype)
    else:
        offset = (((zero << PLACE) + BIAS) | 0x8000).to(tl.int16).to(dtype, bitcast=True)
    even, odd = tl.inline_asm_elementwise(
        pair_ptx(dtype == tl.bfloat16, ((1 << BITS) - 1) << PLACE, BIAS),
        "=h,=h,r,h,h",
        [packed >> (PAIR * BITS - PLACE), scale, offset],
        dtype=(scale.dtype, scale.dtype),
        is_pure=True,
        pack=1,
    )
    return tl.join(even, odd)


@triton.jit
def field_in_fp32(
    packed: tl.tensor, scale: tl.tensor, zero: tl.tensor, PLACE: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    """Unpack one field, as `pair_in_16_bits` does but on any backend. With 16-bit scales it is exact.

    A code at the top of the mantissa of 2**BITS reads as 2**BITS + code, which saves a conversion.
    """
    MOVE: tl.constexpr = 23 - BITS - PLACE
    moved = packed << MOVE if MOVE >= 0 else packed >> -MOVE
    biased = (moved & (((1 << BITS) - 1) << (23 - BITS))) | ((127 + BITS) << 23)
    scale = scale.to(tl.float32)
    offset = -(3.0 * (1 << (BITS - 1))) if zero is None else -(zero + (1 << BITS)).to(tl.float32)
    return biased.to(tl.float32, bitcast=True) * scale + offset * scale


@triton.jit
def pair_weights(
    packed: tl.tensor, scale: tl.tensor, zero: tl.tensor, PAIR: tl.constexpr, BITS: tl.constexpr, PTX: tl.constexpr
) -> tl.tensor:
    if PTX:
        weights = pair_in_16_bits(packed, scale, zero, PAIR, BITS)
    else:
        even = field_in_fp32(packed, scale, zero, PAIR * BITS, BITS)
        weights = tl.join(even, field_in_fp32(packed, scale, zero, 16 + PAIR * BITS, BITS))
    return weights


@triton.jit
def by_row(values: tl.tensor) -> tl.tensor:
    """Reshape [runs, outputs] to [the tile's rows, runs, 1, 1]."""
    RUNS: tl.constexpr = values.shape[0]
    OUTPUTS: tl.constexpr = values.shape[1]
    return values.reshape(RUNS, OUTPUTS // BLOCK_N, 8, 2).permute(1, 3, 2, 0).reshape(OUTPUTS, RUNS, 1, 1)


@triton.jit
def by_output(rows: tl.tensor) -> tl.tensor:
    """A tile's rows have a block's even outputs first. This puts them back in order."""
    OUTPUTS: tl.constexpr = rows.shape[0]
    COLUMNS: tl.constexpr = rows.shape[1]
    return rows.reshape(OUTPUTS // BLOCK_N, 2, 8, COLUMNS).permute(0, 2, 1, 3).reshape(OUTPUTS, COLUMNS)


@triton.jit
def load_tile(
    words: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    first: tl.tensor,
    start: tl.tensor,
    N: int,
    K: int,
    dtype: tl.constexpr,
    GROUP: tl.constexpr,
    BITS: tl.constexpr,
    PTX: tl.constexpr,
    BF16_IN_FP32: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
) -> tl.tensor:
    """Load the weights [TILE_N, TILE_K] from output `first` and input `start`. Past N and K they are 0."""
    RUNS: tl.constexpr = TILE_K // RUN
    n, k = first + tl.arange(0, TILE_N)[None, :], start + tl.arange(0, RUNS)[:, None] * RUN
    at, inside = (k.to(tl.uint32) // GROUP).to(tl.int32).to(tl.int64) * N + n, (k < K) & (n < N)
    scale = by_row(tl.load(scales + at, mask=inside, other=0.0))
    if scale.dtype != dtype:
        scale = scale.to(tl.float32).to(dtype)
    zero = None if zeros is None else by_row(tl.load(zeros + at, mask=inside, other=0)).to(tl.int32)

    PER_INPUT: tl.constexpr = BLOCK_N * BITS // 32
    # Reading the last block again takes fewer instructions than a mask.
    block = tl.minimum(first // BLOCK_N + tl.arange(0, TILE_N // BLOCK_N)[:, None], (N - 1) // BLOCK_N)
    length = tl.cdiv(K, BLOCK_K) * BLOCK_K * PER_INPUT
    word = start * PER_INPUT + tl.arange(0, TILE_K * PER_INPUT)[None, :]
    packed = tl.load(words + block.to(tl.int64) * length + word, mask=word < length if TILE_K > BLOCK_K else None)
    packed = packed.reshape(TILE_N // BLOCK_N, TILE_K // BLOCK_K, 8, 4, BITS // 2, 2)
    if BITS == 2:
        # Such a word has two runs.
        packed = tl.join(packed, packed >> 8).permute(0, 5, 2, 1, 4, 6, 3)
    else:
        packed = packed.permute(0, 5, 2, 1, 4, 3)
    packed = packed.reshape(TILE_N, RUNS, 2 if BITS == 8 else 1, 4)

    # Each join adds a last axis, after [row, run, word, lane, input].
    weights = tl.join(pair_weights(packed, scale, zero, 0, BITS, PTX), pair_weights(packed, scale, zero, 1, BITS, PTX))
    if BITS == 8:
        weights = weights.permute(0, 1, 2, 5, 3, 4)
    else:
        later = tl.join(
            pair_weights(packed, scale, zero, 2, BITS, PTX), pair_weights(packed, scale, zero, 3, BITS, PTX)
        )
        weights = tl.join(weights, later).permute(0, 1, 2, 6, 5, 3, 4)
    return round_to(weights.reshape(TILE_N, TILE_K), dtype, BF16_IN_FP32)
