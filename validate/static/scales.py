"""Checks the scales of FP8, FP4 and W8A8 modules, those of activations and the KV cache, and any that are subnormal."""

from collections.abc import Iterator

import torch

from quantgate.checkpoint.packed import PackedWeight
from quantgate.checkpoint.scheme import NVFP4, Scheme
from quantgate.checkpoint.tensors import module_of
from quantgate.engines.serving import NATIVE_ON, SERVERS
from quantgate.kernels.minifloats import E4M3
from quantgate.model.run.quantizers import LARGEST_INT8, fused_global_scales, static_scale_names
from quantgate.model.storage.stored import StoredModel
from quantgate.report.schema import Finding
from quantgate.validate import limits
from quantgate.validate.settings import GateSettings
from quantgate.validate.static.files import DAMAGE, MISLABEL

SCALES = "scales"
# Engines fill a scale with fp32's most negative number until it is loaded.
UNLOADED_BELOW = -1e30
AGAIN = "Make the checkpoint again, and check that calibration ran."


def audit_scales(model: StoredModel, settings: GateSettings, device: torch.device) -> Iterator[Finding]:
    in_bytes = {module: scheme for module, scheme in model.schemes.items() if not scheme.is_packed_int}
    suffixes = {module: model.codec.names(scheme).global_scale for module, scheme in in_bytes.items()}
    globals_ = dict.fromkeys(
        f"{model.locations[module].module}.{suffix}" for module, suffix in suffixes.items() if suffix
    )
    if unusable := [finding for name in (*globals_, *static_scale_names(model)) for finding in _positive(model, name)]:
        yield from unusable
        return
    yield from _placeholders(model)
    is_served = not set(SERVERS).isdisjoint(settings.engines)
    for module, scheme in in_bytes.items():
        weight = model.weight(module, device)
        assert isinstance(weight, PackedWeight)
        yield from _weight(module, weight, scheme)
        is_native = set(settings.cards) <= set(NATIVE_ON[NVFP4]) and scheme.activations
        if scheme.number == NVFP4 and is_served and not is_native:
            yield from _zeroed_by_marlin(module, weight)
    yield from _fused(model, is_served)
    if settings.flushes_subnormals:
        yield from _subnormal_scales(model)


def _positive(model: StoredModel, name: str) -> Iterator[Finding]:
    if not (least := float(model.tensors.load(name).float().min())) > 0:
        cause = ", which an engine puts in a scale that it has not loaded" * (least < UNLOADED_BELOW)
        message = f"{name} is {least:g}{cause}. It must be positive."
        yield Finding(check=DAMAGE, message=message, advice=AGAIN, module=module_of(name))
    elif torch.tensor(least).reciprocal().isinf():
        yield Finding(
            check=DAMAGE,
            message=f"{name} is {least:g}. Kernels multiply by its reciprocal, which is infinite, and give NaN.",
            advice="Calibration saw only zeros there. Give it the scale of a module beside it.",
            module=module_of(name),
        )


def _placeholders(model: StoredModel) -> Iterator[Finding]:
    """Warn of scales that are 1.

    Whether they do harm is for the saturation check, and ModelOpt sets some on purpose.
    """
    names = (name for name in static_scale_names(model) if model.codec.cache_names.required or "input" in name)
    if ones := [name for name in names if (model.tensors.load(name) == 1).all()]:
        message = f"{ones[0]} is 1, as a scale is before calibration. {len(ones):,} are so in all."
        yield Finding(check=SCALES, severity="warn", message=message, advice=AGAIN, module=module_of(ones[0]))


def _weight(module: str, weight: PackedWeight, scheme: Scheme) -> Iterator[Finding]:
    least, most = (float(extreme) for extreme in weight.scales.float().aminmax())
    if least < (0 if scheme.floats else UNLOADED_BELOW):
        cause = "as an engine puts in one that it has not loaded" if least < UNLOADED_BELOW else "which kernels misread"
        yield Finding(check=SCALES, message=f"{module} has a scale of {least:g}, {cause}.", advice=AGAIN, module=module)
        return
    peak, largest_code = (
        float(weight.dequantize().abs_().max()),
        scheme.floats.largest if scheme.floats else LARGEST_INT8,
    )
    if not peak <= limits.FP16_MAX:
        yield Finding(
            check=MISLABEL,
            message=f"By its scales, {module} has weights of {peak:.3g}, as if a scale were stored as its reciprocal.",
            advice="NVFP4's global scale divides in compressed-tensors, and multiplies in ModelOpt's exports. Every "
            "other scale of a weight multiplies, weight_scale_inv too.",
            module=module,
        )
    elif (least == most == 1 and peak >= largest_code) or peak == largest_code * E4M3.largest:
        message = f"{module} has a scale of 1, as a placeholder is, so its weights reach {peak:,.0f}."
        yield Finding(check=SCALES, message=message, advice=AGAIN, module=module)


def _zeroed_by_marlin(module: str, weight: PackedWeight) -> Iterator[Finding]:
    is_small = (weight.scales < 2.0**E4M3.min_exponent) & (weight.scales > 0)
    if is_small.any():
        dense = weight.dequantize()
        share = float((dense * is_small[weight.groups]).norm() / dense.norm())
        if share > limits.ZEROED_SHARE / 10:
            yield Finding(
                check=SCALES,
                severity="reject" if share > limits.ZEROED_SHARE else "warn",
                message=f"Marlin zeroes the groups whose scale is below 1/64: {share:.0%} of {module}.",
                advice="Quantize again, so that the global scale brings the groups' scales near 448.",
                module=module,
                emulated=True,
            )


def _subnormal_scales(model: StoredModel) -> Iterator[Finding]:
    """Warn of weights that were rescaled for other hardware. `rocm` also stands for cards that keep subnormals."""
    for module, scheme in (item for item in model.schemes.items() if item[1].is_packed_int):
        scales = model.tensors.load(f"{model.locations[module].module}.{model.codec.names(scheme).scales}").float()
        if scales[scales.abs() < limits.FP16_LEAST_NORMAL].norm() > limits.ZEROED_SHARE * scales.norm():
            yield Finding(
                check=SCALES,
                severity="warn",
                message=f"In fp16, {module} relies on subnormal numbers, which the matrix units of AMD's MI200 take "
                "as zero.",
                advice="On such a card, serve it in bf16.",
                module=module,
                dtype="fp16",
            )
            return


def _fused(model: StoredModel, is_served: bool) -> Iterator[Finding]:
    for scales in fused_global_scales(model):
        if (ratio := max(scales.values()) / min(scales.values())) > limits.FUSED_SCALE_RATIO:
            least, most = (pick(scales, key=scales.__getitem__) for pick in (min, max))
            yield Finding(
                check="fused",
                severity="reject" if is_served else "warn",
                message=f"The global scales of {least} and {most} differ by a factor of {ratio:.3g}. Servers fuse the "
                "two and keep one scale, so the other's weights are off by that factor.",
                advice="Quantize again with one global scale for all that are fused.",
                module=least,
            )
