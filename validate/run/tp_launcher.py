"""Starts the tensor-parallel ranks, watches them, and leaves none behind."""

import gc
import json
import os
import pickle
import selectors
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
import torch.distributed as dist

import quantgate
from quantgate.core.errors import RunFailed, quoted
from quantgate.core.progress import Advance
from quantgate.validate.run.tp_worker import JOB_FILE, PEAK_SUFFIX, TpJob, main

# Importing torch from a cold disk gives no sign of life, whatever `validate.timeout` is.
STARTUP_SECONDS = 120


class RunningRank(NamedTuple):
    number: int
    process: psutil.Process
    # Its heartbeats come through this.
    pipe: int
    log: Path


def run_ranks(jobs: list[TpJob], timeout: float, advance: Advance) -> int | None:
    """Run the jobs side by side, and return the ranks' peak bytes on the fullest GPU, if they use any.

    `advance` gets 1 in all for each dtype.
    """
    with ExitStack() as stack:
        lifeline, held = os.pipe()
        for descriptor in (lifeline, held):
            stack.callback(os.close, descriptor)
        ranks: list[RunningRank] = []
        for job in jobs:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="quantgate-")))
            (scratch / JOB_FILE).write_bytes(pickle.dumps(job))
            for index in range(job.tp):
                listen, speak = os.pipe()
                stack.callback(os.close, listen)
                with open(speak, "wb"), (log := scratch / f"rank{index}.log").open("wb") as file:  # noqa: PTH123
                    start = partial(_fork, held) if can_fork(job) else _spawn
                    process = start(scratch, index, lifeline, speak, file.fileno())
                    stack.callback(_end, process)
                ranks.append(RunningRank(index, process, listen, log))
        _supervise(ranks, f"TP={jobs[0].tp}", timeout, advance)
        peaks: Counter[str] = Counter()
        for path in (path for rank in ranks if (path := rank.log.with_suffix(PEAK_SUFFIX)).exists()):
            peaks.update(json.loads(path.read_text()))
        return max(peaks.values(), default=None)


def can_fork(job: TpJob) -> bool:
    """A fork spares each rank seconds of imports. CUDA, OpenMP's threads and a process group do not survive one."""
    return sys.platform == "linux" and job.threads == 1 and not (torch.cuda.is_available() or dist.is_initialized())


def _fork(held: int, scratch: Path, index: int, lifeline: int, speak: int, log: int) -> psutil.Process:
    if pid := os.fork():
        return psutil.Process(pid)
    try:
        # A collection would walk all the parent's objects, and so copy their pages.
        gc.freeze()
        os.close(held)
        for standard, descriptor in enumerate((lifeline, log, log)):
            os.dup2(descriptor, standard)
        main(scratch, index, speak)
    finally:
        os._exit(1)


def _exit_code(process: psutil.Process) -> int | None:
    with suppress(psutil.TimeoutExpired):
        return process.wait(0)
    return None


def _end(process: psutil.Process) -> None:
    with suppress(psutil.NoSuchProcess):
        process.kill()
    process.wait()


def _spawn(scratch: Path, index: int, lifeline: int, speak: int, log: int) -> psutil.Process:
    # The rank must import this very copy of quantgate, installed or not.
    launcher = (
        "import runpy, sys; sys.path.append(sys.argv.pop()); "
        "runpy.run_module('quantgate.validate.run.tp_worker', run_name='__main__')"
    )
    arguments = [str(scratch), str(index), str(speak), str(Path(quantgate.__file__).parents[1])]
    command = [sys.executable, "-P", "-c", launcher, *arguments]
    return psutil.Popen(command, stdin=lifeline, stdout=log, stderr=log, pass_fds=[speak])


def _supervise(ranks: list[RunningRank], label: str, timeout: float, advance: Advance) -> None:
    patience, heard = max(timeout, STARTUP_SECONDS), time.monotonic()
    with selectors.DefaultSelector() as pipes:
        for rank in ranks:
            pipes.register(rank.pipe, selectors.EVENT_READ, rank.number)
        while True:
            for key, _ in pipes.select(0.1):
                beats = os.read(key.fd, 1 << 16).split()
                if not beats:
                    pipes.unregister(key.fd)
                    continue
                patience, heard = timeout, time.monotonic()
                if key.data == 0:
                    advance(sum(map(float, beats)))
            codes = [_exit_code(rank.process) for rank in ranks]
            if failed := [(code, rank.number, rank.log) for rank, code in zip(ranks, codes, strict=True) if code]:
                # A rank that was killed takes the others down with a plain error, so blame it first.
                code, index, log = min(failed)
                raise RunFailed(f"{label}: rank {index} {_cause_of_death(code, log)}")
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
    return f"died with exit code {code}. Its last words:" + quoted("\n".join(last_lines))
