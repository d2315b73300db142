"""Quantizes one block in four steps: solve, tune, advance and write."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from quantgate.calibrate.statistics import InputStatistics, sink_weights, token_power, token_weights
from quantgate.checkpoint.formats import WRITERS
from quantgate.checkpoint.numbers import QuantizedWeight
from quantgate.checkpoint.packed import PackedWeight
from quantgate.core.device import free_memory, release_memory, upload
from quantgate.core.errors import BadInput
from quantgate.model.run.block import Block
from quantgate.model.storage.stored import StoredModel
from quantgate.model.structure.layout import ExpertsShape
from quantgate.quantize.activations import INPUTS_OF_BLOCK, OURS, SOURCE, CalibrationStream, Pass
from quantgate.quantize.hessian import solve_batch_size
from quantgate.quantize.observers import OverflowWatch, StaticScales
from quantgate.quantize.output_hessians import HessianFiles
from quantgate.quantize.plan import SchemePlan
from quantgate.quantize.resume import SolverLog
from quantgate.quantize.settings import QuantizeSettings
from quantgate.quantize.smoothing import Smoother
from quantgate.quantize.solving import SolveResult, solve
from quantgate.quantize.sublayers import OpenSublayer, Routing, route_tokens

# Of the free memory, what may keep the inputs of a sublayer's last linear between its two passes.
KEPT_SHARE = 1 / 8
# Below this, a CPU gains little by handing memory back between solves, and spends a tenth of the time faulting it in.
LARGE_SOLVE_BYTES = 1 << 29


@dataclass
class SolvedBlock:
    """Holds a block on its way through the solver's steps. Its linears run on the rounded weights."""

    block: Block
    peaks: OverflowWatch
    static: StaticScales
    # By name within the block.
    weights: dict[str, QuantizedWeight] = field(default_factory=dict)
    # The sublayers that our activations have yet to pass, and by batch any inputs of the first one's last linear.
    ahead: list[OpenSublayer] = field(default_factory=list)
    kept: dict[str, Tensor] = field(default_factory=dict)


# Returns better weights for some of a solved block's linears. The activations hold the block's inputs as
# INPUTS_OF_BLOCK and, if they follow the source, the source's outputs as SOURCE.
Tuner = Callable[[SolvedBlock, CalibrationStream], dict[str, QuantizedWeight]]


