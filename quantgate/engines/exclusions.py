"""Works out which modules SGLang and transformers take to be packed, and which configs no engine reads."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from typing import Any, NamedTuple

from quantgate.checkpoint.formats import CODECS, WRITERS, method_of
from quantgate.checkpoint.formats.codec import matches
from quantgate.checkpoint.formats.compressed import is_targeted
from quantgate.checkpoint.scheme import Scheme
from quantgate.core.errors import one_line
from quantgate.model.structure.layout import LinearShape
from quantgate.model.structure.spec import ModelSpec

CURE = "name it in quantization_config as the engine does, or use format=compressed-tensors"

# SGLang looks up a block's experts in compressed-tensors under the first one's, by these names.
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


def method_of_load(spec: ModelSpec, schemes: Mapping[str, Scheme]) -> str:
    """Return the `quant_method` of a load. A model that is yet to be quantized has no config to name it."""
    config = spec.stored_config.get("quantization_config")
    return method_of(config) if config else next((scheme.format for scheme in schemes.values()), "")


def unread_config(spec: ModelSpec, schemes: Mapping[str, Scheme], engine: str) -> Misreading | None:
    """Return what the engine refuses in the config itself, whatever the model's type."""
    config = spec.stored_config.get("quantization_config") or {}
    if engine == "transformers" and config.get("kv_cache_scheme") and len(set(spec.attentions.values())) > 1:
        reason = "compressed-tensors cannot set up an FP8 KV cache where blocks differ in their heads"
        return Misreading(None, reason, "leave out kv_cache")
    if not (schemes and config):
        return None
    if spec.head in schemes and spec.tied:
        reason = "the config ties the head to the embedding, so it never loads the packed head"
        return Misreading(spec.head, reason, "set tie_word_embeddings to false")
    if engine == "transformers":
        return _refused_by_transformers(config) if method_of(config) in SERVERS_NEED else None
    for spellings in SERVERS_NEED.get(method_of(config), ()):
        if config.keys().isdisjoint(spellings):
            return Misreading(None, f"it needs the key {spellings[0]} in quantization_config", "write that key")
    return None


def misreading(
    spec: ModelSpec, schemes: Mapping[str, Scheme], tower_linears: Mapping[str, bool], engine: str
) -> Misreading | None:
    """Return the first module that SGLang or transformers would build differently from how it is stored."""
    config = spec.stored_config.get("quantization_config")
    if not (schemes and config and engine in spec.known_engines):
        return None
    method, reader = method_of(config), {"transformers": _as_transformers_reads, "sglang": _as_sglang_reads}[engine]
    modules = _modules(spec, schemes, tower_linears) if method in WRITERS else ()
    found_in_blocks = (reader(spec, config, method, module) for module in modules)
    return next(filter(None, found_in_blocks), None) or _at_the_ends(spec, config, schemes, engine)


def unless_agreed(module: str, is_packed: bool, spelled: str, expects_packed: bool) -> Misreading | None:
    if expects_packed == is_packed:
        return None
    taken, stored = ("packed", "unquantized") if expects_packed else ("unquantized", "packed")
    return Misreading(module, f"by the config's lists it takes {spelled} to be {taken}, but that is stored {stored}")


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
    spec: ModelSpec, config: Mapping[str, Any], schemes: Mapping[str, Scheme], engine: str
) -> Misreading | None:
    """Check the head and the embedding. To SGLang, neither is a Linear."""
    method, head, embedding = method_of(config), spec.head, spec.embedding
    is_packed, spell = head in schemes, spec.path_of if engine == "transformers" else spec.served_name
    if method not in WRITERS:
        return unless_agreed(head, is_packed, spell(head), is_packed and method != "fp8")
    if method != "compressed-tensors":
        is_listed = bool(CODECS[method].scheme_of(config, "lm_head", is_packed))
        return unless_agreed(head, is_packed, spell(head), is_listed and engine != "transformers")
    if engine == "transformers" and embedding in schemes:
        reason = "it reads the embedding's `weight` while it loads, which a packed one lacks"
        return Misreading(embedding, reason, "leave the embedding unquantized")
    head_class = "Linear" if engine == "transformers" else None
    found = unless_agreed(head, is_packed, spell(head), is_targeted(config, spell(head), head_class))
    is_embedding_targeted = engine != "sglang" and is_targeted(config, spell(embedding), "Embedding")
    return found or unless_agreed(embedding, embedding in schemes, "the embedding", is_embedding_targeted)


def _modules(spec: ModelSpec, schemes: Mapping[str, Scheme], tower_linears: Mapping[str, bool]) -> Iterator[_Module]:
    for name, linear in spec.linears():
        # Engines go by a block's first expert.
        if not linear.expert:
            prefix = name.removesuffix(linear.name)
            yield _Module(prefix + linear.location.module, name in schemes, schemes.get(name), prefix, linear)
    outer = [name for name in spec.outer_linears if name != spec.head]
    raw = [name for name, is_linear in spec.raw_linears().items() if is_linear]
    yield from (_Module(name, name in schemes, schemes.get(name)) for name in (*outer, *raw))
    yield from (_Module(name, is_packed) for name, is_packed in tower_linears.items())


def _as_transformers_reads(
    spec: ModelSpec, config: Mapping[str, Any], method: str, module: _Module
) -> Misreading | None:
    path, stacks = (
        spec.path_of(module.name),
        (stack for layout in set(spec.layouts) for stack in layout.experts),
    )
    is_dense_expert = module.linear and module.linear.expert is not None and not module.is_packed
    if is_dense_expert and method == "compressed-tensors" and any(stack.form.takes_all_tokens for stack in stacks):
        return Misreading(module.name, "it looks for these experts one by one, but they are stacked", "include them")
    if module.linear and (module.linear.expert is not None or module.linear.location.transposed):
        # No `nn.Linear`, so the lists do not reach it.
        return None
    if method == "awq":
        skipped = map(str, config.get("modules_to_not_convert") or ())
        is_listed = not any(matches(rf"(?:{key})((?<=\.)|(?=\.|$))", path) or path.endswith(key) for key in skipped)
    elif method == "compressed-tensors":
        is_listed = bool(CODECS[method].scheme_of(config, path, True))
    elif not path.startswith(f"{spec.skeleton.blocks_path}."):
        return None
    else:
        seen = CODECS[method].scheme_of({**config, "dynamic": None}, path, True)
        if config.get("dynamic") and seen != module.scheme:
            reason = "it does not read the GPTQ config's `dynamic` exceptions, and so mistakes this module's scheme"
            return Misreading(module.name, reason, "use format=compressed-tensors")
        is_listed = bool(seen)
    return unless_agreed(module.name, module.is_packed, path, is_listed)


def _as_sglang_reads(spec: ModelSpec, config: Mapping[str, Any], method: str, module: _Module) -> Misreading | None:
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
