"""Defines the report of a run, and its JSON form.

Its nested records are plain dictionaries at run time. A key that is not required may be missing from the report of an
earlier release, and an infinite figure is stored as null.
"""

import json
import math
import platform
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict

from quantgate import __version__
from quantgate.core.errors import BadInput
from quantgate.core.stored_files import from_json, reading

SCHEMA = 1
# Less fp16 headroom than this gets a warning.
WARN_HEADROOM = 2.0
# The check that validate.require_proof adds, and the statuses of `Report.proof`.
PROOF, PROVED, UNPROVED = "proof", "proved", "unproved"
# Findings that a factor or padding can answer. Any other rejection is about what the weights mean.
CURABLE_CHECKS = ("overflow", "range", "kernel", "engine", "fused", PROOF)
# A repair mends some of what this check finds in the files beside the weights.
METADATA = "metadata"
DAMAGED_REPORT = "Move it away, or choose another output."
Verdict = Literal["accepted", "rejected", "unvalidated"]
LIBRARIES = ("torch", "triton", "transformers", "safetensors", "huggingface_hub", "datasets", "hydra-core")
DRIVERS = ("nvidia", "amdgpu")


class Origin(TypedDict):
    name: str
    commit: str | None
    folder: str
    # If it is a LoRA adapter, the Hub id or the folder of the model that it was merged into.
    base: NotRequired[str]


class CheckpointRecord(TypedDict, total=False):
    name: str
    commit: str | None
    folder: str
    model_type: str
    schemes: list[dict[str, Any]]
    kv_cache: str
    # Of its safetensors files, and of the source's.
    bytes: int
    source_bytes: int
    # The engines that served it.
    run_on: list[str]
    idle_experts: list[str]
    saturation_kl: dict[str, float]


class Unchecked(TypedDict):
    what: str
    why: str


class PlanEntry(TypedDict):
    # The fields of a `Scheme`, or None for 16 bits.
    scheme: dict[str, Any] | None
    modules: list[str]


class Overflow(TypedDict):
    module: str
    place: str
    peak: float


class AddedError(TypedDict):
    modules: list[str]
    weights: int
    error: float
    share: NotRequired[float]


class FittedModule(TypedDict):
    name: str
    # None for the head and the embedding.
    block: int | None
    weights: int
    bytes: int
    predicted_kl: float


class FitRecord(TypedDict):
    # The most that the weights' files may take, and at most what they do take.
    budget_bytes: int
    bytes: int
    predicted_kl: float
    # The bytes and the predicted KL of the best choice at other sizes.
    curve: list[list[float]]
    modules: list[FittedModule]
    # The choice, as entries of `modules.*`.
    exceptions: dict[str, list[str]]


class QuantizationRecord(TypedDict, total=False):
    fingerprint: str
    plan: list[PlanEntry]
    fit: FitRecord
    mended: list[str]
    calibration: dict[str, Any] | None
    widest_input: int
    left_undone: list[str]
    raised_damping: dict[str, float]
    starved_experts: dict[str, int]
    overflow: Overflow | None
    ranking: list[AddedError]
    ranks: int
    seconds: float
    peak_gpu_bytes: int | None
    was_accepted: bool


class RewriteRecord(TypedDict):
    kind: str
    description: str
    headroom_before: NotRequired[float]
    headroom_after: NotRequired[float | None]
    settled_for_less: NotRequired[bool]
    sizes: NotRequired[dict[str, int]]


class RepairRecord(TypedDict, total=False):
    rewrites: list[RewriteRecord]
    kl: float | None
    loaded_kl: dict[str, float]
    # By dtype, of the "old" and the "new" weights. None if they overflow in it.
    served_kl: dict[str, dict[str, float | None]]
    flushed_kl: float
    relies_on_subnormals: bool
    seconds: float
    rejected_before: list[str]
    mended: list[str]


class ProofRecord(TypedDict):
    status: str
    bound: float | None
    module: str
    why: str
    limit: float
    searched: dict[str, Any] | None
    blocks: list[dict[str, Any]]


class Quality(TypedDict, total=False):
    text: str
    tokens: int
    kl_source: float | None
    top1_source: float | None
    perplexity: float | None
    perplexity_source: float | None


class TaskScore(TypedDict):
    task: str
    metric: str
    documents: int
    score: float
    standard_error: float
    source_score: float | None
    recovery: float | None
    run_by: str
    # Whether the prompts went through the chat template.
    chat: NotRequired[bool]


class EngineRow(TypedDict):
    engine: str
    version: str
    tp: int
    loads: str
    reasons: list[str]
    basis: NotRequired[str]
    note: NotRequired[str | None]


class Sighting(TypedDict):
    """Names a site, and the token at which its figure was seen."""

    module: str
    place: str
    probe: str
    token: int


class RangeEntry(Sighting):
    tp: int
    peak: float
    headroom: float


class SaturationEntry(Sighting):
    share: float
    tokens: int


class ModuleEntry(TypedDict, total=False):
    """Has the fields of a `ModuleError`."""

    module: str
    error: float
    predicted: float
    worst_channel: float
    worst_empty_channel: float
    worst_gain: float
    worst_weight: float
    gain: float
    offset: float


class AnswerEntry(TypedDict):
    cell: str
    probe: str
    from_user: bool
    prompt: str
    answer: str
    finite: bool
    failed: bool
    reference: str | None


