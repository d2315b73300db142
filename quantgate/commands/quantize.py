"""Runs the `quantize` command: it makes or reuses weights, gates them, and repairs them if asked."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import torch

from quantgate.checkpoint.locate import Location
from quantgate.commands.choosing import leave_recipe
from quantgate.commands.migrations import upgraded_recipe
from quantgate.commands.results import Result
from quantgate.commands.weights import WeightMaker
from quantgate.config.schema import Recipe
from quantgate.core.device import release_memory
from quantgate.core.distributed import DistContext, idle_gpus_hint
from quantgate.core.errors import RunFailed
from quantgate.core.progress import Progress
from quantgate.kernels import ops
from quantgate.repair.attempt import Repairer
from quantgate.report.schema import Finding, Report
from quantgate.validate.gate import GateResult, repair_inputs_for_proof, run_gate
from quantgate.validate.run.cells import RunContext
from quantgate.validate.server.sessions import gpu_shortage


@torch.no_grad()
@ops.fp32_precision("ieee")
def run_quantize(recipe: Recipe, progress: Progress, world: DistContext, command: Sequence[str] = ()) -> Result:
    """Run a recipe. The gate starts ranks of its own, so all but the main rank return when the weights are made."""
    maker = WeightMaker(recipe, progress, world, command)
    if not world.is_main:
        maker.assist()
        return Result(Report(), maker.run.path, maker.run.path)
    hints = idle_gpus_hint(command, world) if recipe.calibrates and command else []
    for line in (*hints, *gpu_shortage(recipe.validate)):
        progress.note(line)
    with maker.run.working(recipe.resume):
        maker.run.claim()
        if not recipe.resume:
            maker.run.unfinished.discard()
        weights, report = maker.provide_weights()
        if (fit := (report.quantization or {}).get("fit")) or recipe.is_chosen:
            leave_recipe(recipe, fit, maker.run.path, progress)
        world.destroy()
        release_memory()
        if recipe.validate.enabled:
            try:
                weights, report = _gate(maker, weights, report)
            except RunFailed as error:
                raise RunFailed(
                    f"The weights are kept in {weights}, and the same command reuses them. {error}"
                ) from error
    return Result(report, weights.parent, weights)


def _gate(maker: WeightMaker, weights: Path, earlier: Report) -> tuple[Path, Report]:
    recipe, run, progress = maker.recipe, maker.run, maker.progress
    repairs = recipe.repair.enabled and not recipe.validate.quick

    def judge(folder: Path) -> GateResult:
        wanted_headroom = recipe.repair.wanted_headroom if repairs else 0
        context = RunContext(maker.world.device, progress, run.cells, recipe.cache_gib)
        return run_gate(
            Location(str(folder), folder), maker.reference.folder, recipe.validate, context, wanted_headroom
        )

    def settled(folder: Path, report: Report) -> tuple[Path, Report]:
        report = maker.provenance.described(report, earlier)
        return run.settle(folder if folder == weights else run.add_weights(folder, report), report), report

    if not repairs:
        return settled(weights, judge(weights).report)
    with run.staging() as staged:
        repairer = Repairer(recipe.repair, recipe.validate, staged, judge, progress)
        after = _proved_copy(repairer, weights, earlier, maker.world.device)
        if after is None:
            before = judge(weights)
            after = repairer.repair(before, try_proof=False)
        if after and after.report.verdict == "accepted":
            repairer.note_missing_proof(after.report)
            return settled(staged, after.report)
    if after:
        # The weights stay as they were made, for another try with other keys.
        message = f"The repaired copy was rejected too: {after.report.rejections[0].message}"
        before.report.reject(Finding(check="repair", message=message))
    repairer.note_missing_proof(before.report)
    return settled(weights, before.report)


def _proved_copy(repairer: Repairer, weights: Path, earlier: Report, device: torch.device) -> GateResult | None:
    """Return an accepted copy that is rescaled for the proof. Bounds need no gate, so the old weights are not gated."""
    asked = upgraded_recipe(earlier.recipe)["repair"]
    was_tried = earlier.verdict == "accepted" and asked == asdict(repairer.settings)
    if not repairer.wants_proof or (was_tried and not repairer.gate.require_proof):
        return None
    repair_inputs = repair_inputs_for_proof(weights, repairer.gate, device, repairer.progress)
    return repairer.towards_proof(repair_inputs, {}, []) if repair_inputs else None
