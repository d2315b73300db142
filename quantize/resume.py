"""Keeps what an unfinished job has done. A block counts once `state.json` names it, and all before it is durable."""

import shutil
from dataclasses import asdict, dataclass, field
from pathlib import Path

from quantgate.checkpoint.files import hash_files, read_json, write_json
from quantgate.core.errors import BadInput
from quantgate.core.stored_files import from_json, reading
from quantgate.core.wording import describe_site
from quantgate.model.structure.spec import ModelSpec
from quantgate.quantize.plan import SchemePlan
from quantgate.quantize.settings import QuantizeSettings
from quantgate.report.schema import AddedError, FitRecord, Overflow, PlanEntry

VERSION = 1


@dataclass
class SolverLog:
    # Where the solver departed from the recipe: the damping that it needed, by module,
    raised_damping: dict[str, float] = field(default_factory=dict)
    # and the experts that it lent tokens to, with the number that chose them.
    starved_experts: dict[str, int] = field(default_factory=dict)
    # The first point at which calibration passed fp16's largest number.
    overflow: Overflow | None = None
    added_errors: list[AddedError] = field(default_factory=list)

    def ranking(self) -> list[AddedError]:
        total = sum(entry["error"] for entry in self.added_errors) or 1.0
        ranked = sorted(self.added_errors, key=lambda entry: -entry["error"])
        return [{**entry, "share": entry["error"] / total} for entry in ranked]

    def check(self) -> None:
        """Raise now what a damaged log would raise only after the last block."""
        self.ranking()
        if self.overflow:
            describe_overflow(self.overflow)


def left_undone(spec: ModelSpec, settings: QuantizeSettings, plan: SchemePlan) -> list[str]:
    """Return what the recipe asked for, and this model does not allow."""
    undone = []
    if not spec.family and settings.method == "awq":
        undone.append("This model type has no entry, so AWQ moved no factors and only clipped. method=gptq loses less.")
    elif not spec.family and any(map(settings.smooths, set(plan.schemes.values()))):
        undone.append("This model type has no entry, so its activations were not smoothed.")
    has_experts = any(linear.expert is not None and name in plan.schemes for name, linear in spec.linears())
    if has_experts and settings.effort == "max":
        undone.append(
            "Each expert sees too few tokens for an output Hessian of its own, or for a refit. With effort=max, the "
            "last linears of a block's experts shared one Hessian, and their other linears were solved without."
        )
    if has_experts and settings.fit:
        undone.append("The experts' KL was predicted as if their inputs were not correlated, which overstates it.")
    return undone


def describe_overflow(overflow: Overflow) -> str:
    site = describe_site(overflow["module"], overflow["place"])
    return (
        f"The model overflows fp16 on the calibration data: {site} reaches {overflow['peak']:,.0f}. "
        "It will need repair.enabled=true or validate.dtypes=[bf16]. Both reuse this work."
    )


@dataclass
class State:
    # Changes with anything that changes the weights.
    job: str
    version: int = VERSION
    # The text that the model wrote for calibration.data=self.
    sequences: list[list[int]] | None = None
    # The SHA-256 of each finished block's file.
    shards: dict[str, str] = field(default_factory=dict)
    log: SolverLog = field(default_factory=SolverLog)
    plan: list[PlanEntry] | None = None
    # What `fit` has chosen.
    fit: FitRecord | None = None
    seconds: float = 0.0


class Unfinished:
    NAMES = ("weights", "streams", "hessians", "state.json", ".state.json.partial")

    def __init__(self, folder: Path) -> None:
        self.folder, self.weights, self.streams = folder, folder / "weights", folder / "streams"
        self.hessians, self.file = folder / "hessians", folder / "state.json"

    def state(self) -> State | None:
        if not self.file.exists():
            return None
        with reading(self.file, "Start again with resume=false."):
            content = read_json(self.file, limit=None)
            if content["version"] == VERSION:
                state = from_json(State, content)
                state.log.check()
                if any(not tokens or min(tokens) < 0 for tokens in state.sequences or ()):
                    raise ValueError("its sequences are not tokens")
                return state
        raise BadInput(f"{self.file} is not of version {VERSION}. Upgrade quantgate, or start again with resume=false.")

    def open(self, job: str, plan: SchemePlan, overwrite: bool) -> State:
        state = self.state()
        if state and state.job == job and plan.agrees_with(state.plan) and self.weights.exists():
            return state
        if state and state.shards and self.weights.exists() and not overwrite:
            raise BadInput(
                f"{self.folder.parent} holds {len(state.shards)} finished blocks of a run with another source, data "
                "or settings. Finish that run, choose another output, or drop it with overwrite=true."
            )
        self.discard()
        self.weights.mkdir(parents=True)
        return State(job, plan=plan.to_json())

    def is_intact(self, state: State) -> bool:
        paths = [self.weights / name for name in state.shards]
        return all(path.is_file() for path in paths) and hash_files(self.weights, paths) == state.shards

    def keep_only(self, state: State) -> None:
        for path in (path for path in self.weights.iterdir() if path.name not in state.shards):
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    def save(self, state: State) -> None:
        write_json(self.file, asdict(state))

    def discard(self) -> None:
        self.file.unlink(missing_ok=True)
        shutil.rmtree(self.folder, ignore_errors=True)
