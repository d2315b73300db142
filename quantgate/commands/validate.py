"""Runs the `validate` and `repair` commands, which take a checkpoint from anywhere and never change it."""

from collections.abc import Sequence
from pathlib import Path

import torch

from quantgate.checkpoint.files import hash_files
from quantgate.checkpoint.locate import Location, locate
from quantgate.commands.provenance import origin_of
from quantgate.commands.run_folder import FOLDER_BY_VERDICT, RunFolder
from quantgate.config.schema import Repair, Validation, recorded
from quantgate.core.device import choose_device
from quantgate.core.errors import BadInput, RunFailed, Unsupported
from quantgate.core.progress import Progress
from quantgate.kernels import ops
from quantgate.model.storage.adapted import locate_source
from quantgate.repair.attempt import Repairer, repair_warnings
from quantgate.repair.writing import write_repaired
from quantgate.report.schema import Report
from quantgate.validate.gate import GateResult, check_gate_settings, judge_headers, run_gate
from quantgate.validate.run.cells import RunContext
from quantgate.validate.server.alone import is_unsupported, judge_server_alone
from quantgate.validate.server.sessions import gpu_shortage


class GateRun:
    def __init__(
        self, checkpoint: str, settings: Validation, suffix: str, progress: Progress, command: Sequence[str]
    ) -> None:
        self.settings, self.progress = settings, progress
        device = choose_device(settings.device)
        self.location = locate(checkpoint, progress, settings.revision)
        if settings.base and not settings.validate.source:
            raise BadInput("base is for a validate.source that is a LoRA adapter, and there is none.")
        source = settings.validate.source
        self.source = locate_source(source, progress, base=settings.base) if source else None
        self.inputs = [part for given in (self.location, self.source) if given for part in given.parts]
        settings.output = settings.output or f"outputs/{_default_name(self.location, suffix)}"
        self.run = RunFolder(Path(settings.output), progress.note)
        for given in self.inputs:
            if self.run.report_file.is_relative_to(given.folder):
                raise BadInput(f"The output lies in {given.name}, which must not change. Choose another output.")
        self.command = self.run.command_to_repeat(command)
        self.context = RunContext(device, progress, self.run.cells, settings.cache_gib)
        for line in gpu_shortage(settings.validate):
            progress.note(line)

    def judge(self, folder: Path | None = None) -> GateResult:
        """Judge the input, or a `folder` made from it."""
        for given in filter(None, (self.location, self.source)):
            given.fetch_weights(self.progress)
        location, source = self.location, self.source
        judged = Location(str(folder), folder) if folder else location
        wanted_headroom = self.settings.repair.wanted_headroom if isinstance(self.settings, Repair) else 0
        result = run_gate(
            judged, source.folder if source else None, self.settings.validate, self.context, wanted_headroom
        )
        self._describe(result.report)
        return result

    def early_rejection(self) -> Report | None:
        """Return a report if there are weights to download, and all else already rejects the checkpoint."""
        if not any(given.files_to_download() for given in self.inputs):
            return None
        check_gate_settings(self.settings.validate, bool(self.source))
        report = judge_headers(self.location, self.source, self.settings.validate, self.context)
        return self._describe(report) if report.rejections else None

    def judge_or_ask_server(self) -> Report:
        gate = self.settings.validate
        try:
            return self.early_rejection() or self.judge().report
        except Unsupported as reason:
            if gate.quick or not (gate.serve or gate.endpoint):
                raise
            self.location.fetch_weights(self.progress)
            if not is_unsupported(self.location.folder):
                raise
            return self._describe(judge_server_alone(self.location, gate, self.context, str(reason)))

    def _describe(self, report: Report) -> Report:
        report.recipe, report.command = recorded(self.settings), self.command
        given = self.location
        report.checkpoint.update({"name": given.name, "commit": given.commit, "folder": str(given.folder)})
        report.source = origin_of(self.source) if self.source else None
        return report


def _default_name(location: Location, suffix: str) -> str:
    name = location.name.rpartition("/")[2] if location.commit else location.folder.name
    if name in FOLDER_BY_VERDICT.values():
        return f"{location.folder.parent.name}-{suffix}"
    # outputs/<name> may be the checkpoint itself, or hold the weights of another command.
    taken = RunFolder(Path("outputs", name))
    return f"{name}-{suffix}" if taken.weight_folders() or taken.path == location.folder else name


def run_validate(
    checkpoint: str, settings: Validation, progress: Progress, command: Sequence[str]
) -> tuple[RunFolder, Path, Report]:
    job = GateRun(checkpoint, settings, "validation", progress, command)
    if job.run.weight_folders():
        raise BadInput(
            f"{job.run.path} is the folder of a `quantize` or `repair` run, whose report must go on describing "
            "its weights. Choose another output."
        )
    with job.run.working(settings.resume):
        job.run.claim()
        job.run.drop_report()
        report = job.judge_or_ask_server()
        job.run.write_report(report)
    return job.run, job.location.folder, report


@torch.no_grad()
@ops.fp32_precision("ieee")
def run_repair(
    checkpoint: str, settings: Repair, progress: Progress, command: Sequence[str]
) -> tuple[RunFolder, Path, Report]:
    job = GateRun(checkpoint, settings, "repaired", progress, command)
    run = job.run
    run.require_outside([*(given.folder for given in job.inputs), *settings.validate.files])
    with run.working(settings.resume):
        run.claim()
        last = run.last_report()
        for old in run.weight_folders():
            is_failed_repair = old.name == FOLDER_BY_VERDICT["rejected"] and last and not last.quantization
            if not (settings.overwrite or (is_failed_repair and last and hash_files(old) == last.files)):
                raise BadInput(f"{old} exists. Choose another output, or replace it with overwrite=true.")
        if not run.weight_folders():
            run.drop_report()
        if (early := job.early_rejection()) and not early.may_be_repaired:
            return run.add_report(early), job.location.folder, early
        with run.staging() as staged:
            job.location.fetch_other_files(progress)
            before = job.judge()
            repairer = Repairer(settings.repair, settings.validate, staged, job.judge, progress)
            after = repairer.repair(before, repairer.wants_proof)
            if after is None and before.report.verdict == "rejected":
                repairer.note_missing_proof(before.report)
                return run.add_report(before.report), job.location.folder, before.report
            report = (after or _copy_as_it_is(before, job, staged)).report
            repairer.note_missing_proof(report)
            report.findings += repair_warnings(report.repair)
            weights = run.settle(run.add_weights(staged, report), report)
    return RunFolder(weights.parent), weights, report


def _copy_as_it_is(accepted: GateResult, job: GateRun, folder: Path) -> GateResult:
    """Copy a checkpoint that needs no repair, so that `checkpoint/` is always there to serve."""
    assert accepted.repair_inputs
    model = accepted.repair_inputs.profile.model
    job.progress.note("The checkpoint is accepted as it is, so it is only copied.")
    config = model.spec.config_naming(job.settings.validate.dtypes)
    write_repaired(model, [], {}, config, folder, lambda shards: None)
    if config != model.spec.stored_config:
        return job.judge(folder)
    copied = hash_files(folder)
    if not copied.items() <= accepted.report.files.items():
        raise RunFailed(f"Files in {model.folder} changed after they were judged, so there is no verdict.")
    accepted.report.files = copied
    return accepted
