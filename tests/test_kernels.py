import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from quantgate.kernels import ops

from editing import bit_stream

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = torch.device("cuda" if torch.cuda.is_available() and not INTERPRETED else "cpu")


def draw(seed):
    generator = torch.Generator().manual_seed(seed)
    return generator, lambda low, high: int(torch.randint(low, high, (), generator=generator))


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("seed", range(4))
def test_packing_is_numpys_bit_stream(bits, seed):
    generator, number = draw(seed)
    codes = torch.randint(0, 2**bits, (number(1, 300), number(1, 200)), generator=generator, dtype=torch.uint8)
    words = bit_stream(codes, bits)
    assert torch.equal(ops.pack(codes.to(DEVICE), bits).cpu(), words)
    assert torch.equal(ops.unpack(words.to(DEVICE), bits, len(codes)).cpu(), codes)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "bits", "group", "shuffled"),
    [(1, 64, 64, 4, 32, False), (16, 100, 70, 4, 32, False), (17, 128, 9, 8, 128, False), (65, 96, 65, 4, 16, False),
     (3, 128, 130, 4, 32, True), (2, 72, 8, 2, 72, False)],
)  # fmt: skip
def test_dequant_matmul_matches_a_float64_product(dtype, rows, inputs, outputs, bits, group, shuffled):
    generator, _ = draw(inputs)
    groups = torch.arange(inputs, dtype=torch.int32) // group
    groups = groups[torch.randperm(inputs, generator=generator)] if shuffled else groups
    codes, zeros = (
        torch.randint(0, 2**bits, (count, outputs), generator=generator, dtype=torch.uint8)
        for count in (inputs, int(groups.max()) + 1)
    )
    scales = (torch.rand(zeros.shape, generator=generator) + 0.1).half() / 2**bits
    x = torch.randn(rows, inputs, generator=generator).to(dtype)
    weight = ((codes.double() - zeros[groups].double()) * scales.to(dtype)[groups].double()).to(dtype)
    exact = x.double() @ weight.double()
    on_device = (tensor.to(DEVICE) for tensor in (x, bit_stream(codes, bits), scales, zeros, groups))
    product = ops.dequant_matmul(*on_device, bits, 1 if shuffled else group).cpu()
    assert product.dtype == dtype
    # One rounding of the result, and fp32's error in the sum.
    torch.testing.assert_close(product.double(), exact, rtol=0.51 * torch.finfo(dtype).eps, atol=1e-5)


def test_sums_are_fp32_and_only_the_result_overflows():
    codes = torch.full((128, 2), 15, dtype=torch.uint8)
    codes[64:, 0] = 1
    parts = (bit_stream(codes, 4), torch.ones(1, 2), torch.full((1, 2), 8, dtype=torch.uint8), torch.zeros(128).int())
    x = torch.full((1, 128), 30_000.0).half()
    product = ops.dequant_matmul(*(tensor.to(DEVICE) for tensor in (x, *parts)), 4, 128)
    assert product.tolist() == [[0, float("inf")]]


def test_words_of_the_wrong_size_are_refused():
    with pytest.raises(ValueError, match="does not hold 64 rows"):
        ops.unpack(torch.zeros(4, 4, dtype=torch.int32), 4, 64)


@pytest.mark.skipif(INTERPRETED, reason="this is the inner run")
def test_the_triton_kernels_pass_these_tests_in_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-q", "--noconftest", "-p", "no:cacheprovider", __file__]
    run = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-3000:]


@pytest.mark.skipif(not INTERPRETED, reason="only the inner run is interpreted")
def test_the_inner_run_uses_triton():
    ops.pack(torch.zeros(8, 1, dtype=torch.uint8), 4)
    assert "quantgate.kernels.triton_packing" in sys.modules


@pytest.mark.skipif(INTERPRETED, reason="the interpreter does not compile")
@pytest.mark.parametrize(("capability", "dtype"), [(80, "fp16"), (90, "bf16"), (90, "fp32")])
def test_the_kernels_compile_for_gpus(capability, dtype):
    import triton
    from triton.backends.compiler import GPUTarget

    from quantgate.kernels import triton_gemm, triton_packing

    def ptx(kernel, types, constants):
        signature = dict(zip(kernel.arg_names, [*types, *["constexpr"] * len(constants)], strict=True))
        source = triton.compiler.ASTSource(
            kernel, signature, dict(zip(kernel.arg_names[len(types) :], constants, strict=True))
        )
        return triton.compile(source, target=GPUTarget("cuda", capability, 32)).asm["ptx"]

    types = [f"*{dtype}", "*i32", f"*{dtype}", "*u8", "*i32", f"*{dtype}", "i32", "i32"]
    gemm = ptx(triton_gemm.dequant_matmul_kernel, types, [4096, 4, capability == 80, False, 64, 64, 32])
    assert "atom." not in gemm and "tf32" not in gemm
    assert dtype == "fp32" or f".f32.{dtype.replace('fp', 'f')}." in gemm
    assert "st.global" in ptx(triton_packing.pack_kernel, ["*u8", "*i32", "i32", "i32"], [4, 16, 128])
    assert "st.global" in ptx(triton_packing.unpack_kernel, ["*i32", "*u8", "i32", "i32"], [8, 16, 128])


def test_kernels_is_no_regular_package():
    assert not (Path(ops.__file__).parent / "__init__.py").exists()
