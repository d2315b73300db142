"""The gate and repair on FP8, FP4, W8A8 and FP8 KV caches. The zoo has their faults."""

import json
from collections import defaultdict

import pytest
import torch
from test_float_formats import integers, served_logits

from quantgate import api
from quantgate.checkpoint.numbers import Floats, Integers
from quantgate.checkpoint.scheme import FP8, NVFP4, ActivationScheme
from quantgate.engines.rules import Load
from quantgate.engines.serving import serving_modes
from quantgate.engines.table import engine_table
from quantgate.model.run.attention import Span
from quantgate.model.run.hooks import Hooks
from quantgate.model.run.quantizers import Quantizer
from quantgate.model.run.runner import Runner
from quantgate.model.storage.stored import StoredModel
from quantgate.model.structure.sharding import Rank
from quantgate.model.structure.spec import DTYPES
from quantgate.publish.card import card_section
from quantgate.publish.public_summary import public_summary
from quantgate.validate.settings import GateSettings

from testing.editing import copy_model, edit_json, edit_tensors, scale_residual, write_fp8, write_gptq
from testing.helpers import kl, messages, our_logits, quantize, some_tokens, spy, their_logits, validate
from testing.library_checkpoints import FP8_CACHE, as_modelopt, compress
from testing.tiny_types import FAMILY_SIZES, save_random_model

SHORT = ("validate.lengths=[64]", "validate.dtypes=[fp16]")
MIXED = {"NVFP4": ["re:.*mlp.*proj"], "FP8_DYNAMIC": ["re:.*attn.*proj"]}


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("presets", "kv_cache", "tp"),
    [
        (MIXED, FP8_CACHE | {"strategy": "attn_head"}, 2),
        ({"FP8": ["Linear"]}, FP8_CACHE, 1),
        ({"MXFP4": ["Linear"]}, None, 1),
        ({"W8A8": ["Linear"]}, None, 1),
        ({}, FP8_CACHE, 1),
    ],
    ids=["mixed", "static", "mxfp4", "int8", "only the cache"],
)
def test_the_librarys_checkpoints_are_accepted(trained, tmp_path, presets, kv_cache, tp):
    folder = compress(trained, tmp_path / "model", presets, kv_cache)
    report = validate(folder, tmp_path / "out", *SHORT, f"validate.source={trained}", f"validate.tp=[{tp}]").report
    assert report.verdict == "accepted", report.rejections
    assert report.proof["status"] == "proved" and not [f for f in report.warnings if f.check == "saturation"]
    drifts = {cell.weight_only: cell.metrics["kl_fp32"] for cell in report.cells if cell.prompts == "short"}
    assert drifts[None] > 1e-6 and all(drift < drifts[None] for mode, drift in drifts.items() if mode)
    card = card_section(public_summary(report), "org/name", "main", None)
    assert all(preset in card for preset in presets) and ("The KV cache is FP8" in card) == bool(kv_cache)


def test_a_packed_embedding_is_judged_against_the_source(qwen, tmp_path):
    folder = compress(qwen, tmp_path / "model", {integers(4): ["Linear", "Embedding"]})
    keys = (*SHORT, f"validate.source={qwen}", "validate.language=false")
    report = validate(folder, tmp_path / "out", *keys).report
    assert report.verdict == "accepted" and [row["loads"] for row in report.engines][::2] == ["yes", "no"]
    with pytest.raises(AttributeError, match="'Embedding' object has no attribute 'weight'"):
        their_logits(folder, [5])
    with edit_tensors(folder) as tensors:
        tensors["model.embed_tokens.weight_scale"][700] *= 16
    assert "model.embed_tokens does not match" in messages(validate(folder, tmp_path / "out", *keys).report.rejections)


@pytest.mark.parametrize(
    ("engine", "hardware", "weight_only"),
    [
        ("vllm", "any", [None, "NVFP4", "FP8+NVFP4"]),
        ("vllm", "b200", [None]),
        ("vllm", "h100", ["NVFP4"]),
        ("vllm", "a100", ["FP8+NVFP4"]),
        ("transformers", "a100", [None]),
    ],
)
def test_cells_are_weight_only_where_the_card_falls_back(qwen, tmp_path, engine, hardware, weight_only):
    model, cards = StoredModel(compress(qwen, tmp_path / "model", MIXED)), GateSettings(hardware=hardware).cards
    assert [mode.weight_only for mode in serving_modes(model, [engine], cards)] == weight_only


