"""Drives a model's own forward, so that many chunks of tokens can pass each block while it is loaded.

The outer model is transformers' model with stand-ins for its blocks and its head. It runs once for each chunk, to
record what every block is called with. The blocks then replay those calls, and the outer model runs again to finish
the last block's result. A lone chunk needs no replay: there the stand-ins run the real blocks.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, MutableMapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from quantgate.core.device import upload
from quantgate.model.run import attention
from quantgate.model.run.attention import BlockRun, KvCache, OnRotated, Span
from quantgate.model.structure.skeleton import LoadTensor, Skeleton, rebuilt

# Bounds the activations that exist at once. On a CPU, fewer stay in its cache.
CHUNK_TOKENS = {"cuda": 4096, "cpu": 1024}
# A model's own attention holds the scores of a whole chunk.
EAGER_CHUNK_TOKENS = 256
CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")
# By block, whether a later one reads each value that it returns after its hidden state. None for a bare tensor.
ResultForms = Mapping[int, tuple[bool, ...] | None]
# Some blocks leave entries in a mapping that all blocks get, such as Gemma 4's keys and values. By key, this has the
# last block that reads the entry, or -1 if none does.
LastReaders = Mapping[Hashable, int]


class Batching(NamedTuple):
    """Says how sequences share a call of the model. `selfcheck.py` finds the quickest way that is exact."""

    # End to end in one call, with our KV cache. Otherwise each has its own call and transformers' cache.
    packed: bool
    # `attention.IMPLEMENTATION`, or the model's own, "eager".
    attention: str
    # Whether the model is told the positions, as in `generate`. Some count their own, and not from 0.
    gives_positions: bool = True
    # Whether a cache can be continued by several tokens at once. Otherwise a prompt runs whole.
    chunked: bool = True


class Earlier(NamedTuple):
    """Stands, in a recorded call, for what an earlier block returns besides its hidden state."""

    block: int
    position: int


class Call(NamedTuple):
    """Holds a block's arguments other than its hidden state."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def values(self) -> list[Any]:
        return [*self.args, *self.kwargs.values()]

    def mappings(self) -> list[MutableMapping[Hashable, Any]]:
        return [value for value in self.values() if isinstance(value, MutableMapping)]


class Stop(Exception):
    """Ends a forward at the value that was wanted."""

    def __init__(self, value: Any) -> None:
        self.value = value


@dataclass(eq=False)
class Chunk:
    """Holds the tokens of one call of the model."""

    spans: list[Span]
    tokens: Tensor  # [batch, tokens], on the host.
    packed: bool
    result_forms: ResultForms
    last_readers: LastReaders
    # The number of its first token in the whole pass.
    start: int = 0
    hidden: Tensor = field(default_factory=lambda: torch.empty(0))
    calls: dict[int, Call] = field(default_factory=dict)
    # What each block returned after its hidden state, if it returned a tuple.
    extras: dict[int, tuple[Any, ...] | None] = field(default_factory=dict)

    @property
    def rows(self) -> Tensor:
        return torch.arange(self.start, self.start + self.tokens.numel())

    def call(self, index: int, block: nn.Module, hidden: Tensor, on_rotated: OnRotated | None = None) -> Tensor:
        def real(value: Any) -> Any:
            return (self.extras[value.block] or ())[value.position] if isinstance(value, Earlier) else value

        args, kwargs = self.calls[index]
        try:
            with attention.running(BlockRun(index, self.spans, self.packed, on_rotated)):
                result = block(hidden, *map(real, args), **{name: real(value) for name, value in kwargs.items()})
        finally:
            self._drop_unread(index)
        if isinstance(result, Tensor):
            self.extras[index] = None
            return result
        read = self.result_forms.get(index) or [True] * (len(result) - 1)
        self.extras[index] = tuple(value if is_read else None for value, is_read in zip(result[1:], read, strict=True))
        return result[0]

    def through(self, index: int, block: nn.Module) -> Tensor:
        """Return what a block makes of the chunk's present hidden state."""
        return self.call(index, block, self.hidden)

    def _drop_unread(self, index: int) -> None:
        """Drop shared entries that no later block reads. A recorded call would hold them for all tokens of the pass."""
        for key in (key for key, reader in self.last_readers.items() if reader < index):
            for mapping in self.calls[index].mappings():
                mapping.pop(key, None)

    def result(self, index: int) -> Any:
        return self.hidden if (extras := self.extras[index]) is None else (self.hidden, *extras)


# Takes chunks through the blocks, by setting their `hidden`. It yields after each block.
RunBlocks = Callable[[list[Chunk]], Iterator[None]]


