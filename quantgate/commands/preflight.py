"""Refuses what cannot work, from the config alone, before any weight is downloaded or read."""

from collections.abc import Iterable

from quantgate.calibrate.settings import SELF
from quantgate.commands.side_files import as_written
from quantgate.config.schema import Recipe
from quantgate.core.errors import BadInput
from quantgate.model.architecture import Architecture
from quantgate.model.tokenizer import Tokenizer
from quantgate.repair.mending import mend_config
from quantgate.report.schema import Finding
from quantgate.validate.audit import audit_inheritance, build_probes
from quantgate.validate.settings import GateSettings
from quantgate.validate.tasks.recovery import check_tasks


def check_recipe(recipe: Recipe, architecture: Architecture) -> None:
    if recipe.calibrates and recipe.calibration.length > architecture.context:
        raise BadInput(
            f"calibration.length={recipe.calibration.length} is more than the model takes. "
            f"Nearest: {architecture.context}."
        )
    if recipe.calibrates and recipe.calibration.data == SELF:
        recipe.calibration.refuse_column("calibration.data is `self`, the model's own text")
    if recipe.kv_cache and not architecture.caches_keys_and_values:
        raise BadInput(f"kv_cache=fp8 is not supported in {architecture.config.model_type}'s kind of attention.")
    recipe.validate.settle_dtypes(architecture.refused_dtypes)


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
