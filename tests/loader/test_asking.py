"""The gate and `quantize` with the real loader."""

import json

import pytest

from quantgate import api
from quantgate.engines.loader.asking import question
from quantgate.model.storage.stored import StoredModel

from testing.editing import copy_model, edit_json, edit_tensors
from testing.helpers import audit_report, messages, quantize
from testing.library_checkpoints import compress
from testing.tiny_types import CURRENT_TYPES, FAMILY_SIZES, save_current_type, save_random_model

pytestmark = pytest.mark.loader
# vLLM has attention kernels only for the true sizes of a latent.
TRUE_LATENT = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
QWEN_72B = {
    "model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"], "hidden_size": 8192, "intermediate_size": 29568,
    "num_attention_heads": 64, "num_key_value_heads": 8, "num_hidden_layers": 2,
}  # fmt: skip


def answer(loader, folder, tp=1):
    with question(loader, StoredModel(folder), is_planned=False) as asked:
        return asked.answer(tp, ["bf16"])


@pytest.mark.parametrize("fitted", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("model_type", CURRENT_TYPES)
def test_the_default_output_of_each_type_loads_whole_and_so_does_a_fitted_one(
    loader_on, tmp_path, monkeypatch, model_type, fitted
):
    monkeypatch.setattr("quantgate.commands.fitting.MOST_PREDICTED_KL", 100)
    sizes = TRUE_LATENT if "kv_lora_rank" in CURRENT_TYPES[model_type] else {}
    sizes = sizes | ({"index_head_dim": 128} if "index_head_dim" in CURRENT_TYPES[model_type] else {})
    source = save_current_type(tmp_path / "source", model_type, **sizes)
    weights = quantize(source, tmp_path / "run", "method=rtn", "validate.loader=none").weights
    if fitted:
        keys = [f"fit.gib={StoredModel(weights).tensors.nbytes / 2**30}", f"calibration.data={__file__}"]
        weights = quantize(source, tmp_path / "fit", "method=rtn", "validate.loader=none", *keys).weights
    found = answer(loader_on("sm90"), weights)
    assert not found.faults and not found.doubt, found


@pytest.mark.parametrize(
    ("lost", "says"),
    [("mlp.down_proj", "never loads model.layers.1.mlp.down_proj.scales"), ("self_attn.k_proj", "only 75% of")],
)
def test_scales_that_are_lost_show(loader_on, editable, lost, says):
    with edit_tensors(editable) as tensors:
        del tensors[f"model.layers.1.{lost}.scales"]
    (fault,) = answer(loader_on("sm90"), editable).faults
    assert says in fault.reason


def test_scales_that_split_unevenly_are_refused_in_the_plan(loader_on, loader_python, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN_72B))
    keys = [f"model={tmp_path}", "device=h100", "format=gptq", f"validate.loader={loader_python}"]
    rows = api.plan("smollm2-135m-g32", [*keys, "validate.tp=[1,4]"]).engines[:2]
    assert [(row["loads"], row["basis"]) for row in rows] == [("yes", "loader")] * 2
    with pytest.raises(api.BadInput, match="TP=8"):
        api.plan("smollm2-135m-g32", [*keys, "validate.tp=[8]"])


def test_the_gate_rejects_by_the_loader_what_the_rules_do_not_know(loader_python, tmp_path):
    source = save_random_model(tmp_path / "source", "helium", head_dim=32, pad_token_id=None)
    keys = ("method=rtn", "format=compressed-tensors", "modules.skip=[q_proj]", "validate.loader=none")
    weights = quantize(source, tmp_path / "run", *keys).weights
    assert not audit_report(weights, f"validate.loader={loader_python}").rejections
    with edit_json(broken := copy_model(weights, tmp_path / "broken")) as config:
        config["quantization_config"]["config_groups"]["group_0"]["targets"] += ["Embedding"]
    assert not audit_report(broken, "validate.loader=none").rejections
    assert "embed_tokens" in messages(audit_report(broken, f"validate.loader={loader_python}").rejections)


def test_the_loader_runs_no_code_of_a_checkpoints(loader_on, editable, tmp_path):
    (editable / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with edit_json(editable) as config:
        config |= {"auto_map": {"AutoConfig": "custom.Config", "AutoModel": "custom.Model"}, "architectures": ["Model"]}
    assert not answer(loader_on("sm90"), editable).faults and not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("keys", "hardware"),
    [
        ("fit.gib=0.0012 effort=max", "sm80"),
        ("fit.gib=0.0009 effort=fast", "sm90"),
        ("modules.bits=[lm_head:4] method=rtn", "sm90"),
        ("modules.bits=[lm_head:5,embed_tokens:4] sym=false method=rtn", "sm90"),
        ("scheme=W4A8 method=rtn", "sm80"),
        ("scheme=W4AFP8 method=rtn", "sm90"),
    ],
)
def test_mixed_bits_a_packed_head_and_rounded_activations_load_whole(loader_on, tmp_path, keys, hardware):
    source = save_random_model(tmp_path / "source", hidden_size=256, intermediate_size=512, num_key_value_heads=4)
    settings = [f"validate.hardware={hardware}", "validate.loader=none", "validate.enabled=true", "validate.quick=true"]
    result = quantize(
        source, tmp_path / "run", *keys.split(), *settings, "validate.tp=[1,2]", "validate.language=false"
    )
    assert "fit" not in keys or len({scheme.bits for scheme in StoredModel(result.weights).schemes.values()}) > 2
    for tp in (1, 2):
        found = answer(loader_on(hardware), result.weights, tp)
        assert not found.faults and not found.doubt, found


@pytest.mark.parametrize(
    ("model_type", "preset", "hardware", "loads"),
    [
        ("llama", "W4AFP8", "sm80", False),
        ("mixtral", "W4AFP8", "sm90", True),
        ("mixtral", "W4A8", "sm90", False),
        ("llama", "MXFP8", "sm90", True),
    ],
)
def test_the_rules_for_rounded_activations_agree_with_it(loader_on, tmp_path, model_type, preset, hardware, loads):
    sizes = FAMILY_SIZES[model_type] | {"hidden_size": 256, "intermediate_size": 256}
    source = save_random_model(tmp_path / "source", model_type, **sizes)
    if preset == "MXFP8":
        weights = compress(source, tmp_path / "run", {preset: ["Linear"]})
    else:
        weights = quantize(source, tmp_path / "run", f"scheme={preset}", "method=rtn", "validate.engines=[]").weights
    by_rules = audit_report(weights, f"validate.hardware={hardware}", "validate.loader=none").rejections
    assert (not answer(loader_on(hardware), weights).faults, not by_rules) == (loads, loads)


def test_a_heads_zero_points_must_fill_whole_words(loader_on, tmp_path):
    keys = ["modules.bits=[lm_head:4]", "sym=false", "method=rtn", "validate.engines=[]"]
    weights = quantize(save_random_model(tmp_path / "source", vocab_size=1033), tmp_path / "run", *keys).weights
    assert "weight_zero_point" in answer(loader_on("sm90"), weights).faults[0].reason
    assert "whole 32-bit words" in messages(audit_report(weights, "validate.loader=none").rejections)
