"""The calibration tokens on their way through the model, and the parts of a branch run on them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

import torch
from torch import Tensor, nn

from quantgate.calibrate.statistics import require_finite, token_power
from quantgate.model.attention import Span
from quantgate.model.decoder import CHUNK_TOKENS, Chunk, Decoder
from quantgate.model.families import Branch
from quantgate.model.linear import Linear

# Few enough for the activations to stay in the cache.
CPU_CHUNK_TOKENS = 1024


@dataclass
class Stream:
    """A chunk's residual in the model as quantized so far, and in the source. Both wait on the host."""

    chunk: Chunk
    source: Tensor | None


def start_streams(decoder: Decoder, sequences: list[list[int]], follow_source: bool) -> Iterator[Stream]:
    at_once = max(
        1, (CPU_CHUNK_TOKENS if decoder.device.type == "cpu" else CHUNK_TOKENS) // max(map(len, sequences), default=1)
    )
    for first in range(0, len(sequences), at_once):
        batch = sequences[first : first + at_once]
        for chunk in decoder.embed([Span(len(tokens)) for tokens in batch], [t for row in batch for t in row]):
            chunk.hidden = chunk.hidden.cpu()
            yield Stream(chunk, chunk.hidden if follow_source else None)


def first_tokens(chunk: Chunk, count: int) -> Chunk:
    spans: list[Span] = []
    for span in chunk.spans:
        if (room := count - sum(own.length for own in spans)) > 0:
            spans.append(Span(min(span.length, room)))
    cos, sin = chunk.rotation
    return Chunk(spans, chunk.hidden[:, :count], (cos[:, :count], sin[:, :count]))


class OpenBranch:
    """A branch of a loaded block, with its writer taken out so that the inner activation shows."""

    def __init__(self, block: nn.Module, prefix: str, branch: Branch, device: torch.device) -> None:
        self.branch, self.prefix, self.device = branch, prefix, device
        self.norm = block.get_submodule(branch.norm)
        self._mixer = block.get_submodule(branch.mixer)
        self.linears: dict[str, Linear] = {}
        for name in branch.linears:
            linear = block.get_submodule(name)
            assert isinstance(linear, Linear)
            self.linears[name] = linear
        self.writer = self.linears[branch.writer]
        block.set_submodule(branch.writer, nn.Identity())

    def read(self, hidden: Tensor) -> Tensor:
        """The readers' input, [tokens, width]."""
        return self.norm(hidden.to(self.device))[0]

    def mix(self, normed: Tensor, chunk: Chunk) -> Tensor:
        """The writer's input, [tokens, inner width]."""
        if self.branch.kind == "attention":
            return self._mixer(normed[None], **chunk.context)[0][0]
        return self._mixer(normed)

    def estimated_power(self, hidden: Tensor, inner: Tensor) -> Tensor:
        """Of the residual after this branch, as if the writer's weights were random. It spares a product."""
        return token_power(hidden[0].to(self.device)) + token_power(inner) * self._writer_gain

    @cached_property
    def _writer_gain(self) -> Tensor:
        return token_power(self.writer.dense()).mean()

    def run(self, chunk: Chunk) -> Tensor:
        return self.write(chunk.hidden, self.mix(self.read(chunk.hidden), chunk))

    def install(self, names: tuple[str, ...], weight: Tensor) -> None:
        """Run on `weight` from here on. It holds the outputs of the named linears side by side."""
        for name, part in self.outputs(names).items():
            self.linears[name].weight = weight[:, part].contiguous()

    def outputs(self, names: tuple[str, ...]) -> dict[str, slice]:
        ends = [0, *accumulate(self.linears[name].weight.shape[1] for name in names)]
        return {name: slice(*part) for name, part in zip(names, pairwise(ends), strict=True)}

    def write(self, hidden: Tensor, inner: Tensor) -> Tensor:
        """The residual after this branch, [1, tokens, width]."""
        require_finite(inner, f"the input of {self.prefix}.{self.branch.writer}")
        updated = hidden.to(self.device) + self.writer(inner)
        require_finite(updated, f"the output of {self.prefix}.{self.branch.writer}")
        return updated
