"""Runs given prompts and answers through a model in one pass, and keeps its hidden states where they are scored."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from quantgate.core.device import upload
from quantgate.core.progress import Advance
from quantgate.model.run.attention import KvCache, Span
from quantgate.model.run.replay import Chunk
from quantgate.model.run.runner import Runner

SKETCH_WIDTH = 64
Answer = tuple[int, ...]


@dataclass(frozen=True, kw_only=True, eq=False)
class TokenSequence:
    """Holds a prompt, with the number of tokens that a model may write after it."""

    name: str
    tokens: tuple[int, ...]
    answer_tokens: int = 0
    # So many of the tokens, at the start, are padding.
    padding: int = 0
    # The positions of the tokens that count towards perplexity.
    prose: range = range(0)

    @property
    def scored(self) -> list[int]:
        """Return the positions in the prompt whose predictions are kept. The last one is always among them."""
        return list(range(self.padding, len(self.tokens)))


Seq = TypeVar("Seq", bound=TokenSequence)


class HiddenStates(NamedTuple):
    """Holds a model's state at some tokens: enough to compute its logits, and to see where two runs part."""

    final: Tensor  # [tokens, width]
    sketches: Tensor  # [tokens, blocks, SKETCH_WIDTH]

    def at(self, rows: slice | list[int]) -> "HiddenStates":
        return HiddenStates(self.final[rows], self.sketches[rows])

    @staticmethod
    def join(pieces: list["HiddenStates"]) -> "HiddenStates":
        return HiddenStates(*(torch.cat(parts) for parts in zip(*pieces, strict=True)))


class Sketcher:
    """Projects the residuals of some tokens at random to a few numbers, which keeps the angles between them."""

    def __init__(self, features: int, device: torch.device) -> None:
        self._projection = torch.randn(features, SKETCH_WIDTH, generator=torch.Generator().manual_seed(0)).to(device)
        self.start([])

    def start(self, rows: list[int]) -> None:
        """Begin a pass, in which the tokens with these rising numbers are kept."""
        self._rows = rows
        # By the number of a chunk's first token: its rows among those, and their sketch after each block.
        self._chunks: dict[int, tuple[Tensor, list[Tensor]]] = {}

    def add(self, chunks: list[Chunk]) -> None:
        for chunk in chunks:
            if chunk.start not in self._chunks:
                first, last = (bisect_left(self._rows, chunk.start + end) for end in (0, chunk.tokens.shape[1]))
                within = torch.tensor(self._rows[first:last], dtype=torch.long) - chunk.start
                self._chunks[chunk.start] = upload(within, self._projection.device), []
            within, sketches = self._chunks[chunk.start]
            sketches.append(chunk.hidden[0].flatten(1)[within].float() @ self._projection)

    def finish(self, final: Tensor) -> HiddenStates:
        sketches = torch.cat([torch.stack(self._chunks[start][1], dim=1) for start in sorted(self._chunks)])
        rows = upload(torch.tensor(self._rows[: bisect_left(self._rows, len(final))]), final.device)
        return HiddenStates(final[rows].cpu(), torch.nn.functional.normalize(sketches, dim=-1).cpu())


def parting_block(one: HiddenStates, other: HiddenStates) -> int:
    """Return the first block that drives two runs apart about as much as any does."""
    distance = (one.sketches - other.sketches).square().sum(-1).nan_to_num(4.0).mean(0).sqrt()
    growth = distance.diff(prepend=torch.zeros(1))
    return int((growth >= growth.max() / 2).int().argmax())


class Row(NamedTuple, Generic[Seq]):
    """Holds where one token of the pass comes from."""

    sequence: Seq
    position: int
    token: int

    @property
    def decoded(self) -> bool:
        return self.position >= len(self.sequence.tokens)


class TeacherForcedBatch(Generic[Seq]):
    """Holds the prompts and their distinct answers, end to end. Answers share their prompt's keys and values."""

    def __init__(self, sequences: list[Seq], answers: Mapping[str, Iterable[Answer]]) -> None:
        self.sequences: list[Seq] = sequences
        self.spans: list[Span] = []
        self.rows: list[Row[Seq]] = []
        self.scored_rows: list[int] = []
        self._picks: dict[tuple[str, Answer], list[int]] = {}
        for sequence in sequences:
            distinct = sorted({(), *answers.get(sequence.name, ())})
            cache = KvCache(len(sequence.tokens) + len(max(distinct, key=len)), sequence.padding)
            prompt = self._append(sequence, sequence.tokens, 0, sequence.scored, cache)
            for answer in distinct:
                fed = answer[:-1]
                rest = (
                    self._append(sequence, fed, len(sequence.tokens), list(range(len(fed))), cache.fork())
                    if fed
                    else []
                )
                self._picks[sequence.name, answer] = prompt + rest

    def _append(self, sequence: Seq, tokens: Answer, start: int, scored: list[int], cache: KvCache) -> list[int]:
        picks = list(range(len(self.scored_rows), len(self.scored_rows) + len(scored)))
        self.scored_rows += [len(self.rows) + row for row in scored]
        self.rows += [Row(sequence, start + offset, token) for offset, token in enumerate(tokens)]
        self.spans.append(Span(len(tokens), start, cache))
        return picks

    def longest_answer(self, sequence: Seq) -> Answer:
        return max((answer for name, answer in self._picks if name == sequence.name), key=len)

    def picks(self, sequence: TokenSequence, answer: Answer) -> list[int]:
        """Return which of the scored rows belong to a prompt and one of its answers."""
        return self._picks[sequence.name, answer]


class View(NamedTuple):
    """Holds a model's hidden states on one prompt and answer, and the runner whose head turns them into logits."""

    runner: Runner
    states: HiddenStates


class Run(NamedTuple):
    """Holds what one pass left of a batch."""

    runner: Runner
    batch: TeacherForcedBatch
    states: HiddenStates

    def view(self, sequence: TokenSequence, answer: Answer = ()) -> View:
        return View(self.runner, self.states.at(self.batch.picks(sequence, answer)))


def teacher_force(
    runner: Runner, batch: TeacherForcedBatch, advance: Advance, after_block: Callable[[], None] = lambda: None
) -> Run:
    """Run the batch, one block at a time. `advance` gets 1 for each block, in shares."""
    sketcher = Sketcher(runner.spec.hidden_features, runner.device)
    caches = [span.cache for span in batch.spans if span.cache]

    def finish_block(chunks: list[Chunk]) -> None:
        sketcher.add(chunks)
        for cache in caches:
            cache.entries.clear()
        after_block()
        advance(sum(chunk.tokens.numel() for chunk in chunks) / len(batch.rows))

    sketcher.start(batch.scored_rows)
    final = runner.forward(batch.spans, [row.token for row in batch.rows], finish_block)
    for cache in caches:
        cache.state = None
    return Run(runner, batch, sketcher.finish(final))
