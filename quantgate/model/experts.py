"""A mixture of experts on our own linears. transformers' keeps all experts in one dense tensor."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from quantgate.model.linear import Linear


class Route(NamedTuple):
    """The tokens that go to one expert, and the weight of its result for each, [tokens, 1]."""

    tokens: Tensor
    weights: Tensor


class Expert(nn.Module):
    def __init__(self, gate: Linear, up: Linear, down: Linear, activation: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.gate, self.up, self.down, self.activation = gate, up, down, activation

    def inner(self, x: Tensor) -> Tensor:
        return self.activation(self.gate(x)) * self.up(x)

    def forward(self, x: Tensor, tokens: Tensor) -> Tensor:
        return self.down(self.inner(x[tokens]))


class MoE(nn.Module):
    """With a second router, the last expert is shared: every token goes to it, and that router gates it."""

    def __init__(self, routers: list[Linear], experts: list[Expert], chosen: int, renormalizes: bool) -> None:
        super().__init__()
        self.routers, self.experts, self.chosen, self.renormalizes = routers, experts, chosen, renormalizes

    def chances(self, x: Tensor) -> Tensor:
        """[tokens, routed experts]."""
        return self.routers[0](x).float().softmax(-1)

    def route(self, x: Tensor) -> list[Route]:
        chances = self.chances(x)
        weights, choices = chances.topk(self.chosen)
        if self.renormalizes:
            weights = weights / weights.sum(-1, keepdim=True)
        order, counts = choices.flatten().argsort(stable=True), choices.flatten().bincount(minlength=chances.shape[1])
        parts = (own.split(counts.tolist()) for own in (order // self.chosen, weights.reshape(-1, 1)[order]))
        shared = [Route(torch.arange(len(x), device=x.device), own(x).float().sigmoid()) for own in self.routers[1:]]
        return [*map(Route, *parts), *shared]

    def forward(self, hidden: Tensor) -> Tensor:
        x = hidden.flatten(0, -2)
        total = torch.zeros_like(x, dtype=torch.float32)
        for expert, (tokens, weights) in zip(self.experts, self.route(x), strict=True):
            if len(tokens):
                # No token comes twice, so the order of the sum is fixed on a GPU too.
                total.index_add_(0, tokens, expert(x, tokens) * weights)
        return total.to(x.dtype).view_as(hidden)


def nearest_tokens(chances: Tensor, expert: int, count: int) -> Tensor:
    """Those that came closest to choosing an expert, which are the best guess at what it will be given."""
    return chances[:, expert].topk(min(count, len(chances))).indices.sort().values
