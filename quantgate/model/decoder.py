"""Runs a stored model through transformers' own blocks, one block at a time."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from quantgate.checkpoint.packed import PackedWeight
from quantgate.core.device import release_memory
from quantgate.core.transfers import upload
from quantgate.kernels import ops
from quantgate.model.attention import KvCache, Span
from quantgate.model.block import Block, load_block, outputs_of
from quantgate.model.hooks import Hooks, Site
from quantgate.model.linear import Linear
from quantgate.model.residency import Spill
from quantgate.model.sharding import ONLY_RANK, Rank
from quantgate.model.stored import StoredModel

# Bounds the activations that exist at once. On a CPU, fewer stay in its cache.
CHUNK_TOKENS = {"cuda": 4096, "cpu": 1024}
# A head of up to this many weights is kept in fp32 on a CPU, whatever the dtype.
SMALL_HEAD = 1 << 26


@dataclass(eq=False)
class Chunk:
    """Tokens that pass through a block together."""

    spans: list[Span]
    hidden: Tensor
    rotations: dict[str | None, tuple[Tensor, Tensor]] = field(default_factory=dict)


def _batches(spans: Iterable[Span], limit: int) -> Iterator[list[Span]]:
    batch: list[Span] = []
    for span in spans:
        step = limit if span.cache else span.length
        for offset in range(0, span.length, step):
            piece = Span(min(step, span.length - offset), span.start + offset, span.cache)
            if batch and sum(other.length for other in batch) + piece.length > limit:
                yield batch
                batch = []
            batch.append(piece)
    if batch:
        yield batch


class Decoder:
    """One rank's view of a model in one dtype.

    Blocks are read from disk when their turn comes and dropped afterwards. With `keep_bytes`, as
    many as fit stay loaded. Only if `editable` are the linears' weights plain tensors. With `tf32`, the blocks'
    linears run on a GPU's tensor cores.
    """

    def __init__(
        self,
        model: StoredModel,
        dtype: torch.dtype,
        device: torch.device,
        *,
        rank: Rank = ONLY_RANK,
        keep_bytes: int = 0,
        hooks: Hooks | None = None,
        editable: bool = False,
        tf32: bool = False,
    ) -> None:
        self.model, self.architecture = model, model.architecture
        self.dtype, self.device, self.rank, self.hooks = dtype, device, rank, hooks
        self._editable, self._tf32 = editable, tf32
        self._rope_tables: dict[str | None, list[Tensor]] = {}
        self._kept: dict[int, Block] = {}
        wide = 4 * (self.architecture.weight_count + self.architecture.vocabulary * self.architecture.hidden_size)
        # The twin widens a weight at every call. Where all fit, doing it once gives the same numbers sooner.
        self._on_twin = device.type == "cpu" and ops.backend(device) == "pytorch"
        self._keeps_all = self._on_twin and wide // rank.count <= keep_bytes
        self._room = keep_bytes - wide // rank.count if self._keeps_all else keep_bytes

    @contextmanager
    def holding(self, caches: list[KvCache], batch_size: int = 1) -> Iterator[None]:
        """Make room for the caches. On a CPU, they go to a file if the weights have better use for it."""
        model, size = self.architecture, 4 if self.device.type == "cpu" else self.dtype.itemsize
        tokens = batch_size * sum(cache.capacity for cache in caches)
        needed = (
            2
            * size
            * tokens
            * model.num_layers
            * model.head_dim
            * model.kv_heads
            // min(self.rank.count, model.kv_heads)
        )
        if self.device.type == "cpu" and not (self._keeps_all and needed <= self._room):
            with Spill() as spill:
                for cache in caches:
                    cache.spill = spill
                yield
        else:
            self._room -= needed
            yield
            self._room += needed

    def _charge(self, size: int) -> None:
        """Where all weights are kept, they were charged for at the start."""
        self._room -= 0 if self._keeps_all else size

    def _linear(self, weight: Tensor | PackedWeight, bias: Tensor | None, widen: bool = False) -> Linear:
        widen |= self._keeps_all or (self._on_twin and self.dtype == torch.float32)
        bias = None if bias is None else upload(bias, self.device).to(self.dtype)
        if isinstance(weight, PackedWeight):
            if not widen:
                return Linear(weight.operand(), bias)
            weight = weight.dequantize(self.dtype)
        weight = weight.to(self.dtype).to(torch.float32 if widen else self.dtype)
        return Linear(ops.arrange(weight) if widen and not self._editable else weight, bias, self._tf32)

    def _load(self, name: str) -> Tensor:
        return upload(self.model.tensors.load(name), self.device).to(self.dtype)

    def block(self, index: int) -> Block:
        if index in self._kept:
            return self._kept[index]
        block = load_block(self.model, index, self.rank, self.device, self._linear, self._load)
        if self.hooks:
            self.hooks.attach(block)
        if self._keeps_all or block.nbytes < self._room:
            self._kept[index] = block
            self._charge(block.nbytes)
        if self._keeps_all:
            # Widening leaves holes between the kept weights, up to half as large as they are.
            release_memory()
        return block

    @cached_property
    def _final_norm(self) -> nn.Module:
        norm = self.architecture.empty_final_norm()
        norm.weight = nn.Parameter(self._load(f"{self.architecture.family.final_norm}.weight"), requires_grad=False)
        return norm

    @cached_property
    def _head(self) -> Linear:
        """A rank's share of the vocabulary."""
        weight = self.model.weight(self.architecture.family.head, self.device)
        if self.rank.count > 1:
            start = self.rank.index * self._head_share
            weight = outputs_of(weight, slice(start, start + self._head_share))
        widen = self._on_twin and (self._keeps_all or weight.shape[0] * weight.shape[1] <= SMALL_HEAD)
        if isinstance(weight, Tensor) and self.dtype == torch.float32 and not widen:
            # The product widens it piece by piece, which is exact and takes half the memory.
            head = Linear(weight, None)
        else:
            head = self._linear(weight, None, widen)
        self._charge(head.nbytes)
        return head

    @property
    def _head_share(self) -> int:
        return -(-self.architecture.vocabulary // self.rank.count)

    def embed(self, tokens: Tensor) -> Tensor:
        rows = self.model.tensors.load(f"{self.architecture.family.embedding}.weight", tokens)
        factor = self.architecture.family.embedding_factor(self.architecture.config)
        return upload(rows, self.device).to(self.dtype) * torch.tensor(factor, dtype=self.dtype)

    def _rotation(self, positions: Tensor, kind: str | None) -> tuple[Tensor, Tensor]:
        """RoPE's cosines and sines, from a table on the device that doubles as needed."""
        end = int(positions.max()) + 1
        if kind not in self._rope_tables or self._rope_tables[kind][0].shape[1] < end:
            covered = torch.arange(max(end, min(2 * end, self.architecture.context)))
            tables = self.architecture.rotation(covered, kind, self.dtype)
            self._rope_tables[kind] = [upload(table, self.device) for table in tables]
        (cos, sin), rows = self._rope_tables[kind], upload(positions, self.device)
        return cos.index_select(1, rows), sin.index_select(1, rows)

    def context(self, chunk: Chunk, index: int) -> dict[str, Any]:
        """What a block, or its attention, needs besides the hidden state."""
        if (kind := self.architecture.rotation_kind(index)) not in chunk.rotations:
            chunk.rotations[kind] = self._rotation(torch.cat([span.positions() for span in chunk.spans]), kind)
        return {"position_embeddings": chunk.rotations[kind], "attention_mask": None, "spans": chunk.spans}

    def forward(
        self,
        spans: list[Span],
        tokens: list[int] | Tensor,
        after_block: Callable[[int, list[Chunk]], None] | None = None,
    ) -> Tensor:
        """Return the head's input for every token, [tokens, width].

        `tokens` holds those of all the spans, end to end. As [batch_size, tokens], it is several sequences in step.
        """
        family, batches = self.architecture.family, list(_batches(spans, CHUNK_TOKENS[self.device.type]))
        sizes = [sum(span.length for span in batch) for batch in batches]
        parts = torch.atleast_2d(torch.as_tensor(tokens)).split(sizes, 1)
        chunks = [Chunk(batch, self.embed(part)) for batch, part in zip(batches, parts, strict=True)]
        numbers = torch.arange(sum(sizes)).split(sizes)

        def in_turn() -> Iterator[Chunk]:
            for chunk, rows in zip(chunks, numbers, strict=True):
                if self.hooks:
                    self.hooks.rows = rows
                yield chunk

        for chunk in in_turn():
            self._report(family.embedding, chunk.hidden)
        for index in self.model.prefetching(self.device, loaded=self._kept):
            block = self.block(index)
            for chunk in in_turn():
                chunk.hidden = block.module(chunk.hidden, **self.context(chunk, index))
            if self.hooks:
                self.hooks.finish(block)
            del block
            if after_block:
                after_block(index, chunks)
        finals = [self._report(family.final_norm, self._final_norm(chunk.hidden)) for chunk in in_turn()]
        return torch.cat(finals, dim=1).flatten(0, 1)

    def _report(self, module: str, values: Tensor) -> Tensor:
        if self.hooks:
            self.hooks.report(Site(module, "output"), values)
        return values

    def logits(self, final: Tensor) -> Tensor:
        family, config = self.architecture.family, self.architecture.config
        logits = self._head(upload(final, self.device).to(self.dtype))
        if self.rank.count > 1:
            even = nn.functional.pad(logits, (0, self._head_share - logits.shape[1]))
            logits = torch.cat(self.rank.all_gather(even), dim=1)[:, : self.architecture.vocabulary]
        if (divisor := family.logit_divisor(config)) != 1:
            logits = logits / divisor
        if cap := family.logit_cap(config):
            # The cap would hide an overflow.
            logits = ((logits / cap).tanh() * cap).where(logits.isfinite(), logits)
        return logits
