"""Runs all the checks that need only the files."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

from quantgate.checkpoint.files import CONFIG, judged_files, read_json
from quantgate.checkpoint.locate import Location
from quantgate.core.errors import DamagedCheckpoint, UnsupportedModel
from quantgate.core.progress import Progress
from quantgate.engines.loader.asking import asker
from quantgate.engines.rules import Load
from quantgate.engines.serving import refused_dtypes
from quantgate.engines.table import engine_table
from quantgate.model.storage.source import text_model_of
from quantgate.model.storage.stored import StoredModel
from quantgate.model.storage.tokenizer import Tokenizer
from quantgate.model.structure.config import parse_config
from quantgate.model.structure.sharding import require_splittable
from quantgate.model.structure.spec import ModelSpec
from quantgate.report.schema import EngineRow, Finding, Report
from quantgate.validate import limits
from quantgate.validate.measure import Subject
from quantgate.validate.probes import Dimensions, Probe, built_in_probes, longest, user_probes
from quantgate.validate.run.cells import RunContext
from quantgate.validate.settings import GateSettings
from quantgate.validate.static.config_diff import CHANGED, compare_config, compare_epsilon, same_structure
from quantgate.validate.static.files import DAMAGE, audit_headers, audit_tensors, audit_zeros, damage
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


class Audit:
    """Checks the files in three steps, the cheapest first. Each returns its findings, and raises none."""

    def __init__(
        self,
        checkpoint: Location,
        source: StoredModel | None,
        settings: GateSettings,
        context: RunContext,
        report: Report,
    ) -> None:
        self._checkpoint, self._source, self._settings = checkpoint, source, settings
        self._context, self._report = context, report
        # None before the first step, and if the checkpoint cannot be run.
        self.subject: Subject | None = None

    def headers(self) -> list[Finding]:
        """Check the config, the tokenizer, the tensors' names and shapes, and what engines make of those."""
        return self._collected(self._headers())

    def values(self) -> list[Finding]:
        """Check the numbers in the tensors by themselves."""
        return self._collected(self._values(self.subject)) if self.subject else []

    def weights(self) -> list[Finding]:
        """Compare the weights with the source's, or else look for parts that were never written."""
        return self._collected(self._weights(self.subject)) if self.subject else []

    def _collected(self, step: Iterator[Finding]) -> list[Finding]:
        findings: list[Finding] = []
        try:
            findings += step
        except DamagedCheckpoint as error:
            findings.append(damage(error))
        if any(finding.check == DAMAGE for finding in findings):
            self.subject = None
        return findings

    def _headers(self) -> Iterator[Finding]:
        folder, source, settings = self._checkpoint.folder, self._source, self._settings
        try:
            model = StoredModel(folder)
        except UnsupportedModel:
            # Its source is supported, so a change to the config may be the cause.
            config = source and parse_config(read_json(folder / CONFIG))
            changes = list(compare_config(config, source.spec.config, may_be_repaired=False)) if source else []
            if not any(finding.severity == "reject" for finding in changes):
                raise
            yield from changes
            return
        spec = model.spec
        settings.settle_dtypes(refused_dtypes(spec, model.schemes.values()))
        require_splittable(spec, max(settings.tp))
        self._describe(model)
        yield from (defects := _abridged(audit_headers(model)))
        if source and source.spec.wraps(spec):
            source = text_model_of(source)
            message = "The checkpoint holds only the source's text model, so it takes no images or sound."
            yield Finding(check=CHANGED, severity="warn", message=message)
        comparable = source if source and same_structure(model, source) else None
        if source:
            yield from compare_config(spec.config, source.spec.config, may_be_repaired=bool(comparable and spec.family))
        if any(finding.check == DAMAGE for finding in defects):
            return
        probes, warnings = build_probes(model.tokenizer, spec, settings)
        yield from warnings
        yield from self._side_files(model, source)
        self._report.engines, objections = _ask_engines(model, settings, self._context.progress)
        yield from objections
        if source:
            yield from compare_tokenizers(model.tokenizer, source.tokenizer, spec.context, spec.vocabulary)
        self.subject = Subject(
            checkpoint=self._checkpoint,
            model=model.serving(longest(probes)),
            source=comparable and comparable.serving(longest(probes)),
            probes=probes,
            settings=settings,
            context=self._context,
        )

    def _describe(self, model: StoredModel) -> None:
        schemes = [{**scheme.to_json(), "modules": count} for scheme, count in Counter(model.schemes.values()).items()]
        record = self._report.checkpoint
        record.update({"model_type": model.spec.config.model_type, "schemes": schemes, "bytes": model.tensors.nbytes})
        if self._source:
            record["source_bytes"] = self._source.tensors.nbytes
        if model.kv_cache:
            record["kv_cache"] = model.kv_cache

    def _side_files(self, model: StoredModel, source: StoredModel | None) -> Iterator[Finding]:
        spec, folder, settings = model.spec, model.folder, self._settings
        yield from audit_config(spec, settings)
        yield from _audit_context(spec.context, settings)
        yield from audit_inheritance(model.tokenizer, spec, settings)
        yield from audit_processors(spec, folder, source.folder if source else None, settings)
        if (remote := self._checkpoint.files_on_the_hub()) is None:
            why = "the Hub could not be asked for their names"
            self._report.leave_unchecked("files on the Hub that were not downloaded", why)
        local = (path.relative_to(folder).as_posix() for path in judged_files(folder))
        yield from _abridged(audit_loading(model, sorted({*local, *(remote or ())}), settings))

    def _values(self, subject: Subject) -> Iterator[Finding]:
        model, device = subject.model, self._context.device
        yield from (findings := _abridged(audit_tensors(model, self._settings, device)))
        if not any(finding.check == DAMAGE for finding in findings):
            yield from _abridged(audit_scales(model, self._settings, device))

    def _weights(self, subject: Subject) -> Iterator[Finding]:
        model, source, device = subject.model, subject.source, self._context.device
        if not source:
            yield from _abridged(audit_zeros(model, subject.tokenizer, device))
            return
        weights = WeightComparison(model, source, device)
        yield from _abridged(weights.findings)
        yield from compare_epsilon(model, source, weights.residual_factor)
        self._report.modules, self.subject = weights.table(), replace(subject, predicted_error=weights.predicted_error)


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
