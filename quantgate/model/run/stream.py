"""Loops over a model's blocks, for the solver, the gate, the proof and the self-check alike."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

from torch import Tensor

from quantgate.model.run.replay import Chunk, RunBlocks

Loaded = TypeVar("Loaded")
Result = TypeVar("Result")


@dataclass(frozen=True)
class BlockStream(Generic[Loaded]):
    """Loads each block for its turn and drops it afterwards, so that memory follows one block."""

    depth: int
    load: Callable[[int], Loaded]
    # Yields the indices that it is given, and may meanwhile read the next block from the disk.
    read_ahead: Callable[[range], Iterable[int]] = iter

    def forward(self, on_block: Callable[[int, Loaded], Result], first: int = 0) -> Iterator[Result]:
        """Yield what `on_block` makes of each block and its index. By then, the block is dropped."""
        return self._visit(range(first, self.depth), on_block)

    def backward(self, on_block: Callable[[int, Loaded], Result]) -> Iterator[Result]:
        """Do the same from the last block to the first."""
        return self._visit(range(self.depth)[::-1], on_block)

    def _visit(self, order: range, on_block: Callable[[int, Loaded], Result]) -> Iterator[Result]:
        for index in self.read_ahead(order):
            yield on_block(index, self.load(index))

    def passing(self, step: Callable[[Chunk, int, Loaded], Tensor]) -> RunBlocks:
        """Return a way to take chunks through the blocks, in which `step` gives a chunk's next hidden state."""

        def on_block(chunks: list[Chunk], index: int, block: Loaded) -> None:
            for chunk in chunks:
                chunk.hidden = step(chunk, index, block)

        return lambda chunks: self.forward(partial(on_block, chunks))
