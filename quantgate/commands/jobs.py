"""Runs commands in processes of their own, here or through a Hydra launcher, so that one cannot harm the next."""

import json
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from quantgate.checkpoint.files import write_json
from quantgate.commands.run_folder import RunFolder
from quantgate.config.compose import launcher_settings
from quantgate.core.errors import BAD_INPUT, DONE, FAILED, REJECTED, BadInput, first_line
from quantgate.core.progress import Progress
from quantgate.core.stored_files import not_ours, require_ours
from quantgate.report.schema import Report

SECONDS_BETWEEN_SAMPLES = 0.25
# submitit takes these for any cluster. The others go by the name of theirs.
QUEUE_KEYS = (
    "timeout_min",
    "cpus_per_task",
    "gpus_per_node",
    "tasks_per_node",
    "mem_gb",
    "nodes",
    "name",
    "stderr_to_stdout",
)


@dataclass(frozen=True)
class Job:
    name: str
    # Of the `quantgate` command, without `output`.
    arguments: tuple[str, ...]
    folder: Path

    @property
    def log(self) -> Path:
        return self.folder / "job.log"

    @property
    def ending(self) -> Path:
        return self.folder / "job.json"

    def report_times(self) -> dict[Path, int]:
        """Return when each report was written.

        A job that fails to replace accepted weights reports as their candidate.
        """
        files = (run.report_file for run in (RunFolder(self.folder), RunFolder(self.folder).candidate))
        return {path: path.stat().st_mtime_ns for path in files if path.exists()}

    def require_ours(self) -> None:
        require_ours(self.ending, r'\{\s*"exit_code"')
        # A log can hold anything, so it is known by what a job leaves beside it.
        if self.log.exists() and not (self.ending.exists() or RunFolder(self.folder).lock_file.exists()):
            raise not_ours(self.log)


class JobResult(NamedTuple):
    exit_code: int
    # None unless the job reached a verdict.
    report: Report | None
    usage: dict[str, float]
    error: str = ""
    report_file: Path | None = None


def run_jobs(
    jobs: Sequence[Job], hydra_overrides: Sequence[str], folder: Path, progress: Progress
) -> Iterator[JobResult]:
    """Yield outcomes in the order of the jobs. A launcher gets them all at once, and needs a shared disk."""
    for job in jobs:
        job.require_ours()
    for job in jobs:
        try:
            job.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise BadInput(f"output={folder} cannot be written: {error.strerror}.") from error
        write_json(job.ending, {"exit_code": None})
    if not hydra_overrides:
        for number, job in enumerate(jobs, 1):
            progress.note(f"Running {job.name} ({number} of {len(jobs)}); its output goes to {job.log}")
            _execute(job, Path.cwd())
            yield _outcome(job)
        return
    launcher = launcher_settings(hydra_overrides)
    progress.note(f"Submitting {len(jobs)} jobs; each writes job.log in its folder under {folder}")
    for job, wait in [(job, _submit(job, launcher)) for job in jobs]:
        try:
            wait()
        except Exception as error:  # Each executor has errors of its own.
            yield _outcome(job, first_line(error))
        else:
            shutil.rmtree(job.folder / ".launcher", ignore_errors=True)
            yield _outcome(job)


@dataclass(frozen=True)
class _Task:
    job: Job
    directory: Path

    def __call__(self) -> None:
        _execute(self.job, self.directory)

    def checkpoint(self) -> Any:
        """Let submitit queue the job again if the cluster preempts it."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)


def _submit(job: Job, launcher: dict[str, Any]) -> Callable[[], object]:
    """Hand a job to submitit, and return a function that waits for it or raises what went wrong."""
    from submitit import AutoExecutor

    cluster, keys = "slurm" if launcher["_target_"].endswith("SlurmLauncher") else "local", dict(launcher)
    del keys["_target_"], keys["submitit_folder"]
    retries = {"slurm_max_num_timeout": keys.pop("max_num_timeout")} if cluster == "slurm" else {}
    try:
        executor = AutoExecutor(job.folder / ".launcher" / "%j", cluster, **retries)
        executor.update_parameters(**{key if key in QUEUE_KEYS else f"{cluster}_{key}": keys[key] for key in keys})
        return executor.submit(_Task(job, Path.cwd())).results
    except Exception as error:  # One job that the cluster refuses must not stop the others.
        return partial(_raise, error)


def _raise(error: Exception) -> None:
    raise error


def _execute(job: Job, directory: Path) -> None:
    command = [sys.executable, "-m", "quantgate", *job.arguments, f"output={job.folder}"]
    started, peak, earlier = time.monotonic(), 0, job.report_times()
    with (
        job.log.open("wb") as log,
        psutil.Popen(command, cwd=directory, stdout=log, stderr=subprocess.STDOUT) as process,
    ):
        try:
            while process.poll() is None:
                with suppress(psutil.Error):
                    peak = max(
                        peak, sum(member.memory_info().rss for member in (process, *process.children(recursive=True)))
                    )
                time.sleep(SECONDS_BETWEEN_SAMPLES)
        except BaseException:
            process.terminate()
            raise
    usage = {"time": time.monotonic() - started, "memory": peak / 2**30}
    new = [str(path) for path, written in job.report_times().items() if written != earlier.get(path)]
    write_json(job.ending, {"exit_code": process.returncode, "usage": usage, "reports": new})


def _outcome(job: Job, launch_error: str = "") -> JobResult:
    ending = json.loads(job.ending.read_bytes())
    if (code := ending["exit_code"]) is None:
        return JobResult(FAILED, None, {}, f"The launcher did not finish the job. {launch_error}")
    output = job.log.read_text(encoding="utf-8", errors="replace")
    # Python's own failure to start also exits with 1, and must not pass for an earlier night's verdict.
    for path in ending["reports"][-1:]:
        with suppress(BadInput):
            report = Report.load(Path(path))
            if code == (REJECTED if report.verdict == "rejected" else DONE):
                return JobResult(code, report, ending["usage"], report_file=Path(path))
    last_words = output.rpartition("\nquantgate: ")[2].removeprefix("quantgate: ").strip()[-500:]
    cause = f"It was killed by signal {-code}." if code < 0 else last_words
    return JobResult(BAD_INPUT if code == BAD_INPUT else FAILED, None, {}, cause)
