"""The gate from end to end: audit, engine rules, matrix, verdict."""

import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from quantgate.checkpoint.files import hash_files, judged_files
from quantgate.checkpoint.locate import Location
from quantgate.core.device import default_device, describe, gpu_peak, release_memory, reset_gpu_peak
from quantgate.core.errors import BadInput, DamagedCheckpoint, RunFailed
from quantgate.engines import rules
from quantgate.engines.versions import ENGINE_TITLES
from quantgate.kernels import ops
from quantgate.model.architecture import Architecture
from quantgate.model.inventory import UNUSED
from quantgate.model.sharding import require_splittable
from quantgate.model.stored import StoredModel, open_source
from quantgate.model.tokenizer import Tokenizer
from quantgate.report.schema import Finding, Report, installed_versions
from quantgate.validate.matrix import PROMPT_KINDS, Matrix
from quantgate.validate.probes import Probe, built_in_probes
from quantgate.validate.run.cells import RunContext
from quantgate.validate.run.references import References
from quantgate.validate.server.launch import check_servers, launch_command
from quantgate.validate.settings import SERVING_DTYPES, GateSettings
from quantgate.validate.static import source_diff
from quantgate.validate.static.files import DAMAGE, audit_metadata, audit_tensors, damage
from quantgate.validate.static.weights import WeightComparison
from quantgate.validate.user_probes import user_probes

MAX_ALIKE = 5


class Judgement(NamedTuple):
    report: Report
    # What the fp32 pass saw, for a repair to plan from. None if the checkpoint could not be run.
    references: References | None


def new_report() -> Report:
    device = default_device()
    report = Report(versions=installed_versions(), device=describe(device), kernels=ops.backend(device))
    if reason := ops.fallback(device):
        report.note_fallback(str(device), reason)
    return report


@torch.no_grad()
@ops.fp32_precision("ieee")
def run_gate(
    checkpoint: Location, source_folder: Path | None, settings: GateSettings, context: RunContext, reach: float = 0
) -> Judgement:
    """Judge the files of `checkpoint`, and change none. An error means that there is no verdict.

    Kernels' sums are worked out wherever they leave less headroom than `reach`, or than the gate asks.
    """
    if settings.max_kl is not None and source_folder is None:
        raise BadInput("validate.max_kl needs validate.source, the model to measure the KL from.")
    check_servers(settings)
    folder = checkpoint.folder
    started, report, device = time.monotonic(), new_report(), default_device()
    reset_gpu_peak(device)
    source = _open_source(source_folder) if source_folder else None
    before = _file_states(folder)
    with context.progress.stage("Auditing the files", 1):
        report.files = hash_files(folder)
        try:
            matrix = _audit(folder, source, settings, device, context, report)
        except DamagedCheckpoint as error:
            report.findings.append(damage(error))
            matrix = None
    release_memory()
    report.seconds["audit"] = time.monotonic() - started
    references = matrix.run(checkpoint.name, reach) if matrix else None
    if matrix:
        _list_unchecked(matrix)
    else:
        report.leave_unchecked("everything that needs the model to run", "the files are damaged")
    if _file_states(folder) != before:
        raise RunFailed(f"Files in {folder} changed while they were being judged, so there is no verdict.")
    ran = {(cell.dtype, cell.tp, cell.prompts) for cell in report.cells if not cell.server}
    complete = all((dtype, tp, kind) in ran for dtype in settings.dtypes for tp in settings.tp for kind in PROMPT_KINDS)
    passed = complete and all(cell.passed for cell in report.cells) and not report.rejections
    report.verdict = "accepted" if passed else "rejected"
    report.seconds["gate"] = time.monotonic() - started
    report.note_gpu_peak(gpu_peak(device))
    return Judgement(report, references)


def _open_source(folder: Path) -> tuple[StoredModel, Tokenizer]:
    try:
        return open_source(folder), Tokenizer(folder)
    except DamagedCheckpoint as error:
        # Not the checkpoint's fault, so no rejection.
        raise BadInput(f"validate.source: {error}") from error


def _file_states(folder: Path) -> dict[Path, tuple[int, int]]:
    return {path: (path.stat().st_size, path.stat().st_mtime_ns) for path in judged_files(folder)}


def _audit(
    folder: Path,
    source: tuple[StoredModel, Tokenizer] | None,
    settings: GateSettings,
    device: torch.device,
    context: RunContext,
    report: Report,
) -> Matrix | None:
    """Return the matrix to run, or None if the checkpoint cannot be run."""
    model = StoredModel(folder)
    settings.settle_dtypes(model.architecture.refused_dtypes)
    require_splittable(model.architecture, max(settings.tp))
    schemes = [{**scheme.to_json(), "modules": count} for scheme, count in Counter(model.schemes.values()).items()]
    report.checkpoint = {"model_type": model.architecture.config.model_type, "schemes": schemes}
    report.findings += _abridged(audit_tensors(model, settings, device))
    if source:
        report.findings += source_diff.compare_config(model, source[0])
    if any(finding.check == DAMAGE for finding in report.findings):
        return None
    tokenizer = Tokenizer(folder)
    probes, warnings = build_probes(tokenizer, model.architecture, settings)
    report.findings += warnings
    report.findings += audit_metadata(model, tokenizer, settings)
    _apply_engine_rules(model, settings, report)
    comparable = source[0] if source and source_diff.same_structure(model, source[0]) else None
    if source:
        report.findings += source_diff.compare_tokenizers(tokenizer, source[1], model.architecture.context)
    if comparable:
        weights = WeightComparison(model, comparable, device)
        report.findings += [
            *_abridged(weights.findings),
            *source_diff.compare_epsilon(model, comparable, weights.residual_factor),
        ]
        report.modules = weights.table()
    return Matrix(
        model=model,
        source=comparable,
        tokenizer=tokenizer,
        probes=probes,
        settings=settings,
        device=device,
        context=context,
        report=report,
    )


