import pytest
import torch

from quantgate.checkpoint.packed import PackedWeight, consecutive_groups
from quantgate.checkpoint.scheme import Scheme
from quantgate.quantize.settings import QuantizeSettings
from quantgate.validate import limits
from quantgate.validate.static import weight_error
from quantgate.validate.static.weight_error import live_outputs, module_error, paired_slabs

SCHEME = QuantizeSettings(group_size=32).main_scheme
INPUTS, OUTPUTS = 96, 50


@pytest.fixture(autouse=True, params=[1, 7, OUTPUTS])
def outputs_at_once(request, monkeypatch):
    monkeypatch.setitem(weight_error.WEIGHTS_AT_ONCE, "cpu", request.param * INPUTS)


def rounded():
    """A weight, the scales of its groups, and its codes around a zero point of 8."""
    target = torch.randn(INPUTS, OUTPUTS, generator=torch.Generator().manual_seed(0))
    scales = 2 * target.unflatten(0, (-1, 32)).abs().amax(1) / 15
    return target, scales, ((target / scales.repeat_interleave(32, 0)).round() + 8).clamp(0, 15).byte()


def packed(scales, codes):
    return PackedWeight.from_codes(codes, scales, torch.full_like(scales, 8), consecutive_groups(INPUTS, 32, "cpu"), 4)


def test_the_figures_are_those_of_the_whole_weight_in_float64():
    target, scales, codes = rounded()
    by_input, by_output = torch.linspace(1, 2, INPUTS)[:, None], torch.linspace(3, 1, OUTPUTS)
    pairs = paired_slabs(packed(scales, codes), target / by_input / by_output, by_input, by_output)
    found = module_error("module", pairs, SCHEME)
    steps, target = scales.double().repeat_interleave(32, 0), target.double()
    weight = (codes.double() - 8) * steps
    variance = steps.square() / 12 + (limits.ROUNDING_ERROR * target).square()
    assert found.error == pytest.approx(float((weight - target).norm() / target.norm()), rel=1e-4)
    assert found.predicted == pytest.approx(float(variance.sum().sqrt() / target.norm()), rel=1e-4)
    assert found.gain == pytest.approx(float((weight * target).sum() / target.square().sum()), rel=1e-4)
    assert found.offset == pytest.approx(float((weight - target).sum() / steps.sum()), abs=1e-5)
    assert found.complaint is None


@pytest.mark.parametrize("lost", [(slice(None), 0), (slice(None), OUTPUTS - 1), (slice(-8, None), slice(None))])
def test_a_lost_channel_shows_in_any_slab(lost):
    target, scales, codes = rounded()
    codes[lost] = 8
    weight = packed(scales, codes)
    assert module_error("module", paired_slabs(weight, target), SCHEME).worst_empty_channel > limits.LOST_CHANNEL_RATIO
    assert live_outputs(weight).tolist() == [output for output in range(OUTPUTS) if output != lost[1]]


def test_a_coarse_4_bit_module_is_still_rejected_a_quarter_too_large():
    scheme = Scheme(format="compressed-tensors", bits=4, group_size=-1, sym=True)
    target = torch.randn(512, 64, generator=torch.Generator().manual_seed(0))
    target[0] = 5.5
    assert 0.19 < (error := module_error("x", [(1.25 * target, target)], scheme)).predicted < 0.24
    assert "1.25 times the size" in error.complaint
