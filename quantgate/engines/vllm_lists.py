"""Works out which of its layers vLLM takes to be packed, going by the lists in a quantization config."""

import re
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

from quantgate.checkpoint.formats import CODECS, method_of
from quantgate.checkpoint.formats.auto_round import is_in_quantized_block
from quantgate.checkpoint.formats.byte_codes import exclusions_of, ignored_layers, settings_of
from quantgate.checkpoint.formats.codec import FLOATS, matches, setting
from quantgate.checkpoint.formats.compressed import groups_of, read_scheme
from quantgate.checkpoint.scheme import Scheme
from quantgate.checkpoint.tensors import Header, module_of
from quantgate.model.structure.spec import ModelSpec
from quantgate.model.structure.vllm_types import Layer

LINEAR, HEAD, EMBEDDING, EXPERTS = "Linear", "ParallelLMHead", "VocabParallelEmbedding", "RoutedExperts"


class MembersDiffer(Exception):
    """vLLM raises where the lists treat the linears of one layer unalike, even one that the files lack."""


class VllmLists:
    def __init__(self, spec: ModelSpec, config: Mapping[str, Any], headers: Mapping[str, Header]) -> None:
        self._config, self._headers, self._method = config, headers, method_of(config)
        self._names, self._renamings = (
            spec.names,
            spec.in_vllm.renamings if spec.in_vllm else (),
        )

    def expected(self, layer: Layer, kind: str) -> Scheme | bool:
        """Return the scheme that it builds a layer of this kind for, or only whether it has one."""
        if not layer.packs_in(self._method) or (kind == EMBEDDING and self._method != "compressed-tensors"):
            return False
        if kind == HEAD and self._method in ("gptq", "awq", "fp8") and not self._config.get("lm_head"):
            return False
        readers: dict[str, Callable[[], Scheme | bool]] = {
            "compressed-tensors": lambda: self._compressed(layer, kind),
            "gptq": lambda: self._gptq(layer),
            "awq": lambda: not _skipped(layer, lambda name: any(key in name for key in self._awq_skipped)),
            "fp8": lambda: not _skipped_exactly(layer, self._fp8_skipped),
            "modelopt": lambda: self._modelopt(layer),
            "auto-round": lambda: self._auto_round(layer),
        }
        return readers[self._method]()

    def _renamed(self, name: str) -> str:
        for rules in self._renamings:
            name = self._names.renamed(name) if rules.get("as_transformers") else name
            for pattern, new in rules.get("patterns", {}).items():
                name = re.sub(pattern, new, name)
            for old, new in rules.get("parts", {}).items():
                name = name.replace(old, new, 1)
            for old, new in rules.get("starts", {}).items():
                name = new + name.removeprefix(old) if name.startswith(old) else name
            for old, new in rules.get("ends", {}).items():
                name = name.removesuffix(old) + new if name.endswith(old) else name
        return name

    def _renamed_pattern(self, pattern: str) -> str:
        """Only what a pattern spells out is renamed, so `re:.*\\.visual` stays as it is."""
        for rules in self._renamings:
            for start, end, kind in (("", "", "parts"), (r"^\^?", "", "starts"), ("", r"(?=(\$|\\Z)?$)", "ends")):
                for old, new in rules.get(kind, {}).items():
                    spelled = r"\\?\.".join(map(re.escape, old.split("."))) or r"(?=[\w\\])"
                    pattern = re.sub(start + spelled + end, re.escape(new).replace("\\", r"\\"), pattern, count=1)
        return pattern

    def _all_renamed(self, names: Iterable[Any]) -> set[str]:
        return {self._renamed(str(name)) for name in names}

    @cached_property
    def _packed_in_files(self) -> set[str]:
        return {module_of(header.key) for header in self._headers.values() if header.dtype not in FLOATS}

    def _targets(self, targets: Iterable[Any]) -> "_Targets":
        names = list(map(str, targets))
        patterns = [self._renamed_pattern(name[3:]) for name in names if name.startswith("re:")]
        return _Targets({self._renamed(name) if "." in name else name for name in names}, patterns)

    @cached_property
    def _ignored(self) -> "_Targets":
        return self._targets(setting(self._config, "ignore", list, []))

    @cached_property
    def _groups(self) -> list[tuple["_Targets", Mapping[str, Any]]]:
        return [(self._targets(setting(group, "targets", list)), group) for group in groups_of(self._config)]

    def _targeted(self, is_target: Callable[["_Targets"], bool]) -> Scheme | None:
        group = next((group for targets, group in self._groups if is_target(targets)), None)
        return read_scheme(group, self._config.get("format")) if group else None

    def _named(self, name: str) -> Scheme | None:
        return self._targeted(lambda targets: name in targets)

    def _compressed(self, layer: Layer, kind: str) -> Scheme | bool:
        classes = {kind, LINEAR} if kind == EXPERTS else {kind, "Embedding"} if kind == EMBEDDING else {kind}
        classes -= set() if layer.is_linear else {LINEAR}
        by_class = self._targeted(lambda targets: not classes.isdisjoint(targets.names)) or False
        if not layer.is_named:
            return by_class
        if kind == EXPERTS:
            names = layer.member_names
            found = _alike(name not in self._ignored and (self._named(name) or by_class) for name in names)
            is_unlisted = not found and names[0] not in self._ignored
            return (is_unlisted and self._named(f"{layer.name}.{layer.members[-1]}")) or found
        if _skipped(layer, self._ignored.__contains__):
            return False
        members = [self._named(name) for name in layer.member_names]
        return self._named(layer.name) or (members and all(members) and members[0]) or by_class

    @cached_property
    def _gptq_listed(self) -> set[str]:
        """Say whether a GPTQ config lists a module as packed. Without a list, vLLM goes by the tensors."""
        listed = setting(self._config, "modules_in_block_to_quantize", list, [])
        names = [name for entry in listed for name in (entry if isinstance(entry, list) else [entry])]
        return self._all_renamed(names or self._packed_in_files)

    @cached_property
    def _gptq_experts(self) -> set[str]:
        holders = (re.sub(r"(?<=\.experts)\..*", "", name) for name in self._gptq_listed)
        return {name for name in holders if name.rpartition(".")[2] == "experts"}

    def _gptq(self, layer: Layer) -> Scheme | bool:
        if layer.is_experts:
            holders = self._gptq_experts
            is_listed = not holders or any(
                f".{layer.name}".endswith(f".{name}") or name.startswith(f"{layer.name}.") for name in holders
            )
        else:
            is_listed = _alike(
                name in self._gptq_listed or any(key in name for key in self._gptq_listed)
                for name in layer.member_names or [layer.name]
            )
        # It does not rename `dynamic`, and tries it on the layer's own name alone.
        config = {**self._config, "modules_in_block_to_quantize": None}
        return (is_listed and CODECS["gptq"].scheme_of(config, layer.name, True)) or False

    @cached_property
    def _unpacked_in_files(self) -> set[str]:
        """Return the modules that the files hold unpacked, already under vLLM's names."""
        return self._all_renamed({module_of(header.key) for header in self._headers.values()} - self._packed_in_files)

    @cached_property
    def _awq_skipped(self) -> set[str]:
        return self._all_renamed(setting(self._config, "modules_to_not_convert", list, [])) or self._unpacked_in_files

    @cached_property
    def _fp8_skipped(self) -> set[str]:
        return self._all_renamed(ignored_layers(self._config))

    @cached_property
    def _modelopt_excluded(self) -> set[str]:
        """`name*` means that module and those within it."""
        return self._all_renamed(
            spelling
            for name in exclusions_of(self._config)
            for spelling in ((name[:-1], f"{name[:-1]}.*") if re.search(r"[^.]\*$", name) else (name,))
        )

    @cached_property
    def _modelopt_listed(self) -> set[str]:
        """Return each listed module, and all that hold one."""
        names = self._all_renamed(setting(settings_of(self._config), "quantized_layers", dict, {}))
        return {name.rsplit(".", cuts)[0] for name in names for cuts in range(name.count(".") + 1)}

    def _modelopt(self, layer: Layer) -> bool:
        def is_excluded(name: str) -> bool:
            return any(key in name or fnmatchcase(name, key) for key in self._modelopt_excluded)

        members = [] if layer.is_experts else layer.member_names
        if is_excluded(layer.name) or (members and all(map(is_excluded, members))):
            return False
        if settings_of(self._config).get("quant_algo") == "MIXED_PRECISION":
            names = [layer.name, *members, *["lm_head"] * layer.name.endswith(".lm_head")]
            return not self._modelopt_listed.isdisjoint(names)
        is_tower = any(part in layer.name for part in ("vision_tower", "vision_model", "vit_large_projector"))
        return not (_skipped_exactly(layer, self._modelopt_excluded) or is_tower)

    def _auto_round(self, layer: Layer) -> bool:
        """auto-round's config tells an unquantized linear by its tensors, unless that is joined with others."""
        if not self._unpacked_in_files.isdisjoint((layer.name, f"model.{layer.name}")):
            return False
        config = dict(self._config)
        if blocks := config.get("block_name_to_quantize"):
            listed = blocks if isinstance(blocks, list) else str(blocks).split(",")
            config["block_name_to_quantize"] = list(self._all_renamed(listed))
        config["extra_config"] = {self._renamed(key): own for key, own in (config.get("extra_config") or {}).items()}

        def is_packed(name: str) -> bool:
            return bool(CODECS["auto-round"].scheme_of(config, name, True)) and is_in_quantized_block(config, name)

        members = [] if layer.is_experts or layer.name in config["extra_config"] else layer.member_names
        return _alike(map(is_packed, members or [layer.name]))


class _Targets:
    def __init__(self, names: set[str], patterns: list[str]) -> None:
        self.names, self._patterns = names, patterns

    def __contains__(self, name: str) -> bool:
        return name in self.names or any(matches(pattern, name) for pattern in self._patterns)


def _alike(readings: Iterable[Any]) -> Any:
    first, *others = readings
    if any(other != first for other in others):
        raise MembersDiffer
    return first


def _skipped(layer: Layer, is_listed: Callable[[str], bool]) -> bool:
    """A layer's own name counts before those of its members."""
    members = [] if layer.is_experts else layer.member_names
    return is_listed(layer.name) or bool(members and _alike(map(is_listed, members)))


def _skipped_exactly(layer: Layer, names: set[str]) -> bool:
    if "experts" in layer.name and (layer.is_experts or not layer.members):
        return any(layer.name in name for name in names)
    return _skipped(layer, names.__contains__)
