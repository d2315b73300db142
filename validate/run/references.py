"""Runs the two references, and scores any answer against them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch

from quantgate.core.progress import Progress
from quantgate.evaluate.scoring import FP32, MIN_ROWS_AT_ONCE, SOURCE, Scored, score
from quantgate.evaluate.teacher_forcing import Answer, Row, Run, TeacherForcedBatch, View, teacher_force
from quantgate.model.run.hooks import Hooks
from quantgate.model.run.runner import Runner
from quantgate.model.storage.stored import StoredModel
from quantgate.model.structure.layout import OUTPUT, Site
from quantgate.model.structure.spec import DTYPES
from quantgate.report.schema import WARN_HEADROOM
from quantgate.validate import limits
from quantgate.validate.checks.kernel_overflow import KernelOverflow
from quantgate.validate.checks.ranges import Peak, RangeProfile, Ranges
from quantgate.validate.probes import Probe
from quantgate.validate.settings import GateSettings


@dataclass
class References:
    """The checkpoint in fp32 shows what a dtype or TP did, and the source shows what quantization did."""

    forced: TeacherForcedBatch[Probe]
    # Under FP32, and under SOURCE if there is one.
    runs: dict[str, Run]
    ranges: Ranges
    kernel_overflow: KernelOverflow
    source_ranges: Ranges | None
    progress: Progress
    _source_drifts: dict[str, list[Scored[Probe]]] = field(default_factory=dict)

    @property
    def device(self) -> torch.device:
        return self.runs[FP32].runner.device

    def score(self, probe: Probe, cases: Sequence[tuple[Answer, View | None]]) -> list[Scored[Probe]]:
        return score(probe, cases, self.runs, self.ranges.model.tokenizer.stop_tokens)

    def note_head_peaks(self, scored: Iterable[Scored[Probe]]) -> None:
        """Add the head's range, which only scoring shows, since a pass ends before the head."""
        for probe, answer, positions, _, readings in scored:
            value, row = readings[FP32].peak.nan_to_num(torch.inf, torch.inf).max(0)
            position = int(positions[row]) - 1
            peak = Peak(float(value), Row(probe, position, (*probe.tokens, *answer)[position]))
            self.ranges.add(Site(self.ranges.model.spec.head, OUTPUT), peak)

    def profile(self) -> RangeProfile:
        return self.ranges.profile(self.kernel_overflow.input_peaks())

    def best_tokens(self, probe: Probe, count: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the highest logits of the checkpoint in fp32 and their tokens, at each scored position of a prompt."""
        runner, states = self.runs[FP32].view(probe)
        parts = [runner.logits(rows).float().topk(count) for rows in states.final.split(MIN_ROWS_AT_ONCE)]
        return torch.cat([part.values for part in parts]).cpu(), torch.cat([part.indices for part in parts]).cpu()

    def score_run(self, run: Run, reference: str = FP32) -> list[Scored[Probe]]:
        """Score another pass, on its prompts and one answer to each. The reference's readings are under FP32."""
        answers = {probe: run.batch.longest_answer(probe) for probe in run.batch.sequences if not probe.searched}
        against = {FP32: self.runs[reference]}
        return [score(probe, [(answer, run.view(probe, answer))], against)[0] for probe, answer in answers.items()]

    def source_in(self, dtype: str) -> list[Scored[Probe]]:
        """Score the source in a dtype against itself in fp32. The pass is made only when it is first asked for."""
        if SOURCE in self.runs and dtype not in self._source_drifts:
            source = self.runs[SOURCE].runner.model
            with self.progress.stage(f"Source model in {dtype}", source.spec.num_layers) as advance:
                run = teacher_force(Runner(source, DTYPES[dtype], self.device), self.forced, advance)
            self._source_drifts[dtype] = self.score_run(run, SOURCE)
        return self._source_drifts.get(dtype, [])

    def kl_of(self, run: Run) -> float:
        """Return the mean KL from this checkpoint in fp32, over the prompts of another pass."""
        probes, ours = (probe for probe in run.batch.sequences if not probe.searched), {FP32: self.runs[FP32]}
        scored = (score(probe, [((), run.view(probe))], ours)[0] for probe in probes)
        return float(torch.cat([result.readings[FP32].kl for result in scored]).mean())

    def unload(self) -> None:
        """Free the heads. They are read again if need be."""
        for name, run in self.runs.items():
            self.runs[name] = run._replace(runner=Runner(run.runner.model, run.runner.dtype, run.runner.device))


def run_references(
    model: StoredModel,
    source: StoredModel | None,
    forced: TeacherForcedBatch[Probe],
    settings: GateSettings,
    wanted_headroom: float,
    device: torch.device,
    progress: Progress,
) -> References:
    """Run the checkpoint and any source in fp32 over the same tokens, and record their ranges."""
    ranges = Ranges(model, forced.rows, settings.tp)
    # Of the source, findings tell only whether it overflows too. A GPU multiplies sooner than it sorts out the rest.
    notable = limits.FP16_MAX if device.type == "cpu" else 0
    source_ranges = Ranges(source, forced.rows, settings.tp, notable) if source else None
    kernels = KernelOverflow(model, forced.rows, settings, max(wanted_headroom, settings.min_headroom, WARN_HEADROOM))
    # Quick mode's few tokens may be far from choosing an expert, and so show peaks that it never has.
    run = partial(_watched_run, forced, not settings.quick, device, progress)
    runs = {FP32: run("Ranges and fp32 reference", ranges, kernels)}
    if source_ranges:
        runs[SOURCE] = run("Source model", source_ranges)
    return References(forced, runs, ranges, kernels, source_ranges, progress)


def _watched_run(
    forced: TeacherForcedBatch,
    visits_idle_experts: bool,
    device: torch.device,
    progress: Progress,
    label: str,
    ranges: Ranges,
    kernels: KernelOverflow | None = None,
) -> Run:
    """Run the model of `ranges` in fp32, while it and `kernels` watch."""

    def observe(site: Site, values: torch.Tensor, rows: torch.Tensor) -> None:
        ranges(site, values, rows)
        if kernels:
            kernels(site, values, rows)

    def after_block() -> None:
        ranges.collect()
        if kernels:
            kernels.finish_block()

    runner = Runner(ranges.model, torch.float32, device, hooks=(hooks := Hooks(observe, visits_idle_experts)))
    with progress.stage(label, ranges.model.spec.num_layers) as advance:
        run = teacher_force(runner, forced, advance, after_block)
    ranges.collect()
    ranges.idle_experts = hooks.idle_experts
    return run
