"""Serves SmolLM2-135M and its quantized copies on a real engine, and judges each against right and wrong weights."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from quantgate import api
from quantgate.validate.server.launch import launch_command, launched

from testing.real_models import VLLM_ENVIRONMENT, download, widened

GATE = ["validate.hardware=cpu", "validate.tp=[1]", "validate.search=false", "validate.timeout=600"]
ENGINES = {
    "vllm": "vllm",
    "transformers": "transformers serve {checkpoint} --dtype {dtype} --host 127.0.0.1 --port {port}",
}
DTYPES = {"fp16": "float16", "bf16": "bfloat16"}


def judge(engine, served, dtype, checkpoints):
    """Yield, for each of the checkpoints, whether the verdict on the server is right. The first is the served one."""
    with tempfile.TemporaryDirectory() as work:
        fields = {"checkpoint": served, "dtype": DTYPES[dtype], "tp": 1, "length": 2304}
        with launched(launch_command(ENGINES[engine]), fields, 600, Path(work, "log")) as url:
            for checkpoint in checkpoints:
                keys = [*GATE, f"validate.dtypes=[{dtype}]", f"validate.endpoint={url}", f"output={work}/run"]
                report = api.validate(checkpoint, keys).report
                print(f"{served} in {dtype}, against {checkpoint}: {report.verdict}")
                for cell in report.cells:
                    figures = (
                        f"{key}={value:.4f}" for key, value in cell.metrics.items() if "gap" in key or "top1" in key
                    )
                    print(
                        f"  {cell.prompts}, {'server' if cell.server else 'gate'}:",
                        *figures,
                        *report.failed_checks(cell),
                        flush=True,
                    )
                yield (report.verdict == "accepted") == (checkpoint == checkpoints[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=Path, help="a quantized copy of that model")
    parser.add_argument("second", type=Path, help="another")
    parser.add_argument("--widen", action="store_true", help="serve the first in bf16, as a CPU without AVX-512 must")
    parser.add_argument(
        "--engine", choices=ENGINES, default="vllm", help="transformers gives no logprobs, and needs --widen"
    )
    arguments, source = parser.parse_args(), download()
    os.environ |= VLLM_ENVIRONMENT | os.environ
    with tempfile.TemporaryDirectory() as work:
        served = widened(arguments.first, source, Path(work, "widened")) if arguments.widen else arguments.first
        rights = [
            *judge(arguments.engine, source, "fp16", [source]),
            *judge(arguments.engine, source, "bf16", [source]),
            *judge(arguments.engine, served, "bf16", [arguments.first, source, arguments.second]),
        ]
    print(f"{sum(rights)} of {len(rights)} verdicts are right")
    return int(not all(rights))


if __name__ == "__main__":
    sys.exit(main())
