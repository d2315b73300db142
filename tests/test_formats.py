import json

import pytest
import torch

from quantgate.model.storage.stored import StoredModel

from testing.editing import copy_model, load_tensors, write_gptq
from testing.helpers import our_logits, quantize, some_tokens, their_logits
from testing.tiny_types import save_random_model

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    "options",
    [
        {"bits": 2, "sym": False, "v2": True},
        {"bits": 3, "sym": False},
        {"bits": 3, "shuffle": True, "v2": True},
        {"bits": 4, "sym": False, "shuffle": True},
        {"bits": 4, "group_size": 96},
        {"bits": 8, "group_size": -1},
    ],
    ids=str,
)
def test_gptq_files_from_another_writer_are_read_exactly(qwen, tmp_path, options):
    folder = copy_model(qwen, tmp_path / "model")
    meant = write_gptq(folder, **options)
    model = StoredModel(folder)
    assert not list(model.defects())
    for module, weight in meant.items():
        assert torch.equal(model.dense(module, CPU).double(), weight)


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    "overrides",
    [[], ["sym=false"], ["bits=8", "group_size=-1"], ["bits=8", "sym=false", "group_size=64"], ["method=awq"]],
    ids=str,
)
def test_transformers_reads_our_compressed_tensors(qwen, tmp_path, overrides):
    folder = quantize(qwen, tmp_path, "format=compressed-tensors", *overrides).weights
    tokens = some_tokens()
    torch.testing.assert_close(our_logits(folder, tokens), their_logits(folder, tokens), atol=1e-4, rtol=0)


@pytest.mark.parametrize("sym", ["true", "false"])
def test_the_three_formats_hold_the_same_weights(qwen, tmp_path, sym):
    models = [
        StoredModel(
            quantize(qwen, tmp_path / name, "method=rtn", f"format={name}", f"sym={sym}", "validate.engines=[]").weights
        )
        for name in ("gptq", "awq", "compressed-tensors")
    ]
    for module in models[0].schemes:
        assert all(torch.equal(model.dense(module, CPU), models[0].dense(module, CPU)) for model in models[1:])


def test_symmetric_gptq_has_the_zero_words_and_groups_that_engines_expect(qwen, tmp_path):
    folder = quantize(qwen, tmp_path, "desc_act=true").weights
    tensors = load_tensors(folder)
    assert (tensors["model.layers.1.mlp.down_proj.qzeros"] == 0x77777777).all()
    assert tensors["model.layers.1.mlp.down_proj.g_idx"].tolist() == [k // 32 for k in range(256)]
    assert json.loads((folder / "config.json").read_text())["quantization_config"]["desc_act"] is False


def test_dynamic_groups_write_a_shuffled_g_idx(qwen, tmp_path):
    folder = quantize(qwen, tmp_path, "static_groups=false", "validate.engines=[transformers]").weights
    groups = load_tensors(folder)["model.layers.1.mlp.down_proj.g_idx"].tolist()
    assert groups != sorted(groups) == [k // 32 for k in range(256)]
    assert json.loads((folder / "config.json").read_text())["quantization_config"]["desc_act"] is True


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_checkpoint_keeps_what_the_source_had(tmp_path, dtype):
    source = save_random_model(tmp_path / "source", "qwen2", dtype)
    (source / "modeling_custom.py").write_text("raise SystemExit")
    folder = quantize(source, tmp_path / "run").weights
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json"):
        assert (folder / name).read_bytes() == (source / name).read_bytes()
    assert not list(folder.glob("*.py"))
    before, after = (json.loads((path / "config.json").read_text()) for path in (source, folder))
    assert before.items() <= after.items()
    tensors = load_tensors(folder)
    for name, tensor in load_tensors(source).items():
        if not name.endswith("_proj.weight"):
            assert tensors[name].dtype == dtype and torch.equal(tensors[name], tensor)
