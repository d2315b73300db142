"""Runs the `nightly` command."""

from collections.abc import Sequence
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path

from quantgate.checkpoint.files import write_atomically
from quantgate.commands.jobs import Job, JobResult, run_jobs
from quantgate.commands.results import Night
from quantgate.commands.run_folder import RunFolder, locked
from quantgate.config.schema import Nightly
from quantgate.config.suites import Entry, load_suite
from quantgate.core.errors import REJECTED
from quantgate.core.progress import Progress
from quantgate.core.stored_files import require_ours
from quantgate.core.text import user_path
from quantgate.nightly import pages
from quantgate.nightly.history import (
    Record,
    append_record,
    changed_versions,
    last_good,
    read_history,
    regressions,
    report_figures,
    report_versions,
)
from quantgate.report.schema import installed_versions
from quantgate.report.summary import problems

MAX_PROBLEMS = 3


def run_nightly(suite: str, settings: Nightly, hydra_overrides: Sequence[str], progress: Progress) -> Night:
    path, entries = load_suite(suite)
    folder = user_path(settings.output or f"outputs/nightly/{path.stem}").resolve()
    night, records = datetime.now(UTC).isoformat(timespec="seconds"), []
    files: dict[str, dict[str, Path]] = {}
    with locked(folder, folder / ".lock"):
        history = read_history(folder / "history.jsonl")
        for name, signature in pages.SIGNATURES.items():
            require_ours(folder / name, signature)
        # Should this night be killed, the last one's pages must not pass for its own.
        for name in pages.SIGNATURES:
            (folder / name).unlink(missing_ok=True)
        # Half a night's work would make a misleading time.
        jobs = [Job(entry.name, (*entry.arguments, "resume=false"), folder / "runs" / entry.name) for entry in entries]
        with ExitStack() as holds:
            # Weights that are accepted may still be worse than the last good night's.
            for job in jobs:
                holds.enter_context(RunFolder(job.folder).holding())
            for entry, job, outcome in zip(
                entries, jobs, run_jobs(jobs, hydra_overrides, folder, progress), strict=True
            ):
                baseline = None if settings.rebaseline else last_good(history, entry.name, entry.definition)
                records.append(_compare(night, entry, outcome, baseline, settings))
                if records[-1].status == "good":
                    RunFolder(job.folder, progress.note).promote()
                files[entry.name] = {title: path.relative_to(folder) for title, path in _files(job, outcome).items()}
                append_record(folder / "history.jsonl", records[-1])
        texts = (
            pages.render_junit(path.stem, records),
            pages.render_markdown(path.stem, records),
            pages.render_trends(path.stem, records, history + records, files),
        )
        for name, text in zip(pages.SIGNATURES, texts, strict=True):
            write_atomically(folder / name, text)
    return Night(records, folder)


def _files(job: Job, outcome: JobResult) -> dict[str, Path]:
    """Return tonight's report and log. A good night's report has moved with its weights out of `candidate/`."""
    run, written = RunFolder(job.folder), outcome.report_file
    is_candidate = written == run.candidate.report_file and run.candidate.is_candidate
    page = job.folder / (run.candidate if is_candidate else run).report_file.with_suffix(".html").relative_to(run.path)
    return ({"report": page} if written else {}) | ({"log": job.log} if job.log.exists() else {})


def _compare(night: str, entry: Entry, outcome: JobResult, baseline: Record | None, settings: Nightly) -> Record:
    record = Record(
        night=night, name=entry.name, definition=entry.definition, status="good", exit_code=outcome.exit_code
    )
    if (report := outcome.report) is None:
        record.status, record.problems = "broken", [outcome.error]
        record.versions = (baseline.versions if baseline else {}) | installed_versions()
    else:
        record.figures = report_figures(report) | outcome.usage
        record.versions = report_versions(report)
        record.problems = [f"Rejected: {finding.message}" for finding, _ in problems(report, "reject")[:MAX_PROBLEMS]]
        record.problems += regressions(record.figures, baseline.figures if baseline else {}, settings.tolerance)
        if record.problems or report.verdict != "accepted":
            record.status, record.exit_code = "regressed", REJECTED
            record.problems = record.problems or [f"The verdict is {report.verdict}."]
    if baseline:
        record.baseline, record.changes = (
            baseline.night,
            changed_versions(record.versions, baseline.versions),
        )
    return record
