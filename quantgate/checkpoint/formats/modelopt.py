"""The FP8 and NVFP4 exports of NVIDIA's ModelOpt. They are only read."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from quantgate.checkpoint.formats.byte_codes import ByteCodec
from quantgate.checkpoint.formats.codec import CacheNames, Names, setting, unsupported
from quantgate.checkpoint.scheme import KV_PER_TENSOR, NVFP4, Scheme, preset

PRESET_OF_ALGORITHM = {
    "FP8": "FP8",
    "FP8_PER_CHANNEL_PER_TOKEN": "FP8_DYNAMIC",
    "FP8_PB_WO": "FP8_BLOCK",
    "NVFP4": "NVFP4",
    "W4A16_NVFP4": "NVFP4A16",
}


def settings_of(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """hf_quant_config.json has them one level down."""
    return setting(config, "quantization", dict, dict(config))


def exclusions_of(config: Mapping[str, Any]) -> list[str]:
    settings = settings_of(config)
    return [*map(str, setting(settings, "ignore", list, []) + setting(settings, "exclude_modules", list, []))]


def _rounds_no_inputs(config: Mapping[str, Any]) -> bool:
    """Some exports say NVFP4 and mean its weights alone. vLLM tells them by their groups."""
    groups = setting(config, "config_groups", dict, {})
    is_uniform = settings_of(config).get("quant_algo") != "MIXED_PRECISION"
    return (
        is_uniform
        and bool(groups)
        and all(setting(groups, name, dict).get("input_activations") is None for name in groups)
    )


class ModelOpt(ByteCodec):
    cache_names = CacheNames("k_proj.k_scale", "v_proj.v_scale", ("q_proj.q_scale",), required=False)

    def names(self, scheme: Scheme) -> Names:
        global_scale = "weight_scale_2" if scheme.number == NVFP4 else None
        return Names("weight", "weight_scale", global_scale, "input_scale" if scheme.has_input_scale else None)

    def scale_shape(self, scheme: Scheme, rows: int, groups: int) -> tuple[int, ...]:
        if scheme.number == NVFP4:
            return rows, groups
        return (rows, 1, groups, 1) if scheme.block_outputs > 1 else (rows,)

    def idle_names(self, scheme: Scheme) -> tuple[str, ...]:
        return () if scheme.has_input_scale else ("input_scale",)

    def scheme_of(self, config: Mapping[str, Any], module: str, packed: bool) -> Scheme | None:
        settings = settings_of(config)
        if any(pattern in module or fnmatchcase(module, pattern) for pattern in exclusions_of(config)):
            return None
        if settings.get("quant_algo") == "MIXED_PRECISION":
            layers = setting(settings, "quantized_layers", dict)
            # A block's experts are listed under the module that holds them.
            names = (module.rsplit(".", cuts)[0] for cuts in (0, 2))
            settings = setting(layers, next((name for name in names if name in layers), ""), dict, {})
        if settings.get("quant_algo") is None:
            return None
        if (algorithm := setting(settings, "quant_algo", str).upper()) not in PRESET_OF_ALGORITHM:
            raise unsupported(f"ModelOpt's {algorithm!r:.40}")
        is_weight_only = algorithm == "NVFP4" and _rounds_no_inputs(config)
        scheme = preset("NVFP4A16" if is_weight_only else PRESET_OF_ALGORITHM[algorithm], "modelopt")
        if scheme.number == NVFP4 and settings.get("group_size") not in (None, scheme.group_size):
            raise unsupported(f"NVFP4 in groups of {settings['group_size']!r:.40}")
        return scheme

    def kv_cache(self, config: Mapping[str, Any]) -> str | None:
        settings = settings_of(config)
        stated = settings.get("kv_cache_quant_algo") or settings.get("kv_cache_scheme")
        is_fp8 = stated == "FP8" or (
            isinstance(stated, dict) and (stated.get("type"), stated.get("num_bits")) == ("float", 8)
        )
        if stated and not is_fp8:
            raise unsupported(f"The KV cache scheme {stated!r:.80}")
        return KV_PER_TENSOR if stated else None
