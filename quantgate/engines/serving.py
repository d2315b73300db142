"""Describes how an engine serves a model: each rank's share of a linear, and what it quantizes as it runs."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from quantgate.checkpoint.scheme import FP8, INT, MXFP4, MXFP8, NVFP4, PER_CHANNEL, ActivationScheme, Scheme
from quantgate.core.cards import CPU
from quantgate.engines.exclusions import method_of_load
from quantgate.model.run.quantizers import FP8_PRODUCTS, KV_CACHE
from quantgate.model.storage.inventory import respelled
from quantgate.model.storage.stored import StoredModel
from quantgate.model.structure.families import BY_KV_HEADS
from quantgate.model.structure.layout import BlockLayout, LinearShape
from quantgate.model.structure.skeleton import leaf_of, parent_of
from quantgate.model.structure.spec import ModelSpec
from quantgate.model.structure.vllm_types import Layer

SERVERS = ("vllm", "sglang")
WITHOUT_FP8, BLACKWELL = ("sm70", "sm75", "sm80", "sm86"), ("sm100", "sm120")
# Where servers quantize activations. ROCm emulates FP4, and INT8 has no weight-only kernel to fall back to.
NATIVE_ON = {FP8: ("sm89", "sm90", *BLACKWELL, "rocm", CPU)} | dict.fromkeys(
    (NVFP4, MXFP4, MXFP8), (*BLACKWELL, "rocm")
)
# Keys of config.json that count the heads of recurrent layers, and their groups, of which a single one is copied.
RECURRENT_HEADS = ("linear_num_key_heads", "linear_num_value_heads", "mamba_n_heads", "mamba_num_heads")
MAMBA_GROUPS = ("mamba_n_groups", "n_groups")


@dataclass(frozen=True, kw_only=True)
class RankLinear:
    """Describes one quantized linear as one rank holds it."""

    scheme: Scheme
    # The config's `quant_method`. That of auto-round is not the format of its tensors.
    method: str
    # The text model's type, and the last part of the linear's name.
    model_type: str
    leaf: str
    inputs: int
    # Its outputs, as the parts that engines split one by one, such as those of a joined q, k and v.
    parts: tuple[int, ...]
    # With those that an engine joins it with.
    fused_outputs: int
    # Whether another rank's inputs follow its own, and whether another rank's or a fused linear's outputs do.
    inputs_adjoin: bool = False
    outputs_adjoin: bool = False
    # Whether it is an expert's, and whether its output goes to the residual stream.
    routed: bool = False
    writes: bool = False
    # Whether the source keeps it in a stack of experts, and whether the engine is known to find it outside that.
    unstacked: bool = False
    found_unstacked: bool = False
    is_conv1d: bool = False
    # Whether transformers' code for the model touches the `weight` of a linear in its block while it loads.
    needs_weight: bool = False
    # If it is the head: all its outputs, as the files have them.
    vocabulary: int = 0

    def stored_as(self, *formats: str) -> bool:
        return self.scheme.format in formats

    @property
    def outputs(self) -> int:
        return sum(self.parts)

    @property
    def hidden_and_inner(self) -> tuple[int, int]:
        """Return, for an expert's linear, the hidden size and a rank's share of the expert's width."""
        return (self.outputs, self.inputs) if self.writes else (self.inputs, self.outputs)

    @property
    def grouped(self) -> bool:
        return self.scheme.group_size != PER_CHANNEL


@dataclass(frozen=True)
class Rule:
    engines: tuple[str, ...]
    applies: Callable[[RankLinear], bool]
    reason: str  # Formatted with the fields of the shard and its scheme.
    cure: str
    # False where the behaviour is inferred rather than read or run. Such a rule only warns.
    verified: bool = True
    # Whether padding can satisfy it.
    about_shape: bool = False
    # Whether it shows only after the weights are loaded, so that a dry load cannot overrule it.
    past_loading: bool = False
    # If it holds only where validate.hardware names one of these.
    hardware: tuple[str, ...] = ()
    # If it holds only where validate.dtypes names this one.
    dtype: str | None = None


def split_side(linear: LinearShape, layer: Layer | None) -> str | None:
    """Say whether ranks divide a linear's "inputs" or its "outputs". Without vLLM's layer, it is as the gate does."""
    if layer and not layer.is_experts:
        return layer.split
    return {"rowwise": "inputs", "colwise": "outputs"}.get(linear.split or "")


