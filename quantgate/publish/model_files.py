"""Which files of a folder belong to the model. Only these are published."""

from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from quantgate.checkpoint.files import CARRIED_FILES, CONFIG, INDEX, SINGLE_FILE, TOOL_FILES, read_json

LEGAL_PATTERNS = tuple(pattern for pattern in CARRIED_FILES if pattern.endswith("*"))
# So that LICENSE_KEY.env is no licence.
LEGAL_SUFFIXES = ("", ".txt", ".md", ".rst", ".pdf", ".html", ".model")


def matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) and name.count("/") == pattern.count("/") for pattern in patterns)


def model_files(folder: Path, names: list[str]) -> list[str]:
    shards = read_json(folder / INDEX)["weight_map"].values() if INDEX in names else [SINGLE_FILE]
    known = {CONFIG, INDEX, *shards, *TOOL_FILES, *_named_code(folder, names)}

    def belongs(name: str) -> bool:
        if matches(name, LEGAL_PATTERNS):
            return PurePosixPath(name).suffix.lower() in LEGAL_SUFFIXES
        return name in known or matches(name, CARRIED_FILES)

    return [name for name in names if belongs(name)]


def _named_code(folder: Path, names: list[str]) -> set[str]:
    """What an `auto_map` points to, and what that imports. The files are only read."""
    from transformers.dynamic_module_utils import get_relative_imports

    coming = []
    for config in (read_json(folder / name) for name in (CONFIG, "tokenizer_config.json") if name in names):
        targets = config.get("auto_map") or {}
        for target in targets.values() if isinstance(targets, dict) else [targets]:
            coming += [str(entry).rpartition(".")[0] for entry in (target if isinstance(target, list) else [target])]
    found: set[str] = set()
    while coming:
        if (name := f"{coming.pop()}.py") in names and name not in found:
            found.add(name)
            coming += get_relative_imports(folder / name)
    return found
