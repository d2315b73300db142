"""Defines the keys of a recipe that decide the weights."""

import re
from dataclasses import dataclass, field

from quantgate.checkpoint.scheme import FORMATS, INT, NVFP4, PER_CHANNEL, Scheme, preset
from quantgate.core.cards import CARDS
from quantgate.core.errors import BadInput, choose, require_between

# Raise it with any change that makes other weights from the same settings, such as a new default. It is part of the
# fingerprint, so no run then reuses or resumes the older weights.
SOLVER_REVISION = 1
METHODS = ("gptq", "awq", "rtn")
EFFORTS = ("full", "fast", "max")
BITS = (2, 3, 4, 5, 6, 7, 8)
# Those that engines read from the GPTQ format.
GPTQ_BITS = (4, 8)
SCHEMES = ("FP8_DYNAMIC", "FP8_BLOCK", "NVFP4", "NVFP4A16", "W8A8", "W4A8", "W4AFP8")
# The only one of those whose groups follow `group_size`.
GROUPED_SCHEME = "W4A8"
# What `modules.*` calls the head and the embedding, in any model.
HEAD, EMBEDDING = "lm_head", "embed_tokens"
# Other names for `bits` and `sym`, as llm-compressor has them. Their groups follow `group_size`.
INTEGER_SCHEMES = {"W4A16": (4, True), "W4A16_ASYM": (4, False), "W8A16": (8, True)}
COMPRESSED = "compressed-tensors"
GROUP_SIZES = (16, 32, 64, 128, 256, 512, 1024)
DEFAULT_GROUP_SIZE = 128
FAST_TOKENS_PER_INPUT = 6
# The backward pass takes this many of the calibration tokens, or so many for each hidden feature if that is more.
GRADIENT_TOKENS, GRADIENT_TOKENS_PER_FEATURE = 8192, 3
# FP8's steps follow each value's size, so evening out the inputs gains it nothing.
SMOOTHED_NUMBERS = (INT, NVFP4)


@dataclass(kw_only=True)
class ModuleSettings:
    """Lists exceptions to the recipe's scheme. All but `skip` hold entries such as `down_proj:8` or `experts:NVFP4`."""

    skip: list[str] = field(default_factory=list)
    bits: list[str] = field(default_factory=list)
    group_size: list[str] = field(default_factory=list)
    sym: list[str] = field(default_factory=list)
    scheme: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        for key, choices in (("bits", BITS), ("group_size", (PER_CHANNEL, *GROUP_SIZES))):
            for _, value in self.entries(key):
                _require_one_of(f"modules.{key}", value, choices)
        self.entries("sym")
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
        """Return the patterns and values of `bits`, `group_size` or `sym`."""
        form, what = ("true|false", "true or false") if key == "sym" else (r"-?\d{1,9}", "a number")
        parsed = []
        for entry in getattr(self, key):
            if not (parts := re.fullmatch(rf"(?i)(.+):\s*({form})\s*", entry)):
                example = {"bits": 8, "group_size": 64, "sym": "false"}[key]
                raise BadInput(f"modules.{key}: {entry!r:.80} is not a name and {what}, such as down_proj:{example}.")
            parsed.append((parts[1], parts[2].lower() == "true" if key == "sym" else int(parts[2])))
        return parsed

    @property
    def mixed(self) -> bool:
        return bool(self.bits or self.group_size or self.sym or self.scheme)

    def names(self, module: str) -> bool:
        """Say whether an exception gives a scheme to exactly this name."""
        entries = (*self.bits, *self.group_size, *self.sym, *self.scheme)
        return any(entry.rpartition(":")[0].strip().lower() == module for entry in entries)

    def after(self, earlier: "ModuleSettings") -> "ModuleSettings":
        """Return both sets of exceptions, so that these win."""
        return ModuleSettings(**{key: [*getattr(earlier, key), *entries] for key, entries in vars(self).items()})


