"""Reading and writing FP8, FP4 and W8A8, against the compressed-tensors library and transformers."""

import pytest
import torch
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp
from transformers import AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from transformers.models.llama import modeling_llama

from quantgate import api
from quantgate.checkpoint.scheme import FP8, INT, MXFP4, MXFP8, NVFP4, ActivationScheme
from quantgate.model.run.attention import Span
from quantgate.model.run.quantizers import KV_CACHE, Quantizer
from quantgate.model.run.runner import Runner
from quantgate.model.storage.source import open_source
from quantgate.model.storage.stored import StoredModel
from quantgate.model.storage.tokenizer import Tokenizer
from quantgate.validate import probe_text

from testing.editing import copy_model, edit_json, edit_tensors, load_tensors, write_fp8, write_gptq
from testing.helpers import kl, our_logits, quantize, some_tokens, spy, their_logits, validate
from testing.library_checkpoints import FP8_CACHE, as_modelopt, compress
from testing.tiny_types import FAMILY_SIZES, save_random_model

CPU = torch.device("cpu")
EVERYTHING = frozenset((INT, FP8, NVFP4, MXFP4, MXFP8, KV_CACHE))
PRESETS = (
    "FP8",
    "FP8_DYNAMIC",
    "FP8_BLOCK",
    "NVFP4",
    "NVFP4A16",
    "MXFP4",
    "MXFP4A16",
    "W8A8",
    "W4A8",
    "MXFP8",
    "MXFP8A16",
)
ATTENTION_ALONE = {"targets": ["LlamaAttention"], "input_activations": FP8_CACHE}
SCHEMES = ("FP8_DYNAMIC", "FP8_BLOCK", "NVFP4", "NVFP4A16", "W8A8", "W4A8")


def integers(bits):
    return (("num_bits", bits), ("strategy", "group"), ("group_size", 32))


def served_logits(folder, tokens, dtype=torch.bfloat16):
    runner = Runner(StoredModel(folder), dtype, CPU, quantizes=EVERYTHING)
    return runner.logits(runner.forward([Span(len(tokens))], tokens)).float()


def assert_decoded_as_by_the_library(folder):
    ours, theirs = StoredModel(folder), AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    # The first forward unpacks the weights.
    theirs(torch.tensor([[5]]))
    assert ours.schemes and not list(ours.defects())
    for module in ours.schemes:
        assert torch.equal(ours.weight(module).dequantize(torch.bfloat16).T, theirs.get_submodule(module).weight)


@pytest.mark.parametrize("preset", [*PRESETS, *map(integers, (5, 6, 7))], ids=str)
def test_weights_decode_as_the_library_decodes_them_bit_for_bit(qwen, tmp_path, preset):
    folder = compress(qwen, tmp_path / "model", {preset: ["Linear"]})
    assert_decoded_as_by_the_library(folder)
    assert isinstance(preset, tuple) or {scheme.name for scheme in StoredModel(folder).schemes.values()} == {preset}


def test_a_mixed_model_with_a_packed_head_decodes_alike(qwen, tmp_path):
    presets = {"NVFP4": ["re:.*mlp.*proj"], "FP8_DYNAMIC": ["re:.*attn.*proj", "lm_head"]}
    assert_decoded_as_by_the_library(folder := compress(qwen, tmp_path / "model", presets))
    assert len(StoredModel(folder).schemes) == 15
    assert kl(their_logits(qwen, some_tokens()), our_logits(folder, some_tokens())) < 0.05


