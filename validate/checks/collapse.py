"""Finds answers that have stopped being text."""

from collections.abc import Hashable, Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

from quantgate.model.storage.tokenizer import Tokenizer
from quantgate.report.schema import Finding
from quantgate.validate import limits
from quantgate.validate.probes import Probe

REQUANTIZE = "Check the source model, then quantize again, with more bits or a smaller group_size."


class Loop(NamedTuple):
    start: int
    period: int

    @property
    def entries(self) -> list[slice]:
        """Return the tokens that lead into the loop: its first turn, and its second. Any model goes on after those."""
        if self.period <= limits.STUTTER_PERIOD:
            return [slice(self.start, self.start + 2 * self.period + 2)]
        return [slice(first, first + self.period) for first in (self.start, self.start + self.period)]


def find_loop(tokens: Sequence[Hashable]) -> Loop | None:
    """Return the shortest period with which the answer repeats itself up to its end."""
    for period in range(1, len(tokens) // limits.LOOP_REPEATS + 1):
        start = len(tokens) - period
        while start > 0 and tokens[start - 1] == tokens[start - 1 + period]:
            start -= 1
        if len(tokens) - start >= max(limits.LOOP_TOKENS, limits.LOOP_REPEATS * period):
            return Loop(start, period)
    return None


class Symptom(NamedTuple):
    description: str
    loop: Loop | None
    # Whether it is something other than a looping sentence, which healthy small models also produce.
    degenerate: bool
    # Whether it repeats a token or two that are not blank, as in `!!!!`.
    stutters: bool = False


def diagnose(tokens: Sequence[Hashable], pieces: Sequence[str], stopped: bool) -> Symptom | None:
    """Find what is wrong with an answer, given without its stop token. `pieces` has the text of each token."""
    if stopped:
        return None if "".join(pieces).strip() else Symptom("it stops without a word", None, True)
    loop = find_loop(tokens)
    written = max((index + 1 for index, piece in enumerate(pieces) if piece.strip()), default=0)
    if len(tokens) - written >= limits.LOOP_TOKENS:
        return Symptom("it writes blanks without end", Loop(written, 1), True)
    tail = tokens[-2 * limits.LOOP_TOKENS :]
    if loop is None and len(tail) == 2 * limits.LOOP_TOKENS and len(set(tail)) <= limits.STUTTER_PERIOD:
        return Symptom(
            f"it writes only {len(set(tail))} different tokens", Loop(len(tokens) - len(tail), len(set(tail))), True
        )
    if loop is None:
        return None
    kind = {1: "one token repeats", 2: "two tokens alternate"}.get(loop.period, f"{loop.period} tokens loop")
    text = "".join(pieces[loop.start : loop.start + loop.period])
    return Symptom(f"{kind} ({text[:60]!r})", loop, loop.period <= limits.STUTTER_PERIOD, loop.period <= 2)


def widespread(symptoms: Sequence[Symptom | None]) -> bool:
    """Say whether more answers fail than a working model's do, whatever its source does."""
    found = [symptom for symptom in symptoms if symptom]
    degenerate = sum(symptom.degenerate for symptom in found)
    if degenerate >= max(2, limits.DEGENERATE_SHARE * len(symptoms)):
        return True
    return len(found) >= max(4, limits.LOOPING_SHARE * len(symptoms))


def symptom_of(answer: Sequence[int], tokenizer: Tokenizer) -> Symptom | None:
    said = list(takewhile(lambda token: token not in tokenizer.stop_tokens, answer))
    pieces = [tokenizer.decode([token], special_tokens=False) for token in said]
    return diagnose(said, pieces, stopped=len(said) < len(answer))


def collapse_finding(probe: Probe, symptom: Symptom, evidence: str, advice: str | None) -> Finding:
    offset = symptom.loop.start if symptom.loop else 0
    return Finding(
        check="collapse",
        message=f"The answer to {probe.name!r} collapses from its token {offset}: {symptom.description}. {evidence}",
        advice=advice,
        probe=probe.name,
        token=len(probe.tokens) + offset,
    )


def collapse_by_itself(symptoms: Sequence[tuple[Probe, Symptom | None]], tokenizer: Tokenizer) -> Iterator[Finding]:
    """Judge the answers by the limits that need no reference."""
    # A user's prompt may well ask for repetition, and a base model owes no good answer to a chat.
    counted = [case for case in symptoms if not case[0].from_user and (not case[0].chat or tokenizer.ends_turns)]
    ill = [(probe, symptom) for probe, symptom in counted if symptom]
    decayed = [
        (probe, symptom) for probe, symptom in ill if symptom.loop and symptom.loop.period <= probe.forbidden_period
    ]
    chats_fail = sum(probe.chat and symptom.degenerate for probe, symptom in ill) >= limits.DEGENERATE_CHATS
    if decayed or chats_fail or widespread([symptom for _, symptom in counted]):
        probe, symptom = (decayed or sorted(ill, key=lambda case: not case[1].degenerate))[0]
        yield collapse_finding(probe, symptom, f"{len(ill)} of {len(counted)} answers collapse.", REQUANTIZE)
