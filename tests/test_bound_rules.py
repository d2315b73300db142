"""Each rule of the proof against transformers' own code: hostile inputs stay within it, and come within a tenth."""

from functools import partial

import pytest
import torch
from torch.nn import functional
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.nemotron_h import modeling_nemotron_h as nemotron
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen
from transformers.models.zamba2.modeling_zamba2 import Zamba2RMSNormGated

from quantgate.validate.proof import inequalities, modules
from quantgate.validate.proof.choices import Routing, within
from quantgate.validate.proof.factors import Limits, Ranged
from quantgate.validate.proof.forms import Unbounded
from quantgate.validate.proof.recurrent import bound_delta_rule, bound_selective_scan
from quantgate.validate.proof.values import Bounded

from testing.tiny_types import TEXT

CPU, STARTS, STEPS = torch.device("cpu"), 8, 60


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_sound_and_tight(function, boxes, bound):
    """`function` takes a batch of each input, within its box. So a bound that is a tenth smaller is passed."""
    free = [torch.randn(STARTS, *box.shape, requires_grad=True) for box in boxes]
    ascent, highest = torch.optim.Adam(free, lr=0.3), 0.0
    for _ in range(STEPS):
        shares = function(*(part.sin() * box for part, box in zip(free, boxes, strict=True))).abs() / bound
        highest = max(highest, float(shares.detach().max()))
        ascent.zero_grad()
        (-shares.flatten(1).amax(1).add(1e-9).log().sum()).backward()
        ascent.step()
    assert 0.9 < highest <= 1


def one_token(box):
    return Bounded.of(box[None, :1])


def test_a_convolution():
    taps, bias, box = torch.randn(6, 1, 4), torch.randn(6), torch.rand(6, 1) + 1

    def convolve(x):
        return qwen.causal_conv1d_fn(x, taps[:, 0], bias)

    assert_sound_and_tight(convolve, [box.expand(-1, 5)], convolve(Bounded.of(box[None])).magnitude)


@pytest.mark.parametrize("tokens", [2, 6])
def test_the_delta_rule(tokens):
    keys, values, states = torch.ones(tokens, 1, 8), torch.full((tokens, 1, 1), 5.0), []
    options = {"use_qk_l2norm_in_kernel": True, "output_final_state": True}
    beta = one_token(torch.ones(tokens, 1))
    bound, _ = bound_delta_rule(tokens, states.append, *map(one_token, (keys, keys, values)), beta=beta, **options)

    def run(query, key, value, beta, decay):
        steps = {"g": -0.05 * decay.square(), "beta": 1 - beta.square() / 2}
        return qwen.torch_recurrent_gated_delta_rule(query, key, value, **steps, **options)

    boxes = [keys, keys, values, torch.ones(tokens, 1), torch.ones(tokens, 1)]
    assert_sound_and_tight(lambda *inputs: run(*inputs)[0], boxes, bound.magnitude)
    # The state's site has room for one value more.
    assert_sound_and_tight(lambda *inputs: run(*inputs)[1].norm(dim=2), boxes, states[0].magnitude - 5)


def test_a_delta_rule_with_longer_steps_has_no_bound():
    x = one_token(torch.ones(1, 1, 8))
    with pytest.raises(Unbounded, match="delta rule"):
        bound_delta_rule(4, print, x, x, x, beta=one_token(torch.ones(1, 1)) * 2, use_qk_l2norm_in_kernel=True)


@pytest.mark.parametrize("decay", [0.4, 8.0])
def test_the_scan_of_mamba(decay):
    options = {"D": torch.tensor([0.5]), "dt_bias": torch.tensor([0.5]), "dt_softplus": True, "dt_limit": (0, 1e9)}
    boxes = [
        torch.full((4, 1, 1), 3.0),
        torch.full((4, 1), 2.0),
        torch.full((4, 1, 1), 2.0),
        torch.full((4, 1, 1), 3.0),
    ]
    x, dt, written, read = map(one_token, boxes)
    bound = bound_selective_scan(lambda state: None, x, dt, torch.tensor([-decay]), written, read, **options)

    def scan(x, dt, written, read):
        return nemotron.mamba2_chunk_scan(x, dt, torch.tensor([-decay]), written, read, chunk_size=2, **options)

    assert_sound_and_tight(scan, boxes, bound.magnitude)


