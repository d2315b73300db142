"""Runs the probes in each dtype at each TP, and takes finished cells from disk after an interruption."""

from collections.abc import Callable
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch

from quantgate.core.device import release_memory
from quantgate.core.errors import RunFailed
from quantgate.core.progress import Progress
from quantgate.engines.serving import Mode
from quantgate.evaluate.decoding import Outcome
from quantgate.model.run.residency import cache_bytes
from quantgate.model.storage.stored import StoredModel
from quantgate.model.structure.sharding import ONLY_RANK
from quantgate.validate.probes import Probe
from quantgate.validate.run.outcomes import load_outcomes, outcome_file
from quantgate.validate.run.tp_launcher import run_ranks
from quantgate.validate.run.tp_worker import FALLBACK_SUFFIX, TpJob
from quantgate.validate.settings import GateSettings

# A smaller model has answered by the time that a process has started.
WEIGHTS_WORTH_A_PROCESS = 1 << 25


class RunContext(NamedTuple):
    """Says how the gate goes about its work. None of it bears on the verdict."""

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


class CellRuns(NamedTuple):
    outcomes: dict[Serving, list[Outcome]]
    # The most that ranks held on one GPU, and by device why one of them ran PyTorch's kernels.
    gpu_peak: int | None
    fallbacks: dict[str, str]


def run_cells(
    model: StoredModel,
    probes: list[Probe],
    modes: list[Mode],
    settings: GateSettings,
    context: RunContext,
    given: Any,
    on_outcomes: Callable[[Serving, list[Outcome]], None],
) -> CellRuns:
    """Run the cells that are not on disk yet. `given` is all else that they depend on, such as the files' hashes."""
    folder, progress, peaks = context.cells, context.progress, []
    outcomes: dict[Serving, list[Outcome]] = {}
    folder.mkdir(exist_ok=True)
    conditions = [*given, [(probe.tokens, probe.answer_tokens, probe.padding) for probe in probes]]
    for mode, tp in product(modes, settings.tp):
        how = f"at TP={tp}" + (f", {mode.weight_only} weight-only" if mode.weight_only else "")
        keys = (tp, *sorted(mode.quantizes))
        files = {dtype: outcome_file(folder, [*conditions, dtype, *keys]) for dtype in settings.dtypes}
        missing = {dtype: path for dtype, path in files.items() if load_outcomes(path) is None}
        for dtype in (dtype for dtype in files if dtype not in missing):
            progress.note(f"Resuming: {dtype} {how} has already run.")
        if missing:
            earlier = ((cell.dtype, found) for cell, found in outcomes.items() if cell.mode == mode)
            hints = {dtype: [outcome.answer for outcome in found] for dtype, found in earlier}
            jobs = [replace(job, hints=hints) for job in _jobs(model, probes, missing, tp, mode, context)]
            with progress.stage(f"Running {' and '.join(missing)} {how}", len(missing)) as advance:
                if tp * len(jobs) > 1:
                    peaks.append(run_ranks(jobs, settings.timeout, advance))
                else:
                    jobs[0].run(model, context.device, ONLY_RANK, advance)
            release_memory()
        for dtype, path in files.items():
            if (loaded := load_outcomes(path)) is None:
                raise RunFailed(f"The outcome of {dtype} {how} is no longer in {folder}.")
            outcomes[serving := Serving(dtype, tp, mode)] = loaded
            on_outcomes(serving, loaded)
    fallbacks = {path.stem: path.read_text() for path in sorted(folder.glob(f"*{FALLBACK_SUFFIX}"))}
    return CellRuns(outcomes, max(filter(None, peaks), default=None), fallbacks)


def _jobs(
    model: StoredModel, probes: list[Probe], results: dict[str, Path], tp: int, mode: Mode, context: RunContext
) -> list[TpJob]:
    """Give each dtype a job of its own where the cores and the memory allow, since decoding uses threads badly."""
    device, spec, threads = context.device, model.spec, torch.get_num_threads()
    wide_bytes = 4 * (spec.weight_count + spec.vocabulary * spec.hidden_size)
    is_roomy = len(results) * wide_bytes <= cache_bytes(device, context.cache_gib) and len(results) * tp <= threads
    is_apart = device.type == "cpu" and is_roomy and spec.weight_count >= WEIGHTS_WORTH_A_PROCESS
    shares = [{dtype: path} for dtype, path in results.items()] if is_apart else [results]
    ranks, stops = tp * len(shares), model.tokenizer.stop_tokens
    room, each = cache_bytes(device, context.cache_gib, ranks), max(1, threads // ranks)
    return [TpJob(model.folder, probes, stops, share, tp, device.type, each, room, mode.quantizes) for share in shares]
