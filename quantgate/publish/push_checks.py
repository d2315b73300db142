"""Decides whether weights may be published, and which files belong to them. Nothing overrides this."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from quantgate.checkpoint.files import CARRIED_FILES, CONFIG, INDEX, SINGLE_FILE, TOOL_FILES, hash_files, read_json
from quantgate.core.model_names import hub_id_and_revision
from quantgate.core.text import user_path
from quantgate.model.structure.config import CONFIG_DTYPES, stated_dtype
from quantgate.report.schema import EngineRow, Report

LEGAL_PATTERNS = tuple(pattern for pattern in CARRIED_FILES if pattern.endswith("*"))
# So that LICENSE_KEY.env is no licence.
LEGAL_SUFFIXES = ("", ".txt", ".md", ".rst", ".pdf", ".html", ".model")


def source_repositories(names: Iterable[str | None]) -> list[str]:
    """Return the Hub ids among a source's names. A folder in the download cache tells the one that it came from."""
    found = []
    for name in filter(None, names):
        cached = re.search(r"/models--([^/]+)/snapshots/", f"{user_path(name).resolve()}/")
        found.append(cached[1].replace("--", "/") if cached else hub_id_and_revision(name)[0].strip().rstrip("/"))
    return [name for name in dict.fromkeys(found) if re.fullmatch(r"(?a)\w[\w.-]*(/\w[\w.-]*)?", name)]


def source_objection(repo: str, sources: list[str]) -> str | None:
    """Object to a push into the source's own repository, in any letter case, as the Hub ignores it."""
    if repo.lower() in map(str.lower, sources):
        return f"{repo} is the source model's repository, whose weights a push would delete. Choose another repo"
    return None


def objection(report: Report, weights: Path) -> str | None:
    if report.verdict != "accepted":
        return f"the report says {report.verdict}, and only accepted weights are published"
    if report.basis:
        return "the verdict rests on a server's answers alone, and quantgate has not run the weights"
    if report.rejections or not report.cells or not all(cell.passed for cell in report.cells):
        return "the report says accepted, but its own findings and cells do not"
    if not report.recipe.get("validate", {}).get("language"):
        return "it was accepted with validate.language=false, which is for test models"
    if not weights.is_dir():
        return f"the accepted weights are no longer in {weights}"
    found = hash_files(weights)
    for name in sorted(found.keys() | report.files.keys()):
        if found.get(name) != report.files.get(name):
            change = "added" if name not in report.files else "edited" if name in found else "deleted"
            return f"{name} was {change} after the verdict"
    # A server that was started on these files has loaded them.
    was_served = any(cell.server and cell.tp for cell in report.cells)
    return _dtype_objection(report, weights) or (None if was_served else engine_objection(report.engines))


def _dtype_objection(report: Report, weights: Path) -> str | None:
    """Engines pick the config's dtype. Where that has no 16 bits, they pick either by the card."""
    stated, passed = stated_dtype(read_json(weights / CONFIG)), {cell.dtype for cell in report.cells}
    picked = [dtype for dtype, name in CONFIG_DTYPES.items() if name == stated] or list(CONFIG_DTYPES)
    if missing := [dtype for dtype in picked if dtype not in passed]:
        return (
            f"by config.json, an engine may serve it in {missing[0]}, in which it has not passed. `quantgate repair` "
            "with the same validate.dtypes writes a copy whose config names a dtype that has"
        )
    return None


def engine_objection(table: list[EngineRow]) -> str | None:
    if any(row["loads"] == "yes" for row in table):
        return None
    return "no engine is known to load these files. Choose another format, or show that one does with validate.serve"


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
    """Return what an `auto_map` points to, and what that imports. The files are only read."""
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
