"""Reads a nightly suite."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any, NamedTuple
from unicodedata import normalize

import yaml

from quantgate.config.compose import SHIPPED, find_yaml
from quantgate.core.errors import BadInput, choose
from quantgate.core.text import read_yaml

SUITE_VERSION = 1
MAX_ENTRIES = 256
ENTRY_KEYS = ("name", "recipe", "checkpoint", "endpoint", "overrides")


class Entry(NamedTuple):
    name: str
    arguments: tuple[str, ...]

    @property
    def definition(self) -> str:
        return hashlib.sha256(json.dumps(self.arguments).encode()).hexdigest()[:16]


def load_suite(name: str) -> tuple[Path, list[Entry]]:
    """Read a suite. An entry's overrides are checked only when it runs, so that they break only that entry."""
    path = find_yaml(name, "suite", SHIPPED / "suites")
    try:
        content = yaml.safe_load(read_yaml(path, lambda key: key != "version"))
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise BadInput(f"{path} cannot be read as YAML: {' '.join(str(error).split()):.300}") from error
    if isinstance(content, dict):
        fields = _fields(content, ("version", "entries"), str(path))
        if (version := fields.get("version", SUITE_VERSION)) != SUITE_VERSION:
            raise BadInput(f"{path} is a version {version!r:.20} suite; this quantgate reads {SUITE_VERSION}.")
        content = fields.get("entries")
    if not isinstance(content, list) or not 0 < len(content) <= MAX_ENTRIES:
        raise BadInput(f"{path} should be a list of 1 to {MAX_ENTRIES} entries, such as `- recipe: smollm2-135m-g32`.")
    entries: dict[str, Entry] = {}
    for number, written in enumerate(content, 1):
        entry = _entry(written, f"{path}, entry {number}")
        if entries.setdefault(entry.name.lower(), entry) is not entry:
            raise BadInput(f"{path}, entry {number}: another entry is called {entry.name}. Give it a `name`.")
    return path, list(entries.values())


def _fields(written: dict[Any, Any], keys: tuple[str, ...], place: str) -> dict[str, Any]:
    return {choose(f"{place}: key", str(key), keys): value for key, value in written.items() if value is not None}


def _entry(written: Any, place: str) -> Entry:
    fields = _fields(written, ENTRY_KEYS, place) if isinstance(written, dict) else {}
    if ("recipe" in fields) == ("checkpoint" in fields):
        raise BadInput(f"{place} needs either `recipe` or `checkpoint`. An `endpoint` is judged against one of them.")
    overrides = fields.pop("overrides", [])
    if not isinstance(overrides, list) or not all(
        isinstance(override, str) and "=" in override for override in overrides
    ):
        raise BadInput(f"{place}: `overrides` is a list of key=value, one on each line, or in quotes.")
    if not all(isinstance(value, str) for value in fields.values()):
        raise BadInput(f"{place}: `name`, `recipe`, `checkpoint` and `endpoint` each take one word.")
    target = str(fields.get("recipe") or fields.get("checkpoint"))
    overrides = overrides + ([f"validate.endpoint={fields['endpoint']}"] if "endpoint" in fields else [])
    # macOS writes an accent as a character of its own, which is no letter.
    name = normalize("NFC", fields.get("name") or re.sub(r"[^\w.-]+", "-", Path(target).name.removesuffix(".yaml")))
    if not re.fullmatch(r"\w[\w .-]{0,99}", name):
        raise BadInput(f"{place}: the name {name!r:.120} cannot be a folder's. Give it a plain `name`.")
    if "recipe" in fields:
        # A rebuild is judged, and never published: its comparison with the baseline is still to come.
        return Entry(
            name, ("quantize", "--", target, *overrides, "overwrite=true", "validate.enabled=true", "push.repo=null")
        )
    return Entry(name, ("validate", "--", target, *overrides))
