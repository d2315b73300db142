"""Prints each command's result on a terminal: what failed, where, and what to do next."""

import io
import shlex
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from quantgate.commands.results import Night, Plan, Push, Result, ServedMemory
from quantgate.commands.run_folder import RunFolder
from quantgate.compare.result import HEADINGS, Comparison, conclusion, table_rows
from quantgate.core.cards import ENGINE_TITLES
from quantgate.core.text import printable, write_out
from quantgate.core.wording import describe_site, figure, file_size, rough_duration
from quantgate.nightly.history import columns, report_figures
from quantgate.nightly.pages import explanation, tally
from quantgate.report.next_steps import describe_fit, next_steps, quality_line, size_line
from quantgate.report.schema import PROVED, Cell, Report
from quantgate.report.summary import problems, tightest_range

COLOURS = {"accepted": "green", "rejected": "red", "unvalidated": "yellow"}
MAX_PROBLEMS = 4
LOAD_LABELS = {
    "yes": "Loads in:",
    "no": "Does not load in:",
    "doubtful": "May not load in:",
    "unknown": "Not known for:",
}
BASES = {"loader": ", by its own loader", "rules": ", by quantgate's rules"}
if TYPE_CHECKING:
    from quantgate.commands.jobs import Job, JobResult

MAX_LEFT_OUT = 50


def print_verdict(result: Result) -> None:
    report = result.report
    show()
    is_on_the_hub = report.checkpoint.get("commit") and report.checkpoint["folder"] == str(result.weights)
    say(
        result.verdict.upper(),
        report.checkpoint["name"] if is_on_the_hub else str(result.weights),
        f"bold {COLOURS[result.verdict]}",
    )
    if RunFolder(result.folder).is_candidate:
        say("Unchanged:", f"the earlier weights and their report, in {result.folder.parent}")
    if report.basis:
        say("Basis:", report.basis, "yellow")
    if report.cells:
        show(_grid(report))
    rewrites = (report.repair or {}).get("rewrites", [])
    for rewrite in rewrites[:MAX_PROBLEMS]:
        gain = [figure(rewrite[key]) for key in ("headroom_before", "headroom_after") if key in rewrite]
        say("repaired:", rewrite["description"] + (f" (headroom {gain[0]}× to {gain[1]}×)" if gain else ""), "cyan")
    if len(rewrites) > MAX_PROBLEMS:
        say("repaired:", f"and {len(rewrites) - MAX_PROBLEMS} more in the report", "cyan")
    for severity, label, colour in (("reject", "FAIL", "red"), ("warn", "warn", "yellow")):
        found = problems(report, severity)
        for finding, where in found[:MAX_PROBLEMS]:
            say(f"{label} {finding.check}{f' ({where})' if where else ''}:", finding.message, colour)
        if len(found) > MAX_PROBLEMS:
            say(label, f"and {len(found) - MAX_PROBLEMS} more in the report", colour)
    if (tightest := tightest_range(report)) and result.accepted:
        say(
            "fp16 headroom:",
            f"{figure(tightest['headroom'])}×, at {describe_site(tightest['module'], tightest['place'])}",
        )
    if proof := report.proof:
        searched = proof["searched"] and f" {proof['searched']['prompts']:,} prompts were searched."
        is_proved = proof["status"] == PROVED
        say(f"{proof['status'].capitalize()}:", proof["why"] + (searched or ""), "green" if is_proved else "yellow")
    if size := result.accepted and size_line(report.checkpoint):
        say("Size:", size)
    if fit := (report.quantization or {}).get("fit"):
        say("Fit:", describe_fit(fit))
    if quality := quality_line(report.quality, report.quality.get("text", "")):
        say("Quality:", quality)
    for row in report.tasks:
        source = row["source_score"] is not None and f", the source's {row['source_score']:.3f}"
        say(f"{row['task']}:", f"{row['metric']} {row['score']:.3f}{source or ''}, on {row['documents']:,} documents")
    for label, places in _where_it_loads(report).items():
        say(label, "; ".join(places))
    # With the gate on, only quick mode ends so.
    is_unfinished = result.verdict == "unvalidated" and report.recipe["validate"]["enabled"]
    label = "Nothing was found. The whole gate adds:" if is_unfinished else "Unchecked:"
    say(label, "; ".join(entry["what"] for entry in report.unchecked))
    say("Report:", str(result.folder / "report" / "report.html"))
    for step, command in next_steps(report):
        say("Next:", step + ":" * bool(command))
        if command:
            say(" ", command)
    if result.push:
        print_push(result.push)


