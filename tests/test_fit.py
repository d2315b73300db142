"""fit.*: the knapsack, the sizes, the choice and its reuse, and the memory when served."""

import random
import re
from itertools import product

import pytest
import torch
import yaml
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig

from quantgate import api
from quantgate.checkpoint.locate import Location
from quantgate.config.compose import load_recipe
from quantgate.core.cards import CARDS
from quantgate.engines.memory import ServedModel
from quantgate.model.storage.stored import StoredModel
from quantgate.model.structure.spec import ModelSpec
from quantgate.quantize import sensitivity
from quantgate.quantize.blocks import BlockSolver
from quantgate.quantize.knapsack import Option, choose_options, frontier

from testing.editing import edit_tensors
from testing.helpers import kl, our_logits, quantize, some_tokens, spy
from testing.synthetic import GEMMA_31B, QWEN_72B, save_description
from testing.tiny_types import auto_class, save_random_model

GIB = 2**30


@pytest.mark.parametrize("seed", range(20))
def test_the_knapsack_against_trying_everything(seed):
    draw = random.Random(seed)
    items = [[Option(draw.randint(1, 30), draw.random()) for _ in range(draw.randint(1, 5))] for _ in range(4)]

    def least_loss(size):
        return min(sum(one.loss for one in way) for way in product(*items) if sum(one.size for one in way) <= size)

    points = frontier(items)
    assert all(loss == pytest.approx(least_loss(size)) for size, loss in points)
    size = draw.randint(points[0].size, points[-1].size + 5)
    chosen = choose_options(items, size)
    assert all(one in options for one, options in zip(chosen, items, strict=True))
    assert sum(one.size for one in chosen) <= size
    assert sum(one.loss for one in chosen) <= min(loss for at, loss in points if at <= size) + 1e-9


def fit(source, output, size, *keys):
    return quantize(source, output, f"fit.gib={size / GIB}", "effort=fast", *keys)


def test_a_choice_fits_is_reused_and_is_left_as_a_recipe(qwen, tmp_path, monkeypatch):
    passes = spy(monkeypatch, sensitivity, "backpropagate")
    small, large = (fit(qwen, tmp_path / str(size), size) for size in (330_000, 480_000))
    assert len(passes) == 1
    for result, size in ((small, 330_000), (large, 480_000)):
        assert 0.98 * size < StoredModel(result.weights).tensors.nbytes <= size
    assert {"lm_head", "model.embed_tokens"} <= StoredModel(small.weights).schemes.keys()
    assert fit(qwen, large.folder, 480_000).report.quantization["seconds"] == large.report.quantization["seconds"]
    left = yaml.safe_load((small.folder / "recipe.yaml").read_text())
    assert "fit" not in left and left["modules"]["bits"] == small.report.quantization["fit"]["exceptions"]["bits"]
    again = api.quantize(str(small.folder / "recipe.yaml"), [f"output={tmp_path}/again"])
    assert again.report.files == small.report.files
    page = (small.folder / "report/report.html").read_text()
    assert "Bits by block" in page and "this checkpoint" in page


@pytest.mark.slow
@pytest.mark.parametrize("keys", ["method=rtn", "effort=fast", "effort=max"])
def test_the_prediction_is_near_the_measured_kl(qwen, tmp_path, keys):
    result = fit(qwen, tmp_path, 400_000, keys, "calibration.samples=64")
    windows = [some_tokens(64, seed) for seed in range(8)]
    measured = sum(kl(our_logits(qwen, one), our_logits(result.weights, one)) for one in windows) / len(windows)
    assert result.report.quantization["fit"]["predicted_kl"] == pytest.approx(measured, rel=0.3)


