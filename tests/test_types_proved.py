"""The types that people run are rescaled to a proof, and lose it to a planted overflow."""

import pytest
import torch

from quantgate import api
from quantgate.model.storage.stored import StoredModel
from quantgate.repair import attempt

from testing.editing import copy_model, edit_tensors, heat
from testing.helpers import bounds_of, kl, messages, our_logits, quantize, some_tokens, spy, validate
from testing.tiny_types import PLANTED, save_current_type

FP16 = ("validate.language=false", "validate.dtypes=[fp16]")
RTN = ("method=rtn", "format=compressed-tensors")
PROVABLE = (
    "gpt_oss", "qwen3_5", "qwen3_5_moe", "qwen3_next", "gemma4", "deepseek_v3", "deepseek_v32", "glm_moe_dsa",
    "llama4_text", "minimax_m2", "qwen3_vl_moe",
)  # fmt: skip


@pytest.mark.mostly_slow
@pytest.mark.parametrize("model_type", PROVABLE)
def test_a_type_is_rescaled_to_a_proof_and_loses_it_to_an_overflow(of_type, tmp_path, model_type):
    # Gemma 4's bound is past the limit as it is.
    warm = heat(copy_model(of_type(model_type), tmp_path / "warm"), 1 if model_type == "gemma4" else 2**10)
    plain = quantize(warm, tmp_path / "plain", *RTN).weights
    result = quantize(warm, tmp_path / "run", *RTN, *FP16, "validate.enabled=true", "repair.prove=true")
    assert result.accepted and result.report.proof["status"] == "proved", result.report.findings
    assert result.report.repair["rewrites"][0]["kind"] == "residual" and "24 tokens" in result.report.proof["why"]
    assert kl(our_logits(plain, some_tokens(24)), our_logits(result.weights, some_tokens(24))) < 1e-6
    headers = StoredModel(result.weights).tensors.headers
    (name,) = (name for name in headers if name.endswith(f"{PLANTED[model_type]}.weight_scale") and "vis" not in name)
    with edit_tensors(result.weights) as tensors:
        tensors[headers[name].key] *= 2**18
    report = validate(result.weights, tmp_path / "out", *FP16, "validate.search=false").report
    assert (report.verdict, report.proof["status"]) == ("rejected", "unproved") and report.proof["bound"]


@pytest.mark.slow
def test_a_delta_rules_state_is_bounded_for_the_models_context(tmp_path):
    def state(context):
        peaks = bounds_of(save_current_type(tmp_path / str(context), "qwen3_5", max_position_embeddings=context)).peaks
        return next(peak for site, peak in peaks.items() if site.kind == "recurrent state")

    assert state(10_000) / state(100) == pytest.approx(101 / 11, rel=0.01)


@pytest.mark.slow
def test_no_copy_is_written_for_mambas_bound_which_no_rewrite_reaches(of_type, tmp_path, monkeypatch):
    copies = spy(monkeypatch, attempt, "write_repaired")
    warm = heat(copy_model(of_type("nemotron_h"), tmp_path / "warm"), 4)
    report = api.repair(warm, [f"output={tmp_path}/out", "validate.tp=[1]", *FP16, "repair.prove=true"]).report
    assert report.verdict == "accepted" and not copies and report.proof["module"].endswith("mixer.norm")
    assert "No rescaling leads to a proof" in messages(report.warnings)


def test_a_type_without_an_entry_is_bounded_unless_it_looks_at_the_length(of_type, no_entries):
    assert bounds_of(of_type("minimax_m2")).proved
    assert "length of the prompt" in bounds_of(of_type("llama4_text")).obstacle[1]


def test_a_router_that_is_past_the_limit_by_its_bias_alone_is_unproved(of_type, tmp_path):
    with edit_tensors(folder := copy_model(of_type("gpt_oss"), tmp_path / "model")) as tensors:
        tensors["model.layers.1.mlp.router.bias"][2] = torch.tensor(66_000.0)
    assert [site.module for site, peak in bounds_of(folder).peaks.items() if peak > 65_504] == [
        "model.layers.1.mlp.router"
    ]


@pytest.mark.slow
def test_no_copy_is_written_where_the_epsilon_that_must_stay_would_swamp_the_stream(of_type, tmp_path, monkeypatch):
    copies = spy(monkeypatch, attempt, "write_repaired")
    with edit_tensors(warm := heat(copy_model(of_type("qwen3_5"), tmp_path / "warm"), 2**10)) as tensors:
        tensors["model.language_model.embed_tokens.weight"] *= 2**-16
    report = api.repair(warm, [f"output={tmp_path}/out", "validate.tp=[1]", *FP16, "repair.prove=true"]).report
    assert report.verdict == "accepted" and report.proof["status"] == "unproved" and not copies
