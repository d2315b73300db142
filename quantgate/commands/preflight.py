"""Refuses what cannot work, from the config alone, before any weight is downloaded or read."""

from collections.abc import Iterable
from itertools import chain

from quantgate.calibrate.settings import SELF
from quantgate.checkpoint.scheme import Scheme
from quantgate.commands.side_files import as_written
from quantgate.config.schema import Recipe
from quantgate.core.errors import BadInput
from quantgate.engines import rules
from quantgate.model.architecture import Architecture
from quantgate.model.config import with_text_settings
from quantgate.model.sharding import require_splittable
from quantgate.model.tokenizer import Tokenizer
from quantgate.publish.push_checks import engine_objection
from quantgate.quantize.schemes import module_schemes, quantization_config
from quantgate.quantize.settings import GROUP_SIZES
from quantgate.repair.mending import mend_config
from quantgate.repair.padding import Sizes, padded_sizes
from quantgate.report.schema import Finding
from quantgate.validate.audit import audit_inheritance, build_probes
from quantgate.validate.settings import GateSettings
from quantgate.validate.tasks.recovery import check_tasks


def check_recipe(recipe: Recipe, architecture: Architecture) -> Sizes:
    """Return the sizes to pad the model to before solving, if the recipe allows repairs and needs any."""
    if recipe.calibrates and recipe.calibration.length > architecture.context:
        raise BadInput(
            f"calibration.length={recipe.calibration.length} is more than the model takes. "
            f"Nearest: {architecture.context}."
        )
    if recipe.calibrates and recipe.calibration.data == SELF:
        recipe.calibration.refuse_column("calibration.data is `self`, the model's own text")
    if recipe.kv_cache and not architecture.caches_keys_and_values:
        raise BadInput(f"kv_cache=fp8 is not supported in {architecture.config.model_type}'s kind of attention.")
    gate = recipe.validate
    gate.settle_dtypes(architecture.refused_dtypes)
    tps = gate.tp if gate.enabled else [1]
    schemes = module_schemes(recipe, architecture)
    sizes: Sizes = {}
    if recipe.repair.enabled:
        sizes = (
            padded_sizes(
                architecture, schemes, gate.engines, recipe.repair.padded_tps(gate.tp), always=recipe.repair.pad
            )
            or {}
        )
    described = {"quantization_config": quantization_config(recipe, architecture)}
    architecture = Architecture(with_text_settings(mend_config(architecture).config, sizes) | described)
    _check_shapes(schemes, architecture)
    require_splittable(architecture, max(tps))
    load = rules.Load(architecture, schemes, hardware=gate.hardware, dtypes=gate.dtypes)
    for engine in gate.engines:
        further = (found for tp in recipe.repair.pad_tp for found in rules.objections(load, engine, tp))
        for objection in chain(rules.all_objections(load, engine, tps), further):
            if objection.decisive:
                raise BadInput(
                    f"The checkpoint would not work in {objection.message}"
                    + f" This shows first in {objection.module}." * bool(objection.module)
                    + f" Either {objection.cure}, or name other validate.engines."
                    + " Only repair.pad_tp asks for that TP." * (objection.tp not in (1, *tps))
                    + (
                        " repair.enabled=true pads the model."
                        if objection.about_shape and not recipe.repair.enabled
                        else ""
                    )
                )
    if recipe.push.repo and not gate.serve and (refusal := engine_objection(rules.engine_table(load, tps))):
        raise BadInput(f"Nothing can be pushed to {recipe.push.repo}, since {refusal}.")
    return sizes


def check_gate_inputs(gate: GateSettings, architecture: Architecture, tokenizer: Tokenizer) -> None:
    """Read the user's tasks, prompts and text now, so that a mistake in them does not surface hours later."""
    check_tasks(gate)
    build_probes(tokenizer, architecture, gate)
    with as_written(tokenizer, architecture) as written:
        refuse_inherited(audit_inheritance(written, Architecture(mend_config(architecture).config), gate))


def refuse_inherited(findings: Iterable[Finding]) -> None:
    for finding in (finding for finding in findings if finding.severity == "reject"):
        message = f"The gate would reject any checkpoint of this model. {finding.message} {finding.advice or ''}"
        raise BadInput(message.strip())


def _check_shapes(schemes: dict[str, Scheme], architecture: Architecture) -> None:
    linears = architecture.distinct_linears
    for linear, scheme in ((linear, schemes[name]) for name, linear in architecture.linears() if name in schemes):
        if scheme.group_size > 0 and linear.inputs % scheme.group_size:
            if not scheme.in_words:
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
