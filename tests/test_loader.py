"""What the gate makes of a loader's answers. A script plays the loader; tests/loader asks the real one."""

import json
import sys

import pytest

from quantgate import api
from quantgate.cli import main
from quantgate.engines.loader import process
from quantgate.engines.loader.process import find_python

from testing.editing import edit_json
from testing.helpers import QUICK_GATE, audit_report, messages, quantize, validate
from testing.tiny_types import save_random_model

SCRIPT = """#!{python}
import json, os, pathlib, sys
quantized, plain = {outcomes}
pathlib.Path(sys.argv[0] + ".environment").write_text(json.dumps(dict(os.environ)))
print(json.dumps({{"version": {version!r}}}), flush=True)
for line in sys.stdin:
    config = json.loads(pathlib.Path(json.loads(line)["folder"], "config.json").read_text())
    method = config.get("quantization_config", {{}}).get("quant_method")
    is_meant = method == "gptq" or "kv_cache_scheme" in config.get("quantization_config", ())
    print(json.dumps(quantized if is_meant else {{}} if method else plain), flush=True)
"""
DOWN = "model.layers.1.mlp.down_proj"
RAISES = {"error": "KeyError: 'layers.1.mlp.down_proj.qweight'", "reached": f"{DOWN}.qweight"}


def program(path, text):
    path.write_text(text)
    path.chmod(0o755)
    return path


@pytest.fixture
def loader(tmp_path):
    """Gives the key for a loader with these outcomes for GPTQ or an FP8 cache, and for the unquantized model."""

    def key(quantized=None, plain=None, version="0.36.0"):
        text = SCRIPT.format(python=sys.executable, outcomes=(quantized or {}, plain or {}), version=version)
        return f"validate.loader={program(tmp_path / 'python', text)}"

    return key


def vllm_row(report):
    return next(row for row in report.engines if row["engine"] == "vllm")


@pytest.mark.parametrize(
    ("outcome", "says"),
    [
        (RAISES, f"raises KeyError: 'layers.1.mlp.down_proj.qweight' at {DOWN}.qweight"),
        ({"unfilled": {f"{DOWN}.scales": 0.0}}, f"never loads {DOWN}.scales"),
        ({"unfilled": {"layers.0.qkv_proj.scales": 0.75}}, "only 75% of layers.0.qkv_proj.scales"),
        ({"ignored": [f"{DOWN}.qweight"]}, f"ignores {DOWN}.qweight"),
        ({"uneven": [f"{DOWN}.scales"]}, f"shares of {DOWN}.scales"),
        ({"uneven": [f"{DOWN}.qweight", f"{DOWN}.qzeros"]}, f"shares of {DOWN}.qweight"),
    ],
)
def test_a_fault_that_the_rules_miss_rejects_by_name(rounded, loader, outcome, says):
    report = audit_report(rounded, loader(outcome))
    (finding,) = report.rejections
    assert finding.check == "engine" and says in finding.message and "vLLM 0.36.0 at TP=1" in finding.message
    assert (vllm_row(report)["loads"], vllm_row(report)["basis"]) == ("no", "loader")


@pytest.mark.parametrize(
    ("outcome", "plain"),
    [
        ({"ignored": [f"{DOWN}.g_idx", f"{DOWN}.qzeros", "mtp.fc.weight"]}, {}),
        ({"unfilled": {"layers.0.self_attn.attn.k_scale": 0.0, "layers.0.experts.w13_bias": 0.0}}, {}),
        ({"uneven": [f"{DOWN}.scales", f"{DOWN}.qweight"]}, {"uneven": [f"{DOWN}.weight"]}),
        ({"ignored": [f"{DOWN}.qweight"]}, {"ignored": [f"{DOWN}.weight"]}),
    ],
)
def test_what_is_harmless_passes(rounded, loader, outcome, plain):
    report = audit_report(rounded, loader(outcome, plain))
    assert not report.rejections and (vllm_row(report)["loads"], vllm_row(report)["basis"]) == ("yes", "loader")


@pytest.mark.parametrize(
    ("outcome", "plain", "says"),
    [
        (RAISES, {"error": "AttributeError: no rotary_dim"}, "unquantized model too"),
        ({"error": "ModuleNotFoundError: No module named 'triton_kernels'"}, {}, "triton_kernels"),
        ({"error": "RuntimeError: DefaultCPUAllocator: can't allocate memory"}, {}, "allocate memory"),
        ({"error": "RuntimeError: Tensor.item() cannot be called on meta tensors"}, {}, "without a card"),
        ({"unfilled": {"lm_head.weight": 0.0}}, {"unfilled": {"lm_head.weight": 0.0}}, "lm_head.weight"),
    ],
)
def test_where_the_pretence_fails_the_rules_stand(editable, loader, outcome, plain, says):
    report = audit_report(editable, loader(outcome, plain))
    row = vllm_row(report)
    assert not report.rejections and (row["loads"], row["basis"]) == ("yes", "rules") and says in row["note"]
    with edit_json(editable) as config:
        del config["quantization_config"]["sym"]
    assert "needs the key sym" in messages(audit_report(editable, loader(outcome, plain)).rejections)


