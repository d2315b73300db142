"""The engine table and the verdicts against a real vLLM on a CPU. docs/guides/servers.md says what this covers."""

import pytest
import torch

from quantgate import api
from quantgate.validate.server.launch import launch_command, launched

from testing.editing import copy_model, scale_residual, write_fp8, write_gptq
from testing.helpers import QUICK_GATE, messages, quantize, validate
from testing.tiny_types import FAMILY_SIZES, save_current_type, save_random_model

pytestmark = pytest.mark.engine
avx512 = pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() != "AVX512", reason="vLLM's kernels for 4 bits on a CPU need AVX-512"
)
ON_VLLM = ("validate.serve=vllm", "validate.hardware=cpu", "validate.search=false")
IN_BF16 = (*ON_VLLM, "validate.dtypes=[bf16]")
COMPRESSED = "format=compressed-tensors"
RANDOM = "validate.language=false"
# Made without the engines' rules, so that what they refuse can be tried too.
UNRULED = ("method=rtn", "validate.engines=[]")

SERVED = {
    "gptq": [],
    "gptq, signed scales": ["signed_scales=true", "method=gptq"],
    "gptq by channel": ["group_size=-1"],
    "awq": ["format=awq", "sym=false"],
    "compressed": [COMPRESSED],
    "compressed, asymmetric": [COMPRESSED, "sym=false", "group_size=64"],
    "gptq with exceptions": ["modules.skip=[down_proj]", "modules.group_size=[o_proj:64]"],
    "awq with exceptions": ["format=awq", "sym=false", "modules.skip=[q_proj,k_proj,v_proj]"],
    "compressed with exceptions": [COMPRESSED, "modules.skip=[o_proj]", "modules.group_size=[gate_proj:64,up_proj:64]"],
    "FP8": ["scheme=FP8_DYNAMIC"],
    "FP8 with its cache": ["scheme=FP8_DYNAMIC", "kv_cache=fp8"],
    "W8A8": ["scheme=W8A8"],
}
REFUSED = {
    "8 bits": ["bits=8"],
    "NVFP4": ["scheme=NVFP4"],
    "NVFP4A16": ["scheme=NVFP4A16"],
}
REFUSED_GPTQ = {"asymmetric": {"sym": False}, "3 bits": {"bits": 3}, "activation order": {"shuffle": True}}
# Each with the modules that this build has no kernel for, by their kind or their toy size.
FAMILIES = {"qwen3": [], "gemma3_text": [], "phi3": [], "qwen3_moe": ["experts"], "granitemoe": ["experts"]}
NEW_TYPES = {
    "glm4_moe": ["experts"],
    "deepseek_v3": ["experts", "q_a_proj", "kv_a_proj_with_mqa"],
    "qwen3_next": ["experts"],
}
# The CPU's kernel for RoPE crashes on the 24 rotated features of the usual toy.
SIZES = FAMILY_SIZES | {"phi3": FAMILY_SIZES["phi3"] | {"hidden_size": 256, "num_attention_heads": 2}}
# This build routes by a sigmoid only where experts come in groups, and has no experts without a gate.
FATAL_TYPES = {"minimax_m2": ["experts"], "nemotron_h": ["experts", "in_proj"]}
# Keys that vLLM reads and transformers does not write, and what the CPU's kernels need.
CHANGES = {
    "minimax_m2": {"rotary_dim": 32, "scoring_func": "sigmoid", "use_routing_bias": True},
    "deepseek_v3": {
        "topk_method": "noaux_tc", "scoring_func": "sigmoid",
        "kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128,
        "rope_parameters": {
            "rope_type": "yarn", "rope_theta": 10000.0, "factor": 4.0, "original_max_position_embeddings": 64,
            "mscale": 1.0, "mscale_all_dim": 1.0, "beta_fast": 32, "beta_slow": 1,
        },
    },
    "qwen3_next": {"linear_key_head_dim": 128, "linear_value_head_dim": 128},
}  # fmt: skip
WHOLE_MODELS = {
    "experts in gptq": ["mixtral", "format=gptq"],
    "experts in compressed-tensors": ["qwen3_moe", COMPRESSED],
    "experts skipped in awq": ["mixtral", "format=awq", "sym=false", "modules.skip=[experts]"],
    "144 outputs": ["deepseek_v3", COMPRESSED, "modules.skip=[experts]"],
}


def loads(report):
    (row,) = (row for row in report.engines if row["engine"] == "vllm")
    return row["loads"]


def served(report):
    return {(cell.dtype, cell.tp, cell.prompts): cell.passed for cell in report.cells if cell.server}


def assert_serves_as_the_gate_computes(report, *allowed):
    assert report.verdict == "accepted", messages(report.rejections)
    assert loads(report) in ("yes", *allowed)
    gaps = [cell.metrics["logprob_gap"] for cell in report.cells if cell.server]
    assert gaps and not any("not run on" in entry["what"] for entry in report.unchecked)
    print(f"loads: {loads(report)}, logprob gap {max(gaps):.4f}")


def assert_table_foretells(report):
    """What it refuses, vLLM must. What it doubts, vLLM may, since that depends on the CPU."""
    if loads(report) == "no" or (loads(report) == "doubtful" and report.verdict == "rejected"):
        assert {finding.check for finding in report.rejections if finding.server} == {"server"}
        assert not any(served(report).values())
        print(f"loads: {loads(report)}; {next(finding.message for finding in report.rejections if finding.server)}")
    else:
        assert_serves_as_the_gate_computes(report, "doubtful")


