"""One attempt at a repair: plan from a judgement, write the copy, and put that through the whole gate."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from quantgate.core.progress import Progress
from quantgate.engines.rules import all_objections
from quantgate.repair.padding import Sizes, padded_sizes
from quantgate.repair.planning import Planner
from quantgate.repair.rewrites import Rewrite
from quantgate.repair.settings import RepairSettings
from quantgate.repair.writing import FACTORS_FILE, write_repaired
from quantgate.report.schema import Finding
from quantgate.validate.checks.ranges import RangeProfile
from quantgate.validate.gate import Judgement
from quantgate.validate.limits import FP16_MAX
from quantgate.validate.settings import GateSettings

REPAIR = "repair"
# Findings that a factor or padding can answer. Any other rejection is about what the weights mean.
CURABLE_CHECKS = ("overflow", "range", "kernel", "engine")
BF16_ONLY = "Serve it in bf16, and validate it with validate.dtypes=[bf16]."


class NoExactRewrite(Exception):
    def __init__(self, reason: str, advice: str | None = None) -> None:
        self.finding = Finding(check=REPAIR, message=f"No exact rewrite exists: {reason}.", advice=advice)


def attempt_repair(
    before: Judgement,
    settings: RepairSettings,
    gate: GateSettings,
    folder: Path,
    judge: Callable[[Path], Judgement],
    progress: Progress,
) -> Judgement | None:
    """Write a repaired copy into the empty `folder`, and return the judgement of it.

    Returns None, with nothing written, if no repair is needed or none exists. In the second case the old
    report gets a finding that says why.
    """
    started = time.monotonic()
    try:
        rewrites, sizes = _plan(before, settings, gate)
    except NoExactRewrite as refusal:
        before.report.reject(refusal.finding)
        return None
    if not rewrites and not sizes:
        return None
    assert before.references
    profile = before.references.profile(gate)
    model = profile.model
    with progress.stage("Rewriting", len(model.tensors.files)) as advance:
        write_repaired(model, rewrites, sizes, model.architecture.config_naming(gate.dtypes), folder, advance)
    seconds = time.monotonic() - started
    after = judge(folder)
    kl = after.references.kl_from(before.references) if after.references else None
    new_profile = after.references.profile(gate) if after.references else None
    listed = [_describe(rewrite, profile, new_profile) for rewrite in rewrites]
    listed += [describe_padding(sizes)] if sizes else []
    failures = list(dict.fromkeys(finding.message for finding in before.report.rejections))
    after.report.repair = {"rewrites": listed, "kl": kl, "seconds": seconds, "rejected_before": failures}
    if not (kl is not None and kl <= settings.max_kl):
        figure = "could not be measured" if kl is None else f"is {kl:.2g}, over repair.max_kl={settings.max_kl:g}"
        message = f"The rewrite is not exact enough: the KL from the old weights in fp32 {figure}."
        after.report.reject(Finding(check=REPAIR, message=message, advice=BF16_ONLY))
    return after


def _plan(before: Judgement, settings: RepairSettings, gate: GateSettings) -> tuple[list[Rewrite], Sizes]:
    report, references = before.report, before.references
    rejections = report.rejections
    if incurable := sorted({finding.check for finding in rejections if finding.check not in CURABLE_CHECKS}):
        raise NoExactRewrite(f"scaling and padding do not cure what the checks {', '.join(incurable)} found")
    assert references
    profile, rewrites = references.profile(gate), []
    model = profile.model
    if torch.inf in profile.peaks.values():
        raise NoExactRewrite("the checkpoint is not finite even in fp32")
    if settings.headroom is not None or any(finding.check != "engine" for finding in rejections):
        if not model.architecture.family:
            raise NoExactRewrite("this model type has no entry that says where factors can move", BF16_ONLY)
        planner = Planner(profile, gate.min_headroom)
        rewrites = planner.plan(settings.wanted_headroom)
        if "fp16" in gate.dtypes and (sites := planner.beyond_repair(rewrites)):
            reason = f"the {sites[0].place} of {sites[0].module} overflows, and no factor can be moved out of it"
            raise NoExactRewrite(reason, BF16_ONLY)
    towers = model.inventory.tower_linears()
    for objection in (
        found
        for engine in gate.engines
        for found in all_objections(model.architecture, model.schemes, engine, gate.tp, towers)
    ):
        if objection.decisive and not objection.about_shape:
            raise NoExactRewrite(objection.message.removesuffix("."), f"Quantize again and {objection.cure}.")
    sizes = padded_sizes(model.architecture, model.schemes, gate.engines, gate.tp, always=settings.pad)
    if sizes is None:
        reason = f"no padding lets {' and '.join(gate.engines)} split this model at TP={gate.tp}"
        raise NoExactRewrite(reason, "Choose another validate.tp, or quantize again with a smaller group_size.")
    if rejections and not rewrites and not sizes:
        raise NoExactRewrite("the range pass shows nothing to rescale", BF16_ONLY)
    return rewrites, sizes


def _describe(rewrite: Rewrite, before: RangeProfile, after: RangeProfile | None) -> dict[str, Any]:
    def headroom(profile: RangeProfile) -> float:
        sums = profile.kernel_sums
        fed = [module for module, side, _ in rewrite.scalings if side == "inputs" and module in sums]
        peak = max([profile.peak_of(rewrite.sites), *(float(sums[module].max()) for module in fed)])
        return FP16_MAX / max(peak, 1e-30)

    return {
        "kind": rewrite.kind,
        "description": rewrite.description,
        "headroom_before": headroom(before),
        "headroom_after": headroom(after) if after else None,
        "settled_for_less": rewrite.settled,
    }


def describe_padding(sizes: Sizes) -> dict[str, Any]:
    changes = ", ".join(f"{key} is {size:,}" for key, size in sizes.items() if key != "head_dim")
    return {"kind": "padding", "description": f"after padding with zeros, {changes}", "sizes": sizes}


def repair_warnings(record: dict[str, Any] | None) -> list[Finding]:
    """What the user of repaired weights must know, from the report's record of the repair."""
    if not record:
        return []
    adapters = Finding(
        check=REPAIR,
        severity="warn",
        message="The weights are rescaled or padded, so a LoRA adapter made for the old ones no longer means the "
        f"same. {FACTORS_FILE} has the factors.",
    )
    return [adapters] + [
        Finding(
            check=REPAIR,
            severity="warn",
            message=f"Where {rewrite['description']}, more headroom would have pushed values into fp16's subnormals.",
        )
        for rewrite in record["rewrites"]
        if rewrite.get("settled_for_less")
    ]
