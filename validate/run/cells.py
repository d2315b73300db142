"""Runs the probes in each dtype at each TP, and takes finished cells from disk after an interruption."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import NamedTuple

import torch

from quantgate.core.device import release_memory
from quantgate.core.errors import RunFailed
from quantgate.core.progress import Advance, Progress
from quantgate.engines.serving import Mode
from quantgate.model.run.residency import cache_bytes
from quantgate.model.storage.stored import StoredModel
from quantgate.model.structure.spec import DTYPES
from quantgate.report.schema import Report
from quantgate.validate.probes import Probe
from quantgate.validate.run.generate import generate
from quantgate.validate.run.outcomes import Outcome, load_outcomes, outcome_file, save_outcomes
from quantgate.validate.run.tp_launcher import run_ranks
from quantgate.validate.run.tp_worker import FALLBACK_SUFFIX, TpJob
from quantgate.validate.settings import GateSettings


class RunContext(NamedTuple):
    """How the gate goes about its work. None of it bears on the verdict."""

    device: torch.device
    progress: Progress
    # Finished cells are kept here, and taken from here after an interruption.
    cells: Path
    cache_gib: float | None

    @property
    def server_logs(self) -> Path:
        return self.cells.with_name("servers")


class Serving(NamedTuple):
    dtype: str
    tp: int
    mode: Mode


@dataclass(frozen=True)
class CellRunner:
    model: StoredModel
    probes: list[Probe]
    stop_tokens: frozenset[int]
    settings: GateSettings
    context: RunContext
    report: Report

    @property
    def device(self) -> torch.device:
        return self.context.device

    def outcomes(self, modes: list[Mode]) -> Iterator[tuple[Serving, list[Outcome]]]:
        report, folder = self.report, self.context.cells
        folder.mkdir(exist_ok=True)
        probes = [(probe.tokens, probe.answer_tokens, probe.padding) for probe in self.probes]
        conditions = [report.files, report.versions, report.device, report.kernels, probes]
        for mode, tp in product(modes, self.settings.tp):
            how = f"at TP={tp}" + (f", {mode.weight_only} weight-only" if mode.weight_only else "")
            keys = (tp, *sorted(mode.quantizes))
            files = {dtype: outcome_file(folder, [*conditions, dtype, *keys]) for dtype in self.settings.dtypes}
            missing = {dtype: path for dtype, path in files.items() if load_outcomes(path) is None}
            for dtype in (dtype for dtype in files if dtype not in missing):
                self.context.progress.note(f"Resuming: {dtype} {how} has already run.")
            if missing:
                with self.context.progress.stage(f"Running {' and '.join(missing)} {how}", len(missing)) as advance:
                    self._run_cells(tp, mode, missing, advance)
                release_memory()
            for dtype, path in files.items():
                if (outcomes := load_outcomes(path)) is None:
                    raise RunFailed(f"The outcome of {dtype} {how} is no longer in {folder}.")
                yield Serving(dtype, tp, mode), outcomes
        for path in sorted(folder.glob(f"*{FALLBACK_SUFFIX}")):
            report.note_fallback(path.stem, path.read_text())

    def _run_cells(self, tp: int, mode: Mode, files: dict[str, Path], advance: Advance) -> None:
        stops, room = self.stop_tokens, cache_bytes(self.device, self.context.cache_gib, tp)
        if tp > 1:
            threads = max(1, torch.get_num_threads() // tp)
            job = TpJob(
                self.model.folder, self.probes, stops, files, tp, self.device.type, threads, room, mode.quantizes
            )
            return self.report.note_gpu_peak(run_ranks(job, self.settings.timeout, advance))
        for dtype, path in files.items():
            job_of_one = (self.model, self.probes, stops, DTYPES[dtype], self.device, room)
            save_outcomes(generate(*job_of_one, advance=advance, quantizes=mode.quantizes), path)
        return None
