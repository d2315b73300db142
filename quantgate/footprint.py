"""How much memory each stage of a recipe holds at its peak, and how much arithmetic the solver does."""

from collections import Counter
from typing import NamedTuple

import torch

from quantgate.calibrate.sampling import SEQUENCES_AT_ONCE
from quantgate.calibrate.settings import SELF
from quantgate.model.architecture import Architecture
from quantgate.model.decoder import CHUNK_TOKENS, SMALL_HEAD
from quantgate.model.device import free_memory
from quantgate.model.residency import cache_bytes
from quantgate.quantize.grid import SLAB_WEIGHTS
from quantgate.quantize.streams import fit_in_memory
from quantgate.schema import Recipe

# A process with torch and transformers loaded and used, and what its allocator holds back.
RUNTIME_BYTES = 690 << 20
SCORING_BYTES = 300 << 20
# About how many the gate's short probes and their answers have.
SHORT_PROBE_TOKENS = 1800


class Solve(NamedTuple):
    inputs: int
    outputs: int
    # Of all tokens, those that it sees.
    share: float


class Peak(NamedTuple):
    # On the device that computes, and on the host besides.
    device: float
    host: float = 0


class Footprint:
    def __init__(self, recipe: Recipe, model: Architecture, packed_bytes: int, device: torch.device) -> None:
        self.recipe, self.model, self.packed_bytes, self.device = recipe, model, packed_bytes, device
        offered = 0 if recipe.method == "rtn" else recipe.calibration.samples * recipe.calibration.length
        self.tokens = min(offered, recipe.token_budget(model.widest_input, model.sparsity) or offered)
        self.streams = 2 if recipe.effort == "full" else 1
        self.stream_bytes = 4 * self.tokens * self.streams * model.width
        self._head, self._block = model.vocabulary * model.width, model.weight_count // model.depth
        self._solves = [self._block_solves(index) for index in range(model.depth)]
        self._widest = max(solve.outputs for solves in self._solves for solve in solves)

    def _block_solves(self, index: int) -> list[Solve]:
        outputs: Counter[tuple[str, bool, int, float]] = Counter()
        for linear in self.model.block_linears(index):
            share = 1 if linear.unit.expert is None else 1 / self.model.sparsity
            outputs[linear.unit.name, linear.is_writer, linear.inputs, share] += linear.outputs
        return [Solve(inputs, count, share) for (*_, inputs, share), count in outputs.items()]

    def peaks(self, least: bool = False) -> tuple[int, int]:
        """RAM, summed over the run's processes, and GPU memory. The `least` leaves out what only saves time."""
        cache = 0 if least else cache_bytes(self.device, self.recipe.cache_gib)
        stages = [self._solving(least), Peak(0, 6 * self._head)]
        if self.tokens and self.recipe.calibration.data == SELF:
            lanes = min(self.recipe.calibration.samples, SEQUENCES_AT_ONCE)
            stages.append(
                Peak(self._decoding(4 * self.model.weight_count, lanes * self.recipe.calibration.length, cache))
            )
        if self.recipe.validate.enabled:
            stages += self._gating(cache)
        if self.device.type == "cpu":
            return int(RUNTIME_BYTES + max(map(sum, stages))), 0
        return int(RUNTIME_BYTES + max(stage.host for stage in stages)), int(max(stage.device for stage in stages))

    def _activations(self, tokens: int) -> int:
        return 4 * 3 * min(tokens, CHUNK_TOKENS[self.device.type]) * self._widest

    def _solving(self, least: bool) -> Peak:
        """A block in fp32; a solve's weight, two Hessians and the aim; the copies of a slab."""
        solving = max(
            (2 * inputs**2 + self.streams * inputs * outputs if self.tokens else 0)
            + inputs * outputs
            + 4 * min(inputs * outputs, SLAB_WEIGHTS)
            for solves in self._solves
            for inputs, outputs, _ in solves
        )
        inner = 0 if least else min(4 * self.tokens * self.model.widest_input, free_memory(self.device) // 8)
        held = self.stream_bytes if fit_in_memory(self.stream_bytes) and not least else 0
        return Peak(4 * (self._block + solving) + self._activations(self.tokens) + inner, held)

    def _decoding(self, weight_bytes: int, tokens: int, cache: int) -> float:
        """The weights and the KV cache that stay in memory."""
        model, wide = self.model, 4 * (self.model.weight_count + self._head)
        kv = 2 * model.depth * model.kv_heads * model.head_dim * tokens
        kept = min(weight_bytes, max(cache, weight_bytes // model.depth)) + 2 * self._head
        if self.device.type == "cuda":
            return kept + 2 * kv
        return kept if wide > cache else wide + (4 * kv if wide + 4 * kv <= cache else 0)

    def _gating(self, cache: int) -> list[Peak]:
        model, gate = self.model, self.recipe.validate
        tokens = SHORT_PROBE_TOKENS + sum(min(own, model.context) for own in (*gate.lengths, gate.lengths[-1] // 4))
        largest = max(linear.inputs * linear.outputs for linear in model.distinct_linears)
        ranks, passing = max(gate.tp), self._activations(tokens) + 4 * 3 * tokens * model.width
        head_bytes = (4 if self.device.type == "cpu" and self._head <= SMALL_HEAD else 2) * self._head
        return [
            Peak(4 * 2 * largest, 6 * self._head),
            Peak(
                self._decoding(self.packed_bytes, tokens, cache) + ranks * passing, RUNTIME_BYTES * ranks * (ranks > 1)
            ),
            Peak(4 * (self._block + 4 * largest) + passing),
            Peak((2 + len(gate.dtypes)) * head_bytes + SCORING_BYTES),
        ]

    def operations(self) -> float:
        """In the matrix products of calibrating and solving."""
        model, total, active = self.model, 0.0, 0.0
        for inputs, outputs, share in (solve for solves in self._solves for solve in solves):
            active += share * inputs * outputs
            total += share * self.tokens * 1.1 * inputs**2 + 200 * inputs * outputs
            total += inputs**3 / 3 + (2 * self.streams - 1) * inputs**2 * outputs if self.tokens else 0
        attention = 2 * model.depth * self.recipe.calibration.length * model.heads * model.head_dim
        sampling = 4 * (active + self._head) if self.recipe.calibration.data == SELF else 0
        return total + self.tokens * (self.streams * (2.25 * active + attention) + sampling)
