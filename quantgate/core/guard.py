"""Bounds the time and memory of library code that a stranger's config or chat template steers."""

import resource
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import psutil

from quantgate.core.errors import DamagedCheckpoint

SECONDS, EXTRA_BYTES = 4, 256 << 20
SECONDS_BETWEEN_LOOKS = 0.1
# The limit on memory is the whole process's. Of two threads that overlapped, the last would restore the other's.
_ONE_AT_A_TIME = threading.RLock()


class _TooSlow(BaseException):
    """No library's `except Exception` can swallow it."""


@contextmanager
def bounded(what: str, scale: int = 1) -> Iterator[None]:
    """Limit the time and memory of short work in pure Python. Only the main thread's time can be limited."""
    started, seconds, extra_bytes = time.thread_time(), scale * SECONDS, scale * EXTRA_BYTES

    def look(*unused: object) -> None:
        # This thread's CPU time, so that a busy or suspended machine refuses nothing.
        if time.thread_time() - started > seconds:
            raise _TooSlow

    try:
        with _ONE_AT_A_TIME, ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                handler = signal.signal(signal.SIGALRM, look)
                stack.callback(signal.setitimer, signal.ITIMER_REAL, *signal.getitimer(signal.ITIMER_REAL))
                stack.callback(signal.signal, signal.SIGALRM, handler or signal.SIG_DFL)
                stack.callback(signal.setitimer, signal.ITIMER_REAL, 0)
                signal.setitimer(signal.ITIMER_REAL, SECONDS_BETWEEN_LOOKS, SECONDS_BETWEEN_LOOKS)
            soft, hard = limits = resource.getrlimit(resource.RLIMIT_DATA)
            wanted = psutil.Process().memory_info().data + extra_bytes
            resource.setrlimit(resource.RLIMIT_DATA, (wanted if soft < 0 else min(soft, wanted), hard))
            try:
                yield
            finally:
                # First, since the rest of the clean-up needs memory.
                resource.setrlimit(resource.RLIMIT_DATA, limits)
    except _TooSlow:
        raise DamagedCheckpoint(f"{what} takes more than the limit of {seconds} s.") from None
    except MemoryError:
        raise DamagedCheckpoint(f"{what} takes more than the limit of {extra_bytes >> 20} MiB.") from None
