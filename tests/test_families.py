import pytest
import torch
from transformers import AutoModelForCausalLM

from quantgate import api
from quantgate.model.storage.stored import StoredModel

from editing import copy_model, edit_json, edit_tensors, load_tensors
from helpers import (
    FAMILY_SIZES,
    kl,
    messages,
    mostly_slow,
    our_logits,
    quantize,
    save_random_model,
    some_tokens,
    their_logits,
    validate,
)

RANDOM_WEIGHTS = "validate.language=false"
SHORT = (RANDOM_WEIGHTS, "validate.lengths=[64]")
# So few positions that answers are short.
CONTEXT = {"max_position_embeddings": 64}
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    made = {}

    def source(family):
        if family not in made:
            made[family] = save_random_model(tmp_path_factory.mktemp(family), family, **FAMILY_SIZES[family], **CONTEXT)
        return made[family]

    return source


def heat(source, target, factor):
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


@pytest.mark.parametrize("family", mostly_slow(FAMILY_SIZES, "llama", "qwen2_moe", "gemma3_text", "phi3"))
def test_a_hot_model_is_quantized_rejected_repaired_and_accepted_at_tp_2(sources, tmp_path, family):
    hot = heat(sources(family), tmp_path / "hot", 2**16)
    gate = ("validate.enabled=true", "validate.tp=[2]", "validate.dtypes=[fp16]", "repair.enabled=true", *SHORT)
    result = quantize(hot, tmp_path / "run", "format=compressed-tensors", *gate)
    assert result.accepted, result.report.rejections
    assert result.report.quantization["overflow"] and result.report.repair["rejected_before"]
    assert result.report.repair["rewrites"][0]["kind"] == "residual"
    ours = our_logits(result.weights, some_tokens())
    assert kl(their_logits(sources(family), some_tokens()), ours) < 0.1
    if family == "granitemoe":
        loading = AutoModelForCausalLM.from_pretrained(result.weights, output_loading_info=True)[1]
        assert loading["missing_keys"], "transformers now reads these experts, so its rule can go"
    else:
        # transformers expands experts in the dtype of their scales, bf16.
        tolerance = 0.05 if "num_experts_per_tok" in FAMILY_SIZES[family] else 1e-4
        torch.testing.assert_close(their_logits(result.weights, some_tokens()), ours, atol=tolerance, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3_text", "phi3", "qwen2_moe", "granitemoe"])
def test_awq_folds_its_factors_without_changing_the_function(sources, tmp_path, family):
    result = quantize(sources(family), tmp_path, "method=awq", "bits=8", "validate.enabled=true", *SHORT)
    assert result.accepted, result.report.rejections
    assert kl(their_logits(sources(family), some_tokens()), our_logits(result.weights, some_tokens())) < 3e-3


@pytest.mark.parametrize(
    ("family", "kind", "format", "changes"),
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
def test_a_hot_channel_is_cured_wherever_the_family_stores_it(sources, tmp_path, family, kind, format, changes):
    with edit_tensors(hot := copy_model(sources(family), tmp_path / "hot")) as tensors:
        for part, index, factor in changes:
            for name in (name for name in tensors if part in name and "layers.1." in name):
                tensors[name][index] *= factor
    old = quantize(hot, tmp_path / "run", "method=rtn", f"format={format}").weights if format else hot
    overrides = [f"output={tmp_path}/out", f"validate.source={hot}", "validate.tp=[1]", "validate.dtypes=[fp16]"]
    result = api.repair(old, [*overrides, *SHORT])
    assert result.accepted, result.report.rejections
    assert [rewrite["kind"] for rewrite in result.report.repair["rewrites"]] == [kind]
    torch.testing.assert_close(our_logits(result.weights, some_tokens()), our_logits(old, some_tokens()))


@pytest.mark.parametrize("family", ["gemma3_text", "phi3", "qwen2_moe", "granitemoe"])
def test_no_tensor_escapes_the_comparison_with_the_source(sources, family, monkeypatch):
    from quantgate.validate.static.weights import WeightComparison

    source, model = StoredModel(sources(family)), StoredModel(sources(family))
    assert not WeightComparison(model, source, CPU).findings
    load = model.tensors.load
    for victim in (name for name in model.tensors.headers if "layers.0." not in name):

        def damaged(name, rows=slice(None), victim=victim):
            return (load(name).flip(-1) if name == victim else load(name))[rows]

        monkeypatch.setattr(model.tensors, "load", damaged)
        assert WeightComparison(model, source, CPU).findings, victim


def test_gemma_runs_in_fp16_only_when_asked(sources, tmp_path):
    report = validate(sources("gemma2"), tmp_path, *SHORT).report
    assert {cell.dtype for cell in report.cells} == {"bf16"} and report.verdict == "accepted"
    assert {"what": "fp16", "why": "vLLM refuses this family in it"} in report.unchecked
    assert len(validate(sources("gemma2"), tmp_path, *SHORT, "validate.dtypes=[fp16,bf16]").report.cells) == 4


@pytest.fixture
def with_idle_expert(sources, tmp_path):
    """Channel 0 is large in every token, and the router of block 1 reads it against expert 3."""
    with edit_tensors(folder := copy_model(sources("mixtral"), tmp_path / "idle")) as tensors:
        tensors["model.embed_tokens.weight"][:, 0] = 8
        tensors["model.layers.1.block_sparse_moe.gate.weight"][3, 0] = -8
    return folder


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


def test_an_overflow_in_one_expert_is_placed_there(sources, tmp_path):
    with edit_tensors(hot := copy_model(sources("qwen3_moe"), tmp_path / "hot")) as tensors:
        tensors["model.layers.1.mlp.experts.2.up_proj.weight"] *= 2**16
    report = validate(hot, tmp_path / "out", *SHORT, "validate.tp=[1,2]", "validate.dtypes=[fp16]").report
    found = {
        (finding.module.rpartition(".")[0], finding.tp) for finding in report.rejections if finding.check == "overflow"
    }
    assert found == {("model.layers.1.mlp.experts.2", 1), ("model.layers.1.mlp.experts.2", 2)}


def test_experts_are_padded_for_tp(sources, tmp_path):
    gate = ("validate.enabled=true", "validate.tp=[2]", "validate.dtypes=[bf16]", "repair.enabled=true", *SHORT)
    result = quantize(sources("qwen3_moe"), tmp_path, "group_size=64", "format=compressed-tensors", *gate)
    assert result.accepted, result.report.rejections
    assert result.report.repair["rewrites"][0]["sizes"] == {"moe_intermediate_size": 128}


def test_skipped_granite_experts_stay_in_the_stacks_that_transformers_reads(sources, tmp_path):
    with pytest.raises(api.BadInput, match=r"uninitialised.*modules.skip=\[experts\]"):
        quantize(sources("granitemoe"), tmp_path, "validate.engines=[transformers]")
    weights = quantize(
        sources("granitemoe"), tmp_path, "validate.engines=[transformers]", "modules.skip=[experts]"
    ).weights
    torch.testing.assert_close(
        their_logits(weights, some_tokens()), our_logits(weights, some_tokens()), atol=1e-4, rtol=0
    )


def test_a_changed_router_setting_rejects(sources, tmp_path):
    with edit_json(changed := copy_model(sources("qwen3_moe"), tmp_path / "changed")) as config:
        config["norm_topk_prob"] = False
    report = validate(changed, tmp_path / "out", *SHORT, f"validate.source={sources('qwen3_moe')}").report
    assert "norm_topk_prob is False" in messages(report.rejections)
