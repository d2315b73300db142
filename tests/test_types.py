"""Every type is quantized and gated, with and without an entry."""

import re

import pytest
import torch
from transformers import AutoConfig

from quantgate import api
from quantgate.model.run import stores
from quantgate.model.storage.stored import StoredModel
from quantgate.quantize import activations
from quantgate.quantize.blocks import BlockSolver
from quantgate.validate.static.weights import WeightComparison

from testing.editing import copy_model, edit_json, edit_tensors, load_tensors
from testing.helpers import SMALL_JOB, kl, messages, our_logits, quantize, some_tokens, spy, their_logits, validate
from testing.tiny_types import (
    CURRENT_TYPES,
    FAMILY_SIZES,
    PLANTED,
    SLIDING,
    TOWER,
    TYPES,
    auto_class,
    save_current_type,
    save_random_model,
)

CPU = torch.device("cpu")
FP16 = ("validate.language=false", "validate.dtypes=[fp16]")


def engine_says(report, engine):
    return next(row["loads"] for row in report.engines if (row["engine"], row["tp"]) == (engine, 1))


@pytest.mark.mostly_slow("gpt_oss")
@pytest.mark.parametrize("model_type", CURRENT_TYPES)
def test_a_type_is_quantized_accepted_and_rejected_where_an_overflow_is_planted(of_type, tmp_path, model_type):
    source, tokens = of_type(model_type), some_tokens(24)
    gate = ("validate.enabled=true", "validate.tp=[1,2]", *FP16)
    result = quantize(source, tmp_path / "run", "format=compressed-tensors", *SMALL_JOB, *gate)
    assert result.accepted and len(result.report.cells) == 4, result.report.rejections
    exact, ours = their_logits(source, tokens), our_logits(result.weights, tokens)
    plain = our_logits(quantize(source, tmp_path / "plain", "format=compressed-tensors", "method=rtn").weights, tokens)
    # On so few random tokens the solver gains nothing over plain rounding, but it must not lose much.
    assert kl(exact, ours) < min(0.25, 2 * kl(exact, plain)), (kl(exact, ours), kl(exact, plain))
    if engine_says(result.report, "transformers") == "yes":
        # It expands experts in the dtype of their scales. The median leaves out tokens that go to another in bf16.
        theirs = their_logits(result.weights, tokens, torch.bfloat16)
        assert ((theirs - ours).norm(dim=1) / ours.norm(dim=1)).median() < 0.04
    else:
        kind = auto_class(AutoConfig.from_pretrained(result.weights))
        assert kind.from_pretrained(result.weights, output_loading_info=True)[1]["missing_keys"]
    with edit_tensors(result.weights) as tensors:
        headers = StoredModel(result.weights).tensors.headers
        (name,) = (
            name for name in headers if name.endswith(f"{PLANTED[model_type]}.weight_scale") and "vis" not in name
        )
        tensors[headers[name].key] *= 2**18
    report = validate(result.weights, tmp_path / "out", *FP16).report
    assert {finding.module for finding in report.rejections if finding.check == "overflow"} >= {name.rpartition(".")[0]}
    assert next(finding.module for finding in report.rejections if finding.check == "range") == name.rpartition(".")[0]


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["nemotron_h", "gpt2"])
def test_without_an_entry_the_report_says_what_is_unknown_or_undone(of_type, no_entries, tmp_path, model_type):
    source = (
        of_type(model_type)
        if model_type in CURRENT_TYPES
        else save_random_model(tmp_path / "source", model_type, max_position_embeddings=24)
    )
    result = quantize(source, tmp_path / "run", "method=awq", "format=gptq", *SMALL_JOB, "validate.enabled=true", *FP16)
    assert result.accepted, result.report.rejections
    assert engine_says(result.report, "sglang") == "unknown" and "AWQ moved no factors" in messages(
        result.report.warnings
    )
    assert any("repair, padding" in entry["what"] for entry in result.report.unchecked)
    with edit_tensors(result.weights) as tensors:
        tensors[max(name for name in tensors if name.endswith("_proj.scales"))] *= 2**20
    report = api.repair(result.weights, [f"output={tmp_path}/out", "validate.tp=[1]", *FP16]).report
    assert "has no entry that says where factors can move" in messages(report.rejections)


