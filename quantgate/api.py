"""Defines the public interface: one function for each command, and the types they return and raise.

A rejection is a result, not an error. `BadInput` is exit code 2 of the command, `RunFailed` is 3.
"""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from quantgate.commands.results import Night, Plan, Push, Result
from quantgate.compare.result import Comparison
from quantgate.config.compose import load_recipe, load_settings, split_hydra_overrides
from quantgate.config.schema import Comparing, Nightly, Repair, Validation
from quantgate.core.cards import CARDS
from quantgate.core.errors import BadInput, QuantgateError, RunFailed, naming_files
from quantgate.core.progress import Progress
from quantgate.nightly.history import Record
from quantgate.publish.settings import PushSettings
from quantgate.report.schema import Cell, Finding, Report

__all__ = [
    "BadInput",
    "Cell",
    "Comparison",
    "Finding",
    "Night",
    "Plan",
    "Push",
    "QuantgateError",
    "Record",
    "Report",
    "Result",
    "RunFailed",
    "compare",
    "nightly",
    "plan",
    "push",
    "quantize",
    "repair",
    "validate",
]


@naming_files()
def quantize(
    recipe: str | os.PathLike[str], overrides: Sequence[str] = (), *, progress: bool = False, torchrun: bool = False
) -> Result:
    """Run a shipped recipe or a YAML file with `key=value` overrides, or choose settings for a model.

    With `torchrun`, every rank that torchrun started must make the same call. They share the quantizing; rank 0
    then runs the gate, and the others return an empty report.
    """
    settings = load_recipe(os.fspath(recipe), _as_list(overrides))
    if settings.device in CARDS:
        raise BadInput(f"device={settings.device} names a card for `plan`. Nearest: device=cuda.")
    # Imported late, so that a mistake in the recipe is refused without waiting for torch.
    from quantgate.commands.push import check_push, run_push
    from quantgate.commands.quantize import run_quantize
    from quantgate.core.distributed import joined_ranks

    with joined_ranks(settings.device, torchrun) as world:
        shown = Progress(visible=progress and world.is_main)
        if world.is_main:
            check_push(settings, shown)
        result = run_quantize(settings, shown, world, ["quantize", os.fspath(recipe), *_as_list(overrides)])
    if not (settings.push.repo and result.accepted):
        return result
    try:
        return replace(result, push=run_push(result.folder, settings.push, shown))
    except QuantgateError as error:
        raise type(error)(
            f"{error} The accepted weights are in {result.weights}; `quantgate push` sends them."
        ) from error


@naming_files()
def validate(checkpoint: str | os.PathLike[str], overrides: Sequence[str] = (), *, progress: bool = False) -> Result:
    """Put a folder or a Hub model through the gate, and leave it unchanged."""
    settings = load_settings(Validation, _as_list(overrides))
    from quantgate.commands.validate import run_validate

    command = ["validate", name := os.fspath(checkpoint), *_as_list(overrides)]
    run, weights, report = run_validate(name, settings, Progress(visible=progress), command)
    return Result(report, run.path, weights)


@naming_files()
def repair(checkpoint: str | os.PathLike[str], overrides: Sequence[str] = (), *, progress: bool = False) -> Result:
    """Write a copy that computes the same function within fp16's range and splits across ranks, and gate it."""
    settings = load_settings(Repair, _as_list(overrides))
    from quantgate.commands.validate import run_repair

    command = ["repair", name := os.fspath(checkpoint), *_as_list(overrides)]
    run, weights, report = run_repair(name, settings, Progress(visible=progress), command)
    return Result(report, run.path, weights)


@naming_files()
def compare(
    checkpoints: Sequence[str | os.PathLike[str]], overrides: Sequence[str] = (), *, progress: bool = False
) -> Comparison:
    """Rank checkpoints, run folders or Hub models by their KL from one source, and write the table as a page."""
    settings = load_settings(Comparing, _as_list(overrides))
    names = [os.fspath(name) for name in ([checkpoints] if isinstance(checkpoints, str | os.PathLike) else checkpoints)]
    if not names or len(set(names)) < len(names):
        raise BadInput("Name each checkpoint to compare once.")
    from quantgate.commands.compare import run_compare

    return run_compare({name: name for name in names}, settings, Progress(visible=progress))


@naming_files()
def plan(recipe: str | os.PathLike[str], overrides: Sequence[str] = (), *, progress: bool = False) -> Plan:
    """Estimate what `quantize` would need and make. No weight is downloaded or read."""
    settings = load_recipe(os.fspath(recipe), _as_list(overrides))
    from quantgate.commands.plan import run_plan

    return run_plan(settings, Progress(visible=progress))


@naming_files()
def push(folder: str | os.PathLike[str], overrides: Sequence[str] = (), *, progress: bool = False) -> Push:
    """Send a run folder's accepted weights to the Hub in one commit. A refusal is a result."""
    settings = load_settings(PushSettings, [override.removeprefix("push.") for override in _as_list(overrides)])
    from quantgate.commands.push import run_push

    return run_push(Path(folder), settings, Progress(visible=progress))


@naming_files()
def nightly(suite: str | os.PathLike[str], overrides: Sequence[str] = (), *, progress: bool = False) -> Night:
    """Run a shipped suite or a YAML file, and compare each entry with its last good night."""
    hydra_overrides, keys = split_hydra_overrides(_as_list(overrides))
    settings = load_settings(Nightly, keys)
    from quantgate.commands.nightly import run_nightly

    return run_nightly(os.fspath(suite), settings, hydra_overrides, Progress(visible=progress))


def _as_list(overrides: Sequence[str]) -> list[str]:
    return [overrides] if isinstance(overrides, str) else list(overrides)