def test_a_rank_finds_its_dynamic_scale_in_its_own_inputs(qwen, tmp_path):
    model, name = StoredModel(compress(qwen, tmp_path / "model", {"W8A8": ["Linear"]})), "mlp.down_proj"
    runner = Runner(model, torch.float32, torch.device("cpu"), rank=Rank(1, 2), quantizes=frozenset(["int"]))
    x = torch.ones(1, 256).index_fill_(1, torch.tensor(0), 1000)
    wanted = x[:, 128:] @ model.dense(f"model.layers.0.{name}", x.device)[128:]
    (linear := runner.block(0).linears[name]).part = slice(128, 256)
    torch.testing.assert_close(linear.forward(x), wanted)


def test_saturating_clips_and_flushes_but_does_not_round():
    x = torch.tensor([[1000, -0.0009, 0.001, 3.3]])
    clipped, flushed = Quantizer(ActivationScheme(FP8, static=True)).saturate(x)
    assert torch.equal(clipped, x.clamp(max=448)) and torch.equal(flushed, clipped * torch.tensor([1, 0, 1, 1]))
    groups = torch.tensor([[3000.0, 0.01, 0.005, 0.004]])
    assert Quantizer(ActivationScheme(NVFP4, 2, True)).saturate(groups).flushed.tolist() == [[2688, groups[0, 1], 0, 0]]


def heat(folder, factor=128):
    """The same function, with a large residual stream, and large values, keys and inputs of the MLP in one block."""
    scale_residual(folder, factor)
    up, down = ("v_proj", "k_proj", "up_proj", "post_attention_layernorm"), ("o_proj", "q_proj", "down_proj")
    with edit_tensors(folder) as tensors:
        for name in (name for name in tensors if ".layers.1." in name):
            leaf = name.split(".")[-2]
            tensors[name] *= factor ** ((leaf in up) - (leaf in down) - (leaf in ("gate_proj", "up_proj")))
    return folder


@pytest.mark.mostly_slow
@pytest.mark.parametrize("scheme", ["static", "modelopt", "NVFP4", "FP8_BLOCK", "MXFP4A16"])
def test_a_repair_keeps_the_static_scales_in_step(trained, tmp_path, scheme):
    """It moves only powers of two, so with its activations quantized the model must compute what it did."""
    hot = heat(copy_model(trained, tmp_path / "hot"), 16)
    if scheme in ("static", "MXFP4A16"):
        folder = compress(hot, tmp_path / "model", {"FP8" if scheme == "static" else scheme: ["Linear"]}, None, 512)
    else:
        keys = (f"scheme={'NVFP4' if scheme == 'modelopt' else scheme}", "kv_cache=fp8", "validate.engines=[]")
        folder = quantize(hot, tmp_path / "run", "method=rtn", *keys).weights
        folder = as_modelopt(folder, "NVFP4", in_own_file=True) if scheme == "modelopt" else folder
    keys = (*SHORT, "validate.tp=[1]", "validate.engines=[]", "validate.answer_tokens=32", "repair.headroom=1024")
    result = api.repair(folder, [*keys, f"output={tmp_path / 'out'}"])
    assert result.accepted, result.report.rejections
    assert {"residual", "norm", "inner", "scores"} <= {rewrite["kind"] for rewrite in result.report.repair["rewrites"]}
    assert ("quantization_config" in (result.weights / "config.json").read_text()) == (scheme != "modelopt")
    before, after = (served_logits(side, some_tokens(), torch.float32) for side in (folder, result.weights))
    assert kl(before, after) < (2e-4 if scheme == "FP8_BLOCK" else 1e-7)


