"""Defines the typed keys of each command. Each stage's own keys live beside its code."""

from collections.abc import Mapping
from dataclasses import MISSING, asdict, dataclass, field, fields, is_dataclass
from typing import Any

from quantgate.calibrate.settings import CalibrationSettings
from quantgate.core.cards import AUTO, CARDS, DEVICES, READS_SIGNED_SCALES
from quantgate.core.errors import BadInput, choose, require_between
from quantgate.core.model_names import hub_id_and_revision
from quantgate.core.secrets import without_keys
from quantgate.nightly.history import Tolerances
from quantgate.publish.settings import PushSettings
from quantgate.quantize.settings import QuantizeSettings
from quantgate.repair.settings import RepairSettings
from quantgate.validate.settings import GateSettings, hardware_of

RECIPE_VERSION = 1
MAX_CACHE_GIB = 1 << 20
MAX_SAVE_MINUTES = 1 << 20


@dataclass(kw_only=True)
class Recipe(QuantizeSettings):
    version: int = RECIPE_VERSION
    model: str = ""
    revision: str | None = None
    # What a LoRA adapter is merged into, in the place of the model that its config names.
    base: str | None = None
    output: str | None = None
    # `plan` also takes a card.
    device: str = AUTO
    overwrite: bool = False
    resume: bool = True
    save_minutes: float = 10.0
    cache_gib: float | None = None
    calibration: CalibrationSettings = field(default_factory=CalibrationSettings)
    validate: GateSettings = field(default_factory=GateSettings)
    repair: RepairSettings = field(default_factory=RepairSettings)
    push: PushSettings = field(default_factory=PushSettings)

    def __post_init__(self) -> None:
        if self.version != RECIPE_VERSION:
            raise BadInput(f"This is a version {self.version} recipe; this quantgate reads {RECIPE_VERSION}.")
        if not self.model.strip():
            raise BadInput("The recipe names no model. Add model=<a Hub id or a folder>.")
        self.model, self.revision = hub_id_and_revision(self.model, self.revision)
        # The keys that the user set, and whether all others are chosen for the model, as they are without a recipe.
        self.given: list[str] = []
        self.is_chosen = False
        self.device = choose("device", self.device, (*DEVICES, *CARDS))
        if self.repair.enabled is None:
            self.repair.enabled = self.repair.prove
        if self.repair.pad and not self.repair.enabled:
            raise BadInput("repair.pad=true needs repair.enabled=true.")
        if not self.repair.enabled:
            # So that repair.enabled=false turns off all that a shipped recipe asks for.
            self.repair.pad_tp = []
        if self.push.repo and not (self.validate.enabled and self.validate.language):
            raise BadInput("push.repo needs the whole gate: validate.enabled=true and validate.language=true.")
        if self.push.repo and self.validate.quick:
            raise BadInput("push.repo needs the whole gate, and validate.quick=true accepts nothing.")
        require_between("cache_gib", self.cache_gib or 0, 0, MAX_CACHE_GIB)
        require_between("save_minutes", self.save_minutes, 0, MAX_SAVE_MINUTES)
        if self.signed_scales is None and not set(self.validate.engines) <= set(READS_SIGNED_SCALES):
            self.signed_scales = False
        super().__post_init__()
        if self.fit.card:
            self._validate_on(self.fit.card, self.fit.cards)

    def _validate_on(self, card: str, count: int) -> None:
        gate, hardware = self.validate, hardware_of(card)
        if gate.hardware not in ("any", hardware):
            raise BadInput(f"fit.card={card} is {hardware}, and validate.hardware is {gate.hardware}. Leave one out.")
        gate.hardware, gate.tp = hardware, sorted({*gate.tp, count})


@dataclass(kw_only=True)
class Validation:
    revision: str | None = None
    base: str | None = None
    output: str | None = None
    device: str = AUTO
    resume: bool = True
    cache_gib: float | None = None
    validate: GateSettings = field(default_factory=GateSettings)

    def __post_init__(self) -> None:
        self.device = choose("device", self.device, DEVICES)
        if not self.validate.enabled:
            raise BadInput("validate.enabled=false leaves this command nothing to do.")
        require_between("cache_gib", self.cache_gib or 0, 0, MAX_CACHE_GIB)


@dataclass(kw_only=True)
class Repair(Validation):
    overwrite: bool = False
    repair: RepairSettings = field(default_factory=RepairSettings)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.validate.quick:
            raise BadInput("A repair plans from the whole gate, so it takes no validate.quick=true.")


@dataclass(kw_only=True)
class Nightly:
    output: str | None = None
    # Compare with nothing tonight, so that an intended change becomes the baseline.
    rebaseline: bool = False
    tolerance: Tolerances = field(default_factory=Tolerances)


@dataclass(kw_only=True)
class Comparing:
    source: str | None = None
    base: str | None = None
    text: str | None = None
    # Of that text.
    tokens: int = 8192
    output: str = "outputs/comparison"
    device: str = AUTO

    def __post_init__(self) -> None:
        self.device = choose("device", self.device, DEVICES)
        require_between("tokens", self.tokens, 2, 1 << 20)


def recorded(settings: Recipe | Validation) -> dict[str, Any]:
    """Return every key for a report, without the API key that `validate.serve` may hold."""
    keys = asdict(settings)
    return keys | {
        "validate": keys["validate"] | {"serve": settings.validate.serve and without_keys(settings.validate.serve)}
    }


def dotted(keys: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten nested keys to those that are typed, such as `validate.tp`."""
    flat: dict[str, Any] = {}
    for name, value in keys.items():
        flat |= dotted(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {prefix + name: value}
    return flat


def typed_value(value: Any) -> str:
    """Spell a value as it is typed after `key=`."""
    if isinstance(value, list):
        return f"[{','.join(map(typed_value, value))}]"
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def defaults(schema: Any) -> dict[str, Any]:
    """Return each key with its default, nested as the settings are."""
    found = {}
    for entry in fields(schema):
        made = entry.default_factory
        found[entry.name] = entry.default if made is MISSING else defaults(made) if is_dataclass(made) else made()
    return found
