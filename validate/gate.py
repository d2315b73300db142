"""Runs the gate from end to end: it audits, proves, measures and judges, and gives the verdict."""

import time
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import NamedTuple

import torch

from quantgate.checkpoint.files import hash_files, judged_files
from quantgate.checkpoint.locate import Location
from quantgate.core.device import describe, gpu_peak, release_memory, reset_gpu_peak
from quantgate.core.errors import BadInput, DamagedCheckpoint, RunFailed
from quantgate.core.progress import Progress
from quantgate.evaluate.teacher_forcing import TeacherForcedBatch
from quantgate.kernels import ops
from quantgate.model.storage.source import open_source
from quantgate.model.storage.stored import StoredModel
from quantgate.report.schema import CURABLE_CHECKS, WARN_HEADROOM, Report, installed_versions
from quantgate.validate.audit import audit, build_probes
from quantgate.validate.checks.cell import quality_figures, quality_findings
from quantgate.validate.checks.ranges import RangeProfile
from quantgate.validate.judge import PROMPT_KINDS, add_cells, judge_cells, judge_ranges
from quantgate.validate.measure import Subject, measure, reference_answers
from quantgate.validate.probes import longest
from quantgate.validate.proof.prover import Bounds, prove
from quantgate.validate.proof.record import proof_findings, proof_record
from quantgate.validate.proof.search import Search
from quantgate.validate.run.cells import RunContext
from quantgate.validate.run.references import References, run_references
from quantgate.validate.server.sessions import Servers, check_servers
from quantgate.validate.settings import GateSettings
from quantgate.validate.tasks.recovery import check_tasks, judge_tasks
from quantgate.validate.unchecked import list_unchecked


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

    Kernels' sums are worked out wherever they leave less headroom than `wanted_headroom`, or than the gate asks.
    """
    if settings.max_kl is not None and source_folder is None:
        raise BadInput("validate.max_kl needs validate.source, the model to measure the KL from.")
    if settings.min_recovery is not None and source_folder is None:
        raise BadInput("validate.min_recovery needs validate.source, the model whose score is to be kept.")
    check_servers(settings)
    check_tasks(settings)
    folder, device = checkpoint.folder, context.device
    started, report = time.monotonic(), new_report(device)
    reset_gpu_peak(device)
    source = _open_source(source_folder) if source_folder else None
    before = _file_states(folder)
    with context.progress.stage("Auditing the files", 1):
        report.files, audited = hash_files(folder), audit(checkpoint, source, settings, context)
    report.checkpoint, report.engines, report.modules = audited.checkpoint, audited.engines, audited.modules
    report.findings += audited.findings
    for what, why in audited.unchecked:
        report.leave_unchecked(what, why)
    release_memory()
    report.seconds["audit"] = time.monotonic() - started
    if not (subject := audited.subject):
        report.leave_unchecked("everything that needs the model to run", "it cannot be run as it is")
    repair_inputs = _run(subject, report, wanted_headroom) if subject else None
    if _file_states(folder) != before:
        raise RunFailed(f"Files in {folder} changed while they were being judged, so there is no verdict.")
    ran = {(cell.dtype, cell.tp, cell.prompts, cell.weight_only) for cell in report.cells if not cell.server}
    modes = [mode.weight_only for mode in subject.modes] if subject else [None]
    complete = ran.issuperset(product(settings.dtypes, settings.tp, PROMPT_KINDS, modes))
    passed = complete and all(cell.passed for cell in report.cells) and not report.rejections
    report.verdict = "accepted" if passed else "rejected"
    report.seconds["gate"] = time.monotonic() - started
    report.note_gpu_peak(gpu_peak(device))
    # Again, since the kernels for these weights have been checked meanwhile.
    _note_fallback(report, device)
    return GateResult(report, repair_inputs)


def _run(audited: Subject, report: Report, wanted_headroom: float) -> RepairInputs:
    """Prove, search, measure and judge, and put the results in the report."""
    model, settings, context, started = audited.model, audited.settings, audited.context, time.monotonic()
    bounds, search, subject = prove(model, settings, context.device, context.progress), None, audited
    report.seconds["proof"] = time.monotonic() - started
    # No prompt can change a verdict that no repair can.
    is_open = all(finding.check in CURABLE_CHECKS for finding in report.rejections)
    if "fp16" in settings.dtypes and settings.search and is_open and not bounds.proved:
        search = Search(
            model, model.tokenizer, bounds, settings, max(wanted_headroom, settings.min_headroom, WARN_HEADROOM)
        )
        search.run(context.device, context.progress)
        subject = replace(audited, probes=audited.probes + search.probes())
        release_memory()
        report.seconds["search"] = time.monotonic() - started - report.seconds["proof"]
    report.proof = proof_record(bounds, search, model.spec, settings)
    report.findings += proof_findings(report.proof, settings)
    searched = search.profile() if search else None
    del search
    servers = Servers(subject.checkpoint, model.spec.context, settings, context)
    references = _measure_and_judge(subject, servers, report, wanted_headroom)
    references.unload()
    release_memory()
    failed = [entry for entry in report.answers if entry["failed"]]
    texts = reference_answers(subject, {entry["probe"] for entry in failed})
    for entry in failed:
        entry["reference"] = texts.get(entry["probe"])
    if settings.tasks and not report.rejections:
        report.tasks, findings = judge_tasks(subject, servers)
        report.findings += findings
    servers.add_to(report)
    for what, why in list_unchecked(audited, report):
        report.leave_unchecked(what, why)
    profile = references.profile()
    return RepairInputs(references, profile.raised_by(searched) if searched else profile, bounds)


def _measure_and_judge(subject: Subject, servers: Servers, report: Report, wanted_headroom: float) -> References:
    given = [report.files, report.versions, report.device, report.kernels]
    references = (measured := measure(subject, servers, given, wanted_headroom)).references
    report.note_gpu_peak(measured.cells.gpu_peak)
    for device, reason in measured.cells.fallbacks.items():
        report.note_fallback(device, reason)
    if saturation := measured.saturation:
        report.findings += saturation.findings(subject.tokenizer)
        report.saturation, report.checkpoint["saturation_kl"] = saturation.table(), saturation.figures()
    add_cells(report, judge_cells(subject, measured))
    report.quality = quality_figures(measured.quality, subject.settings)
    report.findings += [*quality_findings(report.quality, subject.settings), *judge_ranges(subject, references)]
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
