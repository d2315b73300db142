"""Faults of FP8, NVFP4, W8A8 and FP8 KV caches, planted as those of `faults.py` are."""

from functools import partial

import torch

from testing.editing import edit_tensors, write_fp8
from testing.faults import FP16_MAX, move_across_mlp, pad_to_even_heads, power_of_two_above
from testing.planting import Healthy, listed_in

FLOAT_FAULTS = []
float_fault = partial(listed_in, FLOAT_FAULTS, format=None)
FIRST_MLP, FIRST_ATTENTION = "model.layers.0.mlp", "model.layers.0.self_attn"


def _quantize(bench, *overrides):
    """Each fault needs only one way of running it."""
    bench.overrides = ["validate.hardware=b200"]
    return bench.quantize("calibration.samples=8", "calibration.length=64", *overrides)


def _static_fp8(bench):
    dense = Healthy(bench.dense)
    write_fp8(bench.dense, "tensor", {name: 4 * dense.peak(name, 0) for name in dense.activations})
    bench.checkpoint, bench.overrides = bench.dense, ["validate.hardware=h100"]
    return bench.dense


# Saturation


@float_fault("saturation", "are clipped")
def input_scale_from_too_quiet_data(bench):
    with edit_tensors(_static_fp8(bench)) as tensors:
        for reader in ("gate_proj", "up_proj"):
            tensors[f"{FIRST_MLP}.{reader}.input_scale"] /= 256
    return f"{FIRST_MLP}.gate_proj"


@float_fault("saturation", "flushed to zero")
def reciprocal_input_scale(bench):
    with edit_tensors(_quantize(bench, "scheme=NVFP4")) as tensors:
        for reader in ("gate_proj", "up_proj"):
            tensors[f"{FIRST_MLP}.{reader}.input_global_scale"].reciprocal_()
    return f"{FIRST_MLP}.gate_proj"


@float_fault("saturation", "cached keys")
def kv_scales_that_clip(bench):
    with edit_tensors(_quantize(bench, "kv_cache=fp8", "bits=8")) as tensors:
        for name in [name for name in tensors if name.endswith("k_scale")]:
            tensors[name] /= 128
    return FIRST_ATTENTION


@float_fault("saturation", "flushed to zero")
def outlier_that_flushes_int8(bench):
    """The function stays the same, but one input is so large that all others round to zero beside it."""
    with edit_tensors(bench.dense) as tensors:
        channel = bench.healthy.activations[f"{FIRST_MLP}.gate_proj"][0].abs().median(0).values.argmax()
        tensors["model.layers.0.post_attention_layernorm.weight"][channel] *= 2048
        for reader in ("gate_proj", "up_proj"):
            tensors[f"{FIRST_MLP}.{reader}.weight"][:, channel] /= 2048
    _quantize(bench, "scheme=W8A8")
    bench.overrides = []
    return f"{FIRST_MLP}.gate_proj"


@float_fault("overflow", "SiLU·up", repairable=True)
def overflow_that_a_static_scale_hides(bench):
    """Quantizing makes 448 of infinity, so no NaN comes out."""
    down = bench.healthy.hottest_mlp
    move_across_mlp(bench, down, power_of_two_above(1.2 * FP16_MAX / bench.healthy.peak(down, 0)))
    _static_fp8(bench)
    return down


# Scales


def _edit_nvfp4(bench, change):
    module = f"{bench.healthy.middle}.self_attn.k_proj"
    with edit_tensors(_quantize(bench, "scheme=NVFP4A16")) as tensors:
        change(tensors, f"{module}.weight_scale", f"{module}.weight_global_scale")
    return module


def _shrink_both(factor, tensors, scales, global_scale):
    tensors[scales] = (tensors[scales].float() / factor).to(torch.float8_e4m3fn)
    tensors[global_scale] /= factor


@float_fault("fused", "differ by a factor of 4", fails_in=lambda cell: False, repairable=True)
def fused_global_scales_that_differ(bench):
    return _edit_nvfp4(bench, partial(_shrink_both, 4))


@float_fault("scales", "Marlin zeroes")
def group_scales_that_marlin_zeroes(bench):
    module = f"{bench.healthy.middle}.mlp.down_proj"
    with edit_tensors(_quantize(bench, "scheme=NVFP4A16")) as tensors:
        usual = float(tensors[f"{module}.weight_scale"].float().median())
        _shrink_both(power_of_two_above(64 * usual), tensors, f"{module}.weight_scale", f"{module}.weight_global_scale")
    return module


@float_fault("labels", "reciprocal")
def reciprocal_global_scale(bench):
    return _edit_nvfp4(bench, lambda tensors, scales, global_scale: tensors[global_scale].reciprocal_())


def _edit_fp8(bench, suffix, change):
    module = f"{bench.healthy.middle}.mlp.up_proj"
    with edit_tensors(_static_fp8(bench)) as tensors:
        change(tensors[f"{module}.{suffix}"])
    return module


@float_fault("scales", "has not loaded")
def unloaded_weight_scale(bench):
    return _edit_fp8(bench, "weight_scale", lambda scale: scale.fill_(torch.finfo(torch.float32).min))


@float_fault("scales", "placeholder")
def placeholder_weight_scale(bench):
    return _edit_fp8(bench, "weight_scale", lambda scale: scale.fill_(1))


@float_fault("files", "must be positive")
def input_scale_of_zero(bench):
    return _edit_fp8(bench, "input_scale", torch.zero_)


# Codes and shapes


@float_fault("files", "NaN")
def fp8_cast_without_a_clamp(bench):
    return _edit_fp8(bench, "weight", lambda weight: weight.view(torch.uint8)[3, 5].fill_(0x7F))


@float_fault("weights", "is off by", needs_source=True)
def fp4_codes_in_the_other_order(bench):
    module = f"{bench.healthy.middle}.mlp.down_proj"
    with edit_tensors(_quantize(bench, "scheme=NVFP4A16")) as tensors:
        pairs = tensors[f"{module}.weight_packed"]
        tensors[f"{module}.weight_packed"] = pairs << 4 | pairs >> 4
    return module


@float_fault("engine", "ends inside a block", tp=(2,), fails_in=lambda cell: False, repairable=True)
def blocks_that_straddle_ranks(bench):
    pad_to_even_heads(bench, extra_width=128)
    write_fp8(bench.dense, "block")
    bench.checkpoint, bench.overrides = bench.dense, ["validate.hardware=h100"]
