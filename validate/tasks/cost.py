"""Counts the work of scoring a model on the tasks, which can be more than all else in a run."""

from collections.abc import Iterable, Iterator
from math import ceil
from typing import NamedTuple

from quantgate.core.machine import Counts
from quantgate.core.progress import rough_duration
from quantgate.model.cost import RunCost, total
from quantgate.validate.tasks.backends import BATCH_TOKENS

SECONDS_WORTH_A_WARNING = 3600


class Requests(NamedTuple):
    """About what a task asks of a model."""

    number: int
    prompt_tokens: float
    # The most that it writes for each. 0 where it only scores given text.
    answer_tokens: int


def task_counts(tasks: Iterable[Requests], cost: RunCost) -> Counts:
    parts, batch_tokens = [], BATCH_TOKENS[cost.machine.device.type]
    for number, prompt_tokens, answer_tokens in tasks:
        tokens = number * (prompt_tokens + answer_tokens)
        batches = ceil(tokens / batch_tokens)
        decoding = cost.decode(answer_tokens, number / batches, min(tokens, batch_tokens), "16-bit")
        loading = cost.rereading(cost.block_bytes if answer_tokens else cost.unkept_bytes(0))
        parts += [cost.prefill([prompt_tokens], "16-bit", copies=number), total(loading, decoding, times=batches)]
    return total(*parts)


def slow_source_warning(tasks: Iterable[Requests], source: RunCost) -> Iterator[str]:
    """The source is scored on one device, even where a server scores the checkpoint."""
    if (seconds := source.machine.seconds(task_counts(tasks, source))) > SECONDS_WORTH_A_WARNING:
        unkept = source.unkept_bytes(BATCH_TOKENS[source.machine.device.type]) / 2**30
        cause = f", since {unkept:,.0f} GiB of it do not fit and are read again at each step" if unkept >= 1 else ""
        yield (
            f"Scoring the source on validate.tasks takes up to {rough_duration(seconds)}{cause}. "
            "validate.task_limit shortens that."
        )
