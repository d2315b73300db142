import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from quantgate import api, cli
from quantgate.checkpoint.files import FACTORS_FILE
from quantgate.model.storage.stored import StoredModel
from quantgate.model.structure.spec import ModelSpec
from quantgate.quantize.settings import QuantizeSettings
from quantgate.repair.padding import padded_sizes
from quantgate.repair.writing import write_repaired

from testing.editing import copy_model, edit_tensors, load_tensors, scale_residual, write_gptq
from testing.faults import FAULTS
from testing.float_faults import FLOAT_FAULTS
from testing.helpers import QUICK_GATE, contents, kl, messages, our_logits, quantize, some_tokens, their_logits
from testing.planting import Healthy, plant
from testing.tiny_types import save_random_model

FORMATS = ("gptq", "awq", "compressed-tensors")
RANDOM_WEIGHTS = "validate.language=false"
REPAIRABLE = [case for case in FAULTS + FLOAT_FAULTS if case.repairable]


def repair(checkpoint, output, *overrides):
    return api.repair(checkpoint, [f"output={output}", *QUICK_GATE, *overrides])


@pytest.fixture(scope="module")
def healthy(trained):
    return Healthy(trained)


# `make bench NAME=zoo_repair` runs every fault in every format; here the formats take turns.
@pytest.mark.mostly_slow
@pytest.mark.parametrize("case", REPAIRABLE, ids=lambda case: case.name)
def test_a_planted_fault_goes_from_rejected_to_accepted(case, healthy, tmp_path):
    format = FORMATS[REPAIRABLE.index(case) % 3] if case.format == "gptq" else case.format
    checkpoint, overrides, _ = plant(case, healthy, tmp_path, format)
    before = contents(checkpoint)
    lengths = [f"validate.lengths=[{2176 if case.name == 'only on long prompts' else 64}]"]
    result = repair(checkpoint, tmp_path / "out", *overrides, *lengths)
    assert result.accepted, result.report.rejections
    assert result.report.repair["rejected_before"] and result.report.repair["kl"] <= 1e-4
    # The plan aims at 4, but a repaired model goes on to write tokens that the plan never saw.
    assert all(rewrite.get("headroom_after", 4) >= 3.5 for rewrite in result.report.repair["rewrites"])
    assert kl(our_logits(checkpoint, some_tokens()), our_logits(result.weights, some_tokens())) < 1e-6
    assert contents(checkpoint) == before
    assert ("LoRA" in messages(result.report.warnings)) == (case.check != "fused")


def test_plain_transformers_writes_text_again_in_fp16(trained, tmp_path):
    def answer(folder):
        prompt = AutoTokenizer.from_pretrained(folder)("The town stands where", return_tensors="pt")
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float16)
        return model.generate(**prompt, max_new_tokens=12, do_sample=False)[0, -12:].tolist()

    scale_residual(hot := copy_model(trained, tmp_path / "hot"), 2**17)
    assert answer(hot) == [0] * 12
    assert answer(repair(hot, tmp_path / "out").weights) == answer(trained)


def rescaled(source, tmp_path, **factors):
    with edit_tensors(folder := copy_model(source, tmp_path / "hot")) as tensors:
        for name, tensor in tensors.items():
            for part, factor in factors.items():
                if part in name and ("layers.1." in name or "layers" not in name):
                    tensor *= factor
    return folder


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("kind", "factors"),
    [
        ("inner", {"v_proj": 2**16, "o_proj": 2**-16}),
        ("norm", {"post_attention_layernorm": 2**14, "gate_proj": 2**-14, "up_proj": 2**-14}),
        ("scores", {"k_proj": 2**15, "q_proj": 2**-15}),
        ("head", {"model.norm": 2**14, "lm_head": 2**-14}),
    ],
)
def test_each_kind_of_hot_channel_is_cured_and_still_matches_the_source(qwen, tmp_path, kind, factors):
    hot = rescaled(qwen, tmp_path, **factors)
    result = repair(hot, tmp_path / "out", RANDOM_WEIGHTS, f"validate.source={qwen}")
    assert result.accepted, result.report.rejections
    assert [rewrite["kind"] for rewrite in result.report.repair["rewrites"]] == [kind]
    assert torch.equal(their_logits(result.weights, some_tokens()), their_logits(qwen, some_tokens()))


