"""Records how a run's weights were made, and decides whether a later run may reuse or replace them."""

import hashlib
import json
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import Any

import torch

from quantgate.calibrate.data import Samples
from quantgate.checkpoint.files import CONFIG, INDEX, hash_files, side_files
from quantgate.checkpoint.locate import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Location
from quantgate.commands.migrations import ALWAYS_HASHED, HASHED_FILES
from quantgate.commands.run_folder import FOLDER_BY_VERDICT, RunFolder
from quantgate.config.schema import Recipe, recorded
from quantgate.core.errors import BadInput
from quantgate.core.wording import file_size
from quantgate.model.storage.adapted import Adapted
from quantgate.model.storage.stored import StoredModel
from quantgate.model.storage.tokenizer import describe_counts
from quantgate.quantize.plan import SchemePlan
from quantgate.quantize.resume import describe_overflow
from quantgate.quantize.settings import SOLVER_REVISION, QuantizeSettings
from quantgate.repair.attempt import repair_warnings
from quantgate.repair.mending import mend_warning
from quantgate.report.schema import Finding, Origin, QuantizationRecord, Report
from quantgate.validate.gate import new_report


@dataclass(frozen=True)
class Provenance:
    recipe: Recipe
    location: Location
    device: torch.device
    command: list[str]

    def described(self, report: Report, earlier: Report) -> Report:
        """Add how the weights were made, which `earlier` knows."""
        assert earlier.quantization
        report.recipe, report.quantization = recorded(self.recipe), earlier.quantization
        if earlier.verdict == "accepted":
            # Stricter keys may reject them now, and the next run must still not take them for a failed try.
            report.quantization = earlier.quantization | {"was_accepted": True}
        report.source, report.command = origin_of(self.location), self.command
        if earlier.repair:
            rewrites = earlier.repair["rewrites"] + (report.repair or {}).get("rewrites", [])
            report.repair = earlier.repair | (report.repair or {}) | {"rewrites": rewrites}
        size, fit = report.checkpoint.get("bytes", 0), earlier.quantization.get("fit")
        if fit and size > fit["budget_bytes"]:
            message = f"Repaired, it takes {file_size(size)}, and fit.* allows {file_size(fit['budget_bytes'])}."
            report.findings.append(Finding(check="fit", severity="warn", message=message, advice="Lower fit.gib."))
        report.findings += _solver_findings(earlier.quantization, self.recipe) + repair_warnings(report.repair)
        return report

    def unvalidated(self, files: dict[str, str], earlier: Report) -> Report:
        report = self.described(new_report(self.device), earlier)
        report.files = files
        if overflow := (earlier.quantization or {}).get("overflow"):
            message = describe_overflow(overflow)
            report.findings.append(Finding(check="range", severity="warn", message=message, module=overflow["module"]))
        why = "the gate has not finished" if self.recipe.validate.enabled else "validate.enabled=false"
        report.leave_unchecked("everything", why)
        return report


def _solver_findings(record: QuantizationRecord, recipe: Recipe) -> list[Finding]:
    findings = [
        Finding(
            check="damping",
            severity="warn",
            message=f"The Hessian of {module} could not be factorized at damp={recipe.damp:g}; it took {damp:g}.",
            module=module,
        )
        for module, damp in record["raised_damping"].items()
    ]
    if starved := record.get("starved_experts"):
        module = min(starved, key=starved.__getitem__)
        message = (
            f"{len(starved):,} experts were chosen by fewer calibration tokens than they have inputs, {module} by only "
            f"{starved[module]:,}. Each was also given the tokens that came nearest to choosing it."
        )
        advice = "More calibration.samples, or more varied data, reach them."
        findings.append(Finding(check="experts", severity="warn", message=message, advice=advice, module=module))
    findings += [Finding(check="family", severity="warn", message=step) for step in record.get("left_undone", ())]
    findings += map(mend_warning, record.get("mended", ()))
    used = record["calibration"]
    if used and used.get("left_out"):
        message = f"Parts of the calibration data did not reach the model: {describe_counts(used['left_out'])}."
        advice = "Its chat template leaves them out, or they are not text."
        findings.append(Finding(check="calibration", severity="warn", message=message, advice=advice))
    found = used["samples"] + used["spared_samples"] if used else 0
    if used and (used["tokens"] < record["widest_input"] or found < recipe.calibration.samples):
        message = (
            f"Calibration had {used['tokens']:,} tokens in {used['samples']:,} of the {recipe.calibration.samples:,} "
            f"samples asked for. It should have well over the {record['widest_input']:,} inputs of the widest layer."
        )
        findings.append(Finding(check="calibration", severity="warn", message=message))
    return findings


