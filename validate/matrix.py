"""Runs the dtype × TP matrix and the two references, and judges what they produced."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from quantgate.model.architecture import DTYPES
from quantgate.model.decoder import Decoder
from quantgate.model.device import free_memory, release_memory
from quantgate.model.stored import StoredModel
from quantgate.model.taps import Point
from quantgate.model.tokenizer import Tokenizer
from quantgate.progress import Progress
from quantgate.validate import limits
from quantgate.validate.generation import Outcome, generate
from quantgate.validate.hazards import Hazards
from quantgate.validate.judge import Judge
from quantgate.validate.probes import Probe
from quantgate.validate.ranges import Peak, Ranges
from quantgate.validate.rank import Job
from quantgate.validate.ranks import run_ranks
from quantgate.validate.reference import Reference, Row, Script, run_reference
from quantgate.validate.report import Cell, Finding, Report
from quantgate.validate.scores import FP32, SOURCE, SUBJECT, Scored, drift_by_position, score, summarize
from quantgate.validate.settings import GateSettings

PROMPT_KINDS = ("short", "long")
MAX_SHOWN_PROBES = 4
PROMPT_CHARACTERS_SHOWN = 600


@dataclass(frozen=True, kw_only=True)
class Matrix:
    model: StoredModel
    source: StoredModel | None
    tokenizer: Tokenizer
    probes: list[Probe]
    settings: GateSettings
    device: torch.device
    progress: Progress

    @property
    def answered(self) -> list[Probe]:
        return [probe for probe in self.probes if probe.answer_tokens]

    def run(self, report: Report) -> None:
        outcomes = dict(self._generate())
        answers = {
            probe.name: [tuple(own[number].answer) for own in outcomes.values()]
            for number, probe in enumerate(self.answered)
        }
        script = Script(self.probes, answers)
        ranges, hazards = Ranges(self.model, script.rows, self.settings.tp), Hazards(self.model, script.rows)
        source_ranges = Ranges(self.source, script.rows, self.settings.tp) if self.source else None
        references = self._references(script, ranges, hazards, source_ranges)
        fewest_bits = min((scheme.bits for scheme in self.model.schemes.values()), default=16)
        judge = Judge(self.model.architecture, self.tokenizer, fewest_bits, self.settings.language, source_ranges)
        with self.progress.stage("Judging", len(outcomes) + 1) as advance:
            for (dtype, tp), own in outcomes.items():
                subject = Decoder(self.model, DTYPES[dtype], self.device)
                for kind in PROMPT_KINDS:
                    cases = [case for case in zip(self.answered, own, strict=True) if case[0].kind == kind]
                    scored = [
                        self._score(probe, outcome, subject, references, script)
                        for probe, outcome in cases
                        if outcome.fault is None
                    ]
                    found = [*judge.faults(cases, dtype), *judge.predictions(scored)]
                    report.findings += [replace(finding, dtype=dtype, tp=tp, prompts=kind) for finding in found]
                    passed = bool(cases) and all(finding.severity != "reject" for finding in found)
                    metrics, drift = summarize(scored), drift_by_position(scored)
                    report.cells.append(
                        Cell(dtype=dtype, tp=tp, prompts=kind, passed=passed, metrics=metrics, drift=drift)
                    )
                    self._note_logit_peaks(scored, ranges)
                advance(1)
            self._judge_quality(references, script, report)
        report.findings += [
            *ranges.findings(source_ranges, self.settings, self.tokenizer),
            *hazards.findings(self.settings, self.tokenizer),
        ]
        report.ranges = ranges.table() + hazards.table()
        del references
        self._record_answers(outcomes, report)

    def _generate(self) -> Iterator[tuple[tuple[str, int], list[Outcome]]]:
        dtypes, stops = self.settings.dtypes, self.tokenizer.stop_tokens
        for tp in self.settings.tp:
            release_memory()
            with self.progress.stage(f"Running {' and '.join(dtypes)} at TP={tp}", len(dtypes)) as advance:
                if tp == 1:
                    by_dtype = {
                        dtype: generate(self.model, self.answered, stops, DTYPES[dtype], self.device, advance=advance)
                        for dtype in dtypes
                    }
                else:
                    job = Job(
                        self.model.folder, self.answered, stops, dtypes, tp, max(1, torch.get_num_threads() // tp)
                    )
                    by_dtype = run_ranks(job, self.settings.timeout, advance)
            yield from (((dtype, tp), by_dtype[dtype]) for dtype in dtypes)

    def _references(
        self, script: Script, ranges: Ranges, hazards: Hazards, source_ranges: Ranges | None
    ) -> dict[str, Reference]:
        def observe(point: Point, values: torch.Tensor) -> None:
            ranges(point, values)
            hazards(point, values)

        def finish_block(index: int) -> None:
            hazards.finish_block()
            advance(1)

        with self.progress.stage("Ranges and fp32 reference", self.model.architecture.depth) as advance:
            references = {FP32: run_reference(self.model, script, self.device, observe, finish_block)}
        if self.source and source_ranges:
            with self.progress.stage("Source model", self.source.architecture.depth) as advance:
                references[SOURCE] = run_reference(
                    self.source, script, self.device, source_ranges, lambda _: advance(1)
                )
        return references

    def _score(
        self, probe: Probe, outcome: Outcome, subject: Decoder, references: dict[str, Reference], script: Script
    ) -> Scored:
        answer = tuple(outcome.answer)
        decoders = {SUBJECT: subject} | {name: own.decoder for name, own in references.items()}
        traces = {SUBJECT: outcome.trace} | {
            name: script.pick(own.trace, probe, answer) for name, own in references.items()
        }
        return score(probe, answer, decoders, traces, self.tokenizer.stop_tokens)

    def _note_logit_peaks(self, scored: list[Scored], ranges: Ranges) -> None:
        for own in scored:
            value, row = own.readings[FP32].peak.nan_to_num(torch.inf, torch.inf).max(0)
            position = int(own.positions[row]) - 1
            peak = Peak(float(value), Row(own.probe, position, (*own.probe.tokens, *own.answer)[position]))
            ranges.add(Point(self.model.architecture.family.head, "output"), peak)

    def _judge_quality(self, references: dict[str, Reference], script: Script, report: Report) -> None:
        """What quantization alone did: the checkpoint in fp32, on the user's text or else the prompts."""
        probes = [probe for probe in self.probes if probe.kind == "text"] or self.probes
        others = {name: own for name, own in references.items() if name != FP32}
        scored = [
            self._score(
                probe,
                Outcome(traces=[script.pick(references[FP32].trace, probe, ())]),
                references[FP32].decoder,
                others,
                script,
            )
            for probe in probes
        ]
        text = "your text" if self.settings.text else "the probes"
        quality = summarize(scored)
        report.quality = {"text": text, "tokens": sum(len(own.positions) for own in scored), **quality}
        report.findings += _quality_findings(quality, text, self.settings)

    def _record_answers(self, outcomes: dict[tuple[str, int], list[Outcome]], report: Report) -> None:
        """Keep every answer, and beside those that failed, what a reference says to the same prompt."""
        failed = {(finding.probe, finding.dtype, finding.tp) for finding in report.rejections if finding.prompts}
        shown = [probe for probe in self.answered if any(probe.name == name for name, _, _ in failed)]
        reference_answers = self._reference_answers(shown[:MAX_SHOWN_PROBES])
        for (dtype, tp), own in outcomes.items():
            for probe, outcome in zip(self.answered, own, strict=True):
                prompt = self.tokenizer.decode(probe.tokens)
                report.answers.append(
                    {
                        "dtype": dtype,
                        "tp": tp,
                        "probe": probe.name,
                        "from_user": probe.from_user,
                        "prompt": ("…" if len(prompt) > PROMPT_CHARACTERS_SHOWN else "")
                        + prompt[-PROMPT_CHARACTERS_SHOWN:],
                        "answer": self.tokenizer.decode(outcome.answer),
                        "finite": outcome.fault is None,
                        "failed": (probe.name, dtype, tp) in failed,
                        "reference": reference_answers.get(probe.name),
                    }
                )

    def _reference_answers(self, probes: list[Probe]) -> dict[str, str]:
        reference = self.source or self.model
        weights = sum(linear.inputs * linear.outputs for _, linear in reference.architecture.linears())
        # An illustration is not worth reading a large model from disk for every token.
        if not probes or 4 * weights > free_memory(self.device) // 3:
            return {}
        with self.progress.stage("Reference answers", 1) as advance:
            outcomes = generate(
                reference, probes, self.tokenizer.stop_tokens, torch.float32, self.device, advance=advance
            )
        return {probe.name: self.tokenizer.decode(own.answer) for probe, own in zip(probes, outcomes, strict=True)}


def _quality_findings(quality: dict[str, float | None], text: str, settings: GateSettings) -> Iterator[Finding]:
    advice = "More bits, a smaller group_size, or method=gptq with effort=full lose less."
    for key, name, limit in (
        ("kl_source", "kl", settings.max_kl),
        ("perplexity", "perplexity", settings.max_perplexity),
    ):
        measured = quality.get(key)
        if limit is not None and not (measured is not None and measured <= limit):
            figure = "could not be measured" if measured is None else f"is {measured:.4g}"
            message = f"On {text}, the {name.replace('kl', 'KL')} {figure}; validate.max_{name} is {limit:g}."
            yield Finding(check="quality", message=message, advice=advice)
    if settings.max_kl is None and (kl := quality.get("kl_source")) is not None and not kl <= limits.WARN_SOURCE_KL:
        message = f"On {text}, the KL from the source model is {kl:.3g}, which is a noticeable loss."
        yield Finding(check="quality", severity="warn", message=message, advice=advice)
