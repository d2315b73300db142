"""Starts the tensor-parallel ranks, watches them, and leaves none behind."""

import os
import pickle
import selectors
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import quantgate
from quantgate.errors import RunFailed
from quantgate.progress import Advance
from quantgate.validate.generation import Outcome
from quantgate.validate.rank import FALLBACK_SUFFIX, JOB_FILE, RESULT_FILE, Job

# Importing torch from a cold disk gives no sign of life, whatever `validate.timeout` is.
STARTUP_SECONDS = 120


def run_ranks(job: Job, timeout: float, advance: Advance) -> tuple[dict[str, list[Outcome]], dict[str, str]]:
    """Return the outcomes by dtype, and by device why Triton was not used. `advance` gets 1 in all for each dtype."""
    with tempfile.TemporaryDirectory(prefix="quantgate-") as name, ExitStack() as stack:
        scratch = Path(name)
        (scratch / JOB_FILE).write_bytes(pickle.dumps(job))
        ranks = [stack.enter_context(_started(scratch, index)) for index in range(job.tp)]
        _supervise(ranks, scratch, timeout, advance)
        fallbacks = {path.stem: path.read_text() for path in scratch.glob(f"*{FALLBACK_SUFFIX}")}
        return pickle.loads((scratch / RESULT_FILE).read_bytes()), fallbacks


@contextmanager
def _started(scratch: Path, index: int) -> Iterator[tuple[subprocess.Popen[bytes], int]]:
    """Yield the process and the pipe that carries its heartbeat."""
    listen, speak = os.pipe()
    environment = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", **os.environ}
    # The rank must import this very copy of quantgate, installed or not.
    launcher = (
        "import runpy, sys; sys.path.append(sys.argv.pop()); "
        "runpy.run_module('quantgate.validate.rank', run_name='__main__')"
    )
    arguments = [str(scratch), str(index), str(speak), str(Path(quantgate.__file__).parents[1])]
    with (scratch / f"rank{index}.log").open("wb") as log:
        try:
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", launcher, *arguments],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[speak],
                env=environment,
            )
        finally:
            os.close(speak)
    with process:
        try:
            yield process, listen
        finally:
            process.kill()
            process.wait()
            os.close(listen)


def _supervise(
    ranks: list[tuple[subprocess.Popen[bytes], int]], scratch: Path, timeout: float, advance: Advance
) -> None:
    label = f"TP={len(ranks)}"
    patience, heard = max(timeout, STARTUP_SECONDS), time.monotonic()
    with selectors.DefaultSelector() as pipes:
        for index, (_, pipe) in enumerate(ranks):
            pipes.register(pipe, selectors.EVENT_READ, index)
        while True:
            for key, _ in pipes.select(0.1):
                beats = os.read(key.fd, 1 << 16).split()
                if not beats:
                    pipes.unregister(key.fd)
                    continue
                patience, heard = timeout, time.monotonic()
                if key.data == 0:
                    advance(sum(map(float, beats)))
            codes = [process.poll() for process, _ in ranks]
            if failed := [(code, index) for index, code in enumerate(codes) if code]:
                # A rank that was killed takes the others down with a plain error, so blame it first.
                code, index = min(failed)
                raise RunFailed(f"{label}: rank {index} {_cause_of_death(code, scratch / f'rank{index}.log')}")
            if all(code == 0 for code in codes):
                return
            if time.monotonic() - heard > patience:
                raise RunFailed(
                    f"{label}: a rank hangs; none has made progress for {patience:.0f} s. "
                    "If the machine is only slow, raise validate.timeout."
                )


def _cause_of_death(code: int, log: Path) -> str:
    if code < 0:
        hint = ", perhaps for lack of memory" if -code == signal.SIGKILL else ""
        return f"was killed by signal {-code} ({signal.strsignal(-code)}){hint}."
    last_lines = log.read_text(errors="replace").strip().splitlines()[-5:]
    return f"died with exit code {code}. Its last words:\n" + "\n".join(last_lines)