@pytest.mark.parametrize("make", [partial(qwen.Qwen3_5RMSNormGated, 4), partial(Zamba2RMSNormGated, 8, 4)])
def test_a_gated_norm_and_the_linear_after_it(make):
    norm, weight = make().requires_grad_(False), torch.randn(8, 1)
    norm.weight.normal_(1, 0.3)
    box = torch.full((8,), 20.0).view(-1, len(norm.weight))
    normed = modules.bound_norm(norm, norm.forward, Bounded.of(box), Bounded.of(box))
    assert_sound_and_tight(norm, [box, box], normed.magnitude)
    bound = modules.BoundedLinear(weight, None)(normed.reshape(1, 8)).magnitude
    # A gate that is shut has no gradient, so these start open.
    assert_sound_and_tight(lambda x, gate: norm(x, gate.abs()).flatten(1) @ weight, [box, box], bound)


def module_of(model_type, path, **sizes):
    config = AutoConfig.for_model(
        model_type, **TEXT | {"hidden_size": 16, "head_dim": 4, "num_hidden_layers": 1} | sizes
    )
    return AutoModelForCausalLM.from_config(config).requires_grad_(False).model.layers[0].get_submodule(path)


@pytest.mark.parametrize("size", [0.1, 3.0, 500.0])
def test_a_clamped_swiglu(size):
    gated = module_of("gpt_oss", "mlp.experts", num_local_experts=2, num_experts_per_tok=1)._apply_gate
    bound = gated(Bounded.of(box := torch.full((2,), size))).magnitude
    inputs = torch.cartesian_prod(*[torch.linspace(-1, 1, 201)] * 2) * box
    # Below the clamp, the bound takes the sigmoid as 1.
    assert 0.9 * torch.sigmoid(torch.tensor(1.7 * size)) < gated(inputs).abs().max() / bound <= 1


def test_an_activation_that_is_capped_below_its_dip():
    inputs, capped = torch.linspace(-9, 9, 999), Bounded.of(torch.tensor([9.0])).clamp(max=0.1)
    for gated in (functional.silu, lambda x: x * torch.sigmoid(x * 0.5)):
        assert 0.9 < gated(inputs.clamp(max=0.1)).abs().max() / gated(capped).magnitude <= 1


def test_queries_in_the_latent_space():
    weight, box = torch.randn(3, 2 * 6), torch.rand(2, 1, 5) + 1
    bound = modules.bound_latent_queries(Bounded.of(box[None]), modules.BoundedLinear(weight, None), 2)
    keys = weight.view(3, 2, 6)[..., :4]
    assert_sound_and_tight(lambda query: torch.einsum("bhtd,chd->bhtc", query[..., :4], keys), [box], bound.max())


EXPERTS = {"num_experts_per_tok": 3, "num_local_experts": 4}
GROUPED = {"n_routed_experts": 4, "num_experts_per_tok": 3, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0}


@pytest.mark.parametrize(
    ("model_type", "path", "sizes", "total"),
    [
        ("gpt_oss", "mlp.router", EXPERTS, 1),
        ("minimax_m2", "mlp.gate", EXPERTS, 1),
        ("olmoe", "mlp.gate", {"num_experts": 4, "num_experts_per_tok": 3, "norm_topk_prob": False}, 1),
        ("glm4_moe", "mlp.gate", GROUPED | {"routed_scaling_factor": 2.5}, 2.5),
        ("glm4_moe", "mlp.gate", GROUPED | {"routed_scaling_factor": 2.5, "norm_topk_prob": False}, 7.5),
    ],
)
def test_a_routers_code_gives_its_logits_and_its_total(model_type, path, sizes, total):
    router, box, logits = module_of(model_type, path, **sizes), torch.ones(16), []
    for parameter in router.parameters():
        parameter.normal_(std=5 if parameter.ndim == 1 else 1)
    more = [torch.randn(4)] * (model_type == "minimax_m2")
    weights = within(Routing(logits.append, CPU), router, Bounded.of(box[None]), *more)[1]
    assert weights.limits.total == pytest.approx(total)
    assert_sound_and_tight(lambda x: router(x, *more)[0], [box], logits[0].magnitude)
    assert_sound_and_tight(lambda x: router(x, *more)[1].sum(1, keepdim=True), [box], total * (1 + 1e-6))


def overwritten(scores):
    (weights := scores.softmax(-1))[:, :2].add_(5)
    return weights


def divided_by_another_sum(scores):
    return scores.sigmoid() / (scores * 2).sigmoid().sum(dim=-1, keepdim=True)


