"""Shows progress on standard error, as bars on a terminal and as plain lines elsewhere."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta

from rich import progress as bars
from rich.console import Console

from quantgate.core.text import printable, write_out

Advance = Callable[[float], None]
SECONDS_BETWEEN_LINES = 15


class Progress:
    def __init__(self, *, visible: bool) -> None:
        self.visible = visible

    def note(self, message: str) -> None:
        if self.visible:
            write_out(sys.stderr, f"{printable(message)}\n")

    def stage(self, label: str, total: float) -> AbstractContextManager[Advance]:
        """Yield a function to call with each amount of work done, of `total` in all."""
        if not self.visible:
            return nullcontext(lambda amount: None)
        return _bar(label, total) if sys.stderr.isatty() else self._lines(label, total)

    @contextmanager
    def _lines(self, label: str, total: float) -> Iterator[Advance]:
        started = printed = time.monotonic()
        done = 0.0

        def advance(amount: float) -> None:
            nonlocal done, printed
            done += amount
            now = time.monotonic()
            if 0 < done < total and now - printed >= SECONDS_BETWEEN_LINES:
                printed = now
                left = (now - started) * (total - done) / done
                self.note(f"{label}: {done / total:.0%}, about {_clock(left)} left")

        self.note(f"{label}: started")
        yield advance
        self.note(f"{label}: done in {_clock(time.monotonic() - started)}")


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


@contextmanager
def _bar(label: str, total: float) -> Iterator[Advance]:
    with bars.Progress(
        bars.TextColumn("{task.description:<26}", markup=False),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TimeRemainingColumn(elapsed_when_finished=True),
        console=Console(stderr=True),
        refresh_per_second=2,
        # A block of a large model takes minutes, far more than the default window.
        speed_estimate_period=3600,
    ) as display:
        task = display.add_task(printable(label), total=total)
        yield lambda amount: display.advance(task, amount)
        display.update(task, completed=total)
