"""Compares each module's weights with the source model's.

No one KL limit tells a broken module from coarse rounding, but the weights do. What solvers and
repairs may do without changing the function is undone first: factors folded into a norm or moved
across the inner channels, a rescaled residual stream, and zero padding.
"""

from math import log2, prod, sqrt
from typing import cast

import torch
from torch import Tensor

from quantgate.checkpoint.numbers import TINY
from quantgate.checkpoint.packed import PackedWeight
from quantgate.core.device import upload
from quantgate.model.run.block import outputs_of
from quantgate.model.storage.inventory import MTP, UNUSED
from quantgate.model.storage.stored import StoredModel
from quantgate.model.structure.layout import Fold, LinearShape, WeightLocation
from quantgate.model.structure.rescaling import can_rescale_stream, is_projector, score_traders, stream_roles
from quantgate.model.structure.skeleton import leaf_of, parent_of
from quantgate.report.schema import Finding, ModuleEntry
from quantgate.validate import limits
from quantgate.validate.static.weight_error import (
    DEAD_POWER,
    ModuleError,
    is_far_from_one,
    live_outputs,
    module_error,
    paired_slabs,
)

TOKENS_AT_ONCE = 8192


def fit(values: Tensor, basis: Tensor, dim: int) -> Tensor:
    """Return the least-squares factor from `basis` to `values`, or 1 where both are dead or the basis is zero."""
    return ((values * basis).sum(dim) + DEAD_POWER) / (basis.square().sum(dim) + DEAD_POWER)


def relative_error(error: Tensor, target: Tensor, limit: float) -> float:
    """Return the error of the whole, or that of one value far past `limit`, which the others would average away."""
    sizes = target.abs()
    worst = float((error.abs() / (sizes + sizes.mean()).clamp(min=TINY)).max())
    return float(error.norm() / target.norm().clamp(min=TINY)) if worst <= 2 * limit else worst


class Comparer:
    """Reads the same tensors of a checkpoint and its source, and keeps what comparing them finds."""

    def __init__(self, model: StoredModel, source: StoredModel, device: torch.device) -> None:
        self.model, self.source, self.device = model, source, device
        self.errors: list[ModuleError] = []
        self.findings: list[Finding] = []

    def complain(self, module: str, complaint: str) -> None:
        self.findings.append(
            Finding(
                check="weights",
                message=f"{module} does not match the source model: it {complaint}.",
                advice="Make sure that validate.source is the model it was made from; if so, quantize again.",
                module=module,
            )
        )

    def record(self, error: ModuleError) -> bool:
        self.errors.append(error)
        if error.complaint:
            self.complain(error.module, error.complaint)
        return error.complaint is None

    def tensors(self, name: str) -> tuple[Tensor, Tensor]:
        ours, theirs = (upload(side.tensor(name), self.device).float() for side in (self.model, self.source))
        return ours, theirs

    def gains(self, norm: str, offset: float) -> tuple[Tensor, Tensor]:
        """Return what a norm multiplies by."""
        ours, theirs = self.tensors(f"{norm}.weight")
        return ours + offset, theirs + offset

    def weights(self, module: str) -> tuple[Tensor | PackedWeight, Tensor]:
        theirs = self.source.weight(module, self.device)
        assert isinstance(theirs, Tensor)
        return self.model.weight(module, self.device), theirs

    def compare_tensor(self, name: str, factor: Tensor | float = 1, offset: float = 0) -> None:
        """Compare a tensor with the source's times `factor`, which is one number or one for each input of a matrix."""
        ours, theirs = (torch.atleast_2d(tensor + offset).flatten(1) for tensor in self.tensors(name))
        pair = (ours, theirs * factor) if len(ours) == 1 else (ours.T, (theirs * factor).T)
        if ours.numel():
            self.record(module_error(name.removesuffix(".weight"), [pair], None))

    def bias_error(self, module: str, live: Tensor | slice, factor: Tensor | float) -> float:
        ours, theirs = self.model.bias(module), self.source.bias(module)
        if ours is None or theirs is None:
            return 0.0
        target = upload(theirs, self.device).float() * factor
        return relative_error(upload(ours, self.device).float()[live] - target, target, limits.GAIN_ERROR)

    def compare_bias(self, module: str, live: Tensor | slice, factor: Tensor | float) -> None:
        # A smoothed linear's factors are estimates, so this is coarser than rounding.
        if not (share := self.bias_error(module, live, factor)) <= limits.GAIN_ERROR:
            self.complain(module, f"has a bias that is off by {share:.0%}")


