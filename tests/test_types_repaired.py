"""Repair and padding keep the function of every type with an entry."""

import re

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from quantgate import api
from quantgate.model.storage.inventory import as_served
from quantgate.model.storage.stored import StoredModel

from testing.editing import copy_model, edit_json, edit_tensors, heat, load_tensors
from testing.helpers import SMALL_JOB, kl, our_logits, quantize, some_tokens, their_logits
from testing.tiny_types import CURRENT_TYPES, FAMILY_SIZES, auto_class, save_current_type

SHORT = ("validate.language=false", "validate.lengths=[64]")
FP16_ALONE = ("validate.language=false", "validate.dtypes=[fp16]", "validate.tp=[1]")
LLAMA4_READERS = ("router", "gate_up_proj", "gate_proj", "up_proj")
CPU = torch.device("cpu")


def repair(folder, source, output):
    # vLLM reads Gemma 3's tower and Qwen3-VL's experts only as their publishers store them, and repair renames nothing.
    spec = StoredModel(folder).spec
    with edit_tensors(folder) as tensors:
        served = as_served(spec, tensors)
        tensors.clear()
        tensors |= {name: tensor.contiguous() for name, tensor in served.items()}
    result = api.repair(folder, [f"output={output}", f"validate.source={source}", *FP16_ALONE])
    assert result.accepted and result.report.repair["rejected_before"], result.report.rejections
    return result


@pytest.mark.parametrize(
    ("model_type", "kind", "changes"),
    [
        ("qwen3_5", "norm", {"linear_attn.norm": 2**16, "linear_attn.out_proj": 2**-16}),
        ("qwen3_next", "inner", {"v_proj": 2**16, "o_proj": 2**-16}),
        ("qwen3_5_moe", "inner", {"shared_expert.up_proj": 2**16, "shared_expert.down_proj": 2**-16}),
        ("deepseek_v3", "norm", {"kv_a_layernorm": 2**15, "kv_b_proj": 2**-15}),
        ("granitemoehybrid", "norm", {"mamba.norm": 2**15, "mamba.out_proj": 2**-15}),
        ("glm4_moe", "scores", {"k_norm": 2**15, "q_norm": 2**-15}),
        ("glm_moe_dsa", "norm", {"q_a_layernorm": 2**15, "q_b_proj": 2**-15, "wq_b": 2**-15}),
        ("gpt_oss", "inner", {"v_proj": 2**16, "o_proj.weight": 2**-16}),
        ("gpt_oss", "norm", {"post_attention_layernorm": 2**15, "router.weight": 2**-15, "gate_up_proj": 2**-15}),
        ("llama4_text", "norm", {"post_attention_layernorm": 2**15} | dict.fromkeys(LLAMA4_READERS, 2**-15)),
        ("llama4_text", "scores", {"3.self_attn.k_proj": 2**15, "3.self_attn.q_proj": 2**-15}),
        ("minimax_m2", "scores", {"k_norm": 2**15, "q_norm": 2**-15}),
        ("nemotron_h", "inner", {"up_proj": 2**8, "down_proj": 2**-16}),
        ("qwen3_vl_moe", "inner", {"v_proj": 2**16, "o_proj": 2**-16}),
        ("gemma4", "inner", {"mlp.up_proj": 2**15, "mlp.down_proj": 2**-15}),
    ],
)
@pytest.mark.slow
def test_hot_channels_are_cured_exactly(of_type, tmp_path, model_type, kind, changes):
    with edit_tensors(hot := copy_model(source := of_type(model_type), tmp_path / "hot")) as tensors:
        for part, factor in changes.items():
            for name in (name for name in tensors if f".{part}." in f"{name}." and "vis" not in name):
                tensors[name] *= factor
    result = repair(hot, source, tmp_path / "out")
    assert {rewrite["kind"] for rewrite in result.report.repair["rewrites"]} == {kind}
    torch.testing.assert_close(their_logits(result.weights, some_tokens()), their_logits(source, some_tokens()))


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["deepseek_v3", "glm_moe_dsa"])
def test_a_hot_value_of_latent_attention_is_cured(of_type, tmp_path, model_type):
    with edit_tensors(hot := copy_model(source := of_type(model_type), tmp_path / "hot")) as tensors:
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
        "llama4": {"pixel_values": patches.view(1, 3, 16, 16)},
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


