"""Attempts a repair: it plans from what the gate saw, writes the copy, and puts that through the whole gate."""

import shutil
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from quantgate.checkpoint.files import FACTORS_FILE, write_json
from quantgate.core.progress import Progress
from quantgate.engines.rules import Load
from quantgate.engines.table import engine_rows
from quantgate.evaluate.scoring import FP32
from quantgate.kernels.layout import FIELD_WIDTHS
from quantgate.model.storage.stored import StoredModel
from quantgate.model.structure.spec import ModelSpec
from quantgate.repair.exactness import Comparison, costs
from quantgate.repair.mending import MendedFiles, mend_config, mend_tokenizer, mend_warning
from quantgate.repair.padding import Sizes, padded_sizes
from quantgate.repair.planning import OutOfReach, Planner, ProofTarget, beyond_repair
from quantgate.repair.rewrites import Inexact, Rewrite, equalize_global_scales
from quantgate.repair.settings import RepairSettings
from quantgate.repair.writing import write_repaired
from quantgate.report.schema import (
    CURABLE_CHECKS,
    METADATA,
    PROOF,
    PROVED,
    UNPROVED,
    Finding,
    RepairRecord,
    Report,
    RewriteRecord,
)
from quantgate.validate.checks.ranges import RangeProfile
from quantgate.validate.gate import GateResult, RepairInputs
from quantgate.validate.limits import FP16_MAX
from quantgate.validate.settings import GateSettings

REPAIR = "repair"
BF16_ONLY = "Serve it in bf16, and validate it with validate.dtypes=[bf16]."
# A relative error of e in all weights costs a small model a KL of about this times e².
KL_PER_SQUARED_ERROR = 25


def tolerated_error(max_kl: float) -> float:
    """Return the relative error that a rewrite for the proof may add to a tensor."""
    return (max_kl / KL_PER_SQUARED_ERROR) ** 0.5


class NoExactRewrite(Exception):
    def __init__(self, reason: str, advice: str | None = None) -> None:
        self.finding = Finding(check=REPAIR, message=f"No exact rewrite exists: {reason}.", advice=advice)


