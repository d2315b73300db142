"""Counts the work of running a model, from its shapes alone, in the units of `core/machine.py`.

The constants are rounded from what the stand-in for CUDA counts for Qwen2.5-72B.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import ceil

from quantgate.core.machine import Counts, Machine
from quantgate.core.transfers import CPU
from quantgate.model.architecture import Architecture
from quantgate.model.forward import CHUNK_TOKENS
from quantgate.model.residency import cache_room

# Norms, activations and range checks read or write each linear's inputs and outputs about this often.
ACTIVATION_TRAFFIC = 10
LAUNCHES_PER_LINEAR = 16
# What the reference kernel moves for each packed weight.
UNPACKING_BYTES = 40


def total(*parts: Counts, times: float = 1) -> Counts:
    return {key: times * sum(part.get(key, 0) for part in parts) for key in set().union(*parts)}


@dataclass(frozen=True)
class RunCost:
    model: Architecture
    # Of the blocks, as they are stored.
    block_bytes: int
    machine: Machine
    cache_gib: float | None

    @cached_property
    def _active(self) -> tuple[float, float]:
        """The weights that a token meets, and its inputs and outputs in all linears."""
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
        is_cached = unkept_bytes <= self.machine.free_memory(CPU)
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
