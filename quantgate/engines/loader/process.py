"""Finds a vLLM, and keeps its loader running in a process of its own."""

import json
import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import quantgate
from quantgate.core.cards import AUTO_LOADER, NO_LOADER
from quantgate.core.errors import BadInput
from quantgate.core.text import user_path

# For the imports, or for one load. The 90,000 tensors of DeepSeek-V3 take less than a minute.
MOST_SECONDS = 600
# Nothing else is passed on: no token, no rank of torchrun's, and no setting that would change vLLM's choices.
INHERITED = ("PATH", "LD_LIBRARY_PATH", "LANG", "LC_ALL", "HOME", "USER")
OFFLINE = {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_PLUGINS": "", "VLLM_HAS_FLASHINFER_CUBIN": "1"}


class LoaderFailed(Exception):
    """The process did not start, ended or hung, which says nothing of a checkpoint."""


@dataclass(frozen=True, kw_only=True)
class LoadOutcome:
    """Holds what came of one dry load."""

    error: str | None = None
    # The last tensor that was read before that.
    reached: str | None = None
    # vLLM's parameters, with the share of each that was loaded.
    unfilled: dict[str, float] = field(default_factory=dict)
    # The checkpoint's tensors that reach no parameter, and those of which the ranks' shares do not add up.
    ignored: list[str] = field(default_factory=list)
    uneven: list[str] = field(default_factory=list)
    layers: dict[str, Any] = field(default_factory=dict)


def find_python(loader: str) -> Path | None:
    """Return the Python that `validate.loader` means, or None if there is none to ask."""
    if loader == NO_LOADER:
        return None
    if loader == AUTO_LOADER:
        program = shutil.which("vllm")
        return Path(sys.executable) if find_spec("vllm") else _interpreter_of(Path(program)) if program else None
    path = user_path(loader)
    if not (found := shutil.which(path / "bin/python" if path.is_dir() else path)):
        raise BadInput(f"validate.loader: {loader} is no program. Give auto, none, or the Python that has vLLM.")
    # An environment's Python is a link, and must be started by the link's name.
    return Path(found).absolute()


def _interpreter_of(program: Path) -> Path:
    """Return the Python of a script, which its first line names unless the path is too long for that."""
    with program.open(errors="replace") as script:
        named = Path(script.readline(4096).removeprefix("#!").strip())
    return named if named.is_absolute() and named.name.startswith("python") else program.resolve().with_name("python")


class Loader:
    """Use `started` to make one."""

    def __init__(self, process: subprocess.Popen[str], log: Path) -> None:
        self._process, self._log = process, log
        self.version = str(self._answer()["version"])

    def load(self, folder: Path, tp: int, dtype: str, describe: bool = False) -> LoadOutcome:
        """Make one dry load. `dtype` is spelled as in config.json. With `describe`, the outcome has `layers`."""
        request = {"folder": str(folder.absolute()), "tp": tp, "dtype": dtype, "describe": describe}
        with suppress(BrokenPipeError):
            print(json.dumps(request), file=self._process.stdin, flush=True)
        return LoadOutcome(**self._answer())

    def _answer(self) -> dict[str, Any]:
        assert self._process.stdout
        if not select.select([self._process.stdout], [], [], MOST_SECONDS)[0]:
            raise LoaderFailed(f"it gave no answer in {MOST_SECONDS} s")
        try:
            return json.loads(self._process.stdout.readline())
        except ValueError:
            last_words = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
            raise LoaderFailed(f"it ended with {last_words or 'no message'!r:.300}") from None


@contextmanager
def started(python: Path, capability: int) -> Iterator[Loader]:
    """Give the loader of the vLLM that `python` has, on a card of this compute capability."""
    with tempfile.TemporaryDirectory(prefix="quantgate-") as name:
        # The worker gets this package, and no other of this environment.
        (work := Path(name)).joinpath("quantgate").symlink_to(Path(quantgate.__file__).parent)
        paths = [name, *(str(Path(path).absolute()) for path in os.getenv("PYTHONPATH", "").split(os.pathsep) if path)]
        environment = {key: os.environ[key] for key in INHERITED if key in os.environ} | OFFLINE
        environment |= dict.fromkeys(("VLLM_CACHE_ROOT", "VLLM_CONFIG_ROOT", "HF_HOME", "TMPDIR"), name)
        environment |= {"PYTHONPATH": os.pathsep.join(paths), "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
        command, pipe = [str(python), "-m", f"{__package__}.worker", str(capability)], subprocess.PIPE
        try:
            with (work / "log").open("wb") as log:
                process = subprocess.Popen(
                    command, stdin=pipe, stdout=pipe, stderr=log, text=True, cwd=work, env=environment, process_group=0
                )
        except OSError as error:
            raise LoaderFailed(f"{python} cannot be started: {error.strerror}") from error
        try:
            yield Loader(process, work / "log")
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.communicate()
