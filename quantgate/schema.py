"""The typed keys of each command. Each stage's own keys live beside its code."""

from dataclasses import dataclass, field

from quantgate.calibrate.settings import CalibrationSettings
from quantgate.errors import BadInput
from quantgate.publish.settings import PushSettings, Tolerances
from quantgate.quantize.settings import QuantizeSettings
from quantgate.repair.settings import RepairSettings
from quantgate.validate.settings import GateSettings

RECIPE_VERSION = 1


@dataclass(kw_only=True)
class Recipe(QuantizeSettings):
    version: int = RECIPE_VERSION
    model: str = ""
    revision: str | None = None
    output: str | None = None
    overwrite: bool = False
    calibration: CalibrationSettings = field(default_factory=CalibrationSettings)
    validate: GateSettings = field(default_factory=GateSettings)
    repair: RepairSettings = field(default_factory=RepairSettings)
    push: PushSettings = field(default_factory=PushSettings)

    def __post_init__(self) -> None:
        if self.version != RECIPE_VERSION:
            raise BadInput(f"This is a version {self.version} recipe; this quantgate reads {RECIPE_VERSION}.")
        if not self.model.strip():
            raise BadInput("The recipe names no model. Add model=<a Hub id or a folder>.")
        if self.repair.pad and not self.repair.enabled:
            raise BadInput("repair.pad=true needs repair.enabled=true.")
        if self.push.repo and not (self.validate.enabled and self.validate.language):
            raise BadInput("push.repo needs the whole gate: validate.enabled=true and validate.language=true.")
        super().__post_init__()


@dataclass(kw_only=True)
class Validation:
    revision: str | None = None
    output: str | None = None
    validate: GateSettings = field(default_factory=GateSettings)

    def __post_init__(self) -> None:
        if not self.validate.enabled:
            raise BadInput("validate.enabled=false leaves this command nothing to do.")


@dataclass(kw_only=True)
class Repair(Validation):
    overwrite: bool = False
    repair: RepairSettings = field(default_factory=RepairSettings)


@dataclass(kw_only=True)
class Nightly:
    output: str | None = None
    # Compare with nothing tonight, so that an intended change becomes the baseline.
    rebaseline: bool = False
    tolerance: Tolerances = field(default_factory=Tolerances)