@pytest.mark.parametrize(
    ("preset", "quantizer"),
    [
        ("FP8_DYNAMIC", Quantizer(ActivationScheme(FP8))),
        ("FP8_BLOCK", Quantizer(ActivationScheme(FP8, 128))),
        ("FP8", Quantizer(ActivationScheme(FP8, static=True), 2.0**-4)),
        ("NVFP4", Quantizer(ActivationScheme(NVFP4, 16, static=True), 2.0**-6)),
        ("MXFP4", Quantizer(ActivationScheme(MXFP4, 32))),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_activations_round_and_clip_as_in_the_library(preset, quantizer):
    torch.manual_seed(0)
    x, arguments = torch.randn(1, 40, 256).pow(3) * 4, preset_name_to_scheme(preset, []).input_activations
    global_scale = torch.tensor([1 / quantizer.scale]) if preset == "NVFP4" else None
    scale = torch.tensor([quantizer.scale])
    if arguments.dynamic:
        scale = compute_dynamic_scales_and_zp(x, arguments, None, global_scale)[0]
    wanted = fake_quantize(x, scale, None, arguments, global_scale=global_scale)
    torch.testing.assert_close(quantizer(x), wanted, rtol=1e-6, atol=0)


def test_int8_activations_take_127_steps_to_the_peak_as_in_vllm():
    assert Quantizer(ActivationScheme(INT))(torch.tensor([[254, -3, 5, 0.9]])).tolist() == [[254, -4, 4, 0]]


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    "overrides",
    [
        *([f"scheme={scheme}"] for scheme in SCHEMES),
        ["scheme=nvfp4a16", "method=awq"],
        ["scheme=fp8_dynamic", "modules.scheme=[mlp:NVFP4]", "kv_cache=fp8", "method=rtn"],
        ["bits=8", "modules.scheme=[down_proj:w8a8]"],
    ],
    ids=" ".join,
)
def test_transformers_loads_what_we_write_with_matching_logits(trained, tmp_path, overrides):
    folder, tokens = quantize(trained, tmp_path, "validate.engines=[]", *overrides).weights, some_tokens()
    assert_decoded_as_by_the_library(folder)
    theirs = their_logits(folder, tokens, torch.bfloat16)
    # Rounded activations make any difference in bf16's last bit as large as their own steps.
    noise = kl(our_logits(folder, tokens), theirs)
    assert kl(theirs, served_logits(folder, tokens)) <= max(2 * noise, 2e-3) < 0.25


@pytest.mark.parametrize("strategy", ["tensor", "attn_head"])
def test_the_kv_cache_is_quantized_as_in_transformers(trained, tmp_path, strategy):
    folder = compress(trained, tmp_path / "model", {integers(8): ["Linear"]}, FP8_CACHE | {"strategy": strategy})
    theirs = their_logits(folder, tokens := some_tokens())
    assert kl(theirs, served_logits(folder, tokens, torch.float32)) < kl(theirs, our_logits(folder, tokens)) / 100


def test_queries_get_a_scale_under_which_they_do_not_clip(trained, tmp_path, monkeypatch):
    with edit_tensors(source := copy_model(trained, tmp_path / "source")) as tensors:
        tensors["model.layers.0.self_attn.q_proj.weight"] *= 2**9
        tensors["model.layers.0.self_attn.k_proj.weight"] *= 2**-9
    written = load_tensors(quantize(source, tmp_path / "run", "scheme=FP8_DYNAMIC", "kv_cache=fp8").weights)
    calls = spy(monkeypatch, modeling_llama, "eager_attention_forward")
    their_logits(source, some_tokens())
    peak = float(calls[0][1].abs().max())
    assert 448 < peak < 448 * float(written["model.layers.0.self_attn.q_scale"]) < 8 * peak


@pytest.mark.slow
def test_max_kl_counts_the_activations_that_an_engine_quantizes(trained, tmp_path):
    folder = quantize(trained, tmp_path / "run", "validate.engines=[]", "scheme=NVFP4", "method=rtn").weights
    (text := tmp_path / "text.txt").write_text(probe_text.CLOSING_PROSE[::-1])
    wanted = their_logits(trained, tokens := Tokenizer(trained).encode(text.read_text()))
    weight_only, served = (
        kl(wanted, our_logits(folder, tokens)),
        kl(wanted, their_logits(folder, tokens, torch.bfloat16)),
    )
    keys = [f"validate.source={trained}", f"validate.text={text}", f"validate.max_kl={(weight_only + served) / 2}"]
    keys += ["validate.engines=[vllm]", "validate.dtypes=[bf16]"]
    report = validate(folder, tmp_path / "native", *keys, "validate.hardware=sm100").report
    assert [finding.check for finding in report.rejections] == ["quality"]
    assert report.quality["kl_source"] == pytest.approx(served, rel=0.15)
    report = validate(folder, tmp_path / "fallback", *keys, "validate.hardware=sm90").report
    assert report.verdict == "accepted" and report.quality["kl_source"] == pytest.approx(weight_only, rel=1e-3)


def test_static_fp8_activations_are_quantized_as_in_transformers(trained, tmp_path):
    theirs = their_logits(folder := compress(trained, tmp_path / "model", {"FP8": ["Linear"]}), tokens := some_tokens())
    assert kl(theirs, served_logits(folder, tokens, torch.float32)) < kl(theirs, our_logits(folder, tokens)) / 10


@pytest.mark.mostly_slow
@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_solver_loses_less_than_plain_rounding(trained, tmp_path, scheme):
    tokens = torch.tensor(some_tokens(400)).sort().values.tolist()
    losses = [
        kl(our_logits(trained, tokens), our_logits(quantize(trained, tmp_path / method, *keys).weights, tokens))
        for method in ("gptq", "rtn")
        for keys in [(f"scheme={scheme}", f"method={method}", "validate.engines=[]")]
    ]
    assert losses[0] < losses[1]


def test_fused_linears_and_experts_share_their_static_scales(tmp_path):
    source = save_random_model(tmp_path / "source", "qwen3_moe", **FAMILY_SIZES["qwen3_moe"])
    tensors = load_tensors(quantize(source, tmp_path / "run", "scheme=NVFP4", "method=rtn").weights)

    def values(part, *ends):
        return {float(tensor) for name, tensor in tensors.items() if f"layers.1.{part}" in name and name.endswith(ends)}

    for kind in ("weight_global_scale", "input_global_scale"):
        assert len(values("self_attn", *(f"{letter}_proj.{kind}" for letter in "qkv"))) == 1
        assert len(values("mlp.experts.2", f"gate_proj.{kind}", f"up_proj.{kind}")) == 1
    assert len(values("mlp", "up_proj.input_global_scale")) == len(values("mlp", "down_proj.input_global_scale")) == 1
    assert min(float(tensor.float().min()) for name, tensor in tensors.items() if "weight_scale" in name) >= 2**-6


@pytest.mark.parametrize(
    ("preset", "algorithm", "in_own_file"),
    [
        ("FP8", "FP8", True),
        ("FP8_DYNAMIC", "FP8_PER_CHANNEL_PER_TOKEN", False),
        ("FP8_BLOCK", "FP8_PB_WO", False),
        ("NVFP4", "NVFP4", True),
        ("NVFP4", "NVFP4", False),
    ],
)
def test_modelopts_spelling_runs_as_that_of_compressed_tensors(qwen, tmp_path, preset, algorithm, in_own_file):
    folder, tokens = compress(qwen, tmp_path / "model", {preset: ["Linear"]}, FP8_CACHE), some_tokens(8)
    wanted = served_logits(folder, tokens, torch.float32)
    assert not list(StoredModel(as_modelopt(folder, algorithm, in_own_file)).defects())
    assert kl(wanted, served_logits(folder, tokens, torch.float32)) < 1e-6


@pytest.mark.parametrize("strategy", ["block", "tensor"])
def test_the_fp8_format_is_read_exactly(tmp_path, strategy):
    meant = write_fp8(folder := save_random_model(tmp_path, intermediate_size=320), strategy)
    model = StoredModel(folder)
    assert not list(model.defects())
    assert all(torch.equal(model.dense(module, CPU), weight) for module, weight in meant.items())


def test_auto_rounds_exceptions_are_read_by_name_ending_and_pattern(qwen, tmp_path):
    coarse, fine = (copy_model(qwen, tmp_path / name) for name in ("coarse", "fine"))
    meant = write_gptq(coarse) | {name: weight for name, weight in write_gptq(fine, 8).items() if "mlp" in name}
    with edit_tensors(coarse) as tensors, edit_json(coarse) as config:
        tensors |= {name: tensor for name, tensor in load_tensors(fine).items() if "mlp" in name}
        for name in [name for name in tensors if name.endswith("g_idx")]:
            del tensors[name]
        names = ("model.layers.0.mlp.down_proj", "layers.1.mlp.down_proj", "(gate|up)_proj")
        config["quantization_config"] = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "sym": True}
        config["quantization_config"]["extra_config"] = {name: {"bits": 8} for name in names}
    model = StoredModel(coarse)
    assert not list(model.defects())
    assert all(torch.equal(model.dense(module, CPU).double(), weight) for module, weight in meant.items())


