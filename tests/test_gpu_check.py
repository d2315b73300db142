"""The driver of gpu_check.py. on_fake_cuda.py runs its stages' GPU branches."""

import json

import psutil
import pytest
import torch

import gpu_check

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


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_nothing_is_ok(tmp_path):
    assert gpu_check.main([str(tmp_path)]) == 1
    assert [record["status"] for record in records(tmp_path)] == ["failed", *["skipped"] * 5]
    assert "There is no GPU" in records(tmp_path)[0]["error"]
