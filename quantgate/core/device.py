"""The device to run on, and how much of its memory may hold weights."""

import ctypes
import platform
from pathlib import Path

import psutil
import torch

CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def default_device(rank: int = 0) -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", rank % torch.cuda.device_count())
    return torch.device("cpu")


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
    """The most bytes that this process's tensors have held since the last reset."""
    return torch.cuda.max_memory_allocated(device) if device.type == "cuda" else None


def ranks_per_device(ranks: int, device: torch.device) -> int:
    return -(-ranks // (torch.cuda.device_count() if device.type == "cuda" else 1))


def release_memory() -> None:
    """Hand freed memory back, so that the next stage or another process can have it."""
    torch.cuda.empty_cache()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