def build_probes(
    tokenizer: Tokenizer, model: Architecture, settings: GateSettings
) -> tuple[list[Probe], list[Finding]]:
    """Ours and the user's, with warnings of what their files hold besides."""
    probes = built_in_probes(tokenizer, model.context, settings)
    probes = [probe for probe in probes if model.analysis.takes_padding or not probe.padding]
    theirs, warnings = user_probes(tokenizer, model, settings)
    for probe in probes + theirs:
        if max(probe.tokens) >= model.vocabulary:
            raise DamagedCheckpoint(
                f"The tokenizer turns {probe.name!r} into token {max(probe.tokens)}, "
                f"but the embedding has only {model.vocabulary} rows."
            )
    return probes + theirs, warnings


def _abridged(findings: Iterable[Finding]) -> list[Finding]:
    """One mistake in a config can fault every module. Keep the first few of each kind, and count the rest."""
    kinds: dict[tuple[str, str, str | None], list[Finding]] = {}
    for finding in findings:
        kinds.setdefault((finding.check, finding.severity, finding.advice), []).append(finding)
    kept = []
    for alike in kinds.values():
        if len(alike) > MAX_ALIKE:
            alike[0] = replace(alike[0], message=f"{alike[0].message} There are {len(alike) - 1:,} more like it.")
        kept += alike[:MAX_ALIKE]
    return kept


def _apply_engine_rules(model: StoredModel, settings: GateSettings, report: Report) -> None:
    towers = model.inventory.tower_linears()
    report.engines = rules.engine_table(model.architecture, model.schemes, settings.tp, towers)
    report.findings += [
        Finding(
            check="engine",
            severity="reject" if objection.decisive else "warn",
            message=objection.message,
            advice=f"Quantize again and {objection.cure}, or name other validate.engines."
            if objection.decisive
            else None,
            module=objection.module,
            tp=objection.tp,
        )
        for engine in settings.engines
        for objection in rules.all_objections(model.architecture, model.schemes, engine, settings.tp, towers)
    ]


def _list_unchecked(matrix: Matrix) -> None:
    settings, report, architecture = matrix.settings, matrix.report, matrix.model.architecture
    # An endpoint does not say what it is; only the command that started a server does.
    launched = launch_command(settings.serve)[:3] if settings.serve else []
    for engine in settings.engines:
        if not any(Path(word).name.partition(".")[0] == engine for word in launched):
            is_known = engine in architecture.known_engines
            why = "its load rules were applied" if is_known else "there are no load rules for this model type,"
            why += (
                " and its arithmetic emulated; validate.serve runs it"
                if is_known
                else " so only validate.serve can tell"
            )
            report.leave_unchecked(f"not run on {ENGINE_TITLES[engine]}", why)
    for part in (part for part in matrix.model.inventory.parts if part != UNUSED):
        report.leave_unchecked(part, "only text is run; these tensors were compared with any source's")
    if not architecture.family:
        why = "the model type has no entry; docs/families.md says what one adds"
        report.leave_unchecked("repair, padding, and splitting heads across ranks", why)
    if not architecture.analysis.takes_padding:
        report.leave_unchecked("left-padded prompts", "the model takes no mask for them")
    if not architecture.attentions and architecture.analysis.batching.attention == "eager":
        report.leave_unchecked("the ranges inside attention", "the model runs its own; what it gives out is checked")
    if not matrix.source:
        report.leave_unchecked("fidelity to the source model", "no comparable validate.source was given")
    if not settings.language:
        report.leave_unchecked("absolute limits on repetition and perplexity", "validate.language=false")
    for dtype in (dtype for dtype in SERVING_DTYPES if dtype not in settings.dtypes):
        refused = dtype in matrix.model.architecture.refused_dtypes
        report.leave_unchecked(dtype, "vLLM refuses this family in it" if refused else "it is not in validate.dtypes")
    if not matrix.tokenizer.has_chat_template:
        report.leave_unchecked("chat prompts", "the checkpoint has no chat template")
    longest = max(len(probe.tokens) + probe.answer_tokens for probe in matrix.probes)
    context = matrix.model.architecture.context
    if longest < context:
        report.leave_unchecked(
            f"sequences over {longest:,} tokens", f"the model takes {context:,}; see validate.lengths"
        )
    report.leave_unchecked("FP8 KV caches and RoPE extension", "the gate runs neither")
