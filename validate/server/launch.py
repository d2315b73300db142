"""Starts and stops the server of `validate.serve`, and tells an engine's refusal from a fault of the machine."""

import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from quantgate.core.device import release_memory
from quantgate.core.errors import BadInput, RunFailed, quoted
from quantgate.core.secrets import keys_in, without_keys
from quantgate.validate.server.client import Endpoint, NoAnswer

PRESETS = {
    "vllm": "vllm serve {checkpoint} --dtype {dtype} --tensor-parallel-size {tp} --max-model-len {length} "
    "--generation-config vllm --host 127.0.0.1 --port {port}"
}
SECONDS_TO_STOP = 15
LOG_BYTES_READ = 1 << 20
USAGE_ERROR = 2
# A bare assert has no message, and pydantic gives its reason on a line of its own.
RAISED = re.compile(r"\b\w*(?<!Validation)(?:Error|Exception): .*|\bAssertionError$|Value error, [^[]*")
FRAME = re.compile(r'File "([^"]+)", line \d+')
# The folders in which vLLM, SGLang and transformers read a checkpoint's config and tensors, and choose its kernels.
LOADING_CODE = re.compile(
    r"/(model_executor|srt)/(model_loader/|models/|parameter\.py|kernels/linear/"
    r"|layers/(quantization/|fused_moe/|moe/|linear\.py|parameter\.py|vocab_parallel_embedding\.py))"
    r"|/(compressed_tensors|safetensors|transformers/quantizers)/"
)
# The errors by which such code refuses what it reads.
REFUSAL = re.compile(r"(Value|Key|Assertion|NotImplemented|Attribute|Index|Type|Runtime|Safetensor)Error\b")
ABOUT_THE_CHECKPOINT = re.compile(
    r"(?<![\w/.-])(quantiz\w+|weights?|group[_ ]size|model architectures?|size mismatch|nan)(?![\w/-])", re.IGNORECASE
)
# These can strike anywhere, in loading code too.
MACHINE_FAULT = re.compile(
    r"memory|no space left|address already in use|ModuleNotFoundError|ImportError|infer device|available GPUs"
    r"|compiler|CalledProcessError|\b(gcc|nvcc|ninja|driver|NCCL)|Python\.h|/dev/shm|CUDA error|_OpNamespace",
    re.IGNORECASE,
)


class EngineEnded(RunFailed):
    """The engine refused the checkpoint, or died on a request because of it."""


def launch_command(serve: str) -> list[str]:
    """Return the words of the command, with the placeholders still in them. No shell ever sees it."""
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


def server_key(command: list[str]) -> str:
    """Return the key that the command tells its server to ask for, if any."""
    return next(iter(keys_in(shlex.join(command), only_api_keys=True)), "")


@contextmanager
def launched(command: list[str], fields: dict[str, object], timeout: float, log: Path) -> Iterator[str]:
    """Yield the URL of the server once it answers. No process of it stays behind, and no key in its log."""
    keys = keys_in(shlex.join(command))
    release_memory()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    # The checkpoint's path goes in last, so that braces in it stay as they are.
    for key, value in reversed((fields | {"port": port}).items()):
        command = [word.replace(f"{{{key}}}", str(value)) for word in command]
    endpoint, environment = (
        Endpoint(f"http://127.0.0.1:{port}", timeout=5, key=server_key(command)),
        {"VLLM_NO_USAGE_STATS": "1"} | os.environ,
    )
    # An engine compiles kernels with tools such as ninja, which lie beside it in an environment that may not be active.
    environment["PATH"] = os.pathsep.join([str(Path(command[0]).parent), *os.get_exec_path()])
    with log.open("wb") as output:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=environment, start_new_session=True
        )
    try:
        deadline = time.monotonic() + timeout
        while not endpoint.is_up():
            if process.poll() is not None:
                raise _ending(process.returncode, "before it answered", log, keys)
            if time.monotonic() > deadline:
                raise RunFailed(f"The server outlasted validate.serve_timeout before it answered. Its log is {log}.")
            time.sleep(0.25)
        try:
            yield endpoint.root
        except NoAnswer as silence:
            with suppress(subprocess.TimeoutExpired):
                raise _ending(process.wait(SECONDS_TO_STOP), "on a request", log, keys) from silence
            raise RunFailed(f"{silence} Its log is {log}.") from silence
    finally:
        _stop(process)
        # vLLM starts by printing its arguments.
        log.write_text(without_keys(log.read_text(errors="replace"), *keys), errors="replace")


def _ending(code: int, when: str, log: Path, keys: list[str]) -> RunFailed:
    with log.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - LOG_BYTES_READ))
        error, is_checkpoints_fault = read_ending(without_keys(file.read().decode(errors="replace"), *keys))
    ended = f"The server ended with code {code} {when}"
    if is_checkpoints_fault and code not in (USAGE_ERROR, -signal.SIGKILL):
        return EngineEnded(f"{ended}: {error.rstrip('. '):.400}. Its log is {log}.")
    return RunFailed(f"{ended}, and nothing shows that the checkpoint is to blame. From {log}:{quoted(error[:600])}")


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


class Ending(NamedTuple):
    error: str
    is_checkpoints_fault: bool


def read_ending(log: str) -> Ending:
    lines, raised_in = log.strip().splitlines() or ["nothing"], ""
    errors: list[str] = []
    # Libraries warn of errors that they get over. Of the others, the first is the cause.
    for line in (line for line in lines if "WARNING" not in line):
        if frame := FRAME.search(line):
            raised_in = raised_in if errors else frame[1]
        elif found := RAISED.search(line):
            errors.append(found[0])
    if not errors:
        return Ending(lines[-1], False)
    is_refusal = LOADING_CODE.search(raised_in) and REFUSAL.match(errors[0])
    has_evidence = bool(is_refusal or ABOUT_THE_CHECKPOINT.search(errors[0]))
    return Ending(errors[0], has_evidence and not MACHINE_FAULT.search("\n".join(errors)))
