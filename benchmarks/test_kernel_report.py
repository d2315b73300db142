import re

import pytest
import triton
import triton.language as tl

from quantgate.kernels import gemm

import kernel_report
from kernel_report import Case, cases, inspect
from testing.wgmma_hazards import early_writes


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "target"), [("column", "sm_90"), ("product", "sm_80"), ("dequantize", "gfx942")])
def test_shipped_kernels_compile_cleanly(kind, target):
    assert inspect(next(case for case in cases(target) if case.name.startswith(kind)), target)[1] == []


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "variant"), [(16, "bf16 zeros g128"), (128, "fp16 zeros g32")])
def test_hopper_unpacks_in_the_tensor_cores_layout(rows, variant):
    """Where Triton does not find that layout, the weights go through shared memory, at 4.5 instructions or more."""
    (case,) = (case for case in cases("sm_90") if re.fullmatch(f"product {rows}×.* 4-bit {variant}", case.name))
    assert float(inspect(case, "sm_90")[0].split()[-1]) <= 4


@pytest.mark.slow
@pytest.mark.parametrize("rows", [16, 64, 128])
@pytest.mark.parametrize("variant", ["4-bit fp16 symmetric g32", "4-bit bf16 zeros g128", "8-bit bf16 zeros g-1"])
def test_hoppers_tiles_are_safe_with_this_triton(rows, variant):
    """`make test-with NAME=oldest` runs this on the Triton that torch's CUDA build installs."""
    (case,) = (case for case in cases("sm_90") if re.fullmatch(f"product {rows}×.* {variant}", case.name))
    assert inspect(case, "sm_90")[1] == []


@pytest.mark.slow
def test_the_report_fails_a_pipelined_tile_exactly_if_the_assembler_is_unsafe():
    case = next(cases("sm_90"))
    faults = inspect(case._replace(options=gemm.TILES[0].options), "sm_90")[1]
    assert ("wgmma" in str(faults)) == (gemm.ptxas_version(90) < gemm.PTXAS_WITH_SAFE_WGMMA)


@pytest.mark.parametrize(("left_running", "written", "races"), [(1, "R41", True), (0, "R41", False), (1, "R44", False)])
def test_a_write_races_only_with_a_running_wgmma_that_reads_it(left_running, written, races):
    loop = [
        f"MOV {written}, 0x64006400",
        "HGMMA.64x16x16.F32 R24, R40, gdesc[UR4], R24, gsb0",
        f"WARPGROUP.DEPBAR.LE gsb0, 0x{left_running}",
        "@P0 BRA `(.L_x_0)",
    ]
    assert bool(early_writes(".L_x_0:\n" + "".join(f"  /*0010*/  {line} ;\n" for line in loop))) == races


@triton.jit
def careless_kernel(x, out, TILE: tl.constexpr):
    at = tl.arange(0, TILE)
    total = tl.load(x + at) + tl.load(x + TILE + at)
    tl.atomic_add(out + at, total - tl.max(total).to(tl.float16))


def test_the_report_fails_a_careless_kernel(monkeypatch):
    monkeypatch.setitem(kernel_report.TARGETS, "sm_80", (kernel_report.TARGETS["sm_80"][0], 0))
    types = {"x": "*fp16", "out": "*fp16"}
    case = Case("careless", careless_kernel, types, {"TILE": 8192}, {"maxnreg": 24}, 1, needs_tensor_cores=True)
    faults = ["spills", "too much shared memory", "a 16-bit sum", "an atomic", "no tensor cores"]
    assert inspect(case, "sm_80")[1] == faults