def test_without_an_entry_factors_that_may_cancel_warn_and_a_lone_one_rejects(of_type, no_entries, tmp_path):
    source, block = of_type("minimax_m2"), "model.layers.1"
    overrides = (f"validate.source={source}", *FP16)
    with edit_tensors(folder := copy_model(source, tmp_path / "model")) as tensors:
        tensors[f"{block}.self_attn.v_proj.weight"] *= 2
    assert [
        finding.module
        for finding in validate(folder, tmp_path / "out", *overrides).report.rejections
        if finding.check == "weights"
    ] == [f"{block}.self_attn.v_proj"]
    with edit_tensors(folder) as tensors:
        tensors[f"{block}.self_attn.o_proj.weight"] /= 2
    result = validate(folder, tmp_path / "out", *overrides)
    assert result.accepted and "only the KL can show" in messages(result.report.warnings)


@pytest.mark.parametrize("victim", ["self_attn.sinks", "mlp.router.bias", "mlp.router.weight"])
def test_factors_that_may_cancel_hide_no_other_fault_of_their_block(of_type, no_entries, tmp_path, victim):
    source, block = of_type("gpt_oss"), "model.layers.1"

    def rejected():
        findings = WeightComparison(StoredModel(folder), StoredModel(source), CPU).findings
        assert "only the KL can show" in messages(findings)
        return [finding.module for finding in findings if finding.severity == "reject"]

    with edit_tensors(folder := copy_model(source, tmp_path / "model")) as tensors:
        factors = 2.0 ** (torch.arange(len(tensors[f"{block}.post_attention_layernorm.weight"])) % 3)
        tensors[f"{block}.post_attention_layernorm.weight"] /= factors
        tensors[f"{block}.mlp.router.weight"] *= factors
        tensors[f"{block}.mlp.experts.gate_up_proj"] *= factors[:, None]
    assert not rejected()
    with edit_tensors(folder) as tensors:
        tensors[f"{block}.{victim}"] = tensors[f"{block}.{victim}"].flip(0) + 1
    assert rejected() == [f"{block}.{victim.removesuffix('.weight')}"]


def test_the_refit_holds_where_linears_read_the_residual_stream_itself(tmp_path):
    source, tokens = save_random_model(tmp_path / "source", "olmo2"), some_tokens()
    exact, weights = their_logits(source, tokens), quantize(source, tmp_path / "run", "bits=8").weights
    assert (our_logits(weights, tokens) - exact).norm() < 0.02 * exact.norm()


def test_the_refit_reaches_a_type_without_an_entry(of_type, no_entries, tmp_path, monkeypatch):
    solves = spy(monkeypatch, BlockSolver, "_statistics")
    quantize(of_type("nemotron_h"), tmp_path, *SMALL_JOB)
    aims = {f"{opened.block.index}.{name}": aim for _, opened, names, aim in solves for name in names}
    assert (aims["0.mixer.in_proj"], aims["0.mixer.out_proj"], aims["3.mixer.down_proj"]) == (
        "inputs",
        "outputs",
        "outputs",
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "redone"), [("gemma4", [0, 1, 2, 3]), ("glm_moe_dsa", [0, 1, 2]), ("qwen3_5", [2])]
)
def test_a_run_resumes_only_where_the_residual_is_all_that_later_blocks_need(
    of_type, tmp_path, monkeypatch, model_type, redone
):
    job = (*SMALL_JOB, "save_minutes=0")
    whole = quantize(of_type(model_type), tmp_path / "whole", *job).report
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(activations, "choose_store", lambda *arguments: stores.DiskStore)
        spy(patch, BlockSolver, "quantize_block", 2)
        quantize(of_type(model_type), tmp_path / "run", *job)
    blocks = spy(monkeypatch, BlockSolver, "quantize_block")
    assert quantize(of_type(model_type), tmp_path / "run", *job).report.files == whole.files
    assert [index for _, index, _ in blocks] == redone


@pytest.mark.parametrize("model_type", ["mixtral", "qwen3_5_moe"])
def test_experts_read_alike_stacked_or_apart(of_type, tmp_path, model_type):
    apart = (
        of_type(model_type)
        if model_type in CURRENT_TYPES
        else save_random_model(tmp_path / "apart", model_type, **FAMILY_SIZES[model_type])
    )
    model = auto_class(AutoConfig.from_pretrained(apart)).from_pretrained(apart)
    model.save_pretrained(stacked := copy_model(apart, tmp_path / "stacked"), save_original_format=False)
    assert any(name.endswith("mlp.experts.gate_up_proj") for name in load_tensors(stacked))
    one, other = (
        load_tensors(quantize(source, tmp_path / f"run-{source.name}", "method=rtn").weights)
        for source in (apart, stacked)
    )
    assert one.keys() == other.keys() and all(torch.equal(one[name], other[name]) for name in one)


