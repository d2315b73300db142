"""Implements AWQ (Lin et al., 2023), which enlarges the weights of busy inputs before rounding, and then clips.

Output errors come from the Hessian, which gives what running the calibration tokens again would.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from quantgate.calibrate.statistics import InputStatistics, token_power, token_weights
from quantgate.checkpoint.numbers import QuantizedWeight, slabs
from quantgate.checkpoint.scheme import Scheme
from quantgate.core.distributed import SINGLE_PROCESS, DistContext
from quantgate.kernels import ops
from quantgate.model.structure.layout import Fold
from quantgate.quantize.activations import CalibrationStream
from quantgate.quantize.grid import covering_grid, in_groups, round_to_grid, search_grid
from quantgate.quantize.sublayers import OpenSublayer, Routing

EXPONENTS = tuple(step / 20 for step in range(20))
# The quietest inputs keep a factor of 1 and the others get more, so folding makes no activation
# larger and costs no fp16 headroom. The upper bound keeps small activations clear of subnormals.
QUIET_SHARE = 0.02
MAX_FACTOR = 64.0
# A linear's input, and the weight of each token.
WeightedInput = tuple[Tensor, Tensor | None]


def search_factors(
    weight: Tensor, hessian: Tensor, magnitude: Tensor, scheme: Scheme, world: DistContext = SINGLE_PROCESS
) -> Tensor:
    """Return the power of the inputs' magnitudes by which to multiply the weight's rows before rounding."""
    quiet = magnitude.where(magnitude > 0, magnitude.max()).quantile(QUIET_SHARE).clamp(min=1e-30)
    relative = (magnitude / quiet).clamp(min=1)

    def factors(exponent: float) -> Tensor:
        return (relative**exponent).clamp(max=MAX_FACTOR)

    def output_error(slab: Tensor, exponent: float) -> Tensor:
        rows = factors(exponent)[:, None]
        groups = in_groups(slab * rows, scheme)
        error = scheme.numbers.error(groups, covering_grid(groups, scheme)).flatten(0, 1) / rows
        return (ops.matmul(hessian, error) * error).sum().double()

    share = weight[:, world.share(weight.shape[1])]
    errors = weight.new_zeros(len(EXPONENTS), dtype=torch.float64)
    for part in slabs(share):
        errors += torch.stack([output_error(share[:, part], exponent) for exponent in EXPONENTS])
    return factors(EXPONENTS[int(world.sum_(errors).argmin())])


def clip_and_round(
    weight: Tensor, hessian: Tensor, scheme: Scheme, signed: bool, factors: Sequence[float]
) -> QuantizedWeight:
    """Choose each group's range for the least error in that group's share of the output."""
    by_group = (-1, scheme.group_length(weight.shape[-2]))
    blocks = hessian.unflatten(-1, by_group).unflatten(-3, by_group).diagonal(dim1=-4, dim2=-2).movedim(-1, -3)
    blocks = blocks.contiguous()
    grid = search_grid(in_groups(weight, scheme), scheme, lambda error: blocks @ error, signed, factors)
    return round_to_grid(weight, grid, scheme)


@dataclass(frozen=True)
class AwqSmoother:
    opened: OpenSublayer
    activations: CalibrationStream
    schemes: Mapping[str, Scheme]

    def smooth(self) -> None:
        """Move all factors but those inside experts, whose tokens depend on what is quantized before them."""
        for fold in self._folds():
            first = self.opened.shapes[fold.balance_layers[0]]
            if first.expert is None or not first.writes:
                self._apply(fold, self._inputs(first.name))

    def smooth_expert(self, down: str, routing: Routing) -> None:
        number = self.opened.shapes[down].expert
        assert number is not None
        for fold in (fold for fold in self._folds() if fold.balance_layers == (down,)):
            self._apply(fold, ((x, None) for _, x in routing.inners(range(number, number + 1))))

    def _folds(self) -> Iterator[Fold]:
        return (fold for fold in self.opened.block.layout.folds if fold.balance_layers[0] in self.opened.shapes)

    def _inputs(self, name: str) -> Iterator[WeightedInput]:
        opened = self.opened
        for _, tokens in self.activations.passes():
            x, weights = opened.inputs(name, tokens), None
            if name == opened.out_proj:
                is_added = opened.sublayer.residual_factor is not None
                normed_next = opened.finish(tokens, x).flatten(0, 1) if is_added else opened.linears[name](x)
                weights = token_weights(token_power(normed_next))
            yield x, weights

    def _apply(self, fold: Fold, batches: Iterable[WeightedInput]) -> None:
        block = self.opened.block
        quantized = tuple(name for name in fold.balance_layers if f"{block.prefix}.{name}" in self.schemes)
        if not quantized:
            return
        factors = self._search(quantized, batches, fold.layout).view(fold.layout)[:, 0]
        by_channel = torch.nn.functional.pad(factors, (fold.skipped, 0), value=1).flatten()
        if smoothed := block.linears.get(fold.smooth_layer):
            smoothed.matrix = smoothed.dense() / by_channel
            smoothed.bias = None if smoothed.bias is None else smoothed.bias / by_channel
        else:
            name, offset = f"{fold.smooth_layer}.weight", block.layout.norm_offsets[fold.smooth_layer]
            dtype = self.activations.runner.model.tensors.dtype_of(f"{block.prefix}.{name}")
            by_channel = _divide_norm(block.tensor(name), offset, by_channel, dtype)
        by_input = by_channel[fold.origin()]
        for name in fold.balance_layers:
            if name in block.linears:
                block.linears[name].matrix = block.linears[name].dense() * by_input[:, None]
            else:
                block.tensor(f"{name}.weight").mul_(by_input)

    def _search(self, names: tuple[str, ...], batches: Iterable[WeightedInput], layout: tuple[int, ...]) -> Tensor:
        """Search for the factors. Inputs along the middle axis of `layout` share one."""
        module, weight, world = f"{self.opened.prefix}.{names[0]}", self.opened.joined(names), self.activations.world
        statistics, magnitude = InputStatistics([module], len(weight), weight.device), weight.new_zeros(len(weight))
        for x, weights in batches:
            statistics.add(x, token_weights=weights)
            magnitude += x.abs().sum(0) if weights is None else weights[:, 0] @ x.abs()
        self.opened.peaks.require_finite()
        by_channel = world.sum_(magnitude).view(layout)
        shared = by_channel.mean(1, keepdim=True).expand_as(by_channel).flatten()
        return search_factors(weight, statistics.finish(world)[0][0], shared, self.schemes[module], world)


def _divide_norm(weight: Tensor, offset: float, factors: Tensor, dtype: torch.dtype) -> Tensor:
    """Divide in place, and return the factors that hold once the norm is stored in `dtype`."""
    gain = weight + offset
    stored = (gain / factors - offset).to(dtype).float()
    stored = stored.where(stored.isfinite() & (stored + offset != 0), weight)
    weight.copy_(stored)
    return (gain / (stored + offset)).where(gain != 0, factors)
