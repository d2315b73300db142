import re

import pytest
import triton
import triton.language as tl

import kernel_report
from kernel_report import Case, cases, inspect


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
