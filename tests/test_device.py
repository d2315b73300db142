"""A run must not start on the wrong machine. The cards here are pretended, and none is ever used."""

import shutil
import sysconfig

import pytest
import torch

from quantgate import api
from quantgate.cli import main
from quantgate.commands import plan
from quantgate.core.cards import CARDS, nearest_card
from quantgate.core.device import has_gpu_for_each
from quantgate.kernels import known_answers, ops

from testing.helpers import quantize, validate


@pytest.fixture
def old_driver(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(torch.version, "cuda", "13.0")


@pytest.mark.parametrize("command", ["quantize", "plan", "validate", "repair", "compare"])
def test_cards_that_cannot_be_used_name_the_driver(old_driver, qwen, tmp_path, capsys, command):
    target = ["smollm2-135m-g32", f"model={qwen}"] if command in ("quantize", "plan") else [str(qwen)]
    assert main([command, *target, f"output={tmp_path}/run"]) == 3
    assert "driver 580 or later" in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_the_cpu_can_be_asked_for_beside_such_cards(old_driver, rounded, tmp_path):
    keys = ["device=cpu", "validate.tp=[2]", "validate.dtypes=[bf16]", "validate.lengths=[64]"]
    assert validate(rounded, tmp_path, *keys).accepted and not has_gpu_for_each(2, torch.device("cpu"))


@pytest.mark.parametrize(
    ("device", "says"), [("cuda", "finds no GPU"), ("h100", "a card for `plan`"), ("cpus", "Nearest: cpu")]
)
def test_a_device_that_is_not_there_is_refused(qwen, tmp_path, monkeypatch, device, says):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(api.BadInput, match=says):
        quantize(qwen, tmp_path, f"device={device}")


def test_the_first_lines_name_the_device_the_kernels_and_the_time(qwen, tmp_path, capsys):
    keys = [f"model={qwen}", f"output={tmp_path}", "method=rtn", "validate.enabled=false", "device=cpu"]
    assert main(["quantize", "smollm2-135m-g32", *keys]) == 0
    device, time, *_ = capsys.readouterr().err.splitlines()
    assert device.startswith("Device: cpu") and device.endswith("Kernels: pytorch.") and time.startswith("Time: about")


@pytest.mark.skipif(torch.cuda.is_available(), reason="device=auto takes the GPU")
def test_a_long_job_runs_on_the_cpu_only_if_asked(qwen, tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "LONGEST_UNASKED_CPU_SECONDS", 0)
    with pytest.raises(api.BadInput, match=r"on the CPU.* set device=cpu"):
        quantize(qwen, tmp_path, "method=rtn")
    made = quantize(qwen, tmp_path, "method=rtn", "device=cpu")
    monkeypatch.undo()
    # The key does not make the weights stale.
    assert quantize(qwen, tmp_path, "method=rtn").report.files == made.report.files


@pytest.mark.parametrize("missing", ["C compiler", "Python.h"])
def test_what_triton_needs_to_build_is_named(tmp_path, monkeypatch, missing):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(known_answers, "other_answers", None)
    monkeypatch.setattr(shutil, "which", lambda name: None if missing == "C compiler" else name)
    monkeypatch.setattr(sysconfig, "get_path", lambda *names: str(tmp_path))
    monkeypatch.setitem(ops._faults, gpu := torch.device("cuda", 0), {})
    assert f"finds no {missing}" in ops.fallback(gpu)


@pytest.mark.parametrize(
    ("capability", "gib", "like"), [((9, 0), 79, "h100"), ((9, 0), 140, "h200"), ((10, 3), 268, "b200")]
)
def test_a_gpu_gets_the_rates_of_the_card_most_like_it(capability, gib, like):
    assert nearest_card(capability, gib) == CARDS[like]
