"""One sublayer of the block being solved: running it on calibration tokens, and watching its values."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import accumulate, pairwise

import torch
from torch import Tensor, nn

from quantgate.calibrate.statistics import require_finite, token_power
from quantgate.model.run.block import Block
from quantgate.model.run.hooks import tap_block
from quantgate.model.run.sublayer import SublayerRun
from quantgate.model.structure.layout import RESIDUAL_SUM, ExpertsShape, Site, Tap
from quantgate.quantize.activations import Pass


class Peaks:
    """The largest magnitude at the sites of a block that overflow first. No pass waits for them."""

    def __init__(self, block: Block) -> None:
        self._peaks: dict[Site, float] = {}
        # The least and the greatest value of each sighting since the last reading.
        self._unread: list[tuple[Site, tuple[Tensor, Tensor]]] = []

        def is_watched(tap: Tap) -> bool:
            if linear := block.layout.linears.get(tap.module):
                return linear.writes and (tap.is_input or linear.expert is None)
            return tap.site.kind != RESIDUAL_SUM

        tap_block(block, filter(is_watched, block.layout.taps), self.see)

    def see(self, site: Site, values: Tensor, is_linear: bool = False) -> None:
        self._unread.append((site, values.aminmax()))

    def finite(self) -> dict[Site, float]:
        """In order of execution. Raises at the first that is not finite."""
        unread, self._unread = self._unread, []
        ends = [end for _, pair in unread for end in pair]
        peaks = torch.stack(ends).view(-1, 2).abs().amax(1).tolist() if ends else []
        for (site, _), peak in zip(unread, peaks, strict=True):
            require_finite(peak, f"the {site.kind} of {site.module}")
            self._peaks[site] = max(peak, self._peaks.get(site, 0))
        return self._peaks


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


class OpenSublayer:
    def __init__(self, block: Block, number: int, peaks: Peaks) -> None:
        self.block, self.prefix, self.linears, self.peaks = block, block.prefix, block.linears, peaks
        self.sublayer, shapes = block.layout.sublayers[number], block.layout.linears
        self.shapes = {name: shape for name, shape in shapes.items() if shape.path in self.sublayer.units}
        self._run = SublayerRun(self.sublayer, block.module, block.index)
        self._site = block.layout.residual_sites[number].within(block.prefix)
        # The linear that gives the sublayer's whole result, if there is one.
        self.out_proj = next((name for name, shape in shapes.items() if shape.path == self.sublayer.out_proj), None)

    def steps(self) -> Iterator[ExpertsShape | tuple[str, ...]]:
        """In order of execution: stacks of experts, and groups of other linears that share an input."""
        experts, groups = {stack.path: stack for stack in self.block.layout.experts}, set()
        for path in self.sublayer.units:
            if path in experts:
                yield experts[path]
            elif (group := next(shape.group for shape in self.shapes.values() if shape.path == path)) not in groups:
                groups.add(group)
                yield tuple(name for name, shape in self.shapes.items() if shape.group == group)

    def _reader(self, name: str) -> nn.Module:
        """The module that is given a linear's input. For an expert's, it gets that of all experts."""
        stacks = (stack for stack in self.block.layout.experts if stack.path == self.shapes[name].path)
        return next((self.block.experts[stack.name] for stack in stacks), self.linears[name])

    def arguments(self, name: str, tokens: Pass) -> tuple[Tensor, ...]:
        return self._run.inputs_of(self._reader(name), *tokens)

    def inputs(self, name: str, tokens: Pass) -> Tensor:
        """Of a linear, as [rows, inputs]."""
        return _rows(self.arguments(name, tokens)[0])

    @contextmanager
    def watching(self, name: str | None) -> Iterator[list[Tensor]]:
        """Meanwhile, collect the inputs of a linear, if one is named."""
        seen: list[Tensor] = []
        module = self._reader(name) if name else nn.Identity()
        with module.register_forward_pre_hook(lambda module, args: seen.append(_rows(args[0]))):
            yield seen

    def run(self, tokens: Pass) -> Tensor:
        """The residual after this sublayer."""
        return self._seen(self._run(*tokens))

    def finish(self, tokens: Pass, inner: Tensor) -> Tensor:
        """The same, from the input of `out_proj`."""
        assert self.out_proj
        return self._seen(self._run.finish(*tokens, self.linears[self.out_proj](inner)))

    def _seen(self, hidden: Tensor) -> Tensor:
        self.peaks.see(self._site, hidden)
        return hidden

    def estimated_power(self, hidden: Tensor, inner: Tensor) -> Tensor:
        """Of what the next norm reads, as if the weights of `out_proj` were random. It spares a product."""
        written, factor = token_power(inner) * self._out_proj_gain, self.sublayer.residual_factor
        return written if factor is None else token_power(_rows(hidden)) + written * factor**2

    @cached_property
    def _out_proj_gain(self) -> Tensor:
        assert self.out_proj
        return token_power(self.linears[self.out_proj].dense()).mean()

    def joined(self, names: tuple[str, ...]) -> Tensor:
        """A copy of the named linears' weights, side by side."""
        return torch.cat([self.linears[name].dense() for name in names], dim=1)

    def stacked(self, members: list[tuple[str, ...]]) -> Tensor:
        """Each member's `joined` weights, as a stack."""
        weights = self.joined(tuple(name for names in members for name in names))
        return weights.unflatten(1, (len(members), -1)).transpose(0, 1).contiguous()

    def install(self, names: tuple[str, ...], weight: Tensor) -> None:
        """The inverse of `joined`: run on `weight` from here on."""
        for name, part in self.outputs(names).items():
            self.linears[name].matrix = weight[:, part].contiguous()

    def stored_together(self, names: tuple[str, ...]) -> list[slice]:
        """Of the `joined` outputs, those of each tensor in the files."""
        runs: dict[str, slice] = {}
        for name, part in self.outputs(names).items():
            module = self.shapes[name].location.module
            runs[module] = slice(runs.get(module, part).start, part.stop)
        return list(runs.values())

    def outputs(self, names: tuple[str, ...]) -> dict[str, slice]:
        ends = [0, *accumulate(self.shapes[name].outputs for name in names)]
        return {name: slice(*part) for name, part in zip(names, pairwise(ends), strict=True)}
