"""The calibration tokens between blocks, and the files from which a run resumes them."""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from quantgate.checkpoint.files import flush
from quantgate.checkpoint.tensors import read_headers
from quantgate.core.distributed import DistContext
from quantgate.core.errors import DamagedCheckpoint
from quantgate.model.attention import Span
from quantgate.model.decoder import CHUNK_TOKENS, Chunk, Decoder
from quantgate.quantize.cost import SolverCost
from quantgate.quantize.settings import QuantizeSettings
from quantgate.quantize.stores import DiskStore, Key, choose_store

# The residual in the model as quantized so far, and in the source.
OURS, SOURCE = "ours", "source"


def sequences_per_batch(longest: int, device: torch.device) -> int:
    return max(1, CHUNK_TOKENS[device.type] // longest)


class Batch(NamedTuple):
    """A few sequences that pass through a block together."""

    name: str
    sequences: list[list[int]]

    @property
    def spans(self) -> list[Span]:
        return [Span(len(tokens)) for tokens in self.sequences]

    @property
    def length(self) -> int:
        return sum(map(len, self.sequences))


class Activations:
    """One rank's streams. Their files do not name the rank, so any number of ranks can resume them."""

    def __init__(
        self, decoder: Decoder, sequences: list[list[int]], settings: QuantizeSettings, folder: Path, world: DistContext
    ) -> None:
        self.decoder, self.folder, self.world = decoder, folder, world
        self.follow_source, self.tokens = settings.effort == "full", sum(map(len, sequences))
        self.kinds = (OURS, SOURCE) if self.follow_source else (OURS,)
        device, architecture = decoder.device, decoder.architecture
        at_once = sequences_per_batch(max(map(len, sequences), default=1), device)
        # Files are named by their sequences, since a CPU and a GPU group them differently.
        streams = [
            Batch(f"{start}+{at_once}", sequences[start : start + at_once])
            for start in range(0, len(sequences), at_once)
        ]
        self.own = streams[world.rank :: world.size]
        self._keys = [Key(stream.name, kind) for stream in self.own for kind in self.kinds]
        sizes = [4 * stream.length * architecture.hidden_size for stream in streams] * len(self.kinds)
        solver_bytes = world.neighbours * SolverCost(architecture, self.tokens, settings, device).peak_bytes
        self._store = choose_store(sizes, solver_bytes, device, world.neighbours / world.size)(device)

    def each(self, *kinds: str) -> Iterator[tuple[Batch, list[Tensor]]]:
        """Each stream with its residuals of these kinds, [tokens, width]. Meanwhile the next are on their way."""
        fetches = ([self._store.fetch(Key(stream.name, kind)) for kind in kinds] for stream in self.own)
        coming = next(fetches, [])
        for stream in self.own:
            arrived, coming = [wait() for wait in coming], next(fetches, [])
            yield stream, arrived

    def chunks(self, kind: str = OURS) -> Iterator[tuple[Batch, Chunk]]:
        return ((stream, Chunk(stream.spans, hidden)) for stream, (hidden,) in self.each(kind))

    def rows(self, stream: Batch, tokens: Tensor) -> Tensor:
        return self._store.rows(Key(stream.name, OURS), tokens)

    def first_tokens(self, count: int) -> Chunk:
        spans: list[Span] = []
        for span in self.own[0].spans:
            if (room := count - sum(own.length for own in spans)) > 0:
                spans.append(Span(min(span.length, room)))
        return Chunk(spans, self.rows(self.own[0], torch.arange(min(count, self.own[0].length))))

    def write(self, stream: Batch, kind: str, hidden: Tensor) -> None:
        self._store.write(Key(stream.name, kind), hidden)

    @property
    def is_free_to_save(self) -> bool:
        return not self.tokens or isinstance(self._store, DiskStore)

    def can_resume(self, blocks: int) -> bool:
        def is_whole(stream: Batch, kind: str) -> bool:
            with suppress(FileNotFoundError, DamagedCheckpoint, KeyError):
                header = read_headers(Key(stream.name, kind).file(self._folder_after(blocks)))[kind]
                return header.shape == (stream.length, self.decoder.architecture.hidden_size)
            return False

        return all(self.world.exchange(all(is_whole(stream, kind) for stream in self.own for kind in self.kinds)))

    def _folder_after(self, blocks: int) -> Path:
        return self.folder / str(blocks)

    def start_after(self, blocks: int) -> None:
        """Take up the saved residuals, or after no block the embeddings."""
        self.keep_only(blocks)
        if blocks:
            for key in self._keys:
                self._store.restore(key, self._folder_after(blocks))
            return
        for stream in self.own:
            embedded = self.decoder.embed(torch.tensor([token for tokens in stream.sequences for token in tokens]))
            for kind in self.kinds:
                self.write(stream, kind, embedded)

    def keep_only(self, blocks: int) -> None:
        """Delete older saves, and whatever a killed run left of a later one."""
        self.world.exchange(None)
        for stale in (path for path in self.folder.glob("*") if path != self._folder_after(blocks)):
            shutil.rmtree(stale, ignore_errors=True)
        self.world.exchange(None)
        self._aim_at(blocks + 1)

    def _aim_at(self, blocks: int) -> None:
        self._store.folder = self._folder_after(blocks)
        self._store.folder.mkdir(parents=True, exist_ok=True)

    def save(self, blocks: int) -> None:
        """When this returns, every rank's streams are safe on disk, as those after `blocks` blocks."""
        self._aim_at(blocks)
        for key in self._keys:
            self._store.save(key)
            flush(key.file(self._store.folder))
        flush(self._store.folder)
        flush(self.folder)
        self.world.exchange(None)

    def discard(self) -> None:
        self.world.exchange(None)
        del self._store
        shutil.rmtree(self.folder, ignore_errors=True)
