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

from quantgate.commands.results import Night, Plan, Push, Result
from quantgate.commands.run_folder import RunFolder
from quantgate.compare.result import HEADINGS, Comparison, conclusion, table_rows
from quantgate.core.cards import ENGINE_TITLES
from quantgate.core.text import printable, write_out
from quantgate.core.wording import describe_site, figure, rough_duration
from quantgate.nightly.history import columns, report_figures
from quantgate.nightly.pages import explanation
from quantgate.report.schema import CURABLE_CHECKS, PROVED, Cell, Report
from quantgate.report.summary import narrowed_settings, problems, tightest_range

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


def print_verdict(result: Result, arguments: list[str]) -> None:
    report = result.report
    show()
    say(result.verdict.upper(), str(result.weights), f"bold {COLOURS[result.verdict]}")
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
    if report.quality.get("kl_source") is not None:
        quality = report.quality
        say(
            f"On {quality['text']}:",
            f"KL {quality['kl_source']:.3g} from the source, top-1 {quality['top1_source']:.0%}",
        )
    for row in report.tasks:
        source = row["source_score"] is not None and f", the source's {row['source_score']:.3f}"
        say(f"{row['task']}:", f"{row['metric']} {row['score']:.3f}{source or ''}, on {row['documents']:,} documents")
    for label, places in _where_it_loads(report).items():
        say(label, "; ".join(places))
    say("Unchecked:", "; ".join(entry["what"] for entry in report.unchecked))
    say("Report:", str(result.folder / "report" / "report.html"))
    for step, command in _next_steps(result, arguments):
        say("Next:", step)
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
    places: dict[str, list[str]] = {}
    for (label, engine, basis), numbers in tps.items():
        places.setdefault(label, []).append(f"{engine} at TP={','.join(numbers)}{BASES[basis]}")
    return places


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


def _next_steps(result: Result, arguments: list[str]) -> list[tuple[str, str | None]]:
    """Return what the user can do next, each step with any command to type."""

    is_candidate = RunFolder(result.folder).is_candidate

    def command(changes: list[str]) -> str:
        replaced = {change.partition("=")[0] for change in changes}
        # A candidate is reused with overwrite=true, and needs it to replace the accepted weights.
        replaced |= set() if is_candidate else {"overwrite"}
        kept = [word for word in arguments[2:] if word.partition("=")[0].lstrip("+").lower() not in replaced]
        return shlex.join(["quantgate", *arguments[:2], *kept, *changes])

    reuse = ", reusing the weights" if arguments[0] == "quantize" else ""
    if result.verdict == "unvalidated":
        return [(f"to put it through the gate{reuse}:", command(["validate.enabled=true"]))]
    if result.accepted:
        return []
    advice = dict.fromkeys(finding.advice for finding, _ in problems(result.report, "reject") if finding.advice)
    steps: list[tuple[str, str | None]] = [(step, None) for step in list(advice)[:2]]
    checks = {finding.check for finding in result.report.causes}
    if checks <= set(CURABLE_CHECKS) and not result.report.basis and arguments[0] != "repair":
        in_recipe = command(["repair.enabled=true"])
        fix = in_recipe if arguments[0] == "quantize" else command([]).replace("validate", "repair", 1)
        steps.append(("to rescale or pad it, without quantizing again:", fix))
    if changes := narrowed_settings(result.report):
        return [*steps, (f"if you will serve it only where it passed, validate it for that{reuse}:", command(changes))]
    return [*steps, (f"to judge it again with other validate.* keys{reuse}:", command([]))]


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
