"""Tells whether a server without logprobs has the checkpoint's weights, by the token that it writes after openings.

A model is sure of most tokens of its own answers. In the middle of another's text it is often torn between two, and
there other weights choose otherwise.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby, islice
from statistics import fmean

from torch import Tensor

from quantgate.model.tokenizer import Tokenizer
from quantgate.report.schema import Finding
from quantgate.validate import limits, probe_text
from quantgate.validate.probes import Probe
from quantgate.validate.run.references import References
from quantgate.validate.server.checks import ADVICE, Figures, asked, reply_faults
from quantgate.validate.server.replies import Reply

MAX_OPENINGS = 256
# A token that is not among so many of fp32's best counts as wholly wrong.
CANDIDATES = 16
# A server that takes only plain requests may apply these from the checkpoint's generation config.
PENALTIES = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0, "no_repeat_ngram_size": 0}


def opened_texts(probes: list[Probe], tokenizer: Tokenizer, context: int) -> list[Probe]:
    """Return the short raw probes, and first a text that no model knows by heart, which only the references read."""
    text = " ".join(reversed(probe_text.PROSE.split()))
    tokens = tuple(tokenizer.encode(text)[: min(context, MAX_OPENINGS // 2)])
    backwards = Probe(name="words backwards", kind="text", tokens=tokens, answer_tokens=0, searched=True)
    raw = (probe for probe in probes if probe.kind == "short" and isinstance(probe.request, str) and not probe.searched)
    return [backwards, *raw]


def openings(texts: list[Probe], tokenizer: Tokenizer) -> list[Probe]:
    """Return beginnings of the texts that a request gives exactly. Each keeps its text's name."""
    # 16 bits can be far off after a lone first token.
    found = (
        replace(probe, tokens=probe.tokens[:length], request=request, answer_tokens=1)
        for probe in texts
        for length in range(2, len(probe.tokens))
        if (request := tokenizer.text_of(probe.tokens[:length]))
    )
    return list(islice(found, MAX_OPENINGS))


def judge_first_choices(
    replies: list[Reply], references: References, tokenizer: Tokenizer, own: list[Figures]
) -> tuple[list[Finding], Figures]:
    """Return the findings and the figures. `own` has the figures of the gate's cells that are like the server's."""
    if faults := [fault for reply in replies for fault in reply_faults(reply) if fault.severity == "reject"]:
        return [asked("for a first token", fault) for fault in faults], {}
    shortfalls = list(_shortfalls(replies, references, tokenizer))
    if not shortfalls:
        return [], {}
    gap, own_gap = fmean(shortfalls), max((cell.get("choice_gap") or 0 for cell in own), default=0)
    limit = limits.SERVED_CHOICE_FACTOR * own_gap + limits.SERVED_CHOICE_NATS / len(shortfalls)
    message = (
        f"After {len(shortfalls)} openings, the server's token lies {gap:.3f} nats below the checkpoint's own choice "
        f"in fp32 on average (limit {limit:.3f}), so it runs other weights or wrong kernels, or is not greedy."
    )
    findings = [] if gap <= limit else [Finding(check="drift", message=message, advice=ADVICE)]
    return findings, {"choice_gap": gap, "limit_choice_gap": limit}


def _shortfalls(replies: list[Reply], references: References, tokenizer: Tokenizer) -> Iterator[float]:
    is_penalized = any(tokenizer.generation_config.get(key) not in (None, none) for key, none in PENALTIES.items())
    probes = {probe.name: probe for probe in references.forced.probes}
    usable = (reply for reply in replies if not reply.has_other_prompt)
    for name, alike in groupby(usable, lambda reply: reply.probe.name):
        best = references.best_tokens(probes[name], CANDIDATES)
        for reply in alike:
            logits, tokens = (part[len(reply.probe.tokens) - 1] for part in best)
            if not (is_penalized and int(tokens[0]) in reply.probe.tokens):
                yield _shortfall(reply, logits, tokens.tolist(), tokenizer)


def _shortfall(reply: Reply, logits: Tensor, tokens: list[int], tokenizer: Tokenizer) -> float:
    """Servers differ in the blanks, special tokens and parts of characters that they show, so those are left out."""

    def visible(text: str) -> str:
        return text.replace("\ufffd", "").strip()

    for logit, token in zip(logits, tokens, strict=True):
        if visible(reply.text) in (visible(tokenizer.decode([token], shown)) for shown in (False, True)):
            return min(float(logits[0] - logit), limits.TOKEN_GAP)
    return limits.TOKEN_GAP
