"""Times the 4-bit product beside torch's 16-bit one and other 4-bit kernels. Without a GPU, the reference."""

import inspect
import time
from importlib.util import find_spec

import torch
from triton.testing import do_bench

from quantgate.kernels import layout, ops, reference

# That of the main recipe.
GROUP = 32
# Inputs and outputs, with q, k and v fused and gate and up fused, as engines run them.
SHAPES = {
    "Llama-3-8B qkv": (4096, 6144),
    "Llama-3-8B down": (14_336, 4096),
    "Qwen2.5-72B qkv": (8192, 10_240),
    "Qwen2.5-72B gate, up": (8192, 59_136),
    "Qwen2.5-72B down": (29_568, 8192),
}
ROWS = (1, 4, 16, 64, 256, 1024)
CPU_SHAPE, CPU_ROWS = (4096, 1024), (1, 16, 256)


def torch_int4(codes, scales):
    by_output = codes.T.contiguous()
    packed = torch.ops.aten._convert_weight_to_int4pack(by_output[:, ::2] << 4 | by_output[:, 1::2], 8)
    scales_and_zeros = torch.stack([scales, torch.zeros_like(scales)], -1).bfloat16()
    # It takes only bf16. Reading the same bits as bf16 keeps a cast out of its time.
    return lambda x: torch.ops.aten._weight_int4pack_mm(x.view(torch.bfloat16), packed, GROUP, scales_and_zeros)


def gemlite(codes, scales):
    from gemlite.core import DType, GemLiteLinearTriton

    inputs, outputs = codes.shape
    sizes = {"group_size": GROUP, "in_features": inputs, "out_features": outputs}
    linear = GemLiteLinearTriton(4, **sizes, input_dtype=DType.FP16, output_dtype=DType.FP16)
    by_group = scales.T.reshape(-1, 1)
    linear.pack(codes.T.contiguous(), by_group, torch.full_like(by_group, 8), None)
    return linear


def marlin(codes, scales):
    """For its time, the order of the codes within its layout does not matter."""
    from vllm.model_executor.layers.quantization.utils import marlin_utils
    from vllm.scalar_type import scalar_types

    (inputs, outputs), nothing = codes.shape, codes.new_empty(0, dtype=torch.int32)
    offered = {
        "weight": ops.pack(codes, 4).view(inputs // 16, 2 * outputs),
        "weight_scale": scales,
        "workspace": marlin_utils.marlin_make_workspace_new(codes.device),
        "wtype": scalar_types.uint4b8,
        "output_size_per_partition": outputs,
        "input_size_per_partition": inputs,
        "is_k_full": True,
    } | dict.fromkeys(("weight_zp", "g_idx", "g_idx_sort_indices"), nothing)
    # Newer versions have no activation order.
    taken = inspect.signature(marlin_utils.apply_gptq_marlin_linear).parameters
    arguments = {name: value for name, value in offered.items() if name in taken}
    return lambda x: marlin_utils.apply_gptq_marlin_linear(x, **arguments)


RIVALS = {"torch int4": ("torch", torch_int4), "GemLite": ("gemlite", gemlite), "Marlin": ("vllm", marlin)}


def make_weight(inputs, outputs, device, dtype):
    codes = torch.randint(16, (inputs, outputs), dtype=torch.uint8, device=device)
    scales = ((torch.rand(inputs // GROUP, outputs, device=device) + 0.5) / 256).to(dtype)
    groups = torch.arange(inputs, device=device) // GROUP
    parts = (ops.pack(codes, 4), scales, torch.full_like(scales, 8, dtype=torch.uint8), groups)
    # Held by output, as torch's own linear holds it.
    return codes, ops.tile(layout.prepare(*parts, 4)), reference.dequantize(*parts, 4, dtype).T.contiguous()


def gpu_seconds(action, *arguments):
    """Replays a CUDA graph, as engines do, with the cache flushed between replays."""
    action(*arguments)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        action(*arguments)
    return do_bench(graph.replay, warmup=10, rep=50, return_mode="median") / 1000


def on_gpu(device, shapes=SHAPES, row_counts=ROWS):
    """Yield speed-ups over fp16, and our share of the bandwidth that a copy reaches."""
    gibibyte = torch.empty(1 << 28, device=device)
    bandwidth = 2 * gibibyte.nbytes / gpu_seconds(torch.neg, gibibyte)
    for name, (inputs, outputs) in shapes.items():
        codes, operand, dense = make_weight(inputs, outputs, device, torch.float16)
        rivals = {title: make(codes, operand.scales) for title, (package, make) in RIVALS.items() if find_spec(package)}
        for rows in row_counts:
            x = torch.randn(rows, inputs, device=device).half()
            plain, ours = gpu_seconds(torch.nn.functional.linear, x, dense), gpu_seconds(ops.dequant_matmul, x, operand)
            moved = operand.nbytes + 2 * rows * (inputs + outputs)
            ratios = {"quantgate": plain / ours, "share of the bandwidth": moved / ours / bandwidth}
            yield {
                "case": name,
                "rows": rows,
                "ratios": ratios | {title: plain / gpu_seconds(rival, x) for title, rival in rivals.items()},
            }


def cpu_seconds(action, *arguments):
    times = []
    for _ in range(3):
        started = time.process_time()
        action(*arguments)
        times.append(time.process_time() - started)
    return min(times)


def on_cpu():
    """Yield the reference kernel's speed-ups over torch's 16-bit linear."""
    for dtype in (torch.float16, torch.bfloat16):
        _, operand, dense = make_weight(*CPU_SHAPE, torch.device("cpu"), dtype)
        for rows in CPU_ROWS:
            x = torch.randn(rows, CPU_SHAPE[0]).to(dtype)
            ratio = cpu_seconds(torch.nn.functional.linear, x, dense) / cpu_seconds(ops.dequant_matmul, x, operand)
            yield {"case": str(dtype), "rows": rows, "ratios": {"reference": ratio}}


def main():
    device = torch.device("cuda", 0) if torch.cuda.is_available() else None
    if device and (reason := ops.fallback(device)):
        raise SystemExit(f"The Triton kernels do not run here, since {reason}.")
    machine = torch.cuda.get_device_name(device) if device else f"a CPU with {torch.backends.cpu.get_cpu_capability()}"
    print(f"Speed-ups over torch's 16-bit linear, in groups of {GROUP}, on {machine}:")
    for found in on_gpu(device) if device else on_cpu():
        ratios = "".join(f"  {title} {ratio:.2f}×" for title, ratio in found["ratios"].items())
        print(f"{found['case']:22}{found['rows']:5} rows{ratios}", flush=True)


if __name__ == "__main__":
    main()
