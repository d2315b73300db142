"""Defines the keys of a recipe that decide the weights."""

import re
from dataclasses import dataclass, field

from quantgate.checkpoint.scheme import FORMATS, PER_CHANNEL, Scheme, preset
from quantgate.core.errors import BadInput, choose, require_between

# Raise it with any change that makes other weights from the same settings, such as a new default. It is part of the
# fingerprint, so no run then reuses or resumes the older weights.
SOLVER_REVISION = 1
METHODS = ("gptq", "awq", "rtn")
EFFORTS = ("full", "fast")
BITS = (4, 8)
SCHEMES = ("FP8_DYNAMIC", "FP8_BLOCK", "NVFP4", "NVFP4A16", "W8A8")
# Other names for `bits` and `sym`, as llm-compressor has them. Their groups follow `group_size`.
INTEGER_SCHEMES = {"W4A16": (4, True), "W4A16_ASYM": (4, False), "W8A16": (8, True)}
COMPRESSED = "compressed-tensors"
GROUP_SIZES = (16, 32, 64, 128, 256, 512, 1024)
DEFAULT_GROUP_SIZE = 128
FAST_TOKENS_PER_INPUT = 6


@dataclass(kw_only=True)
class ModuleSettings:
    """Lists exceptions to the recipe's scheme. The last three hold entries such as `down_proj:8` or `experts:NVFP4`."""

    skip: list[str] = field(default_factory=list)
    bits: list[str] = field(default_factory=list)
    group_size: list[str] = field(default_factory=list)
    scheme: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        for key, choices in (("bits", BITS), ("group_size", (PER_CHANNEL, *GROUP_SIZES))):
            for _, value in self.entries(key):
                _require_one_of(f"modules.{key}", value, choices)
        self.schemes()

    def schemes(self, group_size: int = DEFAULT_GROUP_SIZE) -> list[tuple[str, Scheme]]:
        parsed = []
        for entry in self.scheme:
            pattern, _, name = entry.rpartition(":")
            if not pattern.strip():
                raise BadInput(f"modules.scheme: {entry!r:.80} is not a name and a scheme, such as experts:NVFP4.")
            parsed.append((pattern, _named_scheme(_scheme_name("modules.scheme", name), group_size)))
        return parsed

    def entries(self, key: str) -> list[tuple[str, int]]:
        parsed = []
        for entry in getattr(self, key):
            if not (parts := re.fullmatch(r"(.+):\s*(-?\d{1,9})\s*", entry)):
                example = "down_proj:8" if key == "bits" else "down_proj:64"
                raise BadInput(f"modules.{key}: {entry!r:.80} is not a name and a number, such as {example}.")
            parsed.append((parts[1], int(parts[2])))
        return parsed

    @property
    def mixed(self) -> bool:
        return bool(self.bits or self.group_size or self.scheme)


