"""Hostile or mistyped input is refused quickly, in words, and stays text."""

import resource
import threading

import pytest
import torch
from safetensors.torch import save_file

from quantgate import api, cli
from quantgate.checkpoint import tensors as reading
from quantgate.core import guard
from quantgate.core.guard import bounded
from quantgate.model.storage.tokenizer import Tokenizer

from testing.editing import copy_model, edit_json, edit_tensors, load_tensors
from testing.helpers import QUICK_GATE, messages, quantize, spy, validate

LOOP = "{% for a in range(99999) %}{% for b in range(99999) %}BODY{% endfor %}{% endfor %}"


@pytest.mark.parametrize(
    ("template", "says"),
    [
        (LOOP.replace("BODY", ""), "limit of 0.3 s"),
        ("{{ 9 ** (9 ** 9) }}", "limit of 0.3 s"),
        ("{{ messages[0].content * 10**10 }}", "limit of 256 MiB"),
        ("{{ messages[0].content.center(10**7) }}", "characters into"),
    ],
)
def test_a_chat_template_that_runs_away_is_refused(editable, tmp_path, monkeypatch, template, says):
    Tokenizer(editable).render_chat([{"role": "user", "content": "Imports take time too."}], True)
    monkeypatch.setattr(guard, "SECONDS", 0.3 if "0.3" in says else 4)
    (editable / "chat_template.jinja").write_text(template)
    report = validate(editable, tmp_path / "out").report
    assert says in messages(report.rejections) and not report.cells


def test_a_sources_template_that_runs_away_is_not_held_against_the_checkpoint(rounded, trained, tmp_path):
    (copy_model(trained, tmp_path / "source") / "chat_template.jinja").write_text("{{ messages[0].content * 10**10 }}")
    with pytest.raises(api.BadInput, match=r"validate\.source: The model's chat template"):
        validate(rounded, tmp_path / "out", f"validate.source={tmp_path}/source")


@pytest.mark.parametrize(
    "change",
    [
        {"num_labels": 100_000_000},
        {"rope_parameters": {"rope_type": "default", "rope_theta": "x"}},
        {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4, "partial_rotary_factor": 1e8}},
        {"rms_norm_eps": "small"},
        {"dtype": ["float16"]},
        {"torch_dtype": 5, "dtype": None},
        {"hidden_act": 5},
        {"attention_dropout": float("nan")},
        {"sliding_window": "long"},
    ],
    ids=str,
)
def test_a_mistyped_or_huge_config_value_is_named(qwen, tmp_path, change):
    with edit_json(source := copy_model(qwen, tmp_path / "source")) as config:
        config |= change
    assert "config.json" in messages(validate(source, tmp_path / "out").report.rejections)
    with pytest.raises(api.BadInput, match=r"config\.json"):
        quantize(source, tmp_path / "run")


def test_a_mistyped_tokenizer_value_is_a_rejection(editable, tmp_path):
    with edit_json(editable, "tokenizer_config.json") as config:
        config["model_max_length"] = "long"
    assert "tokenizer cannot be loaded" in messages(validate(editable, tmp_path / "out").report.rejections)


@pytest.mark.parametrize("form", ["{}", '{{"text": "{}"}}', '{{"messages": [{{"role": "user", "content": "{}"}}]}}'])
def test_only_the_start_of_a_huge_text_is_tokenized(qwen, tmp_path, monkeypatch, form):
    monkeypatch.setattr("quantgate.model.storage.tokenizer.WHOLE_CHARACTERS", 10_000)
    (path := tmp_path / ("a.txt" if form == "{}" else "a.jsonl")).write_text(form.format("word " * 200_000))
    encoded = spy(monkeypatch, Tokenizer, "encode")
    with pytest.raises(api.BadInput, match="prompt 1: it has too many tokens"):
        validate(qwen, tmp_path / "out", f"validate.prompts={path}")
    used = quantize(qwen, tmp_path / "run", f"calibration.data={path}", "effort=fast").report.quantization[
        "calibration"
    ]
    assert max(len(text) for _, text, *_ in encoded) <= 10_000
    exact = len(Tokenizer(qwen).encode("word " * 2000)) * 100
    assert form == "{}" or used["cut_tokens"] == pytest.approx(exact, rel=0.02)


@pytest.mark.parametrize("separator", ["\n", "\r", "\u2028", "\x85"])
def test_a_name_cannot_forge_a_line(editable, tmp_path, capsys, separator):
    forged = f"x{separator}ACCEPTED"
    with edit_tensors(editable) as tensors:
        tensors[forged] = torch.ones(1)
    assert cli.main(["validate", str(editable), f"output={tmp_path}/{forged}", *QUICK_GATE]) == 1
    assert cli.main(["validate", f"/{forged}"]) == 2
    said = "".join(capsys.readouterr())
    assert said.count("ACCEPTED") >= 3 and not any(line.lstrip().startswith("ACCEPTED") for line in said.splitlines())


def test_a_files_header_is_parsed_once_however_many_tensors_are_read(qwen, monkeypatch):
    opened = spy(monkeypatch, reading, "safe_open")
    files, expected = reading.TensorFiles(qwen), load_tensors(qwen)
    assert all(torch.equal(files.load(name), tensor) for name, tensor in expected.items()) and len(opened) == 1


@pytest.mark.parametrize("seed", range(5))
def test_tensors_read_as_safetensors_reads_them(tmp_path, seed):
    torch.manual_seed(seed)
    shapes = [(0, 3), (1,), *(torch.randint(1, 90, (2,)).tolist() for _ in range(len(reading.FILE_DTYPES) - 2))]
    written = {
        f"t{number}": (torch.randn(shape) * 50).to(dtype)
        for number, (shape, dtype) in enumerate(zip(shapes, reading.FILE_DTYPES.values(), strict=True))
    }
    save_file(written, tmp_path / "model.safetensors", {"padding": "x" * 1500 * seed})
    files = reading.TensorFiles(tmp_path)
    for name, tensor in load_tensors(tmp_path).items():
        assert torch.equal(files.load(name).double(), tensor.double()) and files.load(name).dtype == tensor.dtype
        assert torch.equal(files.load(name, slice(1, None, 2)).double(), tensor[1::2].double())


def test_threads_that_overlap_leave_the_limit_on_memory_as_it_was():
    before, first_is_in, second_is_in = resource.getrlimit(resource.RLIMIT_DATA), threading.Event(), threading.Event()

    def second():
        first_is_in.wait()
        with bounded("The second"):
            second_is_in.set()
            first_is_out.wait()

    first_is_out = threading.Event()
    (thread := threading.Thread(target=second)).start()
    with bounded("The first"):
        first_is_in.set()
        second_is_in.wait(0.3)
    first_is_out.set()
    thread.join()
    assert resource.getrlimit(resource.RLIMIT_DATA) == before
