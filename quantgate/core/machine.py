"""The model of cost: what a machine does in a second, and so how long counted work takes on it.

`plan` estimates the counts from a config. benchmarks/projection.py takes them from a run on the stand-in for CUDA.
"""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

import torch

from quantgate.core.cards import Card, nearest_card
from quantgate.core.device import describe, free_memory
from quantgate.core.transfers import CPU
from quantgate.kernels import ops

# By the name of each kind of work: how much there is, or how much of it is done in a second.
Counts = Mapping[str, float]
HOST_RATES = {
    "launches": 1e5,
    # All that the host computes is charged as if it were read from the disk.
    "host bytes": 1.5e9,
    # Of weights that decoding reads again for each token, where they fit in the page cache.
    "cached bytes": 10e9,
    "hashed": 1.5e9,
    "written": 1e9,
    # Summed over the ranks.
    "gloo bytes": 0.75e9,
    "gloo calls": 1e3,
    "waits for a rank": 1e3,
}
GPU_RATES = {
    "syncs": 2e4,
    "uploaded": 25e9,
    "downloaded": 25e9,
    # These come on top, for the bytes that are not pinned.
    "pageable up": 10e9,
    "pageable down": 10e9,
    "fresh pages": 2.5e9,
    # Triton compiles its kernels, and ranks start.
    "starting seconds": 1,
}
QUANTIZING_START, CELLS_START = {"starting seconds": 60.0}, {"starting seconds": 120.0}
FLOPS = ("flops tf32", "flops fp32", "flops 16-bit", "flops attention fp32", "flops attention 16-bit")
DISK_COUNTS = ("host bytes", "background host bytes", "hashed", "written")
# On a CPU, a chunk's activations mostly stay in the cache.
CPU_BYTES_PER_SECOND = 40e9
# Of a machine that is rented with a card.
ASSUMED_HOST_GIB = 192
PROBE_SECONDS, PROBE_SIZE = 0.25, 1024


def card_rates(card: Card) -> dict[str, float]:
    """Assume that kernels reach the usual shares of the data sheet's peaks."""
    fp32, narrow = 0.75e12 * card.fp32_tflops, 0.6e12 * card.fp16_tflops
    flops = dict(zip(FLOPS, (0.65e12 * card.tf32_tflops, fp32, narrow, fp32 / 2, narrow / 4), strict=True))
    return HOST_RATES | GPU_RATES | flops | {"card bytes": 0.75e12 * card.terabytes_per_second}


def seconds(counts: Counts, rates: Counts) -> float:
    """Charge each count at its rate, one after another. Only reading ahead overlaps, with the products."""
    costs = {key: counts.get(key, 0) / rate for key, rate in rates.items()}
    reading = counts.get("background host bytes", 0) / rates["host bytes"]
    return sum(costs.values()) + max(0, reading - sum(costs[key] for key in FLOPS))


@dataclass(frozen=True)
class Machine:
    """The machine that we are on, or one with a card that need not be here."""

    title: str
    device: torch.device
    # None for a CPU. For a GPU that is here, the listed card that is most like it.
    card: Card | None
    is_here: bool

    @classmethod
    def here(cls, device: torch.device) -> "Machine":
        if device.type != "cuda":
            return cls(describe(device), device, None, is_here=True)
        card = nearest_card(torch.cuda.get_device_capability(device), torch.cuda.mem_get_info(device)[1] / 2**30)
        return cls(describe(device), device, card, is_here=True)

    @classmethod
    def with_card(cls, card: Card) -> "Machine":
        return cls(f"1 x {card.title}", torch.device("cuda", 0), card, is_here=False)

    @property
    def gpus(self) -> int:
        return torch.cuda.device_count() if self.is_here and self.card else int(bool(self.card))

    def free_memory(self, device: torch.device) -> int:
        if self.is_here or not self.card:
            return free_memory(device)
        return (ASSUMED_HOST_GIB if device == CPU else self.card.gib) << 30

    def seconds(self, counts: Counts) -> float:
        if self.card:
            return seconds(counts, card_rates(self.card))
        return seconds(counts, HOST_RATES | dict.fromkeys(FLOPS, _cpu_flops()) | {"card bytes": CPU_BYTES_PER_SECOND})

    @property
    def basis(self) -> str:
        """Say what the estimates rest on."""
        if not self.card:
            return "this CPU's measured products, and assumed rates for its memory and disk"
        host = "" if self.is_here else f", with {self.card.gib} GiB free on it and {ASSUMED_HOST_GIB} GiB of RAM"
        return f"assumed rates for one {self.card.title}{host}"


@cache
def _cpu_flops() -> float:
    """Take the best of many products, since threads and clocks take a while to come up to speed."""
    matrix, times = torch.ones(PROBE_SIZE, PROBE_SIZE), list[float]()
    while sum(times) < PROBE_SECONDS or len(times) < 3:
        started = time.perf_counter()
        ops.matmul(matrix, matrix)
        times.append(time.perf_counter() - started)
    return 2 * PROBE_SIZE**3 / min(times)
