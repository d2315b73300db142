"""Kills twenty runs at random moments, and checks that the same command finishes each with the same bytes."""

import multiprocessing
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch

from quantgate import api
from quantgate.checkpoint.files import hash_files

from testing.synthetic import QWEN_72B, VOCABULARY, save_model

KILLS = 20
TINY = {
    "hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 2, "num_key_value_heads": 2,
    "num_hidden_layers": 8, "max_position_embeddings": 64, "vocab_size": VOCABULARY,
}  # fmt: skip
# Saves fall after every few blocks.
SHORT = ["calibration.samples=256", "calibration.length=32", "validate.dtypes=[fp16]", "save_minutes=0.01"]


def run(overrides, output, seconds=None):
    """In a fork, so that no kill is wasted on Python's imports. Returns the exit code."""
    job = ("qwen72b-g32", [*overrides, f"output={output}"])
    process = multiprocessing.get_context("fork").Process(target=api.quantize, args=job)
    process.start()
    process.join(seconds)
    process.kill()
    process.join()
    return process.exitcode


def stage(output):
    if (output / "checkpoint").exists():
        report = api.Report.load(output / "report/report.json")
        assert report.verdict == "accepted" and report.files == hash_files(output / "checkpoint"), output
        return "after the verdict"
    if (output / "unvalidated").exists():
        return "in the gate"
    return "between the blocks" if any(output.glob(".unfinished/weights/*")) else "before the first block"


def main(overrides):
    torch.set_num_threads(1)
    draw, stages, same = random.Random(0), Counter(), 0
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        overrides = [*save_model(work / "model", QWEN_72B | TINY), *SHORT, *overrides]
        api.plan("qwen72b-g32", overrides)
        started = time.monotonic()
        assert run(overrides, work / "whole") == 0
        seconds, expected = time.monotonic() - started, hash_files(work / "whole/checkpoint")
        while stages.total() < KILLS:
            output = Path(tempfile.mkdtemp(dir=work))
            if run(overrides, output, moment := draw.uniform(0, seconds)) == 0:
                continue
            stages[where := stage(output)] += 1
            resumed = run(overrides, output) == 0 and hash_files(output / "checkpoint") == expected
            same += resumed
            print(
                f"Killed at {moment:.1f} of {seconds:.1f} s, {where}: {'same bytes' if resumed else 'FAILED'}",
                flush=True,
            )
    print(f"{same} of {KILLS} resumed to the same bytes; {dict(stages)}")
    return int(same < KILLS)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
