"""Which modules an engine takes to be packed, going by the config's lists, and where the tensors say otherwise."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

from quantgate.checkpoint.formats import CODECS, WRITERS, method_of
from quantgate.checkpoint.formats.auto_round import is_in_quantized_block
from quantgate.checkpoint.formats.codec import matches
from quantgate.checkpoint.formats.compressed import is_targeted
from quantgate.checkpoint.formats.fp8 import ignored_layers
from quantgate.checkpoint.scheme import Scheme
from quantgate.core.errors import one_line
from quantgate.model.architecture import Architecture
from quantgate.model.layout import LinearShape
from quantgate.model.skeleton import is_within

CURE = "name it in quantization_config as the engine does, or use format=compressed-tensors"

# Servers look up a block's experts in compressed-tensors under the first one's, by these names.
EXPERT_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
# The keys that servers have no default for, each with its spellings.
SERVERS_NEED = {
    "gptq": (("bits",), ("group_size",), ("desc_act",), ("sym",)),
    "awq": (("bits", "w_bit"), ("group_size", "q_group_size"), ("zero_point",)),
}


class Misreading(NamedTuple):
    module: str | None
    reason: str
    cure: str = CURE


class _Module(NamedTuple):
    name: str
    is_packed: bool
    scheme: Scheme | None = None
    # Only in a block.
    prefix: str = ""
    linear: LinearShape | None = None


def method_of_load(architecture: Architecture, schemes: Mapping[str, Scheme]) -> str:
    """A model that is yet to be quantized has no config to name it."""
    config = architecture.stored_config.get("quantization_config")
    return method_of(config) if config else next((scheme.format for scheme in schemes.values()), "")


def misreading(
    architecture: Architecture, schemes: Mapping[str, Scheme], tower_linears: Mapping[str, bool], engine: str
) -> Misreading | None:
    """The first module that the engine would build differently from how it is stored."""
    config = architecture.stored_config.get("quantization_config") or {}
    if engine == "transformers" and config.get("kv_cache_scheme") and len(set(architecture.attentions.values())) > 1:
        reason = "compressed-tensors cannot set up an FP8 KV cache where blocks differ in their heads"
        return Misreading(None, reason, "leave out kv_cache")
    if not (schemes and config):
        return None
    method = method_of(config)
    if found := _unread_config(config, method, engine):
        return found
    if engine not in architecture.known_engines:
        return None
    reader = {"transformers": _as_transformers_reads, "vllm": _as_vllm_reads, "sglang": _as_sglang_reads}[engine]
    reader = reader if method in WRITERS else partial(_as_other_formats_are_read, engine)
    config = _with_served_names(architecture, config) if engine == "vllm" and architecture.wrapper else config
    found_in_blocks = (
        reader(architecture, config, method, module) for module in _modules(architecture, schemes, tower_linears)
    )
    return next(filter(None, found_in_blocks), None) or _at_the_ends(architecture, config, schemes, engine)


def _unread_config(config: Mapping[str, Any], method: str, engine: str) -> Misreading | None:
    if engine == "transformers":
        return _refused_by_transformers(config) if method in SERVERS_NEED else None
    for spellings in SERVERS_NEED.get(method, ()):
        if config.keys().isdisjoint(spellings):
            return Misreading(None, f"it needs the key {spellings[0]} in quantization_config", "write that key")
    return None


def _refused_by_transformers(config: Mapping[str, Any]) -> Misreading | None:
    from transformers.quantizers import AutoQuantizationConfig

    try:
        # Some keys make it look for a backend's package, which the server may well have.
        with suppress(ImportError):
            AutoQuantizationConfig.from_dict(deepcopy(dict(config)))
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        return Misreading(None, f"it refuses quantization_config ({one_line(error)})", "correct that")
    if not config.keys().isdisjoint(("w_bit", "q_group_size")) and "group_size" not in config:
        return Misreading(None, "it does not know the old keys of this AWQ config", "write bits and group_size")
    return None


def _at_the_ends(
    architecture: Architecture, config: Mapping[str, Any], schemes: Mapping[str, Scheme], engine: str
) -> Misreading | None:
    """The head and the embedding. To a server, neither is a Linear."""
    method, head = method_of(config), _Module(architecture.head, architecture.head in schemes)
    spell = architecture.path_of if engine == "transformers" else architecture.served_name
    if head.is_packed and architecture.tied:
        reason = "the config ties the head to the embedding, so it never loads the packed head"
        return Misreading(head.name, reason, "set tie_word_embeddings to false")
    if method not in WRITERS:
        return _unless_agreed(head, spell(head.name), head.is_packed and method != "fp8")
    if method != "compressed-tensors":
        listed = CODECS[method].scheme_of(config, "lm_head", head.is_packed) and engine != "transformers"
        names = str(config.get("modules_in_block_to_quantize") or "lm_head")
        return _unless_agreed(head, spell(head.name), bool(listed) and (engine != "vllm" or "lm_head" in names))
    if engine == "transformers" and architecture.embedding in schemes:
        reason = "it reads the embedding's `weight` while it loads, which a packed one lacks"
        return Misreading(architecture.embedding, reason, "leave the embedding unquantized")
    head_class = "Linear" if engine == "transformers" else None
    found = _unless_agreed(head, spell(head.name), is_targeted(config, spell(head.name), head_class))
    is_embedding_targeted = engine != "sglang" and is_targeted(config, spell(architecture.embedding), "Embedding")
    embedding = _Module(architecture.embedding, architecture.embedding in schemes)
    return found or _unless_agreed(embedding, "the embedding", is_embedding_targeted)


def _modules(
    architecture: Architecture, schemes: Mapping[str, Scheme], tower_linears: Mapping[str, bool]
) -> Iterator[_Module]:
    for name, linear in architecture.linears():
        # Engines go by a block's first expert.
        if not linear.expert:
            prefix = name.removesuffix(linear.name)
            yield _Module(prefix + linear.place.module, name in schemes, schemes.get(name), prefix, linear)
    outer = [name for name in architecture.outer_linears if name != architecture.head]
    raw = [name for name, is_linear in architecture.raw_linears().items() if is_linear]
    yield from (_Module(name, name in schemes, schemes.get(name)) for name in (*outer, *raw))
    yield from (_Module(name, is_packed) for name, is_packed in tower_linears.items())


def _unless_agreed(module: _Module, spelled: str, expects_packed: bool) -> Misreading | None:
    if expects_packed == module.is_packed:
        return None
    taken, stored = ("packed", "unquantized") if expects_packed else ("unquantized", "packed")
    return Misreading(
        module.name, f"by the config's lists it takes {spelled} to be {taken}, but that is stored {stored}"
    )


def _as_transformers_reads(
    architecture: Architecture, config: Mapping[str, Any], method: str, module: _Module
) -> Misreading | None:
    path, stacks = (
        architecture.path_of(module.name),
        (stack for layout in set(architecture.layouts) for stack in layout.experts),
    )
    is_dense_expert = module.linear and module.linear.expert is not None and not module.is_packed
    if is_dense_expert and method == "compressed-tensors" and any(stack.form.parts_when_compressed for stack in stacks):
        return Misreading(module.name, "it looks for these experts one by one, but they are stacked", "include them")
    if module.linear and (module.linear.expert is not None or (module.linear.place.transposed and method != "gptq")):
        # No `nn.Linear`, so the lists do not reach it.
        return None
    if method == "awq":
        skipped = map(str, config.get("modules_to_not_convert") or ())
        is_skipped = any(matches(rf"(?:{key})((?<=\.)|(?=\.|$))", path) or path.endswith(key) for key in skipped)
        return _unless_agreed(module, path, not is_skipped)
    if method == "compressed-tensors":
        return _unless_agreed(module, path, bool(CODECS[method].scheme_of(config, path, True)))
    if not path.startswith(f"{architecture.skeleton.blocks_path}."):
        return None
    seen = CODECS[method].scheme_of({**config, "dynamic": None}, path, True)
    if config.get("dynamic") and seen != module.scheme:
        return _unread_exception(module, "not at all")
    return _unless_agreed(module, path, bool(seen))


def _as_vllm_reads(
    architecture: Architecture, config: Mapping[str, Any], method: str, module: _Module
) -> Misreading | None:
    linear, served = module.linear, architecture.served_name(module.name)
    if linear and linear.is_router:
        reason = "it never quantizes a router, but this one is stored packed"
        return Misreading(module.name, reason, "leave the routers out") if module.is_packed else None
    fused = architecture.served_name(module.prefix + linear.fused) if linear and linear.fused else served
    is_expert = bool(linear and linear.expert is not None)
    if method == "awq":
        # Without a list, it goes by the tensors.
        skipped = [str(key) for key in config.get("modules_to_not_convert") or ()]
        is_skipped = any(key in name for key in skipped for name in ((fused,) if is_expert else (fused, served)))
        return _unless_agreed(module, fused, not is_skipped) if skipped else None
    if method == "compressed-tensors":
        is_listed = fused in (config.get("ignore") or ()) or not CODECS[method].scheme_of(config, served, True)
        return _unless_agreed(module, served, not is_listed) if module.is_packed or not is_expert else None
    # It tests `dynamic` against the joined name alone.
    listed = CODECS[method].scheme_of({**config, "dynamic": None}, served, module.is_packed)
    seen = listed and CODECS[method].scheme_of({**config, "modules_in_block_to_quantize": None}, fused, True)
    if linear and config.get("dynamic") and seen != module.scheme:
        return _unread_exception(module, "only under the fused module's name")
    return _unless_agreed(module, fused, bool(seen))


def _as_sglang_reads(
    architecture: Architecture, config: Mapping[str, Any], method: str, module: _Module
) -> Misreading | None:
    linear, codec = module.linear, CODECS[method]
    if not (linear and linear.fused):
        return None
    fused, is_expert = module.prefix + linear.fused, linear.expert is not None
    if method == "compressed-tensors":
        # It tries the fused module's name and class before its members' names.
        by_member = codec.scheme_of(config, module.name, True)
        by_fused = codec.scheme_of(config, f"{fused}.0.{EXPERT_PROJECTIONS[0]}" if is_expert else fused, True)
        seen = by_fused if is_expert else by_member and (by_fused or by_member)
    elif not is_expert:
        return None
    elif method == "awq":
        seen = codec.scheme_of(config, fused, True)
    else:
        seen = codec.scheme_of({**config, "dynamic": None, "modules_in_block_to_quantize": None}, fused, True)
    if seen == module.scheme:
        return None
    if method == "gptq":
        return Misreading(module.name, "it gives all experts the GPTQ config's main scheme", "use compressed-tensors")
    return Misreading(module.name, f"it looks for this module's scheme under {fused}, where the config has another")


def _as_other_formats_are_read(
    engine: str, architecture: Architecture, config: Mapping[str, Any], method: str, module: _Module
) -> Misreading | None:
    """In those that quantgate only reads, it knows how vLLM reads the lists, for the linears of the blocks."""
    linear, served = module.linear, architecture.served_name(module.name)
    if engine != "vllm" or not linear or linear.is_router:
        return None
    fused = architecture.served_name(module.prefix + linear.fused) if linear.fused else served
    if method == "fp8":
        names = (
            fused if linear.expert is not None and is_within(name, fused) else name for name in ignored_layers(config)
        )
        expects_packed = {served, fused}.isdisjoint(names)
    else:
        expects_packed = bool(CODECS[method].scheme_of(config, served, True))
        expects_packed &= method != "auto-round" or is_in_quantized_block(config, served)
    return _unless_agreed(module, served, expects_packed)


def _unread_exception(module: _Module, where: str) -> Misreading:
    reason = f"it reads the GPTQ config's `dynamic` exceptions {where}, and so mistakes this module's scheme"
    return Misreading(module.name, reason, "use format=compressed-tensors")


def _with_served_names(architecture: Architecture, value: Any) -> Any:
    """vLLM translates the module names in a config to its own, but not patterns."""
    if isinstance(value, dict):
        return {key: _with_served_names(architecture, item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_served_names(architecture, item) for item in value]
    return architecture.served_name(value) if isinstance(value, str) and re.fullmatch(r"\w+(\.\w+)+", value) else value
