"""Maps rewrites to stored tensors. A rewrite is a set of factors on modules that cancel."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantgate.checkpoint.packed import PackedWeight
from quantgate.checkpoint.scheme import PER_TENSOR
from quantgate.kernels.minifloats import E4M3
from quantgate.model.run.quantizers import fused_global_scales
from quantgate.model.storage.stored import StoredModel
from quantgate.model.structure.layout import Site
from quantgate.model.structure.rescaling import norm_offset
from quantgate.validate.limits import FP16_LEAST_NORMAL

SAMPLED_VALUES = 1 << 16


class Scaling(NamedTuple):
    """Multiply a module's outputs, bias included, or the weights of its inputs."""

    module: str
    side: str  # "outputs" or "inputs"
    # Powers of two: one for the whole module, or one for each channel.
    factors: Tensor

    def to_json(self) -> dict[str, Any]:
        exponents = self.factors.log2().round().int()
        if exponents.ndim == 0:
            return {"module": self.module, "side": self.side, "log2": int(exponents)}
        by_channel = {str(channel): int(exponents[channel]) for channel in exponents.nonzero()[:, 0].tolist()}
        return {"module": self.module, "side": self.side, "log2_by_channel": by_channel}


class Change(NamedTuple):
    """Holds factors that broadcast over a part of one stored tensor."""

    name: str
    factors: Tensor
    # None for all of it.
    part: tuple[int | slice, ...] | None = None
    # What is multiplied is the stored value plus this.
    offset: float = 0


@dataclass(kw_only=True)
class Rewrite:
    kind: str
    description: str
    scalings: list[Scaling] = field(default_factory=list)
    # Of tensors that are no module's weight: those that follow an activation's size, or cancel within a module.
    changes: list[Change] = field(default_factory=list)
    config: dict[str, Any] = field(default_factory=dict)
    # The sites whose headroom it is for, and the smallest size that it gives a whole activation.
    sites: list[Site] = field(default_factory=list)
    quietest: float = 1.0
    # Whether it gives less headroom than was wanted, to keep values out of fp16's subnormals.
    settled: bool = False


def tensor_changes(model: StoredModel, scaling: Scaling) -> Iterator[Change]:
    module, side, factors = scaling
    whole, location = factors.ndim == 0, model.locations.get(module)
    if location is None:
        # A norm, a router, an embedding, or one tensor of a tower.
        name = module if module in model.tensors else f"{module}.weight"
        yield Change(name, factors, offset=norm_offset(model.spec, module) or 0)
        return
    shared = location.module != module
    if side == "outputs" and location.bias:
        yield Change(location.bias, factors, location.bias_part if shared else None)
    if module not in model.schemes:
        by_row = (side == "outputs") != location.transposed and not whole
        yield Change(location.weight, factors[:, None] if by_row else factors, location.part if shared else None)
        return
    yield from _scale_changes(model, scaling)


