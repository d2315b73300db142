"""Writing 2 to 8 bits, packed heads and embeddings, and 4-bit weights with rounded activations."""

import pytest
import torch
from compressed_tensors.quantization import QuantizationScheme, preset_name_to_scheme

from quantgate import api
from quantgate.model.run.attention import Span
from quantgate.model.run.quantizers import FP8_PRODUCTS
from quantgate.model.run.runner import Runner
from quantgate.model.storage.stored import StoredModel
from quantgate.quantize import outer

from testing.editing import edit_tensors, scale_residual
from testing.helpers import audit_report, kl, messages, our_logits, quantize, some_tokens, spy, their_logits, validate
from testing.library_checkpoints import compress
from testing.tiny_types import save_random_model

GATE = ("validate.enabled=true", "validate.language=false")


@pytest.mark.mostly_slow("3-False")
@pytest.mark.parametrize("sym", [True, False])
@pytest.mark.parametrize("bits", range(2, 9))
def test_transformers_computes_each_width_as_we_do(qwen, tmp_path, bits, sym):
    keys = [f"bits={bits}", f"sym={sym}", f"modules.bits=[lm_head:{bits}]", "method=rtn"]
    weights, tokens = quantize(qwen, tmp_path, *keys).weights, some_tokens()
    torch.testing.assert_close(our_logits(weights, tokens), their_logits(weights, tokens), atol=1e-4, rtol=1e-4)
    ours, exact = (StoredModel(folder).dense("lm_head", torch.device("cpu")) for folder in (weights, qwen))
    assert (ours - exact).norm() < 1.7 * exact.norm() / (2**bits - 1)


