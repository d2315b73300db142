"""Compares models' predictions token by token, and says how far a mean of few samples may lie from the true one."""

from collections.abc import Mapping, Sequence
from math import pi, sqrt
from typing import Generic, NamedTuple

import torch
from torch import Tensor

from quantgate.evaluate.teacher_forcing import Answer, HiddenStates, Run, Seq, View

LOGITS_AT_ONCE = 1 << 22
# With fewer, reading a large head takes longer than multiplying by it.
MIN_ROWS_AT_ONCE = 64
# The names of the model that is scored, and of the references that it may be scored against.
SUBJECT, FP32, SOURCE = "subject", "fp32", "source"
STEPS = 1 << 18


class TokenStats(NamedTuple):
    """Holds what one model predicts at each scored position."""

    logprob: Tensor  # Of the token that came next.
    deficit: Tensor  # How far that lies below the model's own choice.
    choice: Tensor
    stop: Tensor  # The probability of any stop token.
    kl: Tensor  # The subject's divergence from this model.
    regret: Tensor  # How far the subject's choice lies below this model's own.
    peak: Tensor  # The largest of the head's outputs in magnitude.

    @staticmethod
    def empty(rows: int, device: torch.device) -> "TokenStats":
        dtypes = (torch.int64 if field == "choice" else torch.float32 for field in TokenStats._fields)
        return TokenStats(*(torch.empty(rows, dtype=dtype, device=device) for dtype in dtypes))

    def write(self, start: int, piece: "TokenStats") -> None:
        for column, values in zip(self, piece, strict=True):
            column[start : start + len(values)] = values


class Scored(NamedTuple, Generic[Seq]):
    sequence: Seq
    answer: Answer
    # Of the token that each reading predicts.
    positions: Tensor
    states: Mapping[str, HiddenStates]
    readings: dict[str, TokenStats]

    def within(self, positions: range) -> Tensor:
        end = min(positions.stop, len(self.sequence.tokens))
        return (self.positions >= positions.start) & (self.positions < end)

    def of_answer(self, values: Tensor) -> Tensor:
        return values[len(values) - len(self.answer) :]


def score(
    sequence: Seq,
    cases: Sequence[tuple[Answer, View | None]],
    references: Mapping[str, Run],
    stop_tokens: frozenset[int] = frozenset(),
) -> list[Scored[Seq]]:
    """Score each case, which is an answer and the subject that gave it. None stands for the first reference.

    A reference's logits are worked out once for the prompt, and once for each distinct answer.
    """

    def views_of(answer: Answer) -> dict[str, View]:
        return {name: run.view(sequence, answer) for name, run in references.items()}

    lead = len(sequence.scored) - 1
    following = [sequence.tokens[position + 1] for position in sequence.scored[:lead]]
    prompts = _read(0, following, views_of(()), [subject for _, subject in cases], stop_tokens)
    scored = {}
    for answer in dict.fromkeys(answer for answer, _ in cases):
        numbers, views = [number for number, case in enumerate(cases) if case[0] == answer], views_of(answer)
        positions = (
            torch.tensor([*sequence.scored, *range(len(sequence.tokens), len(sequence.tokens) + len(answer) - 1)]) + 1
        )
        # Without an answer, nothing follows the prompt. That reading lies outside every `within`.
        endings = _read(lead, list(answer or (0,)), views, [cases[number][1] for number in numbers], stop_tokens)
        for number, ending in zip(numbers, endings, strict=True):
            columns = {name: zip(prompts[number][name], ending[name], strict=True) for name in ending}
            readings = {
                name: TokenStats(*(torch.cat(column).cpu() for column in fields)) for name, fields in columns.items()
            }
            subject = cases[number][1] or next(iter(views.values()))
            states = {name: view.states for name, view in {SUBJECT: subject, **views}.items()}
            scored[number] = Scored(sequence, answer, positions, states, readings)
    return [scored[number] for number in range(len(cases))]


