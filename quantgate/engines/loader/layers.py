"""Describes the layers of a model that vLLM has loaded, for the table of its model types."""

from typing import Any

from torch import nn

from quantgate.engines.loader.flow import traffic_of


class LayerWatch:
    """Making one starts to note which layers ask a quantization config for a scheme, and how its lists are renamed."""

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
