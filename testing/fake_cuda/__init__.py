"""A strict stand-in for CUDA, under which quantgate takes its real `cuda` branches on a CPU.

Data stays on the host, and a mark on each storage says which "GPU" holds it. Mixing devices, racing streams and
filling the card are errors, as on a GPU. Launches, waits, bytes, FLOPs and memory are counted, and TF32 is emulated.
It cannot show real kernels' numerics, Triton's launcher, NCCL, fragmentation or speed.

It patches torch for good, so it needs a process of its own: start one with `environment()`.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

SETTINGS = "FAKE_CUDA"


def environment(**settings):
    """For a process, and all that it starts. The settings are the fields of `card.Settings`."""
    here = Path(__file__).parent
    paths = [here / "site", here.parents[1], *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths)), SETTINGS: json.dumps(settings)}


def run_tests(tests):
    """Run pytest on the stand-in, and fail unless all of these tests pass."""
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short", tests]
    run = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert run.returncode == 0 and "skipped" not in run.stdout, run.stdout[-6000:] + run.stderr[-2000:]
