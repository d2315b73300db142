"""Runs one sublayer of the block being solved on the calibration tokens, and routes them to its experts."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

import torch
from torch import Tensor, nn

from quantgate.calibrate.statistics import token_power
from quantgate.core.device import download
from quantgate.model.run.block import Block
from quantgate.model.run.experts import Experts, nearest_tokens, routes
from quantgate.model.run.sublayer import SublayerRun
from quantgate.model.structure.layout import ExpertsShape
from quantgate.quantize.activations import EXPERT_INPUTS, CalibrationStream, Pass
from quantgate.quantize.hessian import BATCH_VALUES
from quantgate.quantize.observers import OverflowWatch


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


class OpenSublayer:
    def __init__(self, block: Block, number: int, peaks: OverflowWatch) -> None:
        self.block, self.prefix, self.linears, self.peaks = block, block.prefix, block.linears, peaks
        self.sublayer, shapes = block.layout.sublayers[number], block.layout.linears
        self.shapes = {name: shape for name, shape in shapes.items() if shape.path in self.sublayer.units}
        self._run = SublayerRun(self.sublayer, block.module, block.index)
        self._site = block.layout.residual_sites[number].within(block.prefix)
        # By linear, what smoothing has divided its outputs by.
        self.output_factors: dict[str, Tensor] = {}
        # The linear that gives the sublayer's whole result, if there is one.
        self.out_proj = next((name for name, shape in shapes.items() if shape.path == self.sublayer.out_proj), None)

    def steps(self) -> Iterator[ExpertsShape | tuple[str, ...]]:
        """Yield stacks of experts, and groups of other linears that share an input, in the order in which they run."""
        experts, groups = {stack.path: stack for stack in self.block.layout.experts}, set()
        for path in self.sublayer.units:
            if path in experts:
                yield experts[path]
            elif (group := next(shape.group for shape in self.shapes.values() if shape.path == path)) not in groups:
                groups.add(group)
                yield tuple(name for name, shape in self.shapes.items() if shape.group == group)

    def _reader(self, name: str) -> nn.Module:
        """Return the module that is given a linear's input. For an expert's, it gets that of all experts."""
        stacks = (stack for stack in self.block.layout.experts if stack.path == self.shapes[name].path)
        return next((self.block.experts[stack.name] for stack in stacks), self.linears[name])

    def arguments(self, name: str, tokens: Pass) -> tuple[Tensor, ...]:
        return self._run.inputs_of(self._reader(name), *tokens)

    def inputs(self, name: str, tokens: Pass) -> Tensor:
        """Return a linear's inputs, as [rows, inputs]."""
        return _rows(self.arguments(name, tokens)[0])

    @contextmanager
    def watching(self, name: str | None) -> Iterator[list[Tensor]]:
        """Collect the inputs of a linear meanwhile, if one is named."""
        seen: list[Tensor] = []
        module = self._reader(name) if name else nn.Identity()
        with module.register_forward_pre_hook(lambda module, args: seen.append(_rows(args[0]))):
            yield seen

    def run(self, tokens: Pass) -> Tensor:
        """Return the residual after this sublayer."""
        return self._seen(self._run(*tokens))

    def finish(self, tokens: Pass, inner: Tensor) -> Tensor:
        """Return the residual after this sublayer, from the input of `out_proj`."""
        assert self.out_proj
        return self._seen(self._run.finish(*tokens, self.linears[self.out_proj](inner)))

    def _seen(self, hidden: Tensor) -> Tensor:
        self.peaks.see(self._site, hidden)
        return hidden

    def estimated_power(self, hidden: Tensor, inner: Tensor) -> Tensor:
        """Estimate the power of what the next norm reads, as if `out_proj` had random weights.

        That spares a product.
        """
        written, factor = token_power(inner) * self._out_proj_gain, self.sublayer.residual_factor
        return written if factor is None else token_power(_rows(hidden)) + written * factor**2

    @cached_property
    def _out_proj_gain(self) -> Tensor:
        assert self.out_proj
        return token_power(self.linears[self.out_proj].dense()).mean()

    def joined(self, names: tuple[str, ...]) -> Tensor:
        """Return a copy of the named linears' weights, side by side."""
        return torch.cat([self.linears[name].dense() for name in names], dim=1)

    def stacked(self, members: list[tuple[str, ...]]) -> Tensor:
        """Return each member's `joined` weights, as a stack."""
        weights = self.joined(tuple(name for names in members for name in names))
        return weights.unflatten(1, (len(members), -1)).transpose(0, 1).contiguous()

    def install(self, names: tuple[str, ...], weight: Tensor) -> None:
        """Run on `weight` from here on, which has the named linears' weights side by side."""
        for name, part in self.outputs(names).items():
            self.linears[name].matrix = weight[:, part].contiguous()

    def stored_together(self, names: tuple[str, ...]) -> list[slice]:
        """Return which of the `joined` outputs belong to each tensor in the files."""
        runs: dict[str, slice] = {}
        for name, part in self.outputs(names).items():
            module = self.shapes[name].location.module
            runs[module] = slice(runs.get(module, part).start, part.stop)
        return list(runs.values())

    def outputs(self, names: tuple[str, ...]) -> dict[str, slice]:
        ends = [0, *accumulate(self.shapes[name].outputs for name in names)]
        return {name: slice(*part) for name, part in zip(names, pairwise(ends), strict=True)}


