"""Judges a server's replies. They come as text, so they are tokenized again and shown to the references."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch

from quantgate.model.tokenizer import Tokenizer
from quantgate.report.schema import Finding
from quantgate.validate import limits
from quantgate.validate.checks.cell import Judge
from quantgate.validate.run.scores import FP32, Scored
from quantgate.validate.run.teacher_forcing import Answer
from quantgate.validate.server.client import MODES, Reply

ADVICE = "If the gate's own cells pass, look at the server: its version, kernels and flags."


def as_tokens(reply: Reply, tokenizer: Tokenizer, vocabulary: int) -> Answer:
    """Tokenized after the prompt's last words, since a tokenizer may treat the start of a text apart."""
    lead = tokenizer.decode(reply.probe.tokens[-2:])
    before, together = tokenizer.encode(lead, False), tokenizer.encode(lead + reply.text, False)
    tokens = together[len(before) :] if together[: len(before)] == before else tokenizer.encode(reply.text, False)
    stop = sorted(tokenizer.stop_tokens)[:1] if reply.finish_reason == "stop" else []
    return tuple(token for token in tokens + stop if token < vocabulary)[: reply.probe.answer_tokens]


def judge_replies(cases: list[tuple[Reply, Scored]], judge: Judge) -> Iterator[Finding]:
    """One finding for each kind of fault, from the first mode that shows it."""
    found: dict[str, Finding] = {}
    for mode in MODES:
        in_mode = [(reply, scored) for reply, scored in cases if reply.mode == mode]
        answered = [scored for reply, scored in in_mode if not reply.error and scored.answer]
        faults = [fault for reply, scored in in_mode for fault in _faults(reply, scored)]
        for finding in [*faults, *(judge.collapse(answered) if answered else ())]:
            found.setdefault(finding.check, replace(finding, message=f"Asked {mode}: {finding.message}", advice=ADVICE))
    yield from found.values()


def _faults(reply: Reply, scored: Scored) -> Iterator[Finding]:
    name, reading = reply.probe.name, scored.readings[FP32]
    if reply.error:
        yield Finding(check="server", message=f"The server fails on {name!r}: {reply.error}", probe=name)
        return
    # vLLM writes -9999 for minus infinity. The token that greedy decoding chose is never that unlikely.
    if any(value is None or not math.isfinite(value) or value <= -9999 for value in reply.logprobs):
        yield Finding(check="overflow", message=f"The logprobs for {name!r} are not finite.", probe=name)
        return
    if reply.finish_reason == "length" and len(scored.answer) < reply.probe.answer_tokens / 4:
        message = f"The answer to {name!r} uses up {reply.probe.answer_tokens} tokens on next to no text."
        yield Finding(check="collapse", message=message, probe=name)
        return
    shortfall = scored.of_answer(reading.shortfall)
    strange = ~(shortfall <= limits.SERVED_TOKEN_NATS)
    if reply.finish_reason == "stop" and len(strange):
        # The text does not say which of the stop tokens ended it.
        strange[-1] = not reading.stop[-1].log() >= reading.logprob[-1] + shortfall[-1] - limits.SERVED_TOKEN_NATS
    if strange.sum() >= max(limits.SERVED_STRANGE_TOKENS, limits.SERVED_STRANGE_SHARE * len(strange)):
        yield Finding(
            check="drift",
            message=f"{int(strange.sum())} of the {len(strange)} tokens in the answer to {name!r} are ones that the "
            "checkpoint in fp32 would not write.",
            probe=name,
            token=len(reply.probe.tokens) + int(strange.int().argmax()),
        )
    elif len(reply.logprobs) == len(scored.answer) >= limits.LOOP_TOKENS:
        gap = float((torch.tensor(reply.logprobs) - scored.of_answer(reading.logprob)).abs().median())
        if not gap <= limits.SERVED_LOGPROB_GAP:
            message = f"The logprobs for {name!r} are typically {gap:.2f} from those of the checkpoint in fp32."
            yield Finding(check="drift", message=message, probe=name)
