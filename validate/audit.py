"""Runs, in order, all the checks that need only the files."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from quantgate.checkpoint.files import CONFIG, judged_files, read_json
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
from quantgate.report.schema import CheckpointRecord, EngineRow, Finding, ModuleEntry
from quantgate.validate import limits
from quantgate.validate.measure import Subject
from quantgate.validate.probes import Dimensions, Probe, built_in_probes, longest, user_probes
from quantgate.validate.run.cells import RunContext
from quantgate.validate.settings import GateSettings
from quantgate.validate.static.config_diff import CHANGED, compare_config, compare_epsilon, same_structure
from quantgate.validate.static.files import DAMAGE, audit_tensors, audit_zeros, damage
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


@dataclass
class Audit:
    """Holds what the files show before anything runs."""

    findings: list[Finding] = field(default_factory=list)
    checkpoint: CheckpointRecord = field(default_factory=CheckpointRecord)
    engines: list[EngineRow] = field(default_factory=list)
    modules: list[ModuleEntry] = field(default_factory=list)
    unchecked: list[tuple[str, str]] = field(default_factory=list)
    # None if the checkpoint cannot be run.
    subject: Subject | None = None

    @property
    def is_damaged(self) -> bool:
        return any(finding.check == DAMAGE for finding in self.findings)


def audit(checkpoint: Location, source: StoredModel | None, settings: GateSettings, context: RunContext) -> Audit:
    found = Audit()
    try:
        found.subject = _audit(found, checkpoint, source, settings, context)
    except DamagedCheckpoint as error:
        found.findings.append(damage(error))
    return found


def _audit(
    found: Audit, checkpoint: Location, source: StoredModel | None, settings: GateSettings, context: RunContext
) -> Subject | None:
    try:
        model = StoredModel(checkpoint.folder)
    except UnsupportedModel:
        # Its source is supported, so a change to the config may be the cause.
        if source:
            config = parse_config(read_json(checkpoint.folder / CONFIG))
            found.findings += compare_config(config, source.spec.config, may_be_repaired=False)
        if any(finding.severity == "reject" for finding in found.findings):
            return None
        raise
    spec, device, findings = model.spec, context.device, found.findings
    settings.settle_dtypes(spec.refused_dtypes)
    require_splittable(spec, max(settings.tp))
    schemes = [{**scheme.to_json(), "modules": count} for scheme, count in Counter(model.schemes.values()).items()]
    found.checkpoint = {"model_type": spec.config.model_type, "schemes": schemes}
    if model.kv_cache:
        found.checkpoint["kv_cache"] = model.kv_cache
    findings += _abridged(audit_tensors(model, settings, device))
    if source and source.spec.wraps(spec):
        source = text_model_of(source)
        message = "The checkpoint holds only the source's text model, so it takes no images or sound."
        findings.append(Finding(check=CHANGED, severity="warn", message=message))
    comparable = source if source and same_structure(model, source) else None
    if source:
        findings += compare_config(spec.config, source.spec.config, may_be_repaired=bool(comparable and spec.family))
    if not found.is_damaged:
        findings += _abridged(audit_scales(model, settings, device))
    if found.is_damaged:
        return None
    tokenizer = model.tokenizer
    probes, warnings = build_probes(tokenizer, spec, settings)
    findings += [*warnings, *audit_config(spec, settings)]
    findings += [
        *_audit_context(spec.context, settings),
        *audit_inheritance(tokenizer, spec, settings),
        *audit_processors(spec, checkpoint.folder, source.folder if source else None, settings),
    ]
    if (remote := checkpoint.files_on_the_hub()) is None:
        why = "the Hub could not be asked for their names"
        found.unchecked.append(("files on the Hub that were not downloaded", why))
    local = (path.relative_to(checkpoint.folder).as_posix() for path in judged_files(checkpoint.folder))
    findings += _abridged(audit_loading(model, sorted({*local, *(remote or ())}), settings))
    found.engines, objections = _ask_engines(model, settings, context.progress)
    findings += objections
    if source:
        findings += compare_tokenizers(tokenizer, source.tokenizer, spec.context, spec.vocabulary)
    predicted_error = 0.0
    if comparable:
        weights = WeightComparison(model, comparable, device)
        findings += [*_abridged(weights.findings), *compare_epsilon(model, comparable, weights.residual_factor)]
        found.modules, predicted_error = weights.table(), weights.predicted_error
    else:
        findings += _abridged(audit_zeros(model, tokenizer, device))
    return Subject(
        checkpoint=checkpoint,
        model=model.serving(longest(probes)),
        source=comparable and comparable.serving(longest(probes)),
        predicted_error=predicted_error,
        probes=probes,
        settings=settings,
        context=context,
    )


def _audit_context(context: int, settings: GateSettings) -> Iterator[Finding]:
    if context < (least := limits.LEAST_LANGUAGE_CONTEXT if settings.language else limits.LEAST_CONTEXT):
        message = f"config.json gives the model a context of {context} tokens, and the probes need {least}."
        yield Finding(check="context", message=message, advice="Check max_position_embeddings.")


def audit_inheritance(tokenizer: Tokenizer, model: ModelSpec, settings: GateSettings) -> list[Finding]:
    """Check the files that quantizing only copies, so that a source can be refused for them before any work."""
    return [
        *audit_class_name(model, settings),
        *audit_decoding(tokenizer),
        *audit_tokens(tokenizer, model),
        *audit_stopping(tokenizer, model.vocabulary, settings),
        *audit_generation(tokenizer, model.vocabulary),
    ]


def build_probes(tokenizer: Tokenizer, model: ModelSpec, settings: GateSettings) -> tuple[list[Probe], list[Finding]]:
    """Return our probes and the user's, with warnings of what the user's files hold besides."""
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


def _ask_engines(
    model: StoredModel, settings: GateSettings, progress: Progress
) -> tuple[list[EngineRow], list[Finding]]:
    with asker(settings.loader, settings.hardware, settings.engines, progress) as vllm:
        reply = vllm.ask(model, settings.tp, settings.dtypes)
    table = engine_table(Load.of(model, settings.hardware, settings.dtypes), settings.tp, reply)
    findings = [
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
        findings.append(Finding(check="loader", severity="warn", message=message))
    return [row.to_json() for row in table], findings
