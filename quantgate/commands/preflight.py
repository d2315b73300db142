"""Refuses what cannot work, and settles a format that the named engines load, before any weight is downloaded."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from quantgate.calibrate.settings import SELF
from quantgate.checkpoint.scheme import PER_CHANNEL, Scheme
from quantgate.config.schema import Recipe
from quantgate.core.errors import BadInput
from quantgate.core.progress import Progress
from quantgate.engines.loader.asking import Asker, LoaderReply, asker
from quantgate.engines.rules import Load, Objection
from quantgate.engines.serving import refused_dtypes, unsplit_mamba_inputs
from quantgate.engines.table import TableRow, engine_rows, engine_table
from quantgate.engines.vllm_reading import unpackable
from quantgate.model.run.gradients import require_gradients
from quantgate.model.storage.planned import planned_model
from quantgate.model.storage.tokenizer import Tokenizer
from quantgate.model.structure.config import stated_dtype, with_text_settings
from quantgate.model.structure.sharding import require_splittable
from quantgate.model.structure.spec import ModelSpec
from quantgate.publish.push_checks import engine_objection
from quantgate.quantize.plan import SchemePlan, plan_schemes
from quantgate.quantize.settings import COMPRESSED, GROUP_SIZES, GROUPED_SCHEME
from quantgate.repair.mending import as_written, mend_config, portable
from quantgate.repair.padding import Sizes, padded_sizes
from quantgate.report.schema import Finding
from quantgate.validate.audit import audit_inheritance, build_probes
from quantgate.validate.settings import GateSettings
from quantgate.validate.tasks.recovery import check_tasks

# Of the blocks' weights. To leave more in 16 bits is for the user to decide.
MOST_LEFT_SHARE = 0.25


def check_recipe(recipe: Recipe, spec: ModelSpec) -> None:
    if recipe.calibrates and recipe.calibration.length > spec.context:
        raise BadInput(
            f"calibration.length={recipe.calibration.length} is more than the model takes. Nearest: {spec.context}."
        )
    if recipe.calibrates and recipe.calibration.data == SELF:
        recipe.calibration.refuse_column("calibration.data is `self`, the model's own text")
    if recipe.gradient_tokens(spec.hidden_size):
        require_gradients(spec)
    if recipe.fit.context and recipe.fit.context > spec.context:
        raise BadInput(f"fit.context={recipe.fit.context} is more than the model takes. Nearest: {spec.context}.")
    if recipe.kv_cache and not spec.caches_keys_and_values:
        raise BadInput(f"kv_cache=fp8 is not supported in {spec.config.model_type}'s kind of attention.")
    recipe.validate.settle_dtypes(refused_dtypes(spec, plan_schemes(recipe, spec).schemes.values()))


def check_gate_inputs(gate: GateSettings, spec: ModelSpec, tokenizer: Tokenizer) -> None:
    """Read the user's tasks, prompts and text now, so that a mistake in them does not surface hours later."""
    check_tasks(gate)
    build_probes(tokenizer, spec, gate)
    with as_written(tokenizer, spec) as written:
        refuse_inherited(audit_inheritance(written, ModelSpec(mend_config(spec).config), gate))


def refuse_inherited(findings: Iterable[Finding]) -> None:
    for finding in (finding for finding in findings if finding.severity == "reject"):
        message = f"The gate would reject any checkpoint of this model. {finding.message} {finding.advice or ''}"
        raise BadInput(message.strip())


@dataclass(frozen=True, kw_only=True)
class Outlook:
    """Holds what the engines will make of the checkpoint in one format."""

    plan: SchemePlan
    # The sizes to pad the model to before solving.
    padding: Sizes
    load: Load
    reply: LoaderReply
    # Those of the named engines.
    rows: list[TableRow]
    # Why an engine loads no checkpoint of this model, whatever the recipe.
    refusal: str | None

    @property
    def doubts(self) -> int:
        return sum(not objection.is_inherited for row in self.rows for objection in row.objections)


