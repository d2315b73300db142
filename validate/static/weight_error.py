"""Holds a weight's error against what its bits and group size predict, a slab of outputs at a time."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from quantgate.checkpoint.numbers import TINY
from quantgate.checkpoint.packed import PackedWeight
from quantgate.checkpoint.scheme import Scheme
from quantgate.model.run.block import outputs_of
from quantgate.validate import limits

# Added to every square, so that weights far below it count as the zeros that they are in effect.
DEAD_POWER = limits.DEAD_WEIGHT**2
# A CPU is fastest on what stays in its cache, and a GPU on few launches.
WEIGHTS_AT_ONCE = {"cpu": 1 << 21, "cuda": 1 << 25}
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
    # Of the channels whose size is far from the source's, how far the worst one's is, over its rounding.
    worst_gain: float
    worst_weight: float  # The largest error of one weight, over the largest weights of its output and of the usual one.
    gain: float
    gain_limit: float  # How far that may be from 1.
    offset: float  # The mean error, in quantization steps.

    @property
    def complaint(self) -> str | None:
        if not self.error <= limits.MODULE_ERROR_RATIO * self.predicted:
            return f"is off by {self.error:.0%}, where rounding explains {self.predicted:.1%}"
        if not abs(self.gain - 1) <= self.gain_limit:
            return f"is {self.gain:.2f} times the size of the source's"
        if not abs(self.offset) <= limits.ZERO_POINT_BIAS:
            return f"is shifted by {self.offset:+.2f} steps, as wrong zero points would shift it"
        if not self.worst_channel <= limits.CHANNEL_ERROR_RATIO:
            return f"has a channel with {self.worst_channel:.0f} times the error that rounding explains"
        if not self.worst_empty_channel <= limits.LOST_CHANNEL_RATIO:
            return "has a channel that is all zero"
        if not self.worst_gain <= limits.CHANNEL_GAIN_RATIO:
            return "has a channel of another size than the source's"
        if not self.worst_weight <= limits.WEIGHT_ERROR:
            return f"has a weight that is off by {2 * self.worst_weight:.0f} times the largest around it"
        return None


def _parts(weight: Tensor | PackedWeight) -> list[slice]:
    step = max(1, WEIGHTS_AT_ONCE[weight.device.type] // weight.shape[0])
    return [slice(start, start + step) for start in range(0, weight.shape[1], step)]


def _slab(weight: Tensor | PackedWeight, part: slice) -> Tensor:
    slab = outputs_of(weight, part)
    return slab.dequantize() if isinstance(slab, PackedWeight) else slab.float().contiguous()


def paired_slabs(
    weight: Tensor | PackedWeight, target: Tensor, by_input: Tensor | float = 1, by_output: Tensor | float = 1
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the same outputs of both, as fp32. The factors, [inputs, 1] and [outputs], scale `target`."""
    by_output = torch.as_tensor(by_output, device=target.device).expand(target.shape[1])
    for part in _parts(target):
        yield _slab(weight, part), _slab(target, part) * by_input * by_output[part]


def live_outputs(weight: Tensor | PackedWeight) -> Tensor:
    """Return the outputs that are not all zero."""
    return torch.cat([_slab(weight, part).any(0) for part in _parts(weight)]).nonzero()[:, 0]


def _steps(target: Tensor, scheme: Scheme) -> Tensor:
    length = scheme.group_length(len(target))
    groups = torch.nn.functional.pad(target, (0, 0, 0, -len(target) % length)).unflatten(0, (-1, length))
    return scheme.numbers.expected_steps(groups).flatten(0, 1)[: len(target)]


