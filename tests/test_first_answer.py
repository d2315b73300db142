"""Quick mode, the order of the gate's steps, and what a run says to do next."""

import html
import shlex

import pytest
import torch

from quantgate import api, cli
from quantgate.evaluate import decoding
from quantgate.model.run.attention import KvCache, Span
from quantgate.model.run.runner import Runner
from quantgate.validate import gate
from quantgate.validate.run import cells

from testing.editing import copy_model, edit_json, edit_tensors
from testing.faults import FAULTS
from testing.helpers import QUICK_GATE, audited, quantize, some_tokens, spy, their_logits, validate
from testing.planting import Healthy, plant

QUICK, CPU = "validate.quick=true", torch.device("cpu")
# What the short prompts show without answers.
SEEN_AT_ONCE = ("overflow", "range", "drift", "weights", "files", "labels", "source", "engine")


@pytest.fixture(scope="module")
def healthy(trained):
    return Healthy(trained)


@pytest.fixture(scope="module")
def overflowing(healthy, tmp_path_factory):
    return plant(FAULTS[0], healthy, tmp_path_factory.mktemp("overflowing"))[::2]


def commands(output):
    return [
        shlex.split(line)
        for line in output.splitlines()
        if line.startswith("  ") and line.split()[:1] in (["quantgate"], ["vllm"])
    ]


def test_quick_mode_stops_at_the_first_rejection_and_names_its_place(overflowing, tmp_path, capsys, monkeypatch):
    passes = spy(monkeypatch, Runner, "forward")
    assert cli.main(["validate", str(overflowing[0]), QUICK, f"output={tmp_path}"]) == 1
    finding, *_ = found = api.Report.load(tmp_path / "report/report.json").rejections
    assert ("overflow", overflowing[1], "fp16") in {(one.check, one.module, one.dtype) for one in found}
    assert len(passes) == 1
    repair, narrow = commands(capsys.readouterr().out)
    assert repair[1] == "repair" and "validate.dtypes=[bf16]" in narrow and QUICK not in repair + narrow
    opening = html.unescape((tmp_path / "report/report.html").read_text().partition("<h2>")[0])
    assert finding.message in opening and shlex.join(repair) in opening


def test_quick_mode_accepts_nothing_and_says_what_is_left(rounded, trained, tmp_path, capsys):
    assert cli.main(["validate", str(rounded), QUICK, f"validate.source={trained}", f"output={tmp_path}"]) == 0
    output = capsys.readouterr().out
    assert "UNVALIDATED" in output and "whole gate adds: answers, long prompts" in output
    assert QUICK not in commands(output)[0] and api.push(tmp_path, ["repo=a/b", "dry_run=true"]).refusal
    result = quantize(trained, tmp_path / "run", "method=rtn", "validate.enabled=true", "repair.prove=true", QUICK)
    assert (result.verdict, result.weights.name) == ("unvalidated", "unvalidated")
    for command, keys in ((api.repair, []), (api.quantize, ["push.repo=a/b"])):
        with pytest.raises(api.BadInput, match="whole gate"):
            command(trained, [QUICK, *keys])


@pytest.mark.mostly_slow(*(case.name for case in FAULTS if case.check == "drift" or "partial" in case.name))
@pytest.mark.parametrize("case", FAULTS, ids=lambda case: case.name)
def test_quick_mode_rejects_only_for_what_the_whole_gate_finds(case, healthy, tmp_path):
    checkpoint, keys, _ = plant(case, healthy, tmp_path)
    quick = validate(checkpoint, tmp_path / "out", *keys, QUICK).report
    needs_more = case.check not in SEEN_AT_ONCE or case.says in ("in decoding", "after RoPE")
    assert quick.verdict == "rejected" or (needs_more and quick.verdict == "unvalidated")
    if case.check in ("drift", "collapse", "recall", "stopping") and quick.rejections:
        whole = validate(checkpoint, tmp_path / "out", *keys).report
        assert {finding.check for finding in quick.rejections} <= {finding.check for finding in whole.rejections}


def test_a_fault_is_printed_once_before_the_long_steps_and_spares_the_search(overflowing, tmp_path, capsys):
    report = api.validate(overflowing[0], [*QUICK_GATE, f"output={tmp_path}"], progress=True).report
    before, _, after = capsys.readouterr().err.partition("Bounding every prompt")
    assert f"Found: FAIL overflow (fp16): The output of {overflowing[1]}" in before
    assert "FAIL overflow" not in after and "Searching" not in after and report.proof["searched"] is None
    assert all(finding.prompts for finding in report.rejections if finding.check == "overflow")
    assert [cell.passed for cell in report.cells] == [False, False, True, True]


def test_what_only_the_first_look_saw_still_rejects(rounded, tmp_path, monkeypatch):
    seen = api.Finding(check="overflow", message="Just past the limit.", dtype="fp16")
    monkeypatch.setattr(gate.FirstLook, "overflows", lambda look, dtype: [seen])
    assert validate(rounded, tmp_path, "validate.dtypes=[fp16]").report.rejections == [seen]


def test_further_tps_are_left_out_once_nothing_can_help(editable, trained, tmp_path):
    with edit_json(editable) as config:
        config["rope_parameters"]["rope_theta"] = 500.0
    report = validate(editable, tmp_path / "run", f"validate.source={trained}", "validate.tp=[1,2]").report
    assert report.verdict == "rejected" and {cell.tp for cell in report.cells} == {1}
    assert "TP=2" in [entry["what"] for entry in report.unchecked]


