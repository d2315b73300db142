"""The calibration tokens between blocks, and the files from which a run resumes them."""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from quantgate.checkpoint.files import flush
from quantgate.checkpoint.tensors import read_headers
from quantgate.core.distributed import DistContext
from quantgate.core.errors import DamagedCheckpoint
from quantgate.model.run.attention import Span
from quantgate.model.run.replay import CHUNK_TOKENS, Chunk
from quantgate.model.run.runner import Runner
from quantgate.quantize.cost import SolverCost
from quantgate.quantize.settings import QuantizeSettings
from quantgate.quantize.stores import DiskStore, StoreKey, choose_store

# The residual in the model as quantized so far, that in the source, and the inputs of the experts being solved.
OURS, SOURCE, EXPERT_INPUTS = "ours", "source", "experts"
# On these, the error that each solve adds is measured.
SAMPLE_TOKENS = 256


def sequences_per_batch(longest: int, device: torch.device) -> int:
    return max(1, CHUNK_TOKENS[device.type] // longest)


class Batch(NamedTuple):
    """A few sequences that pass through a block together."""

    name: str
    sequences: list[list[int]]

    @property
    def lengths(self) -> list[int]:
        return list(map(len, self.sequences))


class Pass(NamedTuple):
    """A batch's recorded calls, and its residual stream, [batch, tokens, ...]."""

    chunk: Chunk
    hidden: Tensor


def _batches(sequences: list[list[int]], at_once: int, packed: bool) -> Iterator[Batch]:
    """Files are named by their sequences, since a CPU and a GPU group them differently."""
    for start in range(0, len(sequences), at_once):
        group = sequences[start : start + at_once]
        if packed or len(set(map(len, group))) == 1:
            yield Batch(f"{start}+{at_once}", group)
        else:
            yield from (Batch(f"{start + offset}+1", [tokens]) for offset, tokens in enumerate(group))


class CalibrationStream:
    """One rank's batches. Their files do not name the rank, so any number of ranks can resume them."""

    def __init__(
        self, runner: Runner, sequences: list[list[int]], settings: QuantizeSettings, folder: Path, world: DistContext
    ) -> None:
        self.runner, self.folder, self.world = runner, folder, world
        self.follow_source, self.tokens = (
            settings.effort == "full" and settings.method != "rtn",
            sum(map(len, sequences)),
        )
        self.kinds = (OURS, SOURCE) if self.follow_source else (OURS,)
        device, spec = runner.device, runner.spec
        self._packed = spec.batching.packed
        at_once = sequences_per_batch(max(map(len, sequences), default=1), device)
        batches = list(_batches(sequences, at_once, self._packed))
        self.batches = batches[world.rank :: world.size]
        self._keys = [StoreKey(batch.name, kind) for batch in self.batches for kind in self.kinds]
        self._chunks: dict[StoreKey, Chunk] = {}
        self.cost = SolverCost(spec, self.tokens, settings, device)
        sizes = [4 * sum(batch.lengths) * spec.hidden_features for batch in batches] * self.cost.kinds
        solver_bytes = world.neighbours * self.cost.peak_bytes
        self._store = choose_store(sizes, solver_bytes, device, world.neighbours / world.size)(device)

    def each(self, *kinds: str) -> Iterator[tuple[Batch, list[Pass]]]:
        """Each batch with its residuals of these kinds. Meanwhile the next are on their way."""
        fetches = ([self._store.fetch(StoreKey(batch.name, kind)) for kind in kinds] for batch in self.batches)
        coming = next(fetches, [])
        for batch in self.batches:
            arrived, coming = [wait() for wait in coming], next(fetches, [])
            chunks = (self._chunks[StoreKey(batch.name, kind)] for kind in kinds)
            yield batch, list(map(self._pass, chunks, arrived))

    def _pass(self, chunk: Chunk, rows: Tensor) -> Pass:
        return Pass(chunk, rows.view(*chunk.tokens.shape, *self.runner.spec.hidden_shape))

    def passes(self, kind: str = OURS) -> Iterator[tuple[Batch, Pass]]:
        return ((batch, only) for batch, (only,) in self.each(kind))

    def rows(self, batch: Batch, kind: str, tokens: Tensor) -> Tensor:
        return self._store.rows(StoreKey(batch.name, kind), tokens)

    def sample(self) -> Pass | None:
        """The first tokens of our residuals, as they are now."""
        if not self.batches:
            return None
        chunk = self._chunks[StoreKey("sample", OURS)]
        return self._pass(chunk, self.rows(self.batches[0], OURS, torch.arange(chunk.tokens.numel())))

    def write(self, batch: Batch, kind: str, hidden: Tensor) -> None:
        self._store.write(StoreKey(batch.name, kind), hidden.reshape(sum(batch.lengths), -1))

    def _record(self, sequences: list[list[int]]) -> Chunk:
        spans = [Span(len(tokens)) for tokens in (sequences if self._packed else sequences[:1])]
        chunk = self.runner.replay.chunk(spans, torch.tensor([[*chain(*sequences)]] if self._packed else sequences))
        self.runner.replay.record(chunk)
        return chunk

    def _first_tokens(self) -> list[list[int]]:
        sequences: list[list[int]] = []
        for tokens in self.batches[0].sequences[: None if self._packed else 1]:
            if (room := SAMPLE_TOKENS - sum(map(len, sequences))) > 0:
                sequences.append(tokens[:room])
        return sequences

    @property
    def is_free_to_save(self) -> bool:
        return not self.tokens or isinstance(self._store, DiskStore)

    def can_resume(self, blocks: int) -> bool:
        def is_whole(batch: Batch, kind: str) -> bool:
            with suppress(FileNotFoundError, DamagedCheckpoint, KeyError):
                header = read_headers(StoreKey(batch.name, kind).file(self._folder_after(blocks)))[kind]
                return header.shape == (sum(batch.lengths), self.runner.spec.hidden_features)
            return False

        return all(self.world.exchange(all(is_whole(batch, kind) for batch in self.batches for kind in self.kinds)))

    def _folder_after(self, blocks: int) -> Path:
        return self.folder / str(blocks)

    def start_after(self, blocks: int) -> None:
        """Take up the saved residuals, or after no block the embeddings."""
        self.keep_only(blocks)
        # Where blocks leave something in their arguments for later ones, each kind needs arguments of its own.
        shares_calls = not self.runner.spec.dependent_blocks
        for batch in self.batches:
            first = self._record(batch.sequences)
            for kind in self.kinds:
                key = StoreKey(batch.name, kind)
                self._chunks[key] = first if shares_calls or kind == OURS else self._record(batch.sequences)
                if blocks:
                    self._store.restore(key, self._folder_after(blocks))
                else:
                    self.write(batch, kind, first.hidden)
            for kind in self.kinds:
                self._chunks[StoreKey(batch.name, kind)].hidden = torch.empty(0)
        if self.batches:
            self._chunks[StoreKey("sample", OURS)] = self._record(self._first_tokens())

    def keep_only(self, blocks: int) -> None:
        """Delete older saves, and whatever a killed run left of a later one."""
        self.world.exchange(None)
        for stale in (path for path in self.folder.glob("*") if path != self._folder_after(blocks)):
            shutil.rmtree(stale, ignore_errors=True)
        self.world.exchange(None)
        self._save_into(blocks + 1)

    def _save_into(self, blocks: int) -> None:
        self._store.folder = self._folder_after(blocks)
        self._store.folder.mkdir(parents=True, exist_ok=True)

    def save(self, blocks: int) -> None:
        """When this returns, every rank's residuals are safe on disk, as those after `blocks` blocks."""
        self._save_into(blocks)
        for key in self._keys:
            self._store.save(key)
            flush(key.file(self._store.folder))
        flush(self._store.folder)
        flush(self.folder)
        self.world.exchange(None)

    def discard(self) -> None:
        self.world.exchange(None)
        del self._store, self._chunks
        shutil.rmtree(self.folder, ignore_errors=True)
