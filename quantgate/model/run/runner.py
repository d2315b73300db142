"""Runs a stored model through transformers' own forward, one block at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial

import torch
from torch import Tensor, nn

from quantgate.checkpoint.packed import PackedWeight
from quantgate.core.device import release_memory, upload
from quantgate.kernels import ops
from quantgate.model.run.attention import KvCache, Span, intercept_cache
from quantgate.model.run.block import Block, fuse_linears, load_block
from quantgate.model.run.hooks import Hooks
from quantgate.model.run.linear import Linear
from quantgate.model.run.quantizers import FP8_PRODUCTS, KV_CACHE, cache_quantizer, input_quantizer
from quantgate.model.run.replay import BlockReplay, Chunk
from quantgate.model.run.residency import Spill, WeightBudget
from quantgate.model.run.stream import BlockStream
from quantgate.model.storage.stored import StoredModel
from quantgate.model.structure.layout import OUTPUT, Site
from quantgate.model.structure.sharding import ONLY_RANK, Rank

# A head of up to this many weights is kept in fp32 on a CPU, whatever the dtype.
SMALL_HEAD = 1 << 26
# Gets the chunks that have just passed a block.
AfterBlock = Callable[[list[Chunk]], None]


def load_tensor(model: StoredModel, dtype: torch.dtype, device: torch.device, path: str, template: Tensor) -> Tensor:
    spec = model.spec
    tensor = model.tensor(spec.names.saved(path)) if template.is_meta else template
    return upload(tensor, device).to(spec.skeleton.dtype_of(path, template, dtype))


def _load_rows(model: StoredModel, dtype: torch.dtype, device: torch.device, path: str, tokens: Tensor) -> Tensor:
    return upload(model.tensor(model.spec.names.saved(f"{path}.weight"), tokens), device).to(dtype)


class Runner:
    """Runs one rank's part of a model, in one dtype.

    Blocks are read from disk when their turn comes and dropped afterwards. With `keep_bytes`, as
    many as fit stay loaded. Only if `editable` are the linears' weights plain tensors. With `tf32`, the blocks'
    linears run on a GPU's tensor cores. `quantizes` has the numbers of the activations to quantize as the checkpoint
    says, and `KV_CACHE` and `FP8_PRODUCTS` for those.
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
        quantizes: frozenset[str] = frozenset(),
    ) -> None:
        self.model, self.spec = model, model.spec
        self.dtype, self.device, self.rank, self.hooks = dtype, device, rank, hooks
        self._editable, self._tf32, self._quantizes = editable, tf32, quantizes
        self._kept: dict[int, Block] = {}
        weights = self.spec.weight_count + self.spec.vocabulary * self.spec.hidden_size
        self.budget = WeightBudget(weights // rank.count, keep_bytes, device)
        self._load = partial(load_tensor, model, dtype, device)

    @contextmanager
    def holding(self, caches: list[KvCache], batch_size: int = 1) -> Iterator[None]:
        """Make room for the head and the caches, before blocks take it all.

        On a CPU, our caches go to a file if the weights have better use for the room.
        """
        _ = self.head
        size, budget = 4 if self.device.type == "cpu" else self.dtype.itemsize, self.budget
        tokens = batch_size * sum(cache.capacity for cache in caches)
        needed = size * tokens * self.spec.kv_features(self.rank.count)
        if self.device.type == "cpu" and not (budget.widens_all and needed <= budget.room):
            with Spill() as spill:
                for cache in caches:
                    cache.spill = spill
                yield
        else:
            budget.room -= needed
            yield
            budget.room += needed

    def _linear(self, name: str, weight: Tensor | PackedWeight, bias: Tensor | None, widen: bool = False) -> Linear:
        serves_few_rows = widen or self.budget.widens_all
        widen = serves_few_rows or (self.budget.on_reference_kernels and self.dtype == torch.float32)
        bias = None if bias is None else upload(bias, self.device).to(self.dtype)
        quantizer = input_quantizer(self.model, name) if self._quantizes else None
        quantizer = quantizer if quantizer and quantizer.activations.number in self._quantizes else None
        if isinstance(weight, PackedWeight) and FP8_PRODUCTS in self._quantizes:
            weight = replace(weight, products_in_fp8=self.model.schemes[name].has_fp8_products)
        if isinstance(weight, PackedWeight) and not (widen or self._tf32 or self._editable):
            has_no_kernel = weight.floats or weight.products_in_fp8
            linear = Linear(weight if has_no_kernel else ops.tile(weight.operand()), bias, self.dtype)
        else:
            dtype = torch.float32 if quantizer else self.dtype
            weight = weight.dequantize(dtype) if isinstance(weight, PackedWeight) else weight.to(dtype)
            if widen:
                weight = weight.float() if self._editable else ops.arrange(weight, many_rows=not serves_few_rows)
            linear = Linear(weight, bias, self.dtype, self._tf32)
        linear.quantize = quantizer
        return linear

    def block(self, index: int) -> Block:
        if index in self._kept:
            return self._kept[index]
        block = load_block(self.model, index, self.rank, self.device, self._linear, self._load)
        if KV_CACHE in self._quantizes and self.model.kv_cache:
            self._quantize_cache(block)
        if self.hooks:
            self.hooks.attach(block)
        if self.budget.keeps(block.nbytes):
            self._kept[index] = block
            fuse_linears(block)
        if self.budget.widens_all:
            # Widening leaves holes between the kept weights, up to half as large as they are.
            release_memory()
        return block

    def _quantize_cache(self, block: Block) -> None:
        splits_heads = any(linear.by_kv_heads and linear.split for linear in block.layout.linears.values())
        for path, (name, _) in block.layout.attentions.items():
            rank = self.rank if splits_heads else ONLY_RANK
            intercept_cache(block.find(path), cache_quantizer(self.model, f"{block.prefix}.{name}", self.device, rank))

    @cached_property
    def replay(self) -> BlockReplay:
        model, spec = self.model, self.spec
        linears = {
            path: self._linear(name, model.weight(name, self.device), model.bias(name))
            for name, (path, _) in self.spec.outer_linears.items()
            if name != self.spec.head
        }
        rows = partial(_load_rows, model, self.dtype, self.device)
        return BlockReplay(
            spec.skeleton,
            spec.batching,
            spec.result_forms,
            spec.shared.last_readers,
            self.dtype,
            self.device,
            self._load,
            rows,
            linears,
        )

    def forward(self, spans: list[Span], tokens: list[int] | Tensor, after_block: AfterBlock | None = None) -> Tensor:
        """Return the head's input for every token, [tokens, features].

        `tokens` holds those of all the spans, end to end. As [batch, tokens], it is several sequences in step.
        """
        final = self.replay(spans, torch.atleast_2d(torch.as_tensor(tokens)), partial(self._run_blocks, after_block))
        return self._reported(torch.arange(len(final)), final)

    def forward_batches(
        self, batches: list[Tensor], start: int, after_block: AfterBlock
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Run many short sequences, as `BlockReplay.in_batches` does."""
        finals = self.replay.in_batches(batches, start, partial(self._run_blocks, after_block))
        return ((rows, self._reported(rows, final)) for rows, final in finals)

    def _reported(self, rows: Tensor, final: Tensor) -> Tensor:
        if self.hooks:
            self.hooks.rows = rows
            self.hooks.report(self.spec.final_site, final)
        return final

    @property
    def stream(self) -> BlockStream[Block]:
        read_ahead = partial(self.model.prefetching, self.device, loaded=self._kept)
        return BlockStream(self.spec.num_layers, self.block, read_ahead)

    def _run_blocks(self, after_block: AfterBlock | None, chunks: list[Chunk]) -> Iterator[None]:
        hooks, rows = self.hooks, [chunk.rows for chunk in chunks]

        def on_block(index: int, block: Block) -> None:
            on_rotated = partial(hooks.on_rotated, block) if hooks else None
            for chunk, numbers in zip(chunks, rows, strict=True):
                if hooks:
                    hooks.rows = numbers
                    if index == 0:
                        hooks.report(Site(self.spec.embedding, OUTPUT), chunk.hidden)
                chunk.hidden = chunk.call(index, block.module, chunk.hidden, on_rotated)
            if hooks:
                hooks.finish(block)

        for _ in self.stream.forward(on_block):
            if after_block:
                after_block(chunks)
            yield

    @cached_property
    def head(self) -> Linear:
        """Return a rank's share of the vocabulary."""
        share = slice(self.rank.index * self._head_share, (self.rank.index + 1) * self._head_share)
        weight = self.model.weight(self.spec.head, self.device, share if self.rank.count > 1 else None)
        bias = self.model.bias(self.spec.head)
        bias = None if bias is None else bias[share]
        is_small = weight.shape[0] * weight.shape[1] <= SMALL_HEAD
        widen = self.budget.on_reference_kernels and (self.budget.widens_all or is_small)
        if isinstance(weight, Tensor) and self.dtype == torch.float32 and not widen:
            # The product widens it piece by piece, which is exact and takes half the memory.
            head = Linear(weight, None if bias is None else upload(bias, self.device), self.dtype)
        else:
            head = self._linear(self.spec.head, weight, bias, widen)
        self.budget.charge(head.nbytes)
        return head

    @property
    def _head_share(self) -> int:
        return -(-self.spec.skeleton.vocabulary // self.rank.count)

    def head_output(self, final: Tensor) -> Tensor:
        raw = self.head(upload(final, self.device).to(self.dtype))
        if self.rank.count == 1:
            return raw
        even = nn.functional.pad(raw, (0, self._head_share - raw.shape[1]))
        return torch.cat(self.rank.all_gather(even), dim=1)[:, : self.spec.skeleton.vocabulary]

    def finish_logits(self, raw: Tensor) -> Tensor:
        """Do what the model does to its head's output, such as scaling or capping it."""
        if not self.spec.finishes_logits:
            return raw
        logits = self.replay.finish_logits(raw.clone())
        raw = raw[:, : logits.shape[1]]
        # A cap would hide an overflow.
        return logits.where(raw.isfinite(), raw)

    def logits(self, final: Tensor) -> Tensor:
        return self.finish_logits(self.head_output(final))
