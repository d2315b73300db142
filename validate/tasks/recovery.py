"""Scores the checkpoint and its source on `validate.tasks`, and judges the share of the score that is kept."""

from collections.abc import Iterator
from importlib.util import find_spec
from math import inf, sqrt
from statistics import fmean, stdev
from typing import TYPE_CHECKING

import torch

from quantgate.core.device import release_memory
from quantgate.core.errors import BadInput
from quantgate.core.progress import Progress
from quantgate.core.secrets import SOURCE_KEY_VARIABLE
from quantgate.evaluate.scoring import t_quantile
from quantgate.model.cost import Machine, RunCost
from quantgate.model.run.residency import cache_bytes
from quantgate.model.storage.stored import StoredModel
from quantgate.model.storage.tokenizer import Tokenizer
from quantgate.model.structure.spec import DTYPES
from quantgate.report.schema import Finding, TaskScore
from quantgate.validate.cost import Requests, slow_source_warning
from quantgate.validate.measure import Subject
from quantgate.validate.server.client import TOKEN_IDS, Endpoint
from quantgate.validate.server.launch import EngineEnded
from quantgate.validate.server.sessions import Servers
from quantgate.validate.settings import GateSettings, is_task_file
from quantgate.validate.tasks.backends import Backend, Served, Streamed
from quantgate.validate.tasks.kept import Kept

if TYPE_CHECKING:
    from quantgate.validate.tasks.harness import Task

TASK_CONTEXT = 4096
# The chance that a checkpoint which keeps just enough is rejected, over all metrics together.
FALSE_ALARM = 0.05
ADVICE = "More bits, a smaller group_size, or calibration data like the task's lose less."
# By task and metric, the score of each document.
Scores = dict[tuple[str, str], list[float]]


def load_tasks(settings: GateSettings) -> "list[Task]":
    if not settings.tasks:
        return []
    if not find_spec("lm_eval"):
        raise BadInput("validate.tasks needs lm-evaluation-harness. `pip install lm-eval` adds it.")
    from quantgate.validate.tasks.harness import Task

    return [Task(entry) for entry in settings.tasks]


def check_tasks(settings: GateSettings) -> None:
    """Refuse mistakes in the tasks before the long part of a run. The harness's own tasks have been tried by many."""
    for entry, task in zip(settings.tasks, load_tasks(settings), strict=True):
        if is_task_file(entry):
            task.require_labels(settings.task_limit)
    if settings.source_endpoint:
        _source_server(settings)


def task_requests(settings: GateSettings) -> list[Requests]:
    return [part for task in load_tasks(settings) for part in task.requests(settings.task_limit)]


def _chats(settings: GateSettings, tokenizer: Tokenizer) -> bool:
    return settings.task_chat and tokenizer.has_chat_template


def _source_server(settings: GateSettings) -> Served:
    endpoint = Endpoint(str(settings.source_endpoint), settings.timeout, key_variable=SOURCE_KEY_VARIABLE)
    endpoint.choose_model([settings.source or ""])
    is_shared = settings.endpoint and endpoint.root == Endpoint(settings.endpoint, settings.timeout).root
    if is_shared and settings.endpoint_model in (None, endpoint.model):
        raise BadInput(
            "validate.source_endpoint is validate.endpoint, so the checkpoint would be compared with itself."
        )
    return _served(endpoint)


def _served(endpoint: Endpoint) -> Served:
    if endpoint.completion_dialect != TOKEN_IDS:
        raise BadInput("validate.tasks needs a server that takes token ids. Without a server, quantgate runs them.")
    return Served(endpoint)


def _score(
    backend: Backend, tokenizer: Tokenizer, length: int, settings: GateSettings, progress: Progress, who: str
) -> Scores:
    from quantgate.validate.tasks.harness import HarnessModel

    found: Scores = {}
    for task in load_tasks(settings):
        model = HarnessModel(backend, tokenizer, length, _chats(settings, tokenizer), progress, f"{task.name}, {who}")
        found |= {(task.name, metric): scores for metric, scores in task.scores(model, settings.task_limit).items()}
        release_memory()
    return found


