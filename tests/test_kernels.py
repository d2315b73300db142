"""These run on the reference kernels, again on Triton in the interpreter, and on Triton itself where there is a GPU."""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch

from quantgate.kernels import gemm, known_answers, layout, ops, reference, triton_packing
from quantgate.kernels.minifloats import E2M1, E4M3

from testing.kernel_cases import DEVICE, INTERPRETED, assert_rounded_once, draw_shape, make_rows, make_weight, words_of
from testing.kernel_cases import no_fallback as no_fallback

HALVES = [torch.float16, torch.bfloat16]
interpreted = pytest.mark.skipif(not INTERPRETED, reason="only the inner run is interpreted")


@pytest.mark.parametrize("bits", layout.CODE_WIDTHS)
@pytest.mark.parametrize("seed", range(2))
def test_packing_is_bit_exact(bits, seed):
    torch.manual_seed(seed)
    codes = torch.randint(2**bits, torch.randint(1, 300, (2,)).tolist()).byte()
    words = words_of(codes, bits)
    assert torch.equal(ops.pack(codes.to(DEVICE), bits).cpu(), words)
    assert torch.equal(ops.unpack(words.to(DEVICE), bits, len(codes)).cpu(), codes)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("rows", [1, *(tile.max_rows + beyond for tile in gemm.TILES for beyond in (0, 1))])
@pytest.mark.parametrize("seed", range(1 if DEVICE.type == "cuda" else 3))
def test_products_match_float64_on_both_sides_of_each_threshold(seed, rows, dtype):
    shape = draw_shape(f"{seed} {rows} {dtype}")
    operand, weight = make_weight(dtype, **shape)
    x = make_rows(dtype, rows, shape["inputs"])
    assert_rounded_once(product := ops.dequant_matmul(x, operand), x, weight)
    assert torch.equal(ops.dequant_matmul(x, ops.tile(ops.tile(operand))), product)


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32])
@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_the_identity_gives_back_each_weight_exactly(bits, symmetric, dtype):
    operand, weight = make_weight(dtype, 96, 40, bits, symmetric=symmetric)
    assert torch.equal(ops.dequant_matmul(torch.eye(96, dtype=dtype, device=DEVICE), operand).cpu().double(), weight)


@pytest.mark.parametrize(
    ("dtype", "bits", "group"),
    [(torch.float32, 4, 32), (torch.float16, 2, 64), (torch.float16, 4, 16), (torch.float16, 4, 96)],
)
def test_unusual_weights_match_float64(dtype, bits, group):
    operand, weight = make_weight(dtype, 224, 24, bits, group)
    x = make_rows(dtype, 3, 224)
    assert_rounded_once(ops.dequant_matmul(x, operand), x, weight)


@pytest.mark.parametrize("many_rows", [False, True])
def test_an_arranged_weight_gives_the_same_product(many_rows):
    weight, x = torch.randn(224, 72, generator=torch.Generator().manual_seed(0)), make_rows(torch.float16, 70, 224)
    assert_rounded_once(ops.matmul(x, ops.arrange(weight.to(DEVICE), many_rows)), x, weight.double())
    own = weight.to(x.dtype)
    assert_rounded_once(ops.matmul(x, ops.arrange(own.to(DEVICE), many_rows)), x, own.double())


@pytest.mark.parametrize("rows", [1, *(tile.max_rows + 1 for tile in gemm.TILES)])
def test_sums_are_fp32_and_only_the_result_overflows(rows):
    codes = torch.full((256, 2), 15, dtype=torch.uint8)
    codes[128:, 0] = 1
    parts = (words_of(codes, 4), torch.ones(1, 2), torch.full((1, 2), 8).byte(), torch.zeros(256).int())
    operand = layout.prepare(*(part.to(DEVICE) for part in parts), 4)
    product = ops.dequant_matmul(torch.full((rows, 256), 30_000.0, device=DEVICE).half(), operand)
    assert product.tolist() == [[0, float("inf")]] * rows


@pytest.mark.parametrize(("rows", "top_code"), [(32, 15), (16, 255)])
def test_the_column_loop_matches_float64(rows, top_code):
    torch.manual_seed(0)
    wanted, carried = torch.rand(rows, 300) * (top_code + 4) - 2, torch.randn(rows, 300) / 4
    feedback, importance = torch.randn(rows, rows) / 8, torch.rand(rows)
    errors = wanted.to(DEVICE, copy=True)
    parts = ((wanted + carried).to(DEVICE), errors, feedback.to(DEVICE), importance.to(DEVICE))
    codes, costs = (part.cpu().double() for part in ops.round_panel(*parts, top_code))
    targets = wanted + carried + feedback.double().tril(-1) @ (wanted - codes)
    assert (targets.clamp(0, top_code) - codes).abs().max() < 0.5001
    torch.testing.assert_close(errors.cpu(), (wanted - codes).float())
    torch.testing.assert_close(costs, importance.double() @ (targets - codes).square(), rtol=1e-3, atol=0)


