"""The proof and the search as the gate and the repair use them."""

import json
import re

import pytest
import torch
from tokenizers import processors
from transformers import AutoModelForCausalLM, AutoTokenizer

from quantgate import api, cli
from quantgate.checkpoint.files import hash_files
from quantgate.config.compose import load_recipe
from quantgate.core.progress import Progress
from quantgate.model.storage.stored import StoredModel
from quantgate.model.storage.tokenizer import Tokenizer
from quantgate.model.structure.layout import ROTATED_KEYS, Site
from quantgate.repair import attempt, planning
from quantgate.repair.exactness import costs
from quantgate.validate import gate
from quantgate.validate.proof import search
from quantgate.validate.proof.bounds import Bounds
from quantgate.validate.proof.prover import prove
from quantgate.validate.settings import GateSettings

from testing.editing import copy_model, edit_tensors, scale_residual, write_gptq
from testing.faults import overflow_on
from testing.helpers import (
    QUICK_GATE,
    audited,
    kl,
    messages,
    our_logits,
    quantize,
    some_tokens,
    spy,
    their_logits,
    validate,
)
from testing.planting import EMBEDDING, Bench, Healthy
from testing.tiny_types import make_model, make_tokenizer

CPU, QUIET = torch.device("cpu"), Progress(visible=False)
SHORT = ("validate.dtypes=[fp16]", "validate.lengths=[64]")


@pytest.fixture(scope="module")
def healthy(trained):
    return Healthy(trained)


@pytest.fixture(scope="module")
def warm(trained, tmp_path_factory):
    """Its bound is several times the limit, and what prompts reach is well under it."""
    scale_residual(folder := copy_model(trained, tmp_path_factory.mktemp("warm") / "model"), 2**9)
    return folder


def repair(checkpoint, output, *overrides):
    return api.repair(checkpoint, [f"output={output}", *QUICK_GATE, *SHORT, *overrides])


def is_finite_in_fp16(folder, prompt):
    tokens = AutoTokenizer.from_pretrained(folder)(prompt).input_ids if isinstance(prompt, str) else prompt
    return bool(their_logits(folder, tokens, torch.float16).isfinite().all())


def quoted_prompt(finding):
    return json.loads(re.search(r' of the (?:prompt|token ids) (".*"|\[.*]), in', finding.message)[1])


def test_what_is_proved_says_so_and_is_not_searched(rounded, tmp_path, monkeypatch, capsys):
    searches = spy(monkeypatch, search.Search, "run")
    assert (
        cli.main(["validate", str(rounded), f"output={tmp_path}", *QUICK_GATE, *SHORT, "validate.require_proof=1"]) == 0
    )
    report = api.Report.load(tmp_path / "report/report.json")
    assert report.proof["status"] == "proved" and not searches
    assert max(entry["peak"] for entry in report.ranges) < report.proof["bound"] < 65_504
    assert "Proved: No prompt can overflow fp16" in capsys.readouterr().out and "assumes" in report.proof["why"]


def test_what_is_unproved_says_where_and_rejects_only_if_asked(warm, tmp_path):
    report = validate(warm, tmp_path, *SHORT).report
    proof = report.proof
    assert report.verdict == "accepted" and proof["status"] == "unproved" and "fp16 ends at 65,504" in proof["why"]
    assert proof["module"] == "model.layers.1.mlp.down_proj" and proof["bound"] == proof["blocks"][1]["bound"]
    assert proof["blocks"][1]["searched"] == proof["searched"]["peak"] < 65_504 < proof["bound"]
    assert "fp16 on prompts other than the probes and those searched" in str(report.unchecked)
    assert "highest peak that the search found" in (tmp_path / "report/report.html").read_text()
    strict = validate(warm, tmp_path, *SHORT, "validate.require_proof=true", "validate.search=false").report
    assert [finding.check for finding in strict.rejections] == ["proof"] and strict.proof["searched"] is None


@pytest.mark.mostly_slow
@pytest.mark.parametrize("kind", ["word", "byte"])
def test_a_token_that_no_probe_holds_rejects_with_a_prompt_that_overflows(healthy, tmp_path, kind):
    bench = Bench(healthy, tmp_path)
    module = overflow_on(bench, healthy.spare_tokens[0] if kind == "word" else healthy.ids("\U0010ffff")[0])
    assert validate(bench.dense, tmp_path / "out", *SHORT, "validate.search=false").accepted
    finding = validate(bench.dense, tmp_path / "out", *SHORT).report.rejections[0]
    prompt = quoted_prompt(finding)
    assert finding.module == module and isinstance(prompt, str) == (kind == "word")
    assert not is_finite_in_fp16(bench.dense, prompt)
    # A repair plans from the search's peaks too.
    assert is_finite_in_fp16(repair(bench.dense, tmp_path / "repaired").weights, prompt)


