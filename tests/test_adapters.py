"""LoRA adapters as sources, against PEFT itself."""

import shlex
import subprocess
import sys

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from quantgate import api
from quantgate.core.progress import Progress
from quantgate.model.run.attention import Span
from quantgate.model.run.runner import Runner
from quantgate.model.storage.adapted import locate_source
from quantgate.model.storage.lora import Adapter
from quantgate.model.storage.source import open_source, source_spec

from testing.editing import copy_model, edit_json, edit_tensors, load_tensors
from testing.helpers import contents, quantize, some_tokens
from testing.tiny_types import auto_class, save_random_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
QUIET, LINEARS, TABLES = Progress(visible=False), {"target_modules": "all-linear"}, ["embed_tokens", "lm_head"]
# Each has PEFT's keys, and the number of tokens to add.
VARIANTS = {
    "plain": (LINEARS, 0),
    "rsLoRA and patterns": (
        LINEARS | {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"1\.mlp\..*": 3}},
        0,
    ),
    "DoRA": ({"target_modules": ["q_proj", "down_proj", "embed_tokens"], "use_dora": True}, 0),
    "head alone": ({"target_modules": ["lm_head"]}, 0),
    "embedding, kept tied": ({"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, 0),
    "saved modules": ({"modules_to_save": ["embed_tokens", "norm"]}, 0),
    "saved, kept tied": ({"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, 0),
    "added tokens": ({}, 8),
    "added tokens, saved": ({"modules_to_save": TABLES}, 8),
    "added tokens, saved head": ({"modules_to_save": ["lm_head"]}, 8),
    "trainable tokens": ({"trainable_token_indices": [7, 3]}, 0),
    "added trainable tokens": ({"trainable_token_indices": {"embed_tokens": [1025, 3]}}, 8),
}


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    """In fp32, so that a merge is exact. The second has biases and a head of its own."""
    return {
        name: save_random_model(tmp_path_factory.mktemp(name), kind, torch.float32, tie_word_embeddings=name == "tied")
        for name, kind in (("tied", "llama"), ("untied", "qwen2"))
    }


def save_adapter(base, folder, added=0, dtype=torch.float32, kind=None, size=0.05, **keys):
    """Return PEFT's model, with random values in all that it would train."""
    torch.manual_seed(0)
    model = (kind or auto_class(AutoConfig.from_pretrained(base))).from_pretrained(base, dtype=dtype)
    if added:
        (tokenizer := AutoTokenizer.from_pretrained(base)).add_tokens([f"<new{number}>" for number in range(added)])
        tokenizer.save_pretrained(folder)
        model.resize_token_embeddings(model.config.vocab_size + added, mean_resizing=False)
    keys = {"task_type": "CAUSAL_LM", "r": 4, "lora_alpha": 12, "target_modules": ["q_proj"]} | keys
    model = get_peft_model(model, LoraConfig(**keys)).eval()
    for weight in (weight for weight in model.parameters() if weight.requires_grad):
        weight.data += size * torch.randn_like(weight)
    model.save_pretrained(folder)
    return model


@torch.no_grad()
def assert_same_function(adapter, theirs):
    location = locate_source(str(adapter), QUIET)
    model, tokens = open_source(location.folder), [3, 7, *some_tokens(20)]
    tokens += [model.spec.vocabulary - 1] * (model.spec.vocabulary > 1024)
    runner = Runner(model, torch.float32, torch.device("cpu"))
    ours = runner.logits(runner.forward([Span(len(tokens))], tokens))
    torch.testing.assert_close(ours, theirs(input_ids=torch.tensor([tokens])).logits[0], atol=2e-4, rtol=1e-4)
    return model.spec


@pytest.mark.parametrize("base", ["tied", pytest.param("untied", marks=pytest.mark.slow)])
@pytest.mark.parametrize("variant", VARIANTS)
def test_the_merged_model_computes_what_peft_does(bases, tmp_path, base, variant):
    keys, added = VARIANTS[variant]
    spec = assert_same_function(tmp_path, save_adapter(bases[base], tmp_path, added, **keys))
    undoes_tie = variant in ("DoRA", "head alone", "saved modules", "added tokens, saved", "added tokens, saved head")
    assert spec.tied == (base == "tied" and not undoes_tie)


@pytest.mark.parametrize("keys", [{"bias": "all"}, {"lora_bias": True, "use_rslora": True}], ids=str)
def test_biases_are_merged(bases, tmp_path, keys):
    assert_same_function(tmp_path, save_adapter(bases["untied"], tmp_path, **keys))


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("model_type", "keys"),
    [
        ("gpt2", {"target_modules": ["c_attn", "c_proj"], "use_dora": True}),
        ("phi3", LINEARS),
        ("gemma3", {"target_modules": ["q_proj", "down_proj"]}),
        ("qwen3_5", {"target_modules": ["down_proj", "in_proj_qkv"], "kind": AutoModelForCausalLM}),
    ],
)
def test_other_types_and_the_text_model_of_a_wrapper(of_type, tmp_path, model_type, keys):
    if model_type == "gpt2":
        source = save_random_model(tmp_path / "base", "gpt2")
    else:
        source = copy_model(of_type(model_type), tmp_path / "base")
    auto_class(AutoConfig.from_pretrained(source)).from_pretrained(source, dtype=torch.float32).save_pretrained(source)
    assert_same_function(tmp_path / "adapter", save_adapter(source, tmp_path / "adapter", **keys))


def test_rounding_an_adapter_gives_the_weights_of_rounding_pefts_merge(trained, tmp_path):
    model = save_adapter(trained, tmp_path / "run" / "checkpoint-30", 0, torch.bfloat16, **LINEARS)
    (tmp_path / "run" / "checkpoint-4").mkdir()
    model.merge_and_unload().save_pretrained(copy_model(trained, tmp_path / "merged"))
    ours, theirs = (
        load_tensors(quantize(tmp_path / name, tmp_path / f"{name}.out", "method=rtn").weights)
        for name in ("run", "merged")
    )
    assert ours.keys() == theirs.keys()
    # The order of an fp32 sum can tip a rare value over to the next in bf16.
    assert min(float((ours[name] == theirs[name]).float().mean()) for name in ours) > 0.99
    assert not (tmp_path / "run.out" / "unvalidated" / "adapter_config.json").exists()


@pytest.mark.slow
def test_an_adapter_on_the_hub_is_gated_against_its_merge_and_never_pushed_over_its_base(hub, trained, tmp_path):
    save_adapter(trained, adapter := tmp_path / "adapter", 0, torch.bfloat16, size=0.02, **LINEARS)
    hub.commit("org/base", contents(trained)), hub.commit("org/local", contents(adapter))
    with pytest.raises(api.BadInput, match="names the folder"):
        api.plan("org/local")
    with edit_json(adapter, "adapter_config.json") as config:
        config["base_model_name_or_path"] = "org/base"
    hub.commit("org/adapter", contents(adapter))
    keys = ["method=rtn", "bits=8", "validate.enabled=true"]
    result = quantize("org/adapter", tmp_path / "run", *keys)
    assert result.accepted and result.report.source["base"] == "org/base"
    ranking = [api.compare([result.folder], [f"output={tmp_path}/c", *key]) for key in ([], ["source=org/base"])]
    assert 10 * ranking[0].standings[0].kl < ranking[1].standings[0].kl
    assert "source model's repository" in api.push(result.folder, ["repo=org/base"]).refusal


@pytest.mark.slow
def test_saved_tables_may_be_larger_than_the_limit_on_reading_a_config(tmp_path, monkeypatch):
    base = save_random_model(tmp_path / "base", vocab_size=1 << 16, tie_word_embeddings=True)
    save_adapter(base, tmp_path / "adapter", modules_to_save=TABLES)
    spec = source_spec(base)
    monkeypatch.setattr("quantgate.core.guard.EXTRA_BYTES", 16 << 20)
    assert not Adapter(tmp_path / "adapter", spec).stays_tied


def test_another_adapter_or_base_makes_other_weights(trained, tmp_path):
    save_adapter(trained, adapter := tmp_path / "adapter")
    first = quantize(adapter, tmp_path / "run", "method=rtn").report.files
    assert quantize(adapter, tmp_path / "run", "method=rtn").report.files == first
    with edit_tensors(base := copy_model(trained, tmp_path / "base")) as tensors:
        tensors["model.norm.weight"] *= 2
    with pytest.raises(api.BadInput, match="another source"):
        quantize(adapter, tmp_path / "run", "method=rtn", f"base={base}")
    with edit_json(adapter, "adapter_config.json") as config:
        config["lora_alpha"] = 1
    with pytest.raises(api.BadInput, match="another source"):
        quantize(adapter, tmp_path / "run", "method=rtn")


@pytest.mark.parametrize(
    ("change", "says"),
    [
        ({"peft_type": "IA3"}, "peft_type='IA3' is not supported"),
        ({"task_type": "SEQ_CLS"}, "task_type"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa"),
        ({"target_parameters": ["mlp.experts.down_proj"]}, "target_parameters"),
        ({"a_later_variant": {"scale": 2}}, "a_later_variant"),
        ({"use_dora": True}, "use_dora"),
        ({"lora_alpha": "high"}, "adapter_config.json is damaged"),
        ({"alpha_pattern": {"(": 2}}, "adapter_config.json is damaged"),
        ({"base_model_name_or_path": "/gone"}, "no folder /gone.*base="),
        ({"base_model_name_or_path": None}, "names no base"),
    ],
    ids=str,
)
def test_what_cannot_be_merged_is_refused_by_name(trained, tmp_path, change, says):
    save_adapter(trained, tmp_path)
    with edit_json(tmp_path, "adapter_config.json") as config:
        config |= change
    with pytest.raises(api.BadInput, match=says):
        api.plan(tmp_path)


@pytest.mark.parametrize(
    ("sizes", "says"), [({"hidden_size": 64}, "do not fit"), ({"num_hidden_layers": 1}, "does not store")]
)
def test_an_adapter_of_another_base_is_refused(bases, tmp_path, sizes, says):
    save_adapter(bases["tied"], tmp_path / "adapter")
    other = save_random_model(tmp_path / "other", "llama", **sizes)
    with pytest.raises(api.BadInput, match=says):
        quantize(tmp_path / "adapter", tmp_path / "run", "method=rtn", f"base={other}", "validate.engines=[]")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["adapter_model", "model"])
def test_the_command_for_pickled_weights_converts_them(trained, tmp_path, name):
    folder = tmp_path / "my model"
    save_adapter(trained, folder) if name == "adapter_model" else copy_model(trained, folder)
    torch.save(load_tensors(folder), folder / ("pytorch_model.bin" if name == "model" else f"{name}.bin"))
    (folder / f"{name}.safetensors").unlink()
    with pytest.raises(api.BadInput, match="pickled") as refusal:
        api.plan(folder)
    _, *arguments = shlex.split(str(refusal.value).rpartition("| ")[2])
    subprocess.run([sys.executable, *arguments], cwd=tmp_path, check=True)
    assert quantize(tmp_path / arguments[-1], tmp_path / "run", "method=rtn").weights.is_dir()
