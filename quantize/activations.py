"""Keeps the calibration tokens' activations between blocks, and in the files from which a run resumes."""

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
from quantgate.model.run.replay import Batch, Chunk, batches_of
from quantgate.model.run.runner import Runner
from quantgate.model.run.stores import DiskStore, StoreKey, choose_store
from quantgate.quantize.cost import SolverCost
from quantgate.quantize.settings import QuantizeSettings

# The kinds of activations: the residual in the model as quantized so far, and that in the source. Then the inputs
# of the experts being solved, and those of the block, which a tuner needs after solving has moved ours on.
OURS, SOURCE, EXPERT_INPUTS, INPUTS_OF_BLOCK = "ours", "source", "experts", "inputs"
# On these, the error that each solve adds is measured.
SAMPLE_TOKENS = 256


class Pass(NamedTuple):
    """Holds a batch's recorded calls, and its residual stream, [batch, tokens, ...]."""

    chunk: Chunk
    hidden: Tensor


class CalibrationStream:
    """Holds one rank's batches. Their files do not name the rank, so any number of ranks can resume them."""

    def __init__(
        self,
        runner: Runner,
        sequences: list[list[int]],
        settings: QuantizeSettings,
        folder: Path,
        world: DistContext,
        keeps_inputs: bool,
    ) -> None:
        self.runner, self.folder, self.world = runner, folder, world
        self.follow_source, self.tokens = settings.follows_source, sum(map(len, sequences))
        self.kinds = (OURS, SOURCE) if self.follow_source else (OURS,)
        device, spec = runner.device, runner.spec
        batches = list(batches_of(sequences, runner.replay)) if sequences else []
        self.batches = batches[world.rank :: world.size]
        self._keys = [StoreKey(batch.name, kind) for batch in self.batches for kind in self.kinds]
        self._chunks: dict[StoreKey, Chunk] = {}
        self.cost = SolverCost(spec, self.tokens, settings, device)
        sizes = [4 * sum(batch.lengths) * spec.hidden_features for batch in batches] * (self.cost.kinds + keeps_inputs)
        solver_bytes = world.neighbours * self.cost.peak_bytes
        self._store = choose_store(sizes, solver_bytes, device, world.neighbours / world.size)(device)

    def each(self, *kinds: str) -> Iterator[tuple[Batch, list[Pass]]]:
        """Yield each batch with its residuals of these kinds. Meanwhile the next are on their way."""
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
        """Return the first tokens of our residuals, as they are now."""
        if not self.batches:
            return None
        chunk = self._chunks[StoreKey("sample", OURS)]
        return self._pass(chunk, self.rows(self.batches[0], OURS, torch.arange(chunk.tokens.numel())))

    def write(self, batch: Batch, kind: str, hidden: Tensor) -> None:
        self._store.write(StoreKey(batch.name, kind), hidden.reshape(sum(batch.lengths), -1))

    def copy(self, kind: str, to: str) -> None:
        for batch in self.batches:
            self.write(batch, to, self._store.fetch(StoreKey(batch.name, kind))())

    def _first_tokens(self) -> list[list[int]]:
        sequences: list[list[int]] = []
        for tokens in self.batches[0].sequences[: None if self.runner.spec.batching.packed else 1]:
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
        record = self.runner.replay.record_sequences
        # Where blocks leave something in their arguments for later ones, each kind needs arguments of its own.
        shares_calls = not self.runner.spec.dependent_blocks
        for batch in self.batches:
            first = record(batch.sequences)
            for kind in self.kinds:
                key = StoreKey(batch.name, kind)
                self._chunks[key] = first if shares_calls or kind == OURS else record(batch.sequences)
                if blocks:
                    self._store.restore(key, self._folder_after(blocks))
                else:
                    self.write(batch, kind, first.hidden)
            self._chunks[StoreKey(batch.name, INPUTS_OF_BLOCK)] = first
            for kind in self.kinds:
                self._chunks[StoreKey(batch.name, kind)].hidden = torch.empty(0)
        if self.batches:
            self._chunks[StoreKey("sample", OURS)] = record(self._first_tokens())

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
        """Save every rank's residuals as those after `blocks` blocks, and wait until they are safe on disk."""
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
