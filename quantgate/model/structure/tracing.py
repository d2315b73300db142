"""Finds how values flow through one block, by running it on made-up weights and disturbing one linear at a time."""

from collections.abc import Callable, Hashable, Mapping, MutableMapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from quantgate.model.run.replay import Chunk
from quantgate.model.run.sublayer import Child, Sublayer, SublayerRun
from quantgate.model.structure.selfcheck import MockExperts, MockLinear, is_close
from quantgate.model.structure.skeleton import is_within, parent_of, stored_tensors_of


class Heads(NamedTuple):
    query: int
    kv: int
    size: int


class Value(NamedTuple):
    """Holds a tensor as it was at one moment."""

    # Kept, so that no later tensor gets its memory.
    tensor: Tensor
    copy: Tensor
    version: int

    @classmethod
    def of(cls, tensor: Tensor) -> "Value":
        return cls(tensor, tensor.clone(), tensor._version)

    @property
    def memory(self) -> tuple[int, int]:
        """Return a key that is the same for all views of the tensor, whole or not."""
        return self.tensor.untyped_storage().data_ptr(), self.version

    @property
    def identity(self) -> tuple[int, ...]:
        """Return a key that is the same for views of the whole tensor."""
        return self.tensor.data_ptr(), self.tensor.numel(), self.version


@dataclass(eq=False)
class ModuleCall:
    path: str
    module: nn.Module
    # 1 for the modules that the block calls itself.
    depth: int
    arguments: list[Any]
    input: Value | None
    result: Any = None
    # The tensors among its results, by position.
    outputs: dict[int, Value] = field(default_factory=dict)


