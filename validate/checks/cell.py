"""Decides one cell, and judges the checkpoint's quality. Each test is written so that a NaN fails it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import torch
from torch import Tensor

from quantgate.core.wording import capitalized, describe_site
from quantgate.evaluate.decoding import Outcome
from quantgate.evaluate.scoring import FP32, SOURCE, SUBJECT, Scored, perplexity, summarize
from quantgate.evaluate.teacher_forcing import parting_block
from quantgate.model.storage.tokenizer import Tokenizer
from quantgate.model.structure.layout import PARTIAL_SUM, Site
from quantgate.model.structure.spec import ModelSpec
from quantgate.report.schema import Finding, Quality
from quantgate.validate import limits
from quantgate.validate.checks.collapse import REQUANTIZE, Symptom, collapse_by_itself, collapse_finding, symptom_of
from quantgate.validate.checks.ranges import Ranges, describe_token
from quantgate.validate.probes import Probe
from quantgate.validate.settings import GateSettings

REFERENCE_NAMES = {FP32: "the same checkpoint in fp32", SOURCE: "the source model"}


def fault_findings(
    cases: Iterable[tuple[Probe, Outcome]], tokenizer: Tokenizer, source_ranges: Ranges | None = None
) -> Iterator[Finding]:
    """Yield one finding for each place where values first stopped being finite."""
    firsts: dict[Site, tuple[Probe, Outcome]] = {}
    for probe, outcome in cases:
        if outcome.fault:
            firsts.setdefault(outcome.fault.site, (probe, outcome))
    for site, (probe, outcome) in list(firsts.items())[:3]:
        assert outcome.fault
        position = outcome.fault.position
        token = (*probe.tokens, *outcome.answer)[position]
        kind = f"{site.kind} on rank {outcome.fault.rank}" if site.kind == PARTIAL_SUM else site.kind
        inherited = source_ranges and source_ranges.overflows(site)
        yield Finding(
            check="overflow",
            message=f"{capitalized(describe_site(site.module, kind))} is not finite, at "
            f"{describe_token(tokenizer, probe, position, token)}."
            + (" The source model overflows there too." if inherited else ""),
            module=site.module,
            probe=probe.name,
            token=position,
        )


@dataclass(frozen=True)
class CellChecks:
    spec: ModelSpec
    tokenizer: Tokenizer
    source_kl_limit: float
    # What rounding the activations and the KV cache may add to the KL from fp32.
    rounding_kl: float
    language: bool
    # The least share of a whole cell's tokens that are judged. The rest could thin a mean out, so its limit is wider.
    share: float = 1

    def predictions(self, scored: list[Scored[Probe]]) -> Iterator[Finding]:
        """Judge the probes that stayed finite."""
        if not scored:
            return
        yield from self.collapse(scored)
        yield from self.divergence(scored)
        if SOURCE in scored[0].readings:
            yield from self._recall(scored)
            yield from self._stopping(scored)

    def divergence(self, scored: list[Scored[Probe]]) -> Iterator[Finding]:
        """Run the checks that need no answers."""
        window_limit = limits.ARITHMETIC_WINDOW_KL + limits.SOURCE_WINDOW_FACTOR * self.rounding_kl
        yield from self._drift(scored, FP32, (limits.ARITHMETIC_KL + self.rounding_kl) / self.share, window_limit)
        if SOURCE in scored[0].readings:
            limit = self.source_kl_limit
            yield from self._drift(scored, SOURCE, limit / self.share, limit * limits.SOURCE_WINDOW_FACTOR)
            yield from self._tool_call(scored)
        if self.language:
            yield from self._perplexity(scored)

    def margins(self, scored: list[Scored[Probe]]) -> dict[str, float | None]:
        """Return the figures that the limits apply to, whether they pass or not."""
        if not scored:
            return {}
        ill = [(result, symptom) for result in scored if (symptom := symptom_of(result.answer, self.tokenizer))]
        figures: dict[str, float | None] = {
            "looping_share": len(ill) / len(scored),
            "degenerate_share": sum(symptom.degenerate for _, symptom in ill) / len(scored),
            "choice_gap": float(
                torch.cat([result.readings[FP32].regret for result in scored]).clamp(max=limits.TOKEN_GAP).mean()
            ),
            "logprob_gap": logprob_gap(
                (result.of_answer(result.readings[SUBJECT].logprob), result) for result in scored
            ),
        }
        for name in [name for name in (FP32, SOURCE) if name in scored[0].readings]:
            figures[f"window_kl_{name}"] = max(_worst_window(_divergences(result, name))[0] for result in scored)
            figures[f"loop_entry_{name}"] = max(
                (_entry_surprise(*case, name, self._allowance(name)) for case in ill), default=0.0
            )
        if self.rounding_kl:
            figures["limit_kl_fp32"] = limits.ARITHMETIC_KL + self.rounding_kl
        if SOURCE in scored[0].readings:
            figures["limit_kl_source"] = self.source_kl_limit
            recalls = [_recall_probabilities(result) for result in scored if result.sequence.fact]
            calls = [_call_probabilities(result)[:2] for result in scored if result.sequence.call]
            for key, pairs in (
                ("recall_kept", recalls),
                ("stop_kept", [_stop_probabilities(scored)]),
                ("call_kept", calls),
            ):
                figures[key] = min((subject / source for source, subject in pairs if source), default=None)
        return figures

    def _allowance(self, reference: str) -> float:
        return self.source_kl_limit if reference == SOURCE else self.rounding_kl

    def logits(self, scored: list[Scored[Probe]]) -> Iterator[Finding]:
        for result in scored:
            if (bad := ~result.readings[SUBJECT].peak.isfinite()).any():
                position, head = int(result.positions[bad][0]) - 1, self.spec.head
                where = describe_token(
                    self.tokenizer, result.sequence, position, (*result.sequence.tokens, *result.answer)[position]
                )
                message = f"The output of {head} is not finite, at {where}."
                yield Finding(
                    check="overflow", message=message, module=head, probe=result.sequence.name, token=position
                )
                return

    def collapse(self, scored: list[Scored[Probe]]) -> Iterator[Finding]:
        symptoms = [(result, symptom_of(result.answer, self.tokenizer)) for result in scored]
        for name in [name for name in (FP32, SOURCE) if name in scored[0].readings]:
            for result, symptom in symptoms:
                if symptom and not _entry_surprise(result, symptom, name, self._allowance(name)) <= 1:
                    evidence = f"{REFERENCE_NAMES[name].capitalize()} would not go there."
                    yield collapse_finding(result.sequence, symptom, evidence, REQUANTIZE if name == SOURCE else None)
                    return
        if not self.language:
            return
        shared = {result.sequence.name for result, found in symptoms if found and self._source_enters(result, found)}

        def counted(probe: Probe, symptom: Symptom | None) -> Symptom | None:
            # Base models loop under greedy decoding, but not even they stutter after raw text.
            return symptom if probe.name not in shared or (symptom and symptom.stutters and not probe.chat) else None

        own = [(result.sequence, counted(result.sequence, found)) for result, found in symptoms]
        for finding in collapse_by_itself(own, self.tokenizer):
            yield _blaming_the_source(finding) if finding.probe in shared else finding

    def _source_enters(self, result: Scored[Probe], symptom: Symptom) -> bool:
        if SOURCE not in result.readings:
            return False
        return _entry_surprise(result, symptom, SOURCE, self.source_kl_limit) <= limits.SHARED_LOOP_ENTRY

    def _drift(
        self, scored: list[Scored[Probe]], name: str, mean_limit: float, window_limit: float
    ) -> Iterator[Finding]:
        mean, worst, result, rows = drift(scored, name)
        if mean <= mean_limit and worst <= window_limit:
            return
        subject, reference = (result.states[model].at(rows) for model in (SUBJECT, name))
        block = self.spec.block_name(parting_block(subject, reference))
        position = int(result.positions[rows][0])
        yield Finding(
            check="drift" if name == FP32 else "fidelity",
            message=f"Predictions diverge from {REFERENCE_NAMES[name]}, first in {block}: KL {mean:.3g} on average "
            f"(limit {mean_limit:.3g}), and {worst:.3g} from token {position} of {result.sequence.name!r} "
            f"(limit {window_limit:.3g}).",
            advice=REQUANTIZE if name == SOURCE else None,
            module=block,
            probe=result.sequence.name,
            token=position,
        )

    def _recall(self, scored: list[Scored[Probe]]) -> Iterator[Finding]:
        for result in (result for result in scored if result.sequence.fact):
            source, subject = _recall_probabilities(result)
            if _lost(source, subject):
                yield Finding(
                    check="recall",
                    message=f"A fact from the start of {result.sequence.name!r} is lost: the source model recalls it "
                    f"with probability {source:.2f}, the checkpoint with {subject:.2g}.",
                    advice="Quantize again with longer calibration samples (calibration.length), or more bits.",
                    probe=result.sequence.name,
                    token=result.sequence.fact.start,
                )

    def _stopping(self, scored: list[Scored[Probe]]) -> Iterator[Finding]:
        source, subject = _stop_probabilities(scored)
        if _lost(source, subject):
            yield Finding(
                check="stopping",
                message=f"Answers no longer stop: where the source model ends its turn with probability {source:.2f}, "
                f"the checkpoint does so with {subject:.2g}.",
                advice="Quantize again with chat messages as calibration data.",
                probe=next(
                    result.sequence.name for result in scored if result.readings[SOURCE].stop.max() >= limits.STOPS
                ),
            )

    def _tool_call(self, scored: list[Scored[Probe]]) -> Iterator[Finding]:
        for result in (result for result in scored if result.sequence.call):
            source, subject, position = _call_probabilities(result)
            if _lost(source, subject, limits.CALL_LOST):
                token = self.tokenizer.decode([result.sequence.tokens[position]])
                yield Finding(
                    check="tools",
                    message=f"A tool call goes wrong at {token!r}: the source model writes that with probability "
                    f"{source:.2f}, the checkpoint with {subject:.2g}.",
                    advice="Quantize again with chats that have tool calls as calibration data.",
                    probe=result.sequence.name,
                    token=position,
                )

    def _perplexity(self, scored: list[Scored[Probe]]) -> Iterator[Finding]:
        measured, limit = (perplexity(scored, SUBJECT), self.spec.vocabulary**limits.PERPLEXITY_EXPONENT)
        if measured is not None and not measured <= limit:
            source = perplexity(scored, SOURCE) if SOURCE in scored[0].readings else None
            yield Finding(
                check="perplexity",
                message=f"Perplexity on plain English is {measured:.4g}, over the limit of {limit:.0f}."
                + (f" The source model's is {source:.4g}." if source else ""),
                advice=f"{REQUANTIZE} For a test model with random weights, set validate.language=false.",
            )


def _blaming_the_source(finding: Finding) -> Finding:
    message = f"{finding.message} The source model would go there too."
    return replace(finding, message=message, advice="Check the source model, since no quantization makes it better.")


def blame_dtype(findings: list[Finding], dtype: str, source: list[Scored[Probe]]) -> list[Finding]:
    """Blame the dtype where a cell differs from its own weights in fp32, unless the source is right in that dtype."""
    advice, remark = f"The dtype is to blame, and more bits will not help. Do not serve it in {dtype}.", ""
    if source:
        mean, worst, _, _ = drift(source, FP32)
        if mean <= limits.ARITHMETIC_KL and worst <= limits.ARITHMETIC_WINDOW_KL:
            return findings
        remark = f" The source model is wrong in {dtype} too, with a KL of {mean:.3g} from itself in fp32."
    return [
        replace(finding, message=finding.message + remark * (finding.check == "drift"), advice=advice)
        for finding in findings
    ]


class Drift(NamedTuple):
    """Holds the mean KL from a reference, and that of the worst window with its place."""

    mean: float
    worst: float
    result: Scored[Probe]
    rows: slice


def drift(scored: list[Scored[Probe]], reference: str) -> Drift:
    mean = float(torch.cat([_divergences(result, reference) for result in scored]).mean())
    windows = [_worst_window(_divergences(result, reference)) for result in scored]
    (worst, rows), result = max(zip(windows, scored, strict=True), key=lambda case: case[0][0])
    return Drift(mean, worst, result, rows)


def _divergences(scored: Scored[Probe], reference: str) -> torch.Tensor:
    """Return the KL at each position, with the first capped: its huge activations can put even healthy bf16 far off."""
    kl = scored.readings[reference].kl
    return torch.cat([kl[:1].clamp(max=limits.FIRST_TOKEN_KL), kl[1:]])


def _entry_surprise(scored: Scored[Probe], symptom: Symptom, reference: str, allowed_kl: float) -> float:
    """Return how unlikely a reference finds the way into a collapse, as a share of what is tolerated."""
    deficit = scored.of_answer(scored.readings[reference].deficit)
    entries = torch.stack([deficit[entry] for entry in (symptom.loop.entries if symptom.loop else [slice(1)])])
    # Coarse rounding makes every token less like the reference's, in a loop or not.
    per_token = limits.LOOP_ENTRY_NATS_PER_TOKEN + allowed_kl / 2
    return float(entries.sum(1).max()) / max(limits.LOOP_ENTRY_NATS, per_token * entries.shape[1])


def _recall_probabilities(scored: Scored[Probe]) -> tuple[float, float]:
    """Return how likely the source and the checkpoint recall the fact, or zeros if the source does not either."""
    rows = scored.within(scored.sequence.fact)
    source, subject = (float(scored.readings[name].logprob[rows].sum().exp()) for name in (SOURCE, SUBJECT))
    return (source, subject) if source >= limits.RECALLED else (0.0, 0.0)


def _stop_probabilities(scored: list[Scored[Probe]]) -> tuple[float, float]:
    """Return how likely the source and the checkpoint stop where the source ends its turn, given two such places."""
    source, subject = (torch.cat([result.readings[name].stop for result in scored]) for name in (SOURCE, SUBJECT))
    ends = source >= limits.STOPS
    return (float(source[ends].mean()), float(subject[ends].mean())) if ends.sum() >= 2 else (0.0, 0.0)


def _call_probabilities(scored: Scored[Probe]) -> tuple[float, float, int]:
    """Of the call's tokens that the source is sure of, find the checkpoint's least likely, and return its position."""
    source, subject = (scored.readings[name].logprob.exp() for name in (SOURCE, SUBJECT))
    if not (sure := scored.within(scored.sequence.call) & (source >= limits.CALLS)).any():
        return 0.0, 0.0, 0
    row = subject.where(sure, torch.inf).argmin()
    return float(source[row]), float(subject[row]), int(scored.positions[row])


def _lost(source: float, subject: float, share: float = limits.LOST) -> bool:
    return source != 0 and not subject > share * source


def _worst_window(kl: torch.Tensor) -> tuple[float, slice]:
    """Return the worst window's mean and place. A short probe is padded with zeros, so one token cannot fail it."""
    padded = torch.nn.functional.pad(kl.nan_to_num(torch.inf, torch.inf), (0, max(0, limits.WINDOW - len(kl))))
    worst, start = padded.unfold(0, limits.WINDOW, 1).mean(-1).max(0)
    return float(worst), slice(int(start), int(start) + limits.WINDOW)


