"""compressed-tensors: which modules its config targets, and its layout of integer codes in words."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from quantgate.checkpoint.formats.byte_codes import ByteCodec
from quantgate.checkpoint.formats.codec import (
    INDICES,
    WORDS,
    Names,
    TensorSpec,
    Writer,
    any_module_within,
    from_stream,
    matches,
    setting,
    unpack_stream,
    unsupported,
)
from quantgate.checkpoint.formats.compressed_args import MIXED, describe_scheme, layout_of, read_kv_cache, read_scheme
from quantgate.checkpoint.packed import PackedWeight, consecutive_groups
from quantgate.checkpoint.scheme import NVFP4, Scheme
from quantgate.core.errors import DamagedCheckpoint
from quantgate.kernels import ops


def _names(targets: list[Any], module: str) -> bool:
    return any(
        matches(target[3:], module) if target.startswith("re:") else target == module for target in map(str, targets)
    )


def groups_of(config: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    by_name = setting(config, "config_groups", dict, {} if config.get("kv_cache_scheme") else None)
    groups = [setting(by_name, name, dict) for name in by_name]
    for group in (group for group in groups if group.get("input_activations") and not group.get("weights")):
        raise unsupported(f"Quantizing the activations alone of {group.get('targets')!r:.80}")
    return groups


def _group_of(config: Mapping[str, Any], module: str, kind: str | None = "Linear") -> Mapping[str, Any] | None:
    """A group that names the module beats one that names its class."""
    if _names(setting(config, "ignore", list, []), module):
        return None
    groups = groups_of(config)
    named = [group for group in groups if _names(setting(group, "targets", list), module)]
    return next(iter(named or [group for group in groups if kind in group["targets"]]), None)


def is_targeted(config: Mapping[str, Any], module: str, kind: str | None) -> bool:
    """By its name, or by the name of its class."""
    return _group_of(config, module, kind) is not None


class CompressedTensors(ByteCodec, Writer):
    def names(self, scheme: Scheme) -> Names:
        if scheme.number == NVFP4:
            input_scale = "input_global_scale" if scheme.activations else None
            return Names("weight_packed", "weight_scale", "weight_global_scale", input_scale, globals_divide=True)
        codes = "weight_packed" if scheme.in_words or scheme.bits == 4 else "weight"
        return Names(codes, "weight_scale", input_scale="input_scale" if scheme.has_input_scale else None)

    def describe(
        self, scheme: Scheme, exceptions: Mapping[str, Scheme | None], untouched: Mapping[str, str]
    ) -> dict[str, Any]:
        targets = {scheme: ["Linear"]}
        for module, exception in exceptions.items():
            if exception:
                targets.setdefault(exception, []).append(module)
        is_mixed = len(set(map(layout_of, targets))) > 1
        return {
            "quant_method": "compressed-tensors",
            "format": MIXED if is_mixed else layout_of(scheme),
            "quantization_status": "compressed",
            "config_groups": {
                f"group_{number}": {"targets": names, **describe_scheme(group_scheme)}
                | ({"format": layout_of(group_scheme)} if is_mixed or not group_scheme.in_words else {})
                for number, (group_scheme, names) in enumerate(targets.items())
            },
            "ignore": [
                *dict.fromkeys(["lm_head", *(module for module, exception in exceptions.items() if not exception)]),
                *(f"re:{any_module_within(part)}" for part in untouched.values()),
            ],
        }

    def scheme_of(self, config: Mapping[str, Any], module: str, packed: bool) -> Scheme | None:
        for key in ("transform_config", "sparsity_config"):
            if (stated := config.get(key)) and not (isinstance(stated, dict) and stated.get("format") == "dense"):
                raise unsupported(f"compressed-tensors' {key}")
        group = _group_of(config, module)
        return read_scheme(group, config.get("format")) if group else None

    def embedding_scheme(self, config: Mapping[str, Any], module: str) -> Scheme | None:
        scheme = read_scheme(group, config.get("format")) if (group := _group_of(config, module, "Embedding")) else None
        if scheme and not scheme.in_words:
            raise unsupported(f"An embedding in {scheme.name}")
        return scheme

    def kv_cache(self, config: Mapping[str, Any]) -> str | None:
        return read_kv_cache(config)

    def specs(self, scheme: Scheme, inputs: int, outputs: int) -> dict[str, TensorSpec]:
        if not scheme.in_words:
            return super().specs(scheme, inputs, outputs)
        groups = scheme.group_count(inputs)
        specs = {
            "weight_packed": TensorSpec((outputs, scheme.word_count(inputs)), WORDS),
            "weight_scale": TensorSpec((outputs, groups)),
            "weight_shape": TensorSpec((2,), INDICES),
        }
        if not scheme.sym:
            specs["weight_zero_point"] = TensorSpec((scheme.word_count(outputs), groups), WORDS)
        if scheme.act_order:
            specs["weight_g_idx"] = TensorSpec((inputs,), INDICES)
        return specs

    def encode(self, weight: PackedWeight, scheme: Scheme, dtype: torch.dtype) -> dict[str, Tensor]:
        if not scheme.in_words:
            return super().encode(weight, scheme, dtype)
        tensors = {
            "weight_packed": weight.words.T,
            "weight_scale": weight.scales.T.to(dtype),
            "weight_shape": torch.tensor(weight.shape[::-1]),
        }
        if not scheme.sym:
            tensors["weight_zero_point"] = ops.pack(weight.zeros.T, scheme.bits)
        if scheme.act_order:
            tensors["weight_g_idx"] = weight.groups.clone()
        return tensors

    def decode(self, tensors: Mapping[str, Tensor], scheme: Scheme, inputs: int, outputs: int) -> PackedWeight:
        if not scheme.in_words:
            return super().decode(tensors, scheme, inputs, outputs)
        if (stated := tensors["weight_shape"].tolist()) != [outputs, inputs]:
            raise DamagedCheckpoint(f"its weight_shape is {stated}, but the config implies {[outputs, inputs]}")
        scales = tensors["weight_scale"].T
        if scheme.sym:
            zeros = torch.full_like(scales, scheme.middle_code, dtype=torch.uint8)
        else:
            zeros = unpack_stream(tensors["weight_zero_point"], scheme.bits, outputs).T
        in_order = consecutive_groups(inputs, scheme.group_length(inputs), scales.device)
        groups = tensors.get("weight_g_idx", in_order)
        return from_stream(tensors["weight_packed"].T, scales, zeros, groups, scheme.bits)
