"""Compares a night's figures and versions with the baseline's."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from quantgate.publish.settings import Tolerances
from quantgate.report.schema import Report
from quantgate.report.summary import tightest_range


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
    "headroom": Figure("Headroom", "{:.3g}×", -1, 0),
    "kl": Figure("KL", "{:.3g}", 1, 1e-3),
    "time": Figure("Time", "{:,.0f} s", 1, 30),
    "memory": Figure("Memory", "{:.2f} GiB", 1, 0.25),
    "gpu_memory": Figure("GPU memory", "{:.2f} GiB", 1, 0.25),
}


def report_figures(report: Report) -> dict[str, float]:
    found = {"headroom": (tightest_range(report) or {}).get("headroom"), "kl": report.quality.get("kl_source")}
    if peak := max(report.peak_gpu_bytes or 0, (report.quantization or {}).get("peak_gpu_bytes") or 0):
        found["gpu_memory"] = peak / 2**30
    return {key: value for key, value in found.items() if value is not None}


def report_versions(report: Report) -> dict[str, str]:
    files = hashlib.sha256(json.dumps(report.files, sort_keys=True).encode()).hexdigest()
    models = {
        "source model": (report.source or {}).get("commit"),
        "checkpoint": report.checkpoint.get("commit"),
        "checkpoint files": files[:12],
        "server": ", ".join(sorted({cell.server for cell in report.cells if cell.server})),
    }
    machine = {"device": report.device, "kernels": report.kernels}
    return report.versions | machine | {key: value for key, value in models.items() if value}


def regressions(found: Mapping[str, float], baseline: Mapping[str, float], tolerances: Tolerances) -> Iterator[str]:
    for key, figure in FIGURES.items():
        if key in baseline:
            allowed = max(getattr(tolerances, key) * baseline[key], figure.slack)
            if key not in found or not figure.worse * (found[key] - baseline[key]) <= allowed:
                yield f"{figure.title} went from {figure.show(baseline[key])} to {figure.show(found.get(key))}."


def changed_versions(found: Mapping[str, str], baseline: Mapping[str, str]) -> list[str]:
    keys = (key for key in {**baseline, **found} if found.get(key) != baseline.get(key))
    return [f"{key}: {baseline.get(key, 'none')} to {found.get(key, 'none')}" for key in keys]
