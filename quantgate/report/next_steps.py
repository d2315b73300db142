"""Says what a run has come to, and what to type next. The terminal, the page and the model card all show this."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from quantgate.core.text import user_path
from quantgate.core.wording import figure, file_size
from quantgate.report.schema import CURABLE_CHECKS, FitRecord, Report
from quantgate.report.summary import narrowed_settings, problems

ENGINE_DTYPES = {"bf16": "bfloat16", "fp16": "float16"}
# By engine, its command, and what a revision and a longest context add to it.
COMMANDS = {
    "vllm": (
        "vllm serve {model} --dtype {dtype} --tensor-parallel-size {tp}{pin}",
        " --revision {}",
        " --max-model-len {}",
    ),
    "sglang": (
        "python -m sglang.launch_server --model-path {model} --dtype {dtype} --tp {tp}{pin}",
        " --revision {}",
        " --context-length {}",
    ),
    "transformers": ("transformers serve {model}{pin} --dtype {dtype}", "@{}", ""),
}
MOST_ADVICE = 2
NOT_QUICK = "validate.quick=false"


class Step(NamedTuple):
    text: str
    command: str | None = None


def size_line(checkpoint: Mapping[str, Any]) -> str | None:
    size, before = checkpoint.get("bytes"), checkpoint.get("source_bytes")
    if not (size and before):
        return file_size(size) if size else None
    return f"{file_size(size)}, {size / before:.0%} of the source's {file_size(before)}"


def describe_fit(fit: FitRecord) -> str:
    size, weights = sum(one["bytes"] for one in fit["modules"]), sum(one["weights"] for one in fit["modules"])
    return (
        f"{file_size(fit['bytes'])} of the {file_size(fit['budget_bytes'])} allowed, "
        f"at {8 * size / max(1, weights):.2f} bits a weight, with a predicted KL of {fit['predicted_kl']:.2g}"
    )


def quality_line(quality: Mapping[str, Any], text: str) -> str | None:
    """Sum the quality up. `text` names what it was measured on."""
    if quality.get("perplexity") is None and quality.get("kl_source") is None:
        return None
    perplexity = f"perplexity {figure(quality.get('perplexity'), ',.1f')}"
    if quality.get("kl_source") is None:
        return f"{perplexity} on {text}, with no source to compare"
    return (
        f"picks the source's next token {quality['top1_source']:.0%} of the time on {text}; KL "
        f"{quality['kl_source']:.3g}, {perplexity} against {figure(quality.get('perplexity_source'), ',.1f')}"
    )


def serving_command(
    model: str,
    revision: str | None,
    gate: Mapping[str, Any],
    engines: Sequence[Any],
    fit: Mapping[str, Any] | None = None,
) -> str | None:
    """Return the command that serves a checkpoint, for a validated engine and the least TP that works and fits."""
    dtype = next(name for dtype, name in ENGINE_DTYPES.items() if dtype in gate["dtypes"])
    cards, context = (fit["cards"], fit["context"]) if fit else (1, None)
    for row in engines:
        pattern, pin, limit = COMMANDS[row["engine"]]
        takes_tp = row["tp"] >= cards and (row["tp"] == 1 or "{tp}" in pattern)
        if row["engine"] in gate["engines"] and row["tp"] in gate["tp"] and row["loads"] == "yes" and takes_tp:
            pin = pin.format(shlex.quote(revision)) if revision else ""
            command = pattern.format(model=shlex.quote(model), dtype=dtype, tp=row["tp"], pin=pin)
            return command + (limit.format(int(context)) if context else "")
    return None


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+").lower()


def next_steps(report: Report) -> list[Step]:
    """Return what the user can do next. A report of an earlier release has no command, and gets only advice."""
    steps = [] if report.verdict != "rejected" else _advice(report)
    if not report.command:
        return steps
    name = report.command[0]

    def command(*changes: str, name: str = name) -> str:
        kept = [word for word in report.command[2:] if key_of(word) not in map(key_of, changes)]
        # Without a recipe, that is the default.
        changes = tuple(change for change in changes if name == "quantize" or change != NOT_QUICK)
        return shlex.join(["quantgate", name, report.command[1], *kept, *changes])

    if report.verdict == "accepted":
        return _serving(report)
    gate, reuse = report.recipe["validate"], ", reusing the weights" * (name == "quantize")
    whole = [NOT_QUICK] * gate["quick"] + ["validate.enabled=true"] * (not gate["enabled"])
    if report.verdict == "unvalidated":
        return [Step(f"To put it through the whole gate{reuse}", command(*whole))]
    if {finding.check for finding in report.causes} <= set(CURABLE_CHECKS) and not report.basis and name != "repair":
        fix = command(*whole, "repair.enabled=true") if name == "quantize" else command(*whole, name="repair")
        steps.append(Step("To rescale or pad it, without quantizing again", fix))
    if changes := narrowed_settings(report):
        return [
            *steps,
            Step(
                f"If you will serve it only where no fault was found, validate it for that{reuse}",
                command(*whole, *changes),
            ),
        ]
    return [*steps, Step(f"To judge it again, with any other validate.* keys{reuse}", command())]


def _advice(report: Report) -> list[Step]:
    advice = dict.fromkeys(finding.advice for finding, _ in problems(report, "reject") if finding.advice)
    return list(map(Step, advice))[:MOST_ADVICE]


def _serving(report: Report) -> list[Step]:
    checkpoint = report.checkpoint
    if report.command[0] != "validate":
        model, revision = str(user_path(report.recipe["output"]).resolve() / "checkpoint"), None
    else:
        model = checkpoint["name"] if (revision := checkpoint["commit"]) else checkpoint["folder"]
    command = serving_command(model, revision, report.recipe["validate"], report.engines, report.recipe.get("fit"))
    return [Step("To serve it", command)] if command else []