@dataclass
class _Turn:
    """Holds what the stand-ins do in the present run of the outer model."""

    on_block: Callable[[int, Tensor, Call], Any] | None = None
    on_head: Callable[[Tensor], Tensor] | None = None
    # The token ids on the host and on the device. None where the embeddings are not needed.
    tokens: tuple[Tensor, Tensor] | None = None


class _StandIn(nn.Module):
    """Has its template's attributes but not its parameters, since a model takes its device from its first."""

    def __init__(self, template: nn.Module) -> None:
        super().__init__()
        vars(self).update(_template=template)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_template"], name)


class _BlockStandIn(_StandIn):
    def __init__(self, template: nn.Module, index: int, turn: _Turn) -> None:
        super().__init__(template)
        vars(self).update(_index=index, _turn=turn)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        hidden = args[0] if args else kwargs.pop("hidden_states")
        return self._turn.on_block(self._index, hidden, Call(args[1:], kwargs))


class _HeadStandIn(nn.Module):
    def __init__(self, turn: _Turn, weight: Tensor) -> None:
        super().__init__()
        # Some models read its dtype.
        self._turn, self.weight = turn, weight

    def __call__(self, final: Tensor) -> Tensor:
        assert self._turn.on_head
        return self._turn.on_head(final)


def _stop_at(value: Tensor) -> Tensor:
    raise Stop(value)


