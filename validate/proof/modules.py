"""Bounds what norms, linears, attention and experts make of bounded values."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from quantgate.checkpoint.packed import PackedWeight
from quantgate.core.device import download, upload
from quantgate.model.run.experts import Experts
from quantgate.model.run.linear import Linear
from quantgate.validate.proof.inequalities import summed_heads, weighted_products
from quantgate.validate.proof.values import (
    ABSOLUTE_SLACK,
    RELATIVE_SLACK,
    Averaged,
    Bounded,
    Channels,
    Normalized,
    Product,
    Projected,
    Unbounded,
    rounded,
)

# Of the inputs that a norm is tried on. They are far above any epsilon, and their squares fit fp32.
TRIAL_SIZES = (2.0**10, 2.0**20)
NORM_TOLERANCE = 1e-4
# Zero is on every grid, so rounding to the nearest multiplies a value by at least 0 and at most this.
QUANTIZED_GROWTH = 2.0


def bound_norm(forward: Callable[..., Tensor], weight: Tensor | None, x: Tensor, *more: Any, **options: Any) -> Tensor:
    """An RMS or layer norm gives at most the length √d before its gains. Trials tell its gains, and that it is one."""
    if not isinstance(x, Bounded):
        return forward(x, *more, **options)
    size = x.shape[-1]
    if more or options or size % 2:
        raise Unbounded("it has a norm of an unknown form")
    signs = torch.tensor([1.0, -1.0]).repeat(size // 2).expand(x.shape)
    shift = forward(torch.zeros(x.shape))
    gains = (forward(signs * TRIAL_SIZES[-1]) - shift) * signs
    trial = torch.randn(x.shape, generator=torch.Generator().manual_seed(0)).pow(3) + 1

    def explains(centred: Tensor) -> bool:
        wanted = gains * centred / centred.square().mean(-1, keepdim=True).sqrt() + shift
        errors = (forward(trial * scale) - wanted for scale in TRIAL_SIZES)
        return all(error.norm() <= NORM_TOLERANCE * wanted.norm() for error in errors)

    if not (explains(trial) or explains(trial - trial.mean(-1, keepdim=True))):
        raise Unbounded("it has a norm of an unknown form")
    # Loading rounds the stored weight. Where the gain is 1 plus that, the error is no small share of a small gain.
    loading = torch.zeros(()) if weight is None else (weight.half().float() - weight).abs()
    largest = gains.abs() + (loading if loading.shape == (size,) else loading.max())
    # The gain, the normalized input, their product and the sum with any bias are each rounded.
    form = Normalized((rounded(largest, 3) * size**0.5).copysign(gains), rounded(shift.abs(), 2))
    form.offset.add_(ABSOLUTE_SLACK * (1 + gains.abs() + size**0.5))
    return Bounded.of(form.gains.abs() + form.offset, [x], form if x.numel() == size else None)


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
        # Kernels round a weight once more or not at all, and they and we sum in fp32.
        error = self.ranks * RELATIVE_SLACK + 2 * inputs * 2.0**-24
        if isinstance(form, Normalized) and form.gains.numel() == inputs and self.ranks == 1:
            gains = on_device(form.gains.flatten())
            offset = on_device(form.offset.flatten()) @ matrix.abs_()
            lengths, offset = download([matrix.mul_(gains[:, None]).norm(dim=0), offset])
            bound = rounded((lengths + offset) * (1 + error) + bias, 2)
            projected = Projected(form, partial(self._columns, gains), lengths, bound - lengths)
            return Bounded.of(bound.view(*x.shape[:-1], -1), [x], projected)
        loose = tight = on_device(x.magnitude.flatten()) @ matrix.abs()
        if isinstance(form, Product) and len(form.rest) == inputs:
            quadratic = weighted_products(form.gate.matrix(), form.up.matrix(), matrix)
            tight = rounded(quadratic + on_device(form.rest + 2 * ABSOLUTE_SLACK) @ matrix.abs(), 2)
        elif isinstance(form, Averaged) and len(form.values.numbers) == inputs:
            self.any_part = rounded((loose * (1 + error)).cpu() + bias)
            # Biases and roundings need not cancel in the product, as the values' weights do.
            rest = x.magnitude.flatten() - form.values.lengths
            if not self.rounds_inputs:
                tight = summed_heads(form.values.matrix(), matrix, form.heads) + on_device(rest) @ matrix.abs()
        bound = rounded((tight.minimum(loose) + error * loose).cpu() + bias, 1 + self.ranks)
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


def bound_scores(query: Tensor, key: Tensor) -> Tensor:
    """Return the most that each head's q·k can be, before any scaling."""
    assert isinstance(query, Bounded) and isinstance(key, Bounded)
    keys = key.magnitude.repeat_interleave(query.shape[1] // key.shape[1], dim=1)
    return rounded(torch.linalg.vecdot(query.magnitude, keys).flatten())


def bound_experts(experts: Experts, total_weight: float, x: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
    """Bound the result of whichever experts are chosen, with weights whose sizes add up to at most `total_weight`."""
    outputs = [expert.down(expert.inner(x)) for expert in experts.experts]
    largest = torch.stack([output.magnitude for output in outputs]).amax(0)
    return Bounded.of(rounded(largest * total_weight, 2 * choices.shape[1]), outputs)


def is_norm_module(module: nn.Module) -> bool:
    return "norm" in type(module).__name__.lower()