def test_a_kernels_sum_on_a_token_that_no_probe_holds_rejects(healthy, tmp_path):
    bench = Bench(healthy, tmp_path, "compressed-tensors")
    module = overflow_on(bench, healthy.spare_tokens[0], product=20_000, write=6000)
    (finding,) = validate(bench.quantize("group_size=-1"), tmp_path / "out", *SHORT).report.rejections
    assert (finding.check, finding.module) == ("kernel", module) and quoted_prompt(finding)


def searched(folder, bounded, **keys):
    model, settings = StoredModel(folder), GateSettings(dtypes=["fp16"], **keys)
    with torch.no_grad():
        bounds = prove(model, settings, CPU, QUIET) if bounded else Bounds()
        # Without bounds, every site counts.
        (found := search.Search(model, Tokenizer(folder), bounds, settings, 1 if bounded else 1e9)).run(CPU, QUIET)
    return found


@pytest.mark.parametrize("bounded", [False, True])
def test_the_search_finds_what_plain_transformers_does(warm, tmp_path, monkeypatch, bounded):
    monkeypatch.setattr(search, "CPU_PASS_BYTES", 1)
    tokenizer = AutoTokenizer.from_pretrained(folder := copy_model(warm, tmp_path / "model"), bos_token="<|endoftext|>")
    template = processors.TemplateProcessing("<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)])
    tokenizer.backend_tokenizer.post_processor = template
    tokenizer.save_pretrained(folder)
    model, outputs, parts = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), [], []
    down = model.model.layers[1].mlp.down_proj

    def keep(module, args, output):
        outputs.append(output.abs().max())
        halves = zip(args[0].chunk(2, -1), down.weight.chunk(2, 1), strict=True)
        parts.extend((x @ weight.T).abs().max() for x, weight in halves)

    down.register_forward_hook(keep)
    tokens, found = torch.arange(len(tokenizer))[:, None], searched(folder, bounded)
    chats = [
        tokenizer.apply_chat_template([{"role": "user", "content": word}], add_generation_prompt=True, tokenize=False)
        for word in tokenizer.get_added_vocab()
    ]
    with torch.no_grad():
        for batch in (
            tokens,
            torch.cat([0 * tokens, tokens], 1),
            torch.tensor(tokenizer(chats, add_special_tokens=False).input_ids),
        ):
            model(batch)
    peaks = found.ranges.site_peaks()
    assert len(found.prompts) == 2 * len(tokenizer) + 3
    assert peaks[Site("model.layers.1.mlp.down_proj", "output")] == pytest.approx(float(max(outputs)), rel=1e-4)
    if not bounded:
        assert peaks[Site("model.layers.1.mlp.down_proj", "partial sum")] == pytest.approx(float(max(parts)), rel=1e-4)


def test_a_recurrent_model_is_searched_up_to_its_head(of_type):
    folder = of_type("granitemoehybrid")
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    peak = searched(folder, False).ranges.peaks[Site("lm_head", "output"), 1]
    with torch.no_grad():
        logits = model(torch.tensor([peak.row.sequence.tokens])).logits * model.config.logits_scaling
    assert peak.value == pytest.approx(float(logits.abs().max()), rel=1e-3)


@pytest.mark.mostly_slow
@pytest.mark.parametrize("format", ["gptq", "awq", "compressed-tensors"])
def test_a_recipe_is_rescaled_to_the_proof_with_one_gate(warm, tmp_path, monkeypatch, format):
    keys = ("method=rtn", f"format={format}", *SHORT, "validate.enabled=true")
    plain = quantize(warm, tmp_path / "plain", *keys[:2]).weights
    gates = spy(monkeypatch, gate, "Audit")
    result = quantize(warm, tmp_path / "run", *keys, "repair.prove=true")
    assert result.accepted, result.report.rejections
    assert result.report.proof["status"] == "proved" and len(gates) == 1
    assert kl(our_logits(plain, some_tokens()), our_logits(result.weights, some_tokens())) < 1e-6
    if format == "gptq":
        assert quantize(warm, tmp_path / "run", *keys, "repair.prove=true").report.files == result.report.files


@pytest.mark.slow
def test_repair_proves_an_accepted_checkpoint_and_one_that_must_be(warm, healthy, tmp_path):
    assert repair(warm, tmp_path / "plain").report.repair is None
    assert repair(warm, tmp_path / "asked", "repair.prove=true").report.proof["status"] == "proved"
    overflow_on(bench := Bench(healthy, tmp_path), healthy.spare_tokens[0])
    required = repair(bench.dense, tmp_path / "required", "validate.require_proof=true")
    assert required.accepted and required.report.proof["status"] == "proved"


