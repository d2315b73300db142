"""Counts the work of running a model from its shapes alone, and says how long that takes on a machine.

`plan` estimates the counts from a config. benchmarks/projection.py takes them from a run on the stand-in for CUDA.
"""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from math import ceil

import torch

from quantgate.core.cards import Card, nearest_card
from quantgate.core.device import HOST, describe, free_memory
from quantgate.kernels import ops
from quantgate.model.run.replay import CHUNK_TOKENS
from quantgate.model.run.residency import cache_room
from quantgate.model.structure.spec import ModelSpec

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
# Norms, activations and range checks read or write each linear's inputs and outputs about this often.
ACTIVATION_TRAFFIC = 10
LAUNCHES_PER_LINEAR = 16
# What the reference kernel moves for each packed weight.
UNPACKING_BYTES = 40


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
    """Describes the machine that we are on, or one with a card that need not be here."""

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
        return (ASSUMED_HOST_GIB if device == HOST else self.card.gib) << 30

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


def total(*parts: Counts, times: float = 1) -> Counts:
    return {key: times * sum(part.get(key, 0) for part in parts) for key in set().union(*parts)}


@dataclass(frozen=True)
class RunCost:
    model: ModelSpec
    # Of the blocks, as they are stored.
    block_bytes: int
    machine: Machine
    cache_gib: float | None

    @cached_property
    def _active(self) -> tuple[float, float]:
        """Return the weights that a token meets, and its inputs and outputs in all linears."""
        linears = [(1 if one.expert is None else 1 / self.model.sparsity, one) for _, one in self.model.linears()]
        weights = sum(share * linear.inputs * linear.outputs for share, linear in linears)
        return weights, sum(share * (linear.inputs + linear.outputs) for share, linear in linears)

    @cached_property
    def linears(self) -> int:
        return sum(len(layout.linears) for layout in self.model.layouts)

    @property
    def head_weights(self) -> int:
        return self.model.vocabulary * self.model.hidden_size

    @cached_property
    def room(self) -> int:
        return cache_room(self.machine.device, self.machine.free_memory(self.machine.device), self.cache_gib)

    def reading(self) -> Counts:
        """Bring every block to the device once."""
        return {"background host bytes": self.block_bytes, "uploaded": self.block_bytes}

    def traffic(self, tokens: float, value_bytes: int = 4) -> Counts:
        """Count what a pass of these tokens moves and launches, besides its products."""
        chunks = ceil(tokens / CHUNK_TOKENS[self.machine.device.type])
        moved = ACTIVATION_TRAFFIC * value_bytes * tokens * self._active[1]
        return {"card bytes": moved, "launches": LAUNCHES_PER_LINEAR * chunks * self.linears}

    def prefill(self, lengths: Sequence[float], precision: str, copies: float = 1) -> Counts:
        """Run `copies` sequences of each of these lengths. `precision` is fp32, tf32 or 16-bit."""
        tokens, is_narrow = copies * sum(lengths), precision == "16-bit"
        queries = sum(heads.query * heads.size for heads in self.model.attentions.values())
        attention = 2 * queries * copies * sum(length**2 for length in lengths)
        flops = {
            f"flops {precision}": 2 * tokens * self._active[0],
            f"flops attention {'16-bit' if is_narrow else 'fp32'}": attention,
        }
        return total(flops, self.traffic(tokens, 2 if is_narrow else 4))

    def unkept_bytes(self, cached_tokens: float) -> float:
        """Return how much of the blocks has no room beside the head and a KV cache for so many tokens."""
        kv = 2 * cached_tokens * self.model.kv_features() if self.machine.card else 0
        return min(self.block_bytes, max(0, self.block_bytes + 2 * self.head_weights + kv - self.room))

    def rereading(self, unkept_bytes: float) -> Counts:
        is_cached = unkept_bytes <= self.machine.free_memory(HOST)
        return {"cached bytes" if is_cached else "host bytes": unkept_bytes}

    def decode(self, steps: float, rows: float, cached_tokens: float, precision: str, ranks: int = 1) -> Counts:
        """Write `steps` tokens for each of `rows` sequences. Each step visits every block."""
        weights = self.model.weight_count + self.head_weights
        is_widened = not self.machine.card and 4 * weights <= self.room
        moved = self.block_bytes if self.machine.card else (4 if is_widened else UNPACKING_BYTES) * weights
        step = {
            f"flops {precision}": 2 * rows * (self._active[0] + self.head_weights),
            "card bytes": moved,
            "launches": ranks * LAUNCHES_PER_LINEAR * self.linears,
        }
        return total(step, self.rereading(self.unkept_bytes(cached_tokens)), times=steps)
