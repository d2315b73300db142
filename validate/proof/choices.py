"""Bounds the parts of a block that choose: routers with their experts, and the indexers of sparse attention."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from quantgate.core.device import upload
from quantgate.model.run.experts import Experts
from quantgate.validate.proof.factors import Limits, Ranged
from quantgate.validate.proof.forms import Unbounded, rounded
from quantgate.validate.proof.modules import BoundedLinear
from quantgate.validate.proof.values import Bounded

Report = Callable[[Tensor], None]


def any_scores(report: Report, logits: Tensor) -> Tensor:
    """Report a router's logits, and let its code go on as if they could be anything."""
    report(logits)
    return Ranged.of(torch.zeros(logits.shape))


class Routing(TorchFunctionMode):
    """Bounds the product by which a router's own code gets its logits."""

    def __init__(self, report: Report, device: torch.device) -> None:
        super().__init__()
        self._report, self._device = report, device

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func is not torch.nn.functional.linear or kwargs or not isinstance(args[0], Bounded):
            return func(*args, **kwargs or {})
        linear = BoundedLinear(upload(args[1], self._device).T, args[2] if len(args) > 2 else None)
        return any_scores(self._report, linear(args[0]))


class Indexing(TorchFunctionMode):
    """Reports what an indexer multiplies. The scores are fp32, and attention is bounded whichever keys they choose."""

    def __init__(self, report: Report) -> None:
        super().__init__()
        self._report = report

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func is torch.matmul:
            args = tree_map_only(Bounded, lambda operand: any_scores(self._report, operand), args)
        return func(*args, **kwargs or {})


def within(mode: TorchFunctionMode, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with mode:
        return forward(*args, **kwargs)


def bound_experts(experts: Experts, x: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
    """Bound the result of whichever experts are chosen, by the largest times the most that their weights add up to."""
    if not (isinstance(weights, Ranged) and weights.limits.total < torch.inf):
        raise Unbounded("its router's code does not show what the routing weights add up to")
    outputs = [expert.down(expert.inner(x)) for expert in experts.experts]
    largest = torch.stack([output.magnitude for output in outputs]).amax(0)
    return Bounded.of(rounded(largest * weights.limits.total, 2 * choices.shape[1]), outputs)


def bound_one_of_all(experts: Experts, hidden: Tensor) -> Tensor:
    """Bound experts that each get a row, of which all but one are zero. The first row of the result has their sum."""
    weight = Ranged.of(torch.ones(1, 1), Limits(0, 1))
    result = hidden.new_zeros(hidden.shape)
    result[:1].copy_(experts(hidden[:1], weight, weight))
    return result
