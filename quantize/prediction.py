"""Predicts what each fused module adds to the model's KL, in each scheme that it may take.

To second order, an error E in a weight adds ½·mean((xᵀ·E·g)²) over the tokens, where x is the input and g the gradient
at the output. GPTQ leaves of each input's error only what its pivot says. So a few outputs are rounded in each scheme,
and their errors are weighed by those pivots.
"""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from quantgate.calibrate.statistics import InputStatistics, require_finite, token_power
from quantgate.checkpoint.numbers import TINY, extent
from quantgate.checkpoint.scheme import Scheme
from quantgate.core.device import download, upload
from quantgate.core.distributed import DistContext
from quantgate.model.run.block import Block
from quantgate.model.structure.spec import ModelSpec
from quantgate.quantize.grid import in_groups
from quantgate.quantize.hessian import SHRINKAGE
from quantgate.quantize.plan import SchemePlan, fused_modules
from quantgate.quantize.settings import QuantizeSettings
from quantgate.quantize.solving import factorize_inputs
from quantgate.quantize.two_sided import OutputHessian, remaining_importance

SAMPLED_OUTPUTS = 32
# The measured KL over the plain sum. GPTQ gains less on new text than on the tokens that its pivots come from.
KL_FACTOR = 1.25
# By fused module and scheme.
Predictions = dict[str, dict[Scheme, float]]


class Influence(NamedTuple):
    """Says that a squared error in `weight[k, n]` adds `by_input[k] * by_output[n]` times itself to the KL."""

    weight: Tensor
    by_input: Tensor
    by_output: Tensor


class Moments:
    """Sums what the tokens say of linears that share an input. Each token counts by the power of its gradient.

    Unless `is_whole`, only the diagonal of the inputs' Hessian is kept, since an expert sees too few tokens for more.
    """

    def __init__(self, module: str, inputs: int, outputs: int, device: torch.device, is_whole: bool) -> None:
        self.hessian = InputStatistics([module], inputs, device) if is_whole else None
        self.by_input, self.by_output = torch.zeros(inputs, device=device), torch.zeros(outputs, device=device)

    def add(self, x: Tensor, gradient: Tensor) -> None:
        power = token_power(gradient)
        self.by_output += gradient.square().sum(0)
        self.by_input += (x.square() * power).sum(0)
        if self.hessian:
            self.hessian.add(x, token_weights=power)


