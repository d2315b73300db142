"""GPTQ's column loop as one Triton launch for a whole panel, where PyTorch needs four for each input."""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = 128
# Adding and subtracting this rounds to the nearest integer, ties to even, on every backend.
ROUNDER = tl.constexpr(1.5 * 2**23)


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
    TILE: tl.constexpr,
) -> None:
    """A thread owns a column, and keeps its earlier errors in registers."""
    column = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    inside, at = column < columns, column
    cost, earlier = tl.zeros((TILE,), dtype=tl.float32), ()
    for row in tl.static_range(ROWS):
        target = tl.load(targets + at, mask=inside, other=0.0)
        for other in tl.static_range(row):
            target += tl.load(feedback + (row * ROWS + other)) * earlier[other]
        code = (tl.minimum(tl.maximum(target, 0.0), TOP_CODE) + ROUNDER) - ROUNDER
        error = tl.load(errors + at, mask=inside, other=0.0) - code
        tl.store(errors + at, error, mask=inside)
        tl.store(codes + at, code.to(tl.uint8), mask=inside)
        cost += tl.load(importance + row) * (target - code) * (target - code)
        earlier = earlier + (error,)  # type: ignore[assignment]  # noqa: RUF005 (Triton cannot unpack into a tuple)
        at += columns
    tl.store(costs + column, cost, mask=inside)


def round_panel(
    targets: Tensor, errors: Tensor, feedback: Tensor, importance: Tensor, top_code: int
) -> tuple[Tensor, Tensor]:
    rows, columns = targets.shape
    codes, costs = torch.empty_like(targets, dtype=torch.uint8), targets.new_empty(columns)
    # The interpreter runs programs one by one, at a cost that hardly depends on their width.
    tile = min(triton.next_power_of_2(columns), 1 << 14) if triton.knobs.runtime.interpret else TILE
    tensors = (targets, errors, feedback.contiguous(), importance.contiguous(), codes, costs)
    with torch.cuda.device_of(targets):
        launch = round_panel_kernel[(triton.cdiv(columns, tile),)]
        launch(*tensors, columns, ROWS=rows, TOP_CODE=top_code, TILE=tile, enable_fp_fusion=True)
    return codes, costs
