"""Every server here listens on loopback, and is started and stopped by its test."""

import os
import shutil
from pathlib import Path

import pytest
import torch

from testing.real_models import VLLM_ENVIRONMENT


@pytest.fixture(scope="session", autouse=True)
def vllm():
    """Puts the program that `VLLM` names first on the path."""
    if not (program := shutil.which(os.environ.get("VLLM", "vllm"))):
        pytest.fail("There is no vllm. Run `make test-with NAME=engine`, or name yours in VLLM.")
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("vLLM's build for CPUs needs x86 with AVX2")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(Path(program).parent), prepend=os.pathsep)
        for name, value in VLLM_ENVIRONMENT.items():
            patch.setenv(name, os.environ.get(name, value))
        yield program
