"""The stored scales of activations and of the KV cache, as engines read them."""

from collections.abc import Iterator

import torch
from torch import Tensor

from quantgate.core.transfers import upload
from quantgate.model.quantizers import CacheQuantizer, Quantizer
from quantgate.model.sharding import Rank, head_ranges
from quantgate.model.stored import StoredModel


def _global_scale(model: StoredModel, module: str) -> float | None:
    """NVFP4's, as what divides the groups' scales."""
    names = model.codec.names(model.schemes[module]) if module in model.schemes else None
    if not (names and names.global_scale):
        return None
    stored = model.tensors.load(f"{model.places[module].module}.{names.global_scale}").float().item()
    return stored if names.globals_divide else 1 / stored


def fused_global_scales(model: StoredModel) -> Iterator[dict[str, float]]:
    """For each set of NVFP4 linears that engines fuse, the global scale of each member."""
    for members in dict.fromkeys(map(tuple, model.architecture.fused_with.values())):
        if scales := {member: scale for member in members if (scale := _global_scale(model, member))}:
            yield scales


def input_scale_name(model: StoredModel, module: str) -> str | None:
    suffix = model.codec.names(model.schemes[module]).input_scale if module in model.schemes else None
    return suffix and f"{model.places[module].module}.{suffix}"


def input_quantizer(model: StoredModel, module: str) -> Quantizer | None:
    """Fused linears all get the largest of their stored scales."""
    scheme = model.schemes.get(module)
    if not (scheme and scheme.activations):
        return None
    if not scheme.has_input_scale:
        return Quantizer(scheme.activations)
    names = (input_scale_name(model, member) for member in model.architecture.fused_with.get(module, [module]))
    stored = max(model.tensors.load(name).float().item() for name in names if name)
    return Quantizer(scheme.activations, 1 / stored if model.codec.names(scheme).globals_divide else stored)


def cache_scale_names(model: StoredModel, attention: str) -> tuple[str, str]:
    return f"{attention}.{model.codec.cache_names.keys}", f"{attention}.{model.codec.cache_names.values}"


def cache_quantizer(model: StoredModel, attention: str, device: torch.device, rank: Rank) -> CacheQuantizer:
    def scale(name: str) -> Tensor | float:
        stored = model.tensors.load(name).float() if name in model.tensors else torch.ones(())
        if stored.numel() == 1:
            return stored.item()
        heads = model.architecture.attentions[attention]
        held = head_ranges(heads.query, heads.kv, rank)[1]
        return upload(stored[held.start : held.stop], device)

    return CacheQuantizer.of(*map(scale, cache_scale_names(model, attention)))


def static_scale_names(model: StoredModel) -> Iterator[str]:
    """Of all that are stored."""
    yield from dict.fromkeys(filter(None, (input_scale_name(model, module) for module in model.schemes)))
    for attention in model.architecture.attentions if model.kv_cache else ():
        yield from (name for name in cache_scale_names(model, attention) if name in model.tensors)
