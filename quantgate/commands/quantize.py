"""The `quantize` command: calibrate and quantize, or reuse earlier weights; then gate, and repair if asked."""

from pathlib import Path

import torch

from quantgate.checkpoint.locate import Location
from quantgate.commands.results import Result
from quantgate.commands.weights import WeightMaker
from quantgate.config.schema import Recipe
from quantgate.core.device import release_memory
from quantgate.core.distributed import SINGLE_PROCESS, DistContext
from quantgate.core.errors import RunFailed
from quantgate.core.progress import Progress
from quantgate.kernels import ops
from quantgate.repair.attempt import attempt_repair
from quantgate.report.schema import Finding, Report
from quantgate.validate.gate import Judgement, run_gate
from quantgate.validate.run.cells import RunContext


@torch.no_grad()
@ops.fp32_precision("ieee")
def run_quantize(recipe: Recipe, progress: Progress, world: DistContext = SINGLE_PROCESS) -> Result:
    """The gate starts ranks of its own, so all but the main rank return when the weights are made."""
    maker = WeightMaker(recipe, progress, world)
    if not world.is_main:
        maker.assist()
        return Result(Report(), maker.run.path, maker.run.path)
    with maker.run.locked(recipe.resume):
        maker.run.claim()
        if not recipe.resume:
            maker.run.unfinished.discard()
        weights, report = maker.provide_weights()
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

    def judge(folder: Path) -> Judgement:
        reach = recipe.repair.wanted_headroom if recipe.repair.enabled else 0
        context = RunContext(progress, run.cells, recipe.cache_gib)
        return run_gate(Location(str(folder), folder), maker.reference.folder, recipe.validate, context, reach)

    judgement = judge(weights)
    if recipe.repair.enabled:
        with run.staging() as staged:
            after = attempt_repair(judgement, recipe.repair, recipe.validate, staged, judge, progress)
            if after and after.report.verdict == "accepted":
                report = maker.provenance.described(after.report, earlier)
                return run.settle(run.add_weights(staged, report), report), report
        if after:
            # The weights stay as they were made, for another try with other keys.
            message = f"The repaired copy was rejected too: {after.report.rejections[0].message}"
            judgement.report.reject(Finding(check="repair", message=message))
    report = maker.provenance.described(judgement.report, earlier)
    return run.settle(weights, report), report
