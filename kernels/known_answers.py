"""Checks the Triton kernels against their reference kernels on a device. Compilers have been wrong without an error."""

from collections.abc import Iterator
from functools import partial
from itertools import product

import torch
import triton
from torch import Tensor

from quantgate.kernels import gemm, reference, triton_packing, triton_rounding
from quantgate.kernels.layout import CODE_WIDTHS, Operand, Variant
from quantgate.kernels.minifloats import E2M1, E4M3

INPUTS, OUTPUTS, GROUP = 672, 80, 32
# A race in a pipelined loop needs many turns and a busy card, and need not show each time. The last turn is ragged.
LONG_INPUTS, OUTPUTS_PER_MULTIPROCESSOR, REPEATS = 4096 + 32, 256, 3
# The name of a case, the kernel's result, and the right one.
Answers = Iterator[tuple[str, Tensor, Tensor]]


def first_mismatch(answers: Answers) -> str | None:
    """Name the first case that is wrong. Small whole numbers make every sum exact, so all bits must be equal."""
    for name, found, wanted in answers:
        if not torch.equal(found, wanted.to(found.device)):
            return name
    return None


def _draw(generator: torch.Generator, low: int, high: int, *shape: int) -> Tensor:
    return torch.randint(low, high, shape, generator=generator)


def product_answers(device: torch.device, variant: Variant) -> Answers:
    """Multiply by a weight of this variant in every way that is compiled apart: by dtype, tile and split of K."""
    draw, bits = partial(_draw, torch.Generator().manual_seed(0)), variant.bits
    groups, shape = torch.arange(LONG_INPUTS) // variant.group, (triton.cdiv(LONG_INPUTS, variant.group), OUTPUTS)
    words = reference.pack(draw(0, 1 << bits, LONG_INPUTS, OUTPUTS).byte(), bits)
    scales = (draw(1, 4, *shape) / 64).to(variant.scale_dtype)
    zeros = (torch.full(shape, 1 << (bits - 1)) if variant.symmetric else draw(0, 1 << bits, *shape)).byte()

    def side_by_side(copies: int) -> Operand:
        fields = [field.to(device).repeat(1, copies) for field in (words, scales, zeros)]
        own_zeros = None if variant.symmetric else fields[2]
        operand = Operand(fields[0], fields[1], own_zeros, None, bits, variant.group, LONG_INPUTS)
        return operand._replace(words=gemm.tile_words(operand))

    # Copies of one narrow weight fill the card, so the right answer stays cheap.
    multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 0
    copies = max(1, multiprocessors * OUTPUTS_PER_MULTIPROCESSOR // OUTPUTS)
    narrow, wide = side_by_side(1), side_by_side(copies)
    for dtype in (torch.float16, torch.bfloat16, torch.float32):
        weight = reference.dequantize(words, scales, zeros, groups, bits, dtype)
        x = draw(-2, 3, gemm.TILES[-1].max_rows + 1, LONG_INPUTS).to(dtype)
        wanted, x = reference.matmul(x, weight).to(device), x.to(device)
        for tile in gemm.TILES if dtype != torch.float32 else ():
            for parts, _ in product((1, 2) if tile.programs else (1,), range(REPEATS)):
                found = gemm.dequant_matmul(x[: tile.rows], wide, parts)
                name = f"product of {tile.rows} rows in {dtype} ({variant})"
                yield name, found, wanted[: tile.rows].repeat(1, copies)
        yield f"unpacking to {dtype} ({variant})", gemm.dequant_matmul(x, narrow), wanted


def other_answers(device: torch.device) -> Answers:
    """Pack and unpack codes, unpack floats, and run GPTQ's column loop."""
    draw, groups = partial(_draw, torch.Generator().manual_seed(0)), torch.arange(INPUTS) // GROUP
    for bits in CODE_WIDTHS:
        codes = draw(0, 1 << bits, INPUTS, OUTPUTS).byte()
        words = reference.pack(codes, bits)
        yield "pack", triton_packing.pack(codes.to(device), bits), words
        yield "unpack", triton_packing.unpack(words.to(device), bits, INPUTS), codes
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
