"""Runs a part of a block through its own forward: what comes before is muted, and what follows is cut off."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from quantgate.model.run.replay import Chunk, Stop
from quantgate.model.structure.skeleton import leaf_of, parent_of


class Child(NamedTuple):
    """Holds a module that a block calls itself, and the form of its result."""

    path: str
    # Whether it holds linears or experts. Muted, such a one adds nothing, and any other passes its input on.
    is_mixer: bool
    is_flat: bool
    # How many values follow the tensor, if it returns a tuple.
    extras: int | None


@dataclass(frozen=True, kw_only=True)
class Sublayer:
    """Describes a stretch of a block, from one state of the residual stream to the next. At worst it is all of it."""

    earlier: tuple[Child, ...]
    children: tuple[Child, ...]
    # The child whose input is the next state. None for the block's last.
    following: str | None
    # The paths of its linears and experts, in order of execution.
    units: tuple[str, ...] = ()
    attends: bool = False
    # The linear whose output is all that its one mixer returns, and the factor with which that is added, if it is.
    out_proj: str | None = None
    residual_factor: float | None = None
    overwrites_input: bool = False


class _Muted(nn.Module):
    def __init__(self, real: nn.Module, result: Callable[..., Any]) -> None:
        super().__init__()
        vars(self).update(_real=real, _result=result)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_real"], name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._result(*args, *kwargs.values())


def _stop(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    raise Stop((*args, *kwargs.values()))


@dataclass(frozen=True)
class SublayerRun:
    sublayer: Sublayer
    block: nn.Module
    index: int

    def __call__(self, chunk: Chunk, hidden: Tensor) -> Tensor:
        """Return the residual stream after the sublayer."""
        return self._through(chunk, hidden, {})

    def finish(self, chunk: Chunk, hidden: Tensor, written: Tensor) -> Tensor:
        """Return the residual stream after the sublayer, where the output of `out_proj` is known."""
        children = self.sublayer.children
        last = next(turn for turn, child in enumerate(children) if child.is_mixer)
        return self._through(chunk, hidden, dict.fromkeys(children[: last + 1], written))

    def inputs_of(self, module: nn.Module, chunk: Chunk, hidden: Tensor) -> tuple[Any, ...]:
        return self._run(chunk, hidden, {}, module)

    def _through(self, chunk: Chunk, hidden: Tensor, known: Mapping[Child, Tensor]) -> Tensor:
        following = self.sublayer.following
        stop = None if following is None else self.block.get_submodule(following)
        return self._run(chunk, hidden, known, stop)[0].view_as(hidden)

    def _run(self, chunk: Chunk, hidden: Tensor, known: Mapping[Child, Tensor], stop: nn.Module | None) -> Any:
        def mute(child: Child) -> Callable[..., Any]:
            def result(first: Any, *unused: Any) -> Any:
                if not child.is_mixer:
                    return first
                added = known[child].view_as(hidden) if child in known else torch.zeros_like(hidden)
                added = added.flatten(0, 1) if child.is_flat else added
                return added if child.extras is None else (added, *[None] * child.extras)

            return result

        with ExitStack() as stack:
            if stop is not None:
                stack.enter_context(stop.register_forward_pre_hook(_stop, with_kwargs=True))
            for child in (*self.sublayer.earlier, *known):
                siblings, name = self.block.get_submodule(parent_of(child.path))._modules, leaf_of(child.path)
                stack.callback(siblings.__setitem__, name, real := siblings[name])
                assert real is not None
                siblings[name] = _Muted(real, mute(child))
            try:
                result = chunk.call(
                    self.index, self.block, hidden.clone() if self.sublayer.overwrites_input else hidden
                )
            except Stop as stopped:
                return stopped.value
        if stop is not None:
            raise NotImplementedError("a module that was to be called was not")
        return (result,)
