"""Faults of the files beside the weights: `validate` rejects them, and `quantize` mends them or refuses at once."""

import json

import pytest
import torch
from safetensors.torch import save_file
from test_audit import TRANSFORMERS, dropping, generating, rejections, setting, writing
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from quantgate import api
from quantgate.model.storage.source import source_spec
from quantgate.validate.static.config_diff import compare_config

from testing.editing import INDEX, copy_model, edit_json, edit_tensors, load_tensors, write_fp8, write_gptq
from testing.helpers import QUICK_GATE, audited, messages, quantize, validate
from testing.tiny_types import save_random_model

GATE = ("validate.enabled=true", "method=rtn", "validate.dtypes=[bf16]")
TRUNCATION = {"direction": "Right", "max_length": 64, "strategy": "LongestFirst", "stride": 0}
PADDING = {"strategy": {"Fixed": 64}, "direction": "Right", "pad_id": 2, "pad_type_id": 0, "pad_token": "<|im_end|>"}
RANDOM = {"language": False}


def stopping_at(token, text):
    def edit(folder):
        for edit in (setting(eos_token_id=token), generating(eos_token_id=token)):
            edit(folder)
        setting("tokenizer_config.json", eos_token=text)(folder)

    return edit


def adding(**tokens):
    def edit(folder):
        tokenizer = AutoTokenizer.from_pretrained(folder)
        tokenizer.add_tokens(**tokens)
        tokenizer.save_pretrained(folder)

    return edit


def templating(closing):
    turn = "<|im_start|>{{ message['role'] }}\n{{ message['content'] }}" + closing
    template = (
        "{% for message in messages %}" + turn + "{% endfor %}{{ '<|im_start|>assistant\n' * add_generation_prompt }}"
    )
    return lambda folder: (folder / "chat_template.jinja").write_text(template)


def without_any_stop(folder):
    stopping_at(None, None)(folder)
    (folder / "chat_template.jinja").unlink()


MENDABLE = [
    (stopping_at(0, "<|endoftext|>"), "chat answers will not stop"),
    (stopping_at(None, None), "no answer ever stops"),
    (setting("tokenizer.json", truncation=TRUNCATION), "cuts every text"),
    (setting("tokenizer.json", padding=PADDING), "pads every text"),
    (dropping("config.json", "architectures"), "no `architectures`"),
]
UNMENDABLE = [
    (without_any_stop, "no answer ever stops"),
    (templating(" The end.\n"), "chat answers will not stop"),
    (adding(new_tokens=["Lisbon"]), "no row for 1 of the tokenizer's words"),
    (setting(architectures=["LlamaForSequenceClassification"]), "its model_type means"),
]


@pytest.mark.parametrize(
    ("edit", "says"), MENDABLE + UNMENDABLE, ids=lambda value: value if isinstance(value, str) else ""
)
def test_a_fault_rejects_though_the_source_has_it_too(trained, tmp_path, edit, says):
    edit(folder := copy_model(trained, tmp_path / "model"))
    assert says in messages(rejections(folder)) and says in messages(rejections(folder, folder))


@pytest.mark.parametrize(("edit", "says"), UNMENDABLE, ids=lambda value: value if isinstance(value, str) else "")
def test_a_source_with_no_one_right_cure_is_refused_before_any_work(trained, tmp_path, edit, says):
    edit(source := copy_model(trained, tmp_path / "source"))
    with pytest.raises(api.BadInput, match=says):
        quantize(source, tmp_path / "run", *GATE)
    assert not (tmp_path / "run").exists()


def with_all_mendable_faults(model, folder):
    copy_model(model, folder)
    for edit, _ in MENDABLE[:1] + MENDABLE[2:]:
        edit(folder)
    return folder


def require_mended(result):
    assert result.accepted, messages(result.report.rejections)
    stored = json.loads((result.weights / "tokenizer.json").read_text())
    assert stored["truncation"] is None and stored["padding"] is None
    assert GenerationConfig.from_pretrained(result.weights).eos_token_id == [0, 2]
    assert AutoConfig.from_pretrained(result.weights).architectures == ["LlamaForCausalLM"]


