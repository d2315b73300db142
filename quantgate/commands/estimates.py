"""Estimates the memory, work and time of each stage of a `quantize` run."""

from functools import cached_property
from typing import NamedTuple

from quantgate.calibrate.self_generated import SEQUENCES_AT_ONCE, pieces_of_a_sample
from quantgate.calibrate.settings import SELF
from quantgate.config.schema import Recipe
from quantgate.model.cost import QUANTIZING_START, Counts, Machine, RunCost, total
from quantgate.model.run.replay import sequences_per_batch
from quantgate.model.run.residency import cache_room
from quantgate.model.run.runner import SMALL_HEAD
from quantgate.model.run.stores import DeviceStore, DiskStore, PinnedStore, choose_store, pinned_bytes
from quantgate.model.structure.spec import ModelSpec
from quantgate.quantize.blocks import KEPT_SHARE
from quantgate.quantize.cost import SolverCost
from quantgate.validate.cost import GateCost, Requests, probe_lengths, slow_source_warning, task_counts
from quantgate.validate.tasks.recovery import task_requests

# A process with torch and transformers loaded and used, and what its allocator holds back.
RUNTIME_BYTES = 690 << 20
# A tensor-parallel rank lives only for its cells, so its allocator holds little back.
RANK_BYTES = 480 << 20
SCORING_BYTES = 300 << 20
# What CUDA takes of a card for each further process.
CONTEXT_BYTES = 600 << 20
# How often a block reads or writes all activations of one kind, by the number of kinds.
ACTIVATION_MOVES = {1: 8, 2: 14}
# Passes and statistics move as many activations as this many plain passes do, for each stream.
CALIBRATION_PASSES = 1.4
LAUNCHES_PER_PANEL = 90


class MemoryPeak(NamedTuple):
    # On the device that computes, and on the host besides.
    device: float
    host: float = 0


