import hashlib
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import psutil
import pytest
import torch

from quantgate import api, cli
from quantgate.commands import quantize as quantize_command
from quantgate.commands.run_folder import RunFolder
from quantgate.validate.run import tp_launcher as supervisor

from testing.editing import copy_model, scale_residual
from testing.helpers import QUICK_GATE, quantize, validate
from testing.tiny_types import save_random_model

GATE = "validate.enabled=true"


def listing(folder):
    return sorted(path.name for path in folder.iterdir())


def arguments(model, output, *overrides):
    return ["quantize", "smollm2-135m-g32", f"model={model}", f"output={output}", "method=rtn", *QUICK_GATE, *overrides]


@pytest.fixture
def hot(trained, tmp_path):
    scale_residual(folder := copy_model(trained, tmp_path / "hot"), 2**16)
    return folder


@pytest.mark.mostly_slow
@pytest.mark.parametrize("overrides", [[], ["method=awq", "sym=false"], ["sym=false", "bits=8"]], ids=str)
def test_an_accepted_run_leaves_a_checkpoint_and_its_report(trained, tmp_path, overrides):
    result = quantize(trained, tmp_path, GATE, *overrides)
    assert result.accepted, result.report.rejections
    assert listing(tmp_path) == ["checkpoint", "report"]
    report = json.loads((tmp_path / "report/report.json").read_text())
    assert (report["schema"], report["verdict"], len(report["cells"])) == (1, "accepted", 4)
    assert report["files"] == {
        path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in result.weights.iterdir()
    }
    assert report["recipe"]["validate"]["source"] == str(trained) and report["versions"]["torch"]
    assert "not run on vLLM" in [entry["what"] for entry in report["unchecked"]]
    assert api.Report.load(tmp_path / "report/report.json").cells == result.report.cells


@pytest.mark.slow
def test_a_rejection_prints_the_command_that_promotes_the_weights(hot, tmp_path, capsys, monkeypatch):
    run = tmp_path / "a run"
    assert cli.main(arguments(hot, run)) == 1
    assert listing(run) == ["rejected", "report"]
    printed = capsys.readouterr().out
    assert "REJECTED" in printed and "FAIL  overflow" in printed and "token 0" in printed
    monkeypatch.setattr("quantgate.commands.weights.quantize_model", None)
    assert cli.main(shlex.split(printed.splitlines()[-1])[1:]) == 0
    assert listing(run) == ["checkpoint", "report"]
    assert cli.main(arguments(hot, run)) == 1
    assert listing(run) == ["rejected", "report"]


def test_unvalidated_weights_are_promoted_with_a_dtype_that_passed(trained, tmp_path, monkeypatch):
    assert quantize(trained, tmp_path).verdict == "unvalidated"
    assert listing(tmp_path) == ["report", "unvalidated"]
    monkeypatch.setattr("quantgate.commands.weights.quantize_model", None)
    result = quantize(trained, tmp_path, GATE, "validate.dtypes=[fp16]")
    assert result.accepted and listing(tmp_path) == ["checkpoint", "report"]
    assert json.loads((result.weights / "config.json").read_text())["dtype"] == "float16"


def test_finished_weights_are_replaced_only_when_asked(trained, tmp_path):
    first = quantize(trained, tmp_path, "method=rtn")
    with pytest.raises(api.BadInput, match=r"another source, data or settings.*overwrite=true"):
        quantize(trained, tmp_path, "method=rtn", "bits=8")
    (first.weights / "notes.txt").write_text("mine")
    with pytest.raises(api.BadInput, match="has been changed"):
        quantize(trained, tmp_path, "method=rtn")
    assert (first.weights / "notes.txt").exists()
    assert quantize(trained, tmp_path, "method=rtn", "bits=8", "overwrite=true").report.files != first.report.files
    assert listing(tmp_path) == ["report", "unvalidated"]
    assert [path.read_text() for path in tmp_path.glob("report/kept/*/*")] == ["mine"]


def test_a_source_inside_the_run_folder_is_never_replaced(trained, tmp_path):
    with pytest.raises(api.BadInput, match="would replace it"):
        quantize(copy_model(trained, tmp_path / "checkpoint"), tmp_path, "overwrite=true")


def test_two_runs_cannot_share_a_folder(trained, tmp_path):
    with RunFolder(tmp_path).locked(), pytest.raises(api.BadInput, match="Another run"):
        quantize(trained, tmp_path)


