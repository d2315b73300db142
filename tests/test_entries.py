"""AWQ, repair and padding for the types that wrap a text model or mix tokens without attention."""

import re

import pytest
import torch
from transformers import AutoConfig

from quantgate import api
from quantgate.model.storage.inventory import respelled
from quantgate.model.storage.stored import StoredModel
from quantgate.validate.static.weights import WeightComparison

from editing import copy_model, edit_json, edit_tensors, load_tensors
from helpers import SMALL_JOB, kl, mostly_slow, our_logits, quantize, some_tokens, their_logits
from tiny_types import auto_class, save_current_type

ENTRIES = (
    "qwen3_5", "qwen3_5_moe", "qwen3_next", "qwen3_vl", "gemma3", "gemma4", "mistral3", "glm4_moe", "deepseek_v3",
    "granitemoehybrid",
)  # fmt: skip
FP16 = ("validate.language=false", "validate.dtypes=[fp16]", "validate.tp=[1]")
PROJECTORS = r"(merger|merger_list\.\d)\.linear_fc2|mm_input_projection|embedding_projection|projector\.linear_2"
CPU = torch.device("cpu")


def repair(folder, source, output):
    result = api.repair(folder, [f"output={output}", f"validate.source={source}", *FP16])
    assert result.accepted and result.report.repair["rejected_before"], result.report.rejections
    return result


@pytest.mark.parametrize("model_type", mostly_slow(ENTRIES, "gemma4", "qwen3_5_moe", "deepseek_v3"))
def test_awq_moves_factors_that_cancel_and_that_the_audit_undoes(current, tmp_path, model_type):
    source = current(model_type)
    weights = quantize(source, tmp_path, "method=awq", "bits=8", "effort=fast", *SMALL_JOB).weights
    before, after = load_tensors(source), load_tensors(weights)
    assert any(not torch.equal(before[name], after[name]) for name in before if name.endswith("input_layernorm.weight"))
    # The median leaves out the few tokens that rounding sends to another expert.
    exact, found = their_logits(source, some_tokens()), our_logits(weights, some_tokens())
    assert ((found - exact).norm(dim=1) / exact.norm(dim=1)).median() < 0.04
    assert not WeightComparison(StoredModel(weights), StoredModel(source), CPU).findings


@pytest.mark.parametrize(
    "model_type", mostly_slow(["qwen3_5", "gemma4", "deepseek_v3", "granitemoehybrid", "gpt_oss"], "qwen3_5")
)
def test_no_tensor_escapes_the_comparison_with_the_source(current, model_type, monkeypatch):
    source, model = StoredModel(current(model_type)), StoredModel(current(model_type))
    load, names = (
        model.tensors.load,
        [
            name
            for name in model.tensors.headers
            if ".experts.0" in name or "experts." not in name or name.endswith("_proj")
        ],
    )
    for victim in (name for name in names if "layers.1." not in name and "layers.3." not in name and "vis" not in name):

        def damaged(name, rows=slice(None), victim=victim):
            return (load(name).flip(-1) * -1.5 if name == victim else load(name))[rows]

        monkeypatch.setattr(model.tensors, "load", damaged)
        assert any(found.severity == "reject" for found in WeightComparison(model, source, CPU).findings), victim


@pytest.mark.parametrize(
    ("model_type", "kind", "changes"),
    [
        ("qwen3_5", "norm", {"linear_attn.norm": 2**16, "linear_attn.out_proj": 2**-16}),
        ("qwen3_next", "inner", {"v_proj": 2**16, "o_proj": 2**-16}),
        ("qwen3_5_moe", "inner", {"shared_expert.up_proj": 2**16, "shared_expert.down_proj": 2**-16}),
        ("deepseek_v3", "norm", {"kv_a_layernorm": 2**15, "kv_b_proj": 2**-15}),
        ("granitemoehybrid", "norm", {"mamba.norm": 2**15, "mamba.out_proj": 2**-15}),
        ("glm4_moe", "scores", {"k_norm": 2**15, "q_norm": 2**-15}),
        ("gemma4", "inner", {"mlp.up_proj": 2**15, "mlp.down_proj": 2**-15}),
    ],
)
@pytest.mark.slow
def test_hot_channels_are_cured_exactly(current, tmp_path, model_type, kind, changes):
    with edit_tensors(hot := copy_model(source := current(model_type), tmp_path / "hot")) as tensors:
        for part, factor in changes.items():
            for name in (name for name in tensors if f".{part}." in name and "vis" not in name):
                tensors[name] *= factor
    result = repair(hot, source, tmp_path / "out")
    assert {rewrite["kind"] for rewrite in result.report.repair["rewrites"]} == {kind}
    torch.testing.assert_close(their_logits(result.weights, some_tokens()), their_logits(source, some_tokens()))