@dataclass(kw_only=True)
class FitSettings:
    """Says how large the checkpoint may be: as files, or when it is served."""

    gib: float | None = None
    card: str | None = None
    cards: int = 1
    context: int | None = None
    sequences: int = 1

    def __post_init__(self) -> None:
        if self.gib is not None:
            require_between("fit.gib", self.gib, 1e-6, 1 << 20)
        if self.card is not None:
            self.card = choose("fit.card", self.card.replace(" ", ""), CARDS)
        if self.card and self.context is None:
            raise BadInput("fit.card needs fit.context, the longest sequence to serve, such as fit.context=32768.")
        if not self.card and (self.context is not None or (self.cards, self.sequences) != (1, 1)):
            raise BadInput("fit.context, fit.cards and fit.sequences need fit.card, such as fit.card=rtx4090.")
        require_between("fit.cards", self.cards, 1, 64)
        require_between("fit.context", 1 if self.context is None else self.context, 1, 1 << 30)
        require_between("fit.sequences", self.sequences, 1, 1 << 20)

    def __bool__(self) -> bool:
        return self.gib is not None or self.card is not None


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
    # By default only effort=max takes them, and only where all engines read them.
    signed_scales: bool | None = None
    # Whether inputs are evened out where engines round them.
    smooth: bool = True
    format: str | None = None
    modules: ModuleSettings = field(default_factory=ModuleSettings)
    fit: FitSettings = field(default_factory=FitSettings)

    def __post_init__(self) -> None:
        self.method = choose("method", self.method, METHODS)
        self.effort = choose("effort", self.effort, EFFORTS)
        if self.effort == "max" and self.method != "gptq":
            raise BadInput(f"effort=max extends GPTQ, and not method={self.method}. Nearest: method=gptq.")
        if self.signed_scales is None:
            self.signed_scales = self.effort == "max"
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
        if (lacking := self._only_in_compressed_tensors) and self.format != COMPRESSED:
            raise BadInput(f"format={self.format} holds {lacking}. Nearest: format={COMPRESSED}.")
        if self.scheme and (self.modules.bits or self.modules.group_size or self.modules.sym):
            raise BadInput(f"scheme={self.scheme} has its own bits and groups. Nearest: modules.scheme.")
        if self.scheme and self.fit:
            raise BadInput(f"fit.* chooses the bits, and scheme={self.scheme} has its own. Nearest: modules.scheme.")
        if self.format == "awq" and self.bits != 4:
            raise BadInput("format=awq holds only 4 bits. Nearest: format=compressed-tensors, or bits=4.")
        if self.format == "awq" and self.main_scheme.act_order:
            raise BadInput("format=awq cannot hold groups in activation order. Nearest: static_groups=true.")
        if self.format == "awq" and self.modules.mixed:
            raise BadInput("format=awq cannot mix bits or group sizes. Nearest: format=compressed-tensors.")

    @property
    def _only_in_compressed_tensors(self) -> str | None:
        """Say what the recipe asks for that the other formats do not hold."""
        modules = self.modules
        if self.scheme or self.kv_cache or modules.scheme:
            return "no scheme and no kv_cache"
        if self.fit or not {self.bits, *(bits for _, bits in modules.entries("bits"))} <= {*GPTQ_BITS}:
            return f"only {4 if self.format == 'awq' else '4 or 8'} bits" + ", which are too few for fit.*" * bool(
                self.fit
            )
        if modules.sym:
            return "no modules.sym"
        return "no packed head or embedding" if modules.names(HEAD) or modules.names(EMBEDDING) else None

    @property
    def may_pack_head(self) -> bool:
        return bool(self.fit) or self.modules.names(HEAD)

    @property
    def calibrates(self) -> bool:
        """Say whether the recipe needs calibration tokens. Even plain rounding needs them for static scales."""
        schemes = [self.main_scheme, *(scheme for _, scheme in self.modules.schemes())]
        has_static_scales = bool(self.kv_cache) or any(scheme.has_input_scale for scheme in schemes)
        return self.method != "rtn" or has_static_scales or bool(self.fit)

    @property
    def follows_source(self) -> bool:
        """Say whether the source's activations pass through each block beside ours."""
        return self.effort != "fast" and self.method != "rtn"

    def smooths(self, scheme: Scheme) -> bool:
        """Say whether factors move into the weights of a linear in this scheme, from the layer before it."""
        rounds_evenly = bool(scheme.activations and scheme.activations.number in SMOOTHED_NUMBERS)
        return self.method == "awq" or (self.method == "gptq" and self.smooth and rounds_evenly)

    def gradient_tokens(self, hidden_size: int) -> int:
        """Return how many calibration tokens the backward pass takes at most. Without one, that is 0."""
        needs_pass = self.effort == "max" or bool(self.fit)
        return needs_pass * max(GRADIENT_TOKENS, GRADIENT_TOKENS_PER_FEATURE * hidden_size)

    def _possible_formats(self) -> list[str]:
        if self._only_in_compressed_tensors:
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
            return _named_scheme(self.scheme, self.group_size)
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
        return preset(name, COMPRESSED, **{"group_size": group_size} if name == GROUPED_SCHEME else {})
    bits, sym = INTEGER_SCHEMES[name]
    return Scheme(format=COMPRESSED, bits=bits, group_size=group_size, sym=sym)


def _require_one_of(key: str, value: int, choices: tuple[int, ...]) -> None:
    if value not in choices:
        closest = min(choices, key=lambda choice: abs(choice - value) + (choice < 0 < value) * value)
        raise BadInput(f"{key}={value} is not valid. Nearest: {closest} (one of {', '.join(map(str, choices))}).")
