import pytest
import torch

from quantgate.api import BadInput, RunFailed
from quantgate.calibrate.statistics import InputStatistics
from quantgate.quantize.gptq import solve_gptq, solving_order
from quantgate.quantize.grid import SCALE_FACTORS, exact_in_16_bits, round_to_nearest
from quantgate.quantize.hessian import REFIT_STEP, factorize, refit
from quantgate.quantize.settings import QuantizeSettings

from editing import copy_model, edit_tensors, load_tensors
from helpers import kl, messages, our_logits, quantize, some_tokens, their_logits


def layer(inputs=192, outputs=24):
    torch.manual_seed(0)
    x = torch.randn(1000, inputs) @ (torch.eye(inputs) + 0.15 * torch.randn(inputs, inputs)) * torch.rand(inputs).exp()
    return x, torch.randn(inputs, outputs) * 0.05


@pytest.mark.parametrize("group_size", [32, 64, -1])
@pytest.mark.parametrize(
    "keys", [{}, {"sym": False}, {"desc_act": False}, {"static_groups": False}, {"signed_scales": True}], ids=str
)
def test_gptq_rounds_as_the_papers_update_does_in_float64(keys, group_size):
    x, weight = layer()
    hessian, settings = x.T @ x, QuantizeSettings(group_size=group_size, **keys)
    scheme = settings.main_scheme
    order = solving_order(hessian.diagonal(), scheme) if settings.desc_act else torch.arange(len(weight))
    solution = solve_gptq(
        weight, factorize(hessian, 0.01, order), scheme, settings.signed_scales, SCALE_FACTORS["full"]
    )
    assert (solution.scales < 0).any() == settings.signed_scales
    assert torch.equal(solution.groups, solution.groups.sort().values) != scheme.act_order
    inverse = torch.linalg.inv(hessian.double() + 0.01 * hessian.diagonal().mean() * torch.eye(len(weight)))
    remaining, codes = weight.double(), torch.zeros_like(solution.codes)
    for k in order:
        scale, zero = solution.scales[solution.groups[k]], solution.zeros[solution.groups[k]]
        codes[k] = ((remaining[k] / scale).round() + zero).clamp(0, 15)
        remaining = remaining - torch.outer(inverse[:, k] / inverse[k, k], remaining[k] - (codes[k] - zero) * scale)
        inverse = inverse - torch.outer(inverse[:, k], inverse[k]) / inverse[k, k]
    assert (codes == solution.codes).float().mean() > 0.99
    plain = round_to_nearest(weight, scheme).values(scheme)
    assert (x @ (solution.values(scheme) - weight)).norm() < 0.85 * (x @ (plain - weight)).norm()


@pytest.mark.parametrize("moved_at_once", [1, 1000, 1 << 24])
def test_the_factor_multiplies_out_to_the_reordered_hessian(monkeypatch, moved_at_once):
    monkeypatch.setattr("quantgate.quantize.hessian.MOVED_AT_ONCE", moved_at_once)
    x, _ = layer(inputs=61)
    hessian, order = x.T @ x, torch.randperm(61)
    factor = factorize(hessian, 0.01, order)
    expected = hessian.double()[order][:, order] / factor.unit + 0.01 * torch.eye(61)
    assert torch.equal(factor.root, factor.root.triu())
    torch.testing.assert_close(factor.root.double() @ factor.root.double().T, expected, atol=1e-5, rtol=1e-5)


def test_refit_steps_toward_the_least_squares_weights():
    x, weight = layer()
    target = x @ weight + torch.randn(1000, 24)
    best = torch.linalg.lstsq(x.double(), target.double()).solution.float()
    factor, cross = factorize(x.T @ x, 0.0, torch.randperm(192)), x.T @ (target - x @ weight)
    moved = refit(weight, factor, cross, torch.full((24,), torch.inf))
    assert (moved - weight.lerp(best, REFIT_STEP)).norm() < 0.02 * (best - weight).norm()
    bounded = refit(weight, factor, cross, torch.full((24,), 0.01))
    torch.testing.assert_close((bounded - weight).norm(dim=0), torch.full((24,), 0.01))


def test_a_quiet_module_stays_recognisable_to_the_gate(qwen, tmp_path):
    with edit_tensors(source := copy_model(qwen, tmp_path / "source")) as tensors:
        tensors["model.layers.1.self_attn.o_proj.weight"] /= 256
    result = quantize(source, tmp_path / "run", "validate.enabled=true", "validate.language=false")
    assert result.accepted, result.report.rejections


def test_statistics_match_float64_sums():
    x, _ = layer(inputs=50)
    statistics, weights = InputStatistics("module", 50, x.device), torch.rand(1000, 1)
    for part, part_weights in zip(x.split(300), weights.split(300), strict=True):
        statistics.add(part, token_weights=part_weights)
    torch.testing.assert_close(
        statistics.finish()[0].double(), (x * weights).double().T @ x.double(), rtol=1e-4, atol=1e-2
    )


