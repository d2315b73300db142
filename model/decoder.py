"""Runs a stored model through transformers' own blocks, one block at a time."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from quantgate.checkpoint.packed import PackedWeight
from quantgate.kernels import ops
from quantgate.model.attention import Span
from quantgate.model.linear import Linear, SummedOverRanks
from quantgate.model.sharding import ONLY_RANK, Rank, slice_of
from quantgate.model.stored import StoredModel
from quantgate.model.taps import Observer, Point, tap_block

# Bounds the activations that exist at once.
CHUNK_TOKENS = 4096


@dataclass(eq=False)
class Chunk:
    """Tokens that pass through a block together."""

    spans: list[Span]
    hidden: Tensor  # [1, tokens, width]
    rotation: tuple[Tensor, Tensor]

    @property
    def context(self) -> dict[str, Any]:
        """What a block, or its attention, needs besides the hidden state."""
        return {"position_embeddings": self.rotation, "attention_mask": None, "spans": self.spans}


def _batches(spans: Iterable[Span]) -> Iterator[list[Span]]:
    batch: list[Span] = []
    for span in spans:
        step = CHUNK_TOKENS if span.cache else span.length
        for offset in range(0, span.length, step):
            piece = Span(min(step, span.length - offset), span.start + offset, span.cache)
            if batch and sum(other.length for other in batch) + piece.length > CHUNK_TOKENS:
                yield batch
                batch = []
            batch.append(piece)
    if batch:
        yield batch


class Decoder:
    """One rank's view of a model in one dtype.

    Blocks are read from disk when their turn comes and dropped afterwards. With `keep_bytes`, as
    many as fit stay loaded, which decoding needs because it visits every block for every token.
    """

    def __init__(
        self,
        model: StoredModel,
        dtype: torch.dtype,
        device: torch.device,
        *,
        rank: Rank = ONLY_RANK,
        keep_bytes: int = 0,
        observer: Observer | None = None,
    ) -> None:
        self.model, self.architecture = model, model.architecture
        self.dtype, self.device, self.rank, self.observer = dtype, device, rank, observer
        self._room = keep_bytes
        self._kept: dict[int, nn.Module] = {}
        weights = self.architecture.weight_count // rank.count + self.architecture.vocabulary * self.architecture.width
        # The twin widens a weight at every call. Where all fit, doing it once gives the same numbers sooner.
        self._widen = device.type == "cpu" and ops.backend(device) == "pytorch" and 4 * weights <= keep_bytes

    def _prepare(self, weight: Tensor | PackedWeight) -> Tensor | PackedWeight:
        if isinstance(weight, PackedWeight):
            weight = weight.to(self.device)
            if not self._widen:
                self._room -= weight.words.nbytes + weight.scales.nbytes + weight.zeros.nbytes
                return weight
            weight = weight.dequantize(self.dtype)
        weight = weight.to(self.device, self.dtype)
        if self._widen:
            weight = weight.contiguous().float()
        self._room -= weight.nbytes
        return weight

    def _load(self, name: str) -> Tensor:
        return self.model.tensors.load(name).to(self.device, self.dtype)

    def _fill(self, module: nn.Module, prefix: str) -> nn.Module:
        state = {name: self._load(f"{prefix}.{name}") for name in module.state_dict()}
        module.load_state_dict(state, assign=True)
        return module.requires_grad_(False)

    def block(self, index: int) -> nn.Module:
        if index in self._kept:
            return self._kept[index]
        block, prefix = self.architecture.empty_block(index), self.architecture.block_name(index)
        for linear in self.architecture.block_linears:
            weight, bias = (self.model.weight(f"{prefix}.{linear.name}"), self.model.bias(f"{prefix}.{linear.name}"))
            if self.rank.count > 1:
                part = slice_of(self.architecture, linear, self.rank)
                weight, bias = _shard(weight, bias, part, linear.is_writer, self.rank)
            layer = Linear(self._prepare(weight), None if bias is None else bias.to(self.device, self.dtype))
            summed = linear.is_writer and self.rank.count > 1
            block.set_submodule(linear.name, SummedOverRanks(layer) if summed else layer)
        self._fill(block, prefix)
        if self.observer:
            tap_block(block, prefix, self.architecture.family, self.observer)
        if self._room > 0:
            self._kept[index] = block
        return block

    @cached_property
    def _embedding(self) -> Tensor:
        return self.model.tensors.load(f"{self.architecture.family.embedding}.weight")

    @cached_property
    def _final_norm(self) -> nn.Module:
        return self._fill(self.architecture.empty_final_norm(), self.architecture.family.final_norm)

    @cached_property
    def _head(self) -> Linear:
        return Linear(self._prepare(self.model.weight(self.architecture.family.head)), None)

    def _observed(self, module: str, values: Tensor) -> Tensor:
        if self.observer:
            self.observer(Point(module, "output"), values)
        return values

    def embed(self, spans: list[Span], tokens: list[int]) -> list[Chunk]:
        """`tokens` holds those of all the spans, end to end."""
        batches = list(_batches(spans))
        rows = torch.tensor(tokens).split([sum(span.length for span in batch) for batch in batches])
        chunks = []
        for batch, ids in zip(batches, rows, strict=False):
            hidden = self._embedding[ids].to(self.device, self.dtype)[None]
            positions = torch.cat([span.positions() for span in batch]).to(self.device)[None]
            self._observed(self.architecture.family.embedding, hidden)
            chunks.append(Chunk(batch, hidden, self.architecture.rotary(hidden, positions)))
        return chunks

    def forward(
        self, spans: list[Span], tokens: list[int], after_block: Callable[[int, list[Chunk]], None] | None = None
    ) -> Tensor:
        """Return the head's input for every token, [tokens, width]."""
        chunks = self.embed(spans, tokens)
        for index in range(self.architecture.depth):
            block = self.block(index)
            for chunk in chunks:
                chunk.hidden = block(chunk.hidden, **chunk.context)
            if after_block:
                after_block(index, chunks)
        name = self.architecture.family.final_norm
        return torch.cat([self._observed(name, self._final_norm(chunk.hidden))[0] for chunk in chunks])

    def logits(self, final: Tensor) -> Tensor:
        return self._head(final.to(self.device, self.dtype))


def _shard(
    weight: Tensor | PackedWeight, bias: Tensor | None, part: slice, is_writer: bool, rank: Rank
) -> tuple[Tensor | PackedWeight, Tensor | None]:
    if is_writer:
        inputs = weight.inputs(part) if isinstance(weight, PackedWeight) else weight[part].contiguous()
        return inputs, bias if rank.index == 0 else None
    outputs = weight.outputs(part) if isinstance(weight, PackedWeight) else weight[:, part].contiguous()
    return outputs, None if bias is None else bias[part]
