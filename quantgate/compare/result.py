"""Holds a comparison of checkpoints, and renders it as JSON, a table and a page. It needs no torch."""

import json
from dataclasses import asdict, dataclass, field
from math import isfinite
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined

from quantgate.core.wording import figure
from quantgate.report.schema import strict_json

COMPARISON_VERSION = 1
CONFIDENCE = 0.95
# How every release has begun each file.
SIGNATURES = {
    "comparison.json": r'\{\s*"version": \d+,\s*"source"',
    "comparison.html": r"<!DOCTYPE html>.*<title>quantgate compare: ",
}
HEADINGS = ("Checkpoint", "Size", "KL", "More than the best", "KL, 99th", "Top-1", "Perplexity", "Headroom")


@dataclass(frozen=True, kw_only=True)
class Standing:
    """Holds one checkpoint's figures. KL is from the source, in nats for each token."""

    name: str
    folder: str
    bytes: int
    kl: float
    # Half of its confidence interval.
    kl_margin: float
    kl_p99: float
    # For each kind of the built-in text.
    kl_by_kind: dict[str, float]
    top1: float
    perplexity: float
    headroom: float


@dataclass(frozen=True, kw_only=True)
class Difference:
    """Holds how much more KL one checkpoint has than a better one, on the same tokens."""

    worse: str
    better: str
    kl: float
    # Half of an interval that holds for all pairs at once.
    margin: float
    is_real: bool


@dataclass(frozen=True, kw_only=True)
class Comparison:
    version: int = COMPARISON_VERSION
    source: str
    text: str
    tokens: int
    windows: int
    source_perplexity: float
    # From the least KL to the most.
    standings: list[Standing]
    differences: list[Difference]
    warnings: list[str] = field(default_factory=list)
    folder: Path

    def difference(self, worse: Standing, better: Standing) -> Difference:
        return next(found for found in self.differences if (found.worse, found.better) == (worse.name, better.name))

    def to_json(self) -> str:
        return json.dumps(strict_json(asdict(self) | {"folder": str(self.folder)}), indent=1, allow_nan=False) + "\n"


def _interval(value: float, margin: float) -> str:
    return f"{value:.4f} ± {margin:.4f}" if isfinite(value) else "not finite"


def describe_difference(difference: Difference) -> str:
    return f"{_interval(difference.kl, difference.margin)}, {'real' if difference.is_real else 'within noise'}"


def table_rows(comparison: Comparison) -> list[list[str]]:
    best = comparison.standings[0]
    return [
        [
            standing.name,
            f"{standing.bytes / 2**20:,.1f} MiB" if standing.bytes < 2**30 else f"{standing.bytes / 2**30:,.2f} GiB",
            _interval(standing.kl, standing.kl_margin),
            "–" if standing is best else describe_difference(comparison.difference(standing, best)),
            f"{standing.kl_p99:.3f}",
            f"{standing.top1:.1%}",
            f"{standing.perplexity:.4g}",
            f"{figure(standing.headroom)}×",
        ]
        for standing in comparison.standings
    ]


def conclusion(comparison: Comparison) -> str:
    best, *others = comparison.standings
    if not others:
        return "There is one checkpoint, so nothing is ranked."
    if level := [other.name for other in others if not comparison.difference(other, best).is_real]:
        return f"{best.name} is the nearest to the source, but this text shows no difference from {' or '.join(level)}."
    return f"{best.name} is the nearest to the source, and its lead is real."


def _bars(comparison: Comparison) -> list[dict[str, Any]]:
    """Return shares of the width, on an axis from zero."""
    finite = [standing for standing in comparison.standings if isfinite(standing.kl)]
    scale = 100 / (max((standing.kl + standing.kl_margin for standing in finite), default=0) or 1)
    return [
        {
            "standing": standing,
            "width": round(scale * standing.kl, 2),
            "low": round(scale * max(0, standing.kl - standing.kl_margin), 2),
            "high": round(scale * (standing.kl + standing.kl_margin), 2),
        }
        for standing in finite
    ]


def render_page(comparison: Comparison) -> str:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    template = environment.from_string(Path(__file__).with_name("comparison.html").read_text(encoding="utf-8"))
    return template.render(
        comparison=comparison,
        conclusion=conclusion(comparison),
        headings=HEADINGS,
        rows=table_rows(comparison),
        bars=_bars(comparison),
        describe=describe_difference,
    )