@pytest.mark.mostly_slow("gemma3")
@pytest.mark.parametrize("model_type", [
    "gemma3", "gemma4", "mistral3", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "llama4", "deepseek_v3", "glm_moe_dsa",
    "gpt_oss", "minimax_m2", "nemotron_h",
])  # fmt: skip
def test_a_rescaled_residual_stream_keeps_the_function_for_images_too(of_type, tmp_path, model_type):
    hot = heat(copy_model(of_type(model_type), tmp_path / "hot"), 2**15)
    result = repair(hot, hot, tmp_path / "out")
    assert result.report.repair["rewrites"][0]["kind"] == "residual"
    assert kl(their_logits(hot, some_tokens()), their_logits(result.weights, some_tokens())) < 1e-4
    if "vision_config" in CURRENT_TYPES[model_type]:
        before, after = image_logits(hot), image_logits(result.weights)
        assert (before - after).norm() < 1e-2 * before.norm()


@pytest.mark.slow
def test_a_wrapped_text_model_is_padded(tmp_path):
    source = save_current_type(tmp_path / "source", "qwen3_5", linear_num_key_heads=4, max_position_embeddings=24)
    gate = ("validate.enabled=true", *FP16_ALONE, "validate.tp=[4]", "repair.enabled=true", *SMALL_JOB)
    result = quantize(source, tmp_path / "run", "group_size=128", "modules.skip=[o_proj,out_proj]", *gate)
    assert result.accepted, result.report.rejections
    with edit_json(result.weights) as config:
        assert config["text_config"]["intermediate_size"] == 512
    assert kl(their_logits(result.weights, some_tokens()), our_logits(result.weights, some_tokens())) < 1e-6


def heat_text_model(source, target, factor):
    """Enlarge the residual stream, and all that shares its norms' epsilon, with transformers' names alone."""
    model = AutoModelForCausalLM.from_pretrained(source).requires_grad_(False)
    block, offset = model.model.layers[0], int("gemma" in model.config.model_type)
    fed = ("embed_tokens", "o_proj", "down_proj", *(("q_proj", "k_proj") if hasattr(block.self_attn, "q_norm") else ()))
    for name, weight in model.named_parameters():
        if any(part in name for part in fed):
            weight *= factor
        elif offset and "post_" in name:
            weight.add_(1).mul_(factor)
    if model.config.tie_word_embeddings:
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight / factor)
    model.config.update({"rms_norm_eps": model.config.rms_norm_eps * factor**2, "tie_word_embeddings": False})
    model.save_pretrained(copy_model(source, target))
    return target