def test_a_hot_value_of_latent_attention_is_cured(current, tmp_path):
    with edit_tensors(hot := copy_model(source := current("deepseek_v3"), tmp_path / "hot")) as tensors:
        # Each head has 32 outputs for its keys, and then 32 for its values.
        tensors["model.layers.1.self_attn.kv_b_proj.weight"].view(4, 64, -1)[:, 32:] *= 2**16
        tensors["model.layers.1.self_attn.o_proj.weight"] *= 2**-16
    weights = repair(hot, source, tmp_path / "out").weights
    torch.testing.assert_close(their_logits(weights, some_tokens()), their_logits(source, some_tokens()))


def image_logits(folder):
    """Token 1000 stands for the image."""
    config, pixels = AutoConfig.from_pretrained(folder), torch.Generator().manual_seed(0)
    config.image_token_id = 1000
    ids = torch.tensor([[5, 6, *[1000] * 4, *range(7, 20)]])
    patches = torch.randn(16, 48, generator=pixels)
    image = {
        "gemma3": {"pixel_values": patches.view(1, 3, 16, 16)},
        "mistral3": {"pixel_values": patches.view(1, 3, 16, 16), "image_sizes": torch.tensor([[16, 16]])},
        "gemma4": {
            "pixel_values": torch.rand(1, 36, 48, generator=pixels),
            "image_position_ids": torch.cartesian_prod(torch.arange(6), torch.arange(6))[None],
        },
    }.get(config.model_type) or {
        "pixel_values": patches.repeat(1, 2),
        "image_grid_thw": torch.tensor([[1, 4, 4]]),
        "mm_token_type_ids": (ids == 1000).int(),
    }
    with torch.no_grad():
        return (
            auto_class(config)
            .from_pretrained(folder, config=config, dtype=torch.float32)(input_ids=ids, **image)
            .logits[0]
        )


def heat(folder, factor):
    """Enlarge the residual stream and all that writes to it."""
    with edit_tensors(folder) as tensors, edit_json(folder) as config:
        model_type, text = config["model_type"], config.get("text_config", config)
        writers = r"embed_tokens\.|o_proj|out_proj|down_proj|per_layer_projection\.|post_per_layer"
        writers += {"gemma3": "|[qk]_proj", "gemma4": "|[qkv]_proj|post_", "qwen3_vl": "|[qk]_proj"}.get(model_type, "")
        for name, tensor in tensors.items():
            if re.search("vis|multi_modal", name):
                tensor *= factor if re.search(PROJECTORS, name) else 1
            elif model_type == "gemma3" and "post_" in name:
                tensor.add_(1).mul_(factor)
            else:
                tensor *= factor if re.search(writers, name) else 1 / factor if "input_gate" in name else 1
        if "gemma" in model_type:
            config["tie_word_embeddings"] = text["tie_word_embeddings"] = False
            tensors["lm_head.weight"] = (
                next(value for name, value in tensors.items() if "embed_tokens." in name) / factor
            )
        # The norms in DeltaNet and in this projector have the same epsilon.
        text["rms_norm_eps"] *= 1 if model_type in ("qwen3_5", "mistral3") else factor**2
    return folder


@pytest.mark.parametrize(
    "model_type",
    mostly_slow(["gemma3", "gemma4", "mistral3", "qwen3_vl", "qwen3_5", "deepseek_v3"], "gemma3"),
)
def test_a_rescaled_residual_stream_keeps_the_function_for_images_too(current, tmp_path, model_type):
    hot = heat(copy_model(current(model_type), tmp_path / "hot"), 2**15)
    # vLLM reads Gemma 3's tower only under its publisher's names, and repair renames nothing.
    spec = StoredModel(hot).spec
    with edit_tensors(hot) as tensors:
        for name in list(tensors):
            tensors[respelled(spec, name)] = tensors.pop(name)
    result = repair(hot, hot, tmp_path / "out")
    assert result.report.repair["rewrites"][0]["kind"] == "residual"
    assert kl(their_logits(hot, some_tokens()), their_logits(result.weights, some_tokens())) < 1e-4
    if model_type != "deepseek_v3":
        before, after = image_logits(hot), image_logits(result.weights)
        assert (before - after).norm() < 1e-2 * before.norm()


@pytest.mark.slow
def test_a_wrapped_text_model_is_padded(tmp_path):
    source = save_current_type(tmp_path / "source", "qwen3_5", linear_num_key_heads=4, max_position_embeddings=24)
    gate = ("validate.enabled=true", *FP16, "validate.tp=[4]", "repair.enabled=true", *SMALL_JOB)
    result = quantize(source, tmp_path / "run", "group_size=128", "modules.skip=[o_proj,out_proj]", *gate)
    assert result.accepted, result.report.rejections
    with edit_json(result.weights) as config:
        assert config["text_config"]["intermediate_size"] == 512
    assert kl(their_logits(result.weights, some_tokens()), our_logits(result.weights, some_tokens())) < 1e-6