def test_the_saved_factors_turn_the_old_weights_into_the_new(qwen, tmp_path):
    hot = rescaled(qwen, tmp_path, v_proj=2**16, o_proj=2**-16)
    result = repair(hot, tmp_path / "out", RANDOM_WEIGHTS)
    old, new = load_tensors(hot), load_tensors(result.weights)
    (record,) = json.loads((result.weights / FACTORS_FILE).read_text())["repairs"]
    assert len(record["scalings"]) == 2
    for scaling in record["scalings"]:
        weight = old[f"{scaling['module']}.weight"]
        for channel, exponent in scaling["log2_by_channel"].items():
            (weight if scaling["side"] == "outputs" else weight.T)[int(channel)] *= 2.0**exponent
        assert torch.equal(weight, new[f"{scaling['module']}.weight"])


@pytest.mark.slow
def test_a_tied_head_is_untied_when_the_final_norm_has_no_room(tmp_path):
    source = save_random_model(tmp_path / "source", tie_word_embeddings=True, mlp_bias=True)
    with edit_tensors(source) as tensors:
        tensors["model.norm.weight"] *= 2**11
        tensors["model.embed_tokens.weight"] *= 2**-4
        tensors["model.layers.1.mlp.down_proj.bias"] += 2**17
    checkpoint = quantize(source, tmp_path / "run", "method=rtn", "format=compressed-tensors").weights
    result = repair(checkpoint, tmp_path / "out", RANDOM_WEIGHTS, "validate.dtypes=[fp16]")
    assert "untied" in result.report.repair["rewrites"][1]["description"]
    torch.testing.assert_close(their_logits(result.weights, some_tokens()), their_logits(checkpoint, some_tokens()))


@pytest.mark.slow
def test_it_settles_for_less_headroom_rather_than_underflow(qwen, tmp_path):
    write_gptq(folder := rescaled(qwen, tmp_path, down_proj=2**-6))
    with edit_tensors(folder) as tensors:
        tensors["model.layers.0.mlp.down_proj.scales"] *= 2**16
    result = repair(folder, tmp_path / "out", RANDOM_WEIGHTS, "repair.headroom=256")
    (rewrite,) = result.report.repair["rewrites"]
    assert result.accepted and rewrite["settled_for_less"] and 1 < rewrite["headroom_after"] < 256
    assert "subnormals" in messages(result.report.warnings)
    strict = repair(folder, tmp_path / "strict", RANDOM_WEIGHTS, "repair.max_kl=0")
    assert "not exact enough" in messages(strict.report.rejections) and strict.weights.name == "rejected"


def test_what_has_no_exact_rewrite_exits_1_and_names_what_works(qwen, editable, tmp_path, capsys):
    hot = rescaled(qwen, tmp_path, gate_proj=2**16)
    assert cli.main(["repair", str(hot), f"output={tmp_path / 'out'}", RANDOM_WEIGHTS, *QUICK_GATE]) == 1
    printed = capsys.readouterr().out
    assert "No exact rewrite exists: the output of model.layers.1.mlp.gate_proj" in printed
    assert "validate.dtypes=[bf16]" in printed
    next(editable.glob("*.safetensors")).unlink()
    assert "No exact rewrite" in messages(repair(editable, tmp_path / "out").report.rejections)
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["report"]


def test_an_accepted_checkpoint_is_left_as_it_is_unless_headroom_is_asked_for(rounded, tmp_path):
    result = repair(rounded, tmp_path)
    assert result.accepted and result.report.repair is None and contents(result.weights) == contents(rounded)
    with pytest.raises(api.BadInput, match="overwrite=true"):
        repair(rounded, tmp_path)
    with pytest.raises(api.BadInput, match="would replace it"):
        repair(result.weights, tmp_path, "overwrite=true")


