"""Today's model types, with and without an entry, against plain transformers."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig

from quantgate import api
from quantgate.model.run import attention
from quantgate.model.run.attention import KvCache, Span
from quantgate.model.run.runner import Runner
from quantgate.model.storage.stored import StoredModel
from quantgate.model.structure import traced
from quantgate.model.structure.spec import ModelSpec
from quantgate.quantize import activations, stores
from quantgate.quantize.blocks import BlockSolver

from editing import copy_model, edit_json, edit_tensors, load_tensors
from helpers import (
    FAMILY_SIZES,
    SMALL_JOB,
    kl,
    messages,
    mostly_slow,
    our_logits,
    quantize,
    save_random_model,
    some_tokens,
    spy,
    their_logits,
    validate,
)
from tiny_types import CURRENT_TYPES, SLIDING, TOWER, auto_class, save_current_type

CPU = torch.device("cpu")
FP16 = ("validate.language=false", "validate.dtypes=[fp16]")
# For each type: a linear that the gate can split, in a part that sets the type apart.
PLANTED = {
    "qwen3_5": "layers.2.linear_attn.out_proj",
    "qwen3_5_moe": "layers.1.mlp.shared_expert.down_proj",
    "gemma4": "layers.3.self_attn.o_proj",
    "gemma3": "layers.1.mlp.down_proj",
    "mistral3": "layers.1.self_attn.o_proj",
    "qwen3_vl": "layers.0.mlp.down_proj",
    "nemotron_h": "layers.0.mixer.out_proj",
    "glm_moe_dsa": "layers.1.self_attn.o_proj",
    "deepseek_v3": "layers.2.mlp.shared_experts.down_proj",
    "glm4_moe": "layers.1.mlp.experts.3.down_proj",
    "qwen3_next": "layers.0.linear_attn.out_proj",
    "minimax_m2": "layers.1.block_sparse_moe.experts.1.w2",
    "gpt_oss": "layers.0.mlp.experts.2.down_proj",
    "llama4_text": "layers.1.feed_forward.experts.2.down_proj",
    "granitemoehybrid": "layers.2.mamba.out_proj",
}


def engine_says(report, engine):
    return next(row["loads"] for row in report.engines if (row["engine"], row["tp"]) == (engine, 1))


@pytest.mark.parametrize("model_type", CURRENT_TYPES)
def test_prefill_forks_and_decoding_match_transformers(current, model_type):
    folder, tokens = current(model_type), some_tokens(48)
    expected, runner = their_logits(folder, tokens), Runner(StoredModel(folder), torch.float32, CPU)
    runner.replay.chunk_tokens, cache = 17, KvCache(48)
    spans = [Span(5), Span(40, 0, cache), Span(6, 40, cache.fork()), Span(4, 40, last := cache.fork())]
    prefill = runner.forward(spans, tokens[:5] + tokens[:40] + tokens[:6] + tokens[40:44])
    decoded = [runner.forward([Span(1, position, last)], [tokens[position]]) for position in range(44, 48)]
    found = runner.logits(torch.cat([prefill[5:45], prefill[51:], *decoded]))
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)
    assert kl(expected, our_logits(folder, tokens, torch.float16)) < 5e-3


@pytest.mark.parametrize("model_type", mostly_slow(CURRENT_TYPES, "gpt_oss", "deepseek_v3"))
def test_a_type_is_quantized_accepted_and_rejected_where_an_overflow_is_planted(current, tmp_path, model_type):
    source, tokens = current(model_type), some_tokens(24)
    gate = ("validate.enabled=true", "validate.tp=[1,2]", *FP16)
    result = quantize(source, tmp_path / "run", "format=compressed-tensors", *SMALL_JOB, *gate)
    assert result.accepted and len(result.report.cells) == 4, result.report.rejections
    assert kl(their_logits(source, tokens), ours := our_logits(result.weights, tokens)) < 0.25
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


@pytest.mark.parametrize(
    ("model_type", "sizes"),
    [
        ("mistral", {"sliding_window": 20, "layer_types": ["full_attention", "sliding_attention"], "head_dim": 32}),
        ("qwen2_moe", FAMILY_SIZES["qwen2_moe"] | {"use_sliding_window": True, "sliding_window": 20}),
        ("gpt2", {}),
        ("bloom", {}),
        ("roberta", {"is_decoder": True}),
        ("diffllama", {}),
    ],
)
def test_what_only_the_models_own_forward_knows_is_kept(tmp_path, model_type, sizes):
    folder, tokens = save_random_model(tmp_path, model_type, **sizes), some_tokens()
    torch.testing.assert_close(our_logits(folder, tokens), their_logits(folder, tokens), atol=2e-4, rtol=0)


def test_a_model_that_is_not_causal_gets_no_verdict(qwen, tmp_path):
    with edit_json(folder := copy_model(qwen, tmp_path / "model")) as config:
        config["is_causal"] = False
    with pytest.raises(api.BadInput, match=r"not supported.*differs from its own plain forward"):
        validate(folder, tmp_path / "out")


def test_the_self_check_does_not_use_an_attention_that_is_wrong(monkeypatch):
    config = {"model_type": "mistral", "hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
    config |= {"num_hidden_layers": 1, "sliding_window": 4, "vocab_size": 64}
    assert ModelSpec(config).batching.packed
    monkeypatch.setattr(attention.Mask, "is_plain", lambda mask, span, keys: span.length in (1, keys))
    monkeypatch.setattr(traced, "_analysis", traced._traced.__wrapped__)
    assert ModelSpec(config).batching.attention == "eager"


def test_a_model_that_acts_on_positions_past_the_sample_is_not_packed():
    config = {"model_type": "llama4_text", "hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
    assert not ModelSpec(config | {"num_hidden_layers": 4, "floor_scale": 8192}).batching.packed


class LargestTensor(TorchDispatchMode):
    values = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not result.is_meta and not result.is_mkldnn:
            self.values = max(self.values, result.untyped_storage().nbytes() // result.itemsize)
        return result


@pytest.mark.parametrize("model_type", ["gpt_oss", "gemma4", "bloom"])
def test_a_long_prompt_holds_no_full_matrix_of_scores(current, tmp_path, model_type):
    folder = current(model_type) if model_type in CURRENT_TYPES else save_random_model(tmp_path, model_type)
    runner, length = Runner(StoredModel(folder), torch.float32, CPU), 3072
    with LargestTensor() as largest:
        runner.forward([Span(length, 0, KvCache(length))], some_tokens(length))
    assert largest.values <= length * length / 3


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["nemotron_h", "gpt2"])
def test_without_an_entry_the_report_says_what_is_unknown_or_undone(current, tmp_path, model_type):
    source = (
        current(model_type)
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


def test_without_an_entry_factors_that_may_cancel_warn_and_a_lone_one_rejects(current, tmp_path):
    source, block = current("minimax_m2"), "model.layers.1"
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


def test_the_refit_holds_where_linears_read_the_residual_stream_itself(tmp_path):
    source, tokens = save_random_model(tmp_path / "source", "olmo2"), some_tokens()
    exact, weights = their_logits(source, tokens), quantize(source, tmp_path / "run", "bits=8").weights
    assert (our_logits(weights, tokens) - exact).norm() < 0.02 * exact.norm()


def test_the_refit_reaches_a_type_without_an_entry(current, tmp_path, monkeypatch):
    solves = spy(monkeypatch, BlockSolver, "_statistics")
    quantize(current("nemotron_h"), tmp_path, *SMALL_JOB)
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
    current, tmp_path, monkeypatch, model_type, redone
):
    job = (*SMALL_JOB, "save_minutes=0")
    whole = quantize(current(model_type), tmp_path / "whole", *job).report
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(activations, "choose_store", lambda *arguments: stores.DiskStore)
        spy(patch, BlockSolver, "quantize_block", 2)
        quantize(current(model_type), tmp_path / "run", *job)
    blocks = spy(monkeypatch, BlockSolver, "quantize_block")
    assert quantize(current(model_type), tmp_path / "run", *job).report.files == whole.files
    assert [index for _, index in blocks] == redone


@pytest.mark.parametrize("model_type", ["mixtral", "qwen3_5_moe"])
def test_experts_read_alike_stacked_or_apart(current, tmp_path, model_type):
    apart = (
        current(model_type)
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


@pytest.mark.parametrize("readers", [0, 2])
def test_only_the_keys_and_values_that_a_later_block_reads_are_held_and_charged(tmp_path, monkeypatch, readers):
    source = save_current_type(tmp_path / "source", "gemma4", num_kv_shared_layers=readers, max_position_embeddings=24)
    held, solve = [], BlockSolver.quantize_block

    def measured(solver, index):
        tensors = solve(solver, index)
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