def settle_format(
    recipe: Recipe, source: ModelSpec, folder: Path, progress: Progress, earlier: str | None = None
) -> Outlook:
    """Set the recipe's format and any group size that it leaves open. Refuse it if nothing will load.

    `earlier` is the format of weights that a run has already made, which are kept if they load.
    """
    usual, format, skipped, refusals = recipe.group_size, recipe.format, list(recipe.modules.skip), {}
    for size in _group_sizes(recipe, source):
        recipe.group_size, recipe.format, recipe.modules.skip = size, format, list(skipped)
        try:
            outlook = _settle_format(recipe, source, folder, progress, earlier)
        except BadInput as refusal:
            refusals[size] = refusal
            continue
        if size != usual and not (recipe.is_chosen or recipe.fit):
            progress.note(f"Taking group_size={size}, since {usual} does not suit this model.")
        return outlook
    raise next((refusals[size] for size in refusals if _divides(size, source)), refusals[usual])


def _divides(size: int, spec: ModelSpec) -> bool:
    return size == PER_CHANNEL or all(linear.inputs % size == 0 for _, linear in spec.quantizable_linears())


def _group_sizes(recipe: Recipe, spec: ModelSpec) -> list[int]:
    """Return the sizes to try. Groups of 16 have few kernels, and no groups cost quality, so both come last."""
    if recipe.scheme not in (None, GROUPED_SCHEME) or "group_size" in recipe.given:
        return [recipe.group_size]
    smaller = [size for size in (128, 64, 32) if size <= recipe.group_size and _divides(size, spec)]
    last_resorts = [size for size in (16, PER_CHANNEL) if _divides(size, spec)]
    return list(dict.fromkeys([recipe.group_size, *(smaller or last_resorts)]))


def _settle_format(recipe: Recipe, source: ModelSpec, folder: Path, progress: Progress, earlier: str | None) -> Outlook:
    """Set the format, and skip what vLLM reads only in 16 bits."""
    gate, usual, formats = recipe.validate, recipe.format, list(recipe.formats)
    if "vllm" in gate.engines and _skip_unpackable(recipe, source, progress):
        # transformers reads no exceptions from a GPTQ config.
        formats.sort(key=lambda format: format != COMPRESSED)
    formats.sort(key=lambda format: format != earlier)
    outlooks, refusals = [], {}
    with asker(gate.loader, gate.hardware, gate.engines, progress) as vllm:
        for format in formats:
            recipe.format = format
            try:
                outlooks.append(outlook := _outlook(recipe, source, folder, vllm))
            except BadInput as refusal:
                refusals[format] = refusal
                continue
            if not outlook.doubts or format == earlier:
                break
    if not outlooks:
        # Where the format that holds the most fails, the cause lies deeper than the format.
        cause = refusals.get(COMPRESSED, refusals[formats[0]])
        raise BadInput(f"{cause}{' No other format helps.' * (len(formats) > 1)}") from cause
    best = min(outlooks, key=lambda outlook: outlook.doubts)
    recipe.format = best.plan.main.format
    if recipe.format not in (usual, earlier):
        why = f" {refusals[usual]}".partition(" Either ")[0] if usual in refusals else ""
        progress.note(f"Writing format={recipe.format} in place of {usual}.{why}")
    if recipe.push.repo and not gate.serve:
        table = [row.to_json() for row in whole_table(recipe, best)]
        if objection := engine_objection(table):
            raise BadInput(f"Nothing can be pushed to {recipe.push.repo}, since {objection}.")
    return best


def whole_table(recipe: Recipe, outlook: Outlook) -> list[TableRow]:
    return engine_table(outlook.load, recipe.repair.padded_tps(validated_tps(recipe)), outlook.reply)


def validated_tps(recipe: Recipe) -> list[int]:
    return recipe.validate.tp if recipe.validate.enabled else sorted({1, recipe.fit.cards})


def _skip_unpackable(recipe: Recipe, source: ModelSpec, progress: Progress) -> bool:
    """Leave in 16 bits the few linears that vLLM reads in no format which the recipe may take."""
    linears, refused, tps = dict(source.linears()), [], recipe.repair.padded_tps(validated_tps(recipe))
    for format in recipe.formats:
        recipe.format = format
        schemes = plan_schemes(recipe, source).schemes
        refused.append({*unpackable(source, schemes), *unsplit_mamba_inputs(source, schemes, max(tps))})
    left = [linear for name, linear in linears.items() if all(name in names for names in refused)]
    if not 0 < sum(linear.inputs * linear.outputs for linear in left) <= MOST_LEFT_SHARE * source.weight_count:
        return False
    recipe.modules.skip += (names := list(dict.fromkeys(linear.name for linear in left)))
    progress.note(f"Leaving {', '.join(names)} in 16 bits, since vLLM would not load them in this scheme.")
    return True


