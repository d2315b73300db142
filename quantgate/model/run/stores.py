"""Keeps activations between passes, on the device, in RAM or on disk. Each tensor is fp32 [tokens, features]."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from quantgate.checkpoint.tensors import load_tensor, save_shard
from quantgate.core.device import HOST, free_memory, upload
from quantgate.model.cost import Machine

# The solver's memory is an estimate, and the allocator loses some to fragmentation.
SOLVER_MARGIN = 1.25
# Of the free RAM. Beside a GPU the host has little else to hold.
HOST_SHARE = {"cpu": 0.25, "cuda": 0.5}


class StoreKey(NamedTuple):
    batch: str
    kind: str

    def file(self, folder: Path) -> Path:
        return folder / f"{self.batch}-{self.kind}.safetensors"


class Store(ABC):
    def __init__(self, device: torch.device) -> None:
        self.device = device
        # Where `save` puts the files.
        self.folder = Path()

    @abstractmethod
    def fetch(self, key: StoreKey) -> Callable[[], Tensor]:
        """Start bringing a tensor to the device. The result must be called, and is valid until the next `write`."""

    @abstractmethod
    def rows(self, key: StoreKey, tokens: Tensor) -> Tensor:
        """Return a copy of some rows, on the device. `tokens` is on the host."""

    @abstractmethod
    def write(self, key: StoreKey, hidden: Tensor) -> None: ...

    @abstractmethod
    def save(self, key: StoreKey) -> None: ...

    def restore(self, key: StoreKey, folder: Path) -> None:
        self.write(key, upload(load_tensor(key.file(folder), key.kind), self.device))


class DeviceStore(Store):
    """Keeps tensors on the device that computes. Buffers are overwritten, so that they never fragment its memory."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._held: dict[StoreKey, Tensor] = {}

    def fetch(self, key: StoreKey) -> Callable[[], Tensor]:
        return lambda: self._held[key]

    def rows(self, key: StoreKey, tokens: Tensor) -> Tensor:
        return self._held[key][upload(tokens, self.device)]

    def write(self, key: StoreKey, hidden: Tensor) -> None:
        if key not in self._held or self._held[key].shape != hidden.shape:
            self._held[key] = torch.empty_like(hidden)
        self._held[key].copy_(hidden)

    def save(self, key: StoreKey) -> None:
        save_shard({key.kind: self._held[key]}, key.file(self.folder))


class PinnedStore(Store):
    """Keeps tensors in pinned host memory.

    One CUDA stream makes all copies in order, while the default one computes.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._held: dict[StoreKey, Tensor] = {}
        self._compute, self._copies = torch.cuda.current_stream(device), torch.cuda.Stream(device)

    def _copy(self, target: Tensor, source: Tensor) -> None:
        # Queued kernels may still be writing the source, or reading what last had the target's memory.
        self._copies.wait_stream(self._compute)
        with torch.cuda.stream(self._copies):
            target.copy_(source, non_blocking=True)
        (target if target.is_cuda else source).record_stream(self._copies)

    def fetch(self, key: StoreKey) -> Callable[[], Tensor]:
        hidden = torch.empty(self._held[key].shape, device=self.device)
        self._copy(hidden, self._held[key])
        arrived = self._copies.record_event()

        def wait() -> Tensor:
            self._compute.wait_event(arrived)
            return hidden

        return wait

    def rows(self, key: StoreKey, tokens: Tensor) -> Tensor:
        self._copies.synchronize()
        return upload(self._held[key][tokens], self.device)

    def write(self, key: StoreKey, hidden: Tensor) -> None:
        if key not in self._held or self._held[key].shape != hidden.shape:
            self._held[key] = torch.empty(hidden.shape, pin_memory=True)
        self._copy(self._held[key], hidden)

    def save(self, key: StoreKey) -> None:
        self._copies.synchronize()
        save_shard({key.kind: self._held[key]}, key.file(self.folder))


class DiskStore(Store):
    """Keeps tensors in the very files that a run resumes from."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._files: dict[StoreKey, Path] = {}

    def fetch(self, key: StoreKey) -> Callable[[], Tensor]:
        return lambda: upload(load_tensor(self._files[key], key.kind), self.device)

    def rows(self, key: StoreKey, tokens: Tensor) -> Tensor:
        return upload(load_tensor(self._files[key], key.kind, tokens), self.device)

    def write(self, key: StoreKey, hidden: Tensor) -> None:
        self._files[key] = key.file(self.folder)
        save_shard({key.kind: hidden}, self._files[key])

    def save(self, key: StoreKey) -> None:
        """Each block has written every file anew, though perhaps into the folder of a save that was left out."""
        if self._files[key] != (file := key.file(self.folder)):
            self._files[key] = self._files[key].replace(file)

    def restore(self, key: StoreKey, folder: Path) -> None:
        self._files[key] = key.file(folder)


def choose_store(
    sizes: Sequence[int], solver_bytes: int, device: torch.device, card_share: float = 1, machine: Machine | None = None
) -> type[Store]:
    """Return the fastest place with room.

    `sizes` are the bytes of all ranks' tensors, of which a card holds `card_share`.
    """
    free = machine.free_memory if machine else free_memory
    host_room = HOST_SHARE[device.type] * free(HOST)
    if device.type != "cuda":
        return DeviceStore if sum(sizes) <= host_room else DiskStore
    if card_share * sum(sizes) + SOLVER_MARGIN * solver_bytes <= free(device):
        return DeviceStore
    return PinnedStore if pinned_bytes(sizes) <= host_room else DiskStore


def pinned_bytes(sizes: Sequence[int]) -> int:
    """Return the memory that these tensors pin. torch rounds each allocation up to a power of two."""
    return sum(1 << (size - 1).bit_length() for size in sizes)