class BlockComparison(Comparer):
    def __init__(
        self, model: StoredModel, source: StoredModel, device: torch.device, index: int, residual_factor: float
    ) -> None:
        super().__init__(model, source, device)
        spec = source.spec
        self._prefix, self._layout = f"{spec.block_name(index)}.", spec.layouts[index]
        self._folds = {fold.smooth_layer: fold for fold in self._layout.folds}
        # By module: the factors on its inputs' weights with the module that they came from, and that on its outputs.
        self._by_input: dict[str, tuple[Tensor, str]] = {}
        self._by_output: dict[str, Tensor | float] = {}
        # The modules found at fault. What they feed cannot be judged.
        self._failed: set[str] = set()
        self._live: dict[str, Tensor | slice] = {}
        for norm in (norm for norm in self._folds if norm in self._layout.norm_offsets):
            self._undo_norm_fold(self._folds[norm])
        self._expect_factors(residual_factor)
        for linear in self._layout.linears.values():
            self._compare_linear(linear)
        for name in self._layout.tensors:
            module = name.removesuffix(".weight")
            if module not in self._folds and not self._follows_a_fault(module):
                factor = self._by_input[module][0] if module in self._by_input else self._by_output.get(module, 1)
                self.compare_tensor(self._prefix + name, factor, self._layout.norm_offsets.get(module, 0))
        if not spec.family:
            self._allow_unknown_folds()

    def _blame(self, name: str, complaint: str) -> None:
        self._failed.add(name)
        self.complain(self._prefix + name, complaint)

    def _follows_a_fault(self, name: str) -> bool:
        return any(name in self._folds[failed].balance_layers for failed in self._failed if failed in self._folds)

    def _pass_on(self, fold: Fold, by_channel: Tensor) -> None:
        by_input = by_channel[upload(fold.origin(), self.device)]
        self._by_input |= dict.fromkeys(fold.balance_layers, (by_input, fold.smooth_layer))

    def _undo_norm_fold(self, fold: Fold) -> None:
        ours, theirs = self.gains(self._prefix + fold.smooth_layer, self._layout.norm_offsets[fold.smooth_layer])
        self._pass_on(fold, torch.where(ours != 0, theirs / ours, 1.0))
        if ((ours == 0) & (theirs.abs() > limits.ROUNDING_ERROR * theirs.abs().mean())).any():
            self._blame(fold.smooth_layer, "has zeros that the source does not")

    def _expect_factors(self, residual_factor: float) -> None:
        """Queries and keys may have traded a power of two, which their product does not show."""
        roles = stream_roles(self.source.spec, self._layout)
        self._by_output = dict.fromkeys(roles.writers, residual_factor)
        self._by_output |= dict.fromkeys(roles.readers, 1 / (residual_factor or 1))
        if residual_factor != 1:
            self._by_output |= {name: residual_factor for name in roles.feeders if self._exponent(name) != 0}
        for pair in score_traders(self.source.spec, self._layout).values():
            exponents = [self._exponent(name) for name in pair]
            if sum(exponents) == 0:
                self._by_output |= {name: exponent.exp2() for name, exponent in zip(pair, exponents, strict=True)}

    def _exponent(self, name: str) -> Tensor:
        """Return the exponent of the power of two that is nearest to the ratio of a module's size to the source's."""
        if name in self._layout.norm_offsets:
            ours, theirs = self.gains(self._prefix + name, self._layout.norm_offsets[name])
        else:
            ours, theirs = (side.dense(self._prefix + name, self.device) for side in (self.model, self.source))
            theirs = theirs * self._by_input[name][0][:, None] if name in self._by_input else theirs
        return (ours.norm() / theirs.norm()).log2().round()

    def _compare_linear(self, linear: LinearShape) -> None:
        name, module = linear.name, self._prefix + linear.name
        if self._follows_a_fault(name):
            return self._failed.add(name)
        weight, stored = self.weights(module)
        outputs, inputs = _unpadded(weight, linear.outputs), self._live_inputs(linear, weight.shape[0])
        if outputs is None or inputs is None:
            return self._blame(name, "has another width, which zero padding does not explain")
        self._live[name], scheme = outputs, self.model.schemes.get(module)
        weight = weight if weight.shape[1] == linear.outputs else outputs_of(weight, outputs)
        by_input, smooth_layer = self._by_input.get(name, (stored.new_ones(1), None))
        factor, fold = self._by_output.get(name, 1), self._folds.get(name)

        def error_with(input_factors: Tensor | float) -> ModuleError:
            pairs = ((ours[inputs], target) for ours, target in paired_slabs(weight, stored, input_factors, factor))
            return module_error(module, pairs, scheme)

        if fold:
            factor = torch.cat([fit(*pair, dim=0) for pair in paired_slabs(weight, stored, by_input[:, None])])
            factor.view(-1, fold.head_size)[:, : fold.skipped] = 1
            # A channel that is lost has a factor of zero, which no weight can make up for.
            self._pass_on(fold, 1 / factor.where(factor.abs() > 1e-9, 1e-9) ** fold.power)
        error = error_with(by_input[:, None])
        if error.complaint and smooth_layer and not fold and not error_with(1).complaint:
            is_norm = smooth_layer in self._layout.norm_offsets
            undone = "has changed, and the linears after it do not" if is_norm else f"is rescaled, and {name} does not"
            return self._blame(smooth_layer, f"{undone} make up for that")
        return self.compare_bias(module, outputs, factor) if self.record(error) else self._failed.add(name)

    def _live_inputs(self, linear: LinearShape, count: int) -> Tensor | slice | None:
        """Padded inputs are those that the padded outputs of a sibling feed."""
        siblings = (name for name in self._live if parent_of(name) == parent_of(linear.name))
        feeding = (self._live[name] for name in siblings if self._layout.linears[name].outputs == linear.inputs)
        return slice(None) if count == linear.inputs else next(feeding, None)

    def _allow_unknown_folds(self) -> None:
        """Without an entry, another tool's folds cannot be undone. They show as several modules off by factors."""
        faults = {str(finding.module).removeprefix(self._prefix): finding for finding in self.findings}
        names = set(filter(self._may_be_folded, faults))
        linears = [name for name in names if name in self._layout.linears]
        if len(names) < 2 or not linears or None in (fits := [self._factors(name) for name in linears]):
            return
        norms = (self.gains(self._prefix + name, at) for name, at in self._layout.norm_offsets.items())
        by_output = [*(fit(ours[None], theirs[None], 0) for ours, theirs in norms), *(pair[1] for pair in fits if pair)]
        by_input = [pair[0] for pair in fits if pair]
        if _all_cancel(by_output, by_input) and _all_cancel(by_input, by_output):
            message = (
                f"In {self._prefix[:-1]}, {', '.join(sorted(names))} differ from the source's by factors, "
                "as after AWQ. They pair up, but for this model type only the KL can show that they cancel."
            )
            self.findings = [finding for name, finding in faults.items() if name not in names]
            self.findings.append(Finding(check="weights", severity="warn", message=message, module=self._prefix[:-1]))

    def _may_be_folded(self, name: str) -> bool:
        """Say whether a fold can change a module: a linear, a norm, or a router whose inputs follow a norm."""
        norms = self._layout.norm_offsets
        if name in self._layout.linears or name in norms or parent_of(name) in norms:
            return True
        if f"{name}.weight" not in self._layout.tensors:
            return False
        ours, theirs = self.tensors(f"{self._prefix}{name}.weight")
        if ours.ndim != 2:
            return False
        return not module_error(name, [(ours.T, (theirs * fit(ours, theirs, 0)).T)], None).complaint

    def _factors(self, name: str) -> tuple[Tensor, Tensor] | None:
        """Return the factors on the source's inputs and outputs that explain a linear, if there are any."""
        module = self._prefix + name
        ours, target = (side.dense(module, self.device) for side in (self.model, self.source))
        factors = [ours.new_ones(size) for size in ours.shape]
        for dim in (1, 0) * 3:
            if not ((step := fit(ours, target, dim)) > 0).all():
                return None
            target, factors[1 - dim] = target * step.unsqueeze(dim), factors[1 - dim] * step
        if module_error(module, paired_slabs(ours, target), self.model.schemes.get(module)).complaint:
            return None
        # The fit leaves open how inputs and outputs share a common factor, so the bias may take it or leave it.
        choices = (factors[1], factors[1] * factors[0].median(), factors[1] / factors[1].median())
        fits_bias = any(self.bias_error(module, slice(None), choice) <= limits.GAIN_ERROR for choice in choices)
        return (factors[0], factors[1]) if fits_bias else None