def _outlook(recipe: Recipe, source: ModelSpec, folder: Path, vllm: Asker) -> Outlook:
    """Raise if an engine would not load the checkpoint in the recipe's present format."""
    gate, repair = recipe.validate, recipe.repair
    served = source.config_naming(gate.dtypes)
    plan, padding = replace(plan_schemes(recipe, source), served_dtype=getattr(torch, str(stated_dtype(served)))), {}
    if repair.enabled:
        padding = padded_sizes(source, plan.schemes, gate.engines, repair.padded_tps(gate.tp), always=repair.pad) or {}
    return outlook_of(plan, padding, recipe, source, folder, vllm)


def outlook_of(
    plan: SchemePlan, padding: Sizes, recipe: Recipe, source: ModelSpec, folder: Path, vllm: Asker
) -> Outlook:
    """Raise if an engine would not load the checkpoint of this plan."""
    gate, repair, tps, schemes = recipe.validate, recipe.repair, validated_tps(recipe), plan.schemes
    config = portable(with_text_settings(mend_config(source).config, padding))
    spec = ModelSpec(config | {"quantization_config": plan.quantization_config(source)})
    _check_shapes(schemes, spec)
    require_splittable(spec, max(tps))
    model = planned_model(folder, spec, schemes)
    load, further = Load.of(model, gate.hardware, gate.dtypes), [tp for tp in repair.pad_tp if tp not in tps]
    reply = vllm.ask(model, [*tps, *further], gate.dtypes, is_planned=True)
    rows = [row for engine in gate.engines for row in engine_rows(load, engine, tps, reply)]
    # With a TP that is validated among them, a further one that the source does not split at only warns.
    padded = (row for engine in gate.engines if further for row in engine_rows(load, engine, [*tps, *further], reply))
    rows += [row for row in padded if row.tp in further]
    refusal, known = None, spec.in_vllm
    for row in rows:
        for objection in (found for found in row.objections if found.decisive):
            if not (row.engine == "vllm" and known and known.refusal and objection.is_inherited):
                raise BadInput(_refusal(recipe, row, objection))
            refusal = refusal or _refusal(recipe, row, objection)
    return Outlook(plan=plan, padding=padding, load=load, reply=reply, rows=rows, refusal=refusal)


def _refusal(recipe: Recipe, row: TableRow, objection: Objection) -> str:
    return (
        f"The checkpoint would not work in {row.message(objection)}"
        + f" This shows first in {objection.module}." * bool(objection.module)
        + f" Either {objection.cure}, or name other validate.engines."
        + " Only repair.pad_tp asks for that TP." * (row.tp not in (1, *validated_tps(recipe)))
        + " repair.enabled=true pads the model." * (objection.about_shape and not recipe.repair.enabled)
    )


def _check_shapes(schemes: dict[str, Scheme], spec: ModelSpec) -> None:
    linears = spec.distinct_linears
    for name, location in ((spec.head, spec.outer_linears[spec.head][1]), (spec.embedding, spec.embedding_location)):
        if name in schemes and location.shape[1] % max(1, size := schemes[name].group_size):
            raise BadInput(f"group_size={size} does not divide the {location.shape[1]:,} channels of {name}.")
    for linear, scheme in ((linear, schemes[name]) for name, linear in spec.linears() if name in schemes):
        if scheme.group_size > 0 and linear.inputs % scheme.group_size:
            if not scheme.is_packed_int:
                raise BadInput(
                    f"{scheme.name} takes inputs in groups of {scheme.group_size}, and {linear.name} has "
                    f"{linear.inputs:,}. Nearest: scheme=FP8_DYNAMIC."
                )
            fitting = [size for size in GROUP_SIZES if all(other.inputs % size == 0 for other in linears)]
            closest = min(fitting, key=lambda size: abs(size - scheme.group_size), default=-1)
            raise BadInput(
                f"group_size={scheme.group_size} does not divide the {linear.inputs:,} inputs of "
                f"{linear.name}. Nearest: {closest}."
            )
        if scheme.format != "compressed-tensors" and (linear.inputs | linear.outputs) * scheme.bits % 32:
            raise BadInput(
                f"{linear.name} is {linear.inputs} × {linear.outputs}, which does not fill the 32-bit words "
                f"of format={scheme.format}. Nearest: format=compressed-tensors."
            )
