"""A run folder: one report, and the weights under a name that tells their standing."""

import errno
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from quantgate.checkpoint.files import CONFIG, flush, judged_files, read_json, write_atomically, write_json
from quantgate.checkpoint.locate import Location
from quantgate.errors import BadInput, RunFailed
from quantgate.quantize.resume import Unfinished
from quantgate.validate.html import render_html
from quantgate.validate.report import Report, Verdict

FOLDER_BY_VERDICT = {"accepted": "checkpoint", "rejected": "rejected", "unvalidated": "unvalidated"}
SWAP_VERSION = 1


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
        self.unfinished = Unfinished(self.path / ".unfinished")
        # The outcomes of the gate's cells, until there is a verdict.
        self.cells = self.report_file.with_name(".cells")
        self._swap = self.report_file.with_name(".swap.json")

    @contextmanager
    def locked(self, resume: bool = True) -> Iterator[None]:
        with locked(self.path, self.report_file.with_name(".lock")):
            try:
                self._finish_swap()
                if not resume:
                    shutil.rmtree(self.cells, ignore_errors=True)
                yield
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                    raise
                raise RunFailed(
                    f"There is no room for {error.filename or 'a temporary file'}: {error.strerror}. "
                    "Make some, and the same command goes on from where it stopped."
                ) from error
            shutil.rmtree(self.cells, ignore_errors=True)

    def weight_folders(self) -> list[Path]:
        return [self.path / name for name in FOLDER_BY_VERDICT.values() if (self.path / name).exists()]

    def require_outside(self, inputs: list[Location]) -> None:
        for own in inputs:
            if any(
                own.folder.is_relative_to(old) for old in (*self.weight_folders(), self.partial, self.unfinished.folder)
            ):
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
            if not self._swap.exists():
                shutil.rmtree(self.partial, ignore_errors=True)

    def replace_weights(self, new: Path | None, report: Report, config: dict[str, Any] | None = None) -> Path:
        """Make `new`, with any new `config`, the run's unvalidated weights, and delete all others.

        It takes several steps, so it is written down first. After a kill, the next run finishes it.
        """
        for path in judged_files(new) if new else ():
            flush(path)
        swap = {"version": SWAP_VERSION, "new": new and str(new.relative_to(self.path)), "config": config}
        write_json(self._swap, swap | {"report": json.loads(report.to_json()), "page": render_html(report)})
        self._finish_swap()
        return self.path / FOLDER_BY_VERDICT["unvalidated"] if new else self.path

    def _finish_swap(self) -> None:
        if not self._swap.exists():
            return
        swap = read_json(self._swap, limit=None)
        new = self.path / swap["new"] if swap.get("new") else None
        known = (
            None,
            self.partial / "new",
            self.unfinished.weights,
            *(self.path / own for own in FOLDER_BY_VERDICT.values()),
        )
        if swap.get("version") != SWAP_VERSION or new not in known:
            raise BadInput(f"{self._swap} is not of version {SWAP_VERSION}, so this quantgate cannot finish that run.")
        if new is None or new.exists():
            self.partial.mkdir(exist_ok=True)
            for old in (old for old in self.weight_folders() if old != new):
                old.rename(self.partial / old.name)
            if new:
                self.move(new, "unvalidated")
        if swap["config"]:
            write_json(self.path / FOLDER_BY_VERDICT["unvalidated"] / CONFIG, swap["config"])
        write_atomically(self.report_file.with_suffix(".html"), swap["page"])
        write_json(self.report_file, swap["report"])
        self._swap.unlink()
        shutil.rmtree(self.partial, ignore_errors=True)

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
