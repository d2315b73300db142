"""Decides what decoding keeps in memory. It visits every block for every token, so all that stays saves time."""

import mmap
import os
import tempfile
from contextlib import ExitStack
from math import prod
from pathlib import Path

import torch
from torch import Tensor

from quantgate.core.device import free_memory, ranks_per_device
from quantgate.kernels import ops

FREE_SHARE = {"cuda": 0.7, "cpu": 0.5}


def cache_room(device: torch.device, free: int, wanted_gib: float | None) -> int:
    """Return how much of a device's free memory decoding may keep."""
    room = FREE_SHARE[device.type] * free
    return int(room if wanted_gib is None else min(room, wanted_gib * 2**30))


def cache_bytes(device: torch.device, wanted_gib: float | None, ranks: int = 1) -> int:
    """Return the room that each of `ranks` ranks has. Call it before any of them has loaded a weight."""
    return cache_room(device, free_memory(device), wanted_gib) // ranks_per_device(ranks, device)


class Spill(ExitStack):
    """Keeps host tensors in a nameless file. They leave nothing behind, and count as memory only while in use."""

    def __init__(self, folder: Path | None = None) -> None:
        super().__init__()
        self._file = self.enter_context(tempfile.TemporaryFile(prefix="quantgate-", dir=folder))  # noqa: SIM115
        self._size = 0

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> "Spilled":
        size = -(-prod(shape) * dtype.itemsize // mmap.ALLOCATIONGRANULARITY) * mmap.ALLOCATIONGRANULARITY
        start, self._size = self._size, self._size + size
        # Claimed now, since a full disk under a mapping kills the process without a word.
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(self._file.fileno(), start, size)
        else:
            self._file.truncate(self._size)
        return Spilled(self._file.fileno(), start, size, shape, dtype)


class Spilled:
    def __init__(self, descriptor: int, start: int, size: int, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self._descriptor, self._start, self._size, self._shape, self._dtype = descriptor, start, size, shape, dtype

    def open(self) -> Tensor:
        """Map the tensor from the file, for as long as the result lives."""
        mapping = mmap.mmap(self._descriptor, self._size, offset=self._start)
        return torch.frombuffer(mapping, dtype=self._dtype, count=prod(self._shape)).view(self._shape)


class WeightBudget:
    """Decides which weights stay loaded, and in which form."""

    def __init__(self, weights: int, keep_bytes: int, device: torch.device) -> None:
        self.on_reference_kernels = device.type == "cpu" and ops.backend(device) == "pytorch"
        # Those widen a weight at every call. Where all fit, doing it once gives the same numbers sooner.
        self.widens_all = self.on_reference_kernels and 4 * weights <= keep_bytes
        self.room = keep_bytes - 4 * weights if self.widens_all else keep_bytes

    def keeps(self, size: int) -> bool:
        if fits := self.widens_all or size < self.room:
            self.charge(size)
        return fits

    def charge(self, size: int) -> None:
        """Take `size` from the room. Where all weights are kept, they were charged for at the start."""
        self.room -= 0 if self.widens_all else size