def test_no_copy_is_written_for_a_proof_that_is_out_of_reach(warm, tmp_path, monkeypatch):
    with edit_tensors(folder := copy_model(warm, tmp_path / "model")) as tensors:
        # The proof needs these scales too small for fp16.
        tensors["model.layers.0.self_attn.o_proj.weight"] *= 2**-19
    write_gptq(folder)
    copies = spy(monkeypatch, attempt, "write_repaired")
    result = repair(folder, tmp_path / "out", "repair.prove=true", "validate.language=false")
    assert result.accepted and not copies and result.report.repair is None
    assert result.report.files["model.safetensors"] == hash_files(folder)["model.safetensors"]
    assert "No rescaling leads to a proof" in messages(result.report.warnings)


def test_a_copy_that_is_not_proved_after_all_is_dropped(warm, tmp_path, monkeypatch):
    monkeypatch.setattr(planning, "PROOF_HEADROOM", 0.4)
    copies = spy(monkeypatch, attempt, "write_repaired")
    result = repair(warm, tmp_path / "out", "repair.prove=true")
    assert result.accepted and len(copies) == 1 and result.report.repair is None


def test_a_copy_that_costs_too_much_is_dropped(warm, tmp_path, monkeypatch):
    with edit_tensors(folder := copy_model(warm, tmp_path / "model")) as tensors:
        tensors["model.layers.0.self_attn.o_proj.weight"] *= 2**-21
        tensors[EMBEDDING] = tensors[EMBEDDING].float()
    write_gptq(folder)
    monkeypatch.setattr(attempt, "KL_PER_SQUARED_ERROR", 1e-40)
    result = repair(folder, tmp_path / "out", "repair.prove=true", "repair.max_kl=1e-30", "validate.language=false")
    assert result.accepted and result.report.repair is None and result.report.proof["status"] == "unproved"


def test_the_large_recipes_ask_for_the_proof_unless_repair_is_off():
    assert load_recipe("qwen72b-g32").repair.prove
    assert not load_recipe("qwen72b-g32", ["repair.enabled=false"]).repair.enabled


TRIGGER, CHANNEL = 1001, 5


def with_a_quiet_channel(model_type, **sizes):
    """Make a random model in fp32 in which nothing writes to CHANNEL."""
    model = make_model(model_type, head_dim=32, max_position_embeddings=64, pad_token_id=None, **sizes)
    for name, tensor in model.requires_grad_(False).named_parameters():
        if tensor.ndim == 2:
            tensor.normal_(std=tensor.shape[1] ** -0.5)
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            tensor[CHANNEL] = 0
    model.get_input_embeddings().weight[:, CHANNEL] = 0
    return model


def saved(model, folder):
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def small_gain_that_loading_doubles():
    block = (model := with_a_quiet_channel("gemma3_text", query_pre_attn_scalar=32)).model.layers[0]
    block.pre_feedforward_layernorm.weight[CHANNEL] = -1 + 0.51 * 2**-11
    for linear in (block.mlp.gate_proj, block.mlp.up_proj):
        linear.weight[0] = 0
        linear.weight[0, CHANNEL] = 60_000
    return model


def scores_past_fp16_in_eager_attention():
    attention = (model := with_a_quiet_channel("granite_swa")).model.layers[0].self_attn
    attention.q_proj.weight[:32, CHANNEL] = attention.k_proj.weight[:32, CHANNEL] = 5
    return model


@pytest.mark.parametrize("make", [small_gain_that_loading_doubles, scores_past_fp16_in_eager_attention])
def test_what_transformers_overflows_on_by_default_is_neither_proved_nor_accepted(tmp_path, make):
    (model := make()).get_input_embeddings().weight[TRIGGER, CHANNEL] = 100
    folder = saved(model, tmp_path / "model")
    assert not is_finite_in_fp16(folder, [40, TRIGGER, 42])
    report = validate(
        folder, tmp_path / "out", *SHORT, "validate.language=false", "validate.engines=[transformers]"
    ).report
    assert (report.proof["status"], report.verdict) == ("unproved", "rejected")


@pytest.mark.slow
def test_a_rescaling_that_only_loading_in_16_bits_spoils_is_dropped(tmp_path):
    model = with_a_quiet_channel("gemma3_text", query_pre_attn_scalar=32)
    for block in model.model.layers:
        for norm in (block.post_attention_layernorm, block.post_feedforward_layernorm):
            norm.weight.normal_(std=0.1)[CHANNEL] = 60_000
    folder, tokens = saved(model, tmp_path / "model"), some_tokens(64)
    keys = ["validate.dtypes=[bf16]", "validate.language=false", "repair.prove=true"]
    result = repair(folder, tmp_path / "out", *keys)
    before, after = (
        kl(their_logits(folder, tokens), their_logits(path, tokens, torch.bfloat16))
        for path in (folder, result.weights)
    )
    assert result.accepted and after < 2 * before
    lenient = repair(folder, tmp_path / "lenient", *keys, "repair.max_kl=0.05").report.repair
    assert lenient["kl"] < 1e-5 and lenient["loaded_kl"]["bf16"] > 1e-3


