"""How the gate's tensor-parallel ranks, which share a machine, hand each other tensors. None is ever widened."""

import os
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

# Returns every rank's tensor, in the order of the ranks, on this rank's device.
AllGather = Callable[[Tensor], list[Tensor]]
SLOT_BYTES = 16 << 20
SECONDS_AWAKE = 0.005


def nccl_all_gather(tensor: Tensor) -> list[Tensor]:
    sent = tensor.contiguous()
    dist.all_gather(parts := [torch.empty_like(sent) for _ in range(dist.get_world_size())], sent)
    return parts


class SharedMemoryAllGather:
    """For ranks on a CPU or on one GPU, which NCCL refuses. gloo's sockets move under 1 GB a second."""

    def __init__(self, path: Path, rank: int, ranks: int) -> None:
        shared = torch.from_file(str(path), shared=True, size=2 * ranks * SLOT_BYTES, dtype=torch.uint8)
        # Two sets of slots take turns. A rank refills one only after a barrier that follows everyone's reading of it.
        self._rank, self._slots = rank, list(shared.view(2, ranks, SLOT_BYTES))

    def __call__(self, tensor: Tensor) -> list[Tensor]:
        sent, others = tensor.contiguous(), [rank for rank in range(len(self._slots[0])) if rank != self._rank]
        parts = [sent if rank == self._rank else torch.empty_like(sent) for rank in range(len(others) + 1)]
        for pieces in zip(*(part.view(-1).view(torch.uint8).split(SLOT_BYTES) for part in parts), strict=True):
            self._slots.reverse()
            slots = self._slots[0][:, : len(pieces[0])]
            slots[self._rank].copy_(pieces[self._rank])
            _barrier()
            for rank in others:
                pieces[rank].copy_(slots[rank])
        return parts


def _barrier() -> None:
    work = dist.barrier(async_op=True)
    assert work
    # Decoding waits thousands of times for a moment, and a core that has gone to sleep takes longer to wake.
    awake_until = time.monotonic() + SECONDS_AWAKE
    while not work.is_completed() and time.monotonic() < awake_until:
        os.sched_yield()
    work.wait()


def collective_device(device: torch.device) -> torch.device:
    """Ranks that share a GPU talk through gloo, by way of the host."""
    return device if dist.get_backend() == "nccl" else torch.device("cpu")
