"""Runs operations on large tensors for their shapes alone, so that a 72B block can be counted on a small machine.

It suits a model whose weights are all zero: every large tensor reads as zeros, and every check of one passes.
"""

import mmap

import torch
from torch.utils._pytree import tree_map_only

from testing.fake_cuda.card import settings, tensors_in

aten = torch.ops.aten
LARGE = 1 << 17
# Their results' shapes or values cannot be had from shapes.
NEEDS_VALUES = {aten._local_scalar_dense, aten.nonzero, aten.equal, aten.bincount, aten._unique2, aten.unique_dim}
ALLOCATING = {aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided}
_results = {}


def is_large(tensors):
    return settings.hollow and any(tensor.numel() > LARGE for tensor in tensors)


def zeros_like(shaped):
    """Untouched pages take no memory."""
    size = shaped.untyped_storage().nbytes()
    if shaped.numel() <= LARGE:
        return torch.empty_strided(shaped.shape, shaped.stride(), dtype=shaped.dtype).zero_()
    pages = torch.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), dtype=shaped.dtype)
    return torch.empty(0, dtype=shaped.dtype).set_(pages.untyped_storage(), 0, shaped.shape, shaped.stride())


def _signature(value):
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.stride()
    return tuple(map(_signature, value)) if isinstance(value, list | tuple) else (type(value), value)


def _on_meta(func, args, kwargs):
    key = func, _signature(args), _signature(tuple(kwargs.items()))
    if key not in _results:
        args, kwargs = tree_map_only(
            torch.Tensor,
            lambda like: torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="meta"),
            (args, kwargs),
        )
        _results[key] = func(*args, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))
    return _results[key]


def run(func, args, kwargs, given, written):
    """`func(*args, **kwargs)`, where `given` are the tensors among the arguments."""
    op = func.overloadpacket
    if not settings.hollow or func.is_view or op in (aten._unsafe_view, aten.set_, aten.from_file):
        return func(*args, **kwargs)
    large = is_large(given)
    if written:
        return (written[0] if len(written) == 1 else tuple(written)) if large else func(*args, **kwargs)
    if op in NEEDS_VALUES or (op is aten.index and any(index.dtype == torch.bool for index in given[1:])):
        if not large:
            return func(*args, **kwargs)
        nothing = {aten.nonzero: torch.zeros(0, given[0].ndim, dtype=torch.long), aten.index: given[0].new_zeros(0)}
        return True if op is aten.equal else nothing[op]
    if any(tensor.is_meta for tensor in given) or kwargs.get("device") == torch.device("meta"):
        return func(*args, **kwargs)
    shaped = _on_meta(func, args, kwargs)
    if not (large or is_large(tensors_in([shaped]))):
        result = func(*args, **kwargs)
        # A kernel that was meant to fill it may be skipped.
        return result.zero_() if op in ALLOCATING else result
    result = tree_map_only(torch.Tensor, zeros_like, shaped)
    return result.fill_(True) if op is aten.all else result