@pytest.mark.slow
@pytest.mark.parametrize("readers", [0, 2])
def test_only_the_keys_and_values_that_a_later_block_reads_are_held_and_charged(tmp_path, monkeypatch, readers):
    source = save_current_type(tmp_path / "source", "gemma4", num_kv_shared_layers=readers, max_position_embeddings=24)
    held, solve = [], BlockSolver.quantize_block

    def measured(solver, index, block):
        tensors = solve(solver, index, block)
        chunks = {chunk for key, chunk in solver.activations._chunks.items() if key.batch != "sample"}
        entries = [entry for chunk in chunks for entry in chunk.calls[0].kwargs["shared_kv_states"].values()]
        held.append(sum(tensor.numel() for entry in entries for tensor in entry))
        return tensors

    monkeypatch.setattr(BlockSolver, "quantize_block", measured)
    quantize(source, tmp_path / "run", *SMALL_JOB, "validate.engines=[]")
    # Two streams of 16 × 24 tokens.
    assert max(held) == 2 * 16 * 24 * StoredModel(source).spec.shared.features
    assert bool(max(held)) == bool(readers)


def test_experts_may_be_saved_as_one_stack_for_each_projection(tmp_path, monkeypatch):
    pytest.importorskip("transformers", "5.27", reason="In 5.17, Step's experts lack the interface that others have.")
    text = SLIDING | {"head_dim": 32, "pad_token_id": 0, "mlp_layer_types": ["dense", "sparse"], "share_expert_dim": 64}
    text |= {"n_routed_experts": 4, "num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    monkeypatch.setitem(CURRENT_TYPES, "step3p7", {"text_config": text, "vision_config": TOWER | {"image_size": 16}})
    source, tokens = save_current_type(tmp_path / "source", "step3p7"), some_tokens()
    torch.testing.assert_close(our_logits(source, tokens), their_logits(source, tokens), atol=1e-4, rtol=0)
    assert (
        kl(
            their_logits(source, tokens),
            our_logits(quantize(source, tmp_path / "run", "bits=8", "validate.engines=[]").weights, tokens),
        )
        < 1e-3
    )


RANDOM_WEIGHTS = "validate.language=false"
SHORT = (RANDOM_WEIGHTS, "validate.lengths=[64]")


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["gemma3_text", "phi3", "qwen2_moe", "granitemoe"])
def test_awq_folds_its_factors_without_changing_the_function(of_type, tmp_path, model_type):
    result = quantize(of_type(model_type), tmp_path, "method=awq", "bits=8", "validate.enabled=true", *SHORT)
    assert result.accepted, result.report.rejections
    assert kl(their_logits(of_type(model_type), some_tokens()), our_logits(result.weights, some_tokens())) < 3e-3


def test_gemma_runs_in_fp16_only_when_asked(of_type, tmp_path):
    report = validate(of_type("gemma2"), tmp_path, *SHORT).report
    assert {cell.dtype for cell in report.cells} == {"bf16"} and report.verdict == "accepted"
    assert {"what": "fp16", "why": "vLLM refuses this family in it"} in report.unchecked
    assert len(validate(of_type("gemma2"), tmp_path, *SHORT, "validate.dtypes=[fp16,bf16]").report.cells) == 4


@pytest.fixture
def with_idle_expert(of_type, tmp_path):
    """Channel 0 is large in every token, and the router of block 1 reads it against expert 3."""
    with edit_tensors(folder := copy_model(of_type("mixtral"), tmp_path / "idle")) as tensors:
        tensors["model.embed_tokens.weight"][:, 0] = 8
        tensors["model.layers.1.block_sparse_moe.gate.weight"][3, 0] = -8
    return folder


@pytest.mark.slow
def test_an_expert_that_no_token_chooses_is_solved_reported_and_checked(with_idle_expert, tmp_path):
    expert = "model.layers.1.block_sparse_moe.experts.3"
    result = quantize(with_idle_expert, tmp_path / "run", "validate.enabled=true", *SHORT)
    assert result.accepted, result.report.rejections
    assert result.report.quantization["starved_experts"][expert] == 0
    assert "came nearest" in messages(result.report.warnings) and expert in result.report.checkpoint["idle_experts"]
    router = "model.layers.1.block_sparse_moe.gate.weight"
    assert torch.equal(load_tensors(result.weights)[router], load_tensors(with_idle_expert)[router])
    with edit_tensors(result.weights) as tensors:
        tensors[f"{expert}.w2.scales"] *= 2**19
    report = validate(result.weights, tmp_path / "out", *SHORT).report
    assert all(cell.passed for cell in report.cells) and report.verdict == "rejected"
    assert report.rejections[0].module == f"{expert}.w2" and "No probe chose" in report.rejections[0].message


