"""All that is judged before anything runs, in order."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

from quantgate.checkpoint.files import CONFIG, read_json
from quantgate.checkpoint.locate import Location
from quantgate.core.errors import DamagedCheckpoint, UnsupportedModel
from quantgate.core.progress import Progress
from quantgate.engines.loader.asking import asker
from quantgate.engines.rules import Load
from quantgate.engines.table import engine_table
from quantgate.model.storage.source import text_model_of
from quantgate.model.storage.stored import StoredModel
from quantgate.model.storage.tokenizer import Tokenizer
from quantgate.model.structure.config import parse_config
from quantgate.model.structure.sharding import require_splittable
from quantgate.model.structure.spec import ModelSpec
from quantgate.report.schema import Finding, Report
from quantgate.validate import limits
from quantgate.validate.matrix import Matrix
from quantgate.validate.probes import Dimensions, Probe, built_in_probes, longest, user_probes
from quantgate.validate.run.cells import RunContext
from quantgate.validate.settings import GateSettings
from quantgate.validate.static.config_diff import CHANGED, compare_config, compare_epsilon, same_structure
from quantgate.validate.static.files import DAMAGE, audit_tensors, audit_zeros
from quantgate.validate.static.metadata import (
    audit_class_name,
    audit_config,
    audit_generation,
    audit_loading,
    audit_processors,
    audit_stopping,
    audit_tokens,
)
from quantgate.validate.static.scales import audit_scales
from quantgate.validate.static.text import audit_decoding, compare_tokenizers
from quantgate.validate.static.weights import WeightComparison

MAX_ALIKE = 5


def audit(
    checkpoint: Location,
    source: tuple[StoredModel, Tokenizer] | None,
    settings: GateSettings,
    context: RunContext,
    report: Report,
) -> Matrix | None:
    """Return the matrix to run, or None if the checkpoint cannot be run."""
    try:
        model = StoredModel(checkpoint.folder)
    except UnsupportedModel:
        # Its source is supported, so a change to the config may be the cause.
        if source:
            config = parse_config(read_json(checkpoint.folder / CONFIG))
            report.findings += compare_config(config, source[0].spec.config, may_be_repaired=False)
        if report.rejections:
            return None
        raise
    spec, device = model.spec, context.device
    settings.settle_dtypes(spec.refused_dtypes)
    require_splittable(spec, max(settings.tp))
    schemes = [{**scheme.to_json(), "modules": count} for scheme, count in Counter(model.schemes.values()).items()]
    report.checkpoint = {"model_type": spec.config.model_type, "schemes": schemes}
    report.checkpoint |= {"kv_cache": model.kv_cache} if model.kv_cache else {}
    report.findings += _abridged(audit_tensors(model, settings, device))
    if source and source[0].spec.wraps(spec):
        source = text_model_of(source[0]), source[1]
        message = "The checkpoint holds only the source's text model, so it takes no images or sound."
        report.findings.append(Finding(check=CHANGED, severity="warn", message=message))
    comparable = source[0] if source and same_structure(model, source[0]) else None
    if source:
        may_be_repaired = bool(comparable and spec.family)
        report.findings += compare_config(spec.config, source[0].spec.config, may_be_repaired)
    if not any(finding.check == DAMAGE for finding in report.findings):
        report.findings += _abridged(audit_scales(model, settings, device))
    if any(finding.check == DAMAGE for finding in report.findings):
        return None
    tokenizer = Tokenizer(checkpoint.folder)
    probes, warnings = build_probes(tokenizer, spec, settings)
    report.findings += [*warnings, *audit_config(spec, settings)]
    report.findings += [
        *_audit_context(spec.context, settings),
        *audit_inheritance(tokenizer, spec, settings),
        *audit_processors(spec, checkpoint.folder, source and source[0].folder, settings),
    ]
    if (remote := checkpoint.files_on_the_hub()) is None:
        report.leave_unchecked(
            "files on the Hub that were not downloaded", "the Hub could not be asked for their names"
        )
    report.findings += _abridged(audit_loading(model, sorted({*report.files, *(remote or ())}), settings))
    _ask_engines(model, settings, context.progress, report)
    if source:
        report.findings += compare_tokenizers(tokenizer, source[1], spec.context, spec.vocabulary)
    predicted_error = 0.0
    if comparable:
        weights = WeightComparison(model, comparable, device)
        report.findings += [*_abridged(weights.findings), *compare_epsilon(model, comparable, weights.residual_factor)]
        report.modules, predicted_error = weights.table(), weights.predicted_error
    else:
        report.findings += _abridged(audit_zeros(model, tokenizer, device))
    return Matrix(
        checkpoint=checkpoint,
        model=model.serving(longest(probes)),
        source=comparable and comparable.serving(longest(probes)),
        predicted_error=predicted_error,
        tokenizer=tokenizer,
        probes=probes,
        settings=settings,
        context=context,
        report=report,
    )


def _audit_context(context: int, settings: GateSettings) -> Iterator[Finding]:
    if context < (least := limits.LEAST_LANGUAGE_CONTEXT if settings.language else limits.LEAST_CONTEXT):
        message = f"config.json gives the model a context of {context} tokens, and the probes need {least}."
        yield Finding(check="context", message=message, advice="Check max_position_embeddings.")


def audit_inheritance(tokenizer: Tokenizer, model: ModelSpec, settings: GateSettings) -> list[Finding]:
    """Of files that quantizing only copies, so that a source can be refused for them before any work."""
    return [
        *audit_class_name(model, settings),
        *audit_decoding(tokenizer),
        *audit_tokens(tokenizer, model),
        *audit_stopping(tokenizer, model.vocabulary, settings),
        *audit_generation(tokenizer, model.vocabulary),
    ]


def build_probes(tokenizer: Tokenizer, model: ModelSpec, settings: GateSettings) -> tuple[list[Probe], list[Finding]]:
    """Ours and the user's, with warnings of what their files hold besides."""
    probes = built_in_probes(tokenizer, model.context, settings)
    probes = [probe for probe in probes if model.takes_padding or not probe.padding]
    theirs, warnings = user_probes(tokenizer, Dimensions(model.context, model.vocabulary), settings)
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


def _ask_engines(model: StoredModel, settings: GateSettings, progress: Progress, report: Report) -> None:
    with asker(settings.loader, settings.hardware, settings.engines, progress) as vllm:
        reply = vllm.ask(model, settings.tp, settings.dtypes)
    table = engine_table(Load.of(model, settings.hardware, settings.dtypes), settings.tp, reply)
    report.engines = [row.to_json() for row in table]
    report.findings += [
        Finding(
            check="engine",
            severity="reject" if objection.decisive else "warn",
            message=row.message(objection),
            advice=objection.advice if objection.decisive else None,
            module=objection.module,
            dtype=objection.dtype,
            tp=row.tp,
        )
        for row in table
        for objection in row.objections
        if row.engine in settings.engines
    ]
    if reply.is_broken:
        message = f"What is said of vLLM rests on quantgate's own rules, since {reply.silence}."
        report.findings.append(Finding(check="loader", severity="warn", message=message))
