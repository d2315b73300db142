"""Gets the replies of `validate.endpoint`, and of a server that `validate.serve` starts for each dtype and TP."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from importlib import metadata
from itertools import product
from pathlib import Path

import torch

from quantgate.checkpoint.locate import Location
from quantgate.core.cards import CPU, ENGINE_TITLES
from quantgate.core.errors import BadInput
from quantgate.model.structure.config import CONFIG_DTYPES
from quantgate.report.schema import Cell, Finding, Report
from quantgate.validate.probes import Probe, longest
from quantgate.validate.run.cells import RunContext
from quantgate.validate.server.client import MODES, Endpoint, Reply
from quantgate.validate.server.launch import EngineEnded, launch_command, launched, server_key
from quantgate.validate.settings import GateSettings

# A server's template may add to a prompt.
SPARE_TOKENS = 64


@dataclass
class Session:
    """Holds what one server said. An endpoint does not tell its dtype and TP."""

    server: str
    dtype: str | None = None
    tp: int | None = None
    replies: list[Reply] = field(default_factory=list)
    # To the openings, which only a server without logprobs is asked.
    first_choices: list[Reply] = field(default_factory=list)
    # How it ended, if it refused the checkpoint or died.
    ending: Finding | None = None

    def cell(self, kind: str, metrics: dict[str, float | None]) -> Cell:
        passed = any(reply.probe.kind == kind for reply in self.replies)
        return Cell(dtype=self.dtype, tp=self.tp, prompts=kind, server=self.server, passed=passed, metrics=metrics)


def _is_told(settings: GateSettings, key: str) -> bool:
    return settings.serve is not None and any(f"{{{key}}}" in word for word in launch_command(settings.serve))


def _tps_without_gpus(settings: GateSettings) -> list[int]:
    """The gate's own ranks can share a card, and an engine's cannot."""
    gpus = torch.cuda.device_count() if settings.hardware != CPU and _is_told(settings, "tp") else 0
    return [tp for tp in settings.tp if 0 < gpus < tp]


def gpu_shortage(settings: GateSettings) -> list[str]:
    """Say, before any work, which TPs a server must leave out for lack of GPUs."""
    return [
        f"validate.serve leaves out TP={tp}, since this machine has {torch.cuda.device_count()} of the GPUs it needs."
        for tp in (_tps_without_gpus(settings) if settings.enabled else ())
    ]


def check_servers(settings: GateSettings) -> None:
    """Fail before the long part of a run."""
    if _tps_without_gpus(settings) == settings.tp:
        raise BadInput(
            f"validate.serve needs {settings.tp[0]} GPUs for TP={settings.tp[0]}, and this machine has "
            f"{torch.cuda.device_count()}. Add a smaller validate.tp."
        )
    if settings.endpoint:
        Endpoint(settings.endpoint, settings.timeout).choose_model([""])


@dataclass(frozen=True)
class Servers:
    checkpoint: Location
    # The model's, in tokens.
    context_length: int
    settings: GateSettings
    context: RunContext
    # Filled as they run: the engines that have served it, and each thing that was left out, with the reason.
    run_on: set[str] = field(default_factory=set)
    unchecked: list[tuple[str, str]] = field(default_factory=list)

    def sessions(
        self, probes: list[Probe], openings: list[Probe], source_refusal: Callable[[int], str | None]
    ) -> Iterator[Session]:
        """Yield what each server said.

        `source_refusal` says why vLLM would refuse the model at a TP even unquantized.
        """
        settings = self.settings
        if settings.endpoint:
            self._ask(self._connect(settings.endpoint), session := Session(settings.endpoint), probes, openings)
            yield session
        if not settings.serve:
            return
        program = Path(launch_command(settings.serve)[0])
        # A command that cannot be told the dtype or TP must not be credited with them.
        told_dtype, told_tp = _is_told(settings, "dtype"), _is_told(settings, "tp")
        for tp, dtype in product(settings.tp, settings.dtypes):
            what = f"{program.name} in {dtype} at TP={tp}"
            if (not told_dtype and dtype != settings.dtypes[0]) or (not told_tp and tp != settings.tp[0]):
                self.unchecked.append((what, "validate.serve has no {dtype} or no {tp}"))
            elif tp in _tps_without_gpus(settings):
                self.unchecked.append((what, f"it needs {tp} GPUs"))
            elif tp != settings.tp[0] and (refusal := source_refusal(tp)):
                self.unchecked.append((what, f"{refusal}, with or without quantization"))
            else:
                session = Session(program.name, dtype if told_dtype else None, tp if told_tp else None)
                try:
                    with self._started(dtype, tp, SPARE_TOKENS + longest(probes)) as (endpoint, log):
                        self._ask(endpoint, session, probes, openings, _installed_version(program))
                except EngineEnded as error:
                    session.ending = Finding(check="server", message=str(error))
                else:
                    _keep_log_of_errors(session, log)
                yield session

    @contextmanager
    def first(self, length: int) -> Iterator[Endpoint]:
        """Give the endpoint, or else start a server at the least TP, for sequences of up to `length` tokens."""
        if self.settings.endpoint:
            yield self._connect(self.settings.endpoint)
            return
        with self._started(self.settings.safest_dtype, self.settings.tp[0], length) as (endpoint, log):
            yield endpoint
        log.unlink()

    @contextmanager
    def _started(self, dtype: str, tp: int, length: int) -> Iterator[tuple[Endpoint, Path]]:
        assert self.settings.serve
        command, logs = launch_command(self.settings.serve), self.context.server_logs
        self._credit({Path(word).name.partition(".")[0] for word in command[:3]})
        fields = {"checkpoint": self.checkpoint.folder, "dtype": CONFIG_DTYPES[dtype], "tp": tp}
        fields["length"] = min(length, self.context_length)
        logs.mkdir(exist_ok=True)
        log = logs / f"{dtype}-tp{tp}-{datetime.now():%Y%m%d-%H%M%S-%f}.log"
        self.context.progress.note(f"Starting {Path(command[0]).name} in {dtype} at TP={tp}; its output goes to {log}")
        with launched(command, fields, self.settings.serve_timeout, log) as url:
            yield self._connect(url, server_key(command)), log

    def _connect(self, url: str, key: str = "") -> Endpoint:
        endpoint = Endpoint(url, self.settings.timeout, self.settings.endpoint_model, key)
        endpoint.choose_model([self.checkpoint.name, str(self.checkpoint.folder)])
        self._credit(endpoint.owners)
        return endpoint

    def _credit(self, names: set[str]) -> None:
        self.run_on.update(names & ENGINE_TITLES.keys())

    def add_to(self, report: Report) -> None:
        if self.settings.serve or self.settings.endpoint:
            report.checkpoint["run_on"] = sorted(self.run_on)
        for what, why in self.unchecked:
            report.leave_unchecked(what, why)

    def _ask(
        self,
        endpoint: Endpoint,
        session: Session,
        probes: list[Probe],
        openings: list[Probe],
        version: str | None = None,
    ) -> None:
        """The session keeps the replies that came before any error."""
        label = f"Asking {session.server}"
        session.server += f" {endpoint.version() or version or '(version unknown)'}"
        probes = endpoint.askable(probes)
        with self.context.progress.stage(label, len(probes) * len(MODES)) as advance:
            for reply in endpoint.ask_all(probes):
                session.replies.append(reply)
                advance(1)
        if openings and not any(reply.logprobs or reply.error for reply in session.replies):
            with self.context.progress.stage(f"{label} for first tokens", len(openings)) as advance:
                for reply in endpoint.ask_all(openings, MODES[:1]):
                    session.first_choices.append(reply)
                    advance(1)


def _keep_log_of_errors(session: Session, log: Path) -> None:
    failed = [reply for reply in session.replies if reply.error]
    for reply in failed:
        reply.error = f"{reply.error} Its log is {log}."
    if not failed:
        log.unlink()


def _installed_version(program: Path) -> str | None:
    """Return the version of a server that does not tell it, but is a package in our own environment."""
    found = metadata.distributions(name=program.name) if program.parent == Path(sys.executable).parent else ()
    return next((package.version for package in found), None)
