"""The points in a block at which an engine rounds to 16 bits, and hooks that report their values."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from quantgate.model.families import Family
from quantgate.model.linear import SummedOverRanks

INNER = {"attention": "input (attention's result)", "mlp": "input (SiLU·up)"}
PARTIAL_SUM = "partial sum"
RESIDUAL_SUM = "residual sum"
ROTATED_QUERIES = "query after RoPE"
ROTATED_KEYS = "key after RoPE"


class Point(NamedTuple):
    module: str
    place: str


# Gets a point and its values, [1, tokens, features], in the order of execution.
Observer = Callable[[Point, Tensor], None]


def tap_block(block: nn.Module, prefix: str, family: Family, observe: Observer) -> None:
    def on_output(name: str, point: Point) -> None:
        block.get_submodule(name).register_forward_hook(lambda module, args, output: observe(point, output))

    def on_input(name: str, point: Point) -> None:
        block.get_submodule(name).register_forward_pre_hook(lambda module, args: observe(point, args[0]))

    for branch, following in zip(family.branches, (*family.branches[1:], None), strict=True):
        writer = f"{prefix}.{branch.writer}"
        for name in (branch.norm, *branch.readers):
            on_output(name, Point(f"{prefix}.{name}", "output"))
        if branch.kind == "attention":
            _tap_rotation(block.get_submodule(branch.mixer), f"{prefix}.{branch.mixer}", observe)
        on_input(branch.writer, Point(writer, INNER[branch.kind]))
        if isinstance(block.get_submodule(branch.writer), SummedOverRanks):
            on_output(f"{branch.writer}.partial", Point(writer, PARTIAL_SUM))
        on_output(branch.writer, Point(writer, "output"))
        # A residual sum goes by the name of the writer whose output it adds.
        if following:
            on_input(following.norm, Point(writer, RESIDUAL_SUM))
        else:
            on_output("", Point(writer, RESIDUAL_SUM))


def _tap_rotation(attention: nn.Module, name: str, observe: Observer) -> None:
    def on_rotated(queries: Tensor, keys: Tensor) -> None:
        observe(Point(name, ROTATED_QUERIES), queries.transpose(1, 2).flatten(2))
        observe(Point(name, ROTATED_KEYS), keys.transpose(1, 2).flatten(2))

    def add_callback(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return args, {**kwargs, "on_rotated": on_rotated}

    attention.register_forward_pre_hook(add_callback, with_kwargs=True)
