"""Follows a checkpoint's tensors into the layers of vLLM's model. All are on the meta device, so none is read."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from safetensors.torch import _TYPES
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# A view's offset, shape and strides.
Part = tuple[int, tuple[int, ...], tuple[int, ...]]


@dataclass
class Traffic:
    """Holds what has happened to one storage.

    The parts that were copied out of it and into it have their sizes in bytes.
    """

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


class LayerWatch:
    """Notes which layers ask a quantization config for a scheme, and how the config's lists are renamed."""

    def __init__(self, quantization: Any) -> None:
        self._quantization, kind = quantization, type(quantization)
        self._renamings: list[dict[str, Any]] = []
        self._asked: dict[nn.Module, str] = {}
        rename, choose = kind.apply_vllm_mapper, kind.get_quant_method

        def renaming(config: Any, mapper: Any) -> None:
            rules = {
                "as_transformers": bool(mapper.orig_to_new_renaming),
                "patterns": {pattern.pattern: new for pattern, new in mapper.orig_to_new_regex.items()},
                "parts": dict(mapper.orig_to_new_substr),
                "starts": dict(mapper.orig_to_new_prefix),
                "ends": dict(mapper.orig_to_new_suffix),
            }
            self._renamings.append({key: rule for key, rule in rules.items() if rule})
            rename(config, mapper)

        def choosing(config: Any, layer: nn.Module, prefix: str) -> Any:
            self._asked.setdefault(layer, prefix)
            return choose(config, layer, prefix)

        kind.apply_vllm_mapper, kind.get_quant_method = renaming, choosing

    def describe(self, model: nn.Module) -> dict[str, Any]:
        """Give the layer that took each tensor of the checkpoint, as the fields of `vllm_types.Layer`."""
        from vllm.model_executor.layers.linear import LinearBase

        tensors: dict[str, dict[str, Any]] = {}
        for path, module in model.named_modules():
            name = self._asked.get(module) or path
            members = self._quantization.packed_modules_mapping.get(name.rpartition(".")[2], ())
            if (split := _split(module)) == "experts":
                members = (module.ckpt_gate_proj_name, module.ckpt_up_proj_name, module.ckpt_down_proj_name)
            layer = {"name": name, "split": split, "packs": module in self._asked, "members": [*filter(None, members)]}
            layer["is_named"] = self._asked.get(module) != ""
            layer["is_linear"] = "Linear" in type(module).__name__ or not isinstance(module, LinearBase)
            sources = (source for own in module.parameters(recurse=False) for source in traffic_of(own).sources)
            tensors = dict.fromkeys(sources, layer) | tensors
        return {"tensors": tensors, "renamings": [*filter(None, self._renamings)]}


def _split(module: Any) -> str | None:
    from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
    from vllm.model_executor.layers.linear import ColumnParallelLinear, RowParallelLinear

    if isinstance(module, RoutedExperts):
        return "experts"
    splits = {RowParallelLinear: "inputs", ColumnParallelLinear: "outputs"}
    return next((split for kind, split in splits.items() if isinstance(module, kind) and module.tp_size > 1), None)
