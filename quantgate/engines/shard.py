"""What a load rule looks at, and what it says."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from quantgate.checkpoint.scheme import PER_CHANNEL, Scheme
from quantgate.engines.exclusions import method_of_load
from quantgate.model.architecture import Architecture
from quantgate.model.families import BY_KV_HEADS
from quantgate.model.layout import BlockLayout, LinearShape
from quantgate.model.skeleton import leaf_of, parent_of
from quantgate.model.vllm_types import Layer

SERVERS = ("vllm", "sglang")


@dataclass(frozen=True, kw_only=True)
class Shard:
    """One quantized linear, as one rank holds it."""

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

    def stored_as(self, *formats: str) -> bool:
        return self.scheme.format in formats

    @property
    def outputs(self) -> int:
        return sum(self.parts)

    @property
    def hidden_and_inner(self) -> tuple[int, int]:
        """For an expert's linear, the hidden size and a rank's share of the expert's width."""
        return (self.outputs, self.inputs) if self.writes else (self.inputs, self.outputs)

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


def shards_of(architecture: Architecture, schemes: Mapping[str, Scheme], engine: str, tp: int) -> dict[Shard, str]:
    """Return each kind of shard with the first module that it is one of. A block's first expert stands for all."""
    firsts: dict[Shard, str] = {}
    needs_weight: dict[frozenset[str], bool] = {}
    method, family = method_of_load(architecture, schemes), architecture.family
    model_type = architecture.text_config.model_type
    found_unstacked = engine == "vllm" or bool(family and family.sglang_finds_unstacked_experts)
    for index, (prefix, layout) in enumerate(architecture.blocks()):
        stacks = {experts.path: experts for experts in layout.experts}
        linears = [
            linear for name, linear in layout.linears.items() if f"{prefix}.{name}" in schemes and not linear.expert
        ]
        paths = frozenset(linear.path for linear in linears if linear.expert is None and not linear.place.transposed)
        if paths not in needs_weight:
            needs_weight[paths] = engine == "transformers" and architecture.skeleton.needs_dense_weights(index, paths)
        sizes, joined = {}, Counter[str]()
        for linear in linears:
            side = split_side(linear, architecture.vllm_layer(f"{prefix}.{linear.name}") if engine == "vllm" else None)
            if leaf_of(linear.name) in ("in_proj_a", "in_proj_b") and method in ("gptq", "awq", "auto-round"):
                # vLLM gives each rank the whole of these, which are too narrow for Marlin to split.
                side = None
            sizes[linear.name] = _rank_size(layout, linear, side, tp)
            joined[linear.fused or linear.name] += sum(sizes[linear.name][1])
        for linear in linears:
            name, (inputs, parts) = f"{prefix}.{linear.name}", sizes[linear.name]
            stack, is_compressed = stacks.get(linear.path), schemes[name].format == "compressed-tensors"
            unstacked = bool(stack and stack.saved_stacked and not (is_compressed and stack.form.parts_when_compressed))
            shard = Shard(
                scheme=schemes[name],
                method=method,
                model_type=model_type,
                leaf=leaf_of(name),
                inputs=inputs,
                parts=parts,
                fused_outputs=joined[linear.fused or linear.name],
                inputs_adjoin=inputs < linear.inputs,
                outputs_adjoin=sum(parts) < linear.outputs or name != architecture.fused_with.get(name, [name])[-1],
                routed=bool(stack),
                writes=linear.writes,
                unstacked=unstacked,
                found_unstacked=found_unstacked and engine in architecture.known_engines,
                is_conv1d=linear.place.transposed,
                needs_weight=needs_weight[paths],
            )
            firsts.setdefault(shard, name)
    if scheme := schemes.get(head := architecture.head):
        # Servers pad the vocabulary to a multiple of 64, and then split it.
        inputs, outputs = architecture.outer_linears[head][1].shape[1], -(-architecture.vocabulary // 64) * 64 // tp
        shard = Shard(
            scheme=scheme,
            method=method,
            model_type=model_type,
            leaf=head,
            inputs=inputs,
            parts=(outputs,),
            fused_outputs=outputs,
        )
        firsts.setdefault(shard, head)
    return firsts
