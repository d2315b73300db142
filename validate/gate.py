"""The gate from end to end: audit, engine rules, matrix, verdict."""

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
from quantgate.kernels import ops
from quantgate.model.storage.source import open_source
from quantgate.model.storage.stored import StoredModel
from quantgate.model.storage.tokenizer import Tokenizer
from quantgate.report.schema import CURABLE_CHECKS, WARN_HEADROOM, Report, installed_versions
from quantgate.validate.audit import audit, build_probes
from quantgate.validate.checks.ranges import RangeProfile
from quantgate.validate.matrix import PROMPT_KINDS, Matrix
from quantgate.validate.probes import longest
from quantgate.validate.proof.prover import Bounds, prove
from quantgate.validate.proof.record import proof_findings, proof_record
from quantgate.validate.proof.search import Search
from quantgate.validate.run.cells import RunContext
from quantgate.validate.run.references import References
from quantgate.validate.run.teacher_forcing import TeacherForcedBatch
from quantgate.validate.server.sessions import check_servers
from quantgate.validate.settings import GateSettings
from quantgate.validate.static.files import damage
from quantgate.validate.tasks.recovery import check_tasks, judge_tasks
from quantgate.validate.unchecked import list_unchecked


class RepairInputs(NamedTuple):
    """What a repair plans from, and measures its copy against."""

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
        report.files = hash_files(folder)
        try:
            matrix = audit(checkpoint, source, settings, context, report)
        except DamagedCheckpoint as error:
            report.findings.append(damage(error))
            matrix = None
    release_memory()
    report.seconds["audit"] = time.monotonic() - started
    repair_inputs = _run(matrix, wanted_headroom) if matrix else None
    if matrix and settings.tasks and not report.rejections:
        judge_tasks(matrix)
    if matrix:
        list_unchecked(matrix)
    else:
        report.leave_unchecked("everything that needs the model to run", "it cannot be run as it is")
    if _file_states(folder) != before:
        raise RunFailed(f"Files in {folder} changed while they were being judged, so there is no verdict.")
    ran = {(cell.dtype, cell.tp, cell.prompts, cell.weight_only) for cell in report.cells if not cell.server}
    modes = [mode.weight_only for mode in matrix.modes] if matrix else [None]
    complete = ran.issuperset(product(settings.dtypes, settings.tp, PROMPT_KINDS, modes))
    passed = complete and all(cell.passed for cell in report.cells) and not report.rejections
    report.verdict = "accepted" if passed else "rejected"
    report.seconds["gate"] = time.monotonic() - started
    report.note_gpu_peak(gpu_peak(device))
    # Again, since the kernels for these weights have been checked meanwhile.
    _note_fallback(report, device)
    return GateResult(report, repair_inputs)


def _run(matrix: Matrix, wanted_headroom: float) -> RepairInputs:
    model, settings, report, started = matrix.model, matrix.settings, matrix.report, time.monotonic()
    bounds, search = prove(model, settings, matrix.device, matrix.progress), None
    report.seconds["proof"] = time.monotonic() - started
    # No prompt can change a verdict that no repair can.
    is_open = all(finding.check in CURABLE_CHECKS for finding in report.rejections)
    if "fp16" in settings.dtypes and settings.search and is_open and not bounds.proved:
        headroom = max(wanted_headroom, settings.min_headroom, WARN_HEADROOM)
        search = Search(model, matrix.tokenizer, bounds, settings, headroom)
        search.run(matrix.device, matrix.progress)
        matrix = replace(matrix, probes=matrix.probes + search.probes())
        release_memory()
        report.seconds["search"] = time.monotonic() - started - report.seconds["proof"]
    report.proof = proof_record(bounds, search, model.spec, settings)
    report.findings += proof_findings(report.proof, settings)
    searched = search.profile() if search else None
    del search
    references = matrix.run(wanted_headroom)
    profile = references.profile()
    return RepairInputs(references, profile.raised_by(searched) if searched else profile, bounds)


@torch.no_grad()
@ops.fp32_precision("ieee")
def repair_inputs_for_proof(
    folder: Path, settings: GateSettings, device: torch.device, progress: Progress
) -> RepairInputs | None:
    """For weights that quantgate has just made, without the gate. None unless rescaling could lead to a proof."""
    model, tokenizer = StoredModel(folder), Tokenizer(folder)
    if not model.spec.family or (bounds := prove(model, settings, device, progress)).proved or bounds.obstacle:
        return None
    forced = TeacherForcedBatch(probes := build_probes(tokenizer, model.spec, settings)[0], {})
    references = References(
        model.serving(longest(probes)), None, forced, tokenizer.stop_tokens, settings, 0, device, progress
    )
    return RepairInputs(references, references.profile(), bounds)


def _open_source(folder: Path) -> tuple[StoredModel, Tokenizer]:
    try:
        return open_source(folder), Tokenizer(folder)
    except DamagedCheckpoint as error:
        # Not the checkpoint's fault, so no rejection.
        raise BadInput(f"validate.source: {error}") from error


def _file_states(folder: Path) -> dict[Path, tuple[int, int]]:
    return {path: (path.stat().st_size, path.stat().st_mtime_ns) for path in judged_files(folder)}
