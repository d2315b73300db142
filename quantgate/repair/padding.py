"""Adds zero channels and heads, so that a model's shapes split across ranks.

A padded channel's in_projs are zero, so it carries nothing, and the function stays the same.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import product
from math import gcd, lcm, log2
from typing import Any

import torch
from torch import Tensor

from quantgate.checkpoint.formats import CODECS, WRITERS, method_of
from quantgate.checkpoint.packed import PackedWeight, consecutive_groups
from quantgate.checkpoint.scheme import BLOCK, KV_PER_HEAD, PER_CHANNEL, Scheme
from quantgate.checkpoint.tensors import Index, TensorFiles, module_of
from quantgate.core.device import HOST, upload
from quantgate.core.errors import DamagedCheckpoint
from quantgate.engines.rules import Load, objections
from quantgate.engines.serving import source_refusal
from quantgate.model.storage.stored import StoredModel
from quantgate.model.structure.config import parse_config, with_text_settings
from quantgate.model.structure.layout import LinearShape
from quantgate.model.structure.spec import ModelSpec

Sizes = dict[str, int]
# The scale of a group that holds nothing: small, and a normal number in fp16.
EMPTY_SCALE = 2.0**-14


def padded_sizes(
    spec: ModelSpec, schemes: Mapping[str, Scheme], engines: list[str], tps: list[int], always: bool
) -> Sizes | None:
    """Return the least change of the config at which the engines split the model at each TP, or None if none does.

    A TP at which an engine refuses the source model too is provided for only if `always`, or if it refuses all.
    """
    goals = []
    for engine in engines:
        loadable = [tp for tp in tps if not source_refusal(spec, engine, tp)]
        goals += [(engine, tp) for tp in (tps if always else loadable or tps)]

    def fits(sizes: Sizes) -> bool:
        padded = Load(spec.as_if_resized(sizes), schemes)
        return not any(objection.about_shape for goal in goals for objection in objections(padded, *goal))

    if fits({}):
        return {}
    linears = spec.distinct_linears
    shares_tensors = any(linear.location.module != linear.name for linear in linears) or any(
        experts.saved_stacked for layout in spec.layouts for experts in layout.experts
    )
    if not spec.family or shares_tensors:
        return None
    ranks = lcm(*(tp for _, tp in goals))
    widths = {linear.width_key: spec.size(linear.width_key) for linear in linears if linear.width_key}
    # Whole words, whole groups, or the 128 inputs of a Marlin tile, on every rank.
    steps = {1, 8, 16, 128, *(scheme.group_size for scheme in schemes.values() if scheme.group_size > 0)}
    choices = [
        sorted({width, *(-(-width // (step * ranks)) * step * ranks for step in steps)}) for width in widths.values()
    ]
    for heads in _head_layouts(spec, schemes, ranks):
        for choice in sorted(product(*choices), key=sum):
            sizes = heads | {key: size for key, size in zip(widths, choice, strict=True) if size != widths[key]}
            if fits(sizes) and _is_valid(spec, sizes):
                return sizes
    return None


def _is_valid(spec: ModelSpec, sizes: Sizes) -> bool:
    """Some config classes want the hidden size to be a multiple of the heads, whatever their size."""
    with suppress(DamagedCheckpoint):
        return bool(parse_config(with_text_settings(spec.stored_config, sizes)))
    return False


def _head_layouts(spec: ModelSpec, schemes: Mapping[str, Scheme], ranks: int) -> Iterator[Sizes]:
    """Yield the layouts of heads from the present one on, by their number. Each KV head keeps its query heads."""
    yield {}
    if not (spec.family and spec.family.engines_read_head_dim):
        return
    config = spec.stored_config.get("quantization_config")
    if config and CODECS[method_of(config)].kv_cache(config) == KV_PER_HEAD:
        return
    heads, kv_heads, size = next(iter(spec.attentions.values()))
    shared, group = heads // kv_heads, lcm(*(scheme.group_size for scheme in schemes.values() if scheme.group_size > 0))
    # Heads are added inside a GQA group only between whole groups of o_proj's inputs.
    counts = [n for n in range(shared, shared + ranks + 1) if n == shared or gcd(n, shared) * size % group == 0]
    has_blocks = any(scheme.block_outputs == BLOCK for scheme in schemes.values())
    layouts = product(range(kv_heads, kv_heads + max(2, BLOCK * has_blocks // size) * ranks + 1), counts)
    for kv, per_kv_head in sorted(layouts, key=lambda layout: (layout[0] * layout[1], layout[0]))[1:]:
        if kv * per_kv_head % ranks == 0:
            yield {"num_attention_heads": kv * per_kv_head, "num_key_value_heads": kv, "head_dim": size}


class Padding:
    """Turns each tensor of `model` into that of the model with other `sizes`."""

    def __init__(self, model: StoredModel, sizes: Sizes) -> None:
        self.model = model
        self.spec = model.spec.resized(sizes)
        self.tensor_specs = StoredModel(model.folder, self.spec, model.tensors).tensor_specs
        self._linears = dict(self.spec.linears())
        self._old_linears = dict(model.spec.linears())

    def shape(self, name: str) -> tuple[int, ...]:
        stored = self.model.tensors.headers[name].shape
        if name in self.tensor_specs and not self.tensor_specs[name].fits(stored):
            return self.tensor_specs[name].shape
        is_empty_bias = name not in self.tensor_specs and name.endswith(".bias") and self.changes(name)
        return (self._linears[module_of(name)].outputs,) if is_empty_bias else stored

    def changes(self, name: str) -> bool:
        new, old = (linears.get(module_of(name)) for linears in (self._linears, self._old_linears))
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
        padded = torch.full(
            self.shape(name), _filler(scheme, suffix, tensor.dtype), dtype=tensor.dtype, device=tensor.device
        )
        axis = next(axis for axis, size in enumerate(tensor.shape) if size != padded.shape[axis])
        old_groups, new_groups = _gqa_groups(self._old_linears[module], linear)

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


def _gqa_groups(old: LinearShape, new: LinearShape) -> tuple[int, int]:
    """Return into how many runs the padded axis falls before and after, if each run grows and not only its end."""
    if old.heads and new.heads and old.heads.query // old.heads.kv != new.heads.query // new.heads.kv:
        return old.heads.kv, new.heads.kv
    return 1, 1


def _filler(scheme: Scheme | None, suffix: str, dtype: torch.dtype) -> Any:
    """Return what a stored tensor holds where the weight is zero."""
    if scheme is None or suffix == "bias":
        return 0
    if not scheme.is_packed_int:
        # Marlin takes no NVFP4 scale below 2**-6, and MXFP4's are stored as exponents.
        scale = {torch.float8_e4m3fn: 2.0**-6, torch.uint8: 127 + log2(EMPTY_SCALE)}.get(dtype, EMPTY_SCALE)
        return scale if "scale" in suffix else 0
    middle = torch.full((32, 32), scheme.middle_code, dtype=torch.uint8)
    nothing = PackedWeight.from_codes(
        middle, torch.full((1, 32), EMPTY_SCALE), middle[:1], torch.zeros(32), scheme.bits
    )
    return WRITERS[scheme.format].encode(nothing, scheme, torch.float32)[suffix].flatten()[0].item()


class _PaddedFiles(TensorFiles):
    def __init__(self, padding: Padding) -> None:
        vars(self).update(vars(padding.model.tensors))
        self.headers = {name: replace(header, shape=padding.shape(name)) for name, header in self.headers.items()}
        self._padding = padding

    def _mapped(self, name: str) -> Tensor:
        """Return a tensor in the shape that it is stored in."""
        return self._padding.model.tensors._mapped(name)

    def load(self, name: str, rows: Index = slice(None)) -> Tensor:
        if not self._padding.changes(name):
            return super().load(name, rows)
        return self.load_on(HOST, name, rows)

    def load_on(self, device: torch.device, name: str, rows: Index = slice(None)) -> Tensor:
        """Pad on the device, where the copy costs next to nothing."""
        if not self._padding.changes(name):
            return super().load_on(device, name, rows)
        return self._padding.apply(name, upload(super().load(name), device))[rows].contiguous()


def padded_view(model: StoredModel, sizes: Sizes) -> StoredModel:
    """Return the model as if it had been saved padded. Nothing is written."""
    padding = Padding(model, sizes)
    return StoredModel(model.folder, padding.spec, _PaddedFiles(padding))
