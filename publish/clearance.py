"""Whether files may be published. Nothing overrides this, and it makes no request."""

from pathlib import Path

from quantgate.checkpoint.files import hash_files
from quantgate.validate.report import Report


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
