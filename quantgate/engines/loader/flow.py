"""Follows a checkpoint's tensors into a model's parameters. All are on the meta device, so no value is read."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from safetensors.torch import _TYPES
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# A view's offset, shape and strides.
Part = tuple[int, tuple[int, ...], tuple[int, ...]]


@dataclass
class Traffic:
    """What has happened to one storage. The parts that were copied out of it and into it have their sizes in bytes."""

    sources: set[str] = field(default_factory=set)
    read: dict[Part, int] = field(default_factory=dict)
    written: dict[Part, int] = field(default_factory=dict)


def traffic_of(tensor: Tensor) -> Traffic:
    return vars(tensor.untyped_storage()).setdefault("traffic", Traffic())


def _note(parts: dict[Part, int], view: Tensor) -> None:
    parts[int(view.storage_offset()), tuple(view.shape), view.stride()] = view.nbytes


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


class Flow(TorchDispatchMode):
    """While it is entered, each operation passes the names of the checkpoint's tensors on to its results."""

    def __init__(self) -> None:
        super().__init__()
        self.offered: dict[str, Tensor] = {}
        # Whether the loader has compared values, such as two scales that must not differ, and been told no.
        self.has_guessed = False

    @contextmanager
    def safe_open(self, path: str, **_: Any) -> Iterator[SimpleNamespace]:
        """Stand in for safetensors' function of this name, and read only the header."""
        with Path(path).open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        header.pop("__metadata__", None)

        def get_tensor(name: str) -> Tensor:
            tensor = torch.empty(header[name]["shape"], dtype=_TYPES[header[name]["dtype"]], device="meta")
            traffic_of(tensor).sources.add(name)
            self.offered[name] = tensor
            return tensor

        yield SimpleNamespace(keys=lambda: sorted(header), get_tensor=get_tensor)

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.ops.aten._local_scalar_dense.default and args[0].is_meta and args[0].dtype == torch.bool:
            self.has_guessed = True
            return False
        result = function(*args, **kwargs or {})
        if function is torch.ops.aten.copy_.default and isinstance(args[1], Tensor):
            _note(traffic_of(args[1]).read, args[1])
        if not function.is_view:
            writes = function._schema.is_mutable
            sources = {name for argument in _tensors(args[writes:]) for name in traffic_of(argument).sources}
            for tensor in _tensors(result):
                traffic_of(tensor).sources |= sources
                if writes:
                    _note(traffic_of(tensor).written, tensor)
        return result