@pytest.mark.mostly_slow
@pytest.mark.parametrize("format", ["dense", "shuffled", *FORMATS])
@pytest.mark.parametrize(("heads", "kv_heads"), [(8, 4), (12, 3), (12, 4)])
def test_padding_keeps_the_function(tmp_path, format, heads, kv_heads):
    sizes = {"hidden_size": 192, "num_attention_heads": 6, "num_key_value_heads": 3, "num_hidden_layers": 1}
    folder = save_random_model(tmp_path / "source", attention_bias=True, **sizes)
    if format == "shuffled":
        write_gptq(folder, shuffle=True, sym=False)
    elif format != "dense":
        folder = quantize(
            folder, tmp_path / "run", "method=rtn", f"format={format}", "sym=false", "validate.engines=[]"
        ).weights
    model, padded = StoredModel(folder), tmp_path / "padded"
    padded.mkdir()
    sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": 32, "intermediate_size": 320}
    write_repaired(model, [], sizes, dict(model.spec.stored_config), padded, lambda shards: None)
    assert not list(StoredModel(padded).defects())
    read = their_logits if format in ("dense", "compressed-tensors") else our_logits
    torch.testing.assert_close(read(padded, some_tokens()), our_logits(folder, some_tokens()), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("config", "group_size", "tps", "always", "expected"),
    [
        (("qwen2", 8192, 29568, 64, 8), 128, [1, 2, 4, 8], False, {"intermediate_size": 29696}),
        (("qwen2", 8192, 29568, 64, 8), 32, [1, 2], False, {}),
        (("llama", 576, 1536, 9, 3), 32, [1, 2], False, {}),
        (
            ("llama", 576, 1536, 9, 3),
            32,
            [1, 2],
            True,
            {"num_attention_heads": 12, "num_key_value_heads": 4, "head_dim": 64},
        ),
        (("qwen2", 3584, 18944, 28, 4), 128, [8], True, None),
    ],
)
def test_the_least_padding_is_chosen(config, group_size, tps, always, expected):
    keys = ("model_type", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
    spec = ModelSpec(dict(zip(keys, config, strict=True), num_hidden_layers=2))
    schemes = {name: QuantizeSettings(group_size=group_size).main_scheme for name, _ in spec.linears()}
    assert padded_sizes(spec, schemes, ["vllm"], tps, always) == expected


@pytest.mark.mostly_slow
@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_quantize_pads_before_solving(tmp_path, method):
    source = save_random_model(tmp_path / "source", "qwen2", intermediate_size=200)
    with pytest.raises(api.BadInput, match="does not divide"):
        quantize(source, tmp_path / "run")
    result = quantize(
        source, tmp_path / "run", f"method={method}", "repair.enabled=true", "validate.enabled=true", RANDOM_WEIGHTS
    )
    assert result.accepted, result.report.rejections
    assert result.report.repair["rewrites"][0]["sizes"] == {"intermediate_size": 224}


@pytest.mark.slow
def test_a_rejected_run_is_repaired_without_quantizing_again(trained, tmp_path, monkeypatch):
    scale_residual(hot := copy_model(trained, tmp_path / "hot"), 2**16)
    assert quantize(hot, tmp_path / "run", "validate.enabled=true").verdict == "rejected"
    monkeypatch.setattr("quantgate.commands.weights.quantize_model", None)
    repaired = quantize(hot, tmp_path / "run", "validate.enabled=true", "repair.enabled=true")
    assert repaired.accepted and sorted(path.name for path in repaired.folder.iterdir()) == ["checkpoint", "report"]
    again = quantize(hot, tmp_path / "run", "validate.enabled=true")
    assert again.accepted and again.report.files == repaired.report.files
    assert again.report.repair["rewrites"] == repaired.report.repair["rewrites"]