class BlockSolver:
    def __init__(
        self,
        activations: CalibrationStream,
        plan: SchemePlan,
        settings: QuantizeSettings,
        log: SolverLog,
        tuner: Tuner | None,
        hessians: HessianFiles | None,
    ) -> None:
        self.activations, self.plan, self.settings, self.log, self.tuner = activations, plan, settings, log, tuner
        self.source, self.device, self.schemes = activations.runner.model, activations.runner.device, plan.schemes
        self._hessians, self._smooths = hessians, any(map(settings.smooths, set(self.schemes.values())))
        self._weights: dict[str, QuantizedWeight] = {}
        self._sample: Pass | None = None

    def quantize_block(self, index: int, block: Block) -> dict[str, Tensor]:
        """Return the block's tensors as they are to be stored, and move the activations past it."""
        solved = self.solve(block)
        self.tune(solved)
        self.advance(solved)
        return self.write(solved)

    def solve(self, block: Block) -> SolvedBlock:
        """Round each linear, on the output of all that is already rounded. Nothing is packed yet."""
        solved = SolvedBlock(block, OverflowWatch(block), StaticScales(block, self.schemes, self.plan.has_kv_cache))
        self._weights = solved.weights
        if self.tuner:
            self.activations.copy(OURS, to=INPUTS_OF_BLOCK)
        for number in range(len(block.layout.sublayers)):
            self.advance(solved)
            solved.ahead.append(opened := OpenSublayer(block, number, solved.peaks))
            solved.kept = self._solve_sublayer(opened)
            if self._smooths and solved.static.watches:
                # The stored scales must follow the smoothed activations, so the last pass runs the whole sublayer.
                solved.static.forget()
                solved.kept = {}
        self._weights = {}
        return solved

    def tune(self, solved: SolvedBlock) -> None:
        """Let any tuner improve the weights. Our activations then pass the whole block again, from its inputs."""
        if not self.tuner:
            return
        block, solved.kept = solved.block, {}
        for name, weight in self.tuner(solved, self.activations).items():
            solved.weights[name] = weight
            block.linears[name].matrix = self.schemes[f"{block.prefix}.{name}"].numbers.values(weight)
        self.activations.copy(INPUTS_OF_BLOCK, to=OURS)
        solved.ahead = [OpenSublayer(block, number, solved.peaks) for number in range(len(block.layout.sublayers))]

    def advance(self, solved: SolvedBlock) -> None:
        """Move our activations past the sublayers that are rounded, and read the observers."""
        while solved.ahead:
            opened, kept = solved.ahead.pop(0), solved.kept
            if self.source.spec.dependent_blocks and (sample := self.activations.sample()):
                # Later blocks read what this leaves in the sample's arguments.
                opened.run(sample)
            for batch, tokens in self.activations.passes():
                after = opened.finish(tokens, kept.pop(batch.name)) if batch.name in kept else opened.run(tokens)
                self.activations.write(batch, OURS, after)
            firsts = self.activations.world.exchange(solved.peaks.first_overflow())
            self.log.overflow = next(filter(None, (self.log.overflow, *firsts)), None)
            solved.static.settle()

    def write(self, solved: SolvedBlock) -> dict[str, Tensor]:
        """Pack the weights, and return all the block's tensors under their names in the files."""
        block, packed = solved.block, {}
        for name in list(solved.weights):
            packed[name] = self.schemes[f"{block.prefix}.{name}"].numbers.pack(solved.weights.pop(name))
        scales = solved.static.tensors(self.source, self.activations.world)
        return block_tensors(self.source, block, packed, self.plan) | scales

    def _solve_sublayer(self, opened: OpenSublayer) -> dict[str, Tensor]:
        """Round a sublayer's linears. Return, by batch, the inputs of its last linear that there was room to keep."""
        self._sample, steps = self.activations.sample(), list(self._steps(opened))
        if self._smooths:
            Smoother(opened, self.activations, self.schemes, self.settings).smooth()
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
        return kept

    def _steps(self, opened: OpenSublayer) -> Iterator[ExpertsShape | tuple[str, ...]]:
        """Yield what is solved together: stacks of experts, and linears that share an input and a scheme."""
        for step in opened.steps():
            names = step.linears[0][:1] if isinstance(step, ExpertsShape) else step
            schemes = {name: self.schemes.get(f"{opened.prefix}.{name}") for name in names}
            for scheme in filter(None, dict.fromkeys(schemes.values())):
                yield (
                    step if isinstance(step, ExpertsShape) else tuple(name for name in names if schemes[name] == scheme)
                )

    def _quantize_first(self, opened: OpenSublayer, names: tuple[str, ...]) -> None:
        """Solve the sublayer's first linears. The source passes all of it now, while the weights are still its own."""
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
        """Solve experts on our own activations, since each sees too few tokens to follow the source's."""
        routing = route_tokens(opened, stack, self.activations) if self.activations.tokens else None
        exact = opened.run(self._sample) if self._sample else None
        if routing and self._smooths:
            for *_, down in stack.linears:
                Smoother(opened, self.activations, self.schemes, self.settings).smooth_expert(down, routing)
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
                self._adopt(opened, members, self._solve(opened, members, statistics).quantized)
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
        self._adopt(opened, [names], quantized)
        if exact is not None:
            self._rank(opened, names, list(names), exact)

    def _solve(
        self, opened: OpenSublayer, members: list[tuple[str, ...]], statistics: InputStatistics | None
    ) -> SolveResult:
        """Solve a batch, each member of which names linears that share an input."""
        modules = [f"{opened.prefix}.{names[0]}" for names in members]
        opened.peaks.require_finite()
        hessian = self._hessians.load(opened.block, members[0], opened.output_factors) if self._hessians else None
        scheme, world = self.schemes[modules[0]], self.activations.world
        solved = solve(opened.stacked(members), statistics, scheme, self.settings, world, hessian)
        dampings = zip(modules, solved.damps, strict=True)
        self.log.raised_damping |= {module: damp for module, damp in dampings if damp != self.settings.damp}
        if not (fits := solved.quantized.scales.half().isfinite().all(1)).all():
            member, output = (~fits).nonzero()[0].tolist()
            name = next(name for name, part in opened.outputs(members[member]).items() if output < part.stop)
            raise BadInput(f"{opened.prefix}.{name}.weight is too large for its scales to fit in fp16.")
        return solved

    def _adopt(self, opened: OpenSublayer, members: list[tuple[str, ...]], batch: QuantizedWeight) -> None:
        """Keep each linear's share of a solve, and run on the rounded weights from here on."""
        numbers = self.schemes[f"{opened.prefix}.{members[0][0]}"].numbers
        for names, quantized in zip(members, batch.members(), strict=True):
            quantized = numbers.share_scales(quantized, opened.stored_together(names))
            for name, part in opened.outputs(names).items():
                self._weights[name] = quantized.outputs(part)
                if self.activations.tokens:
                    opened.linears[name].matrix = numbers.values(self._weights[name]).contiguous()

    def _rank(self, opened: OpenSublayer, names: tuple[str, ...], linears: list[str], exact: Tensor) -> None:
        """Log what the rounding adds to the residual stream, beside each token's own power."""
        assert self._sample
        error = (opened.run(self._sample) - exact).square().sum(-1) / exact.square().sum(-1).clamp(min=1e-30)
        weights = sum(self._weights[name].codes.numel() for name in linears)
        modules = [f"{opened.prefix}.{name}" for name in names]
        self.log.added_errors.append({"modules": modules, "weights": weights, "error": float(error.mean())})


