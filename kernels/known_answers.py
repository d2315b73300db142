"""Checks the Triton kernels against their reference kernels on a device. Compilers have been wrong without an error."""

from collections.abc import Iterator
from itertools import product

import torch
from torch import Tensor

from quantgate.kernels import gemm, reference, triton_packing, triton_rounding
from quantgate.kernels.layout import prepare
from quantgate.kernels.minifloats import E2M1, E4M3

INPUTS, OUTPUTS, GROUP = 672, 80, 32


def first_mismatch(device: torch.device) -> str | None:
    """Small whole numbers make every sum exact, so the answers must be equal bit for bit."""
    for name, found, wanted in _answers(device):
        if not torch.equal(found.cpu(), wanted):
            return name
    return None


def _answers(device: torch.device) -> Iterator[tuple[str, Tensor, Tensor]]:
    generator = torch.Generator().manual_seed(0)

    def draw(low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=generator)

    groups = torch.arange(INPUTS) // GROUP
    for bits, dtype in product((4, 8), (torch.float16, torch.bfloat16)):
        codes = draw(0, 1 << bits, INPUTS, OUTPUTS).byte()
        words = reference.pack(codes, bits)
        yield "pack", triton_packing.pack(codes.to(device), bits), words
        yield "unpack", triton_packing.unpack(words.to(device), bits, INPUTS), codes
        scales, zeros = draw(1, 4, INPUTS // GROUP, OUTPUTS).half() / 64, draw(0, 1 << bits, INPUTS // GROUP, OUTPUTS)
        # Half of the cases are symmetric.
        if (bits == 4) == (dtype == torch.float16):
            zeros.fill_(1 << (bits - 1))
        moved = [part.to(device) for part in (words, scales, zeros.byte(), groups)]
        operand = prepare(moved[0], moved[1], moved[2], moved[3], bits)
        weight = reference.dequantize(words, scales, zeros, groups, bits, dtype)
        for rows in (*(min(tile.max_rows, tile.rows) for tile in gemm.TILES), gemm.TILES[-1].max_rows + 1):
            x = draw(-2, 3, rows, INPUTS).to(dtype)
            found = gemm.dequant_matmul(x.to(device), operand)
            yield f"{bits}-bit product of {rows} rows in {dtype}", found, reference.matmul(x, weight)
    for floats, dtype in product((E4M3, E2M1), (torch.float16, torch.bfloat16, torch.float32)):
        words = reference.pack(floats.encode(draw(-999, 999, INPUTS, OUTPUTS) ** 3 * floats.largest / 1e9), floats.bits)
        scales = draw(1, 256, INPUTS // GROUP, OUTPUTS) / 256
        found = triton_packing.unpack_floats(
            words.to(device), scales.to(device), groups.int().to(device), floats, dtype
        )
        yield f"FP{floats.bits} weight in {dtype}", found, reference.unpack_floats(words, scales, groups, floats, dtype)
    for number, low, top_code in ((None, -8, 15), (E2M1, -72, 15), (E4M3, -72, 255)):
        wanted, feedback = draw(low, 72, 2, 32, OUTPUTS) / 4, draw(-2, 3, 2, 32, 32) / 32
        importance, errors, found_errors = draw(1, 4, 2, 32) / 2, wanted.clone(), wanted.to(device, copy=True)
        found_codes, found_costs = triton_rounding.round_panel(
            wanted.to(device, copy=True), found_errors, feedback.to(device), importance.to(device), top_code, number
        )
        codes, costs = reference.round_panel(wanted, errors, feedback, importance, top_code, number)
        yield "column loop", found_codes, codes
        yield "column loop's errors", found_errors, errors
        yield "column loop's costs", torch.isclose(found_costs.cpu(), costs, rtol=1e-4), torch.ones(2, OUTPUTS).bool()