def _read(
    first: int, following: list[int], references: dict[str, View], subjects: list[View | None], stops: frozenset[int]
) -> list[dict[str, TokenStats]]:
    """Return for each subject, the readings of the rows from `first` on."""
    default, (runner, _) = next(iter(references.items()))
    vocabulary, device = runner.spec.vocabulary, runner.device
    known_stops, step = (
        [token for token in stops if 0 <= token < vocabulary],
        max(MIN_ROWS_AT_ONCE, LOGITS_AT_ONCE // vocabulary),
    )
    # Made beforehand: small results that are kept between large logits would fragment the heap.
    parts = [{name: TokenStats.empty(len(following), device) for name in (SUBJECT, *references)} for _ in subjects]
    for start in range(0, len(following), step):
        tokens = torch.tensor(following[start : start + step])
        rows = slice(first + start, first + start + len(tokens))
        known = {name: _predict(view, rows, tokens, known_stops) for name, view in references.items()}
        probabilities = {name: logprobs.exp() for name, (logprobs, _) in known.items()}
        for part, subject in zip(parts, subjects, strict=True):
            theirs, own = _predict(subject, rows, tokens, known_stops) if subject else known[default]
            part[SUBJECT].write(start, own)
            for name, (logprobs, reading) in known.items():
                kl = (logprobs - theirs).mul_(probabilities[name]).sum(-1).clamp(min=0)
                regret = reading.logprob + reading.deficit - logprobs.gather(1, own.choice[:, None])[:, 0]
                part[name].write(start, reading._replace(kl=kl, regret=regret.clamp(min=0)))
    return parts


def _predict(view: View, rows: slice, following: Tensor, stops: list[int]) -> tuple[Tensor, TokenStats]:
    raw = view.runner.head_output(view.states.final[rows])
    logits = view.runner.finish_logits(raw).float()
    logprobs = logits.log_softmax(-1)
    best, choice = logprobs.max(-1)
    logprob = logprobs.gather(1, following[:, None].to(logits.device))[:, 0]
    peak, stop = torch.maximum(raw.amax(-1), -raw.amin(-1)).float(), logprobs[:, stops].exp().sum(-1)
    return logprobs, TokenStats(
        logprob, best - logprob, choice, stop, torch.zeros_like(best), torch.zeros_like(best), peak
    )


def perplexity(scored: list[Scored], model: str) -> float | None:
    """Return a model's perplexity on the plain English among the prompts."""
    logprobs = [result.readings[model].logprob[result.within(result.sequence.prose)] for result in scored]
    return float((-torch.cat(logprobs).double().mean()).exp()) if sum(map(len, logprobs)) else None


def summarize(scored: list[Scored]) -> dict[str, float | None]:
    if not scored:
        return {}
    metrics = {"perplexity": perplexity(scored, SUBJECT)}
    choices = torch.cat([result.readings[SUBJECT].choice for result in scored])
    for name in [name for name in scored[0].readings if name != SUBJECT]:
        readings = [result.readings[name] for result in scored]
        metrics[f"kl_{name}"] = float(torch.cat([reading.kl for reading in readings]).mean())
        agreed = torch.cat([reading.choice for reading in readings]) == choices
        metrics[f"top1_{name}"] = float(agreed.float().mean())
        metrics[f"perplexity_{name}"] = perplexity(scored, name)
    return metrics


def drift_by_position(scored: list[Scored], bins: int = 16) -> dict[str, list[list[float | None]]]:
    if not scored:
        return {}
    positions = torch.cat([result.positions for result in scored])
    which = positions * bins // (positions.max() + 1)
    curves: dict[str, list[list[float | None]]] = {}
    for name in [name for name in scored[0].readings if name != SUBJECT]:
        kl = torch.cat([result.readings[name].kl for result in scored])
        members = [which == number for number in which.unique()]
        curves[name] = [
            [round(float(positions[in_bin].float().mean())), float(kl[in_bin].mean())] for in_bin in members
        ]
    return curves


def t_quantile(probability: float, degrees: int) -> float:
    """Return a quantile over one half of Student's t. With t = √degrees · tan θ, θ has the density cos^(degrees-1)."""
    angles = (torch.arange(STEPS, dtype=torch.float64) + 0.5) * (pi / 2 / STEPS)
    mass = angles.cos().pow(degrees - 1).cumsum(0)
    return sqrt(degrees) * float(angles[torch.searchsorted(mass, (2 * probability - 1) * mass[-1])].tan())


def mean_and_margin(sums: Tensor, counts: Tensor, confidence: float) -> tuple[float, float]:
    """Return the mean over all tokens, and half its interval.

    Tokens of one window go together, so windows are the samples.
    """
    windows, mean = len(sums), sums.sum() / counts.sum()
    error = ((sums - mean * counts).square().sum() * windows / (windows - 1)).sqrt() / counts.sum()
    return float(mean), t_quantile((1 + confidence) / 2, windows - 1) * float(error)