def score_on_server(servers: Servers, tokenizer: Tokenizer) -> tuple[Scores, list[Finding]]:
    """Return the scores. If the server dies, there are none, and a finding rejects the checkpoint."""
    length = min(servers.context_length, TASK_CONTEXT)
    try:
        with servers.first(length) as endpoint:
            scores = _score(_served(endpoint), tokenizer, length, servers.settings, servers.context.progress, "server")
    except EngineEnded as error:
        return {}, [Finding(check="server", message=str(error))]
    return scores, []


def judge_tasks(subject: Subject, servers: Servers) -> tuple[list[TaskScore], list[Finding]]:
    settings, device, progress = subject.settings, subject.context.device, subject.context.progress
    length, source, tokenizer = min(subject.model.spec.context, TASK_CONTEXT), subject.source, subject.tokenizer

    def streamed(model: StoredModel, dtype: torch.dtype, quantizes: frozenset[str]) -> Streamed:
        return Streamed(model, tokenizer, dtype, device, cache_bytes(device, subject.context.cache_gib), quantizes)

    if source and not settings.source_endpoint:
        cost = RunCost(source.spec, 2 * source.spec.weight_count, Machine.here(device), subject.context.cache_gib)
        for line in slow_source_warning(task_requests(settings), cost):
            progress.note(line)
    if is_served := bool(settings.endpoint or settings.serve):
        scores, findings = score_on_server(servers, tokenizer)
    else:
        backend: Backend = streamed(subject.model, DTYPES[settings.safest_dtype], subject.modes[0].quantizes)
        scores, findings = _score(backend, tokenizer, length, settings, progress, "checkpoint"), []
    table = task_table(scores, "server" if is_served else "quantgate", settings, tokenizer)
    if scores and settings.source_endpoint:
        backend = _source_server(settings)
    elif scores and source:
        backend = Kept(streamed(source, torch.bfloat16, frozenset()), source)
    elif scores and settings.min_recovery is not None:
        raise BadInput("validate.min_recovery needs a validate.source of the checkpoint's own shape.")
    else:
        return table, findings
    source_scores = _score(backend, tokenizer, length, settings, progress, "source")
    for row, key in zip(table, scores, strict=True):
        row["source_score"] = source_score = fmean(source_scores[key])
        row["recovery"] = row["score"] / source_score if source_score > 0 else None
    if settings.min_recovery is not None:
        findings += recovery_findings(scores, source_scores, settings.min_recovery)
    return table, findings


def _standard_error(values: list[float]) -> float:
    return stdev(values) / sqrt(len(values)) if len(values) > 1 else inf


def task_table(scores: Scores, run_by: str, settings: GateSettings, tokenizer: Tokenizer) -> list[TaskScore]:
    return [
        TaskScore(
            task=task,
            metric=metric,
            documents=len(values),
            score=fmean(values),
            standard_error=_standard_error(values),
            source_score=None,
            recovery=None,
            run_by=run_by,
            chat=_chats(settings, tokenizer),
        )
        for (task, metric), values in scores.items()
    ]


def recovery_findings(scores: Scores, source_scores: Scores, share: float) -> Iterator[Finding]:
    """Judge the share of each score that is kept. Both models answered the same documents, so errors are paired."""
    tested = {task for (task, _), values in source_scores.items() if any(values)}
    for (task, metric), values in scores.items():
        if task not in tested:
            raise BadInput(
                f"On {task}, the source model scores 0, so validate.min_recovery cannot be tested and there is no "
                "verdict. Check the task's labels, raise validate.task_limit, or choose a task that the source can do."
            )
        if not any(theirs := source_scores[task, metric]):
            message = f"On {task}, the source's {metric} is 0, so validate.min_recovery tests only the other metrics."
            yield Finding(check="recovery", severity="warn", message=message)
            continue
        surpluses = [ours - share * source for ours, source in zip(values, theirs, strict=True)]
        if (surplus := fmean(surpluses)) >= 0:
            continue
        allowed = t_quantile(1 - FALSE_ALARM / len(scores), max(1, len(values) - 1)) * _standard_error(surpluses)
        is_chance = surplus + allowed >= 0
        yield Finding(
            check="recovery",
            severity="warn" if is_chance else "reject",
            message=f"On {task}, {metric} is {fmean(values):.3f} and the source's {fmean(theirs):.3f}, so less than "
            f"validate.min_recovery={share:g} of it is kept. "
            + ("That is within" if is_chance else "That is beyond")
            + f" the sampling error of {len(values):,} documents.",
            advice="More documents would tell; see validate.task_limit." if is_chance else ADVICE,
        )
