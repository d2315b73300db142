"""Judges a server's replies, by what the checkpoint in fp32 makes of the same tokens."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby, islice
from statistics import fmean

import torch
from torch import Tensor

from quantgate.evaluate.scoring import FP32, Scored
from quantgate.model.storage.tokenizer import Tokenizer
from quantgate.report.schema import Finding
from quantgate.validate import limits, probe_text
from quantgate.validate.checks.cell import CellChecks, logprob_gap
from quantgate.validate.probes import Probe
from quantgate.validate.run.references import References
from quantgate.validate.server.client import MODES, Reply

ADVICE = "If the gate's own cells pass, look at the server: the files that it has loaded, its version and its flags."
Case = tuple[Reply, Scored[Probe]]
Figures = dict[str, float | None]
MAX_OPENINGS = 256
# A token that is not among so many of fp32's best counts as wholly wrong.
CANDIDATES = 16
# A server that takes only plain requests may apply these from the checkpoint's generation config.
PENALTIES = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0, "no_repeat_ngram_size": 0}


def judge_replies(cases: list[Case], checks: CellChecks, own: list[Figures]) -> tuple[list[Finding], Figures]:
    """Return the findings and the figures of a cell. `own` has the figures of the gate's cells that are like it."""
    own_gap = max((cell.get("logprob_gap") or 0 for cell in own), default=0)
    limit = limits.SERVED_GAP + limits.SERVED_GAP_FACTOR * own_gap
    findings, gaps = [], []
    for mode in MODES:
        in_mode = [(reply, scored) for reply, scored in cases if reply.mode == mode]
        found = [fault for reply, _ in in_mode for fault in reply_faults(reply)]
        answered = [(reply, scored) for reply, scored in in_mode if is_judged(reply)]
        found += [fault for case in answered for fault in _token_faults(*case)]
        if written := [scored for _, scored in answered if scored.answer]:
            found += checks.collapse(written)
        gap = logprob_gap(
            (torch.tensor(reply.logprobs), scored)
            for reply, scored in answered
            if len(reply.logprobs) == len(scored.answer) and not reply.has_other_prompt
        )
        gaps += [] if gap is None else [gap]
        if gap is not None and not gap <= limit:
            message = (
                f"The logprobs are {gap:.3f} from those of the checkpoint in fp32 on average (limit {limit:.3f}), "
                "so the server runs other weights or wrong kernels."
            )
            found.append(Finding(check="drift", message=message))
        findings += [asked(mode, finding) for finding in found]
    figures: Figures = {"logprob_gap": max(gaps), "limit_logprob_gap": limit} if gaps else {}
    if agreed := [scored.of_answer(scored.readings[FP32].deficit) == 0 for reply, scored in cases if is_judged(reply)]:
        figures["top1_fp32"] = float(torch.cat(agreed).float().mean())
    return first_of_each_check(findings), figures


def is_judged(reply: Reply) -> bool:
    """A prompt that the search found need not be language, so its answer only has to be finite."""
    return reply.is_finite and not (reply.error or reply.probe.searched)


def asked(mode: str, finding: Finding) -> Finding:
    return replace(finding, message=f"Asked {mode}: {finding.message}", advice=ADVICE)


def first_of_each_check(findings: Iterable[Finding]) -> list[Finding]:
    firsts: dict[str, Finding] = {}
    for finding in findings:
        firsts.setdefault(finding.check, finding)
    return list(firsts.values())


def reply_faults(reply: Reply) -> Iterator[Finding]:
    """Yield the faults of a reply that show without a reference."""
    name = reply.probe.name
    if not reply.is_finite:
        yield Finding(check="overflow", message=f"The logprobs for {name!r} are not finite.", probe=name)
    elif reply.error:
        yield Finding(check="server", message=f"The server fails on {name!r}: {reply.error}", probe=name)
    elif reply.prompt_ids and reply.has_other_prompt:
        message = f"The server makes other tokens of {name!r} than the checkpoint's chat template and tokenizer do."
        yield Finding(check="template", severity="warn", message=message, probe=name)


