"""Reads the tensors of FP8, FP4 and W8A8 modules, which the `fp8` format, ModelOpt and others lay out alike."""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor

from quantgate.checkpoint.formats.codec import (
    FLOATS,
    CacheSuffixes,
    Codec,
    TensorSpec,
    TensorSuffixes,
    setting,
    unsupported,
)
from quantgate.checkpoint.packed import PackedWeight, consecutive_groups
from quantgate.checkpoint.scheme import (
    BLOCK,
    FP8,
    INT,
    KV_PER_TENSOR,
    MXFP4,
    MXFP8,
    NVFP4,
    PER_TENSOR,
    ActivationScheme,
    Scheme,
    preset,
)
from quantgate.checkpoint.tensors import FILE_DTYPES

CODE_DTYPES = {INT: "I8", FP8: "F8_E4M3", NVFP4: "U8", MXFP4: "U8", MXFP8: "F8_E4M3"}
SCALE_DTYPES = {INT: FLOATS, FP8: (*FLOATS, "F8_E8M0"), NVFP4: ("F8_E4M3",), MXFP4: ("U8",), MXFP8: ("U8",)}
SCALAR = TensorSpec((1,), other_shape=(), is_fp32_scale=True)
E4M3_SPELLING = re.compile(r"(torch\.)?((float|fp|f)8_?)?e4m3(fn)?")
PRESET_OF_ALGORITHM = {
    "FP8": "FP8",
    "FP8_PER_CHANNEL_PER_TOKEN": "FP8_DYNAMIC",
    "FP8_PB_WO": "FP8_BLOCK",
    "NVFP4": "NVFP4",
    "W4A16_NVFP4": "NVFP4A16",
}


def power_of_two_scales(exponents: Tensor) -> Tensor:
    """Decode scales that are stored as E8M0 bytes."""
    return exponents.view(torch.float8_e8m0fnu).to(torch.bfloat16)


class ByteCodec(Codec):
    """Codes are [outputs, inputs], with two FP4 codes in a byte and the first in its lowest bits."""

    def specs(self, scheme: Scheme, inputs: int, outputs: int) -> dict[str, TensorSpec]:
        names, rows = self.names(scheme), -(-outputs // scheme.block_length(outputs))
        shape = self.scale_shape(scheme, rows, scheme.group_count(inputs))
        scales = TensorSpec(shape, SCALE_DTYPES[scheme.number], is_fp32_scale=True)
        return {
            names.codes: TensorSpec((outputs, -(-inputs * scheme.bits // 8)), (CODE_DTYPES[scheme.number],)),
            names.scales: SCALAR if scheme.block_outputs == PER_TENSOR else scales,
            **dict.fromkeys(filter(None, (names.global_scale, names.input_scale)), SCALAR),
        }

    def encode(self, weight: PackedWeight, scheme: Scheme, dtype: torch.dtype) -> dict[str, Tensor]:
        names, (inputs, outputs) = self.names(scheme), weight.shape
        codes = weight.words.T.contiguous().view(torch.uint8)[:, : -(-inputs * scheme.bits // 8)] ^ scheme.middle_code
        scales = weight.scales.T[:: scheme.block_length(outputs)]
        tensors = {
            names.codes: codes.view(FILE_DTYPES[CODE_DTYPES[scheme.number]]),
            names.scales: scales.to(torch.float8_e4m3fn if scheme.number == NVFP4 else dtype),
        }
        if names.global_scale and weight.global_scale is not None:
            tensors[names.global_scale] = weight.global_scale.clone()
        return tensors

    def decode(self, tensors: Mapping[str, Tensor], scheme: Scheme, inputs: int, outputs: int) -> PackedWeight:
        names = self.names(scheme)
        codes, scales = tensors[names.codes].view(torch.uint8) ^ scheme.middle_code, tensors[names.scales]
        words = torch.nn.functional.pad(codes, (0, -codes.shape[1] % 4)).view(torch.int32).T.contiguous()
        if scales.itemsize == 1:
            scales = scales.to(torch.bfloat16) if scheme.number == NVFP4 else power_of_two_scales(scales)
        by_block = scales.reshape(-1, scheme.group_count(inputs))
        scales = by_block.repeat_interleave(scheme.block_length(outputs), 0)[:outputs].T.contiguous()
        global_scale = tensors[names.global_scale].float().reshape(1) if names.global_scale else None
        return PackedWeight(
            words,
            scales,
            torch.full_like(scales, scheme.middle_code, dtype=torch.uint8),
            consecutive_groups(inputs, scheme.group_length(inputs), words.device),
            scheme.bits,
            scheme.floats,
            global_scale if global_scale is None or names.globals_divide else 1 / global_scale,
        )


def ignored_layers(config: Mapping[str, Any]) -> list[str]:
    return list(
        map(str, setting(config, "ignored_layers", list, []) or setting(config, "modules_to_not_convert", list, []))
    )


class Fp8(ByteCodec):
    def names(self, scheme: Scheme) -> TensorSuffixes:
        # Despite its name, weight_scale_inv multiplies.
        scales = "weight_scale_inv" if scheme.block_outputs > 1 else "weight_scale"
        return TensorSuffixes("weight", scales, input_scale="input_scale" if scheme.has_input_scale else None)

    def scheme_of(self, config: Mapping[str, Any], module: str, packed: bool) -> Scheme | None:
        activations, block = setting(config, "activation_scheme", str, "dynamic"), config.get("weight_block_size")
        if config.get("kv_cache_scheme"):
            raise unsupported("A KV cache scheme in the fp8 format")
        if not E4M3_SPELLING.fullmatch(str(config.get("fmt") or "e4m3").lower()):
            raise unsupported(f"FP8 in the form {config['fmt']!r:.40}")
        if activations not in (("dynamic",) if block else ("dynamic", "static")) or block not in (None, [BLOCK, BLOCK]):
            raise unsupported(f"FP8 with {activations!r:.40} activations and blocks of {block!r:.40}")
        if not packed or module in ignored_layers(config):
            return None
        if block:
            return preset("FP8_BLOCK", "fp8")
        return preset("FP8", "fp8", activations=ActivationScheme(FP8, static=activations == "static"))


def settings_of(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return ModelOpt's settings, which hf_quant_config.json has one level down."""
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
    cache_names = CacheSuffixes("k_proj.k_scale", "v_proj.v_scale", ("q_proj.q_scale",), required=False)

    def names(self, scheme: Scheme) -> TensorSuffixes:
        global_scale = "weight_scale_2" if scheme.number == NVFP4 else None
        return TensorSuffixes("weight", "weight_scale", global_scale, "input_scale" if scheme.has_input_scale else None)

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
