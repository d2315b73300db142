"""Compares predictions token by token, a few rows of logits at a time."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from quantgate.model.decoder import Decoder
from quantgate.validate.probes import Probe
from quantgate.validate.script import Answer
from quantgate.validate.watch import Trace

LOGITS_AT_ONCE = 1 << 23
SUBJECT, FP32, SOURCE = "subject", "fp32", "source"


class Reading(NamedTuple):
    """What one model predicts at each scored position."""

    logprob: Tensor  # Of the token that came next.
    shortfall: Tensor  # How far that lies below the model's own choice.
    choice: Tensor
    stop: Tensor  # The probability of any stop token.
    kl: Tensor  # The subject's divergence from this model.
    peak: Tensor  # The largest logit in magnitude.


class Scored(NamedTuple):
    probe: Probe
    answer: Answer
    # Of the token that each reading predicts.
    positions: Tensor
    traces: Mapping[str, Trace]
    readings: dict[str, Reading]

    def within(self, positions: range) -> Tensor:
        end = min(positions.stop, len(self.probe.tokens))
        return (self.positions >= positions.start) & (self.positions < end)

    def of_answer(self, values: Tensor) -> Tensor:
        return values[len(values) - len(self.answer) :]


def score(
    probe: Probe, answer: Answer, views: Mapping[str, tuple[Decoder, Trace]], stop_tokens: frozenset[int]
) -> Scored:
    """`views` has the key SUBJECT first, then one for each reference."""
    positions = torch.tensor([*probe.scored, *range(len(probe.tokens), len(probe.tokens) + len(answer) - 1)]) + 1
    # Without an answer, nothing follows the prompt. That reading lies outside every `within`.
    following = torch.tensor([*probe.tokens, *(answer or (0,))])[positions]
    vocabulary = views[SUBJECT][0].architecture.vocabulary
    stops = [token for token in stop_tokens if 0 <= token < vocabulary]
    parts: dict[str, list[Reading]] = {name: [] for name in views}
    for rows in torch.arange(len(positions)).split(max(1, LOGITS_AT_ONCE // vocabulary)):
        for name, (decoder, trace) in views.items():
            logits = decoder.logits(trace.final[rows]).float()
            logprobs = logits.log_softmax(-1)
            if name == SUBJECT:
                subject, kl = logprobs, logprobs.new_zeros(len(rows))
            else:
                kl = (logprobs - subject).mul_(logprobs.exp()).sum(-1).clamp(min=0)
            best, choice = logprobs.max(-1)
            logprob = logprobs.gather(1, following[rows, None].to(logits.device))[:, 0]
            peak = torch.maximum(logits.amax(-1), -logits.amin(-1))
            parts[name].append(Reading(logprob, best - logprob, choice, logprobs[:, stops].exp().sum(-1), kl, peak))
    readings = {
        name: Reading(*(torch.cat(column).cpu() for column in zip(*own, strict=True))) for name, own in parts.items()
    }
    return Scored(probe, answer, positions, {name: trace for name, (_, trace) in views.items()}, readings)


def perplexity(scored: list[Scored], model: str) -> float | None:
    """On the plain English among the probes."""
    logprobs = [own.readings[model].logprob[own.within(own.probe.prose)] for own in scored]
    return float((-torch.cat(logprobs).double().mean()).exp()) if sum(map(len, logprobs)) else None


def summarize(scored: list[Scored]) -> dict[str, float | None]:
    if not scored:
        return {}
    metrics = {"perplexity": perplexity(scored, SUBJECT)}
    choices = torch.cat([own.readings[SUBJECT].choice for own in scored])
    for name in [name for name in scored[0].readings if name != SUBJECT]:
        readings = [own.readings[name] for own in scored]
        metrics[f"kl_{name}"] = float(torch.cat([reading.kl for reading in readings]).mean())
        agreed = torch.cat([reading.choice for reading in readings]) == choices
        metrics[f"top1_{name}"] = float(agreed.float().mean())
        metrics[f"perplexity_{name}"] = perplexity(scored, name)
    return metrics


def drift_by_position(scored: list[Scored], bins: int = 16) -> dict[str, list[list[float]]]:
    if not scored:
        return {}
    positions = torch.cat([own.positions for own in scored])
    which = positions * bins // (positions.max() + 1)
    curves = {}
    for name in [name for name in scored[0].readings if name != SUBJECT]:
        kl = torch.cat([own.readings[name].kl for own in scored])
        members = [which == number for number in which.unique()]
        curves[name] = [[round(float(positions[own].float().mean())), float(kl[own].mean())] for own in members]
    return curves
