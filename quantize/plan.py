"""Decides each module's scheme, from the recipe's own and its `modules.*` exceptions."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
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
from quantgate.kernels.layout import FIELD_WIDTHS
from quantgate.model.storage.inventory import JOINS_EXPERTS
from quantgate.model.storage.stored import StoredModel
from quantgate.model.structure.layout import LinearShape
from quantgate.model.structure.skeleton import leaf_of
from quantgate.model.structure.spec import ModelSpec
from quantgate.quantize.settings import EMBEDDING, HEAD, ModuleSettings, QuantizeSettings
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
    # Until `fit` has chosen: the schemes that each module may take. Its entry in `modules` is then only a guess.
    options: dict[str, tuple[Scheme, ...]] = field(default_factory=dict)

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
        """Say whether a run's stored plan is this one, or one that `fit` may make of it.

        A run that stored none is known by its settings alone.
        """
        if stored is None:
            return True
        schemes = [from_json(Scheme, entry["scheme"]) if entry["scheme"] else None for entry in stored]
        theirs = {name: scheme for scheme, entry in zip(schemes, stored, strict=True) for name in entry["modules"]}
        return theirs.keys() == self.modules.keys() and all(
            theirs[name] in self.options.get(name, [scheme]) for name, scheme in self.modules.items()
        )


def fused_modules(spec: ModelSpec) -> dict[str, list[str]]:
    """Return the modules that must share a scheme, by the name that engines have for them together."""
    members: dict[str, list[str]] = {}
    for name, linear in spec.quantizable_linears():
        members.setdefault(name.removesuffix(linear.name) + (linear.fused or linear.name), []).append(name)
    return members | {HEAD: [spec.head], EMBEDDING: [spec.embedding]}


def stated_settings(exceptions: ModuleSettings, spec: ModelSpec) -> dict[str, dict[str, Any]]:
    """Return, by module, the bits, group size and symmetry that the exceptions give it."""
    stated: dict[str, dict[str, Any]] = {}
    fused = fused_modules(spec)
    for key in ("bits", "group_size", "sym"):
        for pattern, value in exceptions.entries(key):
            for name in select(f"modules.{key}", pattern, fused):
                stated.setdefault(name, {})[key] = value
    return stated


def plan_schemes(settings: QuantizeSettings, spec: ModelSpec, chosen: ModuleSettings | None = None) -> SchemePlan:
    """Apply the recipe to a model, after any exceptions that `fit` has `chosen`.

    A later entry of `modules.*` beats an earlier one, and skipping beats all.
    """
    main, fused, outer = settings.main_scheme, fused_modules(spec), (spec.head, spec.embedding)
    exceptions = settings.modules.after(chosen) if chosen else settings.modules
    schemes = {name: main for name, _ in spec.quantizable_linears()}
    for name, stated in stated_settings(exceptions, spec).items():
        schemes[name] = replace(replace(main, sym=main.sym or name == spec.embedding), **stated)
    for pattern, scheme in exceptions.schemes(settings.group_size):
        schemes |= dict.fromkeys(select("modules.scheme", pattern, fused), scheme)
    skipped = {name for pattern in exceptions.skip for name in select("modules.skip", pattern, fused)}
    if skipped >= schemes.keys() - {*outer}:
        raise BadInput("modules.skip leaves nothing to quantize.")
    modules: dict[str, Scheme | None] = dict.fromkeys([spec.embedding, *dict(spec.linears()), *spec.outer_linears])
    for name, scheme in (item for item in schemes.items() if item[0] not in skipped):
        if name in outer and (refusal := outer_refusal(name, scheme, spec)):
            raise BadInput(refusal)
        may_shuffle = scheme.is_packed_int and not scheme.activations and name not in outer
        modules[name] = replace(
            scheme, act_order=settings.regroups and may_shuffle and scheme.group_size != PER_CHANNEL
        )
    return SchemePlan(main, modules, bool(settings.kv_cache))


def outer_refusal(name: str, scheme: Scheme, spec: ModelSpec) -> str | None:
    """Say why the head or the embedding cannot be in this scheme, if it cannot."""
    label = HEAD if name == spec.head else EMBEDDING
    if spec.tied:
        return f"{label} cannot be quantized, since this model's head and embedding are one tensor. Leave it out."
    if not scheme.is_packed_int or scheme.activations:
        return f"{label} takes only integer weights with 16-bit activations. Nearest: modules.scheme=[{label}:W8A16]."
    if label == EMBEDDING and not (scheme.sym and scheme.bits in FIELD_WIDTHS):
        return f"vLLM reads {label} only in 2, 4 or 8 bits, without zero points. Nearest: modules.bits=[{label}:8]."
    return None


def select(key: str, pattern: str, fused: Mapping[str, list[str]]) -> set[str]:
    """Return the modules that have the pattern's dotted parts in their names, and those that engines fuse with them.

    The head and the embedding answer only to their own names.
    """
    if members := fused.get(pattern.strip()) or fused.get(pattern.strip().lower()):
        return set(members)
    wanted = f"*.{pattern.strip().lower()}.*"
    inner = {joined: names for joined, names in fused.items() if joined not in (HEAD, EMBEDDING)}
    named = [joined for joined in inner if any(fnmatchcase(f".{name}.", wanted) for name in (joined, *inner[joined]))]
    if not named:
        names = (name for members in inner.values() for name in members)
        ends = {".".join(name.split(".")[start:]) for name in names for start in (0, 1, -2, -1)} | {HEAD, EMBEDDING}
        raise BadInput(f"{key}: {pattern!r:.80} names no linear in a block.{nearest(pattern, sorted(ends))}")
    return {name for joined in named for name in inner[joined]}


def _other_names(spec: ModelSpec, name: str, linear: LinearShape, format: str, is_packed: bool) -> list[str]:
    """Engines look for an exception under the name of the layer that they join a linear into."""
    fused, layer = linear.fused and name.removesuffix(linear.name) + linear.fused, spec.vllm_layer(name)
    if linear.expert is not None and format == "compressed-tensors":
        names = [f"{fused}.0.{projection}" for projection in EXPERT_PROJECTIONS]
        # Where vLLM joins the experts' tensors, it renames the ends of plain names, and then no longer finds them.
        is_renamed = is_packed and spec.config.model_type in JOINS_EXPERTS
        return names + [rf"re:{re.escape(str(fused))}\.0\.\w+$"] * is_renamed
    return [*filter(None, (fused, layer.name if layer else None))]


def describe_schemes(main: Scheme, schemes: Mapping[str, Scheme], spec: ModelSpec) -> dict[str, Any]:
    """Return a config that names each exception from the main scheme in every way that an engine looks for it."""
    # Readers of GPTQ tell an unquantized module by its tensors, so only the recipe's own exceptions are named.
    names_all = main.format != "gptq"
    exceptions: dict[str, Scheme | None] = {}
    for name, linear in spec.linears():
        if schemes.get(name) != main and (names_all or not linear.stays_dense):
            stored = spec.spellings(spec.stored_module(name))
            others = _other_names(spec, name, linear, main.format, name in schemes)
            exceptions |= dict.fromkeys([*stored, *others], schemes.get(name))
    if names_all:
        outer = (name for name in spec.outer_linears if name != HEAD)
        for name in (*spec.raw_linears(), *outer):
            exceptions |= dict.fromkeys(spec.spellings(name))
    # No engine takes these for linears, so they are named even in the main scheme.
    for name in (name for name in (spec.head, spec.embedding) if name in schemes):
        exceptions |= dict.fromkeys([*spec.spellings(name), *[HEAD] * (name == spec.head)], schemes[name])
    if spec.embedding in schemes and (layer := spec.vllm_layer(spec.embedding)) and not layer.is_named:
        exceptions["Embedding"] = schemes[spec.embedding]
    return WRITERS[main.format].describe(main, exceptions, spec.untouched_modules())