def test_an_overflow_in_one_expert_is_placed_there(of_type, tmp_path):
    with edit_tensors(hot := copy_model(of_type("qwen3_moe"), tmp_path / "hot")) as tensors:
        tensors["model.layers.1.mlp.experts.2.up_proj.weight"] *= 2**16
    report = validate(hot, tmp_path / "out", *SHORT, "validate.tp=[1,2]", "validate.dtypes=[fp16]").report
    found = {
        (finding.module.rpartition(".")[0], finding.tp) for finding in report.rejections if finding.check == "overflow"
    }
    assert found == {("model.layers.1.mlp.experts.2", 1), ("model.layers.1.mlp.experts.2", 2)}


def test_skipped_granite_experts_stay_in_the_stacks_that_transformers_reads(of_type, tmp_path):
    with pytest.raises(api.BadInput, match=r"uninitialised.*modules.skip=\[experts\]"):
        quantize(of_type("granitemoe"), tmp_path, "validate.engines=[transformers]")
    weights = quantize(
        of_type("granitemoe"), tmp_path, "validate.engines=[transformers]", "modules.skip=[experts]"
    ).weights
    torch.testing.assert_close(
        their_logits(weights, some_tokens()), our_logits(weights, some_tokens()), atol=1e-4, rtol=0
    )


def test_a_changed_router_setting_rejects(of_type, tmp_path):
    with edit_json(changed := copy_model(of_type("qwen3_moe"), tmp_path / "changed")) as config:
        config["norm_topk_prob"] = False
    report = validate(changed, tmp_path / "out", *SHORT, f"validate.source={of_type('qwen3_moe')}").report
    assert "norm_topk_prob is False" in messages(report.rejections)


ENTRIES = (
    "qwen3_5", "qwen3_5_moe", "qwen3_next", "qwen3_vl", "gemma3", "gemma4", "mistral3", "glm4_moe", "deepseek_v3",
    "granitemoehybrid", "deepseek_v32", "glm_moe_dsa", "gpt_oss", "llama4_text", "minimax_m2", "nemotron_h",
    "qwen3_vl_moe",
)  # fmt: skip


@pytest.mark.mostly_slow("gemma4")
@pytest.mark.parametrize("model_type", ENTRIES)
def test_awq_moves_factors_that_cancel_and_that_the_audit_undoes(of_type, tmp_path, model_type):
    source = of_type(model_type)
    weights = quantize(source, tmp_path, "method=awq", "bits=8", "effort=fast", *SMALL_JOB).weights
    before, after = load_tensors(source), load_tensors(weights)
    assert any(
        not torch.equal(before[name], after[name])
        for name in before
        if re.search(r"\d\.(input_layer)?norm.weight", name)
    )
    # The median leaves out the few tokens that rounding sends to another expert.
    exact, found = their_logits(source, some_tokens()), our_logits(weights, some_tokens())
    assert ((found - exact).norm(dim=1) / exact.norm(dim=1)).median() < 0.04
    assert not WeightComparison(StoredModel(weights), StoredModel(source), CPU).findings


@pytest.mark.mostly_slow("gemma3_text", "phi3", "qwen2_moe", "granitemoe", "qwen3_5")
@pytest.mark.parametrize("model_type", TYPES)
def test_no_tensor_escapes_the_comparison_with_the_source(of_type, model_type, monkeypatch):
    source, model = StoredModel(of_type(model_type)), StoredModel(of_type(model_type))
    assert not WeightComparison(model, source, CPU).findings
    # Some of the newer types have tensors of one value, which no reordering changes.
    load, factor = model.tensors.load, 1 if model_type in FAMILY_SIZES else -1.5
    skipped = r"layers\.0\." if model_type in FAMILY_SIZES else r"layers\.[13]\.|vis|experts\.[1-9]"
    for victim in (name for name in model.tensors.headers if not re.search(skipped, name)):

        def damaged(name, rows=slice(None), victim=victim):
            return (load(name).flip(-1) * factor if name == victim else load(name))[rows]

        monkeypatch.setattr(model.tensors, "load", damaged)
        assert any(found.severity == "reject" for found in WeightComparison(model, source, CPU).findings), victim