@pytest.mark.slow
def test_a_planted_sensitive_module_gets_more_bits_and_a_mute_one_the_fewest(tmp_path):
    source = save_random_model(tmp_path / "source", num_hidden_layers=3)
    with edit_tensors(source) as tensors:
        tensors["model.layers.0.mlp.down_proj.weight"] *= 4
        tensors["model.layers.1.mlp.down_proj.weight"] /= 64
    schemes = StoredModel(fit(source, tmp_path / "run", 480_000).weights).schemes
    loud, mute, usual = (schemes[f"model.layers.{index}.mlp.up_proj"].bits for index in range(3))
    assert loud > usual > mute == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "allowed"),
    [
        (["validate.hardware=rocm"], lambda name, one: one.bits == 4 or (one.bits == 8 and one.sym)),
        (["validate.hardware=cpu"], lambda name, one: one.bits == 4),
        (["validate.engines=[sglang]"], lambda name, one: one.bits in (4, 8) and "embed" not in name),
        (["validate.engines=[transformers]"], lambda name, one: "embed" not in name),
        (
            ["modules.bits=[o_proj:8]", "modules.sym=[mlp:false]"],
            lambda name, one: (one.bits == 8 or "o_proj" not in name) and not (one.sym and "mlp" in name),
        ),
        (["modules.skip=[lm_head,down_proj]"], lambda name, one: not name.endswith(("lm_head", "down_proj"))),
        (
            ["fit.card=rtx4090", "fit.context=64", "fit.cards=2"],
            lambda name, one: one.group_size <= 64 or "o_proj" not in name,
        ),
    ],
)
def test_the_choice_keeps_to_the_engines_and_the_users_exceptions(qwen, tmp_path, keys, allowed):
    schemes = StoredModel(fit(qwen, tmp_path, 720_000, *keys).weights).schemes
    assert all(allowed(name, scheme) for name, scheme in schemes.items())