@pytest.mark.slow
def test_quantize_mends_the_source_and_says_so(trained, tmp_path):
    result = quantize(with_all_mendable_faults(trained, tmp_path / "source"), tmp_path / "run", *GATE)
    require_mended(result)
    assert sum(finding.check == "mended" for finding in result.report.warnings) == 3


def test_weights_that_were_made_without_the_mends_get_them_and_are_reused(trained, tmp_path, monkeypatch):
    source = with_all_mendable_faults(trained, tmp_path / "source")
    with monkeypatch.context() as patch:
        patch.setattr("quantgate.model.storage.tokenizer.Tokenizer.missing_stops", lambda *unused: frozenset())
        patch.setattr("quantgate.model.storage.tokenizer.Tokenizer.forced_lengths", lambda *unused: {})
        assert "64" in (quantize(source, tmp_path / "run", "method=rtn").weights / "tokenizer.json").read_text()[:200]
    monkeypatch.setattr("quantgate.commands.weights.quantize_model", None)
    require_mended(quantize(source, tmp_path / "run", *GATE))


def test_repair_mends_a_checkpoint_and_leaves_its_weights_alone(rounded, tmp_path):
    faulty = with_all_mendable_faults(rounded, tmp_path / "faulty")
    result = api.repair(faulty, [f"output={tmp_path}/run", *QUICK_GATE, "validate.dtypes=[bf16]"])
    require_mended(result)
    assert all(path.read_bytes() == (result.weights / path.name).read_bytes() for path in faulty.glob("*.safetensors"))
    assert [finding.check for finding in result.report.warnings] == ["mended"] * 3


def test_a_special_token_without_a_row_and_a_turn_that_the_next_one_ends_are_legitimate(editable):
    adding(new_tokens=["<pad>"], special_tokens=True)(editable)
    templating("")(editable)
    generating(eos_token_id=[1, 2])(editable)
    assert not rejections(editable)


@pytest.mark.parametrize(
    ("change", "rejected"),
    [
        ({"max_new_tokens": 1}, True),
        ({"max_length": 8}, True),
        ({"temperature": 5.0, "do_sample": True}, True),
        ({"repetition_penalty": 10.0}, True),
        ({"bad_words_ids": [[40]]}, True),
        ({"stop_strings": ["e"]}, True),
        ({"max_new_tokens": 4096, "max_length": 2304}, False),
        ({"temperature": 0.6, "do_sample": True, "top_p": 0.9, "num_beams": 1, "a_tool": "1.0"}, False),
    ],
    ids=str,
)
def test_generation_settings_that_the_source_lacks_reject_if_they_spoil_answers(editable, trained, change, rejected):
    generating(**change)(editable)
    assert ("generation_config.json: " in messages(rejections(editable, trained))) == rejected


def test_a_key_for_mtp_layers_in_a_config_is_no_setting_that_fails(editable):
    (editable / "generation_config.json").unlink()
    setting(use_mtp=True)(editable)
    assert not rejections(editable)


def test_deepseeks_routing_keys_are_needed_and_are_added(of_type, tmp_path):
    source = of_type("deepseek_v3")
    assert "lacks" in messages(rejections(source, **RANDOM)) and not rejections(source, **RANDOM, **TRANSFORMERS)
    made = quantize(source, tmp_path / "run", "method=rtn").weights
    assert json.loads((made / "config.json").read_text())["topk_method"] == "noaux_tc"
    assert not rejections(made, source, **RANDOM)
    setting(scoring_func="softmax")(contrary := copy_model(source, tmp_path / "contrary"))
    with pytest.raises(api.BadInput, match="scoring_func"):
        quantize(contrary, tmp_path / "other", *GATE)


def test_lost_processor_files_reject(of_type, tmp_path):
    source, folder = (copy_model(of_type("qwen3_vl"), tmp_path / name) for name in ("source", "copy"))
    assert "no preprocessor_config.json" in messages(rejections(folder))
    with pytest.raises(api.BadInput, match=r"no preprocessor_config\.json"):
        quantize(source, tmp_path / "run", *GATE)
    writing("preprocessor_config.json", {"patch_size": 4})(source)
    assert "preprocessor_config.json is missing" in messages(rejections(folder, source, **RANDOM))
    writing("processor_config.json", {"image_processor": {"patch_size": 4}})(folder)
    assert not rejections(folder, source, **RANDOM)


