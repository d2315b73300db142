"""Checks and measures the whole GPU path in 9 minutes, without a network and without installing quantgate.

Each stage runs in its own process, and appends a line to OUT/stages.jsonl and its output to OUT/stages.log.
The exit code is 1 unless all are ok. It needs 32 GiB of disk in TMPDIR.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

HERE = Path(__file__).resolve().parent
# Each stage's seconds on a GPU and with --small. What one leaves over goes to those after it.
STAGES = {
    "kernels": (90, 40),
    "rates": (25, 15),
    "tiny": (95, 40),
    "wide": (265, 50),
    "tf32": (20, 15),
    "kernel_speed": (40, 15),
}
NO_GPU = 77


def stage_environment(stage, small):
    paths = [HERE.parent, *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths)), "PYTHONUNBUFFERED": "1"}
    environment |= {"HF_HUB_OFFLINE": "1", "TRITON_INTERPRET": "1" if small and stage == "kernels" else "0"}
    # As the command line sets it.
    environment.setdefault("GOMP_SPINCOUNT", "10000")
    return environment | ({"CUDA_VISIBLE_DEVICES": ""} if small else {})


def run_stage(command, environment, seconds, log):
    """The exit code, or None past the deadline. No process of the stage outlives it."""
    process = subprocess.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True)
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        return None
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def check_stage(stage, small, seconds, out):
    """Returns the stage's record, with the figures that it had reached even if it failed, and its exit code."""
    started = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="quantgate-") as work, (out / "stages.log").open("a") as log:
        print(f"=== {stage}", file=log, flush=True)
        command = [sys.executable, HERE / "gpu_stages.py", stage, work, *["--small"] * small]
        code = run_stage(command, stage_environment(stage, small), seconds, log)
        figures = Path(work, "figures.json")
        record = json.loads(figures.read_text()) if figures.exists() else {}
    if code is None:
        record["error"] = f"It passed its deadline of {seconds:.0f} s."
    elif code:
        record.setdefault("error", f"It ended with exit code {code}; see stages.log.")
    return {"status": "ok" if code == 0 else "failed", "seconds": round(time.monotonic() - started, 1), **record}, code


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", metavar="OUT", type=Path, help="the folder for the results")
    parser.add_argument("--small", action="store_true", help="the same stages on a CPU, in 3 minutes")
    parser.add_argument("--only", nargs="+", choices=STAGES, help="give these stages all the time")
    arguments = parser.parse_args(arguments)
    try:
        arguments.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"{arguments.out} cannot be made: {error.strerror}")
    shares = {stage: seconds[arguments.small] for stage, seconds in STAGES.items()}
    chosen = [stage for stage in STAGES if stage in (arguments.only or STAGES)]
    stretch = sum(shares.values()) / sum(shares[stage] for stage in chosen)
    deadline, code, all_ok = time.monotonic(), 0, True
    for stage in chosen:
        deadline += stretch * shares[stage]
        if code == NO_GPU:
            record = {"status": "skipped", "error": "There is no GPU."}
        else:
            record, code = check_stage(stage, arguments.small, deadline - time.monotonic(), arguments.out)
        line = json.dumps({"stage": stage, "small": arguments.small, **record})
        with (arguments.out / "stages.jsonl").open("a") as lines:
            print(line, file=lines)
        print(line, flush=True)
        all_ok &= record["status"] == "ok"
    return int(not all_ok)


if __name__ == "__main__":
    # A SIGTERM then takes the running stage down too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(main())
