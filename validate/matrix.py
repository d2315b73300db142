"""Runs the dtype × TP matrix, any servers and the references, and fills the report with cells."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from quantgate.model.architecture import DTYPES
from quantgate.model.decoder import Decoder
from quantgate.model.device import free_memory, release_memory
from quantgate.model.stored import StoredModel
from quantgate.model.tokenizer import Tokenizer
from quantgate.progress import Progress
from quantgate.validate.endpoint import Reply
from quantgate.validate.generation import Outcome, generate
from quantgate.validate.judge import Judge
from quantgate.validate.probes import Probe
from quantgate.validate.rank import Job
from quantgate.validate.ranks import run_ranks
from quantgate.validate.references import References, quality_findings
from quantgate.validate.report import Cell, Finding, Report
from quantgate.validate.scores import drift_by_position, summarize
from quantgate.validate.script import Answer, Script
from quantgate.validate.served import as_tokens, judge_replies
from quantgate.validate.servers import Session, ask_servers
from quantgate.validate.settings import GateSettings

PROMPT_KINDS = ("short", "long")
MAX_REFERENCE_ANSWERS = 4
PROMPT_TOKENS_SHOWN = 150


@dataclass(frozen=True, kw_only=True)
class Matrix:
    model: StoredModel
    source: StoredModel | None
    tokenizer: Tokenizer
    probes: list[Probe]
    settings: GateSettings
    device: torch.device
    progress: Progress
    report: Report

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
        with self.progress.stage("Judging", len(outcomes) + len(sessions) + 1) as advance:
            for (dtype, tp), own in outcomes.items():
                self._judge_outcomes(dtype, tp, own, references, judge)
                advance(1)
            for session in sessions:
                self._judge_session(session, references, judge)
                advance(1)
            self._judge_quality(references)
        report.findings += references.ranges.findings(references.source_ranges, settings, self.tokenizer)
        report.findings += references.hazards.findings(settings, self.tokenizer)
        report.ranges = references.ranges.table() + references.hazards.table()
        references.unload()
        self._add_reference_answers()
        return references

    def _tokens(self, reply: Reply) -> Answer:
        return as_tokens(reply, self.tokenizer, self.model.architecture.vocabulary)

    def _generate(self) -> Iterator[tuple[tuple[str, int], list[Outcome]]]:
        dtypes, stops = self.settings.dtypes, self.tokenizer.stop_tokens
        for tp in self.settings.tp:
            with self.progress.stage(f"Running {' and '.join(dtypes)} at TP={tp}", len(dtypes)) as advance:
                if tp == 1:
                    by_dtype = {
                        dtype: generate(self.model, self.answered, stops, DTYPES[dtype], self.device, advance=advance)
                        for dtype in dtypes
                    }
                else:
                    threads = max(1, torch.get_num_threads() // tp)
                    job = Job(self.model.folder, self.answered, stops, dtypes, tp, threads)
                    by_dtype, fallbacks = run_ranks(job, self.settings.timeout, advance)
                    for device, reason in fallbacks.items():
                        self.report.note_fallback(device, reason)
            release_memory()
            yield from (((dtype, tp), by_dtype[dtype]) for dtype in dtypes)

    def _judge_outcomes(
        self, dtype: str, tp: int, outcomes: list[Outcome], references: References, judge: Judge
    ) -> None:
        subject = Decoder(self.model, DTYPES[dtype], self.device)
        for kind in PROMPT_KINDS:
            cases = [case for case in zip(self.answered, outcomes, strict=True) if case[0].kind == kind]
            scored = [
                references.score(probe, tuple(outcome.answer), (subject, outcome.trace))
                for probe, outcome in cases
                if outcome.fault is None
            ]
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
            scored = {case: references.score(*case) for case in distinct}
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

    def _judge_quality(self, references: References) -> None:
        """What quantization alone did: the checkpoint in fp32, on the user's text or else on the prompts."""
        probes = [probe for probe in self.probes if probe.kind == "text"] or self.probes
        scored = [references.score(probe, ()) for probe in probes]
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
        if not probes or 4 * reference.architecture.weight_count > free_memory(self.device) // 3:
            return
        with self.progress.stage("Reference answers", 1) as advance:
            stops = self.tokenizer.stop_tokens
            outcomes = generate(reference, probes, stops, torch.float32, self.device, advance=advance)
        texts = {probe.name: self.tokenizer.decode(own.answer) for probe, own in zip(probes, outcomes, strict=True)}
        for entry in failed:
            entry["reference"] = texts.get(entry["probe"])
