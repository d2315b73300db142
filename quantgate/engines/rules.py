"""Will it load? What each serving engine refuses or misreads, as rules read from its source."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any, NamedTuple

from quantgate.checkpoint.scheme import Scheme
from quantgate.engines.cpu_rules import CPU_RULES
from quantgate.engines.exclusions import method_of_load, misreading
from quantgate.engines.float_rules import FLOAT_RULES
from quantgate.engines.integer_rules import INTEGER_RULES
from quantgate.engines.shard import SERVERS, Rule, Shard
from quantgate.engines.versions import ENGINE_TITLES, ENGINE_VERSIONS
from quantgate.model.architecture import Architecture
from quantgate.model.layout import LinearShape
from quantgate.model.sharding import Rank, slice_of


class Load(NamedTuple):
    """What an engine is asked to load, and on which cards."""

    architecture: Architecture
    schemes: Mapping[str, Scheme]
    # The linears of any towers in the files, and whether each is packed.
    towers: Mapping[str, bool] = MappingProxyType({})
    hardware: str = "any"
    dtypes: Sequence[str] = ()


COMMON_RULES = (
    Rule(
        ("vllm",),
        lambda s: True,
        "its kernels need a card of capability 7.5",
        "name other validate.hardware",
        hardware=("sm70",),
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
        lambda s: s.needs_weight and s.stored_as("compressed-tensors") and (s.scheme.in_words or s.scheme.bits == 4),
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
        lambda s: s.is_conv1d and not s.stored_as("gptq"),
        "it unpacks this format only into nn.Linear, and this model's linears are Conv1D",
        "use format=gptq",
    ),
)


@dataclass(frozen=True, kw_only=True)
class Objection:
    engine: str
    tp: int
    reason: str
    cure: str
    module: str | None = None
    # Whether it is certain that the checkpoint cannot be served as asked. Other objections only warn.
    decisive: bool
    about_shape: bool = False
    # Whether the unquantized model would meet it too.
    is_inherited: bool = False

    @property
    def advice(self) -> str:
        first = self.cure[0].upper() + self.cure[1:] if self.is_inherited else f"Quantize again and {self.cure}"
        return f"{first}, or name other validate.engines."

    @property
    def message(self) -> str:
        return f"{ENGINE_TITLES[self.engine]} {ENGINE_VERSIONS[self.engine]} at TP={self.tp}: {self.reason}."


def source_refusal(architecture: Architecture, engine: str, tp: int) -> str | None:
    """Why the engine would refuse the model at this TP even unquantized."""
    for heads, kv_heads, _ in dict.fromkeys(architecture.attentions.values()):
        copies_kv_heads = engine in SERVERS and tp % kv_heads == 0
        if heads % tp or (kv_heads % tp and not copies_kv_heads):
            return f"{heads} heads with {kv_heads} KV heads do not split {tp} ways"
    for linear in architecture.distinct_linears:
        if linear.split == "rowwise" and linear.inputs % tp:
            return f"a width of {linear.inputs:,} does not split {tp} ways"
    return None


def _rank_size(linear: LinearShape, tp: int) -> tuple[int, int]:
    part = slice_of(linear, Rank(0, tp))
    kept = part.stop - part.start
    return (kept, linear.outputs) if linear.split == "rowwise" else (linear.inputs, kept)


def _shards(architecture: Architecture, schemes: Mapping[str, Scheme], tp: int) -> dict[Shard, str]:
    """Each with the first module that it is a shard of. A block's first expert stands for all."""
    firsts: dict[Shard, str] = {}
    needs_weight: dict[frozenset[str], bool] = {}
    method = method_of_load(architecture, schemes)
    for index, (prefix, layout) in enumerate(architecture.blocks()):
        stacks = {experts.path: experts for experts in layout.experts}
        linears = [
            linear for name, linear in layout.linears.items() if f"{prefix}.{name}" in schemes and not linear.expert
        ]
        paths = frozenset(linear.path for linear in linears if linear.expert is None and not linear.place.transposed)
        if paths not in needs_weight:
            needs_weight[paths] = architecture.skeleton.needs_dense_weights(index, paths)
        sizes, joined = {linear.name: _rank_size(linear, tp) for linear in linears}, Counter[str]()
        for linear in linears:
            joined[linear.fused or linear.name] += sizes[linear.name][1]
        for linear in linears:
            name = f"{prefix}.{linear.name}"
            stack, is_compressed = stacks.get(linear.path), schemes[name].format == "compressed-tensors"
            unstacked = bool(stack and stack.saved_stacked and not (is_compressed and stack.form.parts_when_compressed))
            shard = Shard(
                scheme=schemes[name],
                method=method,
                inputs=sizes[linear.name][0],
                outputs=sizes[linear.name][1],
                fused_outputs=joined[linear.fused or linear.name],
                inputs_adjoin=sizes[linear.name][0] < linear.inputs,
                outputs_adjoin=sizes[linear.name][1] < linear.outputs
                or name != architecture.fused_with.get(name, [name])[-1],
                routed=bool(stack),
                unstacked=unstacked,
                found_unstacked=bool(architecture.family and architecture.family.engines_find_unstacked_experts),
                is_conv1d=linear.place.transposed,
                needs_weight=needs_weight[paths],
            )
            firsts.setdefault(shard, name)
    if scheme := schemes.get(head := architecture.head):
        # Servers pad the vocabulary to a multiple of 64, and then split it.
        inputs, outputs = architecture.outer_linears[head][1].shape[1], -(-architecture.vocabulary // 64) * 64 // tp
        firsts.setdefault(
            Shard(scheme=scheme, method=method, inputs=inputs, outputs=outputs, fused_outputs=outputs), head
        )
    return firsts


def _rules_for(shards: list[Shard]) -> Iterator[tuple[Rule, list[Shard]]]:
    yield from ((rule, shards) for rule in (*COMMON_RULES, *CPU_RULES))
    for rules, in_words in ((INTEGER_RULES, True), (FLOAT_RULES, False)):
        yield from ((rule, [shard for shard in shards if shard.scheme.in_words == in_words]) for rule in rules)


def objections(load: Load, engine: str, tp: int) -> Iterator[Objection]:
    """Each rule that applies, once, at the first module that it applies to."""
    architecture, schemes, towers, hardware, dtypes = load
    if refusal := source_refusal(architecture, engine, tp):
        reason = f"{refusal}, with or without quantization"
        yield Objection(
            engine=engine,
            tp=tp,
            reason=reason,
            cure="choose another validate.tp",
            decisive=False,
            about_shape=True,
            is_inherited=True,
        )
        return
    if engine == "vllm" and (lacking := _lacking_for_vllm(architecture)):
        reason = f"config.json lacks {lacking}, so it fails or computes another model, with or without quantization"
        yield Objection(
            engine=engine, tp=tp, reason=reason, cure="set that in config.json", decisive=True, is_inherited=True
        )
    firsts, is_known = _shards(architecture, schemes, tp), engine in architecture.known_engines
    for rule, shards in _rules_for(list(firsts)):
        is_in_force = (
            engine in rule.engines and hardware in (rule.hardware or [hardware]) and rule.dtype in (None, *dtypes)
        )
        if is_in_force and (shard := next(filter(rule.applies, shards), None)):
            # How an engine splits a type that we have no rules for is a guess.
            fields, verified = (
                vars(shard) | shard.scheme.to_json(),
                rule.verified and (is_known or not rule.about_shape),
            )
            yield Objection(
                engine=engine,
                tp=tp,
                reason=rule.reason.format(**fields) + ("" if verified else " (unverified)"),
                cure=rule.cure.format(**fields),
                module=firsts[shard],
                decisive=verified,
                about_shape=rule.about_shape,
            )
    if engine in SERVERS and (module := _unlike_fused_member(architecture, schemes)):
        yield Objection(
            engine=engine,
            tp=tp,
            reason="it fuses the linears that share an input, and a block's experts; these are not quantized alike",
            cure="quantize q, k and v alike, gate and up alike, and a block's experts alike",
            module=module,
            decisive=True,
        )
    if found := misreading(architecture, schemes, towers, engine):
        yield Objection(engine=engine, tp=tp, reason=found.reason, cure=found.cure, module=found.module, decisive=True)


def _lacking_for_vllm(architecture: Architecture) -> str:
    needs, config = architecture.family.vllm_needs if architecture.family else {}, architecture.text_config
    return " and ".join(f'"{key}": "{value}"' for key, value in needs.items() if getattr(config, key, None) != value)


def _unlike_fused_member(architecture: Architecture, schemes: Mapping[str, Scheme]) -> str | None:
    fused: dict[str, Scheme | None] = {}
    for name, linear in architecture.linears():
        if linear.fused and fused.setdefault(
            name.removesuffix(linear.name) + linear.fused, schemes.get(name)
        ) != schemes.get(name):
            return name
    return None


def all_objections(load: Load, engine: str, tps: list[int]) -> Iterator[Objection]:
    """Objections at each TP. An engine must run one of them; if it runs none, what it says to TP=1 counts too."""
    runs_none = all(source_refusal(load.architecture, engine, tp) for tp in tps)
    for tp in [1, *tps] if runs_none else tps:
        for objection in objections(load, engine, tp):
            yield replace(objection, decisive=True) if runs_none and objection.is_inherited else objection


def engine_table(load: Load, tps: list[int]) -> list[dict[str, Any]]:
    rows, architecture = [], load.architecture
    for engine, version in ENGINE_VERSIONS.items():
        found = list(all_objections(load, engine, tps))
        for tp in sorted({*tps, *(objection.tp for objection in found)}):
            at_tp = [objection for objection in found if objection.tp == tp]
            reasons = [objection.reason for objection in at_tp]
            if source_refusal(architecture, engine, tp) or any(objection.decisive for objection in at_tp):
                loads = "no"
            elif engine not in architecture.known_engines:
                loads, reasons = "unknown", ["quantgate has no rules for this model type", *reasons]
            elif engine == "transformers" and tp > 1 and not architecture.text_config.base_model_tp_plan:
                loads, reasons = "unknown", ["it has no plan for splitting this model type", *reasons]
            else:
                loads = "doubtful" if at_tp else "yes"
            rows.append({"engine": engine, "version": version, "tp": tp, "loads": loads, "reasons": reasons})
    return rows
