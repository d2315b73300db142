"""The calibration tokens between blocks: in memory where they fit, else on disk, and on disk after every block."""

import shutil
from pathlib import Path

import torch
from torch import Tensor

from quantgate.calibrate.team import Team
from quantgate.checkpoint.files import flush
from quantgate.checkpoint.tensors import Index, load_tensor, save_shard
from quantgate.model.attention import Span
from quantgate.model.decoder import CHUNK_TOKENS, Chunk, Decoder
from quantgate.model.device import free_memory

# The residual in the model as quantized so far, and in the source.
OURS, SOURCE = "ours", "source"


class Stream:
    """A few sequences that pass through a block together."""

    def __init__(self, name: str, sequences: list[list[int]], owner: "Streams") -> None:
        self.name, self._sequences, self._owner = name, sequences, owner
        self.spans = [Span(len(tokens)) for tokens in sequences]
        self.length = sum(map(len, sequences))
        self._held: dict[str, Tensor] = {}

    def file(self, kind: str, blocks: int) -> Path:
        return self._owner.folder / str(blocks) / f"{self.name}-{kind}.safetensors"

    def read(self, kind: str = OURS, tokens: Index = slice(None)) -> Tensor:
        """[tokens, width], on the device."""
        owner = self._owner
        if kind in self._held:
            return self._held[kind][tokens].to(owner.decoder.device)
        for path in (self.file(kind, owner.blocks + 1), self.file(kind, owner.blocks)):
            if path.exists():
                return load_tensor(path, kind, tokens).to(owner.decoder.device)
        if owner.blocks:
            raise FileNotFoundError(path)
        return owner.decoder.embed(torch.tensor([token for own in self._sequences for token in own])[tokens])

    def chunk(self) -> Chunk:
        return Chunk(self.spans, self.read())

    def write(self, kind: str, hidden: Tensor) -> None:
        if self._owner.in_memory:
            self._held[kind] = hidden.cpu()
        else:
            save_shard({kind: hidden}, self.file(kind, self._owner.blocks + 1))

    def save(self) -> None:
        for kind in self._owner.kinds:
            path = self.file(kind, self._owner.blocks + 1)
            if kind in self._held:
                save_shard({kind: self._held[kind]}, path)
            flush(path)


class Streams:
    """One rank's streams. Their files do not name the rank, so any number of ranks can resume them."""

    def __init__(
        self, decoder: Decoder, sequences: list[list[int]], follow_source: bool, folder: Path, team: Team
    ) -> None:
        self.decoder, self.folder, self.team, self.blocks = decoder, folder, team, 0
        self.kinds = (OURS, SOURCE) if follow_source else (OURS,)
        self.follow_source, self.tokens = follow_source, sum(map(len, sequences))
        at_once = max(1, CHUNK_TOKENS[decoder.device.type] // max(map(len, sequences), default=1))
        starts = range(0, len(sequences), at_once)
        # Files are named by their sequences, since a CPU and a GPU group them differently.
        self.own = [
            Stream(f"{start}+{at_once}", sequences[start : start + at_once], self)
            for start in starts[team.rank :: team.size]
        ]
        self.in_memory = fit_in_memory(4 * self.tokens * decoder.architecture.width * len(self.kinds))

    def can_resume(self, blocks: int) -> bool:
        return all(self.team.exchange(all(own.file(kind, blocks).exists() for own in self.own for kind in self.kinds)))

    def start_at(self, blocks: int) -> None:
        """Whatever a killed run left of the next block goes."""
        self.blocks = blocks
        self.team.exchange(None)
        for stale in (path for path in self.folder.glob("*") if path.name != str(blocks)):
            shutil.rmtree(stale, ignore_errors=True)
        self.team.exchange(None)
        (self.folder / str(blocks + 1)).mkdir(parents=True, exist_ok=True)

    def save(self) -> None:
        """When this returns, every rank's streams are safe on disk."""
        for stream in self.own:
            stream.save()
        flush(self.folder / str(self.blocks + 1))
        self.team.exchange(None)

    def discard(self) -> None:
        self.team.exchange(None)
        self.own.clear()
        shutil.rmtree(self.folder, ignore_errors=True)


def fit_in_memory(size: int) -> bool:
    return size <= free_memory(torch.device("cpu")) // 4
