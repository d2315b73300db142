"""Applies quantgate's own rules on what each serving engine refuses or misreads."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import inf
from typing import NamedTuple

from quantgate.checkpoint.formats import CODECS, method_of
from quantgate.checkpoint.scheme import KV_PER_HEAD, Scheme
from quantgate.engines.exclusions import misreading, unread_config
from quantgate.engines.kernel_rules import CPU_RULES, FLOAT_RULES, INTEGER_RULES, ROUNDED_INPUT_RULES
from quantgate.engines.serving import (
    SERVERS,
    WITHOUT_FP8,
    RankLinear,
    Rule,
    rank_linears,
    source_refusal,
    unsplit_mamba_inputs,
)
from quantgate.engines.vllm_reading import unpackable, vllm_misreading
from quantgate.kernels.layout import FIELD_WIDTHS
from quantgate.model.storage.inventory import unserved
from quantgate.model.storage.stored import StoredModel
from quantgate.model.structure.config import vllm_needs
from quantgate.model.structure.spec import ModelSpec

SPARSE_ATTENTION = ("deepseek_v32", "glm_moe_dsa")


class Load(NamedTuple):
    """Holds what an engine is asked to load, and on which cards. Without `files`, no list of the config is checked."""

    spec: ModelSpec
    schemes: Mapping[str, Scheme]
    files: StoredModel | None = None
    hardware: str = "any"
    dtypes: Sequence[str] = ()

    @classmethod
    def of(cls, model: StoredModel, hardware: str = "any", dtypes: Sequence[str] = ()) -> "Load":
        return cls(model.spec, model.schemes, model, hardware, dtypes)


COMMON_RULES = (
    Rule(
        ("vllm",),
        lambda s: True,
        "its kernels need a card of capability 7.5",
        "name other validate.hardware",
        past_loading=True,
        hardware=("sm70",),
    ),
    Rule(
        ("vllm",),
        lambda s: (
            s.model_type == "llama4_text"
            and s.leaf in ("q_proj", "k_proj")
            and (s.stored_as("gptq", "awq") or not s.scheme.sym)
        ),
        "it reorders the outputs of Llama 4's {leaf} for RoPE, but leaves some tensors of this format as they are",
        "use format=compressed-tensors with sym=true",
        past_loading=True,
    ),
    Rule(
        SERVERS,
        lambda s: s.unstacked and not s.found_unstacked,
        "this family's quantized experts have no agreed names, and it may not find them one by one",
        "use modules.skip=[experts]",
        verified=False,
    ),
    Rule(
        ("transformers",),
        lambda s: s.unstacked,
        "it reads this family's experts only stacked and unquantized, and leaves others uninitialised",
        "use modules.skip=[experts]",
    ),
    Rule(
        ("transformers",),
        lambda s: s.routed and s.stored_as("gptq", "awq"),
        "it holds experts in one tensor, which GPTQ and AWQ layers may not replace",
        "use format=compressed-tensors",
        verified=False,
    ),
    Rule(
        ("transformers",),
        lambda s: (
            s.needs_weight and s.stored_as("compressed-tensors") and (s.scheme.is_packed_int or s.scheme.bits == 4)
        ),
        "its code for this model reads a linear's `weight` while it loads, which a packed one lacks",
        "try format=gptq",
    ),
    Rule(
        ("transformers",),
        lambda s: s.needs_weight and not s.stored_as("compressed-tensors"),
        "its code for this model reads a linear's `weight` while it loads, which a packed one may lack",
        "serve it with another engine",
        verified=False,
    ),
    Rule(
        ("transformers",),
        lambda s: s.is_conv1d,
        "it does not load packed weights into this model's linears, which are Conv1D",
        "serve it with another engine",
    ),
)


@dataclass(frozen=True, kw_only=True)
class Objection:
    reason: str
    cure: str
    module: str | None = None
    # Whether it is certain that the checkpoint cannot be served as asked. Other objections only warn.
    decisive: bool = True
    about_shape: bool = False
    past_loading: bool = False
    # Whether the unquantized model would meet it too.
    is_inherited: bool = False
    # If it holds in only one.
    dtype: str | None = None

    @property
    def advice(self) -> str:
        first = self.cure[0].upper() + self.cure[1:] if self.is_inherited else f"Quantize again and {self.cure}"
        return f"{first}, or name other validate.engines."


def objections(load: Load, engine: str, tp: int) -> Iterator[Objection]:
    """Yield each rule that applies, once, at the first module that it applies to."""
    spec, schemes, files = load[:3]
    if refusal := source_refusal(spec, engine, tp):
        reason, cure = f"{refusal}, with or without quantization", "choose another validate.tp"
        yield Objection(reason=reason, cure=cure, decisive=False, about_shape=True, is_inherited=True)
        return
    yield from _vllm_objections(load, tp) if engine == "vllm" else ()
    yield from _shard_objections(load, engine, rank_linears(spec, schemes, engine, tp))
    if engine in SERVERS and (module := _unlike_fused_member(spec, schemes)):
        yield Objection(
            reason="it fuses the linears that share an input, and a block's experts; these are not quantized alike",
            cure="quantize q, k and v alike, gate and up alike, and a block's experts alike",
            module=module,
        )
    config = spec.stored_config.get("quantization_config")
    if engine == "sglang" and config and CODECS[method_of(config)].kv_cache(config) == KV_PER_HEAD:
        reason = "it ignores the KV cache's scales for each head, which the gate has run"
        yield Objection(reason=reason, cure="use kv_cache=fp8", decisive=False)
    found = unread_config(spec, schemes, engine)
    if files and not found:
        if engine == "vllm":
            found = vllm_misreading(spec, schemes, files.tensors.headers)
        else:
            found = misreading(spec, schemes, files.inventory.tower_linears(), engine)
    if found:
        yield Objection(reason=found.reason, cure=found.cure, module=found.module)


def _rules_for(shards: list[RankLinear]) -> Iterator[tuple[Rule, list[RankLinear]]]:
    yield from ((rule, shards) for rule in (*COMMON_RULES, *CPU_RULES))
    for rules, is_packed_int in ((INTEGER_RULES, True), (FLOAT_RULES, False)):
        yield from (
            (rule, [shard for shard in shards if shard.scheme.is_packed_int == is_packed_int]) for rule in rules
        )
    rounding = [shard for shard in shards if shard.scheme.is_packed_int and shard.scheme.activations]
    yield from ((rule, rounding) for rule in ROUNDED_INPUT_RULES)


def _shard_objections(load: Load, engine: str, firsts: Mapping[RankLinear, str]) -> Iterator[Objection]:
    for rule, shards in _rules_for(list(firsts)):
        is_in_force = load.hardware in (rule.hardware or [load.hardware]) and rule.dtype in (None, *load.dtypes)
        if is_in_force and engine in rule.engines and (shard := next(filter(rule.applies, shards), None)):
            fields = vars(shard) | shard.scheme.to_json() | {"outputs": shard.outputs}
            # How an engine splits a type that we have no rules for is a guess.
            verified = rule.verified and (engine in load.spec.known_engines or not rule.about_shape)
            yield Objection(
                reason=rule.reason.format(**fields) + ("" if verified else " (unverified)"),
                cure=rule.cure.format(**fields),
                module=firsts[shard],
                decisive=verified,
                about_shape=rule.about_shape,
                past_loading=rule.past_loading,
                dtype=rule.dtype,
            )


def _vllm_objections(load: Load, tp: int) -> Iterator[Objection]:
    """Yield those that concern the model as a whole."""
    spec, schemes, files = load[:3]
    if spec.in_vllm and (refusal := spec.in_vllm.refusal):
        reason = f"it does not load this model type, with or without quantization: {refusal}"
        yield Objection(reason=reason, cure="show that your vLLM does with validate.loader", is_inherited=True)
    if unmet := [need for need in vllm_needs(spec.config) if need.stated != need.wanted]:
        lacking = " and ".join(f'"{need.dotted}": {json.dumps(need.wanted)}' for need in unmet)
        reason = f"config.json lacks {lacking}, so it fails or computes another model, with or without quantization"
        yield Objection(reason=reason, cure="set that in config.json", past_loading=True, is_inherited=True)
    if spec.text_config.model_type in SPARSE_ATTENTION and load.hardware in (*WITHOUT_FP8, "sm89"):
        reason = "its sparse attention needs a card of capability 9.0, with or without quantization"
        yield Objection(reason=reason, cure="name other validate.hardware", is_inherited=True)
    has_unlike_heads = len({heads.size for heads in spec.attentions.values()}) > 1
    if files and has_unlike_heads and load.hardware in WITHOUT_FP8 and files.kv_cache:
        reason = "where blocks differ in the size of their heads, its FP8 KV cache needs a card of capability 8.9"
        yield Objection(reason=reason, cure="leave out kv_cache")
    if (table := schemes.get(spec.embedding)) and not (table.sym and table.bits in FIELD_WIDTHS):
        reason = "it looks an embedding's rows up rightly only in 2, 4 or 8 bits, without zero points"
        yield Objection(reason=reason, cure="leave the embedding unquantized", module=spec.embedding, past_loading=True)
    for module in unsplit_mamba_inputs(spec, schemes, tp)[:1]:
        reason = "it cannot split the packed in_proj of a Mamba layer with one group"
        yield Objection(reason=reason, cure="use modules.skip=[in_proj], or validate.tp=[1]", module=module)
    for name in list(unserved(spec, files.tensors.headers) if files else ())[:1]:
        assert files
        yield Objection(
            reason=f"it reads {files.tensors.headers[name].key} only under another name or shape",
            cure="let quantgate write the files",
            module=name.rpartition(".")[0],
        )


def _unlike_fused_member(spec: ModelSpec, schemes: Mapping[str, Scheme]) -> str | None:
    fused: dict[str, Scheme | None] = {}
    for name, linear in spec.linears():
        if linear.fused and fused.setdefault(
            name.removesuffix(linear.name) + linear.fused, schemes.get(name)
        ) != schemes.get(name):
            return name
    return None


def objections_by_tp(load: Load, engine: str, tps: Sequence[int]) -> dict[int, list[Objection]]:
    """Return an engine's objections at each TP. If it runs none of them, those at TP=1 count too."""
    runs_none = all(source_refusal(load.spec, engine, tp) for tp in tps)
    found = {
        tp: [
            replace(own, decisive=True) if runs_none and own.is_inherited else own
            for own in objections(load, engine, tp)
        ]
        for tp in ([1, *tps] if runs_none else tps)
    }
    return {tp: own for tp, own in found.items() if own or tp in tps}


def loadable(
    load: Load, modules: Sequence[str], candidates: Sequence[Scheme], engines: Sequence[str], tps: Sequence[int]
) -> list[Scheme]:
    """Return the candidates that all engines load these fused modules in at each TP, with the fewest doubts."""
    spec, doubts = load.spec, dict.fromkeys(candidates, 0.0)
    for engine, tp in product(engines, tps):
        if source_refusal(spec, engine, tp):
            continue
        shards = rank_linears(spec, dict.fromkeys(modules, candidates[0]), engine, tp)
        for scheme in candidates:
            firsts = {replace(shard, scheme=scheme): module for shard, module in shards.items()}
            doubts[scheme] += sum(inf if found.decisive else 1 for found in _shard_objections(load, engine, firsts))
            doubts[scheme] += inf if engine == "vllm" and unpackable(spec, {modules[0]: scheme}) else 0
    fewest = min(doubts.values())
    return [scheme for scheme in candidates if doubts[scheme] == fewest < inf]