def deciding_inputs(recipe: Recipe, location: Location, source: StoredModel, samples: Samples | None) -> dict[str, Any]:
    """Return everything that decides the weights."""
    model_files = [location.folder / name for name in (CONFIG, INDEX, *source.tensors.files)]
    present = [path for path in model_files + side_files(location.folder, HASHED_FILES) if path.exists()]
    calibration = recipe.calibration
    sequences = samples and (samples.identity or samples.sequences)
    data: object = sequences or [calibration.samples, calibration.length, calibration.seed]
    inputs = {
        "source": location.parts[-1].commit or hash_files(location.folder, present),
        "solver": _hashed_settings(recipe, QuantizeSettings),
        "calibration": data if recipe.calibrates else None,
    }
    if isinstance(location, Adapted):
        adapter = side_files(location.folder, (CONFIG, ADAPTER_CONFIG, ADAPTER_WEIGHTS, *HASHED_FILES))
        inputs["adapter"] = hash_files(location.folder, adapter)
    return inputs | ({"revision": SOLVER_REVISION} if SOLVER_REVISION > 1 else {})


def fingerprint_of(inputs: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()


def _hashed_settings(settings: Any, kind: Any, prefix: str = "") -> dict[str, Any]:
    """Return the fields of `kind`. A new one counts only once it is set, so that it leaves old weights valid."""
    hashed, defaults = {}, kind()
    for name in (entry.name for entry in fields(kind)):
        value = getattr(settings, name)
        if value != getattr(defaults, name) or prefix + name in ALWAYS_HASHED:
            hashed[name] = _hashed_settings(value, type(value), f"{prefix}{name}.") if is_dataclass(value) else value
    return hashed


def _is_same_job(record: QuantizationRecord | None, fingerprint: str, plan: SchemePlan) -> bool:
    return bool(record and record.get("fingerprint") == fingerprint and plan.agrees_with(record.get("plan")))


def _made_by(run: RunFolder, fingerprint: str, plan: SchemePlan) -> tuple[Path, Report] | None:
    """Return the weights of an earlier run of this recipe, if untouched."""
    last = run.last_report()
    if last and _is_same_job(last.quantization, fingerprint, plan):
        return next(((folder, last) for folder in run.weight_folders() if hash_files(folder) == last.files), None)
    return None


def reusable_weights(
    run: RunFolder, fingerprint: str, plan: SchemePlan, recipe: Recipe, is_made: bool
) -> tuple[Path, Report] | None:
    """Refuses to replace weights unasked, other than rejected ones that never passed and that nobody has touched.

    overwrite=true makes new ones, unless an earlier try has: one that stopped in the gate, or left a candidate.
    """
    holders = [run.candidate] if recipe.overwrite and recipe.resume and run.candidate.is_candidate else []
    holders += [run] if is_made or not recipe.overwrite else []
    for holder in holders:
        if found := _made_by(holder, fingerprint, plan):
            return found
    folders, last = run.weight_folders(), run.last_report()
    if recipe.overwrite or not (folders and last):
        return None
    if not last.quantization:
        reason = "was made by a repair"
    elif _is_same_job(last.quantization, fingerprint, plan) or hash_files(folders[0]) != last.files:
        reason = "has been changed since it was made"
    elif last.quantization.get("was_accepted") and folders[0].name == FOLDER_BY_VERDICT["rejected"]:
        reason = "was accepted under other validate.* keys"
    elif folders[0].name == FOLDER_BY_VERDICT["rejected"]:
        return None
    else:
        reason = "was made from another source, data or settings"
    raise BadInput(f"{folders[0]} {reason}. Choose another output, or replace it with overwrite=true.")


def origin_of(location: Location) -> Origin:
    origin: Origin = {"name": location.name, "commit": location.commit, "folder": str(location.parts[0].folder)}
    if isinstance(location, Adapted):
        origin["base"] = location.base.name if location.base.commit else str(location.base.folder)
    return origin
