import json
import struct

import pytest
import torch

from quantgate import cli
from quantgate.api import BadInput, RunFailed
from quantgate.model.storage.stored import StoredModel
from quantgate.model.storage.tokenizer import Tokenizer
from quantgate.validate import measure, probe_text
from quantgate.validate.checks.collapse import find_loop
from quantgate.validate.checks.kernel_overflow import largest_sums

from testing.editing import copy_model, edit_json, edit_tensors, scale_residual, write_gptq
from testing.faults import FAULTS, overflow_on
from testing.helpers import kl, messages, our_logits, quantize, spy, their_logits, validate
from testing.planting import Bench, Healthy
from testing.tiny_types import save_random_model

RANDOM_WEIGHTS = "validate.language=false"


def planted(name, trained, tmp_path, format="gptq"):
    bench = Bench(Healthy(trained), tmp_path, format)
    next(case for case in FAULTS if case.name == name).plant(bench)
    return bench


@pytest.mark.slow
def test_uneven_ranks_and_copied_kv_heads_compute_the_same_model(tmp_path):
    folder = save_random_model(
        tmp_path / "model", "qwen2", hidden_size=96, num_attention_heads=6, intermediate_size=200
    )
    write_gptq(folder, shuffle=True)
    report = validate(folder, tmp_path / "out", RANDOM_WEIGHTS, "validate.tp=[3]", "validate.engines=[]").report
    assert report.verdict == "accepted", report.rejections
    assert all(0 < cell.metrics["kl_fp32"] < (1e-5 if cell.dtype == "fp16" else 1e-3) for cell in report.cells)


def test_a_collapse_that_the_source_shares_is_rejected(trained, tmp_path):
    source = planted("one token repeated", trained, tmp_path).dense
    result = quantize(source, tmp_path / "run", "validate.enabled=true", "method=rtn")
    assert {finding.check for finding in result.report.rejections} == {"collapse"}
    assert "The source model would go there too" in messages(result.report.rejections)


def test_empty_chat_answers_reject(trained, tmp_path):
    bench = Bench(Healthy(trained), tmp_path)
    with edit_json(bench.dense, "generation_config.json") as config:
        openers = [bench.healthy.ids(text)[0] for text in ("Hello,", "It is", "The capital")]
        config["eos_token_id"] = [2, *openers]
    assert "stops without a word" in messages(validate(bench.dense, tmp_path / "out").report.rejections)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a sentence looping", "endless blanks"])
def test_a_loop_of_a_base_models_kind_rejects_only_if_the_source_would_not_enter_it(trained, tmp_path, name):
    looping = planted(name, trained, tmp_path).dense
    result = quantize(
        looping, tmp_path / "run", "validate.enabled=true", "method=rtn", "bits=8", "validate.answer_tokens=64"
    )
    assert result.accepted, messages(result.report.rejections)
    assert max(cell.metrics["looping_share"] for cell in result.report.cells) > 0.5
    against_another = validate(
        result.weights, tmp_path / "other", f"validate.source={trained}", "validate.answer_tokens=64"
    )
    assert "collapse" in {finding.check for finding in against_another.report.rejections}


@pytest.mark.slow
@pytest.mark.parametrize("inherited", [True, False])
def test_the_dtype_is_blamed_where_the_source_is_as_wrong_in_it(trained, tmp_path, inherited):
    folder = planted("wrong in bf16 without a nan", trained, tmp_path).dense
    with edit_tensors(healthy := copy_model(folder, tmp_path / "healthy")) as tensors:
        for name in (name for name in tensors if name.endswith(".bias")):
            tensors[name].zero_()
    report = validate(folder, tmp_path / "out", f"validate.source={folder if inherited else healthy}").report
    in_cells = [finding for finding in report.rejections if finding.prompts and finding.dtype == "bf16"]
    assert in_cells and all(("more bits will not help" in str(finding.advice)) == inherited for finding in in_cells)
    assert ("source model is wrong in bf16 too" in messages(in_cells)) == inherited


