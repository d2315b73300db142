"""One teacher-forced fp32 pass over every prompt and every answer that a cell gave."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch

from quantgate.core.progress import Advance
from quantgate.model.run.attention import KvCache, Span
from quantgate.model.run.hooks import Hooks
from quantgate.model.run.replay import Chunk
from quantgate.model.run.runner import Runner
from quantgate.model.storage.stored import StoredModel
from quantgate.validate.probes import Probe
from quantgate.validate.run.observers import HiddenStates, Sketcher

Answer = tuple[int, ...]


class Row(NamedTuple):
    """Where one token of the pass comes from."""

    probe: Probe
    position: int
    token: int

    @property
    def decoded(self) -> bool:
        return self.position >= len(self.probe.tokens)


class TeacherForcedBatch:
    """The probes and their distinct answers, end to end. Answers share their prompt's keys and values."""

    def __init__(self, probes: list[Probe], answers: Mapping[str, Iterable[Answer]]) -> None:
        self.probes = probes
        self.spans: list[Span] = []
        self.rows: list[Row] = []
        self.scored_rows: list[int] = []
        self._picks: dict[tuple[str, Answer], list[int]] = {}
        for probe in probes:
            distinct = sorted({(), *answers.get(probe.name, ())})
            cache = KvCache(len(probe.tokens) + len(max(distinct, key=len)), probe.padding)
            prompt = self._append(probe, probe.tokens, 0, probe.scored, cache)
            for answer in distinct:
                fed = answer[:-1]
                rest = self._append(probe, fed, len(probe.tokens), list(range(len(fed))), cache.fork()) if fed else []
                self._picks[probe.name, answer] = prompt + rest

    def _append(self, probe: Probe, tokens: Answer, start: int, scored: list[int], cache: KvCache) -> list[int]:
        picks = list(range(len(self.scored_rows), len(self.scored_rows) + len(scored)))
        self.scored_rows += [len(self.rows) + row for row in scored]
        self.rows += [Row(probe, start + offset, token) for offset, token in enumerate(tokens)]
        self.spans.append(Span(len(tokens), start, cache))
        return picks

    def longest_answer(self, probe: Probe) -> Answer:
        return max((answer for name, answer in self._picks if name == probe.name), key=len)

    def pick(self, trace: HiddenStates, probe: Probe, answer: Answer) -> HiddenStates:
        """The part of the whole pass's trace that lines up with one outcome's."""
        return trace.at(self._picks[probe.name, answer])


class Run(NamedTuple):
    runner: Runner
    trace: HiddenStates


def run_teacher_forced(
    model: StoredModel,
    forced: TeacherForcedBatch,
    device: torch.device,
    hooks: Hooks | None,
    after_block: Advance,
    quantizes: frozenset[str] = frozenset(),
    dtype: torch.dtype = torch.float32,
) -> Run:
    """Holds one block at a time, so it suits a source too large to generate with.

    `after_block` gets the share of the tokens that have just passed one.
    """
    runner = Runner(model, dtype, device, hooks=hooks, quantizes=quantizes)
    sketcher = Sketcher(model.spec.hidden_features, device)
    caches = [span.cache for span in forced.spans if span.cache]

    def finish_block(index: int, chunks: list[Chunk]) -> None:
        sketcher.add(chunks)
        for cache in caches:
            cache.entries.clear()
        after_block(sum(chunk.tokens.numel() for chunk in chunks) / len(forced.rows))

    sketcher.start(forced.scored_rows)
    final = runner.forward(forced.spans, [row.token for row in forced.rows], finish_block)
    for cache in caches:
        cache.state = None
    return Run(runner, sketcher.finish(final))
