"""Chooses the device to run on, measures its memory, and copies tensors to and from it."""

import ctypes
import platform
from collections.abc import Sequence
from pathlib import Path

import psutil
import torch
from torch import Tensor

from quantgate.core.cards import AUTO, CPU
from quantgate.core.errors import BadInput, RunFailed

CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
# By the major version of the CUDA that torch is built for.
LEAST_DRIVERS = {"12": 525, "13": 580}
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
HOST = torch.device("cpu")


def choose_device(wanted: str, rank: int = 0) -> torch.device:
    """Return this rank's device for the key `device`. Cards that are there but cannot be used are an error."""
    if wanted == CPU:
        return torch.device("cpu")
    if torch.cuda.is_available():
        return torch.device("cuda", rank % torch.cuda.device_count())
    if count := torch.cuda.device_count():
        raise RunFailed(
            f"torch counts {count} GPU{'s' * (count > 1)} here, but cannot use any. {_needed_driver()} "
            "To run on the CPU all the same, set device=cpu."
        )
    if wanted != AUTO:
        raise BadInput(f"device={wanted}, but torch {torch.__version__} finds no GPU.")
    return torch.device("cpu")


def _needed_driver() -> str:
    if (version := torch.version.cuda) is None:
        return "Check that the driver suits this build of torch."
    least = LEAST_DRIVERS.get(version.partition(".")[0])
    driver = f"NVIDIA driver {least} or later" if least else "an NVIDIA driver for that version"
    return (
        f"It is built for CUDA {version}, which needs {driver}, and `nvidia-smi` shows yours. "
        "Update the driver, or install a torch for an older CUDA."
    )


def has_gpu_for_each(ranks: int, device: torch.device) -> bool:
    """Say whether these ranks can use NCCL, which takes one rank on a card."""
    return device.type == "cuda" and torch.cuda.device_count() >= ranks


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.device_count()} x {torch.cuda.get_device_name(device)}"
    return f"cpu ({platform.machine()}, {torch.get_num_threads()} threads)"


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    # In a container, the host's free memory says nothing about ours.
    limits = [Path(path).read_text().strip() for path in CGROUP_LIMITS if Path(path).exists()]
    used = psutil.Process().memory_info().rss
    return min([psutil.virtual_memory().available] + [int(limit) - used for limit in limits if limit.isdigit()])


def reset_gpu_peak(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.init()
        torch.cuda.reset_peak_memory_stats(device)


def gpu_peak(device: torch.device) -> int | None:
    """Return the most bytes that this process's tensors have held since the last reset."""
    return torch.cuda.max_memory_allocated(device) if device.type == "cuda" else None


def ranks_per_device(ranks: int, device: torch.device) -> int:
    return -(-ranks // (torch.cuda.device_count() if device.type == "cuda" else 1))


def release_memory() -> None:
    """Hand freed memory back, so that the next stage or another process can have it."""
    torch.cuda.empty_cache()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def reuse_freed_memory() -> None:
    """Let glibc keep what a block frees for the next, which would otherwise fault all its pages in again.

    These are the thresholds that it reaches by itself once a process has freed 32 MiB in one piece.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 32 << 20)
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 64 << 20)


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Queue a copy of a host tensor. It keeps its dtype, since torch would convert it on the host."""
    return tensor.to(device, non_blocking=True)


def download(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return contiguous copies on the host, through pinned memory, with one wait for all."""
    copies = [tensor.contiguous().to(HOST, non_blocking=True) for tensor in tensors]
    for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
        torch.cuda.current_stream(device).synchronize()
    return copies