def test_random_weights_pass_only_with_the_waiver(qwen, tmp_path):
    assert "Perplexity on plain English" in messages(validate(qwen, tmp_path).report.rejections)
    result = validate(qwen, tmp_path, RANDOM_WEIGHTS)
    assert result.accepted
    assert {"validate.language=false", "no comparable validate.source was given"} <= {
        gap["why"] for gap in result.report.unchecked
    }


@pytest.mark.mostly_slow
@pytest.mark.parametrize("options", [{"bits": 3}, {"bits": 4, "sym": False}, {"bits": 8, "shuffle": True}], ids=str)
def test_another_tools_healthy_checkpoint_is_accepted_and_left_alone(trained, tmp_path, options):
    write_gptq(folder := copy_model(trained, tmp_path / "model"), **options)
    before = {path: path.read_bytes() for path in folder.iterdir()}
    result = validate(folder, tmp_path / "out", f"validate.source={trained}", "validate.engines=[transformers]")
    assert result.accepted, result.report.rejections
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["report"]


def test_rescaling_and_padding_are_no_loss_against_the_source(trained, tmp_path):
    bench = planted("groups that straddle ranks", trained, tmp_path)
    scale_residual(bench.dense, 0.25)
    result = validate(bench.quantize(), tmp_path / "out", f"validate.source={trained}")
    assert result.accepted, result.report.rejections


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("tensor", "change", "module"),
    [
        ("model.layers.1.self_attn.k_proj.bias", lambda t: t * 0, "model.layers.1.self_attn.k_proj"),
        ("model.layers.1.input_layernorm.weight", lambda t: t * 2, "model.layers.1.input_layernorm"),
        ("model.layers.0.mlp.up_proj.scales", lambda t: t * 2, "model.layers.0.mlp.up_proj"),
        (
            "model.layers.0.mlp.gate_proj.scales",
            lambda t: t.index_fill(1, torch.tensor([5]), 0),
            "model.layers.0.mlp.gate_proj",
        ),
        ("model.norm.weight", lambda t: t * 0 + 1, "model.norm"),
        ("model.embed_tokens.weight", lambda t: t.index_fill(0, torch.tensor([777]), 0), "model.embed_tokens"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_any_changed_tensor_is_named(qwen, tmp_path, tensor, change, module):
    folder = quantize(qwen, tmp_path / "run", "method=rtn").weights
    with edit_tensors(folder) as tensors:
        tensors[tensor] = change(tensors[tensor])
    report = validate(folder, tmp_path / "out", f"validate.source={qwen}", RANDOM_WEIGHTS).report
    assert [finding.module for finding in report.rejections if finding.check == "weights"] == [module]


def test_other_metadata_only_warns(editable, trained, tmp_path):
    with edit_json(editable) as config, edit_json(editable, "generation_config.json") as generation:
        config["initializer_range"] = 1.0
        generation.update(do_sample=True, temperature=0.7)
    result = validate(editable, tmp_path / "out", f"validate.source={trained}")
    assert result.accepted
    assert "initializer_range" in messages(result.report.warnings) and "temperature" in messages(result.report.warnings)


def test_swapped_tokens_reject_against_the_source(editable, trained, tmp_path):
    with edit_json(editable, "tokenizer.json") as tokenizer:
        vocabulary = tokenizer["model"]["vocab"]
        vocabulary["~"], vocabulary["^"] = vocabulary["^"], vocabulary["~"]
    assert "the token '^'" in messages(
        validate(editable, tmp_path / "out", f"validate.source={trained}").report.rejections
    )


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("config.json", b"{", "not valid JSON"),
        ("config.json", None, "config.json is missing"),
        ("config.json", {"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ("config.json", {"vocab_size": 2**23}, "has shape"),
        ("config.json", {"quantization_config": {"quant_method": "gptq", "bits": "4"}}, "bits"),
        ("config.json", {"quantization_config": None}, "is missing"),
        ("tokenizer.json", None, "tokenizer is missing"),
        ("tokenizer.json", b"[]", "tokenizer cannot be loaded"),
        ("chat_template.jinja", b"{{ ''.__class__.__mro__[1].__subclasses__() }}", "chat template"),
        ("model-00001-of-00003.safetensors", struct.pack("<Q", 2**60), "cut short"),
        ("model.safetensors", b"", "two sets of weights"),
        (
            "model.safetensors.index.json",
            {"weight_map": {"a": "../other.safetensors"}},
            "no safetensors file beside it",
        ),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_damaged_checkpoint_is_a_rejection_that_runs_nothing(editable, tmp_path, file, content, cause):
    if isinstance(content, dict):
        content = json.dumps(json.loads((editable / file).read_text()) | content).encode()
    (editable / file).unlink() if content is None else (editable / file).write_bytes(content)
    report = validate(editable, tmp_path / "out").report
    assert report.verdict == "rejected" and not report.cells
    assert cause in messages(report.rejections)


def test_no_code_from_a_checkpoint_runs(editable, tmp_path):
    (editable / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with edit_json(editable) as config, edit_json(editable, "tokenizer_config.json") as tokenizer:
        config["auto_map"] = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
        tokenizer["auto_map"] = {"AutoTokenizer": ["custom.Tokenizer", "custom.Tokenizer"]}
    assert "custom code" in messages(validate(editable, tmp_path / "out").report.warnings)
    assert not (tmp_path / "ran").exists()


def test_the_range_pass_matches_plain_transformers(trained, tmp_path, monkeypatch):
    scripts = spy(monkeypatch, measure, "TeacherForcedBatch")
    healthy, report, expected = Healthy(trained), validate(trained, tmp_path).report, {}
    ((probes, answers),) = scripts
    sequences = {(*probe.tokens[probe.padding :], *answer[:-1]) for probe in probes for answer in answers[probe.name]}
    # A padding token sees only itself.
    for tokens in sequences | {probe.tokens[:1] for probe in probes if probe.padding}:
        for module, (_, output) in healthy.activations_on(tokens).items():
            expected[module] = max(float(output.abs().max()), expected.get(module, 0))
    peaks = {entry["module"]: entry["peak"] for entry in report.ranges if entry["place"] == "output"}
    assert len(expected) == 19 and {module: peaks[module] for module in expected} == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_thin_headroom_warns_and_a_setting_makes_it_reject(trained, tmp_path):
    stream = [
        row["peak"] for row in validate(trained, tmp_path / "out").report.ranges if row["place"] == "residual sum"
    ]
    scale_residual(folder := copy_model(trained, tmp_path / "model"), 65_504 / max(stream) / 1.5)
    result = validate(folder, tmp_path / "out")
    assert result.accepted and "headroom" in messages(result.report.warnings)
    assert {
        finding.check for finding in validate(folder, tmp_path / "out", "validate.min_headroom=2").report.rejections
    } == {"range"}


@pytest.mark.parametrize("keys", [["bits=4"], ["bits=8", "sym=false"], ["scheme=FP8_DYNAMIC"]], ids=str)
def test_an_unscaled_sum_is_the_output_over_its_scale(trained, tmp_path, keys):
    model = StoredModel(quantize(trained, tmp_path, "method=rtn", "group_size=-1", *keys).weights)
    weight, x = model.weight("model.layers.0.mlp.up_proj"), torch.randn(3, 128, generator=torch.Generator())
    wanted = (x.double() @ weight.dequantize().double() / weight.scales.double()).abs().amax(-1)
    torch.testing.assert_close(largest_sums(x, weight).double(), wanted, rtol=1e-5, atol=0)


@pytest.mark.parametrize("override", ["validate.hardware=H100", "validate.engines=[transformers]"])
def test_a_kernel_that_cannot_be_reached_only_warns(trained, tmp_path, override):
    bench = planted("unscaled codes", trained, tmp_path)
    result = validate(bench.checkpoint, tmp_path / "out", override, "validate.dtypes=[fp16]")
    assert result.accepted, result.report.rejections
    assert any(finding.emulated and "Marlin" in finding.message for finding in result.report.warnings)


@pytest.mark.slow
@pytest.mark.parametrize(("hardware", "severity"), [("a100", "reject"), ("any", "warn")])
def test_hummings_sum_of_fp8_codes_rejects_only_on_a_card_that_is_named(trained, tmp_path, hardware, severity):
    with edit_tensors(folder := copy_model(trained, tmp_path / "model")) as tensors:
        tensors["model.layers.0.mlp.up_proj.weight"] *= 256
        tensors["model.layers.0.mlp.down_proj.weight"] /= 256
    weights = quantize(folder, tmp_path / "run", "method=rtn", "scheme=FP8_DYNAMIC").weights
    findings = validate(
        weights, tmp_path / "out", f"validate.hardware={hardware}", "validate.search=false"
    ).report.findings
    (finding,) = (own for own in findings if own.check == "kernel" and own.module == "model.layers.0.mlp.down_proj")
    assert finding.severity == severity and "Humming" in finding.message


def test_large_attention_scores_warn(qwen, tmp_path):
    with edit_tensors(folder := copy_model(qwen, tmp_path / "model")) as tensors:
        for name in ("q_proj", "k_proj"):
            tensors[f"model.layers.1.self_attn.{name}.bias"][15] = 300
    warnings = validate(folder, tmp_path / "out", RANDOM_WEIGHTS).report.warnings
    assert [warning.module for warning in warnings if "eager attention" in warning.message] == [
        "model.layers.1.self_attn"
    ]


@pytest.mark.slow
def test_held_out_text_is_scored_as_transformers_scores_it(rounded, trained, tmp_path):
    (text := tmp_path / "text.txt").write_text(probe_text.CLOSING_PROSE[::-1])
    tokens = Tokenizer(trained).encode(text.read_text())
    expected = kl(their_logits(trained, tokens), our_logits(rounded, tokens))
    overrides = [f"validate.source={trained}", f"validate.text={text}"]
    result = validate(rounded, tmp_path / "out", *overrides, f"validate.max_kl={expected * 1.1}")
    assert result.accepted and result.report.quality["kl_source"] == pytest.approx(expected, rel=1e-3)
    report = validate(
        rounded, tmp_path / "out", *overrides, f"validate.max_kl={expected * 0.9}", "validate.max_perplexity=2"
    ).report
    assert [finding.check for finding in report.rejections] == ["quality", "quality"]
    with pytest.raises(BadInput, match=r"needs validate\.source"):
        validate(rounded, tmp_path / "out", "validate.max_kl=1")


@pytest.mark.slow
def test_a_users_prompt_finds_its_own_fault_and_stays_text(trained, tmp_path, capsys):

    bench = Bench(Healthy(trained), tmp_path)
    overflow_on(bench, bench.healthy.ids("\x1b")[0])
    assert validate(bench.dense, tmp_path / "out", "validate.search=false").accepted
    (prompts := tmp_path / "prompts.txt").write_bytes("\ufefffine\r\n\r\n<script>[red]\x1b[2J\r\n".encode())
    command = [
        "validate",
        str(bench.dense),
        f"output={tmp_path / 'out'}",
        "validate.tp=1",
        "validate.search=false",
        f"validate.prompts={prompts}",
    ]
    assert cli.main(command) == 1
    printed, page = capsys.readouterr().out, (tmp_path / "out/report/report.html").read_text()
    assert "'your prompt 2'" in printed and "\x1b" not in printed
    assert "&lt;script&gt;" in page and "<script" not in page and "<svg" in page and "http:" not in page


def test_files_that_change_under_the_gate_get_no_verdict(editable, tmp_path, monkeypatch):
    assert validate(editable, tmp_path / "out").accepted
    monkeypatch.setattr(measure, "release_memory", lambda: (editable / "new.txt").write_text("x"))
    with pytest.raises(RunFailed, match="changed while"):
        validate(editable, tmp_path / "out")
    assert not (tmp_path / "out/report/report.json").exists()


def test_validate_writes_neither_into_its_input_nor_over_a_runs_report(rounded):
    with pytest.raises(BadInput, match="must not change"):
        validate(rounded, rounded)
    with pytest.raises(BadInput, match="folder of a `quantize`"):
        validate(rounded, rounded.parent)


@pytest.mark.parametrize("period", [1, 2, 5, 13])
def test_a_loop_is_found_with_its_start_and_period(period):
    lead = list(range(100, 117))
    assert find_loop(lead + (list(range(period)) * 40)[:40]) == (17, period)
    assert find_loop(list(range(period)) * 20 + lead) is None