def numbers_of(floats):
    """By code, in float64. Those of FP8 are torch's own."""
    if floats is E4M3:
        return torch.arange(256).byte().view(torch.float8_e4m3fn).double()
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]).double()
    return torch.cat([sizes, -sizes])


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32])
@pytest.mark.parametrize("floats", [E4M3, E2M1], ids=["fp8", "fp4"])
@pytest.mark.parametrize("seed", range(2))
def test_floats_unpack_to_their_numbers_rounded_once(seed, floats, dtype):
    torch.manual_seed(seed)
    rows, columns = torch.randint(17, 300, (2,)).tolist()
    codes, groups = torch.randint(2**floats.bits, (rows, columns)), torch.arange(rows).int() // 16
    scales = torch.randn(-(-rows // 16), columns).bfloat16().float()
    parts = (part.to(DEVICE) for part in (words_of(codes.byte(), floats.bits), scales, groups))
    wanted = (numbers_of(floats)[codes] * scales[groups]).to(dtype)
    torch.testing.assert_close(ops.unpack_floats(*parts, floats, dtype).cpu(), wanted, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("floats", [E4M3, E2M1], ids=["fp8", "fp4"])
def test_floats_round_to_the_nearest_with_ties_to_the_even_code(floats):
    torch.manual_seed(0)
    numbers = numbers_of(floats)[: 2 ** (floats.bits - 1)].nan_to_num(torch.inf)
    sizes = torch.cat([(numbers[1:] + numbers[:-1]).clamp(max=1e4).float() / 2, torch.randn(9999).mul(4).exp()])
    distances = (sizes[:, None] - numbers).abs()
    codes = (distances * (1 + 1e-12 * (torch.arange(len(numbers)) % 2).double())).argmin(1)
    assert torch.equal(floats.encode(sizes).long(), codes)
    assert torch.equal(floats.encode(-sizes).long(), codes + len(numbers))
    assert torch.equal(floats.round(-sizes).double(), -numbers[codes])


@pytest.mark.parametrize("floats", [E4M3, E2M1], ids=["fp8", "fp4"])
def test_the_column_loop_on_floats_matches_float64(floats):
    torch.manual_seed(0)
    wanted, feedback = torch.randn(16, 300).pow(3) * floats.largest / 8, torch.randn(16, 16) / 8
    errors, numbers = wanted.to(DEVICE, copy=True), numbers_of(floats)
    parts = (wanted.to(DEVICE, copy=True), errors, feedback.to(DEVICE), torch.ones(16, device=DEVICE))
    codes, costs = (part.cpu() for part in ops.round_panel(*parts, 2**floats.bits - 1, floats))
    levels = numbers[codes.long()]
    targets = wanted + feedback.double().tril(-1) @ (wanted - levels)
    assert ((targets - levels).abs() <= (targets[..., None] - numbers.nan_to_num(0)).abs().amin(-1) + 1e-3).all()
    torch.testing.assert_close(errors.cpu(), (wanted - levels).float())
    torch.testing.assert_close(costs.double(), (targets - levels).square().sum(0), rtol=1e-3, atol=0)


def test_operands_of_the_wrong_size_are_refused():
    with pytest.raises(ValueError, match="does not hold 64 rows"):
        ops.unpack(torch.zeros(4, 4, dtype=torch.int32), 4, 64)
    with pytest.raises(ValueError, match="does not hold 64 rows"):
        layout.prepare(torch.zeros(4, 4).int(), torch.ones(1, 4), torch.zeros(1, 4).byte(), torch.zeros(64).int(), 4)
    with pytest.raises(ValueError, match="takes 64 inputs, not 32"):
        ops.dequant_matmul(make_rows(torch.float16, 1, 32), make_weight(torch.float16, 64, 8)[0])


@pytest.mark.skipif(INTERPRETED, reason="tracing never reaches the kernels")
def test_torch_compile_takes_the_product_as_one_node():
    operand, weight = make_weight(torch.float16, 64, 16, shuffled=True)
    x = make_rows(torch.float16, 3, 64)
    torch.library.opcheck(torch.ops.quantgate.dequant_matmul, (x, *operand))
    compiled = torch.compile(lambda x: -ops.dequant_matmul(x, operand), backend="aot_eager", fullgraph=True)
    assert_rounded_once(compiled(x), x, -weight)


@interpreted
def test_the_inner_run_uses_triton(monkeypatch):
    monkeypatch.delattr(reference, "dequant_matmul")
    monkeypatch.delattr(reference, "round_panel")
    test_unusual_weights_match_float64(torch.float16, 4, 32)
    test_the_column_loop_matches_float64(4, 15)


@interpreted
@pytest.mark.parametrize("variant", [ops.COMMON_VARIANT, layout.Variant(8, 128, torch.bfloat16, False)], ids=str)
def test_every_tile_gives_the_known_answers(variant, monkeypatch):
    # The interpreter is slow, and has no races.
    monkeypatch.setattr(known_answers, "LONG_INPUTS", 256 + 32)
    monkeypatch.setattr(known_answers, "REPEATS", 1)
    assert known_answers.first_mismatch(known_answers.product_answers(DEVICE, variant)) is None


@interpreted
def test_the_other_kernels_give_the_known_answers():
    assert known_answers.first_mismatch(known_answers.other_answers(DEVICE)) is None


@interpreted
def test_the_known_answers_loop_often_in_every_tile_whether_or_not_k_is_split(monkeypatch):
    launches, unpacked = Counter(), set()

    def fused(x, weight, tile, span, shared):
        launches[tile.rows, span < shared["K"]] += span // tile.inputs >= 16
        return x

    def dequantize(weight, x, shared):
        unpacked.add(x.dtype)
        return x[:1]

    monkeypatch.setattr(gemm, "_fused", fused)
    monkeypatch.setattr(gemm, "_dequantize", dequantize)
    list(known_answers.product_answers(DEVICE, ops.COMMON_VARIANT))
    assert launches == dict.fromkeys([(16, False), (16, True), (64, False), (64, True), (128, False)], 2 * 3)
    assert torch.float32 in unpacked


@pytest.mark.parametrize("in_16_bits", [True, False])
@pytest.mark.parametrize(("major", "ptxas", "is_safe"), [(9, (12, 9), False), (9, (13, 3), True), (8, (12, 8), True)])
def test_hopper_pipelines_only_with_a_safe_assembler(monkeypatch, in_16_bits, major, ptxas, is_safe):
    monkeypatch.setattr(gemm, "ptxas_version", lambda arch: ptxas)
    assert {tile.stages > 1 for tile in gemm.tiles_for.__wrapped__(major, in_16_bits)} == {is_safe}


@interpreted
def test_the_reference_kernel_refuses_words_in_tile_order(monkeypatch):
    operand = ops.tile(make_weight(torch.float16, 64, 16)[0])
    monkeypatch.delenv("TRITON_INTERPRET")
    with pytest.raises(ValueError, match="tile order"):
        ops.dequant_matmul(make_rows(torch.float16, 1, 64), operand)


@interpreted
@pytest.mark.parametrize("fault", ["zeros", "crash", "volta"])
def test_a_gpu_that_cannot_be_trusted_gets_the_reference_kernels(monkeypatch, fault):
    products, others, product = known_answers.product_answers, known_answers.other_answers, gemm.dequant_matmul
    monkeypatch.setattr(known_answers, "product_answers", lambda device, variant: products(DEVICE, variant))
    monkeypatch.setattr(known_answers, "other_answers", lambda device: others(DEVICE))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 0) if fault == "volta" else (9, 0))
    monkeypatch.setattr(gemm, "dequant_matmul", lambda x, *more: product(x, *more) * (len(x) == 1))
    if fault == "crash":
        monkeypatch.setattr(triton_packing, "pack", None)
    gpu, says = torch.device("cuda", 0), {"zeros": "product of 16 rows", "crash": "TypeError", "volta": "sm_80"}
    monkeypatch.setitem(ops._faults, gpu, {})
    assert says[fault] in ops.fallback(gpu)
    monkeypatch.delenv("TRITON_INTERPRET")
    assert ops.backend(gpu) == "pytorch"


@pytest.mark.slow
@pytest.mark.skipif(INTERPRETED or DEVICE.type == "cuda", reason="these tests are already running on Triton")
def test_the_triton_kernels_pass_these_tests_in_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-q", "--noconftest", "-p", "no:cacheprovider", __file__]
    run = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-3000:]


def test_kernels_is_no_regular_package():
    assert not (Path(ops.__file__).parent / "__init__.py").exists()
