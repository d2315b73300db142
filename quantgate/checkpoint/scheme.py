"""What a checkpoint's config says about one quantized module."""

from dataclasses import dataclass

FORMATS = ("gptq", "awq", "compressed-tensors")
PER_CHANNEL = -1


@dataclass(frozen=True, kw_only=True)
class Scheme:
    format: str
    bits: int
    group_size: int
    sym: bool
    # Whether the config says that a `g_idx` tensor assigns inputs to groups.
    act_order: bool = False
    # GPTQ's first format stores each zero point minus one.
    zero_offset: int = 0

    def to_json(self) -> dict[str, object]:
        """Reports store `act_order` as `shuffled`."""
        return {"shuffled" if key == "act_order" else key: value for key, value in vars(self).items()}

    def group_length(self, inputs: int) -> int:
        return inputs if self.group_size == PER_CHANNEL else min(self.group_size, inputs)

    def group_count(self, inputs: int) -> int:
        return -(-inputs // self.group_length(inputs))

    def word_count(self, codes: int) -> int:
        return -(-codes * self.bits // 32)

    @property
    def middle_code(self) -> int:
        return 1 << (self.bits - 1)

    @property
    def top_code(self) -> int:
        return (1 << self.bits) - 1