@dataclass(kw_only=True)
class QuantizeSettings:
    method: str = "gptq"
    effort: str = "full"
    # With a scheme, `bits`, `group_size` and `sym` are its own.
    scheme: str | None = None
    kv_cache: str | None = None
    bits: int = 4
    group_size: int = DEFAULT_GROUP_SIZE
    sym: bool = True
    damp: float = 0.01
    desc_act: bool = True
    static_groups: bool = True
    signed_scales: bool = False
    format: str | None = None
    modules: ModuleSettings = field(default_factory=ModuleSettings)

    def __post_init__(self) -> None:
        self.method = choose("method", self.method, METHODS)
        self.effort = choose("effort", self.effort, EFFORTS)
        _require_one_of("bits", self.bits, BITS)
        _require_one_of("group_size", self.group_size, (PER_CHANNEL, *GROUP_SIZES))
        require_between("damp", self.damp, 0, 1)
        self.scheme = None if self.scheme is None else _scheme_name("scheme", self.scheme)
        if self.scheme in INTEGER_SCHEMES:
            (self.bits, self.sym), self.format = INTEGER_SCHEMES[self.scheme], self.format or COMPRESSED
            self.scheme = None
        self.kv_cache = None if self.kv_cache is None else choose("kv_cache", self.kv_cache, ("fp8",))
        # Those that may be written, the best first. `format` is the first until the model and the engines are known.
        self.formats = [choose("format", self.format, FORMATS)] if self.format else self._possible_formats()
        self.format = self.formats[0]
        if self._needs_compressed_tensors and self.format != COMPRESSED:
            raise BadInput(f"format={self.format} holds no scheme and no kv_cache. Nearest: format={COMPRESSED}.")
        if self.scheme and (self.modules.bits or self.modules.group_size):
            raise BadInput(f"scheme={self.scheme} has its own bits and groups. Nearest: modules.scheme.")
        if self.format == "awq" and self.bits != 4:
            raise BadInput("format=awq holds only 4 bits. Nearest: format=compressed-tensors, or bits=4.")
        if self.format == "awq" and self.main_scheme.act_order:
            raise BadInput("format=awq cannot hold groups in activation order. Nearest: static_groups=true.")
        if self.format == "awq" and self.modules.mixed:
            raise BadInput("format=awq cannot mix bits or group sizes. Nearest: format=compressed-tensors.")

    @property
    def _needs_compressed_tensors(self) -> bool:
        return bool(self.scheme or self.kv_cache or self.modules.scheme)

    @property
    def calibrates(self) -> bool:
        """Say whether the recipe needs calibration tokens. Even plain rounding needs them for static scales."""
        schemes = [self.main_scheme, *(scheme for _, scheme in self.modules.schemes())]
        return self.method != "rtn" or bool(self.kv_cache) or any(scheme.has_input_scale for scheme in schemes)

    def _possible_formats(self) -> list[str]:
        if self._needs_compressed_tensors:
            return [COMPRESSED]
        fits_awq = self.bits == 4 and not self.modules.mixed
        # transformers reads no exceptions from a GPTQ config.
        is_plain = self.sym and not (self.modules.mixed or self.modules.skip)
        best = "awq" if self.method == "awq" and fits_awq else "gptq" if is_plain else COMPRESSED
        return list(dict.fromkeys([best, COMPRESSED, "gptq", *["awq"] * (fits_awq and not self.regroups)]))

    def token_budget(self, widest_input: int, sparsity: float = 1) -> int | None:
        """Return how many tokens effort=fast uses. More would cost it more time than their gain is worth."""
        return round(FAST_TOKENS_PER_INPUT * widest_input * sparsity) if self.effort == "fast" else None

    @property
    def regroups(self) -> bool:
        return self.method == "gptq" and self.desc_act and not self.static_groups

    @property
    def main_scheme(self) -> Scheme:
        if self.scheme:
            return preset(self.scheme, COMPRESSED)
        return Scheme(
            format=str(self.format),
            bits=self.bits,
            group_size=self.group_size,
            sym=self.sym,
            act_order=self.regroups and self.group_size != PER_CHANNEL,
            # The first GPTQ format cannot hold a zero point of 0, so asymmetric weights use the second.
            zero_offset=int(self.format == "gptq" and self.sym),
        )


def _scheme_name(key: str, name: str) -> str:
    return choose(key, name, (*INTEGER_SCHEMES, *SCHEMES))


def _named_scheme(name: str, group_size: int) -> Scheme:
    if name not in INTEGER_SCHEMES:
        return preset(name, COMPRESSED)
    bits, sym = INTEGER_SCHEMES[name]
    return Scheme(format=COMPRESSED, bits=bits, group_size=group_size, sym=sym)


def _require_one_of(key: str, value: int, choices: tuple[int, ...]) -> None:
    if value not in choices:
        closest = min(choices, key=lambda choice: abs(choice - value) + (choice < 0 < value) * value)
        raise BadInput(f"{key}={value} is not valid. Nearest: {closest} (one of {', '.join(map(str, choices))}).")
