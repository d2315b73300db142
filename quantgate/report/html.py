"""Renders the report as one HTML file that needs no network and runs no script."""

import math
import re
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import Environment, StrictUndefined, Template

from quantgate.core.wording import describe_site, figure
from quantgate.report.next_steps import next_steps, quality_line, size_line
from quantgate.report.schema import WARN_HEADROOM, Cell, ProofRecord, Report
from quantgate.report.summary import problems, tightest_range

WIDTH, HEIGHT, LEFT, BOTTOM, MARGIN = 900, 260, 70, 40, 14
# How every release has begun the page.
PAGE_SIGNATURE = (
    r"""\s*<!DOCTYPE html>.*'none'; style-src 'unsafe-inline'">\s*<title>(accepted|rejected|unvalidated): """
)
PALETTE = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7a5195", "#777777")


class Series(NamedTuple):
    label: str
    # x, y and the text shown on hover.
    points: list[tuple[float, float, str]]
    dashed: bool = False


def _plot(series: list[Series], x_label: str, floor: float, marks: dict[str, float]) -> dict[str, Any] | None:
    """Lay out lines over a logarithmic y axis. `marks` are labelled horizontal lines."""
    series = [line for line in series if line.points]
    if not series:
        return None
    values = [max(y, floor) for line in series for _, y, _ in line.points] + list(marks.values())
    low = math.floor(math.log10(min(values) / 1.2))
    high = max(low + 1, math.ceil(math.log10(max(values))))
    last = max(1, *(x for line in series for x, _, _ in line.points))

    def across(x: float) -> float:
        return round(LEFT + (WIDTH - LEFT - 2 * MARGIN) * x / last, 1)

    def up(y: float) -> float:
        return round(MARGIN + (HEIGHT - BOTTOM - MARGIN) * (high - math.log10(max(y, floor))) / (high - low), 1)

    return {
        "x_label": x_label,
        "x_ticks": [(across(x), f"{x:,}") for x in range(0, int(last) + 1, max(1, _round_step(last / 10)))],
        "y_ticks": [
            (up(10.0**power), _power_of_ten(power))
            for power in range(low, high + 1, 1 + (high - low) // 9)
            if 10.0**power >= floor
        ],
        "marks": [(up(y), label) for label, y in marks.items()],
        "lines": [
            {
                "label": line.label,
                "colour": PALETTE[number % len(PALETTE)],
                "dashed": line.dashed,
                "points": [(across(x), up(y), hint) for x, y, hint in line.points],
            }
            for number, line in enumerate(series)
        ],
    }


def _power_of_ten(power: int) -> str:
    return f"{10 ** (power - 6):,}M" if 6 <= power < 12 else f"{10.0**power:,g}"


def _round_step(step: float) -> int:
    unit = 10 ** math.floor(math.log10(max(step, 1)))
    return next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= step)


def _headroom_plot(report: Report) -> dict[str, Any] | None:
    kinds: dict[str, dict[int, tuple[float, float, str]]] = {}
    for entry in report.ranges:
        if (layer := re.search(r"\.(\d+)\.", entry["module"])) and entry["peak"] != 0:
            place, index, headroom = entry["place"], int(layer[1]), entry["headroom"] or 0.0
            kind = place if "sum" in place else "module inputs and outputs"
            hint = f"{entry['module']}, {place}: {figure(headroom)}×"
            layers = kinds.setdefault(kind, {})
            layers[index] = min(layers.get(index, (index, math.inf, "")), (index, headroom, hint))
    series = [Series(kind, sorted(layers.values())) for kind, layers in kinds.items()]
    return _plot(series, "block", 1e-3, {"overflow": 1.0, "warning": WARN_HEADROOM})


def _proof_plot(proof: ProofRecord) -> dict[str, Any] | None:
    def series(label: str, key: str) -> Series:
        sizes = ((index, block["module"], block[key]) for index, block in enumerate(proof["blocks"]))
        return Series(label, [(x, y, f"{name}: {y:,.0f}") for x, name, y in sizes if y and math.isfinite(y)])

    lines = [series("bound for every prompt", "bound"), series("highest peak that the search found", "searched")]
    return _plot(lines, "block", 1.0, {"fp16's limit": proof["limit"]})


def _drift_plot(cells: list[Cell]) -> dict[str, Any] | None:
    series = [
        Series(
            f"{cell.label} from {reference}",
            [
                (x, y, f"position {x}: KL {y:.3g}")
                for x, y in curve
                if x is not None and y is not None and math.isfinite(y)
            ],
            dashed=reference == "fp32",
        )
        for cell in cells
        for reference, curve in cell.drift.items()
    ]
    return _plot(series, "position", 1e-7, {})


@cache
def _template() -> Template:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"figure": figure, "site": describe_site}
    return environment.from_string(Path(__file__).with_name("report.html").read_text(encoding="utf-8"))


def render_html(report: Report) -> str:
    return _template().render(
        report=report,
        name=report.checkpoint.get("name") or report.recipe.get("model", ""),
        problems=problems(report, "reject") + problems(report, "warn"),
        cause=next(iter(problems(report, "reject")), None),
        steps=next_steps(report),
        file_size=size_line(report.checkpoint),
        quality=quality_line(report.quality, report.quality.get("text", "")),
        tightest=tightest_range(report),
        proof_plot=report.proof and _proof_plot(report.proof),
        headroom=_headroom_plot(report),
        drift={
            kind: _drift_plot([cell for cell in report.cells if cell.prompts == kind]) for kind in ("short", "long")
        },
        size={"width": WIDTH, "height": HEIGHT, "left": LEFT, "bottom": HEIGHT - BOTTOM},
    )