def _look_up_rows(embedding: nn.Module, load_rows: Callable[[Tensor], Tensor], turn: _Turn) -> None:
    """Give the module only the rows of each call's tokens, so that its own forward still scales them."""
    whole = embedding._parameters["weight"]
    assert whole is not None

    def enter(module: Any, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        ids = args[0]
        if turn.tokens is None:
            return torch.zeros_like(ids), *args[1:]
        on_host = turn.tokens[0] if ids is turn.tokens[1] else ids.cpu()
        module._parameters["weight"] = load_rows(on_host.flatten())
        return torch.arange(ids.numel(), device=ids.device).view(ids.shape), *args[1:]

    vars(embedding)["padding_idx"] = None
    embedding.register_forward_pre_hook(enter)
    embedding.register_forward_hook(lambda module, args, output: module._parameters.update(weight=whole))


class BlockReplay:
    """Runs the model around its blocks. `load`, `load_rows` and `linears` give its tensors, embeddings and linears."""

    def __init__(
        self,
        skeleton: Skeleton,
        batching: Batching,
        result_forms: ResultForms,
        last_readers: LastReaders,
        dtype: torch.dtype,
        device: torch.device,
        load: LoadTensor,
        load_rows: Callable[[str, Tensor], Tensor],
        linears: Mapping[str, nn.Module],
    ) -> None:
        self.skeleton, self.batching, self.device = skeleton, batching, device
        self._result_forms, self._last_readers, self._turn = result_forms, last_readers, _Turn()
        is_eager = batching.attention == "eager"
        self.chunk_tokens = (
            min(CHUNK_TOKENS[device.type], EAGER_CHUNK_TOKENS) if is_eager else CHUNK_TOKENS[device.type]
        )
        tables = [f"{path}.weight" for path in skeleton.token_tables]
        stand_ins = [_BlockStandIn(block, index, self._turn) for index, block in enumerate(skeleton.blocks)]
        replacements = {
            **{path: _StandIn(skeleton.model.get_submodule(path)) for path in skeleton.towers},
            **linears,
            skeleton.blocks_path: nn.ModuleList(stand_ins),
            skeleton.head_path: _HeadStandIn(self._turn, torch.empty(0, dtype=dtype, device=device)),
        }

        def load_unless_table(path: str, template: Tensor) -> Tensor:
            if path not in tables:
                return load(path, template)
            # NaN shows in the self-check, should a model use the table other than through its module.
            return torch.full((1, template.shape[1]), torch.nan, dtype=dtype, device=device).expand(template.shape)

        self.outer_model = rebuilt(skeleton.model, replacements, load_unless_table)
        for path in skeleton.token_tables:
            _look_up_rows(self.outer_model.get_submodule(path), partial(load_rows, path), self._turn)
        self._arguments = inspect.signature(self.outer_model.forward).parameters
        attention.register(attention.IMPLEMENTATION, attention.attend)

    def __call__(self, spans: list[Span], tokens: Tensor, run_blocks: RunBlocks) -> Tensor:
        """Return the head's input, [batch × tokens, features].

        `tokens` is [batch, tokens], with the spans end to end.
        """
        finals = {}
        for chunks in self._rounds(spans, tokens):
            if len(chunks) == 1:
                finals[chunks[0].start] = self._run_directly(chunks[0], run_blocks(chunks))
                continue
            self._replay(chunks, run_blocks)
            finals |= {chunk.start: self.finish(chunk) for chunk in chunks}
        parts = [finals[start] for start in sorted(finals)]
        return (parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)).flatten(0, 1)

    def in_batches(self, batches: list[Tensor], start: int, run_blocks: RunBlocks) -> Iterator[tuple[Tensor, Tensor]]:
        """Run batches of whole sequences, each [batch, tokens].

        Yield each one's tokens' numbers and the head's input.
        """
        starts = accumulate((batch.numel() for batch in batches), initial=start)
        chunks = [
            self.chunk([Span(batch.shape[1])], batch, first) for batch, first in zip(batches, starts, strict=False)
        ]
        self._replay(chunks, run_blocks)
        return ((chunk.rows, self.finish(chunk).flatten(0, 1)) for chunk in chunks)

    def _replay(self, chunks: list[Chunk], run_blocks: RunBlocks) -> None:
        for chunk in chunks:
            self.record(chunk)
        for _ in run_blocks(chunks):
            pass
        for chunk in chunks:
            chunk.calls.clear()

    def chunk(self, spans: list[Span], tokens: Tensor, start: int = 0) -> Chunk:
        return Chunk(spans, tokens, self.batching.packed, self._result_forms, self._last_readers, start)

    def _rounds(self, spans: list[Span], tokens: Tensor) -> Iterator[list[Chunk]]:
        """Yield the chunks in rounds. Those of one round pass the blocks together.

        transformers makes its masks from its cache, so there a sequence's next chunk waits for the next round.
        """
        packed = self.batching.packed
        rounds: dict[int, list[Chunk]] = defaultdict(list)
        next_round: dict[KvCache | None, int] = {}
        start = 0
        for group in _groups(spans, self.chunk_tokens, self.batching):
            cache, length = group[0].cache, sum(span.length for span in group)
            number = 0 if packed or not cache else next_round.get(cache, next_round.get(cache.parent, 0))
            if cache:
                next_round[cache] = number + 1
            rounds[number].append(self.chunk(group, tokens[:, start : start + length], start))
            start += length
        for number in sorted(rounds):
            yield rounds.pop(number)

    def _run_directly(self, chunk: Chunk, steps: Iterator[None]) -> Tensor:
        def on_block(index: int, hidden: Tensor, call: Call) -> Any:
            if index != len(chunk.calls):
                raise NotImplementedError("it does not run each block once, in order")
            chunk.hidden, chunk.calls[index] = hidden, call
            next(steps)
            return chunk.result(index)

        final = self._until_stop(self._inputs(chunk), on_block, chunk)
        if len(chunk.calls) < len(self.skeleton.blocks):
            raise NotImplementedError(f"on text alone, it leaves out blocks of {self.skeleton.blocks_path}")
        next(steps, None)
        return final

    def record(self, chunk: Chunk) -> None:
        """Fill in the chunk's `calls`, and its `hidden` before the first block."""

        def on_block(index: int, hidden: Tensor, call: Call) -> Any:
            chunk.calls[index] = call
            if index == 0:
                chunk.hidden = hidden
            if index == len(self.skeleton.blocks) - 1:
                raise Stop(hidden)
            return self._stand_in_result(index, hidden)

        self._until_stop(self._inputs(chunk), on_block, chunk)

    def record_sequences(self, sequences: list[list[int]], start: int = 0) -> Chunk:
        """Return a recorded chunk of whole sequences. Unless they may lie end to end, they must have one length."""
        packed = self.batching.packed
        spans = [Span(len(tokens)) for tokens in (sequences if packed else sequences[:1])]
        self.record(chunk := self.chunk(spans, torch.tensor([[*chain(*sequences)]] if packed else sequences), start))
        return chunk

    def _stand_in_result(self, index: int, hidden: Tensor) -> Any:
        if (form := self._result_forms[index]) is None:
            return hidden
        return hidden, *(Earlier(index, position) if is_read else None for position, is_read in enumerate(form))

    def finish(self, chunk: Chunk) -> Tensor:
        """Return the head's input, for a chunk that has passed all blocks."""
        return self._until_stop(self._blank_inputs(chunk.tokens.shape), lambda index, *_: chunk.result(index))

    def head_input(self, hidden: Tensor) -> Tensor:
        """Return the head's input, for a result of the last block that came without a chunk's own run."""
        inputs, own = self._blank_inputs(hidden.shape[:2]), hidden.clone()
        return self._until_stop(inputs, lambda index, *_: self._stand_in_result(index, own))

    def finish_logits(self, raw: Tensor) -> Tensor:
        """Return what the model makes of its head's output, [tokens, vocabulary]."""
        inputs = self._blank_inputs((1, 1))
        turn = _Turn(lambda index, hidden, call: self._stand_in_result(index, hidden), lambda final: raw[None])
        return self._run(inputs, turn).logits[0]

    def _blank_inputs(self, shape: tuple[int, ...]) -> dict[str, Any]:
        return {"input_ids": torch.zeros(shape, dtype=torch.long, device=self.device), "use_cache": False}

    def _inputs(self, chunk: Chunk) -> dict[str, Any]:
        span, ids = chunk.spans[0], upload(chunk.tokens.contiguous(), self.device)
        inputs: dict[str, Any] = {"input_ids": ids, "use_cache": bool(span.cache) and not chunk.packed}
        if "position_ids" in self._arguments and self.batching.gives_positions:
            positions = upload(torch.cat([part.positions() for part in chunk.spans]), self.device)
            inputs["position_ids"] = positions.expand_as(ids)
        if chunk.packed:
            # Given none, transformers would look for the sequences' borders, which waits for the device.
            inputs["attention_mask"] = torch.ones_like(ids, dtype=torch.bool)
        elif span.cache:
            if span.padding:
                inputs["attention_mask"] = (torch.arange(span.end, device=self.device) >= span.padding).long()[None]
            if span.cache.state is None and span.cache.parent:
                span.cache.state = deepcopy(span.cache.parent.state)
            inputs[next((name for name in CACHE_ARGUMENTS if name in self._arguments), "cache")] = span.cache.state
        return inputs

    def _until_stop(
        self, inputs: dict[str, Any], on_block: Callable[[int, Tensor, Call], Any], chunk: Chunk | None = None
    ) -> Tensor:
        try:
            self._run(inputs, _Turn(on_block, _stop_at, (chunk.tokens, inputs["input_ids"]) if chunk else None))
        except Stop as stop:
            if chunk and inputs["use_cache"]:
                _keep_cache(chunk)
            return stop.value
        raise NotImplementedError("its forward does not call its head")

    def _run(self, inputs: dict[str, Any], turn: _Turn) -> Any:
        self.skeleton.use_attention(self.batching.attention)
        vars(self._turn).update(vars(turn))
        try:
            return self.outer_model(**inputs)
        finally:
            # So that the outer model keeps nothing of the run alive.
            vars(self._turn).update(vars(_Turn()))


