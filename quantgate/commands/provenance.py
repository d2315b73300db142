"""Adds to a report how its weights were made."""

from dataclasses import dataclass
from typing import Any

import torch

from quantgate.checkpoint.locate import Location
from quantgate.config.schema import Recipe, recorded
from quantgate.model.encoding import describe_counts
from quantgate.quantize.log import describe_overflow
from quantgate.repair.attempt import repair_warnings
from quantgate.repair.mending import mend_warning
from quantgate.report.schema import Finding, Report
from quantgate.validate.gate import new_report


@dataclass(frozen=True)
class Provenance:
    recipe: Recipe
    location: Location
    device: torch.device

    def described(self, report: Report, earlier: Report) -> Report:
        """Add how the weights were made, which `earlier` knows."""
        assert earlier.quantization
        report.recipe, report.quantization = recorded(self.recipe), earlier.quantization
        if earlier.verdict == "accepted":
            # Stricter keys may reject them now, and the next run must still not take them for a failed try.
            report.quantization = earlier.quantization | {"was_accepted": True}
        report.source = self.location.describe()
        if earlier.repair:
            rewrites = earlier.repair["rewrites"] + (report.repair or {}).get("rewrites", [])
            report.repair = earlier.repair | (report.repair or {}) | {"rewrites": rewrites}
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


def _solver_findings(record: dict[str, Any], recipe: Recipe) -> list[Finding]:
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
        module = min(starved, key=starved.get)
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
    found = used and used["samples"] + used["spared_samples"]
    if used and (used["tokens"] < record["widest_input"] or found < recipe.calibration.samples):
        message = (
            f"Calibration had {used['tokens']:,} tokens in {used['samples']:,} of the {recipe.calibration.samples:,} "
            f"samples asked for. It should have well over the {record['widest_input']:,} inputs of the widest layer."
        )
        findings.append(Finding(check="calibration", severity="warn", message=message))
    return findings
