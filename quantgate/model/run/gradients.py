"""Passes gradients back through a model. Each block is loaded again, and recomputed from its saved input."""

from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from quantgate.core.device import upload
from quantgate.core.errors import Unsupported, UnsupportedModel
from quantgate.model.run.block import Block
from quantgate.model.run.replay import Chunk, batches_of
from quantgate.model.run.residency import Spill, Spilled
from quantgate.model.run.runner import Runner
from quantgate.model.structure.spec import ModelSpec

# The logits of so many tokens exist at once.
LOSS_TOKENS = 256
# Gets some tokens' numbers, counted through all sequences, and their logits. Returns the sum of their losses.
Loss = Callable[[Tensor, Tensor], Tensor]
# Is entered before a block is computed again, and left once all tokens' gradients have passed back through it.
Watch = Callable[[Block], AbstractContextManager[object]]


class Backward(NamedTuple):
    """Holds the loss, and by chunk the first block's input and the gradient there."""

    loss: float
    embedded: list[Tensor]
    gradients: list[Tensor]


class _Saved(NamedTuple):
    """Holds what the forward pass keeps of one chunk at one block."""

    input: Spilled
    # The tensors that the block left for later blocks, whose gradients gather there.
    left: list[Tensor]


def backpropagate(
    runner: Runner, sequences: list[list[int]], loss: Loss, watch: Watch, folder: Path | None = None
) -> Backward:
    """Pass the gradient of a loss back through all blocks of an editable runner.

    `watch` sets `requires_grad` on the block's tensors, or hooks its modules, to get the gradients that it wants.
    The blocks' inputs wait in a nameless file in `folder`, with 4 bytes for each block, token and hidden feature.
    """
    require_gradients(runner.spec)
    with Spill(folder) as spill, torch.no_grad():
        chunks = _recorded(runner, sequences)
        embedded = [chunk.hidden.clone() for chunk in chunks]
        saved = list(runner.stream.forward(partial(_forward, chunks, spill)))
        total = sum(_differentiate_loss(runner, chunk, loss) for chunk in chunks)
        vars(runner).pop("head", None)

        def on_block(index: int, block: Block) -> None:
            with watch(block):
                for chunk, kept in zip(chunks, saved.pop(), strict=True):
                    _backward(chunk, kept, index, block)

        deque(runner.stream.backward(on_block), maxlen=0)
    return Backward(total, embedded, [chunk.hidden for chunk in chunks])


def require_gradients(spec: ModelSpec) -> None:
    if spec.fills_containers:
        raise UnsupportedModel(spec.config.model_type, "no gradient can follow what its blocks hand each other")


def _recorded(runner: Runner, sequences: list[list[int]]) -> list[Chunk]:
    chunks, start = [], 0
    for batch in batches_of(sequences, runner.replay):
        chunks.append(chunk := runner.replay.record_sequences(batch.sequences, start))
        # The backward pass reads the blocks' shared entries again, so only those that no block reads may go.
        chunk.last_readers = {key: reader for key, reader in chunk.last_readers.items() if reader < 0}
        start += chunk.tokens.numel()
    return chunks


def _call(chunk: Chunk, index: int, block: Block, hidden: Tensor) -> tuple[Tensor, list[Tensor]]:
    """Return the block's output, and the other tensors that it leaves for later blocks."""
    mappings = chunk.calls[index].mappings()
    before = [dict(mapping) for mapping in mappings]
    output = chunk.call(index, block.module, hidden)
    entries = [
        value
        for mapping, old in zip(mappings, before, strict=True)
        for key, value in mapping.items()
        if value is not old.get(key)
    ]
    left = tree_leaves([entries, chunk.extras[index]])
    for mapping, old in zip(mappings, before, strict=True):
        if not torch.is_grad_enabled() and any(mapping.get(key, value) is not value for key, value in old.items()):
            raise Unsupported(f"{block.prefix} overwrites what an earlier block left, so no gradient can follow it.")
    return output, [value for value in left if isinstance(value, Tensor) and value.is_floating_point()]


def _forward(chunks: list[Chunk], spill: Spill, index: int, block: Block) -> list[_Saved]:
    saved = []
    for chunk in chunks:
        (kept := spill.allocate(tuple(chunk.hidden.shape), chunk.hidden.dtype)).open().copy_(chunk.hidden)
        chunk.hidden, left = _call(chunk, index, block, chunk.hidden)
        saved.append(_Saved(kept, [tensor.requires_grad_() for tensor in left]))
    return saved


@torch.enable_grad()
def _differentiate_loss(runner: Runner, chunk: Chunk, loss: Loss) -> float:
    """Return the chunk's loss. From here on, `chunk.hidden` holds the gradient in place of the hidden state."""
    last = chunk.hidden.detach().requires_grad_()
    chunk.hidden = last.clone()
    final = runner.replay.finish(chunk).flatten(0, 1)
    total, gradients = final.new_zeros(()), []
    for rows, piece in zip(chunk.rows.split(LOSS_TOKENS), final.detach().split(LOSS_TOKENS), strict=True):
        value = loss(rows, runner.logits(piece.requires_grad_()))
        gradients += torch.autograd.grad(value, piece)
        total += value.detach()
    (chunk.hidden,) = torch.autograd.grad(final, last, torch.cat(gradients))
    return float(total)


@torch.enable_grad()
def _backward(chunk: Chunk, saved: _Saved, index: int, block: Block) -> None:
    hidden = upload(saved.input.open().clone(), chunk.hidden.device).requires_grad_()
    # A copy, since some blocks add to their input in place.
    output, left = _call(chunk, index, block, hidden.clone())
    read = [(new, old.grad) for new, old in zip(left, saved.left, strict=True) if old.grad is not None]
    outputs, gradients = zip((output, chunk.hidden), *read, strict=True)
    torch.autograd.backward(outputs, gradients)
    assert hidden.grad is not None
    chunk.hidden = hidden.grad
