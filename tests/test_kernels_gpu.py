"""What only a GPU can show."""

import pytest
import torch

from quantgate.kernels import gemm, known_answers, layout, ops

from testing.kernel_cases import DEVICE, assert_rounded_once, make_rows, make_weight
from testing.kernel_cases import no_fallback as no_fallback

pytestmark = pytest.mark.skipif(DEVICE.type != "cuda", reason="there is no GPU")


def test_the_gpu_runs_triton():
    assert ops.fallback(DEVICE) is None


@pytest.mark.parametrize("variant", [(4, 128, torch.bfloat16, False), (8, 29568, torch.float16, True)], ids=str)
def test_other_variants_give_the_known_answers(variant):
    assert known_answers.first_mismatch(known_answers.product_answers(DEVICE, layout.Variant(*variant))) is None


@pytest.mark.parametrize("rows", [1, 16, 64, 256, 1024, 4096])
def test_a_72b_rank_repeats_bit_for_bit_also_in_a_cuda_graph(rows):
    operand, weight = make_weight(torch.bfloat16, 7392, 1024, symmetric=True)
    x = make_rows(torch.bfloat16, rows, 7392)
    first = ops.dequant_matmul(x, operand)
    assert_rounded_once(first, x, weight)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = ops.dequant_matmul(x, operand)
    for _ in range(10):
        replayed.fill_(torch.nan)
        graph.replay()
        assert torch.equal(replayed, first)


@pytest.mark.parametrize("rows", [1, 2, gemm.TILES[-1].max_rows + 1])
def test_offsets_pass_32_bits(rows):
    # The fused kernels get over 2**31 words, and the dense path over 2**31 weights.
    inputs, outputs = (1 << 16) + 128, 1 << (15 if rows > gemm.TILES[-1].max_rows else 18)
    if torch.cuda.mem_get_info()[0] < 20 << 30:
        pytest.skip("this takes 20 GiB")
    words = torch.zeros(inputs // 8, outputs, dtype=torch.int32, device=DEVICE)
    words[-1] = 3 << 28
    scales = torch.ones(1, outputs, dtype=torch.float16, device=DEVICE)
    x = torch.ones(rows, inputs, dtype=torch.float16, device=DEVICE)
    operand = layout.Operand(words, scales, torch.zeros_like(scales, dtype=torch.uint8), None, 4, inputs, inputs)
    assert (ops.dequant_matmul(x, operand) == 3).all()