def _rank_size(layout: BlockLayout, linear: LinearShape, side: str | None, tp: int) -> tuple[int, tuple[int, ...]]:
    """Return a rank's inputs, and its outputs of each part."""
    if side != "outputs":
        return linear.inputs // (tp if side else 1), (linear.outputs,)
    leaf, parent = leaf_of(linear.name), parent_of(linear.name)
    heads = linear.heads or layout.attentions.get(parent_of(linear.path), (None, None))[1]
    if heads and leaf in BY_KV_HEADS:
        # Ranks that outnumber the KV heads copy them.
        return linear.inputs, (linear.outputs // min(tp, heads.kv),)
    if heads and linear.outputs == (heads.query + 2 * heads.kv) * heads.size and not linear.fused:
        return linear.inputs, (heads.query * heads.size // tp, *2 * [heads.kv * heads.size // min(tp, heads.kv)])
    if leaf == "in_proj" and (steps := layout.tensors.get(f"{parent}.dt_bias")):
        # Mamba's gate and input, B and C, and a step for each head.
        inner, count = layout.linears[f"{parent}.out_proj"].inputs, steps.shape[0]
        state = (linear.outputs - count) // 2 - inner
        return linear.inputs, tuple(size // tp for size in (inner, inner, state, state, count))
    return linear.inputs, (linear.outputs // tp,)


def rank_linears(spec: ModelSpec, schemes: Mapping[str, Scheme], engine: str, tp: int) -> dict[RankLinear, str]:
    """Return each kind of shard with the first module that it is one of. A block's first expert stands for all."""
    firsts: dict[RankLinear, str] = {}
    needs_weight: dict[frozenset[str], bool] = {}
    method, family = method_of_load(spec, schemes), spec.family
    model_type = spec.text_config.model_type
    found_unstacked = engine == "vllm" or bool(family and family.sglang_finds_unstacked_experts)
    for index, (prefix, layout) in enumerate(spec.blocks()):
        stacks = {experts.path: experts for experts in layout.experts}
        linears = [
            linear for name, linear in layout.linears.items() if f"{prefix}.{name}" in schemes and not linear.expert
        ]
        paths = frozenset(linear.path for linear in linears if linear.expert is None and not linear.location.transposed)
        if paths not in needs_weight:
            needs_weight[paths] = engine == "transformers" and spec.skeleton.needs_dense_weights(index, paths)
        sizes, joined = {}, Counter[str]()
        for linear in linears:
            side = split_side(linear, spec.vllm_layer(f"{prefix}.{linear.name}") if engine == "vllm" else None)
            if leaf_of(linear.name) in ("in_proj_a", "in_proj_b") and method in ("gptq", "awq", "auto-round"):
                # vLLM gives each rank the whole of these, which are too narrow for Marlin to split.
                side = None
            sizes[linear.name] = _rank_size(layout, linear, side, tp)
            joined[linear.fused or linear.name] += sum(sizes[linear.name][1])
        for linear in linears:
            name, (inputs, parts) = f"{prefix}.{linear.name}", sizes[linear.name]
            stack, is_compressed = stacks.get(linear.path), schemes[name].format == "compressed-tensors"
            unstacked = bool(stack and stack.saved_stacked and not (is_compressed and stack.form.takes_all_tokens))
            shard = RankLinear(
                scheme=schemes[name],
                method=method,
                model_type=model_type,
                leaf=leaf_of(name),
                inputs=inputs,
                parts=parts,
                fused_outputs=joined[linear.fused or linear.name],
                inputs_adjoin=inputs < linear.inputs,
                outputs_adjoin=sum(parts) < linear.outputs or name != spec.fused_with.get(name, [name])[-1],
                routed=bool(stack),
                writes=linear.writes,
                unstacked=unstacked,
                found_unstacked=found_unstacked and engine in spec.known_engines,
                is_conv1d=linear.location.transposed,
                needs_weight=needs_weight[paths],
            )
            firsts.setdefault(shard, name)
    if scheme := schemes.get(head := spec.head):
        # Servers pad the vocabulary to a multiple of 64, and then split it.
        inputs, outputs = spec.outer_linears[head][1].shape[1], -(-spec.vocabulary // 64) * 64 // tp
        shard = RankLinear(
            scheme=scheme,
            method=method,
            model_type=model_type,
            leaf=head,
            inputs=inputs,
            parts=(outputs,),
            fused_outputs=outputs,
            vocabulary=spec.outer_linears[head][1].shape[0],
        )
        firsts.setdefault(shard, head)
    return firsts


class Mode(NamedTuple):
    # As `Runner` takes it.
    quantizes: frozenset[str]
    # For people: the numbers that are left out of that.
    weight_only: str | None


def _runs_weight_only(number: str, engine: str, card: str) -> bool:
    return (engine, number) == ("sglang", MXFP4) or (engine in SERVERS and card not in NATIVE_ON.get(number, [card]))


def serving_modes(model: StoredModel, engines: Sequence[str], cards: Sequence[str]) -> list[Mode]:
    """Return each way in which these engines and cards run it. The first quantizes most."""
    numbers = frozenset(scheme.activations.number for scheme in model.schemes.values() if scheme.activations)
    fallbacks = [
        frozenset(number for number in numbers if _runs_weight_only(number, engine, card))
        for engine, card in product(engines or ["transformers"], cards)
    ]
    always, schemes = {KV_CACHE} if model.kv_cache else set(), set(model.schemes.values())
    if any(scheme.has_fp8_products for scheme in schemes):
        # W4AFP8 has no weight-only kernel. The cards that would need one refuse it.
        always, fallbacks = always | {FP8_PRODUCTS}, [left - {FP8} for left in fallbacks]
    if "vllm" in engines and any(one.is_packed_int and one.activations == ActivationScheme(INT) for one in schemes):
        # Of vLLM's kernels for W4A8 only Humming rounds the activations, and it is not the first choice.
        fallbacks += [left | {INT} for left in fallbacks]
    return [
        Mode((numbers - left) | always, "+".join(sorted(left)).upper() or None)
        for left in sorted(dict.fromkeys(fallbacks), key=len)
    ]


def refused_dtypes(spec: ModelSpec, schemes: Iterable[Scheme]) -> tuple[str, ...]:
    """Return the dtypes that vLLM serves neither this type of model in, nor any of these schemes."""
    return (*spec.refused_dtypes, *("fp16" for scheme in set(schemes) if scheme.has_fp8_products))


def source_refusal(spec: ModelSpec, engine: str, tp: int) -> str | None:
    """Return why the engine would refuse the model at this TP even unquantized."""
    for heads, kv_heads, _ in dict.fromkeys(spec.attentions.values()):
        copies_kv_heads = engine in SERVERS and tp % kv_heads == 0
        if heads % tp or (kv_heads % tp and not copies_kv_heads):
            return f"{heads} heads with {kv_heads} KV heads do not split {tp} ways"
    for layout, prefix in {layout: prefix for prefix, layout in spec.blocks()}.items():
        for name, linear in (item for item in layout.linears.items() if not item[1].expert):
            layer = spec.vllm_layer(f"{prefix}.{name}") if engine == "vllm" else None
            if split_side(linear, layer) == "inputs" and not linear.stays_dense and linear.inputs % tp:
                return f"a width of {linear.inputs:,} does not split {tp} ways"
    for key, count in _recurrent_counts(spec).items() if engine in SERVERS else ():
        if count % tp and not (count == 1 and key in MAMBA_GROUPS):
            return f"{key}={count} does not split {tp} ways"
    return _tower_refusal(spec, tp) if engine == "vllm" and spec.in_vllm else None


def _tower_refusal(spec: ModelSpec, tp: int) -> str | None:
    assert spec.in_vllm
    vision = getattr(spec.config, "vision_config", None)
    if (heads := getattr(vision, "num_attention_heads", None) or getattr(vision, "num_heads", tp)) % tp:
        refusal = f"the vision tower's {heads} heads do not split {tp} ways"
        return refusal if spec.in_vllm.splits_tower_heads else None
    for name, (inputs, _) in spec.tower_sizes.items():
        layer = spec.vllm_layer(respelled(spec, name))
        if layer and layer.split == "inputs" and inputs % tp:
            return f"a width of {inputs:,} in a tower does not split {tp} ways"
    return None


def _recurrent_counts(spec: ModelSpec) -> dict[str, int]:
    """A config has these keys even if all its blocks are of attention."""
    if not any("conv1d" in name for layout in set(spec.layouts) for name in layout.tensors):
        return {}
    counts = {key: getattr(spec.text_config, key, None) for key in (*RECURRENT_HEADS, *MAMBA_GROUPS)}
    return {key: count for key, count in counts.items() if isinstance(count, int)}


def unsplit_mamba_inputs(spec: ModelSpec, schemes: Mapping[str, Scheme], tp: int) -> list[str]:
    """Where ranks copy a Mamba layer's one group, vLLM splits only plain bytes with a scale for each output."""
    if tp == 1 or 1 not in map(_recurrent_counts(spec).get, MAMBA_GROUPS):
        return []
    is_plain = {
        own: own.bits == 8 and not own.is_packed_int and own.block_outputs == 1 for own in set(schemes.values())
    }
    return [name for name, scheme in schemes.items() if name.endswith(".in_proj") and not is_plain[scheme]]
