"""Writes text with a KV cache: greedily and under watch for the gate, or by sampling for calibration."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, islice, takewhile
from operator import eq
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from quantgate.core.device import release_memory
from quantgate.core.distributed import collective_device
from quantgate.evaluate.teacher_forcing import HiddenStates, Sketcher, TokenSequence
from quantgate.model.run.attention import KvCache, Span
from quantgate.model.run.hooks import Hooks, Peaks
from quantgate.model.run.replay import Chunk
from quantgate.model.run.runner import AfterBlock, Runner
from quantgate.model.storage.stored import StoredModel
from quantgate.model.structure.layout import OUTPUT, Site
from quantgate.model.structure.sharding import ONLY_RANK, Rank

# Decoding runs even where the first token ends the answer.
MIN_STEPS = 3
NO_FAULT = 1 << 62
PREFILL_SHARE = 0.4
# The most guessed tokens in one pass, for a sequence and for all of them.
DRAFT_TOKENS, DRAFT_ROWS = 15, 256
# Chosen for a sequence whose pass is to count for nothing.
NO_TOKEN = -1


class Fault(NamedTuple):
    """Holds the first value of a sequence that was not finite."""

    site: Site
    position: int
    rank: int


@dataclass
class Outcome:
    """Holds what a model wrote after one prompt."""

    answer: list[int]
    # At the prompt's scored positions, then at each token of the answer but its last.
    states: HiddenStates
    fault: Fault | None


class Step(NamedTuple):
    """Holds one pass of decoding."""

    # The numbers of the sequences that took part.
    live: list[int]
    # The logits have a row for each of them, followed by one for each token of its draft.
    drafts: list[list[int]]
    # Of all sequences, each prompt with its answer so far.
    texts: list[list[int]]
    spans: list[Span]
    final: Tensor
    logits: Tensor


def decode(
    runner: Runner,
    sequences: Sequence[TokenSequence],
    choose: Callable[[Step], list[int]],
    goes_on: Callable[[int, list[int]], bool] = lambda number, answer: True,
    after_block: AfterBlock | None = None,
    in_step: bool = False,
    draft: Callable[[int, list[int]], list[int]] = lambda number, answer: [],
) -> list[list[int]]:
    """Return an answer to each prompt. `choose` picks the next tokens, and `goes_on` can end an answer early.

    `in_step` is for sequences that all end at one length. They then share a cache and each attention call, and their
    prompts are fed token by token.

    `draft` guesses how an answer goes on. One pass then takes the guessed tokens too, and they count for as long as
    each is the one that was chosen, so the answer is the same in fewer passes. It needs our own KV cache.
    """
    texts, ends = [list(one.tokens) for one in sequences], [len(one.tokens) + one.answer_tokens for one in sequences]
    caches = [KvCache(end, one.padding) for one, end in zip(sequences[: 1 if in_step else None], ends, strict=False)]
    live, fed = list(range(len(texts))), [0] * len(texts)

    def answer(number: int) -> list[int]:
        return texts[number][len(sequences[number].tokens) :]

    def take(number: int, known: int, guessed: list[int], chosen: list[int]) -> bool:
        """Add the chosen tokens up to the first that was not guessed, and say whether the answer goes on."""
        for turn, token in enumerate(chosen if chosen[0] != NO_TOKEN else ()):
            fed[number] += 1 if turn else known
            texts[number] += [token] * (fed[number] == len(texts[number]))
            if not (fed[number] + 1 < ends[number] and goes_on(number, answer(number))):
                return False
            if guessed[turn : turn + 1] != [token]:
                break
        return True

    with runner.holding(caches, len(texts) if in_step else 1):
        while live:
            most = min(DRAFT_TOKENS, DRAFT_ROWS // len(live))
            drafts = [
                draft(number, answer(number))[: min(most, ends[number] - len(texts[number]) - 1)] for number in live
            ]
            unfed = (texts[number][fed[number] : fed[number] + 1 if in_step else None] for number in live)
            pieces = [known + guessed for known, guessed in zip(unfed, drafts, strict=True)]
            fed_now = zip(live[: 1 if in_step else None], pieces, strict=False)
            spans = [Span(len(piece), fed[number], caches[number]) for number, piece in fed_now]
            final = runner.forward(spans, torch.tensor(pieces if in_step else [*chain(*pieces)]), after_block)
            stops = zip(accumulate(map(len, pieces)), drafts, strict=True)
            rows = [row for stop, guessed in stops for row in range(stop - len(guessed) - 1, stop)]
            logits = runner.logits(final if len(final) == len(rows) else final[rows]).float()
            chosen = iter(choose(Step(live, drafts, texts, spans, final, logits)))
            steps = zip(live, pieces, drafts, strict=True)
            live = [
                number
                for number, piece, guessed in steps
                if take(number, len(piece) - len(guessed), guessed, list(islice(chosen, len(guessed) + 1)))
            ]
    return list(map(answer, range(len(texts))))


def generate(
    model: StoredModel,
    sequences: Sequence[TokenSequence],
    stop_tokens: frozenset[int],
    dtype: torch.dtype,
    device: torch.device,
    keep_bytes: int,
    rank: Rank = ONLY_RANK,
    advance: Callable[[float], None] = lambda amount: None,
    quantizes: frozenset[str] = frozenset(),
    is_finished: Callable[[int, list[int]], bool] = lambda number, answer: False,
    hints: Sequence[list[int]] = (),
) -> list[Outcome]:
    """Answer all prompts greedily, in one batch. `advance` gets shares that add up to 1, and 0 as a sign of life.

    `is_finished` can end an answer early. It gets the prompt's number. `hints` are answers that a like run gave.
    Where they agree with this one's, they spare it passes.
    """
    release_memory()
    spec, peaks, sketcher = model.spec, Peaks[Site](), Sketcher(model.spec.hidden_features, device)
    states: list[list[HiddenStates]] = [[] for _ in sequences]
    faults: list[Fault | None] = [None] * len(sequences)
    prompt_tokens, steps_left = sum(len(one.tokens) for one in sequences), max(one.answer_tokens for one in sequences)
    step_share = (1 - PREFILL_SHARE) / steps_left

    guesses = dict(enumerate(hints)) if spec.batching.packed and spec.batching.chunked else {}

    def observe(site: Site, values: Tensor, rows: Tensor) -> None:
        peaks.see_rows(site, values, rows)
        advance(0)

    def after_block(chunks: list[Chunk]) -> None:
        sketcher.add(chunks)
        tokens = 0 if states[0] else sum(chunk.tokens.numel() for chunk in chunks)
        advance(PREFILL_SHARE * tokens / prompt_tokens / spec.num_layers)

    def choose(step: Step) -> list[int]:
        nonlocal steps_left
        counts = [
            1 + len(guessed) if states[number] else len(sequences[number].scored)
            for number, guessed in zip(step.live, step.drafts, strict=True)
        ]
        kept, (chosen, found) = sketcher.finish(step.final), _agree(step, peaks, Site(spec.head, OUTPUT), rank)
        for number, guessed, tokens, fault, count, end in zip(
            step.live, step.drafts, chosen, found, counts, accumulate(counts), strict=True
        ):
            if fault and guessed:
                # A wrong guess may be the cause, and its NaN reaches the tokens before it through their attention.
                tokens[0] = NO_TOKEN
                del guesses[number]
                continue
            wrong = len(guessed) - _common_length(guessed, tokens)
            states[number].append(kept.at(slice(end - count, end - wrong)))
            faults[number] = fault
        sketcher.start(list(range(len(sequences) + DRAFT_ROWS * bool(guesses))))
        advance(step_share * bool(steps_left))
        steps_left = max(0, steps_left - 1)
        return [*chain(*chosen)]

    def draft(number: int, answer: list[int]) -> list[int]:
        return _continuation(answer, guesses.get(number, [])) if len(answer) >= MIN_STEPS else []

    def goes_on(number: int, answer: list[int]) -> bool:
        stopped = len(answer) >= MIN_STEPS and not stop_tokens.isdisjoint(answer)
        return not (faults[number] or stopped or is_finished(number, answer))

    starts = accumulate((len(one.tokens) for one in sequences), initial=0)
    sketcher.start([start + row for start, one in zip(starts, sequences, strict=False) for row in one.scored])
    runner = Runner(model, dtype, device, rank=rank, keep_bytes=keep_bytes, hooks=Hooks(observe), quantizes=quantizes)
    answers = decode(runner, sequences, choose, goes_on, after_block, draft=draft)
    advance(steps_left * step_share)
    return [
        # An answer may have ended within a draft.
        Outcome(answer, HiddenStates.join(pieces).at(slice(len(one.scored) + len(answer) - 1)), fault)
        for one, answer, pieces, fault in zip(sequences, answers, states, faults, strict=True)
    ]


def _common_length(one: list[int], other: list[int]) -> int:
    return sum(1 for _ in takewhile(bool, map(eq, one, other)))


def _continuation(answer: list[int], hint: list[int]) -> list[int]:
    """Return what follows the answer in the hint. Once they have parted, take what follows its last two tokens."""
    if hint[: len(answer)] == answer:
        return hint[len(answer) :]
    return next((hint[end:] for end in range(2, len(hint)) if hint[end - 2 : end] == answer[-2:]), [])[:MIN_STEPS]


def _agree(step: Step, peaks: Peaks[Site], head: Site, rank: Rank) -> tuple[list[list[int]], list[Fault | None]]:
    """Return each span's next tokens and its earliest fault on any rank. Every rank gets the same."""
    (sites, sizes, numbers), spans, logits = zip(*peaks.take(), strict=True), step.spans, step.logits
    bad = (~torch.cat(sizes).isfinite()).nonzero()[:, 0]
    turns = torch.bucketize(bad, torch.tensor([len(part) for part in numbers]).cumsum(0), right=True)
    rows, keys, first = torch.cat(numbers)[bad], [], 0
    counts = [1 + len(guessed) for guessed in step.drafts]
    for span, finite in zip(spans, map(all, _split(logits.isfinite().all(-1).tolist(), counts)), strict=True):
        # Sites come in order of execution, so the least turn is the cause and the rest are effects.
        order = (turns * span.length + rows - first)[(rows >= first) & (rows < first + span.length)]
        key = int(order.min()) if len(order) else None if finite else (len(sites) + 1) * span.length - 1
        keys.append(NO_FAULT if key is None else key * rank.count + rank.index)
        first += span.length
    chosen = logits.argmax(-1).tolist()
    if rank.count > 1:
        votes = keys + (chosen if rank.index == 0 else [NO_FAULT] * len(chosen))
        shared = torch.tensor(votes, device=collective_device(logits.device))
        dist.all_reduce(shared, dist.ReduceOp.MIN)
        keys, chosen = _split(shared.tolist(), [len(keys), len(chosen)])

    def fault(key: int, span: Span) -> Fault:
        site, row = divmod(key // rank.count, span.length)
        return Fault([*sites, head][site], span.start + row, key % rank.count)

    return _split(chosen, counts), [
        None if key == NO_FAULT else fault(key, span) for key, span in zip(keys, spans, strict=True)
    ]


def _split(values: list[int], counts: list[int]) -> list[list[int]]:
    return [values[stop - count : stop] for count, stop in zip(counts, accumulate(counts), strict=True)]
