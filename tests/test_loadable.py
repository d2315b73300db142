"""What quantgate writes for the engines: the format that it picks, and the tensors that vLLM reads in its own way."""

import json

import pytest
import torch

from quantgate import api
from quantgate.checkpoint.tensors import TensorFiles
from quantgate.model.storage.planned import planned_headers
from quantgate.model.storage.stored import StoredModel

from testing.editing import copy_model, edit_json, edit_tensors, load_tensors, write_fp8
from testing.helpers import QUICK_GATE, audit_report, kl, messages, our_logits, quantize, some_tokens, their_logits
from testing.tiny_types import CURRENT_TYPES, QWEN_MOE, save_current_type


def rounded(source, output, *keys):
    return quantize(source, output, "method=rtn", *keys)


def planned(source, *keys):
    return api.plan(
        "smollm2-135m-g32", [f"model={source}", "method=rtn", *QUICK_GATE, "validate.language=false", *keys]
    )


@pytest.mark.mostly_slow("gpt_oss", "gemma3")
@pytest.mark.parametrize("model_type", CURRENT_TYPES)
def test_the_planned_headers_are_those_that_are_written(of_type, tmp_path, model_type):
    weights = rounded(of_type(model_type), tmp_path).weights
    model, written = StoredModel(weights), TensorFiles(weights).headers
    plan = planned_headers(model.spec, model.schemes)
    assert {name: header.shape for name, header in plan.items()} == {name: own.shape for name, own in written.items()}
    assert not [finding for finding in audit_report(weights).findings if finding.check == "engine"]


@pytest.mark.parametrize(
    ("model_type", "keys", "format"),
    [
        ("qwen3_vl", [], "gptq"),
        ("gemma4", [], "compressed-tensors"),
        ("llama4_text", [], "compressed-tensors"),
        ("qwen3_next", ["validate.engines=[vllm,transformers]"], "compressed-tensors"),
    ],
)
def test_with_no_format_given_it_is_one_that_the_engines_load(of_type, tmp_path, model_type, keys, format):
    assert rounded(of_type(model_type), tmp_path, *keys).report.recipe["format"] == format


@pytest.mark.parametrize(
    ("model_type", "keys", "says"),
    [
        ("gemma4", ["format=gptq"], "joins q_proj, k_proj, v_proj"),
        ("llama4_text", ["format=awq"], "reorders the outputs of Llama 4's"),
        ("llama4_text", ["sym=false"], "reorders the outputs of Llama 4's.*No other format helps"),
        ("gpt_oss", ["scheme=FP8_DYNAMIC"], r"modules\.skip=\[experts\]"),
    ],
)
def test_what_would_not_load_is_refused_before_the_work(of_type, model_type, keys, says):
    with pytest.raises(api.BadInput, match=says):
        planned(of_type(model_type), *keys)


def test_weights_in_a_format_that_loads_are_kept_though_another_would_be_picked(of_type, tmp_path):
    first = rounded(of_type("qwen3_next"), tmp_path, "validate.engines=[vllm,transformers]").report
    again = rounded(of_type("qwen3_next"), tmp_path).report
    assert (again.recipe["format"], again.files) == ("compressed-tensors", first.files)


def test_what_vllm_reads_only_in_16_bits_is_left_so(of_type, tmp_path):
    def packed(folder):
        return {name.rpartition(".")[2] for name in StoredModel(folder).schemes if "indexer" in name}

    assert packed(rounded(of_type("glm_moe_dsa"), tmp_path / "ours").weights) == {"wq_b"}
    whole = rounded(of_type("glm_moe_dsa"), tmp_path / "whole", "validate.engines=[]").weights
    assert packed(whole) == {"wq_b", "wk", "weights_proj"}
    assert ".indexer.w" in audit_report(whole).rejections[0].module


def test_a_mamba_layer_that_vllm_cannot_split_is_left_in_16_bits_only_if_it_must_be_split(of_type):
    sizes = [planned(of_type("granitemoehybrid"), f"validate.tp={tps}").output_bytes for tps in ("[1]", "[1,2]")]
    assert sizes[1] - sizes[0] == pytest.approx(2 * 552 * 128 * (2 - 0.5 - 2 / 32), rel=0.1)


