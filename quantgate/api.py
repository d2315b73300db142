"""The public interface: one function for each command, and the types they return and raise.

A rejection is a result, not an error. `BadInput` is exit code 2 of the command, `RunFailed` is 3.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from quantgate.compose import load_recipe, load_settings
from quantgate.errors import BadInput, QuantgateError, RunFailed
from quantgate.progress import Progress
from quantgate.schema import Repair, Validation
from quantgate.validate.report import Cell, Finding, Report, Verdict

__all__ = [
    "BadInput",
    "Cell",
    "Finding",
    "QuantgateError",
    "Report",
    "Result",
    "RunFailed",
    "quantize",
    "repair",
    "validate",
]


@dataclass(frozen=True)
class Result:
    report: Report
    folder: Path
    # Where the judged files are: the run's checkpoint/, rejected/ or unvalidated/, or else the input.
    weights: Path

    @property
    def verdict(self) -> Verdict:
        return self.report.verdict

    @property
    def accepted(self) -> bool:
        return self.verdict == "accepted"


def quantize(recipe: str | os.PathLike[str], overrides: Sequence[str] = (), *, progress: bool = False) -> Result:
    """Run a shipped recipe or a YAML file, with `key=value` overrides."""
    settings = load_recipe(os.fspath(recipe), _as_list(overrides))
    # Imported late, so that a mistake in the recipe is refused without waiting for torch.
    from quantgate.quantizing import run_quantize

    run, weights, report = run_quantize(settings, Progress(visible=progress))
    return Result(report, run.path, weights)


def validate(checkpoint: str | os.PathLike[str], overrides: Sequence[str] = (), *, progress: bool = False) -> Result:
    """Put a folder or a Hub model through the gate, and leave it unchanged."""
    settings = load_settings(Validation, _as_list(overrides))
    from quantgate.judging import run_validate

    run, weights, report = run_validate(os.fspath(checkpoint), settings, Progress(visible=progress))
    return Result(report, run.path, weights)


def repair(checkpoint: str | os.PathLike[str], overrides: Sequence[str] = (), *, progress: bool = False) -> Result:
    """Write a copy that computes the same function within fp16's range and splits across ranks, and gate it."""
    settings = load_settings(Repair, _as_list(overrides))
    from quantgate.judging import run_repair

    run, weights, report = run_repair(os.fspath(checkpoint), settings, Progress(visible=progress))
    return Result(report, run.path, weights)


def _as_list(overrides: Sequence[str]) -> list[str]:
    return [overrides] if isinstance(overrides, str) else list(overrides)
