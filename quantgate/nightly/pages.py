"""Renders a night as JUnit XML and Markdown, and the history as an HTML page."""

import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote
from xml.etree import ElementTree

from jinja2 import Environment, StrictUndefined

from quantgate.core.text import printable
from quantgate.nightly.history import Figure, Record, columns

# How every release has begun each page.
SIGNATURES = {
    "junit.xml": r'<\?xml [^>]*>\s*<testsuite failures="\d+" errors="\d+" name=',
    "summary.md": r"# [^\n]*\n\n\| Entry \| Status \| Headroom \|",
    "index.html": r"<!DOCTYPE html>.*<title>Nightly: .*(Each point is a night|<h1 class=)",
}
NIGHTS_SHOWN = 90
WHAT_TO_DO = {
    "regressed": "Open its report for the cause, and see below what has changed. If a changed figure is intended, run "
    "the suite once with rebaseline=true.",
    "broken": "It reached no verdict. Its log says why.",
}
WIDTH, HEIGHT, MARGIN = 220, 70, 6


def explanation(record: Record) -> list[str]:
    if record.status == "good":
        return []
    if not record.baseline:
        return record.problems
    return [*record.problems, f"Changed since {record.baseline}: {'; '.join(record.changes) or 'no version'}."]


def tally(records: list[Record]) -> str:
    counts = Counter[str](record.status for record in records)
    troubled = " and ".join(f"{counts[status]} {status}" for status in WHAT_TO_DO if counts[status])
    return f"{counts['good']} of {len(records)} good" + f", {troubled}" * bool(troubled)


def render_junit(suite: str, records: list[Record]) -> str:
    def text(words: str) -> str:
        return re.sub("[\ufffe\uffff]", "?", printable(words))

    tags = {"regressed": "failure", "broken": "error"}
    counts = {f"{tag}s": str(sum(night.status == status for night in records)) for status, tag in tags.items()}
    root = ElementTree.Element("testsuite", counts, name=text(suite), tests=str(len(records)))
    for record in records:
        seconds = f"{record.figures.get('time', 0):.1f}"
        case = ElementTree.SubElement(root, "testcase", classname=text(suite), name=record.name, time=seconds)
        if lines := explanation(record):
            ElementTree.SubElement(case, tags[record.status], message=text(lines[0])).text = "\n".join(map(text, lines))
    return ElementTree.tostring(root, encoding="unicode", xml_declaration=True) + "\n"


def render_markdown(suite: str, records: list[Record]) -> str:
    def text(words: str) -> str:
        return re.sub(r"([!-/:-@\[-`{-~])", r"\\\1", " ".join(printable(words).split()))

    figures = columns(record.figures for record in records)
    rows = [["Entry", "Status", *(text(figure.title) for figure in figures.values())], ["---"] * (2 + len(figures))]
    for record in records:
        rows.append(
            [
                text(record.name),
                record.status,
                *(column.show(record.figures.get(key)) for key, column in figures.items()),
            ]
        )
    lines = [f"# {text(suite)}, {records[0].night}", "", *(f"| {' | '.join(row)} |" for row in rows)]
    for record in (record for record in records if record.status != "good"):
        lines += ["", f"## {text(record.name)}", "", *(f"- {text(line)}" for line in explanation(record))]
    return "\n".join(lines) + "\n"


def _trend(records: list[Record], key: str, figure: Figure) -> list[dict[str, Any]]:
    """Return points on an axis from zero, so that noise looks like noise."""
    top = max((night.figures.get(key, 0) for night in records), default=0) or 1
    return [
        {
            "x": round(MARGIN + (WIDTH - 2 * MARGIN) * turn / max(1, len(records) - 1), 1),
            "y": round(HEIGHT - MARGIN - (HEIGHT - 2 * MARGIN) * night.figures[key] / top, 1),
            "status": night.status,
            "hint": f"{night.night}: {figure.show(night.figures[key])}",
        }
        for turn, night in enumerate(records)
        if key in night.figures
    ]


def render_trends(
    suite: str, records: list[Record], history: list[Record], files: Mapping[str, Mapping[str, Path]]
) -> str:
    """Render the page of trends.

    `history` ends with tonight's `records`. `files` has each entry's files to link to, from the page's folder.
    """
    entries: list[dict[str, Any]] = []
    for record in records:
        nights = [night for night in history if night.name == record.name][-NIGHTS_SHOWN:]
        trends = {
            f"{figure.title} {figure.show(record.figures.get(key))}": _trend(nights, key, figure)
            for key, figure in columns(night.figures for night in nights).items()
        }
        links = {title: quote(path.as_posix()) for title, path in files[record.name].items()}
        lines = explanation(record)
        entries.append({"record": record, "lines": lines, "nights": nights, "trends": trends, "links": links})
    entries.sort(key=lambda entry: entry["record"].status == "good")
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    template = environment.from_string(Path(__file__).with_name("trends.html").read_text(encoding="utf-8"))
    return template.render(
        suite=suite,
        tally=tally(records),
        what_to_do=WHAT_TO_DO,
        entries=entries,
        width=WIDTH,
        height=HEIGHT,
        floor=HEIGHT - MARGIN,
    )