@dataclass(frozen=True)
class Repairer:
    """Writes a repaired copy into the empty `folder`. Where a method returns None, that is empty again."""

    settings: RepairSettings
    gate: GateSettings
    folder: Path
    judge: Callable[[Path], GateResult]
    progress: Progress

    @property
    def wants_proof(self) -> bool:
        return self.settings.prove or self.gate.require_proof

    def repair(self, before: GateResult, try_proof: bool) -> GateResult | None:
        """Return the gate's result on a copy, or None if no repair is needed or exists.

        The old report then says why.
        """
        try:
            rewrites, sizes = _plan(before, self.settings, self.gate)
        except NoExactRewrite as refusal:
            before.report.reject(refusal.finding)
            return None
        assert before.repair_inputs
        failures = list(dict.fromkeys(finding.message for finding in before.report.rejections))
        is_faulty = any(finding.check != PROOF for finding in before.report.rejections)
        fused = [rewrite for rewrite in rewrites if rewrite.kind == "fused"]
        if try_proof and (after := self.towards_proof(before.repair_inputs, sizes, failures, fused)):
            return after
        return (
            self._attempt(before.repair_inputs, rewrites, sizes, failures) if rewrites or sizes or is_faulty else None
        )

    def towards_proof(
        self, repair_inputs: RepairInputs, sizes: Sizes, failures: list[str], more: Sequence[Rewrite] = ()
    ) -> GateResult | None:
        """Return the judgement of a rescaled copy that is proved and accepted, or None if there is no such copy."""
        model, bounds = repair_inputs.profile.model, repair_inputs.bounds
        if bounds.proved or bounds.obstacle or not model.spec.family:
            return None
        # No factor makes these finite.
        if torch.inf in (*bounds.peaks.values(), *repair_inputs.profile.peaks.values()):
            return None
        target = ProofTarget(bounds.profile(model), tolerated_error(self.settings.max_kl))
        try:
            rewrites = Planner(repair_inputs.profile, self.gate, target).plan(self.settings.wanted_headroom)
        except OutOfReach:
            return None
        if not rewrites:
            return None
        report = (after := self._attempt(repair_inputs, [*rewrites, *more], sizes, failures, is_for_proof=True)).report
        if report.verdict == "accepted" and report.proof and report.proof["status"] == PROVED:
            return after
        self._drop_copy(report.rejections[0].message if report.rejections else "It is not proved either.")
        return None

    def _drop_copy(self, reason: str) -> None:
        self.progress.note(f"The copy that was rescaled for the proof is dropped. {reason}")
        shutil.rmtree(self.folder)
        self.folder.mkdir()

    def _attempt(
        self,
        before: RepairInputs,
        rewrites: list[Rewrite],
        sizes: Sizes,
        failures: list[str],
        is_for_proof: bool = False,
    ) -> GateResult:
        started, model, max_kl = time.monotonic(), before.profile.model, self.settings.max_kl
        mended, tokenizer = mend_config(model.spec), _tokenizer_mends(model)
        config = ModelSpec(mended.config).config_naming(self.gate.dtypes)
        with self.progress.stage("Rewriting", len(model.tensors.files)) as advance:
            write_repaired(model, rewrites, sizes, config, self.folder, advance)
        for name, content in tokenizer.files.items():
            write_json(self.folder / name, content)
        seconds = time.monotonic() - started
        after = self.judge(self.folder)
        kl = before.references.kl_of(after.repair_inputs.references.runs[FP32]) if after.repair_inputs else None
        new_profile = after.repair_inputs.profile if after.repair_inputs else None
        listed = [_describe(rewrite, before.profile, new_profile) for rewrite in rewrites]
        listed += [describe_padding(sizes)] if sizes else []
        after.report.repair = {"rewrites": listed, "kl": kl, "seconds": seconds, "rejected_before": failures}
        after.report.repair["mended"] = mended.changes + tokenizer.changes
        if new_profile and kl is not None and kl <= max_kl:
            comparison = Comparison(before, new_profile.model, rewrites, self.progress)
            after.report.repair |= comparison.record(self.gate.dtypes, is_for_proof)
        if not after.report.repair.get("flushed_kl", 0) <= max_kl:
            after.report.repair["relies_on_subnormals"] = True
            if after.report.proof and after.report.proof["status"] == PROVED:
                after.report.proof["why"] += " The rescaled weights rely on subnormal numbers."
        for what, value in costs(after.report.repair, self.gate):
            if not (value is not None and value <= max_kl):
                found = "could not be measured" if value is None else f"is {value:.2g}, over repair.max_kl={max_kl:g}"
                message = f"The rewrite is not exact enough: {what} {found}."
                after.report.reject(Finding(check=REPAIR, message=message, advice=BF16_ONLY))
        return after

    def note_missing_proof(self, report: Report) -> None:
        if self.wants_proof and report.proof and report.proof["status"] == UNPROVED:
            message = f"No rescaling leads to a proof, so the weights were not rescaled for one. {report.proof['why']}"
            advice = (
                "No factor can move out of that place, or the one that it takes would cost more than repair.max_kl."
            )
            is_bounded = report.proof["bound"] is not None
            report.findings.append(
                Finding(check=REPAIR, severity="warn", message=message, advice=advice if is_bounded else None)
            )


def _tokenizer_mends(model: StoredModel) -> MendedFiles:
    return mend_tokenizer(model.tokenizer, model.spec.vocabulary)


