"""A branch of a loaded block, opened so that its parts can run one by one."""

from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate, pairwise

import torch
from torch import Tensor, nn

from quantgate.calibrate.statistics import absmax, require_finite, token_power
from quantgate.core.transfers import download
from quantgate.model.block import Block
from quantgate.model.decoder import Chunk, Decoder
from quantgate.model.experts import nearest_tokens
from quantgate.model.families import Sublayer
from quantgate.model.hooks import INNER, RESIDUAL_SUM, Site
from quantgate.quantize.activations import Activations


class OpenSublayer:
    """Activations are [tokens, features]. A mixture of experts has no one writer, so `mix` does all its work."""

    def __init__(self, decoder: Decoder, block: Block, branch: Sublayer) -> None:
        self.decoder, self.block, self.branch, self.prefix = decoder, block, branch, block.prefix
        self.linears, self.device, architecture = block.linears, decoder.device, decoder.architecture
        self.norm = block.module.get_submodule(branch.norm)
        self.post_norm = block.module.get_submodule(branch.post_norm) if branch.post_norm else None
        self.factor = architecture.family.branch_factor(architecture.config)
        # They stay on the device, so that no pass waits for it.
        self._peaks: dict[Site, Tensor] = {}
        self._mixer = block.module.get_submodule(branch.mixer)
        if not branch.routers:
            block.module.set_submodule(branch.output, nn.Identity())

    def see(self, module: str, place: str, values: Tensor) -> Tensor:
        site, peak = Site(f"{self.prefix}.{module}", place), absmax(values)
        self._peaks[site] = peak.maximum(self._peaks[site]) if site in self._peaks else peak
        return values

    def finite_peaks(self) -> dict[Site, float]:
        """The largest magnitude seen at each site, in order of execution. Stops at the first that is not finite."""
        values = torch.stack(list(self._peaks.values())).tolist() if self._peaks else []
        peaks = dict(zip(self._peaks, values, strict=True))
        for site, peak in peaks.items():
            require_finite(peak, f"the {site.place} of {site.module}")
        return peaks

    def read(self, hidden: Tensor) -> Tensor:
        """The in_projs' input."""
        return self.see(self.branch.norm, "output", self.norm(hidden))

    def mix(self, normed: Tensor, chunk: Chunk) -> Tensor:
        """The writer's input."""
        if self.branch.kind == "attention":
            return self._mixer(normed[None], **self.decoder.context(chunk, self.block.index))[0][0]
        return self._mixer(normed)

    def result(self, inner: Tensor) -> Tensor:
        name = self.branch.output
        if not self.branch.routers:
            inner = self.linears[name](self.see(name, INNER[self.branch.kind], inner))
        return self.see(name, "output", inner)

    def write(self, hidden: Tensor, inner: Tensor) -> Tensor:
        """The residual after this branch."""
        result = self.post_norm(self.result(inner)) if self.post_norm else self.result(inner)
        return self.see(self.branch.output, RESIDUAL_SUM, torch.add(hidden, result, alpha=self.factor))

    def run(self, hidden: Tensor, chunk: Chunk) -> Tensor:
        return self.write(hidden, self.mix(self.read(hidden), chunk))

    def estimated_power(self, hidden: Tensor, inner: Tensor) -> Tensor:
        """Of what the next norm reads, as if the writer's weights were random. It spares a product."""
        written = token_power(inner) * self._writer_gain
        return written if self.post_norm else token_power(hidden) + written * self.factor**2

    @cached_property
    def _writer_gain(self) -> Tensor:
        return token_power(self.linears[self.branch.output].dense()).mean()

    def joined(self, names: tuple[str, ...]) -> Tensor:
        """A copy of the named linears' weights, side by side."""
        return torch.cat([self.linears[name].dense() for name in names], dim=1)

    def install(self, names: tuple[str, ...], weight: Tensor) -> None:
        """The inverse of `joined`: run on `weight` from here on."""
        for name, part in self.outputs(names).items():
            self.linears[name].weight = weight[:, part].contiguous()

    def outputs(self, names: tuple[str, ...]) -> dict[str, slice]:
        ends = [0, *accumulate(self.linears[name].weight.shape[1] for name in names)]
        return {name: slice(*part) for name, part in zip(names, pairwise(ends), strict=True)}


class Routing:
    """Which calibration tokens each expert of a mixture is solved on."""

    def __init__(self, opened: OpenSublayer, streams: Activations) -> None:
        assert opened.block.mixture
        self._opened, self._streams, self._mixture = opened, streams, opened.block.mixture
        self._tokens = [download([route.tokens for route in self._mixture.route(x)]) for x in self._all_inputs()]
        units, architecture = opened.branch.units, opened.decoder.architecture
        own = torch.tensor([sum(len(tokens[number]) for tokens in self._tokens) for number in range(len(units))])
        # With fewer tokens than inputs, a Hessian knows nothing of some directions.
        wanted = min(streams.tokens, max(architecture.hidden_size, architecture.inner_width(units[0])))
        counts = dict(enumerate(streams.world.sum_(own).tolist()))
        starved = {number: count for number, count in counts.items() if count < wanted}
        self.starved = {f"{opened.prefix}.{units[number].name}": count for number, count in starved.items()}
        for tokens, x in zip(self._tokens, self._all_inputs(), strict=True) if starved else ():
            chances = self._mixture.chances(x).cpu()
            for number in starved:
                nearest = nearest_tokens(chances, number, -(-wanted * len(x) // streams.tokens))
                tokens[number] = torch.cat([tokens[number], nearest]).unique()

    def _all_inputs(self) -> Iterator[Tensor]:
        return (self._opened.read(chunk.hidden) for _, chunk in self._streams.chunks())

    def inputs(self, number: int) -> Iterator[Tensor]:
        for stream, tokens in zip(self._streams.own, self._tokens, strict=True):
            if len(tokens[number]):
                yield self._opened.norm(self._streams.rows(stream, tokens[number]))

    def inners(self, number: int) -> Iterator[Tensor]:
        writer, expert = self._opened.branch.units[number].out_proj, self._mixture.experts[number]
        return (self._opened.see(writer, INNER["mlp"], expert.inner(x)) for x in self.inputs(number))
