"""Runs commands in processes of their own, here or through a Hydra launcher, so that one cannot harm the next."""

import json
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import NamedTuple

import psutil

from quantgate.checkpoint.files import write_json
from quantgate.compose import hydra_launcher
from quantgate.errors import BAD_INPUT, DONE, FAILED, REJECTED, BadInput, first_line
from quantgate.progress import Progress
from quantgate.validate.report import Report

SECONDS_BETWEEN_SAMPLES = 0.25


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

    @property
    def report(self) -> Path:
        return self.folder / "report" / "report.json"

    def report_time(self) -> int | None:
        return self.report.stat().st_mtime_ns if self.report.exists() else None


class Outcome(NamedTuple):
    exit_code: int
    # None unless the job reached a verdict.
    report: Report | None
    usage: dict[str, float]
    error: str = ""


def run_jobs(
    jobs: Sequence[Job], hydra_overrides: Sequence[str], folder: Path, progress: Progress
) -> Iterator[Outcome]:
    """Yield outcomes in the order of the jobs. A launcher gets them all at once, and needs a shared disk."""
    for job in jobs:
        try:
            job.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise BadInput(f"output={folder} cannot be written: {error.strerror}.") from error
        job.ending.unlink(missing_ok=True)
    if not hydra_overrides:
        for number, job in enumerate(jobs, 1):
            progress.note(f"Running {job.name} ({number} of {len(jobs)}); its output goes to {job.log}")
            _execute(job, Path.cwd())
            yield _outcome(job)
        return
    launchers = [
        hydra_launcher(hydra_overrides, job.folder / ".launcher", partial(_execute, job, Path.cwd())) for job in jobs
    ]
    progress.note(f"Submitting {len(jobs)} jobs; each writes job.log in its folder under {folder}")
    # One launch for each job, because a launcher gives up on all when the cluster kills one.
    with ThreadPool(len(jobs)) as pool:
        for job, launch in zip(jobs, [pool.apply_async(own.launch, ([[]], 0)) for own in launchers], strict=True):
            try:
                launch.get()
            except Exception as error:  # Each executor has errors of its own.
                yield _outcome(job, first_line(error))
            else:
                shutil.rmtree(job.folder / ".launcher", ignore_errors=True)
                yield _outcome(job)


def _execute(job: Job, directory: Path, *unused_config: object) -> None:
    command = [sys.executable, "-m", "quantgate", *job.arguments, f"output={job.folder}"]
    started, peak, earlier = time.monotonic(), 0, job.report_time()
    with (
        job.log.open("wb") as log,
        psutil.Popen(command, cwd=directory, stdout=log, stderr=subprocess.STDOUT) as process,
    ):
        try:
            while process.poll() is None:
                with suppress(psutil.Error):
                    peak = max(peak, sum(own.memory_info().rss for own in (process, *process.children(recursive=True))))
                time.sleep(SECONDS_BETWEEN_SAMPLES)
        except BaseException:
            process.terminate()
            raise
    usage = {"time": time.monotonic() - started, "memory": peak / 2**30}
    write_json(job.ending, {"exit_code": process.returncode, "usage": usage, "reported": job.report_time() != earlier})


def _outcome(job: Job, launch_error: str = "") -> Outcome:
    if not job.ending.exists():
        return Outcome(FAILED, None, {}, f"The launcher did not finish the job. {launch_error}")
    ending = json.loads(job.ending.read_bytes())
    code = ending["exit_code"]
    output = job.log.read_text(encoding="utf-8", errors="replace")
    with suppress(BadInput):
        report = Report.load(job.report)
        # Python's own failure to start also exits with 1, and must not pass for an earlier night's verdict.
        if code == (REJECTED if report.verdict == "rejected" else DONE) and ending["reported"]:
            return Outcome(code, report, ending["usage"])
    last_words = output.rpartition("\nquantgate: ")[2].removeprefix("quantgate: ").strip()[-500:]
    cause = f"It was killed by signal {-code}." if code < 0 else last_words
    return Outcome(BAD_INPUT if code == BAD_INPUT else FAILED, None, {}, cause)
