"""Holds each stored module against the layer that vLLM builds for it, as the table of its types has them."""

from collections.abc import Iterator, Mapping

from torch import nn

from quantgate.checkpoint.formats import method_of
from quantgate.checkpoint.formats.codec import FLOATS
from quantgate.checkpoint.scheme import Scheme
from quantgate.checkpoint.tensors import Header, module_of
from quantgate.engines.exclusions import Misreading, unless_agreed
from quantgate.engines.vllm_lists import EMBEDDING, EXPERTS, HEAD, LINEAR, MembersDiffer, VllmLists
from quantgate.model.structure.spec import ModelSpec
from quantgate.model.structure.vllm_types import Layer


def layout_name(method: str, scheme: Scheme) -> str:
    """Return the key under which the table has a layer's refusal. Integers' bits and groups change no tensor's name."""
    has_zero_points = method == "compressed-tensors" and not scheme.sym
    return f"{method} {'asymmetric ' * has_zero_points + 'int' if scheme.is_packed_int else scheme.name}"


def unpackable(spec: ModelSpec, schemes: Mapping[str, Scheme]) -> set[str]:
    """Return the linears that vLLM does not read in these schemes, which are of formats that quantgate writes."""
    return {
        name
        for name, scheme in schemes.items()
        if (layer := spec.vllm_layer(name))
        and (not layer.packs_in(scheme.format) or layout_name(scheme.format, scheme) in layer.refusals)
    }


def vllm_misreading(spec: ModelSpec, schemes: Mapping[str, Scheme], headers: Mapping[str, Header]) -> Misreading | None:
    """Return the first module that it would not load as it is stored."""
    config = spec.stored_config.get("quantization_config")
    if not (spec.in_vllm and config and schemes):
        return None
    method = method_of(config)
    lists, outer = VllmLists(spec, config, headers), spec.skeleton.outer_modules
    tables = (spec.names.saved_module(path) for path in outer if isinstance(outer[path], nn.Embedding))
    kinds = {spec.head: HEAD} | dict.fromkeys(tables, EMBEDDING)
    for name, is_packed, layer in _layers(spec, schemes, headers):
        scheme, leaf = schemes.get(name), "experts" if layer.is_experts else name.rpartition(".")[2]
        if is_packed and not layer.packs_in(method):
            return Misreading(name, "it reads this module only unquantized", f"use modules.skip=[{leaf}]")
        if scheme and (refusal := layer.refusals.get(layout_name(method, scheme))):
            reason = f"it does not load this module in {layout_name(method, scheme)}, where {refusal}"
            return Misreading(name, reason, f"use another format or scheme, or modules.skip=[{leaf}]")
        try:
            expected = lists.expected(layer, kinds.get(name, EXPERTS if layer.is_experts else LINEAR))
        except MembersDiffer:
            members = ", ".join(layer.members)
            return Misreading(name, f"it joins {members} into {layer.name}, and the config does not list them alike")
        if found := unless_agreed(name, is_packed, layer.name, bool(expected)):
            return found
        if isinstance(expected, Scheme) and scheme and expected != scheme:
            return Misreading(name, f"it looks for this module's scheme under {layer.name}, and finds another")
    return None


def _layers(
    spec: ModelSpec, schemes: Mapping[str, Scheme], headers: Mapping[str, Header]
) -> Iterator[tuple[str, bool, Layer]]:
    """Yield each module that the table has, with whether it is packed. A block's first expert stands for all."""
    modules = {name: name in schemes for name, linear in spec.linears() if not linear.expert}
    in_blocks = tuple(f"{prefix}." for prefix, _ in spec.blocks())
    modules |= dict.fromkeys(spec.raw_linears(), False)
    for name, header in headers.items():
        if not name.startswith(in_blocks):
            modules[module_of(name)] = modules.get(module_of(name), False) or header.dtype not in FLOATS
    return ((name, packed, layer) for name, packed in modules.items() if (layer := spec.vllm_layer(name)))
