"""What one rank does for the matrix: prefill the probes, then decode them greedily with a KV cache."""

from collections.abc import Callable
from itertools import accumulate

import torch
import torch.distributed as dist
from torch import Tensor

from quantgate.core.device import release_memory
from quantgate.core.distributed import collective_device
from quantgate.model.run.attention import KvCache, Span
from quantgate.model.run.hooks import Hooks
from quantgate.model.run.replay import Chunk
from quantgate.model.run.runner import Runner
from quantgate.model.storage.stored import StoredModel
from quantgate.model.structure.layout import Site
from quantgate.model.structure.sharding import ONLY_RANK, Rank
from quantgate.validate.probes import Probe
from quantgate.validate.run.observers import AbsmaxObserver, Sketcher
from quantgate.validate.run.outcomes import Fault, Outcome

# Decoding runs even where the first token ends the answer.
MIN_STEPS = 3
NO_FAULT = 1 << 62
PREFILL_SHARE = 0.4


def generate(
    model: StoredModel,
    probes: list[Probe],
    stop_tokens: frozenset[int],
    dtype: torch.dtype,
    device: torch.device,
    keep_bytes: int,
    rank: Rank = ONLY_RANK,
    advance: Callable[[float], None] = lambda amount: None,
    quantizes: frozenset[str] = frozenset(),
    is_finished: Callable[[int, list[int]], bool] = lambda number, answer: False,
) -> list[Outcome]:
    """Answer all probes in one batch. `advance` gets shares that add up to 1, and 0 as a sign of life.

    `is_finished` can end an answer early. It gets the probe's number.
    """
    release_memory()
    watch, sketcher = AbsmaxObserver(lambda: advance(0)), Sketcher(model.spec.hidden_features, device)
    runner = Runner(model, dtype, device, rank=rank, keep_bytes=keep_bytes, hooks=Hooks(watch), quantizes=quantizes)
    caches = [KvCache(len(probe.tokens) + probe.answer_tokens, probe.padding) for probe in probes]
    outcomes = [Outcome() for _ in probes]
    steps = max(probe.answer_tokens for probe in probes)
    live = list(range(len(probes)))

    def run_step(spans: list[Span], tokens: list[int], kept: list[list[int]], block_share: float) -> None:
        starts = [0, *accumulate(span.length for span in spans)]
        sketcher.start([start + row for start, rows in zip(starts, kept, strict=False) for row in rows])

        def after_block(index: int, chunks: list[Chunk]) -> None:
            sketcher.add(chunks)
            advance(block_share * sum(chunk.tokens.numel() for chunk in chunks) / len(tokens))

        final = runner.forward(spans, tokens, after_block)
        logits = runner.logits(final[[end - 1 for end in starts[1:]]]).float()
        trace = sketcher.finish(final)
        chosen, faults = _agree(logits, watch, spans, Site(model.spec.head, "output"), rank)
        ends = accumulate(map(len, kept))
        for number, token, fault, end, kept_rows in zip(live, chosen, faults, ends, kept, strict=True):
            outcomes[number].answer.append(token)
            outcomes[number].traces.append(trace.at(slice(end - len(kept_rows), end)))
            outcomes[number].fault = fault

    spans = [Span(len(probe.tokens), 0, cache) for probe, cache in zip(probes, caches, strict=True)]
    prompts = [token for probe in probes for token in probe.tokens]
    with runner.holding(caches):
        run_step(spans, prompts, [probe.scored for probe in probes], PREFILL_SHARE / model.spec.num_layers)
        for step in range(1, steps):
            live = [number for number in live if _goes_on(probes[number], outcomes[number], stop_tokens)]
            live = [number for number in live if not is_finished(number, outcomes[number].answer)]
            if live:
                spans = [Span(1, len(probes[number].tokens) + step - 1, caches[number]) for number in live]
                run_step(spans, [outcomes[number].answer[-1] for number in live], [[0]] * len(live), 0)
            advance((1 - PREFILL_SHARE) / (steps - 1))
    for outcome in outcomes:
        outcome.traces = [outcome.trace]
    return outcomes


def _goes_on(probe: Probe, outcome: Outcome, stop_tokens: frozenset[int]) -> bool:
    stopped = len(outcome.answer) >= MIN_STEPS and not stop_tokens.isdisjoint(outcome.answer)
    return outcome.fault is None and not stopped and len(outcome.answer) < probe.answer_tokens


def _agree(
    logits: Tensor, watch: AbsmaxObserver, spans: list[Span], head: Site, rank: Rank
) -> tuple[list[int], list[Fault | None]]:
    """Each span's next token and its earliest fault on any rank, the same on every rank."""
    (sites, turns, rows), keys, first = watch.take(), [], 0
    for span, finite in zip(spans, logits.isfinite().all(-1).tolist(), strict=True):
        # Points come in order of execution, so the least turn is the cause and the rest are effects.
        order = (turns * span.length + rows - first)[(rows >= first) & (rows < first + span.length)]
        key = int(order.min()) if len(order) else None if finite else (len(sites) + 1) * span.length - 1
        keys.append(NO_FAULT if key is None else key * rank.count + rank.index)
        first += span.length
    chosen = logits.argmax(-1).tolist()
    if rank.count > 1:
        votes = [keys, chosen if rank.index == 0 else [NO_FAULT] * len(chosen)]
        shared = torch.tensor(votes, device=collective_device(logits.device))
        dist.all_reduce(shared, dist.ReduceOp.MIN)
        keys, chosen = shared.tolist()

    def fault(key: int, span: Span) -> Fault:
        site, row = divmod(key // rank.count, span.length)
        return Fault([*sites, head][site], span.start + row, key % rank.count)

    return chosen, [None if key == NO_FAULT else fault(key, span) for key, span in zip(keys, spans, strict=True)]
