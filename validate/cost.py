"""Counts the work of each stage of the gate and of the tasks, from shapes and settings alone."""

from collections.abc import Iterable, Iterator
from math import ceil
from typing import NamedTuple

from quantgate.core.wording import rough_duration
from quantgate.model.cost import CELLS_START, Counts, RunCost, total
from quantgate.validate.probes import ANSWER_TOKENS
from quantgate.validate.settings import GateSettings
from quantgate.validate.tasks.backends import BATCH_TOKENS

# About what the short probes and their answers come to.
SHORT_PROBES, SHORT_PROBE_TOKENS = 15, 1800
SHORT_PROMPT_TOKENS = 600
# The references also run each cell's answers, and their prompts once more where those part ways.
REFERENCE_SURPLUS = 1.35
# Of its passes, about so many remain for a cell that takes an earlier one's answers as guesses.
GUESSED_STEP_SHARE = 0.5
SCORED_POSITIONS = 2500
# The audit and the proof each read or write a weight in fp32 about this often, in so many launches for a linear.
WEIGHT_TRAFFIC, LAUNCHES_PER_LINEAR = 80, 1500
# In the proof, for each weight and each channel of the residual stream.
PROOF_FLOPS = 1.5
SECONDS_WORTH_A_WARNING = 3600


def probe_lengths(context: int, settings: GateSettings) -> list[int]:
    long = [min(length, context) for length in (*settings.lengths, settings.lengths[-1] // 4)]
    return long + [SHORT_PROBE_TOKENS // SHORT_PROBES] * SHORT_PROBES


class GateCost:
    def __init__(self, checkpoint: RunCost, source: RunCost, settings: GateSettings) -> None:
        self.checkpoint, self.source, self.settings = checkpoint, source, settings
        self.model = checkpoint.model
        self.lengths = probe_lengths(self.model.context, settings)
        self._inspecting = total(
            checkpoint.reading(),
            {
                "card bytes": 4 * WEIGHT_TRAFFIC * self.model.weight_count,
                "launches": LAUNCHES_PER_LINEAR * checkpoint.linears,
            },
        )

    def audit(self, checkpoint_bytes: int) -> Counts:
        files = {"hashed": checkpoint_bytes, "host bytes": checkpoint_bytes}
        return total(files, self._inspecting, self.source.reading())

    def first_look(self) -> Counts:
        return self._short_pass(self.checkpoint, "16-bit") if "fp16" in self.settings.dtypes else {}

    def quick(self) -> Counts:
        looks = total(self._short_pass(self.checkpoint, "16-bit"), times=len(self.settings.dtypes))
        return total(looks, *(self._short_pass(cost, "fp32") for cost in (self.checkpoint, self.source)))

    def _short_pass(self, cost: RunCost, precision: str) -> Counts:
        return total(cost.reading(), cost.prefill([SHORT_PROMPT_TOKENS // SHORT_PROBES] * SHORT_PROBES, precision))

    def proof(self) -> Counts:
        return total(self._inspecting, {"flops fp32": PROOF_FLOPS * self.model.hidden_size * self.model.weight_count})

    def search(self) -> Counts:
        """Count the whole search, though a proof would spare it."""
        if not (self.settings.search and "fp16" in self.settings.dtypes):
            return {}
        return total(self.checkpoint.reading(), self.checkpoint.prefill([1], "tf32", copies=self.model.vocabulary))

    def cells(self, tp: int) -> Counts:
        """Count all dtypes at one TP."""
        cost, tokens, steps = self.checkpoint, sum(self.lengths), max(self.settings.answer_tokens, ANSWER_TOKENS)
        if tp != self.settings.tp[0] and self.model.batching.packed:
            steps = round(steps * GUESSED_STEP_SHARE)
        # Most answers are short, so about half of the probes are live in a step.
        decoding = cost.decode(steps, len(self.lengths) / 2, tokens, "16-bit", tp)
        one = total(total(cost.reading(), times=tp), cost.prefill(self.lengths, "16-bit"), decoding)
        if tp > max(1, cost.machine.gpus):
            # Ranks that share a device hand their two sums of each block to each other through the host.
            sums = 2 * self.model.num_layers * tp
            sent = sums * 2 * tokens * self.model.hidden_size
            received = dict.fromkeys(("uploaded", "pageable up"), (tp - 1) * sent)
            one = total(one, received, {"downloaded": sent, "pageable down": sent, "waits for a rank": sums * steps})
        return total(total(one, times=len(self.settings.dtypes)), CELLS_START)

    def reference(self, cost: RunCost) -> Counts:
        return total(cost.reading(), cost.prefill(self.lengths, "fp32", copies=REFERENCE_SURPLUS))

    def judging(self) -> Counts:
        """Count both references, and the logits of each and of each cell."""
        heads = 2 + len(self.settings.dtypes) * len(self.settings.tp)
        logits = {"flops fp32": 2 * SCORED_POSITIONS * heads * self.checkpoint.head_weights}
        return total(self.reference(self.checkpoint), self.reference(self.source), logits)


class Requests(NamedTuple):
    """Estimates what a task asks of a model."""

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
    """Warn if scoring the source takes long. It runs on one device, even where a server scores the checkpoint."""
    if (seconds := source.machine.seconds(task_counts(tasks, source))) > SECONDS_WORTH_A_WARNING:
        unkept = source.unkept_bytes(BATCH_TOKENS[source.machine.device.type]) / 2**30
        cause = f", since {unkept:,.0f} GiB of it do not fit and are read again at each step" if unkept >= 1 else ""
        yield (
            f"Scoring the source on validate.tasks takes up to {rough_duration(seconds)}{cause}. "
            "Later runs reuse its answers. validate.source_endpoint asks a server, and validate.task_limit asks less."
        )