@pytest.mark.slow
def test_global_scales_that_differ_by_no_power_of_two_are_not_repaired(trained, tmp_path):
    with edit_tensors(folder := compress(trained, tmp_path / "model", {"NVFP4A16": ["Linear"]})) as tensors:
        tensors["model.layers.0.mlp.up_proj.weight_global_scale"] *= 1.1
    report = api.repair(folder, [*SHORT, "validate.tp=[1]", f"output={tmp_path / 'out'}"]).report
    assert {finding.check for finding in report.rejections} == {"fused", "repair"}
    assert "no power of two" in messages(report.rejections)
    assert validate(folder, tmp_path / "theirs", *SHORT, "validate.engines=[]").accepted


def loads(folder, hardware="any", tp=1, dtype="bf16"):
    return " ".join(row.loads for row in engine_table(Load.of(StoredModel(folder), hardware, [dtype]), [tp]))


@pytest.mark.parametrize(
    ("preset", "hardware", "tp", "wanted"),
    [
        ("FP8_DYNAMIC", "any", 2, "yes yes yes"),
        ("FP8_DYNAMIC", "sm70", 1, "no no yes"),
        ("FP8_BLOCK", "any", 1, "yes yes yes"),
        ("FP8_BLOCK", "sm80", 1, "yes no yes"),
        ("FP8_BLOCK", "any", 2, "no no yes"),
        ("FP8", "any", 1, "yes doubtful yes"),
        ("W8A8", "sm90", 1, "yes yes yes"),
        ("W8A8", "sm100", 1, "no yes yes"),
        ("MXFP4", "sm75", 1, "no no yes"),
        ("MXFP4A16", "sm90", 1, "yes yes yes"),
        ("MXFP4A16", "any", 1, "doubtful yes yes"),
        (integers(6), "any", 1, "yes no yes"),
    ],
    ids=str,
)
def test_the_engine_table_goes_by_scheme_and_hardware(tmp_path, preset, hardware, tp, wanted):
    source = save_random_model(tmp_path / "source", num_key_value_heads=4, num_hidden_layers=1)
    assert loads(compress(source, tmp_path / "model", {preset: ["Linear"]}), hardware, tp) == wanted


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("model_type", "preset", "dtype"),
    [
        *(("llama", preset, "fp16") for preset in ("NVFP4A16", "MXFP4A16", "W8A8")),
        *(("qwen3_moe", scheme, "bf16") for scheme in ("FP8_DYNAMIC", "FP8_BLOCK", "NVFP4A16", "W8A8")),
        ("gemma4", "FP8_DYNAMIC", "bf16"),
    ],
)
def test_the_table_says_what_transformers_really_does(of_type, tmp_path, model_type, preset, dtype):
    if model_type == "gemma4":
        source = of_type(model_type)
    else:
        sizes = FAMILY_SIZES[model_type] | ({"moe_intermediate_size": 128} if "moe" in model_type else {})
        source = save_random_model(tmp_path / "source", model_type, **sizes)
    if preset == "MXFP4A16":
        folder = compress(source, tmp_path / "model", {preset: ["Linear"]})
    else:
        keys = ("method=rtn", "validate.engines=[]", "calibration.length=24", f"scheme={preset}")
        more = ("kv_cache=fp8", "modules.skip=[experts]") if model_type == "gemma4" else ()
        folder = quantize(source, tmp_path / "run", *keys, *more).weights
    try:
        works = kl(their_logits(folder, some_tokens(20), DTYPES[dtype]), our_logits(folder, some_tokens(20))) < 0.02
    except (RuntimeError, AttributeError):
        works = False
    assert loads(folder, dtype=dtype).endswith("yes" if works else "no")


@pytest.mark.parametrize("method", ["fp8", "auto-round"])
def test_a_module_that_the_lists_forget_is_misread_by_vllm_in_fp8(qwen, tmp_path, method):
    folder, module = copy_model(qwen, tmp_path / "model"), "model.layers.1.mlp.down_proj"
    meant = write_fp8(folder, "tensor") if method == "fp8" else write_gptq(folder)
    with edit_tensors(folder) as tensors, edit_json(folder) as config:
        for name in [name for name in tensors if name.startswith(module)]:
            del tensors[name]
        tensors[f"{module}.weight"] = meant[module].T.bfloat16()
        config["quantization_config"]["quant_method"] = method
    # In auto-round's format it goes by the tensors.
    assert loads(folder).startswith("no" if method == "fp8" else "yes")
    with edit_json(folder) as config:
        config["quantization_config"] |= {"ignored_layers": [module], "extra_config": {module: {"bits": 16}}}
    assert loads(folder).startswith("yes")


