"""Moves factors from a linear's busy inputs into its weights, by dividing the layer before it.

AWQ (Lin et al., 2023) does so to spare those weights when they are rounded. SmoothQuant (Xiao et al., 2023) does so to
spare the other inputs, where an engine rounds them all on one scale.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from quantgate.calibrate.statistics import InputStatistics, absmax, token_power, token_weights
from quantgate.checkpoint.numbers import slabs
from quantgate.checkpoint.scheme import Scheme
from quantgate.core.distributed import SINGLE_PROCESS, DistContext
from quantgate.kernels import ops
from quantgate.model.run.quantizers import Quantizer
from quantgate.model.structure.layout import Fold
from quantgate.quantize.activations import CalibrationStream
from quantgate.quantize.grid import covering_grid, in_groups
from quantgate.quantize.settings import QuantizeSettings
from quantgate.quantize.sublayers import OpenSublayer, Routing

AWQ_EXPONENTS = tuple(step / 20 for step in range(20))
BALANCING_EXPONENTS = tuple(step / 8 for step in range(9))
# The quietest inputs keep a factor of 1 and the others get more, so folding makes no activation
# larger and costs no fp16 headroom. The upper bound keeps small activations clear of subnormals.
QUIET_SHARE = 0.02
MAX_FACTOR = 64.0
# About so many tokens and outputs are rounded for each exponent of a balance.
SAMPLED_TOKENS, SAMPLED_OUTPUTS = 1024, 512
# Of plain rounding's error in the weights, about what GPTQ leaves.
GPTQ_SHARE = 0.5
# A linear's input, and the weight of each token.
WeightedInput = tuple[Tensor, Tensor | None]


def _factors(magnitude: Tensor, exponents: Sequence[float]) -> list[Tensor]:
    quiet = magnitude.where(magnitude > 0, magnitude.max()).quantile(QUIET_SHARE).clamp(min=1e-30)
    relative = (magnitude / quiet).clamp(min=1)
    return [(relative**exponent).clamp(max=MAX_FACTOR) for exponent in exponents]


def _weight_error(weight: Tensor, factors: Tensor, scheme: Scheme) -> Tensor:
    groups = in_groups(weight * factors[:, None], scheme)
    return scheme.numbers.error(groups, covering_grid(groups, scheme)).flatten(0, 1) / factors[:, None]


def search_factors(
    weight: Tensor, hessian: Tensor, magnitude: Tensor, scheme: Scheme, world: DistContext = SINGLE_PROCESS
) -> Tensor:
    """Return the power of the inputs' magnitudes by which to multiply the weight's rows before rounding.

    Output errors come from the Hessian, which gives what running the calibration tokens again would.
    """

    def output_error(slab: Tensor, factors: Tensor) -> Tensor:
        error = _weight_error(slab, factors, scheme)
        return (ops.matmul(hessian, error) * error).sum().double()

    share, candidates = weight[:, world.share(weight.shape[1])], _factors(magnitude, AWQ_EXPONENTS)
    errors = weight.new_zeros(len(candidates), dtype=torch.float64)
    for part in slabs(share):
        errors += torch.stack([output_error(share[:, part], factors) for factors in candidates])
    return candidates[int(world.sum_(errors).argmin())]


def balance_factors(
    weight: Tensor, x: Tensor, magnitude: Tensor, scheme: Scheme, world: DistContext = SINGLE_PROCESS
) -> Tensor:
    """Return the same for the least error of rounding both the weight and the inputs, of which `x` is a sample."""
    assert scheme.activations
    quantizer, sample = Quantizer(scheme.activations), weight[:, :: -(-weight.shape[1] // SAMPLED_OUTPUTS)]
    input_power, weight_power = x.square().sum(0), sample.square().sum(1)

    def output_error(factors: Tensor) -> Tensor:
        even = x / factors
        rounded = replace(quantizer, scale=absmax(even).clamp(min=1e-30) / quantizer.limit)(even)
        from_inputs = rounded.sub_(even).mul_(factors).square_().sum(0) @ weight_power
        return from_inputs + GPTQ_SHARE * _weight_error(sample, factors, scheme).square_().sum(1) @ input_power

    candidates = _factors(magnitude, BALANCING_EXPONENTS)
    return candidates[int(world.sum_(torch.stack(list(map(output_error, candidates)))).argmin())]


@dataclass(frozen=True)
class Smoother:
    opened: OpenSublayer
    activations: CalibrationStream
    schemes: Mapping[str, Scheme]
    settings: QuantizeSettings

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
        schemes = ((name, self.schemes.get(f"{block.prefix}.{name}")) for name in fold.balance_layers)
        quantized = tuple(name for name, scheme in schemes if scheme and self.settings.smooths(scheme))
        if not quantized:
            return
        factors = self._search(quantized, batches, fold.layout).view(fold.layout)[:, 0]
        by_channel = torch.nn.functional.pad(factors, (fold.skipped, 0), value=1).flatten()
        if smoothed := block.linears.get(fold.smooth_layer):
            self.opened.output_factors[fold.smooth_layer] = by_output = by_channel ** (1 / fold.power)
            smoothed.matrix = smoothed.dense() / by_output
            smoothed.bias = None if smoothed.bias is None else smoothed.bias / by_output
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
        statistics = InputStatistics([module], len(weight), weight.device) if self.settings.method == "awq" else None
        sparsity = 1 if self.opened.shapes[names[0]].expert is None else self.activations.runner.spec.sparsity
        # Odd, so that it does not keep meeting the first token of a sequence.
        stride = int(self.activations.tokens / sparsity / SAMPLED_TOKENS) | 1
        magnitude, sample = weight.new_zeros(len(weight)), [weight.new_zeros(1, len(weight))]
        for x, weights in batches:
            magnitude += x.abs().sum(0) if weights is None else weights[:, 0] @ x.abs()
            if statistics:
                statistics.add(x, token_weights=weights)
            else:
                sample.append(x[::stride] * (1 if weights is None else weights[::stride].sqrt()))
        self.opened.peaks.require_finite()
        by_channel = world.sum_(magnitude).view(layout)
        shared = by_channel.mean(1, keepdim=True).expand_as(by_channel).flatten()
        if statistics:
            return search_factors(weight, statistics.finish(world)[0][0], shared, self.schemes[module], world)
        return balance_factors(weight, torch.cat(sample), shared, self.schemes[module], world)


def _divide_norm(weight: Tensor, offset: float, factors: Tensor, dtype: torch.dtype) -> Tensor:
    """Divide in place, and return the factors that hold once the norm is stored in `dtype`."""
    gain = weight + offset
    stored = (gain / factors - offset).to(dtype).float()
    stored = stored.where(stored.isfinite() & (stored + offset != 0), weight)
    weight.copy_(stored)
    return (gain / (stored + offset)).where(gain != 0, factors)
