"""A run folder: one report, and the weights under a name that tells their standing."""

import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from quantgate.checkpoint.files import write_atomically
from quantgate.checkpoint.locate import Location
from quantgate.errors import BadInput
from quantgate.validate.html import render_html
from quantgate.validate.report import Report, Verdict

FOLDER_BY_VERDICT = {"accepted": "checkpoint", "rejected": "rejected", "unvalidated": "unvalidated"}


@contextmanager
def locked(output: Path, lock_file: Path) -> Iterator[None]:
    try:
        lock_file.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(lock_file).acquire(blocking=False)
    except Timeout as error:
        raise BadInput(f"Another run is using {output}. Wait for it, or choose another output.") from error
    except OSError as error:
        raise BadInput(f"output={output} cannot be written: {error.strerror}.") from error
    with lock:
        yield


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.expanduser().resolve()
        self.report_file = self.path / "report" / "report.json"
        self.partial = self.path / ".partial"

    def locked(self) -> AbstractContextManager[None]:
        return locked(self.path, self.report_file.with_name(".lock"))

    def weight_folders(self) -> list[Path]:
        return [self.path / name for name in FOLDER_BY_VERDICT.values() if (self.path / name).exists()]

    def require_outside(self, inputs: list[Location]) -> None:
        for own in inputs:
            if any(own.folder.is_relative_to(old) for old in (*self.weight_folders(), self.partial)):
                raise BadInput(f"{own.name} lies where this run would replace it. Choose another output.")

    def drop_report(self) -> None:
        """Should this run fail, an earlier verdict must not pass for its own."""
        for stale in (self.report_file, self.report_file.with_suffix(".html")):
            stale.unlink(missing_ok=True)

    def last_report(self) -> Report | None:
        try:
            return Report.load(self.report_file)
        except BadInput:
            return None

    def write_report(self, report: Report) -> None:
        write_atomically(self.report_file.with_suffix(".html"), render_html(report))
        write_atomically(self.report_file, report.to_json())

    @contextmanager
    def staging(self) -> Iterator[Path]:
        """An empty folder for new weights, gone afterwards unless `replace_weights` took it."""
        shutil.rmtree(self.partial, ignore_errors=True)
        (self.partial / "new").mkdir(parents=True)
        try:
            yield self.partial / "new"
        finally:
            shutil.rmtree(self.partial, ignore_errors=True)

    def replace_weights(self, staged: Path | None, report: Report) -> Path:
        """Only within `staging`, which deletes the old weights on leaving."""
        # The report goes first: if the disk is full, the old weights are still in their place.
        self.write_report(report)
        for old in self.weight_folders():
            old.rename(self.partial / old.name)
        return self.move(staged, "unvalidated") if staged else self.path

    def move(self, weights: Path, verdict: Verdict) -> Path:
        return weights.rename(self.path / FOLDER_BY_VERDICT[verdict])

    def settle(self, weights: Path, report: Report) -> Path:
        """Whenever this is interrupted, a `checkpoint/` has an accepting report beside it."""
        if report.verdict == "accepted":
            self.write_report(report)
            return self.move(weights, report.verdict)
        weights = self.move(weights, report.verdict)
        self.write_report(report)
        return weights
