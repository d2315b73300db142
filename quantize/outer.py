"""Makes the tensors outside the blocks. The head is solved after the last block, and the embedding is rounded."""

from typing import Literal

import torch
from torch import Tensor

from quantgate.calibrate.statistics import InputStatistics
from quantgate.checkpoint.formats import WRITERS
from quantgate.checkpoint.numbers import QuantizedWeight, slabs
from quantgate.checkpoint.scheme import Scheme
from quantgate.core.errors import BadInput
from quantgate.model.storage.stored import StoredModel
from quantgate.quantize.activations import CalibrationStream
from quantgate.quantize.grid import in_groups, round_to_grid, search_grid
from quantgate.quantize.plan import SchemePlan
from quantgate.quantize.resume import SolverLog
from quantgate.quantize.settings import QuantizeSettings
from quantgate.quantize.solving import solve


def outer_tensors(
    activations: CalibrationStream, plan: SchemePlan, settings: QuantizeSettings, log: SolverLog
) -> dict[str, Tensor]:
    """Return them as they are to be stored, or nothing on a rank that only helps."""
    source, spec, tensors = activations.runner.model, activations.runner.spec, dict[str, Tensor]()
    # All ranks solve the head, and only the one that writes rounds the embedding.
    outer = (spec.head, spec.embedding) if activations.world.is_main else (spec.head,)
    packed = [module for module in outer if module in plan.schemes]
    for module in packed:
        scheme = plan.schemes[module]
        if module == spec.head:
            quantized = _solve_head(activations, scheme, settings, log)
        else:
            quantized = _round_embedding(source, scheme, settings, activations.runner.device)
        if not quantized.scales.half().isfinite().all():
            raise BadInput(f"{module}.weight is too large for its scales to fit in fp16.")
        dtype = plan.stored_dtype(source, f"{module}.weight")
        encoded = WRITERS[scheme.format].encode(scheme.numbers.pack(quantized), scheme, dtype)
        tensors |= {f"{module}.{suffix}": tensor for suffix, tensor in encoded.items()}
    if not activations.world.is_main:
        return {}
    names = {*source.block_tensors[None], *source.inventory.untouched} - {f"{module}.weight" for module in packed}
    return tensors | {name: source.tensors.load(name).to(plan.stored_dtype(source, name)) for name in sorted(names)}


def _solve_head(
    activations: CalibrationStream, scheme: Scheme, settings: QuantizeSettings, log: SolverLog
) -> QuantizedWeight:
    runner, statistics = activations.runner, None
    weight = runner.model.dense(runner.spec.head, runner.device)
    if settings.method != "rtn":
        target: Literal["inputs"] | None = "inputs" if activations.follow_source else None
        statistics = InputStatistics([runner.spec.head], len(weight), runner.device, target)
        for _, passes in activations.each(*activations.kinds):
            ours, *source = (runner.replay.head_input(tokens.hidden).flatten(0, 1) for tokens in passes)
            statistics.add(ours, source[0] - ours if source else None)
    solved = solve(weight[None], statistics, scheme, settings, activations.world)
    if solved.damps != [settings.damp]:
        log.raised_damping[runner.spec.head] = solved.damps[0]
    return solved.quantized.members()[0]


def _round_embedding(
    source: StoredModel, scheme: Scheme, settings: QuantizeSettings, device: torch.device
) -> QuantizedWeight:
    """A row is read alone, so no weight can absorb another's error, and only the scales are searched."""
    table, parts = source.tensors.load_on(device, f"{source.spec.embedding}.weight").T, []
    factors = (1.0,) if settings.method == "rtn" else scheme.numbers.scale_factors(settings.effort)
    for part in slabs(table):
        slab = table[:, part].float().contiguous()
        grid = search_grid(in_groups(slab, scheme), scheme, torch.clone, bool(settings.signed_scales), factors)
        parts.append(round_to_grid(slab, grid, scheme))
    return QuantizedWeight.side_by_side(parts)
