"""Gives a verdict from a server's answers alone, for a checkpoint that quantgate cannot run."""

import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from quantgate.checkpoint.files import CONFIG, hash_files, read_json
from quantgate.checkpoint.locate import Location
from quantgate.core.errors import BadInput, DamagedCheckpoint, Unsupported
from quantgate.model.storage.stored import StoredModel
from quantgate.model.storage.tokenizer import Tokenizer
from quantgate.report.schema import Finding, Report
from quantgate.validate.checks.collapse import collapse_by_itself, symptom_of
from quantgate.validate.gate import new_report
from quantgate.validate.judge import PROMPT_KINDS, add_cells, judged_cell
from quantgate.validate.probe_text import BRIEF_CHATS
from quantgate.validate.probes import Dimensions, built_in_probes, user_probes
from quantgate.validate.run.cells import RunContext
from quantgate.validate.server import checks
from quantgate.validate.server.client import MODES, Reply
from quantgate.validate.server.sessions import Servers
from quantgate.validate.settings import GateSettings
from quantgate.validate.tasks.recovery import score_on_server, task_table

# For a config that does not state one.
ASSUMED_CONTEXT = 4096
# A model that reasons first needs so many to end even a brief chat.
TOKENS_TO_STOP = 1024
NEED_A_REFERENCE = (
    "max_kl",
    "max_perplexity",
    "text",
    "require_proof",
    "min_headroom",
    "min_recovery",
    "source_endpoint",
)


def is_unsupported(folder: Path) -> bool:
    try:
        list(StoredModel(folder).defects())
    except (Unsupported, DamagedCheckpoint) as error:
        return isinstance(error, Unsupported)
    return False


def judge_server_alone(checkpoint: Location, settings: GateSettings, context: RunContext, reason: str) -> Report:
    """Judge a server by itself. `reason` says why quantgate cannot run the checkpoint."""
    if asked := [key for key in NEED_A_REFERENCE if getattr(settings, key) != getattr(GateSettings(), key)]:
        raise BadInput(f"{reason} A server can be judged by itself, but not against validate.{asked[0]}.")
    started, report, tokenizer = time.monotonic(), new_report(context.device), Tokenizer(checkpoint.folder)
    report.files, dimensions = hash_files(checkpoint.folder), _dimensions(checkpoint.folder, tokenizer)
    report.basis = f"Only the server's answers were judged, for collapse, NaN and stopping. {reason}"
    settings.settle_dtypes(())
    probes = [
        replace(probe, answer_tokens=min(TOKENS_TO_STOP, dimensions.context - len(probe.tokens)))
        if probe.name in BRIEF_CHATS
        else probe
        for probe in built_in_probes(tokenizer, dimensions.context, settings)
    ]
    theirs, warnings = user_probes(tokenizer, dimensions, settings)
    report.findings += warnings
    servers = Servers(checkpoint, dimensions.context, settings, context)
    for session in servers.sessions(probes + theirs, [], lambda tp: None):
        if not (session.ending or any(reply.logprobs for reply in session.replies)):
            report.leave_unchecked(
                f"the logprobs of {session.server}", "it sends none, so a NaN shows only as collapse"
            )
        for kind in PROMPT_KINDS:
            replies = [reply for reply in session.replies if reply.probe.kind == kind]
            found = [
                checks.asked(mode, finding)
                for mode in MODES
                for finding in _faults(
                    [reply for reply in replies if reply.mode == mode], tokenizer, dimensions, settings
                )
            ]
            found = checks.first_of_each_check([*filter(None, [session.ending]), *found])
            answers = dict.fromkeys((reply.probe, reply.text, reply.is_finite) for reply in replies)
            add_cells(report, [judged_cell(session.cell(kind, {}), found, answers, tokenizer)])
    if settings.tasks and not report.rejections:
        scores, died = score_on_server(servers, tokenizer)
        report.tasks, report.findings = task_table(scores, "server", settings, tokenizer), report.findings + died
    servers.add_to(report)
    report.leave_unchecked("the files, fp16's headroom, fidelity, and that the server has these weights", reason)
    passed = report.cells and all(cell.passed for cell in report.cells) and not report.rejections
    report.verdict, report.seconds["gate"] = "accepted" if passed else "rejected", time.monotonic() - started
    return report


def _dimensions(folder: Path, tokenizer: Tokenizer) -> Dimensions:
    config = read_json(folder / CONFIG)
    config |= config["text_config"] if isinstance(config.get("text_config"), dict) else {}
    stated = config.get("max_position_embeddings")
    return Dimensions(stated if type(stated) is int and stated > 0 else ASSUMED_CONTEXT, len(tokenizer.backend))


def _faults(replies: list[Reply], tokenizer: Tokenizer, model: Dimensions, settings: GateSettings) -> Iterator[Finding]:
    symptoms = []
    for reply in replies:
        yield from checks.reply_faults(reply)
        if checks.is_judged(reply):
            yield from checks.invisible_answer(reply, len(answer := reply.answer(tokenizer, model.vocabulary)))
            symptoms.append((reply.probe, symptom_of(answer, tokenizer)))
    if not settings.language:
        return
    yield from collapse_by_itself(symptoms, tokenizer)
    brief = [reply for reply in replies if reply.probe.name in BRIEF_CHATS and checks.is_judged(reply)]
    if brief and tokenizer.ends_turns and all(reply.finish_reason == "length" for reply in brief):
        message = f"None of {len(brief)} brief chats ends within {brief[0].probe.answer_tokens:,} tokens."
        yield Finding(check="stopping", message=message, probe=brief[0].probe.name)
