"""The ranks that torchrun starts. They share a job's samples and solves; a team of one shares nothing."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from quantgate.model.device import default_device
from quantgate.model.linear import collective_device

Value = TypeVar("Value")


@dataclass(frozen=True)
class Team:
    rank: int = 0
    size: int = 1
    local_rank: int = 0

    @property
    def leads(self) -> bool:
        return self.rank == 0

    @property
    def device(self) -> torch.device:
        return default_device(self.local_rank)

    def share(self, count: int) -> slice:
        """This rank's part of `count` things. No other rank's is larger than the first's."""
        each = -(-count // self.size)
        return slice(min(count, self.rank * each), min(count, (self.rank + 1) * each))

    def sum_(self, own: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(total := own.to(collective_device(self.device)))
            own.copy_(total)
        return own

    def join_columns(self, own: Tensor, count: int) -> Tensor:
        """From each rank's `share` of `count` columns."""
        if self.size == 1:
            return own
        even = torch.nn.functional.pad(own, (0, -(-count // self.size) - own.shape[1]))
        even = even.to(collective_device(self.device)).contiguous()
        dist.all_gather(parts := [torch.empty_like(even) for _ in range(self.size)], even)
        return torch.cat(parts, dim=1)[:, :count].to(own.device)

    def exchange(self, own: Value) -> list[Value]:
        """Each rank's value, the leader's first. No rank goes on before all have come here."""
        if self.size == 1:
            return [own]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, own)
        return values

    def disband(self) -> None:
        if self.size > 1 and dist.is_initialized():
            dist.destroy_process_group()


ALONE = Team()


@contextmanager
def torchrun_team() -> Iterator[Team]:
    """Slurm and others set RANK and WORLD_SIZE too, for processes that will never join."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("WORLD_SIZE", "1") == "1":
        yield ALONE
        return
    team = Team(*(int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK")))
    if team.device.type == "cuda":
        torch.cuda.set_device(team.device)
    has_own_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    # A rank may wait for another's download. torchrun ends all when one dies.
    dist.init_process_group("nccl" if has_own_gpu else "gloo", timeout=timedelta(days=1))
    yield team
    team.disband()
