"""What the gate keeps of a forward pass: peaks at every site, and a sketch of every block's output."""

from bisect import bisect_left
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from quantgate.core.device import upload
from quantgate.model.run.replay import Chunk
from quantgate.model.structure.layout import Site

SKETCH_WIDTH = 64


class AbsmaxObserver:
    """An observer that keeps each token's largest magnitude at each site. A NaN stays a NaN."""

    def __init__(self, on_activity: Callable[[], None] = lambda: None) -> None:
        self._seen: list[tuple[Site, Tensor, Tensor]] = []
        self._on_activity = on_activity

    def __call__(self, site: Site, values: Tensor, rows: Tensor) -> None:
        self._seen.append((site, rows, values.abs().amax(-1)))
        self._on_activity()

    def take(self) -> tuple[list[Site], Tensor, Tensor]:
        """The sites seen since the last call, in order. Then, for each value that was not finite, its turn and row."""
        (sites, rows, peaks), self._seen = zip(*self._seen, strict=True), []
        bad = (~torch.cat(peaks).isfinite()).nonzero()[:, 0].cpu()
        if not len(bad):
            return list(sites), bad, bad
        ends = torch.tensor([len(numbers) for numbers in rows]).cumsum(0)
        return list(sites), torch.bucketize(bad, ends, right=True), torch.cat(rows)[bad]


class HiddenStates(NamedTuple):
    """A model's state at some tokens: enough to compute its logits, and to see where two runs part."""

    final: Tensor  # [tokens, width]
    sketches: Tensor  # [tokens, blocks, SKETCH_WIDTH]

    def at(self, rows: slice | list[int]) -> "HiddenStates":
        return HiddenStates(self.final[rows], self.sketches[rows])

    @staticmethod
    def join(traces: list["HiddenStates"]) -> "HiddenStates":
        return HiddenStates(*(torch.cat(parts) for parts in zip(*traces, strict=True)))


class Sketcher:
    """Projects the residuals of some tokens at random to a few numbers, which keeps the angles between them."""

    def __init__(self, features: int, device: torch.device) -> None:
        self._projection = torch.randn(features, SKETCH_WIDTH, generator=torch.Generator().manual_seed(0)).to(device)
        self.start([])

    def start(self, rows: list[int]) -> None:
        """`rows` are the numbers of the tokens in the coming pass, in rising order."""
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
        rows = upload(torch.tensor(self._rows), final.device)
        return HiddenStates(final[rows].cpu(), torch.nn.functional.normalize(sketches, dim=-1).cpu())


def parting_block(one: HiddenStates, other: HiddenStates) -> int:
    """The first block that drives two runs apart about as much as any does."""
    distance = (one.sketches - other.sketches).square().sum(-1).nan_to_num(4.0).mean(0).sqrt()
    growth = distance.diff(prepend=torch.zeros(1))
    return int((growth >= growth.max() / 2).int().argmax())