def random_source(folder, model_type, **changes):
    if model_type in SIZES:
        return save_random_model(folder, model_type, max_position_embeddings=256, **SIZES[model_type])
    return save_current_type(folder, model_type, max_position_embeddings=256, **changes)


def rounded_type(folder, model_type, skipped):
    source = random_source(folder / "source", model_type, **CHANGES.get(model_type, {}))
    return quantize(source, folder / "made", *UNRULED, COMPRESSED, f"modules.skip=[{','.join(skipped)}]").weights


@avx512
@pytest.mark.parametrize("name", SERVED)
def test_it_serves_what_the_table_says(trained, tmp_path, name):
    weights = quantize(trained, tmp_path / "made", *UNRULED, *SERVED[name]).weights
    assert_serves_as_the_gate_computes(validate(weights, tmp_path / "run", *IN_BF16).report)


@avx512
@pytest.mark.parametrize("name", REFUSED)
def test_it_refuses_what_the_table_says(trained, tmp_path, name):
    weights = quantize(trained, tmp_path / "made", *UNRULED, *REFUSED[name]).weights
    report = validate(weights, tmp_path / "run", *IN_BF16).report
    assert loads(report) == "no" and not any(served(report).values())
    (log,) = (tmp_path / "run/report/servers").iterdir()
    assert str(log) in messages(report.rejections) and "Error" in log.read_text()


@avx512
@pytest.mark.parametrize("name", REFUSED_GPTQ)
def test_other_tools_gptq(trained, tmp_path, name):
    write_gptq(folder := copy_model(trained, tmp_path / "made"), **REFUSED_GPTQ[name])
    assert_table_foretells(validate(folder, tmp_path / "run", *IN_BF16).report)


@avx512
@pytest.mark.parametrize("strategy", ["tensor", "block"])
def test_the_fp8_format(trained, tmp_path, strategy):
    write_fp8(folder := copy_model(trained, tmp_path / "made"), strategy)
    assert_table_foretells(validate(folder, tmp_path / "run", *IN_BF16).report)


@avx512
@pytest.mark.parametrize(("model_type", "skipped"), (FAMILIES | NEW_TYPES).items(), ids=[*FAMILIES, *NEW_TYPES])
def test_families(tmp_path, model_type, skipped):
    weights = rounded_type(tmp_path, model_type, skipped)
    assert_serves_as_the_gate_computes(
        validate(weights, tmp_path / "run", *IN_BF16, RANDOM).report, "unknown", "doubtful"
    )


@avx512
@pytest.mark.parametrize(("model_type", "skipped"), FATAL_TYPES.items(), ids=list(FATAL_TYPES))
def test_a_type_without_rules_is_rejected_where_the_engine_dies_on_it(tmp_path, model_type, skipped):
    weights = rounded_type(tmp_path, model_type, skipped)
    report = validate(weights, tmp_path / "run", *IN_BF16, RANDOM).report
    assert (loads(report), report.verdict) == ("unknown", "rejected")
    assert {finding.check for finding in report.rejections} == {"server"}


@avx512
@pytest.mark.parametrize("name", WHOLE_MODELS)
def test_experts_and_odd_sizes(tmp_path, name):
    model_type, *keys = WHOLE_MODELS[name]
    weights = quantize(random_source(tmp_path / "source", model_type), tmp_path / "made", *UNRULED, *keys).weights
    assert_table_foretells(validate(weights, tmp_path / "run", *IN_BF16, RANDOM).report)


def test_overflow_before_and_after_repair(trained, tmp_path):
    scale_residual(hot := copy_model(trained, tmp_path / "hot"), 2**17)
    before = validate(hot, tmp_path / "before", *ON_VLLM).report
    own = {(cell.dtype, cell.tp, cell.prompts): cell.passed for cell in before.cells if not cell.server}
    assert served(before) == own == {key: key[0] == "bf16" for key in own}
    assert {finding.check for finding in before.rejections if finding.server} == {"overflow"}
    keys = [f"output={tmp_path}/after", *QUICK_GATE, *ON_VLLM, "validate.dtypes=[fp16]"]
    assert_serves_as_the_gate_computes(after := api.repair(hot, keys).report)
    assert after.repair["rewrites"]


@avx512
def test_two_ranks(rounded, tmp_path):
    report = validate(rounded, tmp_path, *ON_VLLM, "validate.dtypes=[fp16]", "validate.tp=[2]").report
    assert_serves_as_the_gate_computes(report)


def test_an_endpoint_is_judged_by_its_weights_and_scores_tasks(trained, rounded, task_file, tmp_path):
    fields = {"checkpoint": trained, "dtype": "bfloat16", "tp": 1, "length": 2304}
    tasks = [f"validate.tasks=[{task_file('choice')},{task_file('writing')}]", "validate.dtypes=[bf16]"]
    with launched(launch_command("vllm"), fields, 600, tmp_path / "log") as url:
        right = validate(trained, tmp_path / "right", f"validate.endpoint={url}", *tasks).report
        wrong = validate(rounded, tmp_path / "wrong", f"validate.endpoint={url}", "validate.dtypes=[bf16]").report
    assert right.verdict == "accepted", messages(right.rejections)
    streamed = validate(trained, tmp_path / "streamed", *tasks).report
    assert [row["score"] for row in right.tasks] == [row["score"] for row in streamed.tasks]
    assert {row["run_by"] for row in right.tasks} == {"server"}
    assert "other weights" in messages(wrong.rejections)
