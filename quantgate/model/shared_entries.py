"""Finds what blocks leave for later ones in a mapping that they all get, such as Gemma 4's keys and values."""

from collections.abc import Hashable, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from quantgate.model.forward import Chunk


class SharedEntries:
    """It is made from a recorded chunk, and `follow` is then called after each block has run."""

    def __init__(self, recorded: Chunk) -> None:
        # What the model itself has put there is no block's entry.
        self._given = {key for call in recorded.calls.values() for mapping in call.mappings() for key in mapping}
        self._writers: dict[Hashable, int] = {}
        self.last_readers: dict[Hashable, int] = {}
        # For each token, the values in the entries that are read later.
        self.features = 0

    @property
    def dependent_blocks(self) -> set[int]:
        return {index for key, last in self.last_readers.items() for index in range(self._writers[key] + 1, last + 1)}

    def follow(self, chunk: Chunk, index: int, block: nn.Module, output: Tensor) -> None:
        for mapping in chunk.calls[index].mappings():
            for key in [key for key in mapping if key not in self._given]:
                if key not in self._writers:
                    self._writers[key], self.last_readers[key] = index, -1
                elif _needs(chunk, index, block, output, mapping, key):
                    if self.last_readers[key] < 0:
                        sizes = (leaf.numel() for leaf in tree_leaves(mapping[key]) if isinstance(leaf, Tensor))
                        self.features += sum(sizes) // chunk.tokens.numel()
                    self.last_readers[key] = index


def _needs(
    chunk: Chunk, index: int, block: nn.Module, output: Tensor, mapping: MutableMapping[Hashable, Any], key: Hashable
) -> bool:
    """Say whether the block fails, or gives another output, without this entry."""
    entry = mapping.pop(key)
    try:
        return not torch.equal(chunk.call(index, block, chunk.hidden.clone()), output)
    except KeyError:
        return True
    finally:
        mapping[key] = entry
