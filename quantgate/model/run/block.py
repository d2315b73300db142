"""Fills one of transformers' blocks with stored weights, or with one rank's slice of them."""

from collections.abc import Callable, Iterable
from copy import copy
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from quantgate.checkpoint.packed import PackedWeight
from quantgate.core.distributed import AllGather
from quantgate.kernels import ops
from quantgate.kernels.layout import BLOCK_OUTPUTS, Operand
from quantgate.kernels.reference import without_gradient
from quantgate.model.run.experts import Expert, Experts, RoutedCall, activation_of
from quantgate.model.run.linear import Joined, Linear
from quantgate.model.storage.stored import StoredModel
from quantgate.model.structure.layout import BlockLayout, LinearShape
from quantgate.model.structure.sharding import Rank, head_ranges, slice_of
from quantgate.model.structure.skeleton import LoadTensor, leaf_of, parent_of, rebuilt

# Turns a weight on the device, and its bias on the host, into a linear in the dtype to run in.
MakeLinear = Callable[[Tensor | PackedWeight, Tensor | None], Linear]


@dataclass(frozen=True)
class Block:
    index: int
    prefix: str
    layout: BlockLayout
    module: nn.Module
    # Both by name within the block.
    linears: dict[str, Linear]
    experts: dict[str, Experts]
    # Under tensor parallelism: the modules that give a rank's part of a sum, and those after which ranks add them.
    partial: frozenset[nn.Module]
    reduced: frozenset[nn.Module]

    def find(self, name_or_path: str) -> nn.Module:
        return self.linears[name_or_path] if name_or_path in self.linears else self.module.get_submodule(name_or_path)

    def attention_name(self, module: nn.Module) -> str:
        names = (name for path, (name, _) in self.layout.attentions.items() if self.find(path) is module)
        return f"{self.prefix}.{next(names)}"

    def tensor(self, name: str) -> Tensor:
        """Return one of `layout.tensors`."""
        path = self.layout.tensors[name].path
        return getattr(self.module.get_submodule(parent_of(path)), leaf_of(path))

    @property
    def nbytes(self) -> int:
        held = sum(self.tensor(name).nbytes for name in self.layout.tensors)
        return held + sum(linear.nbytes for linear in self.linears.values())


def load_block(
    model: StoredModel,
    index: int,
    rank: Rank,
    device: torch.device,
    make_named: Callable[..., Linear],
    load: LoadTensor,
) -> Block:
    """Load a rank's part of a block. `make_named` is a `MakeLinear` that takes the module's name first."""
    spec = model.spec
    prefix, layout, template = (
        spec.block_name(index),
        spec.layouts[index],
        spec.skeleton.blocks[index],
    )
    linears: dict[str, Linear] = {}
    by_path: dict[str, list[Linear]] = {}
    for name, shape in layout.linears.items():
        weight, bias = model.weight(f"{prefix}.{name}", device), model.bias(f"{prefix}.{name}")
        make = partial(make_named, f"{prefix}.{name}")
        linears[name] = (
            _shard(weight, bias, shape, rank, make) if rank.count > 1 and shape.split else make(weight, bias)
        )
        by_path.setdefault(shape.path, []).append(linears[name])
    replacements: dict[str, nn.Module] = {
        path: members[0] if len(members) == 1 else Joined(members) for path, members in by_path.items()
    }
    experts = {}
    for stack in layout.experts:
        original = template.get_submodule(stack.path)
        activation = activation_of(original, stack.form)
        experts[stack.name] = Experts(
            [Expert([linears[name] for name in names], activation) for names in stack.linears]
        )
        replacements[stack.path] = RoutedCall(experts[stack.name], original, stack.form.count)
    path = spec.skeleton.block_path(index)
    module = rebuilt(template, replacements, lambda within, tensor: load(f"{path}.{within}", tensor))
    rowwise = [shape for shape in layout.linears.values() if shape.reduced_at and rank.count > 1]
    reduced = frozenset(module.get_submodule(str(shape.reduced_at)) for shape in rowwise)
    for summed in reduced:
        summed.register_forward_hook(partial(_all_reduce, rank.all_gather))
    parts = {*reduced, *(linears[shape.name] for shape in rowwise), *(experts.values() if rowwise else ())}
    block = Block(index, prefix, layout, module, linears, experts, frozenset(parts), reduced)
    for stack in layout.experts:
        if stack.scores:
            keep = partial(_keep_scores, experts[stack.name], stack.scores.position)
            block.find(stack.scores.module).register_forward_hook(keep)
    for attention, (_, heads) in layout.attentions.items():
        if rank.count > 1 and any(isinstance(child, Joined) for child in module.get_submodule(attention).children()):
            _tell_heads(module.get_submodule(attention), *map(len, head_ranges(heads.query, heads.kv, rank)))
    return block