@pytest.mark.mostly_slow("qwen2_moe")
@pytest.mark.parametrize("model_type", FAMILY_SIZES)
def test_a_hot_model_is_quantized_rejected_repaired_and_accepted_at_tp_2(of_type, tmp_path, model_type):
    hot = heat_text_model(of_type(model_type), tmp_path / "hot", 2**16)
    gate = ("validate.enabled=true", "validate.tp=[2]", "validate.dtypes=[fp16]", "repair.enabled=true", *SHORT)
    result = quantize(hot, tmp_path / "run", "format=compressed-tensors", *gate)
    assert result.accepted, result.report.rejections
    assert result.report.quantization["overflow"] and result.report.repair["rejected_before"]
    assert result.report.repair["rewrites"][0]["kind"] == "residual"
    ours = our_logits(result.weights, some_tokens())
    assert kl(their_logits(of_type(model_type), some_tokens()), ours) < 0.1
    if model_type == "granitemoe":
        loading = AutoModelForCausalLM.from_pretrained(result.weights, output_loading_info=True)[1]
        assert loading["missing_keys"], "transformers now reads these experts, so its rule can go"
    else:
        # transformers expands experts in the dtype of their scales, bf16. That can tip a later router's near tie.
        tolerance, tipped = (0.05, 1) if "num_experts_per_tok" in FAMILY_SIZES[model_type] else (1e-4, 0)
        is_close = (their_logits(result.weights, some_tokens()) - ours).abs().amax(-1) <= tolerance
        assert (~is_close).sum() <= tipped


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("model_type", "kind", "format", "changes"),
    [
        ("phi3", "inner", "gptq", [("gate_up_proj", slice(256, None), 2**15), ("down_proj", ..., 2**-15)]),
        ("phi3", "inner", "compressed-tensors", [("qkv_proj", slice(192, None), 2**15), ("o_proj", ..., 2**-15)]),
        ("granitemoe", "inner", None, [("input_linear", (1, slice(128, None)), 2**15), ("output_linear", 1, 2**-15)]),
        ("qwen3", "scores", None, [("k_norm", ..., 2**14), ("q_norm", ..., 2**-14)]),
        (
            "mixtral",
            "norm",
            None,
            [("post_att", ..., 2**14), *((reader, ..., 2**-14) for reader in ("w1", "w3", "gate"))],
        ),
    ],
)
def test_a_hot_channel_is_cured_wherever_the_family_stores_it(of_type, tmp_path, model_type, kind, format, changes):
    with edit_tensors(hot := copy_model(of_type(model_type), tmp_path / "hot")) as tensors:
        for part, index, factor in changes:
            for name in (name for name in tensors if part in name and "layers.1." in name):
                tensors[name][index] *= factor
    old = quantize(hot, tmp_path / "run", "method=rtn", f"format={format}").weights if format else hot
    overrides = [f"output={tmp_path}/out", f"validate.source={hot}", "validate.tp=[1]", "validate.dtypes=[fp16]"]
    result = api.repair(old, [*overrides, *SHORT])
    assert result.accepted, result.report.rejections
    assert [rewrite["kind"] for rewrite in result.report.repair["rewrites"]] == [kind]
    torch.testing.assert_close(our_logits(result.weights, some_tokens()), our_logits(old, some_tokens()))


@pytest.mark.slow
def test_experts_are_padded_for_tp(of_type, tmp_path):
    gate = ("validate.enabled=true", "validate.tp=[2]", "validate.dtypes=[bf16]", "repair.enabled=true", *SHORT)
    result = quantize(of_type("qwen3_moe"), tmp_path, "group_size=64", "format=compressed-tensors", *gate)
    assert result.accepted, result.report.rejections
    assert result.report.repair["rewrites"][0]["sizes"] == {"moe_intermediate_size": 128}


@pytest.mark.slow
@pytest.mark.parametrize("has_bias", [False, True])
def test_a_stream_that_experts_write_to_through_a_latent_space_is_rescaled_once(tmp_path, has_bias):
    source = save_current_type(tmp_path / "source", "nemotron_h", mlp_bias=has_bias, max_position_embeddings=24)
    with edit_tensors(hot := heat(copy_model(source, tmp_path / "hot"), 2**15)) as tensors:
        # With a bias after them, the experts' own outputs are beyond repair.
        for name in tensors if has_bias else ():
            tensors[name] *= 2**15 if "fc2_latent" in name else 2**-15 if re.search(r"\d\.down_proj", name) else 1
    weights = repair(hot, hot, tmp_path / "out").weights
    assert kl(their_logits(hot, some_tokens()), their_logits(weights, some_tokens())) < 1e-4


@pytest.mark.slow
def test_experts_that_are_stored_joined_are_repaired_so(of_type, tmp_path):
    with edit_tensors(hot := copy_model(of_type("gpt_oss"), tmp_path / "hot")) as tensors:
        tensors["model.layers.1.post_attention_layernorm.weight"] *= 2**15
        for reader in ("router.weight", "experts.gate_up_proj"):
            tensors[f"model.layers.1.mlp.{reader}"] *= 2**-15
    old = quantize(hot, tmp_path / "run", "method=rtn", "format=compressed-tensors").weights
    new = repair(old, hot, tmp_path / "out").weights
    assert load_tensors(new).keys() == load_tensors(old).keys() and any("w13" in name for name in load_tensors(new))
    torch.testing.assert_close(our_logits(new, some_tokens()), our_logits(old, some_tokens()))
