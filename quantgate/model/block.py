"""One of transformers' blocks, filled with stored weights, or with one rank's slice of them."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from quantgate.checkpoint.packed import PackedWeight
from quantgate.model.experts import Expert, MoE
from quantgate.model.families import Sublayer
from quantgate.model.linear import Joined, Linear, SummedOverRanks
from quantgate.model.sharding import Rank, head_ranges, slice_of
from quantgate.model.stored import StoredModel

# Turns a weight on the device, and its bias on the host, into a linear in the dtype to run in.
MakeLinear = Callable[[Tensor | PackedWeight, Tensor | None], Linear]


@dataclass(frozen=True)
class Block:
    index: int
    prefix: str
    branches: tuple[Sublayer, ...]
    module: nn.Module
    # By name within the block, routers included.
    linears: dict[str, Linear]
    mixture: MoE | None

    @property
    def nbytes(self) -> int:
        norms = (self.module.get_parameter(f"{name}.weight") for branch in self.branches for name in branch.norms)
        return sum(linear.nbytes for linear in self.linears.values()) + sum(norm.nbytes for norm in norms)


def load_block(
    model: StoredModel, index: int, rank: Rank, device: torch.device, make: MakeLinear, load: Callable[[str], Tensor]
) -> Block:
    architecture = model.architecture
    module, prefix, linears = architecture.empty_block(index), architecture.block_name(index), {}
    for linear in architecture.block_linears(index):
        weight, bias = model.weight(f"{prefix}.{linear.name}", device), model.bias(f"{prefix}.{linear.name}")
        if rank.count > 1:
            weight, bias = _shard(weight, bias, slice_of(architecture, linear, rank), linear.is_writer, rank)
        linears[linear.name] = make(weight, bias)

    def summed(partial: nn.Module) -> nn.Module:
        return SummedOverRanks(partial, rank.all_gather) if rank.count > 1 else partial

    mixture = None
    for branch in architecture.branches(index):
        for name in branch.norms:
            module.get_submodule(name).weight = nn.Parameter(load(f"{prefix}.{name}.weight"), requires_grad=False)
        if branch.routers:
            linears |= {name: make(model.weight(f"{prefix}.{name}", device), None) for name in branch.routers}
            mixture = _mixture(model, branch, linears)
            module.set_submodule(branch.mixer, summed(mixture))
            continue
        (unit,) = branch.units
        module.set_submodule(unit.out_proj, summed(linears[unit.out_proj]))
        if architecture.family.stores_fused:
            module.set_submodule(unit.fused, Joined([linears[name] for name in unit.in_projs]))
        else:
            for name in unit.in_projs:
                module.set_submodule(name, linears[name])
    if architecture.family.stores_fused:
        _tell_heads(module.get_submodule(architecture.family.attention.mixer), model, rank)
    return Block(index, prefix, architecture.branches(index), module, linears, mixture)


def _mixture(model: StoredModel, branch: Sublayer, linears: dict[str, Linear]) -> MoE:
    from transformers.activations import ACT2FN

    config = model.architecture.config
    activation = ACT2FN[config.hidden_act]
    experts = [Expert(*(linears[name] for name in unit.linears), activation=activation) for unit in branch.units]  # type: ignore[misc]
    routers = [linears[name] for name in branch.routers]
    return MoE(routers, experts, config.num_experts_per_tok, getattr(config, "norm_topk_prob", True))


def _tell_heads(attention: nn.Module, model: StoredModel, rank: Rank) -> None:
    """A fused attention cuts its one product by the numbers of heads, so it needs the rank's own."""
    config = copy(model.architecture.config)
    config.num_attention_heads, kv_heads = map(
        len, head_ranges(config.num_attention_heads, config.num_key_value_heads, rank)
    )
    vars(attention).update(config=config, num_key_value_heads=kv_heads)


def _shard(
    weight: Tensor | PackedWeight, bias: Tensor | None, part: slice, is_writer: bool, rank: Rank
) -> tuple[Tensor | PackedWeight, Tensor | None]:
    if is_writer:
        inputs = weight.inputs(part) if isinstance(weight, PackedWeight) else weight[part].clone()
        return inputs, bias if rank.index == 0 else None
    return outputs_of(weight, part), None if bias is None else bias[part]


def outputs_of(weight: Tensor | PackedWeight, part: slice | Tensor) -> Tensor | PackedWeight:
    return weight.outputs(part) if isinstance(weight, PackedWeight) else weight[:, part].clone()
