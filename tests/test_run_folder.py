"""Nothing in an output folder is lost: neither accepted weights nor a user's own files."""

import errno
import itertools
import json
import shlex
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from quantgate import api, cli
from quantgate.checkpoint.files import hash_files
from quantgate.quantize.blocks import BlockSolver
from quantgate.validate import gate

from testing.editing import copy_model, edit_json, edit_tensors, scale_residual
from testing.helpers import QUICK_GATE, contents, quantize, spy, stopped_at_rename
from testing.tiny_types import save_random_model

GATE = (*QUICK_GATE, "validate.enabled=true", "validate.language=false", "validate.dtypes=[fp16]")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """One that is healthy, one that a repair cures, and one that none does."""
    folder = tmp_path_factory.mktemp("models")
    healthy = save_random_model(folder / "healthy", num_hidden_layers=1, max_position_embeddings=8)
    scale_residual(copy_model(healthy, folder / "hot"), 2**16)
    with edit_tensors(copy_model(healthy, folder / "hopeless")) as tensors:
        tensors["model.layers.0.mlp.gate_proj.weight"] *= 2**16
    assert quantize(healthy, folder / "run", "method=rtn", "bits=8", *GATE).accepted
    return folder


@pytest.fixture
def run(models, tmp_path):
    return shutil.copytree(models / "run", tmp_path / "run")


def command(name, model, output, *overrides):
    if name == "quantize":
        return quantize(model, output, "method=rtn", *GATE, *overrides)
    return getattr(api, name)(model, [f"output={output}", *GATE, *overrides])


def accepted_files(folder):
    """The hashes of its `checkpoint/`, which must be those of an accepting report."""
    if not (folder / "checkpoint").exists():
        return None
    report = json.loads((folder / "report/report.json").read_text())
    assert report["verdict"] == "accepted" and report["files"] == hash_files(folder / "checkpoint")
    return report["files"]


def fail():
    raise OSError(errno.EIO, "planted")


# Unlike a kill, a failure lets the clean-up run, which is mostly a repair's.
@pytest.mark.slow
@pytest.mark.parametrize(("name", "stop"), [("quantize", {}), ("repair", {"stop": fail})], ids=["killed", "failing"])
def test_an_accepted_checkpoint_and_its_report_outlast_a_stop_before_any_rename(models, tmp_path, name, stop):
    job = partial(command, name, models / ("healthy" if name == "quantize" else "hot"))
    old, new, seen = accepted_files(models / "run"), job(tmp_path / "whole").report.files, []
    for number in itertools.count():
        run = shutil.copytree(models / "run", tmp_path / str(number))
        if stopped_at_rename(number, partial(job, run, "overwrite=true"), **stop) == 0:
            break
        seen.append(accepted_files(run) or accepted_files(run / "candidate"))
        assert seen[-1] in (old, new)
        if not (run / "checkpoint").exists():
            # Any command finishes the exchange.
            api.push(run, ["repo=org/name", "dry_run=true"])
            assert accepted_files(run) == new
        if (run / "candidate").exists() and number % 2:
            assert job(run, "overwrite=true").accepted and accepted_files(run) == new
            assert sorted(path.name for path in run.iterdir()) == ["checkpoint", "report"]
    assert accepted_files(run) == new and seen.count(old) > 5 and seen.count(new) > 1


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("name", "model", "keys"),
    [
        ("quantize", "hot", []),
        ("quantize", "healthy", ["validate.enabled=false"]),
        ("quantize", "hopeless", ["repair.enabled=true"]),
        ("repair", "hopeless", []),
        ("repair", "hot", ["validate.max_perplexity=1.5"]),
    ],
)
def test_accepted_weights_stay_when_their_successor_is_not(models, run, name, model, keys):
    before = contents(run)
    result = command(name, models / model, run, "overwrite=true", *keys)
    assert not result.accepted and contents(run).items() >= before.items()
    assert api.Report.load(result.folder / "report/report.json").verdict == result.verdict


def test_an_impossible_repair_deletes_no_weights(models, tmp_path):
    made = quantize(models / "healthy", tmp_path, "method=rtn")
    assert not command("repair", models / "hopeless", tmp_path, "overwrite=true").accepted
    assert hash_files(made.weights) == api.Report.load(tmp_path / "report/report.json").files


