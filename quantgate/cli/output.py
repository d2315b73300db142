"""The results of `plan`, `push`, `compare`, `nightly` and sweeps on a terminal."""

import io
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from quantgate.commands.results import Night, Plan, Push
from quantgate.compare import page
from quantgate.compare.result import Comparison
from quantgate.core.progress import rough_duration
from quantgate.core.text import printable, write_out
from quantgate.engines.versions import ENGINE_TITLES
from quantgate.nightly.pages import explanation
from quantgate.nightly.regression import columns, report_figures
from quantgate.report.summary import problems

if TYPE_CHECKING:
    from quantgate.commands.jobs import Job, JobResult

MAX_LEFT_OUT = 50


def show(content: RenderableType = "") -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    console = Console(highlight=False, width=None if sys.stdout.isatty() else 120)
    with console.capture() as rendered:
        console.print(content, soft_wrap=not isinstance(content, Table))
    write_out(sys.stdout, rendered.get())


def say(label: str, message: str, style: str = "bold") -> None:
    show(Text.assemble((printable(label), style), " ", printable(message)))


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD)
    for heading in headings:
        table.add_column(Text(heading), overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    show(table)


def print_plan(plan: Plan) -> None:
    def size(count: int) -> str:
        return f"{count / 2**30:,.2f} GiB"

    say(plan.model, f"on {plan.device}, with the {plan.kernels} kernels")
    say("Size:", f"{size(plan.source_bytes)} becomes {size(plan.output_bytes)}; {size(plan.disk_bytes)} of disk")
    say(
        "Memory, estimated:",
        f"{size(plan.ram_bytes)} of RAM" + (f", {size(plan.gpu_bytes)} on the GPU" * bool(plan.gpu_bytes)),
    )
    transfers = f", {size(plan.transfer_bytes)} from and to the GPU" if plan.transfer_bytes else ""
    say("Traffic, estimated:", f"{size(plan.disk_traffic_bytes)} from and to the disk{transfers}")
    say("Time, estimated:", f"{rough_duration(plan.seconds)} after any download, from {plan.basis}")
    _table(("Stage", "Minutes"), ([stage, f"{seconds / 60:,.1f}"] for stage, seconds in plan.stage_seconds.items()))
    say("Padding:", ", ".join(f"{key} to {value:,}" for key, value in plan.padding.items()) or "none")
    _table(
        ("Engine", "TP", "Loads", "Why not"),
        (
            [
                f"{ENGINE_TITLES[row['engine']]} {row['version']}",
                str(row["tp"]),
                row["loads"],
                "; ".join(row["reasons"]),
            ]
            for row in plan.engines
        ),
    )
    for note in dict.fromkeys(row["note"] for row in plan.engines if row["note"]):
        say("vLLM:", note)
    for warning in plan.warnings:
        say("warn:", warning, "yellow")
    for shortage in plan.shortages:
        say("DOES NOT FIT", shortage, "bold red")


def print_push(push: Push) -> None:
    if push.refusal:
        say("REFUSED", f"Nothing was committed to {push.repo}, since {push.refusal}.", "bold red")
    elif push.commit:
        say(
            "PUSHED",
            f"{push.url}: {len(push.files)} files read back, {len(push.deleted)} stale ones deleted",
            "bold green",
        )
    else:
        say("DRY RUN", f"{push.repo} would get {', '.join(push.files)}. The card is in the run's report folder.")
    if push.left_out:
        more = len(push.left_out) - MAX_LEFT_OUT
        say(
            "Left out, as no part of a model:",
            ", ".join(push.left_out[:MAX_LEFT_OUT]) + f" and {more:,} more" * (more > 0),
        )


def print_comparison(comparison: Comparison) -> None:
    _table(page.HEADINGS, page.rows(comparison))
    for warning in comparison.warnings:
        say("warn data:", warning, "yellow")
    say("Against", f"{comparison.source}, on {comparison.tokens:,} tokens of {comparison.text}. ± is a 95% interval.")
    say("Result:", page.conclusion(comparison))
    say("Page:", str(comparison.folder / "comparison.html"))


def _figure_table(headings: tuple[str, str], runs: list[tuple[str, str, dict[str, float]]]) -> None:
    shown = columns(figures for _, _, figures in runs)
    _table(
        (*headings, *(printable(figure.title) for figure in shown.values())),
        (
            [name, status, *(figure.show(figures.get(key)) for key, figure in shown.items())]
            for name, status, figures in runs
        ),
    )


def print_night(night: Night) -> None:
    _figure_table(("Entry", "Status"), [(record.name, record.status, record.figures) for record in night.records])
    for record in night.records:
        for line in explanation(record):
            say(f"{record.status.upper()} {record.name}:", line, "red")
    say("Trends:", str(night.folder / "index.html"))


def print_sweep(ran: "list[tuple[Job, JobResult]]") -> None:
    _figure_table(
        ("Job", "Verdict"),
        [
            (job.name, result.report.verdict, report_figures(result.report) | result.usage)
            if result.report
            else (job.name, f"exit {result.exit_code}", {})
            for job, result in ran
        ],
    )
    for job, result in ran:
        if result.exit_code:
            say(
                f"{job.name}:",
                problems(result.report, "reject")[0].finding.message if result.report else result.error,
                "red",
            )
    say("Folders:", str(ran[0][0].folder.parent))
