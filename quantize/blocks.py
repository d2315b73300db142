"""Quantizes one block, step by step, each step on the output of all that is already quantized."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor

from quantgate.calibrate.statistics import InputStatistics, sink_weights, token_power, token_weights
from quantgate.checkpoint.packed import PackedWeight
from quantgate.core.device import free_memory, release_memory, upload
from quantgate.core.errors import BadInput
from quantgate.model.structure.layout import ExpertsShape
from quantgate.quantize.activations import OURS, SOURCE, CalibrationStream, Pass
from quantgate.quantize.grid import QuantizedWeight
from quantgate.quantize.log import SolverLog
from quantgate.quantize.routing import Routing
from quantgate.quantize.saving import block_tensors
from quantgate.quantize.schemes import module_schemes
from quantgate.quantize.settings import QuantizeSettings
from quantgate.quantize.shared_scales import share_scales
from quantgate.quantize.smoothing import AwqSmoother
from quantgate.quantize.solving import SolveResult, solve
from quantgate.quantize.stacks import solve_batch_size
from quantgate.quantize.static_scales import StaticScales
from quantgate.quantize.sublayers import OpenSublayer, Peaks

# Of the free memory, what may keep the inputs of a sublayer's last linear between its two passes.
KEPT_SHARE = 1 / 8
# Below this, a CPU gains little by handing memory back between solves, and spends a tenth of the time faulting it in.
LARGE_SOLVE_BYTES = 1 << 29


class BlockSolver:
    def __init__(self, activations: CalibrationStream, settings: QuantizeSettings, log: SolverLog) -> None:
        self.runner, self.activations, self.settings, self.log = activations.runner, activations, settings, log
        self.source, self.device = self.runner.model, self.runner.device
        self.schemes = module_schemes(settings, self.source.spec)
        self._packed: dict[str, PackedWeight] = {}
        self._sample: Pass | None = None

    def quantize_block(self, index: int) -> dict[str, Tensor]:
        """Return the block's tensors as they are to be stored, and move the activations past it."""
        block, self._packed = self.runner.block(index), {}
        peaks = Peaks(block)
        static = StaticScales(block, self.schemes, bool(self.settings.kv_cache))
        for number in range(len(block.layout.sublayers)):
            self._quantize_sublayer(OpenSublayer(block, number, peaks), static)
            static.settle()
            self._note_overflow(peaks)
        return block_tensors(self.source, block, self._packed, self.schemes) | static.tensors(
            self.source, self.activations.world
        )

    def _quantize_sublayer(self, opened: OpenSublayer, static: StaticScales) -> None:
        self._sample, steps = self.activations.sample(), list(self._steps(opened))
        if self.settings.method == "awq":
            AwqSmoother(opened, self.activations, self.schemes).smooth()
        # Only the first linears' inputs in the source can be had while the source passes with its own weights.
        is_in_proj = steps and not isinstance(steps[0], ExpertsShape) and steps[0] != (opened.out_proj,)
        self._quantize_first(opened, tuple(map(str, steps.pop(0))) if is_in_proj else ())
        kept: dict[str, Tensor] = {}
        for step in steps:
            if self.device.type != "cpu" or self.activations.cost.peak_bytes > LARGE_SOLVE_BYTES:
                # The column loop leaves gigabytes of holes in the heap, and the largest Hessian may come next.
                release_memory()
            if isinstance(step, ExpertsShape):
                self._quantize_experts(opened, step)
            elif step == (opened.out_proj,):
                kept = self._quantize_out_proj(opened, step[0])
            else:
                self._quantize_inner(opened, step)
        if self.settings.method == "awq" and static.watches:
            # The stored scales must follow the smoothed activations, so the last pass runs the whole sublayer.
            static.forget()
            kept = {}
        if self._sample and self.source.spec.dependent_blocks:
            # Later blocks read what this leaves in the sample's arguments.
            opened.run(self._sample)
        for batch, tokens in self.activations.passes():
            after = opened.finish(tokens, kept.pop(batch.name)) if batch.name in kept else opened.run(tokens)
            self.activations.write(batch, OURS, after)

    def _steps(self, opened: OpenSublayer) -> Iterator[ExpertsShape | tuple[str, ...]]:
        """Linears that share an input and a scheme share one Hessian and one solve."""
        for step in opened.steps():
            names = step.linears[0][:1] if isinstance(step, ExpertsShape) else step
            schemes = {name: self.schemes.get(f"{opened.prefix}.{name}") for name in names}
            for scheme in filter(None, dict.fromkeys(schemes.values())):
                yield (
                    step if isinstance(step, ExpertsShape) else tuple(name for name in names if schemes[name] == scheme)
                )

    def _quantize_first(self, opened: OpenSublayer, names: tuple[str, ...]) -> None:
        """The source passes the whole sublayer now, while the weights are still its own."""
        follows, first = self.activations.follow_source, names[0] if names else None
        statistics = self._statistics(opened, [first], "inputs" if follows else None) if first else None
        for batch, passes in self.activations.each(*self.activations.kinds) if first or follows else ():
            with opened.watching(first) as in_source:
                source_after = opened.run(passes[1]) if follows else None
            if statistics and first:
                x = opened.inputs(first, passes[0])
                attends = opened.sublayer.attends and len(x) == sum(batch.lengths)
                weights = upload(sink_weights(batch.lengths), self.device) if attends else None
                statistics.add(x, in_source[0] - x if follows else None, weights)
            if source_after is not None:
                # Only now, since without a norm before them the linears read the very tensor that this replaces.
                self.activations.write(batch, SOURCE, source_after)
        if names:
            self._quantize(opened, names, statistics)

    def _quantize_inner(self, opened: OpenSublayer, names: tuple[str, ...]) -> None:
        if statistics := self._statistics(opened, [names[0]], None):
            for _, tokens in self.activations.passes():
                statistics.add(opened.inputs(names[0], tokens))
        self._quantize(opened, names, statistics)

    def _quantize_out_proj(self, opened: OpenSublayer, name: str) -> dict[str, Tensor]:
        """Aim at the source's residual stream, so as to make up for earlier errors. Return the inputs that are kept."""
        # No linear can aim at the stream through a norm.
        factor = opened.sublayer.residual_factor if self.activations.follow_source else None
        statistics = self._statistics(opened, [name], "outputs" if factor else None)
        kept, room = {}, KEPT_SHARE * free_memory(self.device)
        for batch, passes in self.activations.each(*((OURS, SOURCE) if factor else (OURS,))):
            assert statistics
            inner, hidden = opened.inputs(name, passes[0]), passes[0].hidden.flatten(0, 1)
            if factor:
                target, bias = passes[1].hidden.flatten(0, 1), opened.linears[name].bias
                missing = (target - hidden).div_(factor)
                statistics.add(inner, missing if bias is None else missing - bias, token_weights(token_power(target)))
            else:
                statistics.add(inner, None, token_weights(opened.estimated_power(hidden, inner)))
            if (room := room - inner.nbytes) > 0:
                kept[batch.name] = inner
        self._quantize(opened, (name,), statistics)
        return kept

    def _quantize_experts(self, opened: OpenSublayer, stack: ExpertsShape) -> None:
        """An expert sees too few tokens to aim at the source. The next attention makes up for its error."""
        routing = Routing(opened, stack, self.activations) if self.activations.tokens else None
        exact = opened.run(self._sample) if self._sample else None
        if routing and self.settings.method == "awq":
            for *_, down in stack.linears:
                AwqSmoother(opened, self.activations, self.schemes).smooth_expert(down, routing)
        for part, inputs in ((slice(-1), Routing.inputs), (slice(-1, None), Routing.inners)):
            each = [tuple(names[part]) for names in stack.linears]
            shape = opened.shapes[each[0][0]]
            size = solve_batch_size(shape.inputs, shape.outputs * len(each[0]), self.device)
            for first in range(0, len(each), size):
                members = each[first : first + size]
                statistics = self._statistics(opened, [names[0] for names in members], None)
                if routing and statistics:
                    for number, x in inputs(routing, range(first, first + len(members))):
                        opened.peaks.see(opened.shapes[each[number][0]].input_site.within(opened.prefix), x)
                        statistics.add(x, member=number - first)
                self._pack(opened, members, self._solve(opened, members, statistics).quantized)
        self.log.starved_experts |= routing.starved if routing else {}
        if exact is not None:
            self._rank(opened, (stack.name,), [name for names in stack.linears for name in names], exact)

    def _statistics(
        self, opened: OpenSublayer, names: list[str], target_side: Literal["inputs", "outputs"] | None
    ) -> InputStatistics | None:
        modules, shape = [f"{opened.prefix}.{name}" for name in names], opened.shapes[names[0]]
        return (
            InputStatistics(modules, shape.inputs, self.device, target_side, shape.outputs)
            if self.activations.tokens
            else None
        )

    def _quantize(self, opened: OpenSublayer, names: tuple[str, ...], statistics: InputStatistics | None) -> None:
        weight, quantized, _ = self._solve(opened, [names], statistics)
        exact = None
        if self._sample:
            opened.install(names, weight[0])
            exact = opened.run(self._sample)
        del weight
        self._pack(opened, [names], quantized)
        if exact is not None:
            self._rank(opened, names, list(names), exact)

    def _solve(
        self, opened: OpenSublayer, members: list[tuple[str, ...]], statistics: InputStatistics | None
    ) -> SolveResult:
        """Each member of the stack names linears that share an input."""
        modules = [f"{opened.prefix}.{names[0]}" for names in members]
        opened.peaks.finite()
        solved = solve(
            opened.stacked(members), statistics, self.schemes[modules[0]], self.settings, self.activations.world
        )
        dampings = zip(modules, solved.damps, strict=True)
        self.log.raised_damping |= {module: damp for module, damp in dampings if damp != self.settings.damp}
        if not (fits := solved.quantized.scales.half().isfinite().all(1)).all():
            member, output = (~fits).nonzero()[0].tolist()
            name = next(name for name, part in opened.outputs(members[member]).items() if output < part.stop)
            raise BadInput(f"{opened.prefix}.{name}.weight is too large for its scales to fit in fp16.")
        return solved

    def _pack(self, opened: OpenSublayer, members: list[tuple[str, ...]], batch: QuantizedWeight) -> None:
        """Pack each linear's share of a solve, and run on the rounded weights from here on."""
        scheme = self.schemes[f"{opened.prefix}.{members[0][0]}"]
        for names, quantized in zip(members, batch.members(), strict=True):
            quantized, global_scale = share_scales(quantized, scheme, opened.stored_together(names))
            for name, part in opened.outputs(names).items():
                share = quantized.outputs(part)
                packed = PackedWeight.from_codes(*share, scheme.bits)
                if global_scale is not None:
                    packed = replace(packed, scales=share.scales * global_scale, global_scale=global_scale)
                self._packed[name] = replace(packed, floats=scheme.floats)
                if self.activations.tokens:
                    opened.linears[name].matrix = share.values(scheme).contiguous()

    def _rank(self, opened: OpenSublayer, names: tuple[str, ...], linears: list[str], exact: Tensor) -> None:
        """Log what the rounding adds to the residual stream, beside each token's own power."""
        assert self._sample
        error = (opened.run(self._sample) - exact).square().sum(-1) / exact.square().sum(-1).clamp(min=1e-30)
        weights = sum(inputs * outputs for inputs, outputs in (self._packed[name].shape for name in linears))
        modules = [f"{opened.prefix}.{name}" for name in names]
        self.log.added_errors.append({"modules": modules, "weights": weights, "error": float(error.mean())})

    def _note_overflow(self, peaks: Peaks) -> None:
        def hot() -> Iterator[dict[str, Any]]:
            for site, peak in peaks.finite().items():
                if peak > torch.finfo(torch.float16).max:
                    yield {**site.to_json(), "peak": peak}

        firsts = self.activations.world.exchange(next(hot(), None))
        self.log.overflow = next(filter(None, (self.log.overflow, *firsts)), None)
