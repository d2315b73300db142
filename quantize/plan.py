"""Decides each module's scheme, from the recipe's own and its `modules.*` exceptions."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

import torch

from quantgate.checkpoint.formats import WRITERS
from quantgate.checkpoint.formats.compressed import KV_CACHE_ARGUMENTS
from quantgate.checkpoint.scheme import PER_CHANNEL, Scheme
from quantgate.core.errors import BadInput, nearest
from quantgate.core.stored_files import from_json
from quantgate.engines.exclusions import EXPERT_PROJECTIONS
from quantgate.model.storage.stored import StoredModel
from quantgate.model.structure.layout import LinearShape
from quantgate.model.structure.skeleton import leaf_of
from quantgate.model.structure.spec import ModelSpec
from quantgate.quantize.settings import QuantizeSettings
from quantgate.report.schema import PlanEntry


@dataclass(frozen=True)
class SchemePlan:
    """Holds what becomes of each module. It is made once, before any download, and is stored with the run."""

    main: Scheme
    # Every linear, the head and the embedding. None leaves one in 16 bits.
    modules: dict[str, Scheme | None]
    has_kv_cache: bool
    # The dtype that the checkpoint's config names.
    served_dtype: torch.dtype = torch.bfloat16

    def stored_dtype(self, source: StoredModel, name: str) -> torch.dtype:
        """Return the dtype to store a tensor in: its own, unless the whole source is in fp32 and engines round it."""
        spec, tensors, dtype = source.spec, source.tensors, source.tensors.dtype_of(name)
        if not dtype == tensors.dtype_of(f"{spec.embedding}.weight") == torch.float32:
            return dtype
        # Engines keep some parameters of other names wide, such as a recurrence's rates.
        is_rounded = leaf_of(name) in ("weight", "bias") or len(tensors.headers[name].shape) > 2
        # The gate can blame, and a repair shrink, only a value that is still finite.
        fits = self.served_dtype != torch.float16 or not tensors.load(name).half().isinf().any()
        return spec.skeleton.loaded_dtype(spec.names.loaded(name), self.served_dtype) if is_rounded and fits else dtype

    @cached_property
    def schemes(self) -> dict[str, Scheme]:
        """Return the schemes of the modules that are quantized."""
        return {name: scheme for name, scheme in self.modules.items() if scheme}

    def quantization_config(self, spec: ModelSpec) -> dict[str, Any]:
        described = describe_schemes(self.main, self.schemes, spec)
        return described | ({"kv_cache_scheme": dict(KV_CACHE_ARGUMENTS)} if self.has_kv_cache else {})

    def to_json(self) -> list[PlanEntry]:
        """Return the modules by scheme, as the report and an unfinished run store them."""
        members: dict[Scheme | None, list[str]] = {}
        for name, scheme in self.modules.items():
            members.setdefault(scheme, []).append(name)
        return [{"scheme": asdict(scheme) if scheme else None, "modules": names} for scheme, names in members.items()]

    def agrees_with(self, stored: list[PlanEntry] | None) -> bool:
        """Say whether a run's stored plan is this one. A run that stored none is known by its settings alone."""
        return stored is None or self.modules == {
            name: from_json(Scheme, entry["scheme"]) if entry["scheme"] else None
            for entry in stored
            for name in entry["modules"]
        }


def plan_schemes(settings: QuantizeSettings, spec: ModelSpec) -> SchemePlan:
    """Apply the recipe to a model. A later entry of `modules.*` beats an earlier one, and skipping beats all."""
    schemes = {name: settings.main_scheme for name, _ in spec.quantizable_linears()}
    for key in ("bits", "group_size"):
        for pattern, value in settings.modules.entries(key):
            change: dict[str, Any] = {key: value}
            for name in _select(f"modules.{key}", pattern, spec):
                schemes[name] = replace(schemes[name], **change)
    for pattern, scheme in settings.modules.schemes(settings.group_size):
        schemes |= dict.fromkeys(_select("modules.scheme", pattern, spec), scheme)
    skipped = {name for pattern in settings.modules.skip for name in _select("modules.skip", pattern, spec)}
    if skipped == schemes.keys():
        raise BadInput("modules.skip leaves nothing to quantize.")
    modules: dict[str, Scheme | None] = dict.fromkeys([spec.embedding, *dict(spec.linears()), *spec.outer_linears])
    for name, scheme in (item for item in schemes.items() if item[0] not in skipped):
        regroups = settings.regroups and scheme.is_packed_int and scheme.group_size != PER_CHANNEL
        modules[name] = replace(scheme, act_order=regroups)
    return SchemePlan(settings.main_scheme, modules, bool(settings.kv_cache))


def _select(key: str, pattern: str, spec: ModelSpec) -> set[str]:
    """Return the modules that have the pattern's dotted parts in their names, and those that engines fuse with them."""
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
        raise BadInput(f"{key}: {pattern!r:.80} names no linear in a block.{nearest(pattern, sorted(ends))}")
    return chosen


def _other_names(spec: ModelSpec, name: str, linear: LinearShape, format: str) -> list[str]:
    """Engines look for an exception under the name of the layer that they join a linear into."""
    fused, layer = linear.fused and name.removesuffix(linear.name) + linear.fused, spec.vllm_layer(name)
    if linear.expert is not None and format == "compressed-tensors":
        return [f"{fused}.0.{projection}" for projection in EXPERT_PROJECTIONS]
    return [*filter(None, (fused, layer.name if layer else None))]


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
