"""What passes through untouched, and the lists that tell engines so."""

import json

import pytest
import torch

from quantgate.config.compose import load_recipe
from quantgate.model.structure.spec import ModelSpec
from quantgate.quantize.plan import plan_schemes

from testing.editing import copy_model, edit_json, edit_tensors, load_tensors
from testing.helpers import audit_report, messages, our_logits, quantize, some_tokens, their_logits, validate
from testing.shrinking import tiny_model
from testing.tiny_types import save

FP16 = ("validate.language=false", "validate.dtypes=[fp16]")
MTP = {"qwen3_5": "mtp.layers.0.mlp.up_proj.weight", "glm4_moe": "model.layers.3.eh_proj.weight"}


@pytest.fixture(scope="module")
def rounded_qwen(of_type, tmp_path_factory):
    return quantize(
        of_type("qwen3_5"), tmp_path_factory.mktemp("run"), "method=rtn", "format=compressed-tensors"
    ).weights


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("model_type", "format"), [("qwen3_5", "gptq"), ("qwen3_5", "awq"), ("glm4_moe", "compressed-tensors")]
)
def test_towers_mtp_and_processors_pass_through_and_no_code_is_named(of_type, tmp_path, model_type, format):
    source, code = copy_model(of_type(model_type), tmp_path / "source"), {"auto_map": {"AutoConfig": "custom.Config"}}
    with edit_tensors(source) as tensors, edit_json(source) as config:
        tensors[MTP[model_type]] = torch.randn(8, 8)
        config |= code | {"num_nextn_predict_layers": 1}
    (source / "processor_config.json").write_text(json.dumps(code | {"size": 1}))
    (source / "video_preprocessor_config.json").write_text('{"fps":  2}')
    result = quantize(source, tmp_path / "run", "method=rtn", f"format={format}", "validate.enabled=true", *FP16)
    assert result.accepted, result.report.rejections
    before, after = load_tensors(source), load_tensors(result.weights)
    assert all(torch.equal(before[name], after[name]) for name in before if "visual" in name or name == MTP[model_type])
    unchecked = {entry["what"] for entry in result.report.unchecked}
    assert "the MTP layers" in unchecked and ("model.visual" in unchecked) == (model_type == "qwen3_5")
    assert (result.weights / "video_preprocessor_config.json").read_text() == '{"fps":  2}'
    assert json.loads((result.weights / "processor_config.json").read_text()) == {"size": 1}
    config = json.loads((result.weights / "config.json").read_text())
    listed = str(config["quantization_config"]).replace("\\", "")
    assert "auto_map" not in config and all(
        part in listed for part in (("visual", "mtp") if model_type == "qwen3_5" else ("layers.3",))
    )


def test_a_wrapper_that_takes_its_device_from_its_first_parameter_runs(tmp_path):
    folder, tokens = save(tiny_model("idefics3"), tmp_path), some_tokens(24)
    torch.testing.assert_close(our_logits(folder, tokens), their_logits(folder, tokens), atol=2e-4, rtol=0)


@pytest.mark.parametrize("model_type", ["gemma3", "gemma4", "mistral3"])
def test_compressed_tensors_own_matching_excludes_exactly_what_is_dense(of_type, model_type):
    from compressed_tensors.utils import is_match

    spec = ModelSpec(json.loads((of_type(model_type) / "config.json").read_text()))
    ignore = plan_schemes(load_recipe("smollm2-135m-g32", ["format=compressed-tensors"]), spec).quantization_config(
        spec
    )["ignore"]
    for path, module in spec.skeleton.model.named_modules():
        if isinstance(module, torch.nn.Linear):
            is_quantized = "language_model.layers" in path and ("self_attn" in path or ".mlp." in path)
            assert is_match(path, module, "Linear", ignore) == is_quantized, path


def without(part, *added):
    return lambda ignore: [entry for entry in ignore if part not in entry] + list(added)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "engine", "says"),
    [
        (without("in_proj_a", "re:.*in_proj_ba$"), "vllm", "in_proj_a is stored unquantized, but the lists"),
        (without("nothing", "re:.*linear_attn.*"), "vllm", "is stored packed, but the lists"),
        (without("visual"), "transformers", "takes model.visual.blocks.0.attn.qkv to be packed"),
        (without("visual", r"re:(model)\.visual.*"), "vllm", "takes visual.blocks.0.attn.proj to be packed"),
        (without("in_proj", r"re:model\.language_model.*in_proj_[ab]$"), "vllm", "takes language_model.model.layers.0"),
        (without("in_proj", r"re:language_model\.model.*in_proj_[ab]$"), "transformers", "takes model.language_model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_list_that_an_engine_reads_differently_from_the_tensors_rejects(rounded_qwen, tmp_path, change, engine, says):
    with edit_json(folder := copy_model(rounded_qwen, tmp_path / "model")) as config:
        config["quantization_config"]["ignore"] = change(config["quantization_config"]["ignore"])
    assert says in messages(validate(folder, tmp_path / "out", f"validate.engines=[{engine}]", *FP16).report.rejections)


def test_vllm_translates_the_start_of_a_pattern(rounded_qwen, tmp_path):
    with edit_json(folder := copy_model(rounded_qwen, tmp_path / "model")) as config:
        stated = config["quantization_config"]
        stated["ignore"] = without("visual", r"re:model\.visual\..*")(stated["ignore"])
    assert not audit_report(folder).rejections


def test_a_list_in_transformers_names_alone_is_read_as_vllm_translates_it(of_type, tmp_path):
    overrides = ("method=rtn", "modules.skip=[layers.0.mlp]", "modules.bits=[o_proj:8]")
    with edit_json(folder := quantize(of_type("gemma3"), tmp_path / "run", *overrides).weights) as config:
        stated = config["quantization_config"]
        for names in (stated["ignore"], stated["config_groups"]["group_1"]["targets"]):
            names[:] = [name for name in names if not name.startswith("language_model")]
    result = validate(folder, tmp_path / "out", "validate.engines=[vllm,transformers]", *FP16)
    assert result.accepted, result.report.rejections


def test_a_tower_that_is_missing_or_changed_rejects(of_type, rounded_qwen, tmp_path):
    name = "model.visual.merger.linear_fc1"
    with edit_tensors(folder := copy_model(rounded_qwen, tmp_path / "model")) as tensors:
        tensors[f"{name}.weight"] *= 2
    report = validate(folder, tmp_path / "out", f"validate.source={of_type('qwen3_5')}", *FP16).report
    assert [finding.module for finding in report.rejections] == [name]
    with edit_tensors(folder) as tensors:
        del tensors[f"{name}.weight"], tensors[f"{name}.bias"]
    assert f"tensors of {name} are missing" in messages(validate(folder, tmp_path / "out", *FP16).report.rejections)


def test_a_changed_key_of_the_text_model_rejects(of_type, rounded_qwen, tmp_path):
    with edit_json(folder := copy_model(rounded_qwen, tmp_path / "model")) as config:
        config["text_config"] |= {"hidden_act": "gelu", "attention_dropout": 0.1}
    report = validate(folder, tmp_path / "out", f"validate.source={of_type('qwen3_5')}", *FP16).report
    assert "text_config.hidden_act" in messages(report.rejections) and "attention_dropout" in messages(report.warnings)
