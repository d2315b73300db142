"""What the solver notes on its way through the blocks, for the report."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from quantgate.model.structure.spec import ModelSpec
    from quantgate.quantize.settings import QuantizeSettings


@dataclass
class SolverLog:
    # Where the solver departed from the recipe: the damping that it needed, by module,
    raised_damping: dict[str, float] = field(default_factory=dict)
    # and the experts that it lent tokens to, with the number that chose them.
    starved_experts: dict[str, int] = field(default_factory=dict)
    # The first point at which calibration passed fp16's largest number.
    overflow: dict[str, Any] | None = None
    added_errors: list[dict[str, Any]] = field(default_factory=list)

    def ranking(self) -> list[dict[str, Any]]:
        total = sum(entry["error"] for entry in self.added_errors) or 1.0
        ranked = sorted(self.added_errors, key=lambda entry: -entry["error"])
        return [entry | {"share": entry["error"] / total} for entry in ranked]

    def check(self) -> None:
        """Raise now what a damaged log would raise only after the last block."""
        self.ranking()
        if self.overflow:
            describe_overflow(self.overflow)


def left_undone(spec: "ModelSpec", settings: "QuantizeSettings") -> list[str]:
    """What the recipe asked for, and the model's type has no entry for."""
    if settings.method == "awq" and not spec.family:
        return ["This model type has no entry, so AWQ moved no factors and only clipped. method=gptq loses less."]
    return []


def describe_overflow(overflow: dict[str, Any]) -> str:
    return (
        f"The model overflows fp16 on the calibration data: the {overflow['place']} of {overflow['module']} reaches "
        f"{overflow['peak']:,.0f}. It will need repair.enabled=true or validate.dtypes=[bf16]; either reuses the work."
    )
