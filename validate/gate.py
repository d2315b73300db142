"""Runs the gate from end to end: it audits, proves, measures and judges, and gives the verdict."""

import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import NamedTuple

import torch

from quantgate.checkpoint.files import hash_files, judged_files
from quantgate.checkpoint.locate import Location
from quantgate.checkpoint.remote_headers import without_weights
from quantgate.core.device import describe, gpu_peak, release_memory, reset_gpu_peak, reuse_freed_memory
from quantgate.core.errors import BadInput, DamagedCheckpoint, RunFailed
from quantgate.core.progress import Progress
from quantgate.evaluate.decoding import Outcome
from quantgate.evaluate.teacher_forcing import TeacherForcedBatch
from quantgate.kernels import ops
from quantgate.model.storage.source import open_source
from quantgate.model.storage.stored import StoredModel
from quantgate.report.schema import WARN_HEADROOM, Finding, Report, installed_versions
from quantgate.validate.announcing import Announcer
from quantgate.validate.audit import Audit, build_probes
from quantgate.validate.checks.cell import fault_findings, quality_figures, quality_findings
from quantgate.validate.checks.ranges import RangeProfile
from quantgate.validate.first_look import FirstLook
from quantgate.validate.judge import PROMPT_KINDS, add_cells, judge_cells, judge_ranges
from quantgate.validate.measure import Subject, measure, reference_answers
from quantgate.validate.probes import longest
from quantgate.validate.proof.bounds import Bounds
from quantgate.validate.proof.prover import prove
from quantgate.validate.proof.record import proof_findings, proof_record
from quantgate.validate.proof.search import Search
from quantgate.validate.run.cells import RunContext, Serving
from quantgate.validate.run.references import References, run_references
from quantgate.validate.server.sessions import Servers, check_servers
from quantgate.validate.settings import SERVING_DTYPES, GateSettings
from quantgate.validate.tasks.recovery import check_tasks, judge_tasks
from quantgate.validate.unchecked import list_unchecked

WHOLE_GATE = (
    "answers, long prompts, runs on several ranks, the proof or search for every prompt, "
    "limits on quality, servers and tasks"
)


class RepairInputs(NamedTuple):
    """Holds what a repair plans from, and measures its copy against."""

    references: References
    # Of the probes, their answers and any search.
    profile: RangeProfile
    bounds: Bounds


class GateResult(NamedTuple):
    report: Report
    # None if the checkpoint could not be run.
    repair_inputs: RepairInputs | None


def new_report(device: torch.device) -> Report:
    report = Report(versions=installed_versions(), device=describe(device), kernels=ops.backend(device))
    _note_fallback(report, device)
    return report


def _note_fallback(report: Report, device: torch.device) -> None:
    if reason := ops.fallback(device):
        report.note_fallback(str(device), reason)


@torch.no_grad()
@ops.fp32_precision("ieee")
def run_gate(
    checkpoint: Location,
    source_folder: Path | None,
    settings: GateSettings,
    context: RunContext,
    wanted_headroom: float = 0,
) -> GateResult:
    """Judge the files of `checkpoint`, and change none. An error means that there is no verdict.

    `wanted_headroom` is that of a repair which may follow, and 0 if none does. The result has what it plans from.
    """
    check_gate_settings(settings, source_folder is not None)
    folder, device = checkpoint.folder, context.device
    started, report = time.monotonic(), new_report(device)
    reset_gpu_peak(device)
    reuse_freed_memory()
    source = _open_source(source_folder) if source_folder else None
    before, gate = _file_states(folder), _Gate(report, settings, context.progress, wanted_headroom)
    subject = gate.look(Audit(checkpoint, source, settings, context, report))
    with context.progress.stage("Hashing the files", 1):
        report.files = hash_files(folder)
    release_memory()
    report.seconds["audit"] = time.monotonic() - started
    if settings.quick:
        report.leave_unchecked(WHOLE_GATE, "validate.quick=true")
    elif not subject:
        report.leave_unchecked("everything that needs the model to run", "it cannot be run as it is")
    repair_inputs = gate.run(subject) if subject and not settings.quick else None
    if _file_states(folder) != before:
        raise RunFailed(f"Files in {folder} changed while they were being judged, so there is no verdict.")
    ran = {(cell.dtype, cell.tp, cell.prompts, cell.weight_only) for cell in report.cells if not cell.server}
    modes = [mode.weight_only for mode in subject.modes] if subject else [None]
    complete = ran.issuperset(product(settings.dtypes, settings.tp, PROMPT_KINDS, modes))
    passed = complete and all(cell.passed for cell in report.cells) and not report.rejections
    report.verdict = "accepted" if passed else "unvalidated" if settings.quick and not report.rejections else "rejected"
    report.seconds["gate"] = time.monotonic() - started
    report.note_gpu_peak(gpu_peak(device))
    # Again, since the kernels for these weights have been checked meanwhile.
    _note_fallback(report, device)
    return GateResult(report, repair_inputs)


