"""The ranks that torchrun starts. They share a job's samples and solves; a single process shares nothing."""

import os
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from quantgate.core.collectives import collective_device
from quantgate.core.device import choose_device, has_gpu_for_each, ranks_per_device

Value = TypeVar("Value")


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
        """The ranks on this one's device, itself included."""
        return ranks_per_device(self.local_size, self.device)

    def share(self, count: int) -> slice:
        """This rank's part of `count` things. No other rank's is larger than the first's."""
        each = -(-count // self.size)
        return slice(min(count, self.rank * each), min(count, (self.rank + 1) * each))

    def sum_(self, local: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(total := local.to(collective_device(self.device)))
            local.copy_(total)
        return local

    def join_columns(self, local: Tensor, count: int) -> Tensor:
        """From each rank's `share` of `count` columns."""
        if self.size == 1:
            return local
        even = torch.nn.functional.pad(local, (0, -(-count // self.size) - local.shape[-1]))
        even = even.to(collective_device(self.device)).contiguous()
        dist.all_gather(parts := [torch.empty_like(even) for _ in range(self.size)], even)
        return torch.cat(parts, dim=-1)[..., :count].to(local.device)

    def exchange(self, local: Value) -> list[Value]:
        """Each rank's value, the leader's first. No rank goes on before all have come here."""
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
    """For a lone process with several GPUs, the command that shares `quantgate ARGUMENTS` among them."""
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