def _where_it_loads(report: Report) -> dict[str, list[str]]:
    """Sort the engine table by its answers. Reports from before there was a loader to ask name no basis."""
    tps: dict[tuple[str, str, str], list[str]] = {}
    for row in sorted(report.engines, key=lambda row: list(LOAD_LABELS).index(row["loads"])):
        engine = f"{ENGINE_TITLES[row['engine']]} {row['version']}"
        tps.setdefault((LOAD_LABELS[row["loads"]], engine, row.get("basis", "rules")), []).append(str(row["tp"]))
    engines: dict[str, dict[str, list[str]]] = {}
    for (label, engine, basis), numbers in tps.items():
        engines.setdefault(label, {}).setdefault(basis, []).append(f"{engine} at TP={','.join(numbers)}")
    return {
        label: [" and ".join(named) + BASES[basis] for basis, named in by_basis.items()]
        for label, by_basis in engines.items()
    }


def _grid(report: Report) -> Table:
    table = Table(box=box.SIMPLE_HEAD)
    for heading in ("", "short prompts", "long prompts"):
        table.add_column(heading)
    rows: dict[str, list[Cell]] = {}
    for cell in report.cells:
        rows.setdefault(cell.label, []).append(cell)
    for label, cells in rows.items():
        table.add_row(Text(printable(label)), *(_entry(cell, report) for cell in cells))
    return table


def _entry(cell: Cell, report: Report) -> Text:
    if cell.passed:
        title, key = ("logprob gap", "logprob_gap") if cell.server else ("KL", "kl_source")
        value = cell.metrics.get(key)
        return Text.assemble(("pass", "green"), ("" if value is None else f"  {title} {value:.3f}", "dim"))
    return Text(f"FAIL  {', '.join(report.failed_checks(cell))}", "bold red")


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


def _describe_served(served: ServedMemory) -> str:
    each = f"{served.sequences:,} sequences of " * (served.sequences > 1)
    cache = f"{file_size(served.cache_bytes)} of cache for {each}{served.context:,} tokens"
    needs = f"{file_size(served.weight_bytes)} of weights, {cache}"
    if not served.card:
        return f"{needs}. With fit.card or device=CARD, this also tells the longest context that fits."
    where = f"each of {served.cards} x {served.card}" if served.cards > 1 else f"one {served.card}"
    fits = (
        f"The longest context that fits is {served.longest_context:,}" if served.longest_context else "It does not fit"
    )
    return f"on {where}, {needs}, and {file_size(served.allowance_bytes)} for the engine. {fits}."


def print_plan(plan: Plan) -> None:
    say(plan.model, f"on {plan.device}, with the {plan.kernels} kernels")
    if plan.settings:
        say("Settings:", shlex.join(plan.settings))
    say(
        "Size:",
        f"{file_size(plan.source_bytes)} becomes {file_size(plan.output_bytes)}; {file_size(plan.disk_bytes)} of disk",
    )
    say(
        "Memory, estimated:",
        f"{file_size(plan.ram_bytes)} of RAM" + (f", {file_size(plan.gpu_bytes)} on the GPU" * bool(plan.gpu_bytes)),
    )
    say("Served, estimated:", _describe_served(plan.served))
    transfers = f", {file_size(plan.transfer_bytes)} from and to the GPU" if plan.transfer_bytes else ""
    say("Traffic, estimated:", f"{file_size(plan.disk_traffic_bytes)} from and to the disk{transfers}")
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
    _table(HEADINGS, table_rows(comparison))
    for warning in comparison.warnings:
        say("warn data:", warning, "yellow")
    say("Against", f"{comparison.source}, on {comparison.tokens:,} tokens of {comparison.text}. ± is a 95% interval.")
    say("Result:", conclusion(comparison))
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
    say("Result:", tally(night.records))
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
