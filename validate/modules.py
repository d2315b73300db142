"""Each module's error against what its bits and group size predict.

No one KL limit tells a broken module from coarse rounding, but the weights do. What solvers and
repairs may do without changing the function is undone first: factors folded into a norm or moved
across the inner channels, a rescaled residual stream, and zero padding.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from quantgate.checkpoint.scheme import Scheme
from quantgate.model.families import Branch, Unit
from quantgate.model.stored import StoredModel
from quantgate.validate import limits
from quantgate.validate.report import Finding

TINY = 1e-30
TOKENS_AT_ONCE = 8192
# As many inputs as share a word of 4-bit codes.
INPUT_RUN = 8


@dataclass(frozen=True)
class ModuleError:
    module: str
    # These two are relative to the size of the source's weight.
    error: float
    predicted: float
    worst_channel: float  # The error of the worst output or run of inputs, over what is predicted for it.
    worst_empty_channel: float  # The same, among those that are all zero.
    gain: float
    offset: float  # The mean error, in quantization steps.

    @property
    def complaint(self) -> str | None:
        if not self.error <= limits.MODULE_ERROR_RATIO * self.predicted:
            return f"is off by {self.error:.0%}, where rounding explains {self.predicted:.1%}"
        if not abs(self.gain - 1) <= max(limits.GAIN_ERROR, self.predicted):
            return f"is {self.gain:.2f} times the size of the source's"
        if not abs(self.offset) <= limits.ZERO_POINT_BIAS:
            return f"is shifted by {self.offset:+.2f} steps, as wrong zero points would shift it"
        if not self.worst_channel <= limits.CHANNEL_ERROR_RATIO:
            return f"has a channel with {self.worst_channel:.0f} times the error that rounding explains"
        if not self.worst_empty_channel <= limits.LOST_CHANNEL_RATIO:
            return "has a channel that is all zero"
        return None


def _fit(values: Tensor, basis: Tensor, dim: int | None = None) -> Tensor:
    """The least-squares factor from `basis` to `values`, or 1 where the basis is zero."""
    power = basis.square().sum(dim)
    return torch.where(power > 0, (values * basis).sum(dim) / power.clamp(min=TINY), 1.0)


def _runs(values: Tensor) -> Tensor:
    return torch.nn.functional.avg_pool1d(values[None], INPUT_RUN, ceil_mode=True)[0]


def measure(module: str, weight: Tensor, target: Tensor, scheme: Scheme | None) -> ModuleError:
    """Both are [inputs, outputs]. Rounding to steps of size s leaves a variance of s² / 12."""
    error = weight - target
    variance = (limits.ROUNDING_ERROR * target).square()
    offset = 0.0
    if scheme is not None:
        length = scheme.group_length(len(target))
        groups = torch.nn.functional.pad(target, (0, 0, 0, -len(target) % length)).unflatten(0, (-1, length))
        span = 2 * groups.abs().amax(1) if scheme.sym else groups.amax(1).clamp(min=0) - groups.amin(1).clamp(max=0)
        steps = (span / scheme.top_code).repeat_interleave(length, 0)[: len(target)]
        variance += steps.square() / 12
        offset = float(error.sum() / steps.sum().clamp(min=TINY))
    squared, power = error.square(), target.square().mean().clamp(min=TINY)
    # A solver loads single inputs with the error of others, and may zero one that calibration never saw.
    # So inputs count in runs, and a lone zeroed one not at all. Each channel gets the average as a margin.
    alive = weight.any(1)
    empty_runs = _runs(alive.float()) == 0
    by_input = squared.mean(1) * (alive | empty_runs.repeat_interleave(INPUT_RUN)[: len(alive)])
    expected = torch.cat([variance.mean(0), _runs(variance.mean(1))]) + variance.mean()
    channels = (torch.cat([squared.mean(0), _runs(by_input)]) / expected.clamp(min=TINY)).sqrt()
    return ModuleError(
        module=module,
        error=float((squared.mean() / power).sqrt()),
        predicted=float((variance.mean() / power).sqrt()),
        worst_channel=float(channels.max()),
        worst_empty_channel=float((channels * torch.cat([~weight.any(0), empty_runs])).max()),
        gain=float(_fit(weight, target)),
        offset=offset,
    )


class WeightComparison:
    def __init__(self, model: StoredModel, source: StoredModel, device: torch.device) -> None:
        self.model, self.source, self.device = model, source, device
        self.errors: list[ModuleError] = []
        self.findings: list[Finding] = []
        family = model.architecture.family
        ours, theirs = (own.tensors.load(f"{family.embedding}.weight") for own in (model, source))
        some = slice(TOKENS_AT_ONCE)
        self.residual_factor = float(_fit(ours[some].float(), theirs[some].float(), 1).median())
        self._compare_tokens(family.embedding, ours, theirs, 1.0, self.residual_factor)
        del ours, theirs
        self._compare_head()
        for prefix, branch in model.architecture.all_branches():
            self._compare_branch(prefix, branch)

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
        return model.tensors.load(name).to(self.device, torch.float32)

    def _gains(self, norm: str) -> tuple[Tensor, Tensor]:
        return self.model.gain(norm, self.device), self.source.gain(norm, self.device)

    def _weights(self, module: str) -> tuple[Tensor, Tensor]:
        return self.model.dense(module, self.device), self.source.dense(module, self.device)

    def _compare_tokens(
        self, module: str, ours: Tensor, theirs: Tensor, our_factor: Tensor | float, their_factor: Tensor | float
    ) -> None:
        """Row by row, since one token's row is lost in the error of the whole table."""
        worst = []
        for own, other in zip(ours.split(TOKENS_AT_ONCE), theirs.split(TOKENS_AT_ONCE), strict=True):
            target = other.to(self.device, torch.float32) * their_factor
            sizes = target.norm(dim=1)
            error = (own.to(self.device, torch.float32) * our_factor - target).norm(dim=1)
            # Rows of unused tokens can be small enough to vanish in fp16.
            worst.append(error / sizes.clamp(min=0.01 * float(sizes.mean()) + TINY))
        value, token = torch.cat(worst).nan_to_num(torch.inf).max(0)
        if not value <= limits.MODULE_ERROR_RATIO * limits.ROUNDING_ERROR:
            self._complain(module, f"is off by {float(value):.0%} in the row of token {int(token)}")

    def _compare_head(self) -> None:
        family = self.model.architecture.family
        norms = self._gains(family.final_norm)
        ours, theirs = self.model.weight(family.head), self.source.weight(family.head)
        assert isinstance(theirs, Tensor)
        if not isinstance(ours, Tensor):
            weight = self.model.dense(family.head, self.device) * norms[0][:, None]
            target = theirs.to(self.device) * norms[1][:, None]
            self._record(measure(family.head, weight, target, self.model.schemes[family.head]))
        else:
            same_head = torch.equal(ours, theirs.to(ours.dtype))
            self._compare_tokens(family.final_norm if same_head else family.head, ours.T, theirs.T, *norms)

    def _compare_branch(self, prefix: str, branch: Branch) -> None:
        ours, theirs = self._gains(norm_name := f"{prefix}.{branch.norm}")
        folded = torch.where(ours != 0, theirs / ours, 1.0)[:, None]
        if ((ours == 0) & (theirs.abs() > limits.ROUNDING_ERROR * theirs.abs().mean())).any():
            return self._complain(norm_name, "has zeros that the source does not")
        factors = self._traded_factors(prefix, branch, folded)
        factors |= {branch.post_norm: torch.tensor(self.residual_factor)} if branch.post_norm else {}
        for name in branch.norms[1:]:
            ours, theirs = self._gains(f"{prefix}.{name}")
            self._record(measure(f"{prefix}.{name}", ours[None], theirs[None] * factors.get(name, 1), None))
        for name in branch.routers:
            ours, theirs = self._weights(f"{prefix}.{name}")
            self._record(measure(f"{prefix}.{name}", ours, theirs * folded, None))
        for unit in branch.units:
            self._compare_unit(prefix, branch, unit, folded, factors)
        return None

    def _compare_unit(self, prefix: str, branch: Branch, unit: Unit, folded: Tensor, traded: dict[str, Tensor]) -> None:
        channels = {}
        for name in unit.readers:
            weight, stored = self._weights(module := f"{prefix}.{name}")
            if (live := _unpadded(weight, stored.shape[1])) is None:
                return self._complain(module, "has another width, which zero padding does not explain")
            channels[name], weight, scheme = live, weight[:, live], self.model.schemes.get(module)
            factor = _fit(weight, stored * folded, 0) if name == unit.carrier else traded.get(name, weight.new_ones(1))
            error = measure(module, weight, stored * folded * factor, scheme)
            if name == unit.carrier:
                carried = factor
            elif error.complaint and not measure(module, weight, stored, scheme).complaint:
                complaint = "has changed, and the linears after it do not make up for that"
                return self._complain(f"{prefix}.{branch.norm}", complaint)
            if self._record(error):
                self._compare_bias(module, live, factor)
            elif name == unit.carrier:
                return None
        del weight, stored
        return self._compare_writer(prefix, branch, unit, channels[unit.readers[0]], carried)

    def _traded_factors(self, prefix: str, branch: Branch, folded: Tensor) -> dict[str, Tensor]:
        """Queries and keys may have traded a power of two, which their product does not show.

        Where they have norms, those do the trading, and the linears before them shrink with the residual stream.
        """
        if branch.kind != "attention":
            return {}

        def exponent(ours: Tensor, theirs: Tensor, factor: Tensor | float = 1) -> Tensor:
            return (ours.norm() / (theirs * factor).norm()).log2().round()

        linears = {name: exponent(*self._weights(f"{prefix}.{name}"), folded) for name in branch.readers[:2]}
        traders = {name: exponent(*self._gains(f"{prefix}.{name}")) for name in branch.head_norms} or linears
        factors = {name: own.exp2() for name, own in traders.items()} if sum(traders.values()) == 0 else {}
        if branch.head_norms:
            factors |= {name: torch.tensor(self.residual_factor) for name, own in linears.items() if own != 0}
        return factors

    def _compare_writer(self, prefix: str, branch: Branch, unit: Unit, live: Tensor, carried: Tensor) -> None:
        module, source = f"{prefix}.{unit.writer}", self.source.architecture
        weight, scheme = self.model.dense(module, self.device)[live], self.model.schemes.get(module)
        target = self.source.dense(module, self.device) * self.residual_factor
        if branch.kind == "attention":
            by_head = carried.view(source.kv_heads, 1, source.head_dim)
            carried = by_head.expand(-1, source.heads // source.kv_heads, -1).flatten()
        # A channel that the carrier has lost has a factor of zero, which no weight can make up for.
        error = measure(module, weight, target / carried.where(carried.abs() > 1e-9, 1e-9)[:, None], scheme)
        if error.complaint and not measure(module, weight, target, scheme).complaint:
            self._complain(f"{prefix}.{unit.carrier}", f"is rescaled, and {unit.writer} does not make up for that")
        elif self._record(error):
            self._compare_bias(module, slice(None), self.residual_factor)

    def _compare_bias(self, module: str, live: Tensor | slice, factor: Tensor | float) -> None:
        if f"{module}.bias" in self.source.specs:
            bias, target = (self._vector(own, f"{module}.bias") for own in (self.model, self.source))
            error, size = (bias[live] - target * factor).norm(), (target * factor).norm()
            # The carrier's factors are estimates, so this is coarser than rounding.
            if not error <= limits.GAIN_ERROR * size:
                self._complain(module, f"has a bias that is off by {float(error / size.clamp(min=TINY)):.0%}")


def _unpadded(weight: Tensor, width: int) -> Tensor | None:
    """The outputs that are the source's: all, the ones that are not zero, or the first ones."""
    live = weight.any(0).nonzero()[:, 0]
    if len(live) == width:
        return live
    if width <= weight.shape[1] and (live < width).all():
        return torch.arange(width, device=weight.device)
    return None
