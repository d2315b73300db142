"""Describes how one module is quantized. It needs no torch, so that recipes can be checked quickly."""

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from quantgate.checkpoint.numbers import NumberFormat
    from quantgate.kernels.minifloats import Minifloat

# Those that quantgate writes.
FORMATS = ("gptq", "awq", "compressed-tensors")
PER_CHANNEL = PER_TOKEN = PER_TENSOR = -1
# The numbers that codes stand for. NVFP4's scales are E4M3 under a global one, and MX's are powers of two.
INT, FP8, NVFP4, MXFP4, MXFP8 = "int", "fp8", "nvfp4", "mxfp4", "mxfp8"
BLOCK = 128
# An FP8 KV cache has one scale for keys and one for values, or two for each head.
KV_PER_TENSOR, KV_PER_HEAD = "tensor", "attn_head"


def minifloat_of(number: str) -> "Minifloat | None":
    from quantgate.kernels.minifloats import E2M1, E4M3

    return {FP8: E4M3, NVFP4: E2M1, MXFP4: E2M1, MXFP8: E4M3}.get(number)


@dataclass(frozen=True)
class ActivationScheme:
    """Says how an engine quantizes a linear's inputs as it runs. Integers are symmetric, and have 8 bits."""

    number: str
    group_size: int = PER_TOKEN
    # Whether the files hold a scale. That of NVFP4 is global, and its groups' scales are still found at run time.
    static: bool = False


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
    number: str = INT
    # How many outputs share a scale: 1, a block's, or PER_TENSOR.
    block_outputs: int = 1
    activations: ActivationScheme | None = None

    def to_json(self) -> dict[str, object]:
        """Return the scheme as reports store it, with `act_order` under the name `shuffled`."""
        fields = {"shuffled" if key == "act_order" else key: value for key, value in asdict(self).items()}
        return fields | {"name": self.name}

    @property
    def name(self) -> str:
        """Return the name that llm-compressor has for the scheme."""
        if self.number == INT:
            inputs = {INT: "8", FP8: "FP8"}[self.activations.number] if self.activations else "16"
            return f"W{self.bits}A{inputs}"
        if not self.activations:
            return f"{self.number.upper()}A16"
        if self.number != FP8 or self.activations.static:
            return self.number.upper()
        return "FP8_BLOCK" if self.block_outputs > 1 else "FP8_DYNAMIC"

    @property
    def numbers(self) -> "NumberFormat":
        from quantgate.checkpoint.numbers import NUMBER_FORMATS

        return NUMBER_FORMATS[self.number](self)

    @property
    def floats(self) -> "Minifloat | None":
        return minifloat_of(self.number)

    @property
    def is_packed_int(self) -> bool:
        """Say whether its codes are integers in int32 words. W8A8 and the floats store them in bytes."""
        return self.number == INT and not (self.activations and self.bits == 8)

    @property
    def has_fp8_products(self) -> bool:
        """Say whether its integer codes meet FP8 activations, as in W4AFP8."""
        return self.number == INT and self.activations == ActivationScheme(FP8)

    @property
    def has_input_scale(self) -> bool:
        return bool(self.activations and self.activations.static)

    def group_length(self, inputs: int) -> int:
        return inputs if self.group_size == PER_CHANNEL else min(self.group_size, inputs)

    def group_count(self, inputs: int) -> int:
        return -(-inputs // self.group_length(inputs))

    def block_length(self, outputs: int) -> int:
        return outputs if self.block_outputs == PER_TENSOR else self.block_outputs

    def word_count(self, codes: int) -> int:
        return -(-codes * self.bits // 32)

    @property
    def middle_code(self) -> int:
        """Return the code of a zero weight, in a symmetric scheme."""
        return 0 if self.floats else 1 << (self.bits - 1)

    @property
    def top_code(self) -> int:
        return (1 << self.bits) - 1


_FP8: dict[str, Any] = {"number": FP8, "bits": 8, "group_size": PER_CHANNEL}
_NVFP4: dict[str, Any] = {"number": NVFP4, "bits": 4, "group_size": 16}
PRESETS: dict[str, dict[str, Any]] = {
    "FP8": _FP8 | {"block_outputs": PER_TENSOR, "activations": ActivationScheme(FP8, static=True)},
    "FP8_DYNAMIC": _FP8 | {"activations": ActivationScheme(FP8)},
    "FP8_BLOCK": _FP8 | {"group_size": BLOCK, "block_outputs": BLOCK, "activations": ActivationScheme(FP8, BLOCK)},
    "NVFP4": _NVFP4 | {"activations": ActivationScheme(NVFP4, 16, static=True)},
    "NVFP4A16": _NVFP4,
    "W8A8": {"bits": 8, "group_size": PER_CHANNEL, "activations": ActivationScheme(INT)},
    "W4A8": {"bits": 4, "group_size": 128, "activations": ActivationScheme(INT)},
    "W4AFP8": {"bits": 4, "group_size": 128, "activations": ActivationScheme(FP8)},
}


def preset(name: str, format: str, **changes: Any) -> Scheme:
    return Scheme(format=format, sym=True, **(PRESETS[name] | changes))