@pytest.mark.slow
def test_a_size_that_is_too_small_is_refused_with_one_that_works(qwen, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(api.BadInput, match="fewer bits do not work") as early:
        spy(patch, Location, "fetch_weights", 0)
        fit(qwen, tmp_path, 100_000)
    monkeypatch.setattr("quantgate.commands.fitting.MOST_PREDICTED_KL", 0.005)
    blocks = spy(monkeypatch, BlockSolver, "quantize_block")
    with pytest.raises(api.BadInput, match="predicted KL passes") as measured:
        quantize(qwen, tmp_path, "effort=fast", str(early.value).rpartition(" ")[2][:-1])
    assert not blocks
    result = quantize(qwen, tmp_path, "effort=fast", str(measured.value).rpartition(" ")[2][:-1])
    assert 0.002 < result.report.quantization["fit"]["predicted_kl"] <= 0.005


@pytest.mark.slow
@pytest.mark.parametrize("damage", ["", "[]", '{"lm_head": 3}', "nan"])
def test_a_damaged_measurement_is_made_again(qwen, tmp_path, monkeypatch, kept_answers, damage):
    first = fit(qwen, tmp_path / "first", 400_000)
    (kept,) = kept_answers.rglob("*.json")
    kept.write_text(re.sub(r": [\d.e-]+", ": NaN", kept.read_text()) if damage == "nan" else damage)
    assert fit(qwen, tmp_path / "second", 400_000).report.files == first.report.files


@pytest.mark.parametrize(
    ("keys", "says"),
    [
        ("fit.card=h100", "needs fit.context"),
        ("fit.context=100", "need fit.card"),
        ("fit.card=h10 fit.context=8", "h100"),
        ("fit.gib=0", "fit.gib"),
        ("fit.gib=nan", "fit.gib"),
        ("fit.gib=3 scheme=W8A8", "has its own"),
        ("fit.gib=3 format=gptq", "Nearest: format=compressed-tensors"),
        ("fit.card=h100 fit.context=8 validate.hardware=a100", "Leave one out"),
        ("effort=max method=awq", "Nearest: method=gptq"),
        ("bits=3 format=gptq", "only 4 or 8 bits"),
        ("modules.sym=[mlp:8]", "true or false"),
    ],
)
def test_keys_that_cannot_work_are_refused(keys, says):
    with pytest.raises(api.BadInput, match=says):
        load_recipe("smollm2-135m-g32", keys.split())


@pytest.mark.slow
def test_the_shipped_recipe_fits_the_72b_on_48_gb(tmp_path):
    keys = [f"model={save_description(tmp_path / 'model', QWEN_72B)}", "device=h100", "validate.loader=none"]
    plan = api.plan("qwen72b-48gb", keys)
    served = plan.served
    # 80 blocks keep a key and a value of 8 × 128 bytes for each token.
    assert served.cache_bytes == 80 * 2 * 8 * 128 * 32768 and served.longest_context == 32768
    assert 0.995 < (served.weight_bytes + served.cache_bytes + served.allowance_bytes) / (44 * GIB) <= 1
    assert not plan.shortages and plan.engines[0]["loads"] == "yes"
    with pytest.raises(api.BadInput, match=r"at least .* GiB.*more fit.cards"):
        api.plan("qwen72b-48gb", [*keys, "fit.card=rtx4090"])
    assert api.plan("qwen72b-48gb", [*keys, "fit.card=rtx4090", "fit.cards=2"]).served.weight_bytes < 18 * GIB


@pytest.mark.mostly_slow("qwen3_5")
@pytest.mark.parametrize("model_type", ["llama", "qwen3_5", "granitemoehybrid", "gemma4", "gpt_oss", "nemotron_h"])
def test_the_cache_is_as_large_as_that_of_transformers(of_type, monkeypatch, model_type):
    monkeypatch.setattr("quantgate.engines.memory.PREFILLED_TOKENS", 0)
    folder = of_type(model_type)
    model = auto_class(AutoConfig.from_pretrained(folder)).from_pretrained(folder, dtype=torch.bfloat16)
    cache, size = model(torch.tensor([some_tokens(60)]), use_cache=True).past_key_values, 0
    for name, held in (item for layer in cache.layers for item in vars(layer).items()):
        values = sum(one.numel() for one in tree_leaves(held) if isinstance(one, torch.Tensor) and one.ndim > 1)
        size += values * (4 if "recurrent" in name else 2)
    # It keeps one more input of each convolution, and one less token of each window.
    assert ServedModel(StoredModel(folder).spec, False).cache_bytes(60) == pytest.approx(size, rel=0.06)


@pytest.mark.slow
def test_a_latent_is_kept_whole_on_each_card_and_windows_bound_the_longest_context(of_type):
    spec = StoredModel(of_type("deepseek_v3")).spec
    assert ServedModel(spec, False, cards=2, sequences=3).cache_bytes(100) == 3 * 3 * 100 * 2 * (64 + 16)
    gemma, card = ServedModel(ModelSpec(GEMMA_31B), False), CARDS["a6000"]
    assert gemma.cache_bytes(100_000) == 2 * 2 * (50 * 16 * 256 * (1024 + 8192) + 10 * 4 * 512 * 100_000)
    longest = gemma.longest_context(card, 25 * GIB)
    assert gemma.room_for_weights(card, longest + 1) < 25 * GIB <= gemma.room_for_weights(card, longest)


@pytest.mark.slow
def test_an_indexer_has_no_gradient_and_hides_none_of_the_linears_that_share_its_input(of_type, tmp_path):
    keys = ["fit.gib=1", "validate.engines=[]", f"calibration.data={__file__}"]
    result = quantize(of_type("glm_moe_dsa"), tmp_path, *keys, "calibration.length=24")
    schemes = StoredModel(result.weights).schemes
    for module in result.report.quantization["fit"]["modules"]:
        assert (module["predicted_kl"] == 0) == ("indexer" in module["name"])
    assert {scheme.bits for name, scheme in schemes.items() if "indexer" in name} == {4}