@pytest.mark.slow
@pytest.mark.parametrize("keys", ["bits=3", "bits=6 sym=false effort=max", "scheme=W4A8", "scheme=W4AFP8 effort=max"])
def test_the_gate_accepts_them_on_two_ranks(tmp_path, keys):
    sizes = {"hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 4, "max_position_embeddings": 96}
    report = quantize(
        save_random_model(tmp_path / "source", **sizes), tmp_path / "run", *keys.split(), *GATE, "validate.tp=[1,2]"
    ).report
    assert report.verdict == "accepted", report.rejections
    assert {cell.dtype for cell in report.cells} == ({"bf16"} if "FP8" in keys else {"bf16", "fp16"})
    assert {cell.weight_only for cell in report.cells} == ({None, "INT"} if "W4A8" in keys else {None})


@pytest.mark.slow
def test_w4afp8_is_what_the_library_calls_so_and_runs_on_weights_rounded_to_fp8(qwen, tmp_path):
    keys = ["scheme=W4AFP8", "method=rtn", "validate.engines=[]"]
    model = StoredModel(weights := quantize(qwen, tmp_path, *keys).weights)
    written = QuantizationScheme.model_validate(model.quantization["config_groups"]["group_0"])
    theirs = preset_name_to_scheme("W4AFP8", ["Linear"])
    assert (written.weights, written.input_activations) == (theirs.weights, theirs.input_activations)
    name, cpu = "mlp.down_proj", torch.device("cpu")
    exact = model.dense(f"model.layers.0.{name}", cpu)
    served = (
        Runner(model, torch.float32, cpu, editable=True, quantizes=frozenset(["fp8", FP8_PRODUCTS]))
        .block(0)
        .linears[name]
        .dense()
    )
    levels = served / (model.weight(f"model.layers.0.{name}").scales.float().amax(0) / 56)
    torch.testing.assert_close(levels, levels.to(torch.float8_e4m3fn).float())
    assert 0.01 < (served - exact).norm() / exact.norm() < 0.05
    assert kl(their_logits(weights, some_tokens()), our_logits(weights, some_tokens())) < 0.02
    for key, says in (("validate.hardware=a100", "capability 9.0"), ("validate.dtypes=[fp16]", "only in bf16")):
        assert says in messages(audit_report(weights, key).rejections)


@pytest.mark.slow
def test_mxfp8_from_the_library_is_accepted_and_rejected_once_its_scales_are_wrong(qwen, tmp_path):
    folder, keys = compress(qwen, tmp_path / "model", {"MXFP8": ["Linear"]}), [f"validate.source={qwen}", GATE[1]]
    report = validate(folder, tmp_path / "good", *keys).report
    assert report.verdict == "accepted" and {cell.weight_only for cell in report.cells} == {None, "MXFP8"}
    with edit_tensors(folder) as tensors:
        tensors["model.layers.1.mlp.up_proj.weight_scale"] += 1
    assert validate(folder, tmp_path / "bad", *keys).verdict == "rejected"


@pytest.mark.slow
def test_a_solved_head_loses_less_than_a_rounded_one_and_resumes(qwen, tmp_path, monkeypatch):
    keys, tokens = ["bits=8", "modules.bits=[lm_head:3]", "calibration.samples=32", "save_minutes=0"], some_tokens()
    solved, rounded = (quantize(qwen, tmp_path / method, *keys, f"method={method}") for method in ("gptq", "rtn"))
    exact = their_logits(qwen, tokens)
    assert kl(exact, their_logits(solved.weights, tokens)) < 0.8 * kl(exact, their_logits(rounded.weights, tokens))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        spy(patch, outer, "solve", 0)
        quantize(qwen, tmp_path / "run", *keys)
    assert quantize(qwen, tmp_path / "run", *keys).report.files == solved.report.files


@pytest.mark.slow
def test_an_overflow_is_repaired_through_a_packed_head_and_embedding(tmp_path):
    scale_residual(hot := save_random_model(tmp_path / "hot", max_position_embeddings=96), 2**16)
    keys = ["method=rtn", "modules.bits=[lm_head:6,embed_tokens:8]", *GATE, "validate.tp=[1,2]"]
    assert quantize(hot, tmp_path / "run", *keys).verdict == "rejected"
    repaired, tokens = quantize(hot, tmp_path / "run", *keys, "repair.enabled=true"), some_tokens()
    assert repaired.accepted and {"lm_head", "model.embed_tokens"} <= StoredModel(repaired.weights).schemes.keys()
    assert kl(their_logits(hot, tokens), our_logits(repaired.weights, tokens, torch.float16)) < 0.1


@pytest.mark.parametrize(
    ("keys", "says"),
    [
        ("modules.bits=[embed_tokens:3]", "2, 4 or 8 bits"),
        ("modules.scheme=[lm_head:W8A8]", "only integer weights"),
        ("modules.bits=[embed_tokens:8] validate.engines=[transformers]", "embedding's `weight`"),
    ],
)
def test_a_head_or_an_embedding_that_would_not_load_is_refused(qwen, tmp_path, keys, says):
    with pytest.raises(api.BadInput, match=says):
        quantize(qwen, tmp_path, *keys.split())


def test_a_tied_head_is_refused(trained, tmp_path):
    with pytest.raises(api.BadInput, match="one tensor"):
        quantize(trained, tmp_path, "modules.bits=[lm_head:8]")


@pytest.mark.mostly_slow("W8A8")
@pytest.mark.parametrize("scheme", ["W8A8", "NVFP4"])
def test_smoothing_spares_the_inputs_beside_a_planted_loud_channel(tmp_path, scheme):
    source, tokens = save_random_model(tmp_path / "source", num_hidden_layers=1), some_tokens()
    with edit_tensors(source) as tensors:
        tensors["model.layers.0.post_attention_layernorm.weight"][::16] *= 64
        for name in ("gate_proj", "up_proj"):
            tensors[f"model.layers.0.mlp.{name}.weight"][:, ::16] /= 64

    def loss(smooth):
        weights = quantize(
            source, tmp_path / str(smooth), f"scheme={scheme}", *[f"smooth={smooth}"] * (not smooth)
        ).weights
        runner = Runner(StoredModel(weights), torch.float32, torch.device("cpu"), quantizes=frozenset(["int", "nvfp4"]))
        return kl(their_logits(source, tokens), runner.logits(runner.forward([Span(len(tokens))], tokens)))

    assert loss(True) < loss(False) / 3
