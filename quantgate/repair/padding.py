"""Zero channels and heads that make a model's shapes split across ranks.

A padded channel's in_projs are zero, so it carries nothing, and the function stays the same.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product
from math import gcd, lcm
from typing import Any

import torch
from torch import Tensor

from quantgate.checkpoint.formats import CODECS
from quantgate.checkpoint.packed import PackedWeight, consecutive_groups
from quantgate.checkpoint.scheme import PER_CHANNEL, Scheme
from quantgate.checkpoint.tensors import Index, TensorFiles, module_of
from quantgate.core.errors import DamagedCheckpoint
from quantgate.engines.rules import objections, source_refusal
from quantgate.model.architecture import Architecture
from quantgate.model.stored import StoredModel

Sizes = dict[str, int]
# The scale of a group that holds nothing: small, and a normal number in fp16.
EMPTY_SCALE = 2.0**-14


def padded_sizes(
    architecture: Architecture, schemes: Mapping[str, Scheme], engines: list[str], tps: list[int], always: bool
) -> Sizes | None:
    """The least change of the config at which the engines split the model at each TP, or None if none does.

    A TP at which an engine refuses the source model too is provided for only if `always`.
    """
    goals = [
        (engine, tp) for engine, tp in product(engines, tps) if always or not source_refusal(architecture, engine, tp)
    ]

    def fits(sizes: Sizes) -> bool:
        try:
            padded = Architecture({**architecture.stored_config, **sizes})
        except DamagedCheckpoint:
            return False
        return not any(own.about_shape for goal in goals for own in objections(padded, schemes, *goal))

    if fits({}):
        return {}
    family = architecture.family
    shares_tensors = family.stores_fused or (family.experts and family.experts.stacks)
    if shares_tensors or any(scheme.bits == 3 for scheme in schemes.values()):
        return None
    ranks = lcm(*(tp for _, tp in goals))
    units = {linear.unit.width_key: linear.unit for linear in architecture.distinct_linears}
    widths = {key: architecture.inner_width(unit) for key, unit in units.items() if key}
    # Whole words, whole groups, or the 128 inputs of a Marlin tile, on every rank.
    steps = {1, 8, 16, 128, *(scheme.group_size for scheme in schemes.values() if scheme.group_size > 0)}
    choices = [
        sorted({width, *(-(-width // (step * ranks)) * step * ranks for step in steps)}) for width in widths.values()
    ]
    for heads in _head_layouts(architecture, schemes, ranks):
        for choice in sorted(product(*choices), key=sum):
            if fits(sizes := heads | {key: own for key, own in zip(widths, choice, strict=True) if own != widths[key]}):
                return sizes
    return None


def _head_layouts(architecture: Architecture, schemes: Mapping[str, Scheme], ranks: int) -> Iterator[Sizes]:
    """From the present layout on, by their number of heads. Each KV head keeps its query heads."""
    yield {}
    if not architecture.family.engines_read_head_dim:
        return
    kv_heads, group_heads, size = (
        architecture.kv_heads,
        architecture.heads // architecture.kv_heads,
        architecture.head_dim,
    )
    group = lcm(*(scheme.group_size for scheme in schemes.values() if scheme.group_size > 0))
    # Heads are added inside a GQA group only between whole groups of o_proj's inputs.
    gqa_groups = [
        own
        for own in range(group_heads, group_heads + ranks + 1)
        if own == group_heads or gcd(own, group_heads) * size % group == 0
    ]
    layouts = product(range(kv_heads, kv_heads + 2 * ranks + 1), gqa_groups)
    for kv, own in sorted(layouts, key=lambda layout: (layout[0] * layout[1], layout[0]))[1:]:
        if kv * own % ranks == 0:
            yield {"num_attention_heads": kv * own, "num_key_value_heads": kv, "head_dim": size}


class Padding:
    """Turns each tensor of `model` into that of the model with other `sizes`."""

    def __init__(self, model: StoredModel, sizes: Sizes) -> None:
        self.model = model
        self.architecture = Architecture({**model.architecture.stored_config, **sizes})
        self.specs = StoredModel(model.folder, self.architecture, model.tensors).specs
        self._linears = dict(self.architecture.linears())
        self._old_linears = dict(model.architecture.linears())

    def shape(self, name: str) -> tuple[int, ...]:
        stored = self.model.tensors.headers[name].shape
        if name in self.specs:
            return self.specs[name].shape
        return (self._linears[module_of(name)].outputs,) if name.endswith(".bias") and self.changes(name) else stored

    def changes(self, name: str) -> bool:
        new, old = (own.get(module_of(name)) for own in (self._linears, self._old_linears))
        return bool(new and old and (new.inputs, new.outputs) != (old.inputs, old.outputs))

    def apply(self, name: str, tensor: Tensor) -> Tensor:
        if not self.changes(name):
            return tensor
        module, _, suffix = name.rpartition(".")
        linear, scheme = self._linears[module], self.model.schemes.get(module)
        if suffix == "weight_shape":
            return tensor.new_tensor([linear.outputs, linear.inputs])
        if tensor.shape == self.shape(name):
            return tensor
        padded = tensor.new_full(self.shape(name), _filler(scheme, suffix))
        axis = next(axis for axis, size in enumerate(tensor.shape) if size != padded.shape[axis])
        gqa_groups = (self.model.architecture.kv_heads, self.architecture.kv_heads)
        old_groups, new_groups = gqa_groups if linear.branch.kind == "attention" and self._gqa_groups_grow else (1, 1)

        def kept(whole: Tensor) -> Tensor:
            by_group = whole.movedim(axis, 0).unflatten(0, (new_groups, -1))
            return by_group[:old_groups, : tensor.shape[axis] // old_groups]

        if suffix.endswith("g_idx") and scheme:
            in_order = consecutive_groups(linear.inputs, scheme.group_length(linear.inputs), tensor.device)
            padded.copy_(in_order)
            if scheme.group_size == PER_CHANNEL:
                return padded
            # The old groups keep their members, under the numbers of the rows that their scales move to.
            tensor = kept(in_order).flatten()[:: scheme.group_size][tensor.long()]
        kept(padded).copy_(tensor.movedim(axis, 0).unflatten(0, (old_groups, -1)))
        return padded

    @property
    def _gqa_groups_grow(self) -> bool:
        old, new = self.model.architecture, self.architecture
        return old.heads // old.kv_heads != new.heads // new.kv_heads


def _filler(scheme: Scheme | None, suffix: str) -> Any:
    """What a stored tensor holds where the weight is zero."""
    if scheme is None or suffix == "bias":
        return 0
    middle = torch.full((32, 32), scheme.middle_code, dtype=torch.uint8)
    nothing = PackedWeight.from_codes(
        middle, torch.full((1, 32), EMPTY_SCALE), middle[:1], torch.zeros(32), scheme.bits
    )
    return CODECS[scheme.format].encode(nothing, scheme, torch.float32)[suffix].flatten()[0].item()


class _PaddedFiles(TensorFiles):
    def __init__(self, padding: Padding) -> None:
        vars(self).update(vars(padding.model.tensors))
        self.headers = {name: replace(header, shape=padding.shape(name)) for name, header in self.headers.items()}
        self._padding = padding

    def _mapped(self, name: str) -> Tensor:
        """By the stored shape."""
        return self._padding.model.tensors._mapped(name)

    def load(self, name: str, rows: Index = slice(None)) -> Tensor:
        if not self._padding.changes(name):
            return super().load(name, rows)
        return self._padding.apply(name, super().load(name))[rows]


def padded_view(model: StoredModel, sizes: Sizes) -> StoredModel:
    """The model as if it had been saved padded. Nothing is written."""
    padding = Padding(model, sizes)
    return StoredModel(model.folder, padding.architecture, _PaddedFiles(padding))