def test_the_printed_command_takes_a_rejected_candidate_to_its_place(models, run, capsys, monkeypatch):
    (run / "checkpoint/notes.md").write_text("mine")
    job = [
        "quantize",
        "smollm2-135m-g32",
        f"model={models}/hot",
        f"output={run}",
        "method=rtn",
        *GATE,
        "overwrite=true",
    ]
    assert cli.main(job) == 1
    monkeypatch.setattr("quantgate.commands.weights.quantize_model", None)
    printed = next(line for line in capsys.readouterr().out.splitlines() if "repair.enabled=true" in line)
    assert cli.main(shlex.split(printed)[1:]) == 0
    assert "quantgate_repairs.json" in accepted_files(run) and not (run / "candidate").exists()
    assert [path.read_text() for path in run.glob("report/kept/*/*")] == ["mine"]


@pytest.mark.parametrize("name", ["quantize", "repair", "validate"])
@pytest.mark.parametrize(
    "theirs",
    ["report/report.html", "report/report.json", "rejected/config.json", "checkpoint/config.json", ".partial/a"],
)
def test_a_users_own_file_is_never_touched(models, tmp_path, name, theirs):
    (tmp_path / theirs).parent.mkdir()
    (tmp_path / theirs).write_text('{"mine": "<!DOCTYPE html>"}')
    before = contents(tmp_path)
    with pytest.raises(api.BadInput, match=r"did not write it|folder of a `quantize`"):
        command(name, models / "healthy", tmp_path, *["overwrite=true"] * (name != "validate"))
    assert contents(tmp_path) == before


@pytest.mark.parametrize("theirs", ["rejected/config.json", "candidate/report/report.json"])
def test_a_users_folder_beside_our_weights_is_never_touched(models, run, theirs):
    (run / theirs).parent.mkdir(parents=True)
    (run / theirs).write_text("mine")
    before = contents(run)
    with pytest.raises(api.BadInput, match="is in the way"):
        command("quantize", models / "healthy", run, "overwrite=true")
    assert contents(run) == before


def test_rejected_weights_that_were_edited_are_not_replaced_unasked(models, tmp_path):
    (command("quantize", models / "hot", tmp_path).weights / "config.json").write_text("{}")
    with pytest.raises(api.BadInput, match="has been changed"):
        command("quantize", models / "healthy", tmp_path)


@pytest.mark.parametrize("name", ["quantize", "repair"])
@pytest.mark.parametrize("hops", [1, 2])
def test_a_source_that_links_into_the_output_is_refused(models, run, tmp_path, name, hops):
    source, held = copy_model(models / "healthy", tmp_path / "source"), run / "checkpoint/source.safetensors"
    (source / "model.safetensors").rename(held if hops == 1 else tmp_path / "elsewhere")
    if hops == 2:
        held.symlink_to(tmp_path / "elsewhere")
    (source / "model.safetensors").symlink_to("../run/checkpoint/source.safetensors")
    with pytest.raises(api.BadInput, match=r"model\.safetensors lies or links where this run would replace it"):
        command(name, source, run, "overwrite=true")


def swap_of(run):
    report = json.loads((run / "report/report.json").read_text())
    return {"version": 1, "new": "unvalidated", "config": None, "report": report, "page": ""}


@pytest.mark.parametrize(
    "damage",
    [
        lambda swap: {"version": 1},
        lambda swap: swap | {"new": 5},
        lambda swap: swap | {"new": "../elsewhere"},
        lambda swap: swap | {"new": "checkpoint", "page": None},
        lambda swap: swap | {"new": "checkpoint", "report": {}},
        lambda swap: swap,
        lambda swap: [],
    ],
)
def test_a_damaged_swap_is_named_and_moves_nothing(models, run, damage):
    (run / "report/.swap.json").write_text(json.dumps(damage(swap_of(run))))
    before = contents(run)
    with pytest.raises(api.BadInput, match=r"\.swap\.json is damaged"):
        command("quantize", models / "healthy", run, "bits=8")
    assert contents(run) == before