def _plan(before: GateResult, settings: RepairSettings, gate: GateSettings) -> tuple[list[Rewrite], Sizes]:
    rejections = [finding for finding in before.report.causes if finding.check != PROOF]
    stored = before.repair_inputs.profile.model if before.repair_inputs else None
    has_mends = bool(stored and (mend_config(stored.spec).changes or _tokenizer_mends(stored).changes))
    # The gate on the copy tells whether the mends were all that the metadata needed.
    rejections = [finding for finding in rejections if not (has_mends and finding.check == METADATA)]
    if incurable := sorted({finding.check for finding in rejections if finding.check not in CURABLE_CHECKS}):
        raise NoExactRewrite(f"scaling and padding do not cure what the checks {', '.join(incurable)} found")
    assert before.repair_inputs
    profile, rewrites = before.repair_inputs.profile, []
    model = profile.model
    if torch.inf in profile.peaks.values():
        raise NoExactRewrite("the checkpoint is not finite even in fp32")
    if settings.headroom is not None or any(finding.check not in ("engine", "fused") for finding in rejections):
        if not model.spec.family:
            raise NoExactRewrite("this model type has no entry that says where factors can move", BF16_ONLY)
        planner = Planner(profile, gate)
        rewrites = planner.plan(settings.wanted_headroom)
        if "fp16" in gate.dtypes and (sites := beyond_repair(profile, rewrites)):
            reason = f"{sites[0].describe()} overflows, and no factor can be moved out of it"
            raise NoExactRewrite(reason, BF16_ONLY)
    try:
        rewrites += equalize_global_scales(model) if any(finding.check == "fused" for finding in rejections) else []
    except Inexact as error:
        raise NoExactRewrite(str(error), "Quantize again with one global scale for all that are fused.") from error
    mended = ModelSpec(mend_config(model.spec).config)
    load = Load(mended, model.schemes, model, gate.hardware, gate.dtypes)
    # A loader that has taken the checkpoint has overruled the rules.
    loaded = {(row["engine"], row["tp"]) for row in before.report.engines if row["loads"] != "no"}
    for row in (row for engine in gate.engines for row in engine_rows(load, engine, gate.tp)):
        for objection in () if (row.engine, row.tp) in loaded else row.objections:
            if objection.decisive and not objection.about_shape:
                raise NoExactRewrite(row.message(objection).removesuffix("."), objection.advice)
    tps = settings.padded_tps(gate.tp)
    sizes = padded_sizes(model.spec, model.schemes, gate.engines, tps, always=settings.pad)
    # Padding repeats one word, which it cannot where codes straddle words.
    if sizes is None or (sizes and any(scheme.bits not in FIELD_WIDTHS for scheme in model.schemes.values())):
        reason = f"no padding lets {' and '.join(gate.engines)} split this model at TP={tps}"
        raise NoExactRewrite(
            reason, "Choose another validate.tp or repair.pad_tp, or quantize again with a smaller group_size."
        )
    if rejections and not (rewrites or sizes or has_mends):
        raise NoExactRewrite("the range pass shows nothing to rescale", BF16_ONLY)
    return rewrites, sizes


def _describe(rewrite: Rewrite, before: RangeProfile, after: RangeProfile | None) -> RewriteRecord:
    def headroom(profile: RangeProfile) -> float:
        sums = profile.kernel_sums
        fed = [module for module, side, _ in rewrite.scalings if side == "inputs" and module in sums]
        peak = max([profile.peak_of(rewrite.sites), *(float(sums[module].max()) for module in fed)])
        return FP16_MAX / max(peak, 1e-30)

    if not rewrite.sites:
        return {"kind": rewrite.kind, "description": rewrite.description}
    return {
        "kind": rewrite.kind,
        "description": rewrite.description,
        "headroom_before": headroom(before),
        "headroom_after": headroom(after) if after else None,
        "settled_for_less": rewrite.settled,
    }


def describe_padding(sizes: Sizes) -> RewriteRecord:
    changes = ", ".join(f"{key} is {size:,}" for key, size in sizes.items() if key != "head_dim")
    return {"kind": "padding", "description": f"after padding with zeros, {changes}", "sizes": sizes}


def repair_warnings(record: RepairRecord | None) -> list[Finding]:
    """Return what the user of repaired weights must know, from the report's record of the repair."""
    if not record:
        return []
    adapters = Finding(
        check=REPAIR,
        severity="warn",
        message="The weights are rescaled or padded, so a LoRA adapter made for the old ones no longer means the "
        f"same. {FACTORS_FILE} has the factors.",
    )
    warnings = [*map(mend_warning, record.get("mended", ()))]
    warnings += [adapters] * any(rewrite["kind"] != "fused" for rewrite in record["rewrites"])
    if record.get("relies_on_subnormals"):
        message = (
            "In fp16, the rescaled weights rely on subnormal numbers, which the matrix units of AMD's MI200 take as "
            f"zero. Emulated, that adds a KL of {record['flushed_kl']:.2g}."
        )
        advice = "On such a card, serve them in bf16, or start from the old weights with validate.hardware=rocm."
        warnings.append(
            Finding(check=REPAIR, severity="warn", message=message, advice=advice, dtype="fp16", emulated=True)
        )
    return warnings + [
        Finding(
            check=REPAIR,
            severity="warn",
            message=f"Where {rewrite['description']}, more headroom would have pushed values into fp16's subnormals.",
        )
        for rewrite in record["rewrites"]
        if rewrite.get("settled_for_less")
    ]