def _keep_cache(chunk: Chunk) -> None:
    """Keep the cache that the model made in its first call and handed to its blocks."""
    from transformers import Cache

    cache = chunk.spans[0].cache
    if cache and cache.state is None:
        with suppress(StopIteration):
            cache.state = next(v for call in chunk.calls.values() for v in call.values() if isinstance(v, Cache))


def _groups(spans: Iterable[Span], limit: int, batching: Batching) -> Iterator[list[Span]]:
    """Yield the spans of each chunk. One with a cache is cut to the limit."""
    group: list[Span] = []
    for span in spans:
        step = limit if span.cache and batching.chunked else 1 if span.start else span.length
        for offset in range(0, span.length, step):
            piece = Span(min(step, span.length - offset), span.start + offset, span.cache)
            if group and (not batching.packed or sum(other.length for other in group) + piece.length > limit):
                yield group
                group = []
            group.append(piece)
    if group:
        yield group


def sequences_per_batch(longest: int, device: torch.device) -> int:
    return max(1, CHUNK_TOKENS[device.type] // longest)


class Batch(NamedTuple):
    """Holds a few sequences that pass through a block together."""

    name: str
    sequences: list[list[int]]

    @property
    def lengths(self) -> list[int]:
        return list(map(len, self.sequences))


def batches_of(sequences: list[list[int]], replay: BlockReplay) -> Iterator[Batch]:
    """Group whole sequences. A batch is named by its sequences, since a CPU and a GPU group them differently."""
    at_once = sequences_per_batch(max(map(len, sequences), default=1), replay.device)
    for start in range(0, len(sequences), at_once):
        group = sequences[start : start + at_once]
        if replay.batching.packed or len(set(map(len, group))) == 1:
            yield Batch(f"{start}+{at_once}", group)
        else:
            yield from (Batch(f"{start + offset}+1", [tokens]) for offset, tokens in enumerate(group))
