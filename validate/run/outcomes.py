"""Keeps what a cell made of each probe in a file, until there is a verdict."""

import hashlib
import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from quantgate.checkpoint.files import flush
from quantgate.checkpoint.tensors import save_shard
from quantgate.evaluate.decoding import Fault, Outcome
from quantgate.evaluate.teacher_forcing import HiddenStates
from quantgate.model.structure.layout import Site

VERSION = 1


def outcome_file(folder: Path, conditions: Any) -> Path:
    """Name a cell's file after all that it depends on, so that those of other weights or probes are never found."""
    return folder / f"{hashlib.sha256(json.dumps([VERSION, conditions], sort_keys=True).encode()).hexdigest()}.cell"


def save_outcomes(outcomes: list[Outcome], path: Path) -> None:
    tensors = {
        f"{number}.{name}": tensor
        for number, outcome in enumerate(outcomes)
        for name, tensor in outcome.states._asdict().items()
    }
    partial = path.with_suffix(".partial")
    save_shard(tensors, partial, {"outcomes": json.dumps([[outcome.answer, outcome.fault] for outcome in outcomes])})
    flush(partial)
    partial.replace(path)


def load_outcomes(path: Path) -> list[Outcome] | None:
    """Read a cell's outcomes, or return None if the cell must be run."""
    try:
        with safe_open(path, "pt") as file:
            return [
                Outcome(
                    answer,
                    HiddenStates(*(file.get_tensor(f"{number}.{name}").clone() for name in HiddenStates._fields)),
                    fault and Fault(Site(*fault[0]), *fault[1:]),
                )
                for number, (answer, fault) in enumerate(json.loads(file.metadata()["outcomes"]))
            ]
    except (FileNotFoundError, SafetensorError):
        return None
