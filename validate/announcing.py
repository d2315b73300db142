"""Prints findings while the gate is still running."""

from collections import Counter
from collections.abc import Iterable

from quantgate.core.progress import Progress
from quantgate.report.schema import Finding

MAX_OF_A_CHECK = 3


class Announcer:
    """Prints each fault once, however many cells meet it, and only the first few of one check."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._told: set[tuple[str, str, str]] = set()
        self._counts: Counter[str] = Counter()

    def __call__(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            label = f"{'FAIL' if finding.severity == 'reject' else 'warn'} {finding.check}"
            key = (finding.severity, finding.check, finding.module or finding.message)
            if key not in self._told and self._counts[label] < MAX_OF_A_CHECK:
                self._told.add(key)
                self._counts[label] += 1
                place = " ".join(filter(None, (finding.dtype, f"TP={finding.tp}" if finding.tp else None)))
                self._progress.note(f"Found: {label}{f' ({place})' * bool(place)}: {finding.message}")