def _all_cancel(factors: list[Tensor], partners: list[Tensor]) -> bool:
    """Say whether each set of factors is the same on all channels, by itself or times one of `partners`."""

    def is_even(values: Tensor) -> bool:
        return not is_far_from_one(values / values.median()).any()

    return all(
        is_even(one) or any(one.shape == other.shape and is_even(one * other) for other in partners) for one in factors
    )


def _unpadded(weight: Tensor | PackedWeight, width: int) -> Tensor | slice | None:
    """Return the outputs that are the source's: all, the ones that are not zero, or the first ones."""
    if weight.shape[1] == width:
        return slice(None)
    live = live_outputs(weight)
    if len(live) == width:
        return live
    return slice(width) if width < weight.shape[1] and (live < width).all() else None


class WeightComparison(Comparer):
    def __init__(self, model: StoredModel, source: StoredModel, device: torch.device) -> None:
        super().__init__(model, source, device)
        spec, some = model.spec, slice(TOKENS_AT_ONCE)
        self.residual_factor = 1.0
        if can_rescale_stream(spec):
            rows = (side.tensor(f"{spec.embedding}.weight", some) for side in (model, source))
            ours, theirs = (upload(part, device).float() for part in rows)
            self.residual_factor = float(fit(ours, theirs, dim=1).median())
            if spec.embedding in model.schemes and self.residual_factor > 0:
                # Its rounding blurs the fit, and a repair's factor is a power of two.
                self.residual_factor = 2.0 ** round(log2(self.residual_factor))
        self._compare_outer()
        for index, _ in zip(
            *(side.prefetching(device, range(spec.num_layers)) for side in (model, source)), strict=True
        ):
            block = BlockComparison(model, source, device, index, self.residual_factor)
            self.errors += block.errors
            self.findings += block.findings
        self._compare_untouched()

    def table(self) -> list[ModuleEntry]:
        return [cast(ModuleEntry, vars(error)) for error in self.errors]

    @property
    def predicted_error(self) -> float:
        """Return the root mean square over all linears' weights of the relative error that their schemes predict."""
        spec = self.source.spec
        sizes = {name: linear.inputs * linear.outputs for name, linear in spec.linears()}
        outer = (item for item in spec.outer_linears.items() if item[0] in self.model.schemes)
        sizes |= {name: prod(place.shape) for name, (_, place) in outer}
        squares = (
            sizes[error.module] * max(0, error.predicted**2 - limits.ROUNDING_ERROR**2)
            for error in self.errors
            if error.module in self.model.schemes and error.module in sizes
        )
        return sqrt(sum(squares) / sum(sizes.values()))

    def _compare_outer(self) -> None:
        spec = self.model.spec
        tables = [spec.names.saved(f"{path}.weight") for path in spec.skeleton.token_tables]
        folded_norm = spec.final_norm if spec.family else None
        for name in (name for name in spec.outer_tensors if name != f"{folded_norm}.weight"):
            if name in tables:
                ours, theirs = (upload(side.tensor(name), self.device) for side in (self.model, self.source))
                factor = self.residual_factor if parent_of(name) == spec.embedding else 1.0
                if scheme := self.model.schemes.get(parent_of(name)):
                    self.record(module_error(parent_of(name), paired_slabs(ours.T, theirs.T, factor), scheme))
                else:
                    self._compare_tokens(parent_of(name), ours, theirs, 1.0, factor)
                del ours, theirs
            else:
                self.compare_tensor(name)
        for name in spec.outer_linears:
            if name == spec.head:
                self._compare_head(folded_norm)
            else:
                self.record(module_error(name, paired_slabs(*self.weights(name)), self.model.schemes.get(name)))
            self.compare_bias(name, slice(None), 1)

    def _compare_tokens(
        self, module: str, ours: Tensor, theirs: Tensor, our_factor: Tensor | float, their_factor: Tensor | float
    ) -> None:
        """Compare a table by row and by channel, since one of either is lost in the error of the whole."""
        worst, by_channel = [], torch.zeros(2, ours.shape[1], device=ours.device)
        for our_rows, their_rows in zip(ours.split(TOKENS_AT_ONCE), theirs.split(TOKENS_AT_ONCE), strict=True):
            target = their_rows.float() * their_factor
            sizes, error = target.norm(dim=1), our_rows.float() * our_factor - target
            by_channel += torch.stack([error.norm(dim=0), target.norm(dim=0)]).square()
            # Rows of unused tokens can be small enough to vanish in fp16.
            worst.append(error.norm(dim=1) / sizes.clamp(min=0.01 * float(sizes.mean()) + TINY))
        errors, sizes = by_channel.sqrt()
        by_place = {"the row of token": torch.cat(worst), "channel": errors / (sizes + 0.01 * sizes.mean() + TINY)}
        for place, shares in by_place.items():
            value, number = shares.nan_to_num(torch.inf).max(0)
            if not value <= limits.MODULE_ERROR_RATIO * limits.ROUNDING_ERROR:
                return self.complain(module, f"is off by {float(value):.0%} in {place} {int(number)}")
        return None

    def _compare_head(self, norm: str | None) -> None:
        """Compare the head together with the norm before it, with which it may have traded factors."""
        spec, (ours, theirs) = self.model.spec, self.weights(head := self.model.spec.head)
        ones = theirs.new_ones(len(theirs), dtype=torch.float32)
        gains = self.gains(norm, spec.final_norm_offset) if norm else (ones, ones)
        if not isinstance(ours, Tensor):
            scaled = (
                (weight * gains[0][:, None], target) for weight, target in paired_slabs(ours, theirs, gains[1][:, None])
            )
            self.record(module_error(head, scaled, self.model.schemes[head]))
        else:
            is_same = torch.equal(ours, theirs.to(ours.dtype))
            self._compare_tokens(norm if norm and is_same else head, ours.T, theirs.T, *gains)

    def _compare_untouched(self) -> None:
        """Another tool may have quantized or dropped some. Those that both have must be the same, but for rounding."""
        ours = {tensor.path: name for name, tensor in self.model.inventory.untouched.items()}
        modules = {parent_of(path): parent_of(name) for path, name in ours.items()}
        for name, (part, path) in self.source.inventory.untouched.items():
            factor = self.residual_factor if is_projector(self.model.spec, name) else 1
            module, shape = modules.get(parent_of(path)), self.source.tensors.headers[name].shape
            if part == UNUSED or module is None:
                continue
            if leaf_of(name) == "weight" and len(shape) == 2 and self.model.is_packed(module):
                self._compare_packed(module, upload(self.source.tensors.load(name), self.device).T, factor)
            elif path in ours:
                self._compare_plain(
                    parent_of(name), self.model.tensors.load(ours[path]), self.source.tensors.load(name), factor
                )
        if MTP in self.source.inventory.parts and MTP not in self.model.inventory.parts:
            message = "The source's MTP layers are missing, so speculative decoding with them will not work."
            self.findings.append(Finding(check="weights", severity="warn", message=message))

    def _compare_plain(self, module: str, found: Tensor, wanted: Tensor, factor: float) -> None:
        if found.shape != wanted.shape:
            self.complain(module, "has another shape")
        elif factor != 1 or not torch.equal(found, wanted.to(found.dtype)):
            target = wanted.double() * factor
            error = relative_error(found.double() - target, target, limits.ROUNDING_ERROR)
            if not error <= limits.ROUNDING_ERROR:
                self.complain(module, f"is off by {error:.0%}")

    def _compare_packed(self, module: str, wanted: Tensor, factor: float) -> None:
        location = WeightLocation.alone(module, len(wanted), wanted.shape[1], has_bias=False)
        if scheme := self.model.readable_scheme(location):
            self.record(
                module_error(
                    module, paired_slabs(self.model.decoded(location, scheme, self.device), wanted, factor), scheme
                )
            )
        else:
            self.complain(module, "is stored packed, in a shape or form that the config does not explain")
