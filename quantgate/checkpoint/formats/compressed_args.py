"""Between our schemes and the quantization arguments in a compressed-tensors config."""

from collections.abc import Mapping
from typing import Any

from quantgate.checkpoint.formats.codec import checked, setting, unsupported
from quantgate.checkpoint.scheme import (
    BLOCK,
    FP8,
    INT,
    KV_PER_HEAD,
    KV_PER_TENSOR,
    MXFP4,
    NVFP4,
    PER_CHANNEL,
    PER_TENSOR,
    PER_TOKEN,
    Activations,
    Scheme,
)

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
    ("float", 4, "tensor_group"): (NVFP4, 16, 1),
    ("float", 4, "group"): (MXFP4, 32, 1),
}
# By type, bits, strategy and `dynamic`.
_ACTIVATIONS = {
    ("int", 8, "token", True): Activations(INT),
    ("int", 8, "tensor", False): Activations(INT, static=True),
    ("float", 8, "token", True): Activations(FP8),
    ("float", 8, "tensor", False): Activations(FP8, static=True),
    ("float", 8, "group", True): Activations(FP8, BLOCK),
    ("float", 4, "tensor_group", "local"): Activations(NVFP4, 16, static=True),
    ("float", 4, "group", True): Activations(MXFP4, 32),
}


def layout_of(scheme: Scheme) -> str:
    if scheme.in_words:
        return "pack-quantized"
    return {INT: "int-quantized", FP8: "float-quantized"}.get(scheme.number, f"{scheme.number}-pack-quantized")


def _kind(arguments: Mapping[str, Any]) -> tuple[str, int, str]:
    by_size = {0: "tensor", -1: "channel"}.get(setting(arguments, "group_size", int, 0), "group")
    number = setting(arguments, "type", str, "int").lower()
    return number, setting(arguments, "num_bits", int), setting(arguments, "strategy", str, by_size).lower()


def _in_words(arguments: Mapping[str, Any]) -> str:
    number, bits, strategy = _kind(arguments)
    size = arguments.get("block_structure") if strategy == "block" else arguments.get("group_size")
    sign = "" if arguments.get("symmetric", True) else "asymmetric "
    return f"{sign}{bits}-bit {number:.20} by {strategy:.20}" + (f" of {size!r:.20}" if size else "")


def _is_plain(arguments: Mapping[str, Any], group_size: int) -> bool:
    """Whether it is symmetric, with the one size of group that its kind has."""
    if _kind(arguments)[2] == "block":
        has_size = arguments.get("block_structure") in ([BLOCK, BLOCK], f"{BLOCK}x{BLOCK}")
    else:
        has_size = group_size == PER_CHANNEL or arguments.get("group_size") == group_size
    return has_size and setting(arguments, "symmetric", bool, True)


def _activations(inputs: Mapping[str, Any]) -> Activations | None:
    dynamic = "local" if inputs.get("dynamic") == "local" else setting(inputs, "dynamic", bool, False)
    found = _ACTIVATIONS.get((*_kind(inputs), dynamic))
    return found if found and _is_plain(inputs, found.group_size) else None


def read_scheme(group: Mapping[str, Any], top_layout: Any) -> Scheme:
    weights, inputs = setting(group, "weights", dict), setting(group, "input_activations", dict, {})
    layout, (number, bits, strategy) = group.get("format") or top_layout, _kind(weights)
    if group.get("output_activations"):
        raise unsupported("In compressed-tensors, quantizing a module's outputs")
    if number == INT and strategy in ("group", "channel") and not inputs and layout in ("pack-quantized", MIXED):
        return checked(
            Scheme(
                format=FORMAT,
                bits=bits,
                group_size=PER_CHANNEL if strategy == "channel" else setting(weights, "group_size", int),
                sym=setting(weights, "symmetric", bool, True),
                act_order=weights.get("actorder") in ("group", "dynamic", True),
            )
        )
    known, activations = _WEIGHTS.get((number, bits, strategy)), _activations(inputs) if inputs else None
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
        if not scheme.in_words and layout in layouts and weights.get("actorder") not in ("group", "dynamic", True):
            return scheme
    raise unsupported(
        f"compressed-tensors' {layout!r:.40} with weights in {_in_words(weights)}"
        + (f" and activations in {_in_words(inputs)}" if inputs else "")
    )


def read_kv_cache(config: Mapping[str, Any]) -> str | None:
    if not (arguments := setting(config, "kv_cache_scheme", dict, {})):
        return None
    number, bits, strategy = _kind(arguments)
    is_static_fp8 = (number, bits) == ("float", 8) and not arguments.get("dynamic") and _is_plain(arguments, PER_TOKEN)
    if not is_static_fp8 or strategy not in (KV_PER_TENSOR, KV_PER_HEAD):
        raise unsupported(f"A {'dynamic ' * bool(arguments.get('dynamic'))}KV cache in {_in_words(arguments)}")
    return strategy


def _arguments(kind: tuple[Any, ...], group_size: int) -> dict[str, Any]:
    number, bits, strategy, dynamic = kind
    arguments = {"num_bits": bits, "type": number, "symmetric": True, "strategy": strategy, "dynamic": dynamic}
    if strategy == "block":
        return arguments | {"block_structure": [BLOCK, BLOCK]}
    arguments |= {"scale_dtype": "torch.float8_e4m3fn"} if strategy == "tensor_group" else {}
    return arguments | ({"group_size": group_size} if group_size > 0 else {})


def describe_scheme(scheme: Scheme) -> dict[str, Any]:
    """A config group, without its targets."""
    if scheme.in_words:
        per_channel = scheme.group_size == PER_CHANNEL
        weights = {
            "num_bits": scheme.bits,
            "type": "int",
            "symmetric": scheme.sym,
            "strategy": "channel" if per_channel else "group",
            "group_size": None if per_channel else scheme.group_size,
            "actorder": "group" if scheme.act_order else None,
        }
        return {"weights": weights}
    ours = (scheme.number, scheme.group_size, scheme.block_outputs)
    group = {"weights": _arguments((*next(key for key in _WEIGHTS if _WEIGHTS[key] == ours), False), ours[1])}
    if inputs := scheme.activations:
        kind = next(key for key in _ACTIVATIONS if _ACTIVATIONS[key] == inputs)
        group["input_activations"] = _arguments(kind, inputs.group_size)
    return group