@dataclass(frozen=True)
class Routing:
    """Holds the calibration tokens that each expert is solved on."""

    activations: CalibrationStream
    experts: Experts
    # By batch and expert, the numbers of its tokens.
    tokens: list[list[Tensor]]
    # The experts that were lent tokens, with the number that chose them.
    starved: dict[str, int]

    def inputs(self, numbers: range) -> Iterator[tuple[int, Tensor]]:
        """Yield experts' numbers with some of their inputs.

        Batches are joined, since one gives an expert few tokens.
        """
        waiting: list[tuple[Tensor, ...]] = []
        batches, values = self.activations.batches, 0
        for batch, routed in zip(batches, self.tokens, strict=True):
            tokens = [routed[number] for number in numbers]
            rows = self.activations.rows(batch, EXPERT_INPUTS, torch.cat(tokens))
            waiting.append(rows.split(list(map(len, tokens))))
            if (values := values + rows.numel()) >= BATCH_VALUES[rows.device.type] or batch is batches[-1]:
                joined = zip(numbers, map(torch.cat, zip(*waiting, strict=True)), strict=True)
                yield from ((number, x) for number, x in joined if len(x))
                waiting, values = [], 0

    def inners(self, numbers: range) -> Iterator[tuple[int, Tensor]]:
        """Yield the same for the experts' last linears."""
        return ((number, self.experts.experts[number].inner(x)) for number, x in self.inputs(numbers))


def route_tokens(opened: OpenSublayer, stack: ExpertsShape, activations: CalibrationStream) -> Routing:
    """Run the router, and store the experts' inputs."""
    experts, count = opened.block.experts[stack.name], stack.form.count
    by_batch: list[list[Tensor]] = []
    for batch, tokens in activations.passes():
        x, choices, weights = opened.arguments(stack.linears[0][0], tokens)
        activations.write(batch, EXPERT_INPUTS, x)
        choices, weights = download([choices, weights])
        by_batch.append([route.tokens for route in routes(choices, weights, count)])
    chosen = torch.tensor([sum(len(tokens[number]) for tokens in by_batch) for number in range(count)])
    # With fewer tokens than inputs, a Hessian knows nothing of some directions.
    wanted = min(activations.tokens, max(stack.form.up.inputs, stack.form.down.inputs))
    totals = enumerate(activations.world.sum_(chosen).tolist())
    starved = {number: total for number, total in totals if total < wanted}
    named = {f"{opened.prefix}.{stack.name}.{number}": total for number, total in starved.items()}
    if starved:
        for routed, (_, tokens) in zip(by_batch, activations.passes(), strict=True):
            rows = len(opened.inputs(stack.linears[0][0], tokens))
            probabilities = experts.probabilities(rows).cpu()
            for number in starved:
                nearest = nearest_tokens(probabilities, number, -(-wanted * rows // activations.tokens))
                routed[number] = torch.cat([routed[number], nearest]).unique()
    return Routing(activations, experts, by_batch, named)
