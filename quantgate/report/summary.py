"""Boils a report down for a person. The terminal and the HTML page both show the result."""

from typing import NamedTuple

from quantgate.report.schema import Finding, RangeEntry, Report

# Causes before their symptoms.
CHECK_ORDER = (
    "repair",
    "files",
    "labels",
    "metadata",
    "scales",
    "fused",
    "source",
    "weights",
    "engine",
    "overflow",
    "range",
    "kernel",
    "saturation",
    "proof",
)


class Problem(NamedTuple):
    """Holds the findings that differ only in the cell they came from."""

    finding: Finding
    where: str


def problems(report: Report, severity: str) -> list[Problem]:
    groups: dict[tuple[str, str | None], list[Finding]] = {}
    for finding in report.findings:
        if finding.severity == severity:
            key = finding.module if finding.prompts or finding.check == "damping" else finding.message
            groups.setdefault((finding.check, None if finding.check == "damping" else key), []).append(finding)
    found = [Problem(alike[0], _where(alike, report)) for alike in groups.values()]
    order = {check: number for number, check in enumerate(CHECK_ORDER)}
    return sorted(found, key=lambda problem: order.get(problem.finding.check, len(order)))


def _where(alike: list[Finding], report: Report) -> str:
    cells = [cell for cell in report.cells if any(map(cell.produced, alike))]
    if not cells:
        return f"{len(alike)} modules" if len(alike) > 1 else alike[0].dtype or ""
    if len(cells) == len(report.cells):
        return "all cells"
    prompts = "/".join(dict.fromkeys(cell.prompts for cell in cells))
    return f"{', '.join(dict.fromkeys(cell.label for cell in cells))}; {prompts}"


def tightest_range(report: Report) -> RangeEntry | None:
    """Return the site with the least headroom. In a stored report, a peak of None was infinite."""
    rounded = [entry for entry in report.ranges if not entry["place"].endswith("(emulated)")]
    return max(rounded, key=lambda entry: entry["peak"] if entry["peak"] is not None else 1e300, default=None)


def narrowed_settings(report: Report) -> list[str] | None:
    """Return overrides that leave out what failed, if no fault was found in what remains."""
    dtypes, tps = (report.recipe["validate"][key] for key in ("dtypes", "tp"))
    options = [([dtype], tps) for dtype in dtypes] + [(dtypes, tps[:count]) for count in range(len(tps) - 1, 0, -1)]
    options += [([dtype], tps[:1]) for dtype in dtypes]
    for kept_dtypes, kept_tps in options:
        if any(finding.check != "repair" for finding in report.rejections) and all(
            finding.dtype not in (None, *kept_dtypes) or finding.tp not in (None, *kept_tps)
            for finding in report.rejections
            if finding.check != "repair"
        ):
            fewer_dtypes = [f"validate.dtypes=[{kept_dtypes[0]}]"] if kept_dtypes != dtypes else []
            return fewer_dtypes + ([f"validate.tp=[{','.join(map(str, kept_tps))}]"] if kept_tps != tps else [])
    return None