def test_scales_are_positive_and_exact_in_both_dtypes():
    torch.manual_seed(0)
    wanted = torch.cat([torch.zeros(1), 2 ** (torch.rand(100_000) * 55 - 40)])
    scales = exact_in_16_bits(wanted)
    assert (scales > 0).all() and (scales >= wanted).all()
    assert torch.equal(scales.half().float(), scales) and torch.equal(scales.bfloat16().float(), scales)
    assert (scales[wanted > 1e-5] / wanted[wanted > 1e-5]).max() < 1.01


def test_each_method_beats_rounding_on_held_out_tokens(trained, tmp_path):
    tokens = some_tokens(400)
    source, losses = their_logits(trained, tokens), {}
    for name, overrides in {
        "rtn": ["method=rtn"],
        "awq": ["method=awq", "effort=fast"],
        "gptq": ["effort=fast"],
        "full": [],
        "8 bits": ["bits=8"],
    }.items():
        folder = quantize(trained, tmp_path / name, "calibration.samples=32", *overrides).weights
        losses[name] = kl(source, our_logits(folder, tokens))
    assert max(losses["awq"], losses["gptq"], losses["full"]) < 0.9 * losses["rtn"], losses
    assert losses["8 bits"] < losses["full"] / 50


def test_awq_folding_keeps_the_function(qwen, tmp_path):
    folder, tokens = quantize(qwen, tmp_path, "method=awq", "bits=8", "effort=fast").weights, some_tokens()
    before, after = load_tensors(qwen), load_tensors(folder)
    for name in ("model.layers.0.input_layernorm.weight", "model.layers.0.self_attn.v_proj.bias"):
        assert not torch.equal(before[name], after[name])
        assert (after[name].abs() <= before[name].abs()).all()
    assert kl(their_logits(qwen, tokens), our_logits(folder, tokens)) < 1e-4


def test_a_singular_hessian_gets_more_damping_and_a_finding(qwen, tmp_path):
    with edit_tensors(source := copy_model(qwen, tmp_path / "source")) as tensors:
        tensors["model.layers.0.mlp.up_proj.weight"][5] = 0
    report = quantize(source, tmp_path / "run", "damp=0", "calibration.samples=1", "calibration.length=8").report
    assert report.quantization["raised_damping"]["model.layers.0.mlp.down_proj"] > 0
    assert "could not be factorized at damp=0" in messages(report.warnings)
    assert "Calibration had 8 tokens" in messages(report.warnings)


@pytest.mark.parametrize("method", ["rtn", "gptq", "awq"])
def test_zero_and_tiny_weights_get_usable_scales(qwen, tmp_path, method):
    source = copy_model(qwen, tmp_path / "source")
    with edit_tensors(source) as tensors:
        tensors["model.layers.0.mlp.up_proj.weight"].zero_()
        tensors["model.layers.1.self_attn.o_proj.weight"] *= 1e-9
    folder = quantize(source, tmp_path / "run", f"method={method}").weights
    assert all((tensor > 0).all() for name, tensor in load_tensors(folder).items() if name.endswith("scales"))
    assert kl(their_logits(source, some_tokens()), our_logits(folder, some_tokens())) < 0.05


def test_a_nan_weight_stops_the_run_and_is_named(qwen, tmp_path):
    source = copy_model(qwen, tmp_path / "source")
    with edit_tensors(source) as tensors:
        tensors["model.layers.1.mlp.up_proj.weight"][3, 4] = torch.nan
    with pytest.raises(BadInput, match=r"model\.layers\.1\.mlp\.up_proj\.weight holds NaN"):
        quantize(source, tmp_path / "run")
    assert [path.name for path in (tmp_path / "run").iterdir()] == ["report"]


@pytest.mark.parametrize("data", ["self", __file__])
def test_an_infinite_activation_stops_the_run_and_is_named(qwen, tmp_path, data):
    source = copy_model(qwen, tmp_path / "source")
    with edit_tensors(source) as tensors:
        for name in ("gate_proj", "up_proj"):
            tensors[f"model.layers.1.mlp.{name}.weight"] *= 1e25
    with pytest.raises(RunFailed, match=r"input.* of model\.layers\.1\.mlp\.down_proj"):
        quantize(source, tmp_path / "run", f"calibration.data={data}")


def test_the_same_recipe_gives_the_same_bytes(qwen, tmp_path):
    assert quantize(qwen, tmp_path / "a").report.files == quantize(qwen, tmp_path / "b").report.files


def test_fast_says_which_samples_it_does_without(qwen, tmp_path):
    report = quantize(qwen, tmp_path, "effort=fast", "calibration.samples=40").report
    used = report.quantization["calibration"]
    assert (used["samples"], used["tokens"], used["spared_samples"]) == (24, 6 * 256, 16)
    assert not report.warnings