def test_an_ignored_scale_of_the_cache_counts_only_if_a_parameter_waits_for_it(trained, tmp_path, loader):
    weights = quantize(trained, tmp_path / "run", "method=rtn", "kv_cache=fp8").weights
    ignored = {"ignored": ["model.layers.0.self_attn.k_scale"]}
    assert not audit_report(weights, loader(ignored)).rejections
    waiting = ignored | {"unfilled": {"model.layers.0.self_attn.attn.k_scale": 0.0}}
    assert "ignores model.layers.0.self_attn.k_scale" in messages(audit_report(weights, loader(waiting)).rejections)


def test_a_missing_kernel_that_the_rules_do_not_know_of_only_warns(rounded, loader):
    report = audit_report(rounded, loader({"error": "ValueError: Failed to find a kernel that can implement it"}))
    assert not report.rejections and vllm_row(report)["loads"] == "doubtful"


def test_its_yes_beats_the_rules_unless_they_are_about_what_comes_after_loading(editable, loader):
    with edit_json(editable) as config:
        del config["quantization_config"]["sym"]
    report = audit_report(editable, loader(version="9.1.0"))
    assert not report.rejections and vllm_row(report)["version"] == "9.1.0"
    assert "was made for 0.36.0" in vllm_row(report)["note"]
    assert "capability 7.5" in messages(audit_report(editable, loader(), "validate.hardware=v100").rejections)


def test_it_answers_for_a_type_that_the_rules_lack(tmp_path, loader):
    source = save_random_model(tmp_path / "source", "helium", head_dim=32, pad_token_id=None)
    keys = [f"model={source}", *QUICK_GATE]
    answers = [
        api.plan("smollm2-135m-g32", [*keys, key]).engines[0]["loads"] for key in ("validate.loader=none", loader())
    ]
    assert answers == ["unknown", "yes"]


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("#!/bin/sh\necho \"ModuleNotFoundError: No module named 'vllm'\" >&2", "No module named"),
        ('#!/bin/sh\necho \'{"version": "0.36.0"}\'; read line; kill -9 $$', "it ended"),
        ("#!/bin/sh\necho '{no json'", "it ended"),
        ("#!/bin/sh\nsleep 60", "no answer"),
        ("no program", "cannot be started"),
    ],
)
def test_a_broken_vllm_leaves_the_verdict_to_the_rules(rounded, tmp_path, monkeypatch, text, says):
    monkeypatch.setattr(process, "MOST_SECONDS", 1)
    report = audit_report(rounded, f"validate.loader={program(tmp_path / 'python', text)}")
    (warning,) = (finding for finding in report.warnings if finding.check == "loader")
    assert not report.rejections and says in warning.message and vllm_row(report)["basis"] == "rules"


def test_the_verdict_says_where_it_loads_and_what_that_rests_on(rounded, tmp_path, loader, capsys, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    assert main(["validate", str(rounded), f"output={tmp_path / 'out'}", *QUICK_GATE, loader()]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert "Loads in: vLLM 0.36.0 at TP=1, by its own loader" in printed
    assert "transformers 5.27.1 at TP=1, by quantgate's rules" in printed
    assert "its own loader was asked, as sm90" in (tmp_path / "out/report/report.html").read_text()
    environment = json.loads((tmp_path / "python.environment").read_text())
    assert "HF_TOKEN" not in environment and environment["CUDA_VISIBLE_DEVICES"] == ""


@pytest.mark.parametrize("key", ["validate.hardware=mi300", "validate.hardware=cpu", "validate.engines=[sglang]"])
def test_it_is_not_asked_what_it_cannot_answer(rounded, tmp_path, loader, key):
    assert vllm_row(audit_report(rounded, loader(RAISES), key))["basis"] == "rules"
    assert not (tmp_path / "python.environment").exists()


def test_quantize_asks_before_it_reads_a_weight_and_takes_a_format_that_loads(trained, tmp_path, loader):
    made = quantize(trained, tmp_path / "run", "method=rtn", loader(RAISES))
    assert made.report.recipe["format"] == "compressed-tensors"
    empty = save_random_model(tmp_path / "source")
    (empty / "model.safetensors").unlink()
    with pytest.raises(api.BadInput, match=r"would not work in vLLM 0\.36\.0 at TP=1: its loader raises KeyError"):
        quantize(empty, tmp_path / "refused", "format=gptq", loader(RAISES))


def test_auto_finds_the_python_of_a_vllm_on_the_path(tmp_path, monkeypatch):
    monkeypatch.setattr(process, "find_spec", lambda name: None)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert find_python("auto") is None
    program(tmp_path / "vllm", "#!/opt/serving/bin/python3.12\n")
    assert str(find_python("auto")) == "/opt/serving/bin/python3.12" and find_python("none") is None
    program(tmp_path / "vllm", "#!/bin/sh\n'''exec' \"a path with spaces\"\n")
    assert find_python("auto") == tmp_path / "python"
    monkeypatch.setattr(process, "find_spec", lambda name: name == "vllm")
    assert str(find_python("auto")) == sys.executable


def test_a_loader_that_is_no_program_is_bad_input(rounded, tmp_path):
    with pytest.raises(api.BadInput, match=r"validate\.loader: .*absent is no program"):
        validate(rounded, tmp_path / "out", f"validate.loader={tmp_path / 'absent'}")
