"""What an unfinished job has on disk. A block counts once `state.json` names it, and all before it is durable."""

import shutil
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from quantgate.checkpoint.files import hash_files, read_json, write_json
from quantgate.core.errors import BadInput
from quantgate.core.stored_files import from_json, reading
from quantgate.quantize.log import SolverLog

VERSION = 1


@dataclass
class State:
    # Changes with anything that changes the weights.
    job: str
    version: int = VERSION
    # The text that the model wrote for calibration.data=self.
    sequences: list[list[int]] | None = None
    # The SHA-256 of each finished block's file.
    shards: dict[str, str] = field(default_factory=dict)
    log: dict[str, Any] = field(default_factory=dict)
    seconds: float = 0.0


class Unfinished:
    NAMES = ("weights", "streams", "state.json", ".state.json.partial")

    def __init__(self, folder: Path) -> None:
        self.folder, self.weights, self.streams = folder, folder / "weights", folder / "streams"
        self.file = folder / "state.json"

    def state(self) -> State | None:
        if not self.file.exists():
            return None
        with reading(self.file, "Start again with resume=false."):
            content = read_json(self.file, limit=None)
            if content["version"] == VERSION:
                state = from_json(State, content)
                from_json(SolverLog, state.log).check()
                if any(not tokens or min(tokens) < 0 for tokens in state.sequences or ()):
                    raise ValueError("its sequences are not tokens")
                return state
        raise BadInput(f"{self.file} is not of version {VERSION}. Upgrade quantgate, or start again with resume=false.")

    def open(self, job: str, overwrite: bool) -> State:
        state = self.state()
        if state and state.job == job and self.weights.exists():
            return state
        if state and state.shards and self.weights.exists() and not overwrite:
            raise BadInput(
                f"{self.folder.parent} holds {len(state.shards)} finished blocks of a run with another source, data "
                "or settings. Finish that run, choose another output, or drop it with overwrite=true."
            )
        self.discard()
        self.weights.mkdir(parents=True)
        return State(job)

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
