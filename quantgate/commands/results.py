"""Defines what the commands return. `api.py` makes these public."""

from dataclasses import dataclass, field
from pathlib import Path

from quantgate.nightly.history import Record
from quantgate.report.schema import EngineRow, Report, Verdict


@dataclass(frozen=True, kw_only=True)
class Push:
    repo: str
    # Why nothing was sent, if the files may not be published.
    refusal: str | None = None
    files: list[str] = field(default_factory=list)
    deleted: list[str] = field(default_factory=list)
    # The files of the folder that are no part of the model.
    left_out: list[str] = field(default_factory=list)
    # None after a refusal or a dry run.
    commit: str | None = None
    url: str | None = None


@dataclass(frozen=True)
class Result:
    report: Report
    folder: Path
    # Where the judged files are: the run's checkpoint/, rejected/ or unvalidated/, or else the input.
    weights: Path
    push: Push | None = None

    @property
    def verdict(self) -> Verdict:
        return self.report.verdict

    @property
    def accepted(self) -> bool:
        return self.verdict == "accepted"


@dataclass(frozen=True, kw_only=True)
class ServedMemory:
    """Holds what each card needs to serve the checkpoint, in bytes."""

    cards: int
    sequences: int
    # `fit.context`, or else the model's own limit.
    context: int
    weight_bytes: int
    cache_bytes: int
    # With a card: its name, what is left to the engine on it, and the longest context that then fits.
    card: str | None = None
    allowance_bytes: int = 0
    longest_context: int | None = None


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Holds what a recipe would need. Sizes are in bytes, and memory and time are estimates."""

    model: str
    # As `key=value`, those of a run without a recipe.
    settings: list[str] = field(default_factory=list)
    device: str
    kernels: str
    source_bytes: int
    output_bytes: int
    disk_bytes: int
    ram_bytes: int
    gpu_bytes: int
    # While quantizing: between the host and the GPU, and from and to the disk.
    transfer_bytes: int = 0
    disk_traffic_bytes: int = 0
    # Of the whole run and of each stage, without the download or a repair's second gate.
    seconds: float
    stage_seconds: dict[str, float]
    # Which rates they rest on.
    basis: str
    padding: dict[str, int]
    served: ServedMemory
    engines: list[EngineRow]
    # What the machine lacks, and any engine's refusal of the model as such.
    shortages: list[str]
    warnings: list[str]


@dataclass(frozen=True)
class Night:
    records: list[Record]
    folder: Path

    @property
    def passed(self) -> bool:
        return all(record.status == "good" for record in self.records)
