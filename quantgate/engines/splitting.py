"""The TPs at which an engine cannot split a model's heads and widths among its ranks."""

from collections.abc import Mapping

from quantgate.checkpoint.scheme import Scheme
from quantgate.engines.shard import SERVERS, split_side
from quantgate.model.architecture import Architecture
from quantgate.model.served_tensors import respelled

# Keys of config.json that count the heads of recurrent layers, and their groups, of which a single one is copied.
RECURRENT_HEADS = ("linear_num_key_heads", "linear_num_value_heads", "mamba_n_heads", "mamba_num_heads")
MAMBA_GROUPS = ("mamba_n_groups", "n_groups")


def source_refusal(architecture: Architecture, engine: str, tp: int) -> str | None:
    """Why the engine would refuse the model at this TP even unquantized."""
    for heads, kv_heads, _ in dict.fromkeys(architecture.attentions.values()):
        copies_kv_heads = engine in SERVERS and tp % kv_heads == 0
        if heads % tp or (kv_heads % tp and not copies_kv_heads):
            return f"{heads} heads with {kv_heads} KV heads do not split {tp} ways"
    for layout, prefix in {layout: prefix for prefix, layout in architecture.blocks()}.items():
        for name, linear in (item for item in layout.linears.items() if not item[1].expert):
            layer = architecture.vllm_layer(f"{prefix}.{name}") if engine == "vllm" else None
            if split_side(linear, layer) == "inputs" and not linear.stays_dense and linear.inputs % tp:
                return f"a width of {linear.inputs:,} does not split {tp} ways"
    for key, count in _recurrent_counts(architecture).items() if engine in SERVERS else ():
        if count % tp and not (count == 1 and key in MAMBA_GROUPS):
            return f"{key}={count} does not split {tp} ways"
    return _tower_refusal(architecture, tp) if engine == "vllm" and architecture.in_vllm else None


def _tower_refusal(architecture: Architecture, tp: int) -> str | None:
    assert architecture.in_vllm
    vision = getattr(architecture.config, "vision_config", None)
    if (heads := getattr(vision, "num_attention_heads", None) or getattr(vision, "num_heads", tp)) % tp:
        refusal = f"the vision tower's {heads} heads do not split {tp} ways"
        return refusal if architecture.in_vllm.splits_tower_heads else None
    for name, (inputs, _) in architecture.tower_sizes.items():
        layer = architecture.vllm_layer(respelled(architecture, name))
        if layer and layer.split == "inputs" and inputs % tp:
            return f"a width of {inputs:,} in a tower does not split {tp} ways"
    return None


def _recurrent_counts(architecture: Architecture) -> dict[str, int]:
    """A config has these keys even if all its blocks are of attention."""
    if not any("conv1d" in name for layout in set(architecture.layouts) for name in layout.tensors):
        return {}
    counts = {key: getattr(architecture.text_config, key, None) for key in (*RECURRENT_HEADS, *MAMBA_GROUPS)}
    return {key: count for key, count in counts.items() if isinstance(count, int)}


def unsplit_mamba_inputs(architecture: Architecture, schemes: Mapping[str, Scheme], tp: int) -> list[str]:
    """Where ranks copy a Mamba layer's one group, vLLM splits only plain bytes with a scale for each output."""
    if tp == 1 or 1 not in map(_recurrent_counts(architecture).get, MAMBA_GROUPS):
        return []
    is_plain = {own: own.bits == 8 and not own.in_words and own.block_outputs == 1 for own in set(schemes.values())}
    return [name for name, scheme in schemes.items() if name.endswith(".in_proj") and not is_plain[scheme]]