def invisible_answer(reply: Reply, tokens: int) -> Iterator[Finding]:
    if reply.finish_reason == "length" and tokens < reply.probe.answer_tokens / 4:
        message = f"The answer to {reply.probe.name!r} uses up {reply.probe.answer_tokens} tokens on next to no text."
        yield Finding(check="collapse", message=message, probe=reply.probe.name)


def _token_faults(reply: Reply, scored: Scored[Probe]) -> Iterator[Finding]:
    yield from invisible_answer(reply, len(scored.answer))
    if reply.prompt_ids and reply.has_other_prompt:
        return
    name, reading = reply.probe.name, scored.readings[FP32]
    deficit = scored.of_answer(reading.deficit)
    strange = ~(deficit <= limits.SERVED_TOKEN_NATS)
    if reply.finish_reason == "stop" and len(strange):
        # The text does not say which of the stop tokens ended it.
        strange[-1] = not reading.stop[-1].log() >= reading.logprob[-1] + deficit[-1] - limits.SERVED_TOKEN_NATS
    if strange.sum() >= max(limits.SERVED_STRANGE_TOKENS, limits.SERVED_STRANGE_SHARE * len(strange)):
        yield Finding(
            check="drift",
            message=f"{int(strange.sum())} of the {len(strange)} tokens in the answer to {name!r} are ones that the "
            "checkpoint in fp32 would not write.",
            probe=name,
            token=len(reply.probe.tokens) + int(strange.int().argmax()),
        )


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


def judge_first_choices(replies: list[Reply], gaps: list[float], own: list[Figures]) -> tuple[list[Finding], Figures]:
    """Return the findings and the figures. `own` has the figures of the gate's cells that are like the server's."""
    if faults := [fault for reply in replies for fault in reply_faults(reply) if fault.severity == "reject"]:
        return [asked("for a first token", fault) for fault in faults], {}
    if not gaps:
        return [], {}
    gap, own_gap = fmean(gaps), max((cell.get("choice_gap") or 0 for cell in own), default=0)
    limit = limits.SERVED_CHOICE_FACTOR * own_gap + limits.SERVED_CHOICE_NATS / len(gaps)
    message = (
        f"After {len(gaps)} openings, the server's token lies {gap:.3f} nats below the checkpoint's own choice "
        f"in fp32 on average (limit {limit:.3f}), so it runs other weights or wrong kernels, or is not greedy."
    )
    findings = [] if gap <= limit else [Finding(check="drift", message=message, advice=ADVICE)]
    return findings, {"choice_gap": gap, "limit_choice_gap": limit}


def choice_gaps(replies: list[Reply], references: References, tokenizer: Tokenizer) -> Iterator[float]:
    is_penalized = any(tokenizer.generation_config.get(key) not in (None, none) for key, none in PENALTIES.items())
    probes = {probe.name: probe for probe in references.forced.sequences}
    usable = (reply for reply in replies if not reply.has_other_prompt)
    for name, alike in groupby(usable, lambda reply: reply.probe.name):
        best = references.best_tokens(probes[name], CANDIDATES)
        for reply in alike:
            logits, tokens = (part[len(reply.probe.tokens) - 1] for part in best)
            if not (is_penalized and int(tokens[0]) in reply.probe.tokens):
                yield _choice_gap(reply, logits, tokens.tolist(), tokenizer)


def _choice_gap(reply: Reply, logits: Tensor, tokens: list[int], tokenizer: Tokenizer) -> float:
    """Servers differ in the blanks, special tokens and parts of characters that they show, so those are left out."""

    def visible(text: str) -> str:
        return text.replace("\ufffd", "").strip()

    for logit, token in zip(logits, tokens, strict=True):
        if visible(reply.text) in (visible(tokenizer.decode([token], shown)) for shown in (False, True)):
            return min(float(logits[0] - logit), limits.TOKEN_GAP)
    return limits.TOKEN_GAP
