"""Whether files may be published. Nothing overrides this, and it makes no request."""

import re
from collections.abc import Iterable
from pathlib import Path

from quantgate.checkpoint.files import hash_files
from quantgate.report.schema import Report


def source_repositories(names: Iterable[str | None]) -> list[str]:
    """The Hub ids among a source's names. A folder in the download cache tells the one that it came from."""
    found = []
    for name in filter(None, names):
        cached = re.search(r"/models--([^/]+)/snapshots/", f"{Path(name).expanduser().resolve()}/")
        found.append(cached[1].replace("--", "/") if cached else name.strip().rstrip("/"))
    return [name for name in dict.fromkeys(found) if re.fullmatch(r"(?a)\w[\w.-]*(/\w[\w.-]*)?", name)]


def source_objection(repo: str, sources: list[str]) -> str | None:
    """The Hub ignores letter case."""
    if repo.lower() in map(str.lower, sources):
        return f"{repo} is the source model's repository, whose weights a push would delete. Choose another repo"
    return None


def objection(report: Report, weights: Path) -> str | None:
    if report.verdict != "accepted":
        return f"the report says {report.verdict}, and only accepted weights are published"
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
    return None
