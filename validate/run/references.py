"""The two references, and what they make of any answer."""

from collections.abc import Iterable, Sequence

import torch

from quantgate.core.progress import Progress
from quantgate.model.run.hooks import Hooks
from quantgate.model.run.runner import Runner
from quantgate.model.storage.stored import StoredModel
from quantgate.model.structure.layout import OUTPUT, Site
from quantgate.model.structure.spec import DTYPES
from quantgate.report.schema import WARN_HEADROOM
from quantgate.validate.checks.kernel_overflow import KernelOverflow
from quantgate.validate.checks.ranges import Peak, RangeProfile, Ranges
from quantgate.validate.probes import Probe
from quantgate.validate.run.scores import FP32, MIN_ROWS_AT_ONCE, SOURCE, Scored, View, score
from quantgate.validate.run.teacher_forcing import Answer, Row, Run, TeacherForcedBatch, run_teacher_forced
from quantgate.validate.settings import GateSettings


class References:
    """The checkpoint in fp32 shows what a dtype or TP did; the source shows what quantization did."""

    def __init__(
        self,
        model: StoredModel,
        source: StoredModel | None,
        forced: TeacherForcedBatch,
        stop_tokens: frozenset[int],
        settings: GateSettings,
        wanted_headroom: float,
        device: torch.device,
        progress: Progress,
    ) -> None:
        self.forced, self.stop_tokens, self.device = forced, stop_tokens, device
        self._progress, self._source_drifts = progress, dict[str, list[Scored]]()
        self.ranges = Ranges(model, forced.rows, settings.tp)
        self.kernel_overflow = KernelOverflow(
            model, forced.rows, settings, max(wanted_headroom, settings.min_headroom, WARN_HEADROOM)
        )
        self.source_ranges = Ranges(source, forced.rows, settings.tp) if source else None

        def observe(site: Site, values: torch.Tensor, rows: torch.Tensor) -> None:
            self.ranges(site, values, rows)
            self.kernel_overflow(site, values, rows)

        def finish_block(share: float) -> None:
            self.ranges.collect()
            self.kernel_overflow.finish_block()
            advance(share)

        with progress.stage("Ranges and fp32 reference", model.spec.num_layers) as advance:
            self._runs = {FP32: run_teacher_forced(model, forced, device, hooks := Hooks(observe, True), finish_block)}
        self.ranges.collect()
        self.ranges.idle_experts = hooks.idle_experts
        if source and (source_ranges := self.source_ranges):

            def finish_source_block(share: float) -> None:
                source_ranges.collect()
                advance(share)

            with progress.stage("Source model", source.spec.num_layers) as advance:
                self._runs[SOURCE] = run_teacher_forced(
                    source, forced, device, Hooks(source_ranges, True), finish_source_block
                )
            source_ranges.collect()

    def score(self, probe: Probe, cases: Sequence[tuple[Answer, View | None]]) -> list[Scored]:
        def views(answer: Answer) -> dict[str, View]:
            return {name: self._view(name, probe, answer) for name in self._runs}

        return score(probe, cases, views, self.stop_tokens)

    def note_head_peaks(self, scored: Iterable[Scored]) -> None:
        """The pass ends before the head, so its range is known only from scoring."""
        for probe, answer, positions, _, readings in scored:
            value, row = readings[FP32].peak.nan_to_num(torch.inf, torch.inf).max(0)
            position = int(positions[row]) - 1
            peak = Peak(float(value), Row(probe, position, (*probe.tokens, *answer)[position]))
            self.ranges.add(Site(self.ranges.model.spec.head, OUTPUT), peak)

    def profile(self) -> RangeProfile:
        return self.ranges.profile(self.kernel_overflow.input_peaks())

    def _view(self, name: str, probe: Probe, answer: Answer = ()) -> View:
        return self._runs[name].runner, self.forced.pick(self._runs[name].trace, probe, answer)

    def best_tokens(self, probe: Probe, count: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the highest logits of the checkpoint in fp32 and their tokens, at each scored position of a prompt."""
        runner, trace = self._view(FP32, probe)
        parts = [runner.logits(rows).float().topk(count) for rows in trace.final.split(MIN_ROWS_AT_ONCE)]
        return torch.cat([part.values for part in parts]).cpu(), torch.cat([part.indices for part in parts]).cpu()

    def score_run(self, run: Run, reference: str = FP32) -> list[Scored]:
        """Score another pass over the same rows, on the prompts and one answer to each. Its readings are under FP32."""

        def scored(probe: Probe) -> Scored:
            answer = self.forced.longest_answer(probe)
            cases = [(answer, (run.runner, self.forced.pick(run.trace, probe, answer)))]
            return score(probe, cases, lambda answer: {FP32: self._view(reference, probe, answer)}, self.stop_tokens)[0]

        return [scored(probe) for probe in self.forced.probes if not probe.searched]

    def source_in(self, dtype: str) -> list[Scored]:
        """Score the source in a dtype against itself in fp32. The pass is made only when it is first asked for."""
        if SOURCE in self._runs and dtype not in self._source_drifts:
            source = self._runs[SOURCE].runner.model
            with self._progress.stage(f"Source model in {dtype}", source.spec.num_layers) as advance:
                run = run_teacher_forced(source, self.forced, self.device, None, advance, dtype=DTYPES[dtype])
            self._source_drifts[dtype] = self.score_run(run, SOURCE)
        return self._source_drifts.get(dtype, [])

    def kl_of(self, run: Run, forced: TeacherForcedBatch) -> float:
        """Return the mean KL from this checkpoint in fp32, over the prompts of another pass."""

        def divergence(probe: Probe) -> torch.Tensor:
            cases, ours = [((), (run.runner, forced.pick(run.trace, probe, ())))], {FP32: self._view(FP32, probe)}
            return score(probe, cases, lambda answer: ours, self.stop_tokens)[0].readings[FP32].kl

        return float(torch.cat([divergence(probe) for probe in forced.probes if not probe.searched]).mean())

    def kl_from(self, other: "References") -> float:
        """Between two checkpoints in fp32, over the prompts that both were given."""
        return other.kl_of(self._runs[FP32], self.forced)

    def unload(self) -> None:
        """Free the heads. They are read again if need be."""
        for name, (runner, trace) in self._runs.items():
            self._runs[name] = Run(Runner(runner.model, runner.dtype, runner.device), trace)