@pytest.mark.parametrize(
    ("described", "named"),
    [
        ({"quant_method": "modelopt", "quant_algo": "INT4_AWQ"}, "INT4_AWQ"),
        ({"quant_method": "modelopt", "quant_algo": "FP8", "kv_cache_quant_algo": "NVFP4"}, "NVFP4"),
        ({"quant_method": "fp8", "weight_block_size": [1, 32]}, r"\[1, 32\]"),
        ({"quant_method": "auto-round", "bits": 4, "data_type": "nv_fp"}, "nv_fp"),
        ({"quant_method": "auto-round", "bits": 8, "packing_format": "auto_round:fp8"}, "auto_round:fp8"),
        ({"quant_method": "compressed-tensors", "config_groups": {"0": ATTENTION_ALONE}}, "LlamaAttention"),
        ("MXFP6A16", "6-bit float by group of 32"),
        ("W4A4", "activations in 4-bit int by"),
    ],
    ids=str,
)
def test_what_is_unsupported_is_refused_by_its_name(qwen, tmp_path, described, named):
    write_fp8(folder := copy_model(qwen, tmp_path / "model"), "tensor")
    if isinstance(described, str):
        groups = {"group_0": preset_name_to_scheme(described, ["Linear"]).model_dump(mode="json")}
        described = {"quant_method": "compressed-tensors", "format": "mixed-precision", "config_groups": groups}
    with edit_json(folder) as config:
        config["quantization_config"] = described
    with pytest.raises(api.BadInput, match=f"{named}.* is not supported"):
        validate(folder, tmp_path / "out")