def block_tensors(
    source: StoredModel, block: Block, packed: Mapping[str, PackedWeight], plan: SchemePlan
) -> dict[str, Tensor]:
    """Return a solved block's tensors for the files."""
    prefix, layout, dtype_of = block.prefix, block.layout, partial(plan.stored_dtype, source)
    tensors = {f"{prefix}.{name}": block.tensor(name).to(dtype_of(f"{prefix}.{name}")) for name in layout.tensors}
    stacked = {stack.path for stack in layout.experts if stack.saved_stacked}
    joined: dict[str, list[str]] = {}
    for name, shape in layout.linears.items():
        linear, old = block.linears[name], source.locations[f"{prefix}.{name}"]
        is_stacked = name not in packed and shape.path in stacked
        location = (shape.stacked if shape.stacked and is_stacked else shape.location).within(prefix)
        if name in packed:
            joined.setdefault(location.module, []).append(name)
        else:
            weight = _whole(tensors, location.weight, location.stored_shape, linear.dense(), dtype_of(old.weight))
            weight[location.part] = linear.dense() if location.transposed else linear.dense().T
        if location.bias and old.bias and linear.bias is not None:
            _whole(tensors, location.bias, location.shape[:-1], linear.bias, dtype_of(old.bias))[location.bias_part] = (
                linear.bias
            )
    for module, names in joined.items():
        scheme, old = plan.schemes[f"{prefix}.{names[0]}"], source.locations[f"{prefix}.{names[0]}"]
        weight_of_all = PackedWeight.side_by_side([packed[name] for name in names])
        encoded = WRITERS[scheme.format].encode(weight_of_all, scheme, dtype_of(old.weight))
        tensors |= {f"{module}.{suffix}": tensor for suffix, tensor in encoded.items()}
    return tensors


def _whole(tensors: dict[str, Tensor], name: str, shape: tuple[int, ...], like: Tensor, dtype: torch.dtype) -> Tensor:
    if name not in tensors:
        tensors[name] = like.new_empty(shape, dtype=dtype)
    return tensors[name]