def check_gate_settings(settings: GateSettings, has_source: bool) -> None:
    """Refuse keys that cannot work, before the long part of a run."""
    if settings.max_kl is not None and not has_source:
        raise BadInput("validate.max_kl needs validate.source, the model to measure the KL from.")
    if settings.min_recovery is not None and not (has_source or settings.source_endpoint):
        raise BadInput("validate.min_recovery needs validate.source, the model whose score is to be kept.")
    if not settings.quick:
        check_servers(settings)
        check_tasks(settings)


@torch.no_grad()
def judge_headers(checkpoint: Location, source: Location | None, settings: GateSettings, context: RunContext) -> Report:
    """Judge all that needs no weights, and download none. The verdict is `rejected` or `unvalidated`."""
    started, report, progress = time.monotonic(), new_report(context.device), context.progress
    with ExitStack() as stack:
        stand_in = replace(checkpoint, folder=stack.enter_context(without_weights(checkpoint, progress)))
        original = _open_source(stack.enter_context(without_weights(source, progress))) if source else None
        with progress.stage("Auditing the headers", 1):
            report.findings += Audit(stand_in, original, settings, context, report).headers()
    report.leave_unchecked("everything that needs the weights", "the verdict was clear before their download")
    report.verdict, report.files = "rejected" if report.rejections else "unvalidated", hash_files(checkpoint.folder)
    report.seconds["gate"] = time.monotonic() - started
    return report


