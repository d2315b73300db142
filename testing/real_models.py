"""The trained model that checks use, and what a real vLLM needs to serve it on a CPU."""

from pathlib import Path

import torch
from huggingface_hub import snapshot_download

from quantgate.model.storage.stored import StoredModel

from testing.editing import copy_model, edit_tensors

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# What vLLM needs to stay on this machine, in little memory and without a compiler.
VLLM_ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "TORCH_COMPILE_DISABLE": "1",
}


def download(model=MODEL):
    return Path(snapshot_download(model, allow_patterns=["*.json", "*.jinja", "model.safetensors", "merges.txt"]))


def widened(checkpoint, source, folder):
    """The checkpoint's weights, unpacked to bf16 in a copy of the source."""
    stored = StoredModel(checkpoint)
    with edit_tensors(copy_model(source, folder)) as tensors:
        for name in tensors:
            module = name.removesuffix(".weight")
            weight = stored.dense(module, torch.device("cpu")).T if module in stored.schemes else stored.tensor(name)
            tensors[name] = weight.bfloat16()
    return folder
