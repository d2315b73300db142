"""The tensors that hold a solved block in the files."""

from collections.abc import Mapping

import torch
from torch import Tensor

from quantgate.checkpoint.formats import WRITERS
from quantgate.checkpoint.packed import PackedWeight
from quantgate.checkpoint.scheme import Scheme
from quantgate.model.run.block import Block
from quantgate.model.storage.stored import StoredModel


def block_tensors(
    source: StoredModel, block: Block, packed: Mapping[str, PackedWeight], schemes: Mapping[str, Scheme]
) -> dict[str, Tensor]:
    """What is not packed keeps the dtype that it has in the source."""
    prefix, layout, dtype_of = block.prefix, block.layout, source.tensors.dtype_of
    tensors = {f"{prefix}.{name}": block.tensor(name).to(dtype_of(f"{prefix}.{name}")) for name in layout.tensors}
    stacked = {stack.path for stack in layout.experts if stack.saved_stacked}
    joined: dict[str, list[str]] = {}
    for name, shape in layout.linears.items():
        linear, old = block.linears[name], source.locations[f"{prefix}.{name}"]
        is_stacked = name not in packed and shape.path in stacked
        location = (shape.stacked if shape.stacked and is_stacked else shape.location).within(prefix)
        if name in packed:
            joined.setdefault(location.module, []).append(name)
        else:
            weight = _whole(tensors, location.weight, location.stored_shape, linear.dense(), dtype_of(old.weight))
            weight[location.part] = linear.dense() if location.transposed else linear.dense().T
        if location.bias and old.bias and linear.bias is not None:
            _whole(tensors, location.bias, location.shape[:-1], linear.bias, dtype_of(old.bias))[location.bias_part] = (
                linear.bias
            )
    for module, names in joined.items():
        scheme, old = schemes[f"{prefix}.{names[0]}"], source.locations[f"{prefix}.{names[0]}"]
        weight_of_all = PackedWeight.side_by_side([packed[name] for name in names])
        encoded = WRITERS[scheme.format].encode(weight_of_all, scheme, dtype_of(old.weight))
        tensors |= {f"{module}.{suffix}": tensor for suffix, tensor in encoded.items()}
    return tensors


def _whole(tensors: dict[str, Tensor], name: str, shape: tuple[int, ...], like: Tensor, dtype: torch.dtype) -> Tensor:
    if name not in tensors:
        tensors[name] = like.new_empty(shape, dtype=dtype)
    return tensors[name]
