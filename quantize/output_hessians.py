"""Says which linears effort=max rounds on both sides, and keeps their output Hessians until their block is solved."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from quantgate.checkpoint.files import flush
from quantgate.checkpoint.tensors import map_tensor, read_headers, save_shard
from quantgate.core.device import upload
from quantgate.core.distributed import DistContext
from quantgate.core.errors import DamagedCheckpoint
from quantgate.model.run.block import Block
from quantgate.model.structure.layout import BlockLayout
from quantgate.quantize.two_sided import OutputHessian


def input_groups(layout: BlockLayout) -> list[tuple[str, ...]]:
    """Return the names of the linears that read one input, for each input."""
    groups: dict[tuple[str, int | None], tuple[str, ...]] = {}
    for name, linear in layout.linears.items():
        key = (linear.group, linear.expert)
        groups[key] = groups.get(key, ()) + (() if linear.stays_dense else (name,))
    return [names for names in groups.values() if names]


def coupled_outputs(layout: BlockLayout) -> dict[str, tuple[str, ...]]:
    """Return the linears of each output Hessian, by the name of the first, or by that of their stack of experts.

    The outputs of gate and up hardly depend on each other, so they get none. An expert sees too few tokens for one
    of its own, but the last linears of all experts write to the same stream, and share its Hessian.
    """
    attending = {path for sublayer in layout.sublayers if sublayer.attends for path in sublayer.units}
    found = {stack.name: tuple(names[-1] for names in stack.linears) for stack in layout.experts}
    for names in input_groups(layout):
        if (first := layout.linears[names[0]]).expert is None and (first.writes or first.path in attending):
            found[names[0]] = names
    return found


def output_count(layout: BlockLayout, key: str) -> int:
    linears = [layout.linears[name] for name in coupled_outputs(layout)[key]]
    return sum(linear.outputs for linear in (linears if linears[0].expert is None else linears[:1]))


def output_hessian(block: Block, key: str, matrix: Tensor, tokens: int) -> OutputHessian:
    linear = block.layout.linears.get(key)
    head_size = linear.heads.size if linear and linear.heads and not linear.writes else None
    return OutputHessian(matrix, tokens, head_size, f"the outputs of {block.prefix}.{key}")


@dataclass(frozen=True)
class HessianFiles:
    """Keeps a file for each block on the main rank's disk. A large model's take tens of GiB, even in bf16."""

    folder: Path
    # Those that the Hessians are sums over.
    tokens: int
    world: DistContext

    def _file(self, index: int) -> Path:
        return self.folder / f"{index}.safetensors"

    def save(self, index: int, matrices: dict[str, Tensor]) -> None:
        if self.world.is_main:
            self.folder.mkdir(exist_ok=True)
            partial = self._file(index).with_suffix(".partial")
            save_shard({key: matrix.bfloat16() for key, matrix in matrices.items()}, partial)
            flush(partial)
            partial.replace(self._file(index))

    def has(self, blocks: range) -> bool:
        def is_whole(index: int) -> bool:
            with suppress(FileNotFoundError, DamagedCheckpoint):
                read_headers(self._file(index))
                return True
            return False

        return self.world.exchange(self.world.is_main and all(map(is_whole, blocks)))[0]

    def load(self, block: Block, names: tuple[str, ...], factors: Mapping[str, Tensor]) -> OutputHessian | None:
        """Return the Hessian of these linears, if they have one. `factors` has what smoothing divided outputs by."""
        layout, device = block.layout, self.world.device
        key, members = next((item for item in coupled_outputs(layout).items() if names[0] in item[1]), (None, ()))
        if key is None:
            return None
        if self.world.is_main:
            header = read_headers(self._file(block.index))[key]
            matrix = upload(map_tensor(self.folder, key, header).clone(), device).float()
        else:
            matrix = torch.zeros(2 * (output_count(layout, key),), device=device)
        self.world.sum_(matrix)
        if key not in block.experts and names != members:
            is_wanted = torch.cat([torch.full((layout.linears[name].outputs,), name in names) for name in members])
            wanted = upload(is_wanted.nonzero()[:, 0], device)
            matrix = matrix[wanted][:, wanted]
        if not factors.keys().isdisjoint(names):
            by_output = torch.cat([factors.get(name, matrix.new_ones(layout.linears[name].outputs)) for name in names])
            matrix.mul_(by_output).mul_(by_output[:, None])
        return output_hessian(block, key, matrix, self.tokens)
