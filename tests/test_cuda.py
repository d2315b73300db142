"""The CUDA branches. The stand-in patches torch for good, so its tests run in a process of their own."""

import subprocess
import sys
from pathlib import Path

import pytest

import fake_cuda


@pytest.mark.slow
def test_the_gpu_path_keeps_its_budgets_on_the_stand_in():
    tests = Path(__file__).with_name("on_fake_cuda.py")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short", tests]
    run = subprocess.run(command, env=fake_cuda.environment(), capture_output=True, text=True)
    assert run.returncode == 0 and "skipped" not in run.stdout, run.stdout[-6000:] + run.stderr[-2000:]