def result_at(result: Any, position: int = 0) -> Tensor:
    return result if isinstance(result, Tensor) else result[position]


def _keep_scores(experts: Experts, position: int, router: nn.Module, args: Any, result: Any) -> None:
    experts.scores = result_at(result, position)


def _all_reduce(all_gather: AllGather, module: nn.Module, args: Any, result: Any) -> Any:
    """Add the ranks' rounded parts in the order of the ranks, which a library's all-reduce would not fix."""
    part = result_at(result)
    parts = without_gradient("A sum over ranks", lambda own: torch.stack(all_gather(own)), part)
    total = parts.sum(0, dtype=torch.float32).to(part.dtype)
    return total if result is part else (total, *result[1:])


def _tell_heads(attention: Any, heads: int, kv_heads: int) -> None:
    """An attention with one joined linear cuts its product by the numbers of heads, so it needs the rank's."""
    config = copy(attention.config)
    config.num_attention_heads = heads
    vars(attention).update(config=config, num_key_value_heads=kv_heads)


def _shard(
    weight: Tensor | PackedWeight, bias: Tensor | None, shape: LinearShape, rank: Rank, make: MakeLinear
) -> Linear:
    part = slice_of(shape, rank)
    if shape.split == "colwise":
        return make(outputs_of(weight, part), None if bias is None else bias[part])
    inputs = weight.inputs(part) if isinstance(weight, PackedWeight) else weight[part].clone()
    linear = make(inputs, bias if rank.index == 0 else None)
    linear.part = None if shape.input_is_split else part
    return linear


def outputs_of(weight: Tensor | PackedWeight, part: slice | Tensor) -> Tensor | PackedWeight:
    return weight.outputs(part) if isinstance(weight, PackedWeight) else weight[:, part].clone()


class FusedProduct:
    """Multiplies for several linears at once, since on a GPU launches cost more than arithmetic."""

    def __init__(self, operand: Operand, widths: list[int]) -> None:
        self._operand, self._widths = operand, widths
        self._input: Tensor | None = None
        self._parts: dict[int, Tensor] = {}

    def part(self, number: int, x: Tensor) -> Tensor:
        if x is not self._input or number not in self._parts:
            product = ops.dequant_matmul(x.reshape(-1, x.shape[-1]), self._operand)
            self._parts = dict(enumerate(product.split(self._widths, dim=1)))
        part = self._parts.pop(number)
        self._input = x if self._parts else None
        # Models take views of a linear's output that need it so.
        return part.contiguous()


def fuse_linears(block: Block) -> None:
    """Give one product to linears that read the same input, if their words are in tile order and of one kind."""
    alike: dict[tuple[object, ...], list[tuple[Linear, Operand]]] = {}
    for name, linear in block.linears.items():
        operand, is_plain = linear.matrix, linear.part is None and linear.quantize is None
        if is_plain and isinstance(operand, Operand) and _can_join(operand):
            alike.setdefault((block.layout.linears[name].group, operand.variant), []).append((linear, operand))
    while alike:
        if len(members := alike.popitem()[1]) > 1:
            _fuse(*zip(*members, strict=True))


def _can_join(operand: Operand) -> bool:
    return operand.is_tiled and operand.order is None and operand.shape[1] % BLOCK_OUTPUTS == 0


def _fuse(linears: Iterable[Linear], operands: tuple[Operand, ...]) -> None:
    """Each linear is left with a view of the joined weight, so no memory is added."""
    zeros = [operand.zeros for operand in operands if operand.zeros is not None]
    joined = operands[0]._replace(
        words=torch.cat([operand.words for operand in operands]),
        scales=torch.cat([operand.scales for operand in operands], dim=1),
        zeros=torch.cat(zeros, dim=1) if zeros else None,
    )
    product = FusedProduct(joined, widths := [operand.shape[1] for operand in operands])
    for number, (linear, (start, stop)) in enumerate(zip(linears, pairwise([0, *accumulate(widths)]), strict=True)):
        linear.fused = partial(product.part, number)
        linear.matrix = joined._replace(
            words=joined.words[start // BLOCK_OUTPUTS : stop // BLOCK_OUTPUTS],
            scales=joined.scales[:, start:stop],
            zeros=None if joined.zeros is None else joined.zeros[:, start:stop],
        )
