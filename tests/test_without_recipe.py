"""A model as people have it, and keys as they know them."""

import json
import re

import pytest
import torch

from quantgate import api
from quantgate.cli import main
from quantgate.config.compose import load_recipe
from quantgate.core.cards import CARDS

from testing.editing import copy_model, edit_json, edit_tensors, load_tensors
from testing.helpers import contents, kl, quantize, some_tokens, their_logits
from testing.tiny_types import save_random_model

ROUNDING = ("method=rtn", "validate.enabled=false")


def test_a_folder_needs_no_recipe_and_leaves_one_that_makes_the_same_weights(trained, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model = copy_model(trained, tmp_path / "my ${model}")
    assert (
        main(["quantize", str(model), *ROUNDING, "validate.serve=x --api-key secret123 {checkpoint}{dtype}{port}"]) == 0
    )
    assert re.search("Settings: .*method=rtn.* group_size=32 .*format=gptq", capsys.readouterr().err)
    recipe = (run := tmp_path / "outputs" / "my ${model}-W4A16") / "recipe.yaml"
    assert not any(b"secret123" in content for content in contents(run).values())
    made = contents(run / "unvalidated")
    assert contents(api.quantize(recipe, ["output=other"]).weights) == made
    api.quantize(model, [*ROUNDING, "validate.min_headroom=3"])
    assert "min_headroom: 3" in recipe.read_text()
    recipe.write_text(edited := recipe.read_text() + "effort: fast\n")
    api.quantize(model, ROUNDING)
    assert recipe.read_text() == edited


def test_a_shipped_recipe_wins_over_a_folder_of_its_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("smollm2-135m-g32", "mine"):
        (tmp_path / name).mkdir()
    assert [load_recipe(name).model for name in ("smollm2-135m-g32", "mine")] == [
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "mine",
    ]
    assert load_recipe("org/name", ["calibration=ultrachat", "solver=awq"]).calibration.samples == 256


@pytest.mark.parametrize(
    ("address", "revision"),
    [
        ("https://huggingface.co/org/na.me", None),
        ("hf.co/org/na.me/", None),
        ("https://huggingface.co/org/na.me/tree/main?library=vllm#top", None),
        ("https://huggingface.co/org/na.me/tree/refs%2Fpr%2F3", "refs/pr/3"),
        ("https://huggingface.co/org/na.me/blob/v2/config.json", "v2"),
    ],
)
def test_the_address_of_a_models_page_names_it(address, revision):
    recipe = load_recipe(address)
    assert (recipe.model, recipe.revision, recipe.output) == ("org/na.me", revision, "outputs/na.me-W4A16")


@pytest.mark.parametrize(
    "address",
    [
        "https://me:secret@example.org/a/b",
        "https://huggingface.co/datasets/a",
        "https://hf.co/a/b/tree/main/sub",
        "http://[/",
    ],
)
def test_other_addresses_are_refused(address):
    with pytest.raises(api.BadInput, match="not that of a model's page") as refusal:
        load_recipe(address)
    assert "secret" not in str(refusal.value)


def plan_for(tmp_path, sizes, *keys):
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "max_position_embeddings": 4096} | sizes
    (tmp_path / "config.json").write_text(json.dumps(config))
    return dict(entry.split("=") for entry in api.plan(tmp_path, ["device=h100", *keys]).settings)


def test_a_large_model_gets_larger_groups_and_enough_tokens(trained, tmp_path):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
    chosen = plan_for(tmp_path, sizes)
    assert (chosen["group_size"], chosen["calibration.data"], chosen["calibration.samples"]) == ("128", "self", "224")
    chosen = plan_for(copy_model(trained, tmp_path / "chat"), sizes, "calibration.length=1024")
    assert "ultrachat" in chosen["calibration.data"] and chosen["calibration.length"] == "1024"


@pytest.mark.parametrize(("inner", "size"), [(256, 128), (192, 64), (96, 32), (80, 16), (72, -1)])
def test_a_group_size_that_nobody_chose_divides_the_model(tmp_path, inner, size):
    sizes = {"hidden_size": 128, "intermediate_size": inner, "num_hidden_layers": 1, "num_attention_heads": 2}
    keys = ["scheme=w4a16", "validate.engines=[]", "repair.enabled=false"]
    chosen = plan_for(tmp_path, sizes, *keys)
    assert (int(chosen["group_size"]), chosen["bits"], chosen["format"]) == (size, "4", "compressed-tensors")
    (recipe := tmp_path / "recipe.yaml").write_text(f"model: {tmp_path}")
    assert api.plan(recipe, keys).output_bytes == api.plan(recipe, [*keys, f"group_size={size}"]).output_bytes
    with pytest.raises(api.BadInput, match="does not divide"):
        api.plan(tmp_path, [*keys, "group_size=1024"])


