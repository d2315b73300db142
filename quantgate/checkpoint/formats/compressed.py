"""Reads and writes compressed-tensors: the schemes and targets in its config, and the layout of its tensors."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from quantgate.checkpoint.formats.byte_codes import ByteCodec
from quantgate.checkpoint.formats.codec import (
    INDICES,
    WORDS,
    TensorSpec,
    TensorSuffixes,
    Writer,
    any_module_within,
    checked,
    from_stream,
    matches,
    setting,
    unsupported,
)
from quantgate.checkpoint.packed import PackedWeight, consecutive_groups
from quantgate.checkpoint.scheme import (
    BLOCK,
    FP8,
    INT,
    KV_PER_HEAD,
    KV_PER_TENSOR,
    MXFP4,
    MXFP8,
    NVFP4,
    PER_CHANNEL,
    PER_TENSOR,
    PER_TOKEN,
    ActivationScheme,
    Scheme,
)
from quantgate.core.errors import DamagedCheckpoint
from quantgate.kernels import ops

FORMAT = "compressed-tensors"
MIXED = "mixed-precision"
KV_CACHE_ARGUMENTS = {"num_bits": 8, "type": "float", "symmetric": True, "strategy": KV_PER_TENSOR, "dynamic": False}
# By type, bits and strategy: the number, the inputs in a group if that is fixed, and the outputs that share a scale.
_WEIGHTS = {
    ("int", 8, "channel"): (INT, PER_CHANNEL, 1),
    ("int", 8, "tensor"): (INT, PER_CHANNEL, PER_TENSOR),
    ("float", 8, "channel"): (FP8, PER_CHANNEL, 1),
    ("float", 8, "tensor"): (FP8, PER_CHANNEL, PER_TENSOR),
    ("float", 8, "block"): (FP8, BLOCK, BLOCK),
    ("float", 8, "group"): (MXFP8, 32, 1),
    ("float", 4, "tensor_group"): (NVFP4, 16, 1),
    ("float", 4, "group"): (MXFP4, 32, 1),
}
# By type, bits, strategy and `dynamic`.
_ACTIVATIONS = {
    ("int", 8, "token", True): ActivationScheme(INT),
    ("int", 8, "tensor", False): ActivationScheme(INT, static=True),
    ("float", 8, "token", True): ActivationScheme(FP8),
    ("float", 8, "tensor", False): ActivationScheme(FP8, static=True),
    ("float", 8, "group", True): ActivationScheme(FP8, BLOCK),
    ("float", 4, "tensor_group", "local"): ActivationScheme(NVFP4, 16, static=True),
    ("float", 4, "group", True): ActivationScheme(MXFP4, 32),
}


def layout_of(scheme: Scheme) -> str:
    if scheme.is_packed_int:
        return "pack-quantized"
    in_bytes = {INT: "int-quantized", FP8: "float-quantized", MXFP8: "mxfp8-quantized"}
    return in_bytes.get(scheme.number, f"{scheme.number}-pack-quantized")


def _kind(arguments: Mapping[str, Any]) -> tuple[str, int, str]:
    by_size = {0: "tensor", -1: "channel"}.get(setting(arguments, "group_size", int, 0), "group")
    number = setting(arguments, "type", str, "int").lower()
    return number, setting(arguments, "num_bits", int), setting(arguments, "strategy", str, by_size).lower()


def _described(arguments: Mapping[str, Any]) -> str:
    number, bits, strategy = _kind(arguments)
    size = arguments.get("block_structure") if strategy == "block" else arguments.get("group_size")
    sign = "" if arguments.get("symmetric", True) else "asymmetric "
    return f"{sign}{bits}-bit {number:.20} by {strategy:.20}" + (f" of {size!r:.20}" if size else "")


def _is_plain(arguments: Mapping[str, Any], group_size: int) -> bool:
    """Say whether it is symmetric, with the one size of group that its kind has."""
    if _kind(arguments)[2] == "block":
        has_size = arguments.get("block_structure") in ([BLOCK, BLOCK], f"{BLOCK}x{BLOCK}")
    else:
        has_size = group_size == PER_CHANNEL or arguments.get("group_size") == group_size
    return has_size and setting(arguments, "symmetric", bool, True)


def _has_mx_scales(arguments: Mapping[str, Any]) -> bool:
    return arguments.get("scale_dtype") == "torch.uint8"


def _activations(inputs: Mapping[str, Any]) -> ActivationScheme | None:
    dynamic = "local" if inputs.get("dynamic") == "local" else setting(inputs, "dynamic", bool, False)
    found = _ACTIVATIONS.get((*_kind(inputs), dynamic))
    if found == ActivationScheme(FP8, BLOCK) and _has_mx_scales(inputs):
        found = ActivationScheme(MXFP8, 32)
    return found if found and _is_plain(inputs, found.group_size) else None


def read_scheme(group: Mapping[str, Any], top_layout: Any) -> Scheme:
    weights, inputs = setting(group, "weights", dict), setting(group, "input_activations", dict, {})
    layout, (number, bits, strategy) = group.get("format") or top_layout, _kind(weights)
    if group.get("output_activations"):
        raise unsupported("In compressed-tensors, quantizing a module's outputs")
    activations = _activations(inputs) if inputs else None
    suits_words = not inputs or (bits < 8 and activations in (ActivationScheme(INT), ActivationScheme(FP8)))
    if number == INT and strategy in ("group", "channel") and suits_words and layout in ("pack-quantized", MIXED):
        return checked(
            Scheme(
                format=FORMAT,
                bits=bits,
                group_size=PER_CHANNEL if strategy == "channel" else setting(weights, "group_size", int),
                sym=setting(weights, "symmetric", bool, True),
                act_order=weights.get("actorder") in ("group", "dynamic", True),
                activations=activations,
            )
        )
    known = _WEIGHTS.get((number, bits, strategy))
    known = None if known and known[0] == MXFP8 and not _has_mx_scales(weights) else known
    if known and _is_plain(weights, known[1]) and (not inputs or (activations and activations.number == known[0])):
        scheme = Scheme(
            format=FORMAT,
            bits=bits,
            number=known[0],
            group_size=known[1],
            block_outputs=known[2],
            sym=True,
            activations=activations,
        )
        layouts = (layout_of(scheme), MIXED, *["naive-quantized"] * (bits == 8))
        if not scheme.is_packed_int and layout in layouts and weights.get("actorder") not in ("group", "dynamic", True):
            return scheme
    raise unsupported(
        f"compressed-tensors' {layout!r:.40} with weights in {_described(weights)}"
        + (f" and activations in {_described(inputs)}" if inputs else "")
    )


def read_kv_cache(config: Mapping[str, Any]) -> str | None:
    if not (arguments := setting(config, "kv_cache_scheme", dict, {})):
        return None
    number, bits, strategy = _kind(arguments)
    is_static_fp8 = (number, bits) == ("float", 8) and not arguments.get("dynamic") and _is_plain(arguments, PER_TOKEN)
    if not is_static_fp8 or strategy not in (KV_PER_TENSOR, KV_PER_HEAD):
        raise unsupported(f"A {'dynamic ' * bool(arguments.get('dynamic'))}KV cache in {_described(arguments)}")
    return strategy


def _arguments(kind: tuple[Any, ...], group_size: int) -> dict[str, Any]:
    number, bits, strategy, dynamic = kind
    arguments = {"num_bits": bits, "type": number, "symmetric": True, "strategy": strategy, "dynamic": dynamic}
    if strategy == "block":
        return arguments | {"block_structure": [BLOCK, BLOCK]}
    arguments |= {"scale_dtype": "torch.float8_e4m3fn"} if strategy == "tensor_group" else {}
    return arguments | ({"group_size": group_size} if group_size > 0 else {})


def describe_scheme(scheme: Scheme) -> dict[str, Any]:
    """Return a config group, without its targets."""
    if scheme.is_packed_int:
        per_channel = scheme.group_size == PER_CHANNEL
        weights = {
            "num_bits": scheme.bits,
            "type": "int",
            "symmetric": scheme.sym,
            "strategy": "channel" if per_channel else "group",
            "group_size": None if per_channel else scheme.group_size,
            "actorder": "group" if scheme.act_order else None,
        }
    else:
        ours = (scheme.number, scheme.group_size, scheme.block_outputs)
        weights = _arguments((*next(key for key in _WEIGHTS if _WEIGHTS[key] == ours), False), ours[1])
    group = {"weights": weights}
    if inputs := scheme.activations:
        kind = next(key for key in _ACTIVATIONS if _ACTIVATIONS[key] == inputs)
        group["input_activations"] = _arguments(kind, inputs.group_size)
    return group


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
    """Say whether the config targets a module, by its name or by the name of its class."""
    return _group_of(config, module, kind) is not None


class CompressedTensors(ByteCodec, Writer):
    def names(self, scheme: Scheme) -> TensorSuffixes:
        if scheme.number == NVFP4:
            input_scale = "input_global_scale" if scheme.activations else None
            return TensorSuffixes(
                "weight_packed", "weight_scale", "weight_global_scale", input_scale, globals_divide=True
            )
        codes = "weight_packed" if scheme.is_packed_int or scheme.bits == 4 else "weight"
        return TensorSuffixes(codes, "weight_scale", input_scale="input_scale" if scheme.has_input_scale else None)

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
                | (
                    {"format": layout_of(group_scheme)}
                    if is_mixed or group_scheme.activations or group_scheme.floats
                    else {}
                )
                for number, (group_scheme, names) in enumerate(targets.items())
            },
            "ignore": [
                *(module for module, exception in ({"lm_head": None} | dict(exceptions)).items() if not exception),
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
        if scheme and not scheme.is_packed_int:
            raise unsupported(f"An embedding in {scheme.name}")
        return scheme

    def kv_cache(self, config: Mapping[str, Any]) -> str | None:
        return read_kv_cache(config)

    def specs(self, scheme: Scheme, inputs: int, outputs: int) -> dict[str, TensorSpec]:
        if not scheme.is_packed_int:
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
        if not scheme.is_packed_int:
            return super().encode(weight, scheme, dtype)
        tensors = {
            "weight_packed": weight.stream(scheme.bits).T,
            "weight_scale": weight.scales.T.to(dtype),
            "weight_shape": torch.tensor(weight.shape[::-1]),
        }
        if not scheme.sym:
            tensors["weight_zero_point"] = ops.pack(weight.zeros.T, scheme.bits)
        if scheme.act_order:
            tensors["weight_g_idx"] = weight.groups.clone()
        return tensors

    def decode(self, tensors: Mapping[str, Tensor], scheme: Scheme, inputs: int, outputs: int) -> PackedWeight:
        if not scheme.is_packed_int:
            return super().decode(tensors, scheme, inputs, outputs)
        if (stated := tensors["weight_shape"].tolist()) != [outputs, inputs]:
            raise DamagedCheckpoint(f"its weight_shape is {stated}, but the config implies {[outputs, inputs]}")
        scales = tensors["weight_scale"].T
        if scheme.sym:
            zeros = torch.full_like(scales, scheme.middle_code, dtype=torch.uint8)
        else:
            zeros = ops.unpack(tensors["weight_zero_point"], scheme.bits, outputs).T
        in_order = consecutive_groups(inputs, scheme.group_length(inputs), scales.device)
        groups = tensors.get("weight_g_idx", in_order)
        return from_stream(tensors["weight_packed"].T, scales, zeros, groups, scheme.bits)
