"""Manages a run folder, which has one report, and the weights under a name that tells their verdict.

While it holds accepted weights, new ones wait in `candidate/`, a run folder of its own, until they are accepted too.
"""

import errno
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from quantgate.checkpoint.files import (
    CONFIG,
    TOKENIZER_FILES,
    flush,
    hash_files,
    judged_files,
    read_json,
    side_files,
    write_atomically,
    write_json,
)
from quantgate.commands.migrations import upgraded_swap
from quantgate.core.errors import BadInput, RunFailed
from quantgate.core.secrets import without_keys
from quantgate.core.stored_files import from_json, not_ours, reading, require_ours
from quantgate.core.text import user_path
from quantgate.quantize.resume import Unfinished
from quantgate.report.html import PAGE_SIGNATURE, render_html
from quantgate.report.next_steps import key_of
from quantgate.report.schema import Report, Verdict

FOLDER_BY_VERDICT = {"accepted": "checkpoint", "rejected": "rejected", "unvalidated": "unvalidated"}
SWAP_VERSION = 1


@dataclass(kw_only=True)
class Swap:
    """Records a replacement of weights. That takes several steps, so after a kill it is finished from this record."""

    version: int
    # The folder of the new weights, from the run folder.
    new: str
    config: dict[str, Any] | None
    report: dict[str, Any]
    page: str
    # The folders that go.
    old: list[str]
    # Like `config`, the new content of other JSON files among the weights.
    files: dict[str, dict[str, Any]]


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
    def __init__(
        self, path: Path, note: Callable[[str], None] = lambda message: None, parent: "RunFolder | None" = None
    ) -> None:
        self.path = path if parent else user_path(path).resolve()
        self._note, self._root = note, parent.path if parent else self.path
        self.report_file = self.path / "report" / "report.json"
        self.lock_file = self.report_file.with_name(".lock")
        self.partial = self._root / ".partial"
        self.unfinished = Unfinished(self._root / ".unfinished")
        # The outcomes of the gate's cells and the samples of a Hub dataset, until there is a verdict.
        self.cells = self.report_file.with_name(".cells")
        self._swap = self.report_file.with_name(".swap.json")
        self._candidate_mark = self.report_file.with_name(".candidate")
        self._hold_mark = self.report_file.with_name(".hold")

    @property
    def candidate(self) -> "RunFolder":
        return RunFolder(self.path / "candidate", self._note, self)

    @property
    def is_candidate(self) -> bool:
        return self._candidate_mark.exists()

    @contextmanager
    def working(self, resume: bool) -> Iterator[None]:
        """Lock it for a run that ends in a report. Only such a run may drop what an interrupted one has kept."""
        with self.locked():
            if not resume:
                shutil.rmtree(self.cells, ignore_errors=True)
            yield
            shutil.rmtree(self.cells, ignore_errors=True)

    @contextmanager
    def locked(self) -> Iterator[None]:
        with locked(self.path, self.lock_file):
            try:
                if self.candidate.is_candidate:
                    self.candidate._finish_swap()
                self._finish_swap()
                yield
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                    raise
                raise RunFailed(
                    f"There is no room for {error.filename or 'a temporary file'}: {error.strerror}. "
                    "Make some, and the same command goes on from where it stopped."
                ) from error

    def weight_folders(self) -> list[Path]:
        return [self.path / name for name in FOLDER_BY_VERDICT.values() if (self.path / name).exists()]

    @property
    def holds_accepted(self) -> bool:
        return (self.path / FOLDER_BY_VERDICT["accepted"]).exists()

    def command_to_repeat(self, words: Sequence[str]) -> list[str]:
        """Return a command as a report keeps it: without API keys, and such that it reuses the weights that it made."""
        # A candidate is reused with overwrite=true, and needs that to replace the accepted weights.
        dropped = () if self.holds_accepted else ("overwrite",)
        return [*words[:2], *(without_keys(word) for word in words[2:] if key_of(word) not in dropped)]

    def last_report(self) -> Report | None:
        return Report.load(self.report_file) if self.report_file.exists() else None

    def claim(self) -> None:
        """Refuse a folder in which a run might replace anything that quantgate did not write."""
        require_ours(self.report_file.with_suffix(".html"), PAGE_SIGNATURE)
        last, folders = self.last_report(), self.weight_folders()
        # Only `quantize` and `repair` leave weights, and their folder has one of three names.
        names = last.files if last and "repair" in last.recipe else {}
        ours = [folder for folder in folders if any((folder / name).exists() for name in names)]
        ours.sort(key=lambda folder: last is None or folder.name != FOLDER_BY_VERDICT[last.verdict])
        scratch = {self.partial: ("new", *FOLDER_BY_VERDICT.values()), self.unfinished.folder: Unfinished.NAMES}
        strangers = [path for folder, known in scratch.items() for path in folder.glob("*") if path.name not in known]
        for path in (*(folder for folder in folders if folder not in ours[:1]), *strangers):
            raise not_ours(path)
        if self.candidate.is_candidate:
            self.candidate.claim()
        elif folders and any(path.is_file() for path in (self.candidate.path, *self.candidate.path.rglob("*"))):
            raise not_ours(self.candidate.path)

    def require_outside(self, inputs: Iterable[Path]) -> None:
        """Refuse a model or data file that lies, or links to, where this run would replace it."""
        doomed = [self.partial, self.unfinished.folder]
        doomed += [run.path / name for run in (self, self.candidate) for name in FOLDER_BY_VERDICT.values()]
        for path in inputs:
            members = (
                [*(child for child in path.iterdir() if child.is_symlink()), *side_files(path)] if path.is_dir() else []
            )
            for member in (place for place in (path.absolute(), *members) if place.exists()):
                if any(stop in doomed for stop in _stops(member)):
                    raise BadInput(f"{member} lies or links where this run would replace it. Choose another output.")

    def drop_report(self) -> None:
        """Delete the report, so that an earlier verdict cannot pass for that of a run which fails."""
        for stale in (self.report_file, self.report_file.with_suffix(".html")):
            stale.unlink(missing_ok=True)

    def write_report(self, report: Report) -> None:
        write_atomically(self.report_file.with_suffix(".html"), render_html(report))
        write_atomically(self.report_file, report.to_json())

    @contextmanager
    def staging(self) -> Iterator[Path]:
        """Give an empty folder for new weights, and delete it afterwards unless `add_weights` took it."""
        shutil.rmtree(self.partial, ignore_errors=True)
        (self.partial / "new").mkdir(parents=True)
        try:
            yield self.partial / "new"
        finally:
            if not (self._swap.exists() or self.candidate._swap.exists()):
                shutil.rmtree(self.partial, ignore_errors=True)

    def add_weights(self, new: Path, report: Report) -> Path:
        """Make `new` the unvalidated weights, in the place of any others that are not accepted."""
        if self.holds_accepted:
            return self._opened_candidate()._replace(new, report)
        self._drop_candidate()
        return self._replace(new, report)

    def add_report(self, report: Report) -> "RunFolder":
        """Write the report of a run that made no weights, and return its folder. Weights that are here keep theirs."""
        holder = self._opened_candidate() if self.weight_folders() else self
        holder._drop_weights()
        holder.write_report(report)
        return holder

    def reopen(self, weights: Path, report: Report, config: dict[str, Any], files: dict[str, dict[str, Any]]) -> Path:
        """Give weights that are here a new config and other new JSON files, which takes their verdict away."""
        return self._holder(weights)._replace(weights, report, config, files)

    def settle(self, weights: Path, report: Report) -> Path:
        """Move weights to their verdict's folder.

        Even after a kill, a `checkpoint/` has an accepting report beside it.
        """
        holder = self._holder(weights)
        if report.verdict != "accepted":
            weights = holder._move(weights, report.verdict)
            holder.write_report(report)
            return weights
        holder.write_report(report)
        weights = holder._move(weights, report.verdict)
        return weights if holder is self or self._hold_mark.exists() else self._replace(weights, report)

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Keep accepted weights in place meanwhile. An accepted successor then waits for `promote`."""
        if self.holds_accepted and self._hold_mark.parent.is_dir():
            self._hold_mark.touch()
        try:
            yield
        finally:
            self._hold_mark.unlink(missing_ok=True)

    def promote(self) -> None:
        if self.candidate.is_candidate and self.candidate.holds_accepted:
            with self.locked():
                self._replace(
                    self.candidate.path / FOLDER_BY_VERDICT["accepted"], Report.load(self.candidate.report_file)
                )

    def _holder(self, weights: Path) -> "RunFolder":
        return self if weights.parent == self.path else self.candidate

    def _opened_candidate(self) -> "RunFolder":
        self.candidate.report_file.parent.mkdir(parents=True, exist_ok=True)
        self.candidate._candidate_mark.touch()
        return self.candidate

    def _move(self, weights: Path, verdict: Verdict) -> Path:
        return weights.rename(self.path / FOLDER_BY_VERDICT[verdict])

    def _set_aside_strangers(self, folder: Path) -> None:
        """Before weights are deleted, save the files that someone has put among them, or has edited."""
        written = last.files if (last := self.last_report()) else {}
        kept = self._root / "report" / "kept" / f"{folder.name}-{datetime.now():%Y%m%d-%H%M%S-%f}"
        paths = (
            []
            if folder.is_symlink()
            else [path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir()]
        )
        names = {path.relative_to(folder).as_posix(): path for path in paths}
        hashes = hash_files(folder, [path for name, path in names.items() if name in written and path.is_file()])
        if strangers := [name for name in names if name not in hashes or hashes[name] != written[name]]:
            for name in strangers:
                (kept / name).parent.mkdir(parents=True, exist_ok=True)
                names[name].rename(kept / name)
            self._note(f"Files in {folder} that quantgate did not write, or that were edited, are now in {kept}.")

    def _drop_weights(self) -> None:
        for folder in self.weight_folders():
            self._set_aside_strangers(folder)
            self._discard(folder)

    def _discard(self, folder: Path) -> None:
        """Remove weights by one rename, so that no part of them is ever left under their name."""
        self.partial.mkdir(exist_ok=True)
        shutil.rmtree(self.partial / folder.name, ignore_errors=True)
        folder.rename(self.partial / folder.name)

    def _drop_candidate(self) -> None:
        if (candidate := self.candidate).is_candidate:
            candidate._drop_weights()
            candidate.drop_report()
            for path in (candidate.lock_file, candidate._candidate_mark):
                path.unlink(missing_ok=True)
            # It stays if it holds anything else.
            with suppress(OSError):
                candidate.report_file.parent.rmdir()
                candidate.path.rmdir()

    def _replace(
        self,
        new: Path,
        report: Report,
        config: dict[str, Any] | None = None,
        files: dict[str, dict[str, Any]] | None = None,
    ) -> Path:
        old = [folder for folder in self.weight_folders() if folder != new]
        for folder in old:
            self._set_aside_strangers(folder)
        for path in judged_files(new):
            flush(path)
        swap = Swap(
            version=SWAP_VERSION,
            new=os.path.relpath(new, self.path),
            config=config,
            report=json.loads(report.to_json()),
            page=render_html(report),
            old=[folder.name for folder in old],
            files=files or {},
        )
        write_json(self._swap, asdict(swap))
        self._finish_swap()
        return self._destination(new)

    def _destination(self, new: Path) -> Path:
        is_successor = new == self.candidate.path / FOLDER_BY_VERDICT["accepted"]
        return self.path / FOLDER_BY_VERDICT["accepted" if is_successor else "unvalidated"]

    def _read_swap(self) -> tuple[Swap, Path] | None:
        """Read the record of a replacement, and check all of it before anything moves."""
        with reading(self._swap, "Nothing was moved. Delete it, and run the command again."):
            content = read_json(self._swap, limit=None)
            if content["version"] != SWAP_VERSION:
                raise BadInput(
                    f"{self._swap} is not of version {SWAP_VERSION}, so this quantgate cannot finish that run."
                )
            if not (upgraded := upgraded_swap(content, list(FOLDER_BY_VERDICT.values()))):
                return None
            swap = from_json(Swap, upgraded)
            report = Report.from_json(swap.report)
            new = Path(os.path.normpath(self.path / swap.new))
            known = [self.path / name for name in FOLDER_BY_VERDICT.values()]
            known += [
                self.partial / "new",
                self.unfinished.weights,
                self.candidate.path / FOLDER_BY_VERDICT["accepted"],
            ]
            held = new if new.exists() else self._destination(new)
            rewritten = swap.files.keys()
            if not rewritten <= {*TOKENIZER_FILES}:
                raise ValueError("it would write files that a checkpoint does not have")
            if (
                new not in known
                or not report.files
                or not all((held / name).exists() for name in report.files.keys() - rewritten)
            ):
                raise ValueError(f"the weights that it describes are not in {swap.new!r:.80}")
        return swap, new

    def _finish_swap(self) -> None:
        if not self._swap.exists():
            return None
        if not (found := self._read_swap()):
            return self._swap.unlink()
        swap, new = found
        destination = self._destination(new)
        is_successor = destination.name == FOLDER_BY_VERDICT["accepted"]
        if new.exists():
            for folder in self.weight_folders():
                if folder != new and folder.name in swap.old:
                    self._discard(folder)
            if not is_successor:
                new.rename(destination)
        if swap.config:
            write_json(destination / CONFIG, swap.config)
        for name, content in swap.files.items():
            write_json(destination / name, content)
        write_atomically(self.report_file.with_suffix(".html"), swap.page)
        write_json(self.report_file, swap.report)
        if is_successor:
            # Last, so that it has its report both where it was and where it arrives.
            if new.exists():
                new.rename(destination)
            self._drop_candidate()
        self._swap.unlink()
        return shutil.rmtree(self.partial, ignore_errors=True)


def _stops(path: Path) -> Iterator[Path]:
    """Yield every folder, link and file that opening `path` passes through."""
    for step in (*path.parents, path):
        yield (stop := step.parent.resolve() / step.name)
        if stop.is_symlink():
            yield from _stops(stop.parent / stop.readlink())
