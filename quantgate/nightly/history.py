"""Keeps the history of nightly runs, and compares each night's figures and versions with its baseline's."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from quantgate.core.errors import BadInput, require_between
from quantgate.core.stored_files import from_json, reading
from quantgate.report.schema import Report
from quantgate.report.summary import tightest_range

HISTORY_VERSION = 1
RECORD_START = b'{"version"'


@dataclass(kw_only=True)
class Record:
    version: int = HISTORY_VERSION
    night: str
    name: str
    # A hash of the entry. An edited entry starts without a baseline.
    definition: str
    status: Literal["good", "regressed", "broken"]
    exit_code: int
    figures: dict[str, float] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    baseline: str | None = None  # Its night.
    problems: list[str] = field(default_factory=list)
    changes: list[str] = field(default_factory=list)


def read_history(path: Path) -> list[Record]:
    records = []
    for number, line in enumerate(path.read_bytes().splitlines() if path.exists() else [], 1):
        with reading(path, f"Mend or delete its line {number}."):
            if not _is_cut(line):
                content = json.loads(line)
                if content["version"] != HISTORY_VERSION:
                    version = f"{content['version']!r:.40}"
                    raise BadInput(f"{path} is of version {version}; this quantgate reads {HISTORY_VERSION}.")
                records.append(from_json(Record, content))
    return records


def _is_cut(line: bytes) -> bool:
    """A kill can cut a line short, and a power cut leave zeros. The next record starts a line of its own."""
    try:
        json.loads(line)
    except ValueError:
        return RECORD_START.startswith(line.strip(b"\0 \t")[: len(RECORD_START)])
    return False


def append_record(path: Path, record: Record) -> None:
    with path.open("a+b") as file:
        file.seek(max(0, file.tell() - 1))
        start = b"" if file.read(1) in (b"", b"\n") else b"\n"
        file.write(start + json.dumps(asdict(record)).encode() + b"\n")
        file.flush()
        os.fsync(file.fileno())


def last_good(history: list[Record], name: str, definition: str) -> Record | None:
    alike = (record for record in reversed(history) if (record.name, record.definition) == (name, definition))
    return next((record for record in alike if record.status == "good"), None)


@dataclass(kw_only=True)
class Tolerances:
    """Says how much worse than the baseline each figure may be, as a share of it."""

    headroom: float = 0.2
    kl: float = 0.15
    time: float = 0.75
    memory: float = 0.25
    gpu_memory: float = 0.25
    server_gap: float = 1.0
    task: float = 0.05

    def __post_init__(self) -> None:
        for key, value in vars(self).items():
            require_between(f"tolerance.{key}", value, 0, 1 if key in ("headroom", "task") else 1000)


class Figure(NamedTuple):
    title: str
    pattern: str
    # 1 where more is worse, -1 where less is.
    worse: int
    # A change this small is noise, whatever share it is.
    slack: float

    def show(self, value: float | None) -> str:
        return "–" if value is None else self.pattern.format(value)


# By their keys in `Tolerances`.
FIGURES = {
    "headroom": Figure("Headroom", "{:,.2f}×", -1, 0),
    "kl": Figure("KL", "{:.3g}", 1, 1e-3),
    "time": Figure("Time", "{:,.0f} s", 1, 30),
    "memory": Figure("Memory", "{:.2f} GiB", 1, 0.25),
    "gpu_memory": Figure("GPU memory", "{:.2f} GiB", 1, 0.25),
}
# Only runs with a server or with tasks have these. A task's key goes on with a space, its name and its metric.
FURTHER_FIGURES = {"server_gap": Figure("Server's gap", "{:.3g}", 1, 0.005), "task": Figure("", "{:.3f}", -1, 0)}


def columns(runs: Iterable[Mapping[str, float]]) -> dict[str, Figure]:
    """Return the figures that every table has, and the further ones that these runs have."""
    found = dict(FIGURES)
    for key in (key for figures in runs for key in figures):
        kind, _, title = key.partition(" ")
        if figure := FURTHER_FIGURES.get(kind):
            found[key] = figure._replace(title=title or figure.title)
    return found


def report_figures(report: Report) -> dict[str, float]:
    tightest = tightest_range(report)
    found = {"headroom": tightest["headroom"] if tightest else None, "kl": report.quality.get("kl_source")}
    if peak := max(report.peak_gpu_bytes or 0, (report.quantization or {}).get("peak_gpu_bytes") or 0):
        found["gpu_memory"] = peak / 2**30
    gaps = (cell.metrics.get("logprob_gap") for cell in report.cells if cell.server)
    found["server_gap"] = max((gap for gap in gaps if gap is not None), default=None)
    found |= {f"task {row['task']} {row['metric']}": row["score"] for row in report.tasks}
    return {key: value for key, value in found.items() if value is not None}


def report_versions(report: Report) -> dict[str, str]:
    files = hashlib.sha256(json.dumps(report.files, sort_keys=True).encode()).hexdigest()
    models = {
        "source model": report.source["commit"] if report.source else None,
        "checkpoint": report.checkpoint.get("commit"),
        "checkpoint files": files[:12],
        "server": ", ".join(sorted({cell.server for cell in report.cells if cell.server})),
    }
    machine = {"device": report.device, "kernels": report.kernels}
    return report.versions | machine | {key: value for key, value in models.items() if value}


def regressions(found: Mapping[str, float], baseline: Mapping[str, float], tolerances: Tolerances) -> Iterator[str]:
    for key, figure in columns([baseline]).items():
        if key in baseline:
            allowed = max(getattr(tolerances, key.partition(" ")[0]) * baseline[key], figure.slack)
            if key not in found or not figure.worse * (found[key] - baseline[key]) <= allowed:
                yield f"{figure.title} went from {figure.show(baseline[key])} to {figure.show(found.get(key))}."


def changed_versions(found: Mapping[str, str], baseline: Mapping[str, str]) -> list[str]:
    keys = (key for key in {**baseline, **found} if found.get(key) != baseline.get(key))
    return [f"{key}: {baseline.get(key, 'none')} to {found.get(key, 'none')}" for key in keys]
