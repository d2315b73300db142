"""Defines the `calibration.*` keys of a recipe."""

from dataclasses import dataclass, field

from quantgate.core.errors import BadInput, require_between

SELF = "self"


@dataclass(kw_only=True)
class CalibrationSettings:
    data: str = SELF
    samples: int = 32
    length: int = 512
    column: str | None = None
    subset: str | None = None
    split: str = "train"
    revision: str | None = None
    data_files: list[str] = field(default_factory=list)
    shuffle: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        if not self.data.strip():
            raise BadInput("calibration.data is empty. Give a file, a Hub dataset or `self`.")
        if self.data.strip().lower() == SELF:
            self.data = SELF
        require_between("calibration.samples", self.samples, 1, 65_536)
        require_between("calibration.length", self.length, 2, 131_072)
        require_between("calibration.seed", self.seed, 0, 2**32 - 1)

    def refuse_column(self, reason: str) -> None:
        if self.column:
            raise BadInput(f"calibration.column={self.column:.80} cannot apply, since {reason}. Set it to null.")
