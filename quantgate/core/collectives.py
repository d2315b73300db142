"""How the gate's tensor-parallel ranks, which share a machine, hand each other tensors. None is ever widened."""

import os
import select
import time
from collections.abc import Callable
from contextlib import suppress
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

    def __init__(self, folder: Path, rank: int, ranks: int) -> None:
        self._barrier = PipeBarrier(folder, rank, ranks)
        shared = torch.from_file(str(folder / "slots"), shared=True, size=2 * ranks * SLOT_BYTES, dtype=torch.uint8)
        # Two sets of slots take turns. A rank refills one only after a barrier that follows everyone's reading of it.
        self._rank, self._slots = rank, list(shared.view(2, ranks, SLOT_BYTES))

    def __call__(self, tensor: Tensor) -> list[Tensor]:
        sent, others = tensor.contiguous(), [rank for rank in range(len(self._slots[0])) if rank != self._rank]
        parts = [sent if rank == self._rank else torch.empty_like(sent) for rank in range(len(others) + 1)]
        for pieces in zip(*(part.view(-1).view(torch.uint8).split(SLOT_BYTES) for part in parts), strict=True):
            self._slots.reverse()
            slots = self._slots[0][:, : len(pieces[0])]
            slots[self._rank].copy_(pieces[self._rank])
            self._barrier()
            for rank in others:
                pieces[rank].copy_(slots[rank])
        return parts


class PipeBarrier:
    """Each rank writes a byte to every other rank's pipe, and reads as many. It is quicker than gloo's barrier."""

    def __init__(self, folder: Path, rank: int, ranks: int) -> None:
        paths = [folder / f"rank{index}.pipe" for index in range(ranks)]
        for path in paths:
            with suppress(FileExistsError):
                os.mkfifo(path)
        # Opened both ways, a pipe does not wait for its other end.
        self._others = [os.open(path, os.O_RDWR) for path in paths]
        self._own, self._arrivals = self._others.pop(rank), select.poll()
        self._arrivals.register(self._own, select.POLLIN)

    def __call__(self) -> None:
        for pipe in self._others:
            os.write(pipe, b".")
        # Decoding waits thousands of times for a moment, and a core that has gone to sleep takes longer to wake.
        awake_until = time.monotonic() + SECONDS_AWAKE
        for _ in self._others:
            while not self._arrivals.poll(0) and time.monotonic() < awake_until:
                os.sched_yield()
            # This may be a quick rank's byte of the next round. It sent that only once all had come to this one.
            os.read(self._own, 1)


def collective_device(device: torch.device) -> torch.device:
    """Ranks that share a GPU talk through gloo, by way of the host."""
    return device if dist.get_backend() == "nccl" else torch.device("cpu")
