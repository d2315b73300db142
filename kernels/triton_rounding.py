"""Runs GPTQ's column loop as one Triton launch for a whole panel, where PyTorch needs four for each input."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from quantgate.kernels.minifloats import Minifloat

TILE = 128
# Adding and subtracting this rounds to the nearest integer, ties to even, on every backend.
ROUNDER = tl.constexpr(1.5 * 2**23)


@triton.jit
def _round_to_float(
    target: tl.tensor, SIGN: tl.constexpr, MANTISSA: tl.constexpr, MIN_EXPONENT: tl.constexpr, LARGEST: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the value and its code, as `Minifloat` finds them."""
    size = tl.minimum(tl.abs(target), LARGEST)
    exponent = tl.maximum((size.to(tl.int32, bitcast=True) >> 23) - 127, MIN_EXPONENT)
    shift_bits = (exponent + (150 - MANTISSA)) << 23
    total = size + shift_bits.to(tl.float32, bitcast=True)
    size = total - shift_bits.to(tl.float32, bitcast=True)
    code = ((exponent - MIN_EXPONENT) << MANTISSA) + total.to(tl.int32, bitcast=True) - shift_bits
    return tl.where(target < 0, -size, size), tl.where(target < 0, code + SIGN, code)


@triton.jit
def round_panel_kernel(
    targets: tl.tensor,
    errors: tl.tensor,
    feedback: tl.tensor,
    importance: tl.tensor,
    codes: tl.tensor,
    costs: tl.tensor,
    columns: int,
    ROWS: tl.constexpr,
    TOP_CODE: tl.constexpr,
    MANTISSA: tl.constexpr,
    MIN_EXPONENT: tl.constexpr,
    LARGEST: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A thread owns a column, and keeps in registers what its errors add to later rows. Integers have a MANTISSA of 0.

    With the loop over rows unrolled, Triton takes minutes to compile this.
    """
    column = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    member = tl.program_id(1).to(tl.int64)
    inside, at = column < columns, member * ROWS * columns + column
    feedback, importance = feedback + member * (ROWS * ROWS), importance + member * ROWS
    nothing = tl.zeros((TILE,), dtype=tl.float32)
    cost, pending = nothing, (nothing,) * ROWS
    for row in range(ROWS):
        target = tl.load(targets + at, mask=inside, other=0.0) + pending[0]
        if MANTISSA:
            level, code = _round_to_float(target, (TOP_CODE + 1) // 2, MANTISSA, MIN_EXPONENT, LARGEST)
        else:
            level = (tl.minimum(tl.maximum(target, 0.0), TOP_CODE) + ROUNDER) - ROUNDER
            code = level
        error = tl.load(errors + at, mask=inside, other=0.0) - level
        tl.store(errors + at, error, mask=inside)
        tl.store(codes + at, code.to(tl.uint8), mask=inside)
        cost += tl.load(importance + row) * (target - level) * (target - level)
        later = ()
        for ahead in tl.static_range(1, ROWS):
            share = tl.load(feedback + ((row + ahead) * ROWS + row), mask=row + ahead < ROWS, other=0.0)
            later += (pending[ahead] + share * error,)  # type: ignore[assignment]
        pending = later + (nothing,)  # noqa: RUF005 (Triton cannot unpack into a tuple)
        at += columns
    tl.store(costs + member * columns + column, cost, mask=inside)


def number_constants(top_code: int, floats: Minifloat | None) -> dict[str, float]:
    _, mantissa, min_exponent, largest = floats or (0, 0, 0, 0)
    return {"TOP_CODE": top_code, "MANTISSA": mantissa, "MIN_EXPONENT": min_exponent, "LARGEST": largest}


def round_panel(
    targets: Tensor,
    errors: Tensor,
    feedback: Tensor,
    importance: Tensor,
    top_code: int,
    floats: Minifloat | None = None,
) -> tuple[Tensor, Tensor]:
    *stack, rows, columns = targets.shape
    codes, costs = torch.empty_like(targets, dtype=torch.uint8), targets.new_empty((*stack, columns))
    # The interpreter runs programs one by one, at a cost that hardly depends on their width.
    tile = min(triton.next_power_of_2(columns), 1 << 14) if triton.knobs.runtime.interpret else TILE
    tensors = (targets, errors, feedback.contiguous(), importance.contiguous(), codes, costs)
    with torch.cuda.device_of(targets):
        launch = round_panel_kernel[(triton.cdiv(columns, tile), *stack)]
        launch(*tensors, columns, ROWS=rows, **number_constants(top_code, floats), TILE=tile, enable_fp_fusion=True)
    return codes, costs