def logprob_gap(cases: Iterable[tuple[Tensor, Scored[Probe]]]) -> float | None:
    """Return the mean distance of these logprobs of the answers' tokens from those of the checkpoint in fp32."""
    gaps = [(logprobs - scored.of_answer(scored.readings[FP32].logprob)).abs() for logprobs, scored in cases]
    return float(torch.cat(gaps).clamp(max=limits.TOKEN_GAP).mean()) if sum(map(len, gaps)) else None


def quality_figures(scored: list[Scored[Probe]], settings: GateSettings) -> Quality:
    figures = {key: value for key, value in summarize(scored).items() if not key.endswith("_fp32")}
    text, tokens = "your text" if settings.text else "the probes", sum(len(result.positions) for result in scored)
    return cast(Quality, {"text": text, "tokens": tokens, **figures})


def quality_findings(quality: Quality, settings: GateSettings) -> Iterator[Finding]:
    text = quality["text"]
    advice = "More bits, a smaller group_size, or method=gptq with effort=full lose less."
    for measured, name, limit in (
        (quality.get("kl_source"), "KL", settings.max_kl),
        (quality.get("perplexity"), "perplexity", settings.max_perplexity),
    ):
        if limit is not None and not (measured is not None and measured <= limit):
            found = "could not be measured" if measured is None else f"is {measured:.4g}"
            message = f"On {text}, the {name} {found}; validate.max_{name.lower()} is {limit:g}."
            yield Finding(check="quality", message=message, advice=advice)
    if settings.max_kl is None and (kl := quality.get("kl_source")) is not None and not kl <= limits.WARN_SOURCE_KL:
        message = f"On {text}, the KL from the source model is {kl:.3g}, which is a noticeable loss."
        yield Finding(check="quality", severity="warn", message=message, advice=advice)
