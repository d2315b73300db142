"""Runs routed experts on our own linears, in place of transformers' dense stacks. The router stays transformers'."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from quantgate.model.run.linear import Linear
from quantgate.model.structure.skeleton import stored_tensors_of


class Stack(NamedTuple):
    """Holds one tensor that holds a projection of every expert."""

    name: str
    # What its parts are called where each expert has tensors of its own.
    projections: tuple[str, ...]
    inputs: int
    # Of each projection.
    outputs: int
    has_bias: bool


@dataclass(frozen=True)
class ExpertsForm:
    count: int
    up: Stack
    down: Stack
    # Whether a stack is [experts, inputs, outputs], and whether the gate's and up's outputs alternate in it.
    transposed: bool
    interleaved: bool
    # Whether they are Llama 4's, whose stack transformers also takes apart to load compressed-tensors.
    takes_all_tokens: bool


def _takes_all_tokens(module: nn.Module) -> bool:
    """Llama 4 hands every expert every token, times a router score that is zero for all but one."""
    return type(module).__name__ == "Llama4TextExperts"


def experts_form(module: nn.Module) -> ExpertsForm | None:
    """Describe the module if it is one of transformers' stacks of experts, with nothing else in it."""
    if not (hasattr(module, "has_gate") or _takes_all_tokens(module)) or getattr(module, "has_post_expert_norm", False):
        return None
    transposed, tensors = getattr(module, "is_transposed", True), stored_tensors_of(module)
    up_projections = ("gate_proj", "up_proj") if getattr(module, "has_gate", True) else ("up_proj",)
    stacks = {"gate_up_proj" if len(up_projections) == 2 else "up_proj": up_projections, "down_proj": ("down_proj",)}
    if {name.removesuffix("_bias") for name in module.state_dict()} != stacks.keys():
        return None

    def stack(name: str) -> Stack:
        inputs, outputs = tensors[name].shape[1:] if transposed else tensors[name].shape[:0:-1]
        return Stack(name, stacks[name], inputs, outputs // len(stacks[name]), f"{name}_bias" in tensors)

    up, down = map(stack, stacks)
    interleaved = not getattr(module, "is_concatenated", True)
    return ExpertsForm(len(tensors[up.name]), up, down, transposed, interleaved, _takes_all_tokens(module))


def activation_of(template: Any, form: ExpertsForm) -> Callable[..., Tensor]:
    """Return the function from the outputs of an expert's gate and up, or of up alone, to the input of down."""
    if len(form.up.projections) == 1:
        return template.act_fn
    if not hasattr(template, "_apply_gate") or template._apply_gate.__name__ == "_default_apply_gate":
        return lambda gate, up: template.act_fn(gate) * up
    return lambda *parts: template._apply_gate(torch.stack(parts, dim=-1 if form.interleaved else -2).flatten(-2))


class Route(NamedTuple):
    """Holds the tokens that go to one expert, and the weight of its result for each, [tokens, 1]."""

    tokens: Tensor
    weights: Tensor


def routes(choices: Tensor, weights: Tensor, experts: int) -> list[Route]:
    """Sort tokens by expert, from the router's `choices` and their `weights`, both [tokens, chosen]."""
    order, counts = choices.flatten().argsort(stable=True), choices.flatten().bincount(minlength=experts).tolist()
    parts = (values.split(counts) for values in (order // choices.shape[1], weights.reshape(-1, 1)[order].float()))
    return list(map(Route, *parts))


class Expert(nn.Module):
    def __init__(self, linears: list[Linear], activation: Callable[..., Tensor]) -> None:
        super().__init__()
        *self.in_projs, self.down = linears
        vars(self)["activation"] = activation

    def inner(self, x: Tensor) -> Tensor:
        return vars(self)["activation"](*(linear(x) for linear in self.in_projs))

    def forward(self, x: Tensor, tokens: Tensor) -> Tensor:
        return self.down(self.inner(x[tokens]))


class Experts(nn.Module):
    def __init__(self, experts: list[Expert]) -> None:
        super().__init__()
        self.experts = experts
        # The router's latest, [tokens, experts].
        self.scores: Tensor | None = None

    def forward(self, x: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        total = torch.zeros_like(x, dtype=torch.float32)
        for expert, route in zip(self.experts, routes(choices, weights, len(self.experts)), strict=True):
            if len(route.tokens):
                # No token comes twice, so the order of the sum is fixed on a GPU too.
                total.index_add_(0, route.tokens, expert(x, route.tokens) * route.weights)
        return total.to(x.dtype)

    def probabilities(self, tokens: int) -> Tensor:
        """Return how near each of the latest tokens came to choosing each expert.

        Without a router's scores, all tie.
        """
        if self.scores is None:
            return torch.zeros(tokens, len(self.experts))
        return self.scores.reshape(tokens, -1).float().softmax(-1)


class RoutedCall(nn.Module):
    """Takes a call of transformers' experts module, and makes it `experts(x, choices, weights)` on rows of tokens."""

    def __init__(self, experts: nn.Module, template: nn.Module, count: int) -> None:
        super().__init__()
        self.experts, self._count, self._takes_all_tokens = experts, count, _takes_all_tokens(template)

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        hidden, *routing = (*args, *kwargs.values())
        rows = hidden.reshape(-1, hidden.shape[-1])
        if not self._takes_all_tokens:
            return self.experts(rows, *(part.reshape(len(rows), -1) for part in routing)).view_as(hidden)
        by_expert = rows.unflatten(0, (self._count, -1))
        choices = by_expert.abs().amax(-1).argmax(0)[:, None]
        result = torch.zeros_like(by_expert)
        result[0] = self.experts(by_expert.sum(0), choices, torch.ones_like(choices))
        return result.view_as(hidden)


def nearest_tokens(probabilities: Tensor, expert: int, count: int) -> Tensor:
    """Return the tokens that came closest to choosing an expert, as the best guess at what it will be given."""
    return probabilities[:, expert].topk(min(count, len(probabilities))).indices.sort().values