class Predictor:
    def __init__(
        self, spec: ModelSpec, plan: SchemePlan, settings: QuantizeSettings, tokens: int, world: DistContext
    ) -> None:
        self.spec, self.plan, self.settings, self.tokens, self.world = spec, plan, settings, tokens, world
        self._predictions: Predictions = {}
        self._units = {module: unit for unit, modules in fused_modules(spec).items() for module in modules}

    def add_block(
        self, block: Block, moments: Mapping[tuple[str, ...], Moments], coupled: Mapping[str, OutputHessian]
    ) -> None:
        influences: dict[str, Influence] = {}
        for names, sums in moments.items():
            by_input, by_output = self._factors(sums, coupled.get(names[0]))
            widths = [block.layout.linears[name].outputs for name in names]
            for name, part in zip(names, by_output.split(widths), strict=True):
                influences[f"{block.prefix}.{name}"] = Influence(block.linears[name].dense(), by_input, part)
        self._predict(influences)

    def add_head(self, weight: Tensor, moments: Moments) -> None:
        self._predict({self.spec.head: Influence(weight, *self._factors(moments, None))})

    def add_embedding(self, embedded: list[Tensor], gradients: list[Tensor]) -> None:
        """Each token's embedding stands for its row of the table, with any factor that the model puts on it."""
        empty = torch.empty(0, width := self.spec.hidden_size, device=self.world.device)
        rows, gradient = (
            torch.cat([empty, *(part.reshape(-1, width) for part in parts)]) for parts in (embedded, gradients)
        )
        by_input, by_token = self.world.sum_(gradient.square().sum(0)), token_power(gradient)[:, 0]
        by_input /= by_input.sum().clamp(min=TINY) * 2 * self.tokens
        most = max(self.world.exchange(len(rows)))
        weight, by_token = (
            self.world.join_columns(pad(part, (0, most - len(rows))), most * self.world.size)
            for part in (rows.T, by_token)
        )
        # In an order that does not follow the ranks, so that the same tokens are drawn.
        order = by_token.argsort()
        self._predict({self.spec.embedding: Influence(weight[:, order], by_input, by_token[order])})

    def _factors(self, moments: Moments, coupled: OutputHessian | None) -> tuple[Tensor, Tensor]:
        """Return an `Influence`'s factors. Those of the solver's own Hessians leave out what it will absorb."""
        by_input, by_output = self.world.sum_(moments.by_input), self.world.sum_(moments.by_output)
        total, main = by_output.sum().clamp(min=TINY) * 2 * self.tokens, self.plan.main
        if moments.hessian and self.settings.method == "gptq":
            factor = factorize_inputs(moments.hessian.finish(self.world)[0], moments.hessian, main, self.settings)
            pivots = KL_FACTOR * factor.root[0].diagonal().square() * factor.unit[0, 0]
            # Shrinkage is to weaken the correlations, and not to add to the errors.
            by_input = pivots[factor.order[0].argsort()] / (
                1 + SHRINKAGE * len(pivots) / max(1, moments.hessian.tokens[0])
            )
        if coupled:
            by_output = remaining_importance(coupled, main.group_count(len(by_input)))
        return by_input, by_output / total

    def finish(self) -> Predictions:
        for name, losses in self._predictions.items():
            require_finite(sum(losses.values()), f"the gradient at {name}")
        return self._predictions

    def _predict(self, influences: Mapping[str, Influence]) -> None:
        alike: dict[tuple[str, int], list[str]] = {}
        for module in (module for module in influences if module in self.plan.options):
            alike.setdefault((self._units[module], len(influences[module].weight)), []).append(module)
        for (unit, _), modules in alike.items():
            weight, importance = sampled_outputs([influences[module] for module in modules])
            schemes = self.plan.options[modules[0]]
            errors = torch.stack([self._error(weight, importance, scheme) for scheme in schemes]).tolist()
            known = self._predictions.get(unit, {})
            self._predictions[unit] = {
                scheme: known.get(scheme, 0) + error for scheme, error in zip(schemes, errors, strict=True)
            }

    def _error(self, weight: Tensor, importance: Tensor, scheme: Scheme) -> Tensor:
        """Return the weighed error of rounding each group on the best of the scales that the solver will try."""
        numbers, groups = scheme.numbers, in_groups(weight, scheme)
        tried = (1.0,) if self.settings.method == "rtn" else numbers.scale_factors(self.settings.effort)
        factors = upload(torch.tensor(tried), weight.device)[:, None, None, None]
        errors = numbers.error(groups, numbers.fit(*extent(groups), factors, bool(self.settings.signed_scales)))
        return errors.square_().mul_(in_groups(importance, scheme)).sum(2).amin(0).sum()


def sampled_outputs(influences: Sequence[Influence]) -> tuple[Tensor, Tensor]:
    """Draw outputs in proportion to their share of the KL. Return their weights, and what their errors stand for."""
    masses = [token_power(one.weight.T)[:, 0] * one.by_output * one.by_input.mean() for one in influences]
    (mass,) = download([torch.cat(masses)])
    reached = mass.double().cumsum(0)
    marks = (torch.arange(SAMPLED_OUTPUTS) + 0.5) * reached[-1] / SAMPLED_OUTPUTS
    drawn = torch.searchsorted(reached, marks).clamp(max=len(mass) - 1).tolist()
    starts, weights, importances = [0, *accumulate(map(len, masses))], [], []
    for at in drawn:
        member = bisect_right(starts, at) - 1
        (weight, by_input, by_output), output = influences[member], at - starts[member]
        weights.append(weight[:, output])
        importances.append(
            by_input * by_output[output] * (float(reached[-1]) / SAMPLED_OUTPUTS / max(float(mass[at]), TINY))
        )
    return torch.stack(weights, dim=1), torch.stack(importances, dim=1)
