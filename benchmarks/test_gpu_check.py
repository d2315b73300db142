"""Tests the driver of gpu_check.py, and its stages on the stand-in for CUDA."""

import json
import os

import psutil
import pytest
import torch

from quantgate.kernels import ops

import gpu_check
import gpu_stages
from testing import fake_cuda

STAGE = """
import json, pathlib, subprocess, sys, time
stage, work = sys.argv[1:3]
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
pathlib.Path(work, "figures.json").write_text(json.dumps({"child": child.pid}))
time.sleep(600 * (stage == "hangs"))
sys.exit(stage == "crashes")
"""


def records(folder):
    return [json.loads(line) for line in (folder / "stages.jsonl").read_text().splitlines()]


@pytest.mark.slow
def test_a_stage_that_hangs_or_crashes_keeps_its_figures_and_stops_no_other(tmp_path, monkeypatch):
    (tmp_path / "gpu_stages.py").write_text(STAGE)
    monkeypatch.setattr(gpu_check, "HERE", tmp_path)
    monkeypatch.setattr(gpu_check, "STAGES", {"hangs": (3, 3), "crashes": (60, 60), "works": (60, 60)})
    assert gpu_check.main([str(tmp_path / "out")]) == 1
    assert gpu_check.main([str(tmp_path / "out"), "--only", "works"]) == 0
    found = records(tmp_path / "out")
    assert [record["status"] for record in found] == ["failed", "failed", "ok", "ok"] and "deadline" in found[0][
        "error"
    ]
    children = [psutil.Process(record["child"]) for record in found if psutil.pid_exists(record["child"])]
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in psutil.wait_procs(children, timeout=1)[1])


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_nothing_is_ok(tmp_path):
    assert gpu_check.main([str(tmp_path)]) == 1
    assert [record["status"] for record in records(tmp_path)] == ["failed", *["skipped"] * 5]
    assert "There is no GPU" in records(tmp_path)[0]["error"]


@pytest.mark.skipif(fake_cuda.SETTINGS not in os.environ, reason="the next test runs it on the stand-in")
def test_it_measures_a_gpu_and_fails_one_that_runs_the_reference_kernels(tmp_path, monkeypatch):
    for stage in ("rates", "tf32"):
        (work := tmp_path / stage).mkdir()
        gpu_stages.main(stage, work, "--small")
    assert 0 < json.loads((work / "figures.json").read_text())["relative_error"] < 1e-2
    monkeypatch.setitem(ops._faults, torch.device("cuda", 0), {None: "a kernel is wrong"})
    for stage in ("kernels", "tiny", "wide", "kernel_speed"):
        with pytest.raises(RuntimeError, match="runs the reference kernels"):
            gpu_stages.main(stage, tmp_path, "--small")


@pytest.mark.slow
def test_the_stages_on_the_stand_in():
    fake_cuda.run_tests(f"{__file__}::test_it_measures_a_gpu_and_fails_one_that_runs_the_reference_kernels")
