"""Each module's weights against the source model's.

No one KL limit tells a broken module from coarse rounding, but the weights do. What solvers and
repairs may do without changing the function is undone first: factors folded into a norm or moved
across the inner channels, a rescaled residual stream, and zero padding.
"""

from typing import Any

import torch
from torch import Tensor

from quantgate.checkpoint.packed import PackedWeight
from quantgate.core.transfers import upload
from quantgate.model.block import outputs_of
from quantgate.model.families import ProjectionGroup, Sublayer
from quantgate.model.stored import StoredModel
from quantgate.report.schema import Finding
from quantgate.validate import limits
from quantgate.validate.static.weight_error import TINY, ModuleError, live_outputs, measure, slabs

TOKENS_AT_ONCE = 8192


def _fit(values: Tensor, basis: Tensor, dim: int) -> Tensor:
    """The least-squares factor from `basis` to `values`, or 1 where the basis is zero."""
    power = basis.square().sum(dim)
    return torch.where(power > 0, (values * basis).sum(dim) / power.clamp(min=TINY), 1.0)


class WeightComparison:
    def __init__(self, model: StoredModel, source: StoredModel, device: torch.device) -> None:
        self.model, self.source, self.device = model, source, device
        self.errors: list[ModuleError] = []
        self.findings: list[Finding] = []
        family = model.architecture.family
        ours, theirs = (upload(own.tensors.load(f"{family.embedding}.weight"), device) for own in (model, source))
        some = slice(TOKENS_AT_ONCE)
        self.residual_factor = float(_fit(ours[some].float(), theirs[some].float(), 1).median())
        self._compare_tokens(family.embedding, ours, theirs, 1.0, self.residual_factor)
        del ours, theirs
        self._compare_head()
        for index, _ in zip(model.prefetching(device), source.prefetching(device), strict=True):
            for branch in model.architecture.branches(index):
                self._compare_branch(model.architecture.block_name(index), branch)

    def table(self) -> list[dict[str, Any]]:
        return [vars(error) for error in self.errors]

    def _complain(self, module: str, complaint: str) -> None:
        self.findings.append(
            Finding(
                check="weights",
                message=f"{module} does not match the source model: it {complaint}.",
                advice="Make sure that validate.source is the model it was made from; if so, quantize again.",
                module=module,
            )
        )

    def _record(self, error: ModuleError) -> bool:
        self.errors.append(error)
        if error.complaint:
            self._complain(error.module, error.complaint)
        return error.complaint is None

    def _vector(self, model: StoredModel, name: str) -> Tensor:
        return upload(model.tensors.load(name), self.device).float()

    def _gains(self, norm: str) -> tuple[Tensor, Tensor]:
        return self.model.gain(norm, self.device), self.source.gain(norm, self.device)

    def _weights(self, module: str) -> tuple[Tensor | PackedWeight, Tensor]:
        theirs = self.source.weight(module, self.device)
        assert isinstance(theirs, Tensor)
        return self.model.weight(module, self.device), theirs

    def _compare_tokens(
        self, module: str, ours: Tensor, theirs: Tensor, our_factor: Tensor | float, their_factor: Tensor | float
    ) -> None:
        """Row by row, since one token's row is lost in the error of the whole table."""
        worst = []
        for own, other in zip(ours.split(TOKENS_AT_ONCE), theirs.split(TOKENS_AT_ONCE), strict=True):
            target = other.float() * their_factor
            sizes = target.norm(dim=1)
            error = (own.float() * our_factor - target).norm(dim=1)
            # Rows of unused tokens can be small enough to vanish in fp16.
            worst.append(error / sizes.clamp(min=0.01 * float(sizes.mean()) + TINY))
        value, token = torch.cat(worst).nan_to_num(torch.inf).max(0)
        if not value <= limits.MODULE_ERROR_RATIO * limits.ROUNDING_ERROR:
            self._complain(module, f"is off by {float(value):.0%} in the row of token {int(token)}")

    def _compare_head(self) -> None:
        family = self.model.architecture.family
        norms = self._gains(family.final_norm)
        ours, theirs = self._weights(family.head)
        if not isinstance(ours, Tensor):
            pairs = slabs(ours, theirs, norms[1][:, None])
            scaled = ((weight * norms[0][:, None], target) for weight, target in pairs)
            self._record(measure(family.head, scaled, self.model.schemes[family.head]))
        else:
            same_head = torch.equal(ours, theirs.to(ours.dtype))
            self._compare_tokens(family.final_norm if same_head else family.head, ours.T, theirs.T, *norms)

    def _compare_branch(self, prefix: str, branch: Sublayer) -> None:
        ours, theirs = self._gains(norm_name := f"{prefix}.{branch.norm}")
        folded = torch.where(ours != 0, theirs / ours, 1.0)[:, None]
        if ((ours == 0) & (theirs.abs() > limits.ROUNDING_ERROR * theirs.abs().mean())).any():
            return self._complain(norm_name, "has zeros that the source does not")
        factors = self._traded_factors(prefix, branch, folded)
        factors |= {branch.post_norm: torch.tensor(self.residual_factor)} if branch.post_norm else {}
        for name in branch.norms[1:]:
            ours, theirs = self._gains(f"{prefix}.{name}")
            self._record(measure(f"{prefix}.{name}", [(ours[None], theirs[None] * factors.get(name, 1))], None))
        for name in branch.routers:
            self._record(measure(f"{prefix}.{name}", slabs(*self._weights(f"{prefix}.{name}"), folded), None))
        for unit in branch.units:
            self._compare_unit(prefix, branch, unit, folded, factors)
        return None

    def _compare_unit(
        self, prefix: str, branch: Sublayer, unit: ProjectionGroup, folded: Tensor, traded: dict[str, Tensor]
    ) -> None:
        channels = {}
        for name in unit.in_projs:
            weight, stored = self._weights(module := f"{prefix}.{name}")
            if (live := _unpadded(weight, stored.shape[1])) is None:
                return self._complain(module, "has another width, which zero padding does not explain")
            channels[name], weight, scheme = live, outputs_of(weight, live), self.model.schemes.get(module)
            factor = traded.get(name, folded.new_ones(1))
            if name == unit.smooth_layer:
                carried = factor = torch.cat([_fit(*pair, 0) for pair in slabs(weight, stored, folded)])
            error = measure(module, slabs(weight, stored, folded, factor), scheme)
            in_doubt = error.complaint and name != unit.smooth_layer
            if in_doubt and not measure(module, slabs(weight, stored), scheme).complaint:
                complaint = "has changed, and the linears after it do not make up for that"
                return self._complain(f"{prefix}.{branch.norm}", complaint)
            if self._record(error):
                self._compare_bias(module, live, factor)
            elif name == unit.smooth_layer:
                return None
        del weight, stored
        return self._compare_writer(prefix, branch, unit, channels[unit.in_projs[0]], carried)

    def _traded_factors(self, prefix: str, branch: Sublayer, folded: Tensor) -> dict[str, Tensor]:
        """Queries and keys may have traded a power of two, which their product does not show.

        Where they have norms, those do the trading, and the linears before them shrink with the residual stream.
        """
        if branch.kind != "attention":
            return {}

        def exponent(ours: Tensor, theirs: Tensor, factor: Tensor | float = 1) -> Tensor:
            return (ours.norm() / (theirs * factor).norm()).log2().round()

        def dense(name: str) -> tuple[Tensor, Tensor]:
            return self.model.dense(f"{prefix}.{name}", self.device), self.source.dense(f"{prefix}.{name}", self.device)

        linears = {name: exponent(*dense(name), folded) for name in branch.in_projs[:2]}
        traders = {name: exponent(*self._gains(f"{prefix}.{name}")) for name in branch.head_norms} or linears
        factors = {name: own.exp2() for name, own in traders.items()} if sum(traders.values()) == 0 else {}
        if branch.head_norms:
            factors |= {name: torch.tensor(self.residual_factor) for name, own in linears.items() if own != 0}
        return factors

    def _compare_writer(
        self, prefix: str, branch: Sublayer, unit: ProjectionGroup, live: Tensor | slice, carried: Tensor
    ) -> None:
        module, source = f"{prefix}.{unit.out_proj}", self.source.architecture
        weights = self._weights(module)

        def error_with(by_input: Tensor | float) -> ModuleError:
            pairs = ((weight[live], target) for weight, target in slabs(*weights, by_input, self.residual_factor))
            return measure(module, pairs, self.model.schemes.get(module))

        if branch.kind == "attention":
            by_head = carried.view(source.kv_heads, 1, source.head_dim)
            carried = by_head.expand(-1, source.heads // source.kv_heads, -1).flatten()
        # A channel that the carrier has lost has a factor of zero, which no weight can make up for.
        error = error_with(1 / carried.where(carried.abs() > 1e-9, 1e-9)[:, None])
        if error.complaint and not error_with(1).complaint:
            self._complain(
                f"{prefix}.{unit.smooth_layer}", f"is rescaled, and {unit.out_proj} does not make up for that"
            )
        elif self._record(error):
            self._compare_bias(module, slice(None), self.residual_factor)

    def _compare_bias(self, module: str, live: Tensor | slice, factor: Tensor | float) -> None:
        if f"{module}.bias" in self.source.specs:
            bias, target = (self._vector(own, f"{module}.bias") for own in (self.model, self.source))
            error, size = (bias[live] - target * factor).norm(), (target * factor).norm()
            # The carrier's factors are estimates, so this is coarser than rounding.
            if not error <= limits.GAIN_ERROR * size:
                self._complain(module, f"has a bias that is off by {float(error / size.clamp(min=TINY)):.0%}")


def _unpadded(weight: Tensor | PackedWeight, width: int) -> Tensor | slice | None:
    """The outputs that are the source's: all, the ones that are not zero, or the first ones."""
    if weight.shape[1] == width:
        return slice(None)
    live = live_outputs(weight)
    if len(live) == width:
        return live
    return slice(width) if width < weight.shape[1] and (live < width).all() else None
