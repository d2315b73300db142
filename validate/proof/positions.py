"""Gives a block what it learns of a token's position, in forms that stand for every position of the context."""

from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from quantgate.model.run.replay import CACHE_ARGUMENTS
from quantgate.validate.proof.factors import Limits, Ranged
from quantgate.validate.proof.forms import Unbounded, rounded
from quantgate.validate.proof.values import Bounded


def bound_rotation(tables: Any) -> Any:
    """At position 0, the cosines show the factor that the tables have at every position."""
    is_complex = isinstance(tables, Tensor) and tables.is_complex()
    parts = (tables.real, tables.imag) if is_complex else tables
    if not (isinstance(parts, tuple) and len(parts) == 2 and not parts[1].any()):
        raise Unbounded("its position embeddings are no plain rotation")
    bound = Bounded.of(rounded(parts[0].abs().max(), 2).expand(parts[0].shape))
    bound.unreported = 0
    return bound if is_complex else (bound, bound)


def any_position(like: Tensor, context: int) -> Tensor:
    return Ranged.of(torch.zeros_like(like), Limits(0, context - 1))


class AnyPast:
    """Stands in for attention's cache, for code that asks it for the position. What it holds has the token's bounds."""

    def __init__(self, context: int) -> None:
        self._context = context

    def get_seq_length(self, *layer: Any) -> Tensor:
        return any_position(torch.tensor(0), self._context)

    def update(self, keys: Tensor, values: Tensor, *args: Any, **options: Any) -> tuple[Tensor, Tensor]:
        return keys, values

    def __getattr__(self, name: str) -> NoReturn:
        raise Unbounded(f"it uses its cache's {name}")

    def hand_to(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return args, kwargs | {name: self for name in CACHE_ARGUMENTS if name in kwargs}
