"""Judges what the dtype × TP matrix and any servers answered, and fills the report with cells."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cache, partial
from math import hypot

import torch

from quantgate.checkpoint.locate import Location
from quantgate.core.device import release_memory
from quantgate.core.progress import Advance, Progress
from quantgate.engines.serving import Mode, serving_modes, source_refusal
from quantgate.model.run.quantizers import input_quantizer
from quantgate.model.run.residency import cache_bytes
from quantgate.model.run.runner import Runner
from quantgate.model.storage.stored import StoredModel
from quantgate.model.storage.tokenizer import Tokenizer
from quantgate.model.structure.spec import DTYPES
from quantgate.report.schema import Cell, Finding, Report
from quantgate.validate import limits
from quantgate.validate.checks.cell import CellChecks, blame_dtype
from quantgate.validate.checks.quality import quality_figures, quality_findings, quality_probes, score_as_served
from quantgate.validate.checks.saturation import Saturation, activation_error
from quantgate.validate.probes import Probe
from quantgate.validate.run.cells import CellRunner, RunContext, Serving
from quantgate.validate.run.generate import generate
from quantgate.validate.run.outcomes import Outcome
from quantgate.validate.run.references import References
from quantgate.validate.run.scores import Scored, View, drift_by_position, summarize
from quantgate.validate.run.teacher_forcing import Answer, TeacherForcedBatch
from quantgate.validate.server.checks import (
    first_of_each_check,
    judge_first_choices,
    judge_replies,
    opened_texts,
    openings,
)
from quantgate.validate.server.client import Reply
from quantgate.validate.server.sessions import Servers, Session
from quantgate.validate.settings import GateSettings

PROMPT_KINDS = ("short", "long")
MAX_REFERENCE_ANSWERS = 4
PROMPT_TOKENS_SHOWN = 150


@dataclass(frozen=True, kw_only=True)
class Matrix:
    checkpoint: Location
    model: StoredModel
    source: StoredModel | None
    # The relative error of the weights that their schemes predict.
    predicted_error: float
    tokenizer: Tokenizer
    probes: list[Probe]
    settings: GateSettings
    context: RunContext
    report: Report

    @property
    def device(self) -> torch.device:
        return self.context.device

    @property
    def progress(self) -> Progress:
        return self.context.progress

    @property
    def answered(self) -> list[Probe]:
        return [probe for probe in self.probes if probe.answer_tokens]

    @property
    def modes(self) -> list[Mode]:
        return serving_modes(self.model, self.settings.engines, self.settings.cards)

    @property
    def servers(self) -> Servers:
        return Servers(self.checkpoint, self.model.spec.context, self.settings, self.context, self.report)

    def run(self, wanted_headroom: float) -> References:
        has_server = self.settings.serve or self.settings.endpoint
        texts = opened_texts(self.answered, self.tokenizer, self.model.spec.context) if has_server else []
        servers = replace(self.servers, openings=openings(texts, self.tokenizer))
        sessions = list(servers.sessions(self.answered, partial(source_refusal, self.model.spec, "vllm")))
        settings, report = self.settings, self.report
        stops = self.tokenizer.stop_tokens
        runner = CellRunner(self.model, self.answered, stops, settings, self.context, report)
        outcomes = dict(runner.outcomes(self.modes))
        answers: dict[str, list[Answer]] = defaultdict(list)
        for of_cell in outcomes.values():
            for probe, outcome in zip(self.answered, of_cell, strict=True):
                answers[probe.name].append(tuple(outcome.answer))
        for reply in (reply for session in sessions for reply in session.replies):
            answers[reply.probe.name].append(self._tokens(reply))
        opened = texts if any(session.first_choices for session in sessions) else []
        forced = TeacherForcedBatch(list(dict.fromkeys(self.probes + opened)), answers)
        references = References(
            self.model, self.source, forced, stops, settings, wanted_headroom, self.device, self.progress
        )
        judges = {mode: self._judge(mode, references) for mode in self.modes}
        if quantizes := self.modes[0].quantizes:
            saturation = Saturation(self.model, references, quantizes, self.device, self.progress)
            report.findings += saturation.findings(self.tokenizer)
            report.saturation, report.checkpoint["saturation_kl"] = saturation.table(), saturation.figures()
        with self.progress.stage("Judging", len(self.probes) + len(sessions)) as advance:
            by_cell, in_fp32 = self._score(outcomes, references, advance)
            for serving, of_cell in outcomes.items():
                self._judge_outcomes(serving, of_cell, by_cell[serving], judges[serving.mode], references)
            for session in sessions:
                self._judge_session(session, references, judges[self.modes[0]])
                advance(1)
        self._judge_quality(in_fp32, references)
        if idle := references.ranges.idle_experts:
            report.checkpoint["idle_experts"] = idle
            why = "their files were checked, and their ranges on the tokens that came nearest to choosing them"
            report.leave_unchecked(f"16-bit runs of {len(idle):,} experts that no probe chose", why)
        report.findings += references.ranges.findings(references.source_ranges, settings, self.tokenizer)
        report.findings += references.kernel_overflow.findings(self.tokenizer)
        report.ranges = references.ranges.table() + references.kernel_overflow.table()
        references.unload()
        release_memory()
        self._add_reference_answers()
        return references

    def _judge(self, mode: Mode, references: References) -> CellChecks:
        rounding = activation_error(self.model, mode.quantizes)
        return CellChecks(
            spec=self.model.spec,
            tokenizer=self.tokenizer,
            source_kl_limit=limits.source_kl(hypot(self.predicted_error, rounding)),
            rounding_kl=limits.ROUNDING_KL_PER_SQUARED_ERROR * rounding**2,
            language=self.settings.language,
            source_ranges=references.source_ranges,
        )

    def _tokens(self, reply: Reply) -> Answer:
        return reply.answer(self.tokenizer, self.model.spec.vocabulary)

    def _score(
        self, outcomes: dict[Serving, list[Outcome]], references: References, advance: Advance
    ) -> tuple[dict[Serving, list[Scored]], list[Scored]]:
        """By cell, the probes that stayed finite; and every prompt under the checkpoint in fp32."""
        # Only their heads are used, and few heads have quantized inputs.
        has_rounded_head = bool(input_quantizer(self.model, self.model.spec.head))
        runner = cache(lambda dtype, quantizes: Runner(self.model, DTYPES[dtype], self.device, quantizes=quantizes))
        subjects = {
            cell: runner(cell.dtype, cell.mode.quantizes if has_rounded_head else frozenset()) for cell in outcomes
        }
        by_probe = {cell: dict(zip(self.answered, of_cell, strict=True)) for cell, of_cell in outcomes.items()}
        by_cell: dict[Serving, list[Scored]] = {cell: [] for cell in outcomes}
        in_fp32 = []
        for probe in self.probes:
            finite = {
                cell: of_cell[probe]
                for cell, of_cell in by_probe.items()
                if probe in of_cell and not of_cell[probe].fault
            }
            cases: list[tuple[Answer, View | None]] = [
                (tuple(outcome.answer), (subjects[cell], outcome.trace)) for cell, outcome in finite.items()
            ]
            *scored, plain = references.score(probe, [*cases, ((), None)])
            for cell, result in zip(finite, scored, strict=True):
                by_cell[cell].append(result)
            references.note_head_peaks([*scored, plain])
            in_fp32.append(plain)
            # Small readings that outlive large logits fragment the heap.
            release_memory()
            advance(1)
        return by_cell, in_fp32

    def _judge_outcomes(
        self, serving: Serving, outcomes: list[Outcome], finite: list[Scored], judge: CellChecks, references: References
    ) -> None:
        dtype, tp, mode = serving
        for kind in PROMPT_KINDS:
            cases = [case for case in zip(self.answered, outcomes, strict=True) if case[0].kind == kind]
            of_kind = [result for result in finite if result.probe.kind == kind]
            scored = [result for result in of_kind if not result.probe.searched]
            predictions = list(judge.predictions(scored))
            # Without a source, quantized activations may be what parts a cell from fp32.
            if any(finding.check == "drift" for finding in predictions) and (self.source or not mode.quantizes):
                source = [result for result in references.source_in(dtype) if result.probe.kind == kind]
                predictions = blame_dtype(predictions, dtype, source)
            add_cell(
                self.report,
                self.tokenizer,
                Cell(
                    dtype=dtype,
                    tp=tp,
                    prompts=kind,
                    weight_only=mode.weight_only,
                    passed=bool(cases),
                    metrics=summarize(scored) | judge.margins(scored),
                    drift=drift_by_position(scored),
                ),
                [*judge.faults(cases, dtype), *judge.logits(of_kind), *predictions],
                [(probe, self.tokenizer.decode(outcome.answer), outcome.fault is None) for probe, outcome in cases],
            )

    def _judge_session(self, session: Session, references: References, judge: CellChecks) -> None:
        for kind in PROMPT_KINDS:
            replies = [reply for reply in session.replies if reply.probe.kind == kind]
            distinct = {(reply.probe, self._tokens(reply)) for reply in replies}
            scored = {(probe, answer): references.score(probe, [(answer, None)])[0] for probe, answer in distinct}
            references.note_head_peaks(scored.values())
            cases = [(reply, scored[reply.probe, self._tokens(reply)]) for reply in replies]
            own = [
                cell.metrics
                for cell in self.report.cells
                if cell.passed and not cell.server and cell.prompts == kind and session.dtype in (None, cell.dtype)
            ]
            findings, figures = judge_replies(cases, judge, own)
            if kind == "short":
                more, choices = judge_first_choices(session.first_choices, references, self.tokenizer, own)
                findings, figures = findings + more, figures | choices
            findings = first_of_each_check([*filter(None, [session.ending]), *findings])
            answers = dict.fromkeys((reply.probe, reply.text, reply.is_finite) for reply in replies)
            add_cell(self.report, self.tokenizer, session.cell(kind, figures), findings, list(answers))
            if not (findings or "logprob_gap" in figures):
                what = f"that {session.server} has these very weights, on {kind} prompts"
                why = "it sends no logprobs that line up with the probes"
                why += ", and its first tokens show only a larger difference" if "choice_gap" in figures else ""
                self.report.leave_unchecked(what, why)

    def _judge_quality(self, in_fp32: list[Scored], references: References) -> None:
        probes = quality_probes(self.probes)
        if quantizes := self.modes[0].quantizes:
            scored = score_as_served(self.model, probes, references, quantizes, self.device, self.progress)
        else:
            scored = [result for result in in_fp32 if result.probe in probes]
        self.report.quality = quality_figures(scored, self.settings)
        self.report.findings += quality_findings(self.report.quality, self.settings)

    def _add_reference_answers(self) -> None:
        """Beside the answers that failed, put what a reference says to the same prompt."""
        failed = [entry for entry in self.report.answers if entry["failed"]]
        probes = [probe for probe in self.answered if any(entry["probe"] == probe.name for entry in failed)]
        probes, reference = probes[:MAX_REFERENCE_ANSWERS], self.source or self.model
        # An illustration is not worth reading a large model from disk for every token.
        room = cache_bytes(self.device, self.context.cache_gib)
        if not probes or 4 * reference.spec.weight_count > room:
            return
        with self.progress.stage("Reference answers", 1) as advance:
            stops = self.tokenizer.stop_tokens
            outcomes = generate(reference, probes, stops, torch.float32, self.device, room, advance=advance)
        texts = {
            probe.name: self.tokenizer.decode(outcome.answer) for probe, outcome in zip(probes, outcomes, strict=True)
        }
        for entry in failed:
            entry["reference"] = texts.get(entry["probe"])


def add_cell(
    report: Report, tokenizer: Tokenizer, cell: Cell, findings: list[Finding], answers: list[tuple[Probe, str, bool]]
) -> None:
    """Each answer comes with whether it stayed finite."""
    failed = {finding.probe for finding in findings if finding.severity == "reject"}
    report.cells.append(replace(cell, passed=cell.passed and not failed))
    report.findings += [replace(finding, **cell.key) for finding in findings]
    for probe, answer, finite in answers:
        prompt = tokenizer.decode(probe.tokens[-PROMPT_TOKENS_SHOWN:])
        report.answers.append(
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