@pytest.mark.parametrize(
    "damage",
    [{"files": []}, {"cells": [5]}, {"recipe": {"repair": 1, "validate": 1}, "quantization": 1}, {"source": 3}],
    ids=str,
)
def test_a_damaged_report_is_named_and_moves_nothing(models, run, damage):
    with edit_json(run / "report", "report.json") as report:
        report |= damage
    before = contents(run)
    for job in (partial(command, "quantize", models / "healthy", run, "bits=8"), partial(api.push, run, ["repo=a/b"])):
        with pytest.raises(api.BadInput, match=r"report\.json is damaged"):
            job()
    assert contents(run) == before


@pytest.mark.parametrize(
    "damage", [{"shards": 5}, {"log": {"added_errors": [{}]}}, {"seconds": "x"}, {"sequences": [[]]}], ids=str
)
def test_a_damaged_state_is_named_and_nothing_is_dropped(qwen, tmp_path, monkeypatch, damage):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        spy(patch, BlockSolver, "quantize_block", 1)
        quantize(qwen, tmp_path, "method=rtn")
    with edit_json(tmp_path / ".unfinished", "state.json") as state:
        state |= damage
    before = contents(tmp_path)
    with pytest.raises(api.BadInput, match=r"state\.json is damaged"):
        quantize(qwen, tmp_path, "method=rtn")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["quantize", "repair", "validate"])
def test_a_shard_that_cannot_be_read_is_named_and_is_no_rejection(models, tmp_path, monkeypatch, name):
    # File modes do not stop root.
    def refuse(path, *arguments, **options):
        if path == models / "healthy/model.safetensors":
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return real(path, *arguments, **options)

    real = Path.open
    monkeypatch.setattr(Path, "open", refuse)
    with pytest.raises(api.BadInput, match=r"model\.safetensors cannot be used: Permission denied"):
        command(name, models / "healthy", tmp_path)


def test_an_edited_file_is_kept_when_its_weights_are_replaced(models, run):
    (path := run / "checkpoint/generation_config.json").write_text(
        mine := path.read_text().replace("{", '{"top_k": 5,')
    )
    assert command("quantize", models / "healthy", run, "overwrite=true").accepted
    assert [path.read_text() for path in run.glob("report/kept/*/*")] == [mine]


def test_weights_that_were_once_accepted_are_not_replaced_unasked(models, run):
    for _ in range(2):
        assert not command("quantize", models / "healthy", run, "bits=8", "validate.max_kl=0").accepted
    before = contents(run)
    with pytest.raises(api.BadInput, match="was accepted under other"):
        command("quantize", models / "healthy", run)
    assert contents(run) == before and command("quantize", models / "healthy", run, "bits=8").accepted


def test_a_refused_push_leaves_the_work_of_an_interrupted_gate(models, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        spy(patch, gate, "judge_cells", 0)
        command("quantize", models / "healthy", tmp_path)
    before = contents(tmp_path)
    assert any(".cells/" in name for name in before)
    assert api.push(tmp_path, ["repo=org/name", "dry_run=true"]).refusal and contents(tmp_path) == before


@pytest.mark.parametrize("key", ["model", "output", "calibration.data", "validate.prompts", "validate.source"])
@pytest.mark.parametrize(
    "path", ["~nosuchuser/x", "{}/loop", "{}/loop/x", "{}/" + "x" * 300], ids=lambda path: path[:14]
)
def test_a_path_that_no_file_can_have_is_bad_input(trained, tmp_path, key, path):
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(api.BadInput, match=r"does not exist|cannot be used"):
        quantize(trained, tmp_path / "run", *GATE, f"{key}={path.format(tmp_path)}")


def test_a_port_that_cannot_be_is_bad_input(trained, tmp_path):
    with pytest.raises(api.BadInput, match=r"port of validate\.endpoint"):
        command("validate", trained, tmp_path, "validate.endpoint=http://127.0.0.1:99999/v1")


@pytest.mark.slow
def test_a_reader_that_leaves_early_changes_no_exit_code(trained, tmp_path):
    arguments = [sys.executable, "-m", "quantgate", "validate", trained, f"output={tmp_path}", *GATE]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        process.stdout.close()
    assert process.returncode == 0 and api.Report.load(tmp_path / "report/report.json").verdict == "accepted"