def _scale_changes(model: StoredModel, scaling: Scaling) -> Iterator[Change]:
    """The planner gives one factor to all inputs or outputs that share a scale."""
    module, side, factors = scaling
    scheme, location = model.schemes[module], model.locations[module]
    names, is_even, shared = model.codec.names(scheme), bool(factors.min() == factors.max()), location.module != module
    # Of joined linears, the first stands for all in what they have only once.
    is_first = not location.outputs.start
    if side == "inputs" and names.input_scale and is_first:
        yield Change(f"{location.module}.{names.input_scale}", factors.max() ** (1 if names.globals_divide else -1))
    # Fused linears must keep sharing their global scale, and only their inputs are scaled together.
    if names.global_scale and is_even and (side == "inputs" or len(model.spec.fused_with.get(module, ())) < 2):
        if is_first:
            yield Change(
                f"{location.module}.{names.global_scale}", factors.max() ** (-1 if names.globals_divide else 1)
            )
        return
    name, length = f"{location.module}.{names.scales}", scheme.block_length(location.shape[0])
    if scheme.block_outputs == PER_TENSOR:
        yield from [Change(name, factors.max())] if is_first or side == "outputs" else []
        return
    rows = slice(location.outputs.start // length, -(-location.outputs.stop // length))
    part = (*(() if names.scales_by_output else (slice(None),)), rows) if shared else None
    if is_even:
        yield Change(name, factors.max(), part)
        return
    if side == "inputs":
        weight = model.weight(module)
        assert isinstance(weight, PackedWeight)
        factors = torch.ones(len(weight.scales)).index_put_((weight.groups.long(),), factors)[None]
    else:
        factors = factors[::length, None]
    yield Change(name, factors.reshape(model.codec.scale_shape(scheme, *factors.shape)), part)


def cache_scale_changes(model: StoredModel, attention: str, suffixes: Iterable[str], factor: Tensor) -> list[Change]:
    names = (f"{attention}.{suffix}" for suffix in suffixes)
    return [Change(name, factor) for name in names if name in model.tensors]


def all_changes(model: StoredModel, rewrite: Rewrite) -> list[Change]:
    return [*rewrite.changes, *(change for scaling in rewrite.scalings for change in tensor_changes(model, scaling))]


def changed(tensor: Tensor, changes: list[Change]) -> Tensor:
    if any(change.part for change in changes):
        tensor = tensor.clone()
    for _, factors, part, offset in changes:
        if part:
            tensor[part] = scaled(tensor[part], factors)
        elif offset:
            # The one rewrite that rounds. The repair's KL tells by how much.
            tensor = ((tensor.float() + offset) * factors - offset).to(tensor.dtype)
        else:
            tensor = scaled(tensor, factors)
    return tensor


def scaled(tensor: Tensor, factors: Tensor) -> Tensor:
    """Multiply by powers of two, which is exact unless the result leaves the dtype's normal range."""
    if tensor.dtype in (torch.uint8, torch.float8_e8m0fnu):
        exponents = tensor.view(torch.uint8) + factors.log2().round()
        return exponents.clamp(0, 254).to(torch.uint8).view(tensor.dtype)
    if tensor.dtype == torch.float8_e4m3fn:
        return E4M3.round(tensor.float() * factors).to(tensor.dtype)
    narrow = factors.to(tensor.dtype)
    # fp16 cannot hold every power of two that it can be multiplied by.
    return tensor * narrow if torch.equal(narrow.float(), factors) else (tensor.float() * factors).to(tensor.dtype)


def flushed(tensor: Tensor) -> Tensor:
    """Return a copy with zeros for what is subnormal in fp16."""
    return tensor.masked_fill(tensor.abs() < FP16_LEAST_NORMAL, 0)


def underflow_error(model: StoredModel, rewrite: Rewrite, flushes: bool) -> float:
    """Return the largest relative error that fp16's limited range adds to a rescaled tensor or activation.

    With `flushes`, a matrix loses its subnormals altogether.
    """

    def held(tensor: Tensor, is_matrix: bool) -> Tensor:
        return (flushed(tensor.half()) if flushes and is_matrix else tensor.half()).float()

    # Below 2**-14, fp16 rounds to steps of 2**-24, which leaves an error of a step over √12.
    errors = [2.0**-24 / 12**0.5 / max(rewrite.quietest, 1e-30)]
    for name, factors, part, offset in all_changes(model, rewrite):
        # Engines keep a lone scale in fp32, and E8M0 has all of that range.
        header = model.tensors.headers.get(name)
        if header and prod(header.shape) > 1 and header.dtype not in ("U8", "F8_E8M0") and not offset:
            shape = header.shape
            step = max(1, shape[0] * shape[-1] // SAMPLED_VALUES) if len(shape) == 2 and factors.ndim == 0 else 1
            tensor = model.tensors.load(name, part or slice(None, None, step))
            before = tensor.float()
            after = held(scaled(tensor, factors), len(shape) > 1) / factors
            # What fp16 already lost of the old values is not this rewrite's doing.
            lost = (after - before).norm() - (held(before, len(shape) > 1) - before).nan_to_num(0, 0, 0).norm()
            errors.append(float((lost / before.norm().clamp(min=1e-30)).nan_to_num(torch.inf, torch.inf)))
    return max(errors)


class Inexact(Exception):
    pass


def equalize_global_scales(model: StoredModel) -> list[Rewrite]:
    """Give fused NVFP4 linears their smallest global scale, and move the difference into their groups' scales."""
    rewrites = []
    for scales in fused_global_scales(model):
        for member, scale in scales.items():
            if (ratio := min(scales.values()) / scale) != 1:
                description = (
                    f"a factor of {1 / ratio:.0f} moves from the global scale of {member} to its groups' scales"
                )
                rewrites.append(Rewrite(kind="fused", description=description, changes=_move(model, member, ratio)))
    return rewrites


def _move(model: StoredModel, module: str, ratio: float) -> list[Change]:
    names, factor = model.codec.names(model.schemes[module]), torch.tensor(2.0 ** round(math.log2(ratio)))
    stored = model.tensors.load(f"{module}.{names.scales}")
    if not math.isclose(ratio, factor, rel_tol=1e-6):
        raise Inexact(f"the global scale of {module} is {1 / ratio:.3g} times its partner's, which is no power of two")
    if not torch.equal(scaled(stored, factor).float(), stored.float() * factor):
        raise Inexact(f"under its partner's global scale, E4M3 cannot hold the scales of {module}")
    return [
        Change(f"{module}.{names.scales}", factor),
        Change(f"{module}.{names.global_scale}", factor if names.globals_divide else 1 / factor),
    ]
