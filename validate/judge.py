"""Turns the measurements of a checkpoint into cells and findings."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from math import hypot
from typing import NamedTuple

from quantgate.engines.serving import Mode
from quantgate.evaluate.scoring import drift_by_position, summarize
from quantgate.model.storage.tokenizer import Tokenizer
from quantgate.report.schema import AnswerEntry, Cell, Finding, Report
from quantgate.validate import limits
from quantgate.validate.checks.cell import CellChecks, blame_dtype, fault_findings
from quantgate.validate.checks.saturation import activation_error
from quantgate.validate.measure import Measurements, ScoredSession, Subject
from quantgate.validate.probes import Probe
from quantgate.validate.run.cells import Serving
from quantgate.validate.run.references import References
from quantgate.validate.server.checks import (
    first_of_each_check,
    judge_first_choices,
    judge_replies,
)

PROMPT_KINDS = ("short", "long")
PROMPT_TOKENS_SHOWN = 150


class JudgedCell(NamedTuple):
    cell: Cell
    findings: list[Finding]
    answers: list[AnswerEntry]


def judged_cell(
    cell: Cell, findings: list[Finding], answers: Iterable[tuple[Probe, str, bool]], tokenizer: Tokenizer
) -> JudgedCell:
    """Fail the cell if a finding rejects it. Each answer comes with whether it stayed finite."""
    failed = {finding.probe for finding in findings if finding.severity == "reject"}
    entries = [
        AnswerEntry(
            cell=cell.label,
            probe=probe.name,
            from_user=probe.from_user,
            prompt="…" * (len(probe.tokens) > PROMPT_TOKENS_SHOWN)
            + tokenizer.decode(probe.tokens[-PROMPT_TOKENS_SHOWN:]),
            answer=answer,
            finite=finite,
            failed=probe.name in failed,
            reference=None,
        )
        for probe, answer, finite in answers
    ]
    findings = [replace(finding, **cell.key) for finding in findings]
    return JudgedCell(replace(cell, passed=cell.passed and not failed), findings, entries)


def add_cells(report: Report, judged: Iterable[JudgedCell]) -> None:
    for cell, findings, answers in judged:
        report.cells.append(cell)
        report.findings += findings
        report.answers += answers


def judge_cells(subject: Subject, measured: Measurements) -> list[JudgedCell]:
    """Judge the gate's own cells, and then those of any servers, whose limits follow from the former."""
    own = [_judge_cell(subject, measured, serving, kind) for serving in measured.scored for kind in PROMPT_KINDS]
    passed, checks = [cell for cell, *_ in own if cell.passed], cell_checks(subject, subject.modes[0])
    return own + [_judge_server(served, kind, checks, passed) for served in measured.sessions for kind in PROMPT_KINDS]


def cell_checks(subject: Subject, mode: Mode) -> CellChecks:
    rounding = activation_error(subject.model, mode.quantizes)
    return CellChecks(
        spec=subject.model.spec,
        tokenizer=subject.tokenizer,
        source_kl_limit=limits.source_kl(hypot(subject.predicted_error, rounding)),
        rounding_kl=limits.ROUNDING_KL_PER_SQUARED_ERROR * rounding**2,
        language=subject.settings.language,
    )


def _judge_cell(subject: Subject, measured: Measurements, serving: Serving, kind: str) -> JudgedCell:
    (dtype, tp, mode), checks = serving, cell_checks(subject, serving.mode)
    outcomes = zip(subject.answered, measured.cells.outcomes[serving], strict=True)
    cases = [(probe, outcome) for probe, outcome in outcomes if probe.kind == kind]
    finite = [result for result in measured.scored[serving] if result.sequence.kind == kind]
    scored = [result for result in finite if not result.sequence.searched]
    predictions = with_blame(list(checks.predictions(scored)), subject, measured.references, serving, kind)
    cell = Cell(
        dtype=dtype,
        tp=tp,
        prompts=kind,
        weight_only=mode.weight_only,
        passed=bool(cases),
        metrics=summarize(scored) | checks.margins(scored),
        drift=drift_by_position(scored),
    )
    answers = ((probe, checks.tokenizer.decode(outcome.answer), not outcome.fault) for probe, outcome in cases)
    source_ranges = measured.references.source_ranges if dtype == "fp16" else None
    findings = [*fault_findings(cases, checks.tokenizer, source_ranges), *checks.logits(finite), *predictions]
    return judged_cell(cell, findings, answers, checks.tokenizer)


def with_blame(
    findings: list[Finding], subject: Subject, references: References, serving: Serving, kind: str
) -> list[Finding]:
    """Say whether the dtype is the cause, where a cell differs from the checkpoint in fp32."""
    # Without a source, quantized activations may be what makes it differ.
    if not any(finding.check == "drift" for finding in findings) or (serving.mode.quantizes and not subject.source):
        return findings
    source = [result for result in references.source_in(serving.dtype) if result.sequence.kind == kind]
    return blame_dtype(findings, serving.dtype, source)


def _judge_server(served: ScoredSession, kind: str, checks: CellChecks, passed: list[Cell]) -> JudgedCell:
    session, cases = served.session, [case for case in served.replies if case[0].probe.kind == kind]
    own = [cell.metrics for cell in passed if cell.prompts == kind and session.dtype in (None, cell.dtype)]
    findings, figures = judge_replies(cases, checks, own)
    if kind == "short":
        more, choices = judge_first_choices(session.first_choices, served.choice_gaps, own)
        findings, figures = findings + more, figures | choices
    findings = first_of_each_check([*filter(None, [session.ending]), *findings])
    answers = dict.fromkeys((reply.probe, reply.text, reply.is_finite) for reply, _ in cases)
    return judged_cell(session.cell(kind, figures), findings, answers, checks.tokenizer)


def judge_ranges(subject: Subject, references: References) -> Iterator[Finding]:
    yield from references.ranges.findings(references.source_ranges, subject.settings, subject.tokenizer)
    yield from references.kernel_overflow.findings(subject.tokenizer)
