"""Defines the `repair.*` keys."""

from dataclasses import dataclass, field

from quantgate.core.errors import require_between

DEFAULT_HEADROOM = 4.0


@dataclass(kw_only=True)
class RepairSettings:
    # In a recipe, None means as `prove`.
    enabled: bool | None = None
    # Setting any of these four also rewrites a checkpoint that the gate accepts.
    prove: bool = False
    headroom: float | None = None
    pad: bool = False
    # More TPs to pad for. Unlike those of validate.tp, the gate does not run them.
    pad_tp: list[int] = field(default_factory=list)
    max_kl: float = 1e-4

    def __post_init__(self) -> None:
        require_between("repair.headroom", self.wanted_headroom, 1, 1024)
        require_between("repair.max_kl", self.max_kl, 0, 1)
        for tp in self.pad_tp:
            require_between("repair.pad_tp", tp, 1, 64)

    def padded_tps(self, validated: list[int]) -> list[int]:
        return sorted({*validated, *self.pad_tp})

    @property
    def wanted_headroom(self) -> float:
        return DEFAULT_HEADROOM if self.headroom is None else self.headroom
