import itertools
import os
import resource
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from quantgate import api, cli
from quantgate.checkpoint import numbers
from quantgate.checkpoint.files import hash_files
from quantgate.evaluate import decoding
from quantgate.model.run import stores
from quantgate.quantize import activations, loop
from quantgate.quantize.blocks import BlockSolver
from quantgate.validate import measure

from testing.editing import copy_model, edit_tensors, load_tensors, scale_residual
from testing.helpers import kl, our_logits, quantize, some_tokens, spy, stopped_at_rename
from testing.tiny_types import FAMILY_SIZES, save_random_model

GATE = ("validate.enabled=true", "validate.language=false", "validate.lengths=[64]")
EACH_BLOCK = "save_minutes=0"


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return save_random_model(tmp_path_factory.mktemp("deep"), num_hidden_layers=3, max_position_embeddings=64)


def listing(folder):
    return sorted(path.name for path in folder.iterdir())


def interrupt(monkeypatch, owner, name, at, *job):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        spy(patch, owner, name, at)
        quantize(*job)


@pytest.mark.mostly_slow
@pytest.mark.parametrize("overrides", [[], ["method=awq"], ["method=rtn"]], ids=str)
def test_a_run_goes_on_from_its_last_block_to_the_same_bytes(deep, tmp_path, monkeypatch, overrides):
    whole = quantize(deep, tmp_path / "whole", *overrides).report
    # Activations on disk, and a stop between two branches, leave half a block's files behind.
    with monkeypatch.context() as patch:
        patch.setattr(activations, "choose_store", lambda *arguments: stores.DiskStore)
        interrupt(patch, BlockSolver, "_quantize_out_proj", 5, deep, tmp_path / "run", *overrides)
    assert listing(tmp_path / "run") == [".unfinished", "report"]
    monkeypatch.setattr("quantgate.commands.weights.sample_from_model", None)
    blocks = spy(monkeypatch, BlockSolver, "quantize_block")
    resumed = quantize(deep, tmp_path / "run", *overrides).report
    assert [index for _, index, _ in blocks] == [2] and resumed.files == whole.files
    assert resumed.quantization["ranking"] == whole.quantization["ranking"]
    assert listing(tmp_path / "run") == ["report", "unvalidated"]


@pytest.mark.slow
def test_activations_are_saved_on_a_timer_and_later_blocks_are_made_again(tmp_path, monkeypatch):
    source = save_random_model(tmp_path / "source", num_hidden_layers=7, max_position_embeddings=64)
    whole = quantize(source, tmp_path / "whole").report
    blocks, saves = (
        spy(monkeypatch, BlockSolver, "quantize_block"),
        spy(monkeypatch, activations.CalibrationStream, "save"),
    )
    monkeypatch.setattr(loop, "time", SimpleNamespace(monotonic=lambda: 4 * 60 * len(blocks)))
    interrupt(monkeypatch, BlockSolver, "quantize_block", 5, source, tmp_path / "run")
    assert [done for _, done in saves] == [3] and len(listing(tmp_path / "run/.unfinished/weights")) == 5
    resumed = quantize(source, tmp_path / "run", "save_minutes=20").report
    assert [index for _, index, _ in blocks] == [0, 1, 2, 3, 4, 3, 4, 5, 6] and len(saves) == 1
    assert resumed.files == whole.files and resumed.quantization["ranking"] == whole.quantization["ranking"]


@pytest.mark.slow
def test_a_change_of_source_data_or_settings_is_noticed_and_nothing_is_lost(deep, tmp_path, monkeypatch):
    source, run = copy_model(deep, tmp_path / "source"), tmp_path / "run"
    interrupt(monkeypatch, BlockSolver, "quantize_block", 2, source, run, EACH_BLOCK)
    before = hash_files(run / ".unfinished")
    with edit_tensors(other := copy_model(deep, tmp_path / "other")) as tensors:
        tensors["model.norm.weight"][0] += 1
    for change in ("damp=0.02", "calibration.seed=1", f"model={other}"):
        with pytest.raises(api.BadInput, match=r"2 finished blocks .* another source, data or settings"):
            quantize(source, run, change)
    assert hash_files(run / ".unfinished") == before
    assert (
        quantize(source, run, "bits=8", "overwrite=true").report.files
        == quantize(source, tmp_path / "new", "bits=8").report.files
    )


@pytest.mark.mostly_slow
@pytest.mark.parametrize("victim", ["weights/model-00001*", "streams/2/*ours*", "streams/2/*source*"])
def test_damaged_work_is_done_again(deep, tmp_path, monkeypatch, victim):
    interrupt(monkeypatch, BlockSolver, "quantize_block", 2, deep, tmp_path / "run", EACH_BLOCK)
    path = next((tmp_path / "run/.unfinished").glob(victim))
    path.unlink() if "ours" in victim else path.write_bytes(path.read_bytes()[:-1] + b"x" * ("weights" in victim))
    assert quantize(deep, tmp_path / "run").report.files == quantize(deep, tmp_path / "whole").report.files


@pytest.mark.slow
def test_the_gate_goes_on_from_its_last_cell_but_never_on_other_files(deep, tmp_path, monkeypatch):
    job = (deep, tmp_path / "run", *GATE, "overwrite=true")
    whole = quantize(deep, tmp_path / "whole", *GATE)
    interrupt(monkeypatch, decoding, "generate", 1, *job)
    blocks, cells = spy(monkeypatch, BlockSolver, "quantize_block"), spy(monkeypatch, decoding, "generate")
    assert quantize(*job).report.cells == whole.report.cells and not blocks and len(cells) == 1
    assert listing(tmp_path / "run/report") == [".lock", "report.html", "report.json"]
    folder, overrides = copy_model(deep, tmp_path / "dense"), [f"output={tmp_path}/out", "validate.tp=[1]", *GATE]
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        spy(patch, measure, "run_references", 0)
        api.validate(folder, overrides)
    scale_residual(folder, 2**16)
    assert not api.validate(folder, overrides).report.cells[0].passed


