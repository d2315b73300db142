"""The pack-quantized layout of compressed-tensors."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from quantgate.checkpoint.formats.codec import (
    INDICES,
    WORDS,
    Codec,
    TensorSpec,
    any_module_within,
    checked,
    from_stream,
    matches,
    setting,
    unpack_stream,
)
from quantgate.checkpoint.packed import PackedWeight, consecutive_groups
from quantgate.checkpoint.scheme import PER_CHANNEL, Scheme
from quantgate.core.errors import BadInput, DamagedCheckpoint
from quantgate.kernels import ops


def _names(targets: list[Any], module: str) -> bool:
    return any(
        matches(target[3:], module) if target.startswith("re:") else target == module for target in map(str, targets)
    )


def _group_of(config: Mapping[str, Any], module: str, kind: str | None = "Linear") -> Mapping[str, Any] | None:
    """A group that names the module beats one that names its class."""
    if _names(setting(config, "ignore", list, []), module):
        return None
    by_name = setting(config, "config_groups", dict)
    groups = [setting(by_name, name, dict) for name in by_name]
    named = [group for group in groups if _names(setting(group, "targets", list), module)]
    return next(iter(named or [group for group in groups if kind in group["targets"]]), None)


def is_targeted(config: Mapping[str, Any], module: str, kind: str | None) -> bool:
    """By its name, or by the name of its class."""
    return _group_of(config, module, kind) is not None


def _weights(scheme: Scheme) -> dict[str, Any]:
    per_channel = scheme.group_size == PER_CHANNEL
    return {
        "num_bits": scheme.bits,
        "type": "int",
        "symmetric": scheme.sym,
        "strategy": "channel" if per_channel else "group",
        "group_size": None if per_channel else scheme.group_size,
        "actorder": "group" if scheme.act_order else None,
    }


class CompressedTensors(Codec):
    codes_name = "weight_packed"
    scales_name = "weight_scale"
    scales_by_output = True

    def describe(
        self, scheme: Scheme, exceptions: Mapping[str, Scheme | None], untouched: Mapping[str, str]
    ) -> dict[str, Any]:
        targets = {scheme: ["Linear"]}
        for module, exception in exceptions.items():
            if exception:
                targets.setdefault(exception, []).append(module)
        return {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "quantization_status": "compressed",
            "config_groups": {
                f"group_{number}": {"targets": names, "weights": _weights(group_scheme)}
                for number, (group_scheme, names) in enumerate(targets.items())
            },
            "ignore": [
                *dict.fromkeys(["lm_head", *(module for module, exception in exceptions.items() if not exception)]),
                *(f"re:{any_module_within(part)}" for part in untouched.values()),
            ],
        }

    def scheme_of(self, config: Mapping[str, Any], module: str, packed: bool) -> Scheme | None:
        group = _group_of(config, module)
        if group is None:
            return None
        weights = setting(group, "weights", dict)
        strategy = weights.get("strategy") or ("group" if weights.get("group_size") else None)
        if (
            (group.get("format") or config.get("format")) != "pack-quantized"
            or weights.get("type", "int") != "int"
            or strategy not in ("group", "channel")
            or any(group.get(key) for key in ("input_activations", "output_activations"))
            or any(config.get(key) for key in ("kv_cache_scheme", "transform_config"))
        ):
            raise BadInput(
                "Of compressed-tensors, only pack-quantized integer weights are supported, by group or "
                "channel, without transforms and without quantized activations or KV cache."
            )
        return checked(
            Scheme(
                format="compressed-tensors",
                bits=setting(weights, "num_bits", int),
                group_size=PER_CHANNEL if strategy == "channel" else setting(weights, "group_size", int),
                sym=setting(weights, "symmetric", bool, True),
                act_order=weights.get("actorder") in ("group", "dynamic", True),
            )
        )

    def specs(self, scheme: Scheme, inputs: int, outputs: int) -> dict[str, TensorSpec]:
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
