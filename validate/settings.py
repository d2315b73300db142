"""Defines the `validate.*` keys."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from quantgate.core.cards import AUTO_LOADER, CARDS, CPU, ENGINE_TITLES, NO_LOADER
from quantgate.core.errors import BadInput, choose, require_between
from quantgate.core.secrets import KEY_VARIABLE, SOURCE_KEY_VARIABLE
from quantgate.core.text import user_path

SERVING_DTYPES = ("fp16", "bf16")
AUTO = "auto"
DTYPE_ALIASES = {"float16": "fp16", "half": "fp16", "bfloat16": "bf16"}
HARDWARE = ("any", "rocm", "sm70", "sm75", "sm80", "sm86", "sm89", "sm90", "sm100", "sm120")
# The cards of each, as patterns for names without their spaces and hyphens.
CARD_NAMES = {
    "sm70": r"v100s?",
    "sm75": r"t4|(rtx)?20[6-8]0(ti|super)?",
    "sm80": r"a100|a800|a30",
    "sm86": r"a10g?|a16|a40|(rtx)?a[2456]000|(rtx)?30[5-9]0(ti)?",
    "sm89": r"l4|l20|l40s?|(rtx)?[2456]000ada|(rtx)?40[5-9]0(ti)?(super)?",
    "sm90": r"g?h200|h100|h800|h20",
    "sm100": r"g?b200|b100",
    "sm120": r"(rtx)?pro[456]000|(rtx)?50[5-9]0(ti)?",
    "rocm": r"mi\d{3}[ax]?",
}


def hardware_of(name: str) -> str:
    """Return the compute capability of a card, named as its maker or `nvidia-smi` does."""
    plain = re.sub(r"nvidia|geforce|tesla|amd|instinct|sxm\d?|pcie|nvl|hbm\de?|(?<=[ _-])\d+gb|[ _-]", "", name.lower())
    for hardware in (hardware for hardware, cards in CARD_NAMES.items() if re.fullmatch(cards, plain)):
        return hardware
    return plain if plain in HARDWARE else choose("validate.hardware", name, (*HARDWARE, CPU, *CARDS))


def is_task_file(entry: str) -> bool:
    return entry.lower().endswith((".yaml", ".yml"))


def _require_url(key: str, url: str | None, key_variable: str) -> None:
    if url is not None and not re.fullmatch(r"(?a)https?://(\[[\da-f:]+]|[\w.-]+)(:\d+)?(/[\w./~%-]*)?", url):
        # It is not quoted back, since it may hold a password.
        raise BadInput(
            f"validate.{key} must be a plain URL such as http://localhost:8000/v1. "
            f"An API key goes in the environment variable {key_variable}."
        )
    if port := re.search(r"//[^/]*:(\d+)(/|$)", url or ""):
        require_between(f"the port of validate.{key}", int(port[1][:9]), 1, 65_535)


@dataclass(kw_only=True)
class GateSettings:
    enabled: bool = True
    # Stops at the first rejection, and never accepts.
    quick: bool = False
    dtypes: list[str] = field(default_factory=lambda: [AUTO])
    tp: list[int] = field(default_factory=lambda: [1, 2])
    engines: list[str] = field(default_factory=lambda: ["vllm"])
    hardware: str = "any"
    # `auto`, `none`, or the Python of an environment that has vLLM.
    loader: str = AUTO_LOADER
    source: str | None = None
    language: bool = True
    # Of the long probes. fp16 cannot count past 2,048, so the default goes further.
    lengths: list[int] = field(default_factory=lambda: [2176])
    answer_tokens: int = 128
    prompts: str | None = None
    text: str | None = None
    text_tokens: int = 8192
    max_kl: float | None = None
    max_perplexity: float | None = None
    tasks: list[str] = field(default_factory=list)
    # Documents of each task. None takes them all.
    task_limit: int | None = None
    task_chat: bool = True
    min_recovery: float | None = None
    min_headroom: float = 1.0
    require_proof: bool = False
    search: bool = True
    timeout: float = 120.0
    endpoint: str | None = None
    endpoint_model: str | None = None
    # A server of the source model, which then answers the tasks.
    source_endpoint: str | None = None
    serve: str | None = None
    serve_timeout: float = 1800.0

    def __post_init__(self) -> None:
        self.dtypes = [DTYPE_ALIASES.get(name.lower(), name.lower()) for name in self.dtypes]
        if self.dtypes != [AUTO]:
            self.dtypes = list(dict.fromkeys(choose("validate.dtypes", name, SERVING_DTYPES) for name in self.dtypes))
        self.engines = list(dict.fromkeys(choose("validate.engines", name, ENGINE_TITLES) for name in self.engines))
        self.hardware = hardware_of(self.hardware)
        self.loader = self.loader.lower() if self.loader.lower() in (AUTO_LOADER, NO_LOADER) else self.loader
        self.tp, self.lengths = sorted(set(self.tp)), sorted(set(self.lengths))
        for key, example in (("dtypes", "[bf16]"), ("tp", "[1]"), ("lengths", "[2176]")):
            if not getattr(self, key):
                raise BadInput(f"validate.{key} is empty, so nothing would be checked. Nearest: {example}.")
        for tp in self.tp:
            require_between("validate.tp", tp, 1, 64)
        for length in self.lengths:
            require_between("validate.lengths", length, 64, 1 << 20)
        require_between("validate.answer_tokens", self.answer_tokens, 32, 8192)
        require_between("validate.text_tokens", self.text_tokens, 2, 1 << 20)
        require_between("validate.min_headroom", self.min_headroom, 0, 65_504)
        require_between("validate.timeout", self.timeout, 1, 86_400)
        require_between("validate.serve_timeout", self.serve_timeout, 1, 86_400)
        _require_url("endpoint", self.endpoint, KEY_VARIABLE)
        _require_url("source_endpoint", self.source_endpoint, SOURCE_KEY_VARIABLE)
        if self.source_endpoint and not self.tasks:
            raise BadInput("validate.source_endpoint only answers validate.tasks, and there are none.")
        if self.max_kl is not None:
            require_between("validate.max_kl", self.max_kl, 0, 100)
        if self.max_perplexity is not None:
            require_between("validate.max_perplexity", self.max_perplexity, 1, 1e9)
        self.tasks = list(dict.fromkeys(name if is_task_file(name) else name.strip() for name in self.tasks))
        if self.task_limit is not None:
            require_between("validate.task_limit", self.task_limit, 2, 1 << 30)
        if self.min_recovery is not None:
            require_between("validate.min_recovery", self.min_recovery, 0, 1)
            if not self.tasks:
                raise BadInput("validate.min_recovery needs validate.tasks, such as [gsm8k].")

    @property
    def files(self) -> list[Path]:
        """Return the user's files that the gate reads."""
        return [user_path(name) for name in (self.prompts, self.text, *filter(is_task_file, self.tasks)) if name]

    @property
    def flushes_subnormals(self) -> bool:
        """Say whether fp16 may be served on matrix units that take its subnormals as zero, as an MI200's do."""
        return self.hardware == "rocm" and "fp16" in self.dtypes

    @property
    def cards(self) -> tuple[str, ...]:
        return HARDWARE[1:] if self.hardware == "any" else (self.hardware,)

    @property
    def safest_dtype(self) -> str:
        return "bf16" if "bf16" in self.dtypes else self.dtypes[0]

    def settle_dtypes(self, refused: tuple[str, ...]) -> None:
        """Choose the dtypes once the model is known. The default leaves out those that engines refuse the source in."""
        if self.dtypes == [AUTO]:
            self.dtypes = [dtype for dtype in SERVING_DTYPES if dtype not in refused]
