"""Counts the work of each stage of a `quantize` run, and turns it into time on a machine."""

from functools import cached_property

from quantgate.calibrate.self_generated import SEQUENCES_AT_ONCE, pieces_of_a_sample
from quantgate.calibrate.settings import SELF
from quantgate.commands.footprint import Footprint
from quantgate.core.machine import QUANTIZING_START, Counts
from quantgate.model.cost import RunCost, total
from quantgate.quantize.stores import DeviceStore, DiskStore
from quantgate.validate.cost import GateCost
from quantgate.validate.tasks.cost import Requests, slow_source_warning, task_counts
from quantgate.validate.tasks.recovery import task_requests

# Passes and statistics move as many activations as this many plain passes do, for each stream.
CALIBRATION_PASSES = 1.4
LAUNCHES_PER_PANEL = 90


def saves_in(seconds: float, save_minutes: float, blocks: int) -> int:
    """Return how often the activations are saved while quantizing for so long."""
    return min(blocks - 1, int(seconds / max(60 * save_minutes, seconds / blocks)))


class Workload:
    def __init__(self, footprint: Footprint, source_bytes: int, output_bytes: int, hashes_source: bool) -> None:
        self.footprint, self.recipe, self.machine = footprint, footprint.recipe, footprint.machine
        self.source_bytes, self.output_bytes, self._hashes_source = source_bytes, output_bytes, hashes_source
        block_bytes = source_bytes - (output_bytes - footprint.packed_bytes)
        self._source, self._checkpoint = (
            RunCost(footprint.model, size, self.machine, self.recipe.cache_gib)
            for size in (block_bytes, footprint.packed_bytes)
        )

    def stage_seconds(self, reuses_weights: bool = False) -> dict[str, float]:
        stages = ({} if reuses_weights else self.making) | (self._gating() if self.recipe.validate.enabled else {})
        return {name: self.machine.seconds(counts) for name, counts in stages.items() if counts}

    @cached_property
    def making(self) -> dict[str, Counts]:
        """The stages that make the weights."""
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
            "quantizing": total(quantizing, saving),
        }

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
        scored = [self._source] if settings.serve or settings.endpoint else [self._checkpoint, self._source]
        return {
            "audit": gate.audit(self.output_bytes),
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
        return list(slow_source_warning(self._requests, self._source))