@pytest.mark.slow
@pytest.mark.parametrize("form", ["block FP8", "MXFP4A16"])
def test_a_published_source_is_quantized_and_compared_with(trained, tmp_path, form):
    source = tmp_path / "source"
    if form == "block FP8":
        write_fp8(copy_model(trained, source), "block")
    else:
        compress(trained, source, {form: ["Linear"]})
    report = quantize(source, tmp_path / "run", "bits=8", "validate.enabled=true", "validate.dtypes=[bf16]").report
    assert report.verdict == "accepted" and report.modules and report.quality["kl_source"] < 1e-3
    module = "model.layers.1.mlp.down_proj"
    assert torch.equal(open_source(source).weight(module), StoredModel(source).dense(module, CPU).bfloat16())


def test_gpt_oss_as_it_is_published_reads_as_transformers_unpacks_it(of_type, tmp_path):
    dense, packed = (copy_model(of_type("gpt_oss"), tmp_path / name) for name in ("dense", "packed"))
    torch.manual_seed(0)
    with edit_tensors(dense) as unpacked, edit_tensors(packed) as tensors, edit_json(packed) as config:
        for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
            experts, inputs, outputs = tensors.pop(name).shape
            blocks = tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16)).byte()
            scales = tensors[f"{name}_scales"] = torch.randint(119, 123, blocks.shape[:3]).byte()
            unpacked[name] = convert_moe_packed_tensors(blocks, scales)
        config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}
    keys = ("method=rtn", "validate.engines=[]", "scheme=FP8_DYNAMIC")
    wanted, found = (load_tensors(quantize(side, side.with_suffix(".run"), *keys).weights) for side in (dense, packed))
    assert found.keys() == wanted.keys()
    assert all(torch.equal(found[name].float(), wanted[name].float()) for name in wanted)


@pytest.mark.parametrize(
    ("overrides", "says"),
    [
        (["scheme=fp8_dinamic"], "Nearest: FP8_DYNAMIC"),
        (["scheme=NVFP4", "format=gptq"], "Nearest: format=compressed-tensors"),
        (["scheme=NVFP4", "modules.bits=[down_proj:8]"], "Nearest: modules.scheme"),
        (["modules.scheme=[NVFP4]"], "such as experts:NVFP4"),
        (["kv_cache=int8"], "one of fp8"),
        (["scheme=FP8_BLOCK"], "ends inside a block"),
    ],
    ids=str,
)
def test_a_recipe_that_cannot_work_is_refused(qwen, tmp_path, overrides, says):
    with pytest.raises(api.BadInput, match=says):
        quantize(qwen, tmp_path, *overrides)