def test_one_of_the_tp_sizes_must_load(trained, rounded, tmp_path):
    assert "do not split 3 ways" in messages(rejections(rounded, tp=[3])) and not rejections(rounded, tp=[1, 3])
    with pytest.raises(api.BadInput, match="do not split 3 ways"):
        quantize(trained, tmp_path / "run", *GATE, "validate.tp=[3]")


@pytest.mark.parametrize(
    ("model_type", "key", "value", "rejected"),
    [
        ("phimoe", "router_jitter_noise", 0.5, True),
        ("mixtral", "router_jitter_noise", 0.5, False),
        ("llama", "output_multiplier", 2.0, True),
        ("llama", "token_dropout", True, True),
        ("opt", "_remove_final_layer_norm", True, True),
        ("bert", "is_decoder", True, True),
        ("llama", "attention_dropout", 0.1, False),
        ("llama", "some_tool_version", "1.0", False),
    ],
)
def test_a_key_that_only_looks_harmless_rejects(model_type, key, value, rejected):
    configs = AutoConfig.for_model(model_type, **{key: value}), AutoConfig.for_model(model_type)
    assert [finding.severity for finding in compare_config(*configs, False)] == ["reject" if rejected else "warn"]


def test_a_wrappers_config_with_its_text_keys_at_the_top_is_read_as_meant(of_type, tmp_path):
    with edit_json(source := copy_model(of_type("qwen3_5"), tmp_path / "source")) as config:
        config |= config.pop("text_config") | {"model_type": config["model_type"]}
    assert source_spec(source).num_layers == 3
    result = quantize(source, tmp_path / "run", "method=rtn")
    assert AutoConfig.from_pretrained(result.weights).text_config.hidden_size == 128
    assert "`text_config`" in messages(result.report.warnings)


def test_a_scale_whose_reciprocal_is_infinite_rejects(trained, tmp_path):
    folder = copy_model(trained, tmp_path / "model")
    peaks = {name.removesuffix(".weight"): 32.0 for name in load_tensors(folder)}
    write_fp8(folder, "tensor", peaks | {"model.layers.1.mlp.down_proj": 1e-38})
    assert "reciprocal, which is infinite" in messages(rejections(folder))


@pytest.fixture
def with_mtp(tmp_path):
    source = save_random_model(tmp_path / "source", num_nextn_predict_layers=1)
    with edit_tensors(source) as tensors:
        tensors |= {name.replace(".1.", ".2."): own for name, own in tensors.items() if "layers.1." in name}
    return source


@pytest.mark.parametrize(
    ("write", "scales"), [(write_gptq, "scales"), (lambda folder: write_fp8(folder, "block"), "weight_scale_inv")]
)
def test_a_quantized_mtp_layer_is_compared_by_what_it_decodes_to(with_mtp, tmp_path, write, scales):
    write(folder := copy_model(with_mtp, tmp_path / "model"))
    assert not rejections(folder, with_mtp, **RANDOM, engines=[])
    with edit_tensors(folder) as tensors:
        tensors[f"model.layers.2.mlp.up_proj.{scales}"] *= 2
    assert [finding.module for finding in rejections(folder, with_mtp, **RANDOM, engines=[])] == [
        "model.layers.2.mlp.up_proj"
    ]


def test_a_quantized_tower_is_compared_by_what_it_decodes_to(of_type, tmp_path):
    write_fp8(folder := copy_model(source := of_type("gemma3"), tmp_path / "model"), "tensor")
    assert not rejections(folder, source, **RANDOM, engines=[])
    with edit_tensors(folder) as tensors:
        tensors[scale := next(name for name in tensors if "vision" in name and name.endswith("weight_scale"))] *= 2
    (finding,) = rejections(folder, source, **RANDOM, engines=[])
    assert finding.module == scale.removesuffix(".weight_scale")


