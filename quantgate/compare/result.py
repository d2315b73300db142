"""A comparison of checkpoints, and its JSON form. Importable without torch."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from quantgate.report.schema import strict_json

COMPARISON_VERSION = 1
CONFIDENCE = 0.95


@dataclass(frozen=True, kw_only=True)
class Standing:
    """One checkpoint's figures. KL is from the source, in nats for each token."""

    name: str
    folder: str
    bytes: int
    kl: float
    # Half of its confidence interval.
    kl_margin: float
    kl_p99: float
    # For each kind of the built-in text.
    kl_by_kind: dict[str, float]
    top1: float
    perplexity: float
    headroom: float


@dataclass(frozen=True, kw_only=True)
class Difference:
    """How much more KL one checkpoint has than a better one, on the same tokens."""

    worse: str
    better: str
    kl: float
    # Half of an interval that holds for all pairs at once.
    margin: float
    is_real: bool


@dataclass(frozen=True, kw_only=True)
class Comparison:
    version: int = COMPARISON_VERSION
    source: str
    text: str
    tokens: int
    windows: int
    source_perplexity: float
    # From the least KL to the most.
    standings: list[Standing]
    differences: list[Difference]
    warnings: list[str] = field(default_factory=list)
    folder: Path

    def difference(self, worse: Standing, better: Standing) -> Difference:
        return next(found for found in self.differences if (found.worse, found.better) == (worse.name, better.name))

    def to_json(self) -> str:
        return json.dumps(strict_json(asdict(self) | {"folder": str(self.folder)}), indent=1, allow_nan=False) + "\n"
