import json
import re

import pytest
import torch

from quantgate.api import BadInput
from quantgate.config.compose import load_recipe
from quantgate.model.storage.stored import StoredModel

from testing.editing import copy_model, edit_json, edit_tensors, load_tensors
from testing.helpers import kl, messages, our_logits, quantize, some_tokens, their_logits, validate
from testing.tiny_types import save_random_model

MIXED = ("modules.skip=[layers.0.mlp.down_proj]", "modules.bits=[v_proj:8]", "modules.group_size=[layers.1.mlp:64]")
GATE = ("validate.enabled=true", "validate.language=false")


@pytest.mark.mostly_slow
@pytest.mark.parametrize("method", ["gptq", "awq", "rtn"])
def test_exceptions_reach_the_file_and_transformers_reads_them(qwen, tmp_path, method):
    result = quantize(qwen, tmp_path, f"method={method}", *MIXED, *GATE)
    assert result.accepted, result.report.rejections
    found = {
        name.removeprefix("model.layers."): (scheme.bits, scheme.group_size)
        for name, scheme in StoredModel(result.weights).schemes.items()
        if (scheme.bits, scheme.group_size) != (4, 32)
    }
    assert found == {f"{layer}.self_attn.{name}_proj": (8, 32) for layer in (0, 1) for name in "qkv"} | {
        f"1.mlp.{name}_proj": (4, 64) for name in ("gate", "up", "down")
    }
    skipped = "model.layers.0.mlp.down_proj.weight"
    assert torch.equal(load_tensors(result.weights)[skipped], load_tensors(qwen)[skipped])
    tokens = some_tokens()
    torch.testing.assert_close(
        our_logits(result.weights, tokens), their_logits(result.weights, tokens), atol=1e-4, rtol=0
    )


def test_a_layer_number_matches_whole(tmp_path):
    source = save_random_model(tmp_path / "source", num_hidden_layers=12)
    folder = quantize(source, tmp_path / "run", "method=rtn", "format=awq", "modules.skip=[layers.1]").weights
    assert {int(name.split(".")[2]) for name in StoredModel(folder).schemes} == set(range(12)) - {1}


def test_gptq_exceptions_name_the_fused_module_or_vllm_rejects(qwen, tmp_path):
    folder = quantize(qwen, tmp_path / "run", "method=rtn", "format=gptq", *MIXED, *GATE).weights
    rules = json.loads((folder / "config.json").read_text())["quantization_config"]["dynamic"]
    assert [rules[key]["bits"] for key in rules if re.match(key[2:], "model.layers.1.self_attn.qkv_proj")] == [8]
    with edit_json(edited := copy_model(folder, tmp_path / "edited")) as config:
        config["quantization_config"]["dynamic"] = {key: rule for key, rule in rules.items() if "qkv" not in key}
    report = validate(edited, tmp_path / "judged", "validate.language=false").report
    assert "this module's scheme under model.layers.0.self_attn.qkv_proj" in messages(report.rejections)


@pytest.mark.parametrize(
    ("overrides", "says"),
    [
        (["modules.skip=[down_prj]"], "Nearest: down_proj"),
        (["modules.skip=[layers.7]"], "names no linear"),
        (["modules.skip=[mlp,self_attn]"], "nothing to quantize"),
        (["modules.bits=[down_proj]"], "such as down_proj:8"),
        (["modules.bits=[down_proj:9]"], "Nearest: 8"),
        (["modules.group_size=[o_proj:256]"], "does not divide"),
        (["modules.bits=[o_proj:8]", "format=awq"], "cannot mix"),
        (
            ["modules.bits=[o_proj:8]", "format=gptq", "validate.engines=[transformers]"],
            "does not read the GPTQ config's `dynamic`",
        ),
    ],
)
def test_impossible_exceptions_are_refused(qwen, tmp_path, overrides, says):
    with pytest.raises(BadInput, match=says):
        quantize(qwen, tmp_path, *overrides)


@pytest.mark.parametrize(
    "written", ["[mlp.down_proj:8]", "[mlp.down_proj: 8]", "{mlp.down_proj: 8}", "mlp.down_proj:8"]
)
def test_entries_read_alike_however_yaml_takes_them(tmp_path, written):
    (path := tmp_path / "recipe.yaml").write_text(f"model: a/b\nmodules:\n  bits: {written}\n")
    assert load_recipe(str(path)).modules.entries("bits") == [("mlp.down_proj", 8)]


def test_changed_exceptions_do_not_reuse_the_weights(qwen, tmp_path):
    quantize(qwen, tmp_path, "method=rtn", "format=compressed-tensors")
    with pytest.raises(BadInput, match="another source, data or settings"):
        quantize(qwen, tmp_path, "method=rtn", "modules.bits=[o_proj:8]")


def test_the_ranking_finds_a_module_that_rounds_badly(qwen, tmp_path):
    with edit_tensors(source := copy_model(qwen, tmp_path / "source")) as tensors:
        # Huge weights on inputs that carry nothing stretch every group's scale.
        tensors["model.layers.1.mlp.up_proj.weight"][::32] = 0
        tensors["model.layers.1.mlp.down_proj.weight"][:, ::32] = 3
    plain = quantize(source, tmp_path / "plain", "effort=fast")
    ranking = plain.report.quantization["ranking"]
    assert ranking[0]["modules"] == ["model.layers.1.mlp.down_proj"] and len(ranking) == 8
    assert "model.layers.1.mlp.down_proj" in (plain.folder / "report/report.html").read_text()
    spared = quantize(source, tmp_path / "spared", "effort=fast", f"modules.skip=[{ranking[0]['modules'][0]}]")
    tokens = some_tokens()
    before, after = (kl(their_logits(source, tokens), our_logits(run.weights, tokens)) for run in (plain, spared))
    assert after < before / 2


@pytest.mark.mostly_slow
@pytest.mark.parametrize("method", ["gptq", "awq", "rtn"])
def test_signed_scales_are_read_by_transformers(qwen, tmp_path, method):
    result = quantize(qwen, tmp_path, f"method={method}", "signed_scales=true", "format=compressed-tensors", *GATE)
    assert result.accepted and (load_tensors(result.weights)["model.layers.0.mlp.up_proj.weight_scale"] < 0).any()
    tokens = some_tokens()
    torch.testing.assert_close(
        our_logits(result.weights, tokens), their_logits(result.weights, tokens), atol=1e-4, rtol=0
    )
