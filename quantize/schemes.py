"""Each module's scheme, from the recipe's own and its `modules.*` exceptions."""

from collections.abc import Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from quantgate.checkpoint.formats import WRITERS
from quantgate.checkpoint.formats.compressed import KV_CACHE_ARGUMENTS
from quantgate.checkpoint.scheme import PER_CHANNEL, Scheme
from quantgate.core.errors import BadInput, nearest
from quantgate.engines.exclusions import EXPERT_PROJECTIONS
from quantgate.model.structure.layout import LinearShape
from quantgate.model.structure.spec import ModelSpec
from quantgate.quantize.settings import QuantizeSettings


def module_schemes(settings: QuantizeSettings, spec: ModelSpec) -> dict[str, Scheme]:
    """The modules to quantize. A later entry beats an earlier one, and skipping beats all."""
    schemes = {name: settings.main_scheme for name, _ in spec.quantizable_linears()}
    for key in ("bits", "group_size"):
        for pattern, value in settings.modules.entries(key):
            change: dict[str, Any] = {key: value}
            for name in _select(f"modules.{key}", pattern, spec):
                schemes[name] = replace(schemes[name], **change)
    for pattern, scheme in settings.modules.schemes():
        schemes |= dict.fromkeys(_select("modules.scheme", pattern, spec), scheme)
    skipped = {name for pattern in settings.modules.skip for name in _select("modules.skip", pattern, spec)}
    if skipped == schemes.keys():
        raise BadInput("modules.skip leaves nothing to quantize.")
    return {
        name: replace(scheme, act_order=settings.regroups and scheme.is_packed_int and scheme.group_size != PER_CHANNEL)
        for name, scheme in schemes.items()
        if name not in skipped
    }


def _select(key: str, pattern: str, spec: ModelSpec) -> set[str]:
    """The modules that have the pattern's dotted parts in their names, and those that engines fuse with them."""
    wanted = f"*.{pattern.strip().lower()}.*"
    served = {
        name: name.removesuffix(linear.name) + linear.fused if linear.fused else name
        for name, linear in spec.quantizable_linears()
    }
    named = {
        served_name
        for name, served_name in served.items()
        if fnmatchcase(f".{name}.", wanted) or fnmatchcase(f".{served_name}.", wanted)
    }
    chosen = {name for name, served_name in served.items() if served_name in named}
    if not chosen:
        ends = {".".join(name.split(".")[start:]) for name in served for start in (0, 1, -2, -1)}
        raise BadInput(f"{key}: {pattern!r:.80} names no linear in a block. Nearest: {nearest(pattern, sorted(ends))}.")
    return chosen


def _other_names(spec: ModelSpec, name: str, linear: LinearShape, format: str) -> list[str]:
    """Engines look for an exception under the name of the layer that they join a linear into."""
    fused, layer = linear.fused and name.removesuffix(linear.name) + linear.fused, spec.vllm_layer(name)
    if linear.expert is not None and format == "compressed-tensors":
        return [f"{fused}.0.{projection}" for projection in EXPERT_PROJECTIONS]
    return [*filter(None, (fused, layer.name if layer else None))]


def quantization_config(settings: QuantizeSettings, spec: ModelSpec) -> dict[str, Any]:
    described = describe_schemes(settings.main_scheme, module_schemes(settings, spec), spec)
    return described | ({"kv_cache_scheme": dict(KV_CACHE_ARGUMENTS)} if settings.kv_cache else {})


def describe_schemes(main: Scheme, schemes: Mapping[str, Scheme], spec: ModelSpec) -> dict[str, Any]:
    """Return a config that names each exception from the main scheme in every way that an engine looks for it."""
    # Readers of GPTQ tell an unquantized module by its tensors, so only the recipe's own exceptions are named.
    names_all = main.format != "gptq"
    exceptions: dict[str, Scheme | None] = {}
    for name, linear in spec.linears():
        if schemes.get(name) != main and (names_all or not linear.stays_dense):
            stored = spec.spellings(spec.stored_module(name))
            others = _other_names(spec, name, linear, main.format)
            exceptions |= dict.fromkeys([*stored, *others], schemes.get(name))
    if names_all:
        outer = (name for name in spec.outer_linears if name != "lm_head")
        for name in (*spec.raw_linears(), *outer):
            exceptions |= dict.fromkeys(spec.spellings(name))
    return WRITERS[main.format].describe(main, exceptions, spec.untouched_modules())