def test_a_full_disk_exits_3_and_the_same_command_goes_on(deep, tmp_path, capsys):
    command = ["quantize", "smollm2-135m-g32", f"model={deep}", "method=rtn", "validate.enabled=false"]
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    # Room for a block's file, but not for the embedding's.
    resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, limits[1]))
    try:
        assert cli.main([*command, f"output={tmp_path}/run"]) == 3
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "There is no room for" in capsys.readouterr().err
    assert cli.main([*command, f"output={tmp_path}/run"]) == cli.main([*command, f"output={tmp_path}/whole"]) == 0
    assert "Resuming after block 3 of 3" in capsys.readouterr().err
    assert hash_files(tmp_path / "run/unvalidated") == hash_files(tmp_path / "whole/unvalidated")


@pytest.mark.slow
def test_a_kill_before_any_rename_loses_nothing_and_leaves_no_unjudged_checkpoint(tmp_path):
    source = save_random_model(tmp_path / "source", num_hidden_layers=1, max_position_embeddings=16)
    scale_residual(source, 2**16)
    overrides = ("method=rtn", *GATE, "validate.dtypes=[fp16]", "repair.enabled=true")
    whole = quantize(source, tmp_path / "whole", *overrides)
    assert whole.accepted and whole.report.repair
    for number in itertools.count():
        run = tmp_path / str(number)
        if (code := stopped_at_rename(number, partial(quantize, source, run, *overrides))) != -9:
            break
        assert not (run / "checkpoint").exists()
        resumed = quantize(source, run, *overrides)
        assert resumed.accepted and resumed.report.files == whole.report.files
        assert listing(run) == ["checkpoint", "report"]
    assert code == 0 and number > 12


def test_an_overflow_is_told_at_the_block_where_it_shows(deep, tmp_path, monkeypatch, capsys):
    with edit_tensors(hot := copy_model(deep, tmp_path / "hot")) as tensors:
        tensors["model.layers.1.mlp.down_proj.weight"] *= 2**17
    spy(monkeypatch, BlockSolver, "quantize_block", 2)
    small = ["calibration.samples=4", "calibration.length=16"]
    assert cli.main(["quantize", "smollm2-135m-g32", f"model={hot}", f"output={tmp_path}/run", *small]) == 3
    assert (
        "overflows fp16 on the calibration data: the output of model.layers.1.mlp.down_proj" in capsys.readouterr().err
    )


@pytest.mark.slow
@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_solving_in_slabs_gives_the_same_weights(deep, tmp_path, monkeypatch, method):
    whole = quantize(deep, tmp_path / "whole", f"method={method}").weights
    monkeypatch.setattr(numbers, "SLAB_WEIGHTS", 128 * 48)
    sliced = quantize(deep, tmp_path / "run", f"method={method}").weights
    assert _agreement(whole, sliced) > 0.98


def _agreement(one, other, part="layers.0.self_attn"):
    """The share of equal words in the first solves. Later ones magnify any difference in the order of a sum."""
    one, other = load_tensors(one), load_tensors(other)
    assert one.keys() == other.keys()
    names = [name for name in one if part in name and name.endswith(("qweight", "weight_packed"))]
    return float(torch.cat([(one[name] == other[name]).flatten() for name in names]).float().mean())


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("qwen2", "method=gptq"),
        ("mixtral", "method=awq"),
        ("qwen2", "effort=max fit.gib=0.0004 resume=false validate.tp=[1,2]"),
        ("mixtral", "effort=max scheme=W4A8 validate.engines=[]"),
    ],
)
@pytest.mark.slow
def test_two_ranks_under_torchrun_match_one(tmp_path, family, keys):
    source = save_random_model(tmp_path / "source", family, **FAMILY_SIZES[family], max_position_embeddings=64)
    overrides = [*keys.split(), "calibration.samples=40", "calibration.length=64"]
    alone = quantize(source, tmp_path / "alone", *overrides)
    torchrun = [Path(sys.executable).with_name("torchrun"), "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = ["-m", "quantgate", "quantize", "smollm2-135m-g32", f"model={source}", f"output={tmp_path}/run"]
    run = subprocess.run(
        [*torchrun, f"--master-port={_free_port()}", *command, *overrides, *GATE, "validate.dtypes=[fp16]"],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert run.returncode == 0 and run.stdout.count("ACCEPTED") == 1, run.stdout + run.stderr
    shared, weights = api.Report.load(tmp_path / "run/report/report.json"), tmp_path / "run/checkpoint"
    assert shared.quantization["ranks"] == 2 and {*listing(tmp_path / "run")} - {"recipe.yaml"} == {
        "checkpoint",
        "report",
    }
    assert shared.quantization["calibration"] == alone.report.quantization["calibration"]
    assert _agreement(alone.weights, weights) > 0.98
    exact, tokens = our_logits(source, some_tokens(64)), some_tokens(64)
    assert kl(exact, our_logits(weights, tokens)) == pytest.approx(
        kl(exact, our_logits(alone.weights, tokens)), rel=0.2
    )