class Footprint:
    def __init__(self, recipe: Recipe, model: ModelSpec, packed_bytes: int, machine: Machine) -> None:
        self.recipe, self.model, self.packed_bytes, self.machine = recipe, model, packed_bytes, machine
        self.device = device = machine.device
        offered = recipe.calibration.samples * recipe.calibration.length if recipe.calibrates else 0
        self.tokens = min(offered, recipe.token_budget(model.widest_input, model.sparsity) or offered)
        self.solver = SolverCost(model, self.tokens, recipe, device)
        self.stream_bytes = 4 * self.tokens * self.solver.streams * model.hidden_features
        self._head, self._block = model.vocabulary * model.hidden_size, model.weight_count // model.num_layers
        length = recipe.calibration.length
        step = length * sequences_per_batch(length, device)
        lengths = [min(step, self.tokens - start) for start in range(0, self.tokens, step)]
        self._stream_sizes = [4 * tokens * model.hidden_features for tokens in lengths] * self.solver.kinds
        self.store = choose_store(self._stream_sizes, self.solver.peak_bytes, device, machine=machine)
        spare = machine.free_memory(device) - (self.stream_bytes if self.store is DeviceStore else 0)
        self._inner_bytes = 4 * self.tokens * model.widest_input
        self._kept_bytes = min(self._inner_bytes, KEPT_SHARE * spare)

    def peaks(self, least: bool = False) -> tuple[int, int]:
        """Return the peaks of RAM, over all processes, and of GPU memory. `least` leaves out what only saves time."""
        cache = 0 if least else cache_room(self.device, self.machine.free_memory(self.device), self.recipe.cache_gib)
        stages = [self._solving(least), MemoryPeak(self.solver.gradient_peak_bytes), MemoryPeak(0, 6 * self._head)]
        if self.tokens and self.recipe.calibration.data == SELF:
            batch_size = min(self.recipe.calibration.samples, SEQUENCES_AT_ONCE)
            stages.append(
                MemoryPeak(
                    self._decoding(4 * self.model.weight_count, batch_size * self.recipe.calibration.length, cache)
                )
            )
        if self.recipe.validate.enabled:
            stages += self._gating(cache)
        if self.device.type == "cpu":
            return int(RUNTIME_BYTES + max(map(sum, stages))), 0
        return int(RUNTIME_BYTES + max(stage.host for stage in stages)), int(max(stage.device for stage in stages))

    def _solving(self, least: bool) -> MemoryPeak:
        # For a GPU, the host holds this block as it is stored, and the next.
        read_ahead = 2 * 2 * self._block if self.device.type == "cuda" else 0
        if least:
            return MemoryPeak(self.solver.peak_bytes, read_ahead)
        return MemoryPeak(
            self.solver.peak_bytes + self._kept_bytes + (self.stream_bytes if self.store is DeviceStore else 0),
            read_ahead + (pinned_bytes(self._stream_sizes) if self.store is PinnedStore else 0),
        )

    def _decoding(self, weight_bytes: int, tokens: int, cache: int) -> float:
        """Return the weights and the KV cache that stay in memory."""
        model, wide = self.model, 4 * (self.model.weight_count + self._head)
        kv = model.kv_features() * tokens
        if self.device.type == "cuda":
            # The head and the KV cache stay whatever `cache` is. A block that does not is still there for its turn.
            fixed = 2 * (self._head + kv)
            return min(fixed + weight_bytes, max(fixed, cache) + weight_bytes // model.num_layers)
        kept = min(weight_bytes, max(cache, weight_bytes // model.num_layers)) + 2 * self._head
        return kept if wide > cache else wide + (4 * kv if wide + 4 * kv <= cache else 0)

    def _gating(self, cache: int) -> list[MemoryPeak]:
        model, gate = self.model, self.recipe.validate
        tokens = sum(probe_lengths(model.context, gate))
        largest = max(linear.inputs * linear.outputs for linear in model.distinct_linears)
        ranks, passing = max(gate.tp), self.solver.chunk_bytes(tokens) + 4 * 3 * tokens * model.hidden_size
        head_bytes = (4 if self.device.type == "cpu" and self._head <= SMALL_HEAD else 2) * self._head
        # On a card, a cell's activations are in 16 bits.
        sharing = -(-ranks // max(1, self.machine.gpus))
        per_rank = passing / 2 + CONTEXT_BYTES * (ranks > 1) if self.machine.gpus else passing
        decoding = self._decoding(self.packed_bytes, tokens, cache)
        if self.device.type == "cpu" and len(gate.dtypes) * 4 * (model.weight_count + self._head) <= cache:
            # The dtypes then run side by side.
            decoding *= len(gate.dtypes)
        return [
            MemoryPeak(4 * 2 * largest, 6 * self._head),
            MemoryPeak(decoding + sharing * per_rank, RANK_BYTES * ranks * (ranks > 1)),
            MemoryPeak(4 * (self._block + 4 * largest) + passing),
            MemoryPeak((2 + len(gate.dtypes)) * head_bytes + SCORING_BYTES),
        ]

    def calibration_flops(self) -> float:
        return self.solver.calibration_flops(self._kept_bytes / max(1, self._inner_bytes))

    @property
    def scratch_bytes(self) -> int:
        """Return the most disk that a run takes beside its weights. One save goes when the next is safe."""
        return self.solver.hessian_bytes + max(2 * self.stream_bytes, self.solver.spilled_bytes)

    @property
    def moved_bytes(self) -> int:
        """Return the bytes of activations that all blocks together read and write."""
        kinds = self.solver.streams
        return self.model.num_layers * ACTIVATION_MOVES[kinds] * self.stream_bytes // kinds


def saves_in(seconds: float, save_minutes: float, blocks: int) -> int:
    """Return how often the activations are saved while quantizing for so long."""
    return min(blocks - 1, int(seconds / max(60 * save_minutes, seconds / blocks)))


class Workload:
    def __init__(self, footprint: Footprint, source_bytes: int, output_bytes: int, hashes_source: bool) -> None:
        self.footprint, self.recipe, self.machine = footprint, footprint.recipe, footprint.machine
        self.source_bytes, self.output_bytes, self._hashes_source = source_bytes, output_bytes, hashes_source
        block_bytes = source_bytes - 2 * (footprint.model.parameter_count - footprint.model.weight_count)
        self._source, self._checkpoint = (
            RunCost(footprint.model, size, self.machine, self.recipe.cache_gib)
            for size in (block_bytes, footprint.packed_bytes)
        )

    def stage_seconds(self, reuses_weights: bool = False) -> dict[str, float]:
        stages = ({} if reuses_weights else self.making) | (self._gating() if self.recipe.validate.enabled else {})
        return {name: self.machine.seconds(counts) for name, counts in stages.items() if counts}

    @cached_property
    def making(self) -> dict[str, Counts]:
        """Return the stages that make the weights."""
        size, footprint = self.source_bytes, self.footprint
        hashed = self.output_bytes + size * self._hashes_source
        quantizing = self._quantizing()
        if footprint.store is DiskStore:
            saving = dict.fromkeys(("host bytes", "written"), footprint.moved_bytes / 2)
        else:
            saves = saves_in(self.machine.seconds(quantizing), self.recipe.save_minutes, footprint.model.num_layers)
            saving = dict.fromkeys(("downloaded", "written"), saves * footprint.stream_bytes)
        return {
            "checking the source": {"hashed": hashed, "background host bytes": size, "uploaded": size},
            "sampling text": self._sampling(),
            "measuring the gradients": self._measuring(),
            "quantizing": total(quantizing, saving),
        }

    def _measuring(self) -> Counts:
        solver, length = self.footprint.solver, self.recipe.calibration.length
        if not solver.gradient_tokens:
            return {}
        moved = solver.spilled_bytes
        files = dict.fromkeys(("written", "downloaded"), moved + solver.hessian_bytes)
        # Each block runs twice, and its gradient costs as much again.
        passes = self._source.prefill([length], "tf32", 3 * solver.gradient_tokens / length)
        reading = total(self._source.reading(), times=2)
        return total(passes, reading, solver.gradient_flops(), files, {"host bytes": moved, "uploaded": moved})

    def _sampling(self) -> Counts:
        calibration = self.recipe.calibration
        if not (self.footprint.tokens and calibration.data == SELF):
            return {}
        pieces = pieces_of_a_sample(calibration)
        rows, steps = min(SEQUENCES_AT_ONCE, calibration.samples * pieces), calibration.length / pieces
        batch = self._source.decode(steps, rows, rows * steps, "tf32")
        return total(batch, times=calibration.samples * pieces / rows)

    def _quantizing(self) -> Counts:
        footprint, solver = self.footprint, self.footprint.solver
        moved = 0 if footprint.store is DeviceStore else footprint.moved_bytes
        counts = {
            "flops tf32": footprint.calibration_flops(),
            "flops fp32": solver.solving_flops(),
            "flops attention fp32": solver.attention_flops(self.recipe.calibration.length),
            "launches": LAUNCHES_PER_PANEL * solver.panels,
            "uploaded": moved / 2,
            "downloaded": moved / 2 + footprint.packed_bytes,
            "written": self.output_bytes,
            "hashed": footprint.packed_bytes,
            "host bytes": solver.hessian_bytes,
        }
        passes = self._source.traffic(CALIBRATION_PASSES * solver.streams * footprint.tokens)
        return total(counts, passes, self._source.reading(), QUANTIZING_START)

    def _gating(self) -> dict[str, Counts]:
        settings = self.recipe.validate
        gate = GateCost(self._checkpoint, self._source, settings)
        # A rescaling for the proof is planned from the bounds and the ranges, before the gate.
        surveys = self.recipe.repair.enabled and self.recipe.repair.prove
        # Besides that pass, the old and the new weights each take one as fp16 holds them.
        survey = total(gate.proof(), *[gate.reference(self._checkpoint)] * 3) if surveys else {}
        if settings.quick:
            return {"audit": gate.audit(self.output_bytes), "first look": gate.quick()}
        scored = [self._checkpoint] * (not (settings.serve or settings.endpoint))
        scored += [self._source] * (not settings.source_endpoint)
        return {
            "audit": total(gate.audit(self.output_bytes), gate.first_look()),
            "proof": total(survey, gate.proof()),
            "search": gate.search(),
            **{f"TP={tp}": gate.cells(tp) for tp in settings.tp},
            "references and judging": gate.judging(),
            "tasks": total(*(task_counts(self._requests, cost) for cost in scored)),
        }

    @cached_property
    def _requests(self) -> list[Requests]:
        return task_requests(self.recipe.validate) if self.recipe.validate.enabled else []

    def warnings(self) -> list[str]:
        return [] if self.recipe.validate.source_endpoint else list(slow_source_warning(self._requests, self._source))
