"""What a machine does in a second, under the names that quantgate/model/cost.py charges by."""

import os
import time

import torch
from torch.nn.attention import sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from quantgate.checkpoint.files import flush, hash_files
from quantgate.checkpoint.tensors import load_tensor, save_shard
from quantgate.core.device import download, upload
from quantgate.kernels import ops
from quantgate.model.run.attention import FUSED_KERNELS

HEADS, HEAD_SIZE, DISK_FILES = 64, 128, 4


def once(device, action, *arguments, **options):
    started = time.perf_counter()
    action(*arguments, **options)
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter() - started


def seconds(device, action, *arguments, **options):
    """The best of three, after one to warm up."""
    return min([once(device, action, *arguments, **options) for _ in range(4)][1:])


def measure(device, size, folder):
    matrix, one = torch.randn(size, size, device=device), torch.zeros((), device=device)
    narrow, flops = matrix.bfloat16(), 2 * size**3
    rates = {
        "flops fp32": flops / seconds(device, ops.matmul, matrix, matrix),
        # The statistics' layout, which is the slower one on tensor cores, and the passes'.
        "flops tf32": 2
        * flops
        / sum(seconds(device, ops.matmul_tf32, *pair) for pair in ((matrix.T, matrix), (matrix, matrix.T))),
        "flops 16-bit": flops / seconds(device, ops.matmul, narrow, narrow),
        "card bytes": 2 * matrix.nbytes / seconds(device, torch.neg, matrix),
        "launches": 1000 / seconds(device, lambda: [one + 1 for _ in range(1000)]),
        "syncs": 1000 / seconds(device, lambda: [float(one + 1) for _ in range(1000)]),
    }
    for name, dtype in (("fp32", torch.float32), ("16-bit", torch.bfloat16)):
        heads = torch.randn(1, HEADS, size // 4, HEAD_SIZE, device=device).to(dtype)
        with sdpa_kernel(FUSED_KERNELS):
            taken = seconds(device, scaled_dot_product_attention, heads, heads, heads, is_causal=True)
        rates[f"flops attention {name}"] = 2 * heads.numel() * heads.shape[2] / taken
    if device.type == "cuda":
        (pinned,), pageable = download([matrix]), matrix.cpu()
        rates["uploaded"] = matrix.nbytes / seconds(device, upload, pinned, device)
        rates["downloaded"] = matrix.nbytes / seconds(device, download, [matrix])
        rates["pageable up"] = matrix.nbytes / seconds(device, upload, pageable, device)
        rates["pageable down"] = matrix.nbytes / seconds(device, pageable.copy_, matrix)
        rates["fresh pages"] = matrix.nbytes / seconds(device, matrix.cpu)
    return rates | _disk(matrix.cpu(), folder)


def _disk(tensor, folder):
    paths = [folder / f"{number}.safetensors" for number in range(DISK_FILES)]

    def rate(action):
        """Past the page cache."""
        taken = once(tensor.device, action)
        for path in paths:
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return DISK_FILES * tensor.nbytes / taken

    return {
        "written": rate(lambda: [(save_shard({"x": tensor}, path), flush(path)) for path in paths]),
        "host bytes": rate(lambda: [load_tensor(path, "x") for path in paths]),
        "hashed": rate(lambda: hash_files(folder, paths)),
    }


def decoding_attention(device):
    """Milliseconds for a token's attention at a length not met before, on our kernels and on torch's own choice."""
    query, cache = (torch.randn(1, 8, tokens, HEAD_SIZE, device=device).bfloat16() for tokens in (8, 2048))

    def median(lengths):
        times = [once(device, scaled_dot_product_attention, query, *[cache[:, :, :length]] * 2) for length in lengths]
        return 1000 * sorted(times)[len(times) // 2]

    with sdpa_kernel(FUSED_KERNELS):
        ours = median(range(1000, 1007))
    return {"flash or efficient": ours, "torch's choice": median(range(2000, 2007))}
