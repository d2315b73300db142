"""Quantizes one block, step by step, each step on the output of all that is already quantized."""

from collections.abc import Iterator
from typing import Any, Literal

import torch
from torch import Tensor

from quantgate.calibrate.statistics import InputStatistics, sink_weights, token_power, token_weights
from quantgate.checkpoint.packed import PackedWeight
from quantgate.core.device import free_memory, release_memory
from quantgate.core.errors import BadInput
from quantgate.core.transfers import upload
from quantgate.model.decoder import Chunk
from quantgate.model.places import stored_tensors
from quantgate.quantize.activations import OURS, SOURCE, Activations
from quantgate.quantize.log import SolverLog
from quantgate.quantize.schemes import module_schemes
from quantgate.quantize.settings import QuantizeSettings
from quantgate.quantize.smoothing import AwqSmoother
from quantgate.quantize.solving import solve
from quantgate.quantize.sublayers import OpenSublayer, Routing

RANKING_TOKENS = 256
# Of the free memory, what may keep a writer's inputs between its two passes.
KEPT_SHARE = 1 / 8


class BlockSolver:
    def __init__(self, streams: Activations, settings: QuantizeSettings, log: SolverLog) -> None:
        self.decoder, self.streams, self.settings, self.log = streams.decoder, streams, settings, log
        self.source, self.device = self.decoder.model, self.decoder.device
        self.schemes = module_schemes(settings, self.source.architecture)
        self._packed: dict[str, PackedWeight] = {}

    def quantize_block(self, index: int) -> dict[str, Tensor]:
        """Return the block's tensors as they are to be stored, and move the streams past it."""
        block, self._packed = self.decoder.block(index), {}

        def stored_dtype(name: str) -> torch.dtype:
            return self.source.tensors.load(f"{block.prefix}.{name}.weight").dtype

        tensors: dict[str, Tensor] = {}
        for branch in block.branches:
            opened = OpenSublayer(self.decoder, block, branch)
            routing = Routing(opened, self.streams) if branch.routers and self.streams.tokens else None
            if self.settings.method == "awq":
                AwqSmoother(opened, self.streams, self.schemes).fold(routing, stored_dtype(branch.norm))
            if branch.routers:
                self._quantize_experts(opened, routing)
            else:
                self._quantize_readers(opened)
                # The column loop leaves gigabytes of holes in the heap, and the largest Hessian comes next.
                release_memory()
                self._quantize_writer(opened)
            self._note_overflow(opened)
            small: dict[str, Tensor] = {name: block.module.get_parameter(f"{name}.weight") for name in branch.norms}
            small |= {name: block.linears[name].dense().T for name in branch.routers}
            tensors |= {f"{block.prefix}.{name}.weight": own.to(stored_dtype(name)) for name, own in small.items()}
        dtype = stored_dtype(block.branches[0].norm)
        weights = {name: self._packed.get(name) or linear.dense() for name, linear in block.linears.items()}
        biases = {name: linear.bias for name, linear in block.linears.items() if linear.bias is not None}
        tensors |= {f"{block.prefix}.{name}.bias": bias.to(dtype) for name, bias in biases.items()}
        return tensors | stored_tensors(self.source.architecture, index, weights, self.schemes, dtype)

    def _quantize_readers(self, opened: OpenSublayer) -> None:
        """They share an input, and so one Hessian and one solve."""
        names, follows = opened.branch.in_projs, self.streams.follow_source
        statistics = self._statistics(opened, names[0], "inputs" if follows else None)
        for stream, residuals in self.streams.each(*self.streams.kinds):
            chunk = Chunk(stream.spans, residuals[0])
            normed, shortfall = opened.read(chunk.hidden), None
            if follows:
                # The source stream passes the whole branch now, while its weights are the source's.
                source_normed = opened.read(source := residuals[1])
                shortfall = source_normed - normed
                self.streams.write(stream, SOURCE, opened.write(source, opened.mix(source_normed, chunk)))
            if statistics:
                lengths = [span.length for span in stream.spans]
                attends = opened.branch.kind == "attention"
                statistics.add(normed, shortfall, upload(sink_weights(lengths), self.device) if attends else None)
        self._quantize(opened, names, statistics)

    def _quantize_writer(self, opened: OpenSublayer) -> None:
        """Aim at the source's residual stream, so that the writer also makes up for earlier errors."""
        name = opened.branch.output
        # No linear can aim at the stream through a norm.
        aims = self.streams.follow_source and not opened.post_norm
        statistics = self._statistics(opened, name, "outputs" if aims else None)
        kept: dict[str, Tensor] = {}
        room = KEPT_SHARE * free_memory(self.device)
        kinds = (OURS, SOURCE) if aims else (OURS,)
        for stream, residuals in self.streams.each(*kinds) if statistics else ():
            chunk = Chunk(stream.spans, residuals[0])
            inner = opened.mix(opened.read(chunk.hidden), chunk)
            if statistics and aims:
                target, bias = residuals[1], opened.linears[name].bias
                missing = (target - chunk.hidden).div_(opened.factor)
                statistics.add(inner, missing if bias is None else missing - bias, token_weights(token_power(target)))
            elif statistics:
                statistics.add(inner, None, token_weights(opened.estimated_power(chunk.hidden, inner)))
            if (room := room - inner.nbytes) > 0:
                kept[stream.name] = inner
        self._quantize(opened, (name,), statistics)
        for stream, chunk in self.streams.chunks():
            inner = kept.pop(stream.name) if stream.name in kept else opened.mix(opened.read(chunk.hidden), chunk)
            self.streams.write(stream, OURS, opened.write(chunk.hidden, inner))

    def _quantize_experts(self, opened: OpenSublayer, routing: Routing | None) -> None:
        """An expert sees too few tokens to aim at the source. The next attention makes up for its error."""
        sample = self._sample()
        exact = opened.run(sample.hidden, sample) if sample else None
        self._advance(opened, SOURCE)
        for number, unit in enumerate(opened.branch.units):
            for names in (unit.in_projs, (unit.out_proj,)):
                statistics = self._statistics(opened, names[0], None)
                if routing and statistics:
                    for x in routing.inputs(number) if names is unit.in_projs else routing.inners(number):
                        statistics.add(x)
                self._quantize(opened, names, statistics, ranked=False)
        self._advance(opened, OURS)
        quantized = [name for unit in opened.branch.units for name in unit.linears if name in self._packed]
        if routing and quantized:
            self.log.starved_experts |= routing.starved
        if sample and exact is not None and quantized:
            self._rank(opened, (opened.branch.output,), quantized, exact, opened.run(sample.hidden, sample))

    def _advance(self, opened: OpenSublayer, kind: str) -> None:
        for stream, chunk in self.streams.chunks(kind) if kind in self.streams.kinds else ():
            self.streams.write(stream, kind, opened.run(chunk.hidden, chunk))

    def _statistics(
        self, opened: OpenSublayer, name: str, aim: Literal["inputs", "outputs"] | None
    ) -> InputStatistics | None:
        module, (inputs, outputs) = f"{opened.prefix}.{name}", opened.linears[name].weight.shape
        if self.streams.tokens and module in self.schemes:
            return InputStatistics(module, inputs, self.device, aim, outputs)
        return None

    def _quantize(
        self, opened: OpenSublayer, names: tuple[str, ...], statistics: InputStatistics | None, ranked: bool = True
    ) -> None:
        """Pack each linear's share of one solve, and run on the rounded weights from here on."""
        scheme = self.schemes.get(module := f"{opened.prefix}.{names[0]}")
        if scheme is None:
            return
        opened.finite_peaks()
        weight, solution, damp = solve(opened.joined(names), statistics, scheme, self.settings, self.streams.world)
        if damp != self.settings.damp:
            self.log.raised_damping[module] = damp
        if sample := self._sample() if ranked else None:
            opened.install(names, weight)
            exact = opened.run(sample.hidden, sample)
        del weight
        for name, part in opened.outputs(names).items():
            own = solution.outputs(part)
            if not own.scales.half().isfinite().all():
                raise BadInput(f"{opened.prefix}.{name}.weight is too large for its scales to fit in fp16.")
            self._packed[name] = PackedWeight.from_codes(*own, scheme.bits)
            if statistics:
                opened.linears[name].weight = own.values().contiguous()
        if sample:
            self._rank(opened, names, list(names), exact, opened.run(sample.hidden, sample))

    def _sample(self) -> Chunk | None:
        return self.streams.first_tokens(RANKING_TOKENS) if self.streams.own else None

    def _rank(
        self, opened: OpenSublayer, names: tuple[str, ...], linears: list[str], exact: Tensor, rounded: Tensor
    ) -> None:
        """Log what the rounding adds to the residual stream, beside each token's own power."""
        error = (rounded - exact).square().sum(-1) / exact.square().sum(-1).clamp(min=1e-30)
        weights = sum(inputs * outputs for inputs, outputs in (self._packed[name].shape for name in linears))
        modules = [f"{opened.prefix}.{name}" for name in names]
        self.log.added_errors.append({"modules": modules, "weights": weights, "error": float(error.mean())})

    def _note_overflow(self, opened: OpenSublayer) -> None:
        def hot() -> Iterator[dict[str, Any]]:
            for site, peak in opened.finite_peaks().items():
                if peak > torch.finfo(torch.float16).max:
                    yield {**site._asdict(), "peak": peak}

        firsts = self.streams.world.exchange(next(hot(), None))
        self.log.overflow = next(filter(None, (self.log.overflow, *firsts)), None)