@pytest.mark.parametrize(("block", "rejected"), [(2, False), (1, True)])
def test_only_mtp_layers_may_lie_beside_model_safetensors(with_mtp, block, rejected):
    with edit_tensors(with_mtp) as tensors:
        moved = {name: tensors.pop(name) for name in list(tensors) if f"layers.{block}." in name}
    save_file(moved, with_mtp / "more.safetensors")
    places = dict.fromkeys(tensors, "model.safetensors") | dict.fromkeys(moved, "more.safetensors")
    writing(INDEX, {"metadata": {}, "weight_map": places})(with_mtp)
    assert bool(rejections(with_mtp, **RANDOM)) == rejected


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["qwen3_5", "qwen3_5_moe"])
def test_a_wrappers_text_model_is_compared_with_its_part_of_the_source(of_type, tmp_path, model_type):
    folder = copy_model(source := of_type(model_type), tmp_path / "text")
    AutoModelForCausalLM.from_pretrained(source, dtype="auto").save_pretrained(folder)
    report = validate(folder, tmp_path / "out", f"validate.source={source}", "validate.language=false").report
    assert report.verdict == "accepted", messages(report.rejections)
    assert report.quality["kl_source"] < 1e-6 and "only the source's text model" in messages(report.warnings)
    with edit_tensors(folder) as tensors:
        tensors[next(name for name in tensors if name.endswith("o_proj.weight"))] *= 2
    assert "o_proj does not match" in messages(rejections(folder, source, **RANDOM))


@pytest.mark.parametrize("keys", [["method=rtn"], ["method=awq"], ["scheme=NVFP4"]], ids=str)
def test_dead_weights_may_be_rounded_to_anything_as_small(trained, tmp_path, keys):
    with edit_tensors(source := copy_model(trained, tmp_path / "source")) as tensors:
        for name in ("gate_proj", "up_proj"):
            tensors[f"model.layers.1.mlp.{name}.weight"] *= 2.0**-64
    report, matrix = audited(quantize(source, tmp_path / "run", *keys).weights, source)
    assert not report.rejections and matrix.predicted_error < 0.15


def test_live_weights_in_the_place_of_dead_ones_reject(trained, tmp_path):
    with edit_tensors(source := copy_model(trained, tmp_path / "source")) as tensors:
        tensors["model.layers.1.mlp.gate_proj.weight"] *= 2.0**-64
    assert "gate_proj does not match" in messages(rejections(trained, source))
    assert "gate_proj does not match" in messages(rejections(source, trained))


@pytest.mark.parametrize("spelling", ["e4m3", "float8_e4m3fn", "torch.float8_e4m3fn", "E4M3FN"])
def test_e4m3_is_known_in_any_spelling(trained, tmp_path, spelling):
    write_fp8(folder := copy_model(trained, tmp_path / "model"), "block")
    with edit_json(folder) as config:
        config["quantization_config"]["fmt"] = spelling
    assert not rejections(folder, trained, engines=[])
    with edit_json(folder) as config:
        config["quantization_config"]["fmt"] = "float8_e4m3fnuz"
    with pytest.raises(api.BadInput, match="not supported"):
        rejections(folder)


def test_modelopts_nvfp4_whose_groups_have_no_activations_needs_no_input_scales(trained, tmp_path):
    folder = copy_model(
        quantize(trained, tmp_path / "run", "scheme=NVFP4A16", "method=rtn").weights, tmp_path / "model"
    )
    with edit_tensors(folder) as tensors:
        for module in [name.removesuffix(".weight_packed") for name in tensors if name.endswith("weight_packed")]:
            tensors[f"{module}.weight"] = tensors.pop(f"{module}.weight_packed")
            tensors[f"{module}.weight_scale_2"] = torch.reciprocal(tensors.pop(f"{module}.weight_global_scale"))
    for inputs, rejected in ((None, False), ({"num_bits": 4}, True)):
        described = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]}
        setting(quantization_config=described | {"config_groups": {"group_0": {"input_activations": inputs}}})(folder)
        assert bool(rejections(folder, trained)) == rejected