def _sums(weight: Tensor, target: Tensor, scheme: Scheme | None) -> tuple[Tensor, Tensor, Tensor]:
    """Return totals, then sums by input and by output.

    Those are of the squared error, its expectation, the weight's size, the target's square and their product. By
    output, the largest squares of the error and of the target follow.
    """
    error, power, overlap = weight - target, target.square() + DEAD_POWER, weight * target + DEAD_POWER
    steps = target.new_zeros(()) if scheme is None else _steps(target, scheme).clamp(min=limits.DEAD_WEIGHT / 100)
    # Rounding to steps of size s leaves a variance of s² / 12.
    terms = error.square(), limits.ROUNDING_ERROR**2 * power + steps.square() / 12, weight.abs(), power, overlap
    by_output = torch.stack([*(term.sum(0) for term in terms), terms[0].amax(0), power.amax(0)])
    totals = torch.stack([error.sum(), steps.sum(), *by_output[3:5].sum(1)])
    return totals, torch.stack([term.sum(1) for term in terms]), by_output


def is_far_from_one(factors: Tensor) -> Tensor:
    return ~((factors > 1 / limits.CHANNEL_GAIN) & (factors < limits.CHANNEL_GAIN))


def _gain_errors(sums: Tensor) -> Tensor:
    """A solver's error has no direction, so one along the source's own weights shows at a far smaller size."""
    error, variance, _, power, overlap = sums[:5]
    gains = overlap / power.clamp(min=TINY)
    along = (gains - 1).square() * power
    is_resized = is_far_from_one(gains) & (along >= limits.CHANNEL_GAIN_SHARE * error)
    return is_resized * (along / (variance + variance.mean()).clamp(min=TINY)).sqrt()


def _runs(values: Tensor) -> Tensor:
    return torch.nn.functional.avg_pool1d(values[None], INPUT_RUN, ceil_mode=True)[0]


def module_error(module: str, pairs: Iterable[tuple[Tensor, Tensor]], scheme: Scheme | None) -> ModuleError:
    """Measure a module's error, from the `paired_slabs` of its weight and of what that should be."""
    sums = (_sums(weight, target, scheme) for weight, target in pairs)
    totals, by_input, first = next(sums)
    columns = [first]
    for slab_totals, slab_by_input, slab_by_output in sums:
        totals += slab_totals
        by_input += slab_by_input
        columns.append(slab_by_output)
    by_output = torch.cat(columns, dim=1)
    inputs, outputs = by_input.shape[1], by_output.shape[1]
    shift, steps, power, overlap = totals / (inputs * outputs)
    input_error, input_variance = by_input[:2] / outputs
    output_error, output_variance = by_output[:2] / inputs
    # A solver loads single inputs with the error of others, and may zero one that calibration never saw.
    # So inputs count in runs, and a lone zeroed one not at all. Each channel gets the average as a margin.
    alive = by_input[2] != 0
    empty_runs = _runs(alive.float()) == 0
    counted = input_error * (alive | empty_runs.repeat_interleave(INPUT_RUN)[:inputs])
    expected = torch.cat([output_variance, _runs(input_variance)]) + output_variance.mean()
    channels = (torch.cat([output_error, _runs(counted)]) / expected.clamp(min=TINY)).sqrt()
    largest_error, largest = by_output[5:].sqrt()
    predicted = float((output_variance.mean() / power.clamp(min=TINY)).sqrt())
    clipping = limits.FEW_BITS_GAIN_PER_ERROR if scheme and scheme.bits < 4 else 1
    return ModuleError(
        module=module,
        error=float((output_error.mean() / power.clamp(min=TINY)).sqrt()),
        predicted=predicted,
        worst_channel=float(channels.max()),
        worst_empty_channel=float((channels * torch.cat([by_output[2] == 0, empty_runs])).max()),
        worst_gain=float(torch.cat([_gain_errors(by_output), _gain_errors(by_input) * alive]).max()),
        worst_weight=float((largest_error / (largest + largest.mean()).clamp(min=TINY)).max()),
        gain=float(overlap / power.clamp(min=TINY)),
        gain_limit=max(limits.GAIN_ERROR, clipping * predicted),
        offset=0.0 if scheme is None else float(shift / steps.clamp(min=TINY)),
    )