def test_a_trainers_folder_of_a_compiled_model_is_its_last_checkpoint(trained, rounded, tmp_path):
    (tmp_path / "run" / "checkpoint-900").mkdir(parents=True)
    with edit_tensors(copy_model(trained, tmp_path / "run" / "checkpoint-1000")) as tensors:
        for name in list(tensors):
            tensors[f"_orig_mod.{name}"] = tensors.pop(name)
    assert contents(quantize(tmp_path / "run", tmp_path / "out", "method=rtn").weights) == contents(rounded)


@pytest.mark.parametrize(("dtypes", "dtype"), [("auto", torch.bfloat16), ("fp16", torch.float16)])
def test_an_fp32_source_is_stored_as_it_will_be_served(tmp_path, dtypes, dtype):
    source = save_random_model(tmp_path / "source", "qwen2", torch.float32)
    keys = ["method=rtn", "bits=8", "format=compressed-tensors", "modules.skip=[o_proj]", f"validate.dtypes=[{dtypes}]"]
    weights = quantize(source, tmp_path / "run", *keys).weights
    floats = {name: tensor for name, tensor in load_tensors(weights).items() if tensor.is_floating_point()}
    assert {tensor.dtype for name, tensor in floats.items() if "scale" not in name} == {dtype}
    assert getattr(torch, json.loads((weights / "config.json").read_text())["dtype"]) == dtype
    assert kl(their_logits(source, some_tokens()), their_logits(weights, some_tokens())) < 2e-3


@pytest.mark.parametrize("command", [api.plan, api.validate])
@pytest.mark.parametrize(
    ("change", "says"),
    [
        ({"quantization": {"bits": 4, "group_size": 64}, "quantization_config": {"bits": 4, "group_size": 64}}, "MLX"),
        ({"quantization": {"bits": 4, "group_size": 64}}, "MLX"),
        ({"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}}, "bitsandbytes"),
        ({"model_type": "bert"}, "an encoder"),
        ("model.Q4_K_M.gguf", "GGUF"),
        ("pytorch_model-00001-of-00002.bin", "pickled"),
    ],
    ids=str,
)
def test_other_kinds_of_model_are_named(hub, trained, tmp_path, command, change, says):
    folder = copy_model(trained, tmp_path / "model")
    if isinstance(change, str):
        (folder / "model.safetensors").rename(folder / change)
    else:
        with edit_json(folder) as config:
            config |= change
    hub.commit("org/model", contents(folder))
    for name in (folder, "org/model"):
        with pytest.raises(api.BadInput, match=says):
            command(name, [f"output={tmp_path / 'run'}"])


@pytest.mark.parametrize(
    ("name", "hardware"),
    [
        ("rtx4090", "sm89"), ("NVIDIA GeForce RTX 3080 Ti", "sm86"), ("A100-SXM4-80GB", "sm80"), ("A10G", "sm86"),
        ("NVIDIA H100 80GB HBM3", "sm90"), ("Tesla T4", "sm75"), ("MI300X", "rocm"), ("sm_120", "sm120"),
        ("cpu", "cpu"),
        *((name, "sm{}{}".format(*card.capability)) for name, card in CARDS.items()),
    ],
)  # fmt: skip
def test_a_card_is_known_by_its_name(name, hardware):
    assert load_recipe("org/name", [f"validate.hardware={name}"]).validate.hardware == hardware


@pytest.mark.parametrize(
    ("key", "hint"),
    [
        ("groupsize=32", "group_size"), ("dtype=bf16", "validate.dtypes"), ("validate.bits=8", "bits"),
        ("tp=2", "validate.tp"), ("method=gtpq", "gptq"), ("trust_remote_code=true", None), ("validate.zebra=1", None),
        ("scheme=Q4_K_M", None), ("tensor_parallel_size=2", None),
    ],
)  # fmt: skip
def test_a_hint_is_given_only_if_it_is_near(key, hint):
    with pytest.raises(api.BadInput) as refusal:
        load_recipe("org/name", [key])
    assert re.findall(r"Nearest: ([\w.]*\w)", str(refusal.value)) == [hint] * bool(hint)


@pytest.mark.parametrize(
    ("command", "has", "lacks"),
    [
        ("quantize", "group_size=128", "tolerance"),
        ("validate", "validate.tp=[1,2]", "bits="),
        ("push", "private=true", "tp="),
    ],
)
def test_help_lists_a_commands_keys_with_their_defaults(capsys, command, has, lacks):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    listed = capsys.readouterr().out.partition("defaults")[2]
    assert has in listed.split() and lacks not in listed