def record_calls(modules: Mapping[str, nn.Module], run: Callable[[], Any]) -> list[tuple[bool, ModuleCall]]:
    """Return each call of one of the modules twice: with True where it starts, and with False where it ends."""
    timeline: list[tuple[bool, ModuleCall]] = []
    stack: list[ModuleCall] = []

    def enter(path: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        arguments = [*args, *kwargs.values()]
        first = Value.of(arguments[0]) if arguments and isinstance(arguments[0], Tensor) else None
        stack.append(ModuleCall(path, module, len(stack), arguments, first))
        timeline.append((True, stack[-1]))

    def leave(module: nn.Module, args: Any, result: Any) -> None:
        call = stack.pop()
        results = enumerate(result if isinstance(result, tuple | list) else [result])
        call.result, call.outputs = result, {at: Value.of(value) for at, value in results if isinstance(value, Tensor)}
        timeline.append((False, call))

    with ExitStack() as hooks:
        for path, module in modules.items():
            hooks.enter_context(module.register_forward_pre_hook(partial(enter, path), with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(leave))
        run()
    return timeline


def unit_path(call: ModuleCall) -> str:
    """Return the path of a linear, or of transformers' module for which some experts stand in."""
    return parent_of(call.path) if isinstance(call.module, MockExperts) else call.path


class BlockGraph:
    """Traces one block. `is_divisible` is False if later blocks read what it returns besides its hidden state."""

    def __init__(self, block: nn.Module, index: int, chunk: Chunk, is_divisible: bool) -> None:
        self._block, self._index, self._chunk, self._hidden = block, index, chunk, chunk.hidden
        self.heads: dict[str, Heads] = {}
        paths = {module: path for path, module in block.named_modules()}

        def note_heads(module: nn.Module, queries: Tensor, keys: Tensor) -> None:
            self.heads[paths[module]] = Heads(queries.shape[1], keys.shape[1], queries.shape[3])

        self.timeline = record_calls(
            dict(block.named_modules()), lambda: chunk.call(index, block, self._hidden.clone(), note_heads)
        )
        self.calls = [call for starts, call in self.timeline if starts]
        self.units = {unit_path(call): call for call in self.calls if isinstance(call.module, MockLinear)}
        if len(self.units) != sum(isinstance(call.module, MockLinear) for call in self.calls):
            raise NotImplementedError("a block calls one linear more than once")
        self.output = self.calls[0].outputs[0].copy
        # The units whose output reaches the block's without passing another, and those that steer a router.
        self.writers: set[str] = set()
        self.routers: set[str] = set()
        self._disturb_each_unit()
        self.sublayers = self._sublayers(is_divisible)

    def _disturb_each_unit(self) -> None:
        experts = [call.module for call in self.units.values() if isinstance(call.module, MockExperts)]
        routing: list[Tensor] = []

        def run(disturbed: str | None) -> tuple[Tensor, list[Tensor]]:
            routing.clear()
            for path, call in self.units.items():
                output = call.outputs[0].copy
                vars(call.module)["fixed"] = 0.5 - output.flip(-1) if path == disturbed else output
            return self._chunk.call(self._index, self._block, self._hidden.clone()), list(routing)

        with ExitStack() as hooks:
            for module in experts:
                hooks.enter_context(module.register_forward_pre_hook(lambda module, args: routing.extend(args)))
            output, choices = run(None)
            for path, call in self.units.items():
                other_output, other_choices = run(path)
                # Each call of experts has their input, the router's choices and its weights.
                same = list(map(torch.equal, choices, other_choices))
                if all(same[::3]) and not all(same):
                    self.routers.add(path)
                elif not torch.equal(output, other_output) or call.module in experts:
                    self.writers.add(path)
        for call in self.units.values():
            vars(call.module)["fixed"] = None

    def _child(self, call: ModuleCall) -> Child:
        is_mixer = any(is_within(path, call.path) and path not in self.routers for path in self.units)
        is_flat = 0 in call.outputs and call.outputs[0].tensor.ndim < self._hidden.ndim
        return Child(call.path, is_mixer, is_flat, len(call.result) - 1 if isinstance(call.result, tuple) else None)

    def _part(self, calls: list[ModuleCall], start: int, stop: int) -> Sublayer:
        """A module that is called again later, such as a dropout, cannot be muted."""
        later, paths = {call.path for call in calls[start:]}, [call.path for call in calls[start:stop]]
        first = self.calls[0].input
        return Sublayer(
            earlier=tuple(dict.fromkeys(self._child(call) for call in calls[:start] if call.path not in later)),
            children=tuple(map(self._child, calls[start:stop])),
            following=calls[stop].path if stop < len(calls) else None,
            units=tuple(unit for unit in self.units if any(is_within(unit, path) for path in paths)),
            attends=any(is_within(attention, path) for attention in self.heads for path in paths),
            overwrites_input=first is None or first.tensor._version != first.version,
        )

    def _sublayers(self, is_divisible: bool) -> list[Sublayer]:
        calls = [call for call in self.calls if call.depth == 1]
        if not is_divisible:
            return [self._part(calls, 0, len(calls))]
        states = {0: self._hidden}
        for turn, call in enumerate(calls):
            before, rest = self._part(calls, max(states), turn), self._part(calls, turn, len(calls))
            is_first_call = call.path not in {earlier.path for earlier in calls[:turn]}
            has_both = all(self.writers.intersection(part.units) for part in (before, rest))
            if is_first_call and has_both and call.input and call.input.tensor.numel() == self._hidden.numel():
                state = call.input.copy.reshape(self._hidden.shape)
                if self._gives(SublayerRun(rest, self._block, self._index), state, self.output):
                    states[turn] = state
        states[len(calls)] = self.output
        return [
            self._with_out_proj(self._part(calls, start, stop), states[start], states[stop])
            for start, stop in pairwise(states)
        ]

    def _gives(self, run: Callable[[Chunk, Tensor], Tensor], hidden: Tensor, wanted: Tensor) -> bool:
        given = hidden.clone()
        with suppress(Exception):  # A block may need more of a muted module than zeros, and fail in any way.
            return is_close(run(self._chunk, given), wanted) and torch.equal(given, hidden)
        return False

    def _with_out_proj(self, sublayer: Sublayer, before: Tensor, after: Tensor) -> Sublayer:
        linears = [path for path in sublayer.units if not isinstance(self.units[path].module, MockExperts)]
        if not linears or len(linears) < len(sublayer.units) or not any(child.is_mixer for child in sublayer.children):
            return sublayer
        written = self.units[linears[-1]].outputs[0].copy
        finish = partial(SublayerRun(sublayer, self._block, self._index).finish, written=written)
        is_only_mixer = sum(child.is_mixer for child in sublayer.children) == 1
        if not (is_only_mixer and self._gives(finish, before, after)):
            return sublayer
        added, written = (after - before).double().flatten(), written.double().flatten()
        factor = float(f"{float(added @ written / (written @ written)):.5g}")
        # A factor that is a stored number would be another with the real weights.
        is_stored = any(tensor.numel() == 1 for tensor in self._block.state_dict().values())
        is_constant = is_close(added, factor * written) and not is_stored and not stored_tensors_of(self._block)
        return replace(sublayer, out_proj=linears[-1], residual_factor=factor if is_constant else None)

    def replays(self, block: nn.Module, index: int, chunk: Chunk, wanted: Tensor) -> bool:
        """Say whether the sublayers, one after another, also make up another block of this kind."""
        hidden = chunk.hidden
        with suppress(Exception):
            for sublayer in self.sublayers:
                hidden = SublayerRun(sublayer, block, index)(chunk, hidden)
            return is_close(hidden, wanted)
        return False


def is_norm(call: ModuleCall) -> bool:
    return "norm" in type(call.module).__name__.lower() and bool(call.input) and 0 in call.outputs and call.depth > 0


def norm_offset(call: ModuleCall) -> float:
    """Return 1 for a norm that multiplies by one plus its weight, and 0 for one that multiplies by the weight."""
    weights, weight = call.module._parameters, call.module._parameters["weight"]
    assert weight is not None and call.input
    vars(call.module)["_parameters"] = weights | {"weight": torch.zeros_like(weight)}
    # A bias gives the same for both.
    outputs = [call.module.forward(call.input.copy * sign, *call.arguments[1:]) for sign in (1, -1)]
    vars(call.module)["_parameters"] = weights
    return float(not torch.equal(*outputs))


class SharedEntries:
    """Finds what blocks leave for later ones in a shared mapping. Call `follow` after each block has run."""

    def __init__(self, recorded: Chunk) -> None:
        # What the model itself has put there is no block's entry.
        self._given = {key for call in recorded.calls.values() for mapping in call.mappings() for key in mapping}
        self._writers: dict[Hashable, int] = {}
        self.last_readers: dict[Hashable, int] = {}
        # For each token, the values in the entries that are read later.
        self.features = 0

    @property
    def dependent_blocks(self) -> set[int]:
        return {index for key, last in self.last_readers.items() for index in range(self._writers[key] + 1, last + 1)}

    def follow(self, chunk: Chunk, index: int, block: nn.Module, output: Tensor) -> None:
        for mapping in chunk.calls[index].mappings():
            for key in [key for key in mapping if key not in self._given]:
                if key not in self._writers:
                    self._writers[key], self.last_readers[key] = index, -1
                elif _needs(chunk, index, block, output, mapping, key):
                    if self.last_readers[key] < 0:
                        sizes = (leaf.numel() for leaf in tree_leaves(mapping[key]) if isinstance(leaf, Tensor))
                        self.features += sum(sizes) // chunk.tokens.numel()
                    self.last_readers[key] = index


def _needs(
    chunk: Chunk, index: int, block: nn.Module, output: Tensor, mapping: MutableMapping[Hashable, Any], key: Hashable
) -> bool:
    """Say whether the block fails, or gives another output, without this entry."""
    entry = mapping.pop(key)
    try:
        return not torch.equal(chunk.call(index, block, chunk.hidden.clone()), output)
    except KeyError:
        return True
    finally:
        mapping[key] = entry