@pytest.mark.parametrize(
    ("route", "total"),
    [
        (lambda scores: scores.softmax(0), 4),
        (lambda scores: scores.softmax(-1).gather(1, scores.argmax(-1, keepdim=True).expand(1, 4)), 4),
        (lambda scores: scores.softmax(-1).topk(1).values * scores.sigmoid(), 4),
        (lambda scores: scores.softmax(-1) * torch.tensor([1.0, -3, 2, 1])[scores.topk(4).indices], 3),
        (lambda scores: scores / scores.sum(dim=-1, keepdim=True), torch.inf),
        (lambda scores: scores.exp(), torch.inf),
        (divided_by_another_sum, torch.inf),
        (overwritten, torch.inf),
    ],
)
def test_weights_that_need_not_add_up_to_one_are_not_taken_to(route, total):
    assert route(Ranged.of(torch.zeros(1, 4))).limits.total == total


def test_code_that_reads_a_position_has_no_bound():
    position = Ranged.of(torch.tensor(0), Limits(0, 99))
    with pytest.raises(Unbounded, match="another way"):
        bool(position > 50)
    with pytest.raises(Unbounded, match="another tensor"):
        torch.zeros(1).add_(position)
    with pytest.raises(Unbounded, match="may depend on the prompt"):
        Bounded.of(torch.ones(4)) * position.float().exp()


def test_what_changes_in_place_grows_under_every_name():
    whole = Bounded.of(torch.ones(1, 4))
    part, copy = whole[:, :2], whole.float()
    whole.add_(Bounded.of(torch.ones(1, 4)))
    whole *= 0.25
    assert (
        part.magnitude.min() >= 2 and copy.magnitude.min() >= 2 and whole.magnitude.max() < 0.6 < 2 <= whole.unreported
    )


@pytest.mark.parametrize("seed", range(6))
def test_the_squared_norm_is_never_too_low_and_hardly_too_high(seed, monkeypatch):
    torch.manual_seed(seed)
    matrix = torch.eye(100) if seed == 0 else torch.randn(40 + 30 * seed, 100) * 10.0 ** (4 * seed - 12)
    scales = torch.randn(100).mul(seed / 2).exp()
    exact = float(torch.linalg.matrix_norm(matrix.double() * scales, 2)) ** 2
    assert 1 <= inequalities.squared_norm(matrix, scales) / exact < 1.06
    monkeypatch.setattr(inequalities, "GUESS_STEPS", 1)
    assert inequalities.squared_norm(matrix, scales) >= exact
    assert inequalities.squared_norm(matrix * torch.nan, scales) == torch.inf


@pytest.mark.parametrize(("offset", "hot"), [(1e-6, 1), (1e-6, 30), (0.5, 1), (3, 30)])
def test_a_gated_sum_with_offsets_and_with_hot_outputs(offset, hot):
    gate, up = ((1 + 0.05 * torch.randn(6, 200)) * size for size in (0.4, 2))
    down, offsets = torch.randn(200, 40), torch.rand(2, 200) * offset
    # A dead channel, and an output with weights of its own.
    gate[:, 7], down[:20, 0] = 0, down[:20, 0] * hot
    bound = inequalities.GatedSum(torch.cat([gate, up], 1), offsets).bound(down)

    def gated_sum(x):
        x = x / x.norm(dim=1, keepdim=True)
        return (((x @ gate).abs() + offsets[0]) * ((x @ up).abs() + offsets[1])) @ down.abs()

    assert_sound_and_tight(gated_sum, [torch.ones(6)], bound)


def test_a_hot_output_gets_a_bound_of_its_own(monkeypatch):
    both, down = torch.randn(64, 2 * 512), torch.randn(512, 64)
    down[:, 0] *= torch.randn(512).exp()

    def bound():
        return inequalities.GatedSum(both, torch.full((2, 512), 1e-6)).bound(down)[0]

    own = bound()
    monkeypatch.setattr(inequalities, "HOT_RATIO", torch.inf)
    x = torch.randn(STARTS, 64, requires_grad=True)
    ascent = torch.optim.Adam([x], lr=0.3)
    for _ in range(STEPS):
        reached = (functional.normalize(x) @ both).abs().unflatten(1, (2, -1)).prod(1) @ down[:, 0].abs()
        ascent.zero_grad()
        (-reached.sum()).backward()
        ascent.step()
    assert reached.max() <= own < 0.9 * bound()
