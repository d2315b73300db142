"""The one loop: read a block, quantize it on the output of those before it, write it, forget it."""

import time
from dataclasses import asdict

import torch

from quantgate.calibrate.statistics import absmax
from quantgate.calibrate.team import Team
from quantgate.checkpoint.files import flush, hash_files
from quantgate.checkpoint.tensors import save_shard, shard_name, write_index
from quantgate.errors import BadInput
from quantgate.model.decoder import Decoder
from quantgate.model.stored import StoredModel
from quantgate.progress import Progress
from quantgate.quantize.blocks import BlockSolver
from quantgate.quantize.log import SolverLog, describe_overflow
from quantgate.quantize.resume import State, Unfinished
from quantgate.quantize.settings import QuantizeSettings
from quantgate.quantize.streams import Streams
from quantgate.transfers import upload


def require_finite_weights(source: StoredModel, device: torch.device, progress: Progress) -> None:
    """One pass over the files now, rather than a surprise in the last block."""

    def check(names: list[str]) -> None:
        peaks = torch.stack([absmax(upload(source.tensors.load(name), device)).float() for name in names])
        for name, is_finite in zip(names, peaks.isfinite().tolist(), strict=True):
            if not is_finite:
                raise BadInput(f"The source model is damaged: {name} holds NaN or infinity.")

    with progress.stage("Checking the source", source.architecture.depth) as advance:
        check([name for name in source.architecture.outer_tensors() if name in source.tensors])
        for index in source.prefetching(device):
            check(source.block_tensors[index])
            advance(1)


def quantize_model(
    source: StoredModel,
    sequences: list[list[int]],
    settings: QuantizeSettings,
    save_minutes: float,
    work: Unfinished,
    state: State,
    team: Team,
    progress: Progress,
) -> SolverLog:
    """Go on from `state`, until the team's leader has the quantized tensors and their index in `work.weights`."""
    architecture, depth = source.architecture, source.architecture.depth
    decoder = Decoder(source, torch.float32, team.device, editable=True, tf32=True)
    streams = Streams(decoder, sequences, settings, work.streams, team)
    _check_finished_blocks(work, state, streams, progress)
    first, solver = len(state.shards), BlockSolver(streams, settings, SolverLog(**state.log))
    with progress.stage(f"Quantizing with {settings.method.upper()}", depth - first) as advance:
        if first < depth:
            streams.start_after(first)
        saved_at = time.monotonic()
        for index in source.prefetching(team.device, first):
            known = solver.log.overflow
            tensors = solver.quantize_block(index)
            if team.leads:
                save_shard(tensors, work.weights / shard_name(index + 1, depth + 1))
            del tensors
            is_due = index + 1 == depth or streams.is_free_to_save or time.monotonic() - saved_at >= 60 * save_minutes
            if any(team.exchange(is_due)):
                _save_progress(index + 1, work, state, solver, saved_at)
                saved_at = time.monotonic()
            if solver.log.overflow and not known:
                progress.note(describe_overflow(solver.log.overflow))
            advance(1)
    streams.discard()
    if team.leads:
        outer = {name: source.tensors.load(name) for name in architecture.outer_tensors() if name in source.tensors}
        save_shard(outer, work.weights / shard_name(depth + 1, depth + 1))
        write_index(work.weights, [shard_name(number + 1, depth + 1) for number in range(depth + 1)])
    return solver.log


def _save_progress(blocks: int, work: Unfinished, state: State, solver: BlockSolver, since: float) -> None:
    """Blocks count as finished only together with the activations that follow them."""
    streams, depth = solver.streams, solver.source.architecture.depth
    if blocks < depth:
        streams.save(blocks)
    if streams.team.leads:
        paths = [work.weights / shard_name(index + 1, depth + 1) for index in range(len(state.shards), blocks)]
        for path in paths:
            flush(path)
        state.shards |= hash_files(work.weights, paths)
        state.log, state.seconds = asdict(solver.log), state.seconds + time.monotonic() - since
        work.save(state)
    streams.keep_only(blocks)


def _check_finished_blocks(work: Unfinished, state: State, streams: Streams, progress: Progress) -> None:
    team, done, depth = streams.team, len(state.shards), streams.decoder.architecture.depth
    if done:
        has_weights = team.exchange(team.leads and work.is_intact(state))[0]
        if has_weights and (done == depth or streams.can_resume(done)):
            progress.note(f"Resuming after block {done} of {depth}.")
        else:
            progress.note(f"Some files of the {done} finished blocks are missing or changed, so all are made again.")
            state.shards, state.log, state.seconds = {}, {}, 0.0
    if team.leads:
        work.save(state)
        work.keep_only(state)