@dataclass(frozen=True, kw_only=True)
class Finding:
    check: str
    severity: Literal["reject", "warn"] = "reject"
    message: str
    advice: str | None = None
    module: str | None = None
    dtype: str | None = None
    tp: int | None = None
    prompts: str | None = None
    server: str | None = None
    weight_only: str | None = None
    probe: str | None = None
    token: int | None = None  # Its position, from 0.
    emulated: bool | None = None


@dataclass(frozen=True, kw_only=True)
class Cell:
    # None only for a server that does not tell them.
    dtype: str | None
    tp: int | None
    prompts: str
    passed: bool
    server: str | None = None
    # The numbers whose activations stayed in 16 bits, as on a card without kernels for them, such as "NVFP4".
    weight_only: str | None = None
    metrics: dict[str, float | None] = field(default_factory=dict)
    # For each reference: [position, mean KL] along the probes.
    drift: dict[str, list[list[float | None]]] = field(default_factory=dict)

    @property
    def label(self) -> str:
        mode = self.weight_only and f"{self.weight_only} weight-only"
        return " ".join(
            filter(None, (self.dtype, f"TP={self.tp}" if self.tp else "", mode, self.server and f"on {self.server}"))
        )

    def produced(self, finding: Finding) -> bool:
        return all(getattr(finding, key) == value for key, value in self.key.items())

    @property
    def key(self) -> dict[str, Any]:
        """Return the fields that its findings share."""
        return {key: getattr(self, key) for key in ("dtype", "tp", "prompts", "server", "weight_only")}


@dataclass(kw_only=True)
class Report:
    schema: int = SCHEMA
    verdict: Verdict = "unvalidated"
    # What the verdict rests on, if that is less than the whole gate.
    basis: str | None = None
    created: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))
    checkpoint: CheckpointRecord = field(default_factory=CheckpointRecord)
    source: Origin | None = None
    cells: list[Cell] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    unchecked: list[Unchecked] = field(default_factory=list)
    files: dict[str, str] = field(default_factory=dict)
    # The words after `quantgate` that run it again.
    command: list[str] = field(default_factory=list)
    recipe: dict[str, Any] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    device: str = ""
    kernels: str = ""
    seconds: dict[str, float] = field(default_factory=dict)
    # Of the gate, on its fullest card. None without a GPU.
    peak_gpu_bytes: int | None = None
    quantization: QuantizationRecord | None = None
    repair: RepairRecord | None = None
    # None if the checkpoint could not be run, and in reports from before there was a proof.
    proof: ProofRecord | None = None
    quality: Quality = field(default_factory=Quality)
    tasks: list[TaskScore] = field(default_factory=list)
    engines: list[EngineRow] = field(default_factory=list)
    ranges: list[RangeEntry] = field(default_factory=list)
    saturation: list[SaturationEntry] = field(default_factory=list)
    modules: list[ModuleEntry] = field(default_factory=list)
    answers: list[AnswerEntry] = field(default_factory=list)

    @property
    def rejections(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "reject"]

    @property
    def causes(self) -> list[Finding]:
        """Return the rejections that a repair must answer.

        What a server does with a faulty checkpoint follows from them.
        """
        return [finding for finding in self.rejections if not finding.server] or self.rejections

    @property
    def may_be_repaired(self) -> bool:
        return all(finding.check in (*CURABLE_CHECKS, METADATA) for finding in self.causes)

    @property
    def warnings(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "warn"]

    def reject(self, finding: Finding) -> None:
        self.findings.append(finding)
        self.verdict = "rejected"

    def note_fallback(self, device: str, reason: str) -> None:
        finding = Finding(check="device", severity="warn", message=f"{device} ran PyTorch's kernels, since {reason}.")
        if finding not in self.findings:
            self.findings.append(finding)

    def note_gpu_peak(self, size: int | None) -> None:
        if size is not None:
            self.peak_gpu_bytes = max(size, self.peak_gpu_bytes or 0)

    def failed_checks(self, cell: Cell) -> list[str]:
        return list(dict.fromkeys(finding.check for finding in self.rejections if cell.produced(finding)))

    def leave_unchecked(self, what: str, why: str) -> None:
        self.unchecked.append({"what": what, "why": why})

    def to_json(self) -> str:
        content = asdict(self)
        content["findings"] = [
            {key: value for key, value in finding.items() if value is not None} for finding in content["findings"]
        ]
        for cell in (cell for cell in content["cells"] if cell["weight_only"] is None):
            del cell["weight_only"]
        return json.dumps(strict_json(content), indent=1, allow_nan=False) + "\n"

    @classmethod
    def load(cls, path: Path) -> "Report":
        try:
            text = Path(path).read_bytes()
        except OSError as error:
            raise BadInput(f"{path} is not a readable report: {error.strerror}.") from error
        with reading(Path(path), DAMAGED_REPORT):
            content = json.loads(text)
            if content["schema"] != SCHEMA:
                raise BadInput(f"{path} has schema {content['schema']!r:.40}; this quantgate reads {SCHEMA}.")
            return cls.from_json(content)

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Report":
        if missing := sorted({"verdict", "cells", "findings"} - content.keys()):
            raise KeyError(missing[0])
        return from_json(cls, content)


def strict_json(value: Any) -> Any:
    """Replace each NaN and infinity by null, since JSON has neither."""
    if isinstance(value, dict):
        return {key: strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def installed_versions() -> dict[str, str]:
    found = {name: package.version for name in LIBRARIES for package in list(metadata.distributions(name=name))[:1]}
    drivers = {name: Path("/sys/module", name, "version") for name in DRIVERS}
    found |= {f"{name} driver": path.read_text().strip() for name, path in drivers.items() if path.exists()}
    return {"quantgate": __version__, "python": platform.python_version(), **found}
