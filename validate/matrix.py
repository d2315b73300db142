"""Runs the dtype × TP matrix, any servers and the references, and fills the report with cells."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from quantgate.errors import RunFailed
from quantgate.model.architecture import DTYPES
from quantgate.model.decoder import Decoder
from quantgate.model.device import release_memory
from quantgate.model.residency import cache_bytes
from quantgate.model.stored import StoredModel
from quantgate.model.tokenizer import Tokenizer
from quantgate.progress import Advance, Progress
from quantgate.validate.endpoint import Reply
from quantgate.validate.generation import generate
from quantgate.validate.judge import Judge
from quantgate.validate.outcomes import Outcome, load_outcomes, outcome_file, save_outcomes
from quantgate.validate.probes import Probe
from quantgate.validate.rank import FALLBACK_SUFFIX, Job
from quantgate.validate.ranks import run_ranks
from quantgate.validate.references import References, quality_findings
from quantgate.validate.report import Cell, Finding, Report
from quantgate.validate.scores import Scored, View, drift_by_position, summarize
from quantgate.validate.script import Answer, Script
from quantgate.validate.served import as_tokens, judge_replies
from quantgate.validate.servers import Session, ask_servers
from quantgate.validate.settings import GateSettings

PROMPT_KINDS = ("short", "long")
MAX_REFERENCE_ANSWERS = 4
PROMPT_TOKENS_SHOWN = 150


class Means(NamedTuple):
    """How the gate goes about its work. None of it bears on the verdict."""

    progress: Progress
    # Finished cells are kept here, and taken from here after an interruption.
    cells: Path
    cache_gib: float | None


@dataclass(frozen=True, kw_only=True)
class Matrix:
    model: StoredModel
    source: StoredModel | None
    tokenizer: Tokenizer
    probes: list[Probe]
    settings: GateSettings
    device: torch.device
    means: Means
    report: Report

    @property
    def progress(self) -> Progress:
        return self.means.progress

    @property
    def answered(self) -> list[Probe]:
        return [probe for probe in self.probes if probe.answer_tokens]

    def run(self, name: str, reach: float) -> References:
        """`name` is what a server may call the checkpoint."""
        sessions = list(ask_servers(self.model, name, self.answered, self.settings, self.progress, self.report))
        settings, report = self.settings, self.report
        outcomes = dict(self._generate())
        answers: dict[str, list[Answer]] = defaultdict(list)
        for own in outcomes.values():
            for probe, outcome in zip(self.answered, own, strict=True):
                answers[probe.name].append(tuple(outcome.answer))
        for reply in (reply for session in sessions for reply in session.replies):
            answers[reply.probe.name].append(self._tokens(reply))
        script, stops = Script(self.probes, answers), self.tokenizer.stop_tokens
        references = References(self.model, self.source, script, stops, settings, reach, self.device, self.progress)
        fewest_bits = min((scheme.bits for scheme in self.model.schemes.values()), default=16)
        judge = Judge(self.model.architecture, self.tokenizer, fewest_bits, settings.language, references.source_ranges)
        with self.progress.stage("Judging", len(self.probes) + len(sessions)) as advance:
            by_cell, in_fp32 = self._score(outcomes, references, advance)
            for (dtype, tp), own in outcomes.items():
                self._judge_outcomes(dtype, tp, own, by_cell[dtype, tp], judge)
            for session in sessions:
                self._judge_session(session, references, judge)
                advance(1)
            self._judge_quality(in_fp32)
        if idle := references.ranges.idle_experts:
            report.checkpoint["idle_experts"] = idle
            why = "their files were checked, and their ranges on the tokens that came nearest to choosing them"
            report.leave_unchecked(f"16-bit runs of {len(idle):,} experts that no probe chose", why)
        report.findings += references.ranges.findings(references.source_ranges, settings, self.tokenizer)
        report.findings += references.hazards.findings(settings, self.tokenizer)
        report.ranges = references.ranges.table() + references.hazards.table()
        references.unload()
        release_memory()
        self._add_reference_answers()
        return references

    def _tokens(self, reply: Reply) -> Answer:
        return as_tokens(reply, self.tokenizer, self.model.architecture.vocabulary)

    def _generate(self) -> Iterator[tuple[tuple[str, int], list[Outcome]]]:
        report, folder = self.report, self.means.cells
        folder.mkdir(exist_ok=True)
        probes = [(probe.tokens, probe.answer_tokens, probe.padding) for probe in self.answered]
        conditions = [report.files, report.versions, report.device, report.kernels, probes]
        for tp in self.settings.tp:
            files = {dtype: outcome_file(folder, [*conditions, dtype, tp]) for dtype in self.settings.dtypes}
            missing = {dtype: path for dtype, path in files.items() if load_outcomes(path) is None}
            for dtype in (dtype for dtype in files if dtype not in missing):
                self.progress.note(f"Resuming: {dtype} at TP={tp} has already run.")
            if missing:
                with self.progress.stage(f"Running {' and '.join(missing)} at TP={tp}", len(missing)) as advance:
                    self._run_cells(tp, missing, advance)
                release_memory()
            for dtype, path in files.items():
                if (outcomes := load_outcomes(path)) is None:
                    raise RunFailed(f"The outcome of {dtype} at TP={tp} is no longer in {folder}.")
                yield (dtype, tp), outcomes
        for path in sorted(folder.glob(f"*{FALLBACK_SUFFIX}")):
            report.note_fallback(path.stem, path.read_text())

    def _run_cells(self, tp: int, files: dict[str, Path], advance: Advance) -> None:
        stops, room = self.tokenizer.stop_tokens, cache_bytes(self.device, self.means.cache_gib, tp)
        if tp > 1:
            job = Job(self.model.folder, self.answered, stops, files, tp, max(1, torch.get_num_threads() // tp), room)
            return self.report.note_gpu_peak(run_ranks(job, self.settings.timeout, advance))
        for dtype, path in files.items():
            save_outcomes(
                generate(self.model, self.answered, stops, DTYPES[dtype], self.device, room, advance=advance), path
            )
        return None

    def _score(
        self, outcomes: dict[tuple[str, int], list[Outcome]], references: References, advance: Advance
    ) -> tuple[dict[tuple[str, int], list[Scored]], list[Scored]]:
        """By cell, the probes that stayed finite; and every prompt under the checkpoint in fp32."""
        subjects = {dtype: Decoder(self.model, DTYPES[dtype], self.device) for dtype in self.settings.dtypes}
        by_probe = {cell: dict(zip(self.answered, own, strict=True)) for cell, own in outcomes.items()}
        by_cell: dict[tuple[str, int], list[Scored]] = {cell: [] for cell in outcomes}
        in_fp32 = []
        for probe in self.probes:
            finite = {cell: own[probe] for cell, own in by_probe.items() if probe in own and not own[probe].fault}
            cases: list[tuple[Answer, View | None]] = [
                (tuple(own.answer), (subjects[dtype], own.trace)) for (dtype, _), own in finite.items()
            ]
            *scored, plain = references.score(probe, [*cases, ((), None)])
            for cell, result in zip(finite, scored, strict=True):
                by_cell[cell].append(result)
            in_fp32.append(plain)
            advance(1)
        return by_cell, in_fp32

    def _judge_outcomes(self, dtype: str, tp: int, outcomes: list[Outcome], finite: list[Scored], judge: Judge) -> None:
        for kind in PROMPT_KINDS:
            cases = [case for case in zip(self.answered, outcomes, strict=True) if case[0].kind == kind]
            scored = [own for own in finite if own.probe.kind == kind]
            self._add_cell(
                Cell(
                    dtype=dtype,
                    tp=tp,
                    prompts=kind,
                    passed=bool(cases),
                    metrics=summarize(scored) | judge.margins(scored),
                    drift=drift_by_position(scored),
                ),
                [*judge.faults(cases, dtype), *judge.predictions(scored)],
                [(probe, self.tokenizer.decode(own.answer), own.fault is None) for probe, own in cases],
            )

    def _judge_session(self, session: Session, references: References, judge: Judge) -> None:
        if not any(reply.logprobs for reply in session.replies):
            self.report.leave_unchecked(f"the logprobs of {session.server}", "it sends none")
        for kind in PROMPT_KINDS:
            replies = [reply for reply in session.replies if reply.probe.kind == kind]
            distinct = {(reply.probe, self._tokens(reply)) for reply in replies}
            scored = {(probe, answer): references.score(probe, [(answer, None)])[0] for probe, answer in distinct}
            cases = [(reply, scored[reply.probe, self._tokens(reply)]) for reply in replies]
            self._add_cell(
                Cell(dtype=session.dtype, tp=session.tp, prompts=kind, server=session.server, passed=bool(cases)),
                list(judge_replies(cases, judge)),
                list(dict.fromkeys((reply.probe, reply.text, True) for reply in replies)),
            )

    def _add_cell(self, cell: Cell, findings: list[Finding], answers: list[tuple[Probe, str, bool]]) -> None:
        where: dict[str, Any] = {"dtype": cell.dtype, "tp": cell.tp, "prompts": cell.prompts, "server": cell.server}
        failed = {finding.probe for finding in findings if finding.severity == "reject"}
        self.report.cells.append(replace(cell, passed=cell.passed and not failed))
        self.report.findings += [replace(finding, **where) for finding in findings]
        for probe, answer, finite in answers:
            prompt = self.tokenizer.decode(probe.tokens[-PROMPT_TOKENS_SHOWN:])
            self.report.answers.append(
                {
                    "cell": cell.label,
                    "probe": probe.name,
                    "from_user": probe.from_user,
                    "prompt": ("…" if len(probe.tokens) > PROMPT_TOKENS_SHOWN else "") + prompt,
                    "answer": answer,
                    "finite": finite,
                    "failed": probe.name in failed,
                    "reference": None,
                }
            )

    def _judge_quality(self, in_fp32: list[Scored]) -> None:
        """What quantization alone did: the checkpoint in fp32, on the user's text or else on the prompts."""
        scored = [own for own in in_fp32 if own.probe.kind == "text"] or in_fp32
        text = "your text" if self.settings.text else "the probes"
        quality = {key: value for key, value in summarize(scored).items() if not key.endswith("_fp32")}
        self.report.quality = {"text": text, "tokens": sum(len(own.positions) for own in scored), **quality}
        self.report.findings += quality_findings(quality, text, self.settings)

    def _add_reference_answers(self) -> None:
        """Beside the answers that failed, put what a reference says to the same prompt."""
        failed = [entry for entry in self.report.answers if entry["failed"]]
        probes = [probe for probe in self.answered if any(entry["probe"] == probe.name for entry in failed)]
        probes, reference = probes[:MAX_REFERENCE_ANSWERS], self.source or self.model
        # An illustration is not worth reading a large model from disk for every token.
        room = cache_bytes(self.device, self.means.cache_gib)
        if not probes or 4 * reference.architecture.weight_count > room:
            return
        with self.progress.stage("Reference answers", 1) as advance:
            stops = self.tokenizer.stop_tokens
            outcomes = generate(reference, probes, stops, torch.float32, self.device, room, advance=advance)
        texts = {probe.name: self.tokenizer.decode(own.answer) for probe, own in zip(probes, outcomes, strict=True)}
        for entry in failed:
            entry["reference"] = texts.get(entry["probe"])
