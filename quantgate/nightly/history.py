"""The nightly history: one JSON line for each entry and night, only ever appended."""

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from quantgate.core.errors import BadInput
from quantgate.core.stored_files import from_json, reading

HISTORY_VERSION = 1
RECORD_START = b'{"version"'


@dataclass(kw_only=True)
class Record:
    version: int = HISTORY_VERSION
    night: str
    name: str
    # A hash of the entry. An edited entry starts without a baseline.
    definition: str
    status: Literal["good", "regressed", "broken"]
    exit_code: int
    figures: dict[str, float] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    baseline: str | None = None  # Its night.
    problems: list[str] = field(default_factory=list)
    changes: list[str] = field(default_factory=list)


def read_history(path: Path) -> list[Record]:
    records = []
    for number, line in enumerate(path.read_bytes().splitlines() if path.exists() else [], 1):
        with reading(path, f"Mend or delete its line {number}."):
            if not _is_cut(line):
                content = json.loads(line)
                if content["version"] != HISTORY_VERSION:
                    version = f"{content['version']!r:.40}"
                    raise BadInput(f"{path} is of version {version}; this quantgate reads {HISTORY_VERSION}.")
                records.append(from_json(Record, content))
    return records


def _is_cut(line: bytes) -> bool:
    """A kill can cut a line short, and a power cut leave zeros. The next record starts a line of its own."""
    try:
        json.loads(line)
    except ValueError:
        return RECORD_START.startswith(line.strip(b"\0 \t")[: len(RECORD_START)])
    return False


def append_record(path: Path, record: Record) -> None:
    with path.open("a+b") as file:
        file.seek(max(0, file.tell() - 1))
        start = b"" if file.read(1) in (b"", b"\n") else b"\n"
        file.write(start + json.dumps(asdict(record)).encode() + b"\n")
        file.flush()
        os.fsync(file.fileno())


def last_good(history: list[Record], name: str, definition: str) -> Record | None:
    alike = (record for record in reversed(history) if (record.name, record.definition) == (name, definition))
    return next((record for record in alike if record.status == "good"), None)