class _Gate:
    """Takes a checkpoint through the steps, the cheapest first, and leaves out those that can no longer matter."""

    def __init__(self, report: Report, settings: GateSettings, progress: Progress, wanted_headroom: float) -> None:
        self.report, self.settings, self.progress, self.wanted_headroom = report, settings, progress, wanted_headroom
        self._announce = Announcer(progress)
        # What the first look found. The cells tell it again, with more to it.
        self._early: list[Finding] = []

    def _add(self, findings: Iterable[Finding]) -> None:
        self._announce(findings := list(findings))
        self.report.findings += findings

    def look(self, audit: Audit) -> Subject | None:
        """Run the audit and the first look. Return None if the checkpoint cannot be run."""
        for findings in self._first_steps(audit):
            self._add(findings)
            if self.settings.quick and self.report.rejections:
                break
        return audit.subject

    def _first_steps(self, audit: Audit) -> Iterator[list[Finding]]:
        settings = self.settings
        for label, step in (("Auditing the files", audit.headers), ("Auditing the numbers", audit.values)):
            with self.progress.stage(label, 1):
                findings = step()
            yield findings
            if not audit.subject:
                return
        assert audit.subject
        look = FirstLook(audit.subject)
        # bf16 has the range of fp32, so it seldom has anything to show here.
        for dtype in (dtype for dtype in SERVING_DTYPES if dtype in settings.dtypes):
            if dtype == "fp16" or settings.quick:
                self._early = look.overflows(dtype)
                yield self._early
        with self.progress.stage("Auditing the weights", 1):
            findings = audit.weights()
        yield findings
        if settings.quick and audit.subject:
            yield from look.against_references(audit.subject)

    def run(self, audited: Subject) -> RepairInputs:
        """Prove, search, measure and judge, and put the results in the report."""
        report, model, context, started = self.report, audited.model, audited.context, time.monotonic()
        bounds = prove(model, self.settings, context.device, context.progress)
        report.seconds["proof"] = time.monotonic() - started
        search = self._search(audited, bounds)
        report.proof = proof_record(bounds, search, model.spec, self.settings)
        self._add(proof_findings(report.proof, self.settings))
        probes, searched = audited.probes + (search.probes() if search else []), search.profile() if search else None
        del search
        subject = replace(audited, probes=probes, settings=self._remaining_settings())
        servers = Servers(subject.checkpoint, model.spec.context, subject.settings, context)
        references = self._measure_and_judge(subject, servers)
        references.unload()
        release_memory()
        failed = [entry for entry in report.answers if entry["failed"]]
        texts = reference_answers(subject, {entry["probe"] for entry in failed})
        for entry in failed:
            entry["reference"] = texts.get(entry["probe"])
        if self.settings.tasks and not report.rejections:
            report.tasks, findings = judge_tasks(subject, servers)
            self._add(findings)
        servers.add_to(report)
        for what, why in list_unchecked(audited, report):
            report.leave_unchecked(what, why)
        profile = references.profile()
        return RepairInputs(references, profile.raised_by(searched) if searched else profile, bounds)

    def _search(self, subject: Subject, bounds: Bounds) -> Search | None:
        settings, model, started = self.settings, subject.model, time.monotonic()
        # Once the checkpoint is rejected, only a repair has a use for the search.
        matters = not self.report.rejections or (self.wanted_headroom and self.report.may_be_repaired)
        if not (matters and "fp16" in settings.dtypes and settings.search) or bounds.proved:
            return None
        headroom = max(self.wanted_headroom, settings.min_headroom, WARN_HEADROOM)
        (search := Search(model, model.tokenizer, bounds, settings, headroom)).run(
            subject.context.device, self.progress
        )
        release_memory()
        self.report.seconds["search"] = time.monotonic() - started
        return search

    def _remaining_settings(self) -> GateSettings:
        """Where neither a repair nor a narrower use can help, the least TP is enough to show what the fault does."""
        report, settings = self.report, self.settings
        is_general = any(not (finding.dtype or finding.tp) for finding in report.rejections)
        if report.may_be_repaired or not is_general:
            return settings
        dropped = [f"TP={tp}" for tp in settings.tp[1:]] + ["servers"] * bool(settings.serve or settings.endpoint)
        for what in dropped:
            report.leave_unchecked(what, "the checkpoint was already rejected, for what no repair cures")
        return replace(settings, tp=settings.tp[:1], serve=None, endpoint=None)

    def _measure_and_judge(self, subject: Subject, servers: Servers) -> References:
        report = self.report

        def announce_faults(serving: Serving, outcomes: list[Outcome]) -> None:
            faults = fault_findings(zip(subject.answered, outcomes, strict=True), subject.tokenizer)
            self._announce(replace(finding, dtype=serving.dtype, tp=serving.tp) for finding in faults)

        given = [report.files, report.versions, report.device, report.kernels]
        references = (measured := measure(subject, servers, given, announce_faults, self.wanted_headroom)).references
        report.note_gpu_peak(measured.cells.gpu_peak)
        for device, reason in measured.cells.fallbacks.items():
            report.note_fallback(device, reason)
        if saturation := measured.saturation:
            report.findings += saturation.findings(subject.tokenizer)
            report.saturation, report.checkpoint["saturation_kl"] = saturation.table(), saturation.figures()
        add_cells(report, judge_cells(subject, measured))
        if any(finding.check == "overflow" and finding.prompts for finding in report.findings):
            report.findings = [finding for finding in report.findings if finding not in self._early]
        report.quality = quality_figures(measured.quality, subject.settings)
        report.findings += [*quality_findings(report.quality, subject.settings), *judge_ranges(subject, references)]
        self._announce(report.findings)
        report.ranges = references.ranges.table() + references.kernel_overflow.table()
        if references.ranges.idle_experts:
            report.checkpoint["idle_experts"] = references.ranges.idle_experts
        return references


@torch.no_grad()
@ops.fp32_precision("ieee")
def repair_inputs_for_proof(
    folder: Path, settings: GateSettings, device: torch.device, progress: Progress
) -> RepairInputs | None:
    """Gather a repair's inputs without the gate, for new weights. Return None unless rescaling could give a proof."""
    model = StoredModel(folder)
    if not model.spec.family or (bounds := prove(model, settings, device, progress)).proved or bounds.obstacle:
        return None
    forced = TeacherForcedBatch(probes := build_probes(model.tokenizer, model.spec, settings)[0], {})
    references = run_references(model.serving(longest(probes)), None, forced, settings, 0, device, progress)
    return RepairInputs(references, references.profile(), bounds)


def _open_source(folder: Path) -> StoredModel:
    try:
        return open_source(folder)
    except DamagedCheckpoint as error:
        # Not the checkpoint's fault, so no rejection.
        raise BadInput(f"validate.source: {error}") from error


def _file_states(folder: Path) -> dict[Path, tuple[int, int]]:
    return {path: (path.stat().st_size, path.stat().st_mtime_ns) for path in judged_files(folder)}
