"""Bounds what norms, linears and attention make of bounded values."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from quantgate.checkpoint.packed import PackedWeight
from quantgate.core.device import download, upload
from quantgate.model.run.linear import Linear
from quantgate.model.structure.selfcheck import is_close
from quantgate.validate.proof.forms import (
    ABSOLUTE_SLACK,
    PRODUCT_ROUNDINGS,
    Averaged,
    Channels,
    Normalized,
    Product,
    Projected,
    Unbounded,
    rounded,
    sum_error,
)
from quantgate.validate.proof.inequalities import GatedSum, summed_heads
from quantgate.validate.proof.values import Bounded, size_of

# Of the inputs that a norm is tried on. They are far above any epsilon, and their squares fit fp32.
TRIAL_SIZES = (2.0**10, 2.0**20)
# SiLU gives this number back as it is.
OPEN_GATE = 32.0
# Zero is on every grid, so rounding to the nearest multiplies a value by at least 0 and at most this.
QUANTIZED_GROWTH = 2.0
UNKNOWN_NORM = "it has a norm of an unknown form"


def _trial(shape: tuple[int, ...], seed: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).pow(3) + 1


def bound_norm(norm: nn.Module, forward: Callable[..., Tensor], x: Tensor, *more: Any, **options: Any) -> Tensor:
    """An RMS or layer norm gives at most the length √d before its gains. Trials tell its gains, and that it is one."""
    if not isinstance(x, Bounded):
        return forward(x, *more, **options)
    weight = getattr(norm, "weight", None)
    if not (more or options):
        return _normalized(forward, weight, x)
    if options or len(more) > 1 or not isinstance(more[0], Bounded) or more[0].shape != x.shape:
        raise Unbounded(UNKNOWN_NORM)
    return _normalized_with_gate(forward, weight, x, more[0], getattr(norm, "group_size", None) or x.shape[-1])


def _normalized(forward: Callable[[Tensor], Tensor], weight: Tensor | None, x: Tensor) -> Bounded:
    if (size := x.shape[-1]) % 2:
        raise Unbounded(UNKNOWN_NORM)
    signs = torch.tensor([1.0, -1.0]).repeat(size // 2).expand(x.shape)
    shift = forward(torch.zeros(x.shape))
    gains, trial = (forward(signs * TRIAL_SIZES[-1]) - shift) * signs, _trial(x.shape, 0)

    def explains(centred: Tensor) -> bool:
        wanted = gains * centred / centred.square().mean(-1, keepdim=True).sqrt() + shift
        return all(is_close(forward(trial * scale), wanted) for scale in TRIAL_SIZES)

    if not (explains(trial) or explains(trial - trial.mean(-1, keepdim=True))):
        raise Unbounded(UNKNOWN_NORM)
    # Loading rounds the stored weight. Where the gain is 1 plus that, the error is no small share of a small gain.
    loading = torch.zeros(()) if weight is None else (weight.half().float() - weight).abs()
    largest = gains.abs() + (loading if loading.shape == (size,) else loading.max())
    # The gain, the normalized input, their product and the sum with any bias are each rounded.
    form = Normalized((rounded(largest, 3) * size**0.5).copysign(gains), rounded(shift.abs(), 2))
    form.offset.add_(ABSOLUTE_SLACK * (1 + gains.abs() + size**0.5))
    return Bounded.of(form.gains.abs() + form.offset, [x], form)


def _normalized_with_gate(
    forward: Callable[..., Tensor], weight: Tensor | None, x: Tensor, gate: Tensor, group: int
) -> Tensor:
    """Bound a norm that multiplies by SiLU of a gate: first, as Mamba's does, or last, as DeltaNet's does."""

    def opened(rows: Tensor) -> Tensor:
        return forward(rows.reshape(x.shape), torch.full(x.shape, OPEN_GATE)).reshape(rows.shape)

    trial, gates = _trial(x.shape, 0) * TRIAL_SIZES[0], _trial(x.shape, 1)
    found, factors, rows = forward(trial, gates), nn.functional.silu(gates), x.reshape(-1, group)
    if is_close(found, opened(trial * factors)):
        plain = _normalized(opened, weight, rows)
        return Bounded.of(plain.magnitude.view(x.shape), (plain, gate), plain.whole)
    if not is_close(found, opened(trial) / OPEN_GATE * factors):
        raise Unbounded(UNKNOWN_NORM)
    plain = _normalized(lambda rows: opened(rows) / OPEN_GATE, weight, rows)
    assert isinstance(plain.whole, Normalized)
    form = plain.whole.times(size_of(gate).reshape(rows.shape))
    return Bounded.of((form.gains + form.offset).view(x.shape), (plain, gate), form)


class BoundedLinear(Linear):
    def __init__(self, weight: Tensor | PackedWeight, bias: Tensor | None, rounds_inputs: bool = False) -> None:
        super().__init__(torch.empty(0), bias, torch.float32)
        self.stored, self.rounds_inputs = weight, rounds_inputs
        # Among how many ranks its inputs may be split.
        self.ranks = 1
        # Set where the output's bound does not hold for every part of its sum: one that does.
        self.any_part: Tensor | None = None

    def dense(self) -> Tensor:
        """Return the weight as fp16 holds it. With quantized inputs it is exact, times the most that those can grow."""
        stored = self.stored
        if isinstance(stored, PackedWeight) and self.rounds_inputs:
            return stored.dequantize().mul_(QUANTIZED_GROWTH)
        return (stored.dequantize(torch.float16) if isinstance(stored, PackedWeight) else stored.half()).float()

    def _columns(self, gains: Tensor, numbers: Tensor) -> Tensor:
        matrix = self.dense()
        is_all = torch.equal(numbers, torch.arange(matrix.shape[1]))
        return (matrix if is_all else matrix[:, upload(numbers, matrix.device)]).mul_(gains[:, None])

    def forward(self, x: Tensor) -> Tensor:
        if not isinstance(x, Bounded) or x.numel() != x.shape[-1]:
            raise Unbounded("a linear gets other inputs than one token's")
        matrix, form, inputs = self.dense(), x.whole, x.shape[-1]
        on_device = partial(upload, device=matrix.device)
        bias = torch.zeros(()) if self.bias is None else rounded(self.bias.float().abs())
        error = sum_error(inputs, self.ranks)
        if isinstance(form, Normalized) and form.gains.numel() == form.gains.shape[-1] == inputs and self.ranks == 1:
            gains = on_device(form.gains.flatten())
            offset = on_device(form.offset.flatten()) @ matrix.abs_()
            lengths, offset = download([matrix.mul_(gains[:, None]).norm(dim=0), offset])
            # The last term is for the two roundings and for an activation's.
            offset = lengths * error + offset * (1 + error) + bias + 3 * ABSOLUTE_SLACK
            projected = Projected(form, partial(self._columns, gains), lengths, offset)
            return Bounded.of(rounded(lengths + offset, 2).view(*x.shape[:-1], -1), [x], projected)
        # `terms` bounds the sum of the terms' sizes, and `total` the sum itself.
        total = terms = on_device(x.magnitude.flatten()) @ matrix.abs()
        if isinstance(form, Normalized) and form.gains.numel() == inputs:
            by_row = (matrix * on_device(form.gains.reshape(-1, 1))).unflatten(0, (-1, form.gains.shape[-1]))
            total = terms = by_row.norm(dim=1).sum(0) + on_device(form.offset.flatten()) @ matrix.abs()
        elif isinstance(form, Product) and len(form.up.numbers) == inputs:
            both, offsets = torch.cat([form.gate.matrix(), form.up.matrix()], 1), [form.gate.offset, form.up.offset]
            gated = GatedSum(both, on_device(torch.stack(offsets))).bound(matrix)
            total = terms = terms.minimum(rounded(gated + ABSOLUTE_SLACK * matrix.abs().sum(0), PRODUCT_ROUNDINGS))
        elif isinstance(form, Averaged) and len(form.values.numbers) == inputs:
            self.any_part = rounded((terms * (1 + error)).cpu() + bias)
            # Biases and roundings need not cancel in the product, as the values' weights do.
            rest = x.magnitude.flatten() - form.values.lengths
            if not self.rounds_inputs:
                total = summed_heads(form.values.matrix(), matrix, form.heads) + on_device(rest) @ matrix.abs()
        bound = rounded((total.minimum(terms) + error * terms).cpu() + bias, 1 + self.ranks)
        return Bounded.of(bound.view(*x.shape[:-1], -1), [x])


def bound_attention(query: Tensor, key: Tensor, value: Tensor, rounds_cache: bool) -> Tensor:
    """Bound attention, in the shapes of `attention.attend`. Each head gives an average of its values."""
    if not all(isinstance(part, Bounded) for part in (query, key, value)):
        raise Unbounded("attention reads values from elsewhere")
    values = value.repeat_interleave(query.shape[1] // value.shape[1], dim=1).transpose(1, 2)
    assert isinstance(values, Bounded)
    if rounds_cache:
        return Bounded.of(rounded(values.magnitude * QUANTIZED_GROWTH, 2), (query, key, value))
    channels: Channels | None = values.channels
    form = channels and Averaged(channels, query.shape[1])
    return Bounded.of(rounded(values.magnitude, 2), (query, key, value), form)


def bound_scores(query: Tensor, key: Tensor, scaling: float) -> Tensor:
    """Return the most that each head's q·k can be, before or after its scaling."""
    keys = size_of(key).repeat_interleave(query.shape[1] // key.shape[1], dim=1)
    return rounded(torch.linalg.vecdot(size_of(query), keys).flatten() * max(1, scaling), 2)


def bound_latent_queries(query: Tensor, expansion: BoundedLinear, value_size: int) -> Tensor:
    """Bound the queries with which engines decode in latent attention. They take in the weights that give the keys."""
    keys = expansion.dense().abs_().unflatten(1, (query.shape[1], -1))[..., :-value_size]
    sizes = upload(size_of(query).reshape(query.shape[1], -1)[:, : keys.shape[-1]], keys.device)
    return rounded(torch.linalg.vecdot(keys, sizes).amax(0).cpu() * (1 + sum_error(keys.shape[-1], 1)))


def is_norm_module(module: nn.Module) -> bool:
    return "norm" in type(module).__name__.lower()
