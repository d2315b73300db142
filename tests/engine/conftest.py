"""Every server here listens on loopback, and is started and stopped by its test."""

import os
import shutil
from pathlib import Path

import pytest
import torch

# What vLLM needs to stay on this machine, in little memory and without a compiler.
ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "TORCH_COMPILE_DISABLE": "1",
    "HF_HUB_OFFLINE": "1",
}


@pytest.fixture(scope="session", autouse=True)
def vllm():
    """Puts the program that `VLLM` names first on the path."""
    if not (program := shutil.which(os.environ.get("VLLM", "vllm"))):
        pytest.fail("There is no vllm. Run `make test-engine`, or name yours in VLLM.")
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("vLLM's build for CPUs needs x86 with AVX2")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(Path(program).parent), prepend=os.pathsep)
        for name, value in ENVIRONMENT.items():
            patch.setenv(name, os.environ.get(name, value))
        yield program