def test_gpt_oss_gets_its_experts_in_vllms_form(of_type, tmp_path):
    """vLLM takes the rows of gate and up in turn, as the source's stack has its columns."""
    source = load_tensors(of_type("gpt_oss"))
    tensors = load_tensors(rounded(of_type("gpt_oss"), tmp_path, "bits=8").weights)
    for ours, theirs in (("w13", "gate_up_proj"), ("w2", "down_proj")):
        name, stack = f"model.layers.1.mlp.experts.2.{ours}", f"model.layers.1.mlp.experts.{theirs}"
        codes = tensors[f"{name}_weight_packed"].view(torch.uint8).float() - 128
        weight = codes * tensors[f"{name}_weight_scale"].float().repeat_interleave(32, 1)
        torch.testing.assert_close(weight, source[stack][2].float().T, atol=2e-3, rtol=0)
        assert torch.equal(tensors[f"{name}_bias"], source[f"{stack}_bias"][2])


def test_gpt_oss_with_its_experts_apart_still_opens_and_is_rejected_for_vllm(of_type, tmp_path):
    """That is how earlier releases wrote them."""
    weights, tokens = rounded(of_type("gpt_oss"), tmp_path / "run").weights, some_tokens(20)
    files, apart = StoredModel(weights).tensors, copy_model(weights, tmp_path / "apart")
    with edit_tensors(apart) as tensors:
        tensors.clear()
        tensors |= {name: files.load(name) for name in files.headers}
    assert torch.equal(our_logits(apart, tokens), our_logits(weights, tokens))
    assert "only under another name" in messages(audit_report(apart).rejections)


def test_transformers_reads_what_is_respelled_or_turned_for_vllm(of_type, tmp_path, monkeypatch):
    vision = CURRENT_TYPES["qwen3_vl"]
    text = vision["text_config"] | QWEN_MOE | {"moe_intermediate_size": 32}
    monkeypatch.setitem(CURRENT_TYPES, "qwen3_vl_moe", vision | {"text_config": text})
    mixture, tokens = save_current_type(tmp_path / "mixture", "qwen3_vl_moe"), some_tokens(20)
    for source, keys, name, shape in (
        (of_type("gemma3"), [], "vision_tower.vision_model.post_layernorm.weight", (64,)),
        (mixture, ["modules.skip=[experts]"], "model.language_model.layers.0.mlp.experts.down_proj", (4, 32, 128)),
    ):
        weights = rounded(source, tmp_path / name, "format=compressed-tensors", "bits=8", *keys).weights
        assert load_tensors(weights)[name].shape == shape
        assert kl(their_logits(source, tokens), their_logits(weights, tokens)) < 1e-3
        assert kl(their_logits(source, tokens), our_logits(weights, tokens)) < 1e-3


def test_a_tower_under_names_that_vllm_does_not_read_rejects(of_type, tmp_path):
    weights = rounded(of_type("gemma3"), tmp_path / "run").weights
    assert not audit_report(weights).rejections
    with edit_tensors(renamed := copy_model(weights, tmp_path / "renamed")) as tensors:
        for name in list(tensors):
            tensors[name.replace(".vision_model.", ".")] = tensors.pop(name)
    assert "only under another name" in messages(audit_report(renamed).rejections)
    assert not audit_report(renamed, "validate.engines=[sglang]").rejections


def test_keys_that_only_vllm_needs_are_added_and_their_lack_rejects(of_type, tmp_path):
    with edit_json(source := copy_model(of_type("minimax_m2"), tmp_path / "source")) as config:
        del config["rotary_dim"], config["use_routing_bias"]
    assert '"rotary_dim": 32 and "use_routing_bias": true' in messages(audit_report(source).rejections)
    weights = rounded(source, tmp_path / "run").weights
    assert json.loads((weights / "config.json").read_text())["rotary_dim"] == 32
    assert not audit_report(weights, "validate.language=false", source=source).rejections


def test_a_type_that_vllm_does_not_load_at_all_gets_a_plan_that_says_so(tmp_path):
    pytest.importorskip("transformers", "5.27")
    text = {"num_hidden_layers": 1, "sliding_window": 512}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "step3p7", "text_config": text}))
    plan = planned(tmp_path, "device=h100")
    assert plan.engines[0]["loads"] == "no" and "with or without quantization" in plan.shortages[0]


def test_a_model_that_modelopt_has_published_in_fp8_is_a_source(qwen, tmp_path):
    write_fp8(
        source := copy_model(qwen, tmp_path / "source"), "tensor", dict.fromkeys(StoredModel(qwen).locations, 16.0)
    )
    wanted = rounded(source, tmp_path / "first").report.files
    with edit_json(source) as config:
        del config["quantization_config"]
    (source / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    assert rounded(source, tmp_path / "second").report.files == wanted
