"""Will it load? What each serving engine refuses or misreads, as rules read from its source."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from quantgate.checkpoint.formats import CODECS
from quantgate.checkpoint.scheme import PER_CHANNEL, Scheme
from quantgate.engines.versions import ENGINE_TITLES, ENGINE_VERSIONS
from quantgate.model.architecture import Architecture, LinearShape
from quantgate.model.sharding import Rank, slice_of

KERNEL_GROUP_SIZES = (PER_CHANNEL, 32, 64, 128)
SERVERS = ("vllm", "sglang")


@dataclass(frozen=True)
class Shard:
    """One quantized linear, as one rank holds it."""

    scheme: Scheme
    inputs: int
    outputs: int
    routed: bool
    # Whether the source keeps it in a stack of experts, for which there is no agreed quantized form.
    unstacked: bool

    def stored_as(self, *formats: str) -> bool:
        return self.scheme.format in formats

    @property
    def grouped(self) -> bool:
        return self.scheme.group_size != PER_CHANNEL


@dataclass(frozen=True)
class Rule:
    engines: tuple[str, ...]
    applies: Callable[[Shard], bool]
    reason: str  # Formatted with the fields of the shard and its scheme.
    cure: str
    # False where the behaviour is inferred rather than read or run. Such a rule only warns.
    verified: bool = True
    # Whether padding can satisfy it.
    about_shape: bool = False


RULES = (
    Rule(
        SERVERS,
        lambda s: s.stored_as("gptq") and not s.scheme.sym,
        "it refuses asymmetric weights in the GPTQ format",
        "use format=compressed-tensors or sym=true",
    ),
    Rule(SERVERS, lambda s: s.stored_as("gptq") and s.scheme.bits < 4, "it refuses {bits}-bit GPTQ", "use bits=4"),
    Rule(
        SERVERS,
        lambda s: s.stored_as("gptq") and s.scheme.group_size not in KERNEL_GROUP_SIZES,
        "it refuses GPTQ groups of {group_size}",
        "use a group_size of 32, 64, 128 or -1",
    ),
    Rule(
        SERVERS,
        lambda s: not s.stored_as("gptq") and s.scheme.group_size not in KERNEL_GROUP_SIZES,
        "its fast kernels take no groups of {group_size}",
        "use a group_size of 32, 64, 128 or -1",
        verified=False,
    ),
    Rule(
        ("vllm",),
        lambda s: s.scheme.act_order and s.grouped,
        "it refuses groups in activation order (desc_act with a g_idx)",
        "use static_groups=true",
    ),
    Rule(
        ("transformers",),
        lambda s: s.stored_as("compressed-tensors") and s.scheme.act_order,
        "compressed-tensors 0.21 refuses actorder: group",
        "use static_groups=true",
    ),
    Rule(
        ("sglang",),
        lambda s: s.stored_as("compressed-tensors") and s.scheme.bits < 4,
        "it refuses {bits}-bit compressed-tensors",
        "use bits=4",
    ),
    Rule(
        ("vllm",),
        lambda s: s.stored_as("compressed-tensors") and s.scheme.bits < 4,
        "{bits}-bit compressed-tensors needs the Humming kernel",
        "use bits=4",
        verified=False,
    ),
    Rule(
        SERVERS,
        lambda s: s.stored_as("compressed-tensors") and s.scheme.bits == 8 and not s.scheme.sym,
        "few of its kernels take asymmetric 8-bit weights",
        "use sym=true",
        verified=False,
    ),
    Rule(
        SERVERS,
        lambda s: s.grouped and s.inputs % s.scheme.group_size != 0,
        "a rank's {inputs:,} inputs are no whole number of groups of {group_size}, so it stops or "
        "reads the wrong scales",
        "use a group_size that divides {inputs:,}, or another validate.tp",
        about_shape=True,
    ),
    Rule(
        SERVERS,
        lambda s: (not s.stored_as("compressed-tensors") or not s.scheme.sym) and s.outputs * s.scheme.bits % 32 != 0,
        "a rank's {outputs:,} outputs do not fill whole 32-bit words",
        "use format=compressed-tensors with sym=true, or another validate.tp",
        about_shape=True,
    ),
    Rule(
        ("sglang",),
        lambda s: s.stored_as("gptq") and not s.routed and (s.inputs % 128 != 0 or s.outputs % 64 != 0),
        "its GPTQ kernel needs multiples of 128 inputs and 64 outputs, and a rank has {inputs:,} and {outputs:,}",
        "use format=compressed-tensors",
        about_shape=True,
    ),
    Rule(
        SERVERS,
        lambda s: s.routed and not s.scheme.sym and s.stored_as("compressed-tensors"),
        "its kernels for compressed-tensors experts may take only symmetric weights",
        "use sym=true or format=awq",
        verified=False,
    ),
    Rule(
        SERVERS,
        lambda s: s.unstacked,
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
        lambda s: s.routed and not s.stored_as("compressed-tensors"),
        "it holds experts in one tensor, which GPTQ and AWQ layers may not replace",
        "use format=compressed-tensors",
        verified=False,
    ),
)


@dataclass(frozen=True, kw_only=True)
class Objection:
    engine: str
    tp: int
    reason: str
    cure: str
    module: str | None = None
    # Whether it is certain, and quantization is to blame. Other objections only warn.
    decisive: bool
    about_shape: bool = False

    @property
    def message(self) -> str:
        return f"{ENGINE_TITLES[self.engine]} {ENGINE_VERSIONS[self.engine]} at TP={self.tp}: {self.reason}."


def source_refusal(architecture: Architecture, engine: str, tp: int) -> str | None:
    """Why the engine would refuse the model at this TP even unquantized."""
    heads, kv_heads = architecture.heads, architecture.kv_heads
    copies_kv_heads = engine in SERVERS and tp % kv_heads == 0
    if heads % tp or (kv_heads % tp and not copies_kv_heads):
        return f"{heads} heads with {kv_heads} KV heads do not split {tp} ways"
    for linear in architecture.distinct_linears:
        if linear.is_writer and linear.inputs % tp:
            return f"a width of {linear.inputs:,} does not split {tp} ways"
    return None


def _shard(architecture: Architecture, linear: LinearShape, scheme: Scheme, tp: int) -> Shard:
    part, experts = slice_of(architecture, linear, Rank(0, tp)), architecture.family.experts
    kept, routed = part.stop - part.start, linear.unit.expert is not None
    inputs, outputs = (kept, linear.outputs) if linear.is_writer else (linear.inputs, kept)
    return Shard(scheme, inputs, outputs, routed, routed and bool(experts and experts.stacks))


def objections(architecture: Architecture, schemes: Mapping[str, Scheme], engine: str, tp: int) -> Iterator[Objection]:
    """Each rule that applies, once, at the first module that it applies to."""
    if refusal := source_refusal(architecture, engine, tp):
        reason = f"{refusal}, with or without quantization"
        yield Objection(
            engine=engine, tp=tp, reason=reason, cure="serve it at another TP", decisive=False, about_shape=True
        )
        return
    firsts: dict[Shard, str] = {}
    for name, linear in architecture.linears():
        if name in schemes:
            firsts.setdefault(_shard(architecture, linear, schemes[name], tp), name)
    for rule in (rule for rule in RULES if engine in rule.engines):
        if shard := next(filter(rule.applies, firsts), None):
            fields = vars(shard) | vars(shard.scheme)
            yield Objection(
                engine=engine,
                tp=tp,
                reason=rule.reason.format(**fields) + ("" if rule.verified else " (unverified)"),
                cure=rule.cure.format(**fields),
                module=firsts[shard],
                decisive=rule.verified,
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
    if module := _unread_exception(architecture, schemes, engine):
        where = "only under the fused module's name" if engine == "vllm" else "not at all"
        yield Objection(
            engine=engine,
            tp=tp,
            reason=f"it reads the GPTQ config's `dynamic` exceptions {where}, and so mistakes this module's scheme",
            cure="use format=compressed-tensors",
            module=module,
            decisive=True,
        )


def _unread_exception(architecture: Architecture, schemes: Mapping[str, Scheme], engine: str) -> str | None:
    config = architecture.stored_config.get("quantization_config") or {}
    if not config.get("dynamic") or engine == "sglang" or any(own.format != "gptq" for own in schemes.values()):
        return None
    for name, linear in architecture.linears():
        if engine == "transformers":
            seen = CODECS["gptq"].scheme_of({**config, "dynamic": None}, name, True)
        elif name in schemes and linear.is_fused:
            fused = name.removesuffix(linear.name) + linear.unit.fused
            seen = CODECS["gptq"].scheme_of({**config, "modules_in_block_to_quantize": None}, fused, True)
        else:
            continue
        if seen != schemes.get(name):
            return name
    return None


def _unlike_fused_member(architecture: Architecture, schemes: Mapping[str, Scheme]) -> str | None:
    fused: dict[str, Scheme | None] = {}
    for name, linear in architecture.linears():
        key = name.removesuffix(linear.name) + linear.unit.fused
        if linear.is_fused and fused.setdefault(key, schemes.get(name)) != schemes.get(name):
            return name
    return None


def all_objections(
    architecture: Architecture, schemes: Mapping[str, Scheme], engine: str, tps: list[int]
) -> Iterator[Objection]:
    """Objections at each TP. Where the engine would run none of them, what it says to TP=1 counts too."""
    if all(source_refusal(architecture, engine, tp) for tp in tps):
        tps = [1, *tps]
    for tp in tps:
        yield from objections(architecture, schemes, engine, tp)


def engine_table(architecture: Architecture, schemes: Mapping[str, Scheme], tps: list[int]) -> list[dict[str, Any]]:
    rows = []
    for engine, version in ENGINE_VERSIONS.items():
        found = list(all_objections(architecture, schemes, engine, tps))
        for tp in sorted({*tps, *(objection.tp for objection in found)}):
            own = [objection for objection in found if objection.tp == tp]
            refused = source_refusal(architecture, engine, tp) or any(objection.decisive for objection in own)
            loads = "no" if refused else "doubtful" if own else "yes"
            reasons = [objection.reason for objection in own]
            rows.append({"engine": engine, "version": version, "tp": tp, "loads": loads, "reasons": reasons})
    return rows
