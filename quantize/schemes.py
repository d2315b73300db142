"""Each module's scheme, from the recipe's own and its `modules.*` exceptions."""

from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from quantgate.checkpoint.formats import CODECS
from quantgate.checkpoint.scheme import PER_CHANNEL, Scheme
from quantgate.core.errors import BadInput, nearest
from quantgate.model.architecture import Architecture
from quantgate.model.places import place_of
from quantgate.quantize.settings import QuantizeSettings


def module_schemes(settings: QuantizeSettings, architecture: Architecture) -> dict[str, Scheme]:
    """The modules to quantize. A later entry beats an earlier one, and skipping beats all."""
    schemes = {name: settings.scheme for name, _ in architecture.linears()}
    for key in ("bits", "group_size"):
        for pattern, value in settings.modules.entries(key):
            change: dict[str, Any] = {key: value}
            for name in _select(f"modules.{key}", pattern, architecture):
                schemes[name] = replace(schemes[name], **change)
    skipped = {name for pattern in settings.modules.skip for name in _select("modules.skip", pattern, architecture)}
    if skipped == schemes.keys():
        raise BadInput("modules.skip leaves nothing to quantize.")
    return {
        name: replace(scheme, act_order=settings.regroups and scheme.group_size != PER_CHANNEL)
        for name, scheme in schemes.items()
        if name not in skipped
    }


def _select(key: str, pattern: str, architecture: Architecture) -> set[str]:
    """The modules that have the pattern's dotted parts in their names, and those that engines fuse with them."""
    wanted = f"*.{pattern.strip().lower()}.*"
    served = {
        name: name.removesuffix(linear.name) + linear.unit.fused if linear.is_fused else name
        for name, linear in architecture.linears()
    }
    named = {own for name, own in served.items() if fnmatchcase(f".{name}.", wanted) or fnmatchcase(f".{own}.", wanted)}
    chosen = {name for name, own in served.items() if own in named}
    if not chosen:
        ends = {".".join(name.split(".")[start:]) for name, _ in architecture.linears() for start in (0, 1, -2, -1)}
        raise BadInput(f"{key}: {pattern!r:.80} names no linear in a block. Nearest: {nearest(pattern, sorted(ends))}.")
    return chosen


def quantization_config(settings: QuantizeSettings, architecture: Architecture) -> dict[str, Any]:
    schemes, codec = module_schemes(settings, architecture), CODECS[settings.scheme.format]
    exceptions: dict[str, Scheme | None] = {}
    for name, linear in architecture.linears():
        if schemes.get(name) != settings.scheme:
            exceptions[place_of(architecture, name, linear, True).module] = schemes.get(name)
            if codec.names_fused_modules and linear.is_fused:
                exceptions[name.removesuffix(linear.name) + linear.unit.fused] = schemes.get(name)
    # Readers of GPTQ tell an unquantized module by its tensors, and transformers reads no exceptions.
    routers = [] if settings.format == "gptq" else architecture.routers()
    return codec.describe(settings.scheme, exceptions | dict.fromkeys(routers))
