"""The keys of a recipe that decide the weights."""

from dataclasses import dataclass

from quantgate.checkpoint.scheme import FORMATS, PER_OUTPUT, Scheme
from quantgate.errors import BadInput, choose, require_between

METHODS = ("gptq", "awq", "rtn")
EFFORTS = ("full", "fast")
BITS = (4, 8)
GROUP_SIZES = (16, 32, 64, 128, 256, 512, 1024)


@dataclass(kw_only=True)
class QuantizeSettings:
    method: str = "gptq"
    effort: str = "full"
    bits: int = 4
    group_size: int = 128
    sym: bool = True
    damp: float = 0.01
    desc_act: bool = True
    static_groups: bool = True
    format: str | None = None

    def __post_init__(self) -> None:
        self.method = choose("method", self.method, METHODS)
        self.effort = choose("effort", self.effort, EFFORTS)
        _require_one_of("bits", self.bits, BITS)
        _require_one_of("group_size", self.group_size, (PER_OUTPUT, *GROUP_SIZES))
        require_between("damp", self.damp, 0, 1)
        self.format = choose("format", self.format or self._default_format(), FORMATS)
        if self.format == "awq" and self.bits != 4:
            raise BadInput("format=awq holds only 4 bits. Nearest: format=compressed-tensors, or bits=4.")
        if self.format == "awq" and self.scheme.shuffled:
            raise BadInput("format=awq cannot hold groups in activation order. Nearest: static_groups=true.")

    def _default_format(self) -> str:
        if self.method == "awq" and self.bits == 4:
            return "awq"
        return "gptq" if self.sym else "compressed-tensors"

    @property
    def scheme(self) -> Scheme:
        regroups = self.method == "gptq" and self.desc_act and not self.static_groups
        return Scheme(
            format=str(self.format),
            bits=self.bits,
            group_size=self.group_size,
            sym=self.sym,
            shuffled=regroups and self.group_size != PER_OUTPUT,
            # The first GPTQ format cannot hold a zero point of 0, so asymmetric weights use the second.
            zero_offset=int(self.format == "gptq" and self.sym),
        )


def _require_one_of(key: str, value: int, choices: tuple[int, ...]) -> None:
    if value not in choices:
        closest = min(choices, key=lambda choice: abs(choice - value) + (choice < 0 < value) * value)
        raise BadInput(f"{key}={value} is not valid. Nearest: {closest} (one of {', '.join(map(str, choices))}).")
