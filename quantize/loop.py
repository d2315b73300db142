"""Quantizes a model: reads a block, solves it on the output of those before it, writes it, and forgets it."""

import time
from copy import deepcopy

import torch

from quantgate.calibrate.statistics import absmax
from quantgate.checkpoint.files import flush, hash_files
from quantgate.checkpoint.tensors import save_shard, shard_name, write_index
from quantgate.core.device import upload
from quantgate.core.distributed import DistContext
from quantgate.core.errors import BadInput
from quantgate.core.progress import Progress
from quantgate.model.run.block import Block
from quantgate.model.run.runner import Runner
from quantgate.model.storage.inventory import as_served
from quantgate.model.storage.stored import StoredModel
from quantgate.quantize.activations import CalibrationStream
from quantgate.quantize.blocks import BlockSolver, Tuner
from quantgate.quantize.outer import outer_tensors
from quantgate.quantize.output_hessians import HessianFiles
from quantgate.quantize.plan import SchemePlan
from quantgate.quantize.resume import SolverLog, State, Unfinished, describe_overflow
from quantgate.quantize.sensitivity import gradient_sequences, measure_sensitivity
from quantgate.quantize.settings import QuantizeSettings


def require_finite_weights(source: StoredModel, device: torch.device, progress: Progress) -> None:
    """Refuse a source with a NaN or an infinity now, so that it is no surprise in the last block."""

    def check(names: list[str]) -> None:
        peaks = torch.stack([absmax(upload(source.tensors.load(name), device)).float() for name in names])
        for name, is_finite in zip(names, peaks.isfinite().tolist(), strict=True):
            if not is_finite:
                raise BadInput(f"The source model is damaged: {name} holds NaN or infinity.")

    with progress.stage("Checking the source", source.spec.num_layers) as advance:
        check(source.block_tensors[None])
        for index in source.prefetching(device, range(source.spec.num_layers)):
            check(source.block_tensors[index])
            advance(1)


def quantize_model(
    source: StoredModel,
    sequences: list[list[int]],
    plan: SchemePlan,
    settings: QuantizeSettings,
    save_minutes: float,
    work: Unfinished,
    state: State,
    world: DistContext,
    progress: Progress,
    hessians: HessianFiles | None = None,
    tuner: Tuner | None = None,
) -> SolverLog:
    """Go on from `state`, until the main rank has the quantized tensors and their index in `work.weights`."""
    spec, depth = source.spec, source.spec.num_layers
    runner = Runner(source, torch.float32, world.device, editable=True, tf32=True)
    activations = CalibrationStream(runner, sequences, settings, work.streams, world, keeps_inputs=bool(tuner))
    _check_finished_blocks(work, state, activations, progress)
    first, solver = len(state.shards), BlockSolver(activations, plan, settings, deepcopy(state.log), tuner, hessians)
    if hessians and not hessians.has(range(first, depth)):
        measure_sensitivity(
            source, gradient_sequences(sequences, settings, spec), plan, hessians, None, work.folder, world, progress
        )
    with progress.stage(f"Quantizing with {settings.method.upper()}", depth - first) as advance:
        if first < depth:
            activations.start_after(first)
        saved_at, known = time.monotonic(), solver.log.overflow

        def on_block(index: int, block: Block) -> int:
            tensors = solver.quantize_block(index, block)
            if world.is_main:
                save_shard(as_served(spec, tensors), work.weights / shard_name(index + 1, depth + 1))
            return index

        for index in runner.stream.forward(on_block, first):
            is_due = (
                index + 1 == depth or activations.is_free_to_save or time.monotonic() - saved_at >= 60 * save_minutes
            )
            # Only the residuals are saved, so no save comes before a block that needs more, nor before a head's solve.
            needs_more = index + 1 in spec.dependent_blocks or (index + 1 == depth and spec.head in plan.schemes)
            if any(world.exchange(is_due)) and not needs_more:
                _save_progress(index + 1, work, state, solver, saved_at)
                saved_at = time.monotonic()
            if solver.log.overflow and not known:
                progress.note(describe_overflow(known := solver.log.overflow))
            advance(1)
        outer = outer_tensors(activations, plan, settings, solver.log)
    activations.discard()
    if world.is_main:
        save_shard(as_served(spec, outer), work.weights / shard_name(depth + 1, depth + 1))
        write_index(work.weights, [shard_name(number + 1, depth + 1) for number in range(depth + 1)])
    return solver.log


def _save_progress(blocks: int, work: Unfinished, state: State, solver: BlockSolver, since: float) -> None:
    """Blocks count as finished only together with the activations that follow them."""
    activations, depth = solver.activations, solver.source.spec.num_layers
    if blocks < depth:
        activations.save(blocks)
    if activations.world.is_main:
        paths = [work.weights / shard_name(index + 1, depth + 1) for index in range(len(state.shards), blocks)]
        for path in paths:
            flush(path)
        state.shards |= hash_files(work.weights, paths)
        state.log, state.seconds = deepcopy(solver.log), state.seconds + time.monotonic() - since
        work.save(state)
    activations.keep_only(blocks)


def _check_finished_blocks(work: Unfinished, state: State, activations: CalibrationStream, progress: Progress) -> None:
    world, done, depth = activations.world, len(state.shards), activations.runner.spec.num_layers
    if done:
        has_weights = world.exchange(world.is_main and work.is_intact(state))[0]
        if has_weights and (done == depth or activations.can_resume(done)):
            progress.note(f"Resuming after block {done} of {depth}.")
        else:
            progress.note(f"Some files of the {done} finished blocks are missing or changed, so all are made again.")
            state.shards, state.log, state.seconds = {}, SolverLog(), 0.0
    if world.is_main:
        work.save(state)
        work.keep_only(state)