@pytest.mark.slow
def test_a_scale_that_clips_in_an_expert_that_no_probe_chooses_is_rejected(tmp_path):
    sizes = FAMILY_SIZES["qwen3_moe"] | {"max_position_embeddings": 48}
    with edit_tensors(source := save_random_model(tmp_path / "source", "qwen3_moe", **sizes)) as tensors:
        # Every token gets one large channel, which the router holds against the last expert.
        tensors["model.embed_tokens.weight"][:, 0] = 4
        tensors["model.layers.0.mlp.gate.weight"][3, 0] = -8
    write_fp8(source, "tensor", defaultdict(lambda: 16.0))
    keys = (*SHORT, "validate.language=false", "validate.tp=[1]", "validate.hardware=h100")
    report, expert = validate(source, tmp_path / "before", *keys).report, "model.layers.0.mlp.experts.3"
    assert report.verdict == "accepted" and expert in report.checkpoint["idle_experts"], report.rejections
    with edit_tensors(source) as tensors:
        tensors[f"{expert}.down_proj.input_scale"] /= 4096
    (finding,) = validate(source, tmp_path / "after", *keys).report.rejections
    assert (finding.check, finding.module) == ("saturation", f"{expert}.down_proj")


@pytest.mark.slow
def test_nvfp4_experts_with_fp8_attention_are_accepted_at_tp_2(tmp_path):
    sizes = FAMILY_SIZES["qwen3_moe"] | {"max_position_embeddings": 48}
    source = save_random_model(tmp_path / "source", "qwen3_moe", **sizes)
    keys = ("scheme=FP8_DYNAMIC", "modules.scheme=[experts:NVFP4]", "kv_cache=fp8", "calibration.length=48")
    gate = ("validate.enabled=true", "validate.language=false", "validate.tp=[2]", "validate.hardware=b200", *SHORT)
    report = quantize(source, tmp_path / "run", *keys, *gate).report
    assert report.verdict == "accepted", report.rejections
    assert {scheme["name"]: scheme["modules"] for scheme in report.checkpoint["schemes"]} == {
        "FP8_DYNAMIC": 8,
        "NVFP4": 24,
    }


def test_awq_stores_the_scales_of_the_activations_that_it_has_smoothed(trained, tmp_path):
    with edit_tensors(source := copy_model(trained, tmp_path / "source")) as tensors:
        tensors["model.layers.0.mlp.up_proj.weight"][7] *= 64
        tensors["model.layers.0.mlp.down_proj.weight"][:, 7] /= 64
    (data := tmp_path / "data.jsonl").write_text(json.dumps({"input_ids": (tokens := some_tokens(64))}))
    made = quantize(source, tmp_path / "run", "method=awq", "scheme=NVFP4", f"calibration.data={data}").weights
    model, peaks = StoredModel(made), {}

    def observe(site, values, rows):
        # A linear's input is the first of its sites.
        peaks.setdefault(site.module, float(values.abs().max()))

    Runner(model, torch.float32, torch.device("cpu"), hooks=Hooks(observe)).forward([Span(64)], tokens)
    for name in (f"model.layers.{block}.{part}" for block in (0, 1) for part in ("mlp.down_proj", "self_attn.o_proj")):
        assert 448 * 6 / float(model.tensor(f"{name}.input_global_scale")) / peaks[name] == pytest.approx(2, rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("keys", [["method=awq"], ["scheme=FP8_DYNAMIC"]], ids=str)
def test_a_fast_effort_tries_fewer_scales(trained, tmp_path, monkeypatch, keys):
    def tried(effort):
        with monkeypatch.context() as patch:
            grids = spy(patch, Integers if keys == ["method=awq"] else Floats, "fit")
            quantize(trained, tmp_path / effort, *keys, f"effort={effort}")
        return len({float(arguments[3]) for arguments in grids if isinstance(arguments[3], float)})

    assert tried("fast") < tried("full")
