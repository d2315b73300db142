"""Gets the replies of `validate.endpoint`, and of a server that `validate.serve` starts for each dtype and TP."""

import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import psutil

from quantgate.core.device import release_memory
from quantgate.core.errors import BadInput, RunFailed, quoted
from quantgate.core.progress import Progress
from quantgate.engines.rules import source_refusal
from quantgate.model.config import CONFIG_DTYPES
from quantgate.model.stored import StoredModel
from quantgate.report.schema import Report
from quantgate.validate.probes import Probe
from quantgate.validate.server.client import Endpoint, Reply
from quantgate.validate.settings import GateSettings

PRESETS = {
    "vllm": "vllm serve {checkpoint} --dtype {dtype} --tensor-parallel-size {tp} --max-model-len {length} "
    "--generation-config vllm --host 127.0.0.1 --port {port}"
}
SECONDS_TO_STOP = 15


class Session(NamedTuple):
    """What one server said. An endpoint does not tell its dtype and TP."""

    server: str
    dtype: str | None
    tp: int | None
    replies: list[Reply]


class DidNotStart(RunFailed):
    pass


def launch_command(serve: str) -> list[str]:
    """The words of the command, with the placeholders still in them. No shell ever sees it."""
    try:
        words = shlex.split(PRESETS.get(serve.lower(), serve))
    except ValueError as error:
        raise BadInput(f"validate.serve cannot be split into words: {error}.") from error
    for placeholder in ("{checkpoint}", "{port}"):
        if not any(placeholder in word for word in words):
            raise BadInput(f"validate.serve must be `vllm`, or a command that has {placeholder} in it.")
    program = shutil.which(words[0]) or shutil.which(words[0], path=Path(sys.executable).parent)
    if program is None:
        raise BadInput(f"validate.serve: the program {words[0]} is not installed.")
    return [program, *words[1:]]


def check_servers(settings: GateSettings) -> None:
    """Fail before the long part of a run."""
    if settings.serve:
        launch_command(settings.serve)
    if settings.endpoint:
        Endpoint(settings.endpoint, settings.timeout).choose_model([""])


def ask_servers(
    model: StoredModel, name: str, probes: list[Probe], settings: GateSettings, progress: Progress, report: Report
) -> Iterator[Session]:
    probes = [probe for probe in probes if probe.request is not None]

    def ask(
        endpoint: Endpoint, title: str, version: str | None = None, dtype: str | None = None, tp: int | None = None
    ) -> Session:
        endpoint.choose_model([name, str(model.folder)])
        server = f"{title} {endpoint.version() or version or '(version unknown)'}"
        with progress.stage(f"Asking {title}" + (f" in {dtype} at TP={tp}" if dtype else ""), 1) as advance:
            return Session(server, dtype, tp, endpoint.ask_all(probes, advance))

    if settings.endpoint:
        yield ask(Endpoint(settings.endpoint, settings.timeout, settings.endpoint_model), settings.endpoint)
    if not settings.serve:
        return
    command = launch_command(settings.serve)
    title = Path(command[0]).name
    length = min(model.architecture.context, 64 + max(len(probe.tokens) + probe.answer_tokens for probe in probes))
    for tp in settings.tp:
        for dtype in settings.dtypes:
            fields = {"checkpoint": model.folder, "dtype": CONFIG_DTYPES[dtype], "tp": tp, "length": length}
            # A command that cannot be told the dtype or TP must not be credited with them.
            told = {key: any(f"{{{key}}}" in word for word in command) for key in ("dtype", "tp")}
            if (not told["dtype"] and dtype != settings.dtypes[0]) or (not told["tp"] and tp != settings.tp[0]):
                report.leave_unchecked(f"{title} in {dtype} at TP={tp}", "validate.serve has no {dtype} or no {tp}")
                continue
            try:
                with launched(command, fields, settings.serve_timeout) as url:
                    endpoint = Endpoint(url, settings.timeout, settings.endpoint_model)
                    session = ask(
                        endpoint,
                        title,
                        _installed_version(Path(command[0])),
                        dtype if told["dtype"] else None,
                        tp if told["tp"] else None,
                    )
            except DidNotStart:
                refusal = source_refusal(model.architecture, "vllm", tp)
                if not (refusal and told["tp"] and tp != settings.tp[0]):
                    raise
                report.leave_unchecked(f"{title} in {dtype} at TP={tp}", f"it did not start, since {refusal}")
            else:
                yield session


def _installed_version(program: Path) -> str | None:
    """For a server that does not tell its version, but is a package in our own environment."""
    found = metadata.distributions(name=program.name) if program.parent == Path(sys.executable).parent else ()
    return next((package.version for package in found), None)


@contextmanager
def launched(command: list[str], fields: dict[str, object], timeout: float) -> Iterator[str]:
    """Yield the URL of the server once it answers, and leave no process of it behind."""
    release_memory()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    # The checkpoint's path goes in last, so that braces in it stay as they are.
    for key, value in reversed((fields | {"port": port}).items()):
        command = [word.replace(f"{{{key}}}", str(value)) for word in command]
    endpoint = Endpoint(f"http://127.0.0.1:{port}", timeout=5)
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True)
        try:
            deadline = time.monotonic() + timeout
            while not endpoint.is_up():
                if process.poll() is not None or time.monotonic() > deadline:
                    ended = process.returncode is not None
                    cause = f"ended with code {process.returncode}" if ended else "outlasted validate.serve_timeout"
                    log.seek(max(0, log.seek(0, os.SEEK_END) - 1500))
                    last_words = log.read().decode(errors="replace").strip()
                    raise DidNotStart(
                        f"`{shlex.join(command)}` {cause} before it answered. Its output:{quoted(last_words)}"
                    )
                time.sleep(0.25)
            yield endpoint.root
        finally:
            _stop(process)


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Ask its whole group to end, then kill what remains, workers with sessions of their own included."""
    workers = []
    with suppress(psutil.Error):
        workers = psutil.Process(process.pid).children(recursive=True)
    with suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(process.pid, signal.SIGTERM)
        process.wait(SECONDS_TO_STOP)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    for worker in workers:
        with suppress(psutil.Error):
            worker.kill()
    process.wait()
