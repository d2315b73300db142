"""Renders the report as one HTML file that needs no network and runs no script."""

import math
import re
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import Environment, StrictUndefined, Template

from quantgate.core.wording import describe_site, figure, file_size
from quantgate.report.next_steps import describe_fit, next_steps, quality_line, size_line
from quantgate.report.schema import WARN_HEADROOM, Cell, FitRecord, ProofRecord, Report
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
    radius: float = 2.8


def _plot(
    series: list[Series], x_label: str, floor: float | None, marks: dict[str, float], first: float = 0
) -> dict[str, Any] | None:
    """Lay out lines over an x axis from `first` on. `marks` are labelled horizontal lines.

    The y axis is logarithmic from `floor` up, or without one linear.
    """
    series = [line for line in series if line.points]
    if not series:
        return None
    values = [max(y, floor or 0) for line in series for _, y, _ in line.points] + list(marks.values())
    if floor:
        low = math.floor(math.log10(min(values) / 1.2))
        high = max(low + 1, math.ceil(math.log10(max(values))))
        powers = (power for power in range(low, high + 1, 1 + (high - low) // 9) if 10.0**power >= floor)
        y_ticks = {10.0**power: _power_of_ten(power) for power in powers}
    else:
        low, high = 0, max(1, math.ceil(max(values)))
        y_ticks = {y: str(y) for y in range(0, high + 1, 1 + high // 10)}
    last = max(x for line in series for x, _, _ in line.points)
    last = last if last > first else first + 1
    # An axis from zero counts things, so its ticks are whole.
    step = _round_step((last - first) / 10 if first else max(1, last / 10))

    def across(x: float) -> float:
        return round(LEFT + (WIDTH - LEFT - 2 * MARGIN) * (x - first) / (last - first), 1)

    def up(y: float) -> float:
        height = math.log10(max(y, floor)) if floor else y
        return round(MARGIN + (HEIGHT - BOTTOM - MARGIN) * (high - height) / (high - low), 1)

    x_ticks = (step * count for count in range(math.ceil(first / step), int(last / step) + 1))
    return {
        "x_label": x_label,
        "x_ticks": [(across(x), f"{x:,.10g}") for x in x_ticks],
        "y_ticks": [(up(y), label) for y, label in y_ticks.items()],
        "marks": [(up(y), label) for label, y in marks.items()],
        "lines": [
            {
                "label": line.label,
                "colour": PALETTE[number % len(PALETTE)],
                "dashed": line.dashed,
                "radius": line.radius,
                "points": [(across(x), up(y), hint) for x, y, hint in line.points],
            }
            for number, line in enumerate(series)
        ],
    }


def _power_of_ten(power: int) -> str:
    return f"{10 ** (power - 6):,}M" if 6 <= power < 12 else f"{10.0**power:,g}"


def _round_step(step: float) -> float:
    unit = 10.0 ** math.floor(math.log10(step))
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


def _bits_plot(fit: FitRecord) -> dict[str, Any] | None:
    kinds: dict[str, list[tuple[float, float, str]]] = {}
    for module in fit["modules"]:
        if (block := module["block"]) is not None:
            bits = 8 * module["bytes"] / module["weights"]
            hint = f"{module['name']}: {bits:.2f} bits, predicted KL {module['predicted_kl']:.2g}"
            kinds.setdefault(module["name"].partition(f".{block}.")[2], []).append((block, bits, hint))
    return _plot([Series(kind, points) for kind, points in kinds.items()], "block", None, {})


def _size_plot(fit: FitRecord) -> dict[str, Any] | None:
    def point(size: float, kl: float) -> tuple[float, float, str]:
        return size / 2**30, kl, f"{file_size(int(size))}: KL {kl:.2g}"

    curve, own = [point(*entry) for entry in fit["curve"]], point(fit["bytes"], fit["predicted_kl"])
    lines = [Series("the best choice at each size", curve, radius=1.5), Series("this checkpoint", [own], radius=6)]
    return _plot(lines, "GiB", 1e-7, {}, first=min([own, *curve])[0])


@cache
def _template() -> Template:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"figure": figure, "site": describe_site}
    return environment.from_string(Path(__file__).with_name("report.html").read_text(encoding="utf-8"))


def render_html(report: Report) -> str:
    fit = (report.quantization or {}).get("fit")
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
        fit=fit and {"record": fit, "line": describe_fit(fit), "bits": _bits_plot(fit), "sizes": _size_plot(fit)},
        headroom=_headroom_plot(report),
        drift={
            kind: _drift_plot([cell for cell in report.cells if cell.prompts == kind]) for kind in ("short", "long")
        },
        size={"width": WIDTH, "height": HEIGHT, "left": LEFT, "bottom": HEIGHT - BOTTOM},
    )
