import pytest
import torch

from quantgate.api import BadInput, RunFailed
from quantgate.calibrate.statistics import InputStatistics
from quantgate.checkpoint.numbers import SCALE_FACTORS, exact_in_16_bits
from quantgate.quantize.gptq import GroupRounder, solve_gptq, solving_order
from quantgate.quantize.grid import round_to_nearest
from quantgate.quantize.hessian import BATCH_VALUES, REFIT_STEP, factorize, refit
from quantgate.quantize.settings import QuantizeSettings

from testing.editing import copy_model, edit_tensors, load_tensors
from testing.helpers import kl, messages, our_logits, quantize, some_tokens, their_logits
from testing.tiny_types import FAMILY_SIZES, save_random_model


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
    # It is the second member of a stack, after one with other inputs, weights and order.
    hessians, weights = torch.stack([3 * hessian.flip(0, 1), hessian]), torch.stack([weight.flip(1) / 2, weight])
    orders = torch.arange(len(weight)).expand(2, -1)
    orders = solving_order(hessians.diagonal(dim1=1, dim2=2), scheme) if settings.desc_act else orders
    factor, order = factorize(hessians, 0.01, orders, [1, 0], "ab"), orders[1]
    solution = solve_gptq(
        weights, factor, GroupRounder(scheme, settings.signed_scales, SCALE_FACTORS, weights.device)
    ).members()[1]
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
    plain = scheme.numbers.values(round_to_nearest(weight, scheme))
    assert (x @ (scheme.numbers.values(solution) - weight)).norm() < 0.85 * (x @ (plain - weight)).norm()


@pytest.mark.parametrize("moved_at_once", [1, 1000, 1 << 24])
def test_the_factor_multiplies_out_to_the_reordered_hessian(monkeypatch, moved_at_once):
    monkeypatch.setattr("quantgate.quantize.hessian.MOVED_AT_ONCE", moved_at_once)
    x, _ = layer(inputs=61)
    hessians, orders = torch.stack([x.T @ x, x[:9].T @ x[:9]]), torch.rand(2, 61).argsort()
    factor = factorize(hessians, 0, orders, [0, 0], "ab")
    # Only the singular one is damped.
    assert factor.damps == [0, 1e-3] and torch.equal(factor.root, factor.root.triu())
    for hessian, order, root, damp in zip(hessians.double(), orders, factor.root.double(), factor.damps, strict=True):
        expected = hessian[order][:, order] / hessian.diagonal().mean() + damp * torch.eye(61)
        torch.testing.assert_close(root @ root.T, expected, atol=1e-5, rtol=1e-5)


def test_a_hessian_that_no_damping_helps_is_named():
    hessians = torch.stack([torch.eye(2), torch.tensor([[1.0, 99], [99, 1]])])
    with pytest.raises(RunFailed, match=r"^second: its Hessian cannot be factorized"):
        factorize(hessians, 0.01, torch.arange(2).expand(2, -1), [0, 0], ["first", "second"])


def test_refit_steps_toward_the_least_squares_weights():
    x, weight = layer()
    target = x @ weight + torch.randn(1000, 24)
    best = torch.linalg.lstsq(x.double(), target.double()).solution.float()
    factor = factorize((x.T @ x)[None], 0.0, torch.randperm(192)[None], [0], "a")
    cross = (x.T @ (target - x @ weight))[None]
    (moved,) = refit(weight[None], factor, cross, torch.full((24,), torch.inf))
    assert (moved - weight.lerp(best, REFIT_STEP)).norm() < 0.02 * (best - weight).norm()
    (bounded,) = refit(weight[None], factor, cross, torch.full((24,), 0.01))
    torch.testing.assert_close((bounded - weight).norm(dim=0), torch.full((24,), 0.01))


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    "keys", ["", "static_groups=false", "group_size=64", "method=awq", "method=rtn", "scheme=NVFP4A16"]
)
def test_experts_solved_together_get_the_weights_that_each_gets_alone(tmp_path, monkeypatch, keys):
    source = save_random_model(tmp_path / "source", "qwen3_moe", **FAMILY_SIZES["qwen3_moe"], num_hidden_layers=1)
    keys = [*keys.split(), "format=compressed-tensors", "validate.engines=[]"]
    together = load_tensors(quantize(source, tmp_path / "together", *keys).weights)
    monkeypatch.setitem(BATCH_VALUES, "cpu", 1)
    alone = load_tensors(quantize(source, tmp_path / "alone", *keys).weights)
    packed = [name for name in alone if "experts" in name and name.endswith("weight_packed")]
    # Sums in another order tip a few roundings.
    assert len(packed) == 12 and min((together[name] == alone[name]).float().mean() for name in packed) > 0.9


def test_a_quiet_module_stays_recognisable_to_the_gate(qwen, tmp_path):
    with edit_tensors(source := copy_model(qwen, tmp_path / "source")) as tensors:
        tensors["model.layers.1.self_attn.o_proj.weight"] /= 256
    result = quantize(source, tmp_path / "run", "validate.enabled=true", "validate.language=false")
    assert result.accepted, result.report.rejections


def test_statistics_match_float64_sums():
    x, _ = layer(inputs=50)
    statistics, weights = InputStatistics(["idle", "module"], 50, x.device), torch.rand(1000, 1)
    for part, part_weights in zip(x.split(300), weights.split(300), strict=True):
        statistics.add(part, token_weights=part_weights, member=1)
    idle, hessian = statistics.finish()[0]
    assert statistics.tokens == [0, 1000] and not idle.any()
    torch.testing.assert_close(hessian.double(), (x * weights).double().T @ x.double(), rtol=1e-4, atol=1e-2)


def test_scales_are_positive_and_exact_in_both_dtypes():
    torch.manual_seed(0)
    wanted = torch.cat([torch.zeros(1), 2 ** (torch.rand(100_000) * 55 - 40)])
    scales = exact_in_16_bits(wanted)
    assert (scales > 0).all() and (scales >= wanted).all()
    assert torch.equal(scales.half().float(), scales) and torch.equal(scales.bfloat16().float(), scales)
    assert (scales[wanted > 1e-5] / wanted[wanted > 1e-5]).max() < 1.01


@pytest.mark.slow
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