def test_bad_input_exits_2_and_a_crash_exits_3(trained, tmp_path, capsys, monkeypatch):
    assert cli.main(["quantize", "smolm2-135m-g32"]) == 2
    assert capsys.readouterr().err.startswith(
        "quantgate: There is no recipe smolm2-135m-g32. Nearest: smollm2-135m-g32"
    )
    monkeypatch.setattr(quantize_command, "run_gate", lambda *arguments: sys.exit(0))
    assert cli.main(arguments(trained, tmp_path)) == 3
    assert listing(tmp_path) == ["report", "unvalidated"]


def test_help_imports_nothing_heavy():
    run = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "quantgate", "--help"], capture_output=True, text=True
    )
    assert run.returncode == 0 and "quantize" in run.stdout
    assert not any(library in run.stderr for library in ("torch", "transformers", "hydra"))


@pytest.mark.slow
def test_the_whole_pipeline_runs_on_the_triton_kernels(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "max_position_embeddings": 16}
    source = save_random_model(tmp_path / "source", **sizes)
    overrides = [
        "method=gptq",
        "calibration.samples=4",
        "calibration.length=16",
        "validate.language=false",
        "validate.tp=[1,2]",
    ]
    # The interpreter is too slow for answers as long as the least context allows.
    launcher = (
        "from quantgate.validate import limits; from quantgate import cli; limits.LEAST_CONTEXT = 16; exit(cli.main())"
    )
    command = [sys.executable, "-c", launcher, *arguments(source, tmp_path / "run", *overrides)]
    run = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    report = api.Report.load(tmp_path / "run/report/report.json")
    assert report.kernels == "triton-interpreter" and len(report.cells) == 8
    reference = quantize(source, tmp_path / "reference", *overrides[:3]).report
    assert reference.kernels == "pytorch" and reference.files == report.files


def _connected_ranks(process):
    deadline = time.monotonic() + 120
    while process.poll() is None and time.monotonic() < deadline:
        ranks = psutil.Process(process.pid).children()
        if len(ranks) == 2 and all(any(link.raddr for link in rank.net_connections("tcp")) for rank in ranks):
            return ranks
        time.sleep(0.01)
    raise AssertionError("the ranks never connected")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "sent", "code", "says"),
    [
        ("rank", signal.SIGKILL, 3, "killed by signal 9"),
        ("rank", signal.SIGSTOP, 3, "hangs"),
        ("parent", signal.SIGKILL, -9, ""),
    ],
)
def test_a_dead_or_hung_rank_fails_the_run_and_none_is_left(tmp_path, victim, sent, code, says):
    source = save_random_model(tmp_path / "source")
    overrides = ["validate.tp=[2]", "validate.timeout=3", "validate.answer_tokens=2000"]
    # With one thread each the ranks are forked; with more they are started anew, as on a GPU.
    threads = 4 if victim == "parent" else 2
    launcher = f"import torch, quantgate.cli as cli; torch.set_num_threads({threads}); raise SystemExit(cli.main())"
    command = [sys.executable, "-c", launcher, *arguments(source, tmp_path / "run", *overrides)]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, env=os.environ | {"TMPDIR": str(tmp_path)}
    ) as process:
        ranks = _connected_ranks(process)
        time.sleep(0.3)
        (ranks[1] if victim == "rank" else process).send_signal(sent)
        assert says in process.communicate(timeout=150)[1]
    assert process.returncode == code
    alive = psutil.wait_procs(ranks, timeout=2)[1]
    assert all(rank.status() == psutil.STATUS_ZOMBIE for rank in alive)
    assert listing(tmp_path / "run") == ["report", "unvalidated"]


def test_a_wheel_holds_every_file_of_the_package(tmp_path):

    root = Path(__file__).parents[1]
    ignored = [".git", ".venv*", "outputs", "build", "*.egg-info", ".*_cache", "__pycache__"]

    shutil.copytree(root, tmp_path / "tree", symlinks=True, ignore=shutil.ignore_patterns(*ignored))
    build = "import setuptools.build_meta as backend; backend.build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path / "tree", check=True, capture_output=True)
    packed = {name for name in zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist() if ".dist-info" not in name}
    tree = os.walk(tmp_path / "tree/quantgate", followlinks=True)
    assert packed == {
        str(Path(folder, name).relative_to(tmp_path / "tree")) for folder, _, names in tree for name in names
    }


@pytest.mark.slow
def test_ranks_that_are_started_anew_give_what_forked_ones_do(rounded, tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    overrides = ("validate.tp=[2]", "validate.dtypes=[fp16]", "validate.lengths=[64]")
    forked = validate(rounded, tmp_path, *overrides).report
    monkeypatch.setattr(supervisor, "can_fork", lambda job: False)
    assert validate(rounded, tmp_path, *overrides).report.cells == forked.cells and len(forked.cells) == 2