def test_an_fp8_cache_doubles_the_bound_of_keys(trained, tmp_path):
    def bound(name, *keys):
        folder = quantize(trained, tmp_path / name, "method=rtn", "format=compressed-tensors", *keys).weights
        return prove(StoredModel(folder), GateSettings(), CPU, QUIET).peaks[
            Site("model.layers.0.self_attn", ROTATED_KEYS)
        ]

    assert bound("cached", "kv_cache=fp8") == pytest.approx(2 * bound("plain"), rel=0.01)


@pytest.fixture(scope="module")
def needs_subnormals(tmp_path_factory):
    """A channel that no token fills raises the bound, so that the proof takes o's and down's weights below 2⁻¹⁴."""
    model = with_a_quiet_channel("llama")
    for block in model.model.layers:
        block.mlp.gate_proj.weight[:64, CHANNEL] = block.mlp.up_proj.weight[:64, CHANNEL] = 200
    return saved(model.half(), tmp_path_factory.mktemp("subnormal"))


@pytest.mark.slow
def test_a_proof_says_that_it_relies_on_subnormals_and_does_not_for_hardware_that_flushes_them(
    needs_subnormals, tmp_path
):
    keys = ("validate.language=false", "repair.prove=true")
    result = repair(needs_subnormals, tmp_path / "any", *keys)
    record, tokens = result.report.repair, some_tokens(64)
    assert result.accepted and "rely on subnormal" in result.report.proof["why"] and record["flushed_kl"] > 1e-4
    assert "MI200" in messages(result.report.warnings)
    wanted = their_logits(needs_subnormals, tokens)
    for side, folder in (("old", needs_subnormals), ("new", result.weights)):
        assert 0.3 < record["served_kl"]["fp16"][side] / kl(wanted, their_logits(folder, tokens, torch.float16)) < 3
    on_amd = repair(needs_subnormals, tmp_path / "amd", *keys, "validate.hardware=mi250").report
    assert on_amd.verdict == "accepted" and on_amd.repair is None and on_amd.proof["status"] == "unproved"


def test_a_small_factor_needs_no_subnormals(warm, tmp_path):
    report = repair(warm, tmp_path, "repair.prove=true", "validate.hardware=rocm").report
    assert report.proof["status"] == "proved" and "subnormal" not in report.proof["why"] + messages(report.warnings)


@pytest.mark.slow
@pytest.mark.parametrize(("hardware", "why"), [("any", "adds in fp16"), ("rocm", "taken as zero")])
def test_a_copy_whose_activations_underflow_in_fp16_is_dropped(tmp_path, monkeypatch, hardware, why):
    drops = spy(monkeypatch, attempt.Repairer, "_drop_copy")
    model = with_a_quiet_channel("llama")
    for block in model.model.layers:
        # SiLU·up is small. An idle channel with a high bound makes its whole group shrink, while no weight underflows.
        gate, up, down = (linear.weight for linear in (block.mlp.gate_proj, block.mlp.up_proj, block.mlp.down_proj))
        gate *= 2**-13 if hardware == "any" else 2**-8
        down *= 2**9 if hardware == "any" else 2**6
        block.self_attn.o_proj.weight *= 2**-4
        gate[::32, CHANNEL], up[::32, CHANNEL], down[:, ::32] = 320, 320, 0
    write_gptq(folder := saved(model, tmp_path / "model"))
    result = repair(
        folder, tmp_path / "out", "validate.language=false", "repair.prove=true", f"validate.hardware={hardware}"
    )
    assert result.accepted and result.report.repair is None and why in drops[0][1], drops


def test_subnormal_scales_warn_only_for_hardware_that_may_flush_them(trained, tmp_path):
    scale_residual(folder := copy_model(trained, tmp_path / "model"), 2**-8)
    write_gptq(folder)
    for hardware in ("rocm", "any"):
        assert ("MI200" in messages(audited(folder, hardware=hardware)[0].warnings)) == (hardware == "rocm")


@pytest.mark.parametrize("old", [None, 1e-5])
def test_a_copy_that_is_not_finite_as_served_has_no_cost_that_could_pass(old):
    record = {"kl": 0.0, "served_kl": {"fp16": {"old": old, "new": None}}}
    assert dict(costs(record, GateSettings()))["the KL that it adds in fp16"] is None