def test_an_accepted_run_gives_size_quality_and_the_command_to_serve(trained, tmp_path, capsys):
    keys = ["method=rtn", "validate.dtypes=[fp16]", *QUICK_GATE, f"output={tmp_path / 'my run'}"]
    assert cli.main(["quantize", str(trained), *keys]) == 0
    output, weights = capsys.readouterr().out, tmp_path / "my run" / "checkpoint"
    assert commands(output) == [["vllm", "serve", str(weights), "--dtype", "float16", "--tensor-parallel-size", "1"]]
    size, before = (sum(path.stat().st_size for path in folder.glob("*.safetensors")) for folder in (weights, trained))
    lines = dict(line.split(": ", 1) for line in output.splitlines() if line.startswith(("Size", "Quality")))
    assert lines["Size"].startswith(f"{size / 2**20:.3g} MiB, {size / before:.0%} of")
    api.push(weights.parent, ["repo=org/name", "dry_run=true"])
    page, card = (
        html.unescape((weights.parent / "report" / name).read_text()) for name in ("report.html", "README.md")
    )
    assert all(line in text for line in lines.values() for text in (page, card))
    assert shlex.join(commands(output)[0]) in page and "vllm serve org/name --dtype float16" in card


@pytest.mark.parametrize(("keys", "says"), [([], "same command resumes"), (["resume=false"], "without resume=false")])
def test_ctrl_c_says_how_to_go_on(rounded, tmp_path, monkeypatch, capsys, keys, says):
    spy(monkeypatch, gate, "Audit", interrupt_at=0)
    assert cli.main(["validate", str(rounded), f"output={tmp_path}", *keys]) == 3
    assert says in capsys.readouterr().err


def answers(model, probes, dtype=torch.float32, **options):
    with torch.no_grad():
        return decoding.generate(model, probes, model.tokenizer.stop_tokens, dtype, CPU, 1 << 30, **options)


@pytest.mark.parametrize("hint", ["right", "wrong halfway", "too long", "another's"])
def test_hints_change_no_outcome_and_right_ones_spare_passes(rounded, monkeypatch, hint):
    subject = audited(rounded, lengths=[100], answer_tokens=48)[1]
    plain = answers(subject.model, subject.answered)
    hints = [outcome.answer for outcome in plain]
    hints = {
        "right": hints,
        "wrong halfway": [[*tokens[:9], 5, *tokens[10:]] for tokens in hints],
        "too long": [tokens + tokens for tokens in hints],
        "another's": hints[::-1],
    }[hint]
    passes = spy(monkeypatch, Runner, "forward")
    for ours, theirs in zip(answers(subject.model, subject.answered, hints=hints), plain, strict=True):
        assert ours.answer == theirs.answer
        torch.testing.assert_close(ours.states, theirs.states, atol=1e-3, rtol=1e-3)
    assert len(passes) <= (8 if hint in ("right", "too long") else 48)


@pytest.mark.parametrize("is_written", [True, False])
def test_a_guessed_token_that_overflows_is_a_fault_only_if_the_model_writes_it(trained, tmp_path, is_written):
    subject = audited(trained)[1]
    probes = [probe for probe in subject.answered if probe.name == "chat essay"]
    hint = answers(subject.model, probes, torch.float16)[0].answer
    unseen = (place for place in range(6, 40) if hint[place] not in (*probes[0].tokens, *hint[:place]))
    place = next(unseen)
    hint[place] = hint[place] if is_written else 1000
    with edit_json(folder := copy_model(trained, tmp_path / "hot")) as config, edit_tensors(folder) as tensors:
        config["tie_word_embeddings"], tensors["lm_head.weight"] = False, tensors["model.embed_tokens.weight"].clone()
        tensors["model.embed_tokens.weight"][hint[place]] = 1e6
    model = audited(folder)[1].model
    (plain,), (hinted,) = (answers(model, probes, torch.float16, hints=hints) for hints in ((), [hint]))
    assert (hinted.answer, hinted.fault) == (plain.answer, plain.fault) and bool(plain.fault) == is_written
    assert len(hinted.states.final) == len(plain.states.final)


def test_long_attention_by_products_is_transformers_attention(trained, monkeypatch):
    monkeypatch.setattr("quantgate.model.run.attention.prefers_onednn", lambda: True)
    tokens, runner = some_tokens(1300), Runner(audited(trained)[1].model, torch.float32, CPU)
    with torch.no_grad():
        ours = runner.logits(runner.forward([Span(len(tokens), 0, KvCache(len(tokens)))], tokens))
    torch.testing.assert_close(ours, their_logits(trained, tokens), atol=2e-3, rtol=1e-3)


@pytest.mark.slow
def test_dtypes_that_run_side_by_side_give_the_same_cells(rounded, tmp_path, monkeypatch):
    apart = validate(rounded, tmp_path).report
    monkeypatch.setattr("quantgate.validate.run.cells.WEIGHTS_WORTH_A_PROCESS", 0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    started = spy(monkeypatch, cells, "run_ranks")
    together = validate(rounded, tmp_path).report
    assert [len(jobs) for jobs, *_ in started] == [2] and together.answers == apart.answers
