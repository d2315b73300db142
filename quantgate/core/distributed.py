"""Lets ranks exchange values: those that torchrun starts to quantize, and the gate's tensor-parallel ones."""

import os
import select
import shlex
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from quantgate.core.device import choose_device, has_gpu_for_each, ranks_per_device

Value = TypeVar("Value")
# Returns every rank's tensor, in the order of the ranks, on this rank's device.
AllGather = Callable[[Tensor], list[Tensor]]
SLOT_BYTES = 16 << 20
SECONDS_AWAKE = 0.005


@dataclass(frozen=True)
class DistContext:
    device: torch.device
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def neighbours(self) -> int:
        """Return the ranks on this one's device, itself included."""
        return ranks_per_device(self.local_size, self.device)

    def share(self, count: int) -> slice:
        """Return this rank's part of `count` things. No other rank's is larger than the first's."""
        each = -(-count // self.size)
        return slice(min(count, self.rank * each), min(count, (self.rank + 1) * each))

    def sum_(self, local: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(total := local.to(collective_device(self.device)))
            local.copy_(total)
        return local

    def join_columns(self, local: Tensor, count: int) -> Tensor:
        """Join the ranks' shares of `count` columns."""
        if self.size == 1:
            return local
        even = torch.nn.functional.pad(local, (0, -(-count // self.size) - local.shape[-1]))
        even = even.to(collective_device(self.device)).contiguous()
        dist.all_gather(parts := [torch.empty_like(even) for _ in range(self.size)], even)
        return torch.cat(parts, dim=-1)[..., :count].to(local.device)

    def exchange(self, local: Value) -> list[Value]:
        """Return each rank's value, the leader's first. No rank goes on before all have come here."""
        if self.size == 1:
            return [local]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, local)
        return values

    def destroy(self) -> None:
        if self.size > 1 and dist.is_initialized():
            # gloo's threads free the last exchange's tensors late, and abort a process that is exiting by then.
            dist.barrier()
            dist.destroy_process_group()


# For tensor functions that are called outside a run. A lone rank never uses its device.
SINGLE_PROCESS = DistContext(torch.device("cpu"))


def idle_gpus_hint(arguments: Sequence[str], world: DistContext) -> list[str]:
    """Tell a lone process with several GPUs the command that shares `quantgate ARGUMENTS` among them."""
    if world.size > 1 or world.device.type != "cuda" or (count := torch.cuda.device_count()) < 2:
        return []
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={count}"]
    command = shlex.join([*torchrun, "-m", "quantgate", *arguments])
    return [f"Quantizing runs on one of the {count} GPUs. To share it among all:", f"  {command}"]


@contextmanager
def joined_ranks(wanted_device: str, torchrun: bool) -> Iterator[DistContext]:
    """Join the ranks that torchrun has started, if it has and `torchrun` is set. Otherwise this process is alone."""
    # Slurm and others set RANK and WORLD_SIZE too, for processes that will never join.
    if not torchrun or "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("WORLD_SIZE", "1") == "1":
        yield DistContext(choose_device(wanted_device))
        return
    place = [int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")]
    world = DistContext(choose_device(wanted_device, int(os.environ["LOCAL_RANK"])), *place)
    if world.device.type == "cuda":
        torch.cuda.set_device(world.device)
    has_own_gpu = has_gpu_for_each(world.local_size, world.device)
    # A rank may wait for another's download. torchrun ends all when one dies.
    dist.init_process_group("nccl" if has_own_gpu else "gloo", timeout=timedelta(days=1))
    yield world
    world.destroy()


def nccl_all_gather(tensor: Tensor) -> list[Tensor]:
    sent = tensor.contiguous()
    dist.all_gather(parts := [torch.empty_like(sent) for _ in range(dist.get_world_size())], sent)
    return parts


class SharedMemoryAllGather:
    """Gathers tensors from ranks on a CPU or on one GPU, which NCCL refuses.

    gloo's sockets move under 1 GB a second.
    """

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
